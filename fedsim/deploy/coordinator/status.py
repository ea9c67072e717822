"""Checks the coordinator's own set-up, and shows which sites are there. Nothing is spent."""

from collections.abc import Iterator
from importlib.metadata import version
from shlex import quote

from fedsim.deploy.coordinator.folder import LINK_KEY, LINK_SETTINGS, CoordinatorFolder
from fedsim.deploy.diagnoses import (
    Diagnosis,
    check_budget,
    check_certificate,
    check_clock,
    check_private,
)
from fedsim.deploy.envelopes import Reply, SiteRequest
from fedsim.deploy.keys import SIGNING_KEY
from fedsim.deploy.mail.client import LinkError
from fedsim.deploy.mail.protocol import Presence
from fedsim.errors import InputError

ANSWER_SECONDS = 20  # enough for Flower's own node, which starts a process to answer


def survey(folder: CoordinatorFolder) -> Iterator[Diagnosis]:
    path, federation = folder.path, folder.federation
    yield from check_private(path, path / SIGNING_KEY, path / LINK_KEY, path / LINK_SETTINGS)
    try:
        _ = folder.signing_key, folder.access
        yield check_certificate(folder.certificate)
    except InputError as error:
        yield Diagnosis("FAULT", "set-up", f"{error} Restore it, or prepare a new federation.")
        return
    try:
        with folder.transport(patience=0) as transport:
            present = transport.presence()
    except InputError as error:
        yield Diagnosis("FAULT", "link", str(error))
        return
    except LinkError:
        remedy = f"Run: fedsim deploy link {quote(str(path))}"
        yield Diagnosis("FAULT", "link", f"This federation's does not answer. {remedy}")
        return
    online = sum(each.serving for each in present)
    where = f"It listens on {folder.listen}, and sites call {federation.address}."
    yield Diagnosis("ok", "link", f"{where} {online} of {len(present)} are online.")
    replies: dict[int, Reply] | None = None
    try:
        with folder.sites(patience=0) as sites:
            asked = {s: SiteRequest(status=True) for s, each in enumerate(present) if each.serving}
            replies = sites.ask(asked, timeout=ANSWER_SECONDS)
    except InputError:
        yield Diagnosis("note", "run", "One is under way, so the sites are not asked for budgets.")
    for site, (name, presence) in enumerate(zip(federation.names, present, strict=True)):
        yield from _of_presence(name, presence)
        if replies is not None and presence.serving:
            yield from _of_reply(name, replies.get(site))


def _of_presence(name: str, presence: Presence) -> Iterator[Diagnosis]:
    if presence.serving:
        yield Diagnosis("ok", name, "Online" + ", on Flower's own node" * presence.stock + ".")
    elif presence.online:
        yield Diagnosis(
            "FAULT", name, "Its node is online, but `fedsim site serve` is not running."
        )
    else:
        remedy = "Its operator can find out why with `fedsim site doctor`."
        yield Diagnosis("FAULT", name, f"Its node is offline. {remedy}")
    if (clock := check_clock(presence.clock or 0, topic=name)).verdict != "ok":
        yield clock


def _of_reply(name: str, reply: Reply | None) -> Iterator[Diagnosis]:
    if reply is None or (status := reply.status) is None:
        why = reply.refusal if reply else "Its process is stuck, busy or stopped. Restart it."
        yield Diagnosis("FAULT", name, f"It gave no status. {why}")
        return
    yield check_budget(status.epsilon_left, status.delta_left, topic=name)
    if status.waiting:
        yield Diagnosis(
            "note", name, f"Runs that wait for its operator's approval: {status.waiting}."
        )
    if status.version != (own := version("fedsim-dp")):
        yield Diagnosis("FAULT", name, f"It runs fedsim {status.version}. Install {own} there.")
