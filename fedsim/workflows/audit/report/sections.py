"""Blocks on membership and inversion, for an audit's page and for the studies'."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.attacks.membership import FALSE_POSITIVE_RATES
from fedsim.report.page import Block, Images, LineChart, Series, Table
from fedsim.workflows.audit.record import InversionFinding, MembershipFinding
from fedsim.workflows.audit.report import wording


def membership_blocks(
    findings: Sequence[MembershipFinding], allowed: Mapping[float, float]
) -> list[Block]:
    """`allowed` is the most true positives that the guarantee permits, by false-positive rate."""
    rows: list[list[object]] = [
        [
            wording.membership_name(each),
            wording.with_interval(each.auc),
            *(wording.with_interval(each.true_positive_rates[at]) for at in FALSE_POSITIVE_RATES),
        ]
        for each in findings
    ]
    series = [
        Series(
            wording.membership_name(each),
            [false for false, true in zip(*each.curve, strict=True) if true],
            [true for true in each.curve[1] if true],  # a rate of 0 has no logarithm
            style="line" if each.with_dp else "dashed",
            colour=int(each.attack == "likelihood ratio"),
        )
        for each in findings
    ]
    if allowed:
        rows.append(["The most that DP allows", None, *map(allowed.get, FALSE_POSITIVE_RATES)])
        limits = [*allowed], [*allowed.values()]
        series.append(Series("The most that DP allows", *limits, colour=2))
    least = min(1e-3, *(each.curve[0][0] for each in findings))
    series.append(Series("Guessing", [least, 1], [least, 1], style="reference"))
    first = findings[0]
    return [
        Table(
            ["Attack", "AUC", *(f"Found at {rate:.1%} false" for rate in FALSE_POSITIVE_RATES)],
            rows,
            note=f"{first.members:,} members and {first.non_members:,} non-members, with 95% "
            "intervals. A rate cannot be measured with fewer non-members than one over it.",
        ),
        LineChart(
            "Members found, against non-members accused",
            "False-positive rate",
            "True-positive rate",
            series,
            log_x=True,
            log_y=True,
        ),
    ]


def inversion_blocks(findings: Sequence[InversionFinding]) -> list[Block]:
    table = Table(
        ["The server receives", "Outcome", "Method", "Batch size", "Local steps", "BatchNorm"],
        [
            [
                f"A {each.update} update",
                wording.inversion_outcome(each),
                each.method,
                each.batch_size,
                each.local_steps,
                each.batch_norm,
            ]
            for each in findings
        ],
        note=f"The error is the median over {findings[0].examples} examples of the distance to the "
        "true one. An error of 1 is that of guessing the average example.",
    )
    true = None if findings[0].true is None else pictures(findings[0].true)  # never stored
    if true is None:
        return [table]
    views = {"True": true} | {
        f"From {each.update}": np.asarray(pictures(each.rebuilt)) for each in findings
    }
    limits = float(true.min()), float(true.max())
    return [
        table,
        *(
            Images(
                f"Example {at + 1}",
                {name: batch[at] for name, batch in views.items()},
                limits=limits,
            )
            for at in range(len(true))
        ),
    ]


def pictures(examples: NDArray[Any]) -> NDArray[Any] | None:
    """A batch in the form that pages draw, or None if its examples are not images."""
    if examples.ndim == 4:
        return np.moveaxis(examples, 1, -1) if examples.shape[1] == 3 else examples[:, 0]
    return examples if examples.ndim == 3 else None
