"""What a site's operator is shown: before joining a federation, and of what has been spent."""

from collections import Counter
from textwrap import indent

from fedsim.clients.messages import ROW_SUM, SCALES, SCORE, TRAIN
from fedsim.deploy.federation import Federation
from fedsim.deploy.packing import plain
from fedsim.deploy.site.approvals import CODE_LENGTH, Approvals
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.log import LogEntry

_NOUNS = {
    SCALES: "column scales",
    ROW_SUM: "calibration sums",
    TRAIN: "updates",
    SCORE: "held-out scores",
    "train.fit": "fits of its part",
    "query.level": "requests for scores",
}


def review(folder: SiteFolder, federation: Federation) -> str:
    """Raises InputError if the site is not on the roster, or its table does not fit the terms."""
    from fedsim.deploy.site.site import open_service  # torch is slow to import
    from fedsim.deploy.site.wording import as_lines

    facts = {
        "SuperLink": federation.address,
        "Sites": ", ".join(federation.names),
        **open_service(folder, federation).facts(),
        "Fingerprint": federation.fingerprint,
    }
    return as_lines(facts)


def spending(folder: SiteFolder) -> str:
    lines = []
    for run, counts in folder.releases().items():
        named = Counter[str]()
        for purpose, count in counts.items():
            named[_NOUNS.get(purpose, "other sums")] += count
        listed = ", ".join(f"{noun}: {count}" for noun, count in named.items())
        lines.append(f"Run {run[:8]} released {listed or 'nothing'}")
    waiting = (f"\n{proposed(folder, each)}" for each in Approvals(folder.log()).waiting())
    return "\n".join([folder.budget().report(), *lines, *waiting])


def proposed(folder: SiteFolder, proposal: LogEntry) -> str:
    text = f"{proposal.what}\nLeft in the budget now: {folder.budget().remaining}"
    return f"{proposal.plan[:CODE_LENGTH]}, proposed at {proposal.time}\n{indent(text, '  ')}"


def logged(entry: LogEntry) -> str:
    first, *rest = map(plain, entry.what.splitlines() or [""])
    run = f"run {entry.run[:8]}" if entry.run else ""
    sent = f"({entry.size:,} bytes, SHA-256 {entry.sha256[:16]})" if entry.size else ""
    parts = (entry.time, run, entry.happening, entry.plan[:CODE_LENGTH], first, sent)
    return "\n    ".join([" ".join(filter(None, parts)), *rest])
