"""The task and a target's classes, from noisy counts of its labels.

Small whole numbers and a fixed list of pairs are public candidates, so they need no threshold, and
the common label of a pair names its rare partner. Other labels must pass a threshold.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery.categories import frequent_values
from fedsim.dp.discovery.counts import TableCounts
from fedsim.dp.discovery.kinds import MOST_STRAYS
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.axes import Fingerprints, spelling_of
from fedsim.dp.queries.rows import Selection
from fedsim.dp.randomness import SecretStream

if TYPE_CHECKING:
    from fedsim.dp.cells import RawTable

OTHER = "(other)"
"""The one class of all labels that too few rows hold for them to be named."""

MOST_NUMBERS_AS_CLASSES = 20
# Either label of these names the other. Those that follow them have other partners too, such as
# "normal" and "pneumonia", so both of their labels must be seen.
_FIRM = (
    "0/1 1/2 -1/1 no/yes n/y false/true negative/positive neg/pos -/+ absent/present "
    "benign/malignant female/male nein/ja nee/ja non/oui não/sim"
)
_LOOSE = (
    "f/t f/m b/m no/sí no/si alive/dead alive/died alive/deceased survived/died living/deceased "
    "control/case normal/abnormal good/bad fail/pass failure/success ham/spam legitimate/fraud"
)
PAIRS = tuple(tuple(pair.split("/")) for pair in f"{_FIRM} {_LOOSE}".split())
_CASINGS = (str.lower, str.title, str.upper)
_WORD_PAIRS = tuple(
    dict.fromkeys((case(one), case(other)) for case in _CASINGS for one, other in PAIRS[3:])
)
_WORDS = tuple(dict.fromkeys(word for pair in _WORD_PAIRS for word in pair))
# The cells for all other labels. An answer such as "unknown" is a class only among words.
_NUMBER, _WORD, _ANSWER = "<number>", "<word>", "<answer>"

# In deviations: noise alone passes the first among all candidates, or the second in one cell,
# about once in 3,000 runs.
_CERTAIN, _LIKELY = 4.7, 3.4
_FAINT = 2.5  # enough for a cell that other counts point to
_CLARITY = 500  # the rows over the noise at which more precision is not worth its price


def label_key(value: object) -> str:
    """What two spellings of one label share. Adult's test file ends each with a full stop."""
    text = str(value).strip()
    return spelling_of(text.removesuffix(".") or text)


def is_mark(label: str) -> bool:
    """Whether a label such as NA would mean missing in a column of numbers."""
    from fedsim.dp.cells.spellings import MISSING  # pandas is slow to import

    return label_key(label) in MISSING


def is_pair(labels: Iterable[str]) -> bool:
    keys = set(map(label_key, labels))
    return any(keys == set(pair) for pair in PAIRS)


def find_classes(
    raw: "RawTable",
    target: str,
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
    *,
    counted: Selection = slice(None),
    rows: float,
    most_share: float,
    classify: bool = False,
    most_indices: int = MOST_NUMBERS_AS_CLASSES,
) -> tuple[str, ...] | None:
    """The target's classes, in no set order; None for a regression; or none if noise hides them.

    Only the rows in `counted` are read, and `rows` is their public or noisy number. This spends
    what it takes, up to `most_share`. With `classify` the task is known to be classification. Up
    to `most_indices` labels that count evenly from 0 or 1 are classes, where otherwise more than
    twenty numbers make a regression. The classes may include `OTHER`.
    """
    import pandas as pd

    share = min(privacy_filter.share_for(rows / _CLARITY), most_share / 2)
    numbers = raw.column(target, "number").to_numpy(np.float64)[counted]
    seen = _count_candidates(
        raw, target, numbers, counted, most_indices, privacy_filter, stream, share
    )
    if pair := seen.sole_pair():
        return pair

    def frequent(values: Any, *, numeric: bool) -> dict[str, float]:
        if not seen.deviation:  # with no privacy, a label that one row holds is a class too
            return {label: rows for label, rows in pd.Series(values).value_counts().items() if rows}  # type: ignore[misc]
        counts = TableCounts(pd.DataFrame({target: values}), privacy_filter, stream)
        axis = Fingerprints(column=target, numeric=numeric)
        return frequent_values(counts, {axis: share})[axis]

    if not seen.is_numeric:
        return _among_words(seen, frequent(raw.column(target, "text").iloc[counted], numeric=False))
    further: dict[str, float] = {}
    if seen.shows(_NUMBER):
        unlisted = np.where(np.isin(numbers, range(-1, most_indices + 1)), np.nan, numbers)
        further = {spelling_of(v): n for v, n in frequent(unlisted, numeric=True).items()}
    return _among_numbers(seen, further, classify=classify)


@dataclass(frozen=True)
class _Candidates:
    """The noisy rows of each public candidate, and of all other numbers, words and answers."""

    counts: dict[str, float]
    wholes: tuple[str, ...]  # the candidates from -1 up
    deviation: float

    def shows(self, cell: str) -> bool:
        bar = _LIKELY if cell in (_NUMBER, _WORD, _ANSWER) else _CERTAIN
        return self.counts[cell] > max(bar * self.deviation, 0.5)

    def rows_of(self, cells: Iterable[str]) -> float:
        return sum(self.counts[cell] for cell in cells)

    @property
    def words(self) -> list[str]:
        """A dash is a label only beside a plus."""
        return [word for word in _WORDS if word != "-" and self.shows(word)]

    @property
    def run(self) -> list[str]:
        """Labels that count up from 0 or 1, which can show together where none does alone."""
        counts = np.array([self.counts[whole] for whole in self.wholes])
        scores = {
            start: counts[start:].cumsum() / np.sqrt(np.arange(len(counts) - start) + 1)
            for start in (1, 2)
        }
        start = max(scores, key=lambda start: scores[start].max())
        length = int(scores[start].argmax()) + 1
        if length < 3 or scores[start].max() <= _CERTAIN * self.deviation:
            return []
        # A gap counts only where it can be told from a label of the usual size.
        level = counts[start : start + length].mean()
        least = level / 2 if level > 6 * self.deviation else -math.inf
        if length < 10:
            least = max(least, _FAINT * self.deviation)
        return [whole for whole in self.wholes[start:][:length] if self.counts[whole] > least]

    @property
    def numbers(self) -> list[str]:
        run = set(self.run)
        return [whole for whole in self.wholes if whole in run or self.shows(whole)]

    @property
    def is_numeric(self) -> bool:
        numbers = self.rows_of([*self.numbers, *filter(self.shows, [_NUMBER])])
        words = self.rows_of([*self.words, *filter(self.shows, [_WORD])])
        return numbers > 0 and words <= MOST_STRAYS * (numbers + words)

    def sole_pair(self) -> tuple[str, ...] | None:
        """The pair that holds the rows, if no other label shows."""
        pairs = PAIRS[:3] if self.is_numeric else (*PAIRS[:3], *_WORD_PAIRS)
        pair = max(pairs, key=lambda pair: self.rows_of(pair) - _handicap(pair) * self.deviation)
        others = [*self.numbers, *filter(self.shows, [_NUMBER])]
        if not self.is_numeric:
            others += [*self.words, *filter(self.shows, [_WORD, _ANSWER])]
        alone = {*map(label_key, others)} <= {*map(label_key, pair)}
        alone &= not self.is_numeric or not self.hides_wholes(pair)
        stands_out = self.rows_of(pair) > _CERTAIN * math.sqrt(2) * self.deviation
        if not (alone and (stands_out or any(map(self.shows, pair)))):
            return None
        rare, common = sorted(pair, key=self.counts.__getitem__)
        is_firm = "/".join(pair).lower() in _FIRM.split()
        return pair if is_firm or self.counts[rare] > _FAINT * self.deviation else (common, OTHER)

    def fades(self, found: Iterable[str]) -> bool:
        """Whether these small numbers thin out into the noise, as counts do, with more beyond."""
        places = sorted(self.wholes.index(each) for each in found if each in self.wholes)
        if len(places) < 3 or not self.deviation:
            return False
        counts = [self.counts[self.wholes[place]] for place in places]
        faint = min(0.6 * max(counts), 2 * _CERTAIN * self.deviation)
        ends = (self.wholes[1 : places[0]][-3:], self.wholes[places[-1] + 1 :][:4])
        has_more = any(
            self.rows_of(beyond) > _LIKELY * math.sqrt(len(beyond)) * self.deviation
            for beyond in ends
        )
        return has_more or (len(places) > 3 and min(counts[0], counts[-1]) < faint)

    def hides_wholes(self, found: Iterable[str]) -> bool:
        """Whether the small numbers that do not show hold many rows between them."""
        hidden = {*self.wholes[: MOST_NUMBERS_AS_CLASSES + 2]} - {*found}
        return self.rows_of(hidden) > _LIKELY * math.sqrt(len(hidden)) * self.deviation + 0.5


def _count_candidates(
    raw: "RawTable",
    target: str,
    numbers: NDArray[np.float64],
    counted: Selection,
    most_indices: int,
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
    share: float,
) -> _Candidates:
    """Each row is in one cell by its own label. One with no label is in none."""
    from fedsim.dp.cells import MISSING

    wholes = tuple(map(str, range(-1, most_indices + 1)))
    place = {cell: at for at, cell in enumerate((*wholes, *_WORDS, _NUMBER, _WORD, _ANSWER))}
    listed = np.isin(numbers, range(-1, most_indices + 1))
    cells = np.where(listed, numbers + 1, place[_NUMBER]).astype(np.int64)
    if (worded := ~np.isfinite(numbers)).any():
        codes, labels = raw.column(target, "text").iloc[counted][worded].factorize()
        own = np.array([place.get(_candidate(label), -1) for label in labels] + [-1])[codes]
        is_answer = (own == place[_WORD]) & (raw.cell_kinds(target)[counted][worded] == MISSING)
        cells[worded] = np.where(is_answer, place[_ANSWER], own)
    exact = np.bincount(cells[cells >= 0], minlength=len(place))
    answer = privacy_filter.perturb(exact[None], share=share, stream=stream)
    counts = dict(zip(place, answer.values[0].tolist(), strict=True))
    return _Candidates(counts, wholes, answer.deviation)


def _handicap(pair: tuple[str, ...]) -> float:
    """In deviations. A label with several partners takes its first, unless the counts say not."""
    listed = tuple(map(str.lower, pair))
    earlier = {label for each in PAIRS[: PAIRS.index(listed)] for label in each}
    return 0.0 if earlier.isdisjoint(listed) else 1.5 if pair in PAIRS[:3] else 4.0


def _candidate(label: str) -> str:
    text = label.strip()
    for spelling in (text.removesuffix("."), label_key(text)):
        if spelling in _WORDS:
            return spelling
    return "" if is_mark(text) or label_key(text) in ("inf", "-inf") else _WORD


def _among_words(seen: _Candidates, frequent: dict[str, float]) -> tuple[str, ...]:
    classes: dict[str, str] = {}
    for label in (*frequent, *seen.words, *seen.numbers):
        classes.setdefault(label_key(label), label)
    values = [label for label in classes.values() if not is_mark(label)]
    # The frequent labels that are not candidates explain some of the cells for all others.
    explained = [
        count
        for label, count in frequent.items()
        if _candidate(label) == _WORD and label_key(label) not in seen.wholes
    ]
    rest = seen.rows_of([_NUMBER, _WORD, _ANSWER]) - sum(explained)
    has_others = rest > _LIKELY * math.sqrt(3 + len(explained)) * seen.deviation + 0.5
    found = values if is_pair(values) else list(classes.values())
    return (*found, OTHER) if found and (has_others or len(found) == 1) else tuple(found)


def _among_numbers(
    seen: _Candidates, further: dict[str, float], *, classify: bool
) -> tuple[str, ...] | None:
    found = [*seen.numbers, *further]
    rest = seen.counts[_NUMBER] - sum(further.values())
    has_others = rest > _LIKELY * math.sqrt(1 + len(further)) * seen.deviation + 0.5
    has_others |= seen.hides_wholes(found)
    if classify:
        has_others |= seen.fades(found)
        return (*found, OTHER) if found and (has_others or len(found) == 1) else tuple(found)
    few_whole = len(found) <= MOST_NUMBERS_AS_CLASSES and all(float(v) % 1 == 0 for v in found)
    run = seen.run
    first, last = seen.rows_of(run[: len(run) // 2]), seen.rows_of(run[len(run) // 2 :])
    are_indices = len(seen.wholes) > MOST_NUMBERS_AS_CLASSES + 2 and 0 < len(run) == len(found)
    are_indices = (
        are_indices and min(first, last) > max(first, last) / 2 and int(run[-1]) <= len(run)
    )
    if has_others or not (are_indices or len(found) <= 2 or (few_whole and not seen.fades(found))):
        return None
    return (*found, OTHER) if len(found) == 1 else tuple(found)
