"""DP-SGD on all features at epsilon 3, against 20 chosen at 0.5 and trained at 2.5."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim import dp
from fedsim.models import ModelSettings, build_model, outputs_of
from fedsim.report.page import BarChart, Table, write_page
from fedsim.scenarios.catalogue import StudyResult

EPSILON, SELECTION, DELTA = 3.0, 0.5, 1e-5
FEATURES, INFORMATIVE, CHOSEN, HELD_OUT = 400, 15, 20, 4000
ARMS = ("All at 3", "20 at 0.5, then 2.5")


def run(out: Path, *, quick: bool = False) -> StudyResult:
    sizes, seeds = ((500,), range(1)) if quick else ((2000, 8000, 32_000), range(3))
    results = np.array([[_compare(rows, seed, quick) for seed in seeds] for rows in sizes])
    means, lows, highs = (each(results, axis=1).T for each in (np.mean, np.min, np.max))
    chart = BarChart(
        "Held-out accuracy",
        [f"{rows:,} rows" for rows in sizes],
        dict(zip(ARMS, means, strict=False)),
        low=dict(zip(ARMS, lows, strict=False)),
        high=dict(zip(ARMS, highs, strict=False)),
        baseline=0.5,
    )
    gains = ", ".join(
        f"{gain:+.3f} on {rows:,} rows"
        for gain, rows in zip(means[1] - means[0], sizes, strict=True)
    )
    page = write_page(
        out / "feature_selection.html",
        title="Is choosing features worth its epsilon?",
        lead="Fewer features mean fewer weights to noise, but only if the choice finds the right "
        f"ones. At the same cost in all, choosing changes accuracy by {gains}.",
        blocks=[
            chart,
            Table(
                ["Rows", *ARMS, f"Informative features found, of {INFORMATIVE}"],
                [[rows, *figures] for rows, figures in zip(sizes, means.T, strict=True)],
                note=f"Made-up rows of {FEATURES} features, and an MLP with 32 hidden units. Means "
                f"of {len(seeds)} seeds, whose range the bars show. Each way is charged to one "
                f"budget of epsilon {EPSILON:g} and delta {DELTA:g}.",
            ),
        ],
    )
    return StudyResult(
        page, {"rows": sizes, "all": means[0], "chosen": means[1], "informative_found": means[2]}
    )


def _compare(rows: int, seed: int, quick: bool) -> tuple[float, float, int]:
    random, stream = np.random.default_rng(seed), dp.SecretStream.from_seed(seed)
    labels = random.integers(0, 2, rows + HELD_OUT)
    features = random.standard_normal((len(labels), FEATURES), np.float32)
    features[:, :INFORMATIVE] += 0.7 * (labels[:, None] - 0.5)

    def accuracy(columns: NDArray[np.intp], budget: dp.Budget) -> float:
        settings, shape = ModelSettings(kind="mlp", hidden=(32,)), (len(columns),)
        trained = dp.train_private(
            model=build_model(settings, input_shape=shape, outputs=2, seed=seed, private=True),
            features=features[:rows, columns],
            targets=labels[:rows],
            epsilon=budget.remaining.epsilon,
            delta=budget.remaining.delta,
            recipe=dp.Recipe(epochs=1 if quick else 10, decay="linear"),
            budget=budget,
            stream=stream,
        )
        guesses = outputs_of(trained.model, features[rows:, columns]).argmax(axis=1)
        return float(np.mean(guesses == labels[rows:]))

    with_all = accuracy(np.arange(FEATURES), dp.Budget(EPSILON, DELTA))
    budget = dp.Budget(EPSILON, DELTA)
    selection = dp.select_features(
        features[:rows],
        labels[:rows],
        k=CHOSEN,
        bounds=(-2, 2),
        bins=4,
        max_rows=rows,
        epsilon=SELECTION,
        delta=DELTA / 2,
        budget=budget,
        stream=stream,
    )
    chosen = np.array(selection.value)
    return with_all, accuracy(chosen, budget), int((chosen < INFORMATIVE).sum())
