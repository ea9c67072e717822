"""The bundled studies and scenarios, by name."""

import ast
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from fedsim.errors import InputError, suggest
from fedsim.federation.folder import claim_folder
from fedsim.plan.files import BUNDLED, bundled_names
from fedsim.settings import read_toml


class StudyResult(NamedTuple):
    """A study's page, and the measured figures that its findings rest on."""

    page: Path
    figures: Mapping[str, Any]


def studies() -> dict[str, str]:
    """Each study's one-line summary, read without importing it."""
    summaries = {}
    for path in sorted((BUNDLED / "studies").glob("[!_]*.py")):
        docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        summaries[path.stem.replace("_", "-")] = docstring.partition("\n")[0]
    return summaries


def scenarios() -> dict[str, str]:
    return {name: read_toml(BUNDLED / f"{name}.toml")["description"] for name in bundled_names()}


def run_study(name: str, *, out: Path | None = None, quick: bool = False) -> Path:
    """Runs the study `name` into the new folder `out`, and returns the path of its page.

    Its measured figures lie beside the page, in `figures.json`. `quick` runs a small version.
    """
    name, known = name.replace("_", "-"), studies()
    if name not in known:
        raise InputError(
            f"There is no study named {name!r}.{suggest(name, known)} See `fedsim study`."
        )
    study = import_module(f"fedsim.scenarios.studies.{name.replace('-', '_')}")
    with claim_folder(out, name=name, resume=False) as folder:
        found: StudyResult = study.run(folder, quick=quick)
        text = to_json(found.figures, indent=2, inf_nan_mode="null", fallback=lambda x: x.tolist())
        (folder / "figures.json").write_bytes(text)
    return found.page
