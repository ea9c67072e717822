"""The run report's sections in order, as a page or as figures."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedsim.data.encoding import Encoder
from fedsim.data.population import Features
from fedsim.dp.intervals import Interval
from fedsim.federation.metrics import Array
from fedsim.federation.result import HeldOut, Result
from fedsim.report import guarantee
from fedsim.report.page import Block, Figures, Heading, Notice, Table, Text, figures_of, write_page
from fedsim.report.run import accounting, diagnostics, progress
from fedsim.report.run.coefficients import WeightNoise, coefficients, linear_weights
from fedsim.report.run.diagnostics import no_better_than_a_constant, span
from fedsim.report.run.gains import acting
from fedsim.report.run.noised import noised_figures, noised_quality
from fedsim.report.run.quality import calibration, compare, quality
from fedsim.report.run.shapes import shapes
from fedsim.report.run.survival import survival_quality
from fedsim.report.statement import describe
from fedsim.report.wording import SCORE_NAMES, counted, headline_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_report(
    path: str | Path,
    result: Result,
    held_out: HeldOut | None,
    *,
    encoder: Encoder,
    weights: Array | None,
    threshold: float,
    rows: "Features | None" = None,
) -> Path:
    """`held_out` is None in a deployment. `weights` are a linear model's, flat, or None.

    `rows` are training features, from which hashed categories get their names back.
    """
    effects = (
        [] if weights is None else coefficients(encoder, weights, rows, WeightNoise.of(result))
    )
    blocks = _blocks(result, held_out, effects, threshold)
    return write_page(
        path, kind="Run report", title=result.name, lead=describe(result), blocks=blocks
    )


def run_figures(result: Result, *, threshold: float) -> dict[str, "Figure"]:
    """The report's charts. Without the held-out predictions, the noised counts stand in."""
    held_out, effects = result.held_out if result.completed_rounds else None, []
    if (weights := linear_weights(result)) is not None:
        effects = coefficients(result.model.encoder, weights, None, WeightNoise.of(result))
    blocks = _blocks(result, held_out, effects, threshold)
    if held_out is None and not _is_deployed(result):
        blocks = (
            noised_quality(result, threshold=threshold) + acting(result, None, threshold) + blocks
        )
    return figures_of(blocks)


def _blocks(
    result: Result, held_out: HeldOut | None, effects: list[Block], threshold: float
) -> list[Block]:
    found = {}
    if held_out:
        found = diagnostics.estimates(held_out.predictions, held_out.targets, held_out.persons)
    held_out = held_out if found else None
    blocks = accounting.warnings(result)
    if result.completed_rounds and (verdict := no_better_than_a_constant(result, held_out)):
        blocks += [Notice("No gain shown.", verdict, "warning")]
    blocks += [_headline(result, found), *_audience(result)]
    blocks += [Heading("How good the model is")]
    if result.test_after and held_out:
        later = f"{counted(len(held_out.targets), 'row')} with {result.test_after}"
        blocks += [Text(f"The model was trained on earlier rows, and scored on the {later}.")]
    if held_out:
        if result.event:
            blocks += survival_quality(result, held_out)
        else:
            blocks += quality(held_out, result.classes, threshold=threshold)
        blocks += [calibration(found, classes=len(result.classes), survival=bool(result.event))]
        blocks += acting(result, held_out, threshold) + _comparisons(result, held_out, threshold)
    elif own := _own_metrics(result):
        rows = [[name, value] for name, value in own.items()]
        blocks += [Table(["Metric", "Mean over the held-out examples"], rows)]
    elif not _is_deployed(result):
        blocks += [Text("There are no held-out predictions to score.")]
    else:
        blocks += noised_quality(result, threshold=threshold) + acting(result, None, threshold)
    blocks += [*effects, *shapes(result), Heading("Training"), *progress.training(result)]
    blocks += [Heading("Sites"), *progress.sites(result, held_out)]
    blocks += [Heading("Privacy"), *accounting.details(result)]
    if result.notes:
        blocks += [Heading("Notes on this run"), *map(Text, result.notes)]
    return blocks


def _headline(result: Result, found: dict[str, Interval]) -> Figures:
    sites, values = result.privacy.sites, {name: each.estimate for name, each in found.items()}
    scores: dict[str, object] = {}
    for name in headline_scores(values, len(result.classes)):
        scores[SCORE_NAMES[name]] = (values[name], f"95%: {span(found[name])}")
        if name == "average_precision":
            scores["Base rate"] = (values["mean_observed"], "what chance would score")
    scores |= {SCORE_NAMES.get(n, n): each for n, each in [*_own_metrics(result).items()][:3]}
    trained, tested = sum(site.rows for site in sites), sum(site.held_out_rows for site in sites)
    unit = "People in training" if result.privacy.unit == "person" else "Training rows"
    sizes = {unit: (trained, f"{tested:,} more held out")}
    if result.test_after:
        whole = sum(max(site.rows, site.held_out_rows) for site in sites)
        sizes = {"People" if result.privacy.unit == "person" else "Rows": (whole, "split by date")}
    return Figures(
        {
            **(scores or noised_figures(result.noised_score)),
            "Epsilon": guarantee.budget_figure(result.privacy),
            **sizes,
            "Sites": (len(sites), counted(len(result.rounds), "round")),
        }
    )


def _own_metrics(result: Result) -> dict[str, float]:
    return result.metrics if result.task == "custom" and result.metrics_are_exact else {}


def _is_deployed(result: Result) -> bool:
    """Whether there are held-out rows that could not be scored exactly."""
    return not result.metrics_are_exact and any(site.held_out_rows for site in result.privacy.sites)


def _audience(result: Result) -> list[Block]:
    if _is_deployed(result):
        text = "No row left its site, so every score here comes from sums over the sites."
        return [Notice("A deployed run.", text)]
    text = "The scores and notes on this page are exact, and no guarantee covers them."
    if result.privacy.private and result.completed_rounds:
        text += " To share the model, send the model folder, with its statement.html."
    return [Notice("For the analyst only.", text)]


def _comparisons(result: Result, held_out: HeldOut, threshold: float) -> list[Block]:
    blocks: list[Block] = []
    compared = partial(compare, held_out, classes=len(result.classes), threshold=threshold)
    if result.test_sites:
        whole = set(result.test_sites)
        unseen = np.array([site.name in whole for site in result.privacy.sites])[held_out.sites]
        names = ["Sites that trained", "Sites held out whole"]
        blocks += [Heading("Transfer to new sites")]
        blocks += compared(unseen.astype(int), names, noun="Origin")
    if held_out.groups is not None:
        groups, parts = np.unique(held_out.groups.astype(str), return_inverse=True)
        blocks += [Heading("Groups")]
        blocks += compared(parts, groups.tolist(), noun="Group")
    return blocks
