"""Exports and reasons, against `predict`, on models that have every kind of column."""

import json
import subprocess
import sys
import unicodedata
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.data.encoding import BinnedEncoding, Encoder
from fedsim.data.encoding.baseline import Baseline
from fedsim.data.encoding.binned import JUST_ABOVE_ZERO
from fedsim.data.population import ArrayForm, Layout
from fedsim.errors import InputError
from fedsim.federation.model import Model, ModelCard
from fedsim.models import BoostedModel, builtin
from fedsim.models.attribution import Boosted, DenseNetwork
from fedsim.strategies import ClientAlgorithm

STORED = Path(__file__).parent.parent / "stored" / "0.1.0"
TOWNS = (
    "Zürich",
    "Straße",
    "=1+1",
    "63",
    "Москва",
    "Việt Nam",
    "हिन्दी",
    "น้ำ",
    "서울",
    "2020-01-05",
)
DECLARED = {
    "age": {"bounds": (18, 90), "missing": (-1,)},
    "opened": {"missing": ("1900-01-01",)},
    "job": {"categories": ("Cook", "nurse", "#N/A", True), "missing": ("Weiß nicht", 99)},
    "grade": {"categories": (0, 2.5, "7", -3), "kind": "number"},
}


def categories(axis, cells, folds=0):
    shares = [0.9 / len(cells)] * len(cells)
    return {"kind": "categories", "axis": axis, "cells": cells, "shares": shares, "folds": folds}


def hashed(column, values=()):
    return {"kind": "hashed", "column": column, "values": values, "buckets": 1024, "salt": 5} | {
        "hash": "polynomial"
    }


def declared(column):
    values = DECLARED[column]["categories"]
    axis = {"kind": "categories", "column": column, "values": values}
    return categories(axis, range(len(values) + 2))


def number(column, kind="number", **more):
    return {"kind": kind, "column": column, "missing_share": 0.1, **more}


COLUMNS = (
    number("age", scale={"centre": 54, "deviation": 14, "bounds": (18, 90)}),
    number("debt", scale={"centre": 1.2, "deviation": 1.1, "knee": 400}, nonzero_share=0.6),
    declared("grade"),
    {"kind": "categories", "axis": hashed("id"), "cells": (), "shares": ()},
    declared("job"),
    number("opened", "date", scale={"centre": 18000.3, "deviation": 900}),
    categories(hashed("town", TOWNS), [*range(len(TOWNS)), 77, 1034], folds=35),
)
KINDS = {"town": "text", "opened": "date", "job": "text", "id": "text"}
KINDS |= dict.fromkeys(("grade", "debt", "age"), "number")


def binned(source, rng):
    if source["kind"] == "categories":
        size = len(source["axis"]["values"]) + source["axis"].get("buckets", 1) + 1
        groups = np.arange(size) % 5 if source["cells"] else np.zeros(size, int)
        return BinnedEncoding(
            source=source, groups=groups.tolist(), shares=rng.random(groups.max() + 1).tolist()
        )
    edges = (17000, 18262, 18262.5) if source["kind"] == "date" else (0, JUST_ABOVE_ZERO, 40, 900)
    return BinnedEncoding(source=source, edges=edges, shares=rng.random(len(edges) + 2).tolist())


def made_up(kind, outputs=2, *, encoder_format=2):
    """A model with random weights, on every kind of column that an encoder has."""
    rng, columns = np.random.default_rng(0), COLUMNS
    layout = Layout(
        columns=KINDS,
        target="y",
        task="regression" if outputs == 1 else "classification",
        classes=("no", "yes", "=maybe")[:outputs] * (outputs > 1),
        declared=DECLARED,
    )
    if kind in ("additive", "trees"):
        columns = [binned(each, rng) for each in COLUMNS]
    target = {"centre": 9000.0, "deviation": 5000.0} if outputs == 1 else {}
    encoder = Encoder(layout=layout, columns=columns, target=target, format=encoder_format)
    if encoder.binned:
        bins, trees = [each.size for each in encoder.binned], 70 * (kind == "trees")
        module = BoostedModel(
            bins=bins,
            intercept=rng.normal(size=outputs),
            tables=rng.normal(size=(sum(bins), outputs)) / 3,
            orders=np.concatenate([rng.permutation(size) for size in bins]),
            tree_columns=rng.integers(len(bins), size=(trees, 4)),
            tree_cuts=rng.integers(4, size=(trees, 4)),
            leaves=rng.normal(size=(trees, 16, outputs)) / 20,
        )
    else:
        hidden = () if kind == "linear" else (8, 5)
        module = builtin.mlp(encoder.input_shape, outputs, hidden=hidden, activation=kind)
        for weights in module.parameters():
            weights.data = torch.tensor(rng.normal(size=weights.shape) / 3).float()
    settings = {"kind": "boosted" if encoder.binned else "linear"}
    if kind in ("relu", "tanh"):
        settings = {"kind": "mlp", "hidden": hidden, "activation": kind}
    guarantee = {"private": True, "not_private_because": "", "epsilon": 1, "delta": 1e-5}
    return Model(module, encoder, ModelCard(model=settings, unit="record", **guarantee))


def messy(rows=600):
    towns = [
        form(case(town))
        for town in TOWNS
        for case in (str, str.upper, str.lower, " {}\t".format, "\ufeff{}\xa0".format)
        for form in (str, lambda text: unicodedata.normalize("NFD", text))
        if town != "서울" or form is str
    ]
    towns += [
        "",
        " ",
        "#REF!",
        "NA",
        "63.00",
        "63.",
        "-0.0",
        "'=1+1",
        '="63"',
        "2020-01-05 00:00:00",
    ]
    towns += [
        "\uff16\uff13",
        "\uff21\u3000\u2460",
        "Bo\xadnn",
        "東京",
        "🙂",
        "São Paulo",
        "x" * 300,
    ]
    cells = {
        "town": [*towns, *(f"unseen {each}" for each in range(60))],
        "job": [
            "cook",
            "NURSE",
            "#n/a",
            "#NUM!",
            "TRUE",
            "",
            "WEISS NICHT",
            "Weiß nicht",
            "99",
            "99.0",
            "98",
            "pilot",
            "?",
        ],
        "id": ["a", "b", ""],
        "opened": [
            "2020-01-01",
            "2020-02-29 12:00",
            "2020-01-01T12:00:00",
            "",
            "n/a",
            "never",
            "1900-01-01",
            "1969-12-27",
            "9999-12-31",
            "2019-12-31T23:59:59.9999999Z",
            "20200101",
            "2020-01-01T01:30:00+05:30",
            " 2018-07-14 08:09:10.5-0800",
            "2000-02-29",
            "2017-10-08",
        ],
        "grade": [0, -0.0, 2.5, 7, -3, 1, 1e9, np.nan],
        "debt": [0, -0.0, 1e-9, 40, 399.5, 900, -250, 3000, 2e4, 1e300, np.inf, -np.inf, np.nan],
        "age": [-1, 5, 18, 40, 55.5, 90, 200, np.nan],
    }
    rng = np.random.default_rng(1)
    return pd.DataFrame({n: rng.permutation(np.resize(each, rows)) for n, each in cells.items()})


def scored(path, rows):
    session = onnxruntime.InferenceSession(path)
    kinds = {"tensor(string)": object, "tensor(double)": np.float64}
    feed = {
        each.name: rows[[each.name]].to_numpy(kinds[each.type]) for each in session.get_inputs()
    }
    return session.run(None, feed)[0]


def expected(model, rows):
    return (model.predict_proba if model.classes else model.predict)(rows, allow_drift=True)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    model, path = made_up("linear"), tmp_path_factory.mktemp("export") / "model.onnx"
    assert fedsim.export(model, path) == ()
    return model, path


@pytest.mark.parametrize(
    ("kind", "outputs"),
    [("linear", 1), ("relu", 3), ("tanh", 1), ("additive", 2), ("trees", 3), ("trees", 1)],
)
def test_onnx_matches_predict_on_missing_unseen_and_respelt_values(tmp_path, kind, outputs):
    model, rows = made_up(kind, outputs), messy()
    fedsim.export(model, tmp_path / "model.onnx")
    found = scored(tmp_path / "model.onnx", rows)
    np.testing.assert_allclose(found, expected(model, rows), rtol=0, atol=1e-6)


@pytest.mark.parametrize("count", [0, 1, 2048, 4100])
def test_onnx_takes_any_number_of_rows(linear, count):
    model, rows = linear[0], messy(4100)
    found = scored(linear[1], rows[:count])
    np.testing.assert_allclose(found, expected(model, rows)[:count], atol=1e-7)


def test_onnx_has_an_input_for_each_raw_column_and_the_guarantee(linear):
    onnx.checker.check_model(linear[1], full_check=True)
    session = onnxruntime.InferenceSession(linear[1])
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        (name, "tensor(double)" if kind == "number" else "tensor(string)", ["rows", 1])
        for name, kind in KINDS.items()
    ]
    assert [each.name for each in session.get_outputs()] == ["probabilities"]
    facts = session.get_modelmeta().custom_metadata_map
    assert json.loads(facts["classes"]) == ["no", "yes"]
    assert json.loads(facts["card"])["epsilon"] == 1


def test_onnx_is_right_or_nan_on_any_text(linear):
    rng, rows = np.random.default_rng(0), messy(6000)
    pieces = [
        *"aeZ'=\"-.09 \t\x00\x1c\xa0\xad\u200b\u3000ßİ\u0131Σςǰΐᾳ²٣\u0301\u0308\u0323\u0345\u0338"
    ]
    pieces += [*"\uff21\uff76\uff9e\u2460\u212b\u0958\u0915\u093c\u094d\u0e19\u0e49\u1112\u1161가"]
    pieces += ["\U00020000", "\ue000", " 00:00:00", "63", "99", "$", "e0", "#n/a", "cook", "Zürich"]
    for name in ("town", "job"):
        texts = ["".join(rng.choice(np.array(pieces, object), rng.integers(1, 5))) for _ in rows.id]
        found = scored(linear[1], odd := rows.assign(**{name: texts}))
        sure = ~np.isnan(found[:, 1])
        wrong = sure & (np.abs(found - expected(linear[0], odd))[:, 1] > 1e-7)
        assert not odd[name][wrong].map(ascii).tolist()
        assert sure.mean() > 0.6


def test_a_date_that_onnx_cannot_read_leaves_its_row_alone_unscored(linear):
    dates = ["3 Jan 2020", "31/01/2020", "2021-02-29", "2020-01-01 25:00", "2020-01-03"]
    found = scored(linear[1], messy()[:5].assign(opened=dates))
    assert np.isnan(found).all(axis=1).tolist() == [True, True, True, True, False]


def test_marks_are_missing_in_the_text_of_an_earlier_format(tmp_path):
    model, rows = made_up("linear", encoder_format=1), messy()
    fedsim.export(model, tmp_path / "model.onnx")
    found = scored(tmp_path / "model.onnx", rows)
    np.testing.assert_allclose(found, expected(model, rows), atol=1e-7)
    assert np.abs(found - expected(made_up("linear"), rows)).max() > 0.01


def test_a_stored_models_hashed_values_must_be_listed_and_others_are_unscored(cli):
    refused = cli("export", STORED / "run", "--out", "model.onnx")
    assert refused.exit_code == 2 and "'ward'" in refused.output and "--schema" in refused.output
    rows = pd.read_csv(STORED / "rows.csv")
    Path("wards.toml").write_text(f"columns.ward.categories = {sorted({*rows['ward']})}")
    assert (
        "NaN" in cli("export", STORED / "run", "--out", "m.onnx", "--schema", "wards.toml").output
    )
    rows.loc[0, "ward"] = "new"
    found, stored = scored("m.onnx", rows)[:, 1], pd.read_csv(STORED / "predictions.csv")
    assert np.isnan(found[0])
    np.testing.assert_allclose(found[1:], stored["probability_yes"][1:], atol=1e-5)


def test_a_model_of_arrays_is_exported_and_explained(tmp_path):
    layout = Layout(array=ArrayForm(shape=(3,)), target="y", task="regression")
    module = builtin.mlp((3,), 1, hidden=())
    model = replace(made_up("linear", 1), encoder=Encoder(layout=layout), module=module)
    rows = np.random.default_rng(0).normal(size=(20, 3))
    fedsim.export(model, tmp_path / "model.onnx")
    table = pd.DataFrame([*rows, [0, np.nan, 0]], columns=["x1", "x2", "x3"])
    found = scored(tmp_path / "model.onnx", table)
    np.testing.assert_allclose(found, [*model.predict(rows), np.nan], atol=1e-9)
    np.testing.assert_allclose(model.explain(rows)["score"], model.predict(rows))


ALONE = """
import json, sys
sys.modules.update(dict.fromkeys(["fedsim", "torch", "pandas", "onnx"]))
import numpy as np, onnxruntime
session, rows = onnxruntime.InferenceSession("model.onnx"), json.load(sys.stdin)
feed = {name: np.array(cells)[:, None] for name, cells in rows.items()}
print(session.run(["probabilities"], feed)[0].tolist())
"""


def test_a_run_is_exported_from_its_shared_folder_and_scores_without_fedsim(cli, simulate):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(50, 9, 2000), "job": rng.choice(["cook", "vet"], 2000)})
    rows.loc[0, "job"] = "the only astronaut"
    rows["site"], rows["y"] = rng.choice(["Northtown", "Southtown"], 2000), rows["age"] > 50
    data = {"target": "y", "site_column": "site"}
    simulate(rows, out=Path("run"), data=data, report={"pages": False}, privacy__epsilon=5)
    model = fedsim.load_model("run")
    for name in ("model.onnx", "points.csv"):
        assert cli("export", "run", "--out", f"whole-{name}").exit_code == 0
    Path("run/model").rename("shared")
    for name in ("model.onnx", "points.csv"):
        assert cli("export", "shared", "--out", name).exit_code == 0
        written = Path(name).read_bytes()
        assert written == Path(f"whole-{name}").read_bytes()
        assert b"cook" in written and b"astronaut" not in written and b"Northtown" not in written
    new = {"age": [30.0, float("nan"), 61.0], "job": ["VET", "pilot", ""]}
    ran = subprocess.run(
        [sys.executable, "-I", "-c", ALONE], input=json.dumps(new), capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    np.testing.assert_allclose(json.loads(ran.stdout), model.predict_proba(pd.DataFrame(new)))


def test_a_boosted_fit_on_a_matrix_is_exported_and_explained(tmp_path):
    rows = np.random.default_rng(0).normal(size=(3000, 3)).round(1)
    estimator = fedsim.FederatedRegressor(model="boosted", epsilon=20, sites=2)
    model = estimator.fit(rows, 1e4 * rows[:, 0] * (1 + rows[:, 1])).model_
    assert model.module.trees
    rows[::7, 1] = np.nan
    fedsim.export(model, tmp_path / "model.onnx")
    found = scored(tmp_path / "model.onnx", pd.DataFrame(rows, columns=model.columns))
    np.testing.assert_allclose(found, estimator.predict(rows), rtol=0, atol=1e-6)
    reasons = estimator.explain(rows, 1)
    np.testing.assert_allclose(
        reasons.filter(regex="baseline|effect").sum(axis=1), found, atol=1e-6
    )
    assert (reasons["reason_1"] == "x1").mean() > 0.7


@pytest.mark.parametrize(
    ("kind", "out", "message"),
    [
        ("linear", "model.pmml", "Name a .onnx or a .csv"),
        ("linear", "model/points.csv", "part of the run or model"),
        ("relu", "points.csv", "no scorecard"),
        ("trees", "points.csv", "no scorecard"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_nothing_is_written(cli, kind, out, message):
    made_up(kind).save(Path("model"))
    ran = cli("export", "model", "--out", out)
    assert ran.exit_code == 2 and message in ran.output
    assert not Path(out).exists()


def test_only_a_built_in_shared_model_is_exported(tmp_path):
    model = made_up("linear")
    own = replace(model, card=model.card.model_copy(update={"model": {"factory": "mine:build"}}))
    for attempt in (lambda: fedsim.export(own, tmp_path / "m.onnx"), lambda: own.explain(messy())):
        with pytest.raises(InputError, match="network of your own"):
            attempt()
    rows = messy(60).assign(debt=np.arange(60.0), y=["no", "yes"] * 30)
    local = fedsim.personalise(model, rows, allow_drift=True)
    for name in ("m.onnx", "m.csv"):
        with pytest.raises(InputError, match="personalised model cannot be exported"):
            fedsim.export(local, tmp_path / name)
    with pytest.raises(InputError, match="estimator's model_"):
        fedsim.export(fedsim.FederatedClassifier.from_model(model), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_an_export_says_when_the_model_is_not_private(tmp_path):
    model = made_up("linear")
    card = model.card.model_copy(update={"private": False, "not_private_because": "no noise"})
    assert "no noise" in fedsim.export(replace(model, card=card), tmp_path / "points.csv")[0]
    assert "NOT PRIVATE. no noise" in pd.read_csv(tmp_path / "points.csv")["value"][0]
    fedsim.export(model, tmp_path / "points.csv")
    assert b"PRIVATE" not in (tmp_path / "points.csv").read_bytes()


class OwnHead(ClientAlgorithm):
    local_layers = ("2",)


def test_every_command_takes_a_sites_own_layers_or_refuses(cli, simulate):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), columns=["a", "b"])
    rows.assign(y=rows["a"] > 0).to_csv("rows.csv", index=False)
    own = {"model__hidden": [3], "strategy__client": OwnHead, "report__pages": False}
    data = {"files": ["rows.csv"], "target": "y"}
    result = simulate(out=Path("run"), data=data, partition__sites=2, **own)
    first, second = (each.name for each in result.privacy.sites)
    for command in (
        ("predict", "run", "rows.csv", "--explain", 1, "--out", "out.csv"),
        ("export", "run", "--out", "out.onnx"),
        ("personalise", "run", "rows.csv", "--out", "ours"),
    ):
        refused = cli(*command)
        assert refused.exit_code == 2 and "--site" in refused.output
        assert not Path(command[-1]).exists()
        ran = cli(*command, "--site", second)
        assert ran.exit_code == 0, ran.output
    other, found = (expected(fedsim.load_model("run", site=n), rows) for n in (first, second))
    assert np.abs(other - found).max() > 1e-3
    np.testing.assert_allclose(pd.read_csv("out.csv").filter(like="probability"), found)
    np.testing.assert_allclose(scored("out.onnx", rows), found)
    np.testing.assert_allclose(expected(fedsim.load_model("ours").shared, rows), found)
    by_ledger = cli("export", "run/model", "--out", "o.onnx", "--site", "run/ledger.sqlite")
    assert "one site's layers" in by_ledger.output


def by_hand(card, row):
    """A row's points, and the most that they may be off, as the manual says to add them."""
    lines = [card[card["rule"] == "base"].assign(x=0.0)]
    for name, own in card[card["rule"] != "base"].groupby("column"):
        cell, rules = row[name], own["rule"]
        values = own["value"].str.removeprefix("'").str.casefold()
        equal = values == cell.casefold() if isinstance(cell, str) else values == f"{cell:g}"
        if pd.isna(cell):
            lines.append(own[rules == "missing"].assign(x=0.0))
        elif equal.any() or (rules == "other").any():
            lines.append(own[equal if equal.any() else rules == "other"].assign(x=0.0))
        else:
            parts = {"band": cell}
            if name == "opened":
                time = pd.Timestamp(cell)
                hour = time.hour + time.minute / 60
                parts = {"band": (time - pd.Timestamp(0)) / pd.Timedelta(days=1), "hour": hour}
                parts |= {"day of year": time.day_of_year, "day of week": time.isoweekday()}
            for rule, x in parts.items():
                bands = own[rules == rule]
                low, high = (bands[end].map(as_number).astype(float) for end in ("from", "to"))
                lines.append(bands.assign(x=x - low.fillna(0))[~(x < low) & ~(x >= high)])
                assert len(lines[-1]) == min(1, len(bands))
    used = pd.concat(lines)
    return (used["points"] + used["points_per_unit"] * used["x"]).sum(), used["within"].sum()


def as_number(end):
    is_date = end[4:5] == "-"
    return pd.Timestamp(end).timestamp() / 86400 if is_date else float(end or "nan")


@pytest.mark.parametrize(("kind", "outputs"), [("linear", 2), ("linear", 1), ("additive", 3)])
def test_a_scorecards_points_add_up_to_the_prediction(tmp_path, kind, outputs):
    model, rng, count = made_up(kind, outputs), np.random.default_rng(0), 8
    rows = pd.DataFrame(
        {
            "town": rng.choice(TOWNS[:5], count),
            "job": ["cook", "pilot", None, "99"] * 2,
            "id": "a",
            "opened": [None, *pd.date_range("2010-03-06", "2031", count - 1).strftime("%F %H:%M")],
            "grade": [0, 2.5, 1, np.nan] * 2,
            "debt": [0, 3, 40, 700, -90, 5e3, 1e9, np.nan],
            "age": [-1, 5, 18, 40, 55.5, 90, 200, np.nan],
        }
    )
    (note,) = fedsim.export(model, tmp_path / "points.csv")
    assert "['town']" in note
    texts = dict.fromkeys(["column", "value", "from", "to"], str)
    card = pd.read_csv(tmp_path / "points.csv", dtype=texts, keep_default_na=False)
    cards = [each for _, each in card.groupby("class", sort=False)] if outputs > 2 else [card]
    points, within = np.array([[by_hand(c, row) for c in cards] for row in rows.iloc]).T
    found = expected(model, rows)
    if outputs == 1:
        error, most = points[0] - found, 5000 / 25
    elif outputs == 2:
        error, most = points[0] - 600 - 20 * np.log2(found[:, 1] / found[:, 0]), 4
    else:
        error, most = points[2] - points[0] - 20 * np.log2(found[:, 2] / found[:, 0]), 0
    assert (np.abs(error) <= 1.05 * within[0] + 1e-3).all()
    assert within.max() <= most


def test_a_survival_model_is_exported_and_explained_by_its_hazard(tmp_path):
    model, rows = made_up("additive", 1), messy(50).assign(town="63")
    encoder = model.encoder.with_baseline(
        Baseline(horizon=5, hazards=[0.03] * 12, centre=1, slope=2)
    )
    model = replace(model, encoder=encoder)
    risks = expected(model, rows)
    fedsim.export(model, tmp_path / "model.onnx")
    np.testing.assert_allclose(scored(tmp_path / "model.onnx", rows), risks, atol=1e-9)
    reasons = model.explain(rows, 7, allow_drift=True)
    total = reasons.filter(regex="baseline|effect").sum(axis=1)
    np.testing.assert_allclose(-np.expm1(-0.36 * np.exp(total)), risks)
    fedsim.export(model, tmp_path / "points.csv")
    blank = pd.DataFrame({name: [None] for name in KINDS})
    points = (
        pd.read_csv(tmp_path / "points.csv").query("rule in ('base', 'missing')")["points"].sum()
    )
    assert -np.expm1(-(2 ** ((points - 600) / 20))) == pytest.approx(expected(model, blank)[0])


def test_a_listed_value_gets_a_line_of_its_own_and_text_stays_text(tmp_path):
    model, path = made_up("linear", 3), tmp_path / "points.csv"
    fedsim.export(model, path, schema={"Town": {"categories": ["@SUM(A1)", "ZÜRICH"]}})
    card = pd.read_csv(path, keep_default_na=False)
    assert card["class"].unique().tolist() == ["no", "yes", "'=maybe"]
    towns = card[(card["column"] == "town") & (card["rule"] == "equals")]["value"]
    assert {*towns} == {*TOWNS, "'=1+1", "'@SUM(A1)"} - {"=1+1"}
    with pytest.raises(InputError, match="no column 'twon'"):
        fedsim.export(model, path, schema={"twon": {"categories": ["a"]}})


def test_a_listed_value_has_the_points_of_what_predict_reads_it_as(tmp_path):
    model, path = made_up("linear", encoder_format=1), tmp_path / "points.csv"
    listed = ["?", "#N/A", unicodedata.normalize("NFD", "Zürich"), "Bern"]
    fedsim.export(model, path, schema={"town": {"categories": listed}})
    card = pd.read_csv(path, keep_default_na=False).query("column == 'town'")
    points = card.set_index("value").loc[listed, "points"].to_numpy()
    odds = np.diff(np.log2(expected(model, messy(1).iloc[[0] * 4].assign(town=listed))))
    np.testing.assert_allclose(np.diff(points), 20 * np.diff(odds[:, 0]), atol=1e-4)


@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize("kind", ["linear", "relu", "tanh", "additive", "trees"])
def test_reasons_add_up_to_the_score(kind, outputs):
    model, rows = made_up(kind, outputs), messy(150).set_axis(range(300, 0, -2))
    reasons, score = model.explain(rows, 2, allow_drift=True), expected(model, rows)
    if outputs > 1:
        score = np.diff(np.log(np.sort(score)[:, -2:] if outputs > 2 else score))[:, 0]
    parts = reasons[["baseline", "reason_1_effect", "reason_2_effect", "other_effects"]]
    np.testing.assert_allclose(reasons["score"], score, atol=1e-9)
    np.testing.assert_allclose(parts.sum(axis=1), score, atol=1e-9)
    assert (reasons["reason_1_effect"].abs() >= reasons["reason_2_effect"].abs()).all()
    assert reasons.index.equals(rows.index)


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_an_additive_models_reason_is_just_what_its_column_adds(kind):
    model, rows = made_up(kind), messy(1).iloc[[0, 0]].assign(debt=[12.5, 3000], job=None)
    reasons = model.explain(rows.assign(opened="2020-03-01", town="Zürich"), 100)
    found = [
        {
            row[f"reason_{n}"]: (row[f"reason_{n}_value"], row[f"reason_{n}_effect"])
            for n in range(1, 7)
        }
        for row in reasons.iloc
    ]
    (before, first), (after, second) = (each.pop("debt") for each in found)
    assert (before, after) == ("12.5", "3000")
    assert second - first == pytest.approx(np.diff(reasons["score"])[0])
    assert (found[0]["opened"][0], found[0]["town"][0]) == ("2020-03-01", "Zürich")
    assert pd.isna(found[0]["job"][0])
    assert [each[1] for each in found[0].values()] == [each[1] for each in found[1].values()]


def test_the_trees_effects_are_shapley_values():
    rng, bins = np.random.default_rng(0), (3, 4, 2)
    module = BoostedModel(
        bins=bins,
        intercept=[0.3],
        tables=rng.normal(size=(9, 1)),
        orders=[2, 0, 1, 0, 1, 2, 3, 1, 0],
        tree_columns=rng.integers(3, size=(70, 4)),
        tree_cuts=rng.integers(2, size=(70, 4)),
        leaves=rng.normal(size=(70, 16, 1)),
    )
    shares = [rng.dirichlet(np.ones(size)) for size in bins]
    network, rows = Boosted(module, shares), np.array([*product(*map(range, bins))], np.float32)
    outputs, shapley = network.outputs(rows).reshape(bins), np.zeros((3, *bins))
    for order in permutations(range(3)):
        known = outputs
        for column in order:
            hidden = np.average(known, column, shares[column], keepdims=True)
            shapley[column] += (known - hidden) / 6
            known = hidden
    np.testing.assert_allclose(network.effects(rows, np.ones((1, 1))).T, shapley.reshape(3, -1))
    assert network.reference == pytest.approx(known.item())


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_one_hidden_layers_effects_are_integrated_gradients(activation):
    torch.manual_seed(0)
    module, row = builtin.mlp((4,), 1, hidden=(6,), activation=activation), torch.randn(1, 4) * 3
    path = ((torch.arange(5000)[:, None] + 0.5) / 5000 * row).requires_grad_()
    integral = torch.autograd.grad(module(path).sum(), path)[0].mean(0) * row
    found = DenseNetwork(module).effects(row.numpy(), np.ones((1, 1)))
    np.testing.assert_allclose(found, integral, atol=2e-4)


def test_predict_writes_reasons_beside_the_predictions_and_text_stays_text(cli):
    made_up("linear").save(Path("model"))
    messy(5).assign(town="=1+1", id=list("abcde")).to_csv("new.csv", index=False)
    ran = cli("predict", "model", "new.csv", "--keep", "id", "--explain", 6, "--out", "out.csv")
    assert ran.exit_code == 0, ran.output
    out = pd.read_csv("out.csv")
    assert list(out)[:9] == [
        *("id", "prediction", "probability_no", "probability_yes", "score", "baseline"),
        *("reason_1", "reason_1_value", "reason_1_effect"),
    ]
    np.testing.assert_allclose(1 / (1 + np.exp(-out["score"])), out["probability_yes"])
    assert (out == "'=1+1").sum(axis=1).tolist() == [1] * 5
    assert cli("predict", "model", "new.csv", "--explain", 0, "--out", "o.csv").exit_code == 2
    with pytest.raises(InputError, match="number of reasons"):
        made_up("linear").explain("new.csv", 1.5)


def test_a_kept_column_never_takes_a_results_name(cli):
    made_up("linear").save(Path("model"))
    messy(5).assign(score=list("abcde"), score_kept="x").to_csv("new.csv", index=False)
    keep = ("--keep", "score", "--keep", "Score", "--keep", "score_kept")
    ran = cli("predict", "model", "new.csv", *keep, "--explain", 1, "--out", "out.parquet")
    assert ran.exit_code == 0, ran.output
    out = pd.read_parquet("out.parquet")
    assert list(out)[:3] == ["score_kept_kept", "score_kept", "prediction"]
    assert out["score_kept_kept"].tolist() == list("abcde") and out["score"].dtype == float


def test_no_export_replaces_a_sweeps_table(cli):
    made_up("linear").save(Path("model"))
    Path("journal.jsonl").touch()
    assert "part of the run" in cli("export", "model", "--out", "left_out.csv").output
