"""Checks that a site and a coordinator both make of their own set-up. Each fault has its remedy."""

import stat
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from shlex import quote
from typing import Literal, NamedTuple

from fedsim.deploy.keys import load_certificate
from fedsim.deploy.mail.protocol import CLOCK_SECONDS
from fedsim.deploy.packing import plain

STOCK_CLOCK_SECONDS = 5  # by which Flower's own node may be ahead
RENEW_WITHIN = timedelta(days=60)


class Diagnosis(NamedTuple):
    verdict: Literal["ok", "note", "FAULT"]
    topic: str
    text: str

    def __str__(self) -> str:
        return plain(f"{self.verdict:6}{self.topic}: {self.text}")


def check_private(folder: Path, *keys: Path) -> Iterator[Diagnosis]:
    """That only their owner can open these."""
    faults = []
    for path, wanted in ((folder, 0o700), *((key, 0o600) for key in keys)):
        try:
            if stat.S_IMODE(path.stat().st_mode) & ~wanted & 0o077:
                faults.append(
                    f"{path} is open to other users. Run: chmod {wanted:o} {quote(str(path))}"
                )
        except OSError as error:
            faults.append(f"Cannot open {path}: {error.strerror}. Run this as its owner.")
    yield from (Diagnosis("FAULT", "permissions", fault) for fault in faults)
    if not faults:
        yield Diagnosis("ok", "permissions", f"{folder} is its owner's alone.")


def check_certificate(path: Path) -> Diagnosis:
    certificate, now = load_certificate(path), datetime.now(UTC)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    remedy = "The coordinator prepares a new federation with the same cards, and the sites join it."
    if now < start:
        return Diagnosis(
            "FAULT", "certificate", f"Not valid until {start:%F}. Set this clock by NTP."
        )
    if now > end:
        return Diagnosis("FAULT", "certificate", f"It expired on {end:%F}. {remedy}")
    if now > end - RENEW_WITHIN:
        return Diagnosis("note", "certificate", f"It expires on {end:%F}. {remedy}")
    return Diagnosis("ok", "certificate", f"Valid until {end:%F}.")


def check_clock(ahead: float, *, topic: str = "clock") -> Diagnosis:
    if abs(ahead) < STOCK_CLOCK_SECONDS:
        return Diagnosis("ok", topic, f"Within {STOCK_CLOCK_SECONDS} s of the link's.")
    text = (
        f"The clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the link's. "
        f"A node is refused past {CLOCK_SECONDS} s, and a --stock one past {STOCK_CLOCK_SECONDS} s "
        "ahead. Set both by NTP: timedatectl set-ntp true"
    )
    return Diagnosis("note" if abs(ahead) < CLOCK_SECONDS else "FAULT", topic, text)


def check_budget(epsilon: float, delta: float, *, topic: str = "budget") -> Diagnosis:
    left = f"Epsilon {epsilon:.4g} and delta {delta:.3g} are left."
    if epsilon >= 0.01 and delta >= 1e-9:  # or less than any useful run takes
        return Diagnosis("ok", topic, left)
    remedy = "To grant more, its operator names another from `fedsim budget create` in site.toml."
    return Diagnosis("FAULT", topic, f"{left} {remedy}")
