"""A calibrated run between its sums: the basis, the server's step, and the released model."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedsim.calibrated.basis import Basis, Layers, Weights
from fedsim.calibrated.row_sums import Ask, Mean, RowSum
from fedsim.calibrated.targets import Target, measure_amount, measure_classes
from fedsim.calibrated.whitening import whiten, whiten_exactly
from fedsim.data.encoding import Encoder
from fedsim.dp.floats import Floats
from fedsim.plan.plan import Plan


@dataclass(frozen=True, eq=False, kw_only=True)
class Tuning:
    """`rate_factor` fits the scenario's rate to the features that were found.

    Class weights move each output by its `tilt`, which the last step leaves in place.
    """

    layers: Layers
    target: Target
    basis: Basis
    rate_factor: float
    momentum: float
    ridge: float  # only for a linear model with no privacy
    tilt: Floats
    level: Floats | float = 0.0
    slope: float = 1.0

    @classmethod
    def measure(cls, ask: Ask, plan: Plan, encoder: Encoder) -> Self:
        """Asks for the sums that come before the first round."""
        method, scenario, classes = plan.method, plan.scenario, encoder.layout.classes
        assert method is not None
        if encoder.baseline:
            target = Target(encoder.baseline.filled, np.ones(1))
        elif classes:
            target = measure_classes(ask, method, classes=len(classes))
        else:
            target = measure_amount(ask, method, encoder)
        ask, rows = of_filled_rows(ask, target), method.rows * target.filled
        weights = np.array(
            [scenario.training.class_weights.get(name, 1.0) for name in classes] or [1.0]
        )
        noise, ridge = gradient_noise(plan) / target.filled, 0.0
        if plan.noised:
            found, imbalance = whiten(ask, method, encoder, target), 1.0
        else:
            # scikit-learn's penalty at C = 1, for this loss and one output a class.
            ridge = (
                0.0 if method.network else (1 if len(classes) > 2 or method.survival else 2) / rows
            )
            # A rare feature must not be stretched so far that one sampled row upsets a step.
            sampled = plan.sites[plan.metadata.trainers[0]].steps.sampling_rate
            floor = 2 * ridge if sampled == 1 else 20 / (sampled * rows)
            found = whiten_exactly(ask, method, encoder, floor=floor)
            imbalance = _imbalance(plan) ** (1 if method.amount else 0.5) * weights.max()
        events = encoder.baseline.event_share if encoder.baseline else method.event_share
        step = replace(method, rows=max(1, round(rows)), event_share=events).step(
            square=found.square, top=found.top, noise=noise
        )
        loss_scale = method.nominal.clip_norm / step.clip_norm
        hidden = scenario.model.hidden if method.network else ()
        return cls(
            layers=Layers((*encoder.input_shape, *hidden, encoder.outputs)),
            target=target,
            basis=Basis(found.whitening, target.shift, target.stretch, loss_scale),
            rate_factor=step.rate / method.nominal.rate / (loss_scale * target.filled * imbalance),
            momentum=scenario.training.momentum or 0.0,
            ridge=ridge * target.filled,
            tilt=np.log(weights) - np.log(weights).mean(),
        )

    def start(self, first_weights: Weights) -> Weights:
        """Training starts from the constant model."""
        return self.layers.rescaled(first_weights, level=self.target.constant + self.tilt)

    def step(
        self, weights: Weights, proposed: Weights, velocity: Weights | None, *, distance: float
    ) -> tuple[Weights, Weights]:
        """The next weights and velocity, from those that the strategy has `proposed`.

        `distance` is the sum of the round's rates. With a ridge the momentum is Nesterov's, which
        converges at a rate where the plain kind can cycle.
        """
        change = proposed - weights
        if self.ridge:
            gradient = self.layers.ridge_gradient(weights, self.basis.whitening)
            change -= np.float32(distance * self.ridge) * gradient
        momentum = np.float32(self.momentum)
        velocity = change if velocity is None else momentum * velocity + change
        return weights + (change + momentum * velocity if self.ridge else velocity), velocity

    def untilted(self, weights: Weights) -> Weights:
        return self.layers.rescaled(weights, level=-self.tilt)

    def released(self, weights: Weights) -> Weights:
        """The trained weights as a model of the encoder's own features and target."""
        level = self.level + (1 - self.slope) * self.tilt
        corrected = self.layers.rescaled(weights, level=level, slope=self.slope)
        return self.layers.folded(corrected, self.basis)


def of_filled_rows(ask: Ask, target: Target) -> Ask:
    """Means over the rows that have a target, from means over the public count."""

    def rescaled(query: RowSum) -> list[Mean] | None:
        found, filled = ask(query), target.filled
        return found and [Mean(each.values / filled, each.deviation / filled) for each in found]

    return rescaled


def gradient_noise(plan: Plan) -> float:
    """The deviation of the whole run's mean gradient, over the clip norm."""
    sites = [plan.sites[site] for site in plan.metadata.trainers]
    share, first = plan.cohorts.size / len(sites), sites[0]
    if plan.mode.pools_batches:
        noise = plan.exposure.noise_multiplier(first.costs.round)
        noise *= plan.aggregation.noise_factor(plan.cohorts.size)
        noise /= first.steps.sampling_rate * sum(plan.metadata.rows) * share
    else:
        each = (s.weight * s.steps.noise_multiplier / s.steps.sampling_rate / s.rows for s in sites)
        noise = math.hypot(*each) / sum(site.weight for site in sites) / math.sqrt(share)
    return noise / math.sqrt(plan.rounds * first.steps.steps)


def _imbalance(plan: Plan) -> float:
    """About the most that a row counts in a round, over what it counts in a mean of all rows."""
    sites = [plan.sites[site] for site in plan.metadata.trainers]
    return max(site.weight / site.rows for site in sites) * len(sites) / plan.cohorts.size
