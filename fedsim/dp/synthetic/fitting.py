"""Fitting a generator: fix the cost, book it, and only then measure the rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedsim.dp.discovery import NoisyCounts, TableCounts, find_kinds
from fedsim.dp.events import Event, Gaussian, checked_count
from fedsim.dp.mechanisms.arguments import checked_stream
from fedsim.dp.mechanisms.release import checked_budget
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Column, Schema, read_schema
from fedsim.dp.synthetic.columns.declared import (
    PublicColumn,
    RealRows,
    conform,
    declare,
    public_kinds,
)
from fedsim.dp.synthetic.columns.discovery import ROWS_SHARE, learn_domain
from fedsim.dp.synthetic.generator import Generator, GeneratorCard
from fedsim.dp.synthetic.methods.aim import fit_aim
from fedsim.dp.synthetic.methods.base import FitTask, JointModel, Progress
from fedsim.dp.synthetic.methods.copula import fit_copula
from fedsim.dp.synthetic.methods.mst import fit_independent, fit_mst
from fedsim.dp.synthetic.pricing import SynthesisPrice, price
from fedsim.dp.synthetic.settings import (
    AIM,
    CTGAN,
    DEFAULT_DELTA,
    MST,
    TVAE,
    Copula,
    Method,
    method_of,
)
from fedsim.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

SchemaLike = Schema | Mapping[str, Column | Mapping[str, Any]] | str | Path | None

_KINDS_SHARES = (0.04, 0.25)  # the most that kinds take: of an ample budget, and of a scant one


def fit(
    table: pd.DataFrame,
    *,
    epsilon: float,
    delta: float = DEFAULT_DELTA,
    method: str | Method = "aim",
    schema: SchemaLike = None,
    public_rows: int | None = None,
    public_dtypes: bool = False,
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
    progress: Progress | None = None,
) -> Generator:
    """A generator that is (epsilon, delta)-DP for adding or removing one row.

    Public, and so free: the columns' names, the `schema` (a mapping or a file), the row count if
    `public_rows` declares it, and any dtype that only a user can have chosen, such as Int16.
    Everything else is learned within `epsilon` and `delta`, which are charged to `budget` in full
    beforehand. `epsilon=math.inf` gives the plain, unprotected `method`.

    `public_dtypes` declares every dtype public, so that the output has them all. That is untrue
    of those that pandas inferred: one person's blank turns a column of integers into floats.
    `stream` makes the noise repeatable, and so not private. `progress` is told of each stage.
    """
    schema = schema_of(schema)
    ready = prepare(
        RealRows.of(table, schema),
        epsilon=epsilon,
        delta=delta,
        method=method,
        schema=schema,
        public_rows=public_rows,
        public_dtypes=public_dtypes,
        budget=budget,
        stream=stream,
    )
    return fit_prepared(ready, progress=progress)


@dataclass(frozen=True, kw_only=True)
class PreparedFit:
    """A fit that has its price and its columns' kinds, and has charged and released nothing.

    `rows` is the public number of rows or a noisy one, if there is either yet. `kinds_cost` is the
    part of the price that has been used.
    """

    settings: Method
    cost: SynthesisPrice
    budget: "Spendable | None"
    columns: list[PublicColumn]
    table: pd.DataFrame
    rows: int | Answer | None
    filter: PrivacyFilter
    kinds_cost: tuple[Event, ...]
    stream: SecretStream
    reproducible: bool


def prepare(
    real: RealRows,
    *,
    epsilon: float,
    delta: float,
    method: str | Method,
    schema: Schema,
    public_rows: int | None,
    public_dtypes: bool,
    budget: "Spendable | None",
    stream: SecretStream | None,
    across_sites: bool = False,
) -> PreparedFit:
    """Checks the arguments of `fit`, finds the kinds that are in doubt, and reads the cells.

    The budget must have room, but is not yet charged, so a table that cannot be read costs nothing.
    """
    settings, budget = method_of(method), checked_budget(budget)
    reproducible, stream = stream is not None, checked_stream(stream)
    public = public_kinds(real, schema, public_dtypes=public_dtypes)
    for name in settings.columns:
        if name not in public:
            raise InputError(f"There is no column {name!r}.{suggest(name, public)}")
    if public_rows is not None and not checked_count("public_rows", public_rows):
        raise InputError("public_rows must be at least 1.")
    kinds = {name: kind for name, kind in public.items() if kind}
    doubtful = [name for name in public if name not in kinds]
    known = declare(real, schema, kinds, public_dtypes=public_dtypes)
    # A zCDP budget has no place for the thresholds' delta; values are then spelt out instead.
    thresholds = not across_sites and (budget is None or budget.remaining.rho is None)
    thresholds &= bool(doubtful) or any(column.needs_discovery for column in known)
    cost = price(settings, epsilon=epsilon, delta=delta, thresholds=thresholds)
    cost.charge(budget, f"synthetic data by {settings.name}", dry_run=True)
    allowed = PrivacyFilter(rho=cost.rho, threshold_delta=cost.threshold_delta)

    rows: int | Answer | None = None if public_rows is None else int(public_rows)
    used: tuple[Event, ...] = ()
    if doubtful:
        if rows is None:
            exact = np.array([[np.ones(len(real.raw), np.int64)[real.kept].sum()]])
            rows = allowed.perturb(exact, share=ROWS_SHARE, stream=stream)
        rough = rows if isinstance(rows, int) else max(rows.values.item(), 1.0)
        most = np.clip(len(doubtful) * allowed.share_for(rough / 15), *_KINDS_SHARES)
        kinds |= find_kinds(
            real.raw, doubtful, allowed, stream, counted=real.kept, rows=rough, most_share=most
        )
        used = (Gaussian(noise_multiplier=allowed.noise_multiplier(1 - allowed.left)),)
    columns = declare(real, schema, {n: kinds[n] for n in public}, public_dtypes=public_dtypes)
    return PreparedFit(
        settings=settings,
        cost=cost,
        budget=budget,
        columns=columns,
        table=conform(real, columns),
        rows=rows,
        filter=allowed,
        kinds_cost=used,
        stream=stream,
        reproducible=reproducible,
    )


def fit_prepared(ready: PreparedFit, *, progress: Progress | None) -> Generator:
    """Charges the budget, and fits on one table."""
    settings, cost = ready.settings, ready.cost
    privacy = cost.privacy(reproducible=ready.reproducible)
    cost.charge(ready.budget, f"synthetic data by {settings.name}")
    task = begin(TableCounts(ready.table, ready.filter, ready.stream), ready, progress)
    if isinstance(settings, TVAE | CTGAN):
        model = _train(task, settings, ready.table, cost, ready.stream)
    else:
        model = fit_marginals(task, settings)
    card = GeneratorCard(method=settings, privacy=privacy, domain=task.domain, notes=task.notes)
    return Generator(card, model)


def schema_of(schema: SchemaLike) -> Schema:
    if isinstance(schema, str | Path):
        return read_schema(Path(schema))
    return schema if isinstance(schema, Schema) else Schema.of(schema or {})


def begin(counts: NoisyCounts, ready: PreparedFit, progress: Progress | None) -> FitTask:
    """Learns the domain and measures each column, on one table or across sites."""
    progress = progress or (lambda stage, done: None)
    progress("Learning the columns", 0.0)
    share = ready.settings.histogram_share
    learned = learn_domain(counts, ready.columns, rows=ready.rows, histogram_share=share)
    rng = np.random.default_rng(ready.stream.words(2))
    return FitTask(counts, learned.domain, learned.one_way, learned.notes, rng, progress)


def fit_marginals(task: FitTask, settings: Method) -> JointModel:
    """The joint model of any method that reads rows through noisy counts alone."""
    match settings:
        case AIM():
            return fit_aim(task, settings)
        case MST():
            return fit_mst(task)
        case Copula():
            return fit_copula(task)
        case _:
            return fit_independent(task)


def _train(
    task: FitTask,
    settings: TVAE | CTGAN,
    rows: pd.DataFrame,
    cost: SynthesisPrice,
    stream: SecretStream,
) -> JointModel:
    from fedsim.dp.synthetic.methods import ctgan, neural, tvae

    plan = cost.training or settings.plain_plan(task.domain.rows)
    training = neural.TrainingRows(task.domain.encode(rows), plan, stream)
    if isinstance(settings, TVAE):
        return tvae.fit_tvae(task, settings, training)
    return ctgan.fit_ctgan(task, settings, training)
