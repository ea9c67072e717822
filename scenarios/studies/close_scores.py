"""The exponential mechanism's choices as the two best scores draw close."""

from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.report.page import LineChart, Series, Table, write_page
from fedsim.scenarios.catalogue import StudyResult

BEST, OTHERS = 4200, (3100, 2500, 900)
EPSILONS, GAPS = (0.1, 0.3, 1.0), (0, 1, 2, 5, 10, 20, 35, 50)


def run(out: Path, *, quick: bool = False) -> StudyResult:
    trials, stream = 30 if quick else 1000, dp.SecretStream.from_seed(0)

    def scores(gap: float) -> list[float]:
        return [BEST, BEST - gap, *OTHERS]

    def chance(gap: float, epsilon: float) -> float:
        return float(dp.selection_probabilities(scores(gap), sensitivity=1, epsilon=epsilon)[1])

    def share(gap: float, epsilon: float) -> float:
        choices = [
            dp.exponential(scores(gap), sensitivity=1, epsilon=epsilon, stream=stream).value
            for _ in range(trials)
        ]
        return choices.count(1) / trials

    exact = {epsilon: [chance(gap, epsilon) for gap in GAPS] for epsilon in EPSILONS}
    drawn = {epsilon: [share(gap, epsilon) for gap in GAPS] for epsilon in EPSILONS}
    series, gaps = [], np.linspace(0, GAPS[-1], 101)
    for colour, epsilon in enumerate(EPSILONS):
        law, seen = [chance(gap, epsilon) for gap in gaps], drawn[epsilon]
        series.append(Series(f"Epsilon {epsilon:g}", gaps, law, colour=colour))
        series.append(Series(f"Drawn at {epsilon:g}", GAPS, seen, style="points", colour=colour))
    rows = [[gap, *(f"{chance(gap, epsilon):.4g}" for epsilon in EPSILONS)] for gap in GAPS]
    page = write_page(
        out / "close_scores.html",
        title="Choosing between close scores",
        lead=f"At epsilon 1 the runner-up is chosen {chance(1, 1):.0%} of the time when it is 1 "
        f"behind the best, and {chance(10, 1):.1%} of the time when it is 10 behind.",
        blocks=[
            LineChart("How often the runner-up is chosen", "Gap in score", "Probability", series),
            Table(
                ["Gap", *(f"Epsilon {epsilon:g}" for epsilon in EPSILONS)],
                rows,
                note=f"The runner-up's exact chance among five candidates, the best scoring "
                f"{BEST:,}, at sensitivity 1. Each point in the chart is {trials:,} draws.",
            ),
        ],
    )
    return StudyResult(page, {"gaps": GAPS, "exact": exact, "drawn": drawn})
