"""Removing names from Adult's rows, and finding them again by birth date, postcode and sex."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.data.named import data_set
from fedsim.data.named.catalogue import ADULT_COLUMNS
from fedsim.data.reading import read_table
from fedsim.dp.attacks import k_anonymity, link, unique_without_each
from fedsim.report.linkage import linkage_blocks
from fedsim.report.page import BarChart, Block, Heading, Table, Text, write_page
from fedsim.report.wording import percent
from fedsim.scenarios.catalogue import StudyResult

KNOWN = ["born", "postcode", "sex"]
POSTCODES = 200
ON_THE_REGISTER = 0.7  # of the table's people; the register has twice as many others besides
CENSUS_DAY = np.datetime64("1994-07-01")
SYLLABLES = [first + second for first in "bdfklmnprstvz" for second in "aeiou"]


def run(out: Path, *, quick: bool = False) -> StudyResult:
    rng = np.random.default_rng(0)
    rows, source = _rows(rng, quick=quick)
    table = _with_identities(rows, rng)
    neighbours = _with_identities(rows.sample(2 * len(rows), replace=True, random_state=rng), rng)
    listed = table.sample(frac=ON_THE_REGISTER, random_state=rng)
    register = pd.concat([listed, neighbours], ignore_index=True)[["name", *KNOWN]]

    results = {
        label: (
            k_anonymity(released := _coarsened(table, *steps), KNOWN, sensitive="income"),
            link(released, _coarsened(register, *steps), on=KNOWN, identifiers="name"),
        )
        for label, steps in {
            "Birth date, postcode": (None, 1),
            "Birth year, postcode": (1, 1),
            "Birth year, district": (1, 10),
            "Birth decade, district": (10, 10),
            "Birth decade only": (10, POSTCODES),
        }.items()
    }
    named = {label: (joined.correct or 0) / joined.rows for label, (_, joined) in results.items()}
    classes, linked = results["Birth date, postcode"]
    people = linked.people.head(6).assign(born=lambda found: found["born"].dt.date)
    blocks: list[Block] = [
        Text(f"{source} Every name, birth date and postcode is invented."),
        *linkage_blocks(classes, linked, unique_without_each(table, KNOWN), k=5),
        Table(list(people.columns), people.to_numpy().tolist(), "Some of the people found"),
        Heading("Coarser columns"),
        Text(
            f"With birth years and districts, {percent(named['Birth year, district'])} of the rows "
            f"are named, and k is {results['Birth year, district'][0].k}. A large class with one "
            "income still discloses it. Neither figure bounds what an outsider who knows another "
            "column can do. Differential privacy does."
        ),
        Table(
            ["Released with sex", "k", "Unique rows", "Named rightly", "Income disclosed by class"],
            [
                [
                    label,
                    each.k,
                    each.unique_rows,
                    joined.correct,
                    each.diversity and each.diversity.disclosed_rows,
                ]
                for label, (each, joined) in results.items()
            ],
        ),
        BarChart(
            "Share of the rows named rightly",
            list(results),
            {"Named": list(named.values())},
        ),
    ]
    page = write_page(
        out / "linkage.html",
        kind="Study",
        title="Removing names does not make a table anonymous",
        lead=f"A register that lists {ON_THE_REGISTER:.0%} of the table's people, among many "
        f"others, rightly names {percent((linked.correct or 0) / linked.rows)} of its rows.",
        blocks=blocks,
    )
    return StudyResult(
        page, {"named": named, "k": {label: each.k for label, (each, _) in results.items()}}
    )


def _rows(rng: np.random.Generator, *, quick: bool) -> tuple[pd.DataFrame, str]:
    adult = data_set("adult")
    if not quick and (paths := adult.find()):
        rows = read_table(paths[0], names=ADULT_COLUMNS)[["age", "sex", "income"]]
        return rows, f"Ages, sexes and incomes are from {adult.credit}."
    size = 3000 if quick else 32_561
    ages = np.minimum(17 + rng.gamma(2.5, 8.5, size), 90).astype(int)
    rich = rng.random(size) < np.interp(ages, [20, 45, 90], [0.0, 0.38, 0.15])
    columns = {"age": ages, "sex": rng.choice(["Female", "Male"], size)}
    rows = pd.DataFrame(columns | {"income": np.where(rich, ">50K", "<=50K")})
    return rows, "The rows are generated. After `fedsim data adult`, the full study uses Adult's."


def _with_identities(rows: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    size, crowding = len(rows), 1 / np.arange(10, 10 + POSTCODES)
    parts = rng.choice(SYLLABLES, (size, 5)).tolist()
    days = ((rows["age"].to_numpy() + rng.random(size)) * 365.25).astype("timedelta64[D]")
    return pd.DataFrame(
        {
            "name": [f"{a}{b} {c}{d}{e}".title() for a, b, c, d, e in parts],
            "born": CENSUS_DAY - days,
            "postcode": 10_000 + rng.choice(POSTCODES, size, p=crowding / crowding.sum()),
            "sex": rows["sex"].to_numpy(),
            "income": rows["income"].to_numpy(),
        }
    ).astype({"postcode": str})


def _coarsened(table: pd.DataFrame, years: int | None, postcodes: int) -> pd.DataFrame:
    if years is None:
        return table
    born, postcode = table["born"].dt.year, table["postcode"].astype(int)
    return table.assign(born=born // years * years, postcode=postcode // postcodes)
