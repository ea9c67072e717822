"""A site's part in training where its examples are a Dataset: its rounds, and its metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Message
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from fedsim.clients.ledger import Ledger
from fedsim.clients.training.examples import span_of
from fedsim.clients.training.learner import with_weights
from fedsim.clients.training.metric_sums import MetricSums
from fedsim.clients.training.rounds import LocalTraining
from fedsim.data.datasets import Factory, open_dataset
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import DatasetShard, Loss, get_weights, set_weights
from fedsim.dp.sgd.datasets import Dataset
from fedsim.dp.sgd.devices import find_device
from fedsim.dp.sgd.modules.example_runner import ExampleRunner, accuracy, value_of
from fedsim.dp.sgd.modules.preparation import set_training_mode
from fedsim.dp.sgd.weights import trainable
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.learner import loss_of, module_of
from fedsim.plan.model_queries import HeldOutMetrics, ModelQuery
from fedsim.plan.plan import Plan
from fedsim.settings import load_object

MOST_TRIED = 20


class DatasetExamples:
    """Each site's training or held-out items, as a shard."""

    def __init__(self, plan: Plan, rows: Rows, datasets: Mapping[int, Dataset]) -> None:
        collate, numbers = load_object(plan.scenario.training.collate), np.asarray(rows.features)
        self.shards = {
            site: DatasetShard(dataset, numbers[span_of(rows, site), 0], collate=collate)
            for site, dataset in datasets.items()
        }

    def shard(self, site: int) -> DatasetShard:
        return self.shards[site]


class ExampleScorer:
    """The plan's loss and metrics, of one example at a time."""

    def __init__(self, plan: Plan, *, device: str) -> None:
        self._device, given = find_device(device), plan.scenario.training.own_metrics
        self.module = module_of(plan, Encoder(layout=plan.metadata.layout)).to(self._device).eval()
        self.metrics: dict[str, Loss] = {name: load_object(each) for name, each in given.items()}
        self.metrics = self.metrics or {"accuracy": accuracy}
        self.runner = ExampleRunner(self.module, loss_of(plan), self.metrics)

    def values(
        self, weights: NDArray[np.float32], shard: DatasetShard, stream: SecretStream, *, count: int
    ) -> Floats:
        """For `count` evenly spaced examples: each metric, then the loss. NaN is a failure."""
        values = np.full((count, len(self.metrics) + 1), np.nan)
        seeds = (stream.words(2 * count) >> np.uint64(2)).reshape(count, 2).tolist()
        for number, (own, (to_read, to_run)) in enumerate(zip(values, seeds, strict=True)):
            if (example := shard.read(number * len(shard) // count, to_read)) is None:
                continue
            set_weights(self.module, weights)  # the last example's code may have changed them
            with self.runner.alone(to_run), torch.no_grad():
                try:
                    example = example.to(self._device)
                    outputs, own[-1] = self.runner.run(example)
                except Exception as error:  # a user's code may fail in any way
                    shard.note_failure(error)
                    continue
                for place, metric in enumerate(self.metrics.values()):
                    with suppress(Exception):
                        own[place] = value_of(metric, outputs, example.target)
        return values


class DatasetLearner:
    """What `Learner` is to tables. It opens each site's Dataset, in the process that hosts it."""

    def __init__(
        self, plan: Plan, train: Rows, test: Rows, ledger: Ledger, factory: Factory
    ) -> None:
        self._plan, names, datasets = plan, plan.metadata.names, {}
        for site in np.union1d(train.sites, test.sites).tolist():
            datasets[site] = open_dataset(factory, names[site])
            numbers = (np.asarray(rows.features)[span_of(rows, site)] for rows in (train, test))
            if max(each.max(initial=0) for each in numbers) >= len(datasets[site]):
                raise InputError(f"The Dataset of {names[site]} has shrunk since it was counted.")
        self._train, self._test = (DatasetExamples(plan, rows, datasets) for rows in (train, test))
        self._scorer = ExampleScorer(plan, device=plan.scenario.engine.device)
        encoder = Encoder(layout=plan.metadata.layout)
        self._training = LocalTraining(plan, self._train, encoder, ledger)

    def round(
        self, messages: Sequence[Message], streams: Sequence[SecretStream]
    ) -> Callable[[], list[Message]]:
        return self._training(messages, streams)

    def steps(
        self,
        query: ModelQuery,
        public: Arrays,
        message: Message,
        streams: Mapping[int, SecretStream],
    ) -> NDArray[np.int64]:
        """The exact sum at each site that has a stream. One unit moves it by at most 1."""
        sums = MetricSums.of(self._plan)
        if query != HeldOutMetrics(cells=sums.size):
            raise ProtocolError("The request's score is not the plan's.")
        weights = get_weights(with_weights(self._scorer.module, public))
        totals = []
        for site, stream in streams.items():
            shard, seeds = self._test.shard(site), stream.derive("examples")
            own = self._training.weights_at(site, weights)
            totals.append(sums.steps(self._scorer.values(own, shard, seeds, count=len(shard))))
        return np.stack(totals)

    def inspect(self, asked: "Inspection") -> list["Findings"]:
        """Exact, so only a simulation's engine calls it. No message can."""
        found = []
        for site, shard in self._test.shards.items():
            count, own = math.ceil(asked.share * len(shard)), self._train.shard(site)
            stream = SecretStream.from_seed(self._plan.scenario.seed, site, "held out")
            shard.failures = 0
            weights = self._training.weights_at(site, asked.weights)
            values = self._scorer.values(weights, shard, stream, count=count)
            failure = own.first_failure or shard.first_failure
            found.append(Findings(site, values, own.failures + shard.failures, failure))
        return found


@dataclass(frozen=True)
class Inspection:
    """The analyst's question: how these weights do on a `share` of the held-out examples."""

    weights: NDArray[np.float32]
    share: float = 1.0


@dataclass(frozen=True)
class Findings:
    """One site's answer: `Scorer.values`, and how often an example has failed, and why at first."""

    site: int
    values: Floats
    failures: int
    first_failure: str


def try_examples(plan: Plan, factory: Factory, rows: Rows) -> None:
    """Raises InputError if none of a few examples gives a gradient and every metric.

    A simulation does this before anything is charged. It tells the analyst of a mistake that would
    leave only noise to train on, and decides nothing else.
    """
    scorer, problem = ExampleScorer(plan, device="cpu"), ""
    wanted = set(plan.scenario.training.own_metrics)
    picked = rows.take(np.unique(np.linspace(0, len(rows) - 1, MOST_TRIED).astype(np.int64)))
    for site in np.unique(picked.sites).tolist():
        name = plan.metadata.names[site]
        shard = DatasetExamples(plan, picked, {site: open_dataset(factory, name)}).shard(site)
        for unit in range(len(shard)):
            part = "Reading it"
            try:
                if (example := shard.read(unit, 0)) is None:
                    raise RuntimeError
                with scorer.runner.alone(0), torch.enable_grad():
                    part = "The model or the loss"
                    set_training_mode(scorer.module)
                    outputs, loss = scorer.runner.run(example)
                    torch.autograd.grad(
                        loss, [*trainable(scorer.module).values()], allow_unused=True
                    )
                    for metric in sorted(wanted):
                        part = f"The metric {metric!r}"
                        with torch.no_grad():
                            value_of(scorer.metrics[metric], _detached(outputs), example.target)
                return
            except Exception as error:  # a user's code may fail in any way
                cause = f"{type(error).__name__}: {error}" if example else shard.first_failure
                problem = problem or f"{part} fails, at {name}, with {cause}"
    raise InputError(
        f"None of {len(picked)} examples can be used, each as a batch of one. {problem}"
    )


def _detached(outputs: object) -> object:
    return tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
