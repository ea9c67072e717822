"""One row of one party's file changes neither the public facts nor how any other row is read."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def observe(cli):
    """For each file of the party `messy`: the public facts, and how each row is read and matched.

    The second shows in the predictions of one model with no noise. None stands for a stop.
    """
    numbers = count()

    def vertical(*words):
        out = Path(f"out-{next(numbers)}" + ".csv" * (words[0] == "predict"))
        said = cli("vertical", *words, "--join", "plain", "--out", str(out))
        assert said.exit_code in (0, 2), said.output
        return None if said.exit_code else out

    def public_facts(run):
        terms = json.loads((run / "result.json").read_text())["terms"]
        parts = [path.read_text() for path in sorted((run / "parts").iterdir())]
        assert "zq7" not in "".join(parts)
        return terms, [json.loads(part)["encoder"]["layout"] for part in parts]

    def observe(files, *, is_holder, names=None):
        rng, first = np.random.default_rng(0), pd.read_csv(files[0], names=names, dtype=str)
        plain = {"id": range(len(first) + 1), "x": rng.normal(size=len(first) + 1)}
        pd.DataFrame(plain).assign(y=lambda rows: rows.x > 0).to_csv("plain.csv", index=False)
        reading = ["--read", f"messy.names={','.join(names)}"] if names else []
        tables = [[f"messy={path}", "plain.csv", *reading] for path in files]
        options = ["--key", "id", "--target", "y", "--reproducible", "--label-holder"]
        options += ["messy" if is_holder else "plain"]
        if is_holder and 2 < first["y"].nunique() <= 20:
            options += ["--positive", first["y"].mode()[0]]
        if not (exact := vertical("train", *tables[0], *options, "--epsilon", "inf")):
            return [None] * len(files)
        seen = []
        for each in tables:
            run = vertical("train", *each, *options, "--epsilon", "6")
            out = vertical("predict", str(exact), *each, "--afresh")
            seen.append(run and out and (public_facts(run), pd.read_csv(out, dtype={"id": str})))
        return seen

    return observe


def assert_alike(first, second, *, but):
    assert first[0] == second[0]
    one, other = (
        rows.set_index("id").drop(but, errors="ignore").sort_index() for _, rows in (first, second)
    )
    assert len(one) >= len(first[1]) - len(but)
    pd.testing.assert_frame_equal(one, other)


@pytest.mark.parametrize(
    "is_holder",
    [pytest.param(True, marks=pytest.mark.slow), False],
    ids=["label holder", "other party"],
)
def test_one_row_changes_no_public_fact_and_no_other_row(neighbours, observe, is_holder):
    compared = 0
    for pair in map(neighbours, range(12) if is_holder else range(12, 20)):
        first, second = observe(pair.files, is_holder=is_holder, names=pair.names)
        if first and second:
            assert_alike(first, second, but=[str(pair.changed)])
            compared += 1
    assert compared >= (9 if is_holder else 6)  # stopping at every change would prove nothing


@pytest.mark.parametrize("is_holder", [True, False], ids=["label holder", "other party"])
def test_one_rows_key_stops_the_reading_or_moves_no_other_row(observe, is_holder):
    rng = np.random.default_rng(1)
    rows = pd.DataFrame({"id": range(600), "lab": rng.normal(size=600)}).astype({"id": str})
    rows["y"] = np.where(rows["lab"] > rng.normal(size=600), "yes", "no")
    keys = ["300", " 7", "7.0", "", "007", "P7", "1e3"]
    for place, key in enumerate(keys):
        rows.assign(id=rows["id"].mask(rows.index == 300, key)).to_csv(f"{place}.csv", index=False)
    usual, *others = observe([f"{place}.csv" for place in range(len(keys))], is_holder=is_holder)
    assert others[:3] == [None] * 3
    for key, other in zip(keys[4:], others[3:], strict=True):
        assert_alike(usual, other, but=["300", key])
