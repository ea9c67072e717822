"""A scenario's [[analysis]] tables: statistics that share one guarantee."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from pydantic import ConfigDict, Field, model_validator

from fedsim.computations.questions import STATISTICS, Question
from fedsim.computations.regressions import REGRESSIONS, ask_regression, columns_in
from fedsim.core import Aggregator, Computation, PrivacyTarget, PublicMetadata, Stage
from fedsim.dp import accounting
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.queries import Answer, Measurement
from fedsim.dp.queries.sums import TABLE_QUERIES
from fedsim.dp.schema import Schema
from fedsim.dp.statistics.regression import REGRESSION_QUERIES
from fedsim.errors import InputError, suggest
from fedsim.settings import Settings

MOST_ANALYSES = 500
_MOST_SUMS = 1000  # of one statistic
_KINDS = {function.__name__: name for name, function in STATISTICS.items()}
_QUERIES = (*TABLE_QUERIES, *REGRESSION_QUERIES)
_SET_BY_THE_RUN = ("epsilon", "delta", "budget", "neighbours", "stream")

Answers = dict[str, Release[Any]]


class Analysis(Settings):
    """One statistic. Its other keys are the arguments of the function in `fedsim.dp`."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^\w[\w .-]{0,79}$")
    kind: str
    share: float = Field(default=1.0, gt=0, lt=math.inf)
    column: str | tuple[str, ...] = ()
    by: str | tuple[str, ...] | dict[str, tuple[Any, ...]] = ()
    where: dict[str, Any] = Field(default_factory=dict)

    def question(self) -> Question:
        arguments = dict(self.model_extra or {})
        if (statistic := _KINDS.get(self.kind.replace("-", "_"))) is None:
            kinds = [*_KINDS, *REGRESSIONS]
            hint = suggest(self.kind, kinds) or f" There are: {', '.join(kinds)}."
            raise InputError(f"There is no kind {self.kind!r}.{hint}")
        return Question(
            statistic=statistic,
            columns=_listed(self.column),
            by=self.by if isinstance(self.by, dict) else dict.fromkeys(_listed(self.by)),
            where={name: _listed(values) for name, values in self.where.items()},
            arguments=arguments,
        )

    def ask(
        self, sites: Any, metadata: PublicMetadata, *, epsilon: float, delta: float
    ) -> Release[Any]:
        given = self.model_dump(exclude={"name", "kind", "share"}, exclude_defaults=True)
        for key in given.keys() & set(_SET_BY_THE_RUN):
            raise InputError(f"{key} is the whole run's, in [privacy]. Give each a share instead.")
        terms, header = {"epsilon": epsilon, "delta": delta}, list(metadata.layout.table_columns)
        schema = Schema(columns=metadata.layout.table_declarations())
        if (kind := self.kind.replace("-", "_")) in REGRESSIONS:
            return ask_regression(kind, sites, header, {**given, **terms, "schema": schema})
        return self.question().with_terms(**terms).ask(sites, header, schema, None)


class Analyses(Computation[Answers]):
    """Each analysis is a stage, and all are checked when they are planned."""

    analysis: tuple[Analysis, ...] = Field(max_length=MOST_ANALYSES)

    @model_validator(mode="after")
    def _refuse_twins(self) -> Self:
        for name, count in Counter(each.name.casefold() for each in self.analysis).items():
            if count > 1:
                raise ValueError(f"two analyses are named {name!r}, and would write one file.")
        return self

    def columns(self) -> Sequence[str]:
        named = ((*_listed(each.column), *_listed(each.by), *each.where) for each in self.analysis)
        modelled = (columns_in(each.model_extra or {}) for each in self.analysis)
        return [name for names in (*named, *modelled) for name in names]

    def plan(self, metadata: PublicMetadata, privacy: PrivacyTarget) -> tuple[Stage, ...]:
        if privacy.epsilon == math.inf:
            raise InputError("Analyses need a finite privacy.epsilon.")
        whole, stages = math.fsum(each.share for each in self.analysis), []
        for number, each in enumerate(self.analysis):
            cost = privacy.cost(each.share / whole)
            stages.append(Stage(f"analysis{number}", _QUERIES, cost, _MOST_SUMS))
            try:
                with suppress(_AskedError):
                    epsilon = _epsilon_of(stages[-1], privacy.delta)
                    each.ask(_NoSites(metadata), metadata, epsilon=epsilon, delta=privacy.delta)
            except (InputError, TypeError) as error:
                problem = re.sub(r"--(?=[a-z])", "", str(error))  # a key here, not an option
                raise InputError(f"Analysis {each.name!r}: {problem}") from None
        return tuple(stages)

    def run(self, aggregator: Aggregator) -> Answers:
        delta, metadata = aggregator.plan.delta, aggregator.metadata
        return {
            each.name: each.ask(
                aggregator.noisy_sum(stage.name),
                metadata,
                epsilon=_epsilon_of(stage, delta),
                delta=delta,
            )
            for each, stage in zip(self.analysis, aggregator.plan.stages, strict=True)
        }

    def tables(self, value: Answers) -> Mapping[str, pd.DataFrame]:
        return {name: _table(release) for name, release in value.items()}

    def notes(self, value: Answers) -> Sequence[str]:
        units = {name: each.error_unit for name, each in value.items() if each.error_unit}
        return [
            "Each lower and upper is a 95% bound on the noise alone, and not on sampling error, "
            "unless its table has a standard_error, which covers both.",
            *(f"{name}: its error is in {unit}." for name, unit in units.items()),
            *(f"{name}: {note}" for name, each in value.items() for note in each.notes),
        ]


class _AskedError(Exception):
    pass


@dataclass(frozen=True)
class _NoSites:
    """Stops a statistic at its first sum, by when it has checked all its arguments."""

    metadata: PublicMetadata
    noise_factor = 1.0

    @property
    def columns(self) -> list[str]:
        return list(self.metadata.layout.table_columns)

    def holds_words(self, column: str) -> bool:
        return self.metadata.layout.table_columns.get(column) == "text"

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        raise _AskedError


def _epsilon_of(stage: Stage, delta: float) -> float:
    """Just under the stage's own, so that a statistic's rounding cannot take it past that."""
    return accounting.epsilon(stage.cost, delta=delta) * (1 - 1e-6)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | dict) else [value]


def _table(release: Release[Any]) -> pd.DataFrame:
    """An error that is not in the value's units, such as a quantile's, gives no interval."""
    value, error = release.value, release.error
    if isinstance(value, pd.DataFrame):
        return value.reset_index()
    table = pd.DataFrame({"estimate": value if isinstance(value, pd.Series) else [value]})
    if release.error_unit:
        table = table.assign(lower=math.nan, upper=math.nan, error=error)
    else:
        table = table.assign(lower=table["estimate"] - error, upper=table["estimate"] + error)
    return table.reset_index(drop=not isinstance(value, pd.Series), allow_duplicates=True)
