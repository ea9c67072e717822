"""A federation agrees on columns: a run picks its outcome and held-out sites, on today's tables."""

import numpy as np
import pandas as pd
import pytest

from fedsim.clients.messages import SCORE, TRAIN
from fedsim.deploy.terms import DataTerms
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.plan.files import load_scenario

CLEAR = {"privacy.noise_multiplier": 0.3, "training.sampling_rate": 1.0, "rounds": 3}
CLEAR |= {"training.learning_rate": 2.0, "training.local_steps": 10}
OTHER = {"data.classes": None}
COLUMNS = {
    "age": {"bounds": [20, 90]},
    "ward": {"categories": ["A", "B", "C"]},
    "days": {"kind": "number"},
    "died": {"categories": ["alive", "dead"]},
    "seen": {"kind": "date"},
}


@pytest.fixture(scope="module")
def local(federate):
    return federate(sites=3, runs=9, policy={"computations": ["training", "analysis"]}, **CLEAR)


def rows_of(local):
    return pd.concat(map(pd.read_csv, local.cast.scenario.data.files), ignore_index=True)


def test_any_agreed_column_is_an_outcome_and_the_usual_one_a_feature(local):
    rows, before = rows_of(local), local.spent(0)
    ages = local.run(overrides={"data.target": "age", "training.learning_rate": 0.2, **OTHER})
    assert (ages.task, list(ages.columns)) == ("regression", ["ward", "pulse", "ill"])
    assert np.corrcoef(ages.model.predict(rows), rows.age)[0, 1] > 0.75
    wards = local.run(overrides={"data.target": "Ward", "data.positive": "A", **OTHER})
    assert wards.classes == ("B", "A")
    assert (wards.model.predict(rows) == rows.ward).mean() > 0.55
    assert ages.privacy.sites[0].rows == wards.privacy.sites[0].rows == 240
    assert local.spent(0) - before == pytest.approx(2 * ages.privacy.epsilon, rel=0.02)


def test_each_outcome_has_its_own_rows_and_the_same_counts_and_split(federate):
    local = federate(sites=3, **{"data.person_column": "patient", "data.ignore": None})
    folder, terms = local.cast.sites[0], local.cast.coordinator.federation.terms
    table = pd.read_csv(folder.table).assign(pulse=np.arange(300.0))
    table.loc[:49, "ill"], table.loc[40:99, "age"], table.loc[:9, "patient"] = None, None, None
    table.to_csv(folder.table, index=False)
    local.restart(0)
    data = local.sites[0].service.data

    def pulses(held_out=False, **changes):
        scenario = load_scenario(local.cast.scenario, {f"data.{k}": v for k, v in changes.items()})
        layout, positive = terms.layout_for(scenario), terms.positive_for(scenario)
        return [{*rows.frame.pulse} for rows in data.parts(layout, positive, held_out=held_out)]

    usual, ages = pulses(), pulses(target="age", classes=None)
    assert usual[0] | usual[1] == {*range(50, 300)}
    assert ages[0] | ages[1] == {*range(10, 40), *range(100, 300)}  # but not the nameless
    assert not usual[0] & ages[1] and not usual[1] & ages[0]
    assert pulses(held_out=True) == [set(), usual[0] | usual[1]]
    assert pulses(held_out=True, target="age", classes=None) == [set(), ages[0] | ages[1]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                {"training.calibrated": True},
                {"data.columns": None},
                {"model.kind": "boosted", "rounds": None},
                {"model.hidden": [4], "strategy.name": "scaffold"},
                {"data.person_column": "patient", "data.ignore": None},
                {"privacy.unit": "site", "privacy.noise": "shared"},
                {"stopping.keep_best": True, "data.group_column": "ward"},
            )
        ),
    ],
    ids="+".join,
)
def test_an_outcome_that_no_row_has_is_answered_like_any_other(federate, settings):
    """An error, or another count, would tell for nothing whether some row has a pulse of 999."""
    local = federate(**{"rounds": 2, **settings})
    table = local.cast.sites[1].table
    table.write_text(table.read_text() + "south-0,50,A,999,no\n")
    asked = {"data.target": "pulse", "data.columns.pulse": None, "data.classes": [998, 999]}
    result = local.run(overrides=asked)
    assert {record.participants for record in result.rounds} == {4}
    assert local.released(0) == local.released(1)
    assert not [each for each in local.cast.sites[0].log().entries() if "refusal" in each.what]


@pytest.mark.slow
def test_a_time_and_an_event_make_a_survival_outcome(local):
    asked = {"data.target": "age", "data.event": "ill", "data.features": ["ward"], **OTHER}
    result = local.run(overrides=asked)
    assert (result.task, result.horizon) == ("survival", 90)
    risks = result.model.predict_survival(pd.DataFrame({"ward": ["A", "B"]}), [65])[65]
    assert risks[0] < risks[1]  # ward A falls ill younger


@pytest.mark.slow
def test_a_site_that_the_federation_holds_out_can_train_and_another_be_held_out(federate):
    local = federate(runs=2, rounds=1, **{"data.test_sites": ["west"]})
    with pytest.raises(InputError, match="no site 'sooth'"):
        local.run(overrides={"data.test_sites": ["sooth"]})
    result = local.run(overrides={"data.test_sites": ["south"]})
    assert result.test_sites == ("south",)
    assert [site.held_out_rows for site in result.privacy.sites] == [60, 300, 60, 60]
    assert local.released(1) == {SCORE: 1} and local.released(3) == {TRAIN: 1, SCORE: 1}


def test_a_federation_needs_no_target():
    terms = DataTerms.of(load_scenario({"data": {"columns": COLUMNS}}))

    def outcome(**data):
        scenario = load_scenario({"data": {"columns": COLUMNS, **data}})
        layout = terms.layout_for(scenario)
        return layout.task, layout.classes, len(layout.columns), terms.positive_for(scenario)

    assert outcome(target="died") == ("classification", ("alive", "dead"), 4, None)
    assert outcome(target="ward", positive="C") == ("classification", ("not C", "C"), 4, ("C",))
    assert outcome(target="days", task="regression") == ("regression", (), 4, None)
    assert outcome(target="days", event="died") == ("survival", (), 3, ("dead",))
    for data, complaint in [
        ({}, "Name the column to predict"),
        ({"target": "days"}, "List its classes"),
        ({"target": "days", "classes": ["no", "yes"]}, "holds numbers, and never 'no'"),
        ({"target": "ward", "task": "regression"}, "needs numbers"),
        ({"target": "seen", "task": "regression"}, "needs numbers"),
        ({"target": "days", "event": "ward"}, "data.positive"),
        ({"target": "dead"}, "no column 'dead'"),
    ]:
        with pytest.raises(InputError, match=complaint):
            outcome(**data)


def test_a_grown_table_serves_new_runs_and_the_spending_stays(federate):
    local = federate(sites=3, runs=2, rounds=2)
    table = local.cast.sites[0].table
    text = table.read_text()
    grown = text + text.partition("\n")[2].replace("north", "new")
    first = local.run(on_round=lambda record: table.write_text(grown))
    assert first.privacy.sites[0].rows == 240 and first.rounds[-1].participants == 3
    assert [site.rows for site in local.run().privacy.sites] == [480, 240, 240]
    assert local.spent(0) == pytest.approx(4, abs=0.05)
    table.write_text("age,secret\n1,2\n")
    with pytest.raises(ProtocolError, match="north: The site's table has changed, and cannot be"):
        local.run()
    assert b"secret" not in b"".join(local.heard)


@pytest.mark.parametrize("row", ["north-0,50,A,70,no\n", ""], ids=["grown", "corrected"])
def test_a_run_whose_table_has_changed_says_what_to_do_and_that_works(federate, row):
    local = federate(sites=3, rounds=2, **{"privacy.noise": "shared"})
    table = local.cast.sites[0].table
    text = table.read_text()

    def change(record):
        table.write_text(text.replace(",A,", ",B,", 1) + row)
        local.restart(0)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        local.run("run", on_round=change)
    with pytest.raises(TrainingError, match=r"north: .*start a new run.*put back the file"):
        local.run("run", resume=True)
    table.write_text(text)
    result = local.run("run", resume=True)
    assert [record.participants for record in result.rounds] == [3, 3]
    assert len(local.cast.sites[0].budget().entries()) == 1
