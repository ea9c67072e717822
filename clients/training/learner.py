"""A site's part in training: its rows as the model sees them, its rounds, and its model's sums."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray
from torch import nn

from fedsim.calibrated.row_sums import Seen
from fedsim.clients import messages as wire
from fedsim.clients.ledger import Ledger
from fedsim.clients.masking import field_of
from fedsim.clients.training.examples import Examples, span_of
from fedsim.clients.training.halves import local_layers_of
from fedsim.clients.training.metric_sums import LossSum
from fedsim.clients.training.rounds import LocalTraining
from fedsim.clients.training.scorecard import scorecard_for
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Shard, get_weights, set_weights
from fedsim.errors import ProtocolError
from fedsim.models import outputs_of
from fedsim.plan.learner import module_of, sent_boosted_model
from fedsim.plan.model_queries import (
    BASELINE,
    BASIS,
    WEIGHTS,
    CalibrationSum,
    HeldOutLoss,
    HeldOutScore,
    ModelQuery,
)
from fedsim.plan.plan import Plan

_VALUES_A_BLOCK = 1 << 20
_MOST_PUBLIC_ROWS = 1024


def with_weights(module: nn.Module, public: Arrays) -> nn.Module:
    """The module, given the weights that came with a request."""
    weights = public.get(WEIGHTS, np.zeros(0))
    if weights.shape != get_weights(module).shape:
        raise ProtocolError("The request's weights do not fit the model.")
    set_weights(module, weights.astype(np.float32))
    return module


class Learner:
    """With no `encoder`, each request brings one."""

    def __init__(
        self, plan: Plan, train: Rows, test: Rows, ledger: Ledger, encoder: Encoder | None
    ) -> None:
        self._plan, self._rows, self._test, self._ledger = plan, train, test, ledger
        self._is_sent_encoder, self._encoder_text = encoder is None, ""
        if encoder:
            self._use(encoder)

    def round(
        self, messages: Sequence[Message], streams: Sequence[SecretStream]
    ) -> Callable[[], list[Message]]:
        """Checks the requests, and gives the call that trains and replies."""
        self._receive_encoder(messages[0])
        return self._training(messages, streams)

    def steps(
        self,
        query: ModelQuery,
        public: Arrays,
        message: Message,
        streams: Mapping[int, SecretStream],
    ) -> NDArray[np.int64]:
        """The exact sum at each site that has a stream. One unit moves it by at most 1."""
        self._receive_encoder(message)
        if isinstance(query, CalibrationSum):
            return self._calibration_sums(query, public, streams)
        encoder, sites = self._scored_encoder(public), list(streams)
        if isinstance(query, HeldOutScore):
            return self._scores(query, encoder, public, sites)
        assert isinstance(query, HeldOutLoss)
        rows, predictions = self._held_out(encoder, public, sites)
        spans = (span_of(rows, site) for site in sites)
        return np.stack([LossSum(encoder).steps(predictions[s], rows.targets[s]) for s in spans])

    def _use(self, encoder: Encoder) -> None:
        if encoder.layout != self._plan.metadata.layout:
            raise ProtocolError("The request's encoder is for other columns than the plan's.")
        self._encoder = encoder
        if not self._plan.mode.boosts:  # or it gives nothing but the score
            self._examples = Examples(self._plan, self._rows, encoder)
            self._training = LocalTraining(self._plan, self._examples, encoder, self._ledger)

    def _receive_encoder(self, message: Message) -> None:
        if self._is_sent_encoder:
            text = field_of(message, "json", str, record=wire.ENCODER)
            if text != self._encoder_text:
                self._use(Encoder.model_validate_json(text))
                self._encoder_text = text

    def _module(self, public: Arrays) -> nn.Module:
        if self._plan.mode.boosts:
            return sent_boosted_model(self._encoder, public)
        return with_weights(module_of(self._plan, self._encoder), public)

    def _scored_encoder(self, public: Arrays) -> Encoder:
        if not (baseline := self._encoder.baseline):
            return self._encoder
        try:
            return self._encoder.with_baseline(baseline.with_fitted(public[BASELINE]))
        except (KeyError, ValueError):
            raise ProtocolError("The request's baseline does not fit the model.") from None

    def _held_out(self, encoder: Encoder, public: Arrays, sites: list[int]) -> tuple[Rows, Floats]:
        """One row for each unit, and what its site's model predicts for it."""
        rows = self._test.of_sites(sites)
        if self._plan.scenario.privacy.unit == "person" and rows.persons is not None:
            starts = (np.diff(rows.sites, prepend=-1) != 0) | (
                np.diff(rows.persons, prepend=-1) != 0
            )
            rows = rows.take(np.flatnonzero(starts))  # a person's first row stands for them all
        module, features = self._module(public), encoder.features(rows.features)
        if not local_layers_of(self._plan):
            return rows, encoder.predictions(self._outputs(module, features))
        shared, outputs = get_weights(module), []
        for site in sorted(sites):
            set_weights(module, self._training.weights_at(site, shared))
            outputs.append(self._outputs(module, features[span_of(rows, site)]))
        return rows, encoder.predictions(np.concatenate(outputs))

    def _scores(
        self, query: HeldOutScore, encoder: Encoder, public: Arrays, sites: list[int]
    ) -> NDArray[np.int64]:
        scorecard = scorecard_for(encoder, bins=query.bins, threshold=query.threshold)
        if query.cells != scorecard.size:
            raise ProtocolError("The request's score is not the plan's.")
        rows, predictions = self._held_out(encoder, public, sites)
        parts = np.zeros(len(rows), np.int64)
        if query.groups:
            parts = rows.group_numbers(encoder.layout, query.group_column, query.groups)
        totals = np.zeros((len(sites), *query.shape), np.int64)
        for total, span in zip(totals, (span_of(rows, site) for site in sites), strict=True):
            for part in np.unique(parts[span][parts[span] >= 0]).tolist():
                own = parts[span] == part
                total[part] = scorecard.steps(predictions[span][own], rows.targets[span][own])
        return totals.reshape(len(sites), -1)

    def _outputs(self, module: nn.Module, features: NDArray[np.number]) -> NDArray[np.float32]:
        classes, apart = self._encoder.layout.classes, self._plan.scenario.model.factory is not None
        return outputs_of(module, features, classes=len(classes), apart=apart)

    def _calibration_sums(
        self, asked: CalibrationSum, public: Arrays, streams: Mapping[int, SecretStream]
    ) -> NDArray[np.int64]:
        query, encoder = asked.row_sum(public), self._encoder
        module = self._module(public) if WEIGHTS in public else None
        basis = {n.removeprefix(BASIS): each for n, each in public.items() if n.startswith(BASIS)}
        self._examples.use(wire.pack(basis) if basis else None)
        blank = Seen(np.zeros((1, *encoder.input_shape), "f"), *np.zeros((2, 1, encoder.outputs)))
        try:
            fits = all(
                len(each) <= _MOST_PUBLIC_ROWS and (each.ndim == 1 or name == "matrix")
                for name, each in query.public.items()
            )
            fits = fits and query.steps(blank, np.ones(1), bounded=True).size == query.size
        except (LookupError, ValueError, TypeError):
            fits = False
        if not fits:
            raise ProtocolError("The request's sum does not fit the model.")
        totals = np.zeros((len(streams), query.size), np.int64)
        for total, (site, stream) in zip(totals, streams.items(), strict=True):
            if module is not None and local_layers_of(self._plan):
                set_weights(module, self._training.weights_at(site, public[WEIGHTS].astype("f")))
            shard = self._examples.shard(site)
            sizes = np.diff(shard.unit_starts)
            if self._plan.mode.protects_sites and len(sizes):
                sizes = sizes.sum(keepdims=True)
            shares, rows = np.repeat(1 / sizes, sizes), np.arange(len(shard.features))
            if query.sampling_rate < 1:  # only to save time: it is booked as if it had every row
                rows = rows[stream.derive("sample").uniform(len(rows)) < query.sampling_rate]
            step = _VALUES_A_BLOCK // max(shard.features.shape[1], query.width) + 1
            for start in range(0, len(rows), step):
                block = slice(start, start + step)
                part = block if query.sampling_rate == 1 else rows[block]
                seen = self._seen(shard, part, module)
                total += query.steps(seen, shares[part], bounded=self._plan.noised)
        return totals

    def _seen(
        self, shard: Shard, part: slice | NDArray[np.int64], module: nn.Module | None
    ) -> Seen:
        classes = len(self._encoder.layout.classes)
        # With few outputs, arithmetic is many times faster when each one's values are adjacent.
        features, labels = shard.features[part], shard.targets[None, part]
        targets = labels == np.arange(classes)[:, None] if classes else labels
        scores = np.zeros(targets.shape[::-1], "f", order="F")
        if module is not None:
            scores = self._outputs(module, features)
        return Seen(np.asarray(features), targets.T.astype(float), np.asfortranarray(scores, float))
