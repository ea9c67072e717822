"""A linear model's weights, as named odds ratios or as changes in the target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import NormalDist
from typing import Self

import numpy as np

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.columns import Effect
from fedsim.data.population import Features
from fedsim.federation.metrics import Array
from fedsim.federation.result import Result
from fedsim.report.markup import left_out, shorten
from fedsim.report.page import BarChart, Block, Heading, Table, Text

_MOST_CHARTED = 12
_MOST_LISTED = 300
_MOST_CLASSES = 12
_MOST_FOR_A_CLASS = 5
_NOTHING = "No single weight stands out of the noise of training and the luck of the rows."
_CAUTION = (
    "These are associations, with the other columns held fixed, and not causes. Clipping, noise "
    "and a short training all bias them, so they have no intervals: read them for direction and "
    "rough size."
)
# The sums below are for an optimizer that makes the best use of its noisy gradients. Clipping and
# a last iterate do worse: this is the factor that columns with no signal show.
_INEFFICIENCY = 1.5
_NORMAL = NormalDist()
_QUANTILES = np.array([_NORMAL.inv_cdf((step + 0.5) / 64) for step in range(64)])


@dataclass(frozen=True)
class WeightNoise:
    """Roughly how far training noise, and the luck of the rows, move a linear model's weights.

    The deviations are of the noise on a weight's mean gradient over the run, and on the weight.
    """

    rows: int
    on_gradients: float = 0.0
    on_weights: float = 0.0

    @classmethod
    def of(cls, result: Result) -> Self:
        privacy = result.privacy
        sites = [site for site in privacy.sites if site.rows and site.rounds]
        rows, clip = max(1, sum(site.rows for site in sites)), privacy.clip_norm or 1.0
        # Local noise adds up over the sites. Shared or central noise is there once.
        copies = 1 if privacy.noise == "local" else max(1, len(sites))
        if privacy.unit == "site":
            variance = sum(site.noise_multiplier**2 * site.rounds for site in sites) / copies
            cohort = sum(site.rounds * site.sampling_rate for site in sites) / result.planned_rounds
            return cls(rows, on_weights=clip * math.sqrt(variance) / max(1.0, cohort))
        variance = sum(
            (site.noise_multiplier * site.weight / site.sampling_rate / site.rows) ** 2
            / (site.rounds * site.steps)
            for site in sites
        )
        return cls(rows, on_gradients=clip * math.sqrt(variance / copies))

    def stands_out(
        self, effects: list[Effect], *, log_odds: float | None, unit: float
    ) -> list[bool]:
        """Which effects noise would hardly give any of these features, 19 times in 20.

        `log_odds` is a class's at the average row, or None for a regression, whose target has a
        deviation of `unit`.
        """
        curvature = 1.0
        if log_odds is not None:
            spread = math.hypot(*(effect.typical for effect in effects))
            scores = (log_odds + spread * _QUANTILES).clip(-30, 30)
            curvature = float(np.mean(0.5 / (1 + np.cosh(scores))))
        bar = unit * _NORMAL.inv_cdf(1 - 0.025 / max(1, len(effects)))
        return [abs(effect.typical) > bar * self._error(effect, curvature) for effect in effects]

    def _error(self, effect: Effect, curvature: float) -> float:
        return math.hypot(
            1 / math.sqrt(self.rows * curvature),
            _INEFFICIENCY * self.on_gradients / (curvature * effect.spread),
            self.on_weights * effect.spread,
        )


def linear_weights(result: Result) -> Array | None:
    """The flat weights of a linear model that was trained whole, or None for any other."""
    from fedsim.dp.sgd import get_weights

    # Asked first, since a stored model of the user's own design does not load without its code.
    linear = result.architecture.endswith(" regression")
    if not linear or not result.completed_rounds or result.model.card.model.get("frozen"):
        return None
    return get_weights(result.model.module)


def coefficients(
    encoder: Encoder, weights: Array, rows: "Features | None", noise: WeightNoise
) -> list[Block]:
    """`weights` is the flat matrix and then the biases. `rows` name the hashed categories."""
    inputs, outputs = len(encoder.feature_names), encoder.outputs
    if not inputs or len(weights) != (inputs + 1) * outputs:
        return []  # pixels and tokens have no names, and a partly frozen model has no whole matrix
    matrix = np.reshape(weights[: inputs * outputs], (outputs, inputs))
    classes, heading = encoder.layout.classes, Heading("What the model relies on")
    biases = np.asarray(weights[inputs * outputs :], np.float64)
    if len(classes) > 2:
        return [heading, *_by_class(encoder, matrix, biases, rows, noise)]
    found = encoder.effects(matrix[1] - matrix[0] if classes else matrix[0], rows)
    log_odds = float(biases[1] - biases[0]) if classes else None
    unit, ratio = encoder.target.deviation, "Odds ratio" * bool(classes)
    if baseline := encoder.baseline:  # a hazard's curvature is the share of rows with the event
        events = min(baseline.event_share, 0.5)
        log_odds, ratio = math.log(events / (1 - events)), "Hazard ratio"
    clear = noise.stands_out(found, log_odds=log_odds, unit=unit)
    effects = list(compress(found, clear))
    if not effects:
        return [heading, Text(_NOTHING)]
    label = ratio or f"Change in {encoder.layout.target}"
    values = _odds_ratios(effects) if ratio else [effect.change for effect in effects]
    meaning = "A hazard ratio above 1 brings the event sooner. " if baseline else ""
    if classes:
        target, positive = shorten(encoder.layout.target, 60), shorten(classes[1], 60)
        meaning = f"An odds ratio above 1 makes it likelier that {target} is “{positive}”. "
    chart = BarChart(
        "The strongest effects",
        [
            effect.name if effect.unit.startswith("against") else f"{effect.name}, {effect.unit}"
            for effect in effects[:_MOST_CHARTED]
        ],
        {label: values[:_MOST_CHARTED]},
        label,
        baseline=1 if ratio else 0,
        log=bool(ratio),
        note="In order of how much each moves a typical prediction. The table says what each "
        "category is set against.",
    )
    cells = [[each.name, each.unit, value] for each, value in zip(effects, values, strict=True)]
    note = left_out(len(cells), _MOST_LISTED, "features")
    table = Table(["Feature", "Unit", label], cells[:_MOST_LISTED], note=note)
    hidden = sorted(each.name for each, shown in zip(found, clear, strict=True) if not shown)
    faint = within_noise(hidden, part="weights", lacking="figure", most=_MOST_CHARTED)
    return [heading, Text(meaning + _CAUTION), chart, table, *faint]


def within_noise(names: Sequence[str], *, part: str, lacking: str, most: int) -> list[Block]:
    """Names the features whose `part` of the model is too faint to be shown."""
    if not names:
        return []
    listed = "; ".join(shorten(name, 60) for name in names[:most])
    more = f"; and {len(names) - most:,} more" * (len(names) > most)
    text = f"Noise could explain the {part} of these, so they have no {lacking}"
    return [Text(f"{text}, though they may matter: {listed}{more}.")]


def _by_class(
    encoder: Encoder, matrix: Array, biases: Array, rows: "Features | None", noise: WeightNoise
) -> list[Block]:
    classes, cells = encoder.layout.classes, list[list[object]]()
    centred = matrix - matrix.mean(axis=0)
    for label, name in enumerate(classes[:_MOST_CLASSES]):
        found = encoder.effects(centred[label], rows)
        log_odds = float(biases[label] - np.logaddexp.reduce(np.delete(biases, label)))
        clear = noise.stands_out(found, log_odds=log_odds, unit=1.0)
        effects = list(compress(found, clear))[:_MOST_FOR_A_CLASS]
        ratios = zip(effects, _odds_ratios(effects), strict=True)
        cells += [[name, effect.name, effect.unit, ratio] for effect, ratio in ratios]
    table = Table(
        ["Class", "Feature", "Unit", "Odds ratio"],
        cells,
        "The strongest effects on each class, against the average class",
        note=left_out(len(classes), _MOST_CLASSES, "classes"),
    )
    return [Text(_CAUTION), table] if cells else [Text(_NOTHING)]


def _odds_ratios(effects: Sequence[Effect]) -> list[float]:
    with np.errstate(over="ignore"):
        return list(np.exp([effect.change for effect in effects]))
