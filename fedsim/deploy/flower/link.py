"""Flower's SuperLink, with TLS and node authentication, behind a gate.

On its own the SuperLink serves its Control API to anyone who can reach the nodes' port, and so lets
them register nodes and run code. The gate admits only the roster's nodes and the coordinator, and
no process is ever started for a bundle. It also serves the mail, on the same port.
"""

import asyncio
import base64
import hmac
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvicorn
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    ISOLATION_MODE_PROCESS,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    TRANSPORT_TYPE_GRPC_RERE,
)
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLWR_IN_MEMORY_DB_NAME, NodeStatus
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig
from flwr.superlink.main import create_app

from fedsim.deploy.access import SECRET_HEADER, LinkAccess
from fedsim.deploy.address import split_address
from fedsim.deploy.flower.bridge import Bridge
from fedsim.deploy.keys import node_public_key
from fedsim.deploy.mail.office import Letter, Office
from fedsim.deploy.mail.protocol import PREFIX, NodeCall
from fedsim.deploy.mail.routes import MailRoutes, respond
from fedsim.errors import InputError

MAX_BODY = 1 << 24  # above a bundle's 10 MiB and Flower's 5 MiB chunks


class Gate:
    """An ASGI wrapper. The coordinator's requests have the `secret`, which only TLS ever carries.

    A node only names its key here. Flower then checks that it holds that key.
    """

    def __init__(
        self, app: Any, mail: MailRoutes, *, secret: str, node_keys: Sequence[bytes]
    ) -> None:
        self._app, self._mail, self._secret = app, mail, secret.encode()
        self._node_keys = set(map(base64.b64encode, node_keys))

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        given = dict(scope["headers"]).get(SECRET_HEADER.encode(), b"")
        coordinator = bool(given) and hmac.compare_digest(given, self._secret)
        if scope["path"].startswith(PREFIX):
            await self._mail.serve(scope, receive, send, coordinator=coordinator)
        elif status := self._refusal(scope, coordinator=coordinator):
            await respond(send, status)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: dict[str, Any], *, coordinator: bool) -> int:
        path, headers = scope["raw_path"], dict(scope["headers"])
        if not coordinator and not (
            path.startswith(b"/v1/fleet/")
            and path.removeprefix(b"/v1/fleet/").replace(b"-", b"").isalpha()
            and headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER.lower().encode()) in self._node_keys
        ):
            return 403
        too_long = int(headers.get(b"content-length", 0)) > MAX_BODY
        return 413 if too_long or b"transfer-encoding" in headers else 0


def serve_link(
    *, listen: str, access: LinkAccess, certificate: Path, key: Path, node_keys: Sequence[str]
) -> None:
    """Runs until it is signalled. `node_keys` are the cards'."""
    host, port = split_address(listen)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {listen}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app, office = create_app(_configuration(host, port), SuperLinkLifespan), Office(len(node_keys))
    state, keys = app.state.linkstate_factory.state(), [*map(node_public_key, node_keys)]
    sites = {
        state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, each, HEARTBEAT_DEFAULT_INTERVAL): site
        for site, each in enumerate(keys)
    }
    settings = uvicorn.Config(
        Gate(app, MailRoutes(office, node_keys), secret=access.secret, node_keys=keys),
        interface="asgi3",
        ws="none",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        access_log=False,
        log_level="warning",
        timeout_keep_alive=60,
        timeout_graceful_shutdown=2,
    )

    def stock_letters() -> dict[int, Letter]:
        online = [sites[each.node_id] for each in state.get_node_info(statuses=[NodeStatus.ONLINE])]
        # One that was killed counts as online for a minute, and may have been replaced.
        stock = [s for s in online if office.presence(s).stock or not office.presence(s).online]
        for site in stock:
            office.hear(site, serving=True, stock=True)
        return {site: letter for site in stock if (letter := office.open_letter(site))}

    async def serve() -> None:
        loop = asyncio.get_running_loop()

        def answer(site: int, letter: Letter, reply: bytes) -> None:
            whole = NodeCall(letter=letter.name, most=1, reply=b"-", size=len(reply), piece=reply)
            loop.call_soon_threadsafe(office.take, site, whole)

        bridge = Bridge(keys, stock_letters, answer)
        threading.Thread(target=bridge.run, args=(access,), daemon=True).start()
        await uvicorn.Server(settings).serve([listener])

    asyncio.run(serve())


def _configuration(host: str, port: int) -> SuperLinkLifespanConfig:
    return SuperLinkLifespanConfig(
        host=host,
        port=port,
        enable_supernode_auth=True,
        isolation=ISOLATION_MODE_PROCESS,
        runtime_dependency_install=False,
        database=FLWR_IN_MEMORY_DB_NAME,
        authn_plugin=NoOpControlAuthnPlugin(),
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        insecure=False,
        simulation=False,
        enable_event_log=False,
        control_address="",
        fleet_api_address=None,
        health_server_address=None,
        certificates=None,
        ssl_ca_certfile=None,
        ssl_certfile=None,
        ssl_keyfile=None,
        superexec_auth_secret=None,
        event_log_plugin=None,
        fleet_event_log_plugin=None,
        artifact_provider=None,
    )
