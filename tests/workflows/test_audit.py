import json
import math
from functools import cache

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from torch import nn

from fedsim.calibrated import row_sums
from fedsim.cli.main import main
from fedsim.clients import messages, site
from fedsim.clients.journal import Journal
from fedsim.clients.messages import TRAIN
from fedsim.clients.training.scorecard import Scorecard
from fedsim.core import Computation, PrivacyTarget, Query, Stage
from fedsim.data.discovery import exact_layout
from fedsim.data.reading import heading
from fedsim.data.shuffling import Shuffle
from fedsim.dp import privacy_filter
from fedsim.dp.budget import Budget
from fedsim.dp.queries import query as clipping
from fedsim.dp.queries import rows as query_rows
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import cross_entropy, trainer
from fedsim.dp.sgd import noise as sgd_noise
from fedsim.errors import InputError
from fedsim.plan import units
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.stages import StagedPlan
from fedsim.workflows import preparation
from fedsim.workflows.audit import audit, auditor
from fedsim.workflows.audit.files import check_files

pytestmark = pytest.mark.end_to_end

SCENARIO = {
    "rounds": 6,
    "data": {"generate": {"rows": 400, "features": 5}},
    "partition": {"sites": 4},
    "training": {"sampling_rate": 0.8, "local_steps": 1},
    "privacy": {"epsilon": 4.0},
}
LOCAL = {"training.local_steps": 2, "rounds": 8}
SHARED = {"privacy.noise": "shared", "rounds": 8}
CENTRAL = {"privacy.noise": "central", "rounds": 8}
PERSONS = {"privacy.unit": "person", "data.generate.rows_per_person": 2.0}
OF_TRAINING = {"noise", "clipping", "fresh noise", "ledger", "model clipping"}
OF_ANY_RUN = {"sum bound", "sum noise", "fresh sum noise", "sum errors", "spending"}
OF_ANY_RUN |= {"lone values", "public facts", "secret split"}


@pytest.fixture(autouse=True, scope="module")
def files_checked_once():
    """Those checks do not depend on the scenario."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auditor, "check_files", cache(check_files))
        yield


def read_classes_for_free(monkeypatch):
    monkeypatch.setattr(preparation, "find_layout", lambda pool, *_, **__: exact_layout(pool))


def take_any_first_row_for_a_header(monkeypatch):
    monkeypatch.setattr(heading, "_doubt", lambda *_: None)


def split_by_the_seed(monkeypatch):
    monkeypatch.setattr(Shuffle, "fresh", lambda seed, **_: Shuffle(seed=seed))


@pytest.mark.parametrize(
    ("plant", "failures"),
    [
        (read_classes_for_free, ["public facts", "lone values"]),
        (take_any_first_row_for_a_header, ["lone values"]),
        (split_by_the_seed, ["secret split"]),
    ],
)
def test_a_leak_between_the_file_and_the_shareable_folder_is_caught(monkeypatch, plant, failures):
    plant(monkeypatch)
    assert {check.name for check in check_files() if not check.passed} >= {*failures}


@pytest.fixture
def audited(tmp_path):
    def run(overrides=None, scenario=SCENARIO, **options):
        options = {"shadows": 0, "reproducible": True, "out": tmp_path / "audit"} | options
        return audit(scenario, overrides=overrides, **options)

    return run


def scale_the_noise(monkeypatch, factor=0.25):
    draw = trainer.gaussians
    monkeypatch.setattr(trainer, "gaussians", lambda *a, **options: draw(*a, **options) * factor)


def skip_the_clipping(monkeypatch):
    add = trainer.add_clipped
    monkeypatch.setattr(trainer, "add_clipped", lambda terms, norms: add(terms, 1e9 * norms))


def repeat_the_noise(monkeypatch):
    def stream(seed, message):
        return SecretStream.from_seed(0, message.metadata.dst_node_id)

    monkeypatch.setattr(messages, "secret_stream", stream)


def reset_the_ledger(monkeypatch):
    append = Journal.append

    def forgetting(journal, entries):
        if any(release.purpose == TRAIN for release in entries.releases):
            journal._counts.clear()
        append(journal, entries)

    monkeypatch.setattr(Journal, "append", forgetting)


@pytest.mark.parametrize("noise", [LOCAL, SHARED, CENTRAL], ids=["local", "shared", "central"])
def test_the_product_passes_with_a_bound_of_at_least_half_its_claim(audited, noise):
    found = audited(noise)
    assert found.epsilon_claimed == pytest.approx(4, rel=0.01)
    assert 2 <= found.epsilon_lower_bound <= found.epsilon_claimed
    assert found.passed and {check.name for check in found.checks} == OF_TRAINING | OF_ANY_RUN


@pytest.mark.parametrize(
    "noise", [LOCAL, pytest.param(SHARED, marks=pytest.mark.slow)], ids=["local", "shared"]
)
@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (scale_the_noise, "noise"),
        (skip_the_clipping, "clipping"),
        (repeat_the_noise, "fresh noise"),
        (reset_the_ledger, "ledger"),
    ],
)
def test_a_planted_fault_lifts_the_bound_past_the_claim(audited, monkeypatch, plant, check, noise):
    plant(monkeypatch)
    found = audited(noise, canaries=20_000)
    assert found.epsilon_lower_bound > found.epsilon_claimed
    assert check in found.failures and not found.passed


@pytest.mark.slow
def test_the_attack_stays_sharp_when_canaries_are_rarely_sampled(audited):
    found = audited(SHARED | {"rounds": 20, "training.sampling_rate": 0.02}, canaries=50_000)
    assert found.passed and found.epsilon_lower_bound > 0.8


def test_noise_that_is_three_percent_short_fails_its_check(audited, monkeypatch):
    scale_the_noise(monkeypatch, 0.97)
    assert audited(canaries=20_000).failures == ("noise",)


def test_a_fault_in_clipping_the_scenarios_own_layers_is_caught(audited, monkeypatch):
    from fedsim.dp.sgd import Trainer

    train = Trainer.each_update

    def leaking(trainer, weights, jobs, **options):
        dense = jobs[0].shard.features.dtype.kind == "f"
        for places, updates in train(trainer, weights, jobs, **options):
            yield places, updates * (1.1 if dense else 1)

    monkeypatch.setattr(Trainer, "each_update", leaking)
    assert audited(canaries=1000).failures == ("model clipping",)


@pytest.mark.parametrize(
    "settings",
    [
        {"partition.sites": 1},
        {"strategy.name": "median", "secure_aggregation.enabled": False},
        {"strategy.name": "scaffold", "strategy.fraction": 0.5, "faults.dropout": 0.2, "rounds": 4},
        {"privacy.noise": "shared", "partition.sites": 12, "privacy.colluders": 3},
        {"privacy.noise_multiplier": 1.5, "data.task": "regression", "model.hidden": [8]},
        PERSONS | {"privacy.max_sites_per_person": 2},
        PERSONS | {"privacy.max_sites_per_person": 2, "privacy.noise": "shared"},
    ],
    ids=lambda settings: ",".join(settings),
)
@pytest.mark.slow
def test_other_scenarios_pass_and_the_attack_has_teeth(audited, settings):
    found = audited({"rounds": 2, **settings}, canaries=5000)
    assert found.passed and found.epsilon_lower_bound > 0.3
    assert found.inversion[0].error < 1e-4


@pytest.mark.parametrize(
    "privacy",
    [
        {"noise_multiplier": 1e-5, "clip_norm": 1e-6},
        {"epsilon": 0.01, "clip_norm": 1e4, "noise": "shared", "delta": 1e-9},
    ],
)
def test_extreme_settings_raise_no_false_alarm(audited, privacy):
    settings = {"privacy": privacy, "rounds": 2, "training.learning_rate": 1e-6}
    assert audited(settings, canaries=1000).passed


def test_the_site_with_the_largest_target_is_the_one_audited(audited):
    found = audited({"privacy.site_epsilon": {"site-2": 6.0}}, canaries=1000)
    assert found.white_box.site == "site-2"
    assert found.epsilon_claimed == pytest.approx(6, rel=0.01)


@pytest.fixture
def default_run(audited):
    """Calibrated training on a table of which nothing is declared."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 3)), columns=["a", "b", "c"])
    table = table.assign(y=table["a"] + rng.normal(size=3000) > 0, who=np.arange(3000) // 2)

    def run(**overrides):
        options = {"target": "y", "sites": 3, "canaries": 1000}
        ignore = [] if "data.person_column" in overrides else ["who"]
        return audited({"rounds": 20, **overrides}, table, ignore=ignore, **options)

    return run


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"data.person_column": "who", "model.hidden": [8]}, marks=pytest.mark.slow)],
)
def test_every_release_of_a_default_run_is_measured(default_run, settings):
    found = default_run(**settings)
    measured = {check.name: check.measured for check in found.checks}
    assert found.passed and measured.keys() == OF_TRAINING | OF_ANY_RUN | {"discovery noise"}
    assert found.sums["rows"] > 2 and found.sums["score"] == 1
    for name in ("sum bound", "model clipping", "spending"):
        assert measured[name] == pytest.approx(1, abs=0.02)


def leave_calibration_sums_uncut(monkeypatch):
    for module in (row_sums, clipping):
        monkeypatch.setattr(module, "cut", lambda vectors, _: vectors)
    roots = clipping._in_roots
    monkeypatch.setattr(clipping, "_in_roots", lambda v, unit, most: roots(v, unit=unit, most=1e15))


def count_held_out_rows_twice(monkeypatch):
    steps = Scorecard.steps
    monkeypatch.setattr(Scorecard, "steps", lambda *given: 2 * steps(*given))


def understate_the_worst_label(monkeypatch):
    kind = type(cross_entropy())
    ratio = kind.worst_label_ratio
    monkeypatch.setattr(kind, "worst_label_ratio", lambda *given: 0.9 * ratio(*given))


def shorten_the_noise_on_sums(monkeypatch, module=site, factor=0.96):
    def add(steps, *, deviation, stream):
        return add_noise(steps, deviation=factor * deviation, stream=stream)

    monkeypatch.setattr(module, "add_noise", add)


def shorten_the_noise_on_discovery(monkeypatch):
    shorten_the_noise_on_sums(monkeypatch, privacy_filter, 0.9)


def leave_calibration_out_of_the_report(monkeypatch):
    trained = units.trained_unit
    monkeypatch.setattr(units, "trained_unit", lambda *given: trained(*given)._replace(row_sums=()))


@pytest.mark.parametrize(
    ("plant", "failure"),
    [
        (leave_calibration_sums_uncut, "sum bound"),
        pytest.param(count_held_out_rows_twice, "sum bound", marks=pytest.mark.slow),
        pytest.param(understate_the_worst_label, "model clipping", marks=pytest.mark.slow),
        (shorten_the_noise_on_sums, "sum noise"),
        pytest.param(shorten_the_noise_on_discovery, "discovery noise", marks=pytest.mark.slow),
        pytest.param(leave_calibration_out_of_the_report, "spending", marks=pytest.mark.slow),
    ],
)
def test_a_fault_in_any_release_of_a_default_run_is_named(default_run, monkeypatch, plant, failure):
    plant(monkeypatch)
    assert default_run().failures == (failure,)


class Age(Query):
    flaw: str = ""

    @property
    def l2_bound(self):
        return 50.0

    def per_row(self, rows, public):
        ages = rows.numbers("age")
        if self.flaw == "fails on a huge value" and (ages > 1e6).any():
            raise OverflowError("too old")
        return ages - np.nansum(ages) / max(1, len(ages)) if self.flaw == "centres" else ages


class Ages(Computation):
    flaw: str = ""

    def plan(self, metadata, privacy):
        return (Stage("ages", (Age,), privacy.cost(), max_calls=3),)

    def run(self, aggregator):
        queries = [Age(flaw=self.flaw)] * 2
        return [aggregator.sum("ages", queries, shares=[0.1, 0.2]) for _ in range(3)]


ANALYSES = {
    "analysis": [
        {"name": "age", "kind": "mean", "column": "age", "by": "ward"},
        {"name": "patients", "kind": "count"},
    ]
}
OWN = {"computation": {"kind": Ages}}
VISITS = {"data.person_column": "who", "data.ignore": [], "privacy.max_rows_per_person": 2}


@pytest.fixture
def computed(audited):
    rng = np.random.default_rng(0)
    columns = {"age": {"bounds": [0, 100]}, "ward": {"categories": ["A", "B"]}}
    table = pd.DataFrame({"age": rng.integers(18, 90, 600), "ward": rng.choice(["A", "B"], 600)})

    def run(what, settings=None, **options):
        scenario = {"data": {"columns": columns, "ignore": ["who"]}, "partition": {"sites": 4}}
        rows = table.assign(who=np.arange(600) // 3)
        return audited(settings, scenario | what, data=rows, **options)

    return run


@pytest.mark.parametrize(
    ("what", "settings"),
    [
        (ANALYSES, {"faults.dropout": 0.2}),
        (ANALYSES, VISITS | {"privacy.max_sites_per_person": 2}),
        ({"synthesis": {"method": "mst"}}, {"privacy.noise": "central"}),
        (OWN, {"privacy.noise": "shared", "partition.sites": 12, "privacy.colluders": 3}),
        (OWN, {"partition.sites": 1}),
    ],
)
def test_any_computation_is_audited_through_its_own_sums(computed, what, settings):
    found = computed(what, settings, reproducible=False)
    measured = {check.name: check.measured for check in found.checks}
    assert found.passed and measured.keys() >= OF_ANY_RUN and not found.white_box
    assert measured["sum bound"] == pytest.approx(1, abs=1e-3)
    assert found.epsilon_claimed == pytest.approx(3, rel=0.01) and found.sums
    assert "The claim stands." in (found.folder / "audit.html").read_text()


def test_a_query_that_reads_other_rows_breaks_its_bound(computed):
    assert computed(OWN, {"computation.flaw": "centres"}).failures == ("sum bound",)


def test_a_query_whose_error_depends_on_a_value_is_caught(computed):
    found = computed(OWN, {"computation.flaw": "fails on a huge value"})
    assert found.failures == ("sum errors",)
    assert "too old" in (found.folder / "audit.html").read_text()


def count_all_of_a_persons_rows(monkeypatch):
    monkeypatch.setattr(query_rows, "within_cap", lambda persons, _: np.ones(len(persons), bool))


def forget_the_colluders(monkeypatch):
    monkeypatch.setattr(Aggregation, "site_share", lambda own, n: own.threshold_for(n) ** -0.5)


def forget_the_servers_noise(monkeypatch):
    monkeypatch.setattr(Aggregation, "server_share", 0.0)


def repeat_the_noise_on_sums(monkeypatch):
    def add(steps, *, deviation, stream):
        return add_noise(steps, deviation=deviation, stream=SecretStream.from_seed(0))

    monkeypatch.setattr(site, "add_noise", add)


def report_half_of_the_cost(monkeypatch):
    monkeypatch.setattr(
        StagedPlan, "planned_events", lambda plan, _: PrivacyTarget(1.5, plan.delta).cost()
    )


@pytest.mark.parametrize(
    ("plant", "settings", "failure"),
    [
        (count_all_of_a_persons_rows, VISITS, "sum bound"),
        (shorten_the_noise_on_sums, {}, "sum noise"),
        (forget_the_colluders, {"privacy.noise": "shared"}, "sum noise"),
        (forget_the_servers_noise, {"privacy.noise": "central"}, "sum noise"),
        (repeat_the_noise_on_sums, {}, "fresh sum noise"),
        (report_half_of_the_cost, {}, "spending"),
    ],
)
def test_a_fault_in_a_computations_sums_is_named(computed, monkeypatch, plant, settings, failure):
    plant(monkeypatch)
    assert computed(OWN, settings).failures == (failure,)


def test_a_computation_without_dp_has_no_claim_to_test(computed):
    found = computed(OWN, {"privacy.epsilon": math.inf}, quasi_identifiers=["ward"])
    assert found.passed and found.epsilon_claimed == math.inf and found.linkage.k > 200


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_site_level_privacy_is_tested_by_the_checks(audited, monkeypatch, tmp_path, noise):
    settings = {"privacy.unit": "site", "privacy.noise": noise}
    found = audited(settings)
    assert found.passed and "whole site" in found.not_run["Lower bound on epsilon"]
    draw = sgd_noise.gaussians
    monkeypatch.setattr(sgd_noise, "gaussians", lambda *a, **options: draw(*a, **options) * 0.9)
    assert audited(settings, out=tmp_path / "again").failures == ("noise",)


@pytest.mark.slow
def test_a_secret_cohort_of_sites_is_audited_with_sites_as_canaries(audited):
    settings = {"privacy.unit": "site", "privacy.noise": "central", "strategy.fraction": 0.5}
    found = audited({"rounds": 3, **settings})
    assert found.passed and found.epsilon_lower_bound > 0
    assert "trusted" in found.not_run["Inversion of a noised update"]


def test_without_dp_every_attack_succeeds(audited):
    memorising = {
        "privacy.epsilon": math.inf,
        "rounds": 1,
        "partition.sites": 1,
        "data.generate": {"rows": 200, "features": 40, "classes": 4, "signal": 0.1},
        "data.test_fraction": 0.5,
        "model.hidden": [32],
        "training": {"local_steps": 60, "sampling_rate": 1.0, "learning_rate": 0.5},
    }
    found = audited(memorising, canaries=2000, shadows=16)
    assert found.passed and found.epsilon_claimed == math.inf and found.epsilon_lower_bound > 3
    assert [each.attack for each in found.membership] == ["loss threshold", "likelihood ratio"]
    assert all(each.auc.lower > 0.7 for each in found.membership)
    assert json.loads((found.folder / "audit.json").read_text())["epsilon_claimed"] is None


def test_only_a_bare_update_is_inverted_and_only_the_page_shows_it(audited):
    images = {"data": {"dataset": "digits"}, "rounds": 1}
    found = audited(images, canaries=1000)
    errors = {each.update: each.error for each in found.inversion}
    assert errors["bare"] < 1e-4 and min(errors["masked"], errors["noised"]) > 1
    assert (found.folder / "audit.html").read_text().count("<img") == 12
    stored = json.loads((found.folder / "audit.json").read_text())["inversion"][0]
    assert {"batch_size": 1, "local_steps": 1, "batch_norm": "none"}.items() <= stored.items()
    assert "true" not in stored and "rebuilt" not in stored
    assert len(found.figures()["Example 1"].axes) == 4
    loaded = type(found).model_validate_json((found.folder / "audit.json").read_bytes()).figures()
    assert list(loaded) == [name for name in found.figures() if not name.startswith("Example")]


def test_attacks_that_do_not_apply_say_why(audited):
    def bag_of_words():
        return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 2))

    rng = np.random.default_rng(0)
    scenario = {"rounds": 1, "data": {"test_fraction": 0.0}, "model": {"factory": bag_of_words}}
    tokens = rng.integers(9, size=(50, 3)), rng.integers(2, size=50)
    found = audited(scenario=scenario, data=tokens, canaries=1000)
    assert found.passed and not found.membership and not found.inversion
    assert "tokens" in found.not_run["Gradient inversion"]
    assert "held-out" in found.not_run["Membership inference"]
    assert "arrays" in found.not_run["Linkage"]


def test_an_audit_charges_no_budget_and_calls_no_callback(audited, tmp_path):
    path, calls = tmp_path / "budget.sqlite", []
    Budget(0.1, 1e-5, path=path)
    settings = {"privacy.budget": str(path), "callback": calls.append}
    assert audited(settings, canaries=1000, reproducible=False).passed
    assert not calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"canaries": 5}, "canaries must be"),
        ({"shadows": 3}, "shadows must be"),
        ({"quasi_identifiers": ["age"]}, "no column 'age'"),
    ],
)
def test_bad_options_are_named(audited, options, message):
    with pytest.raises(InputError, match=message):
        audited(**options)


def test_the_command_writes_its_findings_and_exits_1_on_a_false_claim(tmp_path, monkeypatch):
    def invoke(out):
        options = ["--set", "rounds=4", "--canaries", "5000", "--shadows", "8"]
        options += ["--set", "training.local_steps=1", "--quasi", "mean_radius"]
        return CliRunner().invoke(main, ["audit", "hospitals", *options, "--out", str(out)])

    passed = invoke(tmp_path / "good")
    assert passed.exit_code == 0 and "The claim stands." in passed.output
    found = json.loads((tmp_path / "good" / "audit.json").read_text())
    assert 0 < found["epsilon_lower_bound"] <= found["epsilon_claimed"] <= 3 and found["passed"]
    assert len(found["membership"]) == 4 and found["linkage"]["quasi_identifiers"] == [
        "mean radius"
    ]
    assert "cannot be measured" in (tmp_path / "good" / "audit.html").read_text()
    assert invoke(tmp_path / "good").exit_code == 2

    skip_the_clipping(monkeypatch)
    failed = invoke(tmp_path / "bad")
    assert failed.exit_code == 1 and "The claim fails." in failed.output
    assert "The claim fails." in (tmp_path / "bad" / "audit.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [LOCAL, SHARED], ids=["local", "shared"])
def test_fresh_secret_noise_never_raises_a_false_alarm(audited, tmp_path, noise):
    found = [audited(noise, reproducible=False, out=tmp_path / str(each)) for each in range(20)]
    assert all(each.passed for each in found)
    assert np.mean([each.epsilon_lower_bound for each in found]) > 2
