"""Rows as a source gives them, before they are dealt, split and given kinds."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from fedsim.data.population import Features, Indices, Layout
from fedsim.data.settings import DataSettings
from fedsim.data.splits import Keys
from fedsim.data.targets import arranged, declared_classes, read_targets

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.dp.cells import RawTable

Doubt = Literal["kinds", "classes"]

PREPARED = "fedsim_prepared"
MOST_CELLS_IN_DOUBLE_PRECISION = 5_000_000


@dataclass(frozen=True)
class Pool:
    """Rows in their source's order. The last `test_rows`, if stated, are its own test set.

    `layout` has what is declared, and stand-ins for the rest: numbers, and two classes. Features
    and targets that are no RawTable have been read by it already. `may_be_indices` is for a target
    of an integer type, which is how PyTorch's users number many classes. With a split by date,
    `later` is 1 for the rows to hold out, 0 for the earlier ones, and NaN for those with no date.
    """

    features: "RawTable | Features"
    targets: "RawTable | NDArray[Any]"
    layout: Layout
    data: DataSettings
    site_names: tuple[str, ...] = ()
    sites: Indices | None = None
    persons: Keys | None = None
    groups: NDArray[np.str_] | None = None
    test_rows: int | None = None
    later: NDArray[np.float64] | None = None
    may_be_indices: bool = False
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def raw_features(self) -> "RawTable | None":
        return None if hasattr(self.features, "shape") else self.features

    @property
    def may_train(self) -> NDArray[np.bool_]:
        """The rows that no split by date keeps from training."""
        return np.ones(len(self), bool) if self.later is None else self.later == 0

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """What only the rows can tell of the layout."""
        raw, data, layout = self.raw_features, self.data, self.layout
        kinds = raw is not None and not all(map(raw.declared_kind, layout.columns))
        known = data.task in ("regression", "survival") or declared_classes(data, layout.target)
        doubts: dict[Doubt, bool] = {
            "kinds": kinds,
            "classes": not (known or isinstance(self.targets, np.ndarray)),
        }
        return tuple(doubt for doubt, holds in doubts.items() if holds)

    def targets_by(self, layout: Layout) -> NDArray[Any]:
        """Each row's value, NaN if it has none; or its class, negative if it has none."""
        if isinstance(self.targets, np.ndarray):
            return self.targets
        return read_targets(self.targets, layout, self.data)

    def features_by(self, layout: Layout) -> Features:
        """Each row's features, with the columns of the layout's kinds."""
        if self.raw_features is None:
            return cast(Features, self.features)
        coded = {name for name, column in layout.declared.items() if column.categories}
        features = _typed(self.raw_features, layout, exact=coded)
        features.attrs[PREPARED] = True
        return features


def declared_layout(data: DataSettings, *, target: str, **facts: Any) -> Layout:
    """The layout of a `Pool`. `facts` are its other fields."""
    if data.task == "regression":
        return Layout(target=target, task="regression", **facts)
    if data.task == "survival":
        event, horizon = data.event or "event", horizon_of(data, target)
        return Layout(target=target, task="survival", event=event, horizon=horizon, **facts)
    listed = declared_classes(data, target)
    classes = arranged(listed, data, target) if listed else ("0", "1")
    return Layout(target=target, task="classification", classes=classes, **facts)


def horizon_of(data: DataSettings, target: str) -> float | None:
    """Survival's horizon, if it is declared."""
    bounds = data.columns[target].bounds if target in data.columns else None
    return data.horizon or (bounds[1] if bounds and bounds[1] > 0 else None)


def has_target(targets: NDArray[Any]) -> NDArray[np.bool_]:
    return np.isfinite(targets) if targets.dtype.kind == "f" else targets >= 0


def _typed(raw: "RawTable", layout: Layout, *, exact: Collection[str]) -> "pd.DataFrame":
    """Halves the precision of a large table's numbers, but for those that must stay `exact`."""
    import pandas as pd

    if len(raw) * len(layout.columns) <= MOST_CELLS_IN_DOUBLE_PRECISION:
        return raw.typed(layout.columns)
    halved = [n for n, kind in layout.columns.items() if kind == "number" and n not in exact]
    # One block, unlike many columns, goes back to the system when it is freed.
    block, largest = np.empty((len(halved), len(raw)), np.float32), np.finfo(np.float32).max
    for values, name in zip(block, halved, strict=True):
        values[:] = raw.column(name, "number").to_numpy(np.float64).clip(-largest, largest)
    numbers = pd.DataFrame(block.T, columns=halved, copy=False)
    others = raw.typed({name: kind for name, kind in layout.columns.items() if name not in numbers})
    return pd.concat([numbers, others], axis=1)[list(layout.columns)]
