"""k-anonymity (Sweeney 2002) and l-diversity (Machanavajjhala et al. 2007) of a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import pandas as pd

from fedsim.dp.attacks.classes import Codes, checked_columns, classes_of, codes_of, value_counts
from fedsim.errors import InputError
from fedsim.reprs import abridged


@dataclass(frozen=True, kw_only=True)
class Diversity:
    """Of the sensitive values in the least varied class: how many, and e to their entropy.

    `disclosed_rows` are in a class with one value, which is known of them without finding them.
    """

    column: str
    distinct: int
    entropy: float
    disclosed_rows: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Anonymity:
    """What `k_anonymity` finds. A class is the rows that share all their quasi-identifiers.

    Attributes:
        quasi_identifiers: The columns that were used.
        k: The size of the smallest class.
        rows: How many rows the table has.
        classes: How many classes it has.
        unique_rows: How many rows are alone in their class.
        class_sizes: For each size, how many classes have it.
        diversity: The l-diversity of the sensitive column, if one was named: its `distinct` values
            and `entropy` in the least varied class, and the `disclosed_rows`.
        row_sizes: The size of each row's class.
    """

    quasi_identifiers: tuple[str, ...]
    k: int
    rows: int
    classes: int
    unique_rows: int
    class_sizes: Mapping[int, int]
    diversity: Diversity | None
    row_sizes: Codes = field(repr=False)

    __repr__ = abridged

    def rows_below(self, k: int) -> int:
        """Counts the rows in small classes.

        Args:
            k: The least size that is wanted.

        Returns:
            How many rows would have to go for the rest to be k-anonymous.
        """
        return sum(size * count for size, count in self.class_sizes.items() if size < k)


def k_anonymity(
    table: pd.DataFrame, quasi_identifiers: str | Sequence[str], *, sensitive: str | None = None
) -> Anonymity:
    """Rows with equal quasi-identifiers form a class, and k is the size of the smallest.

    A missing quasi-identifier is a value of its own. A missing sensitive value adds no diversity.
    Neither figure is a guarantee: both assume that you know which columns an outsider knows.

    Args:
        table: The table to be released.
        quasi_identifiers: The columns that an outsider could know.
        sensitive: A column whose l-diversity is wanted.

    Returns:
        k, the sizes of the classes, and the diversity.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp import attacks
        >>> table = pd.DataFrame({"age": [30, 30, 41], "sex": ["F", "F", "M"]})
        >>> found = attacks.k_anonymity(table, ["age", "sex"])
        >>> found.k, found.unique_rows
        (1, 1)
    """
    names = checked_columns(table, quasi_identifiers, label="The table")
    classes = classes_of(codes_of(table[name]) for name in names)
    sizes = np.bincount(classes)
    distinct, counts = np.unique(sizes, return_counts=True)
    if sensitive in names:
        raise InputError(f"{sensitive!r} cannot be both sensitive and a quasi-identifier.")
    return Anonymity(
        quasi_identifiers=tuple(names),
        k=int(distinct[0]),
        rows=len(table),
        classes=len(sizes),
        unique_rows=int(np.count_nonzero(sizes == 1)),
        class_sizes=dict(zip(distinct.tolist(), counts.tolist(), strict=True)),
        diversity=None if sensitive is None else _diversity(table, sensitive, classes),
        row_sizes=sizes[classes],
    )


def unique_without_each(table: pd.DataFrame, quasi_identifiers: Sequence[str]) -> dict[str, int]:
    """Finds which quasi-identifier does most to single rows out.

    Args:
        table: The table to be released.
        quasi_identifiers: The columns that an outsider could know.

    Returns:
        For each column, how many rows would stay unique if it were dropped.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp import attacks
        >>> table = pd.DataFrame({"age": [30, 35, 41], "sex": ["F", "F", "M"]})
        >>> attacks.unique_without_each(table, ["age", "sex"])
        {'age': 1, 'sex': 3}
    """
    names = checked_columns(table, quasi_identifiers, label="The table")
    codes = [codes_of(table[name]) for name in names]
    # The classes of the columns before each one and after it, so that the work stays linear.
    before, after = (
        list(accumulate(side[:-1], lambda *pair: classes_of(pair), initial=np.zeros_like(codes[0])))
        for side in (codes, codes[::-1])
    )
    return {
        name: int(np.count_nonzero(np.bincount(classes_of(pair)) == 1))
        for name, *pair in zip(names, before, after[::-1], strict=True)
    }


def _diversity(table: pd.DataFrame, name: str, classes: Codes) -> Diversity:
    checked_columns(table, [name], label="The table")
    values = codes_of(table[name])
    if not values.any():
        raise InputError(f"The sensitive column {name!r} has no values.")
    owners, counts = value_counts(classes[values > 0], values[values > 0])
    varieties, known = np.bincount(owners), np.bincount(owners, counts)
    shares = counts / known[owners]
    entropies = np.bincount(owners, -shares * np.log(shares))
    return Diversity(
        column=name,
        distinct=int(varieties[varieties > 0].min()),
        entropy=float(np.exp(entropies[varieties > 0].min())),
        disclosed_rows=int(known[varieties == 1].sum()),
    )
