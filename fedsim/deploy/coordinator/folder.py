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

from fedsim.deploy.address import LOCAL_HOSTS, LOOPBACK, Address, join_address, split_address
from fedsim.deploy.federation import FILE_NAME, Federation, SiteCard
from fedsim.deploy.files import check_unused, create_file, create_folder, exclusively, read_json
from fedsim.deploy.flower.environment import QUIET
from fedsim.deploy.keys import (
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

_EVERYWHERE = {"0.0.0.0": LOOPBACK, "::": "::1"}


class _Link(Settings):
    format: Literal[1] = 1
    address: Address
    listen: Address | None = None
    secret: str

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
        save_key(path / "signing.key", key)
        create_file(path / "link.key", tls_key)
        create_file(folder.certificate, certificate)
        create_file(path / "link.json", link.model_dump_json(indent=2).encode())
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
        return load_signing_key(self.path / "signing.key")

    @property
    def listen(self) -> str:
        return self._link.bound

    @property
    def control_address(self) -> str:
        """Holds a secret."""
        return f"{join_address(*self._link.local)}/{self._link.secret}"

    def write_unit(self) -> Path:
        """systemd's unit for the link, as this user."""
        command = ["deploy", "link", self.path.resolve()]
        return write_unit(self.path, "link", command, {"User": str(os.getuid())})

    def serve_link(self) -> None:
        os.environ.update(QUIET)  # Flower reads these as it is imported
        from fedsim.deploy.flower.link import serve_link

        serve_link(
            listen=self.listen,
            local=join_address(*self._link.local),
            authority=self.federation.authority,
            certificate=self.certificate,
            key=self.path / "link.key",
            secret=self._link.secret,
            node_keys=[card.node_key for card in self.federation.sites],
        )

    @contextmanager
    def transport(self, *, patience: float) -> Iterator[LinkTransport]:
        address, path = join_address(*self._link.local), f"/{self._link.secret}"
        with closing(LinkClient(address, self.federation.authority, path=path)) as client:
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
        return read_json(_Link, self.path / "link.json")
