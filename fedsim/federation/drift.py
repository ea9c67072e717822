"""Whether new rows plainly do not fit what an encoder knows of their columns.

A subgroup must pass, such as the old alone. So a column is refused only when most of it is
something that the training rows, by their declarations and noisy counts, hardly ever were.
"""

from typing import TYPE_CHECKING

import numpy as np

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.columns import MOST_DEVIATIONS, CategoryEncoding, NumberEncoding, Scale
from fedsim.dp.queries.axes import Categories, numbers_of
from fedsim.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_LEAST_ODD_ROWS = 8
_MOST_ROWS = 20_000
_MOST_NAMED = 5
# Where nothing says how often a column was missing, only many blanks and no value at all count.
_LEAST_BLANKS_IF_UNKNOWN = 100
# Far is (deviations out, times too large or small): a few of either, with many of the other.
_FAR = ((MOST_DEVIATIONS, 30.0), (8.0, 2.0))


def check_drift(encoder: Encoder, table: "pd.DataFrame") -> None:
    """Raises InputError, naming each column that does not fit. `table` is from `encoder.read`."""
    if len(table) < _LEAST_ODD_ROWS:
        return
    if len(table) > _MOST_ROWS:
        table = table.sample(_MOST_ROWS, random_state=0)
    faults = []
    for column in encoder.sources:
        if encoder.format > 1 and _is_hidden_by_noise(column):
            continue
        if isinstance(column, NumberEncoding):
            fault = _of_numbers(column, table)
        else:
            fault = _of_categories(column, table)
        if fault:
            faults.append(f"In {column.column!r:.80}, {fault}.")
    if faults:
        more = len(faults) - _MOST_NAMED
        listed = " ".join(faults[:_MOST_NAMED]) + (f" {more:,} more do not fit." * (more > 0))
        raise InputError(
            f"These rows do not fit the model. {listed} Correct the rows, or go on with "
            "--allow-drift (allow_drift=True)."
        )


def _is_hidden_by_noise(column: NumberEncoding | CategoryEncoding) -> bool:
    """Whether no range or value was found, so that even the column's kind may be wrong."""
    if isinstance(column, NumberEncoding):
        return not (column.located or column.scale.bounds)
    return not column.axis.values


def _of_numbers(column: NumberEncoding, table: "pd.DataFrame") -> str:
    values, scale = numbers_of(table[column.column]), column.scale
    was_missing = None if scale.bounds else column.missing_share or 0.0
    if was_missing == 0 and not column.located and column.missing_share is not None:
        was_missing = None  # noise may have hidden them
    if fault := _blank(int(np.isnan(values).sum()), len(values), was_missing):
        return fault
    # Later dates are to be expected, and a scale that is a guess, or of zeros alone, shows nothing.
    if column.kind == "date" or scale == Scale() or not (column.located or scale.bounds):
        return ""
    centre, size = scale.centre, max(abs(scale.centre), scale.deviation)
    if scale.knee:
        centre, size = scale.knee * np.sinh([centre, size])
    distance = np.abs(scale.model_copy(update={"bounds": None}).apply(values, limit=np.inf))
    far = np.zeros(len(values), bool)
    for deviations, times in _FAR:
        other_units = (np.abs(values) / times > size) | (np.abs(values) < abs(centre) / times)
        far |= (distance > deviations) & other_units & (values != 0)
    if not _is_most(int(far.sum()), len(values)):
        return ""
    return (
        f"{far.mean():.0%} of the values are far outside the known range: about "
        f"{np.median(values[far]):.3g}, where the model expects about {centre:.3g}. Check the units"
    )


def _of_categories(column: CategoryEncoding, table: "pd.DataFrame") -> str:
    axis, shares = column.axis, dict(zip(column.cells, column.shares, strict=True))
    declared, codes = isinstance(axis, Categories), axis.codes(table)
    was_missing = shares.pop(axis.size - 1, 0.0)
    if declared:
        shares.pop(axis.size - 2, None)  # the cell for all other values
    known, missing = sum(shares.values()), codes == axis.size - 1
    if known < 0.75 * (1 - was_missing) or not shares:
        return ""  # identifiers, free text, or categories that noise hid
    if fault := _blank(int(missing.sum()), len(codes), None if declared else 1 - known):
        return fault
    unknown = table[column.column][~missing & ~np.isin(codes, list(shares))]
    if not _is_most(len(unknown), int((~missing).sum())):
        return ""
    # Folds are for categories too small to be found, of which these rows may be a subgroup.
    if column.folds and (unknown.nunique() == 1 or known + was_missing < 0.9):
        return ""
    fault = f"{len(unknown) / (~missing).sum():.0%} of the values are in no known category"
    fault += f", such as {str(unknown.mode().iloc[0])!r:.40}"
    names = [f"{axis.values[cell]!r:.40}" for cell in shares if cell < len(axis.values)]
    if not names:
        return fault
    others = " and others" * (len(shares) > min(len(names), _MOST_NAMED))
    return f"{fault}; the model knows {', '.join(names[:_MOST_NAMED])}{others}"


def _blank(missing: int, rows: int, was_missing: float | None) -> str:
    if was_missing is None:
        return "every value is missing" * (missing == rows >= _LEAST_BLANKS_IF_UNKNOWN)
    if missing < max(0.9 * rows, _LEAST_ODD_ROWS) or was_missing > 0.2:
        return ""
    return f"{missing / rows:.0%} of the values are missing, where few were in training"


def _is_most(odd: int, rows: int) -> bool:
    return odd >= _LEAST_ODD_ROWS and odd > rows / 2
