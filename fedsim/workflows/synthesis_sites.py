"""One generator from many sites' rows, which are never pooled.

The coordinator's side of every method sees only masked, noised sums, which each site books in its
ledger before it answers. Only the kinds of undeclared columns are found from all the rows at once.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import TRAIN
from fedsim.data.site_tables import SiteTables
from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.events import sized_for
from fedsim.dp.randomness import SecretStream
from fedsim.dp.synthetic.columns.declared import RealRows
from fedsim.dp.synthetic.fitting import (
    PreparedFit,
    SchemaLike,
    begin,
    fit_marginals,
    prepare,
    schema_of,
)
from fedsim.dp.synthetic.generator import Generator, GeneratorCard
from fedsim.dp.synthetic.methods.base import FitTask, JointModel, Progress
from fedsim.dp.synthetic.pricing import SynthesisPrice
from fedsim.dp.synthetic.settings import CTGAN, DEFAULT_DELTA, TVAE, Method
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.aggregation import NoiseMode
from fedsim.workflows.federate import federated_sum, neighbours_of

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

Sites = Sequence[pd.DataFrame] | Mapping[str, pd.DataFrame]

_MOST_LOCAL_STEPS = 10


def fit_across_sites(
    sites: Sites,
    *,
    epsilon: float,
    delta: float = DEFAULT_DELTA,
    method: str | Method = "aim",
    schema: SchemaLike = None,
    public_dtypes: bool = False,
    noise: NoiseMode = "local",
    colluders: int = 1,
    threshold: int | None = None,
    engine: Literal["ray", "local"] = "local",
    ledger: Path | None = None,
    budget: "Spendable | None" = None,
    seed: int = 0,
    reproducible: bool = False,
    progress: Progress | None = None,
) -> Generator:
    """As `fedsim.dp.synthetic.fit`, with (epsilon, delta) holding for one row at any site.

    With `local` noise each site's guarantee rests on no one else. `shared` noise is far less, and
    rests on the masks, with at most `colluders` sites siding with the server. `central` noise
    trusts the server. `ledger` keeps on disk each site's record of all that it released.
    """
    tables, schema = _stacked(sites), schema_of(schema)
    ready = prepare(
        RealRows.of(tables.table, schema),
        epsilon=epsilon,
        delta=delta,
        method=method,
        schema=schema,
        public_rows=None,
        public_dtypes=public_dtypes,
        budget=budget,
        stream=SecretStream.from_seed(seed, "synthesis") if reproducible else None,
        across_sites=True,
    )
    return fit_at_sites(
        ready,
        replace(tables, table=ready.table),
        noise=noise,
        colluders=colluders,
        threshold=threshold,
        engine=engine,
        ledger=ledger,
        seed=seed,
        progress=progress,
    )


def fit_at_sites(
    ready: PreparedFit,
    tables: SiteTables,
    *,
    noise: NoiseMode = "local",
    colluders: int = 1,
    threshold: int | None = None,
    engine: Literal["ray", "local"] = "local",
    ledger: Path | None = None,
    seed: int,
    progress: Progress | None,
) -> Generator:
    """Opens the sites, whose `tables` hold the prepared rows, charges the budget, and fits."""
    settings, reproducible = ready.settings, ready.reproducible
    if isinstance(settings, CTGAN):
        raise InputError("CTGAN runs on one table only. Across sites use aim, mst or tvae.")
    # A run weights its sites by their exact numbers of rows. No other method reads those.
    trains = isinstance(settings, TVAE)
    cost = replace(ready.cost, neighbours="blank" if trains else neighbours_of(tables, noise))
    central = bool(ready.kinds_cost)
    privacy = cost.privacy(reproducible=reproducible, noise=noise, central_kinds=central)
    with federated_sum(
        tables,
        noise=noise,
        colluders=colluders,
        threshold=threshold,
        engine=engine,
        ledger=ledger,
        neighbours=cost.neighbours,
        reproducible_seed=seed if reproducible else None,
    ) as noisy_sum:
        cost.charge(ready.budget, f"synthetic data by {settings.name}, across sites")
        if central:
            noisy_sum.book(ready.kinds_cost)
        task = begin(NoisyCounts(noisy_sum, ready.filter, sites=len(tables.names)), ready, progress)
        model = None if isinstance(settings, TVAE) else fit_marginals(task, settings)
    if isinstance(settings, TVAE):
        terms = {
            "privacy.noise": noise,
            "privacy.colluders": colluders,
            "engine.name": engine,
            "secure_aggregation.threshold": threshold,
            "seed": seed,
        }
        if ledger is not None:
            _book_training(ledger, tables.names, cost)
        model = _train_tvae(task, settings, tables, cost, terms, reproducible=reproducible)
    assert model is not None
    card = GeneratorCard(method=settings, privacy=privacy, domain=task.domain, notes=task.notes)
    return Generator(card, model)


def _stacked(sites: Sites) -> SiteTables:
    listed = () if isinstance(sites, pd.DataFrame | Mapping) else sites
    named = {f"site-{number}": table for number, table in enumerate(listed, 1)}
    named |= sites if isinstance(sites, Mapping) else {}
    if not named or not all(isinstance(t, pd.DataFrame) and len(t) for t in named.values()):
        raise InputError("Give a list or mapping of DataFrames, one for each site, none empty.")
    (first, expected), *_ = named.items()
    for name, table in named.items():
        for column in table.columns.symmetric_difference(expected.columns):
            raise InputError(f"Only one of {first} and {name} has the column {column!r}.")
    owners = np.repeat(np.arange(len(named)), [len(table) for table in named.values()])
    return SiteTables(tuple(map(str, named)), pd.concat(named.values(), ignore_index=True), owners)


def _book_training(ledger: Path, names: tuple[str, ...], cost: SynthesisPrice) -> None:
    """The run keeps its ledgers in memory, so its whole plan goes in the sites' file first."""
    events = (cost.training.event(),) if cost.training else cost.events
    with closing(Journal(ledger, plan=repr(names), neighbours=cost.neighbours)) as journal:
        number = journal.count(0, TRAIN) + 1
        journal.append(
            Entries([Booking(site, TRAIN, number, events) for site in range(len(names))])
        )


def _train_tvae(
    task: FitTask,
    settings: TVAE,
    tables: SiteTables,
    cost: SynthesisPrice,
    terms: dict[str, Any],
    *,
    reproducible: bool,
) -> JointModel:
    """An ordinary federated run, whose model is the autoencoder. Only its decoder is kept."""
    from fedsim.dp.synthetic.methods.neural import cell_shares, export, own_loss
    from fedsim.dp.synthetic.methods.tvae import Autoencoder
    from fedsim.workflows.preparation import prepare as prepare_study
    from fedsim.workflows.run import assemble
    from fedsim.workflows.study import execute

    domain = task.domain
    plan = cost.training or settings.plain_plan(domain.rows)
    # Under shared or central noise a round is one step over all sites.
    most = _MOST_LOCAL_STEPS if terms["privacy.noise"] == "local" else 1
    local_steps = max(steps for steps in range(1, most + 1) if plan.steps % steps == 0)
    rounds = plan.steps // local_steps
    shape: dict[str, Any] = {"hidden": settings.hidden, "latent": settings.latent}
    terms = terms | {
        "rounds": rounds,
        "data.task": "regression",
        "data.columns": {"y": {"bounds": [0, 1]}},  # a blank target, so nothing to measure
        "data.test_fraction": 0.0,
        "model.factory": partial(Autoencoder, domain.sizes, cell_shares(domain).tolist(), **shape),
        "training.loss": own_loss,
        "training.sampling_rate": plan.sampling_rate,
        "training.local_steps": local_steps,
        "training.optimizer": "adam",
        "training.learning_rate": settings.rate(private=cost.training is not None),
        "training.decay": "linear",
        "privacy.delta": cost.delta,
    }
    if cost.training:
        terms |= {"privacy.noise_multiplier": plan.noise_multiplier}
        terms |= {"privacy.clip_norm": plan.clip_norm}
    else:
        terms["privacy.epsilon"] = math.inf
    cells = pd.DataFrame(domain.encode(tables.table).T)  # each row by itself, as its site would
    own = {
        tables.names[site]: (rows.to_numpy(), np.zeros(len(rows)))
        for site, (_, rows) in zip(
            np.unique(tables.owners), cells.groupby(tables.owners), strict=True
        )
    }
    study = prepare_study(*assemble(None, data=own, overrides=terms), reproducible=reproducible)
    planned = {study.plan.planned_events(site) for site in study.plan.census.trainers}
    if cost.training and planned != {sized_for(cost.neighbours, plan.event())}:
        raise ProtocolError(f"The run would spend {planned}, but {plan.event()} was booked.")
    result = execute(
        study,
        save=False,
        on_round=lambda record: task.progress("Training across sites", record.round / rounds),
    )
    module = result.model.module
    assert isinstance(module, Autoencoder)
    return export(module.decoder, task)
