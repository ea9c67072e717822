"""Reads rows as a run of format 1 did, so that one which was interrupted can carry on.

It left rows with no target out, took marks such as NA for missing in text too, and kept columns of
whole numbers as integers. Its ledger is bound to just those rows.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedsim.data.pool import Pool, has_target
from fedsim.data.population import Layout, Rows

if TYPE_CHECKING:
    import pandas as pd

MARKS = (
    "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "-", "--", ".",
    "\u2013", "\u2014", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!",
)  # fmt: skip


def as_in_format_1(pool: Pool, layout: Layout) -> Pool:
    """The pool's rows that have a target, read by the run's own `layout`."""
    features, targets = pool.features_by(layout), pool.targets_by(layout)
    if not isinstance(features, np.ndarray):
        features = _with_old_types(without_marks(features, layout))
    kept = np.flatnonzero(has_target(targets))
    sites = np.zeros(len(pool), np.int64) if pool.sites is None else pool.sites
    rows = Rows(features, targets, sites, groups=pool.groups).take(kept)
    left, sites = np.unique(rows.sites, return_inverse=True)
    return replace(
        pool,
        features=rows.features,
        targets=rows.targets,
        layout=layout,
        site_names=tuple(pool.site_names[site] for site in left) if pool.site_names else (),
        sites=sites,
        persons=None if pool.persons is None else pool.persons[kept],
        groups=rows.groups,
    )


def without_marks(table: "pd.DataFrame", layout: Layout) -> "pd.DataFrame":
    """With the marks in text columns missing, unless they are declared as categories."""
    table = table.copy(deep=False)
    for name in (name for name, kind in layout.columns.items() if kind == "text"):
        listed = {str(value).lower() for value in layout.declaration(name).categories or ()}
        table[name] = table[name].mask(table[name].str.lower().isin(set(MARKS) - listed))
    return table


def _with_old_types(table: "pd.DataFrame") -> "pd.DataFrame":
    whole = [
        name
        for name, column in table.items()
        if column.dtype == np.float64 and ((column.abs() < 2.0**53) & (column % 1 == 0)).all()
    ]
    return table.astype(dict.fromkeys(whole, np.int64))
