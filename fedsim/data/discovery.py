"""A pool's layout: what its scenario declares, and what column discovery finds of the rest."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedsim.data.pool import Pool, has_target
from fedsim.data.population import Indices, Layout
from fedsim.data.settings import MAX_CLASSES
from fedsim.data.targets import arranged
from fedsim.dp.discovery import find_classes, find_kinds
from fedsim.dp.discovery.labels import MOST_NUMBERS_AS_CLASSES
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream

if TYPE_CHECKING:
    from fedsim.dp.cells import RawTable

# The most that each step may take of what is left. Both stop once they can see clearly.
CLASSES_SHARE, KINDS_SHARE = 0.5, 0.4

# From a mask of the pool's rows that may be read, one such row for each unit that has any.
Units = Callable[[NDArray[np.bool_]], Indices]


def find_layout(
    pool: Pool, privacy_filter: PrivacyFilter, stream: SecretStream, *, units: Units
) -> Layout:
    """Finds the task and classes, and then the kinds, as far as they are in doubt.

    A row with no target adds nothing, just as a blank would.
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
            counted=units(_is_filled(pool.targets, layout.target)),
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
            counted=units(has_target(pool.targets_by(layout))),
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
