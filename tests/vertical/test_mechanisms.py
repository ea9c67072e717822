"""The mathematics of a vertical party: its noise, its sensitivity and its levels."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logit

from fedsim.data.settings import DataSettings
from fedsim.dp import privacy_filter
from fedsim.dp.accounting import epsilon
from fedsim.dp.queries import noisy_sum
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.errors import BudgetExceededError
from fedsim.vertical import mechanisms
from fedsim.vertical.holder import make_signal
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import fit_part
from fedsim.vertical.tables import party_files, read_parties

TERMS = PartyTerms(epsilon=3, delta=1e-5, cap=3)
NOISE = TERMS.fit_events()[0].noise_multiplier
ROWS = 600


def table_with(last):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(ROWS, 3)), columns=list("abc"))
    table["d"] = random.choice(["x", "y", "z"], ROWS)
    table.loc[ROWS - 1] = last  # so that the categories still appear in one order
    return table.assign(id=range(ROWS))


def party(name, table, targets):
    files = party_files({"holder": table.assign(y=targets), "lender": table})
    return read_parties(files, DataSettings(target="y"), key="id", label_holder=None)[0][name]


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

        for module in (mechanisms, noisy_sum, privacy_filter):
            monkeypatch.setattr(module, "add_noise", noised)
        return fit(), seen

    return watch


def lend(table, signal):
    lender = party("lender", table, 0)
    return lambda: fit_part(
        lender, np.arange(len(signal)), signal, TERMS, SecretStream.from_seed(0)
    )


def shift_between(one, other):
    """The distance, in deviations, between the two lists of releases."""
    pairs = zip(one, other, strict=True)
    return math.sqrt(sum(np.sum((a[0] - b[0]) ** 2) / a[1] ** 2 for a, b in pairs))


def test_a_fit_replayed_on_a_neighbour_moves_no_further_than_is_booked(spy):
    signal = np.random.default_rng(1).choice([-1.0, 0, 1], ROWS)
    signal[-1] = 1e9  # a hostile label holder
    part, one = spy(lend(table_with([1e12, 1e12, 1e12, "x"]), signal))
    again, other = spy(lend(table_with([-1e12, -1e12, -1e12, "y"]), signal), one)
    assert again == part  # so the rows reach the part through the noised sums alone
    assert 0.75 < shift_between(one, other) * NOISE <= 1
    assert epsilon(TERMS.fit_events(), delta=1e-5) == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("classify", [True, False], ids=["classes", "values"])
@pytest.mark.parametrize("person", [0, 1], ids=["in the fit", "in the signal"])
def test_a_label_holders_person_moves_the_fit_or_their_own_signal_never_both(spy, classify, person):
    fitted = np.arange(ROWS) % 2 == 0

    def signal(value, target, seed=0):
        table = table_with([0, 0, 0, "x"])
        table.loc[person] = [value, value, value, "y", person]
        targets = (np.arange(ROWS) % 3 == 0).astype(float)
        if not classify:  # others share each value, so both tables count the same ones
            targets += np.arange(ROWS) % 25 / 7
            targets[[2, 4]] = 1e9, -1e9
        targets[person] = target
        holder = party("holder", table, targets)
        stream = SecretStream.from_seed(seed)
        return lambda: make_signal(holder, fitted=fitted, told=~fitted, terms=TERMS, stream=stream)

    (layout, told), one = spy(signal(1e9, 1 if classify else 1e9))
    (same, again), other = spy(signal(-1e9, 0 if classify else -1e9), one)
    shift = shift_between(one, other) * NOISE
    assert same == layout
    assert bool(layout.classes) == classify
    if person:
        assert shift == 0
        # Randomising gives both values the same level now and then.
        moved = {*np.flatnonzero(told != again)}
        for seed in range(1, 4):
            (_, told), one = spy(signal(1e9, 1 if classify else 1e9, seed))
            (_, again), _ = spy(signal(-1e9, 0 if classify else -1e9, seed), one)
            moved |= {*np.flatnonzero(told != again)}
        assert moved == {0}
    else:
        assert 0.3 < shift <= 1
        assert (told == again).all()


def test_a_fit_adds_the_noise_that_it_books(spy):
    _, seen = spy(lend(table_with([0, 0, 0, "x"]), np.zeros(ROWS)))
    fit = [math.sqrt(2), *[2] * mechanisms.STEPS, math.sqrt(2)]
    for releases, within in ((seen[: -len(fit)], 0.06), (seen[-len(fit) :], 0.1)):
        noise = np.concatenate([np.ravel(told - exact) / scale for exact, scale, told in releases])
        assert noise.std() == pytest.approx(1, abs=within)
    # Discovery's releases are histograms, and a row is in one cell of each.
    found = [math.sqrt(2 * exact.sum() / ROWS) for exact, _, _ in seen[: -len(fit)]]
    shift = math.hypot(*(most / each[1] for most, each in zip(found + fit, seen, strict=True)))
    assert 1 / shift == pytest.approx(NOISE)


def test_a_lenders_people_outside_the_fit_reach_none_of_its_counts(spy):
    table, signal = table_with([0, 0, 0, "x"]), np.zeros(ROWS // 2)
    changed = table.astype(object)
    changed.loc[ROWS // 2 :, list("abcd")] = ["word", "2024-01-01", None, 7]
    part, one = spy(lend(table, signal))
    again, other = spy(lend(changed, signal))
    assert shift_between(one, other) == 0
    assert again == part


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
    terms, count = PartyTerms(epsilon=cost, delta=1e-5, cap=cost), 60_000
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
