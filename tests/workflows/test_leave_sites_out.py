"""Leaving each site out in turn."""

import pandas as pd
import pytest

import fedsim
from fedsim.dp.budget import Budget

SITES = ["site-1", "site-2", "site-3", "site-4"]
SCENARIO = {
    "rounds": 3,
    "data": {
        "generate": {"rows": 2000, "features": 4, "different_site": "site-3", "difference": 1.7}
    },
    "partition": {"sites": 4},
    "privacy": {"epsilon": 2},
    "secure_aggregation": {"enabled": False},
    "engine": {"name": "local"},
}


def test_each_site_is_scored_by_a_model_of_the_others_and_every_run_is_charged(tmp_path):
    budget = Budget(9, 1e-4, path=tmp_path / "budget.sqlite")
    options = {"leave_sites_out": True, "overrides": {"privacy.budget": budget.path}}
    found = fedsim.sweep(SCENARIO, out=tmp_path / "sweep", **options)
    table = found.by_left_out_site().set_index("left_out")
    assert list(table.index) == SITES and list(table.rows) == [500] * 4
    assert table.auc["site-3"] < 0.2 < 0.8 < table.auc.drop("site-3").min()
    assert (table.auc_lower < table.auc).all() and (table.auc < table.auc_upper).all()
    trained = found.sites.pivot(index="left_out", columns="site", values="training_rows")
    assert trained.to_numpy().tolist() == [[500 * (a != b) for a in SITES] for b in SITES]
    (composed,) = found.composed
    assert composed.runs == 4 and 3.9 < composed.epsilon < 8
    assert Budget.open(budget.path).spent.epsilon > 3.9
    assert len(pd.read_csv(found.folder / "left_out.csv")) == 4
    assert "AUC at the site left out" in found.report.read_text()
    with pytest.raises(fedsim.BudgetExceededError, match="Nothing was charged"):
        fedsim.sweep(SCENARIO, out=tmp_path / "again", seeds=9, **options)


def test_the_command_prints_the_table_and_the_cost(cli):
    settings = [
        "rounds=2",
        "partition={sites=3}",
        "data.generate={rows=600}",
        "report.threshold=0.4",
    ]
    arguments = [word for each in settings for word in ("--set", each)]
    output = cli(
        "sweep", "five-hospitals", "--leave-sites-out", "--engine", "local", *arguments
    ).output
    assert output.startswith("Left out") and output.count("\nsite-") == 3
    assert "3 runs with DP would cost" in output and "left_out.csv" in output


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"overrides": {"data.test_sites": SITES[1:]}}, "at least two sites"),
        ({"baselines": ["alone"]}, "trains no model alone"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, options, complaint):
    with pytest.raises(fedsim.InputError, match=complaint):
        fedsim.sweep(SCENARIO, leave_sites_out=True, out=tmp_path, **options)
