"""A vertical study of 100,000 keys a party, nearly all of whose time is the private join.

Each is a whole command, from its start to its exit: `fedsim vertical train` in one process, and
`fedsim deploy rehearse`, which also starts a link, and a site and a node for each other party.

Run: python benchmarks/vertical_join.py [--keys N] [--parties 2 3]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

TARGET_SECONDS = 60


def write_tables(folder: Path, *, keys: int, parties: int) -> dict[str, str]:
    """Each other party holds four fifths of the label holder's people."""
    rng, tables = np.random.default_rng(0), {}
    values = rng.normal(size=(2 * keys, parties))
    for party in range(parties):
        people = np.arange(keys) + keys // 5 * bool(party)
        table = pd.DataFrame({"id": people, f"x{party}": values[people, party]})
        if party == 0:
            table["late"] = np.where(values[people].sum(axis=1) > 0, "yes", "no")
        tables[f"party{party}"] = f"party{party}.csv"
        table.to_csv(folder / f"party{party}.csv", index=False)
    return tables


def seconds_of(*arguments: str, folder: Path) -> float:
    started = time.monotonic()
    command = [sys.executable, "-m", "fedsim", *arguments]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--parties", type=int, nargs="+", default=[2, 3])
    arguments, slowest = parser.parse_args(), 0.0
    for parties in arguments.parties:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            tables = write_tables(folder, keys=arguments.keys, parties=parties)
            study = {"key": "id", "target": "late", "tables": tables}
            (folder / "study.toml").write_text(tomli_w.dumps({"vertical": study}))
            train = ("vertical", "train", *tables.values(), "--key", "id", "--target", "late")
            simulated = seconds_of(*train, folder=folder)
            real = seconds_of("deploy", "rehearse", "study.toml", folder=folder)
        print(f"{parties} parties: {simulated:.1f} s simulated, {real:.1f} s deployed", flush=True)
        slowest = max(slowest, simulated, real)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    assert slowest <= TARGET_SECONDS


if __name__ == "__main__":
    main()
