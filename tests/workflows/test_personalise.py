"""A site's own model: better than either part, whole when stored, and never shareable."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import fedsim
from fedsim.data.options import ReadingOptions
from fedsim.errors import InputError
from fedsim.models.forest import Forest


def clients(rows, *, seed=1, shift=0.0, bend=0.0):
    """`bend` adds what only this site has: an effect of its own branch, and a U in age."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({
        "age": rng.normal(45, 12, rows).round(),
        "debt": rng.normal(10, 2, rows).round(3),
        "branch": rng.choice(["north", "south", "quay" if bend else "east"], rows),
    })  # fmt: skip
    own = (table["branch"] == "quay") + ((table["age"] - 45).abs() > 10) - 0.7
    risk = (table["debt"] - 10) * 0.7 - 1 + shift + bend * own
    luck = risk + rng.logistic(size=rows)
    return table.assign(
        late=np.where(luck > 0, "yes", "no"),
        grade=np.array(["A", "B", "C"])[np.digitize(luck, [-2, 0.5])],
        loss=(5000 + 300 * luck).round(2),
    )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    runs = {}

    def of(target="late", **settings):
        if (key := (target, str(settings))) not in runs:
            overrides = {"data.features": ["age", "debt", "branch"], "report.pages": False}
            runs[key] = fedsim.run(
                clients(4000, seed=0),
                target=target,
                overrides=overrides | {k.replace("__", "."): v for k, v in settings.items()},
                engine="local",
                reproducible=True,
                out=tmp_path_factory.mktemp("run"),
            )
        return runs[key]

    return of


@pytest.fixture(scope="module")
def kept(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "ours"
    return folder, fedsim.personalise(shared(), clients(600, bend=2), out=folder)


def quality(model, rows):
    target = model.encoder.layout.target
    if not model.classes:
        return r2_score(rows[target], model.predict(rows))
    return -log_loss(rows[target], model.predict_proba(rows), labels=model.classes)


@pytest.mark.parametrize(
    ("target", "kind", "gain"),
    [("late", "boosted", 0.05), ("grade", None, 0.1), ("loss", None, 0.1)],
)
def test_it_learns_what_only_the_site_has_and_opens_as_it_was(shared, target, kind, gain, tmp_path):
    model = {"model__kind": kind} if kind else {}
    later = clients(4000, seed=2, bend=3)
    own = fedsim.personalise(
        shared(target, **model).folder, clients(500, bend=3), out=tmp_path / "ours"
    )
    assert own.card.personalised.weights["boosting"] > 0.3
    assert quality(own, later) > quality(own.shared, later) + gain
    loaded = fedsim.load_model(tmp_path / "ours")
    assert (loaded.card, quality(loaded, later)) == (own.card, quality(own, later))
    assert len(loaded.predict(later[:1])) == 1


def test_it_beats_the_sites_own_boosting_where_the_shared_model_is_right(shared):
    ours, later, columns = clients(300), clients(8000, seed=2), ["age", "debt"]
    trees = HistGradientBoostingClassifier(early_stopping=True, random_state=0)
    alone = trees.fit(ours[columns], ours["late"]).predict_proba(later[columns])
    own = fedsim.personalise(shared(), ours)
    found = own.predict_proba(later), own.shared.predict_proba(later), alone
    personalised, joint, boosted = (roc_auc_score(later["late"], each[:, 1]) for each in found)
    assert personalised > max(boosted + 0.01, joint - 0.002)
    assert "boosting" not in own.card.personalised.weights


@pytest.mark.parametrize("target", ["late", "loss"])
def test_it_is_calibrated_at_a_site_with_another_base_rate(shared, target):
    later = clients(20_000, seed=2, shift=-1.5)
    own = fedsim.personalise(shared(target), clients(1500, shift=-1.5))
    truth = (later["late"] == "yes" if own.classes else later["loss"]).mean()
    before, after = (
        (model.predict_proba(later)[:, 1] if own.classes else model.predict(later)).mean() - truth
        for model in (own.shared, own)
    )
    assert abs(after) < before / 8


@pytest.mark.parametrize("target", ["late", "grade", "loss"])
@pytest.mark.parametrize("rows", [1, 8, 25])
def test_a_tiny_site_loses_little_of_the_shared_model(shared, target, rows):
    later, model = clients(2000, seed=99), shared(target).model
    found = [quality(fedsim.personalise(model, clients(rows, seed=s)), later) for s in range(4)]
    assert np.mean(found) > quality(model, later) - 0.06


@pytest.mark.parametrize(("target", "absent", "rows"), [("late", "yes", 80), ("grade", "A", 200)])
def test_a_class_that_the_site_lacks_stays_possible(shared, target, absent, rows):
    ours, later = clients(rows, bend=3).query(f"{target} != @absent"), clients(2000, seed=2)
    own = fedsim.personalise(shared(target), ours, allow_drift=True)
    at = own.classes.index(absent)
    before, after = (model.predict_proba(later)[:, at] for model in (own.shared, own))
    assert 0.005 < after.mean() < before.mean() / 2
    assert roc_auc_score(later[target] == absent, after) > 0.7
    assert repr(absent) in own.card.personalised.notes[0]


def test_new_rows_are_checked_against_the_sites_own(shared):
    ours = clients(100).assign(branch="quay")
    own = fedsim.personalise(shared(), ours, allow_drift=True)
    assert len(own.predict(ours)) == 100
    with pytest.raises(InputError, match="Check the units"):
        own.predict(ours.assign(debt=ours["debt"] * 1000))


def test_a_class_with_one_row_is_no_obstacle(shared):
    ours = clients(150).assign(late=["yes"] + ["no"] * 149)
    assert fedsim.personalise(shared(), ours).predict_proba(ours)[:, 1].mean() < 0.08


def test_a_persons_rows_share_a_fold(shared):
    ours = clients(120).assign(client=range(120)).sample(700, replace=True, random_state=0)
    later = clients(3000, seed=2)
    fooled = fedsim.personalise(shared(), ours)
    own = fedsim.personalise(shared(), ours, person_column="client")
    assert fooled.card.personalised.scores["boosting"]["auc"] > 0.95
    assert own.card.personalised.scores["boosting"]["auc"] < 0.85
    assert quality(own, later) > quality(own.shared, later) - 0.03 > quality(fooled, later)


def test_the_person_column_is_the_runs_or_is_asked_for(tmp_path):
    rows = clients(1200).assign(client=np.arange(1200) // 3).drop(columns=["grade", "loss"])
    overrides = {"data.person_column": "client", "privacy.unit": "person", "report.pages": False}
    run = fedsim.run(rows, target="late", overrides=overrides, engine="local", out=tmp_path)
    assert fedsim.personalise(run, rows[:30], allow_drift=True).card.personalised.people == 10
    with pytest.raises(InputError, match="--person-column"):
        fedsim.personalise(run.model, rows)


class Memory(torch.nn.Module):
    """A network that knows its training rows by heart, and so guesses badly at others."""

    def __init__(self, features, labels):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.tensor(features))
        self.votes = torch.tensor(labels).float() * 12 - 6

    def forward(self, features):
        return self.votes[torch.cdist(features, self.rows).argmin(1), None]


def test_a_shared_model_that_memorised_the_rows_does_not_win_by_it(shared):
    ours, later, model = clients(600), clients(3000, seed=2), shared().model
    memory = Memory(model.encoder.features(ours), (ours["late"] == "yes").to_numpy())
    model = replace(model, module=memory, card=model.card.model_copy(update={"epsilon": math.inf}))
    own, fooled = (fedsim.personalise(model, ours, unseen=unseen) for unseen in (False, True))
    assert quality(own, later) > -0.56
    assert quality(fooled, later) < -1
    assert "by heart" in own.card.personalised.notes[0]


def network(inputs, outputs):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Linear(8, outputs)
    )


def test_a_network_of_ones_own_on_arrays_is_personalised_and_opened_with_its_factory(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3)).astype(np.float32)
    overrides = {"model.factory": network, "rounds": 3, "report.pages": False}
    sites = {name: (x[k:500:2], (x[k:500:2, 0] > 0) * 1) for k, name in enumerate("ab")}
    run = fedsim.run(data=sites, overrides=overrides, engine="local", out=tmp_path / "run")
    inner = (abs(x[:, 1]) < 0.7) * 1
    fedsim.personalise(run, (x[:300], inner[:300]), out=tmp_path / "ours")
    with pytest.raises(InputError, match="factory"):
        fedsim.load_model(tmp_path / "ours")
    assert (fedsim.load_model(tmp_path / "ours", factory=network).predict(x) == inner).mean() > 0.95


def test_stored_trees_predict_as_scikit_learns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 4)).astype(np.float32)
    x[:, 0] = np.float32(1) + rng.integers(6, size=3000) * np.spacing(np.float32(1))  # adjacent
    trees = HistGradientBoostingRegressor(max_iter=8).fit(x, x[:, 0] * 1e7 % 2 + x[:, 1] * x[:, 2])
    scores = np.tile(trees._baseline_prediction, (3000, 1))
    Forest.of([(0, step[0].nodes) for step in trees._predictors]).add_to(scores, x)
    assert scores[:, 0] == pytest.approx(trees.predict(x), abs=1e-9)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_commands_mark_it_everywhere_and_leave_the_run_as_it_was(shared, cli, tmp_path):
    run = shared().folder
    before = files(run)
    clients(200, bend=3).to_csv("ours.csv", index=False)
    made = cli("personalise", run, "ours.csv", "--out", "ours")
    used = cli("predict", "ours", "ours.csv", "--out", "scores.csv")
    for ran in (made, used):
        assert ran.exit_code == 0
        assert "NOT PRIVATE. It is personalised" in ran.output
    assert set(pd.read_csv("scores.csv")["model"]) == {"personalised (not private)"}
    card = json.loads((tmp_path / "ours/model.json").read_text())
    assert (card["private"], card["epsilon"], card["format"]) == (False, None, "personalised-1")
    assert "Do not share" in (tmp_path / "ours/NOT-PRIVATE.txt").read_text()
    assert (tmp_path / "ours").stat().st_mode & 0o077 == 0
    assert {path.suffix for path in files(tmp_path / "ours")} == {".json", ".safetensors", ".txt"}
    assert files(run) == before
    for path, content in files(tmp_path / "ours/shared").items():
        assert content == before[run / "model" / path.name]
    for name in ("own-weights.safetensors", "model.json", "NOT-PRIVATE.txt"):
        assert cli("predict", "ours", "ours.csv", "--out", f"ours/{name}").exit_code == 2


@pytest.mark.parametrize("where", ["{}", "{}/model", "{}/model/ours", "{}/a/b", "model", "release"])
def test_it_is_never_put_where_it_could_be_shared(shared, kept, where, tmp_path):
    folder = tmp_path / where.format(shared().folder)
    for write in (kept[1].save, lambda out: fedsim.personalise(shared(), "unread.csv", out=out)):
        with pytest.raises(InputError, match=r"may be shared|in use"):
            write(folder)


def test_its_shared_part_never_passes_for_it(kept, cli, tmp_path):
    clients(20).to_csv("t.csv", index=False)
    for arguments in (
        ("export", kept[0], "--out", "out.onnx"),
        ("export", kept[0], "--out", "out.csv"),
        ("predict", kept[0], "t.csv", "--explain", 2, "--out", "out.csv"),
    ):
        ran = cli(*arguments)
        assert (ran.exit_code, "personalised" in ran.output.lower()) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_a_personalised_model_is_not_personalised_again(kept):
    with pytest.raises(InputError, match="personalised already"):
        fedsim.personalise(kept[0], clients(50))


@pytest.mark.parametrize("damage", ["cycle", "feature", "cut short", "lost", "newer", "private"])
def test_a_damaged_folder_is_refused(kept, damage, tmp_path):
    folder = shutil.copytree(kept[0], tmp_path / "copy")
    weights, card = folder / "own-weights.safetensors", folder / "model.json"
    if damage in ("cycle", "feature"):
        arrays = load_file(weights)
        arrays["right" if damage == "cycle" else "feature"][0] = 0 if damage == "cycle" else 99
        save_file(arrays, weights)
    elif damage == "cut short":
        weights.write_bytes(weights.read_bytes()[:-9])
    elif damage == "lost":
        weights.unlink()
    else:
        change = {"format": "personalised-2"} if damage == "newer" else {"private": True}
        card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(InputError, match=r"damaged|Cannot read"):
        fedsim.load_model(folder)


def test_a_table_is_read_by_its_own_conventions(shared, tmp_path):
    ours = clients(50)
    spelt = ours.assign(late=ours["late"].str.upper()).rename(columns=str.title).iloc[:, ::-1]
    spelt.loc[50] = spelt.loc[0].where(spelt.columns != "Late")
    spelt.astype({"Debt": float}).to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    own = fedsim.personalise(shared(), tmp_path / "t.csv", reading=ReadingOptions(decimal=","))
    assert "Left out 1 row with no value for 'late'." in own.card.personalised.notes
    expected = fedsim.personalise(shared(), ours).predict_proba(ours)
    assert own.predict_proba(ours) == pytest.approx(expected)


def test_a_positive_class_against_the_rest_is_read_as_in_training(shared):
    ours, run = clients(50), shared("grade", data__positive=["B", "C"])
    scores = fedsim.personalise(run, ours).card.personalised.scores
    assert scores["shared"]["mean_observed"] == (ours["grade"] != "A").mean()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="late"), "'late'"),
        (lambda t: t.assign(late=None), "no row with a value"),
        (lambda t: t.replace({"late": {"yes": "Y"}}), "'Y', which is not among"),
        (lambda t: t.assign(debt=t["debt"] * 1000), "--allow-drift"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_and_nothing_is_written(
    shared, change, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        fedsim.personalise(shared(), change(clients(50)), out=tmp_path / "ours")
    assert not list(tmp_path.iterdir())


def test_an_unsaved_run_takes_no_settings_from_the_current_folder(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scenario.toml").write_text('data.person_column = "branch"')
    assert shared().model
    unsaved = shared().model_copy(update={"folder": Path()})
    assert fedsim.personalise(unsaved, clients(30)).card.personalised.people is None
