"""A scenario's [synthesis]: a generator fitted to the sites' noisy counts, and rows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pydantic import ConfigDict, Field

from fedsim.core import Aggregator, Computation, PrivacyTarget, PublicMetadata, Stage
from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.queries import Counts
from fedsim.dp.schema import Schema
from fedsim.dp.synthetic.columns.declared import cells_of_table
from fedsim.dp.synthetic.fitting import PreparedFit, prepare
from fedsim.dp.synthetic.generator import Generator, GeneratorPrivacy, checked_rows
from fedsim.dp.synthetic.settings import Neural, method_of
from fedsim.errors import InputError
from fedsim.settings import parse

_STAGE, _MOST_SUMS = "marginals", 100_000


class Synthetic(NamedTuple):
    generator: Generator
    table: pd.DataFrame


class Synthesis(Computation[Synthetic]):
    """Its other keys are the settings of the `method`. By default `rows` is a noisy count."""

    model_config = ConfigDict(extra="allow")

    method: str = "aim"
    rows: int | None = Field(default=None, ge=1)

    def plan(self, metadata: PublicMetadata, privacy: PrivacyTarget) -> tuple[Stage, ...]:
        ready = self._prepared(metadata, privacy.epsilon, privacy.delta)
        checked_rows(self.rows or sum(metadata.rows), len(ready.columns))
        return (Stage(_STAGE, (Counts,), privacy.cost(), _MOST_SUMS),)

    def run(self, aggregator: Aggregator) -> Synthetic:
        plan, sums, stream = aggregator.plan, aggregator.noisy_sum(_STAGE), aggregator.stream
        terms = plan.scenario.privacy
        assert terms.epsilon is not None
        ready = replace(self._prepared(plan.metadata, terms.epsilon, plan.delta), stream=stream)
        privacy = GeneratorPrivacy.of(
            plan.planned_events(0),
            delta=plan.delta,
            reproducible=plan.reproducible,
            noise=terms.noise,
            unit="person" if terms.unit == "person" else "row",
            central_kinds=bool(plan.central),
        )
        generator = ready.fit(NoisyCounts(sums, sums.allowance(), sites=sums.sites), privacy)
        seed = int(stream.derive("rows").words(1)[0]) % 10**12
        return Synthetic(generator, generator.sample(self.rows or generator.rows, seed=seed))

    def tables(self, value: Synthetic) -> Mapping[str, pd.DataFrame]:
        return {"synthetic": value.table}

    def notes(self, value: Synthetic) -> Sequence[str]:
        return value.generator.notes

    def save(self, value: Synthetic, folder: Path) -> None:
        value.generator.save(folder / "generator.safetensors")

    def _prepared(self, metadata: PublicMetadata, epsilon: float, delta: float) -> PreparedFit:
        """The columns' facts, which a table with no rows has too."""
        settings = parse(type(method_of(self.method)), self.model_extra or {}, source="synthesis")
        if isinstance(settings, Neural):
            raise InputError(
                f"[synthesis] takes aim, mst, copula or independent. {settings.name} trains a "
                "network, whose shape is not known when sites agree a plan. Use `fedsim synth`."
            )
        schema = Schema(columns=metadata.layout.table_declarations(kinds=True))
        raw = cells_of_table(pd.DataFrame(columns=list(schema.columns)), schema)
        return prepare(
            raw, epsilon=epsilon, delta=delta, method=settings, schema=schema, across_sites=True
        )
