"""What the three summaries share: their groups, their columns, and the form of their release."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.queries import Counts
from fedsim.dp.schema import Schema, SchemaLike
from fedsim.dp.statistics.groups import By
from fedsim.dp.statistics.ranges import found_ranges
from fedsim.dp.statistics.regression.declarations import Declarations
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.regression.families import NO_AND_YES, Truths
from fedsim.dp.statistics.source import Data, Source, listed
from fedsim.dp.statistics.summaries.estimates import CERTAIN, CLEAR, Limits
from fedsim.dp.statistics.summaries.layout import as_text
from fedsim.dp.statistics.survey import Options, Survey
from fedsim.errors import InputError

_SORT_SHARE = 0.05
REMEDY = "Raise epsilon, use fewer groups, or with local noise share it."


class DeclaredSurvey(Survey):
    """A survey whose groups and columns are as a `schema` declares them."""

    def __init__(
        self, data: Data, *, epsilon: float, by: By, schema: SchemaLike, options: Options
    ) -> None:
        source, self.schema = Source(data), Schema.of(schema)
        if by is not None and not isinstance(by, Mapping):
            names = source.columns(listed(by), numeric=False)
            keys = {name: self.schema.column(name, numeric=False).categories for name in names}
            unknown = [name for name in names if not keys[name]]
            if unknown and (source.sites is not None or not options.get("delta")):
                raise InputError(
                    f"The values of {unknown[0]!r} are private. Declare its categories, or list "
                    "the groups."
                )
            by = by if unknown else {name: each or () for name, each in keys.items()}
        super().__init__(source, epsilon=epsilon, options=options, by=by)
        self.declared = Declarations(source, self.schema, {})
        self.sampling: int = getattr(source.sites, "rows_per_unit", source.rows_per_unit)

    def refuse_groups_as_outcomes(self) -> None:
        for name in sorted({*self.columns} & {axis.column for axis in self.groups.axes}):
            raise InputError(f"{name!r} makes the groups, so it cannot also be their outcome.")

    def settle(self, numbers: Sequence[Number]) -> list[Number | Truths | None]:
        """Finds which undeclared columns hold only 0 and 1, and the bounds of the others.

        A number comes back scaled to run from -1 to 1, or as None if it has too few rows.
        """
        found: dict[str, Number | Truths | None] = {each.column: each for each in numbers}
        open_ended = [each for each in numbers if each.bounds is None]
        if open_ended:
            truths = [
                Truths(column=n.column, values=NO_AND_YES, missing=n.missing) for n in open_ended
            ]
            queries: list[Counts] = [self.cells(each.axis, grouped=False) for each in truths]
            answers = self.measure(queries, share=_SORT_SHARE * self.filter.left, grouped=False)
            for each, noisy in zip(truths, answers, strict=True):
                no, yes, others, _ = noisy.values[0]
                if others < min(CLEAR * noisy.noise.deviation + 0.5, no + yes):
                    found[each.column] = each
        wanted = [each for each in open_ended if isinstance(found[each.column], Number)]
        spans = found_ranges(self, {each.column: each.missing for each in wanted}, padded=True)
        for number, span in zip(wanted, spans, strict=True):
            bounded = number.model_copy(update={"bounds": span.bounds})
            found[number.column] = bounded if span.known else None
        return [_scaled(each) if isinstance(each, Number) else each for each in found.values()]

    def misreads(self, column: str, others: Floats, deviation: float) -> bool:
        """Whether an undeclared column of events holds other values too. If so, a note says it."""
        is_declared = bool(self.schema.column(column, numeric=False).categories)
        if others.sum() <= CERTAIN * deviation * np.sqrt(others.size) + 0.5:
            return False
        self.notes.append(
            f"About {others.sum():,.0f} rows hold a value of {column!r} that is "
            + (
                "not declared, and count as missing."
                if is_declared
                else "neither yes nor no, so it has no result. Declare its categories, or a "
                "number's bounds."
            )
        )
        return not is_declared

    def group_columns(self, besides: Sequence[str]) -> pd.DataFrame:
        """A row of keys for each group. A column named as one of `besides` gains an underscore."""
        if self.groups.keys is None:
            return pd.DataFrame(index=range(1))
        keys = self.groups.keys.to_frame(index=False)
        return keys.rename(columns={name: f"{name}_" for name in besides})

    def note_unclear(self, is_unclear: Floats | np.ndarray, what: str) -> None:
        """Names the groups that have too few rows for `what`."""
        if not is_unclear.any():
            return
        keys = () if self.groups.keys is None else self.groups.keys[is_unclear.astype(bool)]
        names = ", ".join("/".join(map(str, listed(key))) for key in keys)
        where = f" in {names:.300}" if names else ""
        self.notes.append(f"There is too little information for {what}{where}. {REMEDY}")

    def tabulate(
        self,
        table: pd.DataFrame,
        limits: Callable[[float], Limits],
        *,
        estimate: str = "estimate",
        layout: Callable[[pd.DataFrame], pd.DataFrame],
    ) -> Release[pd.DataFrame]:
        """The release of a table, with the `limits` of its `estimate` at any chance of a miss."""
        centres, index = table[estimate].to_numpy(), table.index

        def labelled(miss: float) -> "tuple[pd.Series[float], pd.Series[float]]":
            lower, upper = limits(miss)
            return pd.Series(lower, index), pd.Series(upper, index)

        def bound(miss: float) -> "pd.Series[float]":
            lower, upper = limits(miss)
            return pd.Series(np.maximum(centres - lower, upper - centres), index)

        release = self.finish(table, bound=bound)
        return replace(release, _limits=labelled, _layout=lambda value: as_text(layout(value)))


def _scaled(number: Number) -> Number:
    assert number.bounds is not None
    low, high = number.bounds
    return number.model_copy(update={"centre": (low + high) / 2, "scale": (high - low) / 2})
