"""The folders of a whole vertical deployment, made on this machine."""

from pathlib import Path

from fedsim.deploy.address import LOOPBACK, free_port
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.site.folder import SiteFolder
from fedsim.errors import InputError
from fedsim.vertical.checks import check_columns, check_deployable
from fedsim.vertical.study import SECTION, StudyFile
from fedsim.vertical.tables import party_files, read_parties
from fedsim.workflows.deployment_rehearsal import MOST_SITES, Cast
from fedsim.workflows.vertical.deployment import agreement_of


def vertical_cast(study: StudyFile, folder: Path, *, runs: int = 1) -> Cast[StudyFile]:
    """Each party but the label holder is a site, whose policy and budget allow just these runs."""
    if len(study.tables) > MOST_SITES + 1:
        raise InputError(f"A rehearsal starts at most {MOST_SITES} sites. Name fewer tables.")
    check_deployable(study.whole)
    files = party_files(study.tables, study.reading, study.party_reading)
    parties, holder = read_parties(
        files, study.data, key=study.key, label_holder=study.label_holder
    )
    for name, party in parties.items():  # a site's process would only log its errors
        check_columns(name, party, is_holder=name == holder)
    terms, names = study.whole.at_each_of(len(files)), [each for each in files if each != holder]
    sites = [
        SiteFolder.create(
            folder / f"site{site}",
            name=name,
            table=study.tables[name],
            epsilon=(runs + 0.01) * terms.cap,
            delta=min(0.99, (runs + 0.01) * terms.delta),
            policy={
                "computations": [SECTION],
                "column_names": files[name].reading.names,
                "max_run_delta": terms.delta,
            },
        )
        for site, name in enumerate(names)
    ]
    coordinator = CoordinatorFolder.create(
        folder / "coordinator",
        agreement_of(study, names),
        [site.card for site in sites],
        address=f"{LOOPBACK}:{free_port()}",
    )
    for site in sites:
        site.join(coordinator.federation)
    return Cast(study, coordinator, tuple(sites))
