"""A site's own folder: its settings and policy, its signing key, its budget and its ledgers."""

import grp
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any, Literal, Self

import tomli_w
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field

from fedsim.clients.journal import Journal
from fedsim.deploy.address import check_proxy
from fedsim.deploy.federation import FILE_NAME, Federation, Name, SiteCard
from fedsim.deploy.files import check_unused, create_file, create_folder, exclusively, read_json
from fedsim.deploy.keys import SIGNING_KEY, load_signing_key, new_node_key, public_text, save_key
from fedsim.deploy.site.log import LogEntry, SiteLog
from fedsim.deploy.site.node_folder import GROUP_READS, NodeFolder
from fedsim.deploy.site.policy import BUILT_IN, Policy
from fedsim.deploy.systemd import literal, quoted, write_unit
from fedsim.dp.budget import Budget
from fedsim.durable import write_atomically
from fedsim.errors import InputError
from fedsim.federation.folder import LEDGER
from fedsim.settings import Settings, parse, read_toml

DEFAULT_DELTA = 1e-4  # ten runs at the usual 1e-5
USUAL_BUDGET = Path("budget.sqlite")
TALLIES = ".tallies"  # apart from the runs, so that restoring a run's folder does not restore them


class SiteSettings(Settings):
    """`site.toml`. Paths are relative to it."""

    format: Literal[1] = 1
    name: Name = Field(description="The site's name, which is public.")
    table: Path | None = Field(
        default=None,
        description="Its rows: a table, or an .npz of `features` and `targets`. A federation with "
        "a data.factory needs none.",
    )
    budget: Path = Field(
        default=USUAL_BUDGET, description="The cap over all runs; see `fedsim budget`."
    )
    node_folder: Path = Field(description="What the SuperNode may read.")
    device: str = Field(default="cpu", description='Where it trains: "cpu" or "cuda".')
    policy: Policy = Field(default_factory=Policy)


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @classmethod
    def create(
        cls,
        path: Path,
        *,
        name: str,
        table: Path | None,
        epsilon: float,
        delta: float = DEFAULT_DELTA,
        policy: Mapping[str, Any] | None = None,
        node_folder: Path | None = None,
        node_group: str | None = None,
        proxy: str | None = None,
    ) -> Self:
        """Makes the keys here, so that no private one ever travels."""
        path = path.resolve()
        node = NodeFolder((node_folder or path.with_name(f"{path.name}-node")).resolve())
        given = {"name": name, "table": table and table.absolute(), "node_folder": node.path}
        policy = {"computations": BUILT_IN, **(policy or {})}
        settings = parse(SiteSettings, {**given, "policy": policy}, source="The site")
        if table is None and not settings.policy.code:
            raise InputError(
                "Give the site's --table, or list a data factory in its policy's code."
            )
        if table and not table.is_file():
            raise InputError(f"There is no file {table}.")
        if node.path.is_relative_to(path) or path.is_relative_to(node.path):
            raise InputError(
                "Keep the node's folder apart from the site's, which it must not read."
            )
        Budget(epsilon, delta)  # refuses bad terms before anything is written
        check_unused(path, node.path)
        group, proxy = _group_id(node_group), proxy and check_proxy(proxy)
        # New files inherit the group. With none named, the user's own may hold other people.
        create_folder(node.path, mode=0o700)
        if group is not None:
            os.chown(node.path, -1, group)
            node.path.chmod(0o2750)
        if proxy:
            create_file(node.proxy_file, proxy.encode(), mode=GROUP_READS)
        create_folder(path, mode=0o700)
        signing_key, node_key = Ed25519PrivateKey.generate(), new_node_key()
        save_key(path / SIGNING_KEY, signing_key)
        save_key(node.key, node_key, mode=GROUP_READS)
        Budget(epsilon, delta, path=path / settings.budget, unit=settings.policy.unit)
        create_file(path / "site.toml", _commented(settings).encode())
        folder = cls(path)
        card = SiteCard(
            name=name, signing_key=public_text(signing_key), node_key=public_text(node_key)
        )
        create_file(folder.card_file, card.model_dump_json(indent=2).encode(), mode=0o644)
        return folder

    @cached_property
    def settings(self) -> SiteSettings:
        file = self.path / "site.toml"
        return parse(SiteSettings, read_toml(file), source=str(file))

    @property
    def card_file(self) -> Path:
        return self.path / "card.json"

    @property
    def card(self) -> SiteCard:
        return read_json(SiteCard, self.card_file)

    @property
    def table(self) -> Path | None:
        return self.settings.table and self.path / self.settings.table

    @property
    def node(self) -> NodeFolder:
        return NodeFolder(self.path / self.settings.node_folder)

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    def signing_key(self) -> Ed25519PrivateKey:
        return load_signing_key(self.path / SIGNING_KEY)

    def budget(self) -> Budget:
        """Never made anew: a site that has lost its budget, or charges from it, does not start."""
        budget = Budget.open(self.path / self.settings.budget)
        if budget.rule != "basic":
            raise InputError(f"{budget.path} has the {budget.rule} rule, and a site needs basic.")
        statement = budget.statement()
        if statement.neighbours == "add_remove" and not statement.may_weaken:
            raise InputError(
                f"{budget.path} protects adding or removing a unit, but a site reveals how many it "
                "has. Name another in site.toml, made with `--neighbours blank`."
            )
        unit, protected = self.settings.policy.unit, statement.unit
        if protected not in (None, unit):
            raise InputError(
                f"The policy protects each {unit}, but {budget.path} each {protected}. Name "
                "another budget in site.toml."
            )
        for path in self.ledgers():
            try:
                journal = self.journal(path)
            except InputError:  # that run is refused, and the budget has its whole cost
                continue
            with closing(journal):
                journal.check_charge(budget, usual=self.settings.budget == USUAL_BUDGET)
        return budget

    def log(self) -> SiteLog:
        _ = self.settings  # so that none is made in a folder that is not a site's
        return SiteLog(self.path / "log.sqlite", self._unlogged)

    def _unlogged(self) -> Iterator[LogEntry]:
        """What the ledgers hold from before the site had a log."""
        for run, counts in self.releases(readable_only=True).items():
            for purpose, count in counts.items():
                what = f"{count} noised answers to {purpose}, before this log began"
                yield LogEntry.now("sent", what, run=run)

    def releases(self, *, readable_only: bool = False) -> dict[str, dict[str, int]]:
        """How many releases of each purpose each run's ledger holds, oldest run first."""
        counts = {}
        for path in self.ledgers():
            with suppress(*[InputError] * readable_only), closing(self.journal(path)) as journal:
                counts[path.parent.name] = journal.by_purpose()
        return counts

    def write_units(self, node_user: str) -> list[Path]:
        """systemd's units for the site's process, as this user, and for its node."""
        path, node = self.path.resolve(), self.node.path.resolve()
        own = {"User": str(os.getuid()), "WorkingDirectory": literal(Path.cwd())}
        if not self.settings.policy.code:  # which may need a database
            own["PrivateNetwork"] = "yes"
        hidden = (f"-{each.resolve()}" for each in (path, self.table) if each)
        confined = {
            "User": literal(node_user),
            "SupplementaryGroups": str(node.stat().st_gid),
            "ProtectSystem": "strict",
            "InaccessiblePaths": " ".join(map(quoted, hidden)),
        }
        return [
            write_unit(path, "site", ["site", "serve", path], own),
            write_unit(path, "node", ["site", "node", node], confined),
        ]

    def ledgers(self) -> list[Path]:
        """Each run's ledger, oldest run first."""
        return sorted(self.runs.glob(f"*/{LEDGER}"), key=lambda path: path.stat().st_mtime)

    def journal(self, ledger: Path) -> Journal:
        """One of `ledgers`, opened. Raises InputError if it has lost releases."""
        return Journal(ledger, plan=None, tallies=self.path / TALLIES)

    def federation(self) -> Federation:
        if not (self.path / FILE_NAME).exists():
            raise InputError(f"{self.path} has joined no federation. Run `fedsim site join` first.")
        return read_json(Federation, self.path / FILE_NAME)

    def place_in(self, federation: Federation) -> int:
        if self.card not in federation.sites:
            raise InputError(
                f"The federation does not list {self.settings.name!r} with this site's keys. Send "
                f"{self.card_file} to the coordinator."
            )
        return federation.sites.index(self.card)

    def join(self, federation: Federation) -> None:
        """Replaces any earlier federation. What the site has spent stays spent."""
        self.place_in(federation)
        with exclusively(self.path, holder="`fedsim site serve`"):
            for file, text in {
                self.node.authority: federation.authority,
                self.node.address_file: federation.address,
                self.path / FILE_NAME: federation.model_dump_json(indent=2),
            }.items():
                write_atomically(file, text.encode())
                file.chmod(GROUP_READS)


def _group_id(name: str | None) -> int | None:
    """Raises InputError unless this user can give a folder to that group."""
    if name is None:
        return None
    joining = f'sudo usermod --append --groups {quote(str(name))} "$USER"'
    try:
        group = int(name) if str(name).isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise InputError(
            f"There is no group {name!r}. Make it and its user, join it, and log in again:\n"
            f"  sudo useradd --system --user-group --shell /usr/sbin/nologin {quote(name)}\n"
            f"  {joining}\nOr leave --node-group out, and run the node as yourself."
        ) from None
    if os.geteuid() and group not in (os.getegid(), *os.getgroups()):
        raise InputError(
            f"You are not in the group {name!r}. Join it, and log in again:\n  {joining}"
        )
    return group


def _commented(settings: Settings) -> str:
    lines, values = [], settings.model_dump(mode="json")
    for key, field in type(settings).model_fields.items():
        if isinstance(section := getattr(settings, key), Settings):
            lines += ["", f"[{key}]", _commented(section)]
            continue
        lines += [f"# {field.description}"] if field.description else []
        unset = values[key] is None
        lines.append(f"# {key} =" if unset else tomli_w.dumps({key: values[key]}).strip())
    return "\n".join(lines).rstrip() + "\n"
