"""Whether each column holds numbers, dates or text, from noisy counts of its cells' kinds."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.rows import Selection
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Kind

if TYPE_CHECKING:
    from fedsim.dp.cells import RawTable

MOST_STRAYS = 0.1  # the share of words that a column of numbers or dates may hold
FALSE_ALARM = 1e-4  # that noise alone makes any column of a table text or dates
_FIRST_LOOK = 0.6  # of the most that may be spent
_CLARITY = 100  # the rows over the noise at which more precision is not worth its price


def find_kinds(
    raw: "RawTable",
    columns: Sequence[str],
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
    *,
    counted: Selection = slice(None),
    rows: float,
    most_share: float,
) -> dict[str, Kind]:
    """Each column's declared kind, or else the one that its noisy counts show.

    Only the rows in `counted` are read, and `rows` is their public or noisy number. This spends
    what it takes to see the kinds clearly, up to `most_share`. A column with too few filled cells
    to tell is one of numbers.
    """
    from fedsim.dp.cells import DATE, NUMBER, TEXT  # pandas is slow to import

    kinds = {name: raw.declared_kind(name) for name in columns}
    if doubtful := [name for name, kind in kinds.items() if kind is None]:
        exact = np.stack(
            [np.bincount(raw.cell_kinds(name)[counted], minlength=4) for name in doubtful]
        )
        wanted = len(doubtful) * privacy_filter.share_for(rows / _CLARITY)
        exact, share = exact[:, [NUMBER, DATE, TEXT]], min(wanted, most_share * _FIRST_LOOK)
        answer = privacy_filter.perturb(exact, share=share, stream=stream)
        counts, noise = answer.values, np.full(len(doubtful), answer.deviation)
        # The few columns with no clear leader get a second look, which is sharper for being theirs.
        lead = np.diff(np.sort(counts, axis=1)[:, 1:], axis=1)[:, 0]
        if share < wanted and (unclear := lead < 6 * answer.deviation).any():
            again = privacy_filter.perturb(exact[unclear], share=most_share - share, stream=stream)
            weight = answer.deviation**2 / (answer.deviation**2 + again.deviation**2)
            counts[unclear] += weight * (again.values - counts[unclear])
            noise[unclear] *= math.sqrt(1 - weight)
        for name, cells, deviation in zip(doubtful, counts.tolist(), noise.tolist(), strict=True):
            kinds[name] = _likeliest(*cells, deviation=deviation, rows=rows, columns=len(doubtful))
    return {name: kind for name, kind in kinds.items() if kind}


def _likeliest(
    numbers: float, dates: float, words: float, *, deviation: float, rows: float, columns: int
) -> Kind:
    clear = -NormalDist().inv_cdf(FALSE_ALARM / columns) * deviation
    others = max(dates, words)
    # Where noise rivals the rows, only full columns can be told apart. Wide tables are of numbers.
    doubt = deviation**2 * math.log(max(3, columns / 10)) / rows
    likelier = others - max(numbers, 0) > doubt and others > rows / 2 + doubt / 2
    if not likelier and others <= clear + MOST_STRAYS * max(numbers + others, 0):
        return "number"
    strays = numbers + words - MOST_STRAYS * (numbers + dates + words)
    return "date" if dates > words and strays <= clear else "text"
