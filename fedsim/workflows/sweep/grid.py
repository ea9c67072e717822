"""The settings of a sweep: every combination of the values that vary."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fedsim.errors import InputError
from fedsim.plan.files import load_scenario, parse_value, plain_values
from fedsim.plan.scenario import Scenario
from fedsim.workflows.sweep.tables import EPSILON, RESERVED, value_text

# The one key that is not the scenario's: the share of each site's training rows that is used.
TRAIN_FRACTION = "train_fraction"
MOST_RUNS = 100_000

# Values for a dotted key; or, under a name of your own, labelled sets of overrides.
Vary = Mapping[str, Iterable[Any] | Mapping[Any, Mapping[str, Any]]]
Choices = dict[Any, Mapping[str, Any]]


@dataclass(frozen=True)
class Setting:
    labels: dict[str, Any]  # its cell in each of the tables' leading columns
    scenario: Scenario
    train_fraction: float


def parse_vary(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Reads KEY=A,B,C texts. A value is TOML, such as [64,32], or else plain text."""
    vary: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text:
            raise InputError(f"Write {assignment!r} as KEY=A,B,C, such as privacy.epsilon=1,3,inf.")
        if key in vary:
            raise InputError(f"{key} is varied twice. List all its values once.")
        listed = parse_value(f"[{text}]")
        vary[key] = listed if isinstance(listed, list) else [*map(parse_value, text.split(","))]
    return vary


def settings_of(base: Scenario, vary: Vary, *, seeds: int) -> list[Setting]:
    if isinstance(seeds, bool) or not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds is how many to run, a whole number from 1, not {seeds!r}.")
    axes = {key: _choices(key, values) for key, values in vary.items()}
    if (runs := seeds * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"That is {runs:,} runs, and the limit is {MOST_RUNS:,}. Vary less.")
    settings = []
    for labels in itertools.product(*axes.values()):
        changes: dict[str, Any] = {}
        for choices, label in zip(axes.values(), labels, strict=True):
            changes |= choices[label]
        fraction = changes.pop(TRAIN_FRACTION, 1.0)
        if not (_is_number(fraction) and 0 < fraction <= 1):
            raise InputError(f"{TRAIN_FRACTION} must be above 0 and at most 1, not {fraction!r}.")
        scenario = load_scenario(base, changes)
        settings.append(Setting(dict(zip(axes, labels, strict=True)), scenario, float(fraction)))
    return settings


def _choices(key: str, given: Iterable[Any] | Mapping[Any, Mapping[str, Any]]) -> Choices:
    """Each label of one key, with the overrides that it stands for."""
    if key in RESERVED:
        remedy = "Give the number of seeds instead." if key == "seed" else "Choose another name."
        raise InputError(f"Cannot vary {key!r}, which is a column of the results. {remedy}")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"Give {key} a list of values, not {given!r}.")
    if isinstance(given, Mapping):
        pairs = list(given.items())
        if not all(isinstance(changes, Mapping) for _, changes in pairs):
            raise InputError(f"Give each label of {key} its overrides: {{label: {{key: value}}}}.")
    else:
        values = [value.item() if isinstance(value, np.generic) else value for value in given]
        if key == EPSILON:
            values = [math.inf if value in (None, "none") else value for value in values]
        pairs = [(value, {key: value}) for value in values]
    if not pairs:
        raise InputError(f"Give {key} at least one value.")
    numeric = all(_is_number(label) for label, _ in pairs)
    choices = {label if numeric else _label(label): changes for label, changes in pairs}
    if len(choices) < len(pairs):
        raise InputError(f"Two values of {key} are the same, or have the same name.")
    return choices


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _label(value: Any) -> str:
    if value is None:
        return "default"
    plain = plain_values(value)
    if _is_number(plain):
        return value_text(plain)
    return plain if isinstance(plain, str) else json.dumps(plain)
