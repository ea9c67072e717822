"""A Flower app's folder: its settings, read as Flower reads them, and its code."""

import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias, TypeVar

import click
import flwr
from flwr.app import UserConfig
from flwr.common.config import flatten_dict, parse_config_args, validate_fields_in_config

import fedsim
from fedsim.deploy.flower.environment import QUIET
from fedsim.errors import InputError, suggest
from fedsim.settings import read_toml

# Values by key; or as `flwr run` takes them, which is 'key=1 other="text"' or a TOML file's path.
Config: TypeAlias = str | Mapping[str, object]

Component = TypeVar("Component")

_PLUMBING = (*flwr.__path__, *fedsim.__path__, pkgutil.__file__, *importlib.__path__, "<frozen")


@dataclass(frozen=True)
class AppFolder:
    """What its pyproject.toml says. `components` has import paths, by "serverapp" and its like."""

    path: Path
    components: Mapping[str, str]
    dependencies: Sequence[str]
    run_config: UserConfig

    @classmethod
    def read(cls, folder: Path, overrides: UserConfig) -> Self:
        file = folder / "pyproject.toml"
        if not file.is_file():
            raise InputError(
                f"{folder} is not a Flower app. Give the folder that holds its pyproject.toml."
            )
        project = read_toml(file)
        try:
            if problems := validate_fields_in_config(project)[1]:
                raise ValueError("; ".join(problems))
            app = project["tool"]["flwr"]["app"]
            components = {key: str(app["components"][key]) for key in ("serverapp", "clientapp")}
            defaults = flatten_dict(app.get("config"))
            dependencies = [*map(str, project["project"].get("dependencies", ()))]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{file} does not describe a ServerApp and a ClientApp: {error}"
            ) from None
        for key in overrides:
            if key not in defaults:
                hint = suggest(key, defaults) or f" It has: {', '.join(defaults) or 'none'}."
                raise InputError(f"[tool.flwr.app.config] in {file} has no key {key!r}.{hint}")
        return cls(folder.resolve(), components, dependencies, defaults | overrides)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Within the block its modules are fresh, since apps share names and keep state in them."""
        names = {each.name for each in pkgutil.iter_modules([str(self.path)])} - sys.modules.keys()
        tops = {each.partition(":")[0].partition(".")[0] for each in self.components.values()}
        names |= {name for name in tops if self._holds(name)}

        def take_out() -> dict[str, object]:
            own = [name for name in sys.modules if name.partition(".")[0] in names]
            return {name: sys.modules.pop(name) for name in own}

        earlier, search_path = take_out(), sys.path[:]
        self.put_first()
        try:
            yield
        finally:
            take_out()
            sys.modules.update(earlier)  # type: ignore[arg-type]
            sys.path[:] = search_path

    def put_first(self) -> None:
        """Lets this process import the app, with Flower's telemetry off."""
        os.environ.update(QUIET)
        sys.path.insert(0, str(self.path))
        importlib.invalidate_caches()

    def load(self, kind: type[Component]) -> Component:
        """Its ServerApp or its ClientApp."""
        reference = self.components[kind.__name__.lower()]
        try:
            component = pkgutil.resolve_name(reference)
        except Exception as error:  # a user's code may fail in any way
            raise InputError(
                f"Cannot load the {kind.__name__} that {self.path / 'pyproject.toml'} names, "
                f"{reference!r}.\n{self.explain(error)}"
            ) from error
        if not isinstance(component, kind):
            raise InputError(f"{reference} is a {type(component).__name__}, not a {kind.__name__}.")
        return component

    def explain(self, error: BaseException) -> str:
        """The traceback from the app's own code on, and the remedy for a missing library."""
        report = traceback.TracebackException.from_exception(error)
        while report.stack and report.stack[0].filename.startswith(_PLUMBING):
            del report.stack[0]
        text = "".join(report.format(chain=False)).rstrip()
        missing = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0]
        if not missing or self._holds(missing):
            return text
        listed = f" The app lists: {', '.join(self.dependencies)}." if self.dependencies else ""
        return (
            f"{text}\n{missing!r} is not in the app's folder, and fedsim installs nothing. If it "
            f"is a library, install it for {sys.executable}.{listed}"
        )

    def _holds(self, module: str) -> bool:
        return any((self.path / name).exists() for name in (module, f"{module}.py"))


def parse_config(given: Config | Sequence[str], *, what: str) -> UserConfig:
    """One flat mapping, whose nested keys are joined by dots."""
    try:
        if isinstance(given, Mapping):
            return flatten_dict(dict(given))
        lines = [given] if isinstance(given, str) else list(given)
        for line in lines:  # which Flower would pass over in silence
            if line.strip() and not line.endswith(".toml") and not parse_config_args([line]):
                raise ValueError(f"{line!r} is not key=value, with no space around the sign.")
        return parse_config_args(lines)
    except (click.ClickException, ValueError, OSError) as error:
        raise InputError(f"Cannot read the {what}: {error}") from None
