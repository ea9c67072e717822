"""The long-lived process of a site. It opens no network port, only a Unix socket."""

import logging
import socket
from importlib import import_module
from typing import NoReturn

from fedsim.deploy.files import exclusively
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.site import Site
from fedsim.deploy.sockets import short_name
from fedsim.errors import InputError

logger = logging.getLogger(__name__)

RELAY_SECONDS = 60  # after which a relay that has stalled is cut off


def serve(folder: SiteFolder) -> NoReturn:
    """Answers one envelope at a time. It may be killed at any moment, and started again."""
    path = folder.node.socket
    with exclusively(folder.path, holder="Another `fedsim site serve`"):
        path.unlink(missing_ok=True)
        site = Site(folder)
        import_module("fedsim.clients.training.rounds")  # so that no round waits for torch
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                with short_name(path) as name:
                    listener.bind(name)
            except OSError as error:
                raise InputError(f"Cannot listen on {path}: {error}. Move node_folder.") from None
            try:
                path.chmod(0o660)
                listener.listen()
                logger.info("%s is listening on %s.", folder.settings.name, path)
                while True:
                    _answer(site, listener.accept()[0])
            finally:
                path.unlink(missing_ok=True)
                site.close()


def _answer(site: Site, connection: socket.socket) -> None:
    connection.settimeout(RELAY_SECONDS)
    try:
        with connection, connection.makefile("rb") as stream:
            if envelope := stream.read(site.largest_request + 1):
                while stream.read(1 << 20):  # or the node could not hear that it is too large
                    pass
                connection.sendall(site.handle(envelope))
    except OSError as error:
        logger.warning("The relay went away: %s", error)
