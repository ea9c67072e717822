"""A table model's first sum, column by column, which both kinds of export are written from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.encoding import BinnedEncoding, Encoder
from fedsim.data.encoding.columns import CategoryEncoding, NumberEncoding
from fedsim.data.format_1 import without_marks
from fedsim.data.reading import find_column
from fedsim.dp.cells import RawTable
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Bins, Categories, Hashed, spelling_of
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Schema
from fedsim.models.attribution import Boosted, DenseNetwork


@dataclass(frozen=True)
class Curve:
    """A number's features times their `weights`. With no `encoding` the number is its feature."""

    column: str
    encoding: NumberEncoding | None
    weights: Floats


@dataclass(frozen=True)
class Lookup:
    """A cell of `axis` adds `table[rows[cell]]`. `values` are the axis's, and any that are listed.

    `hashes` says that what a value with no name adds depends on its bucket.
    """

    axis: Bins | Categories | Hashed
    rows: NDArray[np.int64]
    table: Floats
    values: tuple[str, ...]

    @property
    def column(self) -> str:
        return self.axis.column

    @property
    def others(self) -> NDArray[np.int64]:
        """The rows of the table for values with no name."""
        return self.rows[len(self.axis.values) : -1] if self.axis.kind != "bins" else self.rows[:0]

    @property
    def hashes(self) -> bool:
        return len(np.unique(self.others)) > 1

    def rows_of(self, cells: "pd.Series[str] | Sequence[str]") -> NDArray[np.int64]:
        return self.rows[self.axis.codes(pd.DataFrame({self.column: cells}))]


def terms_of(
    network: DenseNetwork | Boosted, encoder: Encoder, listed: Schema
) -> list[Curve | Lookup]:
    """In the order of the encoder's columns. Those with no feature are left out."""
    names = encoder.layout.feature_columns
    further = {
        find_column(name, names, context="The model"): column.categories or ()
        for name, column in listed.columns.items()
        if name != EVERY_OTHER_NUMBER and column.categories and name != encoder.layout.target
    }

    def lookup(axis: Bins | Categories | Hashed, rows: NDArray[np.int64], table: Floats) -> Lookup:
        named = () if isinstance(axis, Bins) else (*axis.values, *further.get(axis.column, ()))
        values = {spelling_of(value): str(value) for value in reversed(named)}
        return Lookup(axis, rows, table, tuple(reversed(values.values())))

    if isinstance(network, Boosted):
        pairs = zip(encoder.binned, network.tables, strict=True)
        return [lookup(column.axis, column.cell_bins, table) for column, table in pairs]
    weights, start = network.weights[0][0], 0
    if encoder.array:
        return [Curve(name, None, row[None]) for name, row in zip(names, weights, strict=True)]
    terms: list[Curve | Lookup] = []
    for column in (each for each in encoder.columns if each.names):
        assert not isinstance(column, BinnedEncoding)
        own = weights[start : (start := start + len(column.names))]
        if isinstance(column, CategoryEncoding):
            block = np.empty((len(own), len(own) + 1), np.float32)
            column.write_places(np.arange(-1, len(own)), block)
            terms.append(lookup(column.axis, column.cell_places + 1, block.T @ own))
        else:
            terms.append(Curve(column.column, column, own))
    return terms


def read_cells(encoder: Encoder, name: str, cells: Sequence[str]) -> "pd.Series[str]":
    """These texts as `predict` reads them in this column, so that no rule is written twice."""
    layout = encoder.layout
    kinds = {name: layout.columns.get(name, "number")}
    schema = Schema(columns={name: layout.declaration(name)})
    table = RawTable.of(pd.DataFrame({name: pd.array(cells, "str")}), schema).typed(kinds)
    if encoder.format == 1:
        table = without_marks(table, layout.model_copy(update={"columns": kinds}))
    return table[name]
