import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedsim.plan.files import load_scenario
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute


def make_loans(rows=6000, seed=0, level=-1.5):
    """Risk bends with age, jumps with any debt, and rises with income only for owners."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({
        "age": random.integers(18, 80, rows),
        "debt": (random.random(rows) < 0.3) * random.lognormal(8, 1, rows).round(2),
        "income": random.normal(50, 12, rows).round(1),
        "home": random.choice(["own", "rent", "other"], rows, p=[0.5, 0.4, 0.1]),
        "luck": random.normal(size=rows),
    })  # fmt: skip
    together = (table.income - 50) / 12 * np.where(table.home == "own", 1, -1)
    odds = ((table.age - 49) / 18) ** 2 - 1 + (table.debt > 0) + together + level
    table["bad"] = (random.random(rows) < expit(odds)).astype(int)
    return table


@pytest.fixture(scope="session")
def loans():
    return make_loans


@pytest.fixture(scope="session")
def boosted_study():
    def make(rows, *, earlier=None, reproducible=True, **settings):
        given = {"model": {"kind": "boosted"}, "engine": {"name": "local"}}
        overrides = {"data.target": "bad", "privacy.noise": "central", "report.pages": False}
        overrides |= {"secure_aggregation.enabled": False, "report.evaluate_every": 12}
        overrides |= {key.replace("__", "."): value for key, value in settings.items()}
        scenario = load_scenario(given, overrides)
        return prepare(scenario, rows, reproducible=reproducible, earlier=earlier)

    return make


@pytest.fixture(scope="session")
def boost(boosted_study):
    """Fits with seeded noise, unmasked for speed. `boost(rows, privacy__epsilon=1)` sets a key."""

    def run(rows, *, out=None, resume=False, on_round=None, **settings):
        study = boosted_study(rows, earlier=out if resume else None, **settings)
        return execute(study, save=out is not None, out=out, resume=resume, on_round=on_round)

    return run
