"""A run's sums beside training: column discovery before it, and a held-out score after it."""

from collections.abc import Sequence

from fedsim.clients.scorecard import Scorecard
from fedsim.computations.training.progress import Progress
from fedsim.core.aggregator import Aggregator
from fedsim.data.encoding import Encoder, find_encoder, unmeasured_encoder
from fedsim.dp import accounting
from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.federation.result import NoisedScore
from fedsim.plan.costs import DISCOVERY, LAYOUT_SHARE, SCORE
from fedsim.plan.model_queries import WEIGHTS, HeldOutScore
from fedsim.plan.plan import Plan


def server_stream(plan: Plan, *labels: str | int) -> SecretStream:
    return (
        SecretStream.from_seed(plan.scenario.seed, *labels) if plan.reproducible else SecretStream()
    )


def agree_on_encoder(plan: Plan, aggregator: Aggregator) -> Encoder:
    """A deployment's encoder, from what is declared and from the sites' noisy counts."""
    layout, sites = plan.census.layout, sorted(plan.surveyed)
    if not sites:
        return unmeasured_encoder(layout)
    total = aggregator.noisy_sum(DISCOVERY)
    counts = NoisyCounts(total, total.allowance(), sites=len(sites))
    if plan.census.discovered:
        counts.filter.pay([LAYOUT_SHARE])
    try:
        rows = plan.census.units(sites, unit=plan.scenario.privacy.unit)
        return find_encoder(layout, counts, rows=rows)
    except ProtocolError as error:
        raise TrainingError(
            f"The columns could not be measured, so no training was done. {error} What was "
            "released stays charged. Once the sites are back, pass --resume."
        ) from None


def noised_score(
    plan: Plan, aggregator: Aggregator, progress: Progress, sites: Sequence[int]
) -> NoisedScore | None:
    """The final model's score on these sites' held-out rows, or None if they cannot give one."""
    scorecard, public = Scorecard.of(plan), {WEIGHTS: progress.released_weights}
    try:
        plan.aggregation.check(len(sites))
        (answer,) = aggregator.sum(
            SCORE, [HeldOutScore(cells=scorecard.size)], public=public, sites=sites, optional=True
        )
    except (InputError, ProtocolError):
        return None
    total, deviation, counted = answer.values, answer.deviation, answer.sites
    rows = sum(plan.sites[site].held_out_rows for site in counted)
    scale = progress.encoder.target.deviation
    costliest = min((plan.sites[s].costs.score for s in counted), key=lambda e: e.noise_multiplier)
    binary = scorecard.classes == 2
    return NoisedScore(
        metrics=scorecard.metrics(total, target_deviation=scale),
        margins=scorecard.margins(total, deviation=deviation, target_deviation=scale),
        rows=rows,
        epsilon=accounting.epsilon(plan.exposure.of_person([costliest]), delta=plan.delta),
        deviation=deviation,
        edges=tuple(scorecard.edges) if binary else (),
        counts=tuple(map(tuple, total.reshape(2, -1))) if binary else (),
    )
