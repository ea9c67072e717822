"""An audit in the terminal."""

from fedsim.report.terminal import plain_console, printable
from fedsim.workflows.audit.record import Audit
from fedsim.workflows.audit.report import wording


def show_audit(audit: Audit) -> None:
    lines = [
        (
            f"Check: {check.name}",
            f"{check.measured:.3f}, allowed {wording.allowed(check)}"
            + ("" if check.passed else "  FAILED"),
        )
        for check in audit.checks
    ]
    lines += [
        (wording.membership_name(each), f"AUC {wording.with_interval(each.auc)}")
        for each in audit.membership
    ]
    lines += [
        (f"Inversion, {each.update} update", wording.inversion_outcome(each))
        for each in audit.inversion
    ]
    if linkage := audit.linkage:
        unique = f"{linkage.unique_rows:,} of {linkage.rows:,} rows are unique"
        lines.append(("Linkage, if rows were pooled", f"{unique}; k is {linkage.k:,}"))
    console = plain_console()
    for name, finding in lines:
        console.print(f"{name:32}{finding}")
    for name, reason in audit.not_run.items():
        console.print(printable(f"Not run: {name}. {reason}"))
    console.print(f"\n{' '.join(wording.verdict(audit))}")
    if audit.folder:
        console.print(printable(f"Page: {audit.folder / 'audit.html'}"))
