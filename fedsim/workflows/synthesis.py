"""From files of real rows to a file of synthetic ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedsim.data.options import ReadingOptions
from fedsim.data.reading import Hints, find_column, read_raw
from fedsim.data.shuffling import Shuffle
from fedsim.data.site_tables import read_site_tables
from fedsim.data.writing import write_table
from fedsim.dp.queries.rows import Selection
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Schema, SchemaLike, renamed
from fedsim.dp.synthetic.columns.declared import cells_of_table, conform, for_reading
from fedsim.dp.synthetic.evaluation import Evaluation, check_target, evaluate
from fedsim.dp.synthetic.fitting import prepare
from fedsim.dp.synthetic.generator import Generator, checked_rows
from fedsim.dp.synthetic.methods.base import Progress
from fedsim.dp.synthetic.settings import AIM, DEFAULT_DELTA, Method, method_of
from fedsim.errors import InputError
from fedsim.workflows.destinations import check_destinations

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

HELD_OUT_FOR_A_REPORT = 0.2


@dataclass(frozen=True, kw_only=True)
class RealTables:
    """Where the real rows are. Several files, a `site_column` or `sites` make it federated."""

    files: Sequence[Path]
    schema: SchemaLike = None
    reading: ReadingOptions = field(default_factory=ReadingOptions)
    ignore: Sequence[str] = ()
    site_column: str | None = None
    sites: int | None = None
    holdout: Path | None = None

    @property
    def federated(self) -> bool:
        return len(self.files) > 1 or self.site_column is not None or self.sites is not None

    def __post_init__(self) -> None:
        if (len(self.files) > 1) + (self.site_column is not None) + (self.sites is not None) > 1:
            raise InputError("Give a file for each site, or a site column, or a number of sites.")
        files = [each.resolve() for each in (*self.files, self.holdout) if each]
        if not self.files or len(set(files)) < len(files):
            raise InputError("Give at least one table, and each file only once.")


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """`table` and `generator` may be shared. `report`, and the JSON beside it, may not."""

    table: Path
    generator: Path | None = None
    report: Path | None = None

    @property
    def figures(self) -> Path | None:
        return self.report and self.report.with_suffix(".json")

    def check(self, inputs: Sequence[Path | None]) -> None:
        """Finds what would stop the writing, while no privacy has been spent."""
        if self.table.suffix.lower() not in (".csv", ".tsv", ".txt", ".parquet", ".pq"):
            raise InputError(f"Cannot write {self.table}. Name a .csv, .tsv or .parquet file.")
        check_destinations([self.table, self.generator, self.report, self.figures], inputs)


@dataclass(frozen=True)
class SynthesisResult:
    generator: Generator
    table: pd.DataFrame
    evaluation: Evaluation | None
    notes: list[str]


def synthesise(
    source: RealTables,
    outputs: Outputs,
    *,
    epsilon: float,
    delta: float = DEFAULT_DELTA,
    method: str | Method = "aim",
    rows: int | None = None,
    target: str | None = None,
    public_rows: int | None = None,
    budget: "Spendable | None" = None,
    federation: Mapping[str, Any] | None = None,
    seed: int | None = None,
    reproducible: bool = False,
    progress: Progress | None = None,
) -> SynthesisResult:
    """Reads, fits, samples and writes. `federation` holds keywords of `fit_across_sites`.

    A report needs real rows that the generator never saw. Without a file of them, a fifth of the
    rows are kept out of the fit.
    """
    schema_file = source.schema if isinstance(source.schema, Path) else None
    outputs.check([*source.files, source.holdout, schema_file])
    if budget is not None and reproducible:
        raise InputError("A budget cannot cover a reproducible fit, which is not private.")
    if federation and not source.federated:
        raise InputError(f"{next(iter(federation))} applies only to rows from several sites.")
    settings = method_of(method)
    stream = SecretStream.from_seed(seed or 0, "synthesis") if reproducible else None
    declared = Schema.of(source.schema).columns
    hints = Hints.of(source.reading, columns=for_reading(declared), skip=source.ignore)
    shuffle = Shuffle.fresh(seed or 0, reproducible=reproducible)
    read, sites = read_site_tables(
        source.files, hints, sites=source.sites, site_column=source.site_column, shuffle=shuffle
    )
    raw = read.raw
    for name in source.ignore:
        read.find(name)
    own = renamed(declared, lambda name: found if (found := read.find(name)) in raw.parts else None)
    for count in (rows, public_rows):
        if count is not None:
            checked_rows(count, len(raw.names))
    if target is not None:
        target = find_column(target, raw.names, context="The table")
        if isinstance(settings, AIM) and settings.target is None:
            settings = settings.model_copy(update={"target": target})
    kept: Selection = slice(None)
    fitted_share, held = 1.0, None
    if outputs.report and not source.holdout:
        # A coin for each row, so that one more row changes no other row's side.
        is_held = (stream or SecretStream()).uniform(len(raw)) < HELD_OUT_FOR_A_REPORT
        if is_held.all() or not is_held.any():
            raise InputError("There are too few rows to hold some out for the report.")
        kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        fitted_share = 1 - HELD_OUT_FOR_A_REPORT
    ready = prepare(
        raw,
        epsilon=epsilon,
        delta=delta,
        method=settings,
        schema=Schema(columns=own),
        public_rows=public_rows and max(round(public_rows * fitted_share), 1),
        budget=budget,
        stream=stream,
        kept=kept,
        across_sites=source.federated,
    )
    notes = list(raw.notes)
    holdout = None if held is None else conform(raw, ready.columns, held)
    if source.holdout:
        other = read_raw({"the held-out table": source.holdout}, hints)
        holdout = conform(other.select(raw.names), ready.columns)
    if outputs.report and target is not None:
        check_target(ready.table, target)

    if source.federated:
        from fedsim.workflows.synthesis_sites import fit_at_sites

        blanks = None if sites.blanks is None else sites.blanks[kept]
        sites = sites._replace(owners=sites.owners[kept], blanks=blanks)
        generator = fit_at_sites(ready, sites, federation or {}, seed or 0, progress)
    else:
        generator = ready.fit_table(progress)

    if outputs.generator:
        generator.save(outputs.generator)
    if rows is None:
        rows = public_rows or round(generator.rows / fitted_share)
    table = generator.sample(rows, seed=(seed or 0) if reproducible else seed)
    write_table(table, outputs.table)
    evaluation = None
    if outputs.report and outputs.figures:
        from fedsim.report.synthesis import write_evaluation

        if progress:
            progress("Comparing with the real rows", 1.0)
        made = conform(cells_of_table(table, Schema()), ready.columns)
        evaluation = evaluate(ready.table, made, holdout=holdout, target=target)
        write_evaluation(outputs.report, evaluation, generator)
        outputs.figures.write_text(evaluation.model_dump_json(), encoding="utf-8")
    # The reader's notes quote cells and exact counts, unlike the generator's.
    notes = [f"(not private) {note}" for note in notes]
    return SynthesisResult(generator, table, evaluation, [*notes, *generator.notes])
