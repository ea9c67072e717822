"""What --dry-run shows, for a simulation and a deployment alike."""

import click

from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.plan.units import planned_epsilon
from fedsim.report.computation import show_stages
from fedsim.report.terminal import show_plan


def show_dry_run(plan: StagedPlan) -> None:
    if isinstance(plan, Plan):
        show_plan(plan, epsilon=planned_epsilon(plan))
    else:
        show_stages(plan, in_full=True)
    if needs := plan.aggregation.needs(len(plan.metadata.trainers)):
        click.echo(needs)
