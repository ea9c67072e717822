"""A round of training at a host's sites: from the server's weights to what each site replies."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.flattening import Part, RunningSum, add_rows, flatten
from fedsim.clients.ledger import Ledger
from fedsim.clients.training.algorithm import SiteReply, Vector
from fedsim.clients.training.examples import Examples, SiteExamples
from fedsim.clients.training.halves import HalvesAtWork, halves_for, local_layers_of
from fedsim.clients.training.local_layers import LocalLayers
from fedsim.data.encoding import Encoder
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import DatasetShard, Job, Trainer, get_weights
from fedsim.plan.learner import calibrated_loss, loss_of, module_of
from fedsim.plan.modes import Released
from fedsim.plan.plan import Plan
from fedsim.settings import load_object


class LocalTraining:
    """Trains a host's sites together."""

    def __init__(
        self,
        plan: Plan,
        examples: SiteExamples,
        encoder: Encoder,
        ledger: Ledger,
    ) -> None:
        scenario = plan.scenario
        self._plan, self._ledger = plan, ledger
        self._examples, self._module = examples, module_of(plan, encoder)
        self._size = get_weights(self._module).size
        self._local = LocalLayers.of(self._module, local_layers_of(plan))
        self._correction = load_object(scenario.training.correction)
        self._use_loss(1.0)
        self._poison = {
            plan.metadata.names.index(poison.site): poison.scale
            for poison in scenario.faults.poison
        }

    def weights_at(self, site: int, weights: Vector) -> Vector:
        """The site's own model: these weights, but for any layers that stay there."""
        return self._local.within(weights, self._ledger.last_state(site))

    def _use_loss(self, scale: float) -> None:
        plan, self._loss_scale = self._plan, scale
        self._trainer = Trainer(
            self._module,
            calibrated_loss(plan, scale) if plan.method else loss_of(plan),
            optimizer=plan.strategy_optimizer,
            device=plan.scenario.engine.device,
            gradients=plan.scenario.training.gradients or "fastest",
            precision=plan.scenario.training.precision or "float32",
            batch_invariant=plan.reproducible,
        )

    def __call__(
        self, messages: Sequence[Message], streams: Sequence[SecretStream]
    ) -> Callable[[], list[Message]]:
        if self._plan.method and isinstance(self._examples, Examples):
            self._examples.use(messages[0].content.get(wire.BASIS))
            if self._examples.loss_scale != self._loss_scale:
                self._use_loss(self._examples.loss_scale)
        vectors: dict[int, Vector] = {}  # sites are sent the same records, which are read once
        works = [self._work(*each, vectors) for each in zip(messages, streams, strict=True)]
        is_summed = all(wire.SUMMED in message.content for message in messages)
        return partial(self._sum if is_summed else self._replies, works)

    def _released(
        self, works: Sequence["_SiteWork"]
    ) -> Iterator[tuple[list["_SiteWork"], Released]]:
        groups: dict[float, list[_SiteWork]] = {}
        for work in works:
            mu = work.halves.terms.proximal_mu if work.halves else 0.0
            groups.setdefault(mu, []).append(work)
        for mu, group in groups.items():
            cohort = _Cohort(self._trainer, group, mu, self._correction, self._poison)
            for released in self._plan.mode.release(self._plan, cohort):
                yield [group[place] for place in released.places], released

    def _replies(self, works: Sequence["_SiteWork"]) -> list[Message]:
        replies = {
            id(work.message): self._reply(work, values)
            for some, released in self._released(works)
            for work, values in zip(some, released.vectors(), strict=True)
        }
        return [replies[id(work.message)] for work in works]

    def _sum(self, works: Sequence["_SiteWork"]) -> list[Message]:
        """The sum of what `_replies` gives, in memory that does not grow with the sites."""
        # A reproducible run rounds each site's model as its own reply does, to match to the bit.
        is_plain = not (self._plan.reproducible or any(work.halves for work in works))
        total = RunningSum()
        for some, released in self._released(works):
            if is_plain and np.isfinite(released.rows).all():
                self._add(total, [work.site for work in some], released)
                continue
            for work, values in zip(some, released.vectors(), strict=True):
                if (reply := self._reply(work, values)).has_error():
                    return [reply]  # which ends the run
                total.add(*flatten(reply.content, weight_key=wire.WEIGHT), [work.site])
        if is_plain and self._plan.mode.sends_models:  # each is its start plus its update
            for key, start in {id(work.weights): work.weights for work in works}.items():
                weight = sum(self._weight(work.site) for work in works if id(work.weights) == key)
                add_rows(total.vector[1:], start[None], np.array([weight], float))
        return [total.reply(works[0].message)]

    def _add(self, total: RunningSum, sites: list[int], released: Released) -> None:
        _, rows, scales, votes = released
        weights, size = np.array([*map(self._weight, sites)], float), rows.shape[1]
        if total.form is None:
            one = released._replace(rows=rows[:, :0]).vectors()
            part = Part(wire.ARRAYS, wire.VALUES, str(one.dtype), (size + one.shape[1],))
            total.add((part,), np.zeros(1 + part.shape[0]), [])
        total.sites += sites
        total.vector[0] += weights.sum()
        add_rows(total.vector[1 : 1 + size], rows, weights if scales is None else weights * scales)
        if votes is not None:
            total.vector[-1] += weights @ votes

    def _weight(self, site: int) -> float:
        return self._plan.sites[site].weight if self._plan.mode.sends_models else 1.0

    def _work(
        self, message: Message, stream: SecretStream, known: dict[int, Vector]
    ) -> "_SiteWork":
        def vector(record: str) -> Vector:
            if (key := id(message.content.get(record))) not in known:
                known[key] = wire.vector_of(message, record, size=self._size)
                known[key].flags.writeable = False
            return known[key]

        plan, site, weights = self._plan, message.metadata.dst_node_id, vector(wire.ARRAYS)
        steps, halves = plan.sites[site].steps, None
        rate = wire.learning_rate_of(message) or plan.learning_rates(
            wire.number_of(message), steps.steps
        )
        if kinds := halves_for(plan, message.content):
            halves = HalvesAtWork(
                [kind() for kind in kinds],
                message,
                self._ledger,
                weights=weights,
                vectors={name: vector(name) for kind in kinds for name in kind.vectors},
                learning_rates=np.broadcast_to(rate, steps.steps),
                momentum=plan.strategy_optimizer.momentum,
                local=self._local,
            )
        job = Job(
            self._examples.shard(site),
            steps,
            stream,
            rate,
            halves.terms.offset if halves else None,
            public_size=plan.sites[site].rows,  # blanks are counted, and add nothing
        )
        return _SiteWork(message, weights, job, halves)

    def _reply(self, work: "_SiteWork", values: NDArray[Any]) -> Message:
        arrays, given = {wire.VALUES: values}, SiteReply(values)
        if self._plan.mode.sends_models:
            given = work.halves.finish(values.copy()) if work.halves else given
            arrays = {wire.VALUES: work.weights + given.update}
            arrays |= {wire.sent_key(name): each for name, each in given.sent.items()}
        finite = all(np.isfinite(each).all() for each in arrays.values())
        if not (finite and math.isfinite(sum(given.reported.values()))):
            return wire.failure(work.message, wire.Failure.DIVERGED, "Its update is not finite.")
        reply = wire.weighted_reply(work.message, arrays, self._weight(work.site))
        if given.reported:
            reply.content.metric_records[wire.METRICS].update(given.reported)
        return reply


class _SiteWork(NamedTuple):
    message: Message
    weights: Vector
    job: Job
    halves: HalvesAtWork | None

    @property
    def site(self) -> int:
        return self.message.metadata.dst_node_id


class _Cohort:
    """A `CohortRound` of sites that are pulled alike towards where they start."""

    def __init__(
        self,
        trainer: Trainer,
        group: Sequence[_SiteWork],
        proximal_mu: float,
        correction: Any,
        poison: Mapping[int, float],
    ) -> None:
        starts = [work.halves.start if work.halves else work.weights for work in group]
        self._weights = starts[0] if len({*map(id, starts)}) == 1 else np.stack(starts)
        self._trainer, self._poison = trainer, poison
        self._proximal_mu, self._correction = proximal_mu, correction
        self.sites: Sequence[int] = [work.site for work in group]
        self.jobs: Sequence[Job] = [work.job for work in group]
        self.clip_norm: object = wire.config_of(group[0].message).get(wire.CLIP_NORM)

    def updates(self) -> Iterator[tuple[list[int], Vector]]:
        for places, updates in self._trainer.each_update(
            self._weights, self.jobs, proximal_mu=self._proximal_mu, correction=self._correction
        ):
            for place, update in zip(places, updates, strict=True) if self._poison else ():
                update *= self._poison.get(self.sites[place], 1.0)
            yield places, updates

    def is_blank(self, place: int) -> bool:
        shard = self.jobs[place].shard
        return not (shard.examples_read if isinstance(shard, DatasetShard) else shard.unit_count)

    def gradient_sums(self) -> Vector:
        return self._trainer.noisy_sums(self._weights, self.jobs)
