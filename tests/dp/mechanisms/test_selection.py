import itertools
import math

import numpy as np
import pandas as pd
import pytest

from fedsim import dp
from fedsim.dp import noise
from fedsim.dp.mechanisms.exponential_sampler import race


def test_a_runner_up_fifty_behind_is_almost_never_chosen():
    chances = dp.selection_probabilities([4200, 4150], sensitivity=1, epsilon=1)
    assert chances[1] == pytest.approx(1.389e-11, rel=1e-3)


def test_scores_far_below_zero_do_not_underflow(stream):
    scores = [-1e6, -1e6 - 1]
    chances = dp.selection_probabilities(scores, sensitivity=1, epsilon=1)
    assert chances == pytest.approx([0.6225, 0.3775], abs=1e-4)
    draws = [
        dp.exponential(scores, sensitivity=1, epsilon=1, stream=stream).value for _ in range(2000)
    ]
    assert np.mean(draws) == pytest.approx(0.3775, abs=0.035)


def test_a_weighted_race_fits_its_law_and_a_rate_5_percent_off_fails(stream, fits):
    scores, weights = np.array([0.0, -12.0]), np.array([1, 160_000])
    winners = [race(stream, scores, rate=1, weights=weights)[0] for _ in range(1000)]
    counts = np.bincount(winners)
    assert fits(counts, weights * np.exp(scores))
    assert not fits(counts, weights * np.exp(scores * 1.05))
    assert not fits(counts, weights * np.exp(scores * 0.95))


@pytest.mark.parametrize("monotonic", [False, True])
def test_top_k_is_drawing_without_replacement_at_epsilon_over_k(monotonic, stream, fits):
    scores = np.array([0.0, 2.0, 4.0])
    pairs = list(itertools.permutations(range(3), 2))
    terms = {"sensitivity": 2, "epsilon": 2, "monotonic": monotonic, "stream": stream}
    drawn = [pairs.index(tuple(dp.top_k(scores, 2, **terms).value)) for _ in range(1500)]

    def law(rate):
        w = np.exp(rate * scores)
        return [w[a] * w[b] / (w.sum() - w[a]) for a, b in pairs]

    rate = 0.5 if monotonic else 0.25
    assert fits(np.bincount(drawn, minlength=6), law(rate))
    assert not fits(np.bincount(drawn, minlength=6), law(rate * 2))


def test_top_k_spends_delta_only_when_that_lowers_the_noise():
    terms = {"sensitivity": 1, "epsilon": 0.5, "delta": 1e-5}
    budget = dp.Budget(0.5, 1e-5)
    many = dp.top_k(range(100), 20, budget=budget, **terms)
    assert many.error < dp.top_k(range(100), 20, sensitivity=1, epsilon=0.5).error / 2
    assert budget.spent.epsilon <= 0.5
    assert dp.top_k(range(100), 2, **terms).events == (dp.PureDP(epsilon=0.5),)


def test_rational_arithmetic_gives_the_same_order_as_floats(monkeypatch):
    scores, weights = np.linspace(-3, 0, 20), np.arange(1, 21)

    def order():
        return race(dp.SecretStream.from_seed(3), scores, rate=0.7, winners=5, weights=weights)

    by_floats = order()
    monkeypatch.setattr(noise, "ROUNDING_SLACK", 1000.0)
    assert (order() == by_floats).all()


def test_a_candidate_whose_weight_is_below_any_float_can_still_win():
    class Lucky(dp.SecretStream):
        """The second candidate's uniform begins with 1,300 ones. The first's is near a half."""

        calls = 0

        def words(self, count):
            self.calls += 1
            if count == 2:
                return np.array([2**63, 2**64 - 1], np.uint64)
            return np.full(count, 2**64 - 1, np.uint64) if self.calls < 23 else super().words(count)

    assert math.exp(-800) == 0
    assert dp.exponential([0, -1600], sensitivity=1, epsilon=1, stream=Lucky()).value == 1


def test_ties_far_below_the_best_are_broken_evenly(stream):
    seconds = [
        dp.top_k([0, -1e30, -1e30], 2, sensitivity=1, epsilon=1, stream=stream).value[1]
        for _ in range(60)
    ]
    assert 15 < seconds.count(1) < 45


@pytest.mark.filterwarnings("error")
def test_no_score_causes_an_error():
    scores = [math.nan, -math.inf, None, math.inf, 10**400, -1e308]
    for sensitivity in (1e-100, 1, 1e100):
        chosen = dp.top_k(scores, 6, sensitivity=sensitivity, epsilon=1).value
        assert chosen[0] == 3
        assert sorted(chosen) == list(range(6))


def test_candidates_come_from_keys_or_a_list():
    terms = {"sensitivity": 1, "epsilon": 1}
    assert dp.exponential({"a": 0, "b": 999}, **terms).value == "b"
    assert dp.exponential(pd.Series([999, 0], ["a", "b"]), **terms).value == "a"
    assert dp.exponential([0, 999], candidates=[(1, 2), (3, 4)], **terms).value == (3, 4)


def test_the_interval_mechanism_has_the_density_of_its_score(stream, fits):
    terms = {"bounds": (-2, 6), "sensitivity": 1, "epsilon": 2, "points": 17, "stream": stream}
    releases = [dp.exponential_interval(lambda y: -abs(y - 1), **terms) for _ in range(1500)]
    draws = np.array([release.value for release in releases])
    distances = np.abs(np.linspace(-2, 6, 17) - 1)
    counts = np.bincount((2 * (draws + 2)).astype(int), minlength=17)
    assert fits(counts, np.exp(-distances))
    assert not fits(counts, np.exp(-distances * 1.25))
    assert np.mean(np.abs(draws - 1) <= releases[0].error) >= 0.95


def test_the_interval_mechanism_on_a_mean_has_less_loss_than_it_books():
    n, points = 2000, np.linspace(0, 1, 2**18 + 1)
    first, second = (
        dp.selection_probabilities(-np.abs(points - mean), sensitivity=1 / n, epsilon=0.2)
        for mean in (0, 1 / n)
    )
    assert np.abs(np.log(first / second)).max() == pytest.approx(0.1909, abs=2e-4)
