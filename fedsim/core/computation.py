"""What a federated computation is made of."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from fedsim.core.planning import staged_plan
from fedsim.dp.queries import Answer as Answer
from fedsim.dp.queries import Query as Query
from fedsim.dp.queries.query import Cells as Cells
from fedsim.plan.census import Census
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import PrivacyTarget as PrivacyTarget
from fedsim.plan.stages import Stage as Stage
from fedsim.plan.stages import StagedPlan
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.core.aggregator import Aggregator

PublicMetadata = Census
Value = TypeVar("Value")


class Computation(Settings, Generic[Value]):
    """An algorithm that reads rows through noisy sums alone. Its fields are its settings.

    Each site makes the plan again from those fields, and so prices the run for itself. A resumed
    run calls `run` again and replays its answers, so `run` must take any randomness that it needs
    from `aggregator.stream`.
    """

    def columns(self) -> Sequence[str] | None:
        """The columns that its queries read, or None for all."""
        return None

    def plan(self, metadata: PublicMetadata, privacy: PrivacyTarget) -> tuple[Stage, ...]:
        """Its stages, from the sites' sizes and declarations, for at most the `privacy` target."""
        raise NotImplementedError

    def whole_plan(
        self, scenario: Scenario, metadata: PublicMetadata, *, reproducible: bool, deployed: bool
    ) -> StagedPlan:
        """What sites hold it to: its stages for this `scenario` and `metadata`, once checked.

        The plan also says whether the run is `reproducible`, and whether it is `deployed`.
        """
        return staged_plan(
            self.plan, scenario, metadata, reproducible=reproducible, deployed=deployed
        )

    def run(self, aggregator: "Aggregator") -> Value:
        """Asks the `aggregator` for its sums, and returns what it makes of them."""
        raise NotImplementedError

    def tables(self, value: Value) -> Mapping[str, "pd.DataFrame"]:
        """The `value` as tables by name, each of which becomes release/NAME.csv."""
        import pandas as pd

        named = value if isinstance(value, Mapping) else {"result": value}
        return {name: each for name, each in named.items() if isinstance(each, pd.DataFrame)}

    def notes(self, value: Value) -> Sequence[str]:
        """What a reader of the `value` should know."""
        return ()

    def save(self, value: Value, folder: Path) -> None:
        """Writes whatever else of the `value` may be shared into the release `folder`."""
