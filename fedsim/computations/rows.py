"""The rows that a computation reads, in a simulation and at a deployed site alike."""

import numpy as np

from fedsim.data.dealing import Dealing
from fedsim.data.population import Layout, Rows
from fedsim.data.splits import keys_of


def rows_of(dealing: Dealing, layout: Layout) -> Rows:
    """Every row but the blanks, which have no value but their site and person, or no person.

    A blank must add nothing. Counted as missing, it would leave one cell and enter another, and so
    move a sum further than the noise allows for.
    """
    from fedsim.data.reading.names import name_key
    from fedsim.dp.cells import MISSING  # pandas is slow to import

    pool, places, rows = dealing.pool, dealing.everyone.targets, dealing.table(layout)
    if (raw := pool.raw_features) is None:
        return rows
    keys = {name_key(name) for name in (pool.data.site_column, pool.data.person_column) if name}
    blank = rows.frame.isna().all(axis=1).to_numpy()
    for name in raw.names:  # also those that the layout leaves unread
        if blank.any() and name_key(name) not in keys:
            blank = blank & (raw.cell_kinds(name)[places] == MISSING)
    if pool.persons is not None:
        blank = blank | (pool.persons[places] == keys_of([""]))
    return rows.take(np.flatnonzero(~blank)) if blank.any() else rows
