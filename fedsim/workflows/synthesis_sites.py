"""One generator from many sites' rows, which are never pooled.

The coordinator's side of every method sees only masked, noised sums, which each site books in its
ledger before it answers. Only the kinds of undeclared columns are found from all the rows at once.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from fedsim.clients.messages import TRAIN
from fedsim.data.loading import by_site_name
from fedsim.data.site_tables import SiteAssignment
from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.events import sized_for
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Schema, SchemaLike
from fedsim.dp.synthetic.columns.declared import cells_of_table
from fedsim.dp.synthetic.fitting import PreparedFit, prepare
from fedsim.dp.synthetic.generator import Generator
from fedsim.dp.synthetic.methods.base import FitTask, JointModel, Progress
from fedsim.dp.synthetic.pricing import SynthesisPrice
from fedsim.dp.synthetic.settings import CTGAN, DEFAULT_DELTA, TVAE, Method, Neural
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.aggregation import NoiseMode
from fedsim.settings import parse
from fedsim.workflows.federate import SiteTerms, federated_sum

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

_MOST_LOCAL_STEPS = 10


def fit_across_sites(
    sites: Sequence[pd.DataFrame] | Mapping[str, pd.DataFrame],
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

    Args:
        sites: Each site's rows, in a list or by name. All have the same columns.
        epsilon, delta, schema, public_dtypes, budget, progress: As for `fit`.
        method: As for `fit`, but CTGAN is refused. A TVAE weights the sites by their sizes, so its
            guarantee is for swapping a row for a blank, and not for adding or removing one.
        noise: "local" trusts no one. "shared" is far less noise, and rests on the masks. "central"
            trusts the server.
        colluders: How many sites may side with the server under shared noise.
        threshold: How many sites must finish a masked sum. By default, two thirds.
        engine: Where the simulated sites run.
        ledger: A file that keeps each site's record of all that it released.
        seed: Fixes public choices, such as a network's first weights.
        reproducible: Takes the noise from `seed` too, so that the result is not private.

    Returns:
        The generator, which holds no site's name and no exact count.

    Example:
        >>> import pandas as pd
        >>> import fedsim
        >>> north, south = (pd.DataFrame({"ward": [ward] * 500}) for ward in "AB")
        >>> schema = {"ward": {"categories": ["A", "B"]}}
        >>> generator = fedsim.fit_across_sites([north, south], epsilon=1, schema=schema)
        >>> sorted(set(generator.sample().ward))
        ['A', 'B']
    """
    named = {} if isinstance(sites, pd.DataFrame) else by_site_name(sites)
    schema = Schema.of(schema)
    if not named or not all(isinstance(t, pd.DataFrame) and len(t) for t in named.values()):
        raise InputError("Give a list or mapping of DataFrames, one for each site, none empty.")
    (first, expected), *_ = named.items()
    for name, table in named.items():
        for column in table.columns.symmetric_difference(expected.columns):
            raise InputError(f"Only one of {first} and {name} has the column {column!r}.")
    ready = prepare(
        cells_of_table(pd.concat(named.values(), ignore_index=True), schema),
        epsilon=epsilon,
        delta=delta,
        method=method,
        schema=schema,
        public_dtypes=public_dtypes,
        budget=budget,
        stream=SecretStream.from_seed(seed, "synthesis") if reproducible else None,
        across_sites=True,
    )
    owners = np.repeat(np.arange(len(named)), list(map(len, named.values())))
    terms: dict[str, object] = {"noise": noise, "colluders": colluders, "threshold": threshold}
    terms |= {"engine": engine, "ledger": ledger}
    return fit_at_sites(ready, SiteAssignment(tuple(named), owners), terms, seed, progress)


def fit_at_sites(
    ready: PreparedFit,
    sites: SiteAssignment,
    given: Mapping[str, object],
    seed: int,
    progress: Progress | None,
) -> Generator:
    """Opens the sites of the prepared rows on the `SiteTerms` given, charges, and fits."""
    if isinstance(ready.settings, CTGAN):
        raise InputError("CTGAN runs on one table only. Across sites use aim, mst or tvae.")
    seeded = {"reproducible_seed": seed if ready.reproducible else None}
    terms, central = parse(SiteTerms, {**given, **seeded}, source="sites"), bool(ready.kinds_cost)
    with ExitStack() as stack:
        # A run weights its sites by their exact numbers of rows. No other method reads those.
        trains = isinstance(ready.settings, TVAE)
        sums = stack.enter_context(federated_sum(ready.table, sites, terms, reads_sizes=trains))
        cost = replace(ready.cost, neighbours=sums.neighbours)

        def train(task: FitTask, settings: Neural) -> JointModel:
            # The run keeps its ledgers in memory, so its whole plan goes in the sites' first.
            sums.book((cost.training.event(),) if cost.training else cost.events, TRAIN)
            stack.close()  # the run needs the engine's workers
            return _train_tvae(task, settings, ready.table, sites, cost, terms, seed)

        privacy = cost.privacy(
            reproducible=ready.reproducible, noise=terms.noise, central_kinds=central
        )
        cost.charge(ready.budget, f"synthetic data by {ready.settings.name}, across sites")
        if central:
            sums.book(ready.kinds_cost)
        counts = NoisyCounts(sums, ready.filter, sites=len(sites.names))
        return ready.fit(counts, privacy, progress=progress, train=train)


def _train_tvae(
    task: FitTask,
    settings: Neural,
    table: pd.DataFrame,
    sites: SiteAssignment,
    cost: SynthesisPrice,
    agreed: SiteTerms,
    seed: int,
) -> JointModel:
    """An ordinary federated run, whose model is the autoencoder. Only its decoder is kept."""
    from fedsim.dp.synthetic.methods.neural import cell_shares, export, own_loss
    from fedsim.dp.synthetic.methods.tvae import Autoencoder
    from fedsim.workflows.preparation import prepare as prepare_study
    from fedsim.workflows.run import assemble
    from fedsim.workflows.study import execute

    domain = task.domain
    plan, rate = cost.steps(settings, rows=domain.rows)
    # Under shared or central noise a round is one step over all sites.
    most = _MOST_LOCAL_STEPS if agreed.noise == "local" else 1
    local_steps = max(steps for steps in range(1, most + 1) if plan.steps % steps == 0)
    rounds = plan.steps // local_steps
    shape: dict[str, Any] = {"hidden": settings.hidden, "latent": settings.latent}
    terms: dict[str, Any] = {
        "seed": seed,
        "engine.name": agreed.engine,
        "secure_aggregation.threshold": agreed.threshold,
        "privacy.noise": agreed.noise,
        "privacy.colluders": agreed.colluders,
        "rounds": rounds,
        "data.task": "regression",
        "data.columns": {"y": {"bounds": [0, 1]}},  # it only marks blanks, so needs no measuring
        "data.test_fraction": 0.0,
        "model.factory": partial(Autoencoder, domain.sizes, cell_shares(domain).tolist(), **shape),
        "training.loss": own_loss,
        "training.sampling_rate": plan.sampling_rate,
        "training.local_steps": local_steps,
        "training.optimizer": "adam",
        "training.learning_rate": rate,
        "training.decay": "linear",
        "privacy.delta": cost.delta,
    }
    if cost.training:
        terms |= {"privacy.noise_multiplier": plan.noise_multiplier}
        terms |= {"privacy.clip_norm": plan.clip_norm}
    else:
        terms["privacy.epsilon"] = math.inf
    cells = domain.encode(table).T  # each row by itself, as its site would
    places = {name: np.flatnonzero(sites.owners == site) for site, name in enumerate(sites.names)}
    is_blank = np.zeros(len(cells)) if sites.blanks is None else sites.blanks.astype(float)
    own = {name: (cells[rows], is_blank[rows]) for name, rows in places.items() if len(rows)}
    reproducible = agreed.reproducible_seed is not None
    study = prepare_study(*assemble(None, data=own, overrides=terms), reproducible=reproducible)
    dealt = study.population.train  # the plan has counted the blanks, which must add nothing
    filled = replace(study.population, train=dealt.take(np.flatnonzero(dealt.targets == 0)))
    study = replace(study, population=filled)
    planned = {study.plan.planned_events(site) for site in study.plan.metadata.trainers}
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
