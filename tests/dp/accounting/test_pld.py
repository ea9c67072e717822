"""The PLD bound against exact arithmetic and stock accountants, and at the extremes."""

import math
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.dp.accounting import epsilon, guarantee
from fedsim.dp.accounting.analytic_gaussian import gaussian_epsilon
from fedsim.dp.accounting.composition import _composed, composed_epsilon
from fedsim.dp.accounting.discretization import choose_grid
from fedsim.dp.accounting.dominating_pairs import GaussianPair
from fedsim.dp.accounting.estimate import saddle_point_epsilon
from fedsim.dp.accounting.plans import coarsened
from fedsim.dp.events import ZCDP, ApproximateDP, Gaussian, Laplace, PureDP

RELATIONS = st.sampled_from(["add_remove", "replace"])


EXTENDED_PRECISION = pytest.mark.skipif(
    np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision"
)


def powers(low, high):
    return st.floats(low, high).map(lambda power: 10**power)


@given(rate=powers(-3, 0), noise=powers(-0.3, 1), delta=powers(-14, -5), neighbours=RELATIONS)
def test_one_sampled_step_is_bounded_within_a_fraction_of_a_percent(
    true_delta, rate, noise, delta, neighbours
):
    step = Gaussian(noise_multiplier=noise, sampling_rate=rate)
    found = epsilon(step, delta=delta, neighbours=neighbours)
    assert (
        true_delta(step, found, neighbours) <= delta < true_delta(step, found * 0.995, neighbours)
    )


@given(noise=powers(0, 2), count=st.integers(1, 10**5), delta=powers(-28, -3), neighbours=RELATIONS)
def test_long_convolutions_match_the_closed_form(noise, count, delta, neighbours):
    def at(rate):
        steps = Gaussian(noise_multiplier=noise, sampling_rate=rate, count=count)
        return guarantee(steps, delta=delta, neighbours=neighbours, method="pld").epsilon

    assert 1 <= at(1 - 1e-12) / at(1) <= 1.003


@given(noise=powers(0, 2), count=st.integers(1, 10**4), delta=powers(-10, -3))
def test_the_grid_alone_matches_the_closed_form(noise, count, delta):
    parts = ((GaussianPair(1 / noise, 1, 0), count),)
    exact = gaussian_epsilon(shift=math.sqrt(count) / noise, delta=delta)
    assert 1 <= composed_epsilon(parts, choose_grid(parts, delta)) / exact <= 1.003


@pytest.mark.parametrize("count", [1150, 1200, 1250])
def test_an_epsilon_whose_exponential_leaves_the_floats_is_still_tight(count):
    found = guarantee(
        Gaussian(noise_multiplier=1, sampling_rate=1 - 1e-12, count=count), delta=1e-5
    )
    assert 1 < found.epsilon / gaussian_epsilon(shift=math.sqrt(count), delta=1e-5) < 1.002


@EXTENDED_PRECISION
def test_a_delta_below_the_rounding_of_doubles_is_still_tight():
    parts = ((GaussianPair(0.1, 1, 0), 1000),)
    exact = gaussian_epsilon(shift=math.sqrt(10), delta=1e-13)
    assert 1 <= composed_epsilon(parts, choose_grid(parts, 1e-13)) / exact <= 1.003


@pytest.mark.parametrize("coarser", [1, 30])
def test_the_worse_of_adding_and_removing_is_reported_whichever_comes_first(coarser):
    removal, addition = (((GaussianPair(1, a, b), 50),) for a, b in [(0.05, 0), (0, 0.05)])
    choice = choose_grid(removal, 1e-5)
    choice = replace(choice, grid=replace(choice.grid, width=coarser * choice.grid.width))
    worse = composed_epsilon(removal, choice)
    assert worse > 2.6
    assert composed_epsilon(addition, choice) == pytest.approx(worse, rel=1e-6)


def test_an_epsilon_does_not_depend_on_what_was_cached_before_it():
    parts = ((GaussianPair(1, 0.064, 0), 234),)
    choice = choose_grid(parts, 1e-5)
    first = composed_epsilon(parts, choice)
    for count in range(1, 12):
        composed_epsilon(((parts[0][0], 78 * count + 1),), choice)
    assert composed_epsilon(parts, choice) == first


@given(noise=powers(-2, 4), delta=powers(-40, -5))
def test_the_closed_form_is_exact(true_delta, noise, delta):
    release = Gaussian(noise_multiplier=noise)
    assert 1 - 1e-6 <= true_delta(release, epsilon(release, delta=delta)) / delta <= 1


@given(scale=powers(-0.5, 2), count=st.integers(1, 120), delta=powers(-12, -4))
def test_laplace_is_priced_for_counts_on_the_integers(true_delta, scale, count, delta):
    counts = Laplace(noise_multiplier=scale, count=count)
    found = epsilon(counts, delta=delta)
    assert true_delta(counts, found) <= delta < true_delta(counts, found * 0.995)


def test_the_continuous_laplace_curve_would_understate_integer_counts(true_delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    continuous = accountant.compose(dp_accounting.LaplaceDpEvent(1.0), 50).get_epsilon(1e-5)
    assert true_delta(Laplace(noise_multiplier=1, count=50), continuous) > 1e-4


@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
@pytest.mark.parametrize(
    ("rate", "noise", "steps"), [(0.2, 7, 75), (0.004, 0.8, 3000), (0.64, 3, 20), (0.01, 20, 1000)]
)
def test_a_run_with_its_scale_queries_agrees_with_dp_accounting(rate, noise, steps, neighbours):
    events = [
        Gaussian(noise_multiplier=60, count=3),
        Gaussian(noise_multiplier=noise, sampling_rate=rate, count=steps),
    ]
    relations = dp_accounting.NeighboringRelation
    accountant = dp_accounting.pld.PLDAccountant(
        relations.REPLACE_ONE if neighbours == "replace" else relations.ADD_OR_REMOVE_ONE,
        value_discretization_interval=rate / noise / 25,
    )
    for event in events:
        step = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(event.sampling_rate, step), event.count
        )
    theirs = accountant.get_epsilon(1e-5)
    assert epsilon(events, delta=1e-5, neighbours=neighbours) == pytest.approx(theirs, rel=2e-3)


def test_a_mixed_plan_agrees_with_dp_accounting():
    library = dp_accounting.pld.privacy_loss_distribution
    grid = {"value_discretization_interval": 1e-3}
    own = dp_accounting.pld.common.DifferentialPrivacyParameters(0.25, 1e-6)
    theirs = (
        library.from_gaussian_mechanism(2, sampling_prob=0.05, **grid)
        .self_compose(300)
        .compose(library.from_discrete_laplace_mechanism(0.5, **grid))
        .compose(library.from_privacy_parameters(own, **grid).self_compose(2))
    )
    events = [
        Gaussian(noise_multiplier=2, sampling_rate=0.05, count=300),
        Laplace(noise_multiplier=2),
        ApproximateDP(epsilon=0.25, delta=1e-6, count=2),
    ]
    assert epsilon(events, delta=1e-5) == pytest.approx(
        theirs.get_epsilon_for_delta(1e-5), rel=1e-3
    )


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_a_run_agrees_with_opacus():
    from opacus.accountants import PRVAccountant

    theirs = PRVAccountant()
    theirs.history = [(2.14, 0.064, 480)]
    ours = epsilon(Gaussian(noise_multiplier=2.14, sampling_rate=0.064, count=480), delta=1e-5)
    # Opacus adds its error bound, 0.01, to its estimate.
    assert ours == pytest.approx(theirs.get_epsilon(1e-5) - 0.01, rel=2e-3)


@EXTENDED_PRECISION
@pytest.mark.parametrize(
    ("shift", "rate", "count"), [(1, 0.01, 2), (1, 0.01, 1000), (0.3, 0.1, 300), (1.6, 1e-3, 10**4)]
)
def test_the_rounding_allowance_is_well_above_the_real_rounding(shift, rate, count):
    parts = ((GaussianPair(shift, rate, 0), count),)
    choice = choose_grid(parts, 1e-5)
    at = composed_epsilon(parts, choice)
    grid = replace(choice.grid, tail=1e-14)  # both precisions then cut the same tails
    rough, precise = (
        _composed(parts, replace(grid, precision=each)).get_delta_for_epsilon(at)
        for each in (np.float64, np.longdouble)
    )
    assert 0 < abs(rough - precise) < (count - 1) * grid.rounding / 4


@pytest.mark.parametrize(
    ("rate", "noise", "steps"), [(0.064, 1, 3900), (0.01, 1.1, 2000), (0.5, 4, 60), (0.1, 3, 300)]
)
def test_the_estimate_is_close_enough_for_a_calibration_to_need_one_epsilon(rate, noise, steps):
    run = [
        Gaussian(noise_multiplier=10),
        Gaussian(noise_multiplier=noise, sampling_rate=rate, count=steps),
    ]
    estimate = saddle_point_epsilon(
        noise=noise, rate=rate, steps=steps, other_shift=0.1, delta=1e-5
    )
    assert estimate == pytest.approx(epsilon(run, delta=1e-5), rel=1.5e-3)


def test_a_noise_schedule_is_rounded_against_us_and_only_slightly():
    def schedule(noises, count):
        return tuple(Gaussian(noise_multiplier=s, sampling_rate=2**-6, count=count) for s in noises)

    steps = schedule(np.linspace(1, 2, 600), 1)
    rounded = coarsened(steps, kinds=256)
    assert len(rounded) <= 256
    noises = np.repeat([s.noise_multiplier for s in rounded], [s.count for s in rounded])
    assert np.all(noises <= np.linspace(1, 2, 600))
    staircase = schedule(np.linspace(1, 2, 61)[:-1] + 1 / 120, 10)
    assert 1 < epsilon(steps, delta=1e-5) / epsilon(staircase, delta=1e-5) < 1.01


ANY_COUNT = powers(0, 11).map(int)
ANY_EVENT = st.one_of(
    st.builds(
        Gaussian, noise_multiplier=powers(-4, 12), sampling_rate=powers(-12, 0), count=ANY_COUNT
    ),
    st.builds(PureDP, epsilon=powers(-300, 300), count=ANY_COUNT),
    st.builds(ApproximateDP, epsilon=powers(-9, 4), delta=powers(-30, 0), count=ANY_COUNT),
    st.builds(ZCDP, rho=powers(-300, 300), count=ANY_COUNT),
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=60)
@given(events=st.lists(ANY_EVENT, max_size=3), delta=powers(-40, -0.01), neighbours=RELATIONS)
def test_any_plan_gets_a_bound_no_worse_than_the_simple_ones(events, delta, neighbours):
    options = {"delta": delta, "neighbours": neighbours}
    simple = min(guarantee(events, method=m, **options).epsilon for m in ("advanced", "zcdp"))
    assert 0 <= epsilon(events, **options) <= simple * 1.01 + 1e-9


@pytest.mark.parametrize(
    ("rate", "noise", "steps"), [(1e-6, 0.5, 10**7), (0.5, 0.1, 10**4), (1e-3, 5, 10**10)]
)
def test_extreme_runs_take_little_memory(rate, noise, steps):
    tracemalloc.start()
    try:
        found = epsilon(
            Gaussian(noise_multiplier=noise, sampling_rate=rate, count=steps), delta=1e-8
        )
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert 0 < found < math.inf


def test_unsampled_noise_loads_no_slow_library():
    script = """
import sys
from fedsim.dp import accounting, events
scales = [events.Gaussian(noise_multiplier=30)]
noise = accounting.calibrate(target_epsilon=3, delta=1e-5, steps=150, alongside=scales)
run = [*scales, events.Gaussian(noise_multiplier=noise, count=150)]
accounting.epsilon(run, delta=1e-5, neighbours="replace")
accounting.attack_risk(run)
print({"dp_accounting", "scipy.stats", "scipy.optimize", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
