"""From a scenario to its computation, and to the plan that sites hold it to."""

from typing import TYPE_CHECKING, Any

from fedsim.core import Computation
from fedsim.errors import InputError
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.settings import load_object, parse

if TYPE_CHECKING:
    from fedsim.computations.training import ModelTraining


def training_of(scenario: Scenario) -> type["ModelTraining"]:
    """The computation that fits the scenario's model."""
    from fedsim.computations.boosting import Boosting
    from fedsim.computations.training import ModelTraining

    return Boosting if scenario.model.is_boosted else ModelTraining


def computation_of(scenario: Scenario) -> Computation[Any]:
    """This imports the code that the scenario names."""
    if scenario.trains:
        return training_of(scenario)()
    if scenario.analysis:
        from fedsim.computations.analyses import Analyses

        return parse(Analyses, {"analysis": scenario.analysis}, source=scenario.name)
    if scenario.synthesis is not None:
        from fedsim.computations.synthesis import Synthesis

        return parse(Synthesis, scenario.synthesis, source="synthesis")
    fields = dict(scenario.computation)
    kind = load_object(fields.pop("kind"))
    if not (isinstance(kind, type) and issubclass(kind, Computation)):
        raise InputError("computation.kind must name a subclass of fedsim.core.Computation.")
    if kind.whole_plan is not Computation.whole_plan:
        raise InputError("A computation plans by its `plan`. Only training has a `whole_plan`.")
    return parse(kind, fields, source="computation")


def plan_for(
    scenario: Scenario,
    metadata: PublicMetadata,
    *,
    reproducible: bool = False,
    deployed: bool = False,
) -> StagedPlan:
    """The plan of any scenario. Raises InputError for whatever is wrong with its settings."""
    computation = computation_of(scenario)
    return computation.whole_plan(scenario, metadata, reproducible=reproducible, deployed=deployed)
