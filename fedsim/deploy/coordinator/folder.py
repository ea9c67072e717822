"""The coordinator's folder: its keys, the SuperLink's, and the federation's public file."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedsim.deploy.address import LOOPBACK, Address, join_address, split_address
from fedsim.deploy.federation import FILE_NAME, Federation, SiteCard
from fedsim.deploy.files import check_unused, create_file, create_folder, read_json
from fedsim.deploy.flower.environment import QUIET
from fedsim.deploy.keys import (
    issue_certificates,
    load_signing_key,
    node_public_key,
    public_text,
    save_key,
)
from fedsim.deploy.terms import DataTerms
from fedsim.settings import Settings, parse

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
        if self.listen or host in (LOOPBACK, "::1", "localhost"):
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
        terms: DataTerms,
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
        create_file(path / "link.crt", certificate)
        create_file(path / "link.json", link.model_dump_json(indent=2).encode())
        create_file(folder.public_file, federation.model_dump_json(indent=2).encode(), mode=0o644)
        return folder

    @property
    def public_file(self) -> Path:
        return self.path / FILE_NAME

    @cached_property
    def federation(self) -> Federation:
        return read_json(Federation, self.public_file)

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return load_signing_key(self.path / "signing.key")

    @property
    def node_keys(self) -> list[bytes]:
        return [node_public_key(card.node_key) for card in self.federation.sites]

    @property
    def listen(self) -> str:
        return self._link.bound

    @property
    def control_address(self) -> str:
        """Holds a secret."""
        return f"{join_address(*self._link.local)}/{self._link.secret}"

    def serve_link(self) -> None:
        os.environ.update(QUIET)  # Flower reads these as it is imported
        from fedsim.deploy.flower.link import serve_link

        serve_link(
            listen=self.listen,
            certificate=self.path / "link.crt",
            key=self.path / "link.key",
            secret=self._link.secret,
            node_keys=self.node_keys,
        )

    @cached_property
    def _link(self) -> _Link:
        return read_json(_Link, self.path / "link.json")
