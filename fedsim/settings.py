"""The base of every section of a settings file, and clear errors when one is wrong."""

import pkgutil
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from fedsim.errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)

_NUMBERS = (int, float, int | None, float | None)


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys and, unless a field allows them, NaN and inf."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                if cls.model_config["extra"] == "allow":
                    continue
                known = cls.model_fields
                hint = suggest(str(key), known) or f" The keys here are: {', '.join(known)}."
                context = {"key": key, "hint": hint}
                raise PydanticCustomError("key", "unknown key.{hint}", context)
            if isinstance(values[key], bool) and cls.model_fields[key].annotation in _NUMBERS:
                raise PydanticCustomError("key", "give a number, not true or false.", {"key": key})
        return values


def parse(model: type[Model], values: Mapping[str, Any], *, source: str) -> Model:
    """Validates `values`, or raises one InputError that names `source` and the faulty key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{source}: {_describe(error.errors()[0])}") from None


def _describe(problem: ErrorDetails) -> str:
    # Pydantic also puts the names of a union's members in the path.
    path = [str(part) for part in problem["loc"] if "[" not in str(part)]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "key":
        path.append(str(problem["ctx"]["key"]))
    elif problem["type"] == "missing":
        message = "this key is required."
    elif problem["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, not {problem['input']!r:.80}."
    return f"{'.'.join(path)}: {message}" if path else message


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def load_object(reference: Any) -> Any:
    """The object that an import path such as `package.module:name` names; any other as it is."""
    if not isinstance(reference, str):
        return reference
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # as `python` would have it, which an installed command does not
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {reference!r}: {error}. Write it as package.module:name."
        ) from None
