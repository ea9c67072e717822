"""Fashion-MNIST with the built-in CNN at epsilon 3, delta 1e-5.

    python benchmarks/fashion_mnist.py [--seeds 3] [--device cpu]

Tramer and Boneh (2021) report 86.1% for this network. `fedsim data` fetches the images.
"""

import argparse
import time

import numpy as np

from fedsim.data.loading import load_population
from fedsim.data.settings import DataSettings
from fedsim.dp.sgd import OptimizerSettings, Recipe, train_private
from fedsim.models import ModelSettings, build_model, outputs_of
from fedsim.plan.files import load_scenario
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

EPSILON, DELTA = 3.0, 1e-5
RECIPE = Recipe(
    epochs=40,
    batch_size=2048,
    learning_rate=4.0,
    clip_norm=0.1,
    optimizer=OptimizerSettings(momentum=0.9),
)


def pooled(seed, device):
    """The held-out accuracy and the epsilon of central DP-SGD on all 60,000 images."""
    population = load_population(DataSettings(dataset="fashion-mnist"), None, seed=seed)
    train, test = population.train, population.test
    model = build_model(
        ModelSettings(kind="cnn"), input_shape=(1, 28, 28), outputs=10, seed=seed, private=True
    )
    result = train_private(
        model=model,
        features=train.features / np.float32(255),
        targets=train.targets,
        epsilon=EPSILON,
        delta=DELTA,
        recipe=RECIPE,
        device=device,
    )
    guesses = outputs_of(result.model, test.features / np.float32(255)).argmax(1)
    return np.mean(guesses == test.targets), result.epsilon


def federated(seed, device):
    """The bundled scenario: ten sites, masking, and a share of the noise at each."""
    overrides = {"seed": seed, "engine.device": device, "engine.name": "local"}
    result = execute(prepare(load_scenario("fashion-mnist", overrides)), save=False)
    return result.metrics["accuracy"], result.privacy.epsilon


SETTINGS = {"pooled": pooled, "ten sites, shared noise": federated}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print(f"{'':24}{'seed':>6}{'accuracy':>10}{'epsilon':>9}{'seconds':>9}")
    for name, train in SETTINGS.items():
        accuracies = []
        for seed in range(options.seeds):
            start = time.perf_counter()
            accuracy, epsilon = train(seed, options.device)
            seconds = time.perf_counter() - start
            accuracies.append(accuracy)
            print(f"{name:24}{seed:6}{accuracy:10.2%}{epsilon:9.3f}{seconds:9.1f}", flush=True)
        print(f"{name:24}{'mean':>6}{np.mean(accuracies):10.2%}")


if __name__ == "__main__":
    main()
