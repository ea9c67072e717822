"""Baselines without DP converge, and a site alone uses the better of two models."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedsim.workflows.sweep import sweep

FEEBLE = {"rounds": 1, "training.learning_rate": 1e-4, "training.local_steps": 1}


def swept(table, out, baselines, **overrides):
    settings = {"data.site_column": "site", "data.test_fraction": 0.4, **FEEBLE, **overrides}
    return sweep(
        table,
        target="y",
        seeds=1,
        baselines=baselines,
        personalise=False,
        overrides=settings,
        engine="local",
        reproducible=True,
        out=out,
    )


def rows(count, odds, seed=0):
    """A table whose outcome has these log odds, and the least log loss that a model can expect."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 2)), columns=["a", "b"])
    table["site"] = rng.choice(["east", "west"], count)
    risk = expit(odds(table))
    least = -np.mean(risk * np.log(risk) + (1 - risk) * np.log1p(-risk))
    return table.assign(y=(rng.random(count) < risk).astype(int)), least


def test_baselines_converge_however_feebly_the_scenario_trains(tmp_path):
    table, least = rows(4000, lambda t: 2 * t.a - t.b - 1)
    found = swept(table, tmp_path, ["pooled", "federated_no_dp", "alone"])
    losses = found.runs.set_index("training")["loss"]
    assert losses["federated"] > least + 0.1
    assert losses["pooled"] == pytest.approx(least, abs=0.03)
    assert losses[["federated_no_dp", "alone"]].tolist() == pytest.approx(
        [losses["pooled"]] * 2, abs=0.005
    )
    assert found.joining()["alone_model"].tolist() == ["linear", "linear"]


def test_a_pooled_network_converges(tmp_path):
    table, least = rows(2000, lambda t: 3 * t.a * t.b)
    found = swept(table, tmp_path, ["pooled"], **{"model.hidden": [16]})
    federated, pooled = found.runs["loss"]
    assert pooled < least + 0.05 < federated - 0.1


def test_a_federation_of_images_converges_on_sites_that_differ(tmp_path):
    settings = {"rounds": 1, "partition.sites": 3, "secure_aggregation.enabled": False}
    found = sweep(
        "label-sorted",
        seeds=1,
        baselines=["federated_no_dp"],
        overrides=settings,
        engine="local",
        reproducible=True,
        out=tmp_path,
    )
    assert found.runs["accuracy"][0] < 0.7 < 0.94 < found.runs["accuracy"][1]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_site_alone_boosts_where_a_line_will_not_do(tmp_path, task):
    table, _ = rows(1500, lambda t: np.where(t.site == "east", 4 * t.a * t.b, t.a + t.b))
    if task == "regression":
        table["y"] = np.where(table.site == "east", table.a * table.b, table.a + table.b)
    found = swept(table, tmp_path, ["alone"])
    joining = pd.read_csv(tmp_path / "joining.csv", index_col="site")
    assert joining["alone_model"].to_dict() == {"east": "boosting", "west": "linear"}
    assert joining["alone"]["east"] > 0.7
    assert "boosting in 50% of cases" in found.report.read_text()


@pytest.mark.parametrize("model", [{}, {"model.hidden": [4]}])
def test_tiny_sites_and_those_that_lack_classes_train_alone(tmp_path, model):
    labels = {
        "one class": ["x"] * 80,
        "tiny": ["x", "y", "z"],
        "two classes": ["x", "y"] * 10,
        "rare ones": ["x"] * 120 + ["y", "y", "z"],
    }
    table = pd.DataFrame([{"site": site, "y": y} for site, own in labels.items() for y in own])
    table["a"] = np.random.default_rng(0).normal(size=len(table))
    found = swept(table, tmp_path, ["alone"], **model, **{"data.classes": ["x", "y", "z"]})
    alone = found.sites.query("training == 'alone'").set_index("site")
    assert (alone["loss"] < 10).all()
    assert alone.loc["one class", ["alone_model", "accuracy"]].tolist() == ["constant", 1]


def test_a_rare_outcome_leads_with_average_precision_and_shows_calibration(tmp_path):
    common, rare = (rows(1000, lambda t, level=level: t.a + level)[0] for level in (0, -3))
    assert swept(common, tmp_path / "common", []).score == "auc"
    found = swept(rare, tmp_path / "rare", ["alone"])
    assert (found.score, found.part_score) == ("average_precision", "auc")
    page = found.report.read_text()
    assert "Calibration slope" in page and "Brier score" in page and "Accuracy" not in page


def test_baselines_stored_before_they_converged_are_run_again(tmp_path):
    table, names = rows(300, lambda t: 2 * t.a)[0], ["pooled", "pooled_dp", "alone"]
    first, journal = swept(table, tmp_path, names), tmp_path / "journal.jsonl"
    older = [json.loads(line) | {"format": 2} for line in journal.read_text().split("\n")[1:]]
    journal.write_text("".join("\n" + json.dumps(run | {"metrics": {"auc": 0}}) for run in older))
    again = swept(table, tmp_path, names)
    kept = again.runs.set_index("training")["auc"].eq(0).to_dict()
    assert kept == {"federated": True, "pooled": False, "pooled_dp": True, "alone": False}
    assert again.composed == first.composed
    assert swept(table, tmp_path, names).reused == 4
