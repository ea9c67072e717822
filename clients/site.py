"""The site, simulated or deployed: it admits, computes, clips, books, noises and masks."""

import hashlib
import hmac
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.host import Host
from fedsim.clients.ledger import Booking, Entries, Ledger
from fedsim.clients.masking import Answer, Guard, Masking, stage_of
from fedsim.clients.requests import Request, digest_of
from fedsim.data.datasets import Factory, GivenDatasets
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.events import Gaussian, merge
from fedsim.dp.queries import CodedTable, Query
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.dp.queries.query import clipped_steps
from fedsim.dp.randomness import SecretStream
from fedsim.errors import ProtocolError
from fedsim.plan.model_queries import ModelQuery
from fedsim.plan.plan import Plan
from fedsim.plan.stages import Stage, StagedPlan
from fedsim.secagg import RoundTerms

if TYPE_CHECKING:
    from fedsim.clients.training.datasets import DatasetLearner
    from fedsim.clients.training.learner import Learner

AnyPlan = TypeVar("AnyPlan", bound=StagedPlan)

_WORK_A_SITE = 200  # messages and masks, in rows
_ROUNDING = 1e-9  # in shares; each allowance's noise holds twice this back


class PlanGuard(Guard):
    """Admits only what the plan has paid for, masked as agreed, under enough of others' noise."""

    def __init__(self, plan: StagedPlan, ledger: Ledger) -> None:
        self._plan, self._aggregation, self._ledger = plan, plan.aggregation, ledger
        self._cohort_sizes: dict[int, int] = {}
        self._cohort: tuple[int, frozenset[int]] = (0, frozenset())
        self._parsed: tuple[tuple[object, ...], Request] | None = None

    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        site, purpose = message.metadata.dst_node_id, message.metadata.message_type
        plan, number = self._plan, wire.number_of(message)
        if stage := plan.stage(purpose):
            planned = number < stage.max_calls and site in plan.sites_in(stage)
        else:
            planned = purpose == wire.TRAIN and site in self._eligible(number)
        if not planned:
            raise ProtocolError(f"The plan has no {purpose!r:.40} request {number} for this site.")
        last = self._ledger.last(site, purpose)
        repeats = bool(stage and last and last.number == number and plan.may_repeat(stage))
        if not repeats:
            self._ledger.check_new(site, purpose, number)
        self._check_masking(message, terms)
        if stage and stage_of(message) in (None, "input"):
            spent = self.spent(site, stage) + math.fsum(self.request(message, stage).shares)
            if stage.cost and not repeats and spent > 1 + _ROUNDING:
                raise ProtocolError("The request costs more than the plan leaves for its stage.")

    def request(self, message: Message, stage: Stage) -> Request:
        """A host's sites are all sent the same records, which are read once."""
        records = (stage, *(each for name, each in message.content.items() if name != wire.MASKING))
        known, request = self._parsed or ((), None)
        if request is None or [*map(id, known)] != [*map(id, records)]:
            request, layout = Request.of(message, stage), self._plan.metadata.layout
            columns = {name for each in request.queries for name in getattr(each, "columns", ())}
            if not columns <= layout.table_columns.keys():
                raise ProtocolError("The request's queries are not of the plan's columns.")
            self._parsed = records, request
        return request

    def spent(self, site: int, stage: Stage) -> float:
        """The share of the stage's allowance that the site has used: its privacy filter."""
        last = self._ledger.last(site, stage.purpose)
        return last.spent if last else 0.0

    def noise_share(self, site: int) -> float:
        """The site's share of the noise in the sum that it was last admitted to."""
        return self._aggregation.site_share(self._cohort_sizes.get(site, 1))

    def binding(self, message: Message) -> bytes:
        if not self._aggregation.confirms_survivors:
            return b""
        purpose = message.metadata.message_type.encode()
        return hashlib.sha256(purpose + digest_of(message.content)).digest()

    def _check_masking(self, message: Message, terms: RoundTerms | None) -> None:
        aggregation = self._aggregation
        if terms is None:
            if aggregation.masked:
                super().admit(message, terms)
            return
        if aggregation.noise == "shared":
            # In training, the site's share of the noise is the plan's, sized for its cohort.
            trains = message.metadata.message_type == wire.TRAIN
            if trains and terms.cohort_size != aggregation.cohort_size:
                raise ProtocolError(
                    "The round's cohort is not the size that the noise is shared by."
                )
            design = aggregation.graph_for(terms.cohort_size)
            expected = (design.threshold, design.degree, design.shamir_threshold)
            found = (terms.threshold, terms.degree, terms.shamir_threshold)
            if found != expected or terms.confirm != aggregation.confirms_survivors:
                raise ProtocolError("The round's terms would leave too little of the shared noise.")
        self._cohort_sizes[message.metadata.dst_node_id] = terms.cohort_size

    def _eligible(self, number: int) -> frozenset[int]:
        plan = self._plan
        if not (isinstance(plan, Plan) and 1 <= number <= plan.rounds) or plan.mode.boosts:
            return frozenset()
        if self._cohort[0] != number:
            self._cohort = (number, frozenset(plan.cohorts.eligible(number)))
        return self._cohort[1]


@dataclass(frozen=True)
class Sites:
    """The plan and rows of the sites `ids`, from which a host can be built in any process.

    The noise on sums follows from the secret `key`, so that an answer which was lost can be given
    again at no cost. Training has an `encoder`, unless its requests will bring one. Rows
    that are numbers of items have the `datasets` that hold those.
    """

    plan: StagedPlan
    ids: Sequence[int]
    train: Rows
    test: Rows
    key: bytes = field(repr=False)
    encoder: Encoder | None = None
    datasets: Factory | None = None

    def work(self, site: int) -> float:
        if not isinstance(self.plan, Plan):
            return _WORK_A_SITE
        own = self.plan.sites[site]
        return own.rows * own.steps.sampling_rate * own.steps.steps + _WORK_A_SITE

    def only(self, ids: Sequence[int]) -> Self:
        plan, datasets = for_workers(self.plan), self.datasets
        if isinstance(datasets, GivenDatasets):
            datasets = datasets.only([plan.metadata.names[site] for site in ids])
        train, test = self.train.of_sites(ids), self.test.of_sites(ids)
        return replace(self, plan=plan, ids=ids, train=train, test=test, datasets=datasets)

    def host(
        self,
        history: Entries,
        guard: Callable[[StagedPlan, Ledger], PlanGuard] = PlanGuard,
        masking: Callable[[Answer, Guard], Answer] = Masking,
    ) -> Host:
        ledger = Ledger(history, replays=self.plan.reproducible)
        checks = guard(self.plan, ledger)
        answers = _Answers(self, ledger, checks)
        return Host(masking(answers, checks), ledger, answers.inspect)


def for_workers(plan: AnyPlan) -> AnyPlan:
    """Without the callback, which may hold what cannot be sent, or other sites' datasets."""
    data = plan.scenario.data.model_copy(update={"factory": None})
    return replace(plan, scenario=plan.scenario.model_copy(update={"callback": None, "data": data}))


class _Answers:
    """Answers requests that the guard has admitted."""

    def __init__(self, sites: Sites, ledger: Ledger, guard: PlanGuard) -> None:
        self._sites, self._plan, self._ledger, self._guard = sites, sites.plan, ledger, guard
        self._order = np.sort(sites.ids)
        self._tables: dict[str, CodedTable] = {}
        self._learner: Learner | DatasetLearner | None = None
        self.inspect: Callable[[Any], list[Any]] = lambda _: []
        if isinstance(sites.plan, Plan) and sites.datasets is not None:
            from fedsim.clients.training import datasets

            self._learner = datasets.DatasetLearner(
                sites.plan, sites.train, sites.test, ledger, sites.datasets
            )
            self.inspect = self._learner.inspect
        elif isinstance(sites.plan, Plan):
            from fedsim.clients.training import (
                learner,
            )  # so that a coordinator need not import the trainer

            self._learner = learner.Learner(
                sites.plan, sites.train, sites.test, ledger, sites.encoder
            )

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        if len({each.metadata.message_type for each in messages}) > 1:
            raise ProtocolError("Requests of different kinds came together.")
        if stage := self._plan.stage(messages[0].metadata.message_type):
            return self._sums(messages, stage)
        return self._round(messages)

    def _round(self, messages: Sequence[Message]) -> list[Message]:
        """Books the plan's event, and trains by the steps that were made from it."""
        plan = self._plan
        assert self._learner is not None and isinstance(plan, Plan)
        seed = plan.scenario.seed if plan.reproducible else None
        train = self._learner.round(messages, [wire.secret_stream(seed, each) for each in messages])
        if plan.noised and plan.cohorts.secret_rate is None:  # or the server books all alike
            for message in messages:
                site, number = message.metadata.dst_node_id, wire.number_of(message)
                first = self._ledger.last(site, wire.TRAIN) is None
                events = plan.sites[site].costs.of_round(first=first)
                self._ledger.book(site, wire.TRAIN, number, events)
        return train()

    def _sums(self, messages: Sequence[Message], stage: Stage) -> list[Message]:
        request, number = self._guard.request(messages[0], stage), wire.number_of(messages[0])
        sites = [message.metadata.dst_node_id for message in messages]
        streams = {site: self._stream(site, stage, number) for site in sites}
        digest = digest_of(messages[0].content)
        # Before any row is read, so that no refusal or crash on a second try can depend on them.
        for site in sites:
            self._repeats(site, stage, number, self._seal(site, digest))
        exact = np.hstack(
            [self._exact(query, request, stage, messages[0], streams) for query in request.queries]
        )
        replies = []
        for message, site, steps in zip(messages, sites, exact, strict=True):
            receipt = self._seal(site, digest) + self._seal(site, digest + steps.tobytes())
            if not self._repeats(site, stage, number, receipt):
                self._book(site, stage, number, request, receipt)
            stream = streams[site] if self._plan.reproducible else streams[site].derive(receipt)
            noise = self._plan.noise_at(stage, site) * self._guard.noise_share(site)
            noised = noised_in_shares(steps, request, noise=noise, stream=stream)
            replies.append(wire.weighted_reply(message, {wire.VALUES: noised}, 1.0))
        return replies

    def _exact(
        self,
        query: Query,
        request: Request,
        stage: Stage,
        message: Message,
        streams: dict[int, SecretStream],
    ) -> NDArray[np.int64]:
        """A row for each of the sites that have a stream."""
        if isinstance(query, ModelQuery):
            assert self._learner is not None
            return self._learner.steps(query, request.public, message, streams)
        steps = clipped_steps(query, self._table(stage.split), request.public)
        return steps[np.searchsorted(self._order, list(streams))]

    def _table(self, split: str) -> CodedTable:
        if split not in self._tables:
            rows, plan = self._sites.train if split == "train" else self._sites.test, self._plan
            units = {"person": rows.persons, "site": rows.sites}.get(plan.scenario.privacy.unit)
            self._tables[split] = CodedTable(
                rows.table(plan.metadata.layout) if isinstance(plan, Plan) else rows.frame,
                np.searchsorted(self._order, rows.sites),
                len(self._order),
                persons=units,
                rows_per_person=plan.rows_per_unit,
            )
        return self._tables[split]

    def _seal(self, site: int, data: bytes) -> str:
        """Keyed, so that a ledger confirms no guess at a sum, and other noise is another answer."""
        return hmac.digest(self._sites.key, b"receipt %d " % site + data, "sha256")[:16].hex()

    def _repeats(self, site: int, stage: Stage, number: int, receipt: str) -> bool:
        """Whether this is the site's last sum again, whose same noise then tells nothing new."""
        last = self._ledger.last(site, stage.purpose)
        if last is None or last.number != number:
            return False
        if not (last.receipt.startswith(receipt) or self._plan.reproducible):
            raise ProtocolError("The site has answered that sum, and never answers again.")
        return True

    def _book(self, site: int, stage: Stage, number: int, request: Request, receipt: str) -> None:
        """A stage is booked whole at its first answer. Later ones use up what that bought."""
        plan, last = self._plan, self._ledger.last(site, stage.purpose)
        events = () if last else plan.cost_at(stage, site)
        if not stage.cost:
            events = merge(Gaussian(noise_multiplier=share**-0.5) for share in request.shares)
        spent = self._guard.spent(site, stage) + math.fsum(request.shares)
        if plan.noised or not isinstance(plan, Plan):
            self._ledger.add(Booking(site, stage.purpose, number, events, spent, receipt))

    def _stream(self, site: int, stage: Stage, number: int) -> SecretStream:
        if self._plan.reproducible:
            return SecretStream.from_seed(
                self._plan.scenario.seed, site, stage.purpose, str(number)
            )
        if not self._plan.may_repeat(stage):  # even if the ledger is lost and the run paid anew
            return SecretStream()
        return SecretStream(self._sites.key).derive(site, stage.purpose, number)


def noised_in_shares(
    steps: NDArray[np.int64], request: Request, *, noise: float, stream: SecretStream
) -> NDArray[np.float64]:
    """Exact sums, each with `noise` over the root of its share. Equal neighbours share a draw."""
    parts, start = [], 0
    pairs = zip(request.queries, request.shares, strict=True)
    for share, alike in groupby(pairs, lambda pair: pair[1]):
        stop = start + sum(query.size for query, _ in alike)
        parts.append(add_noise(steps[start:stop], deviation=noise / share**0.5, stream=stream))
        start = stop
    return np.concatenate(parts)
