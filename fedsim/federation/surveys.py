"""The two one-off sums of a run: column scales before training, and a held-out score after it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from flwr.app import RecordDict

from fedsim.clients.messages import ARRAYS, SCALES, SCORE, VALUES, pack
from fedsim.clients.scorecard import Scorecard
from fedsim.data.encoding import Encoder, fit_encoder
from fedsim.dp import accounting
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.federation.channel import Channel
from fedsim.federation.progress import Progress
from fedsim.federation.result import NoisedScore
from fedsim.plan.plan import Plan


def server_stream(plan: Plan, *labels: str | int) -> SecretStream:
    return (
        SecretStream.from_seed(plan.scenario.seed, *labels) if plan.reproducible else SecretStream()
    )


def agree_on_encoder(plan: Plan, channel: Channel) -> Encoder:
    """The encoder, from what is declared and from noised histograms of the other columns."""
    layout = plan.census.layout
    if not plan.scale_queries:
        return fit_encoder(layout, rows=0, answers=(), deviation=0.0)
    noise = {s: plan.exposure.noise_multiplier(plan.sites[s].costs.scales) for s in plan.surveyed}
    try:
        total, deviation, sites = channel.noisy_total(
            SCALES, 0, noise, RecordDict(), stream=server_stream(plan, SCALES)
        )
    except ProtocolError as error:
        raise TrainingError(
            f"The columns' scales could not be measured, so no training was done. {error} What "
            "was released stays charged; start a new run."
        ) from None
    ends = list(accumulate(query.size for query in plan.scale_queries))
    rows = plan.census.units(sites, unit=plan.scenario.privacy.unit)
    return fit_encoder(layout, rows=rows, answers=np.split(total, ends[:-1]), deviation=deviation)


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
