"""`describe`, `compare` and `kaplan_meier`: against statsmodels, and over repeated studies."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from statsmodels.stats.contingency_tables import Table2x2
from statsmodels.stats.proportion import (
    confint_proportions_2indep,
    proportion_confint,
    proportions_ztest,
)
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW

import fedsim
from fedsim import dp
from fedsim.errors import InputError

ARMS = {"arm": ["placebo", "drug"]}
SCHEMA = {
    "age": {"bounds": (18, 100)},
    "sex": {"categories": ["F", "M"]},
    "died": {"categories": [0, 1]},
    "arm": {"categories": ARMS["arm"]},
}
EXACT = {"epsilon": 1e9, "delta": 1e-5, "schema": SCHEMA, "by": "arm"}
NOISY = EXACT | {"epsilon": 1}
FOLLOWED = {"time": "days", "event": "died", "horizon": 300}


def trial(rows=2000, *, seed=0, effect=0.0):
    random = np.random.default_rng(seed)
    is_drug = random.random(rows) < 0.4
    death = random.exponential(900 * np.exp(effect * is_drug))
    last_seen = random.uniform(0, 800, rows)
    return pd.DataFrame(
        {
            "arm": np.where(is_drug, "drug", "placebo"),
            "age": random.normal(60 + 4 * effect * is_drug, 8 + 3 * is_drug).clip(18, 100),
            "sex": random.choice(["F", "M"], rows, p=[0.3, 0.7]),
            "days": np.minimum(death, last_seen),
            "died": (death < last_seen) * 1,
        }
    )


TRIAL = trial(effect=0.25)
PLACEBO, DRUG = (TRIAL[TRIAL.arm == arm] for arm in ARMS["arm"])


def test_with_no_noise_the_difference_of_means_is_welchs():
    release = dp.compare(TRIAL, "age", **EXACT)
    plain = CompareMeans(DescrStatsW(DRUG.age), DescrStatsW(PLACEBO.age))
    row = release.value.loc["difference of means"]
    assert [row.lower, row.upper] == approx(plain.tconfint_diff(usevar="unequal"), abs=1e-4)
    assert row.standard_error == approx(plain.std_meandiff_separatevar, rel=1e-4)
    assert row.p_value == approx(plain.ttest_ind(usevar="unequal")[1], rel=1e-3)
    assert [row.control, row.treated_rows] == approx([PLACEBO.age.mean(), len(DRUG)], abs=1e-4)
    wider = plain.tconfint_diff(alpha=0.01, usevar="unequal")
    assert np.ravel(release.interval(0.99)) == approx(wider, abs=1e-4)


def test_with_no_noise_the_risks_are_the_plain_ones():
    table = dp.compare(TRIAL, "died", **EXACT).value
    events, rows = [DRUG.died.sum(), PLACEBO.died.sum()], [len(DRUG), len(PLACEBO)]
    plain = Table2x2(np.column_stack([events, np.subtract(rows, events)]))
    newcombe = confint_proportions_2indep(events[0], rows[0], events[1], rows[1], method="newcomb")
    limits = table[["lower", "upper"]].to_numpy()
    assert list(table.index) == ["risk difference", "risk ratio", "odds ratio"]
    assert table.estimate[1:].tolist() == approx([plain.riskratio, plain.oddsratio], rel=1e-5)
    errors = [plain.log_riskratio_se, plain.log_oddsratio_se]
    assert table.standard_error[1:].tolist() == approx(errors, rel=1e-4)
    assert limits[0] == approx(newcombe, abs=1e-6)
    assert limits[1:] == approx(
        np.array([plain.riskratio_confint(), plain.oddsratio_confint()]), rel=2e-3
    )
    assert table.p_value.iloc[0] == approx(proportions_ztest(events, rows)[1], rel=1e-4)


def test_with_no_noise_and_times_on_the_grid_the_curves_are_kaplan_and_meiers():
    table = TRIAL.assign(days=np.ceil(TRIAL.days / 15) * 15)
    table["arm"] = table.arm.mask(table.sex == "F", "other")
    terms = EXACT | {"by": {"arm": ["placebo", "drug", "other"]}}
    curves = dp.kaplan_meier(table, **FOLLOWED, **terms).value
    for arm, rows in table.groupby("arm"):
        plain, own = SurvfuncRight(rows.days, rows.died), curves[curves.arm == arm][1:]
        assert own.survival.tolist() == approx(plain.surv_prob[:20], abs=1e-5)
        assert (own.upper - own.lower)[5:].tolist() == approx(
            3.92 * plain.surv_prob_se[5:20], rel=0.02
        )
        assert own.at_risk.tolist() == (plain.n_risk - plain.n_events)[:20].tolist()
        assert own.events.tolist() == plain.n_events[:20].cumsum().tolist()
    plain = survdiff(table.days.clip(upper=300), table.died * (table.days <= 300), table.arm)
    assert curves.p_value[0] == approx(plain[1], rel=1e-3)


def test_censoring_between_times_or_at_the_horizon_does_not_bend_a_curve():
    table = trial(20_000)
    table = table.assign(days=table.days.clip(upper=300), died=table.died * (table.days < 300))
    curve = dp.kaplan_meier(table, times=[20, 100, 200], **FOLLOWED, **EXACT | {"by": None}).value
    plain = SurvfuncRight(table.days, table.died)
    assert curve.time.tolist() == [0, 20, 100, 200, 300]
    truth = plain.surv_prob[plain.surv_times.searchsorted(curve.time[1:]) - 1]
    assert curve.survival[1:].tolist() == approx(truth, abs=5e-4)


def test_with_no_noise_table_1_is_the_plain_one():
    table = TRIAL.assign(age=TRIAL.age.round().mask(TRIAL.index < 300), sex=TRIAL.sex[100:])
    release = dp.describe(table, ["age", "sex"], **EXACT)
    found = release.value.set_index("arm")
    for arm, rows in table.groupby("arm"):
        age, women, men = (row for _, row in found.loc[arm].iterrows())
        assert [age.estimate, age.sd] == approx([rows.age.mean(), rows.age.std()], abs=1e-3)
        assert [age.lower, age.upper] == approx(
            DescrStatsW(rows.age.dropna()).tconfint_mean(), abs=1e-3
        )
        assert age[["q1", "median", "q3"]].tolist() == rows.age.quantile([0.25, 0.5, 0.75]).tolist()
        assert [age.rows, age.missing] == [len(rows), rows.age.isna().sum()]
        counts = rows.sex.value_counts()
        assert [women["count"], men["count"], men.missing] == [
            counts.F,
            counts.M,
            rows.sex.isna().sum(),
        ]
        wilson = proportion_confint(counts.F, counts.sum(), method="wilson")
        assert [women.lower, women.upper] == approx(wilson, abs=1e-6)
    assert "age, median (IQR)" in str(release) and str(release).count("Missing, n") == 2


def within(low, high, found):
    return low <= np.mean(found) <= high


def test_comparisons_cover_and_keep_their_size_where_the_noise_outweighs_sampling(stream):
    terms = NOISY | {"epsilon": 0.15, "stream": stream}
    studies = [trial(seed=seed) for seed in range(250)]
    for column, nulls in ("age", [0]), ("died", [0, 1, 1]):
        tables = [dp.compare(each, column, **terms).value for each in studies]
        plain = dp.compare(studies[0], column, **EXACT).value
        assert (tables[0].standard_error > 1.3 * plain.standard_error).all()
        assert within(0.92, 0.98, [(t.lower <= nulls) & (t.upper >= nulls) for t in tables])
        assert within(0.02, 0.08, [t.p_value.iloc[0] < 0.05 for t in tables])
        assert within(0.42, 0.58, [t.p_value.iloc[0] < 0.5 for t in tables])


@pytest.mark.parametrize("delta", [1e-5, pytest.param(0, marks=pytest.mark.slow)])
def test_bands_cover_and_the_log_rank_test_keeps_its_size(delta, stream):
    terms = NOISY | {"epsilon": 0.4, "delta": delta, "times": 6, "stream": stream}
    tables = [dp.kaplan_meier(trial(seed=seed), **FOLLOWED, **terms).value for seed in range(150)]
    curves = pd.concat(tables).query("time > 0")
    truth = np.exp(-curves.time / 900)
    assert within(0.925, 0.975, (curves.lower <= truth) & (truth <= curves.upper))
    assert within(0.01, 0.09, [t.p_value[0] < 0.05 for t in tables])
    assert within(0.4, 0.6, [t.p_value[0] < 0.5 for t in tables])
    assert all(
        (t.groupby("arm")[["survival", "at_risk"]].diff() <= 0).sum().min() == 12 for t in tables
    )


def test_table_1s_limits_cover(stream):
    terms = NOISY | {"by": None, "stream": stream}
    studies = (trial(seed=seed).query("arm == 'placebo'") for seed in range(100))
    found = pd.concat(dp.describe(each, ["age", "sex"], **terms).value for each in studies)
    truth = found.category.map({"F": 0.3, "M": 0.7}).fillna(60)
    assert within(0.91, 0.985, (found.lower <= truth) & (truth <= found.upper))
    ages = found[found.column == "age"]
    for name, truth, widest in ("sd", 8, 9), ("q1", 54.604, 4), ("median", 60, 4):
        assert within(0.93, 1, (ages[f"{name}_lower"] <= truth) & (truth <= ages[f"{name}_upper"]))
        assert (ages[f"{name}_upper"] - ages[f"{name}_lower"]).median() < widest


def test_quantiles_by_brackets_find_heaps_and_a_skewed_bulk_in_loose_bounds(stream):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"cost": random.lognormal(5, 1, 9000), "pressure": random.normal(15, 2, 9000).round() * 10}
    )
    bounds = {"cost": (0, 1e6), "pressure": (0, 300)}
    release = dp.quantiles(
        table, method="brackets", bounds=bounds, epsilon=1, delta=1e-6, stream=stream
    )
    truth, (lower, upper) = (
        table.quantile([0.25, 0.5, 0.75]).T.stack().to_numpy(),
        release.interval(),
    )
    assert release.value["pressure"].tolist() == [140, 150, 160]
    assert ((lower <= truth) & (truth <= upper) & (upper < 1.35 * lower)).all()
    with pytest.raises(InputError, match="rows of rank"):
        dp.median(table, bounds=bounds, epsilon=1).interval()


@pytest.mark.parametrize("rows", [0, 12])
def test_with_too_few_rows_there_is_no_figure_and_a_note_says_so(rows, stream):
    table, terms = TRIAL[:rows], NOISY | {"stream": stream}
    for release in (
        dp.describe(table, ["age", "sex"], **terms),
        dp.compare(table, "age", **terms),
        dp.compare(table, "died", **terms),
        dp.kaplan_meier(table, **FOLLOWED, **terms),
    ):
        assert release.value[["lower", "upper"]].isna().all(axis=None)
        assert "too little information" in str(release)


def test_with_no_event_among_the_controls_a_ratio_has_no_upper_limit():
    release = dp.compare(
        TRIAL.assign(died=TRIAL.died * (TRIAL.arm == "drug")),
        "died",
        **NOISY | {"stream": dp.SecretStream.from_seed(0)},
    )
    table = release.value
    assert np.isinf(table.upper[1:]).all() and (table.lower[1:] > 5).all()
    assert table.lower["risk difference"] > 0.1 and "bound a ratio" in str(release)


def test_a_curve_stops_where_too_few_are_at_risk(stream):
    release = dp.kaplan_meier(TRIAL, **FOLLOWED | {"horizon": 1000}, **NOISY, stream=stream)
    curves = release.value
    assert curves.survival[curves.time <= 500].notna().all()
    assert curves.survival[curves.time > 800].isna().all() and "up to the horizon" in str(release)


def test_undeclared_columns_are_found_within_the_one_charge(stream):
    random, budget = np.random.default_rng(0), dp.Budget(3, 1e-5)
    table = trial(6000).assign(
        rare=random.random(6000) < 0.005, cost=random.lognormal(3, 0.6, 6000)
    )
    found = dp.describe(
        table, ["rare", "cost"], epsilon=3, delta=1e-5, budget=budget, stream=stream
    ).value
    truth = [1 - table.rare.mean(), table.rare.mean(), table.cost.mean()]
    assert found.category.tolist() == [0, 1, None] and len(budget.entries()) == 1
    assert ((found.lower < truth) & (truth < found.upper)).all()
    assert len(dp.compare(table, "died", by=ARMS, epsilon=1, stream=stream).value) == 3


def test_codes_for_missing_are_left_out():
    table = TRIAL.assign(
        age=TRIAL.age.mask(TRIAL.index % 2 == 0, -9), died=TRIAL.died.mask(TRIAL.index % 2 == 0, 9)
    )
    schema = SCHEMA | {
        "age": SCHEMA["age"] | {"missing": [-9]},
        "died": {"categories": [0, 1], "missing": [9]},
    }
    for ask in (
        lambda *a, **k: dp.compare(*a, "age", **k),
        lambda *a, **k: dp.describe(*a, ["age", "died"], **k),
        lambda *a, **k: dp.kaplan_meier(*a, **FOLLOWED, **k),
    ):
        coded, plain = (
            ask(table, **EXACT | {"schema": schema}).value,
            ask(TRIAL[1::2], **EXACT).value,
        )
        assert coded.lower.tolist() == approx(plain.lower.tolist(), abs=1e-3)
    undeclared = dp.describe(
        table, ["age"], **EXACT | {"schema": {"age": {"missing": [-9]}}, "by": None}
    )
    assert undeclared.value.estimate[0] == approx(TRIAL.age[1::2].mean(), abs=1e-3)


def test_events_in_an_undeclared_code_give_no_curve():
    table = TRIAL.assign(died=TRIAL.died + 1)
    release = dp.kaplan_meier(table, **FOLLOWED, **EXACT | {"schema": None, "by": ARMS})
    assert release.value[["survival", "at_risk"]].isna().all(axis=None)
    assert len(release.notes) == 1 and "Declare its categories" in str(release)
    declared = dp.kaplan_meier(
        table, **FOLLOWED, **EXACT | {"schema": SCHEMA | {"died": {"categories": [1, 2]}}}
    )
    plain = dp.kaplan_meier(TRIAL, **FOLLOWED, **EXACT).value
    assert declared.value.survival.tolist() == approx(plain.survival.tolist(), abs=1e-5)
    assert "The event is that died is 2." in declared.notes


def test_a_persons_copied_rows_do_not_narrow_an_interval():
    people = dp.People(pd.concat([TRIAL] * 3).reset_index(), person="index", max_rows=3)
    for ask in (
        lambda data: dp.compare(data, "age", **EXACT),
        lambda data: dp.compare(data, "died", **EXACT),
        lambda data: dp.kaplan_meier(data, **FOLLOWED, **EXACT),
    ):
        tripled, plain = ask(people).value, ask(TRIAL).value
        assert (tripled.upper - tripled.lower).tolist() == approx(
            (plain.upper - plain.lower).tolist(), rel=0.01
        )
        assert tripled.p_value.iloc[0] == approx(plain.p_value.iloc[0], rel=0.03)


def test_groups_may_be_crossed_filtered_found_or_named_like_a_figure():
    table = TRIAL.rename(columns={"sex": "count"})
    by = ARMS | {"count": ["M", "F"]}
    found = dp.describe(table, "age", **EXACT | {"by": by}, where={"died": 1}).value
    truth = table[table.died == 1].groupby(["arm", "count"]).age.mean()
    assert found.estimate.tolist() == approx(
        truth[zip(found.arm, found.count_, strict=True)].tolist(), abs=1e-3
    )
    for rows, groups in (2000, 2), (1, 0):
        terms = {"by": "sex", "epsilon": 20, "delta": 1e-9, "schema": {"age": SCHEMA["age"]}}
        assert len(release := dp.describe(TRIAL[:rows], "age", **terms).value) == groups
        assert release.sex.nunique() == groups and str(dp.describe(TRIAL[:rows], "age", **terms))
        assert str(dp.kaplan_meier(TRIAL[:rows], **FOLLOWED, **terms)).count("sex: ") == groups


def test_sites_give_the_tables_answers_with_their_own_noise_in_the_limits():
    widths = {}
    for noise in ("shared", "local"):
        with fedsim.open_sites(TRIAL, sites=9, noise=noise, reproducible_seed=0) as sites:
            asked = [
                dp.compare(sites, "age", **NOISY),
                dp.describe(sites, ["age", "sex"], **NOISY),
                dp.kaplan_meier(sites, **FOLLOWED, **NOISY),
            ]
            assert all(each.sites == tuple(sites.site_names) for each in asked)
        widths[noise] = np.array([(r.value.upper - r.value.lower).mean() for r in asked])
        assert (
            asked[0].value.lower.item()
            < DRUG.age.mean() - PLACEBO.age.mean()
            < asked[0].value.upper.item()
        )
    assert (widths["local"] > 1.5 * widths["shared"]).all()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda **k: dp.compare(TRIAL, "age", by={"arm": ["a", "b", "c"]}, **k), "two groups"),
        (lambda **k: dp.compare(TRIAL, "age", by="arm", **k), "two groups"),
        (lambda **k: dp.compare(TRIAL, "arm", by=ARMS, **k), "makes the groups"),
        (lambda **k: dp.compare(TRIAL, "sex", by=ARMS, **k), "Declare its categories"),
        (lambda **k: dp.describe(TRIAL, ["age", "sex"], **k), "'sex' are private"),
        (lambda **k: dp.describe(TRIAL, ["age"], quartiles=["days"], **k), "not among"),
        (lambda **k: dp.kaplan_meier(TRIAL, **FOLLOWED, times=[10, 400], **k), "to the horizon"),
        (lambda **k: dp.kaplan_meier(TRIAL, **FOLLOWED, times=0, **k), "times"),
        (lambda **k: dp.kaplan_meier(TRIAL, **FOLLOWED | {"time": "sex"}, **k), "numbers"),
    ],
)
def test_a_mistake_costs_nothing(ask, message):
    budget = dp.Budget(1, 1e-5)
    with pytest.raises(InputError, match=message):
        ask(epsilon=1, delta=1e-6, budget=budget)
    assert not budget.entries()


def test_the_stroke_trials_curves_are_within_half_a_point(real_data):
    from fedsim.data.named import data_set

    paths = data_set("stroke-trial").find() or pytest.skip("needs the stroke trial")
    table = pd.read_csv(paths[0], usecols=["TD", "DIED", "RXASP"], encoding="latin-1").dropna()
    terms = {"time": "TD", "event": "DIED", "horizon": 180, "epsilon": 3, "delta": 1e-5}
    with fedsim.open_sites(table, sites=6, noise="shared", reproducible_seed=0) as sites:
        curves = dp.kaplan_meier(sites, by={"RXASP": ["N", "Y"]}, **terms).value.query("time > 0")
    for arm, own in curves.groupby("RXASP"):
        plain = SurvfuncRight(*table[arm == table.RXASP][["TD", "DIED"]].to_numpy().T)
        truth = plain.surv_prob[plain.surv_times.searchsorted(own.time, "right") - 1]
        assert own.survival.tolist() == approx(truth, abs=0.005)
