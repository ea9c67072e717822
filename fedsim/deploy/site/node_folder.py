"""All that a site's SuperNode may see: its own key, the SuperLink's address, and the socket."""

from dataclasses import dataclass
from pathlib import Path

from fedsim.deploy.files import read_bytes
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

    @property
    def address_file(self) -> Path:
        return self.path / "address"

    @property
    def proxy_file(self) -> Path:
        return self.path / "proxy"

    def proxy(self) -> str | None:
        return read_bytes(self.proxy_file).decode().strip() if self.proxy_file.exists() else None

    @property
    def socket(self) -> Path:
        return self.path.absolute() / "site.sock"

    def address(self) -> str:
        if not self.key.exists():
            raise InputError(f"{self.path} is not a node's folder. `fedsim site init` makes one.")
        if not self.address_file.exists():
            raise InputError("The site has joined no federation. Run `fedsim site join` first.")
        return read_bytes(self.address_file).decode().strip()
