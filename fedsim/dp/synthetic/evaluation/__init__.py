"""How close synthetic rows are to real ones. The figures are exact, and so not private."""

from typing import Literal

import numpy as np
import pandas as pd

from fedsim.dp.events import checked_count
from fedsim.dp.synthetic.evaluation.fidelity import ColumnFit, PairFit, column_fit, pair_fit
from fedsim.dp.synthetic.evaluation.nearest import Nearest, nearest
from fedsim.dp.synthetic.evaluation.utility import MOST_CLASSES, Utility, has_classes, utility
from fedsim.dp.synthetic.evaluation.views import AlignedColumn
from fedsim.errors import InputError, suggest
from fedsim.settings import Settings


class Evaluation(Settings):
    """Exact figures about real rows: for whoever holds those rows, and not for publishing.

    Attributes:
        format: The version of its JSON.
        real_rows, synthetic_rows, holdout_rows: The tables' lengths.
        one_way_tvd, two_way_tvd: The mean total variation distance over columns, and over pairs.
        correlation_distance: The Frobenius distance between the two correlation matrices.
        columns, pairs: The figures of each column, and of each pair.
        utility: How well models trained on each table predict the target, if there is one.
        nearest: The distances from synthetic and held-out rows to the nearest real one.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp.synthetic import evaluate
        >>> table = pd.DataFrame({"ward": ["A", "B"]})
        >>> evaluate(table, table).columns[0].tvd
        0.0
    """

    format: Literal[1] = 1
    real_rows: int
    synthetic_rows: int
    holdout_rows: int
    one_way_tvd: float
    two_way_tvd: float | None
    correlation_distance: float
    columns: tuple[ColumnFit, ...]
    pairs: PairFit
    utility: Utility | None
    nearest: Nearest


def evaluate(
    real: pd.DataFrame,
    synthetic: pd.DataFrame,
    *,
    holdout: pd.DataFrame | None = None,
    target: str | None = None,
    bins: int = 32,
    seed: int = 0,
) -> Evaluation:
    """Compares synthetic rows with the `real` rows that their generator was fitted on.

    Args:
        real, synthetic: The two tables, with the same columns.
        holdout: Real rows that the generator never saw. They are the control for the distance to
            the nearest record, and the test set for `target`.
        target: A column for gradient boosting to predict, trained on each table in turn.
        bins: How many equal bins a number of more values is cut into, for distances and tests.
        seed: Picks the rows that are used, where there are many.

    Returns:
        The figures, which are exact and so not private.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp.synthetic import evaluate
        >>> real, made = (pd.DataFrame({"ward": list(wards)}) for wards in ("AABB", "AAAB"))
        >>> evaluate(real, made).one_way_tvd
        0.25
    """
    tables = {"real": real, "synthetic": synthetic}
    tables |= {} if holdout is None else {"held-out": holdout}
    _check(tables, target, bins)
    views = {
        name: AlignedColumn.of(name, list(tables.values()), bins=bins) for name in real.columns
    }
    every, rng = list(views.values()), np.random.default_rng(seed)
    columns, pairs = tuple(map(column_fit, every)), pair_fit(every)
    gap = np.subtract(pairs.real_correlations, pairs.synthetic_correlations)
    distances = np.array(pairs.tvd)[np.triu_indices(len(every), 1)]
    return Evaluation(
        real_rows=len(real),
        synthetic_rows=len(synthetic),
        holdout_rows=0 if holdout is None else len(holdout),
        one_way_tvd=float(np.mean([column.tvd for column in columns])),
        two_way_tvd=distances.mean() if len(distances) else None,
        correlation_distance=float(np.linalg.norm(gap)),
        columns=columns,
        pairs=pairs,
        utility=None if target is None else utility(every, views[target], rng),
        nearest=nearest(every, rng),
    )


def _check(tables: dict[str, pd.DataFrame], target: str | None, bins: int) -> None:
    names = tables["real"].columns
    for label, table in tables.items():
        if table.empty or table.columns.has_duplicates:
            raise InputError(f"The {label} table is empty, or has two columns of one name.")
        for name in names.difference(table.columns):
            raise InputError(f"The {label} table has no column {name!r}.")
    if not 2 <= checked_count("bins", bins) <= 1000:
        raise InputError(f"bins must be from 2 to 1,000, not {bins}.")
    if target is not None:
        check_target(tables["real"], target)
        if "held-out" not in tables:
            raise InputError("Scoring a target needs `holdout`: real rows the generator never saw.")


def check_target(real: pd.DataFrame, target: str) -> None:
    if target not in real.columns:
        raise InputError(
            f"There is no column {target!r} to predict.{suggest(target, real.columns)}"
        )
    view = AlignedColumn.of(target, [real], bins=2)
    if real.shape[1] < 2 or not (view.numbers or has_classes(view)):
        raise InputError(
            f"{target!r} cannot be the target: it needs other columns to predict it from, "
            f"and must hold numbers or at most {MOST_CLASSES} classes."
        )
