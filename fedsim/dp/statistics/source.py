"""What a statistic is given: an array, a table, a table of people, or a noisy sum over sites.

An answer's form follows only from what is public: the columns' names, and dtypes that a user chose.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedsim.dp.cells.words import is_chosen
from fedsim.dp.mechanisms.arguments import checked_whole
from fedsim.dp.queries import CodedTable, NoisySum
from fedsim.dp.queries.axes import persons_of
from fedsim.dp.statistics.reading import QUANTITY, TRUTH, WORD, is_mostly
from fedsim.errors import InputError, suggest

MOST_ROWS_PER_PERSON = 10**6
MOST_ROWS = 2**38


@dataclass(frozen=True, eq=False)
class People:
    """A table in which one person may have many rows. Its statistics protect all of them.

    Args:
        table: The rows.
        person: The column that tells whose row it is. Rows in which it is missing are left out,
            and keys that differ only in case or padding are one person.
        max_rows: How many of a person's rows count. The noise is that many times wider.

    Example:
        >>> import pandas as pd
        >>> from fedsim import dp
        >>> visits = pd.DataFrame({"patient": list(range(2000)) * 3})
        >>> round(dp.count(dp.People(visits, person="patient", max_rows=2), epsilon=1).value, -2)
        4000
    """

    table: pd.DataFrame
    _: KW_ONLY
    person: str
    max_rows: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.table, pd.DataFrame):
            raise InputError(f"People takes a DataFrame, not {type(self.table).__name__}.")
        _check_name(str(self.person), [str(name) for name in self.table.columns])
        checked_whole("max_rows", self.max_rows, at_most=MOST_ROWS_PER_PERSON)

    def __repr__(self) -> str:
        return f"People(person={self.person!r}, max_rows={self.max_rows})"


Data = pd.DataFrame | ArrayLike | People | NoisySum
Columns = str | Sequence[str] | None


class Source:
    """The data behind one release."""

    def __init__(self, data: Any) -> None:
        self.sites: NoisySum | None = data if hasattr(data, "noise_factor") else None
        self.person = str(data.person) if isinstance(data, People) else None
        self.rows_per_unit = int(data.max_rows) if isinstance(data, People) else 1
        self.unit = "person" if self.person is not None else getattr(self.sites, "unit", "record")
        self.is_column = False
        self.names: Sequence[str] | None = getattr(self.sites, "columns", None)
        if self.sites is None:
            data = data.table if isinstance(data, People) else data
            self.table = _table_of(data)
            self.is_column = getattr(data, "ndim", 1) == 1
            self.names = list(self.table.columns)

    def check(self, name: str, *, numeric: bool = False) -> str:
        if self.names is not None:
            _check_name(name, self.names)
            if numeric and self.holds_words(name):
                raise InputError(f"Column {name!r} does not hold numbers. Choose one that does.")
        return name

    def chosen_sort(self, name: str) -> int | None:
        """What a column holds, if its dtype is one that no row can have decided."""
        if self.sites is not None or not is_chosen(dtype := self.table[name].dtype):
            return None
        if dtype.kind == "b":
            return TRUTH
        return WORD if dtype.type is str else QUANTITY if dtype.kind in "iufmM" else None

    def holds_words(self, name: str) -> bool:
        """Whether a column plainly has no place in a statistic of numbers. For refusals only."""
        if self.sites is not None:
            return bool(getattr(self.sites, "holds_words", lambda _: False)(name))
        column = self.table[name]
        return self.chosen_sort(name) == WORD or (
            column.dtype != object and is_mostly(column, WORD)
        )

    def columns(self, given: Columns, *, numeric: bool, besides: Iterable[str] = ()) -> list[str]:
        """The named columns, or with no name all that have no other job."""
        if given is None:
            taken = {self.person, *besides}
            names = [name for name in self.names or () if name not in taken]
        else:
            names = [str(name) for name in listed(given)]
        if not names or len(set(names)) < len(names):
            raise InputError("Name one column, or a list of distinct columns.")
        return [self.check(name, numeric=numeric) for name in names]

    def target(self, target: Any) -> str:
        """The name of a column, given by that name or as an array to add to the table."""
        if np.isscalar(target):
            return self.check(str(target))
        extra = _table_of(target)
        if extra.shape != (len(self.table), 1):
            raise InputError("target must be a column's name, or an array with a value a row.")
        name = self.add_column("target", extra.iloc[:, 0].set_axis(self.table.index))
        self.names = [*(self.names or ()), name]
        return name

    def add_column(self, name: str, values: Any) -> str:
        while name in self.table:
            name += "_"
        self.table = self.table.assign(**{name: values})
        return name

    def need_table(self, statistic: str) -> None:
        if self.sites is not None:
            raise InputError(f"{statistic} needs the rows in one table; it cannot run over sites.")

    def rows(self) -> CodedTable:
        persons = None if self.person is None else persons_of(self.table[self.person])
        return CodedTable(self.table, persons=persons, rows_per_person=self.rows_per_unit)


def listed(value: Any) -> list[Any]:
    """The items of a collection, or a lone value in a list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _table_of(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.Series):
        data = data.to_frame("value" if data.name is None else data.name)
    elif isinstance(data, list | tuple | range):
        if data and isinstance(data[0], list | tuple | dict | np.ndarray):
            raise InputError("A list is read as one column. Give rows as an array or a DataFrame.")
        data = pd.Series(np.fromiter(data, object, len(data)), dtype=object).to_frame("value")
    elif not isinstance(data, pd.DataFrame):
        array = np.asarray(data) if hasattr(data, "__array__") else None
        if array is None or array.ndim not in (1, 2):
            raise InputError(
                "data must be a list, an array of one or two axes, a Series, a DataFrame or "
                f"People, not {type(data).__name__}."
            )
        names = ["value"] if array.ndim == 1 else None
        kind = object if array.dtype == object else None
        data = pd.DataFrame(array, columns=names, dtype=kind, copy=False)
    table: pd.DataFrame = data.set_axis([str(name) for name in data.columns], axis="columns")
    if not table.columns.is_unique:
        raise InputError("Two columns have the same name. Rename one.")
    return table


def _check_name(name: str, names: Iterable[str]) -> None:
    names = list(names)
    if name not in names:
        hint = suggest(name, names) or f" The columns are: {', '.join(names):.300}."
        raise InputError(f"There is no column {name!r}.{hint}")
