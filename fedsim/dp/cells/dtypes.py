"""Which of a DataFrame's dtypes may count as declared."""

from typing import Any

from fedsim.dp.cells.words import kind_of_type


def is_chosen(dtype: Any) -> bool:
    """Whether only a user can have given a column this dtype.

    pandas infers the others from the values, so that one person's blank or word changes them.
    """
    return kind_of_type(dtype, inferred=True) is not None or (dtype.type is str and dtype != "str")
