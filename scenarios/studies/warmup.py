"""Loss curves of DP-SGD under a constant learning rate, warm-up, and warm-up with decay."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import OptimizerSettings, Recipe, train_private
from fedsim.report.page import Heading, LineChart, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._digits import SOURCE, digits_mlp, load_digits, over_seeds

EPSILON, PEAK_RATES = 3.0, (0.2, 1.0)


def run(out: Path, *, quick: bool = False) -> StudyResult:
    train, test = load_digits()
    seeds, epochs = (range(1), 2) if quick else (range(5), 30)

    def follow(recipe: Recipe, seed: int) -> tuple[list[float], float]:
        losses: list[float] = []
        result = train_private(
            model=digits_mlp(seed),
            **vars(train),
            epsilon=EPSILON,
            recipe=recipe,
            stream=SecretStream.from_seed(seed),
            on_step=lambda _, model: losses.append(test.loss(model)),
        )
        return losses, test.accuracy(result.model)

    charts, rows = [], []
    figures: dict[str, dict[str, float]] = {}
    for peak in PEAK_RATES:
        constant = Recipe(
            epochs=epochs, learning_rate=peak, optimizer=OptimizerSettings(momentum=0.9)
        )
        recipes = {
            "Constant": constant,
            "Warm-up": replace(constant, warmup=0.2),
            "Warm-up, cosine decay": replace(constant, warmup=0.2, decay="cosine"),
        }
        curves = []
        for name, recipe in recipes.items():
            losses, accuracies = map(
                np.array, zip(*(follow(recipe, seed) for seed in seeds), strict=True)
            )
            curves.append(over_seeds(name, np.arange(losses.shape[1]) + 1, losses))
            rows.append([name, peak, losses.mean(0).min(), losses[:, -1].mean(), accuracies.mean()])
            figures.setdefault(f"Final loss at rate {peak:g}", {})[name] = losses[:, -1].mean()
        charts.append(LineChart(f"Peak rate {peak:g}", "Step", "Held-out loss", curves, log_y=True))
    highest = figures[f"Final loss at rate {PEAK_RATES[-1]:g}"]
    best = min(highest, key=highest.__getitem__)
    page = write_page(
        out / "warmup.html",
        title="Warm-up against a constant rate",
        lead=f"Each schedule sees the same batches and noise, at epsilon {EPSILON:g}. At the "
        f"higher rate the lowest final loss is {highest[best]:.2f} ({best.lower()}), and the "
        f"highest {max(highest.values()):.2f}. A schedule reads no data, so it costs no privacy.",
        blocks=[
            *charts,
            Heading("Means over the seeds"),
            Table(["Schedule", "Peak rate", "Lowest loss", "Final loss", "Final accuracy"], rows),
            Text(
                "Warm-up takes the first fifth of the steps, and bands span the seeds. The model "
                f"is 64-64-10 with ReLU, trained by SGD with momentum 0.9. {SOURCE}"
            ),
        ],
    )
    return StudyResult(page, figures)
