"""`audit.html`: each attack's result beside the claim."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.attacks.membership import FALSE_POSITIVE_RATES
from fedsim.report.markup import show
from fedsim.report.page import (
    BarChart,
    Block,
    Facts,
    Figures,
    Heading,
    Images,
    LineChart,
    Notice,
    Series,
    Table,
    Text,
    write_page,
)
from fedsim.report.wording import bound, counted, percent
from fedsim.workflows.audit import wording
from fedsim.workflows.audit.record import Audit, InversionFinding, MembershipFinding


def write_audit_page(path: Path, audit: Audit) -> Path:
    lead = (
        "An audit can refute a privacy claim but never prove it. These attacks ran on the planner, "
        "sites, trainer, masking and ledger that a run uses."
    )
    blocks = audit_blocks(audit)
    return write_page(path, kind="Privacy audit", title=audit.name, lead=lead, blocks=blocks)


def audit_blocks(audit: Audit) -> list[Block]:
    claimed = audit.epsilon_claimed < math.inf
    tone: Literal["good", "warning"] = "good" if audit.passed and claimed else "warning"
    figures = {"Epsilon claimed": (bound(audit.epsilon_claimed), f"delta {show(audit.delta)}")}
    if audit.white_box:
        sure = f"at least, with {audit.confidence:.0%} confidence"
        figures["Epsilon shown by attack"] = wording.at_least(audit.epsilon_lower_bound), sure
    return [
        Notice(*wording.verdict(audit), tone),
        Figures({**figures, "Protected unit": audit.unit, "Noise": audit.noise}),
        *_white_box(audit),
        *_checks(audit),
        *_membership(audit),
        *_inversion(audit),
        *_linkage(audit),
        Heading("Attacks that were not run"),
        Facts(audit.not_run),
        Notice(
            "Not for sharing.",
            "This page and audit.json come from exact computations on the rows, and the guarantee "
            "does not cover them.",
        ),
    ]


def _white_box(audit: Audit) -> list[Block]:
    if not (run := audit.white_box):
        return []
    found = run.bound
    blocks: list[Block] = [
        Heading("The strongest attacker"),
        Text(
            "The scenario's privacy settings were run again on canaries: made-up units with the "
            "most revealing gradients there are, each left in or out by a coin. The attacker "
            "guesses the coins. Privacy limits how many guesses can be right, so their number "
            "gives a lower bound on epsilon (Steinke, Nasr and Jagielski 2023). On a correct run "
            "it reaches about 60% of the claim, and less if batches are a small share of rows."
        ),
        Facts(
            {
                "Attacker": run.attacker,
                "Training": f"As at {run.site}: {counted(run.rounds, 'round')} of "
                f"{counted(run.steps, 'step')}, sampling rate {show(run.sampling_rate)}, noise "
                f"multiplier {show(run.noise_multiplier)}.",
                "Guesses": f"{found.correct:,} right of {found.guesses:,}, among "
                f"{found.canaries:,} canaries.",
                "The scenario's own run": f"Epsilon {bound(audit.scenario_epsilon)}.",
            }
        ),
    ]
    if not found.ceiling:
        return blocks
    bars = {
        "Shown by attack": found.epsilon_lower_bound,
        "Had every guess been right": found.ceiling,
    }
    if audit.epsilon_claimed < math.inf:
        bars["Claimed"] = audit.epsilon_claimed
    scores = [Series("In", run.centres, run.members), Series("Out", run.centres, run.non_members)]
    return [
        *blocks,
        BarChart("Epsilon", list(bars), {"Epsilon": list(bars.values())}),
        LineChart("The canaries' scores", "Deviations from the median", "Canaries", scores),
    ]


def _checks(audit: Audit) -> list[Block]:
    if not audit.checks:
        return []
    rows = [
        [x.measures, f"{x.measured:.3f}", wording.allowed(x), "pass" if x.passed else "FAIL"]
        for x in audit.checks
    ]
    return [
        Heading("What the claim rests on"),
        Table(
            ["Check", "Measured", "Allowed", "Result"],
            rows,
            note="These catch faults that are too small for an attack to show. A correct run fails "
            "each with odds of about one in a billion.",
        ),
    ]


def _membership(audit: Audit) -> list[Block]:
    if not audit.membership:
        return []
    shadows = max(each.shadows for each in audit.membership)
    stronger = (
        f" The likelihood ratio also knows every other training row, and trains up to {shadows} "
        "shadow models on them."
    )
    return [
        Heading("Was this row in the training data?"),
        Text(
            "The attacker has the final model, and tells its training rows from held-out rows of "
            "the same sites. An AUC of 0.5 is guessing, which is usual for a small model even "
            f"without DP.{stronger if shadows else ''}"
        ),
        *membership_blocks(audit.membership, audit.true_positive_rates_allowed),
    ]


def _inversion(audit: Audit) -> list[Block]:
    if not audit.inversion:
        return []
    return [
        Heading("Rebuilding a row from an update"),
        Text(
            "A curious server reads one site's reply in the first round. This is its easiest "
            "case: the site has one row, and the server knows that row's target. The noised update "
            "is unmasked and has only the site's own noise. Masking hides an update but not the "
            "sum, which only noise protects."
        ),
        *inversion_blocks(audit.inversion),
    ]


def _linkage(audit: Audit) -> list[Block]:
    if not (found := audit.linkage):
        return []
    names = found.quasi_identifiers
    known = ", ".join(names) if len(names) <= 8 else f"all {len(names):,} of these columns"
    return [
        Heading("If the rows were pooled without names instead"),
        Text(
            f"Someone who knew {known} could single out {found.unique_rows:,} of the "
            f"{found.rows:,} training rows ({percent(found.unique_rows / found.rows)}), and k is "
            f"{found.k:,}. A run shares no rows, so it is not open to this attack."
        ),
    ]


def membership_blocks(
    findings: Sequence[MembershipFinding], allowed: Mapping[float, float]
) -> list[Block]:
    """`allowed` is the most true positives that the guarantee permits, by false-positive rate."""
    rows: list[list[object]] = [
        [
            wording.membership_name(each),
            str(each.auc),
            *(
                str(each.true_positive_rates[at] or "cannot be measured")
                for at in FALSE_POSITIVE_RATES
            ),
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
