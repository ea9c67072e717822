"""A round of training at a host's sites: from the server's weights to what each site replies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.control import Control, Vector
from fedsim.clients.examples import Examples
from fedsim.clients.ledger import Ledger
from fedsim.clients.masking import field_of
from fedsim.data.encoding import Encoder
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Trainer, get_weights
from fedsim.dp.sgd.noise import gaussians, round_to_noise_grid
from fedsim.errors import ProtocolError
from fedsim.plan.learner import calibrated_loss, loss_of, module_of
from fedsim.plan.plan import Plan
from fedsim.plan.sums import SiteContribution, gradient_unit
from fedsim.settings import load_object


class LocalTraining:
    """Trains together all the sites that were sent the same model."""

    def __init__(
        self,
        plan: Plan,
        examples: Examples,
        encoder: Encoder,
        ledger: Ledger,
        stream_for: Callable[[Message], SecretStream],
    ) -> None:
        scenario = plan.scenario
        self._plan, self._ledger, self._stream_for = plan, ledger, stream_for
        self._examples, self._module = examples, module_of(plan, encoder)
        self._size = get_weights(self._module).size
        self._correction = load_object(scenario.training.correction)
        self._use_loss(1.0)
        self._poison = {
            plan.census.names.index(poison.site): poison.scale for poison in scenario.faults.poison
        }

    def _use_loss(self, scale: float) -> None:
        plan, self._loss_scale = self._plan, scale
        self._trainer = Trainer(
            self._module,
            calibrated_loss(plan, scale) if plan.method else loss_of(plan),
            optimiser=plan.strategy_optimiser,
            device=plan.scenario.engine.device,
            gradients=plan.scenario.training.gradients or "fastest",
            batch_invariant=plan.reproducible,
        )

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        if self._plan.method:
            self._examples.use(messages[0].content.get(wire.BASIS))
            if self._examples.loss_scale != self._loss_scale:
                self._use_loss(self._examples.loss_scale)
        groups: dict[tuple[int, float], list[int]] = {}
        for position, message in enumerate(messages):
            key = (id(message.content.get(wire.ARRAYS)), _proximal_mu(message))
            groups.setdefault(key, []).append(position)
        replies: dict[int, Message] = {}
        for positions in groups.values():
            answered = self._answer([messages[position] for position in positions])
            replies.update(zip(positions, answered, strict=True))
        return [replies[position] for position in range(len(messages))]

    def _answer(self, messages: list[Message]) -> list[Message]:
        plan, weights = self._plan, wire.vector_of(messages[0], wire.ARRAYS, size=self._size)
        if plan.noised and plan.cohorts.secret_rate is None:
            for message in messages:
                site = message.metadata.dst_node_id
                events = (plan.sites[site].costs.round,)
                self._ledger.book(site, wire.TRAIN, wire.number_of(message), events)
        if plan.scenario.one_step_a_round:
            return self._gradient_sums(messages, weights)
        if plan.sums_only:
            return self._contributions(messages, weights)
        return self._models(messages, weights)

    def _models(self, messages: list[Message], weights: Vector) -> list[Message]:
        """Local noise: each site's own model, which its DP-SGD has made private."""
        controls: list[Control | None] = [None] * len(messages)
        if wire.CONTROL in messages[0].content:
            server = wire.vector_of(messages[0], wire.CONTROL, size=self._size)
            controls = [Control.of(message, server, self._ledger) for message in messages]
        jobs = [self._job(*each) for each in zip(messages, controls, strict=True)]
        updates = self._train(messages, weights, jobs)
        replies = []
        for message, job, control, update in zip(messages, jobs, controls, updates, strict=True):
            arrays = {wire.VALUES: weights + update}
            if control is not None:
                distance = np.broadcast_to(job.learning_rate, job.plan.steps).sum()
                change = control.change(update, distance=float(distance))
                control.keep(message, change, self._ledger)
                arrays[wire.control_key(wire.VALUES)] = change
            weight = self._plan.sites[message.metadata.dst_node_id].weight
            replies.append(_reply(message, arrays, weight))
        return replies

    def _gradient_sums(self, messages: list[Message], weights: Vector) -> list[Message]:
        """Shared or central noise: one step's clipped sum, with the site's share of the noise."""
        sums = self._trainer.noisy_sums(weights, [self._job(message) for message in messages])
        unit = np.float64(gradient_unit(self._plan))
        return [
            _reply(message, {wire.VALUES: total / unit}, 1.0)
            for message, total in zip(messages, sums, strict=True)
        ]

    def _contributions(self, messages: list[Message], weights: Vector) -> list[Message]:
        """Site-level privacy: the whole update, clipped, with the site's share of the noise."""
        plan = self._plan
        sites = [plan.sites[message.metadata.dst_node_id] for message in messages]
        jobs = [self._job(message) for message in messages]
        clip_norm = None
        if plan.scenario.privacy.clip_norm is not None:
            # Any norm that the server names is safe, since the vectors are in units of it.
            clip_norm = field_of(messages[0], wire.CLIP_NORM, float, record=wire.CONFIG)
            if not 1e-12 <= clip_norm <= 1e12:
                raise ProtocolError("The request's clip norm is out of range.")
        shares = np.array([site.weight for site in sites]) / plan.largest_weight
        updates = self._train(messages, weights, jobs)
        vectors: NDArray[Any] = SiteContribution.of(plan, clip_norm).vectors(updates, shares)
        share = plan.aggregation.site_share(plan.cohorts.size)
        if plan.noised and share:
            deviations = np.array([[site.costs.round.noise_multiplier * share] for site in sites])
            streams = [job.stream.derive("update noise") for job in jobs]
            noise = gaussians(streams, steps=1, count=vectors.shape[1]).numpy()[:, 0]
            vectors = round_to_noise_grid(vectors + deviations * noise, deviations)
        return [
            _reply(message, {wire.VALUES: vector}, 1.0)
            for message, vector in zip(messages, vectors, strict=True)
        ]

    def _job(self, message: Message, control: Control | None = None) -> Job:
        site = message.metadata.dst_node_id
        steps = self._plan.sites[site].steps
        rate = wire.learning_rate_of(message)
        return Job(
            self._examples.shard(site),
            steps,
            self._stream_for(message),
            rate or self._plan.learning_rates(wire.number_of(message), steps.steps),
            None if control is None else control.offset,
            public_size=self._plan.sites[site].rows,  # blanks are counted, and add nothing
        )

    def _train(self, messages: list[Message], weights: Vector, jobs: list[Job]) -> Vector:
        mu = _proximal_mu(messages[0])
        updates = self._trainer.train(weights, jobs, proximal_mu=mu, correction=self._correction)
        for message, update in zip(messages, updates, strict=True) if self._poison else ():
            update *= self._poison.get(message.metadata.dst_node_id, 1.0)
        return updates


def _proximal_mu(message: Message) -> float:
    config = message.content.get(wire.CONFIG)
    mu = config.get(wire.PROXIMAL_MU, 0.0) if config else 0.0
    if not isinstance(mu, int | float) or not 0 <= mu < math.inf:
        raise ProtocolError("The request's proximal term must be a number, and not negative.")
    return mu


def _reply(message: Message, arrays: dict[str, NDArray[Any]], weight: float) -> Message:
    if not all(np.isfinite(values).all() for values in arrays.values()):
        return wire.failure(message, wire.Failure.DIVERGED, "Its update is not finite.")
    return wire.weighted_reply(message, arrays, weight)
