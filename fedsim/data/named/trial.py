"""A made-up trial whose truth is known, and which needs no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedsim.data.pool import Pool
from fedsim.data.settings import DataSettings

if TYPE_CHECKING:
    import pandas as pd

PATIENTS, HOSPITALS, SEED = 12_000, 8, 2
HAZARD_RATIO = 0.75  # of the drug, among patients who are otherwise alike


def trial_table() -> "pd.DataFrame":
    """The same patients every time, followed for up to two years."""
    import pandas as pd

    random = np.random.default_rng(SEED)
    is_treated, is_male, has_diabetes = random.random((3, PATIENTS)) < [[0.5], [0.55], [0.2]]
    age = random.normal(66, 11, PATIENTS).round().clip(18, 100)
    risk = 0.035 * (age - 66) + 0.15 * is_male + 0.45 * has_diabetes
    death = random.exponential(2000 * np.exp(-risk) / HAZARD_RATIO**is_treated)
    last_seen = random.uniform(365, 1100, PATIENTS).clip(max=730)
    pressure = random.normal(142 + 0.3 * (age - 66) - 4 * is_treated, 18).round()
    return pd.DataFrame(
        {
            "hospital": np.char.add("H", random.integers(1, HOSPITALS + 1, PATIENTS).astype(str)),
            "arm": np.where(is_treated, "drug", "placebo"),
            "age": age,
            "sex": np.where(is_male, "male", "female"),
            "diabetes": np.where(has_diabetes, "yes", "no"),
            "pressure": np.where(random.random(PATIENTS) < 0.05, np.nan, pressure),
            "days": np.ceil(np.minimum(death, last_seen)),
            "died": (death <= last_seen).astype(int),
        }
    )


def trial(paths: Sequence[Path], data: DataSettings) -> Pool:
    from fedsim.data.tables import table_pool

    return table_pool({"trial": trial_table()}, data)
