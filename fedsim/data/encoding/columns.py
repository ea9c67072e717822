"""How one column becomes features. Each is bounded, whatever the value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Categories, Hashed, numbers_of
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

Block = NDArray[np.float32]  # a row for each feature, a column for each example

# Numbers have unit variance. At this height, so has a column of two even categories.
INDICATOR = 1.4
MOST_DEVIATIONS = 3.5
CALENDAR = ("season (spring)", "season (winter)", "weekend", "time (morning)", "time (midday)")


@dataclass(frozen=True)
class Effect:
    """How far a linear model's output moves: `change` for one `unit`, `typical` for a usual step.

    The usual step is a deviation for a number, so `typical` can rank unlike columns. `spread` is
    the deviation of the feature itself: the smaller it is, the less the rows say of its weight.
    """

    column: str
    name: str
    unit: str
    change: float
    typical: float
    spread: float = 1.0

    @classmethod
    def of_indicator(cls, column: str, name: str, unit: str, change: float, share: float) -> Self:
        """The effect of something that this `share` of the rows have."""
        deviation = (share * (1 - share)) ** 0.5
        return cls(column, name, unit, change, change * deviation, INDICATOR * deviation)


class Scale(Settings):
    """Maps a value to (f(value) - centre) / deviation.

    With a `knee`, f is asinh(value / knee), which is linear below it and logarithmic above.
    """

    centre: float = 0.0
    deviation: float = Field(default=1.0, gt=0)
    knee: float | None = Field(default=None, gt=0)
    bounds: tuple[float, float] | None = None

    def apply(self, values: Floats, *, limit: float) -> Floats:
        if self.bounds:
            values = values.clip(*self.bounds)
        with np.errstate(over="ignore"):
            bent = np.arcsinh(values / self.knee) if self.knee else values
            return np.clip((bent - self.centre) / self.deviation, -limit, limit)


class NumberEncoding(Settings):
    """The scaled value; then whether it is not zero, its place in the calendar, and its absence.

    With a `nonzero_share`, zero is a category of its own, and the scale is that of the rest.
    Without a `missing_share`, a missing value counts as the centre. `located` says that the noisy
    counts plainly showed where most values lie.
    """

    kind: Literal["number", "date"] = "number"
    column: str
    scale: Scale
    nonzero_share: float | None = Field(default=None, ge=0, le=1)
    missing_share: float | None = Field(default=None, ge=0, le=1)
    located: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (
            self.column,
            *([f"{self.column} is not zero"] if self.nonzero_share is not None else ()),
            *(f"{self.column}: {part}" for part in CALENDAR if self.kind == "date"),
            *([f"{self.column} is missing"] if self.missing_share is not None else ()),
        )

    def write(self, table: "pd.DataFrame", block: Block) -> None:
        values = numbers_of(table[self.column])
        missing = np.isnan(values)
        features: list[Any] = [self.scale.apply(values, limit=MOST_DEVIATIONS)]
        if self.nonzero_share is not None:
            features[0][values == 0] = 0
            features.append(INDICATOR * ((values != 0) - self.nonzero_share))
        if self.kind == "date":
            features += _calendar(values)
        block[: len(features)] = features
        block[:, missing] = 0
        if self.missing_share is not None:
            block[-1] = INDICATOR * (missing - self.missing_share)

    def effects(self, weights: Floats, table: "pd.DataFrame | None") -> list[Effect]:
        scale, slope = self.scale, float(weights[0])
        if scale.knee:
            step, unit = np.log(2), f"per doubling, above {_plain(2 * scale.knee)}"
        else:
            days = 365.25 if self.kind == "date" else 1
            size = 10.0 ** np.floor(np.log10(scale.deviation / days * 2.5))
            noun = "year" if self.kind == "date" else "unit"
            step, unit = size * days, f"per {noun}" if size == 1 else f"per {_plain(size)} {noun}s"
        effects = [
            Effect(self.column, self.column, unit, float(slope * step / scale.deviation), slope)
        ]
        missing = self.missing_share if table is None else float(table[self.column].isna().mean())
        shares = {" is not zero": self.nonzero_share, ": weekend": 2 / 7, " is missing": missing}
        for name, weight in zip(self.names[1:], weights[1:].tolist(), strict=True):
            if 0 < (share := shares.get(name.removeprefix(self.column)) or 0.0) < 1:
                change = weight * INDICATOR
                effects.append(
                    Effect.of_indicator(self.column, name, "against the rest", change, share)
                )
        return effects


def _plain(size: float) -> str:
    """To two figures, as 2,600 and not 2.6e+03."""
    return f"{float(f'{size:.2g}'):,.15g}"


def _calendar(days: Floats) -> list[Floats]:
    """The features named in CALENDAR. Those of the time are zero for a date without one."""
    year, day = 2 * np.pi * days / 365.2425, 2 * np.pi * (days % 1)
    weekend = (np.floor(days) + 3) % 7 >= 5  # day 0 was a Thursday
    parts = (np.sin(year), np.cos(year), 2 * (weekend - 2 / 7), np.sin(day), (1 - np.cos(day)) / 2)
    return [INDICATOR / 2 * part for part in parts]


class CategoryEncoding(Settings):
    """A feature for each of the axis's `cells`, less its share of the rows.

    All other cells are folded onto `folds` further features.
    """

    kind: Literal["categories"] = "categories"
    axis: Annotated[Categories | Hashed, Field(discriminator="kind")]
    cells: tuple[int, ...]
    shares: tuple[float, ...]
    folds: int = Field(default=0, ge=0, le=1024)

    @model_validator(mode="after")
    def _check(self) -> Self:
        known = all(0 <= cell < self.axis.size for cell in self.cells)
        if not known or len(self.cells) != len(self.shares):
            raise ValueError("each cell must be one of the axis's, and have a share.")
        return self

    @property
    def column(self) -> str:
        return self.axis.column

    @property
    def names(self) -> tuple[str, ...]:
        folded = (f"{self.column} in fold {fold}" for fold in range(self.folds))
        return (*map(self._name, self.cells), *folded)

    @property
    def cell_places(self) -> NDArray[np.int64]:
        """The feature of each cell of the axis, or -1."""
        places = np.full(self.axis.size, -1)
        if self.folds:
            places = len(self.cells) + np.arange(self.axis.size) % self.folds
        places[list(self.cells)] = np.arange(len(self.cells))
        return places

    def write(self, table: "pd.DataFrame", block: Block) -> None:
        self.write_places(self._places(table), block)

    def write_places(self, places: NDArray[np.int64], block: Block) -> None:
        block[:] = 0
        block[: len(self.cells)] -= INDICATOR * np.array(self.shares, np.float32)[:, None]
        rows = np.flatnonzero(places >= 0)
        block[places[rows], rows] += INDICATOR

    def effects(self, weights: Floats, table: "pd.DataFrame | None") -> list[Effect]:
        """Against the commonest category.

        Only `table` can name a bucket. Without it a bucket has no effect, which could not be read,
        and among a thousand of them noise alone now and then makes one stand out.
        """
        buckets = (
            range(len(self.axis.values), self.axis.size - 1)
            if isinstance(self.axis, Hashed)
            else ()
        )
        unnamed = f"{self.column} = a value with no name"
        names: Sequence[str] = [
            unnamed if cell in buckets else self._name(cell) for cell in self.cells
        ] + [unnamed] * self.folds
        shares = np.array([*self.shares, *[0] * self.folds], float)
        if table is not None:
            counts = table[self.column].value_counts(dropna=False)
            counts = counts[counts > 0]
            places = self._places(counts.index.to_frame(index=False, name=self.column))
            shares = np.bincount(places + 1, counts, len(names) + 1)[1:] / len(table)
            names = [
                self._listing(counts.index[places == place]) for place in range(len(self.names))
            ]
        if not len(names):
            return []
        usual = int(shares.argmax())
        unit = f"against {names[usual].removeprefix(self.column).removeprefix(' =').strip()}"
        changes = INDICATOR * (weights - weights[usual])
        return [
            Effect.of_indicator(self.column, name, unit, change, share)
            for name, change, share in zip(names, changes.tolist(), shares.tolist(), strict=True)
            if name not in (names[usual], unnamed) and 0 < share < 1
        ]

    def _places(self, table: "pd.DataFrame") -> NDArray[np.int64]:
        """Each row's feature, or -1."""
        return self.cell_places[self.axis.codes(table)]

    def _name(self, cell: int) -> str:
        if cell == self.axis.size - 1:
            return f"{self.column} is missing"
        if isinstance(self.axis, Hashed) and cell >= len(self.axis.values):
            return f"{self.column} in bucket {cell}"
        return f"{self.column} = {(*self.axis.values, 'another value')[cell]}"

    def _listing(self, values: "pd.Index[Any]") -> str:
        shown = values[:3].astype(object).fillna("(missing)").map(str)
        return f"{self.column} = {' or '.join(shown)}" + (" or others" if len(values) > 3 else "")


ColumnEncoding = Annotated[NumberEncoding | CategoryEncoding, Field(discriminator="kind")]
