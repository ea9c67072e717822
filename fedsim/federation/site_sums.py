"""Noisy sums over the sites, as the algorithms in `fedsim.dp` ask for them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedsim.clients.messages import CONFIG, MEASUREMENTS
from fedsim.dp.queries import Answer, Measurement
from fedsim.dp.randomness import SecretStream
from fedsim.federation.channel import Channel


class SiteSum:
    """A `NoisySum` in which each call is one masked sum, numbered from `first`.

    Each site in `noise` multiplies a measurement's noise by its own figure. `stream_for` gives a
    call's number the stream of any noise that the server adds.
    """

    def __init__(
        self,
        channel: Channel,
        purpose: str,
        noise: Mapping[int, float],
        *,
        first: int,
        stream_for: Callable[[int], SecretStream],
    ) -> None:
        self._channel, self._purpose, self._noise = channel, purpose, dict(noise)
        self._number, self._stream_for = first - 1, stream_for

    @property
    def noise_factor(self) -> float:
        return max(self._noise.values()) * self._channel.aggregation.noise_factor(len(self._noise))

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        if not measurements:
            return []
        self._number += 1
        request = ConfigRecord({"json": MEASUREMENTS.dump_json(tuple(measurements)).decode()})
        total, factor, _ = self._channel.noisy_total(
            self._purpose,
            self._number,
            self._noise,
            RecordDict({CONFIG: request}),
            stream=self._stream_for(self._number),
            cell_scales=[
                (sum(each.query.size for each in alike), noise)
                for noise, alike in groupby(measurements, lambda each: each.noise_multiplier)
            ],
        )
        ends = list(accumulate(each.query.size for each in measurements))
        return [
            Answer(part.reshape(each.query.shape), each.noise_multiplier * factor)
            for each, part in zip(measurements, np.split(total, ends[:-1]), strict=True)
        ]
