"""The piecewise-exponential likelihood, which unlike Cox's is a sum over rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# A row's follow-up counts until its predicted cumulative hazard reaches this. That is censoring by
# the features alone, so the estimate stays consistent, and no gradient can overflow.
MOST_HAZARD = 4.0


@dataclass(frozen=True)
class SurvivalLoss:
    """For one output a row: its log hazard ratio.

    A target is the baseline's cumulative hazard at the row's time, negative if it was censored.
    """

    scale: float = 1.0

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logs = outputs.reshape(targets.shape) + targets.abs().log()
        counted = logs.clamp(max=math.log(MOST_HAZARD))
        return self.scale * (
            counted.exp() + MOST_HAZARD * (logs - counted) - torch.gt(targets, 0) * counted
        )

    def gradient(self, outputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        targets = targets.view(outputs.shape)
        expected = outputs.exp().mul_(targets.abs()).clamp_max_(MOST_HAZARD)
        seen = (targets > 0) & (expected < MOST_HAZARD)
        return expected.sub_(seen.to(expected.dtype)).mul_(self.scale * shares.unsqueeze(2))
