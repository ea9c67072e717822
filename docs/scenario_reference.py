"""Writes scenario-reference.md from the schema: python docs/scenario_reference.py"""

import json
import re
import types
from collections.abc import Callable
from inspect import cleandoc
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedsim.plan.scenario import Scenario

PAGE = Path(__file__).with_name("scenario-reference.md")
HEAD = """# Scenario reference

<!-- Written by scenario_reference.py from the schema. Edit the schema's descriptions. -->

Every key of a scenario. [Running studies](running.md) shows them in use. Where the default is
blank the key is optional, or the planner [chooses it](defaults.md) from
public facts; `fedsim run --dry-run` shows the choice.
"""
WORDS = {int: "integer", float: "number", str: "text", bool: "boolean", Path: "path", Any: "any"}
LIMITS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def inner_model(kind):
    """The settings class within an annotation, and the form that its TOML heading takes."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind, "[{}]"
    form = {tuple: "[[{}]]", dict: "[{}.NAME]"}.get(get_origin(kind))
    found = next(filter(None, map(inner_model, get_args(kind))), None)
    return found and (found[0], form or found[1])


def describe(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        shown = (
            each
            for each in arguments
            if each is not types.NoneType and get_origin(each) is not Callable
        )
        return " or ".join(dict.fromkeys(map(describe, shown)))
    if origin is Literal:
        return ", ".join(f"`{json.dumps(each)}`" for each in arguments)
    if origin is Annotated:
        return describe(arguments[0])
    return {tuple: "list", dict: "table"}.get(origin) or WORDS[kind]


def row(name, field):
    optional = get_origin(field.annotation) is Union
    inner = FieldInfo.from_annotation(get_args(field.annotation)[0]).metadata if optional else []
    limits = [
        f"{sign} {getattr(rule, key):,.12g}"
        for rule in field.metadata + inner
        for key, sign in LIMITS.items()
        if hasattr(rule, key) and getattr(rule, key) < 2**62
    ]
    default = "required" if field.is_required() else ""
    if not default and field.default not in (None, (), {}, ""):
        default = f"`{json.dumps(field.default)}`"
    kind = ", ".join([describe(field.annotation), *limits])
    return f"| `{name}` | {kind} | {default} | {field.description} |"


def sections(model, path="", form=""):
    inner = {name: inner_model(field.annotation) for name, field in model.model_fields.items()}
    yield f"## `{form.format(path)}`" if path else "## Top level"
    yield re.split(r"\n\n(?:Attributes|Example):", cleandoc(model.__doc__))[0]
    rows = [row(name, field) for name, field in model.model_fields.items() if not inner[name]]
    yield "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])
    for name, found in inner.items():
        if found:
            yield from sections(found[0], f"{path}.{name}".lstrip("."), found[1])


def page():
    return "\n\n".join([HEAD.rstrip(), *sections(Scenario)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
