"""Whole deployed runs, with the sites in this process."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from torch import nn

import fedsim
from fedsim.clients.messages import SCALES, SCORE, TRAIN, pack
from fedsim.data.loading import load_population
from fedsim.deploy import envelopes, packing, proposal
from fedsim.deploy.flower.records import records_from_bytes, records_to_bytes
from fedsim.deploy.proposal import SHARED_KEYS, Proposal, plan_of
from fedsim.deploy.site.data import SiteData
from fedsim.deploy.site.policy import Policy
from fedsim.dp import accounting
from fedsim.dp.sgd import get_weights
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.models import save_weights
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.files import load_scenario
from fedsim.plan.planner import make_plan
from fedsim.plan.scenario import Scenario
from fedsim.strategies import ClientAlgorithm, ServerAlgorithm, SiteReply
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

pytestmark = pytest.mark.end_to_end

PERSONS = {"data.person_column": "patient", "data.ignore": None, "privacy.unit": "person"}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"privacy.noise": "shared", "rounds": 12},
        {"strategy.name": "scaffold", "strategy.fraction": 0.75},
        {"strategy.name": "fedadam", "model.hidden": [8], "strategy.weighting": lambda s: s.rows},
        {"strategy.name": "median", "secure_aggregation.enabled": False},
        {"strategy.name": "scaffold", "secure_aggregation.enabled": False},
        {"strategy.name": "fednova"},
        {"data.columns": None},
        {"data.test_sites": ["west"]},
        {"data.target": "age", "data.columns.age": None},
        PERSONS,
        {"privacy.unit": "site", "privacy.noise": "shared", "privacy.clip_quantile": 0.5},
    ],
    ids="+".join,
)
def test_a_study_runs_unchanged_at_the_cost_that_the_simulation_states(federate, overrides):
    task = {"data.task": "regression"} if "data.target" in overrides else {}
    local = federate(**task, **overrides)
    deployed = local.run()
    scenario = load_scenario(local.cast.scenario, {"engine.name": "local"})
    # A deployment takes the kinds as declared, and has no thresholds to name values by.
    study = prepare(scenario, load_population(scenario.data, None, seed=0))
    study = replace(study, plan=make_plan(scenario, study.plan.metadata, thresholds=False))
    simulated = execute(study, save=False)
    assert {record.status for record in deployed.rounds} == {"completed"}
    assert [r.participants for r in deployed.rounds] == [r.participants for r in simulated.rounds]
    assert deployed.privacy.sites == simulated.privacy.sites
    assert (deployed.noised_score is None) == (deployed.privacy.unit == "site")
    assert not deployed.metrics_are_exact
    for number, site in enumerate(deployed.privacy.sites):
        assert local.released(number).get(TRAIN, 0) == site.rounds
        assert local.spent(number) == pytest.approx(site.epsilon, abs=1e-6)
    own = plan_of(Proposal.of(study.plan, run="0" * 32))
    assert [(s.steps, s.costs) for s in own.sites] == [(s.steps, s.costs) for s in study.plan.sites]


class Remembering(ClientAlgorithm):
    state = sends = ("rounds",)

    def after(self, site, update):
        rounds = {"rounds": site.state["rounds"] + 1}
        return SiteReply(update, rounds, rounds)


class Listening(ServerAlgorithm):
    client, heard = Remembering, ()

    def combine(self, replies):
        self.heard += (round(replies.sent["rounds"][0], 3),)
        return replies.mean


def test_a_client_half_runs_only_where_it_is_listed_and_outlives_a_restart(federate, monkeypatch):
    monkeypatch.setitem(sys.modules, "halves", sys.modules[__name__])
    monkeypatch.setattr(Remembering, "__module__", "halves")
    with pytest.raises(ProtocolError, match="needs 'halves:Remembering'"):
        federate().run(overrides={"strategy.name": Listening()})
    local, strategy = federate(policy={"code": ["halves:Remembering"]}), Listening()
    restart = {"on_round": lambda record: record.round == 1 and local.restart(0)}
    result = local.run(overrides={"strategy.name": strategy}, **restart)
    assert strategy.heard == (1, 2, 3, 4)
    assert {record.participants for record in result.rounds} == {4}


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_checks_for_stopping_come_between_rounds_and_survive_a_kill(federate, calibrated):
    settings = {"stopping": {"keep_best": True, "every": 2}, "training.calibrated": calibrated}
    local = federate(rounds=5, **settings, **{"privacy.noise": "shared"})

    def die(site, reply):
        if site == 2 and local.released(2).get(SCORE) == 1:
            local.after = lambda site, reply: reply
            raise Killed
        return reply

    local.after = die
    with pytest.raises(Killed):
        local.run("run")
    result = local.run("run", resume=True)
    assert [record.participants for record in result.rounds] == [4] * 5 and result.noised_score
    assert local.released(0)[SCORE] == 3 + 1
    sums = sum(local.released(0).values())
    assert local.exchanges == 2 + 2 + 3 * sums + 1  # so each was set up during the one before


class OwnHead(ClientAlgorithm):
    local_layers = ("2",)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 3), nn.Tanh(), nn.Linear(3, outputs))


@pytest.mark.slow
def test_layers_that_stay_at_a_site_are_in_its_own_ledger(federate, monkeypatch):
    monkeypatch.setitem(sys.modules, "halves", sys.modules[__name__])
    local = federate(**{"model.factory": "halves:network", "strategy.client": "halves:OwnHead"})
    model = local.run().folder / "model"
    north, south = (
        get_weights(fedsim.load_model(model, factory=network, site=site.ledgers()[0]).module)
        for site in local.cast.sites[:2]
    )
    assert (north[:-8] == south[:-8]).all() and (north[-8:] != south[-8:]).all()


def test_a_setting_that_sites_are_not_sent_stops_the_run(federate, monkeypatch):
    local = federate(**{"strategy.sampling": "cyclic", "strategy.fraction": 0.75})
    monkeypatch.setattr(proposal, "_SHARED", proposal._SHARED - {("strategy", "sampling")})
    with pytest.raises(InputError, match="a setting that they are not sent"):
        local.run()


def test_a_deployments_noised_score_is_that_of_its_held_out_rows(federate):
    local = federate(**{"privacy.noise_multiplier": 0.02, "training.sampling_rate": 1.0})
    deployed = local.run()
    held = [site.service.data.test for site in local.sites.values()]
    right = [deployed.model.predict_proba(rows.features).argmax(1) == rows.targets for rows in held]
    assert deployed.metrics["accuracy"] == pytest.approx(np.concatenate(right).mean(), abs=0.03)


def test_the_model_is_the_simulations_but_for_the_noise(federate):
    settings = {"privacy.noise_multiplier": 0.02, "training.sampling_rate": 1.0, "rounds": 3}
    settings |= {"training.learning_rate": 0.5, "training.local_steps": 4, "privacy.clip_norm": 1.0}
    local = federate(**settings, **{"data.test_fraction": 0})
    deployed = local.run()
    simulated = execute(
        prepare(load_scenario(local.cast.scenario, {"engine.name": "local"})), save=False
    )
    weights = get_weights(simulated.model.module)
    assert np.abs(weights).max() > 0.3
    assert get_weights(deployed.model.module) == pytest.approx(weights, abs=0.003)


@pytest.mark.parametrize("data", [{"generate": {"rows": 90}}, {"dataset": "digits"}], ids=str)
def test_a_sites_split_follows_from_its_own_key_and_stays(federate, data):
    scenario = load_scenario({"data": data, "partition": {"sites": 3}, "seed": 5, "rounds": 1})
    local = federate(scenario)
    federation, table = local.cast.coordinator.federation, local.cast.sites[1].table
    first, again, other = (
        SiteData.read(table, federation, site=1, policy=Policy(), key=key * 32).test.features
        for key in (b"a", b"a", b"b")
    )
    assert np.array_equal(first, again)
    assert len(first) == len(other) and not np.array_equal(first, other)
    assert local.run().rounds[0].participants == 3


def test_a_rehearsal_holds_out_as_many_rows_as_a_source_with_its_own_test_set(federate):
    data = {"generate": {"rows": 600, "features": 3, "test_rows": 30}}
    settings = {"rounds": 2, "training": {"batch_size": 20}, "privacy": {"noise_multiplier": 1.0}}
    result = federate(load_scenario({"data": data, "partition": {"sites": 3}, **settings})).run()
    assert [site.held_out_rows for site in result.privacy.sites] == [10, 10, 10]


@pytest.mark.parametrize(("noise", "each"), [("local", 2), ("shared", 3)])
def test_keys_and_shares_cost_no_exchange_after_the_first_round(federate, noise, each):
    local = federate(**{"privacy.noise": noise, "data.columns": None})
    local.run()
    found = local.released(0)[SCALES]
    assert local.released(0) == {SCALES: found, TRAIN: 4, SCORE: 1}
    # Counts and consent; discovery, whose next sum is not known; the first keys and shares.
    assert local.exchanges == 2 + (2 + each) * found + 2 + each * (4 + 1)


@pytest.mark.parametrize(
    ("sites", "colluders", "needs"),
    [
        (3, 1, "needs 3 of the 3 sites in every sum, so none may drop out. A sum then has 1.22"),
        (4, 1, "needs 3 of the 4 sites in every sum, so 1 may drop out. A sum then has 1.41"),
        (4, 2, "needs 4 of the 4"),
        (10, 1, "needs 7 of the 10"),
        (10, 5, "needs 8 of the 10"),
    ],
)
def test_the_planner_sets_the_threshold_that_shared_noise_needs(sites, colluders, needs):
    simulated = Aggregation(noise="shared", colluders=colluders, cohort_size=sites)
    deployed = replace(simulated, complete=True)
    deployed.check(sites)
    assert needs in deployed.needs(sites) == simulated.needs(sites)
    assert f"needs {deployed.threshold_for(sites)} of" in needs
    with pytest.raises(InputError, match="threshold"):
        replace(deployed, threshold=(sites + colluders) // 2).check(sites)


def test_every_key_that_bears_on_a_site_is_shared_with_it():
    """A new key must be listed for the sites, or here as the coordinator's own."""
    coordinators_own = {
        "model": {"weights", "monotone", "trees"},
        "strategy": {"mu", "server_learning_rate", "server_momentum", "options", "needs_only_mean"}
        | {"buffer"},  # which a deployment refuses
        "privacy": {"budget"},
        "secure_aggregation": {"neighbours"},
    }
    for section, keys in SHARED_KEYS.items():
        if section:
            fields = Scenario.model_fields[section].annotation.model_fields
            assert fields.keys() - set(keys.split()) == coordinators_own.get(section, set())


# Exchanges 1 and 2 are counts and consent, 3 and 4 the first keys and shares. Round n then has
# 3 + 2n for its input, and 4 + 2n for unmasking.
@pytest.mark.parametrize(("dies_at", "participants", "booked"), [(7, 3, 4), (8, 4, 5)])
def test_a_site_killed_mid_round_rejoins_with_its_ledger_whole(
    federate, dies_at, participants, booked
):
    local = federate(rounds=6)
    events = {dies_at: local.kill, 9: local.restart}
    local.before = lambda site, number: site == 1 and events.get(number, bool)(1)
    result = local.run()
    assert [r.participants for r in result.rounds] == [4, participants, 3, 4, 4, 4]
    assert result.rounds[2].dropped_sites == ("south",)
    assert local.released(1)[TRAIN] == booked <= result.privacy.sites[1].rounds
    assert len(local.cast.sites[1].budget().entries()) == 1


def test_a_restarted_site_answers_no_round_again(federate, coordinator):
    local = federate()
    hostile = coordinator(local.cast, local)
    hostile.send(hostile.play_until("input"))
    local.restart(0)
    assert "never answers again" in hostile.reason(hostile.play_until("keys")[0])


@pytest.mark.parametrize("dies_at", [3, 5, 6, 7, 8, 13])
@pytest.mark.parametrize("masked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_coordinator_killed_and_resumed_has_booked_all_that_was_spent(federate, dies_at, masked):
    local = federate(**{"secure_aggregation.enabled": masked})
    dies_at = dies_at if masked else min(dies_at, 7)

    def die(site, number):
        if (site, number) == (2, dies_at):  # two sites have answered, and two have not
            raise Killed

    local.before = die
    with pytest.raises(Killed):
        local.run("run")
    result = local.run("run", resume=True)
    assert [record.participants for record in result.rounds] == [4] * 4
    for number, site in enumerate(result.privacy.sites):
        assert local.released(number)[TRAIN] == site.rounds == 4
        assert site.epsilon == accounting.epsilon(site.events, delta=result.privacy.delta) <= 2
        assert len(local.cast.sites[number].budget().entries()) == 1


def test_a_run_resumes_only_with_its_own_settings(federate):
    local = federate()
    local.run("run")
    with pytest.raises(InputError, match="other settings"):
        local.run("run", {"rounds": 5}, resume=True)


def test_an_outage_costs_no_round_and_the_run_waits_or_resumes(federate):
    local = federate(rounds=6)
    local.before = lambda site, number: number == 7 and site > 1 and local.kill(site)
    with pytest.raises(TrainingError, match=r"Missing: east, west.*--resume"):
        local.run("run")
    back = local.exchanges + 2
    local.before = lambda site, number: number == back and site > 1 and local.restart(site)
    result = local.run("run", resume=True, patience=60)
    assert [record.participants for record in result.rounds] == [4] * 6


def test_a_lasting_fault_stops_the_run_before_it_uses_up_the_rounds(federate):
    local = federate(rounds=9, **{"secure_aggregation.enabled": False})
    answer = envelopes.SiteAnswer(failure=100, reason="Its disk is full.")
    refusal = packing.pack(envelopes.Reply(answers=(answer,)))
    local.after = lambda site, reply: refusal if local.exchanges > 3 else reply
    with pytest.raises(TrainingError, match="3 rounds in a row aborted"):
        local.run()


def test_a_site_that_refuses_a_run_that_can_do_without_it_is_told_of_once(federate, caplog):
    local, refusal = federate(), packing.pack(envelopes.Reply(refusal="Not today."))
    local.after = lambda site, reply: refusal if site == 3 and local.exchanges > 2 else reply
    assert [record.participants for record in local.run().rounds] == [3] * 4
    assert caplog.text.count("Refused by west: Not today.") == 1


def test_a_run_needs_every_site_at_its_start(federate):
    local = federate()
    local.kill(3)
    with pytest.raises(InputError, match="No answer from west"):
        local.run()
    assert local.spent(0) == 0


def test_one_sites_refusal_costs_the_others_nothing(federate):
    local = federate()
    settings = local.cast.sites[2].path / "site.toml"
    settings.write_text(settings.read_text().replace("# max_run_epsilon =", "max_run_epsilon = 1"))
    local.restart(2)
    with pytest.raises(ProtocolError, match=r"Refused by east: .*max_run_epsilon = 1"):
        local.run()
    assert [local.spent(site) for site in range(4)] == [0, 0, 0, 0]
    assert not local.cast.sites[0].runs.exists()


def shorten(records, earlier):
    records["fedsim.masked"] = pack({"values": np.zeros(2, np.uint64)})
    part = '[{"record":"arrays","key":"values","dtype":"float32","shape":[1]}]'
    records["fedsim.masking"]["form"] = part
    return records_to_bytes(records)


@pytest.mark.parametrize(
    "spoil", [shorten, lambda records, earlier: earlier, lambda records, earlier: b"\xff" * 9]
)
def test_a_bad_first_input_drops_only_its_sender(federate, spoil):
    local, earlier = federate(), []

    def after(site, data):
        reply = packing.unpack(envelopes.Reply, data)
        if site == 0 and local.exchanges == 5:
            earlier.append(reply.answers[0].content)
        if site == 0 and local.exchanges == 7:
            content = spoil(records_from_bytes(reply.answers[0].content), earlier[0])
            answers = (envelopes.SiteAnswer(content=content), *reply.answers[1:])
            return packing.pack(envelopes.Reply(answers=answers))
        return data

    local.after = after
    result = local.run()
    assert [record.dropped_sites for record in result.rounds] == [(), ("north",), (), ()]
    assert np.abs(get_weights(result.model.module)).max() < 20


def test_approved_code_and_public_weights_run_at_the_sites(federate, tmp_path, monkeypatch):
    (tmp_path / "approved_net.py").write_text(
        "from torch import nn\n"
        "def build(inputs, outputs):\n"
        "    return nn.Sequential(nn.Linear(inputs, 3), nn.Tanh(), nn.Linear(3, outputs))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    start = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 2))
    save_weights(start, tmp_path / "start.safetensors")
    model = {"factory": "approved_net:build", "weights": tmp_path / "start.safetensors"}
    local = federate(model={**model, "frozen": ["0"]}, runs=2)
    trained = local.run().model.module
    assert trained[0].weight.equal(start[0].weight) and not trained[2].weight.equal(start[2].weight)
    save_weights(trained, tmp_path / "start.safetensors")
    with pytest.raises(ProtocolError, match="no file in the site's policy"):
        local.run()


def test_a_run_may_use_fewer_columns_but_not_read_them_otherwise(federate):
    local = federate()
    narrower = {"data.ignore": ["patient", "Pulse"], "data.columns.age": {"bounds": [0, 100]}}
    assert list(local.run(overrides=narrower).columns) == ["age", "ward"]
    for overrides, complaint in [
        ({"data.target": "patient"}, "no column 'patient'"),
        ({"data.test_fraction": 0.5}, "data.test_fraction"),
        ({"data.ignore": None}, "joined without 'patient'"),
        ({"data.columns.ill": {"missing": ["yes"]}}, "how 'ill' is read"),
        ({"privacy.epsilon": float("inf")}, "without noise"),
        ({"privacy.noise": "central"}, "without noise"),
        ({"privacy": {"noise": "central", "unit": "site", "correlation": "blt"}}, "without noise"),
    ]:
        with pytest.raises(InputError, match=complaint):
            local.run(overrides=overrides)


def test_a_rehearsal_finds_its_layout_under_noise_and_counts_blank_rows(federate, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(60, 9, 1500), "ill": rng.choice(["no", "yes"], 1500)})
    table.loc[:11, "ill"], table.loc[12:18, "ill"] = "withdrew", None
    table.to_csv(tmp_path / "rows.csv", index=False)
    data = {
        "files": [tmp_path / "rows.csv"],
        "target": "ill",
        "columns": {"*": {"bounds": [0, 99]}},
    }
    settings = {"data": data, "partition": {"sites": 3}, "rounds": 1, "privacy": {"epsilon": 0.7}}
    result = federate(load_scenario(settings)).run()
    assert result.classes == ("no", "yes")
    assert [site.rows for site in result.privacy.sites] == [400] * 3
    assert result.privacy.stages[0].purpose == "preprocessing"
