"""Lays the units that several jobs sampled side by side, as padded tensors."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.dp.sgd.jobs import Shard

logger = logging.getLogger(__name__)

Indices = NDArray[np.int64]
# How far a piece is padded: not at all, to one of few sizes, or always to the largest.
Padding = Literal["none", "few", "fixed"]


class Sample(NamedTuple):
    """One entry for each unit taken, ordered by job and then by step."""

    job: Indices
    step: Indices
    unit: Indices


def _log_failure(error: Exception) -> None:
    logger.info("A row counts as zero. %s: %s", type(error).__name__, error)


class Microbatch(NamedTuple):
    """Part of one step's batch: for each job, `units` units of equally many rows.

    The tensors are [jobs, rows, ...]. A row's share is its weight in its unit's gradient: 1 for a
    record, 1/n for one of a person's n rows, and 0 for padding.
    """

    features: Tensor
    targets: Tensor
    shares: Tensor
    units: int
    more_features: tuple[Tensor, ...] = ()
    seeds: Sequence[int] = ()  # for each row's random layers, which else draw by position
    note_failure: Callable[[Exception], None] = _log_failure  # tells only whoever holds the rows

    def rows_at(self, jobs: Tensor, rows: Tensor) -> "Microbatch":
        """The rows at these indices, which broadcast to [jobs, rows], each as a unit."""
        features, targets, shares, *more = (
            each[jobs, rows]
            for each in (self.features, self.targets, self.shares, *self.more_features)
        )
        seeds = [self.seeds[row] for row in rows.flatten().tolist()] if self.seeds else ()
        return Microbatch(features, targets, shares, shares.shape[1], tuple(more), seeds)

    def by_unit(self) -> list[Tensor]:
        """The first job's features, targets and shares, as [units, rows of each, ...]."""
        return [
            each[0].unflatten(0, (self.units, -1))
            for each in (self.features, self.targets, self.shares)
        ]

    def without_broken_rows(self) -> "Microbatch":
        """Rows that hold a non-finite value become padding."""
        features, targets, shares = self.features, self.targets, self.shares
        if (features.sum() + targets.sum()).isfinite():
            return self
        for values in (features, targets):
            shares = shares * values.isfinite().reshape(*shares.shape, -1).all(2)
        return Microbatch(
            features.nan_to_num(0, 0, 0), targets.nan_to_num(0, 0, 0), shares, self.units
        )


class _Layout(NamedTuple):
    """Units padded to `length` rows. A step has [active jobs, width, length] slots, flat."""

    length: int
    widths: list[int]
    units_a_piece: list[int]
    rows: Sequence[Tensor]
    targets: Sequence[Tensor]
    shares: Sequence[Tensor]


class Batches:
    """A run of steps. Jobs come longest first, so those `active` at a step are the first few."""

    def __init__(
        self,
        shards: Sequence[Shard],
        sample: Sample,
        *,
        active: Indices,
        rows_a_piece: int,
        padding: Padding,
        device: torch.device,
    ) -> None:
        self._active, self._rows_a_piece, self._device = active, rows_a_piece, device
        self._padding = padding
        rows, lengths = sample.unit, None
        if any(shard.units is not None for shard in shards):
            rows, lengths = _rows_of_persons(shards, sample)
        owners = sample.job if lengths is None else np.repeat(sample.job, lengths)
        self._features, self._targets, rows = _pool(shards, owners, rows, device)
        if lengths is None:
            self._layouts = [self._lay_out(sample, rows[:, None], 1.0)]
        else:
            self._layouts = list(self._lay_out_persons(sample, rows, lengths))

    def _lay_out_persons(
        self, sample: Sample, rows: Indices, lengths: Indices
    ) -> Iterator[_Layout]:
        """Each person is padded with their own last row to a power of two.

        That length decides the arithmetic, so it must not depend on who else was sampled.
        """
        firsts = np.cumsum(lengths) - lengths
        size_classes = np.frexp(lengths - 1)[1]
        for size_class in np.unique(size_classes):
            chosen = size_classes == size_class
            own = lengths[chosen, None]
            places = np.arange(1 << int(size_class))
            yield self._lay_out(
                Sample(*(column[chosen] for column in sample)),
                rows[firsts[chosen, None] + np.minimum(places, own - 1)],
                (places < own) / own,
            )

    def _lay_out(self, sample: Sample, rows: Indices, shares: float | NDArray[Any]) -> _Layout:
        steps, jobs = len(self._active), int(self._active[0])
        counts = np.bincount(sample.job * steps + sample.step, minlength=jobs * steps)
        length = rows.shape[1]
        widths, units_a_piece = self._cut(counts.reshape(jobs, steps).max(axis=0), length)
        starts = np.concatenate([[0], np.cumsum(widths * self._active)])
        firsts = starts[:-1] + np.arange(jobs)[:, None] * widths
        slots = np.repeat(firsts.ravel(), counts) + ranks(counts)
        padded_rows = np.zeros((starts[-1], length), np.int64)
        padded_shares = np.zeros((starts[-1], length), np.float32)
        padded_rows[slots], padded_shares[slots] = rows, shares
        index = as_tensor(padded_rows.ravel(), self._device)
        columns = (
            index,
            self._targets.index_select(0, index),
            as_tensor(padded_shares.ravel(), self._device),
        )
        sizes = (np.diff(starts) * length).tolist()
        by_step = (column.split(sizes) for column in columns)
        return _Layout(length, widths.tolist(), units_a_piece.tolist(), *by_step)

    def _cut(self, widths: Indices, length: int) -> tuple[Indices, Indices]:
        """Each step's padded width, and the width of its pieces."""
        most = np.maximum(1, self._rows_a_piece // (self._active * length))
        pieces = -(-widths // most)
        each = most if self._padding == "fixed" else -(-widths // np.maximum(pieces, 1))
        if self._padding == "few":
            grain = 1 << np.maximum(np.frexp(each)[1] - 5, 0)
            each = -(-each // grain) * grain
        return widths if self._padding == "none" else pieces * each, each

    def pieces(self, step: int) -> Iterator[Microbatch]:
        """One step's batch, in pieces of bounded size. An empty batch has none."""
        jobs = int(self._active[step])
        for length, widths, units_a_piece, *columns in self._layouts:
            if not widths[step]:
                continue
            whole = [column[step] for column in columns]
            if widths[step] == units_a_piece[step]:
                yield self._piece(jobs, length, *whole)
                continue
            rows = units_a_piece[step] * length
            split = (column.unflatten(0, (jobs, -1)).split(rows, dim=1) for column in whole)
            for parts in zip(*split, strict=True):
                yield self._piece(jobs, length, *(part.flatten(0, 1) for part in parts))

    def _piece(
        self, jobs: int, length: int, rows: Tensor, targets: Tensor, shares: Tensor
    ) -> Microbatch:
        width = rows.shape[0] // jobs
        piece = Microbatch(
            self._features.index_select(0, rows).view(jobs, width, *self._features.shape[1:]),
            targets.view(jobs, width, *targets.shape[1:]),
            shares.view(jobs, width),
            width // length,
        )
        # Clipping would drop the whole person for one broken row.
        return piece if length == 1 else piece.without_broken_rows()


def _rows_of_persons(shards: Sequence[Shard], sample: Sample) -> tuple[Indices, Indices]:
    """The rows of every sampled person in turn, and how many each has."""
    ends = np.searchsorted(sample.job, np.arange(1, len(shards)))
    sampled = list(zip(shards, np.split(sample.unit, ends), strict=True))
    firsts = np.concatenate([shard.unit_starts[units] for shard, units in sampled])
    lengths = np.concatenate([shard.unit_starts[units + 1] for shard, units in sampled]) - firsts
    return np.repeat(firsts, lengths) + ranks(lengths), lengths


def _pool(
    shards: Sequence[Shard], owners: Indices, rows: Indices, device: torch.device
) -> tuple[Tensor, Tensor, Indices]:
    """One table of features and targets that holds the sampled rows, and their places in it."""
    if len(shards) == 1 and device.type == "cpu":
        return as_tensor(shards[0].features, device), as_tensor(shards[0].targets, device), rows
    features, targets = [shard.features for shard in shards], [shard.targets for shard in shards]
    sizes = np.array([len(part) for part in features])
    counts = np.bincount(owners, minlength=len(shards))
    ends, places = np.cumsum(counts), rows.copy()
    # Copying a small shard whole is quicker than picking from it.
    for job in np.flatnonzero((sizes - counts) * features[0][:1].size > 4096).tolist():
        own = slice(ends[job] - counts[job], ends[job])
        features[job] = features[job].take(rows[own], axis=0)
        targets[job] = targets[job].take(rows[own], axis=0)
        sizes[job], places[own] = counts[job], np.arange(counts[job])
    places += (np.cumsum(sizes) - sizes)[owners]
    return (
        as_tensor(np.concatenate(features), device),
        as_tensor(np.concatenate(targets), device),
        places,
    )


def ranks(counts: Indices) -> Indices:
    """0 to n - 1 for each count n in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def as_tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU, not a copy."""
    if array.flags.writeable:
        return torch.from_numpy(array).to(device)
    with warnings.catch_warnings(action="ignore"):  # it is only ever read
        return torch.from_numpy(array).to(device)
