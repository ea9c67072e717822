"""A target's classes in their order, and each row's target by its own cell."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import signed
from fedsim.data.population import Indices, Layout
from fedsim.data.settings import MAX_CLASSES, DataSettings
from fedsim.dp.discovery.labels import OTHER, is_mark, is_pair, label_key
from fedsim.dp.floats import Floats
from fedsim.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsim.dp.cells import RawTable

NEGATIVE = re.compile(r"(no|not|non|none|neg|negative|normal|healthy|false|control|nein)\b|-$")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
EVENT = re.compile(r"1|true|t|yes|y|ja|oui|s[ií]m?|event|(1:)?(dead|died|death|deceased)")
CENSORED = re.compile(r"0|false|f|no|n|nein|nee|non|não|censored|(0:)?(alive|living|survived)")
BLANK, UNLISTED = -1, -2  # in place of a class: no label, and one that is not among the classes


def merge_labels(distinct: Sequence[object], codes: Indices) -> tuple[tuple[str, ...], Indices]:
    """Labels in natural order, each by its commonest spelling, and the rows' indices into them."""
    keys = [label_key(value) for value in distinct]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    counts = np.bincount(codes, minlength=len(distinct)).tolist()
    for key, value, count in zip(keys, distinct, counts, strict=True):
        if count:
            spellings[key][_display(value)] += count
    ordered = sorted(spellings, key=_natural_order)
    names = tuple(max(sorted(spellings[key]), key=spellings[key].__getitem__) for key in ordered)
    index = {key: place for place, key in enumerate(ordered)}
    return names, np.array([index.get(key, -1) for key in keys], np.int64)[codes]


def declared_classes(data: DataSettings, name: str) -> tuple[str, ...]:
    """The classes that the scenario lists for the target `name`, if any."""
    declared = data.columns.get(name)
    listed = data.classes or (declared.categories if declared else None) or ()
    return () if data.task in ("regression", "survival") else tuple(map(_display, listed))


def arranged(labels: Sequence[str], data: DataSettings, name: str) -> tuple[str, ...]:
    """The classes for these declared or found labels, with the positive one last."""
    classes = tuple(labels)
    if not declared_classes(data, name):
        known = {label_key(each): _display(each) for each in (*_positives(data), *labels)}
        keys = sorted(known, key=lambda key: (key == OTHER, _natural_order(key)))
        classes = tuple(known[key] for key in keys)
        if len(classes) == 2 and NEGATIVE.match(keys[1]):
            classes = classes[::-1]
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The target {name!r} has over {MAX_CLASSES:,} classes. Choose another target, or for "
            'numbers set data.task = "regression".'
        )
    if data.positive is not None:
        return _against_the_rest(classes, data, name)
    if len(classes) < 2:
        raise InputError(
            f"No class of {name!r} stands out from the noise: the rows are too few for this "
            "epsilon, or their labels all differ. List the classes in data.classes, or set "
            'data.task = "regression".'
        )
    return classes


def read_targets(raw: "RawTable", layout: Layout, data: DataSettings) -> NDArray[Any]:
    """Each row's value, NaN if it has none; or its class, `BLANK` or `UNLISTED`."""
    name = layout.target
    if layout.event:
        times = raw.column(name, "number").to_numpy(np.float64)
        return signed(times, _read_events(raw, layout.event, data))
    labels = (*declared_classes(data, name), *map(_display, _positives(data)))
    if data.positive is None:
        labels = layout.classes
    elif layout.classes[0] != f"not {layout.classes[1]}":
        labels += layout.classes[:1]
    if all(NUMBER.fullmatch(label) for label in labels if label != OTHER):
        column = raw.column(name, "number")
        column = column.where(np.isfinite(column))
    else:
        column = raw.column(name, "text")
    if not layout.classes:
        return column.to_numpy(np.float64)
    codes, distinct = column.factorize()
    return np.append(classes_of(distinct.tolist(), layout, data), BLANK).take(codes)


def _read_events(raw: "RawTable", name: str, data: DataSettings) -> Floats:
    """1, 0 or NaN. A label that could mean either stops the reading.

    Of two declared categories the second is the event, unless their words say which is.
    """
    noted, positive = len(raw.notes), {*map(label_key, _positives(data))}
    if not positive and len(pair := raw.declaration(name).categories or ()) == 2:
        keys = [*map(label_key, pair)]
        positive = set() if any(map(EVENT.fullmatch, keys)) and keys != ["1", "2"] else {keys[1]}
    numbers = raw.column(name, "number")
    del raw.notes[noted:]  # words are read too
    words = raw.column(name, "text").astype(object)
    codes, distinct = words.where(numbers.isna(), numbers).factorize()

    def meaning(label: object) -> float:
        key = label_key(label)
        if key in positive or (not positive and EVENT.fullmatch(key)):
            return 1
        if is_mark(key):
            return np.nan
        if positive or CENSORED.fullmatch(key):
            return 0
        raise InputError(
            f"The event column {name!r} has the value {_display(label)!r}, which is neither 1 nor "
            "0. List the values that mean an event in data.positive: the others are then censored."
        )

    return np.array([*map(meaning, distinct.tolist()), np.nan]).take(codes)


def classes_of(labels: Sequence[object], layout: Layout, data: DataSettings) -> Indices:
    """Each label's class. One that is not among declared classes stops the reading."""
    name, declared = layout.target, declared_classes(data, layout.target)
    places = {label_key(label): place for place, label in enumerate(layout.classes)}
    others = places.get(OTHER, UNLISTED)
    if data.positive is not None:
        places = dict.fromkeys(map(label_key, (*declared, layout.classes[0])), 0)
        places, others = places | dict.fromkeys(map(label_key, _positives(data)), 1), 0

    def place_of(label: str) -> int:
        if label_key(label) in places:
            return places[label_key(label)]
        if is_mark(label):
            return BLANK
        if declared:
            raise InputError(
                f"The target {name!r} has the value {_display(label)!r}, which is not among its "
                f"classes ({', '.join(declared[:20])}). Correct it, or list it in data.classes."
            )
        return others

    return np.array([place_of(str(label)) for label in labels], np.int64)


def check_labels(labels_by_file: Mapping[str, set[str]], data: DataSettings, name: str) -> None:
    """Refuses a positive class that no row has, and files that write one outcome in two ways."""
    if declared_classes(data, name) or data.task == "regression":
        return
    everywhere = sorted({label for labels in labels_by_file.values() for label in labels})
    for label in _positives(data):
        if label_key(label) not in map(label_key, everywhere):
            raise _no_such_class(label, everywhere, name)
    if len(_positives(data)) > 1:
        return
    pairs: dict[frozenset[str], str] = {}
    for file, labels in labels_by_file.items():
        keys = frozenset(label_key(label) for label in labels if label == "-" or not is_mark(label))
        if is_pair(keys):
            pairs.setdefault(keys, file)
    if len(pairs) > 1:
        first, second = (f"{' and '.join(sorted(k))} in {f}" for k, f in list(pairs.items())[:2])
        raise InputError(
            f"The target {name!r} is {first}, but {second}. Use the same labels in every file, "
            "list the positive ones in data.positive, or list all in data.classes."
        )


def _positives(data: DataSettings) -> tuple[object, ...]:
    if data.positive is None:
        return ()
    return data.positive if isinstance(data.positive, tuple) else (data.positive,)


def _against_the_rest(classes: tuple[str, ...], data: DataSettings, name: str) -> tuple[str, str]:
    positive = {label_key(label) for label in _positives(data)}
    for label in _positives(data):
        if label_key(label) not in map(label_key, classes):
            raise _no_such_class(label, classes, name)
    rest = [label for label in classes if label_key(label) not in positive]
    if not positive or (not rest and declared_classes(data, name)):
        raise InputError("data.positive must name some of the classes, but not all of them.")
    chosen = " or ".join(label for label in classes if label_key(label) in positive)
    return rest[0] if len(rest) == 1 and rest != [OTHER] else f"not {chosen}", chosen


def _no_such_class(label: object, classes: Sequence[str], name: str) -> InputError:
    hint = suggest(str(label), classes) or f" It has: {', '.join(classes[:20])}."
    return InputError(f"data.positive: the target {name!r} has no class {label!r}.{hint}")


def _display(value: object) -> str:
    text = str(value).strip()
    key = label_key(text)
    return key if key.lstrip("-").isdigit() or key in ("true", "false") else text


def _natural_order(key: str) -> tuple[float, list[str]]:
    """Numbers by value, then text, with "site 2" before "site 10"."""
    number = float(key) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key) else np.inf
    return number, [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key)]
