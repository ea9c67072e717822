"""A rehearsal plays out the scenario's [faults] as the simulation does."""

import socket
from pathlib import Path

import pytest

from fedsim.deploy.coordinator.mishaps import RehearsedFaults
from fedsim.deploy.sockets import is_listening, short_name
from fedsim.errors import InputError
from fedsim.plan.files import load_scenario
from fedsim.workflows.deployment import propose
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute


def rehearsed(local, scenario=None, pause=None):
    scenario = load_scenario(scenario or local.cast.scenario, {"report.pages": False})
    options = {"out": local.folder / "run", "transport": local, "patience": 0}
    mishaps = RehearsedFaults(scenario.faults, pause)
    with propose(local.cast.coordinator, scenario, mishaps=mishaps, **options) as deployment:
        return deployment.execute()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"privacy.noise": "shared"}, marks=pytest.mark.slow),
        pytest.param({"secure_aggregation.enabled": False}, marks=pytest.mark.slow),
    ],
    ids="+".join,
)
def test_the_same_sites_drop_from_the_same_rounds(federate, settings):
    drop = [{"site": "west", "round": 2, "stage": "keys"}, {"site": "east", "round": 2}]
    local = federate(rounds=9, seed=3, faults={"dropout": 0.2, "drop": drop}, **settings)
    scenario = load_scenario(local.cast.scenario, {"engine.name": "local"})
    ours, theirs = (
        [(each.status, each.participants) for each in result.rounds]
        for result in (rehearsed(local), execute(prepare(scenario), save=False))
    )
    assert ours == theirs and len({*ours}) > 2


@pytest.mark.slow
def test_a_slow_site_is_paused_for_its_delay_and_no_longer_than_the_timeout(federate):
    faults = {"stragglers": 0.5, "straggler_seconds": 9, "poison": [{"site": "east"}]}
    local, pauses = federate(round_timeout=10, faults=faults), []
    result = rehearsed(local, pause=lambda site, seconds: pauses.append((site, seconds)))
    drawn = (local.cast.scenario.faults.draw(seed=0, number=n, count=4)[2] for n in range(1, 5))
    assert pauses == [(s, min(each, 11)) for row in drawn for s, each in enumerate(row) if each]
    assert 0 < sum(seconds == 11 for _, seconds in pauses) < len(pauses)
    assert result.notes == ("A rehearsal leaves out faults.poison.",)


@pytest.mark.slow
def test_an_analysis_tries_a_sum_again_when_too_many_drop(federate):
    local = federate(policy={"computations": ["analysis"]})
    counts = [{"name": name, "kind": "count"} for name in "abcd"]
    settings = {"data": local.cast.scenario.data, "analysis": counts, "faults": {"dropout": 0.3}}
    result = rehearsed(local, settings | {"privacy": {"epsilon": 2}})
    assert {*map(len, result.sites.values())} == {3, 4}


def test_a_fault_at_no_site_is_refused_before_anything_starts(federate):
    with pytest.raises(InputError, match=r"faults\.drop: there is no site 'nowhere'"):
        federate(faults={"drop": [{"site": "nowhere"}]})


def test_a_socket_is_reached_however_deep_it_lies(tmp_path):
    (folder := tmp_path / ("deep " * 40)).mkdir()
    path, here = folder / "site.sock", Path.cwd()
    with socket.socket(socket.AF_UNIX) as listener:
        with short_name(path) as name:
            listener.bind(name)
        assert not is_listening(path)
        listener.listen()
        assert is_listening(path) and Path.cwd() == here
