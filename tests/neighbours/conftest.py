"""Messy files in pairs that differ by one person's row, for the tests of every front end."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROWS = 1200
ODD = "zq7 withdrew"  # only the row that differs holds it
ODD_CELLS = [ODD, ">89", "Total", "2021-03-04", "47", "0.123", "1e300", "-", "NA", "Zürich", ""]


@dataclass(frozen=True)
class Neighbours:
    """Both files have an `id` for each row, and differ only in the row whose id is `changed`."""

    files: tuple[Path, Path]
    changed: int
    names: list[str] | None  # of the columns, if the files have no header
    odd: str = ODD


def messy_table(rng):
    def drawn(*labels, shares=None):
        return rng.choice(np.array(labels, object), ROWS, p=shares)

    targets = [
        drawn("yes", "no"),
        drawn("0", "1", shares=[0.97, 0.03]),
        drawn("mild", "moderate", "severe"),
        rng.integers(0, 20, ROWS).astype(str),
        rng.lognormal(5, 1, ROWS).round(2).astype(str),
    ]
    table = pd.DataFrame(
        {
            "procedure": drawn("Partial", "Total"),
            "id": np.arange(ROWS).astype(str),
            "age": rng.integers(18, 90, ROWS).astype(str),
            "lab": rng.uniform(1, 2.6, ROWS).round(2).astype(str),
            "ward": drawn("Cardiac", "General", "Stroke"),
            "sparse": "",
            "y": targets[rng.integers(len(targets))],
        },
        dtype=object,
    )
    table.loc[rng.random(ROWS) < rng.choice([0, 0.03]), "lab"] = "haemolysed"
    table.loc[rng.random(ROWS) < rng.choice([0, 0.2]), "y"] = ""
    return table


@pytest.fixture
def neighbours(tmp_path):
    """`neighbours(seed)` writes a pair: one row is changed, added or blanked."""

    def write(seed):
        rng = np.random.default_rng(seed)
        table = messy_table(rng)
        by = [None, "procedure", "lab", "y"][rng.integers(4)]
        table = table.sort_values(by, kind="stable", ignore_index=True) if by else table
        other, row = table.copy(), rng.choice([0, ROWS - 1, rng.integers(ROWS)])
        cells = [name for name in table if name != "id"]
        change = ["one cell", "every cell", "added", "blanked"][seed % 4]
        if change == "added":
            other.loc[ROWS] = table.loc[row].to_dict() | {"id": str(ROWS)}
            row = ROWS
        if change == "one cell":
            cells = [rng.choice(cells)]
        other.loc[row, cells] = "" if change == "blanked" else rng.choice(ODD_CELLS, len(cells))
        changed, has_header = int(other.loc[row, "id"]), rng.random() < 0.75
        other = other.sort_values(by, kind="stable") if by else other
        files = tmp_path / f"{seed}-first" / "rows.csv", tmp_path / f"{seed}-second" / "rows.csv"
        for path, rows in zip(files, (table, other), strict=True):
            path.parent.mkdir()
            rows.to_csv(path, index=False, header=has_header)
        return Neighbours(files, changed, None if has_header else list(table))

    return write
