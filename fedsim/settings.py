"""The base of every section of a settings file, and clear errors when one is wrong."""

import pkgutil
import sys
import tomllib
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from fedsim.errors import InputError, suggest
from fedsim.reprs import abridged

Model = TypeVar("Model", bound=BaseModel)
Checked = TypeVar("Checked", bound=Callable[..., Any])


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys and, unless a field allows them, NaN and inf."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    __repr__ = abridged

    def __str__(self) -> str:
        return repr(self)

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
            if isinstance(values[key], bool) and _is_number(cls.model_fields[key].annotation):
                raise PydanticCustomError("key", "give a number, not true or false.", {"key": key})
        return values


def _is_number(kind: Any) -> bool:
    if get_origin(kind) is Annotated:
        return _is_number(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return all(_is_number(each) for each in get_args(kind) if each is not NoneType)
    return kind in (int, float)


def parse(model: type[Model], values: Mapping[str, Any], *, source: str) -> Model:
    """Validates `values`, or raises one InputError that names `source` and the faulty key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{source}: {_describe(error.errors()[0])}") from None


def with_input_errors(checked: Checked) -> Checked:
    """Makes a pydantic dataclass or validated function raise InputError, naming the argument."""
    function: Any = vars(checked)["__init__"] if isinstance(checked, type) else checked

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except ValidationError as error:
            problem, names = error.errors()[0], dict(enumerate(signature(checked).parameters))
            problem["loc"] = tuple(names.get(part, part) for part in problem["loc"])  # type: ignore[arg-type]
            raise InputError(_describe(problem)) from None

    if not isinstance(checked, type):
        return cast(Checked, call)
    checked.__init__ = call  # type: ignore[misc]
    return checked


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
