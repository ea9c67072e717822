"""The rows of all sites, and the public facts about their form."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import unsigned
from fedsim.data.settings import DateSplit, Task
from fedsim.dp.discovery.labels import label_key
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Column, Kind, Schema
from fedsim.reprs import abridged
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

Indices = NDArray[np.int64]
Features: TypeAlias = "pd.DataFrame | NDArray[Any]"


class ArrayForm(Settings):
    """Features that reach the model as they are, divided by `divisor`. int64 stands for tokens."""

    shape: tuple[int, ...]
    dtype: Literal["float32", "int64"] = "float32"
    divisor: float = 1.0


class Layout(Settings):
    """Public facts only: a table's feature `columns` or an `array`'s form, and any target."""

    columns: dict[str, Kind] = {}  # noqa: RUF012
    array: ArrayForm | None = None
    target: str
    task: Task | Literal["custom"]  # a Dataset's, which its loss alone defines
    classes: tuple[str, ...] = ()  # the positive one last
    event: str = ""  # for survival, whose target is a time
    horizon: float | None = None
    test_after: DateSplit | None = None
    declared: dict[str, Column] = {}  # noqa: RUF012
    # As in [data], for reading further files.
    names: tuple[str, ...] | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

    @property
    def is_dataset(self) -> bool:
        return self.task == "custom"

    @property
    def table_task(self) -> Task | None:
        """The task as [data] names it."""
        return None if self.task == "custom" else self.task

    @property
    def feature_count(self) -> int:
        """The number of columns before encoding, or of values in one example."""
        return math.prod(self.array.shape) if self.array else len(self.columns)

    @property
    def outputs(self) -> int:
        return len(self.classes) or int(not self.is_dataset)

    @property
    def feature_columns(self) -> tuple[str, ...]:
        """The names of the features as columns of a table. Images and tokens have none."""
        if self.array and len(self.array.shape) == 1 and self.array.dtype == "float32":
            return tuple(f"x{number}" for number in range(1, self.feature_count + 1))
        return tuple(self.columns)

    @property
    def table_columns(self) -> dict[str, Kind]:
        """The kind of each column that queries can read, with any target last."""
        kinds = {name: self.columns.get(name, "number") for name in self.feature_columns}
        kinds |= {self.event: "number"} if self.event else {}
        return kinds | ({self.target: "text" if self.classes else "number"} if self.target else {})

    def table_declarations(self, *, kinds: bool = False) -> dict[str, Column]:
        """What is declared of each of those columns, and with `kinds` the kind that it has."""
        columns = {name: self.declaration(name) for name in self.table_columns}
        if self.classes:
            columns[self.target] = Column(categories=self.classes)
        given = self.table_columns if kinds else {}
        return columns | {n: columns[n].model_copy(update={"kind": k}) for n, k in given.items()}

    def declaration(self, name: str) -> Column:
        """What is declared of a column. The wildcard covers numeric features, not the target."""
        return Schema(columns=self.declared).column(
            name, numeric=self.columns.get(name) == "number"
        )

    def fixed_columns(self) -> dict[str, Column]:
        """The declarations with each feature's kind added, to read further files the same way."""
        return self.declared | {
            name: self.declaration(name).model_copy(
                update={"kind": self.columns.get(name, "number")}
            )
            for name in self.feature_columns
        }


@dataclass(frozen=True)
class Rows:
    """Rows of many sites in one table, ordered by site and then by person.

    `targets` are class indices, values or `follow_up`'s signed times. `persons` are numbered over
    the whole population, and `groups` are names.
    """

    features: Features
    targets: NDArray[Any]
    sites: Indices
    persons: Indices | None = None
    groups: NDArray[np.str_] | None = None

    __repr__ = abridged

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def frame(self) -> "pd.DataFrame":
        """The features, which must be a table."""
        assert not isinstance(self.features, np.ndarray)
        return self.features

    def take(self, rows: Indices) -> "Rows":
        if isinstance(self.features, np.ndarray):
            features: Features = self.features[rows]
        else:
            features = self.features.take(rows).reset_index(drop=True)
        return Rows(
            features,
            self.targets[rows],
            self.sites[rows],
            None if self.persons is None else self.persons[rows],
            None if self.groups is None else self.groups[rows],
        )

    def of_sites(self, site_indices: Sequence[int] | Indices) -> "Rows":
        """These sites' rows, still in the order of the sites' indices. May share memory."""
        wanted = np.isin(self.sites, site_indices)
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def counts(self, sites: int, *, persons: bool = False) -> Indices:
        """How many rows, or persons, each site has."""
        owners = self.sites
        if persons and self.persons is not None:
            first = (np.diff(owners, prepend=-1) != 0) | (np.diff(self.persons, prepend=-1) != 0)
            owners = owners[first]
        return np.bincount(owners, minlength=sites)

    def one_a_unit(self, unit: str, stream: SecretStream | None = None) -> Indices:
        """The places of the rows that stand for their record, person or site.

        Each is drawn from the unit's own rows by the `stream`, or else is its first.
        """
        owners = {"person": self.persons, "site": self.sites}.get(unit)
        if owners is None:
            return np.arange(len(self))
        order = np.argsort(stream.words(len(self))) if stream else np.arange(len(self))
        return np.sort(order[np.unique(owners[order], return_index=True)[1]])

    def group_numbers(self, layout: Layout, column: str, names: Sequence[str]) -> Indices:
        """Each row's place among the `names`, or -1, by that feature or else by its `groups`."""
        import pandas as pd

        labels = self.frame[column] if column in layout.columns else self.groups
        if labels is None:
            return np.full(len(self), -1)
        places = {label_key(name): place for place, name in enumerate(names)}
        codes, distinct = pd.Series(labels).factorize()
        return np.array([*(places.get(label_key(each), -1) for each in distinct), -1]).take(codes)

    def table(self, layout: Layout) -> "pd.DataFrame":
        """The table that queries run on: the feature columns, and the target by its name."""
        import pandas as pd

        if not isinstance(self.features, np.ndarray):
            table = self.features.copy(deep=False)
        elif layout.feature_columns:
            table = pd.DataFrame(self.features, columns=list(layout.feature_columns), copy=False)
        else:
            table = pd.DataFrame(index=range(len(self)))
        if not layout.target:
            return table
        if layout.event:
            times, events = unsigned(self.targets)
            ended = {layout.event: np.where(np.isnan(times), np.nan, events), layout.target: times}
            return pd.concat([table, pd.DataFrame(ended)], axis=1)
        target = pd.Series(self.targets, name=layout.target)
        if layout.classes:
            classes = pd.Categorical.from_codes(self.targets.clip(-1), pd.Index(layout.classes))
            target = pd.Series(classes, name=layout.target)
        return pd.concat([table, target], axis=1)


@dataclass(frozen=True)
class Population:
    """Every site's rows. A site in `test_sites` has no training rows; all others have some.

    `notes` tell the analyst what was done to the input. They hold exact figures, so they are not
    covered by any privacy guarantee.
    """

    site_names: tuple[str, ...]
    train: Rows
    test: Rows
    layout: Layout
    test_sites: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    __repr__ = abridged


def fingerprint(population: Population) -> str:
    """Equal for the same rows in the same places. It is private, and so for the analyst alone."""
    digest = hashlib.sha256()
    for rows in (population.train, population.test):
        features = rows.features
        if not isinstance(features, np.ndarray):
            from pandas.util import hash_pandas_object

            features = hash_pandas_object(features, index=False).to_numpy()
        for part in (features, rows.targets, rows.sites):
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()
