"""A site's rows. They are read under the federation's terms, and never as a request says."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from fedsim.computations.rows import rows_of
from fedsim.data.arrays import array_pool
from fedsim.data.datasets import GivenDatasets, dataset_pool, open_dataset
from fedsim.data.dealing import Dealing, split_pool
from fedsim.data.format_1 import as_in_format_1
from fedsim.data.pool import PREPARED, Pool, has_target
from fedsim.data.population import Indices, Layout, Rows
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import keys_of
from fedsim.deploy.federation import Federation
from fedsim.deploy.outcomes import Positive, is_same_outcome, targets_of
from fedsim.deploy.site.policy import Policy
from fedsim.deploy.terms import DataTerms
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError


@dataclass(frozen=True)
class SiteData:
    """`counts`, of training and held-out units, are all that a site reveals without noise.

    `digest` is of the file, and `notes` are for the site's own operator.
    """

    train: Rows
    test: Rows
    counts: tuple[int, int]
    digest: str
    notes: tuple[str, ...]
    dealing: Dealing
    site: int
    datasets: GivenDatasets | None = None

    @classmethod
    def read(
        cls,
        path: Path | None,
        federation: Federation,
        *,
        site: int,
        policy: Policy,
        key: bytes | None,
    ) -> Self:
        """The split follows from the site's secret `key` and the file, so every run shares it.

        With no key, the file is read and split as a run of format 1 had it.
        """
        terms, name = federation.table_terms, federation.names[site]
        policy.check_terms(terms.data)
        data = terms.data.model_copy(update={"test_sites": ()})
        datasets, digest = None, ""
        if data.factory is not None:  # its items are not read, so only a new length is noticed
            dataset = open_dataset(data.factory, name)
            datasets, digest = GivenDatasets({name: dataset}), f"{len(dataset)} items"
            pool = dataset_pool({name: len(dataset)}, data)
        elif path is None:
            raise InputError(
                "The federation reads tables. Name the site's as `table` in site.toml."
            )
        elif path.suffix == ".npz":
            pool = _read_arrays(path, terms.model_copy(update={"data": data}), name)
        else:
            from fedsim.data.tables import site_pool  # pandas is slow to import

            pool = site_pool(path, data, name=name, layout=terms.layout)
        if path and not datasets:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        shuffle = Shuffle(seed=terms.seed)
        if key is None:
            pool = as_in_format_1(pool, pool.layout)
        else:
            digest = f"secret split of {digest}"
            # One person's rows must fall alike at every site, so they go by their own key's hash.
            if pool.persons is None:
                shuffle = Shuffle(
                    seed=terms.seed, secret=SecretStream(key).derive(digest).bytes(32)
                )
        dealing = split_pool(pool, shuffle)
        population = dealing.population(pool.layout)
        train, test = population.train, population.test
        counts = [
            int(rows.counts(1, persons=policy.unit == "person")[0])
            for rows in (dealing.train, dealing.test)
        ]
        sizes = counts[0], counts[1]
        return cls(train, test, sizes, digest, population.notes, dealing, site, datasets)

    def parts(self, layout: Layout, positive: Positive, *, held_out: bool) -> tuple[Rows, Rows]:
        """A run's training and held-out rows, with its own outcome and only its own columns."""
        parts, dealing = (self.train, self.test), self.dealing
        if held_out:
            everyone, groups = dealing.everyone, dealing.pool.groups
            everyone = replace(
                everyone, groups=None if groups is None else groups[everyone.targets]
            )
            undated = replace(dealing.pool, later=None)
            dealing = replace(dealing, pool=undated, train=_none_of(everyone), test=everyone)
        if not self._is_usual(layout, positive):
            train, test = (_with_targets(rows, layout, positive) for rows in _tables(dealing))
            parts = train.take(_filled(train)), test.take(_filled(test))
        elif held_out:
            population = dealing.population(dealing.pool.layout)
            parts = population.train, population.test
        train, test = (self._own(rows, list(layout.columns)) for rows in parts)
        return train, test

    def whole(self, layout: Layout, positive: Positive) -> tuple[Rows, Rows]:
        """As a computation has them: every row in one table, and none held out."""
        rows = rows_of(self.dealing, self.dealing.pool.layout)
        if not self._is_usual(layout, positive):
            rows = self._own(_with_targets(rows, layout, positive), list(layout.columns))
            rows = replace(rows, features=rows.table(layout))
        rows = self._own(rows, list(layout.table_columns))
        return rows, _none_of(rows)

    def _is_usual(self, layout: Layout, positive: Positive) -> bool:
        agreed = self.dealing.pool.layout
        return is_same_outcome(layout, agreed) and not (
            positive and layout.columns and layout.target
        )

    def _own(self, rows: Rows, columns: list[str]) -> Rows:
        if not isinstance(features := rows.features, np.ndarray):
            features = features[columns]
            features.attrs[PREPARED] = True  # or it would be read anew, which rows can stop
        return replace(rows, features=features, sites=np.full(len(rows), self.site))


def _tables(dealing: Dealing) -> tuple[Rows, Rows]:
    """Each part's rows with all their agreed columns, whether or not they have the usual target."""
    pool, agreed = dealing.pool, dealing.pool.layout
    rows = Rows(pool.features_by(agreed), pool.targets_by(agreed), np.zeros(len(pool), int))
    known = np.zeros(len(pool))
    if pool.persons is not None:  # a row that names no one cannot be protected with its person
        known[pool.persons == keys_of([""])] = np.nan
    everything = replace(pool, features=rows.table(agreed), targets=known)
    population = replace(dealing, pool=everything).population(Layout(target="", task="regression"))
    return population.train, population.test


def _with_targets(rows: Rows, layout: Layout, positive: Positive) -> Rows:
    return replace(rows, targets=targets_of(rows.frame, layout, positive))


def _filled(rows: Rows) -> Indices:
    return np.flatnonzero(has_target(rows.targets))


def _none_of(rows: Rows) -> Rows:
    return rows.take(np.arange(0))


def _read_arrays(path: Path, terms: DataTerms, name: str) -> Pool:
    layout = terms.layout
    try:
        with np.load(path, allow_pickle=False) as arrays:
            pair = arrays["features"], arrays["targets"]
    except (OSError, ValueError, KeyError, TypeError, BadZipFile):
        raise InputError(f"{path} must hold the arrays `features` and `targets`.") from None
    agreed = {"task": layout.task, "classes": layout.classes or None, "positive": None}
    data = terms.data.model_copy(update=agreed)
    pool = array_pool({name: pair}, data)
    found, wanted = pool.layout.array, layout.array
    if not (found and wanted) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        raise InputError(f"{path} has examples of {found}, but the federation has {wanted}.")
    return pool
