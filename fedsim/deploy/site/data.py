"""A site's rows. They are read once, under the federation's terms, before any request arrives."""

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
from fedsim.data.pool import Pool
from fedsim.data.population import Layout, Rows
from fedsim.data.shuffling import Shuffle
from fedsim.deploy.federation import Federation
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
        terms, name = federation.terms, federation.names[site]
        policy.check_terms(terms.data)
        only_tests = name in terms.data.test_sites
        whole = {"test_fraction": 0.0, "test_after": None} if only_tests else {}
        data = terms.data.model_copy(update={"test_sites": (), **whole})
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
        step = -1 if only_tests else 1
        train, test = (
            replace(rows, sites=np.full(len(rows), site))
            for rows in (population.train, population.test)[::step]
        )
        counts = [
            int(rows.counts(1, persons=policy.unit == "person")[0])
            for rows in (dealing.train, dealing.test)[::step]
        ]
        sizes = counts[0], counts[1]
        return cls(train, test, sizes, digest, population.notes, dealing, site, datasets)

    def parts(self, layout: Layout) -> tuple[Rows, Rows]:
        """The training and held-out rows, with only the columns that a run uses."""

        def narrowed(rows: Rows) -> Rows:
            if isinstance(rows.features, np.ndarray):
                return rows
            return replace(rows, features=rows.features[list(layout.columns)])

        return narrowed(self.train), narrowed(self.test)

    def whole(self, layout: Layout) -> tuple[Rows, Rows]:
        """As a computation has them: every row in one table, and none held out."""
        rows = rows_of(self.dealing, self.dealing.pool.layout)
        table, sites = rows.frame[list(layout.table_columns)], np.full(len(rows), self.site)
        rows = replace(rows, features=table, sites=sites)
        return rows, rows.take(np.arange(0))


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
