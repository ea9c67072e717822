"""A pool's layout: what its scenario declares, and what column discovery finds of the rest."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedsim.data.pool import Pool, has_target
from fedsim.data.population import Indices, Layout
from fedsim.data.settings import MAX_CLASSES
from fedsim.data.targets import arranged
from fedsim.dp.discovery import find_classes, find_kinds
from fedsim.dp.discovery.kinds import MOST_STRAYS
from fedsim.dp.discovery.labels import MOST_NUMBERS_AS_CLASSES, is_pair
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.cells import RawTable

# The most that each step may take of what is left. Both stop once they can see clearly.
CLASSES_SHARE, KINDS_SHARE = 0.5, 0.4
MADE_UP = 20  # a sample of up to this many rows was written to show the kinds
MARGIN = 10  # rows, by which a larger one must be clear of any other reading

# From a mask of the pool's rows that may be read, one such row for each unit that has any.
Units = Callable[[NDArray[np.bool_]], Indices]


def find_layout(
    pool: Pool, privacy_filter: PrivacyFilter, stream: SecretStream, *, units: Units
) -> Layout:
    """Finds the task and classes, and then the kinds, as far as they are in doubt.

    A row with no target adds nothing, just as a blank would. Nor does one that its date holds out.
    """
    layout, data = pool.layout, pool.data
    everyone = units(np.ones(len(pool), bool))
    if "classes" in pool.doubts:
        assert not isinstance(pool.targets, np.ndarray)
        is_all = not layout.columns or set(layout.columns) <= set(layout.declared)
        labels = find_classes(
            pool.targets,
            layout.target,
            privacy_filter,
            stream,
            counted=units(_is_filled(pool.targets, layout.target) & pool.may_train),
            rows=len(everyone),
            most_share=0.9 if is_all else CLASSES_SHARE,
            classify=data.task is not None or data.positive is not None,
            most_indices=MAX_CLASSES if pool.may_be_indices else MOST_NUMBERS_AS_CLASSES,
        )
        classes = () if labels is None else arranged(labels, data, layout.target)
        task = "classification" if classes else "regression"
        layout = layout.model_copy(update={"task": task, "classes": classes})
    if "kinds" in pool.doubts:
        assert pool.raw_features is not None
        kinds = find_kinds(
            pool.raw_features,
            list(layout.columns),
            privacy_filter,
            stream,
            counted=units(has_target(pool.targets_by(layout)) & pool.may_train),
            rows=len(everyone),
            most_share=KINDS_SHARE * privacy_filter.left,
        )
        layout = layout.model_copy(update={"columns": kinds})
    return layout


def _is_filled(raw: "RawTable", name: str) -> NDArray[np.bool_]:
    """Which cells are not empty. A mark may yet turn out to be a class."""
    filled: NDArray[np.bool_] = raw.cell_kinds(name).astype(bool)
    return filled if filled.all() else raw.column(name, "text").notna().to_numpy()


def exact_layout(pool: Pool) -> Layout:
    """The layout that all the rows show with no noise. It is not private."""
    return find_layout(pool, PrivacyFilter(rho=math.inf), SecretStream(), units=np.flatnonzero)


def layout_of_sample(pool: Pool) -> Layout:
    """The layout that the sample shows, unless that hangs on a few of its rows.

    People point at real rows too, and what a sample shows is public and costs nothing.
    """
    layout = exact_layout(replace(pool, later=None))
    if "classes" in pool.doubts:
        _check_classes(pool, layout)
    if len(pool) > MADE_UP and "kinds" in pool.doubts:
        _check_kinds(pool, layout)
    return layout


def _check_classes(pool: Pool, layout: Layout) -> None:
    targets = pool.targets_by(layout)
    _, rows = np.unique(targets[has_target(targets)], return_counts=True)
    if layout.classes:
        is_clear = is_pair(layout.classes) or rows.min() >= MARGIN
    else:
        is_clear = len(pool) <= MADE_UP or len(rows) > MOST_NUMBERS_AS_CLASSES + MARGIN
    if not is_clear:
        raise InputError(
            f"What {layout.target!r} can be hangs on a few rows of the sample, and a deployment "
            'makes it public. List its classes in data.classes, or set data.task = "regression".'
        )


def _check_kinds(pool: Pool, layout: Layout) -> None:
    from fedsim.dp.cells import DATE, MISSING, NUMBER  # pandas is slow to import

    raw, filled = pool.raw_features, has_target(pool.targets_by(layout))
    assert raw is not None
    for name in (name for name in layout.columns if not raw.declared_kind(name)):
        cells = np.bincount(raw.cell_kinds(name)[filled], minlength=4)
        cells[MISSING] = 0
        strays = cells.sum() - cells[[NUMBER, DATE]].max()
        is_near = abs(strays - MOST_STRAYS * cells.sum()) < min(MARGIN, MOST_STRAYS * cells.sum())
        if cells.sum() < MARGIN or is_near:
            raise InputError(
                f"The kind of {name!r} hangs on a few rows of the sample, and a deployment makes "
                f'it public. Declare it in [data.columns], as in kind = "{layout.columns[name]}".'
            )
