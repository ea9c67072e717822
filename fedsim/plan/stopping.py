"""Stopping early and keeping the best round, by held-out scores that the sites noise."""

import math
from typing import Literal

from pydantic import Field

from fedsim.settings import Settings

# The checks and the final score are then one release on held-out rows, with this share of epsilon.
SCORE_SHARE_WITH_CHECKS = 0.8
FINAL_SHARE = 0.4  # of that release, which leaves the final score about its usual noise
NOISED_CHECKS = 10


class Stopping(Settings):
    """Checks of the model on held-out rows. One fails if it is no better than the best before it,
    beyond what their noise can explain."""

    patience: int | None = Field(
        default=None, ge=1, description="Stop after so many failed checks in a row."
    )
    keep_best: bool | None = Field(
        default=None,
        description="Release the model of the last check that did not fail. On with `patience`.",
    )
    metric: str = Field(
        default="loss",
        description="loss; auc or accuracy; r2 or rmse; c_index; or one of a Dataset's metrics.",
    )
    goal: Literal["lowest", "highest"] | None = Field(
        default=None, description="Lowest for loss and rmse by default, and otherwise highest."
    )
    every: int | None = Field(
        default=None,
        ge=1,
        description="Rounds between checks. By default a tenth of the run, or 1 with no noise. "
        "Fewer checks are less noisy.",
    )

    @property
    def is_on(self) -> bool:
        return bool(self.patience or self.keep_best)

    @property
    def sign(self) -> int:
        """A score times this is better the higher it is."""
        lowest = self.goal == "lowest" if self.goal else self.metric in ("loss", "rmse")
        return -1 if lowest else 1

    def checks_in(self, rounds: int) -> int:
        """There is one every so many rounds, and one after the last."""
        return math.ceil(rounds / (self.every or 1)) if self.is_on else 0
