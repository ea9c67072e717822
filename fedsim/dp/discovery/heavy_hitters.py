"""Finds the values that many rows hold from noisy sums alone, as sites must.

Three sums: which fingerprints are frequent, how long their values are, and each byte. A value is
accepted only if what was spelt has the fingerprint that it was spelt under.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.queries.axes import Axis, Fingerprints, Letters
from fedsim.dp.queries.noisy_sum import Answer

Ask = Callable[[Sequence[tuple[Sequence[Axis], float]]], list[Answer]]

MOST_SPELT = 200
LONGEST_SPELT = 120
_FINGERPRINT_SHARE, _LENGTH_SHARE, _LETTER_SHARE = 0.2, 0.15, 0.65
_SECOND_GUESSES = 8


def _log_prior(*, numeric: bool) -> NDArray[np.float64]:
    prior = np.full(256, -np.inf if numeric else -8.0)
    if not numeric:
        prior[32:127] = -3.0
        prior[list(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789")] = -1.5
    prior[list(b"0123456789.-+e" if numeric else b"abcdefghijklmnopqrstuvwxyz -_")] = 0.0
    return prior


def spell_frequent_values(
    ask: Ask, shares: Mapping[Fingerprints, float]
) -> dict[Fingerprints, dict[Any, float]]:
    """Each column's frequent texts or numbers and their noisy counts, for its share."""
    answers = ask([([axis], share * _FINGERPRINT_SHARE) for axis, share in shares.items()])
    counts = {axis: answer.values for axis, answer in zip(shares, answers, strict=True)}
    asked = [
        Letters(fingerprints=axis, listed=listed)
        for axis, answer in zip(shares, answers, strict=True)
        if (listed := _frequent(answer))
    ]
    answers = ask([([each], shares[each.fingerprints] * _LENGTH_SHARE) for each in asked])
    lengths = [_by_byte(each)[:, 1 : LONGEST_SPELT + 1].argmax(axis=1) + 1 for each in answers]
    # A length read from noise would spread the budget over positions that no value has.
    longest = [
        int(length[_by_byte(answer).max(axis=1) > 4 * answer.deviation].max(initial=length[0]))
        for answer, length in zip(answers, lengths, strict=True)
    ]
    requests: list[tuple[Sequence[Axis], float]] = []
    for each, positions in zip(asked, longest, strict=True):
        share = shares[each.fingerprints] * _LETTER_SHARE / positions
        requests += [([each.model_copy(update={"position": at})], share) for at in range(positions)]
    replies = iter(ask(requests))

    found: dict[Fingerprints, dict[Any, float]] = {axis: {} for axis in shares}
    for each, length, positions in zip(asked, lengths, longest, strict=True):
        axis, answers = each.fingerprints, [next(replies) for _ in range(positions)]
        letters = np.stack([_by_byte(answer) for answer in answers], axis=1)
        variance = max(answers[0].deviation, 1e-3) ** 2
        for place in np.flatnonzero(length <= positions):
            fingerprint = each.listed[place]
            scores = np.tile(_log_prior(numeric=axis.numeric), (length[place], 1))
            evidence = letters[place] * counts[axis][fingerprint] / variance
            np.add.at(scores, np.arange(positions) % length[place], evidence)
            for value in _matching(axis, _guesses(scores), fingerprint)[:1]:
                found[axis][value] = float(counts[axis][fingerprint])
    return found


def _by_byte(answer: Answer) -> NDArray[np.float64]:
    return answer.values[:-1].reshape(-1, 256)


def _frequent(answer: Answer) -> tuple[int, ...]:
    counts = answer.values[:-1]
    # A column of identifiers fills every cell alike; only what stands above that is frequent.
    crowd = max(float(counts.mean(where=counts <= np.quantile(counts, 0.95))), 0.0)
    threshold = 1.5 + crowd + 4.5 * math.sqrt(answer.deviation**2 + 2 * crowd)
    order = np.argsort(-counts, kind="stable")[:MOST_SPELT]
    return tuple(order[counts[order] > threshold].tolist())


def _guesses(scores: NDArray[np.float64]) -> list[bytes]:
    """The likeliest bytes, then the likeliest that differ from them in one place."""
    best = scores.argmax(axis=1).astype(np.uint8)
    regrets = scores.max(axis=1, keepdims=True) - scores
    guesses = [best.tobytes()]
    for cell in np.argsort(regrets, axis=None)[len(best) : len(best) + _SECOND_GUESSES]:
        if regrets.flat[cell] < 8:
            changed = best.copy()
            changed[cell // 256] = cell % 256
            guesses.append(changed.tobytes())
    return guesses


def _matching(axis: Fingerprints, guesses: list[bytes], fingerprint: int) -> list[Any]:
    import pandas as pd

    values: list[Any] = []
    for guess in guesses:
        with suppress(ValueError):
            values.append(float(guess) if axis.numeric else guess.decode())
    fingerprints = axis.codes(pd.DataFrame({axis.column: values}))
    return [value for value, own in zip(values, fingerprints, strict=True) if own == fingerprint]
