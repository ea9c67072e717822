"""`fedsim.audit`: attacks a scenario's own pipeline, and sets the results beside its claim."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError
from fedsim.workflows.run import assemble

if TYPE_CHECKING:
    from fedsim.workflows.audit.record import Audit

CANARIES = range(100, 1_000_001)


def audit(
    scenario: Any = None,
    *,
    data: Any = None,
    overrides: Mapping[str, Any] | None = None,
    canaries: int | None = None,
    shadows: int | None = None,
    quasi_identifiers: Sequence[str] = (),
    out: str | PathLike[str] | None = None,
    reproducible: bool = False,
    on_stage: Callable[[str], object] = lambda _: None,
    **table_settings: Any,
) -> "Audit":
    """Runs the attacks that apply, and writes `audit.json` and `audit.html`.

    The scenario, `data`, `overrides` and `table_settings` (target, sites, site_column, ignore,
    epsilon) are as for `fedsim.run`. The numbers of `canaries` and `shadows` default to what takes
    seconds. No budget is charged: the findings are exact, and for whoever holds all the rows.
    """
    from fedsim.dp.attacks.shadow_models import LEAST_SHADOWS, MOST_SHADOWS
    from fedsim.federation.folder import claim_folder, write_atomically
    from fedsim.workflows.audit.auditor import Auditor, for_audit
    from fedsim.workflows.audit.report.page import write_audit_page
    from fedsim.workflows.preparation import prepare

    if canaries is not None and not (isinstance(canaries, int) and canaries in CANARIES):
        raise InputError(
            f"canaries must be from {CANARIES[0]} to {CANARIES[-1]:,}, not {canaries}."
        )
    if shadows not in (None, 0, *range(LEAST_SHADOWS, MOST_SHADOWS + 1)):
        raise InputError(f"shadows must be 0, or {LEAST_SHADOWS} to {MOST_SHADOWS}, not {shadows}.")
    given, supplied = assemble(scenario, data=data, overrides=overrides, **table_settings)
    auditor = Auditor(
        scenario=given,
        study=prepare(for_audit(given), supplied, reproducible=reproducible),
        canaries=canaries,
        shadows=shadows,
        quasi_identifiers=quasi_identifiers,
        on_stage=on_stage,
    )
    place = None if out is None else Path(out)
    with claim_folder(place, name=f"{given.name}-audit", resume=False) as folder:
        found = auditor.run().model_copy(update={"folder": folder})
        write_audit_page(folder / "audit.html", found)
        write_atomically(folder / "audit.json", found.model_dump_json(indent=1).encode())
    return found
