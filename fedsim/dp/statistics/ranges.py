"""Bounds on a column's values: declared, or found by column discovery within the same charge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd

from fedsim.dp.discovery import ranges as discovery
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import Bounds, checked_bounds
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.queries.axes import Spiked
from fedsim.dp.statistics.source import Columns, Data, Source
from fedsim.dp.statistics.survey import Options, Statistic, Survey

Declared = Bounds | Mapping[str, Bounds] | None
Codes = Mapping[str, tuple[float, ...]]

BOUNDS_SHARE = 0.3
# One empty cell that passed would make the noise billions of times wider, so this is strict.
FALSE_ALARM = 1e-6


@dataclass(frozen=True)
class ColumnBounds:
    """One column's bounds. When none could be found they are a stand-in, and results are NaN."""

    low: float = 0.0
    high: float = 1.0
    known: bool = True

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def centre(self) -> float:
        return (self.low + self.high) / 2

    def padded(self) -> "ColumnBounds":
        """Wider by half at each end, but not across zero."""
        low, high = self.low - self.width / 2, self.high + self.width / 2
        low, high = max(low, 0) if self.low >= 0 else low, min(high, 0) if self.high <= 0 else high
        return ColumnBounds(low, high, self.known)

    def vouch(self, results: Floats) -> Floats:
        return results if self.known else np.full_like(results, np.nan)


def declared_ranges(
    source: Source, columns: Sequence[str], bounds: Declared
) -> list[ColumnBounds | None]:
    """One pair of bounds for all columns, or a pair for any of them by name."""
    if not isinstance(bounds, Mapping):
        return [None if bounds is None else ColumnBounds(*checked_bounds(bounds))] * len(columns)
    named = {
        source.check(str(name)): ColumnBounds(*checked_bounds(pair, f"The bounds of {name!r}"))
        for name, pair in bounds.items()
    }
    return [named.get(column) for column in columns]


def complete_ranges(survey: Survey, declared: Sequence[ColumnBounds | None]) -> list[ColumnBounds]:
    """Finds the bounds that were not declared, for a share of what the survey has left."""
    pairs = zip(survey.columns, declared, strict=True)
    found = iter(found_ranges(survey, {column: () for column, each in pairs if each is None}))
    return [each or next(found) for each in declared]


def found_ranges(survey: Survey, columns: Codes, *, padded: bool = False) -> list[ColumnBounds]:
    """The bounds of these columns, each of which is given with its codes for missing.

    `padded` ones are twice as wide, so that tails too thin to be seen do not bias a mean.
    """
    answers = _magnitudes(survey, columns, survey.filter.left * BOUNDS_SHARE) if columns else []
    found = [_range_of(survey, *pair) for pair in zip(columns, answers, strict=True)]
    found = [each.padded() if padded else each for each in found]
    survey.notes += [
        f"{column!r} was clamped to ({each.low:g}, {each.high:g}), found privately. "
        "Declared bounds give less noise."
        for column, each in zip(columns, found, strict=True)
        if each.known
    ]
    return found


def find_bounds(
    data: Data, column: Columns = None, *, epsilon: float, **options: Unpack[Options]
) -> Release[Statistic]:
    """Bounds that hold the bulk of a column, as powers of two (Wilson et al. 2020).

    Rows are counted by sign and magnitude, from 2^-40 to 2^64, and the bounds span the cells whose
    noisy counts could not be noise alone. A lone outlier moves nothing. If no cell passes they are
    NaN. The error is the most rows that any one power of two outside the bounds may hold.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        epsilon: The whole cost.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        A Series of "low" and "high", by column where there are several.

    Example:
        >>> from fedsim import dp
        >>> dp.find_bounds([20, 50] * 2000, epsilon=1).value.round().tolist()
        [16.0, 64.0]
    """
    survey = Survey(Source(data), epsilon=epsilon, options=options)
    survey.choose(column)
    survey.begin("bounds")
    answers = _magnitudes(survey, dict.fromkeys(survey.columns, ()), 1.0)
    ranges = [_range_of(survey, *pair) for pair in zip(survey.columns, answers, strict=True)]
    return survey.release(
        [each.vouch(np.array([each.bounds])) for each in ranges],
        lambda miss: [
            _threshold(each) + each.noise.bound(miss / discovery.OCTAVE_CELLS) for each in answers
        ],
        inner=pd.Index(["low", "high"], name="bound"),
        error_unit="rows in any power of two outside",
    )


def _magnitudes(survey: Survey, columns: Codes, share: float) -> list[Noisy]:
    axes = [
        Spiked(bins=discovery.octaves(name), spikes=tuple(sorted({*codes})))
        for name, codes in columns.items()
    ]
    queries = [survey.cells(axis if axis.spikes else axis.bins, grouped=False) for axis in axes]
    return survey.measure(queries, share=share, grouped=False)


def _threshold(noisy: Noisy) -> float:
    return max(noisy.noise.bound(2 * FALSE_ALARM / discovery.OCTAVE_CELLS), 0.5)


def _range_of(survey: Survey, column: str, noisy: Noisy) -> ColumnBounds:
    found = discovery.span(noisy.values[0], threshold=_threshold(noisy))
    if found is None:
        survey.notes.append(
            f"{column!r} has too few rows to find its bounds at this epsilon, so its result is "
            "NaN. Declare its bounds."
        )
        return ColumnBounds(known=False)
    return ColumnBounds(*found)
