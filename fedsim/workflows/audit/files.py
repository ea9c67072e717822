"""Checks that start from neighbouring files and end at what may be shared.

They put made-up tables through the commands themselves, with default settings, and so cover what
the canaries cannot: reading, discovery, dealing, splitting and writing.
"""

import json
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.errors import InputError
from fedsim.workflows.audit.record import Check
from fedsim.workflows.preparation import prepare
from fedsim.workflows.run import assemble, run
from fedsim.workflows.synthesis import Outputs, RealTables, synthesise

ROWS = 2000
MOST_DRIFT = 0.1  # nine deviations of the noise and of a fair split; a known split gives 0.2
_QUICK = {"rounds": 1, "engine.name": "local"}


def check_files() -> list[Check]:
    with tempfile.TemporaryDirectory() as scratch:
        return [*_one_odd_row(Path(scratch)), _shifted_rows(Path(scratch))]


def _one_odd_row(folder: Path) -> list[Check]:
    """One person gets a label, a ward, a site and a date that no one else has."""
    rng, own = np.random.default_rng(0), f"own{secrets.token_hex(6)}"
    usual = pd.DataFrame(
        {
            "age": rng.integers(18, 90, ROWS),
            "ward": rng.choice(["A", "B"], ROWS),
            "seen": None,
            "site": rng.choice(["north", "south", "east"], ROWS),
            "y": rng.choice(["no", "yes"], ROWS),
        },
        dtype=object,
    )
    odd = usual.copy()
    odd.loc[0, ["ward", "seen", "site"]] = [own, "2021-03-04", own]
    odd.loc[0, "y"] = own
    # With the same noise in both runs, any difference in the layout is the row's own doing.
    settings: dict[str, Any] = {"site_column": "site", "reproducible": True}
    before = _train(usual, folder / "usual", **settings)
    after = _train(odd, folder / "odd", pages=True, **settings)
    facts = [json.loads(each["encoder.json"])["layout"] for each in (before, after)]
    shared = [*after.values(), *_synthesised(usual, own, folder)]
    return [
        Check(
            name="lone values",
            measures="Shareable files that hold a value which only one row has",
            measured=sum(own.encode() in content for content in shared),
            high=0,
        ),
        Check(
            name="public facts",
            measures="Facts in model/, such as kinds and classes, that one row changed",
            measured=sum(facts[0][key] != facts[1][key] for key in facts[0]),
            high=0,
        ),
    ]


def _synthesised(rows: pd.DataFrame, own: str, folder: Path) -> list[bytes]:
    """Synthetic copies of a file with no header, whose first row has a word among numbers."""
    rows, copies = rows[["age", "ward", "y"]].assign(age=[own, *rows["age"][1:]]), []
    rows.to_csv(folder / "headless.csv", index=False, header=False)
    outputs = Outputs(table=folder / "synthetic.csv")
    with suppress(InputError):  # to stop is right too
        synthesise(
            RealTables(files=[folder / "headless.csv"]), outputs, epsilon=1, method="independent"
        )
        copies.append(outputs.table.read_bytes())
    return copies


def _shifted_rows(folder: Path) -> Check:
    """Marks the rows that a rehearsal held out, and then shifts all by changing one sorted value.

    If the split can be foreseen, the marked rows are all held out of one run and not of the other.
    """
    rows = pd.DataFrame(
        {"place": np.arange(ROWS), "mark": "kept", "y": ["no", "yes"] * (ROWS // 2)}
    )
    rehearsal = prepare(*assemble(rows, target="y", overrides=_QUICK)).population.test
    rows.loc[np.asarray(rehearsal.features["place"], int), "mark"] = "held"
    shifted = rows.assign(place=[ROWS, *range(1, ROWS)]).sort_values("place")
    first, second = (
        _share_held(_train(each, folder / name)["encoder.json"])
        for name, each in {"sorted": rows, "shifted": shifted}.items()
    )
    return Check(
        name="secret split",
        measures="How far one changed value in a sorted file moved a category's share in model/",
        measured=abs(first - second),
        high=MOST_DRIFT,
    )


def _share_held(encoder: bytes) -> float:
    column = next(each for each in json.loads(encoder)["columns"] if "axis" in each)
    shares = dict(zip(column["cells"], column["shares"], strict=True))
    return 1 - float(shares[column["axis"]["values"].index("kept")])


def _train(rows: pd.DataFrame, out: Path, *, pages: bool = False, **given: Any) -> dict[str, bytes]:
    """The files of the shareable folder."""
    rows.to_csv(path := out.with_suffix(".csv"), index=False)
    run(path, target="y", overrides={**_QUICK, "report.pages": pages}, out=out, **given)
    return {file.name: file.read_bytes() for file in (out / "model").iterdir()}
