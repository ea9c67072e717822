"""A run's sums beside training: column discovery before it, and a held-out score after it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.clients.training.metric_sums import LossSum, MetricSums
from fedsim.clients.training.scorecard import (
    CELL,
    BinaryScorecard,
    Scorecard,
    SurvivalScorecard,
    scorecard_for,
)
from fedsim.computations.training.progress import Progress
from fedsim.core.aggregator import Aggregator
from fedsim.data.encoding import Encoder, find_binned_encoder, find_encoder, unmeasured_encoder
from fedsim.data.encoding.columns import CategoryEncoding
from fedsim.data.settings import MAX_GROUPS
from fedsim.dp import accounting
from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays, Query
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.federation.result import NoisedMetrics, NoisedScore
from fedsim.plan.costs import DISCOVERY, LAYOUT_SHARE, SCORE
from fedsim.plan.model_queries import (
    BASELINE,
    MOST_BINS,
    WEIGHTS,
    HeldOutLoss,
    HeldOutMetrics,
    HeldOutScore,
)
from fedsim.plan.plan import Plan
from fedsim.plan.stopping import FINAL_SHARE

USUAL_LATER_SHARE = 0.25


def server_stream(plan: Plan, *labels: str | int) -> SecretStream:
    return (
        SecretStream.from_seed(plan.scenario.seed, *labels) if plan.reproducible else SecretStream()
    )


def agree_on_encoder(plan: Plan, aggregator: Aggregator) -> Encoder:
    """A deployment's encoder, from what is declared and from the sites' noisy counts."""
    layout, sites = plan.metadata.layout, sorted(plan.surveyed)
    if not sites:
        return unmeasured_encoder(layout)
    total = aggregator.noisy_sum(DISCOVERY)
    counts = NoisyCounts(total, total.allowance(), sites=len(sites))
    if plan.metadata.discovered:
        counts.filter.pay([LAYOUT_SHARE])
    try:
        rows = plan.metadata.units(sites, unit=plan.scenario.privacy.unit)
        return (find_binned_encoder if plan.mode.boosts else find_encoder)(
            layout, counts, rows=rows
        )
    except ProtocolError as error:
        raise TrainingError(
            f"The columns could not be measured, so no training was done. {error} What was "
            "released stays charged. Once the sites are back, pass --resume."
        ) from None


def noised_score(
    plan: Plan, aggregator: Aggregator, progress: Progress, sites: Sequence[int]
) -> NoisedScore | None:
    """The final model's score on these sites' held-out rows, or None if they cannot give one."""
    encoder, checks = progress.released_encoder, plan.scenario.stopping.checks_in(plan.rounds)
    aggregator.skip(SCORE, checks)
    ask = _Asker(plan, aggregator, progress, sites, FINAL_SHARE if checks else 1.0)
    return _score(ask, encoder, *_groups(plan, encoder))


def noised_check(
    plan: Plan, aggregator: Aggregator, progress: Progress, sites: Sequence[int]
) -> tuple[float | None, float]:
    """The score that [stopping] watches, if the sites can give it, and its margin."""
    encoder, rule = progress.released_encoder, plan.scenario.stopping
    ask = _Asker(plan, aggregator, progress, sites, (1 - FINAL_SHARE) / rule.checks_in(plan.rounds))
    if rule.metric == "loss" and not encoder.layout.is_dataset:
        for answer in ask([HeldOutLoss()]):
            return LossSum(encoder).read(answer.values, deviation=answer.deviation)
    elif found := _score(ask, encoder):
        return found.metrics.get(rule.metric), found.margins.get(rule.metric, 0.0)
    return None, 0.0


@dataclass(frozen=True)
class _Asker:
    """Asks about the model as it stands, for a `share` of the score's allowance."""

    plan: Plan
    aggregator: Aggregator
    progress: Progress
    sites: Sequence[int]
    share: float

    def __call__(self, queries: Sequence[Query]) -> Sequence[Answer]:
        """The queries share it evenly. Sites that cannot answer give none."""
        progress, baseline = self.progress, self.progress.released_encoder.baseline
        public: Arrays = progress.state or {WEIGHTS: progress.released_weights}
        if baseline:
            public = {**public, BASELINE: baseline.fitted()}
        shares = [self.share / len(queries)] * len(queries)
        try:
            self.plan.aggregation.check(len(self.sites))
            return self.aggregator.sum(
                SCORE, queries, public=public, shares=shares, sites=self.sites, optional=True
            )
        except (InputError, ProtocolError):
            return ()


def _score(
    ask: _Asker, encoder: Encoder, column: str = "", names: tuple[str, ...] = ()
) -> NoisedScore | None:
    plan, threshold = ask.plan, ask.plan.scenario.report.public_threshold
    if encoder.layout.is_dataset:
        return _noised_metrics(ask)
    cards, queries = [], []
    for groups in [(), names] if names else [()]:
        # A group's rates matter more than its ranking, and each bin adds noise to them.
        bins = _bins(
            plan, parts=(4 * len(groups) or 1) * math.sqrt((2 if names else 1) / ask.share)
        )
        cards.append(card := scorecard_for(encoder, bins=bins, threshold=threshold))
        queries.append(
            HeldOutScore(
                cells=card.size, bins=bins, threshold=threshold, group_column=column, groups=groups
            )
        )
    if not (answers := ask(queries)):
        return None
    whole, *by_group = answers
    scorecard, total = cards[0], whole.values.ravel()
    drawn: dict[str, Any] = {}
    if isinstance(scorecard, BinaryScorecard):
        drawn = {"edges": scorecard.edges.tolist(), "counts": scorecard.counts(total).tolist()}
    elif isinstance(scorecard, SurvivalScorecard):
        drawn = {"times": scorecard.times.tolist(), "life_table": scorecard.counts(total).tolist()}
    return NoisedScore(
        **_read(scorecard, total, whole.deviation),
        **_price(plan, whole.sites),
        deviation=whole.deviation / CELL,
        threshold=threshold,
        groups={
            name: NoisedMetrics(**_read(cards[1], own, answer.deviation))
            for answer in by_group
            for name, own in zip(names, answer.values.reshape(len(names), -1), strict=True)
        },
        **drawn,
    )


def _noised_metrics(ask: _Asker) -> NoisedScore | None:
    sums = MetricSums.of(ask.plan)
    for answer in ask([HeldOutMetrics(cells=sums.size)]):
        metrics, margins, clipped = sums.read(answer.values, deviation=answer.deviation)
        return NoisedScore(
            metrics=metrics,
            margins=margins,
            bounds=dict(sums.bounds),
            clipped=clipped,
            deviation=answer.deviation * math.sqrt(len(sums.bounds)),
            **_price(ask.plan, answer.sites),
        )
    return None


def _price(plan: Plan, sites: Sequence[int]) -> dict[str, Any]:
    costliest = min((plan.sites[s].costs.score for s in sites), key=lambda e: e.noise_multiplier)
    return {
        "rows": sum(plan.sites[site].held_out_rows for site in sites),
        "epsilon": accounting.epsilon(plan.exposure.of_person([costliest]), delta=plan.delta),
    }


def _read(scorecard: Scorecard, total: Floats, deviation: float) -> dict[str, Any]:
    return {
        "metrics": scorecard.metrics(total, deviation=deviation),
        "margins": scorecard.margins(total, deviation=deviation),
        "noised_rows": max(0, round(scorecard.rows(total))),
    }


def _bins(plan: Plan, *, parts: float) -> int:
    """For a scorecard of one in so many `parts` of the held-out rows."""
    sites = [site for site in plan.sites if site.held_out_rows]
    noise = max((site.costs.score.noise_multiplier for site in sites), default=0.0)
    noise *= plan.exposure.sensitivity * plan.aggregation.noise_factor(max(2, len(sites)))
    rows = sum(site.held_out_rows for site in sites) / parts
    if plan.metadata.layout.test_after:  # how many of them are later is not public
        rows *= USUAL_LATER_SHARE
    pairs = math.sqrt(rows / noise) / 2 if noise else math.inf
    return 2 * int(min(MOST_BINS // 2, max(1, pairs)))


def _groups(plan: Plan, encoder: Encoder) -> tuple[str, tuple[str, ...]]:
    """The group column, and its values that are public: declared, or found by discovery."""
    data = plan.scenario.data
    if data.generate and data.generate.groups:
        return "", tuple(data.generate.groups)[:MAX_GROUPS]
    if data.group_column is None:
        return "", ()
    from fedsim.data.reading.names import name_key  # pandas is slow to import

    known = [(e.column, e.axis.values) for e in encoder.sources if isinstance(e, CategoryEncoding)]
    known += [(name, each.categories or ()) for name, each in data.columns.items()]
    for column, values in known:
        if values and name_key(column) == name_key(data.group_column):
            return column, tuple(map(str, values[:MAX_GROUPS]))
    return "", ()
