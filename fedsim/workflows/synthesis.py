"""From files of real rows to a file of synthetic ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedsim.data.options import ReadingOptions
from fedsim.data.reading import Hints, find_column, read_raw
from fedsim.data.shuffling import Shuffle
from fedsim.data.site_tables import SiteCells, read_site_cells
from fedsim.data.writing import write_table
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Schema
from fedsim.dp.synthetic.columns.declared import PublicColumn, RealRows, conform, for_reading
from fedsim.dp.synthetic.evaluation import Evaluation, evaluate
from fedsim.dp.synthetic.evaluation.overall import check_target
from fedsim.dp.synthetic.fitting import SchemaLike, fit_prepared, prepare, schema_of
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
    declared = source.schema if isinstance(source.schema, Path) else None
    outputs.check([*source.files, source.holdout, declared])
    if budget is not None and reproducible:
        raise InputError("A budget cannot cover a reproducible fit, which is not private.")
    if federation and not source.federated:
        raise InputError(f"{next(iter(federation))} applies only to rows from several sites.")
    settings = method_of(method)
    stream = SecretStream.from_seed(seed or 0, "synthesis") if reproducible else None
    cells, hints, schema = _read(source, Shuffle.fresh(seed or 0, reproducible=reproducible))
    for count in (rows, public_rows):
        if count is not None:
            checked_rows(count, len(cells.dtypes))
    if target is not None:
        target = find_column(target, list(cells.dtypes), context="The table")
        if isinstance(settings, AIM) and settings.target is None:
            settings = settings.model_copy(update={"target": target})
    real, fitted_share, held = RealRows(cells.raw, cells.dtypes, slice(None)), 1.0, None
    if outputs.report and not source.holdout:
        real, held = _hold_out(real, stream or SecretStream())
        fitted_share = 1 - HELD_OUT_FOR_A_REPORT
    ready = prepare(
        real,
        epsilon=epsilon,
        delta=delta,
        method=settings,
        schema=schema,
        public_rows=public_rows and max(round(public_rows * fitted_share), 1),
        public_dtypes=False,
        budget=budget,
        stream=stream,
        across_sites=source.federated,
    )
    notes = list(cells.raw.notes)
    holdout = None if held is None else conform(held, ready.columns)
    if source.holdout:
        holdout = _read_holdout(source.holdout, hints, ready.columns)
    if outputs.report and target is not None:
        check_target(ready.table, target)

    if source.federated:
        from fedsim.workflows.synthesis_sites import fit_at_sites

        tables = replace(cells.tables(ready.table), owners=cells.owners[real.kept])
        terms = {"seed": seed or 0, "progress": progress, **(federation or {})}
        generator = fit_at_sites(ready, tables, **terms)
    else:
        generator = fit_prepared(ready, progress=progress)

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
        made = conform(RealRows.of(table, Schema()), ready.columns)
        evaluation = evaluate(ready.table, made, holdout=holdout, target=target)
        write_evaluation(outputs.report, evaluation, generator)
        outputs.figures.write_text(evaluation.model_dump_json(), encoding="utf-8")
    # The reader's notes quote cells and exact counts, unlike the generator's.
    notes = [f"(not private) {note}" for note in notes]
    return SynthesisResult(generator, table, evaluation, [*notes, *generator.notes])


def _read(source: RealTables, shuffle: Shuffle) -> tuple[SiteCells, Hints, Schema]:
    """The cells of the wanted columns, how they were read, and the schema under their own names."""
    declared = schema_of(source.schema).columns
    hints = Hints(**source.reading.given(), columns=for_reading(declared))
    cells = read_site_cells(
        source.files, hints, sites=source.sites, site_column=source.site_column, shuffle=shuffle
    )

    def find(name: str) -> str:
        return find_column(name, cells.header, context=str(source.files[0]))

    ignored = set(map(find, source.ignore))
    dtypes = {name: dtype for name, dtype in cells.dtypes.items() if name not in ignored}
    columns = {name if name == "*" else find(name): column for name, column in declared.items()}
    schema = Schema.of({name: each for name, each in columns.items() if name in {*dtypes, "*"}})
    return replace(cells, dtypes=dtypes), hints, schema


def _read_holdout(path: Path, hints: Hints, columns: Sequence[PublicColumn]) -> pd.DataFrame:
    """Other real rows, read as the kinds that the fitted ones were found to have."""
    read = read_raw({"the held-out table": path}, hints)
    theirs = [replace(c, name=find_column(c.name, read.header, context=str(path))) for c in columns]
    table = conform(RealRows(read.raw, {}, slice(None)), theirs)
    return table.set_axis([column.name for column in columns], axis="columns")


def _hold_out(real: RealRows, stream: SecretStream) -> tuple[RealRows, RealRows]:
    """Tosses a coin for each row, so that one more row changes no other row's side."""
    held = stream.uniform(len(real.raw)) < HELD_OUT_FOR_A_REPORT
    if held.all() or not held.any():
        raise InputError("There are too few rows to hold some out for the report.")
    return replace(real, kept=np.flatnonzero(~held)), replace(real, kept=np.flatnonzero(held))
