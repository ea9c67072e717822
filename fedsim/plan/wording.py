"""A plan's guarantee in plain words, for the terminal, the result and the pages alike."""

from typing import Any

from fedsim.data.encoding import Encoder
from fedsim.plan.boosted import public_facts, schedule_of
from fedsim.plan.modes import mode_of
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan

_UNITS = {
    "record": "one record",
    "person": "all of one person's rows",
    "site": "all of one site's rows",
}


def stated_terms(plan: StagedPlan) -> dict[str, Any]:
    """The fields of a run's guarantee that follow from its settings alone."""
    privacy = plan.scenario.privacy
    return {
        "private": not not_private_because(plan),
        "not_private_because": not_private_because(plan),
        "delta": plan.delta,
        "neighbours": neighbours(plan),
        "holds_against": holds_against(plan),
        **privacy.model_dump(include={"unit", "noise", "colluders", "max_sites_per_person"}),
    }


def not_private_because(plan: StagedPlan) -> str:
    """Empty if the run is private."""
    if not plan.noised:
        return "Differential privacy is off: no noise was added."
    if plan.reproducible:
        return "The run is reproducible: its noise follows from the seed, which is public."
    return ""


def neighbours(plan: StagedPlan) -> str:
    fixed = "site" if plan.metadata.layout.test_after else "site and split"
    return (
        f"Neighbouring data sets differ in {_UNITS[plan.scenario.privacy.unit]}, swapped for a "
        f"blank that contributes nothing, with all counts and {fixed} assignments fixed. "
        "This is accounted as adding or removing."
    )


def holds_against(plan: StagedPlan) -> str:
    privacy = plan.scenario.privacy
    if privacy.noise == "local":
        return (
            "Everyone outside the site: the server, all the other sites together, and anyone who "
            "sees the model. It does not rest on the masking."
        )
    if privacy.noise == "shared":
        server = "a server" if plan.aggregation.complete else "a server that follows the protocol"
        sites = "site" if privacy.colluders == 1 else "sites"
        return (
            f"Anyone who sees the model, and {server}, together with up to {privacy.colluders} "
            f"other {sites}. It rests on the masking, and on the rest adding their noise."
        )
    secret = (
        " It also needs each round's sites, and their number, to stay secret."
        if mode_of(plan.scenario).secret_rate
        else ""
    )
    return (
        f"Anyone who sees the model, but not the server, which is trusted to add the noise.{secret}"
    )


def caveats(plan: Plan, encoder: Encoder) -> tuple[str, ...]:
    """What else a reader of this run's guarantee must know."""
    if encoder.format == 1:
        return (
            "This run began under fedsim 0.1.0, which read the kinds and classes without noise and "
            "split the rows by the seed. The guarantee starts after that.",
        )
    if getattr(plan.scenario.data.factory, "partitioned", False):
        return (
            "A partitioner dealt the records to the simulated sites, without noise, and perhaps by "
            "their labels or their order. The guarantee starts once they have been dealt.",
        )
    if plan.surveyed and not plan.deployed and plan.scenario.privacy.noise != "central":
        return (
            "This was a simulation, which holds all the rows. It found what was not declared of "
            "the columns in one place, with that noise added once and charged to every site.",
        )
    return ()


def architecture(plan: Plan) -> str:
    model = plan.scenario.model
    if model.factory is not None:
        return "the study's own network"
    if model.kind == "mlp":
        return f"a neural network with hidden layers of {', '.join(map(str, model.hidden))} units"
    if model.kind == "boosted":
        facts = public_facts(plan.scenario, plan.metadata, plan.aggregation)
        has_trees = schedule_of(plan.scenario, facts).trees
        return "an additive model with boosted trees" if has_trees else "an additive model"
    if model.kind == "cnn":
        return "a small convolutional network"
    if plan.metadata.layout.event:
        return "proportional-hazards regression"
    return "logistic regression" if plan.metadata.layout.classes else "linear regression"
