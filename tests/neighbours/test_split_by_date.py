"""Under a split by date, which part a row is in, and how large each part is, stay private."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.core.execution import spend
from fedsim.dp import accounting
from fedsim.dp.budget import Budget
from fedsim.dp.sgd import get_weights
from fedsim.plan.files import load_scenario
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.planner import make_plan
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

SPLIT = {"column": "seen", "value": date(2023, 9, 30)}


def visits(rows=900):
    rng = np.random.default_rng(0)
    lab = rng.uniform(1, 2.6, rows).round(3)
    seen = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(365, size=rows), unit="D")
    ill = np.where(lab + rng.normal(0, 0.3, rows) > 1.8, "yes", "no")
    return pd.DataFrame({"id": range(rows), "lab": lab, "seen": seen.strftime("%F"), "y": ill})


def study_of(table, **settings):
    scenario = {"data": {"target": "y", "test_after": SPLIT}, "engine": {"name": "local"}}
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    return prepare(load_scenario(scenario, overrides), table, reproducible=True)


def ids(study):
    return [set(rows.frame["id"]) for rows in (study.population.train, study.population.test)]


@pytest.mark.parametrize("cell", ["2023-01-02", "2023-12-30", "", "soon", "9999-12-31", "47"])
def test_one_rows_date_changes_no_public_fact_and_moves_no_other_row(cell):
    table = visits()
    other = table.assign(seen=table.seen.where(table.id != 7, cell))
    first, second = study_of(table), study_of(other)
    assert first.plan.metadata == second.plan.metadata and first.plan.digest == second.plan.digest
    assert first.plan.metadata.rows == first.plan.metadata.held_out_rows == (180,) * 5
    assert [each - {7} for each in ids(first)] == [each - {7} for each in ids(second)]
    train, test = ids(second)
    assert (7 in train, 7 in test) == (cell == "2023-01-02", cell in ("2023-12-30", "9999-12-31"))
    assert not train & test and "seen" not in second.plan.metadata.layout.columns


def test_the_plan_is_the_same_wherever_the_date_falls_among_the_rows():
    table = visits()
    mostly_later = table.assign(seen=table.seen.where(table.id % 2 == 0, "2024-05-05"))
    first, second = study_of(table).plan, study_of(mostly_later).plan
    assert first.sites == second.sites and first.scenario == second.scenario


def test_a_later_row_reaches_nothing_but_the_score():
    table = visits(3000)
    is_later = table.seen > "2023-09-30"
    changed = table.astype({"lab": object})
    changed.loc[is_later, ["lab", "y"]] = ["haemolysed", "yes"]
    changed.loc[is_later & (table.id % 8 == 0), "y"] = "withdrew"
    first, second = (
        execute(study_of(each, data__ignore=["id"], partition__sites=2), save=False)
        for each in (table, changed)
    )
    assert first.model.encoder == second.model.encoder
    np.testing.assert_array_equal(*(get_weights(each.model.module) for each in (first, second)))
    assert first.metrics["auc"] > 0.85 and len(first.held_out.targets) == is_later.sum()
    assert first.noised_score.noised_rows == pytest.approx(is_later.sum(), rel=0.15)
    # The divisor counts the blanks, and the model is calibrated all the same.
    assert first.metrics["calibration_slope"] == pytest.approx(1, abs=0.25)
    assert first.metrics["mean_predicted"] == pytest.approx(
        first.metrics["mean_observed"], abs=0.05
    )
    assert "split assignments" not in first.privacy.neighbours


def test_replacing_a_row_pays_for_its_move_from_training_to_the_score():
    settings = {"training__sampling_rate": 0.002, "training__local_steps": 1, "rounds": 2}
    declared = {"data__classes": ["no", "yes"]}
    kinds = {"data__features": ["lab"], "data__columns": {"lab": {"bounds": [1, 3]}}}
    privacy = execute(study_of(visits(), **settings | declared | kinds), save=False).privacy
    site = privacy.sites[0]
    both = accounting.epsilon([*site.events, *site.held_out_events], delta=privacy.delta)
    assert site.held_out_events and privacy.epsilon < both <= privacy.epsilon_replacement


def test_a_budget_for_replacement_pays_for_that_move_too():
    declared = {"data__classes": ["no", "yes"], "data__features": ["lab"]}
    declared |= {"data__columns": {"lab": {"bounds": [1, 3]}}, "rounds": 3}
    settings = {"training__sampling_rate": 0.007, "training__local_steps": 100}
    plan = study_of(visits(), **settings | declared).plan
    parts = plan.planned_events(0), plan.held_out_events(0)
    stayed = [accounting.epsilon(each, delta=plan.delta, neighbours="replace") for each in parts]
    moved = accounting.epsilon([*parts[0], *parts[1]], delta=plan.delta)
    budget = Budget(20, 1e-4, neighbours="replace")
    spend(plan, budget, key=None)
    assert budget.spent.epsilon >= moved > max(stayed)


def test_a_person_is_never_in_both_parts_and_moves_no_one_else():
    table = visits().assign(who=lambda rows: rows.id // 2)
    study = study_of(table, data__person_column="who")
    train, test = ids(study)
    assert train == set(table.id[table.seen <= "2023-09-30"])
    assert test == set(table.id[table.groupby("who").seen.transform("min") > "2023-09-30"])
    assert study.plan.metadata.rows == study.plan.metadata.held_out_rows == (90,) * 5
    assert any("same person" in note for note in study.population.notes)
    with pytest.raises(fedsim.InputError, match='cannot be "record"'):
        study_of(table, data__person_column="who", privacy__unit="record")
    several = load_scenario(study.plan.scenario, {"privacy.max_sites_per_person": 2})
    with pytest.raises(fedsim.InputError, match="pay for both"):
        make_plan(several, study.plan.metadata, deployed=True)


def test_a_computation_counts_each_row_once():
    study = study_of(visits(), data__test_sites=["site-2"])
    assert study.plan.metadata.rows[1] == 0 and study.population.test.counts(5)[1] == 180
    assert (
        isinstance(metadata := study.plan.metadata.unsplit(), PublicMetadata)
        and metadata.rows == (180,) * 5
    )


@pytest.mark.parametrize(
    ("cells", "value", "later"),
    [
        (["2024-01-01 23:59", "2024-01-02 00:00"], "2024-01-01", [1]),
        (["2024-01-01 12:00", "2024-01-01 12:01"], "2024-01-01T12:00:00", [1]),
        (["2024-01-01T12:30+01:00", "2024-01-01T12:30Z"], "2024-01-01T14:00:00+02:00", [1]),
        (["31.12.2023", "2.1.2024"], date(2024, 1, 1), [1]),
        ([2023, 2024], 2023, [1]),
    ],
)
def test_the_value_is_the_last_that_is_trained_on(cells, value, later):
    table = visits(2).assign(seen=cells)
    known = {"data__classes": ["no", "yes"], "data__columns": {"id": {"kind": "number"}}}
    study = study_of({"only": table}, data__test_after=SPLIT | {"value": value}, **known)
    assert ids(study) == [{0}, set(later)]


@pytest.mark.parametrize(
    ("split", "complaint"),
    [
        ({"value": "2030-01-01"}, "no row that could be used has seen after 2030-01-01"),
        ({"value": "2000-01-01"}, "every row that could be used"),
        ({"value": 2023}, "is a number, but most cells of 'seen' are not"),
        ({"column": "lab"}, "is a date, but most cells of 'lab' are not"),
        ({"value": "01/02/2023"}, "write a date as"),
        ({"column": "sen"}, "seen"),
    ],
)
def test_mistakes_are_named(split, complaint):
    with pytest.raises(fedsim.InputError, match=complaint):
        study_of(visits(), data__test_after=SPLIT | split)
