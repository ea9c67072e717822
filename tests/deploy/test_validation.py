"""Survival, a split by date, calibration and groups, at deployed sites."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedsim
from fedsim.deploy.terms import DataTerms
from fedsim.errors import InputError
from fedsim.plan.files import load_scenario

COLUMNS = {"age": {"bounds": [20, 90]}, "sex": {"categories": ["F", "M", "X"]}}
SPLIT = {"column": "seen", "value": "2023-08-31"}


def patients(rows=9000):
    """Men fall ill more often, and later rows are a third of all."""
    rng = np.random.default_rng(0)
    age, male = rng.uniform(20, 90, rows).round(), rng.random(rows) < 0.5
    risks = (age - 60) / 15 + male
    days, ends = 400 * rng.exponential(size=rows) / np.exp(risks), rng.uniform(0, 500, rows)
    seen = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(365, size=rows), unit="D")
    table = {"age": age, "sex": np.where(male, "M", "F"), "seen": seen}
    table |= {"days": np.minimum(days, ends).round(), "died": np.where(days < ends, "yes", "no")}
    return pd.DataFrame(table | {"ill": (rng.random(rows) < expit(risks)).astype(int)})


@pytest.fixture
def federation(tmp_path, federate):
    """Three sites' own files, or with `pooled` one file that a rehearsal deals to three."""

    def make(table, *, pooled=False, policy=None, **data):
        files = [tmp_path / f"{name}.csv" for name in (["all"] if pooled else "abc")]
        for number, path in enumerate(files):
            table[number :: len(files)].to_csv(path, index=False)
        data = {
            "files": files,
            "columns": COLUMNS,
            "features": ["age"],
            "group_column": "sex",
            **data,
        }
        dealt = {"partition": {"sites": 3}} if pooled else {}
        scenario = {"rounds": 4, "data": data, "report": {"threshold": 0.4}, **dealt}
        return federate(load_scenario(scenario), policy=policy)

    return make


@pytest.mark.parametrize("pooled", [False, True])
def test_groups_and_calibration_of_the_later_rows_come_from_the_one_charged_score(
    federation, pooled
):
    table = patients()
    local = federation(table, pooled=pooled, target="ill", classes=[0, 1], test_after=SPLIT)
    result = local.run(overrides={"report.pages": True})
    assert {(site.rows, site.held_out_rows) for site in result.privacy.sites} == {(3000, 3000)}
    later = table[table.seen > "2023-08-31"]
    later = later.assign(risk=result.model.predict_proba(later)[:, 1])
    parts = {"F": later[later.sex == "F"], "M": later[later.sex == "M"]}
    for name, rows in parts.items():
        found, flagged = result.noised_score.groups[name], rows.risk >= 0.4
        exact = {
            "sensitivity": flagged[rows.ill == 1].mean(),
            "false_positive_rate": flagged[rows.ill == 0].mean(),
            "calibration_gap": (rows.risk - rows.ill).mean(),
        }
        for score, value in exact.items():
            assert 0 < abs(found.clear()[score] - value) < 2.5 * found.margins[score], score
    assert result.groups["F"]["calibration_gap"] > 0 > result.groups["M"]["calibration_gap"]
    assert "sensitivity" not in result.noised_score.groups["X"].clear()
    assert local.released(0)["query.score"] == 1 and result.privacy.epsilon <= 3
    page = (result.folder / "report.html").read_text()
    assert "Errors by group" in page and "Calibration, from noised counts" in page


def test_sites_that_split_by_date_count_each_row_once_in_an_analysis(federation):
    policy = {"computations": ["training", "analysis"]}
    local = federation(patients(900), policy=policy, target="ill", classes=[0, 1], test_after=SPLIT)
    scenario = {"data": local.cast.scenario.data, "analysis": [{"name": "n", "kind": "count"}]}
    options = {"out": local.folder / "count", "patience": 0, "transport": local}
    result = fedsim.deploy(local.cast.coordinator.path, load_scenario(scenario), **options)
    assert result.tables["n"]["estimate"][0] == pytest.approx(900, abs=20)


@pytest.mark.parametrize(
    "task",
    [{"target": "ill", "classes": [0, 1]}, {"target": "days", "event": "died", "horizon": 200}],
    ids=["classes", "survival of persons"],
)
def test_a_site_with_all_its_rows_on_one_side_of_the_date_answers_like_any_other(federation, task):
    table = patients(900).assign(who=np.arange(900) % 450)
    table.loc[0::3, "seen"], table.loc[1::3, "seen"] = pd.to_datetime(["2020-01-01", "2030-01-01"])
    persons = {"person_column": "who"} if "event" in task else {}
    local = federation(table, test_after=SPLIT, **task, **persons)
    result = local.run()
    assert local.released(0) == local.released(1) == local.released(2)
    assert not any(record.dropped for record in result.rounds) and not result.notes
    assert result.noised_score.rows == sum(site.held_out_rows for site in result.privacy.sites)


def test_groups_whose_names_are_not_public_are_not_scored(federation):
    local = federation(patients(600), target="ill", classes=[0, 1], columns={"age": COLUMNS["age"]})
    result = local.run()
    assert not result.groups and "List its categories" in result.notes[0]


def test_survival_with_a_horizon_that_the_sites_sums_find(federation):
    table = patients()
    local = federation(table, target="days", event="died", features=["age", "sex"])
    result = local.run(overrides={"report.pages": True})
    # A deployment's noise cannot be seeded, so each limit is about five of its deviations.
    assert (table.days <= result.horizon).mean() > 0.85 and result.horizon < 1.4 * table.days.max()
    assert result.metrics["c_index"] == pytest.approx(0.825, abs=0.085)
    assert result.metrics["calibration_gap"] == pytest.approx(0, abs=0.18)
    rows = pd.DataFrame({"age": [45, 75], "sex": ["F", "M"]})
    truth = np.exp(-np.exp([-1, 2]) * 60 / 400)
    np.testing.assert_allclose(result.model.predict_survival(rows, [60])[60], truth, atol=0.07)
    assert "Observed survival by predicted risk" in (result.folder / "report.html").read_text()


def test_a_run_may_choose_its_horizon_but_not_the_event_or_the_date():
    data = {"target": "days", "event": "died", "columns": COLUMNS, "test_after": SPLIT}
    agreed = load_scenario({"data": data})
    terms = DataTerms.of(agreed)
    assert list(terms.layout.columns) == ["age", "sex"]
    layout = terms.layout_for(
        load_scenario(agreed, {"data.horizon": 30, "data.group_column": "sex"})
    )
    assert layout.horizon == 30 and layout.columns == terms.layout.columns
    for changes in ({"data.positive": 2}, {"data.test_after.value": "2023-09-01"}):
        with pytest.raises(InputError, match="the sites joined with"):
            terms.layout_for(load_scenario(agreed, changes))
    with pytest.raises(InputError, match="joined with"):
        terms.check(terms.layout.model_copy(update={"test_after": None}))
