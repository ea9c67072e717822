"""The coordinator's folder: its keys, the SuperLink's, and the federation's public file."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field

from fedsim.deploy.access import LinkAccess
from fedsim.deploy.address import LOCAL_HOSTS, LOOPBACK, Address, join_address, split_address
from fedsim.deploy.federation import FILE_NAME, Federation, SiteCard
from fedsim.deploy.files import check_unused, create_file, create_folder, exclusively, read_json
from fedsim.deploy.flower.environment import QUIET
from fedsim.deploy.keys import (
    SIGNING_KEY,
    issue_certificates,
    load_signing_key,
    public_text,
    save_key,
)
from fedsim.deploy.mail.client import LinkClient
from fedsim.deploy.mail.transport import LinkTransport
from fedsim.deploy.systemd import write_unit
from fedsim.deploy.terms import DataTerms, PartyAgreement
from fedsim.settings import Settings, parse

if TYPE_CHECKING:
    from fedsim.deploy.coordinator.sites import MessageTransport, RemoteSites

LINK_KEY, LINK_SETTINGS = "link.key", "link.json"

_EVERYWHERE = {"0.0.0.0": LOOPBACK, "::": "::1"}


class _Link(Settings):
    format: Literal[1] = 1
    address: Address
    listen: Address | None = None
    secret: str = Field(repr=False)

    @property
    def bound(self) -> str:
        """By default every interface, unless the sites reach it on loopback."""
        host, port = split_address(self.address)
        if self.listen or host in LOCAL_HOSTS:
            return self.listen or self.address
        return join_address("::" if ":" in host else "0.0.0.0", port)

    @property
    def local(self) -> tuple[str, int]:
        """Where a process on the same machine reaches it."""
        host, port = split_address(self.bound)
        return _EVERYWHERE.get(host, host), port


@dataclass(frozen=True)
class CoordinatorFolder:
    path: Path

    @classmethod
    def create(
        cls,
        path: Path,
        terms: DataTerms | PartyAgreement,
        cards: Sequence[SiteCard],
        *,
        address: str,
        listen: str | None = None,
    ) -> Self:
        check_unused(path)
        given = {"address": address, "listen": listen, "secret": secrets.token_hex(32)}
        link = parse(_Link, given, source="The SuperLink")
        hosts = (split_address(link.address)[0], link.local[0])
        authority, certificate, tls_key = issue_certificates(hosts)
        key = Ed25519PrivateKey.generate()
        public = {"authority": authority.decode(), "coordinator_key": public_text(key)}
        federation = parse(
            Federation,
            {"address": address, "sites": cards, "terms": terms, **public},
            source="The federation",
        )
        folder = cls(path)
        create_folder(path, mode=0o700)
        save_key(path / SIGNING_KEY, key)
        create_file(path / LINK_KEY, tls_key)
        create_file(folder.certificate, certificate)
        create_file(path / LINK_SETTINGS, link.model_dump_json(indent=2).encode())
        create_file(folder.public_file, federation.model_dump_json(indent=2).encode(), mode=0o644)
        return folder

    @property
    def public_file(self) -> Path:
        return self.path / FILE_NAME

    @property
    def certificate(self) -> Path:
        return self.path / "link.crt"

    @cached_property
    def federation(self) -> Federation:
        return read_json(Federation, self.public_file)

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return load_signing_key(self.path / SIGNING_KEY)

    @property
    def listen(self) -> str:
        return self._link.bound

    @property
    def access(self) -> LinkAccess:
        link = self._link
        return LinkAccess(join_address(*link.local), self.federation.authority, link.secret)

    def write_unit(self) -> Path:
        """systemd's unit for the link, as this user."""
        command = ["deploy", "link", self.path.resolve()]
        return write_unit(self.path, "link", command, {"User": str(os.getuid())})

    def serve_link(self) -> None:
        os.environ.update(QUIET)  # Flower reads these as it is imported
        from fedsim.deploy.flower.link import serve_link

        serve_link(
            listen=self.listen,
            access=self.access,
            certificate=self.certificate,
            key=self.path / LINK_KEY,
            node_keys=[card.node_key for card in self.federation.sites],
        )

    @contextmanager
    def transport(self, *, patience: float) -> Iterator[LinkTransport]:
        own = self.access
        with closing(LinkClient(own.address, own.authority, headers=own.headers)) as client:
            yield LinkTransport(client, self.federation.names, patience=patience)

    @contextmanager
    def sites(
        self, *, patience: float, transport: "MessageTransport | None" = None
    ) -> Iterator["RemoteSites"]:
        """For one caller at a time, since the link holds one letter for each site."""
        from fedsim.deploy.coordinator.sites import RemoteSites  # it imports Flower

        with ExitStack() as stack:
            stack.enter_context(exclusively(self.path, holder="Another `fedsim deploy run`"))
            if transport is None:
                transport = link = stack.enter_context(self.transport(patience=patience))
                stack.callback(link.withdraw)
            yield RemoteSites(self.federation, self.signing_key, transport, patience=patience)

    @cached_property
    def _link(self) -> _Link:
        return read_json(_Link, self.path / LINK_SETTINGS)
