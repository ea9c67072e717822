"""Dealing one pool of rows to simulated sites."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.population import Indices
from fedsim.data.settings import PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.errors import InputError

TARGET_BANDS = 10


def deal(
    settings: PartitionSettings,
    targets: NDArray[Any],
    *,
    persons: NDArray[Any] | None,
    shuffle: Shuffle,
) -> Indices:
    """Each row's site. A person goes whole to one site, by the target of their first row.

    No site is left empty: one that would be takes a row, or a person, from the largest.
    """
    if persons is not None:
        _, first_rows, person_of_row = np.unique(persons, return_index=True, return_inverse=True)
        return deal(settings, targets[first_rows], persons=None, shuffle=shuffle)[person_of_row]
    count, sites = len(targets), len(settings.site_names)
    if count < sites:
        raise InputError(
            f"{count:,} rows or persons cannot fill {sites:,} sites. Lower partition.sites."
        )
    # The seed still fixes how the sites differ, which is part of the simulated world.
    rng, lots = np.random.default_rng([shuffle.seed, *b"partition"]), shuffle.lots("deal", count)
    order = rng.permutation(count)
    if lots is not None:
        order = np.argsort(lots)
    if settings.reads_labels:
        order = order[np.argsort(targets[order], kind="stable")]
    owners = np.empty(count, np.int64)
    owners[order] = _owners_in_order(settings, targets[order], sites, rng)
    return _fill_empty_sites(owners, sites, np.arange(count) if lots is None else lots)


def places_within(owners: Indices, order: Indices) -> Indices:
    """Each item's place among its owner's, when `order` sorts the items by owner."""
    counts = np.bincount(owners)
    places = np.empty(len(owners), np.int64)
    places[order] = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
    return places


def bands_of(targets: NDArray[Any]) -> Indices:
    """Classes as they are, and a regression target by its tenth of the rows."""
    if targets.dtype.kind != "f":
        return targets
    edges = np.quantile(targets, np.arange(1, TARGET_BANDS) / TARGET_BANDS)
    return np.searchsorted(edges, targets)


def _owners_in_order(
    settings: PartitionSettings, targets: NDArray[Any], sites: int, rng: np.random.Generator
) -> Indices:
    count = len(targets)
    match settings.kind:
        case "iid":
            return _runs(np.ones(sites), count)
        case "sizes":
            return _runs(np.array(settings.sizes or np.geomspace(settings.spread, 1, sites)), count)
        case "label_sorted":
            shards = sites * settings.shards
            owner_of_shard = rng.permutation(shards) if settings.shards > 1 else np.arange(sites)
            return owner_of_shard[_runs(np.ones(shards), count)] % sites
        case "dirichlet":
            # Each class is shared among the sites by its own draw.
            concentration = np.full(sites, settings.alpha)
            sizes = np.bincount(bands_of(targets))
            return np.concatenate([_runs(rng.dirichlet(concentration), size) for size in sizes])


def _runs(shares: NDArray[np.float64], count: int) -> Indices:
    """`count` owners in ascending order, each as often as its share."""
    ends = np.rint(np.cumsum(shares / shares.sum()) * count).astype(np.int64)
    return np.repeat(np.arange(len(shares)), np.diff(ends, prepend=0))


def _fill_empty_sites(owners: Indices, sites: int, ranks: NDArray[Any]) -> Indices:
    empty = np.flatnonzero(np.bincount(owners, minlength=sites) == 0)
    if len(empty):
        places = places_within(owners, np.lexsort((ranks, owners)))
        owners[np.lexsort((ranks, -places))[: len(empty)]] = empty
    return owners
