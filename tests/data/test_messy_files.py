"""After any one row is changed, added or blanked, reading stops or the others read as before."""

import csv
import io

import numpy as np
import pytest

from fedsim.data.reading import Hints, read_raw
from fedsim.errors import InputError

VALUES = {
    "age": ["18", "40", "67", "89"],
    "lab": ["1.234", "2.5", "0.75", "3.991"],
    "dose": ["1.234", "2.500", "12"],
    "ward": ["Total", "Partial", "Zürich Süd", "NA", "a;b"],
    "seen": ["01/02/2024", "25/03/2024", "13/01/2023"],
    "code": ["00.10", "007", "7"],
    "result": ["1.234", "2.5", "high", "low"],
    "tags": ["a;b", "b;c"],
    "name": [f"person {letter}{other}" for letter in "abcdefgh" for other in "ijklmnop"],
}
ODD = [
    "", "", "?", "-", ">89", "unknown", "Total", "years", "(kg)", "age", "1,5", "1,234", "3.991",
    "12/31/2024", "2021-03-04", "Genève", "two\nlines", 'a "b"', "# note", "see the notes", "x;y|z",
    "9" * 20, "2020-01-01 00:00:00.123456789",
]  # fmt: skip


class Messy:
    """A random table, and a random way to save it. The column `key` tells the rows apart."""

    def __init__(self, rng):
        self.rng = rng
        self.names = [*rng.permutation(list(VALUES))[: rng.integers(1, 6)]]
        self.names.insert(rng.integers(len(self.names) + 1), "key")
        self.separator = rng.choice([",", ",", ";", "\t"])
        self.encoding = rng.choice(["utf-8", "utf-8", "cp1252", "utf-16", "utf-8-sig"])
        self.form = rng.choice(["header"] * 4 + ["names", "numbered", "undeclared"])
        self.sorted, self.row_numbers, self.titled, self.noted, self.summed = rng.random(5) < 0.25
        sparse = {name: rng.choice([0, 0, 0.3, 0.97]) for name in self.names}
        self.rows = [
            [self._cell(name, number, sparse[name]) for name in self.names]
            for number in range(rng.choice([4, 12, 40, 230]))
        ]

    def _cell(self, name, number, sparse):
        if name == "key":
            return str(5000 + number)
        if self.rng.random() < sparse:
            return ""
        cell = self.rng.choice(["?", "high"] if self.rng.random() < 0.02 else VALUES[name])
        return cell.replace(".", ",") if self.separator == ";" else str(cell)

    def neighbour(self):
        """The rows with one changed, added or blanked, and the key that it had."""
        rng, rows = self.rng, list(self.rows)
        place = rng.choice([0, len(rows) - 1, rng.integers(len(rows))])
        old, way = rows[place], rng.choice(["cell", "all", "words", "blank", "lone", "add"])
        new = [str(rng.choice(ODD)) for _ in old]
        if way == "cell":
            new = [
                each if rng.random() < 1 / len(old) else was
                for each, was in zip(new, old, strict=True)
            ]
        elif way == "words":
            new = [f"word {letter}" for letter in "abcdef"[: len(old)]]
        elif way in ("blank", "lone"):
            new = [new[0] if way == "lone" else ""] + [""] * (len(old) - 1)
        key = None if way == "add" else rows.pop(place)[self.names.index("key")]
        rows.insert(rng.choice([0, place, len(rows)]), new)
        return rows, key

    def read(self, rows, path):
        """The header and each row's cells as every kind, or None if reading stops."""
        lines = sorted(rows) if self.sorted else list(rows)
        blanks = [""] * (len(self.names) - 1)
        lines += [["Total", *blanks[1:], "99"]] * int(self.summed)
        if self.form == "header":
            lines = [self.names, *lines]
            if self.row_numbers:
                lines = [[number or "", *line] for number, line in enumerate(lines)]
            lines = [["Admissions", *blanks], []] * int(self.titled) + lines
        lines += [["Source: the wards"]] * int(self.noted)
        text = io.StringIO()
        csv.writer(text, delimiter=str(self.separator)).writerows(lines)
        path.write_bytes(text.getvalue().encode(self.encoding))
        hints = Hints(
            names=self.names if self.form == "names" else None,
            header=False if self.form == "numbered" else None,
            skip_footer=1 + int(self.noted) if self.summed else None,
        )
        try:
            raw = read_raw({"table": path}, hints).raw
        except InputError:
            return None
        found = {}
        for name in raw.names:
            found[name, "kind"] = raw.cell_kinds(name).tolist()
            for kind in ("number", "date", "text"):
                found[name, kind] = list(map(str, raw.column(name, kind)))  # no stop comes late
        return raw.names, found


def rows_of(table, reading, views, changed):
    names, found = reading
    keys = found[names[table.names.index("key")], "text"]
    others = {row[table.names.index("key")] for row in table.rows} - {changed}
    return {
        key: [found[view][row] for view in views] for row, key in enumerate(keys) if key in others
    }


def check(seeds, path):
    compared = 0
    for seed in seeds:
        table = Messy(np.random.default_rng(seed))
        if (before := table.read(table.rows, path)) is None:
            continue
        assert table.form != "undeclared", seed
        for _ in range(5):
            rows, changed = table.neighbour()
            if (after := table.read(rows, path)) is None:
                continue
            assert after[0] == before[0], seed
            views = sorted(before[1])
            others = rows_of(table, before, views, changed)
            assert len(others) == len(table.rows) - (changed is not None), seed
            assert rows_of(table, after, views, changed) == others, seed
            compared += 1
    assert compared > 2 * len(seeds)  # a reader that always stopped would pass the rest


def test_one_row_stops_the_reading_or_leaves_the_others_alone(tmp_path):
    check(range(16), tmp_path / "table.csv")


@pytest.mark.slow
def test_one_row_leaves_the_others_alone_in_many_more_files(tmp_path):
    check(range(16, 400), tmp_path / "table.csv")
