"""With no noise, each algorithm matches a plain loop written from its paper."""

import heapq
import math

import numpy as np
import pytest
import torch

from fedsim.errors import InputError
from fedsim.plan.planner import make_plan
from fedsim.strategies import FedDyn
from fedsim.workflows.study import execute

RATE, ROUNDS, SIZES = 0.1, 6, (4, 8, 8, 12, 20, 4)
RNG = np.random.default_rng(0)
# Every row of a site is the same, so that any batch has the site's whole gradient.
CURVATURES, CENTRES = RNG.uniform(0.3, 2, (6, 3)), RNG.normal(0, 2, (6, 3))


class Bowl(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(3))

    def forward(self, rows):
        return (rows[:, :3] * (self.w - rows[:, 3:]) ** 2 / 2).sum(dim=1, keepdim=True)


def gradient(site, weights):
    return CURVATURES[site] * (weights - CENTRES[site])


@pytest.fixture
def bowls(small_study):
    def plan(sizes=SIZES, **settings):
        sites = {
            f"s{site}": (np.tile(np.r_[CURVATURES[site], CENTRES[site]], (n, 1)), np.arange(n) % 2)
            for site, n in enumerate(sizes)
        }
        usual = {
            "rounds": ROUNDS,
            "data__test_fraction": 0,
            "model__factory": Bowl,
            "training": {"batch_size": 4, "local_epochs": 1, "learning_rate": RATE},
            "training__loss": lambda outputs, targets: outputs[:, 0],
            "privacy__epsilon": math.inf,
        }
        return small_study(sites, **usual | settings)

    return plan


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_fednova(bowls, weights_of, momentum):
    shares, weights = np.divide(SIZES, sum(SIZES)), np.zeros(3)
    for _ in range(ROUNDS):
        directions, lengths = [], []
        for site, rows in enumerate(SIZES):
            own, velocity, steps = weights.copy(), 0, rows // 4
            for _ in range(steps):
                velocity = momentum * velocity + gradient(site, own)
                own -= RATE * velocity
            lengths.append(
                (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
            )
            directions.append((weights - own) / (RATE * lengths[-1]))
        weights = weights - (shares @ lengths) * RATE * (shares @ directions)
    found, plain = (
        weights_of(execute(bowls(strategy__name=name, training__momentum=momentum), save=False))
        for name in ("fednova", "fedavg")
    )
    assert found == pytest.approx(weights, abs=1e-5)
    assert np.abs(plain - weights).max() > 0.05


def test_feddyn(bowls, weights_of):
    alpha, equal = 0.7, (12,) * 6
    study = bowls(equal, strategy={"name": "feddyn", "options": {"alpha": alpha}, "fraction": 0.5})
    weights, h, last = np.zeros(3), np.zeros(3), np.zeros((6, 3))
    for number in range(1, ROUNDS + 1):
        models = []
        for site in study.plan.cohorts.eligible(number):
            own = weights.copy()
            for _ in range(3):
                own -= RATE * (gradient(site, own) - last[site] + alpha * (own - weights))
            last[site] -= alpha * (own - weights)
            models.append(own)
        h -= alpha * (np.array(models) - weights).sum(axis=0) / 6
        weights = np.mean(models, axis=0) - h / alpha
    assert weights_of(execute(study, save=False)) == pytest.approx(weights, abs=1e-5)


def test_feddyn_reaches_the_optimum_by_its_default(bowls, weights_of):
    optimum = np.average(CENTRES, axis=0, weights=CURVATURES * np.c_[[*SIZES]])
    settings = {"rounds": 60, "secure_aggregation__enabled": False}
    found, plain = (
        weights_of(execute(bowls(strategy__name=name, **settings), save=False))
        for name in ("feddyn", "fedavg")
    )
    assert found == pytest.approx(optimum, abs=2e-3) and np.abs(plain - optimum).max() > 0.05
    warming = bowls(strategy__name="feddyn", training__warmup=0.3, **settings)
    assert weights_of(execute(warming, save=False)) == pytest.approx(optimum, abs=0.01)
    with pytest.raises(InputError, match="alpha must be"):
        FedDyn(alpha=0, total_weight=1)


SECONDS = (1.0, 1.37, 2.21, 3.59, 5.83, 9.97)
BUFFERED = {
    "rounds": 20,
    "strategy": {"name": "fedbuff", "buffer": 3, "server_learning_rate": 0.8},
    "clock": {"examples_a_second": 12, "speeds": {f"s{n}": 1 / s for n, s in enumerate(SECONDS)}},
}


def test_fedbuff(bowls, weights_of):
    weights, version, buffer, times = np.zeros(3), 0, [], []
    at_work = [(seconds, site, weights, 0) for site, seconds in enumerate(SECONDS)]
    while version < 20:
        now, site, start, age = heapq.heappop(at_work)
        own = start.copy()
        for _ in range(3):
            own -= RATE * gradient(site, own)
        buffer.append((site, (own - start) / math.sqrt(1 + version - age)))
        if len(buffer) == 3:
            weights = weights + 0.8 * np.mean([update for _, update in buffer], axis=0)
            version += 1
            for site, _ in buffer:
                heapq.heappush(at_work, (now + SECONDS[site], site, weights, version))
            buffer, times = [], [*times, now]
    result = execute(bowls((12,) * 6, **BUFFERED), save=False)
    assert weights_of(result) == pytest.approx(weights, abs=1e-5)
    assert [each.simulated_seconds for each in result.rounds] == pytest.approx(times)
    assert (result.privacy.masking.cohort, result.simulated_seconds) == (3, pytest.approx(now))


@pytest.mark.parametrize(("speed", "is_noted"), [(1e-3, True), (1, False)])
def test_fedbuff_says_when_a_site_is_too_slow_to_count(simulate, speed, is_noted):
    result = simulate(strategy__name="fedbuff", clock__speeds={"site-1": speed})
    assert any("No update from 1 of the 4 sites" in note for note in result.notes) == is_noted


def test_a_synchronous_round_waits_for_its_slowest_site(bowls):
    result = execute(
        bowls((12,) * 6, rounds=2, clock=BUFFERED["clock"] | {"latency": 1}), save=False
    )
    assert result.simulated_seconds == pytest.approx(2 * (1 + max(SECONDS)))


def test_fedbuff_charges_each_site_for_its_own_updates_and_resumes(simulate, weights_of, tmp_path):
    class Crash(BaseException):
        pass

    def crash_once(record):
        if record.round == 4 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            raise Crash

    settings = {"rounds": 9, "partition__sites": 6, "clock__spread": 5, "reproducible": True}
    settings |= {"strategy__name": "fedbuff", "faults__stragglers": 0.2, "report__pages": False}
    unbroken = simulate(**settings)
    sites = unbroken.privacy.sites
    assert sum(site.rounds for site in sites) == 9 * 3 and len({s.rounds for s in sites}) > 2
    assert all(2.97 < site.epsilon <= 3 for site in sites if site.rounds)
    settings |= {"out": tmp_path / "run", "resume": True, "callback": crash_once}
    with pytest.raises(Crash):
        simulate(**settings)
    np.testing.assert_array_equal(weights_of(simulate(**settings)), weights_of(unbroken))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy__buffer": 2}, 'is for strategy.name = "fedbuff"'),
        ({"strategy": {"name": "fedbuff", "buffer": 5}}, "at most that many"),
        ({"strategy__name": "fedbuff", "privacy__noise": "shared"}, "one noised sum"),
        ({"strategy__name": "fednova", "training__optimizer": "adam"}, "steps of SGD"),
        ({"clock__speeds": {"site-9": 2}}, "no site named"),
    ],
)
def test_what_cannot_work_is_refused(simulate, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**settings)


def test_simulated_time_cannot_be_deployed(small_study):
    plan = small_study(strategy__name="fedbuff").plan
    with pytest.raises(InputError, match="cannot be deployed"):
        make_plan(plan.scenario, plan.metadata, deployed=True)
