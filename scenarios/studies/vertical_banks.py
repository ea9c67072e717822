"""Three banks know different things about the same people: what does the lender gain?"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from fedsim.report.page import Figures, Heading, LineChart, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.vertical.result import JOIN_NOTICES
from fedsim.workflows.vertical import train_vertical

FEATURES = 140
# Cards shares 20 of the lender's columns, and savings 10 of the lender's and 15 of cards'.
HELD = {
    "lender": np.r_[0:80],
    "cards": np.r_[60:120],
    "savings": np.r_[0:10, 105:140],
}


def make_people(count: int, seed: int) -> pd.DataFrame:
    """Made-up people, whose features correlate through five hidden traits."""
    random = np.random.default_rng(seed)
    traits = random.normal(size=(count, 5)) @ random.normal(size=(5, FEATURES)) / np.sqrt(5)
    features = 0.5 * traits + np.sqrt(0.75) * random.normal(size=(count, FEATURES))
    risk = features @ random.normal(size=FEATURES)
    default = random.random(count) < expit(2 * risk / risk.std() - 2)
    people = pd.DataFrame(features, columns=[f"x{number}" for number in range(FEATURES)])
    return people.assign(customer=np.arange(count), default=default.astype(int))


def run(out: Path, *, quick: bool = False) -> StudyResult:
    count, seeds = (2000, 1) if quick else (50_000, 3)
    epsilons = (3.0,) if quick else (1.5, 3.0, 6.0, 9.0, 15.0, 24.0)
    together, alone, pooled = np.zeros((len(epsilons), seeds)), np.zeros(seeds), np.zeros(seeds)
    for seed in range(seeds):
        people = make_people(count, seed)
        banks = {name: people.iloc[:, [*held, FEATURES]] for name, held in HELD.items()}
        banks["lender"] = banks["lender"].assign(default=people["default"])

        def train(tables: dict[str, pd.DataFrame], epsilon: float, folder: Path) -> list[float]:
            found = train_vertical(
                tables,
                key="customer",
                target="default",
                epsilon=epsilon,
                columns={"*": {"bounds": (-3, 3)}},
                out=folder,
                reproducible=True,  # so that every model is scored on the same held-out people
                join="plain",  # the model is the same
            )
            return [found.metrics["auc"], found.alone["auc"]]

        for place, epsilon in enumerate(epsilons):
            folder = out / f"seed-{seed}-epsilon-{epsilon:g}"
            together[place, seed], alone[seed] = train(banks, epsilon, folder)
        # A lender that held every column would be the pooled model, on the same held-out people.
        everything = {"lender": people, "savings": banks["savings"]}
        pooled[seed] = train(everything, np.inf, out / f"seed-{seed}-pooled")[1]
    means = together.mean(axis=1)
    closed = (means - alone.mean()) / (pooled.mean() - alone.mean())
    flat = np.ones(len(epsilons))
    series = [
        Series("Vertical", epsilons, means, together.min(axis=1), together.max(axis=1)),
        Series("Pooled, not private", epsilons, flat * pooled.mean(), style="dashed"),
        Series("The lender alone", epsilons, flat * alone.mean(), style="dashed"),
    ]
    rows = [
        (f"{epsilon:g}", f"{epsilon / len(HELD):g}", mean, f"{share:.0%}")
        for epsilon, mean, share in zip(epsilons, means, closed, strict=True)
    ]
    page = write_page(
        out / "report.html",
        kind="Study",
        title="Three banks, the same people",
        lead=f"A lender with 80 features predicts default for {count:,} made-up people. Two other "
        "banks hold 60 and 45 features of them, partly the same ones. Each keeps its columns.",
        blocks=[
            Figures(
                {
                    "The lender alone": (alone.mean(), "AUC, with no noise"),
                    "Vertical": (means[epsilons.index(3)], "AUC, at epsilon 3"),
                    "Pooled": (pooled.mean(), f"AUC, from all {FEATURES} features with no noise"),
                }
            ),
            LineChart("What the other banks add", "Epsilon", "Held-out AUC", series),
            Table(
                ("Epsilon", "At each bank", "AUC", "Share of the gap closed"),
                rows,
                note=f"Means over {seeds} made-up populations, which the band spans. Every feature "
                "has public bounds of -3 and 3. The split and the noise follow from a seed, as "
                "only made-up people allow. For speed the study joins by plain hashes, "
                "which gives the same models as the default join below.",
            ),
            Heading("What it costs"),
            Text(
                "Neighbours replace one person's values. Each bank uses a person once, in a "
                "private fit or for one randomised level, and the held-out people's scores carry "
                "the same noise. Epsilon covers a person at all three banks, and each gets a "
                "third. The lender's own model and its predictions are exact, and stay with it."
            ),
            JOIN_NOTICES["private"],
        ],
    )
    return StudyResult(
        page,
        {
            "alone": alone.mean(),
            "pooled": pooled.mean(),
            "vertical": dict(zip(epsilons, means, strict=True)),
        },
    )
