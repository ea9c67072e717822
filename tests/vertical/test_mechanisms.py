"""The mathematics of a vertical party: its noise, its sensitivity and its levels."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logit

from fedsim.data.population import Layout
from fedsim.data.tables import PREPARED
from fedsim.dp.accounting import epsilon
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.errors import BudgetExceededError
from fedsim.vertical import mechanisms
from fedsim.vertical.holder import make_signal
from fedsim.vertical.mechanisms import Terms
from fedsim.vertical.parts import Party, fit_part

TERMS = Terms(epsilon=3, delta=1e-5, cap=3)
ROWS = 600
COLUMNS = {"a": "number", "b": "number", "c": "number", "d": "text"}
CLASSES = Layout(columns=COLUMNS, target="y", task="classification", classes=("0", "1"))
VALUES = Layout(columns=COLUMNS, target="y", task="regression")


def table_with(first):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(ROWS, 3)), columns=list("abc"))
    table["d"] = random.choice(["x", "y", "z"], ROWS)
    table.loc[0] = first
    table.attrs[PREPARED] = True
    return table


@pytest.fixture
def spy(monkeypatch):
    """Runs a fit and lists its (exact, deviation, answer)s. Given such a list, answers from it."""
    add_noise = mechanisms.add_noise

    def watch(fit, earlier=None):
        seen = []

        def noised(steps, *, deviation, stream):
            answer = add_noise(steps, deviation=deviation, stream=stream)
            answer = earlier[len(seen)][2] if earlier else answer
            seen.append((steps / STEPS_PER_UNIT, deviation, answer))
            return answer.copy()

        monkeypatch.setattr(mechanisms, "add_noise", noised)
        return fit(), seen

    return watch


def lend(table, signal):
    return lambda: fit_part(CLASSES, table, signal, TERMS, SecretStream.from_seed(0))


def shift_between(one, other):
    """The distance, in deviations, between the two lists of releases."""
    pairs = zip(one, other, strict=True)
    return math.sqrt(sum(np.sum((a[0] - b[0]) ** 2) / a[1] ** 2 for a, b in pairs))


def test_a_fit_replayed_on_a_neighbour_moves_no_further_than_is_booked(spy):
    signal = np.random.default_rng(1).choice([-1.0, 0, 1], ROWS)
    signal[0] = 1e9  # a hostile label holder
    part, one = spy(lend(table_with([1e12, 1e12, 1e12, "x"]), signal))
    again, other = spy(lend(table_with([-1e12, -1e12, -1e12, "new"]), signal), one)
    assert again == part  # so the rows reach the part through the noised sums alone
    assert 0.75 < shift_between(one, other) * TERMS.fit_event().noise_multiplier <= 1
    assert epsilon([TERMS.fit_event()], delta=1e-5) == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("layout", [CLASSES, VALUES], ids=["classes", "values"])
@pytest.mark.parametrize("person", [0, 1], ids=["in the fit", "in the signal"])
def test_a_label_holders_person_moves_the_fit_or_their_own_signal_never_both(spy, layout, person):
    fitted = np.arange(ROWS) % 2 == 0

    def signal(value, target):
        table = table_with([0, 0, 0, "x"])
        table.loc[person] = [value, value, value, "y"]
        targets = (np.arange(ROWS) % 3 == 0).astype(float)
        targets[person] = target
        holder = Party(keys=np.arange(ROWS), table=table, layout=layout)
        stream = SecretStream.from_seed(0)
        return lambda: make_signal(
            holder, targets, fitted=fitted, told=~fitted, terms=TERMS, stream=stream
        )

    told, one = spy(signal(1e9, 1))
    again, other = spy(signal(-1e9, 0 if layout.classes else -1e9), one)
    shift = shift_between(one, other) * TERMS.fit_event().noise_multiplier
    if person:
        assert shift == 0
        assert np.flatnonzero(told != again).tolist() == [0]
    else:
        assert 0.3 < shift <= 1
        assert (told == again).all()


def test_a_fit_adds_the_noise_that_it_books(spy):
    _, seen = spy(lend(table_with([0, 0, 0, "x"]), np.zeros(ROWS)))
    for releases, within in ((seen[:1], 0.06), (seen[1:], 0.1)):
        noise = np.concatenate([(told - exact) / deviation for exact, deviation, told in releases])
        assert noise.std() == pytest.approx(1, abs=within)
    histograms = seen[0][0].sum() / ROWS  # a row is in one cell of each
    sensitivities = [math.sqrt(2 * histograms), math.sqrt(2), *[2] * mechanisms.STEPS, math.sqrt(2)]
    shift = math.hypot(*(most / each[1] for most, each in zip(sensitivities, seen, strict=True)))
    assert 1 / shift == pytest.approx(TERMS.fit_event().noise_multiplier)


def test_a_fit_refuses_more_than_its_budget():
    paying = TERMS.fit_filter(), SecretStream()
    mechanisms.release(np.zeros(1), *paying, sensitivity=1, share=0.6)
    with pytest.raises(BudgetExceededError):
        mechanisms.release(np.zeros(1), *paying, sensitivity=1, share=0.6)


@given(arrays(np.float32, (4, 6), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_rows_are_short_and_on_the_grid(features):
    steps = mechanisms.unit_rows(features, columns=3) * mechanisms.GRID
    assert (steps == np.trunc(steps)).all()
    assert ((steps**2).sum(axis=1) <= STEPS_PER_UNIT).all()


@pytest.mark.parametrize("cost", [0.5, 3.0, 5.0])
def test_a_label_signal_tells_two_labels_apart_by_the_booked_epsilon(cost):
    terms, count = Terms(epsilon=cost, delta=1e-5, cap=cost), 60_000
    stream, even = SecretStream.from_seed(0), np.zeros(count)
    top = [
        np.mean(mechanisms.label_signal(even + label, even, terms, stream, logistic=True) == 1)
        for label in (1, 0)
    ]
    assert math.log(top[0] / top[1]) == pytest.approx(terms.level_event().epsilon, rel=0.05)


def test_the_signal_averages_zero_where_the_label_holder_is_right():
    labels, stream = (np.arange(40_000) % 10 == 0).astype(float), SecretStream.from_seed(0)

    def mean(chance):
        fitted = np.full(len(labels), logit(chance))
        return mechanisms.label_signal(labels, fitted, TERMS, stream, logistic=True).mean()

    assert abs(mean(0.1)) < 0.01
    assert mean(0.3) == pytest.approx(TERMS.signal_kept * -0.2 / 0.7, abs=0.01)


def test_a_rare_flag_gets_a_level_of_its_own():
    bins = np.repeat([60, 90], [9000, 1000])
    levels = mechanisms.rank_bins(bins, TERMS.fit_filter(), SecretStream.from_seed(0), levels=3)
    assert levels[60] < levels[90]
