import numpy as np


def test_a_scenarios_precision_reaches_its_sites(simulate, weights_of):
    settings = {"model__hidden": [512, 512], "rounds": 1, "reproducible": True}
    settings |= {"privacy__epsilon": float("inf"), "training__sampling_rate": 1.0}
    full, short = (simulate(training__precision=each, **settings) for each in (None, "bfloat16"))
    assert 1e-7 < np.abs(weights_of(full) - weights_of(short)).max() < 1e-2
