"""`audit.html`: each attack's result beside the claim."""

import math
from pathlib import Path
from typing import Literal

from fedsim.report.markup import show
from fedsim.report.page import (
    BarChart,
    Block,
    Facts,
    Figures,
    Heading,
    LineChart,
    Notice,
    Series,
    Table,
    Text,
    write_page,
)
from fedsim.report.wording import bound, counted, percent
from fedsim.workflows.audit.record import Audit
from fedsim.workflows.audit.report import wording
from fedsim.workflows.audit.report.sections import inversion_blocks, membership_blocks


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
    return [
        Notice(*wording.verdict(audit), tone),
        Figures(
            {
                "Epsilon claimed": (bound(audit.epsilon_claimed), f"delta {show(audit.delta)}"),
                "Epsilon shown by attack": (
                    wording.at_least(audit.epsilon_lower_bound),
                    f"at least, with {audit.confidence:.0%} confidence",
                ),
                "Protected unit": audit.unit,
                "Noise": audit.noise,
            }
        ),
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
    run, found = audit.white_box, audit.white_box.bound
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
        [
            each.measures,
            f"{each.measured:.3f}",
            wording.allowed(each),
            "pass" if each.passed else "FAIL",
        ]
        for each in audit.checks
    ]
    return [
        Heading("What the claim rests on"),
        Table(
            ["Check", "Measured", "Allowed", "Result"],
            rows,
            note="These catch faults too small to lift the bound past the claim. A correct run "
            "fails each with odds below one in a billion.",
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
