"""The one public file that all parties hold: who takes part, with which keys, on which columns."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from fedsim.deploy.address import Address
from fedsim.deploy.keys import node_public_key, verifying_key
from fedsim.deploy.packing import MAX_SITES
from fedsim.deploy.terms import DataTerms, PartyAgreement
from fedsim.errors import InputError
from fedsim.settings import Settings

FILE_NAME = "federation.json"


def _key_read_by(read: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        read(text)
        return " ".join(text.split()[:2])  # without a comment, so that equal keys are equal texts

    return AfterValidator(check)


def _printable(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("a site's name must be printable text, with no space at either end.")
    return name


def _certificate(text: str) -> str:
    x509.load_pem_x509_certificate(text.encode("ascii"))
    return text


def _kind_of_terms(terms: object) -> str:
    has_kind = "kind" in terms if isinstance(terms, dict) else isinstance(terms, PartyAgreement)
    return "[parties]" if has_kind else "[columns]"


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
SigningKey = Annotated[str, _key_read_by(verifying_key)]


class SiteCard(Settings):
    """A site's name and public keys."""

    format: Literal[1] = 1
    name: Name
    signing_key: SigningKey
    node_key: Annotated[str, _key_read_by(node_public_key)]


class Federation(Settings):
    """A site's place in `sites` is its number in every plan and message."""

    format: Literal[1] = 1
    address: Address
    authority: Annotated[str, AfterValidator(_certificate)]
    coordinator_key: SigningKey
    sites: tuple[SiteCard, ...] = Field(min_length=1, max_length=MAX_SITES)
    terms: Annotated[
        Annotated[DataTerms, Tag("[columns]")] | Annotated[PartyAgreement, Tag("[parties]")],
        Discriminator(_kind_of_terms),
    ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("name", "signing_key", "node_key"):
            if len({getattr(card, key) for card in self.sites}) < len(self.sites):
                raise ValueError(f"two sites have the same {key}. Give each card once.")
        held_out = self.terms.data.test_sites if isinstance(self.terms, DataTerms) else ()
        for name in set(held_out) - set(self.names):
            raise ValueError(f"data.test_sites names {name!r}, but no site's card does.")
        return self

    @property
    def table_terms(self) -> DataTerms:
        """Raises InputError unless the sites hold the same columns."""
        if isinstance(self.terms, PartyAgreement):
            raise InputError(
                f"This federation is for {self.terms.kind} learning, and its sites hold different "
                "columns. Prepare another for this scenario."
            )
        return self.terms

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(card.name for card in self.sites)

    @cached_property
    def roster(self) -> dict[int, Ed25519PublicKey]:
        return {site: verifying_key(card.signing_key) for site, card in enumerate(self.sites)}

    @cached_property
    def fingerprint(self) -> str:
        """Short enough to read out on a call, and too long to make two files that share it."""
        digest = hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()
        return "-".join(digest[start : start + 8] for start in range(0, 48, 8))
