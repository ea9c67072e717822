"""The life table and the sums that fit a survival model's curves, on pooled rows."""

import numpy as np
import pandas as pd
import pytest

from fedsim.calibrated.row_sums import Mean, Seen
from fedsim.calibrated.survival import SHARES, refit_baseline
from fedsim.data.encoding.baseline import find_baseline
from fedsim.data.follow_up import signed, survival_at
from fedsim.data.population import Layout
from fedsim.dp.discovery import TableCounts
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream

LAYOUT = Layout(target="time", event="event", task="survival", horizon=1.0)


def fitted(rows, *, noise, rate=1.0, scale=1.0, shift=0.0, blanks=0, lost=(), seed=0):
    """The curves of a model that gives `shift` + `scale` times the true log hazard ratio."""
    rng = np.random.default_rng(seed)
    truth = rng.uniform(-1.7, 1.7, rows)  # far from the working model's normal
    times, ends = rng.exponential(size=rows) / np.exp(truth) / rate, rng.uniform(0, 2, rows)
    table = pd.DataFrame({"time": np.minimum(times, ends), "event": times < ends})
    counts = TableCounts(table, PrivacyFilter(rho=0.025 / noise**2), SecretStream.from_seed(seed))
    units, outputs = rows + blanks, shift + scale * truth[:, None]
    first = find_baseline(LAYOUT, counts, rows=units, filled=units, share=1)
    seen = Seen(np.zeros((rows, 0)), first.targets(signed(*table.T.to_numpy()))[:, None], outputs)
    shares = iter(enumerate(SHARES))

    def ask(query):
        number, share = next(shares)
        total = query.steps(seen, np.ones(rows), bounded=True) / STEPS_PER_UNIT
        deviation = noise / share**0.5
        mean = Mean((total + rng.normal(0, deviation, len(total))) / units, deviation / units)
        return None if number in lost else query.means(mean)

    curves = refit_baseline(ask, first, units=units, columns=1).curves(outputs)
    return survival_at(curves, [0.1, 0.5, 1]), np.exp(
        -np.outer(rate * np.exp(truth), [0.1, 0.5, 1])
    )


@pytest.mark.parametrize(
    "case",
    [{"scale": 0.2}, {"scale": 2.5, "shift": -3}, {"rate": 4}, {"blanks": 6000}, {"lost": (0, 3)}],
    ids=str,
)
def test_every_rows_curve_is_right_whatever_the_outputs_level_and_scale(case):
    found, true = fitted(12_000, noise=1.7, **case)
    assert np.abs(found - true).mean() < 0.015


@pytest.mark.parametrize("rows", [1, 3, 200])
@pytest.mark.parametrize("noise", [1e-3, 30, 1e4])
def test_any_rows_and_noise_give_curves(rows, noise):
    for seed, (rate, scale) in enumerate([(1e-6, 0), (1e6, 50)]):
        found, _ = fitted(rows, noise=noise, rate=rate, scale=scale, seed=seed)
        assert (np.diff(found, prepend=1) <= 0).all() and (found >= 0).all()
