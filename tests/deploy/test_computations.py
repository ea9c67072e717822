"""Analyses, synthesis and single statistics at deployed sites, which price each themselves."""

import sys

import pandas as pd
import pytest

import fedsim
from fedsim.data.named.trial import trial_table
from fedsim.deploy.site.policy import BUILT_IN, Policy
from fedsim.plan.files import load_scenario

MEAN = {"name": "age", "kind": "mean", "column": "age", "by": "ill"}
ANY = {"computations": BUILT_IN}


def deploy(local, out, *, resume=False, **settings):
    data = local.cast.scenario.data.model_dump(exclude={"target", "classes"}, exclude_none=True)
    scenario = load_scenario({"data": data, "privacy": {"epsilon": 2}, **settings})
    options = {"out": local.folder / out, "patience": 0, "transport": local, "resume": resume}
    return fedsim.deploy(local.cast.coordinator.path, scenario, **options)


def everyone(local):
    return pd.concat(map(pd.read_csv, local.cast.scenario.data.files))


def test_a_federation_that_trains_can_analyse_and_synthesise(federate):
    local = federate(policy=ANY, runs=2, rows=3000)
    result = deploy(local, "a", analysis=[MEAN, {"name": "rows", "kind": "count"}])
    truth = everyone(local).groupby("ill")["age"].mean().tolist()
    assert result.tables["age"]["estimate"].tolist() == pytest.approx(truth, abs=1)
    assert result.tables["rows"]["estimate"][0] == pytest.approx(12_000, abs=40)
    assert local.spent(0) == pytest.approx(2, rel=0.15)
    table = deploy(local, "s", synthesis={"rows": 4000}).tables["synthetic"]
    made = table.groupby("ill", observed=True)["age"].mean().tolist()
    assert made == pytest.approx(truth, abs=3)


def test_a_site_runs_only_the_kinds_that_its_policy_lists(federate):
    local = federate(policy={"computations": ["training", "analysis"]})
    with pytest.raises(fedsim.FedsimError, match=r"'synthesis'.*computations"):
        deploy(local, "s", synthesis={})
    assert local.spent(0) == 0
    assert Policy().computations == ("training",)  # as a site.toml without the key has it


def test_a_site_imports_no_computation_that_it_has_not_listed(federate, coordinator):
    local = federate(policy=ANY)
    hostile = coordinator(local.cast, local)
    settings = {"privacy": {"epsilon": 1}, "computation": {"kind": "no_such_module:Anything"}}
    assert "the site's policy has computations" in hostile.refusal(settings=settings)


def test_a_built_in_kind_is_never_taken_for_a_module(federate, coordinator, tmp_path, monkeypatch):
    (tmp_path / "training.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    local = federate()
    settings = {"privacy": {"epsilon": 1}, "computation": {"kind": "training"}}
    refusal = coordinator(local.cast, local).refusal(settings=settings)
    assert "training" not in sys.modules and "the site's policy has computations" in refusal


def test_a_blank_row_at_a_site_adds_nothing(federate):
    local = federate(policy=ANY)
    table = local.cast.sites[0].table
    rows = pd.read_csv(table)
    rows.iloc[:, 1:] = rows.iloc[:, 1:].mask(rows.index.to_series() >= 100)
    rows.to_csv(table, index=False)
    local.restart(0)
    result = deploy(local, "run", analysis=[{"name": "rows", "kind": "count"}])
    assert result.tables["rows"]["estimate"][0] == pytest.approx(1000, abs=30)


def test_a_statistic_that_lacks_a_site_says_so(federate, caplog):
    local = federate(policy=ANY)
    local.after = lambda site, reply: None if site == 3 and local.released(3) else reply
    with fedsim.connect(local.cast.coordinator.path, transport=local, patience=0) as sites:
        assert fedsim.dp.count(sites, epsilon=1, delta=1e-7).value == pytest.approx(900, abs=60)
    assert "lacks the rows of west" in caplog.text


def test_a_coordinator_and_a_site_that_die_mid_sum_resume_at_no_cost(federate):
    local, counts = federate(policy=ANY), [{"name": n, "kind": "count"} for n in "abc"]

    def die(site, reply):
        if site == 3 and len(local.released(3)) == 2:
            raise KeyboardInterrupt
        return reply

    local.after = die
    with pytest.raises(KeyboardInterrupt):
        deploy(local, "run", analysis=counts)
    spent, local.after = local.spent(0), lambda site, reply: reply
    local.restart(0)
    result = deploy(local, "run", analysis=counts, resume=True)
    assert [table["estimate"][0] for table in result.tables.values()] == pytest.approx(
        [1200] * 3, abs=50
    )
    assert local.spent(0) == spent > 0
    assert all([*local.released(site).values()] == [1, 1, 1] for site in range(4))


def test_each_statistic_over_a_connection_is_priced_by_the_sites(federate):
    local = federate(policy=ANY, rows=3000)
    with fedsim.connect(local.cast.coordinator.path, transport=local, patience=0) as sites:
        assert repr(sites).startswith("<Connection: 4 sites, protecting each record")
        mean = fedsim.dp.mean(sites, "age", bounds=(20, 90), epsilon=1, delta=1e-7)
        assert mean.value == pytest.approx(everyone(local)["age"].mean(), abs=3 * mean.error)
        assert 0 < (spent := local.spent(0)) <= 1.1
        median = fedsim.dp.median(sites, "pulse", epsilon=1, delta=1e-7)
        assert median.value == pytest.approx(70, abs=2)
        assert local.spent(0) > spent
        mine = fedsim.dp.Budget(10, 1e-5)
        with pytest.raises(fedsim.FedsimError, match="past the site's cap"):
            fedsim.dp.count(sites, epsilon=5, delta=1e-7, budget=mine)
        assert mine.spent.epsilon == 0


def test_a_connection_gives_a_studys_tables_and_names_the_sites_that_they_cover(federate):
    local = federate(policy=ANY, rows=3000, runs=3)
    rows, terms = (
        everyone(local),
        {"epsilon": 1, "delta": 1e-7, "schema": {"age": {"bounds": (20, 90)}}},
    )
    arms = {"ill": sorted(rows["ill"].unique())}
    with fedsim.connect(local.cast.coordinator.path, transport=local, patience=0) as sites:
        table = fedsim.dp.describe(sites, ["age"], by=arms, **terms).value
        curves = fedsim.dp.kaplan_meier(sites, time="age", event="ill", horizon=60, **terms).value
        before = local.spent(3)
        local.after = lambda site, reply: None if site == 3 and local.spent(3) > before else reply
        difference = fedsim.dp.compare(sites, "age", by=arms, **terms)
    means = rows.groupby("ill")["age"].mean().to_numpy()
    assert (abs(table.estimate - means) < 2 * (table.upper - table.lower)).all()
    assert curves.at_risk[0] == pytest.approx(len(rows), abs=200)
    row = difference.value.iloc[0]
    assert abs(row.estimate - (means[1] - means[0])) < 5 * row.standard_error
    assert len(difference.sites) == 3 and "west" not in difference.sites
    assert f"This covers only {', '.join(difference.sites)}." in str(difference)


@pytest.mark.slow
def test_a_regression_resumes_mid_fit_and_runs_over_a_connection(federate):
    local = federate(policy=ANY, rows=3000, runs=3)
    asked = {"outcome": "pulse", "features": ["age"], "family": "linear"}
    analysis = [{"name": "fit", "kind": "glm", **asked}]

    def die(site, reply):
        if site == 3 and sum(local.released(3).values()) == 9:
            raise KeyboardInterrupt
        return reply

    local.after = die
    with pytest.raises(KeyboardInterrupt):
        deploy(local, "run", analysis=analysis)
    spent, local.after = local.spent(0), lambda site, reply: reply
    resumed = deploy(local, "run", analysis=analysis, resume=True).tables["fit"].set_index("term")
    assert local.spent(0) == spent
    with fedsim.connect(local.cast.coordinator.path, transport=local, patience=0) as sites:
        asked_again = fedsim.dp.glm(sites, **asked, epsilon=2, delta=1e-7).value
    slope = everyone(local).pulse.cov(everyone(local).age) / everyone(local).age.var()
    for table in (resumed, asked_again):
        assert abs(table.estimate["age"] - slope) < 5 * table.standard_error["age"] < 0.5


@pytest.mark.parametrize("files", [1, 3])
def test_a_rehearsal_spends_nothing_on_columns_that_no_analysis_reads(files, federate, tmp_path):
    paths = [str(tmp_path / f"{number}.csv") for number in range(files)]
    for number, path in enumerate(paths):
        trial_table()[number::20].to_csv(path, index=False)
    data = {"files": paths, "columns": {"age": {"bounds": [18, 100]}, "days": {"bounds": [0, 730]}}}
    settings = {"data": data, "analysis": [{"name": "age", "kind": "mean", "column": "age"}]}
    local = federate(load_scenario(settings, {"partition.sites": 3} if files == 1 else {}))
    options = {"out": tmp_path / "run", "patience": 0, "transport": local}
    result = fedsim.deploy(local.cast.coordinator.path, local.cast.scenario, **options)
    assert result.analyses[0].share == 1
    assert result.tables["age"]["estimate"][0] == pytest.approx(66, abs=4)


def test_three_sites_can_share_the_noise_over_a_connection(federate):
    local = federate(sites=3, policy=ANY | {"noise": ["shared"]})
    terms = {"noise": "shared", "transport": local, "patience": 0}
    with fedsim.connect(local.cast.coordinator.path, **terms) as sites:
        count = fedsim.dp.count(sites, epsilon=1, delta=1e-7)
    assert count.value == pytest.approx(900, abs=3 * count.error)
