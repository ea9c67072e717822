"""Every command that reads rows, on a small and a large table. Use a quiet machine.

python benchmarks/commands.py [ROWS...]
"""

import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import FEDSIM, measure

COMMANDS = [
    "init rows.csv --target outcome --ignore id",
    "run rows.csv --target outcome --ignore id --out run",
    "predict run rows.csv --out scored.csv",
    "check study.toml",
    "sweep study.toml --vary privacy.epsilon=1,3 --seeds 1 --out sweep",
    "audit study.toml --out audit",
    "query median rows.csv --column x1 --bounds 0 100 --epsilon 1",
    "linkage rows.csv --quasi x1 --quasi ward",
    "synth rows.csv --epsilon 3 --ignore id --out synthetic.csv",
    "vertical train left.csv right.csv --key id --target outcome --out vertical",
]
STUDY = """
data = { files = ["rows.csv"], target = "outcome", ignore = ["id"] }
expect = { auc = { min = 0.7 } }
"""


def write_tables(folder, rows):
    """Ten numbers, a category, an identifier and an outcome."""
    rng = np.random.default_rng(rows)
    table = pd.DataFrame(rng.normal(50, 10, (rows, 10)).round(1)).add_prefix("x")
    table["ward"], table["id"] = rng.choice(list("ABCDE"), rows), range(rows)
    table["outcome"] = np.where(table.x0 + table.x9 + rng.normal(0, 8, rows) > 100, "yes", "no")
    table.to_csv(folder / "rows.csv", index=False)
    table.iloc[:, 5:].to_csv(folder / "left.csv", index=False)
    table.iloc[:, [*range(5), 11]].to_csv(folder / "right.csv", index=False)
    (folder / "study.toml").write_text(STUDY)


def main():
    sizes = [int(word) for word in sys.argv[1:]] or [2000, 200_000]
    with tempfile.TemporaryDirectory() as scratch:
        for size in sizes:
            (Path(scratch) / str(size)).mkdir()
            write_tables(Path(scratch) / str(size), size)
        print(f"{'seconds':10}" + "".join(f"{size:>10,}" for size in sizes))
        for line in COMMANDS:
            words = shlex.split(line)
            times = [measure([*FEDSIM, *words], cwd=Path(scratch) / str(n)).seconds for n in sizes]
            print(f"{words[0]:10}" + "".join(f"{seconds:10.1f}" for seconds in times), flush=True)


if __name__ == "__main__":
    main()
