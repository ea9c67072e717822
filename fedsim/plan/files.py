"""Scenarios as TOML: bundled and users' files, overrides, and the resolved copy in a run."""

import sys
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedsim.errors import InputError, suggest
from fedsim.plan.scenario import RIVALS, Scenario, Training
from fedsim.settings import parse, read_toml

BUNDLED = Path(str(resources.files("fedsim.scenarios")))

ScenarioSource = str | Path | Mapping[str, Any] | Scenario


_THRESHOLDS = [("threshold", "miss_cost", "review_share")]
_PLANNERS_CHOICES = {
    "training": [
        key
        for key, field in Training.model_fields.items()
        if field.default is None
        and key not in ("loss", "correction", "collate", "metrics", "metric_bounds")
    ],
    "privacy": ["delta", "clip_norm", "preprocessing_share"],
}


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def load_scenario(source: ScenarioSource, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """A scenario from a file, a bundled name or a mapping, with dotted keys overridden.

    An override of None unsets its key. Paths in a file are relative to that file.
    """
    if isinstance(source, Scenario):
        values, label = _given_values(source), source.name
    elif isinstance(source, Mapping):
        values, label = _given_values(source), "scenario"
    else:
        path = _locate(source)
        values, label = {"name": path.stem, **read_toml(path)}, str(source)
        _anchor_paths(values, path.parent)
        _make_importable(path.parent)
    for key, value in (overrides or {}).items():
        set_dotted_key(values, key, _given_values(value))
    _anchor_paths(values, Path.cwd())
    return parse(Scenario, values, source=label)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads KEY=VALUE texts. A value is TOML, or else plain text; an empty one unsets the key."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"Write {assignment!r} as KEY=VALUE, such as privacy.epsilon=1.")
        overrides[key.strip()] = parse_value(text)
    return overrides


def parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text.strip() or None


def plain_values(value: Any, *, defaults: bool = True) -> Any:
    """Settings as values that TOML can hold. An object is named by its import path."""
    if isinstance(value, BaseModel):
        value = {
            key: getattr(value, key)
            for key, field in type(value).model_fields.items()
            if defaults or getattr(value, key) != field.default
        }
    if isinstance(value, Mapping):
        given = ((key, each) for key, each in value.items() if each is not None)
        return {str(key): plain_values(each, defaults=defaults) for key, each in given}
    if isinstance(value, list | tuple):
        return [plain_values(each, defaults=defaults) for each in value]
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        return str(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _given_values(value: Any) -> Any:
    """A copy that is safe to edit, with settings objects opened into what was set on them."""
    if isinstance(value, BaseModel):
        value = {key: getattr(value, key) for key in value.model_fields_set}
    if isinstance(value, Mapping):
        return {key: _given_values(each) for key, each in value.items()}
    return value


def _locate(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source).absolute()
    names = bundled_names()
    if str(source) in names:
        return BUNDLED / f"{source}.toml"
    raise InputError(
        f"There is no file or bundled scenario named {str(source)!r}."
        + (suggest(str(source), names) or f" The bundled ones are: {', '.join(names)}.")
    )


def _make_importable(folder: Path) -> None:
    """Lets a scenario name a factory or a strategy in a module that lies beside it."""
    if folder != BUNDLED and str(folder) not in sys.path:
        sys.path.append(str(folder))


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    def anchor(path: object) -> object:
        return str(folder / Path(path).expanduser()) if isinstance(path, str | Path) else path

    for name, key in (("data", "files"), ("model", "weights"), ("privacy", "budget")):
        section = values.get(name)
        if isinstance(section, dict) and key in section:
            value = section[key]
            if key == "files" and isinstance(value, str | Path):
                value = [value]
            section[key] = (
                [*map(anchor, value)] if isinstance(value, list | tuple) else anchor(value)
            )


def set_dotted_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets it in place, and unsets any rival key. None unsets the key itself."""
    *sections, last = _split_key(key)
    table = values
    for name in sections:
        if table.get(name) is None:
            if value is None:
                return
            table[name] = {}
        table = table[name]
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {key}: {name} is a single value, not a table.")
    if value is None:
        table.pop(last, None)
        return
    for pair in _THRESHOLDS if sections == ["report"] else RIVALS.get(".".join(sections), ()):
        for rival in pair if last in pair else ():
            table.pop(rival, None)
    table[last] = value


def _split_key(key: str) -> list[str]:
    """The parts of a dotted key, in which a part may be quoted as in TOML."""
    try:
        table = tomllib.loads(f"{key} = 0")
    except (ValueError, RecursionError):
        return key.split(".")
    parts = []
    while isinstance(table, dict) and table:
        name, table = next(iter(table.items()))
        parts.append(name)
    return parts or [key]


def with_earlier_choices(scenario: Scenario, earlier: Mapping[str, Any]) -> Scenario:
    """Fills what the planner would choose from the `earlier` settings of the run being resumed.

    So a run carries on as it began, even under a release whose defaults differ.
    """
    chosen = {"rounds": scenario.rounds or earlier.get("rounds")}
    for section, keys in _PLANNERS_CHOICES.items():
        given, stored = getattr(scenario, section), earlier.get(section, {})
        for key in keys:
            alike = next((pair for pair in RIVALS[section] if key in pair), (key,))
            if key in stored and all(getattr(given, each) is None for each in alike):
                chosen[f"{section}.{key}"] = stored[key]
    return load_scenario(scenario, chosen)
