"""An outlier among 100 rows, whom a plain generator gives away and a private one does not."""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.dp.randomness import SecretStream
from fedsim.dp.synthetic import fit
from fedsim.report.page import Block, Heading, LineChart, Mark, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult

AGE, INCOME, EPSILON = 105, 2_000_000, 1.0
# The bounds admit the outlier, so nothing but the noise can hide them.
SCHEMA = {"age": {"bounds": [18, 110]}, "income": {"bounds": [0, 2_500_000]}}
ROWS_DRAWN = 10_000


def people(*, with_outlier: bool) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    age = rng.integers(20, 66, 99)
    income = (rng.lognormal(10.3, 0.35, 99) + 500 * age).astype(int)
    table = pd.DataFrame({"age": [*age, AGE], "income": [*income, INCOME]})
    return table if with_outlier else table[:-1]


def synthetic(*, with_outlier: bool, epsilon: float, seed: int | None = None) -> pd.DataFrame:
    real = people(with_outlier=with_outlier)
    stream = None if seed is None else SecretStream.from_seed(seed)
    generator = fit(real, epsilon=epsilon, method="mst", schema=SCHEMA, stream=stream)
    return generator.sample(ROWS_DRAWN, seed=seed)


def gives_away(rows: pd.DataFrame) -> bool:
    """The attack: look for someone of about the outlier's age and income."""
    return bool((rows.age.between(100, 110) & rows.income.between(1.9e6, 2.1e6)).any())


def run(out: Path, *, quick: bool = False) -> StudyResult:
    trials = 3 if quick else 100
    charts: list[Block] = []
    alarms: dict[str, list[int]] = {}
    for name, epsilon in {"No privacy": math.inf, f"Epsilon {EPSILON:g}": EPSILON}.items():
        present, absent = (
            [
                synthetic(with_outlier=inside, epsilon=epsilon, seed=2 * trial + inside)
                for trial in range(trials)
            ]
            for inside in (True, False)
        )
        alarms[name] = [sum(map(gives_away, tables)) for tables in (present, absent)]
        charts.append(_scatter(name, present[0]))
    plain, private = alarms.values()
    page = write_page(
        out / "synthetic_outlier.html",
        title="Does a synthetic table give an outlier away?",
        lead=f"One of 100 people is {AGE} and earns {INCOME:,}. Someone like them appears in "
        f"{plain[0]} of {trials} plain synthetic tables, and in {private[0]} of {trials} private "
        "ones.",
        kind="study",
        blocks=[
            *charts,
            Heading("The attack, repeated"),
            Table(
                ["Generator", "Found when present", "Found when absent", "Fits of each kind"],
                [[name, *found, trials] for name, found in alarms.items()],
                note=f"Each fit draws {ROWS_DRAWN:,} rows, and the attacker looks for an age from "
                "100 to 110 with an income from 1.9 to 2.1 million.",
            ),
            Text(
                f"By the guarantee, any attack succeeds at most {math.exp(EPSILON):.2f} times as "
                "often with the person as without, plus delta. Its price is what the "
                "private table loses of the other 99, which the second chart shows."
            ),
        ],
    )
    return StudyResult(page, {"fits": trials, "found_when_present_and_absent": alarms})


def _scatter(title: str, rows: pd.DataFrame) -> LineChart:
    tables = {"Synthetic": rows.drop_duplicates(), "Real": people(with_outlier=False)}
    return LineChart(
        title,
        "age",
        "income",
        [
            Series(name, t.age, t.income.clip(lower=1000), style="points")
            for name, t in tables.items()
        ],
        log_y=True,
        x_range=(18, 110),
        y_range=(1000, 5e6),
        marks=[Mark(AGE, INCOME, "the outlier")],
    )
