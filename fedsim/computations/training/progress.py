"""How far a run has got. Saved after each round, it is the checkpoint."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.baseline import Baseline
from fedsim.dp.queries import Arrays
from fedsim.federation.result import NoisedScore, RoundRecord, StoppingCheck
from fedsim.plan.tuning import Tuning


@dataclass
class Progress:
    encoder: Encoder
    weights: NDArray[np.float32]
    rounds: list[RoundRecord] = field(default_factory=list)
    average: NDArray[np.float64] | None = None  # of the later rounds' weights
    averaged: int = 0
    noised_score: NoisedScore | None = None
    # Calibrated training: what follows from its sums, and the server's momentum.
    tuning: Tuning | None = None
    velocity: NDArray[np.float32] | None = None
    baseline: Baseline | None = None  # survival's, once it is fitted to the trained model
    state: Arrays | None = None  # what sites are sent to score, where the weights are not enough
    checks: list[StoppingCheck] = field(default_factory=list)
    best: NDArray[np.float32] | None = None  # the trained weights at the last check that passed
    stopped: bool = False  # before its last round, and for good

    @property
    def scored_checks(self) -> list[StoppingCheck]:
        """One that the sites could not answer says nothing either way."""
        return [check for check in self.checks if check.score is not None]

    @property
    def kept_round(self) -> int | None:
        """The round to go back to, if the last check failed."""
        if self.best is None or not self.scored_checks[-1].failed:
            return None
        return max(check.round for check in self.scored_checks if not check.failed)

    @property
    def released_encoder(self) -> Encoder:
        return self.encoder.with_baseline(self.baseline)

    @property
    def trained_weights(self) -> NDArray[np.float32]:
        """In the basis that sites train in."""
        return self.weights if self.average is None else self.average.astype(np.float32)

    @property
    def released_weights(self) -> NDArray[np.float32]:
        """The model that the run would give if it ended now."""
        return self.tuning.released(self.trained_weights) if self.tuning else self.trained_weights

    def add_to_average(self) -> None:
        self.averaged += 1
        if self.average is None:
            self.average = self.weights.astype(np.float64)
        else:
            self.average += (self.weights - self.average) / self.averaged
