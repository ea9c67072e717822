"""Replays each statistic on a neighbouring table, feeding it the first run's noisy answers."""

import math

import numpy as np
import pandas as pd
import pytest

from fedsim import dp
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.statistics.survey import Survey
from fedsim.errors import BudgetExceededError, InputError

WARDS = {"ward": ["a", "b"]}
AGES = {"bounds": (18, 90)}
SCHEMA = {"age": AGES, "sex": {"categories": ["M", "F"]}}
STATISTICS = {
    "count": lambda data, **k: dp.count(data, where={"ward": "a"}, **k),
    "count by": lambda data, **k: dp.count(data, by=WARDS, **k),
    "histogram": lambda data, **k: dp.histogram(data, "age", by=WARDS, **AGES, **k),
    "sum": lambda data, **k: dp.sum(data, "age", bounds=(-20, 90), **k),
    "sum by": lambda data, **k: dp.sum(data, "age", bounds=(-90, 90), by=WARDS, **k),
    "mean": lambda data, **k: dp.mean(data, "age", **AGES, **k),
    "mean of rows": lambda data, **k: dp.mean(data, ["age", "cost"], rows=600, **AGES, **k),
    "mean with no bounds": lambda data, **k: dp.mean(data, ["age", "cost"], **k),
    "variance": lambda data, **k: dp.variance(data, "age", by=WARDS, **AGES, **k),
    "tree": lambda data, **k: dp.quantiles(data, "age", method="tree", **AGES, **k),
    "regression": lambda data, **k: dp.linear_regression(
        data, "age", features="cost", bounds=(0, 3000), **k
    ),
    "brackets": lambda data, **k: dp.quantiles(data, "age", method="brackets", **AGES, **k),
    "describe": lambda data, **k: dp.describe(data, ["age", "sex"], by=WARDS, schema=SCHEMA, **k),
    "means compared": lambda data, **k: dp.compare(data, "age", by=WARDS, schema=SCHEMA, **k),
    "risks compared": lambda data, **k: dp.compare(data, "sex", by=WARDS, schema=SCHEMA, **k),
    "curves": lambda data, **k: dp.kaplan_meier(
        data, time="cost", event="sex", horizon=2000, by=WARDS, schema=SCHEMA, **k
    ),
    "top down": lambda data, **k: dp.top_down(
        data, levels=["ward", "sex"], regions=[("a", "F"), ("a", "M"), ("b", "F")], **k
    ),
}
HIGH, LOW = (1e9, 1e9, "a", "F"), (-1e9, 1e9, "b", "F")


def loss_between(statistic, table, neighbour, **terms):
    """The distance between the two runs' exact answers, in scales of their noise."""
    first, shifts, perturb = [], [], Survey.perturb

    def record(self, steps, **asked):
        first.append((steps, asked, perturb(self, steps, **asked)))
        return first[-1][2]

    def replay(self, steps, **asked):
        earlier, asked_earlier, noisy = first[len(shifts)]
        assert asked == asked_earlier
        assert perturb(self, steps, **asked).noise == noisy.noise
        shifts.append((steps - earlier).ravel() / STEPS_PER_UNIT / noisy.noise.scale)
        return noisy

    releases = []
    for data, watcher in ((table, record), (neighbour, replay)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Survey, "perturb", watcher)
            releases.append(statistic(data, stream=dp.SecretStream.from_seed(0), **terms))
    assert len(shifts) == len(first)
    assert str(releases[0]) == str(releases[1])
    (event,) = releases[0].events
    if isinstance(event, dp.Gaussian):
        return np.linalg.norm(np.concatenate(shifts)) * event.noise_multiplier
    return np.abs(np.concatenate(shifts)).sum() / event.epsilon


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("delta", [0, 1e-6])
@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
@pytest.mark.parametrize("unit", ["record", "person"])
def test_a_neighbour_gets_the_same_calls_and_uses_at_most_the_whole_cost(
    name, delta, neighbours, unit, patients
):
    def with_unit(*row):
        rows = pd.DataFrame(list(row) * (1 if unit == "record" else 50), columns=patients.columns)
        table = pd.concat([rows.assign(id=-1), patients[:600].assign(id=range(600))])
        table = table.astype({"age": float, "cost": float})
        return table if unit == "record" else dp.People(table, person="id", max_rows=2)

    neighbour = with_unit(LOW) if neighbours == "replace" else with_unit()
    terms = {"epsilon": 4, "delta": delta, "neighbours": neighbours}
    used = loss_between(STATISTICS[name], with_unit(HIGH), neighbour, **terms)
    assert 0.4 < used <= 1


def test_a_statistic_cannot_spend_more_than_it_paid_for():
    privacy_filter = PrivacyFilter(epsilon=1)
    assert 4 / 3 <= privacy_filter.take(0.75) < 4 / 3 + 1e-8
    assert math.isclose(privacy_filter.share_for(5), 0.2, rel_tol=1e-8)
    with pytest.raises(BudgetExceededError):
        privacy_filter.take(0.26)


def test_a_budget_for_people_takes_only_releases_that_protect_people(patients):
    budget = dp.Budget(1)
    dp.count(dp.People(patients.assign(id=0), person="id"), epsilon=0.25, budget=budget)
    with pytest.raises(InputError, match="protects one person"):
        dp.count(patients, epsilon=0.25, budget=budget)
    own = dp.laplace(3, sensitivity=5, epsilon=0.25, unit="person", budget=budget)
    assert own.guarantee.endswith("one person")
    assert budget.spent.epsilon == 0.5


def test_one_far_date_is_clamped_like_any_outlier():
    ends = pd.Series(np.array(["1970-01-11"] * 99 + ["9999-12-31", "NaT"], "datetime64[us]"))
    for column in (ends, ends.dt.tz_localize("UTC")):
        assert dp.sum(column, bounds=(0, 20), epsilon=1e6).value == pytest.approx(1010, abs=0.01)


def test_a_date_is_listed_without_its_midnight():
    table = pd.DataFrame({"day": np.array(["2020-01-01", "2020-01-01T10:00"], "datetime64[s]")})
    assert dp.count(table, where={"day": "2020-01-01"}, epsilon=1e6).value == 1
