"""`fedsim.connect`: a deployment's sites, to ask statistics of one at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from fedsim.computations.planning import plan_for
from fedsim.core.aggregator import StageSum
from fedsim.core.execution import opened
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.coordinator.sites import PATIENCE, MessageTransport
from fedsim.deploy.proposal import ANY_STATISTIC
from fedsim.dp.mechanisms.release import Price
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import Answer, Measurement
from fedsim.errors import InputError
from fedsim.plan.files import load_scenario, plain_values
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Scenario
from fedsim.plan.units import RUN_NEIGHBOURS
from fedsim.workflows.deployment import propose
from fedsim.workflows.federate import summary_of

logger = logging.getLogger(__name__)


class Connection:
    """A `NoisySum` on which each statistic is a run of its own, that every site prices and pays."""

    neighbours = RUN_NEIGHBOURS

    def __init__(
        self,
        coordinator: CoordinatorFolder,
        privacy: dict[str, Any],
        threshold: int | None,
        **proposing: Any,
    ) -> None:
        self._coordinator, self._privacy, self._proposing = coordinator, privacy, proposing
        self._threshold, self._run = threshold, ExitStack()
        self._sums: tuple[StageSum, float] | None = None
        self.site_names, self._terms = (
            coordinator.federation.names,
            coordinator.federation.table_terms,
        )
        layout = self._terms.layout
        ones = (1,) * len(self.site_names)
        metadata = PublicMetadata(
            names=self.site_names, rows=ones, held_out_rows=ones, layout=layout
        )
        plan = plan_for(self._scenario("sums"), metadata, deployed=True)
        self.unit, self.columns = plan.scenario.privacy.unit, list(layout.table_columns)
        self.noise_factor = plan.noise_scale * plan.aggregation.noise_factor(len(ones))
        self.rows_per_unit = plan.rows_per_unit * plan.scenario.privacy.max_sites_per_person

    def __repr__(self) -> str:
        return summary_of(self, self.site_names, self.unit, self.columns)

    def holds_words(self, column: str) -> bool:
        return self._terms.layout.table_columns.get(column) == "text"

    def reserve(self, cost: Price, description: str) -> None:
        """Gets every site's consent to a statistic, which none has yet paid for."""
        self.close()
        scenario = self._scenario(description, epsilon=cost.epsilon, delta=cost.delta)
        try:
            agreed = self._run.enter_context(
                propose(self._coordinator, scenario, **self._proposing)
            )
            aggregator = self._run.enter_context(opened(agreed, folder=None))
        except BaseException:
            self.close()
            raise
        sums = aggregator.noisy_sum(agreed.plan.stages[0].name)
        # The plan holds a sliver back, which the statistic has not reckoned with.
        wanted = PrivacyFilter.of(cost.events).rho / sums.allowance().rho
        self._sums = sums, max(1, math.sqrt(wanted)) * (1 + 1e-8)

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        if self._sums is None:
            raise InputError("Deployed sites answer only the statistics of fedsim.dp.")
        sums, growth = self._sums
        answers = sums(
            [
                each.model_copy(update={"noise_multiplier": each.noise_multiplier * growth})
                for each in measurements
            ]
        )
        if absent := [self.site_names[site] for site in sorted(sums.aggregator.absent)]:
            logger.warning("This statistic lacks the rows of %s.", ", ".join(absent))
        return answers

    def close(self) -> None:
        self._sums = None
        self._run.close()

    def _scenario(self, name: str, **target: float) -> Scenario:
        data = plain_values(self._terms.data, defaults=False)
        privacy = {**self._privacy, **target}
        return load_scenario(
            {"name": name, "data": data, "privacy": privacy, "analysis": [ANY_STATISTIC]},
            {"secure_aggregation.threshold": self._threshold},
        )


@contextmanager
def connect(
    federation: str | PathLike[str],
    *,
    noise: Literal["local", "shared"] = "local",
    colluders: int = 1,
    threshold: int | None = None,
    max_rows_per_person: int = 1,
    max_sites_per_person: int = 1,
    patience: float = PATIENCE,
    transport: MessageTransport | None = None,
) -> Iterator[Connection]:
    """A deployment's sites, to pass to `fedsim.dp`'s statistics in place of a table.

    Args:
        federation: The folder that `fedsim deploy init` made. Its SuperLink must be running.
        noise: Whether each site adds all of its own noise, or the sites share it.
        colluders: How many sites may side with the server under shared noise.
        threshold: How many sites must finish a masked sum. By default, two thirds, or as many
            more as shared noise needs.
        max_rows_per_person: How many of a person's rows count at a site, if it has people.
        max_sites_per_person: How many sites may hold rows of one person.
        patience: How many seconds to wait for sites, and for their operators' approval.
        transport: Carries the messages in place of the link.

    Yields:
        The sites. Each charges each statistic's epsilon and delta to its own budget.

    Example:
        >>> import fedsim
        >>> with fedsim.connect("federation") as sites:  # doctest: +SKIP
        ...     print(fedsim.dp.mean(sites, "age", bounds=(0, 100), epsilon=0.5, delta=1e-7))
    """
    coordinator = CoordinatorFolder(Path(federation))
    privacy = {"noise": noise, "colluders": colluders, "max_rows_per_person": max_rows_per_person}
    privacy |= {"max_sites_per_person": max_sites_per_person}
    with ExitStack() as stack:
        transport = transport or stack.enter_context(coordinator.transport(patience=patience))
        connection = Connection(
            coordinator, privacy, threshold, patience=patience, transport=transport
        )
        stack.callback(connection.close)
        yield connection
