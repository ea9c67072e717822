"""Any agreed column as a run's outcome: its layout, and each row's target.

Sites read their columns once, under the federation's terms. An outcome is made from those values,
each row's from its own, and a row that has none adds nothing. So no choice of it can raise an error
or move a count.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import signed
from fedsim.data.pool import declared_layout
from fedsim.data.population import Layout
from fedsim.data.settings import MAX_CLASSES, DataSettings
from fedsim.data.targets import BLANK, EVENT, NUMBER, arranged, classes_of
from fedsim.dp.discovery.labels import label_key
from fedsim.dp.schema import Column, Value, renamed
from fedsim.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Positive = tuple[Value, ...] | None

AS_READ = Column(categories=(0, 1))  # the usual event, whatever a site's file has for it
_OUTCOME = ("target", "task", "classes", "event")


def is_same_outcome(one: Layout, other: Layout) -> bool:
    return all(getattr(one, key) == getattr(other, key) for key in _OUTCOME)


def with_outcome(agreed: Layout, outcome: Layout) -> Layout:
    """Every other agreed column as a feature of this outcome. Raises InputError if it is unfit."""
    kinds, target, event = agreed.table_columns, outcome.target, outcome.event
    classes = {*map(label_key, outcome.classes)}
    task = "survival" if event else "classification" if classes else "regression"
    fits = agreed.feature_columns and outcome.task == task and target != event
    fits = fits and kinds.get(target) in (("text", "number") if classes else ("number",))
    fits = fits and (not event or (kinds.get(event) in ("text", "number") and not classes))
    if not fits or len(classes) == 1 or not len(classes) == len(outcome.classes) <= MAX_CLASSES:
        raise InputError(
            f"{target!r:.100} cannot be this outcome, as the sites joined with it. Classes need a "
            "column of text or numbers, and an amount or a time needs numbers."
        )
    declared = agreed.declared | {target: agreed.declaration(target)}
    if agreed.classes:
        listed = {"categories": agreed.classes, "bounds": None}
        declared[agreed.target] = agreed.declaration(agreed.target).model_copy(update=listed)
    if agreed.event:
        declared[agreed.event] = AS_READ
    columns = {name: kind for name, kind in kinds.items() if name not in (target, event)}
    changes = {key: getattr(outcome, key) for key in (*_OUTCOME, "horizon")}
    return agreed.model_copy(
        update={**changes, "columns": columns, "declared": declared, "array": None}
    )


def chosen_outcome(agreed: Layout, data: DataSettings) -> tuple[Layout, Positive]:
    """The outcome that a run's settings name. What they leave open, declarations decide."""
    from fedsim.data.reading import find_column
    from fedsim.data.reading.names import name_key  # pandas is slow to import

    if not agreed.feature_columns:
        raise InputError("The sites hold no columns, so their target is the one they joined with.")
    header, context = list(agreed.table_columns), "The federation"
    target = find_column(data.target or agreed.target, header, context=context)
    event = data.event and find_column(data.event, header, context=context)
    names = {name_key(name): name for name in header}
    columns = agreed.table_declarations()
    columns |= renamed(data.columns, lambda name: names.get(name_key(name)))
    columns |= {agreed.event: AS_READ} if agreed.event else {}
    data = data.model_copy(update={"columns": columns, "event": event})
    positive = data.positive if isinstance(data.positive, tuple | None) else (data.positive,)
    if data.task == "survival":
        positive = positive or _event_labels(agreed, event, columns)
    elif data.task != "regression" and not (data.classes or columns[target].categories or positive):
        if data.task or not columns[target].bounds:
            raise InputError(
                f"Sites do not tell what {target!r} holds. List its classes in data.classes, or "
                'set data.task = "regression".'
            )
        data = data.model_copy(update={"task": "regression"})
    outcome = declared_layout(data, target=target)
    if outcome.classes and not (data.classes or columns[target].categories):
        outcome = outcome.model_copy(update={"classes": arranged((), data, target)})
    if is_same_outcome(outcome, agreed) and not positive:
        return agreed, None
    labels = (*(data.classes or ()), *(positive or ()))
    _check_labels(agreed, event or target, labels)
    return with_outcome(agreed, outcome), positive


def targets_of(table: "pd.DataFrame", layout: Layout, positive: Positive) -> NDArray[Any]:
    """As `Pool.targets_by`, from a table of the agreed columns."""
    if layout.classes:
        return _classes(table[layout.target], layout, positive)
    values = table[layout.target].to_numpy(np.float64)
    if not layout.event:
        return np.where(np.isfinite(values), values, np.nan)
    ended = layout.model_copy(update={"classes": ("0", "1")})
    return signed(values, _classes(table[layout.event], ended, positive))


def _classes(column: "pd.Series[Any]", layout: Layout, positive: Positive) -> NDArray[np.int64]:
    codes, distinct = column.factorize()
    found = classes_of(distinct.tolist(), layout, DataSettings(positive=positive))
    return np.append(found.clip(BLANK), BLANK).take(codes)


def _check_labels(agreed: Layout, name: str, labels: tuple[Value, ...]) -> None:
    """A site passes over a label that no row has in silence, so a slip must be caught here."""
    known = (AS_READ if name == agreed.event else agreed.table_declarations()[name]).categories
    for label in labels:
        if known:
            fits = label_key(label) in map(label_key, known)
        else:
            fits = agreed.table_columns[name] != "number" or bool(
                NUMBER.fullmatch(label_key(label))
            )
        if not fits:
            held = ", ".join(map(str, known or ["numbers"]))
            raise InputError(
                f"{name!r} holds {held:.300}, and never {label!r}. Correct data.classes or "
                "data.positive."
            )


def _event_labels(agreed: Layout, event: str | None, columns: dict[str, Column]) -> Positive:
    if not event:
        raise InputError("Survival needs data.event: the column that says if the event happened.")
    listed = columns[event].categories or ()
    if named := tuple(each for each in listed if EVENT.fullmatch(label_key(each))):
        return named if [*map(label_key, listed)] != ["1", "2"] else listed[1:]
    if len(listed) == 2 or agreed.table_columns[event] == "number":
        return listed[1:] if len(listed) == 2 else None
    raise InputError(f"List the values of {event!r} that mean an event in data.positive.")
