"""What a run of analyses, synthesis or your own computation gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PrivateAttr

from fedsim.dp import accounting
from fedsim.federation.result import Events
from fedsim.federation.statement import Epsilon, Record
from fedsim.plan.stages import StagedPlan
from fedsim.plan.units import RUN_NEIGHBOURS

if TYPE_CHECKING:
    import pandas as pd

RELEASE, PRIVACY = "release", "privacy.json"


class ComputationResult(Record):
    """Every field is safe to publish, unless `reproducible` is set or epsilon is infinite.

    The guarantee holds for one `unit` at any site against a blank, and the sites' sizes are
    public. `epsilon_replacement` is the figure against any other unit in its place.
    """

    format: Literal[1] = 1
    name: str
    computation: str
    epsilon: Epsilon
    epsilon_replacement: Epsilon
    delta: float
    unit: str
    neighbours: str = RUN_NEIGHBOURS
    noise: str
    colluders: int
    masked: bool
    reproducible: bool
    events: Events
    table_names: tuple[str, ...]
    notes: tuple[str, ...]
    folder: Path = Field(default=Path(), exclude=True)
    _value: Any = PrivateAttr(default=None)
    _tables: Mapping[str, "pd.DataFrame"] | None = PrivateAttr(default=None)

    @classmethod
    def of(
        cls, plan: StagedPlan, value: Any, tables: Mapping[str, "pd.DataFrame"], **facts: Any
    ) -> Self:
        scenario, events = plan.scenario, plan.planned_events(0)
        result = cls(
            name=scenario.name,
            computation=scenario.kind,
            epsilon=accounting.epsilon(events, delta=plan.delta),
            epsilon_replacement=accounting.epsilon(events, delta=plan.delta, neighbours="replace"),
            delta=plan.delta,
            unit=scenario.privacy.unit,
            noise=scenario.privacy.noise,
            colluders=scenario.privacy.colluders,
            masked=plan.aggregation.masked,
            reproducible=plan.reproducible,
            events=events,
            table_names=tuple(tables),
            **facts,
        )
        result._value, result._tables = value, tables
        return result

    @property
    def value(self) -> Any:
        """What the computation's `run` returned, or None if this result was read from a folder."""
        return self._value

    @property
    def tables(self) -> Mapping[str, "pd.DataFrame"]:
        """Each table of release/, by name."""
        if self._tables is None:
            from fedsim.data.reading import read_table

            paths = {name: self.folder / RELEASE / f"{name}.csv" for name in self.table_names}
            self._tables = {name: read_table(path) for name, path in paths.items()}
        return self._tables
