"""A scenario's [[analysis]] tables: statistics that share one guarantee."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pandas as pd
from pydantic import ConfigDict, Field, model_validator

from fedsim.computations.questions import STATISTICS, Question
from fedsim.computations.result import AnalysisRecord, budget_shares
from fedsim.core import Aggregator, Computation, PrivacyTarget, PublicMetadata, Stage
from fedsim.data.reading import find_column
from fedsim.dp import accounting
from fedsim.dp.mechanisms.release import NOISE_ONLY, Release
from fedsim.dp.queries import Answer, Measurement
from fedsim.dp.schema import Schema
from fedsim.dp.statistics.queries import STATISTIC_QUERIES
from fedsim.dp.statistics.source import listed
from fedsim.errors import InputError, suggest
from fedsim.plan.stages import StagedPlan
from fedsim.settings import Settings

MOST_ANALYSES = 500
_MOST_SUMS = 1000  # of one statistic
_KINDS = {function.__name__: name for name, function in STATISTICS.items()}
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
            hint = suggest(self.kind, _KINDS) or f" There are: {', '.join(_KINDS)}."
            raise InputError(f"There is no kind {self.kind!r}.{hint}")
        for key in arguments.keys() & set(_SET_BY_THE_RUN):
            raise InputError(f"{key} is the whole run's, in [privacy]. Give each a share instead.")
        if statistic in ("median", "quantiles"):
            arguments.setdefault("method", "brackets")  # which alone gives limits
        columns = arguments.pop("columns", ()) if statistic == "describe" else ()
        return Question(
            statistic=statistic,
            columns=[*listed(self.column), *map(str, listed(columns))],
            by=self.by if isinstance(self.by, dict) else dict.fromkeys(listed(self.by)),
            where={name: listed(values) for name, values in self.where.items()},
            arguments=arguments,
        )

    def ask(
        self, sites: Any, metadata: PublicMetadata, *, epsilon: float, delta: float
    ) -> Release[Any]:
        question = self.question().with_terms(epsilon=epsilon, delta=delta)
        return question.ask(sites, list(metadata.layout.table_columns), _schema(metadata), None)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, TypeError) as error:
            problem = re.sub(r"needs (a )?--", "needs the key ", str(error))
            problem = re.sub(r"--(?=[a-z])", "", problem)  # a key here, not an option
            raise InputError(f"Analysis {self.name!r}: {problem}") from None

    def record(self, release: Release[Any], plan: StagedPlan, share: float) -> AnalysisRecord:
        question, schema = self.question(), _schema(plan.metadata)
        arguments = self.model_dump(exclude={"name", "kind", "share"}, exclude_defaults=True)
        find = partial(find_column, header=list(plan.metadata.layout.table_columns), context="")
        if question.by:
            keys = {name: schema.column(find(name), numeric=False) for name in question.by}
            arguments["by"] = {n: question.by[n] or each.categories for n, each in keys.items()}
        clamped = [find(name) for name in question.measured if name != arguments.get("time")]
        bounds = {name: schema.column(name, numeric=True).bounds for name in clamped}
        return AnalysisRecord(
            name=self.name,
            kind=self.kind.replace("-", "_"),
            arguments=arguments,
            share=share,
            epsilon=release.epsilon,
            bounds={n: each for n, each in bounds.items() if each and "bounds" not in arguments},
            measures=tuple(release.value.index) if self.kind == "compare" else (),
            covers_sampling=question.covers_sampling,
            lacks_sites=len(release.sites) < len(plan.metadata.names),
            notes=release.notes,
        )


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
        names: list[str] = []
        for each in self.analysis:
            with each.named_in_errors():
                names += [*each.question().measured, *listed(each.by), *each.where]
        return names

    def plan(self, metadata: PublicMetadata, privacy: PrivacyTarget) -> tuple[Stage, ...]:
        if privacy.epsilon == math.inf:
            raise InputError("Analyses need a finite privacy.epsilon.")
        whole, stages = math.fsum(each.share for each in self.analysis), []
        for number, each in enumerate(self.analysis):
            cost = privacy.cost(each.share / whole)
            stages.append(Stage(f"analysis{number}", STATISTIC_QUERIES, cost, _MOST_SUMS))
            with each.named_in_errors(), suppress(_AskedError):
                epsilon = _epsilon_of(stages[-1], privacy.delta)
                each.ask(_NoSites(metadata), metadata, epsilon=epsilon, delta=privacy.delta)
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
        plain = [name for name, each in value.items() if not isinstance(each.value, pd.DataFrame)]
        units = {name: each.error_unit for name, each in value.items() if each.error_unit}
        return [
            *[f"{', '.join(plain):.300}: each lower and upper is a {NOISE_ONLY}."] * bool(plain),
            *(f"{name}: its error is in {unit}." for name, unit in units.items()),
            *(f"{name}: {note}" for name, each in value.items() for note in each.notes),
        ]

    def records(self, value: Answers, plan: StagedPlan) -> list[AnalysisRecord]:
        """What a report needs beside the tables."""
        pairs = zip(self.analysis, budget_shares(plan)[1:], strict=True)
        return [each.record(value[each.name], plan, share) for each, share in pairs]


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


def _schema(metadata: PublicMetadata) -> Schema:
    return Schema(columns=metadata.layout.table_declarations())


def _table(release: Release[Any]) -> pd.DataFrame:
    """An error that is not in the value's units, such as a tree quantile's, gives no interval."""
    value = release.value
    if isinstance(value, pd.DataFrame):
        return value.reset_index(drop=value.index.name is None)
    table = pd.DataFrame({"estimate": value if isinstance(value, pd.Series) else [value]})
    if release.error_unit:
        table = table.assign(lower=math.nan, upper=math.nan, error=release.error)
    else:
        table["lower"], table["upper"] = release.interval()
    return table.reset_index(drop=not isinstance(value, pd.Series), allow_duplicates=True)
