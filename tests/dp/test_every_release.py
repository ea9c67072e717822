"""The contract that all mechanisms and statistics keep."""

import gc
import inspect
import math
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import pytest

from fedsim import dp
from fedsim.errors import BudgetExceededError, InputError

SENSITIVE = {"sensitivity": 1}
BOUNDED = {"bounds": (0, 10)}
LABELS = np.arange(41) % 2
HALVES = {"label": [0, 1]}
MODELLED = {"features": ["x"], "delta": 1e-6}


def table_of(values):
    column = pd.Series(values, dtype=object if isinstance(values, list) else None)
    return pd.DataFrame({"x": column, "y": column, "label": LABELS})


# For each release: how to make its first arguments from private values, and its other arguments.
CALLS = {
    dp.laplace: (lambda v: (v,), SENSITIVE),
    dp.geometric: (lambda v: (np.arange(len(v)),), SENSITIVE),
    dp.gaussian: (lambda v: (v,), SENSITIVE | {"delta": 1e-6}),
    dp.truncated_laplace: (lambda v: (v,), SENSITIVE | {"delta": 1e-6}),
    dp.clamped_laplace: (lambda v: (v,), SENSITIVE | {"limit": 50}),
    dp.randomised_response: (lambda v: (v,), {}),
    dp.exponential: (lambda v: (v,), SENSITIVE),
    dp.top_k: (lambda v: (v,), SENSITIVE | {"k": 2}),
    dp.exponential_interval: (
        lambda v: (lambda y: y * float(v[0]),),
        SENSITIVE | BOUNDED | {"points": 9},
    ),
    dp.count: (lambda v: (v,), {}),
    dp.fraction: (lambda v: (v,), {"rows": 41}),
    dp.histogram: (lambda v: (v,), BOUNDED | {"bins": 3}),
    dp.proportions: (lambda v: (v,), {"categories": [1, 2]}),
    dp.sum: (lambda v: (v,), BOUNDED),
    dp.mean: (lambda v: (v,), BOUNDED),
    dp.variance: (lambda v: (v,), BOUNDED | {"delta": 1e-6}),
    dp.standard_deviation: (lambda v: (v,), BOUNDED),
    dp.quantiles: (lambda v: (v,), BOUNDED | {"q": (0.1, 0.9), "method": "tree"}),
    dp.median: (lambda v: (v,), BOUNDED),
    dp.find_bounds: (lambda v: (v,), {}),
    dp.bernoulli_mean: (lambda v: (v,), BOUNDED | {"rows": 41}),
    dp.interval_mean: (lambda v: (v,), BOUNDED | {"rows": 41}),
    dp.linear_regression: (lambda v: (v, LABELS), BOUNDED | {"target_bounds": (0, 1)}),
    dp.glm: (lambda v: (table_of(v), "y"), MODELLED | {"family": "poisson"}),
    dp.proportional_hazards: (
        lambda v: (table_of(v),),
        MODELLED | {"time": "y", "event": "label", "horizon": 5},
    ),
    dp.describe: (lambda v: (table_of(v),), {"schema": {"y": BOUNDED}, "by": HALVES}),
    dp.compare: (lambda v: (table_of(v), "y"), {"by": HALVES}),
    dp.kaplan_meier: (
        lambda v: (table_of(v),),
        {"time": "y", "event": "label", "horizon": 5, "by": {"x": [0, 1]}},
    ),
    dp.select_features: (lambda v: (v, LABELS), BOUNDED | {"k": 1}),
    dp.top_down: (lambda v: (dict(enumerate(v)),), {"regions": [0, 1, 2]}),
}
NOT_RELEASES = {"response_shares", "selection_probabilities"}

every_release = pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)


def arguments_of(function):
    return CALLS[function][1] | ({} if function is dp.bernoulli_mean else {"epsilon": 0.7})


def call(function, values=None, **changes):
    values = np.linspace(0, 10, 41) if values is None else values
    return function(*CALLS[function][0](values), **arguments_of(function) | changes)


def test_no_release_is_left_out_of_the_contract():
    public = {
        name
        for package in (dp.mechanisms, dp.statistics)
        for name in package.__all__
        if inspect.isfunction(getattr(dp, name))
    }
    assert public - NOT_RELEASES == {function.__name__ for function in CALLS}


@every_release
def test_it_charges_once_what_it_states_and_bounds_its_error(function):
    budget = dp.Budget(1, 0.1)
    release = call(function, budget=budget)
    (charge,) = budget.entries()
    assert charge.events == release.events
    assert release.epsilon == arguments_of(function).get("epsilon", 0)
    assert release.epsilon * 0.9999 <= budget.spent.epsilon <= release.epsilon
    assert budget.spent.delta == pytest.approx(release.delta)
    assert release.neighbours in ("add_remove", "replace")
    assert release.guarantee in str(release)
    assert release.error_bound(0.5) is not None
    with pytest.raises(InputError, match="confidence"):
        release.error_bound(1)


@every_release
def test_a_refused_release_reads_no_value(function):
    class Secret:
        def __float__(self, *_):
            raise AssertionError("A value was read.")

        __str__ = __hash__ = __eq__ = __float__

    with pytest.raises(BudgetExceededError):
        call(function, np.array([Secret() for _ in LABELS]), budget=dp.Budget(0.1))


@every_release
def test_bad_arguments_raise_before_anything_is_charged(function):
    budget = dp.Budget(100, 0.5)
    numbers = [math.nan, math.inf, -1, 0, "1", (), None]
    pairs = [(), (1, 1), (2, 1), (0, math.nan), (0, math.inf), (0, 1, 2), 5, "01", (1e15, 1e15 + 1)]
    wrong = {
        **dict.fromkeys(["epsilon", "sensitivity", "limit", "k", "points"], numbers),
        **dict.fromkeys(["rows", "bins"], (math.nan, -1, 0, 1.5, "1", ())),
        **dict.fromkeys(["bounds", "target_bounds"], pairs),
        **dict.fromkeys(["categories", "regions"], ((), [1, 1], [[[1]]])),
        "delta": [math.nan, math.inf, -1, 1],
        "q": [(), math.nan, -0.1, 1.1, "half"],
        "method": ["best"],
        "by": [{"label": []}, {"label": [1, 1]}, "nothing"],
        "schema": [{"y": {"bounds": (1, 0)}}],
        "family": ["probit", None],
        "horizon": numbers,
        "features": [(), ["z"], ["y"], ["x", "x"]],
        **dict.fromkeys(["time", "event"], ("z", "x")),
    }
    changes = [{name: value} for name in arguments_of(function) for value in wrong[name]]
    changes += [{"stream": 0}, {"budget": 1.0}]
    if function is not dp.randomised_response:
        changes.append({"neighbours": "swap"})
    for change in changes:
        with pytest.raises(InputError):
            call(function, **{"budget": budget} | change)
    assert not budget.entries()


@pytest.mark.parametrize("function", list(CALLS)[:8])
def test_a_mechanism_refuses_an_empty_value(function):
    with pytest.raises(InputError, match="empty"):
        call(function, [])


@every_release
@pytest.mark.filterwarnings("error")
def test_no_private_value_causes_an_error(function):
    floats = [math.nan, math.inf, -math.inf, 1e300, -0.0, 5e-324]
    others = [None, pd.NA, "text", 10**400, 1j, {"a": 1}, True, b"\xff", "\ud800", pd.NaT]
    for odd in (floats, [math.nan], [1, *floats, *others]):
        values = (odd * 41)[:41]
        for container in (list, np.array, pd.Series):
            kind = {} if container is list else {"dtype": object if None in odd else float}
            if function is not dp.exponential_interval or values[0] == 1:
                assert str(call(function, container(values, **kind)))


@every_release
def test_one_seed_gives_one_result(function):
    first, again = (call(function, stream=dp.SecretStream.from_seed(5)) for _ in range(2))
    assert str(first) == str(again)


@every_release
def test_a_release_keeps_no_hold_on_the_rows(function):
    values = np.linspace(0, 10, 41)
    release = call(function, values)
    seen, pending = set(), [release]
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(each, type | types.ModuleType):
            continue
        seen.add(id(each))
        assert not isinstance(each, dp.SecretStream)
        assert not isinstance(each, pd.DataFrame) or each is release.value
        assert not (isinstance(each, np.ndarray) and np.shares_memory(each, values))
        is_function = isinstance(each, types.FunctionType)
        pending += list(each.__closure__ or ()) if is_function else gc.get_referents(each)


def test_mechanisms_load_no_heavy_library():
    script = (
        "import sys; from fedsim import dp; dp.laplace(0, sensitivity=1, epsilon=1);"
        "dp.exponential([1, 2], sensitivity=1, epsilon=1);"
        "dp.gaussian(0, sensitivity=1, epsilon=1, delta=1e-6, budget=dp.Budget(1, 1e-6));"
        "print({'torch', 'ray', 'flwr', 'pandas', 'dp_accounting', 'scipy.stats'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
