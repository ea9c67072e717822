"""Long-lived keys, in OpenSSH's formats, and the SuperLink's TLS certificates."""

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedsim.deploy.files import OWNER_ONLY, create_file, read_bytes
from fedsim.errors import InputError

SIGNING_KEY = "signing.key"  # in a site's folder, and in the coordinator's
CERTIFICATE_YEARS = 5
_OTHER_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)

PrivateKey = Ed25519PrivateKey | ec.EllipticCurvePrivateKey


def new_node_key() -> ec.EllipticCurvePrivateKey:
    """Flower authenticates a SuperNode by a key on a NIST curve."""
    return ec.generate_private_key(ec.SECP384R1())


def save_key(path: Path, key: PrivateKey, *, mode: int = OWNER_ONLY) -> None:
    data = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    create_file(path, data, mode=mode)


def load_signing_key(path: Path) -> Ed25519PrivateKey:
    return cast(Ed25519PrivateKey, _load(path, Ed25519PrivateKey))


def load_node_key(path: Path) -> ec.EllipticCurvePrivateKey:
    return cast(ec.EllipticCurvePrivateKey, _load(path, ec.EllipticCurvePrivateKey))


def load_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(read_bytes(path))
    except ValueError:
        raise InputError(f"{path} is not the certificate that fedsim made.") from None


def public_text(key: PrivateKey) -> str:
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def verifying_key(text: str) -> Ed25519PublicKey:
    """Raises ValueError unless the text is a signing key's public half."""
    return cast(Ed25519PublicKey, _parse(text, Ed25519PublicKey))


def node_verifying_key(text: str) -> ec.EllipticCurvePublicKey:
    """Raises ValueError unless the text is a node key's public half."""
    return cast(ec.EllipticCurvePublicKey, _parse(text, ec.EllipticCurvePublicKey))


def node_public_key(text: str) -> bytes:
    """As Flower spells it."""
    return node_verifying_key(text).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def issue_certificates(hosts: Iterable[str]) -> tuple[bytes, bytes, bytes]:
    """An authority's certificate, then the certificate and key of a server with these names.

    The authority's own key is thrown away, so it can never vouch for another server.
    """
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.now(UTC)

    def start(name: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN=fedsim {name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=fedsim authority"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=365 * CERTIFICATE_YEARS))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, critical=False)
        )

    only_signs_certificates = x509.KeyUsage(key_cert_sign=True, **dict.fromkeys(_OTHER_USES, False))
    authority = (
        start("authority", authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_signs_certificates, critical=True)
    )
    server = (
        start("SuperLink", server_key)
        .add_extension(x509.SubjectAlternativeName(map(_name_of, dict.fromkeys(hosts))), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
    )
    return (
        authority.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM),
        server.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _load(path: Path, kind: type) -> object:
    data = read_bytes(path)
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_ssh_private_key(data, password=None), kind):
            return key
    raise InputError(f"{path} is not the private key that fedsim made.")


def _parse(text: str, kind: type) -> object:
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := load_ssh_public_key(text.encode()), kind):
            return key
    raise ValueError("this is not a public key of the kind that fedsim makes.")
