"""One row of one party's file changes neither the public facts nor how any other row is read."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROWS = 500
STRAYS = ("Zebedee", "Total", "7", "1,5", "03/04/2024", "NA", "")


def messy_tables(seed):
    """Two parties' rows, each with its header first. The key leads, and then any target."""
    random = np.random.default_rng(seed)
    labels = [("0", "1"), ("no", "yes"), ("home", "ward"), tuple(map(str, range(1, 21)))][seed % 4]
    target = random.choice(labels, ROWS, p=[0.94, 0.06] if seed % 4 < 2 else None).astype(object)
    target[random.random(ROWS) < 0.05] = ""
    tables = {}
    for party in ("clinic", "lab"):
        worded = random.normal(50, 9, ROWS).round(1).astype(str).astype(object)
        worded[random.choice(ROWS, 3)] = "pending"
        columns = {
            "id": [f"P{number}" for number in range(ROWS)],
            **({"y": target} if party == "clinic" else {}),
            f"{party}_level": worded,
            f"{party}_sparse": [""] * ROWS,
            f"{party}_ward": random.choice(["a", "b", "c"], ROWS),
        }
        rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
        tables[party] = [list(columns), *(sorted(rows, key=lambda r: r[1]) if seed % 3 else rows)]
    return tables


def neighbours(rows, random):
    """The rows with one changed, added or blanked, and the keys of that row."""
    width = len(rows[0]) - 1
    edits = [
        lambda key, cells: [[key, *["Zebedee"] * width]],
        lambda key, cells: [[key, *random.choice(STRAYS, width)]],
        lambda key, cells: [[key, *[""] * width]],
        lambda key, cells: [[random.choice(["Total", "p1 ", "7"]), *cells]],
        lambda key, cells: [["Q1", *["21"] * width], [key, *cells]],
    ]
    places = [1, len(rows) - 1, *random.integers(2, len(rows) - 1, 3)]
    for edit, place in zip(edits, random.permutation(places), strict=True):
        new = edit(rows[place][0], rows[place][1:])
        keys = {new[0][0], *([rows[place][0]] if len(new) == 1 else [])}
        yield [*rows[:place], *new, *rows[place + 1 :]], keys


@pytest.mark.parametrize("seed", range(6))
def test_one_row_changes_no_public_fact_and_no_other_rows_reading(cli, seed):
    tables, random, has_header = messy_tables(seed), np.random.default_rng(seed), seed < 4
    files = [f"{party}.csv" for party in tables]
    key, target = ("id", "y") if has_header else ("column_1", "column_2")
    reading = [] if has_header else ["--no-header"]
    train = ["train", *files, "--key", key, "--target", target, "--label-holder", "clinic"]
    train += ["--positive", "1"] * (seed % 4 == 3)

    def succeeds(tables, *words):
        for party, rows in tables.items():
            with Path(f"{party}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(rows if has_header else rows[1:])
        said = cli("vertical", *words, *reading)
        assert said.exit_code in (0, 2), said.output
        return said.exit_code == 0

    def public_facts(tables):
        shutil.rmtree("run", ignore_errors=True)
        if not succeeds(tables, *train, "--epsilon", "8", "--reproducible", "--out", "run"):
            return None
        parts = [path.read_text() for path in sorted(Path("run/parts").iterdir())]
        assert "Zebedee" not in "".join(parts)
        terms = json.loads(Path("run/result.json").read_text())["terms"]
        return terms, [json.loads(part)["encoder"]["layout"] for part in parts]

    def predictions(tables):
        """With no noise, a row's prediction shows how it was read and matched."""
        if not succeeds(tables, "predict", "exact", *files, "--afresh", "--out", "out.csv"):
            return None
        return pd.read_csv("out.csv", dtype=str, index_col=0)

    assert succeeds(tables, *train, "--epsilon", "inf", "--out", "exact")
    facts, predicted, compared = public_facts(tables), predictions(tables), 0
    assert facts is not None
    for party in tables:
        for rows, keys in neighbours(tables[party], random):
            if (again := public_facts(tables | {party: rows})) is not None:
                assert again == facts
                compared += 1
            if (again := predictions(tables | {party: rows})) is not None:
                others = predicted.index.difference(list(keys))
                assert again.loc[others].equals(predicted.loc[others])
    assert compared >= 6  # stopping at every change would prove nothing
