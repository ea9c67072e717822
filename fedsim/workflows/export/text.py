"""Cells of text in ONNX, read as `dp.cells` reads them: tidied, spelt one way, hashed, or dated.

Each result comes with the cells that the graph cannot be sure of, whose rows it leaves unscored.
"""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import groupby

import pyarrow as pa

from fedsim.dp.cells.spellings import ANY_DATE, STORED_NUMBER, tidy
from fedsim.dp.queries.axes import HASH_PRIME
from fedsim.workflows.export.graph import DOUBLE, INT64, STRING, Value

_UNLISTED = "\uffff"  # no character, and so no entry of a table
_WIDE = r".*[\x{ff01}-\x{ff5e}].*"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_HOUR = r"([01]\d|2[0-3])"
_ISO_DATE = (
    rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
    rf"([t ]{_HOUR}:[0-5]\d(:[0-5]\d(\.\d{{1,9}})?)?(z|[+-]{_HOUR}:?[0-5]\d)?)?"
)


class Texts:
    """Distinct cells. `known` are the model's own values, of which it is sure in any script."""

    def __init__(self, cells: Value, known: Iterable[str]) -> None:
        self._cells, self._known = cells, list(known)
        self.folded, self.unsure = self._fold()

    def _fold(self) -> tuple[Value, Value]:
        """`tidy` and `casefold`, by a table of the characters and accented letters they change."""
        cells, marks = self._cells, _marks()
        cluster = f".{_any_of(marks)}*"
        forms = (unicodedata.normalize(f, text) for text in self._known for f in ("NFC", "NFD"))
        cased = (case(text) for text in forms for case in (str, str.lower, str.upper))
        own = re.findall(f"(?s).[{re.escape(''.join(marks))}]+", " ".join(cased))
        listed = list(dict.fromkeys([*_changeable(), *own]))
        usual, wide = (_folded(listed, before) for before in ("|", "\uff5c"))
        changes = {each: usual[each] for each in listed if usual[each] != each or len(each) > 1}
        # Beside a full-width letter, every character takes its compatible form.
        wider = {each: wide[each] for each in listed if wide[each] != usual[each]}
        is_wide, clusters = cells.matches(_WIDE), cells.joined(" ").tokens(cluster)
        found = clusters.look_up(wider, _UNLISTED)
        is_wider = is_wide.op("Unsqueeze", [1]) & ~found.equals(_UNLISTED)
        found = is_wider.where(found, clusters.look_up(changes, _UNLISTED))
        unlisted = found.equals(_UNLISTED)
        # One mark that composes with nothing, on a letter that has no other form, is as it is.
        inert = _any_of(set(marks) - _composing() - {*listed})
        changed = _any_of(each for each in (*changes, *wider, *marks) if len(each) == 1)
        plain = clusters.matches(".?") | (
            clusters.matches(rf"[\p{{Lo}}\p{{M}}]{inert}") & ~clusters.matches(f"{changed}.")
        )
        joining = _any_of(
            each for each, form in wider.items() if form[:1] in marks and not each[1:]
        )
        unsure = (unlisted & ~plain).any() | (is_wide & cells.matches(f".*{joining}.*"))
        text = unlisted.where(clusters, found).fold(cells.blank().column(0), STRING, Value.joined)
        text = _trimmed(text)
        text = text.matches(r"'[=+@\d-].*").where(
            text.first("[^'].*"),
            text.matches('="[^"]*"').where(text.first('".*').first('[^"]+'), text),
        )
        return _trimmed(text), unsure

    @cached_property
    def spellings(self) -> Value:
        """As `spelling_of` gives them."""
        text, graph = self.folded, self.folded.graph
        pieces, _ = graph.ops(
            "StringSplit",
            [text.joined(_UNLISTED)],
            [next(graph.names), next(graph.names)],
            delimiter=f" 00:00:00{_UNLISTED}",
        )
        text = text.matches(".* 00:00:00").where(pieces.column(0), text)
        whole = f"-*{_any_of(filter(str.isdigit, _characters()))}+"
        text = text.matches(rf"{whole}(\.0*)?").where(text.first(whole), text)
        return text.equals("-0").where("0", text)

    @cached_property
    def hashes(self) -> tuple[Value, Value]:
        """The code points as one number, modulo the prime of `Hashed`; and where that is unsure."""
        known = {*"".join(self._known).casefold()}
        usual = (c for c in _characters() if c < "\U00010000" or "\U0001f000" <= c < "\U00020000")
        points = {each: ord(each) for each in sorted({*usual, *known})} | {"": 0}
        # The first is a zero, which changes nothing and gives an empty text a column.
        codes = self.spellings.graph.op("StringConcat", "\0", self.spellings).tokens(".")
        codes = codes.look_up(points, -1)

        def step(number: Value, code: Value) -> Value:
            return (code < 1).where(number, (number * 2**32 + code) % HASH_PRIME)

        return codes.fold(codes.column(0), INT64, step), (codes < 0).any()

    @cached_property
    def days(self) -> tuple[Value, Value]:
        """ISO 8601 as days since 1970, and NaN for what is no date. Other dates are unsure."""
        is_iso = self.folded.matches(_ISO_DATE)
        text = is_iso.where(self.folded, "1970-01-01")

        def numbers(part: Value, pattern: str) -> Callable[[int], Value]:
            return part.joined(" 00 00 00").tokens(pattern).look_up(digits, 0).column

        digits = {f"{n:0{width}}": n for width in (2, 4) for n in range(10**width)}
        date, time = numbers(text, r"\d+"), numbers(text.first(r"[t ][\d:]+"), r"\d\d")
        offset = text.first(r"[t ].*").first(r"[+-].*")
        zone = numbers(offset, r"\d\d")
        fraction = text.first(r"\.\d+").joined("000000").first(r"\d{6}").cast(INT64)
        year, month = date(0) - (date(1) < 3).cast(INT64), (date(1) + 9) % 12  # from March
        days = year * 365 + year / 4 - year / 100 + year / 400 + (month * 153 + 2) / 5 + date(2)
        minutes = ((days - 719_469) * 24 + time(0)) * 60 + time(1)
        minutes -= (zone(0) * 60 + zone(1)) * offset.matches("-.*").where(-1, 1)
        micros = (minutes * 60 + time(2)) * 10**6 + fraction
        found = is_iso.where(micros.cast(DOUBLE) / 86_400e6, float("nan"))
        return found, self.unsure | (self.folded.matches(ANY_DATE) & ~is_iso)


def _trimmed(text: Value) -> Value:
    other = _any_of(filter(str.isspace, _characters())).replace("[", "[^", 1)
    return text.first(f"{other}(.*{other})?")


def _folded(clusters: list[str], before: str) -> dict[str, str]:
    """Each as it ends up in the midst of a cell that starts with `before`."""
    tidied = tidy(pa.array([f"{before}{each}|" for each in clusters])).to_pylist()
    return {each: form[1:-1].casefold() for each, form in zip(clusters, tidied, strict=True)}


@cache
def _characters() -> list[str]:
    everything = map(chr, range(min(sys.maxunicode, 0x323AF) + 1))  # the later planes have no text
    return [each for each in everything if unicodedata.category(each) not in ("Cn", "Co", "Cs")]


@cache
def _changeable() -> list[str]:
    """The characters that reading may change, and the accented ones as a letter and its marks."""
    odd = [
        each
        for each in _characters()
        if unicodedata.normalize("NFKD", each).casefold() != each or not each.isprintable()
        if not "\uac00" <= each <= "\ud7a3"  # Hangul's syllables, which stay as they are
    ]
    return [*odd, STORED_NUMBER, *(unicodedata.normalize("NFD", each) for each in odd)]


@cache
def _composing() -> set[str]:
    """What can merge with the character before it: some marks, and Hangul's vowels and finals."""
    apart = (unicodedata.normalize("NFD", each) for each in _characters())
    joined = (each for each in apart if each[1:] and unicodedata.normalize("NFC", each) != each)
    return {mark for each in joined for mark in each[1:]}


@cache
def _marks() -> set[str]:
    return _composing() | {
        each
        for each in _characters()
        if unicodedata.combining(unicodedata.normalize("NFD", each)[0])
    }


def _any_of(characters: Iterable[str]) -> str:
    """A class of a regular expression, in ranges."""
    runs = groupby(enumerate(sorted({*map(ord, characters)})), lambda pair: pair[1] - pair[0])
    spans = ([point for _, point in run] for _, run in runs)
    return "[" + "".join(rf"\x{{{each[0]:x}}}-\x{{{each[-1]:x}}}" for each in spans) + "]"
