"""What a curious server rebuilds from a bare update, a masked one and a noised one."""

from pathlib import Path

import numpy as np

from fedsim.data.named import data_set
from fedsim.dp.randomness import SecretStream
from fedsim.plan.files import load_scenario
from fedsim.report.page import Block, Heading, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.audit.page import inversion_blocks
from fedsim.workflows.audit.probes import Probes
from fedsim.workflows.preparation import prepare

NOISE_MULTIPLIER = 1.0
MODELS = {"mlp": "A dense network", "cnn": "A convolutional network"}


def run(out: Path, *, quick: bool = False) -> StudyResult:
    garments = data_set("fashion-mnist")
    images = garments if not quick and garments.find() else data_set("digits")
    blocks: list[Block] = [
        Text(
            f"The images are from {images.credit}. Each site holds one and takes one step from the "
            "untrained model, which is the server's easiest case. The attack reads the replies as "
            f"they arrive. The noised one has a noise multiplier of {NOISE_MULTIPLIER:g}."
        )
    ]
    errors: dict[str, dict[str, float]] = {}
    population, stream = None, SecretStream.from_seed(0)
    for kind in ["mlp"] if quick else MODELS:
        scenario = load_scenario({"data": {"dataset": images.name}, "model": {"kind": kind}})
        study = prepare(scenario, population, reproducible=True)
        population = study.population
        probes = Probes(study, np.random.default_rng(0))
        findings = [
            probes.invert("bare", stream=stream),
            probes.invert("masked", stream=stream),
            probes.invert("noised", noise_multiplier=NOISE_MULTIPLIER, stream=stream),
        ]
        errors[kind] = {each.update: each.error for each in findings}
        blocks += [Heading(MODELS[kind]), *inversion_blocks(findings)]
    dense = errors["mlp"]
    page = write_page(
        out / "inversion.html",
        kind="Study",
        title="An update is not anonymous",
        lead=f"From a dense network's bare update the server rebuilds an image with an error of "
        f"{dense['bare']:.2f}, where 1 is no better than the average image. From a masked one "
        f"the error is {dense['masked']:.2f}, and from a noised one {dense['noised']:.2f}.",
        blocks=blocks,
    )
    return StudyResult(page, {"errors": errors})
