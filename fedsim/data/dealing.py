"""Which site holds each row of a pool, and which rows are held out.

No value decides either, but for a split by date. There every row has a place in both parts, and is
a blank in the one that its own date keeps it from, so the parts' sizes tell nothing of the dates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.discovery import exact_layout
from fedsim.data.follow_up import unsigned
from fedsim.data.partitions import bands_of, deal
from fedsim.data.pool import Pool, has_target
from fedsim.data.population import Indices, Layout, Population, Rows
from fedsim.data.settings import PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import Mask, hold_out_persons, hold_out_rows
from fedsim.data.targets import UNLISTED
from fedsim.dp.discovery import OTHER
from fedsim.errors import InputError, suggest

MOST_UNLISTED = 0.05  # of the rows, past which a model without their labels would mislead


@dataclass(frozen=True)
class Dealing:
    """A pool's rows for training and held out, each part ordered by site and then by person.

    In both, `targets` hold only each row's place in the pool. Rows with no target are here too.
    """

    pool: Pool
    train: Rows
    test: Rows
    shuffle: Shuffle

    @property
    def site_names(self) -> tuple[str, ...]:
        return self.pool.site_names

    def population(self, layout: Layout) -> Population:
        """The rows as this layout reads them, less those that have no target in it."""
        pool, name = self.pool, layout.target
        noticed = [] if pool.raw_features is None else pool.raw_features.notes
        noticed.clear()  # discovery tries columns as other kinds
        targets, features = pool.targets_by(layout), pool.features_by(layout)
        filled = has_target(targets)
        if not filled.any():
            raise InputError(f"No row has a value for the target {name!r}.")
        if layout.classes and pool.doubts[-1:] == ("classes",) and not np.ptp(targets[filled]):
            only = layout.classes[targets[filled][0]]
            raise InputError(
                f"The target {name!r} is {only!r} in every row that has one of its classes "
                f"({', '.join(layout.classes[:20])}), so there is nothing to learn. If it has "
                "other labels, list them in data.classes."
            )

        def typed(rows: Rows, belongs: Mask) -> Rows:
            rows = rows.take(np.flatnonzero((filled & belongs)[rows.targets]))
            taken = Rows(features, targets, np.zeros(len(targets), np.int64)).take(rows.targets)
            return replace(rows, features=taken.features, targets=taken.targets)

        notes = [*pool.notes, *dict.fromkeys(noticed)]
        unlisted = int((targets == UNLISTED).sum()) if layout.classes else 0
        if unlisted > max(MOST_UNLISTED * (unlisted + filled.sum()), 1):
            raise InputError(
                f"{unlisted:,} rows have a {name!r} that too few share for it to be found at this "
                f"epsilon, beside {', '.join(layout.classes[:20])}. List all the classes in "
                'data.classes, or for a count or amount set data.task = "regression".'
            )
        if blanks := int((~filled).sum()) - unlisted:
            lacking = (
                f"{name!r} of 0 or more, or no {layout.event!r}" if layout.event else repr(name)
            )
            notes.append(f"{blanks:,} rows have no {lacking}. They are counted, and add nothing.")
        if unlisted or OTHER in layout.classes:
            fate = f"{unlisted:,} rows add nothing" if unlisted else f"Some rows are in {OTHER!r}"
            notes.append(
                f"{fate}, since too few share their {name!r} for it to be found privately. To keep "
                "such labels, list all the classes in data.classes."
            )
        test_sites = tuple(np.flatnonzero(self.train.counts(len(self.site_names)) == 0).tolist())
        if unasked := len(test_sites) - len(set(pool.data.test_sites)):
            notes.append(
                f"{unasked:,} sites only test the model, as all their persons are held out."
            )
        train, test = typed(self.train, pool.may_train), typed(self.test, self._may_test(notes))
        return Population(self.site_names, train, test, layout, test_sites, tuple(notes))

    def _may_test(self, notes: list[str]) -> Mask:
        """The rows that no split by date keeps from being held out. It adds to the `notes`."""
        pool, train = self.pool, self.train
        if pool.later is None or (split := pool.data.test_after) is None:
            return np.ones(len(pool), bool)
        allowed: Mask = ~np.isin(np.arange(len(pool)), train.targets)  # at sites that only test
        if undated := int((np.isnan(pool.later) & ~allowed).sum()):
            notes.append(
                f"{undated:,} rows have no {split.column!r} that can be read, so they are neither "
                "trained on nor held out."
            )
        allowed |= pool.later == 1
        if pool.persons is not None:  # or they would pay for both training and the score
            seen = np.isin(pool.persons, pool.persons[train.targets][pool.may_train[train.targets]])
            if returning := int((allowed & seen).sum()):
                notes.append(
                    f"{returning:,} later rows add nothing, since the model trains on earlier rows "
                    "of the same person."
                )
            allowed &= ~seen
        return allowed

    @property
    def everyone(self) -> Rows:
        """Both parts as one, in the same form and order."""
        train, test, persons = self.train, self.test, None
        if self.pool.later is not None:
            return test
        places, sites = np.append(train.targets, test.targets), np.append(train.sites, test.sites)
        if train.persons is not None and test.persons is not None:
            persons = np.append(train.persons, test.persons)
        order = np.lexsort((sites,) if persons is None else (persons, sites))
        return Rows(np.empty((len(places), 0)), places, sites, persons).take(order)

    def table(self, layout: Layout) -> Rows:
        """Every row, by site, with `features` that are a table and hold any target as a column."""
        pool, everyone = self.pool, self.everyone
        typed = Rows(pool.features_by(layout), pool.targets_by(layout), np.zeros(len(pool), int))
        rows = typed.take(everyone.targets)
        return replace(everyone, features=rows.table(layout), targets=rows.targets)


def partition_pool(pool: Pool, settings: PartitionSettings, shuffle: Shuffle) -> Pool:
    """Deals the rows to sites. A source's own test rows go to the sites in like proportions."""
    targets = _exact_targets(pool) if settings.reads_labels else np.zeros(len(pool), np.int64)
    dealt = len(pool) - (pool.test_rows or 0)
    persons = None if pool.persons is None else pool.persons[:dealt]
    sites = deal(settings, targets[:dealt], persons=persons, shuffle=shuffle)
    if pool.test_rows:
        rng, bands = np.random.default_rng([shuffle.seed, *b"test rows"]), bands_of(targets)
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


def split_pool(pool: Pool, shuffle: Shuffle) -> Dealing:
    """Holds rows out, and orders both parts by site and person."""
    assert pool.sites is not None
    key, names = "data.test_sites", pool.site_names
    named = [site_index(name, names, key=key) for name in pool.data.test_sites]
    held = _held_out(pool, pool.sites, shuffle) | np.isin(pool.sites, named)
    persons = None
    if pool.persons is not None:
        persons = np.unique(pool.persons, return_inverse=True)[1]
        held = np.isin(persons, persons[held])
    if held.all():
        raise InputError(
            "No rows are left to train on. Name fewer data.test_sites, or lower data.test_fraction."
        )
    order = np.lexsort((pool.sites,) if persons is None else (persons, pool.sites))
    rows = Rows(np.empty((len(pool), 0)), np.arange(len(pool)), pool.sites, persons, pool.groups)
    tested = order[held[order]] if pool.later is None else order
    return Dealing(pool, rows.take(order[~held[order]]), rows.take(tested), shuffle)


def check_training(dealing: Dealing) -> None:
    """Stops a simulation that has nothing to learn or to score. A site cannot judge that alone."""
    pool, trained = dealing.pool, dealing.train.targets
    trained, layout = trained[pool.may_train[trained]], pool.layout
    if pool.later is not None and not (len(trained) and (pool.later == 1).any()):
        raise InputError(
            f"data.test_after: {'no' if len(trained) else 'every'} row that could be used has "
            f"{layout.test_after}. Choose a value that has rows on both sides."
        )
    if layout.event:
        times, events = unsigned(pool.targets_by(layout)[trained])
        if not events[np.isfinite(times)].any():
            raise InputError(
                f"No training row has a time and an event in {layout.event!r}. Check "
                "data.positive, which lists the values that mean one."
            )


def site_index(name: str, names: Sequence[str], *, key: str) -> int:
    if name not in names:
        hint = suggest(name, names[:1000]) or f" The first sites are: {', '.join(names[:5])}."
        raise InputError(f"{key}: there is no site {name!r}.{hint}")
    return names.index(name)


def _exact_targets(pool: Pool) -> NDArray[Any]:
    """For a partition by label, which builds the simulated world. Blanks come last."""
    targets = pool.targets_by(exact_layout(pool))
    filled = has_target(targets)
    return np.where(filled, targets, targets[filled].max(initial=0) + 1)


def _held_out(pool: Pool, sites: Indices, shuffle: Shuffle) -> Mask:
    fraction = pool.data.test_fraction
    if pool.later is not None:
        return np.zeros(len(sites), bool)
    if pool.test_rows is not None:
        return np.arange(len(sites)) >= len(sites) - pool.test_rows
    if pool.persons is not None:
        return hold_out_persons(pool.persons, fraction=fraction, shuffle=shuffle)
    return hold_out_rows(sites, pool.site_names, fraction=fraction, shuffle=shuffle)
