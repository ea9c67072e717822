"""What a site's operator is shown: before joining a federation, and of what has been spent."""

from contextlib import closing

from fedsim.clients.messages import ROW_SUM, SCALES, SCORE, TRAIN
from fedsim.deploy.envelopes import plain
from fedsim.deploy.federation import Federation
from fedsim.deploy.site.data import SiteData
from fedsim.deploy.site.folder import SiteFolder


def review(folder: SiteFolder, federation: Federation) -> str:
    """Raises InputError if the site is not on the roster, or its table does not fit the terms."""
    policy, terms, layout = folder.settings.policy, federation.terms, federation.terms.layout
    site, key = folder.place_in(federation), folder.signing_key().private_bytes_raw()
    site_data = SiteData.read(folder.table, federation, site=site, policy=policy, key=key)
    facts = {
        "SuperLink": federation.address,
        "Sites": ", ".join(federation.names),
        "Target": layout.target and f"{layout.target} ({', '.join(layout.classes) or 'a number'})",
        "Event": layout.event,
        "Adds nothing if the target is": layout.target
        and ", ".join(["missing", *map(str, layout.declaration(layout.target).missing)]),
        "Columns": ", ".join(layout.columns) or layout.array,
        "Examples from": terms.data.factory,
        "Sheet": terms.data.sheet,
        "Persons by": terms.data.person_column,
        "Scores groups by": terms.data.group_column,
        "Holds out": layout.test_after,
        "Public counts": f"{max(site_data.counts):,} in all"
        if layout.test_after
        else "{:,} to train on and {:,} held out".format(*site_data.counts),
        "Fingerprint": federation.fingerprint,
    }
    lines = [f"{label}: {value}" for label, value in facts.items() if value]
    return "\n".join(map(plain, [*(f"Note: {note}" for note in site_data.notes), *lines]))


def releases(folder: SiteFolder) -> dict[str, dict[str, int]]:
    """How many releases of each purpose each run's ledger holds, oldest run first."""
    counts = {}
    for path in folder.ledgers():
        with closing(folder.journal(path)) as journal:
            counts[path.parent.name] = journal.by_purpose()
    return counts


def spending(folder: SiteFolder) -> str:
    nouns = {SCALES: "column scales", ROW_SUM: "calibration sums", TRAIN: "updates"}
    nouns |= {SCORE: "held-out scores"}
    lines = [
        f"Run {run[:8]} released "
        + ", ".join(f"{noun}: {counts.get(purpose, 0)}" for purpose, noun in nouns.items())
        + f", other sums: {sum(count for each, count in counts.items() if each not in nouns)}"
        for run, counts in releases(folder).items()
    ]
    return "\n".join([folder.budget().report(), *lines])
