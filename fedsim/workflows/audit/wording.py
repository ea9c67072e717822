"""An audit's findings in words, and in the terminal."""

import math

from fedsim.report.markup import show
from fedsim.report.terminal import plain_console, printable
from fedsim.report.wording import bound
from fedsim.workflows.audit.record import Audit, Check, InversionFinding, MembershipFinding

EXACT = 1e-3
RECOGNISABLE = 0.7  # half of the variance about the average example is explained


def at_least(value: float) -> str:
    """A lower bound, rounded down, so that the figure shown is true too."""
    return f"{math.floor(100 * value) / 100:.2f}"


def verdict(audit: Audit) -> tuple[str, str]:
    """A title and a sentence."""
    shown = (
        f"The attack shows epsilon to be at least {at_least(audit.epsilon_lower_bound)}, with "
        f"{audit.confidence:.0%} confidence. "
    ) * bool(audit.white_box)
    if audit.epsilon_claimed == math.inf:
        return "No claim to test.", f"{shown}This scenario is not private."
    shown += f"The claim is an epsilon of {bound(audit.epsilon_claimed)}."
    if audit.passed:
        return "The claim stands.", f"{shown} All {len(audit.checks)} checks passed."
    return "The claim fails.", f"{shown} Failed: {', '.join(audit.failures)}."


def allowed(check: Check) -> str:
    return f"{max(check.low, 0):.3f} to {check.high:.3f}"


def membership_name(finding: MembershipFinding) -> str:
    return f"{finding.attack.capitalize()}, {'with' if finding.with_dp else 'without'} DP"


def inversion_outcome(finding: InversionFinding) -> str:
    if finding.error < EXACT:
        return "rebuilt exactly"
    outcome = "mostly rebuilt" if finding.error < RECOGNISABLE else "not rebuilt"
    return f"{outcome} (error {show(finding.error)})"


def show_audit(audit: Audit) -> None:
    lines = [
        (
            f"Check: {check.name}",
            f"{check.measured:.3f}, allowed {allowed(check)}"
            + ("" if check.passed else f"  FAILED. {check.measures}"),
        )
        for check in audit.checks
    ]
    lines += [(membership_name(each), f"AUC {each.auc}") for each in audit.membership]
    lines += [
        (f"Inversion, {each.update} update", inversion_outcome(each)) for each in audit.inversion
    ]
    if linkage := audit.linkage:
        unique = f"{linkage.unique_rows:,} of {linkage.rows:,} rows are unique"
        lines.append(("Linkage, if rows were pooled", f"{unique}; k is {linkage.k:,}"))
    console = plain_console()
    for name, finding in lines:
        console.print(printable(f"{name:32}{finding}"))
    for name, reason in audit.not_run.items():
        console.print(printable(f"Not run: {name}. {reason}"))
    console.print(f"\n{' '.join(verdict(audit))}")
    if audit.folder:
        console.print(printable(f"Page: {audit.folder / 'audit.html'}"))
