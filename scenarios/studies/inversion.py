"""What a curious server rebuilds from a bare update, a masked one and a noised one."""

from pathlib import Path

import numpy as np

from fedsim.data.encoding import unmeasured_encoder
from fedsim.data.named import data_set
from fedsim.dp.randomness import SecretStream
from fedsim.plan.files import load_scenario
from fedsim.report.audit.sections import inversion_blocks
from fedsim.report.page import Block, Heading, Text, write_page
from fedsim.workflows.audit.probes import Probes
from fedsim.workflows.preparation import prepare

NOISE_MULTIPLIER = 1.0
MODELS = {"mlp": "A dense network", "cnn": "A convolutional network"}


def run(out: Path, *, quick: bool = False) -> Path:
    garments = data_set("fashion-mnist")
    images = garments if not quick and garments.find() else data_set("digits")
    blocks: list[Block] = [
        Text(
            f"The images are from {images.credit}. Each site holds one and takes one step from the "
            "untrained model, which is the server's easiest case. The attack reads the replies as "
            f"they arrive. The noised one has a noise multiplier of {NOISE_MULTIPLIER:g}."
        )
    ]
    population, stream = None, SecretStream.from_seed(0)
    for kind in ["mlp"] if quick else MODELS:
        scenario = load_scenario({"data": {"dataset": images.name}, "model": {"kind": kind}})
        study = prepare(scenario, population, reproducible=True)
        population = study.population
        encoder = unmeasured_encoder(population.layout)
        probes = Probes.of(study, encoder, np.random.default_rng(0))
        findings = [
            probes.invert("bare", stream=stream),
            probes.invert("masked", stream=stream),
            probes.invert("noised", noise_multiplier=NOISE_MULTIPLIER, stream=stream),
        ]
        blocks += [Heading(MODELS[kind]), *inversion_blocks(findings)]
    return write_page(
        out / "inversion.html",
        kind="Study",
        title="An update is not anonymous",
        lead="Sending gradients in place of rows protects nothing by itself. Masking hides each "
        "site's update from the server, and noise protects the rows even if it is seen.",
        blocks=blocks,
    )
