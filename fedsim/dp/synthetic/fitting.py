"""Fitting a generator: fix the cost, book it, and only then measure the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedsim.dp.cells import RawTable
from fedsim.dp.discovery import NoisyCounts, TableCounts, find_kinds
from fedsim.dp.events import Event, Gaussian, checked_count
from fedsim.dp.mechanisms.arguments import checked_stream
from fedsim.dp.mechanisms.release import checked_budget
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.queries.rows import Selection
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Schema, SchemaLike
from fedsim.dp.synthetic.columns.declared import (
    PublicColumn,
    cells_of_table,
    conform,
    declare,
    public_kinds,
)
from fedsim.dp.synthetic.columns.discovery import ROWS_SHARE, learn_domain
from fedsim.dp.synthetic.generator import Generator, GeneratorCard, GeneratorPrivacy
from fedsim.dp.synthetic.methods.aim import fit_aim
from fedsim.dp.synthetic.methods.base import FitTask, JointModel, Progress
from fedsim.dp.synthetic.methods.copula import fit_copula
from fedsim.dp.synthetic.methods.mst import fit_independent, fit_mst
from fedsim.dp.synthetic.pricing import SynthesisPrice, price
from fedsim.dp.synthetic.settings import (
    AIM,
    DEFAULT_DELTA,
    MST,
    TVAE,
    Copula,
    Method,
    Neural,
    method_of,
)
from fedsim.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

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
    """Fits a generator that is (epsilon, delta)-DP for adding or removing one row.

    Public, and so free, are the columns' names, the `schema`, and any dtype that only a user can
    have chosen, such as Int16. Everything else is learned within `epsilon` and `delta`.

    Args:
        table: The real rows, one for each person.
        epsilon: The whole cost. `math.inf` gives the plain, unprotected method.
        delta: The chance that the bound by epsilon fails. Do not derive it from the row count.
        method: A key of `METHODS`, or its settings, such as `AIM(target="readmitted")`.
        schema: Public bounds, categories, kinds and missing codes: by column, or as a TOML file.
        public_rows: The number of rows, if that is public.
        public_dtypes: Declares every dtype public, so that the output has them all. That is untrue
            of those that pandas inferred: one person's blank turns integers into floats.
        budget: Charged in full, once the table has been read and before anything is released.
        stream: Makes the noise repeatable, and so not private.
        progress: Called with what is being done, and the fraction that is finished.

    Returns:
        The generator. It, and any number of its rows, may be published.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp import synthetic
        >>> table = pd.DataFrame({"ward": ["A", "B"] * 500})
        >>> generator = synthetic.fit(table, epsilon=1, schema={"ward": {"categories": ["A", "B"]}})
        >>> generator.sample(100).shape
        (100, 1)
        >>> print(generator.privacy)
        epsilon 1, delta 1e-09, for one row
    """
    schema = Schema.of(schema)
    ready = prepare(
        cells_of_table(table, schema),
        epsilon=epsilon,
        delta=delta,
        method=method,
        schema=schema,
        public_rows=public_rows,
        public_dtypes=public_dtypes,
        budget=budget,
        stream=stream,
    )
    return ready.fit_table(progress)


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

    def fit_table(self, progress: Progress | None) -> Generator:
        """Charges the budget, and fits on the one table."""
        privacy = self.cost.privacy(reproducible=self.reproducible)
        self.cost.charge(self.budget, f"synthetic data by {self.settings.name}")
        counts = TableCounts(self.table, self.filter, self.stream)
        return self.fit(counts, privacy, progress=progress, train=self._train)

    def fit(
        self,
        counts: NoisyCounts,
        privacy: GeneratorPrivacy,
        *,
        progress: Progress | None = None,
        train: Callable[[FitTask, Neural], JointModel] | None = None,
    ) -> Generator:
        """The one way to a generator, on a table or across sites. The cost must have been booked.

        It reads rows through `counts` alone, except that a neural method runs DP-SGD in `train`.
        """
        settings, progress = self.settings, progress or (lambda stage, done: None)
        progress("Learning the columns", 0.0)
        domain, one_way, notes = learn_domain(
            counts, self.columns, rows=self.rows, histogram_share=settings.histogram_share
        )
        task = FitTask(
            counts, domain, one_way, np.random.default_rng(self.stream.words(2)), progress
        )
        model: JointModel
        match settings:
            case AIM():
                model = fit_aim(task, settings)
            case MST():
                model = fit_mst(task)
            case Copula():
                model = fit_copula(task)
            case Neural():
                assert train is not None
                model = train(task, settings)
            case _:
                model = fit_independent(task)
        card = GeneratorCard(method=settings, privacy=privacy, domain=domain, notes=notes)
        return Generator(card, model)

    def _train(self, task: FitTask, settings: Neural) -> JointModel:
        from fedsim.dp.synthetic.methods import ctgan, neural, tvae  # torch is slow to import

        plan, rate = self.cost.steps(settings, rows=task.domain.rows)
        training = neural.TrainingRows(task.domain.encode(self.table), plan, rate, self.stream)
        fit_network = tvae.fit_tvae if isinstance(settings, TVAE) else ctgan.fit_ctgan
        return fit_network(task, settings, training)


def prepare(
    raw: RawTable,
    *,
    epsilon: float,
    delta: float,
    method: str | Method,
    schema: Schema,
    public_rows: int | None = None,
    public_dtypes: bool = False,
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
    kept: Selection = slice(None),
    across_sites: bool = False,
) -> PreparedFit:
    """Checks the arguments of `fit`, finds the kinds that are in doubt, and reads the `kept` rows.

    The budget must have room, but is not yet charged, so a table that cannot be read costs nothing.
    """
    settings, budget = method_of(method), checked_budget(budget)
    reproducible, stream = stream is not None, checked_stream(stream)
    public = public_kinds(raw, schema, public_dtypes=public_dtypes)
    for name in settings.columns:
        if name not in public:
            raise InputError(f"There is no column {name!r}.{suggest(name, public)}")
    if public_rows is not None and not checked_count("public_rows", public_rows):
        raise InputError("public_rows must be at least 1.")
    kinds = {name: kind for name, kind in public.items() if kind}
    doubtful = [name for name in public if name not in kinds]
    known = declare(raw, schema, kinds, public_dtypes=public_dtypes)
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
            exact = np.array([[np.ones(len(raw), np.int64)[kept].sum()]])
            rows = allowed.perturb(exact, share=ROWS_SHARE, stream=stream)
        rough = rows if isinstance(rows, int) else max(rows.values.item(), 1.0)
        most = np.clip(len(doubtful) * allowed.share_for(rough / 15), *_KINDS_SHARES)
        kinds |= find_kinds(
            raw, doubtful, allowed, stream, counted=kept, rows=rough, most_share=most
        )
        used = (Gaussian(noise_multiplier=allowed.noise_multiplier(1 - allowed.left)),)
    columns = declare(raw, schema, {n: kinds[n] for n in public}, public_dtypes=public_dtypes)
    return PreparedFit(
        settings=settings,
        cost=cost,
        budget=budget,
        columns=columns,
        table=conform(raw, columns, kept),
        rows=rows,
        filter=allowed,
        kinds_cost=used,
        stream=stream,
        reproducible=reproducible,
    )
