"""Finds feature columns that copy the target or give it away. It reads rows exactly."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import unsigned
from fedsim.data.population import Indices, Layout, Rows

_MOST_ROWS = 2000
_MOST_NAMED = 5
# Sorted by such a column, neighbouring rows differ in the target this much, as a share of chance.
_MOST_DISAGREEMENT = 0.03
# With fewer expected disagreements than this, luck could sort the rows as well.
_LEAST_EVIDENCE = 15
# A value on this many rows is a level, whose rows need be nothing like the next value's.
_LEAST_LEVEL = 5


def giveaway_notes(rows: Rows, layout: Layout) -> tuple[str, ...]:
    """A note for the analyst that names each column which alone all but fixes the target."""
    if not layout.feature_columns:
        return ()
    if layout.event:  # what gives survival away is what tells whether the event happened
        rows = replace(rows, targets=unsigned(rows.targets)[1].astype(np.int64))
        layout = layout.model_copy(
            update={"target": layout.event, "event": "", "classes": ("0", "1")}
        )
    sample = rows.take(_sample(rows, classified=bool(layout.classes)))
    test, table = _NeighbourTest(sample.targets, bool(layout.classes)), sample.table(layout)
    found = []
    for name in layout.feature_columns:
        column = table[name]
        ordered = column.dtype.kind in "biufM"
        if test.fixes_target(column.factorize(sort=ordered)[0]):
            found.append(repr(name))
    if not found:
        return ()
    more = f" and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
    subject = "column" if len(found) == 1 else "columns"
    return (
        f"The {subject} {', '.join(found[:_MOST_NAMED])}{more} can alone predict "
        f"{layout.target!r} almost perfectly. What is recorded with or after the outcome makes "
        "the scores too good to be true: leave it out with --ignore (data.ignore).",
    )


def _sample(rows: Rows, *, classified: bool) -> Indices:
    """Shuffled rows, one a person, with as many of each class as there are to be had."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(rows))
    if rows.persons is not None:
        order = order[np.sort(np.unique(rows.persons[order], return_index=True)[1])]
    if not classified:
        return order[:_MOST_ROWS]
    order = order[np.argsort(rows.targets[order], kind="stable")]
    labels = rows.targets[order]
    place_in_class = np.arange(len(order)) - labels.searchsorted(labels)
    return rng.permutation(order[np.argsort(place_in_class, kind="stable")[:_MOST_ROWS]])


class _NeighbourTest:
    """Von Neumann's ratio of successive differences, over rows that are sorted by one column."""

    def __init__(self, targets: NDArray[Any], classified: bool) -> None:
        _, codes, sizes = np.unique(targets, return_inverse=True, return_counts=True)
        self._classified, rows = classified, len(targets)
        # Ranks, so that a few huge amounts cannot decide.
        self._targets = (sizes.cumsum() - sizes / 2)[codes]
        self._unlike = rows - float(sizes @ sizes) / max(1, rows)
        self._chance = self._unlike if classified else 2 * rows * float(self._targets.var())
        self._borders = len(sizes) - 1 if classified else 0

    def fixes_target(self, codes: NDArray[np.intp]) -> bool:
        if self._unlike - self._borders < _LEAST_EVIDENCE:
            return False
        order = np.argsort(codes.astype(np.int16), kind="stable")
        in_level = (np.bincount(codes + 1)[codes + 1] >= _LEAST_LEVEL)[order]
        between_levels = (np.diff(codes[order]) != 0) & (in_level[1:] | in_level[:-1])
        steps = np.diff(self._targets[order])[~between_levels]
        found = np.count_nonzero(steps) if self._classified else float(steps @ steps)
        return bool(found - self._borders <= _MOST_DISAGREEMENT * (self._chance - self._borders))
