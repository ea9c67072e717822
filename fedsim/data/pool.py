"""Rows as a source gives them, and their division into sites and into training and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.partitions import bands_of, deal
from fedsim.data.population import Features, Indices, Layout, Population, Rows
from fedsim.data.settings import DataSettings, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import Keys, Mask, hold_out_persons, hold_out_rows
from fedsim.errors import InputError, suggest


@dataclass(frozen=True)
class Pool:
    """Rows in their source's order. The last `test_rows`, if stated, are its own test set."""

    features: Features
    targets: NDArray[Any]
    layout: Layout
    site_names: tuple[str, ...] = ()
    sites: Indices | None = None
    persons: Keys | None = None
    groups: NDArray[np.str_] | None = None
    test_rows: int | None = None
    notes: tuple[str, ...] = ()


def partition_pool(pool: Pool, settings: PartitionSettings, shuffle: Shuffle) -> Pool:
    """Deals the rows to sites. A source's own test rows go to the sites in like proportions."""
    dealt = len(pool.targets) - (pool.test_rows or 0)
    persons = None if pool.persons is None else pool.persons[:dealt]
    sites = deal(settings, pool.targets[:dealt], persons=persons, shuffle=shuffle)
    if pool.test_rows:
        rng = np.random.default_rng([shuffle.seed, *b"test rows"])
        bands = bands_of(pool.targets) if settings.reads_labels else np.zeros(len(pool.targets))
        followed = np.empty(pool.test_rows, np.int64)
        for band in np.unique(bands[dealt:]):
            alike, tests = sites[bands[:dealt] == band], bands[dealt:] == band
            followed[tests] = rng.choice(alike if len(alike) else sites, tests.sum())
        if pool.persons is not None:
            _, first, person = np.unique(
                pool.persons[dealt:], return_index=True, return_inverse=True
            )
            followed = followed[first][person]
        sites = np.concatenate([sites, followed])
    return replace(pool, site_names=settings.site_names, sites=sites)


def split_pool(pool: Pool, data: DataSettings, shuffle: Shuffle) -> Population:
    """Holds rows out, and orders both parts by site and person."""
    assert pool.sites is not None
    named = [site_index(name, pool.site_names, key="data.test_sites") for name in data.test_sites]
    held = _held_out(pool, pool.sites, data, shuffle) | np.isin(pool.sites, named)
    persons = None
    if pool.persons is not None:
        persons = np.unique(pool.persons, return_inverse=True)[1]
        held = np.isin(persons, persons[held])
    if held.all():
        raise InputError(
            "No rows are left to train on. Name fewer data.test_sites, or lower data.test_fraction."
        )
    order = np.lexsort((pool.sites,) if persons is None else (persons, pool.sites))
    rows = Rows(pool.features, pool.targets, pool.sites, persons, pool.groups)
    train, test = rows.take(order[~held[order]]), rows.take(order[held[order]])
    test_sites = tuple(np.flatnonzero(train.counts(len(pool.site_names)) == 0).tolist())
    notes = pool.notes
    if unasked := len(test_sites) - len(set(named)):
        notes += (f"{unasked:,} sites only test the model, as all their persons are held out.",)
    return Population(pool.site_names, train, test, pool.layout, test_sites, notes)


def site_index(name: str, names: Sequence[str], *, key: str) -> int:
    if name not in names:
        hint = suggest(name, names[:1000]) or f" The first sites are: {', '.join(names[:5])}."
        raise InputError(f"{key}: there is no site {name!r}.{hint}")
    return names.index(name)


def _held_out(pool: Pool, sites: Indices, data: DataSettings, shuffle: Shuffle) -> Mask:
    if pool.test_rows is not None:
        return np.arange(len(sites)) >= len(sites) - pool.test_rows
    if pool.persons is not None:
        return hold_out_persons(pool.persons, fraction=data.test_fraction, shuffle=shuffle)
    return hold_out_rows(sites, pool.site_names, fraction=data.test_fraction, shuffle=shuffle)
