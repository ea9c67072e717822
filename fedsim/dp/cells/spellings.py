"""How numbers, dates and missing values are written as text."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.dp.cells.conventions import Votes

Strings = Any  # a pyarrow array of strings

NO_VALUE, NUMBER, DATE, TEXT = range(4)

# Missing in any column: nothing, and a spreadsheet's errors.
EMPTY = ("", "#n/a", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!")
# Missing among numbers and dates. In text, NA may be Namibia and - a negative result.
MISSING = (
    *EMPTY, "?", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "-", "--", ".",
    "\u2013", "\u2014",
)  # fmt: skip
NOT_A_QUANTITY = ("none", "nil", "missing", "unknown", "not available", "n.d.", "nd", "..", "*")
# Goes before a number that its source stored as one, whose point no convention can question.
STORED_NUMBER = "\ufdd0"

_GROUPED = r"[1-9]\d{{0,2}}(?:{0}\d{{2,3}})*{0}\d{{3}}"
_NUMBER = r"^[+-]?(?:(?:\d+|{grouped})(?:{mark}\d*)?|{mark}\d+)(?:e[+-]?\d+)?$|^[+-]?inf(?:inity)?$"
_NUMBER_WITH = {
    ".": _NUMBER.format(grouped=_GROUPED.format(","), mark=r"\."),
    ",": _NUMBER.format(grouped=_GROUPED.format(r"\."), mark=","),
}
_OTHER_MARK = {".": ",", ",": "."}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_TIME = r"(?:(?:t|,? +)\d{1,2}:\d\d.{0,24})?"
_YEAR_LAST = rf"^(\d{{1,2}})[/.-] ?(\d{{1,2}})[/.-] ?(\d{{4}}|\d\d)({_TIME})$"
_TO_MONTH_FIRST = (r"\2/\1/\3\4", r"\1/\2/\3\4")  # from day first, and from month first
_DATE = (
    rf"^(?:\d{{4}}[/.-]\d{{1,2}}[/.-]\d{{1,2}}|(?:[a-z]{{3,9}},? )?"
    rf"(?:{_DAY}[ -]?{_MONTH}|{_MONTH}[ -]{_DAY}),?[ -]?(?:\d{{4}}|\d\d)){_TIME}$"
)
ANY_DATE = f"{_DATE}|{_YEAR_LAST}"  # in lower case


class Spellings:
    """Distinct cells, and what each can mean by itself."""

    def __init__(self, given: Strings) -> None:
        self._given = given

    def __len__(self) -> int:
        return len(self._given)

    @staticmethod
    def pool(many: Sequence["Spellings"]) -> None:
        """Examines short lists together, since compiling a pattern costs more than using it."""
        if short := [each for each in many if len(each) < 5000 and "kinds" not in vars(each)]:
            whole, start = Spellings(pa.concat_arrays([each._given for each in short])), 0
            for each in short:
                own = slice(start, start := start + len(each))
                each.strings, each.numbers = whole.strings[own], whole.numbers[own]
                each.kinds = whole.kinds[own]

    @cached_property
    def strings(self) -> Strings:
        return tidy(self._given)

    @cached_property
    def kinds(self) -> NDArray[np.int8]:
        kinds = np.where(np.isnan(self.numbers).all(axis=1), TEXT, NUMBER).astype(np.int8)
        others = self.strings.filter(kinds == TEXT)
        tests = [among(others, MISSING + NOT_A_QUANTITY), _are_dates(others)]
        kinds[kinds == TEXT] = np.select(tests, [NO_VALUE, DATE], TEXT)
        return kinds

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each value with a decimal point and with a decimal comma, or NaN where it fits none."""
        bare = _only_where(self.strings, r"[^\d.,-]|.-", _bare)
        values = np.full((len(bare), 2), np.nan)
        for place, (mark, pattern) in enumerate(_NUMBER_WITH.items()):
            fits = matches(bare, pattern)
            plain = pc.replace_substring(bare.filter(fits), _OTHER_MARK[mark], "")
            values[fits, place] = pc.replace_substring(plain, mark, ".").cast(pa.float64())
        values[_mask(pc.ends_with(self.strings, "%"))] /= 100
        stored = _mask(pc.starts_with(self._given, STORED_NUMBER))
        values[stored, 1] = values[stored, 0]
        return values

    def fit(self, mark: str) -> NDArray[np.bool_]:
        """Which are numbers under this decimal mark, of those to which the mark matters."""
        point, comma = self.numbers.T
        return np.asarray((point != comma) & ~np.isnan(point if mark == "." else comma))

    def under(self, mark: str | None) -> NDArray[np.float64]:
        """The values. One that fits only the other mark is clear by itself."""
        first, second = self.numbers.T[:: -1 if mark == "," else 1]
        return np.asarray(np.where(np.isnan(first), second, first))


def spellings_of(cells: Sequence[str]) -> Spellings:
    return Spellings(pa.array(cells, pa.string()))


def tidy(strings: Strings) -> Strings:
    """Without padding, invisible characters, or guards against a spreadsheet's formulas."""
    return pc.utf8_trim_whitespace(_only_where(strings, r"[^ -~]|['=]", _without_oddities))


def _without_oddities(strings: Strings) -> Strings:
    full_width = pc.match_substring_regex(strings, r"[\x{ff01}-\x{ff5e}]")
    strings = pc.if_else(full_width, *(pc.utf8_normalize(strings, f) for f in ("NFKC", "NFC")))
    invisible = rf"[\x00\x1a\x{{ad}}\x{{200b}}\x{{feff}}{STORED_NUMBER}]"
    strings = pc.replace_substring_regex(strings, invisible, "")
    strings = pc.utf8_trim_whitespace(pc.replace_substring(strings, "\xa0", " "))
    return pc.replace_substring_regex(strings, r"""(?s)^'([=+@\d-].*)$|^="([^"]*)"$""", r"\1\2")


def among(strings: Strings, values: tuple[str, ...]) -> NDArray[np.bool_]:
    """`values` are casefolded, which is more than lower case: "Weiß nicht" is "weiss nicht"."""
    folded = pc.utf8_lower(strings)
    if not pc.all(is_ascii := pc.string_is_ascii(strings), min_count=0).as_py():
        others = [each.casefold() for each in strings.filter(pc.invert(is_ascii)).to_pylist()]
        folded = pc.replace_with_mask(folded, pc.invert(is_ascii), pa.array(others, strings.type))
    return _mask(pc.is_in(folded, pa.array(values, strings.type)))


def decimal_mark(records: Sequence[Sequence[str]], *, usual: str, presumed: bool) -> str | None:
    """The mark that a file's records favour, if they do. Each has one vote."""
    cells = spellings_of([cell for record in records for cell in record])
    owners = np.repeat(np.arange(len(records)), [len(record) for record in records])
    ours, theirs = (
        np.bincount(owners, cells.fit(mark), len(records)) for mark in (usual, _OTHER_MARK[usual])
    )
    votes = Votes(int(np.sign(ours - theirs).sum()), int(((ours == theirs) & (ours > 0)).sum()))
    kept = votes.keep_usual(presumed=presumed)
    return None if kept is None else usual if kept else _OTHER_MARK[usual]


def _are_dates(strings: Strings) -> NDArray[np.bool_]:
    return matches(pc.utf8_lower(strings), ANY_DATE)


def mark_of_column(cells: Spellings, rows: NDArray[np.int64], usual: str | None) -> str | None:
    """The column's own mark if that is clear, or else the file's if the column lets it stand.

    `rows` counts the rows that have each spelling.
    """
    mark = usual or "."
    votes = Votes.of(cells.fit(mark), cells.fit(_OTHER_MARK[mark]), rows)
    if votes.clear:
        return mark if votes.lead > 0 else _OTHER_MARK[mark]
    return usual if votes.keep_usual(presumed=True) else None


def date_orders(
    strings: Strings, rows: NDArray[np.int64], declared: bool | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Whether each date has the day first (1, 0, or NaN if unsettled), and which took a vote."""
    lower = pc.utf8_lower(strings)
    dates = pc.if_else(matches(lower, _YEAR_LAST), lower, "0/0/00")
    first, second = (
        pc.replace_substring_regex(dates, _YEAR_LAST, part).cast(pa.int8()).to_numpy()
        for part in (r"\1", r"\2")
    )
    dotted, verdicts = matches(dates, r"^\d+\."), np.empty(len(dates))
    # Dates with points have the day first almost everywhere, so they are settled apart.
    for alike, presumed in ((dotted, True), (~dotted, False)):
        votes = Votes.of(second <= 12, first <= 12, rows * (alike & (first != second)))
        verdicts[alike] = votes.keep_usual(presumed=presumed) if declared is None else declared
    either = (first <= 12) & (second <= 12) & (first != second) & (np.minimum(first, second) > 0)
    return np.where(either, verdicts, first > 12), either & (declared is None)


def parse_dates(strings: Strings, day_first: NDArray[np.bool_]) -> NDArray[np.datetime64]:
    """NaT for what is not a date. Times with a zone are given in UTC."""
    lower = pc.utf8_lower(strings)
    orders = (pc.replace_substring_regex(lower, _YEAR_LAST, each) for each in _TO_MONTH_FIRST)
    lower = pc.if_else(day_first, *orders)
    lower = pc.replace_substring_regex(lower, r"^(\d+)/(\d+)/(\d{4})", r"\3-\1-\2")
    # One time in nanoseconds would narrow the range of years that pandas takes for all.
    lower = pc.replace_substring_regex(lower, r"(:\d\d\.\d{6})\d+", r"\1")
    texts = pd.Series(pc.utf8_upper(lower), dtype="str").where(_are_dates(strings))
    dates = np.full(len(texts), np.datetime64("NaT", "us"))
    with warnings.catch_warnings(action="ignore"):  # pandas warns of zones it does not know
        for form in ("ISO8601", "mixed"):  # the second is a hundred times slower
            left = np.isnat(dates) & texts.notna().to_numpy()
            parsed = pd.to_datetime(texts[left], format=form, errors="coerce", utc=True)
            dates[left] = parsed.dt.tz_localize(None).to_numpy("datetime64[us]")
    return dates


def _bare(strings: Strings) -> Strings:
    """Numbers without currency, percent signs or spaces between digits, and with a plain minus."""
    strings = pc.utf8_lower(strings)
    for pattern, replacement in (
        (r"[\x{2212}\x{2013}]", "-"),
        (r"\pZ*(?:\p{Sc}|%$|\b(?:usd|eur|gbp|chf)\b)\pZ*", ""),
        (r"(\d)[\pZ'\x{2019}](\d{3})", r"\1\2"),
        (r"(\d)[\pZ'\x{2019}](\d{3})", r"\1\2"),  # again, as matches cannot overlap
        (r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2"),
    ):
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings


def _only_where(strings: Strings, pattern: str, change: Callable[[Strings], Strings]) -> Strings:
    """Spares a slow `change` the strings that it would leave alone."""
    odd = pc.match_substring_regex(strings, pattern)
    return pc.replace_with_mask(strings, odd, change(strings.filter(odd)))


def matches(strings: Strings, pattern: str) -> NDArray[np.bool_]:
    return _mask(pc.match_substring_regex(strings, pattern))


def _mask(flags: Any) -> NDArray[np.bool_]:
    return np.array(flags, dtype=bool)
