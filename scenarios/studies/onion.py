"""Removing the 100 most exposed records exposes the next layer, unless there is DP."""

import math
from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.dp.attacks import Membership, peel_onion
from fedsim.report.page import BarChart, Images, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._digits import SOURCE, load_digits
from fedsim.scenarios.studies._overfitting import DELTA, EPSILON, recipe_for, wide_mlp

REMOVED = 100
FALSE_POSITIVES = 0.01


def run(out: Path, *, quick: bool = False) -> StudyResult:
    pool, _ = load_digits()
    size, count = (300, 8) if quick else (800, 64)
    chosen = np.random.default_rng(0).choice(len(pool.targets), size, replace=False)
    features, targets = pool.features[chosen], pool.targets[chosen]
    onions = {
        name: peel_onion(
            wide_mlp(),
            features,
            targets,
            remove=REMOVED,
            count=count,
            epsilon=epsilon,
            delta=DELTA,
            recipe=recipe_for(epsilon, quick=quick),
            stream=dp.SecretStream.from_seed(0),
        )
        for name, epsilon in {"Without DP": math.inf, f"Epsilon {EPSILON:g}": EPSILON}.items()
    }
    stages = ["All records", "The rest, before", "The rest, retrained", "100 at random removed"]
    found = {
        name: [*map(_found, (each.everyone, each.expected, each.actual, each.after_random_removal))]
        for name, each in onions.items()
    }
    exposure = {
        name: [
            float(each.exposure_before[each.removed].mean()),
            float(each.exposure_before[each.next_layer].mean()),
            float(each.exposure_after[each.next_layer].mean()),
        ]
        for name, each in onions.items()
    }
    layers = ["First layer", "Next layer, before", "Next layer, retrained"]
    plain, (_, hoped, got, _) = onions["Without DP"], found["Without DP"]
    page = write_page(
        out / "onion.html",
        kind="Study",
        title="The privacy onion",
        lead=f"Without DP, dropping the {REMOVED} most exposed rows should leave {hoped:.1%} "
        f"of members found at {FALSE_POSITIVES:.0%} false positives. Retrained, it is {got:.1%}.",
        blocks=[
            Text(
                f"{SOURCE} {count} networks each train on half of {size} images, and each is "
                "attacked with the others as its shadows. Fresh networks measure every stage, so "
                "that the luck of the ranking cannot pass for an effect (Carlini et al. 2022)."
            ),
            BarChart(f"Members found at {FALSE_POSITIVES:.0%} false positives", stages, found),
            BarChart("Mean exposure, in deviations", layers, exposure),
            Table(["Training", *stages], [[name, *rates] for name, rates in found.items()]),
            Table(["Training", *layers], [[name, *means] for name, means in exposure.items()]),
            *(
                Images(
                    title, {f"Row {i}: {targets[i]}": features[i].reshape(8, 8) for i in rows[:7]}
                )
                for title, rows in (
                    ("The most exposed without DP", plain.removed),
                    ("The next layer", plain.next_layer),
                )
            ),
        ],
    )
    return StudyResult(
        page, {"stages": stages, "found": found, "layers": layers, "exposure": exposure}
    )


def _found(attack: Membership) -> float:
    rate = attack.true_positive_rates[FALSE_POSITIVES]
    return rate.estimate if rate else math.nan
