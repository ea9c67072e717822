"""A run's sums beside training: column discovery before it, and a held-out score after it."""

from collections.abc import Sequence

from flwr.app import RecordDict

from fedsim.clients.messages import ARRAYS, SCALES, SCORE, VALUES, pack
from fedsim.clients.scorecard import Scorecard
from fedsim.data.encoding import Encoder, find_encoder, unmeasured_encoder
from fedsim.dp import accounting
from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.federation.channel import Channel
from fedsim.federation.progress import Progress
from fedsim.federation.result import NoisedScore
from fedsim.federation.site_sums import SiteSum
from fedsim.plan.costs import LAYOUT_SHARE
from fedsim.plan.plan import Plan


def server_stream(plan: Plan, *labels: str | int) -> SecretStream:
    return (
        SecretStream.from_seed(plan.scenario.seed, *labels) if plan.reproducible else SecretStream()
    )


def agree_on_encoder(plan: Plan, channel: Channel) -> Encoder:
    """A deployment's encoder, from what is declared and from the sites' noisy counts."""
    layout, sites = plan.census.layout, sorted(plan.surveyed)
    if not sites:
        return unmeasured_encoder(layout)
    noise = {site: plan.discovery_noise(site) for site in sites}
    total = SiteSum(channel, SCALES, noise, first=0, stream_for=lambda _: SecretStream())
    counts = NoisyCounts(total, PrivacyFilter(rho=0.5), sites=len(sites))
    if plan.census.discovered:
        counts.filter.pay([LAYOUT_SHARE])
    try:
        rows = plan.census.units(sites, unit=plan.scenario.privacy.unit)
        return find_encoder(layout, counts, rows=rows)
    except ProtocolError as error:
        raise TrainingError(
            f"The columns could not be measured, so no training was done. {error} What was "
            "released stays charged; start a new run."
        ) from None


def noised_score(
    plan: Plan, channel: Channel, progress: Progress, sites: Sequence[int]
) -> NoisedScore | None:
    """The final model's score on these sites' held-out rows, or None if they cannot give one."""
    noise = {s: plan.exposure.noise_multiplier(plan.sites[s].costs.score) for s in sites}
    content = RecordDict({ARRAYS: pack({VALUES: progress.released_weights})})
    try:
        plan.aggregation.check(len(sites))
        total, deviation, counted = channel.noisy_total(
            SCORE, 0, noise, content, stream=server_stream(plan, SCORE)
        )
    except (InputError, ProtocolError):
        return None
    scorecard, rows = Scorecard.of(plan), sum(plan.sites[site].held_out_rows for site in counted)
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
