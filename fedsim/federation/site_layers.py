"""One site's whole model, where some layers stayed at the sites: they are in its ledger."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path

from torch import nn

from fedsim.clients.journal import Journal
from fedsim.clients.training.local_layers import LocalLayers
from fedsim.dp.sgd import get_weights, set_weights
from fedsim.errors import InputError
from fedsim.federation.folder import LEDGER
from fedsim.federation.result import Result
from fedsim.plan.resolve import check_known

_MOST_DEPLOYED = 10_000


def put_in_site_layers(
    module: nn.Module, layers: Sequence[str], *, run: Path, site: str | PathLike[str]
) -> None:
    """`site` is a name among those of the simulation in `run`, or a deployed site's ledger."""
    if not layers:
        raise InputError("No layer of this model stayed at the sites. Leave `site` out.")
    ledger, numbers = Path(site), range(_MOST_DEPLOYED)
    if isinstance(site, str):
        if not (run / LEDGER).is_file() or not (run / "result.json").is_file():
            raise InputError(f"A site's layers are in its run's folder, and {run} is not one.")
        result = Result.model_validate_json((run / "result.json").read_bytes())
        names = [each.name for each in result.privacy.sites]
        check_known("site", [site], names, noun="site")
        ledger, numbers = run / LEDGER, range(first := names.index(site), first + 1)
    with closing(Journal(ledger, plan=None)) as journal:
        states = journal.history(numbers).states
    local = LocalLayers.of(module, layers)
    if len({state.site for state in states}) != 1 or len(states[-1].data) < 4 * local.places.size:
        raise InputError(f"{ledger} does not hold that one site's layers. Did the site train?")
    set_weights(module, local.within(get_weights(module), states[-1].data))
