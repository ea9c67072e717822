"""`fedsim.audit`: attacks a scenario's own pipeline, and sets the results beside its claim."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.data.datasets import refuse_datasets
from fedsim.errors import InputError
from fedsim.plan.files import ScenarioSource
from fedsim.workflows.run import Data, assemble

if TYPE_CHECKING:
    from fedsim.workflows.audit.record import Audit

CANARIES = range(100, 1_000_001)


def audit(
    scenario: "ScenarioSource | Data | None" = None,
    *,
    data: "Data | None" = None,
    target: str | None = None,
    sites: int | None = None,
    site_column: str | None = None,
    ignore: Sequence[str] | None = None,
    epsilon: float | None = None,
    overrides: Mapping[str, object] | None = None,
    canaries: int | None = None,
    shadows: int | None = None,
    quasi_identifiers: Sequence[str] = (),
    out: str | PathLike[str] | None = None,
    reproducible: bool = False,
    on_stage: Callable[[str], object] = lambda _: None,
) -> "Audit":
    """Tests a scenario's privacy claim on its own pipeline, and writes audit.json and audit.html.

    It measures the bound and the noise of every kind of release. Training is also attacked, by
    canaries, membership inference and gradient inversion. An audit can refute a claim but never
    prove it. It charges no budget: its findings are exact, and for whoever holds all the rows.

    Args:
        scenario: A TOML file, a bundled name or a mapping of settings, which trains a model or
            runs any other computation. The rows may stand in its place.
        data: The rows, as `fedsim.run` takes them.
        target: The column to predict.
        sites: How many sites to deal one table to.
        site_column: The column that names each row's site, in place of `sites`.
        ignore: Columns to leave out.
        epsilon: The privacy target.
        overrides: Any other settings, by dotted key, such as `{"privacy.noise": "shared"}`.
        canaries: How many made-up units to train on. Fewer are faster, and give a looser bound.
        shadows: How many shadow models to train, or 0 for none. By default up to 64, if quick.
        quasi_identifiers: The columns that an outsider knows. By default, every feature.
        out: An empty folder to write to. By default, a new one under runs/.
        reproducible: Whether every coin and all noise follow from the scenario's seed.
        on_stage: Called with a few words as each stage begins.

    Returns:
        What audit.json holds: `passed`, `failures`, `epsilon_lower_bound`, `epsilon_claimed`, the
        `checks`, and each attack's findings, or in `not_run` why it was left out.

    Example:
        >>> import fedsim
        >>> found = fedsim.audit("hospitals", overrides={"rounds": 2}, canaries=1000, shadows=0)
        >>> found.passed, found.epsilon_lower_bound < found.epsilon_claimed
        (True, True)
    """
    from fedsim.dp.attacks.shadow_models import LEAST_SHADOWS, MOST_SHADOWS
    from fedsim.durable import write_atomically
    from fedsim.federation.folder import claim_folder
    from fedsim.workflows.audit.auditor import Auditor
    from fedsim.workflows.audit.page import write_audit_page

    if canaries is not None and not (isinstance(canaries, int) and canaries in CANARIES):
        raise InputError(f"canaries must be {CANARIES[0]} to {CANARIES[-1]:,}, not {canaries}.")
    if shadows not in (None, 0, *range(LEAST_SHADOWS, MOST_SHADOWS + 1)):
        raise InputError(f"shadows must be 0, or {LEAST_SHADOWS} to {MOST_SHADOWS}, not {shadows}.")
    given, supplied = assemble(
        scenario,
        data=data,
        target=target,
        sites=sites,
        site_column=site_column,
        ignore=ignore,
        epsilon=epsilon,
        overrides=overrides,
    )
    refuse_datasets(given.data)
    auditor = Auditor(given, supplied, reproducible=reproducible, on_stage=on_stage)
    place = None if out is None else Path(out)
    with claim_folder(place, name=f"{given.name}-audit", resume=False) as folder:
        found = auditor.run(canaries, shadows, quasi_identifiers)
        found = found.model_copy(update={"folder": folder})
        write_audit_page(folder / "audit.html", found)
        write_atomically(folder / "audit.json", found.model_dump_json(indent=1).encode())
    return found
