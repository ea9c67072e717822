"""What a federated computation is made of."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from fedsim.core.planning import staged_plan
from fedsim.dp.queries import Answer as Answer
from fedsim.dp.queries import Query as Query
from fedsim.dp.queries.query import Cells as Cells
from fedsim.plan.metadata import PublicMetadata as PublicMetadata
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import PrivacyTarget as PrivacyTarget
from fedsim.plan.stages import Stage as Stage
from fedsim.plan.stages import StagedPlan
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.core.aggregator import Aggregator

Value = TypeVar("Value")


class Computation(Settings, Generic[Value]):
    """An algorithm that reads rows through noisy sums alone. Its fields are its settings.

    Each site makes the plan again from those fields, and so prices the run for itself. A resumed
    run calls `run` again and replays its answers, so `run` must take any randomness that it needs
    from `aggregator.stream`.

    Example:
        >>> import numpy as np
        >>> from fedsim.core import Computation, Query, Stage
        >>> class One(Query):
        ...     def per_row(self, rows, public):
        ...         return np.ones(len(rows))
        >>> class Headcount(Computation):
        ...     def plan(self, metadata, privacy):
        ...         return (Stage("count", (One,), privacy.cost()),)
        ...     def run(self, aggregator):
        ...         return aggregator.sum("count", [One()])[0].values
        >>> import fedsim
        >>> study = {"data": {"generate": {"rows": 1000}}, "report": {"pages": False}}
        >>> round(fedsim.run(study, computation=Headcount(), engine="local").value / 100)
        10
    """

    def columns(self) -> Sequence[str] | None:
        """The columns that its queries read, or None for all."""
        return None

    def plan(self, metadata: PublicMetadata, privacy: PrivacyTarget) -> tuple[Stage, ...]:
        """Fixes what it will ask, before any row is read.

        Args:
            metadata: The sites' names and sizes, and what is declared of the columns.
            privacy: The target, whose `cost` prices a stage.

        Returns:
            Its stages, which together may cost no more than the target.
        """
        raise NotImplementedError

    def whole_plan(
        self, scenario: Scenario, metadata: PublicMetadata, *, reproducible: bool, deployed: bool
    ) -> StagedPlan:
        """What sites hold it to. Only training overrides this.

        Args:
            scenario: The run's settings.
            metadata: The public facts.
            reproducible: Whether the noise follows from the seed.
            deployed: Whether the sites are other parties.

        Returns:
            Its stages, once checked against the target, with the terms of their sums.
        """
        return staged_plan(
            self.plan, scenario, metadata, reproducible=reproducible, deployed=deployed
        )

    def run(self, aggregator: "Aggregator") -> Value:
        """The algorithm itself.

        Args:
            aggregator: Its only way to the rows.

        Returns:
            What it makes of the noisy sums.
        """
        raise NotImplementedError

    def tables(self, value: Value) -> Mapping[str, "pd.DataFrame"]:
        """What goes into the release folder as CSV files.

        Args:
            value: What `run` returned.

        Returns:
            Tables by name. By default, the DataFrames that the value is or holds.
        """
        import pandas as pd

        named = value if isinstance(value, Mapping) else {"result": value}
        return {name: each for name, each in named.items() if isinstance(each, pd.DataFrame)}

    def notes(self, value: Value) -> Sequence[str]:
        """What a reader should know.

        Args:
            value: What `run` returned.

        Returns:
            Sentences for the terminal and the release.
        """
        return ()

    def save(self, value: Value, folder: Path) -> None:
        """Writes whatever else may be shared.

        Args:
            value: What `run` returned.
            folder: The release folder.
        """
