"""A coordinator with the right key, and any message at all."""

import shutil
import sqlite3
import sys
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import ConfigRecord
from hypothesis import given
from hypothesis import strategies as st

from fedsim.clients.messages import (
    ARRAYS,
    CONFIG,
    COUNTED_ROUND,
    ENCODER,
    SCALES,
    SCORE,
    TRAIN,
)
from fedsim.clients.training.scorecard import Scorecard
from fedsim.data.encoding.baseline import Baseline
from fedsim.deploy import packing
from fedsim.deploy.envelopes import Reply, SiteQuestion, SiteRequest, sign_request
from fedsim.deploy.proposal import Proposal, plan_of
from fedsim.deploy.site.site import FAILED
from fedsim.deploy.sums import Contexts
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.dp.schema import Column

POLICY = {"min_noise_multiplier": 0.3, "models": ["linear", "mlp"], "max_weights": 10_000}


@pytest.fixture(scope="module")
def local(federate):
    return federate(policy=POLICY, runs=10)


@pytest.fixture(scope="module")
def hostile(local, coordinator):
    return coordinator(local.cast, local)


def with_setting(hostile, key, value):
    """The proposal's fields with one setting changed."""
    section, _, last = key.rpartition(".")
    settings = dict(hostile.proposal.settings)
    if section:
        settings[section] = {**settings.get(section, {}), last: value}
    else:
        settings[last] = value
    return {"settings": settings}


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("model.factory", "planted:run", "code = []"),
        ("training.loss", "planted:run", "code = []"),
        ("training.correction", "planted:run", "code = []"),
        ("strategy.weighting", "planted:run", "imports none"),
        ("callback", "planted:run", "cannot set 'callback'"),
        ("model.weights", "start.safetensors", "cannot set 'model.weights'"),
        ("privacy.budget", "other.sqlite", "cannot set 'privacy.budget'"),
        ("data.files", ["other.csv"], "cannot set 'data.files'"),
        ("data.test_fraction", 0.9, "cannot set 'data.test_fraction'"),
        ("faults.poison", [{"site": "north", "scale": 1e9}], "cannot set 'faults.poison'"),
        ("engine.device", "cuda", "cannot set 'engine.device'"),
        ("reproducible", True, "cannot set 'reproducible'"),
        ("privacy", "none", "cannot set 'privacy'"),
        ("privacy.noise", "central", "noise = ['local']"),
        ("privacy.noise", "shared", "noise = ['local']"),
        ("privacy.unit", "site", "unit = 'record'"),
        ("model.kind", "cnn", "models = ['linear', 'mlp']"),
        ("secure_aggregation.enabled", False, "masking = True"),
        ("strategy.fraction", 0.5, "min_cohort = 3"),
        ("secure_aggregation.threshold", 2, "must be from 3 to 4"),
        ("training.learning_rate", 0.123, "derives another plan"),
    ],
)
def test_settings_outside_the_policy_are_refused(
    local, hostile, key, value, complaint, tmp_path, monkeypatch
):
    (tmp_path / "planted.py").write_text("run = print")
    monkeypatch.syspath_prepend(tmp_path)
    assert hostile.refusal() == ""
    assert complaint in hostile.refusal(**with_setting(hostile, key, value))
    assert "planted" not in sys.modules


def test_a_strategys_name_is_never_imported(hostile, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("run = print")
    monkeypatch.syspath_prepend(tmp_path)
    changes = with_setting(hostile, "strategy.name", "planted:run")
    digest = plan_of(Proposal(**dict(hostile.proposal) | changes)).digest
    assert hostile.refusal(**changes, plan_digest=digest) == ""
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"privacy.epsilon": float("inf")}, "adds no noise"),
        ({"privacy.noise_multiplier": 0}, "adds no noise"),
        ({"privacy.site_epsilon": {"north": 900}}, "min_noise_multiplier"),
        ({"model.hidden": [10_000, 10_000]}, "max_weights = 10000"),
        ({"model.hidden": [1 << 20] * 3}, "limit is"),
        ({"privacy.noise_multiplier": 500, "training.local_steps": 300_000}, "max_steps"),
    ],
)
def test_plans_outside_the_policy_are_refused(local, coordinator, overrides, complaint):
    assert complaint in coordinator(local.cast, local, overrides).refusal()


def test_shared_noise_must_stand_the_policys_colluders(federate, coordinator):
    local = federate(**{"privacy.noise": "shared"})
    assert "min_colluders = 1" in coordinator(local.cast, local, {"privacy.colluders": 0}).refusal()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"rows": (24_000, 240, 240, 240)}, "misstates"),
        ({"held_out_rows": (0, 60, 60, 60)}, "misstates"),
        ({"rows": (240, -5, 240, 240)}, "impossible"),
        ({"rows": (240,)}, "impossible"),
        ({"names": ("north", "a", "b", "c")}, "not those of the federation"),
    ],
)
def test_a_false_census_is_refused(hostile, changes, complaint):
    assert complaint in hostile.refusal(census=hostile.plan.metadata.model_copy(update=changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"target": "ward", "classes": ("A", "B")},
        {"classes": ("no", "No")},
        {"target": "patient"},
        {"target": "ward", "task": "regression", "classes": (), "columns": {"age": "number"}},
        {"columns": {"patient": "text"}},
        {"columns": {"ward": "number"}},
        {"columns": {}},
        {"declared": {"age": Column(missing=(50,))}},
        {"declared": {"*": Column(kind="date")}},
    ],
    ids=str,
)
def test_no_proposal_makes_a_site_read_its_rows_another_way(hostile, changes):
    metadata = hostile.plan.metadata
    metadata = metadata.model_copy(update={"layout": metadata.layout.model_copy(update=changes)})
    assert "joined" in hostile.refusal(census=metadata)


def test_shared_noise_must_cover_the_sites_that_a_person_may_be_at(federate, coordinator):
    persons = {"data.person_column": "patient", "data.ignore": None, "privacy.unit": "person"}
    local = federate(policy={"sites_per_person": 2}, **persons, **{"privacy.noise": "shared"})
    assert "sites_per_person = 2" in coordinator(local.cast, local).refusal()
    assert coordinator(local.cast, local, {"privacy.max_sites_per_person": 2}).refusal() == ""


def test_control_variates_that_never_count_do_not_pile_up(federate, coordinator):
    local = federate(**{"secure_aggregation.enabled": False})
    hostile = coordinator(local.cast, local)
    for number in range(1, 5):
        request = hostile.questions(number)[0]
        request.content["control"] = request.content[ARRAYS]
        request.content[CONFIG] = ConfigRecord({COUNTED_ROUND: min(number - 1, 1)})
        assert not hostile.send([request])[0].has_error()
    (path,) = local.cast.sites[0].runs.glob("*/ledger.sqlite")
    with closing(sqlite3.connect(path)) as ledger:
        assert ledger.execute("SELECT number FROM states ORDER BY 1").fetchall() == [(1,), (4,)]


def test_no_run_can_be_begun_that_is_read_as_the_first_format_had_it(federate, coordinator):
    """That reading takes the file as it is now, and does not count rows that lack a target."""
    local = federate(sites=3)
    table = local.cast.sites[0].table
    table.write_text(table.read_text() + "north-0,50,A,70,\n" * 9)
    hostile, other = coordinator(local.cast, local), coordinator(local.cast, local)
    hostile.proposal = Proposal(**dict(hostile.proposal) | {"format": 1})
    request = hostile.play_until("input")[0]
    assert other.refusal() == ""
    table.write_text("secret\n1\n")
    assert not hostile.send([request])[0].has_error()


def test_a_runs_id_is_never_a_path(hostile):
    assert "malformed" in hostile.refusal(run="../" + "0" * 29)


def test_a_large_delta_is_priced_at_the_sites_own(federate, coordinator):
    local = federate(runs=5)
    hostile = coordinator(local.cast, local, {"privacy.delta": 0.01, "privacy.epsilon": 1.0})
    hostile.send(hostile.play_until("input"))
    truth = accounting.epsilon(hostile.plan.planned_events(0), delta=1e-5)
    assert local.spent(0) == pytest.approx(truth, abs=1e-6) and truth > 1.5


def test_a_budget_for_replacement_pays_for_the_unit_that_is_dearest_to_replace(
    federate, coordinator
):
    local = federate(runs=3, **{"training.sampling_rate": 0.002, "training.local_steps": 1})
    first = Gaussian(noise_multiplier=1e3)
    local.cast.sites[0].budget().spend(first, description="a", delta=1e-9, neighbours="replace")
    before, hostile = local.spent(0), coordinator(local.cast, local)
    hostile.send(hostile.play_until("input"))
    trained, scored = (
        accounting.epsilon(events, delta=1e-5, neighbours="replace")
        for events in (hostile.plan.planned_events(0), hostile.plan.held_out_events(0))
    )
    assert local.spent(0) - before == pytest.approx(scored, abs=1e-6) and scored > 1.02 * trained


def test_a_score_that_costs_more_than_the_training_sets_the_price(federate, coordinator):
    """A site that no round asks still releases its held-out score."""
    local = federate(rounds=1, **{"strategy.fraction": 0.75})
    hostile = coordinator(local.cast, local)
    idle = next(number for number, site in enumerate(hostile.plan.sites) if not site.rounds)
    hostile.send(hostile.play_until("input", hostile.questions(0, purpose=SCORE)))
    assert local.released(idle) == {SCORE: 1}
    assert local.spent(idle) == pytest.approx(1.0, abs=0.01)


def test_the_seed_moves_no_row_and_changes_no_count(local, hostile, coordinator):
    assert coordinator(local.cast, local, {"seed": 7}).plan.metadata == hostile.plan.metadata


def test_nothing_is_charged_until_data_is_asked_for(federate, coordinator):
    local = federate()
    hostile = coordinator(local.cast, local)
    requests = hostile.play_until("input")
    assert local.spent(0) == 0
    hostile.send(requests[:1])
    assert local.spent(0) == pytest.approx(2, abs=0.01) and local.spent(1) == 0


def test_the_cap_holds_when_something_else_spends_after_consent(federate, coordinator):
    local = federate()
    hostile = coordinator(local.cast, local)
    requests = hostile.play_until("input")
    local.cast.sites[0].budget().reserve("a query", epsilon=1)
    assert "past the site's cap" in hostile.reason(requests[0])
    assert local.released(0) == {}


def test_a_runs_id_buys_nothing_for_another_plan_table_or_ledger(federate, coordinator):
    local = federate()
    first = coordinator(local.cast, local)
    first.send(first.play_until("input"))
    second = coordinator(local.cast, local, {"rounds": 9}, run=first.proposal.run)
    assert "under another plan" in second.refusal()
    table = local.cast.sites[0].table
    original = table.read_text()
    header, *rows = original.splitlines()
    table.write_text("\n".join([header, *reversed(rows)]))  # moves rows out of the held-out set
    local.restart(0)
    assert "or table" in first.refusal()
    table.write_text(original)
    local.restart(0)
    assert first.refusal() == ""
    shutil.rmtree(local.cast.sites[0].runs)
    local.restart(0)
    assert "past the site's cap" in first.refusal()


def test_rounds_outside_the_plan_or_its_terms_are_refused(hostile, local, coordinator):
    def reason(questions, **terms):
        return hostile.reason(hostile.play_until("keys", questions, **terms)[0])

    first = hostile.questions()
    assert "has no" in reason(hostile.questions(5))
    assert "has no" in reason(hostile.questions(0, purpose=SCALES))
    assert "cohort of 2" in reason(hostile.questions(cohort=[0, 1]))
    assert "threshold is not the plan's" in reason(first, threshold=4)
    other_run = coordinator(local.cast, local).proposal
    for context in (
        Contexts(hostile.federation, other_run).new(first[0]),
        Contexts(hostile.federation, hostile.proposal).new(hostile.questions(2)[0]),
    ):
        assert "another run or round" in reason(first, context=context)


def test_under_shared_noise_sites_sent_different_models_give_no_shares(federate, coordinator):
    local = federate(**{"privacy.noise": "shared"})
    hostile = coordinator(local.cast, local)
    questions = hostile.questions()[:2] + hostile.questions()[2:]
    questions[2].content["config"] = ConfigRecord({"proximal-mu": 0.5})
    for request in hostile.play_until("unmask", questions):
        assert "Fewer than 3 sites signed" in hostile.reason(request)


def test_a_hostile_encoder_is_refused_before_anything_is_charged(federate, coordinator):
    local = federate(**{"data.columns": None})
    hostile = coordinator(local.cast, local)
    request, encoder = hostile.play_until("input")[0], hostile.encoder
    age, pulse, ward = encoder.columns
    huge = ward.model_copy(update={"axis": ward.axis.model_copy(update={"buckets": 10**12})})
    for columns in (
        (age, pulse, huge),
        (age.model_copy(update={"column": "patient"}),),
        (age,) * 9,
        (),
    ):
        text = encoder.model_copy(update={"columns": columns}).model_dump_json()
        request.content[ENCODER] = ConfigRecord({"json": text})
        assert "does not fit" in hostile.reason(request)
    # Curves of classes fail on any held-out row, so the failure would tell whether there is one.
    text = encoder.with_baseline(Baseline(horizon=1)).model_dump_json()
    request.content[ENCODER] = ConfigRecord({"json": text})
    assert "does not fit" in hostile.reason(request)
    request.content[ENCODER] = ConfigRecord({"json": ""})
    assert "malformed" in hostile.reason(request)
    assert local.spent(0) == 0


def test_a_crash_tells_the_coordinator_nothing_and_counts_as_the_answer(
    federate, coordinator, monkeypatch, caplog
):
    def crash(*_):
        raise ValueError("patient north-17 is ill")

    local = federate()
    hostile = coordinator(local.cast, local)
    monkeypatch.setattr(Scorecard, "steps", crash)
    questions = hostile.questions(0, purpose=SCORE)
    assert hostile.reason(hostile.play_until("input", questions)[0]) == FAILED
    assert "north-17" in caplog.text and b"north-17" not in b"".join(local.heard)
    monkeypatch.undo()
    assert "never answers again" in hostile.reason(hostile.play_until("input", questions)[0])


def test_no_update_leaves_unless_its_ledger_entry_is_on_disk(federate, coordinator):
    local = federate()
    hostile = coordinator(local.cast, local)
    hostile.send(hostile.play_until("input"))
    request = hostile.play_until("input", hostile.questions(2))[0]
    (path,) = local.cast.sites[0].runs.glob("*/ledger.sqlite")
    with closing(sqlite3.connect(path)) as ledger:
        ledger.execute(
            "CREATE TRIGGER full BEFORE INSERT ON releases BEGIN SELECT RAISE(ABORT, 'full'); END"
        )
    assert hostile.reason(request) == FAILED


def reply_to(local, envelope):
    return packing.unpack(Reply, local.sites[0].handle(envelope))


def test_only_the_coordinator_can_ask_and_only_the_site_it_signed_for(local):
    folder = local.cast.coordinator

    def refusal(key, site):
        signed = sign_request(SiteRequest(), key, federation=folder.federation, site=site)
        return reply_to(local, signed).refusal

    assert refusal(folder.signing_key, 0) == ""
    assert "not signed" in refusal(folder.signing_key, 1)
    assert "not signed" in refusal(Ed25519PrivateKey.generate(), 0)
    assert "larger" in reply_to(local, bytes(local.sites[0].largest_request + 1)).refusal


@given(noise=st.binary(max_size=200), purpose=st.sampled_from([TRAIN, SCALES, SCORE]))
def test_any_bytes_get_a_refusal_and_release_nothing(local, hostile, noise, purpose):
    assert reply_to(local, noise).refusal
    question = SiteQuestion(purpose=purpose, number=1, content=noise)
    request = SiteRequest(proposal=hostile.proposal.text, questions=(question,))
    reply = hostile.sites.ask({0: request}, timeout=1)[0]
    assert reply.refusal != FAILED and (reply.refusal or reply.answers[0].failure)
    assert local.spent(0) == 0
