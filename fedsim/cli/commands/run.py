from pathlib import Path
from typing import Any

import click

from fedsim.cli.options import engine_option, out_option, set_option, table_options


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SCENARIO | TABLE...")
@table_options
@set_option
@engine_option
@click.option("--workers", type=int, help="Ray workers; one a core by default.")
@click.option("--address", help="Run on the existing Ray cluster at this address.")
@out_option
@click.option("--reproducible", is_flag=True, help="Derive the noise from the seed. Not private.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or the latest one.")
@click.option("--dry-run", is_flag=True, help="Show each site's steps, noise and cost, and stop.")
def command(
    sources: tuple[str, ...],
    assignments: tuple[str, ...],
    engine: str | None,
    workers: int | None,
    address: str | None,
    out: Path | None,
    reproducible: bool,
    resume: bool,
    dry_run: bool,
    **table_settings: Any,
) -> None:
    """Train one private model across sites, or run a scenario's analyses or synthesis.

    SCENARIO is a TOML file, or a bundled name such as hospitals. TABLEs need --target: several are
    a site each, and one is split by --site-column or --sites.
    """
    from fedsim.cli.dry_run import show_dry_run
    from fedsim.federation.folder import check_folder
    from fedsim.plan.files import parse_overrides
    from fedsim.report.terminal import live_progress, show_result
    from fedsim.workflows.datasets import sites_runtime
    from fedsim.workflows.preflight import check_start
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.run import assemble
    from fedsim.workflows.study import execute

    flags = {"engine.name": engine, "engine.workers": workers, "engine.address": address}
    overrides = {key: value for key, value in flags.items() if value is not None}
    overrides |= parse_overrides(assignments)
    source = sources if len(sources) > 1 else sources[0]
    scenario, _ = assemble(source, overrides=overrides, **table_settings)
    earlier = check_folder(out, name=scenario.name, resume=resume)
    if not scenario.trains:
        from fedsim.report.computation import show_release, show_stages
        from fedsim.workflows.computation import prepare_job

        job = prepare_job(scenario, reproducible=reproducible, earlier=earlier)
        check_start(job.plan, out=out, resume=resume)
        if dry_run:
            show_dry_run(job.plan)
        else:
            show_stages(job.plan, in_full=False)
            show_release(job.run(out=out, resume=resume))
        return
    with sites_runtime(scenario):
        study = prepare(scenario, reproducible=reproducible, earlier=earlier)
        if dry_run:
            check_start(study.plan, out=out, resume=resume)
            show_dry_run(study.plan)
            return
        with live_progress(study.plan) as on_round:
            result = execute(study, out=out, resume=resume, on_round=on_round)
    show_result(result)
