"""`glm` and `proportional_hazards`. benchmarks/coverage.py has these simulations at full size."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedsim
from fedsim import dp
from fedsim.dp.queries import Answer, CodedTable
from fedsim.dp.statistics.regression.design import Design, Number
from fedsim.dp.statistics.regression.families import Linear, Point
from fedsim.dp.statistics.regression.sums import (
    ResidualCounts,
    ScoreAndCurvature,
    ScoreProducts,
    Specification,
)
from fedsim.errors import InputError

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/coverage.py")))
FAMILIES = ["logistic", "linear", "poisson", "hazards"]
EXACT = {"epsilon": 1e7, "delta": 1e-5}
TERMS = {"epsilon": 1, "delta": 1e-5}


@pytest.fixture
def random():
    return np.random.default_rng(5)


def pooled(columns, random):
    return bench.PooledSum(pd.DataFrame(columns), bench.NOISE_FACTORS["shared"], random)


def strays(table, truth):
    """Each estimate's distance from the truth, in its standard errors."""
    return ((table.estimate - truth) / table.standard_error).to_numpy()


def assert_honest(distances, most_refused=0.1):
    """Errors that were a third too small, or half too large, would fail."""
    distances = np.asarray(distances)
    assert np.isnan(distances).mean() < most_refused
    assert 0.72 < np.sqrt(np.nanmean(distances**2)) < 1.28


@pytest.mark.parametrize("case", [*FAMILIES, "linear, skewed", "poisson, overdispersed"])
def test_with_no_noise_it_is_the_plain_fit(case, random, stream):
    table, _ = bench.study(case, 1500, random)
    ours = bench.private_fit(case, table, epsilon=1e7, stream=stream).value
    plain = bench.plain_study(case, table)
    assert list(ours) == ["estimate", "standard_error", "lower", "upper", "p_value"]
    assert list(ours.index) == list(plain.index)
    assert np.abs(strays(plain, ours.estimate)).max() < 0.05
    ratios = (ours.standard_error / plain.standard_error).tolist()
    assert ratios == pytest.approx([1] * len(ours), abs=0.06 if case == "hazards" else 0.01)


@pytest.mark.parametrize("case", bench.CASES)
def test_the_errors_cover_sampling_and_noise_within_twelve_rounds(case):
    found = bench.simulate(case, 2000, [(1, "shared")], fits=14, seed=1)
    assert_honest(strays(found, found.truth), most_refused=0.4 if "4%" in case else 0.1)
    assert found.rounds.max() <= 12
    if case in FAMILIES:
        plain = bench.plain_study(case, bench.study(case, 2000, np.random.default_rng(0))[0])
        assert 1.05 < (found.standard_error / plain.standard_error[found.index]).median() < 1.55


@pytest.mark.slow
@pytest.mark.parametrize("case", bench.CASES)
def test_intervals_cover_as_often_as_they_say(case):
    found = bench.summary(bench.simulate(case, 2000, [(1, "shared"), (3, "local")], 200, seed=2))
    assert 0.93 < found["coverage"] < 0.97 and found["refused"] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_term_with_no_effect_is_rejected_as_often_as_the_test_says(family):
    cases = [case for case in bench.CASES if case.startswith(family)]
    settings = {"settings": [(1, "shared"), (3, "local")], "seed": 2, "tests": 5}
    fits = [bench.simulate(case, 2000, fits=240 // len(cases), **settings) for case in cases]
    found = bench.summary(pd.concat(fits))
    assert found["nulls"] > 2000  # two on each table's term, for a deviation of at most 0.007
    assert 0.03 < found["null rejected"] < 0.07


def test_the_columns_agree_with_each_other_and_with_the_release(random):
    table, _ = bench.study("logistic", 2000, random)
    release = bench.private_fit("logistic", table, epsilon=3)
    value = release.value
    assert (value.upper - value.estimate).tolist() == pytest.approx(release.error.tolist())
    assert release.error.tolist() == pytest.approx((1.959964 * value.standard_error).tolist())
    assert ((value.p_value < 0.05) == (value.lower * value.upper > 0)).all()
    assert "sampling and noise" in str(release)


def test_references_interactions_filters_and_missing_cells_are_as_in_a_formula(random, stream):
    import statsmodels.formula.api as smf

    table, _ = bench.study("linear", 3000, random)
    table = table.astype({"arm": object, "stage": object}).assign(ward=random.integers(0, 4, 3000))
    table["y"] += (table.stage == "I") * (table.age / 20 + (table.arm == "drug"))
    clean = table[300:].query("ward > 0")
    table.loc[:99, "age"], table.loc[100:199, "stage"], table.loc[200:299, "y"] = -1, "IV", np.nan
    release = dp.glm(
        table,
        "y",
        features=["age", "pressure", "arm", "stage"],
        family="linear",
        schema=bench.SCHEMA | {"age": {"missing": [-1]}},
        reference={"stage": "ii"},
        interactions=["age:stage", ("arm", "stage"), "age:pressure"],
        where={"ward": [1, 2, 3]},
        stream=stream,
        **EXACT,
    )
    arm, stage = "C(arm, Treatment('placebo'))", "C(stage, Treatment('II'))"
    plain = smf.ols(f"y ~ age * pressure + (age + {arm}) * {stage}", clean).fit(cov_type="HC0")
    for long, short in ((arm, "arm"), (stage, "stage"), ("[T.", "[")):
        plain.model.data.xnames[:] = [name.replace(long, short) for name in plain.model.data.xnames]
    names = plain.model.data.xnames
    assert sorted(release.value.index) == sorted(names)
    ours = release.value.loc[names]
    assert np.abs((ours.estimate.to_numpy() - plain.params.to_numpy()) / plain.bse).max() < 0.02
    assert ours.standard_error.tolist() == pytest.approx(plain.bse.tolist(), rel=0.01)
    assert f"About {len(clean):,} rows were fitted" in release.notes[0]


def test_large_overdispersed_counts_leave_the_slope_unbiased(random):
    """Clipping the highest counts most would put it a standard error too low."""
    found = []
    for _ in range(30):
        x = random.normal(size=3000)
        y = random.poisson(200 * np.exp(0.6 * x) * random.gamma(4, 1 / 4, 3000))
        fit = dp.glm(pooled({"x": x, "y": y}, random), "y", features="x", family="poisson", **TERMS)
        found.append(strays(fit.value.loc[["x"]], 0.6))
    assert abs(np.mean(found)) < 0.6
    assert_honest(found)


@pytest.mark.parametrize(
    ("case", "column"),
    [("logistic", "age"), ("linear", "y"), ("poisson", "y"), ("hazards", "days")],
)
def test_a_code_for_missing_costs_no_more_than_a_blank(case, column, random):
    table, _ = bench.study(case, 4000, random)
    terms = {"features": ["age", "arm"], "schema": {"arm": bench.SCHEMA["arm"]}, **TERMS}
    terms["schema"][column] = {"missing": [-999, 9999]}
    gaps, errors = random.random(len(table)) < 0.2, []
    for code in (np.nan, -999, 9999):
        sums = pooled(table.assign(**{column: table[column].mask(gaps, code)}), random)
        if case == "hazards":
            fit = dp.proportional_hazards(sums, time="days", event="y", horizon=730, **terms)
        else:
            fit = dp.glm(sums, "y", family=case, **terms)
        errors.append(fit.value.standard_error["age"])
    assert errors == pytest.approx([errors[0]] * 3, rel=0.3)


def test_columns_with_no_bounds_find_their_own_scale(random):
    found = []
    for _ in range(12):
        year, cost = random.integers(2010, 2021, 4000), random.lognormal(9, 1, 4000)
        y = 1e-6 * (year - 2015 + cost / 1e4 + 3 * random.normal(size=4000))
        sums = pooled({"year": year, "cost": cost, "y": y}, random)
        found.append(dp.glm(sums, "y", features=["year", "cost"], family="linear", **TERMS).value)
    assert_honest([strays(each, [-2015e-6, 1e-6, 1e-10]) for each in found])
    assert pd.concat(found).standard_error["year"].median() < 1.5 * 3e-6 / (10 * 4000) ** 0.5


@pytest.mark.parametrize("tail", ["costs", "outliers"])
def test_the_linear_family_estimates_the_mean_and_not_the_middle(tail, random):
    found = []
    for _ in range(12):
        group = random.random(5000) < 0.5
        if tail == "costs":
            y = (random.random(5000) < 0.25) * random.exponential(1 + group) * 1.2
        else:
            y = random.normal(size=5000) + 10 * (random.random(5000) < 0.03 * (1 + group))
        sums = pooled({"group": group, "y": y}, random)
        found.append(dp.glm(sums, "y", features="group", family="linear", **TERMS).value)
    assert np.abs(np.mean([strays(each, 0.3) for each in found], axis=0)).max() < 0.9
    assert pd.concat(found).standard_error["Intercept"].median() < 0.06


def test_hazard_ratios_hold_with_times_in_whole_days_and_a_far_horizon(random):
    found = []
    for _ in range(4):
        x = random.normal(size=5000)
        days = np.floor(200 * (random.exponential(size=5000) / np.exp(x)) ** 2)
        sums = pooled({"x": x, "days": days.clip(max=180), "died": days < 180}, random)
        asked = {"time": "days", "event": "died", "horizon": 1e4, "features": "x"}
        found.append(dp.proportional_hazards(sums, **asked, epsilon=3, delta=1e-5).value)
    assert pd.concat(found).estimate.mean() == pytest.approx(1, abs=0.035)


def test_events_after_the_horizon_are_censored(random, stream):
    drug, days = random.integers(0, 2, 4000), random.exponential(100, 4000)
    days = np.where(days > 50, 50 + (days - 50) * (1 + 4 * drug), days)
    table = pd.DataFrame({"drug": drug, "days": days, "died": "yes"})
    asked = {"time": "days", "event": "died", "features": "drug", "stream": stream, **EXACT}
    early, late = (dp.proportional_hazards(table, horizon=each, **asked) for each in (50, 500))
    assert abs(early.value.estimate["drug"]) < 0.15 and late.value.upper["drug"] < -0.5


def test_a_persons_rows_count_as_one_cluster(random, stream):
    import statsmodels.api as sm

    person = np.arange(1000).repeat(4)
    table = pd.DataFrame({"person": person, "x": random.normal(size=1000)[person]})
    table["y"] = table.x + random.normal(size=1000)[person] + random.normal(0, 0.3, 4000)
    model = sm.OLS(table.y, sm.add_constant(table.x))
    plain = model.fit(cov_type="cluster", cov_kwds={"groups": person}).bse.tolist()
    assert min(plain / model.fit().bse) > 1.7
    asked = {"features": "x", "family": "linear", **EXACT}
    people = dp.People(table, person="person", max_rows=5)
    errors = dp.glm(people, "y", stream=stream, **asked).value.standard_error
    assert errors.tolist() == pytest.approx(plain, rel=0.02)
    spread = table.assign(site=np.arange(4000) % 2)  # each person is split, and wholly alike
    terms = {"person_column": "person", "max_rows_per_person": 2, "max_sites_per_person": 2}
    with fedsim.open_sites(spread, site_column="site", **terms) as sites:
        errors = dp.glm(sites, "y", **asked).value.standard_error
    assert errors.tolist() == pytest.approx(plain, rel=0.05)


class Dropping:
    """Five sites, each of which answers a round if `answers(site, round)`."""

    site_names, noise_factor, rounds = tuple("abcde"), 1.5**0.5, 0

    def __init__(self, table, answers, random):
        self.columns, self.table, self.answers, self.random = list(table), table, answers, random

    def __call__(self, measurements):
        self.rounds += 1
        sites = tuple(site for site in range(5) if self.answers(site, self.rounds))
        sums = pooled(self.table[self.table.site.isin(sites)], self.random)
        return [Answer(each.values, each.deviation, sites) for each in sums(measurements)]


@pytest.mark.parametrize("leaves_at", [4, 10, "any time"])
def test_when_unlike_sites_drop_out_the_intervals_hold_for_those_named(leaves_at, random):
    def answers(site, number):
        if leaves_at == "any time":
            return site < 2 or random.random() < 0.7
        return site < 4 or number < leaves_at

    found, site, named = [], np.arange(3000) % 5, set()
    for _ in range(12):
        x = random.normal(size=3000)
        y = (site == 4) * (1 + x) + random.normal(size=3000)
        sites = Dropping(pd.DataFrame({"site": site, "x": x, "y": y}), answers, random)
        release = dp.glm(sites, "y", features="x", family="linear", epsilon=2, delta=1e-5)
        found.append(strays(release.value, ("e" in release.sites) / len(release.sites)))
        named.add("".join(release.sites))
        assert len(release.sites) == 5 or ", ".join(release.sites) in release.notes[-1]
    assert np.sqrt(np.mean(np.square(found))) < 1.35
    assert leaves_at != 4 or named == {"abcd"}


def lacking(kind, random, rows=3000):
    x, group = random.normal(size=rows), random.choice(["a", "b"], rows)
    y = (random.random(rows) < expit(x)) * 1
    columns = {"x": x, "z": random.normal(size=rows), "group": group, "y": y}
    changes = {
        "a repeated column": {"z": 2 * x},
        "a constant column": {"z": np.full(rows, 3)},
        "no events": {"y": 0 * y},
        "an outcome of 1 and 2": {"y": y + 1},
        "no complete row": {"z": np.full(rows, np.nan)},
        "a group with no events": {"y": y * (group == "a")},
    }
    table = pd.DataFrame(columns | changes.get(kind, {}))
    schema = {"group": {"categories": ["a", "b", "c"]}, "*": {"bounds": (-8, 8)}}
    asked = {"features": ["x", "z", "group"], "family": "logistic", "schema": schema, **TERMS}
    return dp.glm(pooled(table[: 40 if kind == "few rows" else None], random), "y", **asked)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("few rows", "too few rows"),
        ("no complete row", "too few rows"),
        ("no events", "too little information"),
        ("a repeated column", "cannot tell x, z from"),
        ("a constant column", "cannot tell z from"),
        ("an outcome of 1 and 2", "An event must be 0 or 1"),
    ],
)
def test_with_too_little_information_it_says_so_and_gives_no_interval(kind, reason, random):
    release = lacking(kind, random)
    assert release.value.isna().all(axis=None)
    assert reason in release.notes[0]


@pytest.mark.parametrize("kind", ["an empty category", "a group with no events"])
def test_one_term_can_be_refused_while_others_stand(kind, random):
    release = lacking(kind, random)
    refused = ["group[c]"] if "empty" in kind else ["group[b]", "group[c]"]
    assert list(release.value.index[1:][release.value.lower[1:].isna()]) == refused
    assert f"{', '.join(refused)}. Raise epsilon" in release.notes[0]
    assert abs(strays(release.value, 1)[1]) < 3


def test_a_group_with_no_events_seldom_gets_an_interval(random):
    given = 0
    for _ in range(12):
        group, x = random.random(5000) < 0.2, random.normal(size=5000)
        sums = pooled(
            {"group": group, "x": x, "y": (random.random(5000) < expit(x)) & ~group}, random
        )
        value = dp.glm(sums, "y", features=["group", "x"], family="logistic", **TERMS).value
        given += value.lower.notna()["group"]
    assert given <= 1


def test_the_event_is_yes_or_the_second_category_or_not_the_reference(random, stream):
    table = pd.DataFrame({"x": random.normal(size=2000)})
    is_event = random.random(2000) < expit(table.x)

    def slope(no, yes, categories=None, **more):
        data = table.assign(y=np.where(is_event, yes, no))
        asked = {"schema": {"y": {"categories": categories}}, "stream": stream, **EXACT, **more}
        return round(
            dp.glm(data, "y", features="x", family="logistic", **asked).value.estimate["x"]
        )

    assert slope("N", "Y") == slope("no", "yes", ["yes", "no"]) == slope(1, 2, [1, 2]) == 1
    assert slope("alive", "dead", ["alive", "dead"], reference={"y": "dead"}) == -1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"schema": None}, "'arm' are private. Declare its categories"),
        ({"schema": {"arm": {"categories": ["drug"]}}}, "two categories or more"),
        ({"schema": {"arm": {"categories": [*map(str, range(300))]}}}, "201 terms, not 301"),
        ({"outcome": "stage"}, "must have two categories"),
        ({"outcome": "stage", "family": "linear"}, "does not hold numbers"),
        ({"outcome": "age"}, "an outcome is not a feature"),
        ({"reference": {"arm": "none"}}, "not a declared category"),
        ({"reference": {"stage": "II"}}, "reference must map features"),
        ({"reference": "placebo"}, "reference must map features"),
        ({"interactions": ["age:stage"]}, "two of the features"),
        ({"interactions": ["age:age"]}, "two of the features"),
        ({"interactions": ["age:arm", "arm:age"]}, "listed twice"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_charged(change, message, random):
    table = bench.study("logistic", 50, random)[0].astype({"arm": "string", "stage": "string"})
    asked = {"outcome": "y", "features": ["age", "arm"], "family": "logistic", **TERMS}
    budget = dp.Budget(5, 1e-3)
    with pytest.raises(InputError, match=message):
        dp.glm(table, **asked | {"schema": bench.SCHEMA, "budget": budget} | change)
    assert not budget.entries()


@pytest.mark.parametrize("case", FAMILIES)
def test_a_row_adds_the_same_whatever_rows_are_there_and_at_most_the_bound(case, random):
    table, _ = bench.study(case, 300, random)
    asked = []

    class Watching(bench.PooledSum):
        def _answer(self, query, multiplier):
            asked.append((query, multiplier))
            return super()._answer(query, multiplier)

    bench.private_fit(case, Watching(table, 1, random), epsilon=8)
    spent = sum(multiplier**-2 for _, multiplier in asked)
    assert spent == pytest.approx(dp.gaussian_noise_for(epsilon=8, delta=1e-5) ** -2, rel=1e-6)
    table.loc[0, ["age", "y"]] = 1e9, 1 if case in ("logistic", "hazards") else 10**9
    one, others, both = (bench.CodedTable(each) for each in (table[:1], table[1:], table))
    for query, _ in asked:
        added = query.steps(one)
        assert (query.steps(both) - query.steps(others) == added).all()
        assert np.linalg.norm(added) <= bench.STEPS_PER_UNIT
        assert np.abs(added).sum() <= query.sensitivity.l1 * bench.STEPS_PER_UNIT
        assert type(query).model_validate_json(query.model_dump_json()) == query


@pytest.mark.slow
def test_the_stroke_trials_ratios_are_within_two_pooled_errors(real_data):
    table, asked, plain = bench.stroke_trial()
    with fedsim.open_sites(table, site_column="COUNTRY", noise="shared", reproducible_seed=0) as s:
        for name, ours in bench.stroke_fits(s, asked).items():
            assert np.abs(strays(plain[name], ours.estimate[plain[name].index])).max() < 2


def test_a_row_that_lacks_a_feature_has_no_residual_even_where_the_coefficients_are_zero():
    design, family = Design(features=(Number(column="x"),)), Linear(outcome=Number(column="y"))
    bounds = dict.fromkeys(["reach", "most_curvature", "clip", "follow_up"], 1.0)
    point = Point(coefficients=(0, 0), whitening=((1, 0), (0, 1)), **bounds)
    query = ResidualCounts(
        model=Specification(design=design, family=family), point=point, edges=(0,)
    )
    table = pd.DataFrame({"x": [1, np.nan, np.nan], "y": 1.0})
    assert query.steps(CodedTable(table)).sum() == query.steps(CodedTable(table[:1])).sum() > 0


@pytest.mark.parametrize("rows_per_person", [None, 2])
def test_a_large_tables_parts_add_up_to_exactly_its_sums(random, monkeypatch, rows_per_person):
    design, family = Design(features=(Number(column="x"),)), Linear(outcome=Number(column="y"))
    bounds = dict.fromkeys(["reach", "most_curvature", "clip", "follow_up"], 1.0)
    point = Point(coefficients=(0.1, 0.2), whitening=((1, 0), (0, 1)), **bounds)
    at = {"model": Specification(design=design, family=family), "point": point}
    queries = [ScoreAndCurvature(**at, exact=False, parts=(0.5, 0.5)), ScoreProducts(**at)]
    table = pd.DataFrame(random.normal(size=(2001, 2)), columns=["x", "y"])
    owners, persons = random.integers(2, size=2001), random.integers(-1, 200, 2001)
    units = {"persons": persons, "rows_per_person": rows_per_person} if rows_per_person else {}
    whole = CodedTable(table, owners, 2, **units)
    sums = [query.steps(whole) for query in queries]
    monkeypatch.setattr("fedsim.dp.queries.rows._ROWS_A_PART", 100)
    parted = CodedTable(table, owners, 2, **units)
    assert (len(whole.parts), len(parted.parts)) == (0, 5)
    for query, expected in zip(queries, sums, strict=True):
        assert expected.all()
        assert np.array_equal(query.steps(parted), expected)
