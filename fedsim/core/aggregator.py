"""The coordinator's only way to the rows: masked, noised sums within the plan's stages."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from flwr.app import Message

from fedsim.clients.journal import Journal
from fedsim.clients.requests import Request, digest_of
from fedsim.clients.site import noised_in_shares
from fedsim.core.answer_log import AnswerLog, Logged
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import Answer, Arrays, Measurement, Query
from fedsim.dp.queries.query import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.errors import BudgetExceededError, InputError, ProtocolError, TrainingError, suggest
from fedsim.federation.channel import Channel
from fedsim.plan.stages import Stage, StagedPlan
from fedsim.strategies.mean import total_of

_ATTEMPTS = 12
_MOST_SHARE_OVER = 1e-9  # of rounding in a stage's shares
_LOST = (
    "Under shared noise that sum cannot be asked again, and it stays charged. Start a new run, "
    "with a lower secure_aggregation.threshold or with local noise."
)


class Aggregator:
    """Asks the sites for sums. `execute` makes one, and gives it to a computation's `run`.

    Its `metadata` has the public facts, `stream` the randomness, and `absent` the sites that were
    asked for a sum and are not in it.

    Args:
        plan: What the sites will answer.
        channel: The line to the sites, over which training also plays its Flower rounds.
        journal: The run's ledger.
        log: The answers so far, for a resumed run to replay.
        folder: The run's folder, for long computations' checkpoints.

    Example:
        >>> def run(aggregator):
        ...     (answer,) = aggregator.sum("totals", [Total(column="age")])
        ...     return answer.values
    """

    def __init__(
        self,
        plan: StagedPlan,
        channel: Channel,
        journal: Journal,
        log: AnswerLog,
        folder: Path | None = None,
    ) -> None:
        self.plan, self.metadata = plan, plan.metadata
        self.channel, self.journal, self.folder, self._log = channel, journal, folder, log
        seeded = SecretStream.from_seed(plan.scenario.seed, "coordinator")
        self._secret = seeded if plan.reproducible else SecretStream(log.key)
        self.stream = self._secret.derive("computation")
        self.absent: set[int] = set()
        self._calls: Counter[str] = Counter()
        self._spent: dict[str, float] = {}

    def sum(
        self,
        stage: str,
        queries: Sequence[Query],
        *,
        public: Arrays | None = None,
        shares: Sequence[float] | None = None,
        sites: Collection[int] | None = None,
        optional: bool = False,
    ) -> list[Answer]:
        """One masked sum over the sites, with an answer for each query.

        Args:
            stage: The name of the planned stage that pays for it.
            queries: What each row adds.
            public: Arrays that every site is sent, and that `per_row` is given.
            shares: Each query's share of the stage's cost. By default a call has an even share of
                the stage, and its queries even shares of that.
            sites: The numbers of the sites to ask. By default, all that the stage may.
            optional: Whether the computation goes on if this sum fails, so that a resumed run must
                not try it again. Otherwise it is asked again, which costs nothing.

        Returns:
            Each query's noisy sum in its own shape and units, with its noise and its sites.

        Raises:
            ProtocolError: Too few sites answered. The sum stays charged.
            TrainingError: The same, where shared noise rules out asking again.
        """
        planned = self._stage(stage)
        if shares is None:
            shares = [1 / planned.max_calls / len(queries) for _ in queries]
        if not queries or len(shares) != len(queries) or not all(share > 0 for share in shares):
            raise InputError("A sum needs queries, and a share above 0 for each.")
        for kind in {type(query) for query in queries} - set(planned.queries):
            raise InputError(f"The stage {stage!r} does not list {kind.__name__} in its queries.")
        cohort = self._cohort(planned, sites)
        request = Request(queries, [*map(float, shares)], public or {})
        number, digest = self._take(planned, shares), digest_of(request.content())
        total = self._log.read(stage, number, digest)
        if total is None:
            total, is_settled = self._attempt(planned, number, request, cohort, optional=optional)
            if not is_settled:
                raise ProtocolError(total.why)
            self._log.write(stage, number, digest, total)
        if not total.sites:
            raise ProtocolError(total.why) if optional else TrainingError(f"{total.why} {_LOST}")
        self.absent |= {*cohort} - {*total.sites}
        parts = np.split(total.values, list(accumulate(query.size for query in queries))[:-1])
        return [
            Answer(
                part.reshape(query.shape) * query.l2_bound,
                total.noise / math.sqrt(share) * query.l2_bound,
                total.sites,
            )
            for query, share, part in zip(queries, shares, parts, strict=True)
        ]

    def noisy_sum(self, stage: str) -> "StageSum":
        """A stage in the form that `fedsim.dp`'s statistics and synthesisers take for data.

        Args:
            stage: Its name.

        Returns:
            A `NoisySum` that the stage pays for.
        """
        return StageSum(self, self._stage(stage))

    def skip(self, stage: str, calls: int) -> None:
        """Passes over sums that an earlier process made, for one that resumes from a checkpoint.

        Args:
            stage: The stage's name.
            calls: How many of its sums have been made.
        """
        self._calls[stage] = calls

    def has_answer(self, stage: str, number: int) -> bool:
        """Looks in the log of answers.

        Args:
            stage: The stage's name.
            number: The sum's number within it, from 0.

        Returns:
            Whether that sum has been answered, in this process or an earlier one.
        """
        return self._log.holds(stage, number)

    def _stage(self, name: str) -> Stage:
        if stage := self.plan.stage(f"query.{name}"):
            return stage
        hint = suggest(name, [each.name for each in self.plan.stages])
        raise InputError(f"The computation planned no stage {name!r}.{hint}")

    def _cohort(self, stage: Stage, sites: Collection[int] | None) -> list[int]:
        allowed = self.plan.sites_in(stage)
        cohort = sorted(map(int, allowed if sites is None else sites))
        if not cohort or len({*cohort}.intersection(allowed)) < len(cohort):
            raise InputError(f"A sum needs distinct sites of its stage, not {cohort!s:.80}.")
        return cohort

    def _take(self, stage: Stage, shares: Sequence[float]) -> int:
        """The sites would refuse too, but this says why."""
        spent, number = self._spent.get(stage.name, 0) + math.fsum(shares), self._calls[stage.name]
        if number >= stage.max_calls or (stage.cost and spent > 1 + _MOST_SHARE_OVER):
            raise BudgetExceededError(
                f"The stage {stage.name!r} planned {stage.max_calls:,} sums, with shares that add "
                f"up to 1. This would be sum {number + 1:,}, at {spent:.6g}."
            )
        self._spent[stage.name], self._calls[stage.name] = spent, number + 1
        return number

    def _attempt(
        self, stage: Stage, number: int, request: Request, cohort: list[int], *, optional: bool
    ) -> tuple[Logged, bool]:
        """The sum or why there is none, and whether that is the last word on it.

        Shares that are too few for the server may be enough with a colluder's, or on a sparse
        graph. Under shared noise a second sum, over other survivors, would then bare the sites
        between. So once shares have been called for, only more shares are.
        """
        repeats, masking = self.plan.may_repeat(stage) and not optional, self.channel.masking
        unmasks_once = repeats and self.plan.aggregation.noise == "shared"
        if masking:
            masking.calls_for_shares = _ATTEMPTS if unmasks_once else 1
        for _ in range(_ATTEMPTS if repeats else 1):
            total = self._ask(stage, number, request, cohort)
            if total.sites or (unmasks_once and masking and masking.has_called_for_shares):
                return total, True
        return total, optional

    def _ask(self, stage: Stage, number: int, request: Request, cohort: list[int]) -> Logged:
        channel, content = self.channel, request.content()
        channel.open(number, cohort)
        replies = channel.send_and_receive(Message(content, site, stage.purpose) for site in cohort)
        if (total := total_of(replies)) is None:
            return Logged(np.zeros(0), 0.0, (), channel.why_empty(replies))
        noises = {site: self.plan.noise_at(stage, site) for site in cohort}
        aggregation, values = self.plan.aggregation, total.values
        if central := aggregation.server_share * max(noises.values()):
            steps = np.rint(values * STEPS_PER_UNIT).astype(np.int64)
            stream = self._secret.derive(stage.purpose, number)
            values = noised_in_shares(steps, request, noise=central, stream=stream)
        share = aggregation.site_share(len(cohort))
        noise = math.hypot(central, *(noises[site] * share for site in total.sites))
        return Logged(values, noise, tuple(total.sites))


@dataclass(frozen=True)
class StageSum:
    """A `NoisySum`. Its multipliers are those of the stage's own events."""

    aggregator: Aggregator
    stage: Stage
    neighbours = "blank"
    names_are_public = False  # they may have been read from the rows, and a run shares its notes

    @property
    def unit(self) -> str:
        return self.aggregator.plan.scenario.privacy.unit

    @property
    def columns(self) -> list[str]:
        return list(self.aggregator.metadata.layout.table_columns)

    @property
    def sites(self) -> int:
        return len(self.aggregator.plan.sites_in(self.stage))

    @property
    def site_names(self) -> Sequence[str]:
        return self.aggregator.metadata.names

    @property
    def rows_per_unit(self) -> int:
        """The most rows of one person that count, over all sites."""
        plan = self.aggregator.plan
        return plan.rows_per_unit * plan.scenario.privacy.max_sites_per_person

    @property
    def noise_factor(self) -> float:
        plan = self.aggregator.plan
        return plan.noise_scale * plan.aggregation.noise_factor(self.sites)

    def holds_words(self, column: str) -> bool:
        return self.aggregator.metadata.layout.table_columns.get(column) == "text"

    def allowance(self) -> PrivacyFilter:
        """A filter for the whole stage, by which an algorithm can pace itself."""
        return PrivacyFilter.of(self.stage.cost)

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        if not measurements:
            return []
        noises = [each.noise_multiplier for each in measurements]
        if self.stage.cost:
            shares = list(map(self.allowance().share_for, noises))
        else:
            shares = [noise**-2 if noise else math.inf for noise in noises]
        if self.stage.cost and math.inf in shares:
            raise InputError("These sites give no sum without noise.")
        queries = [each.query for each in measurements]
        return self.aggregator.sum(self.stage.name, queries, shares=shares)
