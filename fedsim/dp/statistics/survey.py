"""The steps that every statistic takes: check, charge once, then measure in shares.

`ask` is the one place that knows whether the rows are in a table or at sites, so a statistic
written on it runs both ways.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NotRequired, TypeAlias, TypedDict, TypeVar

import numpy as np
import pandas as pd

from fedsim.dp.events import Neighbours, checked_delta
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_stream
from fedsim.dp.mechanisms.release import Price, Release, checked_epsilon, gaussian_cost
from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.noise import Integers
from fedsim.dp.privacy_filter import Noisy, PrivacyFilter
from fedsim.dp.queries import Axis, Counts, Measurement, Query
from fedsim.dp.queries.sums import MAX_CELLS, ONE_ROW, STEPS_PER_UNIT, Sensitivity, TableQuery
from fedsim.dp.randomness import SecretStream
from fedsim.dp.statistics.groups import By, Groups, Where, axes_of, find_groups, flattened
from fedsim.dp.statistics.source import Columns, Source, listed
from fedsim.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

Value = TypeVar("Value")
Statistic: TypeAlias = "float | pd.Series[float]"

KEYS_SHARE = 0.5
# The samplers reach 2^28 units. This leaves room for replacement and for finding keys and bounds.
WIDEST_NOISE = 1e7


class Options(TypedDict):
    """What every statistic takes beside its epsilon.

    delta: 0, the default, gives Laplace noise, and any other Gaussian noise. With keys to find,
        it pays for those instead.
    neighbours: "add_remove", the default, or "replace".
    budget: charged the whole cost, once, before any row is read.
    where: the value, or list of values, that a row must have in each of some columns to count.
    stream: the source of noise, for tests.
    """

    delta: NotRequired[float]
    neighbours: NotRequired[Neighbours]
    budget: NotRequired["Spendable | None"]
    where: NotRequired[Where]
    stream: NotRequired[SecretStream | None]


class Survey:
    """One release in the making. Until `begin` it has read nothing and charged nothing.

    Its `cost` is split by its `filter`. The noise is Gaussian when there is a delta, unless keys
    may have to be found, which takes that delta.
    """

    def __init__(
        self,
        source: Source,
        *,
        epsilon: float,
        options: Options,
        by: By = None,
        may_find_keys: bool = False,
    ) -> None:
        for name in options.keys() - Options.__annotations__:
            known = [*Options.__annotations__, "bounds", "by"]
            raise InputError(f"This statistic takes no {name!r}.{suggest(name, {*known} - {name})}")
        self.source = source
        self._budget = options.get("budget")
        self.where = axes_of(source, "where", options.get("where"))
        declared = by is None or isinstance(by, Mapping)
        self._unknown_keys = [] if declared else source.columns(listed(by), numeric=False)
        self.groups = Groups(axes_of(source, "by", by) if isinstance(by, Mapping) else ())
        self.grouped = by is not None
        neighbours = options.get("neighbours", "add_remove")
        if neighbours == "add_remove":  # unless the sites themselves were read from the rows
            neighbours = getattr(source.sites, "neighbours", neighbours)
        epsilon, delta = checked_epsilon(epsilon), checked_delta(options.get("delta", 0.0))
        if delta and declared and not may_find_keys:
            self.cost, _ = gaussian_cost(epsilon, delta, neighbours=neighbours, unit=source.unit)
            self.filter = PrivacyFilter.of(self.cost.events)
        else:
            self.cost = Price.of(epsilon, delta, neighbours=neighbours, unit=source.unit)
            self.filter = PrivacyFilter(epsilon=epsilon)
        self.stream = checked_stream(options.get("stream"))
        if self._unknown_keys and (source.sites is not None or not self.cost.delta):
            remedy = "" if source.sites is not None else ", or give a delta to find them privately"
            name = self._unknown_keys[0]
            raise InputError(f"The values of {name!r} are private. List those to report{remedy}.")
        if source.sites is not None and self.filter.kind != "gaussian":
            raise InputError("Sites add Gaussian noise, which needs a delta, such as delta=1e-6.")
        self.columns: list[str] = []
        self.many = False
        self.key_counts: Noisy | None = None
        self.notes: list[str] = []
        self.covered: tuple[int, ...] = ()  # the sites in the last sum

    @property
    def finds_keys(self) -> bool:
        return bool(self._unknown_keys)

    def choose(
        self,
        column: Columns,
        *,
        numeric: bool = True,
        one: bool = False,
        besides: Sequence[str] = (),
    ) -> None:
        """Fixes the columns that the statistic is of."""
        axes = self.where + self.groups.axes
        taken = [*besides, *self._unknown_keys, *(axis.column for axis in axes)]
        self.columns = self.source.columns(column, numeric=numeric, besides=taken)
        if one and len(self.columns) > 1:
            raise InputError("This statistic is of one column. Name it.")
        lone = self.source.is_column if column is None else np.isscalar(column)
        self.many = not (one or lone)

    def begin(
        self, name: str, *, cells: int = 1, least_share: float = 1.0, keys_share: float = KEYS_SHARE
    ) -> None:
        """Charges the budget, then finds any unknown keys. A group will take `cells` cells."""
        if cells * math.prod(axis.size for axis in self.groups.axes) > MAX_CELLS:
            raise InputError(f"This needs over {MAX_CELLS:,} cells. Use fewer groups or bins.")
        self.check_least_share(least_share / max(len(self.columns), 1))
        if reserve := getattr(self.source.sites, "reserve", None):  # deployed sites may refuse
            reserve(self.cost, self._describe(name))
        self.cost.charge(self._budget, self._describe(name))
        self.groups = Groups.of(self.groups.axes)
        if self._unknown_keys:
            self.find_keys(self._unknown_keys, share=keys_share, cells=cells)
        elif self.source.sites is None:
            self.rows = self.source.rows()

    def check_least_share(self, share: float) -> None:
        """Refuses an epsilon at which this share would buy more noise than can be drawn."""
        if self.filter.noise_multiplier(share) * self.source.rows_per_unit > WIDEST_NOISE:
            raise InputError(
                f"epsilon {self.cost.epsilon:g} is too small for this release: its noise would "
                f"pass {WIDEST_NOISE:,.0f} rows. Raise epsilon, or ask for less at once."
            )

    def find_keys(self, columns: list[str], *, share: float, cells: int = 1) -> Noisy:
        """Groups the rows by the keys that many hold in these columns, and gives their counts."""
        most = max(MAX_CELLS // cells - 2, 0)
        self.groups, self.key_counts, note = find_groups(
            self, columns, self.where, share=share, most=most
        )
        self.notes.append(note)
        self.rows = self.source.rows()
        return self.key_counts

    def cells(self, *axes: Axis, grouped: bool = True) -> Counts:
        """The rows that count, in cells by group and then by these axes."""
        groups = self.groups.axes
        return Counts(axes=(*groups, *axes) if grouped else axes, where=self.where + groups)

    def measure(
        self, queries: Sequence[TableQuery], *, share: float | None = None, grouped: bool = True
    ) -> list[Noisy]:
        """Noisy answers, each with a row a group, for a share of the whole or all that is left."""
        each = (self.filter.left if share is None else share) / len(queries)
        answers = self.ask([(query, each) for query in queries])
        groups = self.groups if grouped else Groups()
        together = self.filter.norm_of(len(queries))
        return [
            Noisy(groups.rows_of(answer.values), answer.noise, answer.sensitivity * together)
            for answer in answers
        ]

    def ask(self, requests: Sequence[tuple[Query, float]]) -> list[Noisy]:
        """One round: an answer to each query, for its share. Each has an `l2_bound` of 1."""
        if self.source.sites is None:
            return [
                self.perturb(
                    query.steps(self.rows).reshape(query.shape),
                    share=share,
                    removal=query.sensitivity,
                    replacement=query.replacement_sensitivity,
                    whole=isinstance(query, Counts),
                )
                for query, share in requests
            ]
        sizes = [self._sensitivity(q.sensitivity, q.replacement_sensitivity) for q, _ in requests]
        asked = [
            Measurement(query=query, noise_multiplier=self.filter.take(share) * size)
            for (query, share), size in zip(requests, sizes, strict=True)
        ]
        answers = self.source.sites(asked)
        self.covered = answers[-1].sites
        return [
            Noisy(a.values, Noise("gaussian", a.deviation, 1 / STEPS_PER_UNIT), size, a.sites)
            for a, size in zip(answers, sizes, strict=True)
        ]

    def perturb(
        self,
        steps: Integers,
        *,
        share: float,
        replacement: Sensitivity,
        removal: Sensitivity = ONE_ROW,
        whole: bool = False,
    ) -> Noisy:
        """Noises one table's exact totals in steps, which a changed row moves by `replacement`."""
        size = self._sensitivity(removal, replacement)
        return self.filter.noised(
            steps, share=share, sensitivity=size, stream=self.stream, whole=whole
        )

    def _sensitivity(self, removal: Sensitivity, replacement: Sensitivity) -> float:
        row = replacement if self.cost.neighbours == "replace" else removal
        return self.source.rows_per_unit * (row.l1 if self.filter.kind == "laplace" else row.l2)

    def release(
        self,
        values: Sequence[Any],
        errors: Callable[[float], Sequence[Any]],
        *,
        inner: "pd.Index[Any] | None" = None,
        linear: Sequence[tuple[Noisy, float]] = (),
        mechanism: str = "",
        error_unit: str = "",
        limits: Callable[[float], Sequence[Floats]] | None = None,
    ) -> Release[Statistic]:
        """Labels results, given for each column as an array by group and then by `inner`.

        Where they are noisy totals times a factor, `linear` has those for each column.
        """
        columns = pd.Index(self.columns, name="column") if self.many else None
        index = _product([each for each in (self.groups.keys, columns, inner) if each is not None])
        shape = np.shape(values[0])

        def label(by_column: Sequence[Any]) -> Any:
            flat = np.stack([np.broadcast_to(each, shape) for each in by_column], axis=1).ravel()
            return flat.item() if index is None else pd.Series(flat, index=index)

        def label_briefly(by_column: list[float]) -> Any:
            return label(by_column) if len(set(by_column)) > 1 else next(iter(by_column), None)

        def bound(miss: float) -> Any:
            pairs = zip(values, errors(miss), strict=True)
            return label([np.nan if np.isnan(value).any() else error for value, error in pairs])

        release = self.finish(
            label(values),
            mechanism=mechanism,
            bound=bound,
            sensitivity=label_briefly([noisy.sensitivity * factor for noisy, factor in linear]),
            scale=label_briefly([noisy.noise.scale * factor for noisy, factor in linear]),
            error_unit=error_unit,
        )
        if limits is None:
            return release
        return replace(
            release, _limits=lambda miss: tuple(map(label, zip(*limits(miss), strict=True)))
        )

    def finish(self, value: Value, *, mechanism: str = "", **accuracy: Any) -> Release[Value]:
        """The release of a value, with the notes so far and the sites that it covers."""
        kind, names = mechanism or self.filter.kind, getattr(self.source.sites, "site_names", ())
        covered, notes = tuple(names[site] for site in self.covered if names), self.notes
        if covered and len(covered) < len(names):
            may_name = getattr(self.source.sites, "names_are_public", True)
            others = ", ".join(covered) if may_name else "the others"
            notes = [*notes, f"Some sites dropped out. This covers only {others}."]
        release = self.cost.release(value, mechanism=kind, notes=tuple(notes), **accuracy)
        return replace(release, sites=covered)

    def _describe(self, name: str) -> str:
        keys = self._unknown_keys or [axis.column for axis in self.groups.axes]
        filters = [f"{a.column} is {' or '.join(map(str, a.values))}" for a in self.where]
        parts = {
            "of": ", ".join(self.columns),
            "by": ", ".join(keys),
            "where": " and ".join(filters),
        }
        return name + "".join(f" {word} {text:.500}" for word, text in parts.items() if text)


def over(amounts: Floats | float, totals: Floats) -> Floats:
    """An error in a total as one in a ratio. A noisy divisor below 1 gives no bound."""
    return np.where(totals >= 1, amounts / np.maximum(totals, 1), np.inf)


def _product(indexes: Sequence["pd.Index[Any]"]) -> "pd.Index[Any] | None":
    if len(indexes) < 2:
        return next(iter(indexes), None)
    places = np.indices([len(index) for index in indexes]).reshape(len(indexes), -1)
    levels = [
        index.get_level_values(level)[place]
        for index, place in zip(indexes, places, strict=True)
        for level in range(index.nlevels)
    ]
    return flattened(pd.MultiIndex.from_arrays(levels))
