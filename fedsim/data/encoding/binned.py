"""A column as the number of its bin, which is all that a boosted model reads of it."""

from datetime import date, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsim.data.encoding.columns import Block, CategoryEncoding, ColumnEncoding
from fedsim.dp.queries.axes import Bins, Categories, Codes, Hashed
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

MOST_BINS = 255
# The edge that gives zero a bin of its own. Runtimes that flush smaller numbers to zero keep it.
JUST_ABOVE_ZERO = 1e-300
FIRST_DAY, LAST_DAY = -719_162, 2_932_896  # of the years 1 to 9999, in days since 1970


class BinnedEncoding(Settings):
    """One feature: the row's bin, from 0. A row's bin is `cell_bins[axis.codes(table)]`.

    Args:
        source: What was declared or found of the column, by which new rows are checked.
        edges: For numbers and dates. Bin i holds edges[i - 1] <= value < edges[i], and the last
            bin holds missing values. Dates are days since 1970.
        whole: Whether the values are whole numbers, which changes only the `labels`.
        groups: For categories, the bin of each cell of the source's axis.
        shares: Each bin's noisy share of the training rows.

    Example:
        >>> import pandas as pd
        >>> from fedsim.data.encoding import BinnedEncoding
        >>> age = {"kind": "number", "column": "age", "scale": {}}
        >>> binned = BinnedEncoding(source=age, edges=(40, 65), shares=(0.3, 0.4, 0.3, 0))
        >>> binned.labels
        ('under 40', '40 to under 65', '65 or more', 'missing')
        >>> binned.codes(pd.DataFrame({"age": [18, 65, None]})).tolist()
        [0, 2, 3]
    """

    kind: Literal["binned"] = "binned"
    source: ColumnEncoding
    edges: tuple[float, ...] = ()
    whole: bool = False
    groups: tuple[int, ...] = ()
    shares: tuple[float, ...] = Field(min_length=1, max_length=MOST_BINS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        cells = self.cell_bins
        if len(cells) != self.axis.size or cells.min() < 0 or cells.max() + 1 != self.size:
            raise ValueError("each cell of the axis must have a bin, and each bin a share.")
        return self

    @property
    def column(self) -> str:
        """The name of the table's column."""
        return self.source.column

    @property
    def names(self) -> tuple[str, ...]:
        """The name of its one feature."""
        return (self.column,)

    @property
    def size(self) -> int:
        """How many bins it has."""
        return len(self.shares)

    @property
    def axis(self) -> Bins | Categories | Hashed:
        """Puts each value in a cell. The last cell is for missing values."""
        if isinstance(self.source, CategoryEncoding):
            return self.source.axis
        return Bins(column=self.column, edges=self.edges)

    @property
    def cell_bins(self) -> Codes:
        """The bin of each cell of `axis`."""
        if isinstance(self.source, CategoryEncoding):
            return np.array(self.groups, np.int64)
        return np.arange(len(self.edges) + 2)

    @property
    def labels(self) -> tuple[str, ...]:
        """What each bin holds, in the column's own units."""
        if not isinstance(self.source, CategoryEncoding):
            ends = pairwise([None, *self.edges, None])
            return (*(self._span(*each) for each in ends), "missing")
        axis, cells = self.source.axis, self.cell_bins
        names = [*map(str, axis.values), *["other values"] * (axis.size - len(axis.values) - 1)]
        held = np.array([*names, "missing"], object)
        return tuple(" or ".join(dict.fromkeys(held[cells == each])) for each in range(self.size))

    def codes(self, table: "pd.DataFrame") -> Codes:
        """Finds the bins.

        Args:
            table: Rows with this column.

        Returns:
            Each row's bin.
        """
        return self.cell_bins[self.axis.codes(table)]

    def write(self, table: "pd.DataFrame", block: Block) -> None:
        """Fills in the feature.

        Args:
            table: Rows with this column.
            block: One row, with a place for each of the table's.
        """
        block[0] = self.codes(table)

    def shown(self, edge: float, *, figures: int = 12) -> str:
        """Writes an edge out.

        Args:
            edge: A number, or days since 1970.
            figures: How many significant figures a number keeps, unless it is whole.

        Returns:
            The number or the date.
        """
        if self.source.kind == "date":
            return str(date(1970, 1, 1) + timedelta(days=min(max(edge, FIRST_DAY), LAST_DAY)))
        edge = edge if self.whole else float(f"{edge:.{figures}g}")
        return "0" if abs(edge) <= JUST_ABOVE_ZERO else f"{edge:,.15g}"

    def _span(self, low: float | None, high: float | None) -> str:
        is_date = self.source.kind == "date"
        below, above = ("before", "later") if is_date else ("under", "more")
        shown = self.shown
        if low is None:
            if high == JUST_ABOVE_ZERO:
                return "0 or less"
            return "any value" if high is None else f"{below} {shown(high)}"
        if high is None:
            return "over 0" if low == JUST_ABOVE_ZERO else f"{shown(low)} or {above}"
        if self.whole or high == JUST_ABOVE_ZERO:
            last = high - 1 if self.whole else 0
            return shown(low) if low == last else f"{shown(low)} to {shown(last)}"
        return f"{'over ' * (low == JUST_ABOVE_ZERO)}{shown(low)} to {below} {shown(high)}"
