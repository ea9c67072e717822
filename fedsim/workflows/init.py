"""A commented scenario to start from. It holds the tables' public facts and no other value."""

import os
from pathlib import Path
from typing import Any

import tomli_w

from fedsim.plan.files import plain_values
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario

_DECLARATIONS = {
    "number": "{ bounds = [LOW, HIGH] }",
    "text": '{ categories = ["A", "B"] }',
    "date": '{ kind = "date" }',
}


def starter_scenario(given: Scenario, plan: Plan, *, folder: Path) -> str:
    """TOML that makes `plan` again when saved in `folder`. Defaults are shown as comments."""
    chosen, layout, data = plan.scenario, plan.metadata.layout, given.data
    training, privacy = chosen.training, chosen.privacy
    files = [os.path.relpath(path, folder) for path in data.files]
    others = {
        key: plain_values(getattr(data, key))
        for key in sorted(data.model_fields_set - {"files", "target", "ignore", "columns"})
        if getattr(data, key) is not None
    }
    lines = [
        "# Save this in the current folder, since paths are relative to it. Then:",
        "#   fedsim run THIS_FILE --dry-run    shows what each site would do and spend",
        "#   fedsim run THIS_FILE              trains",
        "# A commented setting shows its default, which follows from sizes and epsilon alone.",
        "",
        _setting("seed", given.seed, "fixes the split and other public choices, never the noise"),
        _default("rounds", plan.rounds),
        "",
        "[data]",
        _setting("files", files),
        _setting("target", layout.target, _describe_target(plan)),
        _setting("ignore", list(data.ignore), "columns that are known only after the outcome"),
        *(_setting(key, value) for key, value in others.items()),
        *([] if "test_fraction" in others else [_default("test_fraction", data.test_fraction)]),
        "",
        "# Declare what is public knowledge, such as a clinical range or a code list: it is free.",
        "# Never copy it from these rows. The other columns are measured with noise, for a share",
        "# of epsilon.",
        "[data.columns]",
        *(f"# {_key(name)} = {_DECLARATIONS[kind]}" for name, kind in layout.columns.items()),
        "",
        *_partition(given, plan),
        "[model]",
        _setting("kind", "linear", "or boosted; or mlp, with hidden = [64, 32]"),
        "",
        "# Setting any of these turns calibrated training off, unless you add calibrated = true.",
        "[training]",
        _default("sampling_rate", training.sampling_rate),
        _default("local_steps", training.local_steps),
        _default("learning_rate", training.learning_rate),
        "",
        "[privacy]",
        _setting("epsilon", privacy.epsilon, "over the whole run; inf turns privacy off"),
        _default("delta", privacy.delta),
        _default("noise", "local", "shared is more accurate, and rests on the masking"),
        _default("unit", "record", "or person, with data.person_column"),
    ]
    return "\n".join(lines) + "\n"


def _partition(given: Scenario, plan: Plan) -> list[str]:
    if given.partition is None and (given.data.site_column or len(given.data.files) > 1):
        return []
    note = "simulated sites, with rows dealt at random; or set data.site_column"
    return ["[partition]", _setting("sites", len(plan.sites), note), ""]


def _describe_target(plan: Plan) -> str:
    classes = plan.metadata.layout.classes
    if len(classes) == 2:
        return f"{_value(classes[1])} is positive, against {_value(classes[0])}"
    return f"{len(classes)} classes" if classes else "a number to predict"


def _setting(key: str, value: Any, note: str = "") -> str:
    return f"{key} = {_value(value)}" + (f"  # {note}" if note else "")


def _default(key: str, value: Any, note: str = "") -> str:
    return f"# {_setting(key, value, note)}"


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").strip()
