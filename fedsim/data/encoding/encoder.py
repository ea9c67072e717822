"""The fitted encoder, which is saved beside a model's weights."""

from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.data.encoding.baseline import Baseline
from fedsim.data.encoding.binned import BinnedEncoding
from fedsim.data.encoding.columns import (
    CategoryEncoding,
    ColumnEncoding,
    Effect,
    NumberEncoding,
    Scale,
)
from fedsim.data.format_1 import without_marks
from fedsim.data.options import ReadingOptions
from fedsim.data.population import ArrayForm, Features, Layout
from fedsim.errors import InputError
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

VALUES_A_BLOCK = 4_000_000
MOST_TARGET_DEVIATIONS = 10.0


class Encoder(Settings):
    """Turns rows into a model's inputs, and its outputs into predictions.

    It holds nothing but public facts and functions of noisy counts, so it can be shared.
    """

    format: Literal[1, 2] = 2  # in format 1, marks such as NA are missing in text too
    layout: Layout
    columns: tuple[
        Annotated[NumberEncoding | CategoryEncoding | BinnedEncoding, Field(discriminator="kind")],
        ...,
    ] = ()
    target: Scale = Scale()
    baseline: Baseline | None = None  # for survival

    @property
    def array(self) -> ArrayForm | None:
        """The form of features that reach the model as they are, and not through `columns`."""
        return None if self.columns else self.layout.array

    @property
    def binned(self) -> tuple[BinnedEncoding, ...]:
        """A boosted model's columns, in the order of its tables. Other models have none."""
        return tuple(each for each in self.columns if isinstance(each, BinnedEncoding))

    @property
    def sources(self) -> tuple[ColumnEncoding, ...]:
        """What was declared or found of each column, before any binning."""
        return tuple(
            each.source if isinstance(each, BinnedEncoding) else each for each in self.columns
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.array.shape if self.array else (len(self.feature_names),)

    @property
    def outputs(self) -> int:
        return self.layout.outputs

    @property
    def score_scale(self) -> tuple[float, float]:
        """The factor and offset that make a lone output an amount, or a log hazard ratio."""
        if self.baseline:
            return self.baseline.slope, -self.baseline.slope * self.baseline.centre
        return float(self.target.deviation), float(self.target.centre)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """Empty for images and tokens."""
        if self.array:
            return self.layout.feature_columns
        return tuple(name for column in self.columns for name in column.names)

    def with_baseline(self, baseline: Baseline | None) -> "Encoder":
        return self.model_copy(update={"baseline": baseline}) if baseline else self

    def features(self, rows: "Features | str | PathLike[str]") -> NDArray[Any]:
        """The model's inputs: float32, or int64 for tokens.

        A file or a DataFrame may have its columns in any order and spelling, and others besides.
        """
        form = self.array
        if form and (isinstance(rows, np.ndarray | list) or not self.layout.feature_columns):
            return _array_features(np.asarray(rows), form)
        table = self.read(rows)
        if form:
            return _array_features(table.to_numpy(np.float32), form)
        if self.layout.array:  # it was trained on arrays, in single precision
            table = table.astype(np.float32)
        features = np.empty((len(table), *self.input_shape), np.float32)
        # A feature's values are adjacent in a block, which is then transposed within the cache.
        step = max(1000, VALUES_A_BLOCK // features.shape[1])
        for start in range(0, len(table), step):
            part = table.iloc[start : start + step]
            block = np.empty((features.shape[1], len(part)), np.float32)
            for column, place in zip(self.columns, self._places(), strict=True):
                if place.start < place.stop:
                    column.write(part, block[place])
            features[start : start + step] = block.T
        return features

    def read(
        self, rows: "Features | str | PathLike[str]", reading: ReadingOptions | None = None
    ) -> "pd.DataFrame":
        """The feature columns of new rows, under the names and of the kinds that were fitted.

        `reading` says what a file of `rows` leaves open, such as its decimal mark.
        """
        from fedsim.data.new_rows import read_features  # pandas is slow to import

        numbers = (each for each in self.sources if isinstance(each, NumberEncoding))
        unsure = [each.column for each in numbers if self.format > 1 and not each.located]
        table = read_features(rows, self.layout, reading, unsure=unsure)
        return without_marks(table, self.layout) if self.format == 1 else table

    def targets(self, targets: NDArray[Any]) -> NDArray[Any]:
        """Class indices, float32 deviations from the centre, or `Baseline.targets`."""
        if self.baseline:
            return self.baseline.targets(targets)
        if self.layout.classes:
            return np.asarray(targets, np.int64)
        return self.target.apply(targets, limit=MOST_TARGET_DEVIATIONS).astype(np.float32)

    def predictions(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        """Each class's probability, values in the target's units, or `Baseline.curves`."""
        scores = np.asarray(outputs, np.float64)
        if self.baseline:
            return self.baseline.curves(scores)
        if not self.layout.classes:
            return scores.reshape(len(scores)) * self.target.deviation + self.target.centre
        odds: NDArray[np.float64] = np.exp(scores - scores.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)
        return odds

    def effects(self, weights: NDArray[Any], rows: "Features | None" = None) -> list[Effect]:
        """A linear model's weights by name and unit, the strongest first.

        For log odds ratios pass the positive class's weights less the other's. For regression the
        changes are in the target's units, and for survival log hazard ratios. With `rows`, hashed
        categories are named from them: the result is then for whoever holds those rows, and outside
        the privacy guarantee.
        """
        weights = np.asarray(weights, np.float64).ravel() * self.score_scale[0]
        if self.layout.array:
            pairs = zip(self.feature_names, weights.tolist(), strict=False)
            effects = [Effect(name, name, "per unit", weight, weight) for name, weight in pairs]
        else:
            table = None if rows is None else self.read(rows)
            effects = [
                effect
                for column, place in zip(self.sources, self._places(), strict=True)
                for effect in column.effects(weights[place], table)
            ]
        return sorted(effects, key=lambda effect: -abs(effect.typical))

    def _places(self) -> list[slice]:
        ends = np.cumsum([len(column.names) for column in self.columns]).tolist()
        return list(map(slice, [0, *ends], ends))


def _array_features(rows: NDArray[Any], form: ArrayForm) -> NDArray[Any]:
    if rows.shape[1:] != form.shape or rows.dtype.kind not in "biuf":
        raise InputError(
            f"This model takes an array of numbers with examples of shape {form.shape}, not "
            f"{rows.dtype} of shape {rows.shape[1:]}."
        )
    if form.divisor != 1:
        return np.asarray(np.divide(rows, form.divisor, dtype=np.float32))
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        raise InputError("This model cannot take missing or infinite values. Fill them in.")
    return np.ascontiguousarray(rows, form.dtype)
