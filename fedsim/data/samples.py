"""A sample of rows as a declaration of kinds and classes, which a deployment must be given."""

import numpy as np

from fedsim.data.discovery import exact_layout
from fedsim.data.pool import Pool, has_target
from fedsim.data.population import Layout
from fedsim.dp.discovery.kinds import MOST_STRAYS
from fedsim.dp.discovery.labels import MOST_NUMBERS_AS_CLASSES, is_pair
from fedsim.errors import InputError

MADE_UP = 20  # a sample of up to this many rows was written to show the kinds
MARGIN = 10  # rows, by which a larger one must be clear of any other reading


def layout_of_sample(pool: Pool) -> Layout:
    """The layout that the sample shows, unless that hangs on a few of its rows.

    People point at real rows too, and what a sample shows is public and costs nothing.
    """
    layout = exact_layout(pool)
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
