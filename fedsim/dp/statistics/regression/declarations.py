"""Each column's part in a model or a summary, from what is declared of it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsim.dp.floats import as_float
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.schema import Schema, Value
from fedsim.dp.statistics.groups import categories_of
from fedsim.dp.statistics.regression.design import Feature, Levels, Number
from fedsim.dp.statistics.regression.families import NO_AND_YES, Truths
from fedsim.dp.statistics.source import Source
from fedsim.errors import InputError


@dataclass(frozen=True)
class Declarations:
    """`reference` gives the category to put first, for any columns."""

    source: Source
    schema: Schema
    reference: Mapping[str, Value]

    def number(self, name: str) -> Number:
        declared = self.schema.column(self.source.check(name, numeric=True), numeric=True)
        missing = (as_float(each) for each in declared.missing)
        codes = tuple(each for each in missing if np.isfinite(each))
        return Number(column=name, bounds=declared.bounds, missing=codes)

    def feature(self, name: str) -> Feature:
        if values := self._categories(name):
            if len(values) < 2:
                raise InputError(f"{name!r} needs two categories or more to be a feature.")
            return Levels(column=name, values=values, shares=(1 / len(values),) * len(values))
        return self.quantity(name)

    def quantity(self, name: str) -> Number:
        """A column with no declared categories, which must then hold numbers or truths."""
        if self.source.holds_words(name) or self.schema.column(name, numeric=False).is_text:
            raise InputError(f"The values of {name!r} are private. Declare its categories.")
        return self.number(name)

    def truths(self, name: str) -> Truths:
        values = self._categories(self.source.check(name)) or NO_AND_YES
        if name not in self.reference and set(map(spelling_of, values)) <= set(NO_AND_YES):
            values = NO_AND_YES
        elif len(values) != 2:
            raise InputError(
                f"{name!r} must have two categories, of which the second is the event."
            )
        missing = self.schema.column(name, numeric=False).missing
        return Truths(column=name, values=values, missing=missing)

    def _categories(self, name: str) -> tuple[Value, ...]:
        """With the reference first."""
        declared = self.schema.column(name, numeric=False).categories
        values = categories_of(name, declared).values if declared else ()
        if name not in self.reference:
            return values
        first = spelling_of(self.reference[name])
        if first not in map(spelling_of, values):
            raise InputError(f"The reference {first!r} is not a declared category of {name!r}.")
        return tuple(sorted(values, key=lambda value: spelling_of(value) != first))
