"""Where a named set's files are, and fetching them from the publisher."""

import os
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError, MissingDataError

if TYPE_CHECKING:
    from fedsim.data.pool import Pool
    from fedsim.data.settings import DataSettings

FOLDER_VARIABLE = "FEDSIM_DATA"
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class File:
    """A file by its name in the set's folder. `inside` leads to it through zip archives.

    `checksum` is of the file itself, since publishers repack their archives. Without a `url`,
    the file has to be put there by hand.
    """

    name: str
    url: str | None = None
    checksum: str | None = None
    inside: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataSet:
    name: str
    summary: str
    credit: str
    read: Callable[[Sequence[Path], "DataSettings"], "Pool"]
    defaults: dict[str, Any] = field(default_factory=dict)  # for [data]
    folder: str = ""
    files: tuple[File, ...] = ()
    installed: Callable[[], Path] | None = None  # a folder in which a package puts the files
    by_hand: str = ""

    def find(self) -> list[Path] | None:
        """The files in the first place that has them all."""
        folders = [root / self.folder for root in data_folders()] if self.folder else []
        for folder in [*folders, *([self.installed()] if self.installed else [])]:
            paths = [folder / file.name for file in self.files]
            if all(path.is_file() for path in paths):
                return paths
        return None

    def load(self, data: "DataSettings") -> "Pool":
        """The rows, read with settings from `with_defaults`. Never downloads."""
        paths = self.find()
        if paths is None:
            raise MissingDataError(
                f"The data set {self.name!r} is not on this machine. Run `fedsim data "
                f"{self.name}`, or set {FOLDER_VARIABLE} to a folder that holds {self.folder}/."
            )
        return self.read(paths, data)

    def with_defaults(self, data: "DataSettings", *, partitioned: bool) -> "DataSettings":
        """The scenario's own settings on top of the set's."""
        own = data.model_dump(exclude_defaults=True)
        columns = self.defaults.get("columns", {}) | own.get("columns", {})
        merged = self.defaults | own | {"columns": columns}
        if data.task in ("classification", "regression"):
            merged |= {"event": None, "horizon": None}
        if partitioned:
            merged["site_column"] = None
        merged["ignore"] = (
            *(
                name
                for name in self.defaults.get("ignore", ())
                if name not in (data.features or ())
            ),
            *data.ignore,
        )
        return type(data).model_validate(merged)

    def fetch(self, root: Path | None = None) -> Path:
        """Downloads the files into the set's folder. One that fails its checksum is not kept."""
        folder = (root or data_folders()[0]) / self.folder
        if any(file.url is None for file in self.files):
            raise InputError(
                f"{self.name} cannot be downloaded. {self.by_hand} Put it in {folder}."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                for file in self.files:
                    _download(file, Path(scratch)).replace(folder / file.name)
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot fetch {self.name} into {folder}: {error}") from None
        return folder


def data_folders() -> list[Path]:
    """FEDSIM_DATA if it is set, then the user's cache."""
    import platformdirs

    stated = os.environ.get(FOLDER_VARIABLE)
    return [*([Path(stated)] if stated else []), platformdirs.user_cache_path("fedsim") / "data"]


def _download(file: File, scratch: Path) -> Path:
    import pooch

    assert file.url is not None and file.checksum is not None
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    path = Path(pooch.retrieve(file.url, None, path=scratch, downloader=downloader))
    for member in file.inside:
        with zipfile.ZipFile(path) as archive:
            path = Path(archive.extract(member, scratch))
    algorithm, _, expected = file.checksum.partition(":")
    if (found := pooch.file_hash(str(path), algorithm)) != expected:
        raise InputError(
            f"{file.name} from {file.url} has the {algorithm} checksum {found}, not {expected}. "
            "It was not kept. Try again; if it recurs, the publisher has changed the file."
        )
    return path
