"""An MLP's per-example gradient norms as it learns, and the clip norm that they suggest."""

from pathlib import Path

import numpy as np
from torch import nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import (
    NormProfile,
    OptimizerSettings,
    Recipe,
    profile_gradient_norms,
    train_private,
)
from fedsim.report.page import Figures, Heading, LineChart, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._digits import SOURCE, digits_mlp, load_digits, over_seeds

EPSILON, PROFILE_EPSILON, LEARNING_RATE = 3.0, 0.1, 0.25


def run(out: Path, *, quick: bool = False) -> StudyResult:
    train, test = load_digits()
    seeds, epochs = (range(1), 2) if quick else (range(5), 20)

    def trained(seed: int, clip_norm: float) -> nn.Module:
        recipe = Recipe(
            epochs=epochs,
            learning_rate=LEARNING_RATE,
            clip_norm=clip_norm,
            optimizer=OptimizerSettings(),
        )
        stream = SecretStream.from_seed(seed)
        return train_private(
            model=digits_mlp(seed), **vars(train), epsilon=EPSILON, recipe=recipe, stream=stream
        ).model

    before = profile_gradient_norms(model=digits_mlp(0), **vars(train), public=True)
    proposal = profile_gradient_norms(
        model=digits_mlp(0),
        **vars(train),
        epsilon=PROFILE_EPSILON,
        stream=SecretStream.from_seed(0, "profile"),
    )
    after = profile_gradient_norms(model=trained(0, proposal.clip_norm), **vars(train), public=True)
    clip_norms = proposal.clip_norm * (
        4.0 ** np.arange(-1, 2) if quick else 2.0 ** np.arange(-4, 5)
    )
    accuracies = [[test.accuracy(trained(seed, clip)) for clip in clip_norms] for seed in seeds]
    profiles = {"Before training": before, "After training": after}
    means = np.mean(accuracies, 0)
    page = write_page(
        out / "gradient_norms.html",
        title="An MLP's gradient norms",
        lead="The profiler proposes the gradients' median as the clip norm, privately. Accuracy "
        f"is {means[len(means) // 2]:.2f} with it, {means[0]:.2f} with the lowest tried, and "
        f"{means[-1]:.2f} with the highest.",
        blocks=[
            Figures(
                {
                    "Proposed clip norm": (proposal.clip_norm, f"at epsilon {PROFILE_EPSILON}"),
                    "Exact median": (before.clip_norm, "before training"),
                    "Best clip norm tried": (
                        clip_norms[means.argmax()],
                        "by held-out accuracy",
                    ),
                }
            ),
            LineChart(
                "Gradient norms",
                "Norm",
                "Examples",
                [_histogram(name, each) for name, each in profiles.items()],
                log_x=True,
            ),
            LineChart(
                "Accuracy by clip norm",
                "Clip norm",
                "Held-out accuracy",
                [over_seeds("Accuracy", clip_norms, accuracies)],
                log_x=True,
                note=f"SGD at rate {LEARNING_RATE} for {epochs} epochs at epsilon {EPSILON:g}. "
                "The band spans the seeds. A higher rate would favour a lower clip norm.",
            ),
            Heading("Percentiles of the norm"),
            Table(
                ["", "10th", "50th", "90th", "Largest"],
                [
                    [name, *np.quantile(np.asarray(each.norms), [0.1, 0.5, 0.9, 1]).tolist()]
                    for name, each in profiles.items()
                ],
            ),
            Text(f"The model is 64-64-10 with ReLU. {SOURCE}"),
        ],
    )
    return StudyResult(
        page,
        {
            "proposed": proposal.clip_norm,
            "median": before.clip_norm,
            "clip_norms": clip_norms,
            "accuracy": means,
        },
    )


def _histogram(name: str, profile: NormProfile) -> Series:
    filled = np.flatnonzero(profile.counts)
    shown = slice(max(filled[0] - 1, 0), filled[-1] + 2)
    return Series(name, profile.edges[:-1][shown], profile.counts[shown], style="steps")
