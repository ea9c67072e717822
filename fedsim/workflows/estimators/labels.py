"""From the labels in `y` to a model's classes, and back."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from fedsim.dp.discovery.labels import OTHER, label_key
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError
from fedsim.federation.model import Model

SLOTS = 10


def spellings_in(labels: "pd.Series[Any]") -> dict[str, Any]:
    """Each label as most rows spell it, by its `label_key`."""
    commonest: dict[str, Any] = {}
    for label in labels.value_counts().index.tolist():
        commonest.setdefault(label_key(label), label)
    return commonest


def spelt_as(labels: "pd.Series[Any]", model: Model) -> list[Any]:
    """The model's classes as most of `labels` have them, so that predictions compare equal."""
    commonest, names = spellings_in(labels), model.encoder.layout.classes
    is_text = all(isinstance(label, str) for label in commonest.values())
    absent = names if is_text else model.classes
    return [
        each if name == OTHER else commonest.get(label_key(name), each)
        for name, each in zip(names, absent, strict=True)
    ]


def slots_of(keys: Collection[str], stream: SecretStream) -> dict[str, int]:
    """A numbered class of its own for each label, such that no row decides another's class.

    A whole number takes its last digit, and other labels draw without replacement. The draw is
    secret, so whichever labels one row adds, the slots of the rest have the same distribution.
    """
    numbers = {key: int(key) % SLOTS for key in keys if key.removeprefix("-").isdecimal()}
    words, drawn = sorted({*keys} - {*numbers}), np.argsort(stream.words(SLOTS)).tolist()
    slots = numbers | dict(zip(words, drawn, strict=False))
    if len({*slots.values()}) < len(keys):
        raise InputError(
            "These rows are too few to find their classes under noise, and their labels do not "
            f"fit {SLOTS} numbered ones. Declare them, with classes=[...]."
        )
    return slots
