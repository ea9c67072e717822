"""What a run of analyses, synthesis or your own computation gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PrivateAttr

from fedsim.dp import accounting
from fedsim.federation.result import AccountedGuarantee
from fedsim.federation.statement import Record
from fedsim.plan import wording
from fedsim.plan.stages import StagedPlan

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

RELEASE, PRIVACY, METHODS = "release", "privacy.json", "methods.txt"
ANALYSTS_OWN = {"site_names", "sites"}


def budget_shares(plan: StagedPlan) -> list[float]:
    """The parts of the budget, in zCDP terms: first for undeclared kinds, then for each stage."""
    costs = [accounting.zcdp_cost(cost) for cost in (plan.central, *(s.cost for s in plan.stages))]
    return [cost / sum(costs) for cost in costs]


class AnalysisRecord(Record):
    """One [[analysis]] as it was run. It is safe to publish.

    `share` is its part of the budget, and `epsilon` what that would be on its own. `bounds` are
    those declared for its columns, and `measures` the rows of a comparison.
    """

    name: str
    kind: str
    arguments: dict[str, Any]
    share: float
    epsilon: float
    bounds: dict[str, tuple[float, float]]
    measures: tuple[str, ...]
    covers_sampling: bool
    lacks_sites: bool
    notes: tuple[str, ...]

    @property
    def family(self) -> str:
        return str(self.arguments.get("family", "hazards"))


class ComputationResult(Record):
    """A run's tables, and the guarantee that covers them.

    Every field but `site_names` and `sites` is safe to publish, if `privacy.private` is true.

    Attributes:
        format: The version of result.json.
        name: The scenario's.
        description: The scenario's.
        computation: "analysis", "synthesis", or the import path of your own.
        privacy: The guarantee, for one unit at any site against a blank. Sites' sizes are public.
        masked: Whether the coordinator saw only sums over sites.
        reproducible: Whether the noise follows from the seed.
        table_names: The names of the CSV files in release/.
        notes: What a reader should know.
        analyses: Each [[analysis]] as it was run.
        methods: A paragraph on the analyses, for a paper.
        site_names: The sites that were asked.
        sites: The names of the sites that each analysis covers.
        folder: The run's folder.

    Example:
        >>> import fedsim
        >>> study = {"data": {"generate": {}}, "analysis": [{"name": "rows", "kind": "count"}]}
        >>> result = fedsim.run(study, engine="local", overrides={"report.pages": False})
        >>> list(result.tables["rows"]), result.privacy.epsilon <= 3
        (['estimate', 'lower', 'upper'], True)
    """

    format: Literal[1] = 1
    name: str
    description: str = ""
    computation: str
    privacy: AccountedGuarantee
    masked: bool
    reproducible: bool
    table_names: tuple[str, ...]
    notes: tuple[str, ...]
    analyses: tuple[AnalysisRecord, ...] = ()
    methods: str = ""
    site_names: tuple[str, ...] = ()
    sites: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    folder: Path = Field(default=Path(), exclude=True)
    _value: Any = PrivateAttr(default=None)
    _tables: Mapping[str, "pd.DataFrame"] | None = PrivateAttr(default=None)

    @property
    def value(self) -> object:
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

    def figures(self) -> dict[str, "Figure"]:
        """The report's forest plots and survival curves, which may be shared as its tables may.

        Returns:
            New matplotlib Figures, by the name of their analysis.
        """
        from fedsim.report.analyses import analysis_figures

        return analysis_figures(self)

    def __repr__(self) -> str:
        from fedsim.report.notebook import computation_text

        return computation_text(self)

    def _repr_html_(self) -> str:
        from fedsim.report.notebook import computation_html

        return computation_html(self)


def result_of(
    plan: StagedPlan, value: Any, tables: Mapping[str, "pd.DataFrame"], **facts: Any
) -> ComputationResult:
    scenario, events = plan.scenario, plan.planned_events(0)
    result = ComputationResult(
        name=scenario.name,
        description=scenario.description,
        site_names=plan.metadata.names,
        computation=scenario.kind,
        privacy=AccountedGuarantee(
            **wording.stated_terms(plan),
            epsilon=accounting.epsilon(events, delta=plan.delta),
            epsilon_replacement=accounting.epsilon(events, delta=plan.delta, neighbours="replace"),
            events=events,
        ),
        masked=plan.aggregation.masked,
        reproducible=plan.reproducible,
        table_names=tuple(tables),
        **facts,
    )
    result._value, result._tables = value, tables
    return result
