"""Mironov's attack on a textbook Laplace sampler, and on fedsim's."""

from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.dp.attacks import audit_outputs, floating_point_attack, textbook_laplace
from fedsim.report.page import BarChart, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.audit.wording import at_least

EPSILON = 1.0


def run(out: Path, *, quick: bool = False) -> StudyResult:
    draws, stream = 2000 if quick else 200_000, dp.SecretStream.from_seed(0)
    outputs = {
        "Textbook": [textbook_laplace(x, scale=1, size=draws, stream=stream) for x in (0, 1)],
        "fedsim": [
            np.asarray(
                dp.laplace(np.full(draws, x), sensitivity=1, epsilon=EPSILON, stream=stream).value
            )
            for x in (0.0, 1.0)
        ],
    }
    accepted = {
        name: [floating_point_attack(side, value=0, scale=1) for side in sides]
        for name, sides in outputs.items()
    }
    by_bits = {name: audit_outputs(*sides).epsilon_lower_bound for name, sides in accepted.items()}
    by_size = {name: audit_outputs(*sides).epsilon_lower_bound for name, sides in outputs.items()}
    counts = {name: [int(side[:1000].sum()) for side in sides] for name, sides in accepted.items()}
    page = write_page(
        out / "floating-point.html",
        kind="Study",
        title="The last bits of floating-point noise",
        lead=f"Both samplers claim epsilon {EPSILON:g}. The attack shows that the textbook one has "
        f"at least {at_least(by_bits['Textbook'])}, and fedsim's at least "
        f"{at_least(by_bits['fedsim'])}.",
        blocks=[
            Text(
                "The textbook sampler adds the logarithm of a uniform double to the true value. "
                "Most doubles cannot come out of that sum, and which can depends on the true "
                "value. The attack asks of each output whether a true value of 0 could have made "
                "it (Mironov 2012). fedsim adds exact whole-number noise on a fixed grid, so every "
                "output is possible from every value."
            ),
            Table(
                ["Sampler", "Accepted, from 0", "Accepted, from 1", "By the bits", "By the size"],
                [[n, *counts[n], at_least(by_bits[n]), at_least(by_size[n])] for n in outputs],
                note=f"Accepted is of 1,000 draws. The last two are lower bounds on epsilon with "
                f"95% confidence from {draws:,} draws: by this attack, and by a threshold.",
            ),
            BarChart(
                "Outputs that 0 could have made, of 1,000",
                list(outputs),
                {f"True value {x}": [pair[x] for pair in counts.values()] for x in (0, 1)},
            ),
            BarChart(
                "Epsilon",
                list(outputs),
                {"Claimed": [EPSILON] * 2, "Shown by the attack": list(by_bits.values())},
            ),
        ],
    )
    return StudyResult(page, {"by_bits": by_bits, "by_size": by_size})
