"""Checks all that a site needs in order to take part. It spends and sends nothing of the rows."""

import stat
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from shlex import quote

from fedsim.deploy.diagnoses import (
    Diagnosis,
    check_budget,
    check_certificate,
    check_clock,
    check_private,
)
from fedsim.deploy.keys import SIGNING_KEY
from fedsim.deploy.mail.node import client_of
from fedsim.deploy.mail.protocol import CLOCK_SECONDS, Presence
from fedsim.deploy.packing import unpack
from fedsim.deploy.site.node_folder import NodeFolder
from fedsim.deploy.sockets import is_listening
from fedsim.errors import FedsimError


def examine(path: Path) -> Iterator[Diagnosis]:
    """A site's folder, or only what the node's user can see if it is the node's."""
    node = NodeFolder(path)
    try:
        if not node.key.exists():
            node = yield from _examine_site(path)
        yield from _examine_node(node)
    except PermissionError as error:
        remedy = "Run this as the site's user, or on the node's folder as one in its group."
        yield Diagnosis("FAULT", "permissions", f"Cannot open {error.filename}. {remedy}")
    except (FedsimError, OSError) as error:
        yield Diagnosis("FAULT", "set-up", str(error))


def _examine_site(path: Path) -> Generator[Diagnosis, None, NodeFolder]:
    from fedsim.deploy.site.approvals import Approvals
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.deploy.site.site import open_service  # which a node's user need not import

    folder = SiteFolder(path)
    node = folder.node
    yield from check_private(path, path / SIGNING_KEY)
    yield from _check_node_access(node, folder.table)
    left = folder.budget().remaining
    yield check_budget(left.epsilon, left.delta)
    if waiting := len(Approvals(folder.log()).waiting()):
        remedy = f"See `fedsim site status {quote(str(path))}`."
        yield Diagnosis("note", "approval", f"Runs that wait for you: {waiting}. {remedy}")
    federation = folder.federation()
    try:
        open_service(folder, federation)
        yield Diagnosis("ok", "table", "It fits the federation's terms.")
    except FedsimError as error:
        yield Diagnosis("FAULT", "table", str(error))
    return node


def _check_node_access(node: NodeFolder, table: Path | None) -> Iterator[Diagnosis]:
    """By the permission bits, for a user who has only the node folder's group."""
    found = node.path.stat()

    def allows(path: Path, bit: int) -> bool:
        each = path.stat()
        return bool(each.st_mode & (bit << 3 if each.st_gid == found.st_gid else bit))

    def fault(text: str, command: str, path: Path) -> Diagnosis:
        return Diagnosis("FAULT", "permissions", f"{text} Run: {command} {quote(str(path))}")

    if found.st_mode & stat.S_IRWXO:
        yield fault("Any user can reach the node's folder.", "chmod o=", node.path)
    if not found.st_mode & stat.S_IXGRP:
        text = "The node can run only as you, who can read the table. See --node-group."
        yield Diagnosis("note", "permissions", text)
        return
    if not found.st_mode & stat.S_ISGID:
        yield fault("The socket would not have the node's group.", "chmod g+s", node.path)
    for file in (node.key, node.authority, node.address_file, node.proxy_file):
        if file.exists() and not allows(file, stat.S_IROTH):
            remedy = f"chgrp {found.st_gid} {quote(str(file))} && chmod 640"
            yield fault("The node's user cannot read this file.", remedy, file)
    for parent in node.path.resolve().parents:
        if not allows(parent, stat.S_IXOTH):
            yield fault("The node's user cannot pass through this folder.", "chmod a+x", parent)
    is_readable = table and table.exists() and allows(table, stat.S_IROTH)
    if table and is_readable and all(allows(p, stat.S_IXOTH) for p in table.resolve().parents):
        yield fault("The node's user can read the table.", "chmod go=", table)


def _examine_node(node: NodeFolder) -> Iterator[Diagnosis]:
    with closing(client_of(node)) as client:
        if is_listening(node.socket):
            yield Diagnosis("ok", "site's process", "It is listening.")
        else:
            remedy = "Start `fedsim site serve`, and check that this user has the node's group."
            yield Diagnosis("FAULT", "site's process", f"It does not answer. {remedy}")
        yield check_certificate(node.authority)
        try:
            presence = unpack(Presence, client.post("look", timeout=10))
        except FedsimError as error:
            is_the_clock = abs(client.clock) >= CLOCK_SECONDS
            yield (
                check_clock(client.clock)
                if is_the_clock
                else Diagnosis("FAULT", "link", str(error))
            )
            return
        yield Diagnosis("ok", "link", f"{client.way} has the certificate, and knows this node.")
        yield check_clock(client.clock)
    if presence.online:
        yield Diagnosis("ok", "node", "It is online.")
    else:
        yield Diagnosis(
            "FAULT", "node", f"It is offline. Run: fedsim site node {quote(str(node.path))}"
        )
