"""All that a site's SuperNode may see: its own key, the SuperLink's address, and the socket."""

from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from fedsim.deploy.address import check_proxy, split_address
from fedsim.deploy.files import read_bytes
from fedsim.deploy.keys import load_certificate
from fedsim.errors import InputError

GROUP_READS = 0o640


@dataclass(frozen=True)
class NodeFolder:
    """The site's user owns it, and the node's user needs only to be in its group."""

    path: Path

    @property
    def key(self) -> Path:
        return self.path / "node.key"

    @property
    def authority(self) -> Path:
        return self.path / "authority.crt"

    def authority_text(self) -> str:
        return load_certificate(self.authority).public_bytes(Encoding.PEM).decode()

    @property
    def address_file(self) -> Path:
        return self.path / "address"

    @property
    def proxy_file(self) -> Path:
        return self.path / "proxy"

    def proxy(self) -> str | None:
        text = self.proxy_file.exists() and _line_in(self.proxy_file)
        return check_proxy(text) if text else None

    @property
    def socket(self) -> Path:
        return self.path.absolute() / "site.sock"

    def address(self) -> str:
        if not self.key.exists():
            raise InputError(f"{self.path} is not a node's folder. `fedsim site init` makes one.")
        if not self.address_file.exists():
            raise InputError("The site has joined no federation. Run `fedsim site join` first.")
        try:
            split_address(address := _line_in(self.address_file))
        except ValueError as error:
            raise InputError(f"{self.address_file}: {error}") from None
        return address


def _line_in(path: Path) -> str:
    return read_bytes(path).decode(errors="replace").strip()
