"""Ways to put each row in exactly one cell, by that row's value alone."""

import hashlib
import math
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedsim.dp.floats import as_float
from fedsim.dp.schema import Value
from fedsim.dp.texts import as_texts
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

Codes = NDArray[np.int64]

MOST_DECIMALS = 9
FINGERPRINT_BITS = 13
# Of the polynomial hash. With this multiplier, the usual short vocabularies share no fold.
HASH_PRIME, HASH_MULTIPLIER = 1_000_000_007, 618_034_094


def numbers_of(column: "pd.Series[Any]") -> NDArray[np.float64]:
    """A column as floats, NaN where missing or not a number.

    Dates are days since 1970, durations are days, and truths are 0 and 1. A cell counts the same
    in a column that some other cell has turned into text or objects.
    """
    if column.dtype.kind == "M":
        # In the column's own unit: nanoseconds cannot hold the common end date of 9999-12-31.
        import pyarrow as pa

        times = pa.array(column).to_numpy(zero_copy_only=False)
        return np.asarray((times - np.datetime64(0, "D")) / np.timedelta64(1, "D"))
    if column.dtype.kind == "m":
        return np.asarray(column.to_numpy() / np.timedelta64(1, "D"))
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    positions, values = (slice(-1), column) if column.dtype == object else column.factorize()
    return np.array([*map(_number, values.tolist()), math.nan])[positions]


def _number(value: Any) -> float:
    number = as_float(value)
    if not math.isnan(number) or not isinstance(value, str | date | np.datetime64):
        return number
    text = str(value).strip()
    if text[4:5] == "-":
        with suppress(ValueError):
            time = datetime.fromisoformat(text)
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp() / 86400
    return {"false": 0.0, "true": 1.0}.get(text.lower(), math.nan)


def spelling_of(value: object) -> str:
    """One spelling for values that mean the same: 63 and 63.0, "Male" and " male".

    A date is the same as its midnight.
    """
    text = str(value).strip().casefold().removesuffix(" 00:00:00")
    whole, _, decimals = text.partition(".")
    if whole.lstrip("-").isdigit() and not decimals.strip("0"):
        return "0" if whole == "-0" else whole
    return text


def texts_of(column: "pd.Series[Any]") -> tuple[Codes, list[str]]:
    """Each row's position among the distinct stripped texts (-1 where missing), and the texts."""
    rows: Codes | slice = slice(-1)
    if column.dtype.name == "category":  # each is spelt once, and not for each of its rows
        rows, used = column.factorize()
        column = cast("pd.Index[Any]", used).to_series()
    positions, distinct = as_texts(column).str.strip().factorize()
    return np.append(positions, -1)[rows], list(map(str, distinct.tolist()))


def code_values(column: "pd.Series[Any]", code: Callable[[str], int], *, missing: int) -> Codes:
    """Applies `code` once to the spelling of each distinct value."""
    # Values that are equal but spelt apart, as True and 1 are, would all take the
    # spelling of the first, so that one row decided the cell of many.
    if column.dtype == object:
        column = as_texts(column)
    positions, distinct = column.factorize()
    codes = [code(spelling_of(value)) for value in distinct.tolist()]
    return np.array([*codes, missing], np.int64).take(positions)


def persons_of(column: "pd.Series[Any]") -> Codes:
    """A number for each row's person, -1 where missing. Keys that are spelt alike are one."""
    numbers: dict[str, int] = {}
    return code_values(column, lambda key: numbers.setdefault(key, len(numbers)), missing=-1)


class Bins(Settings):
    """Cell i holds edges[i-1] <= value < edges[i], open at both ends. The last cell is missing."""

    kind: Literal["bins"] = "bins"
    column: str
    edges: tuple[float, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError("edges must increase.")
        return self

    @property
    def size(self) -> int:
        return len(self.edges) + 2

    def codes(self, table: "pd.DataFrame") -> Codes:
        values = numbers_of(table[self.column])
        cells = np.searchsorted(self.edges, values, side="right")
        return np.where(np.isnan(values), self.size - 1, cells)


class Categories(Settings):
    """A cell for each listed value, then one for all others, then one for missing."""

    kind: Literal["categories"] = "categories"
    column: str
    values: tuple[Value, ...]

    @property
    def size(self) -> int:
        return len(self.values) + 2

    def codes(self, table: "pd.DataFrame") -> Codes:
        cells = {spelling_of(value): cell for cell, value in enumerate(self.values)}
        other = len(self.values)
        return code_values(table[self.column], lambda v: cells.get(v, other), missing=other + 1)


class Hashed(Settings):
    """A cell for each listed value, then buckets by the hash of any other, then one for missing.

    The hash hides nothing, and only spreads values out. The polynomial one is plain arithmetic on
    code points, which an exported model can repeat. Stored models that name none have BLAKE2b.
    """

    kind: Literal["hashed"] = "hashed"
    column: str
    values: tuple[str, ...] = ()
    buckets: int = Field(ge=1)
    salt: int = Field(default=0, ge=0, lt=2**64)
    hash: Literal["blake2b", "polynomial"] = "blake2b"

    @property
    def size(self) -> int:
        return len(self.values) + self.buckets + 1

    def bucket(self, spelling: str) -> int:
        if self.hash == "polynomial":
            number = int.from_bytes(spelling.encode("utf-32-be", errors="replace")) + self.salt
            return number % HASH_PRIME * HASH_MULTIPLIER % HASH_PRIME % self.buckets
        text = spelling.encode(errors="replace")
        digest = hashlib.blake2b(text, digest_size=8, salt=self.salt.to_bytes(8)).digest()
        return int.from_bytes(digest) % self.buckets

    def codes(self, table: "pd.DataFrame") -> Codes:
        cells = {spelling_of(value): cell for cell, value in enumerate(self.values)}

        def cell_of(spelling: str) -> int:
            listed = cells.get(spelling)
            return len(self.values) + self.bucket(spelling) if listed is None else listed

        return code_values(table[self.column], cell_of, missing=self.size - 1)


class Spiked(Settings):
    """The cells of `bins`, less the spikes; then a cell for each spike; then one for missing."""

    kind: Literal["spiked"] = "spiked"
    bins: Bins
    spikes: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(low >= high for low, high in pairwise(self.spikes)):
            raise ValueError("spikes must increase.")
        return self

    @property
    def column(self) -> str:
        return self.bins.column

    @property
    def size(self) -> int:
        return self.bins.size + len(self.spikes)

    def codes(self, table: "pd.DataFrame") -> Codes:
        cells = self.bins.codes(table)
        first_spike = self.bins.size - 1
        cells[cells == first_spike] = self.size - 1
        values = numbers_of(table[self.column])
        nearest = np.searchsorted(self.spikes, values)
        on_spike = np.array([*self.spikes, np.nan])[nearest] == values
        return np.where(on_spike, first_spike + nearest, cells)


class Grouped(Settings):
    """A coarser axis: cell i of `fine` belongs to cell groups[i]."""

    kind: Literal["grouped"] = "grouped"
    fine: Annotated[Spiked | Categories, Field(discriminator="kind")]
    groups: tuple[int, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.groups) != self.fine.size or min(self.groups) < 0:
            raise ValueError("groups must give a cell, from 0 up, for each cell of the fine axis.")
        return self

    @property
    def column(self) -> str:
        return self.fine.column

    @property
    def size(self) -> int:
        return max(self.groups) + 1

    def codes(self, table: "pd.DataFrame") -> Codes:
        return np.array(self.groups, np.int64)[self.fine.codes(table)]


class Decimals(Settings):
    """Cell i holds numbers with i decimal places, the next those with more, the last missing."""

    kind: Literal["decimals"] = "decimals"
    column: str

    @property
    def size(self) -> int:
        return MOST_DECIMALS + 3

    def codes(self, table: "pd.DataFrame") -> Codes:
        values = numbers_of(table[self.column]).clip(-(2.0**53), 2.0**53)
        cells = np.where(np.isnan(values), MOST_DECIMALS + 2, MOST_DECIMALS + 1)
        for places in range(MOST_DECIMALS, -1, -1):
            cells[values.round(places) == values] = places
        return cells


class Fingerprints(Settings):
    """A cell by a short hash of the exact text or number. The last cell is missing."""

    kind: Literal["fingerprints"] = "fingerprints"
    column: str
    numeric: bool

    @property
    def size(self) -> int:
        return (1 << FINGERPRINT_BITS) + 1

    def codes(self, table: "pd.DataFrame") -> Codes:
        column = table[self.column]
        if self.numeric:
            values = numbers_of(column) + 0.0  # turns -0.0 into 0.0
            bits = values.view(np.uint64)
            mixed = (bits ^ bits >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
            cells = (mixed >> np.uint64(64 - FINGERPRINT_BITS)).astype(np.int64)
            return np.where(np.isnan(values), self.size - 1, cells)
        positions, texts = texts_of(column)
        hashes = [zlib.crc32(text.encode()) % 2**FINGERPRINT_BITS for text in texts]
        return np.array([*hashes, self.size - 1], np.int64)[positions]


class Letters(Settings):
    """256 cells for each listed fingerprint, by one byte of the value. The last holds all others.

    The byte is the one at `position`, counting round and round the value, or with no position
    the value's length. Noisy counts of these cells spell out values that many rows hold.
    """

    kind: Literal["letters"] = "letters"
    fingerprints: Fingerprints
    listed: tuple[Annotated[int, Field(ge=0, lt=2**FINGERPRINT_BITS)], ...]
    position: int | None = Field(default=None, ge=0)

    @property
    def column(self) -> str:
        return self.fingerprints.column

    @property
    def size(self) -> int:
        return 256 * len(self.listed) + 1

    def codes(self, table: "pd.DataFrame") -> Codes:
        places = np.full(self.fingerprints.size, -1)
        places[list(self.listed)] = np.arange(len(self.listed))
        place = places[self.fingerprints.codes(table)]
        column = table[self.column][place >= 0]
        if self.fingerprints.numeric:
            values, positions = np.unique(numbers_of(column) + 0.0, return_inverse=True)
            texts = [repr(value).removesuffix(".0") for value in values.tolist()]
        else:
            positions, texts = texts_of(column)
        letters = np.array([self._letter(text.encode()) for text in texts], np.int64)
        cells = np.full(len(place), self.size - 1)
        cells[place >= 0] = 256 * place[place >= 0] + letters[positions]
        return cells

    def _letter(self, text: bytes) -> int:
        if self.position is None:
            return min(len(text), 255)
        return text[self.position % len(text)] if text else 0


Axis = Annotated[
    Bins | Categories | Hashed | Spiked | Grouped | Decimals | Fingerprints | Letters,
    Field(discriminator="kind"),
]
