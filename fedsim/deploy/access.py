"""Whom a client of the link trusts, and how the coordinator proves itself to it."""

import ssl
from dataclasses import dataclass, field

SECRET_HEADER = "fedsim-secret"


@dataclass(frozen=True)
class LinkAccess:
    """How a process on the coordinator's machine reaches the link."""

    address: str
    authority: str
    secret: str = field(repr=False)

    def headers(self) -> dict[str, str]:
        """The secret is never part of a URL, since httpx logs every one."""
        return {SECRET_HEADER: self.secret}


def trusting(authority: str) -> ssl.SSLContext:
    """Trusts the federation's own authority, and no other."""
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(cadata=authority)
    return trust
