"""An audit's findings in the words that its page and the terminal share."""

import math

from fedsim.dp.intervals import Interval
from fedsim.report.markup import show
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
        f"{audit.confidence:.0%} confidence"
    )
    if audit.epsilon_claimed == math.inf:
        return "No claim to test.", f"This scenario is not private. {shown}."
    shown += f", against a claim of {bound(audit.epsilon_claimed)}."
    if audit.passed:
        return "The claim stands.", f"{shown} All {len(audit.checks)} checks passed."
    return "The claim fails.", f"{shown} Failed: {', '.join(audit.failures)}."


def allowed(check: Check) -> str:
    return f"{max(check.low, 0):.3f} to {check.high:.3f}"


def with_interval(found: Interval | None) -> str:
    return "cannot be measured" if found is None else str(found)


def membership_name(finding: MembershipFinding) -> str:
    return f"{finding.attack.capitalize()}, {'with' if finding.with_dp else 'without'} DP"


def inversion_outcome(finding: InversionFinding) -> str:
    if finding.error < EXACT:
        return "rebuilt exactly"
    outcome = "mostly rebuilt" if finding.error < RECOGNISABLE else "not rebuilt"
    return f"{outcome} (error {show(finding.error)})"
