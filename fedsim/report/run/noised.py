"""What can be said of a model from noised counts of held-out rows."""

import numpy as np

from fedsim.federation.metrics import Floats
from fedsim.federation.result import NoisedScore, Result
from fedsim.report.markup import shorten
from fedsim.report.page import Block, Figures, LineChart, Series, Text, show
from fedsim.report.wording import SCORE_NAMES, counted

CHANCE = Series("Chance", [0, 1], [0, 1], style="reference")


def noised_figures(score: NoisedScore | None) -> dict[str, object]:
    if score is None:
        return {}
    label = "{}, noised" if score.deviation else "{}"
    return {
        label.format(SCORE_NAMES.get(name, name)): (
            value,
            f"± {show(score.margins[name])} from noise" if score.margins.get(name) else "",
        )
        for name, value in score.informative().items()
    }


def noised_quality(result: Result, *, threshold: float | None = None) -> list[Block]:
    score = result.noised_score
    if score is None:
        return [Text("No score was released with this model.")]
    text = f"The model was scored on {counted(score.rows, 'held-out row')} that it never saw. "
    if score.deviation:
        text += (
            f"The scores come from sums with noise of deviation {show(score.deviation)} on each "
            "count, which was charged to those rows. Each ± covers that noise 19 times in 20, and "
            "leaves out the luck of which rows were held out."
        )
    else:
        text += "No noise was added to the scores."
    if not score.informative():
        text += " They were too few for any score to stand out of the noise."
    blocks: list[Block] = [Text(text)]
    if len(score.counts) != 2:
        return blocks
    counts, edges = np.array(score.counts), np.array(score.edges)
    if counts.sum(axis=1).min() <= 2 * score.deviation * np.sqrt(counts.shape[1]):
        return [*blocks, Text("One class has too few held-out rows to draw through the noise.")]
    false, true = _share_above(counts[0]), _share_above(counts[1])
    source = ", from noised counts" if score.deviation else ""
    blocks += [
        LineChart(
            f"ROC curve{source}",
            "False-positive rate",
            "Sensitivity",
            [Series("Model", false, true), CHANCE],
            x_range=(0, 1),
            y_range=(0, 1),
        ),
        LineChart(
            f"By threshold{source}",
            "Probability at which a row is called positive",
            "Share",
            [Series("Sensitivity", edges, true), Series("Specificity", edges, 1 - false)],
            x_range=(0, 1),
            y_range=(0, 1),
            note=f"The positive class is “{shorten(result.classes[-1], 60)}”.",
        ),
    ]
    if threshold is not None and len(edges) > 2:
        at = 1 + int(np.abs(edges[1:-1] - threshold).argmin())
        detail = f"at a threshold of {edges[at]:.3g}"
        rates = {"Sensitivity": (true[at], detail), "Specificity": (1 - false[at], detail)}
        blocks.append(Figures(rates))
    return blocks


def _share_above(counts: Floats) -> Floats:
    """The share of a class at or above each edge, made to fall from 1 to 0 despite the noise."""
    above = np.clip(np.append(np.cumsum(counts[::-1])[::-1], 0) / counts.sum(), 0, 1)
    return np.asarray((np.minimum.accumulate(above) + np.maximum.accumulate(above[::-1])[::-1]) / 2)
