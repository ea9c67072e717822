"""The office over HTTP, as an ASGI application."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fedsim.deploy.keys import node_verifying_key
from fedsim.deploy.mail.office import Office
from fedsim.deploy.mail.protocol import (
    CLOCK_SECONDS,
    KEY_HEADER,
    LARGEST_PIECE,
    PREFIX,
    PROOF_HEADER,
    Heartbeat,
    NodeCall,
    Presences,
    Wanted,
    clock_in,
)
from fedsim.deploy.packing import MAX_ENVELOPE, MAX_SITES, Packed, pack, unpack
from fedsim.errors import ProtocolError


class MailRoutes:
    """`node_keys` are as the sites' cards have them."""

    def __init__(self, office: Office, node_keys: Sequence[str]) -> None:
        self._office = office
        self._nodes = {key: (site, node_verifying_key(key)) for site, key in enumerate(node_keys)}

    async def serve(
        self, scope: dict[str, Any], receive: Any, send: Any, *, coordinator: bool
    ) -> None:
        await respond(send, *await self._response(scope, receive, coordinator=coordinator))

    async def _response(
        self, scope: dict[str, Any], receive: Any, *, coordinator: bool
    ) -> tuple[int, bytes]:
        route, headers = scope["path"].removeprefix(PREFIX), dict(scope["headers"])
        handle, most = self._manage, MAX_ENVELOPE
        if not coordinator:
            name, proof = (
                headers.get(each.encode(), b"").decode("latin-1")
                for each in (KEY_HEADER, PROOF_HEADER)
            )
            if name not in self._nodes:
                return 403, b""
            site, key = self._nodes[name]
            if (clock := clock_in(proof, key)) is not None:
                self._office.note_clock(site, clock)
            if clock is None or not abs(clock) < CLOCK_SECONDS:
                return 401, b""
            handle, most = partial(self._carry, site), 2 * LARGEST_PIECE
        if (body := await _body(receive, most=most)) is None:
            return 413, b""
        try:
            answer = await handle(route, body)
        except (ProtocolError, ValueError, IndexError):
            return 400, b""
        return 200, pack(answer) if answer else b""

    async def _carry(self, site: int, route: str, body: bytes) -> Packed:
        if route == "call":
            return await self._office.call(site, unpack(NodeCall, body))
        if route == "beat":
            self._office.hear(site, serving=unpack(Heartbeat, body).serving)
        elif route != "look":
            raise ValueError
        return self._office.presence(site)

    async def _manage(self, route: str, body: bytes) -> Packed | None:
        match route.split("/"):
            case ["send", site, name]:
                self._office.send(int(site), bytes.fromhex(name), body)
                return None
            case ["collect"]:
                return await self._office.collect(unpack(Wanted, body, longest=MAX_SITES))
            case ["look"]:
                return Presences(sites=tuple(map(self._office.presence, range(len(self._nodes)))))
        raise ValueError


async def respond(send: Any, status: int, body: bytes = b"") -> None:
    headers = [(b"content-length", b"%d" % len(body))]
    headers += [(b"connection", b"close")] * (status != 200)
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _body(receive: Any, *, most: int) -> bytes | None:
    """None if it is too long, or was cut short."""
    parts, size = [], 0
    while (event := await receive())["type"] == "http.request":
        parts.append(event["body"])
        if (size := size + len(event["body"])) > most:
            break
        if not event.get("more_body"):
            return b"".join(parts)
    return None
