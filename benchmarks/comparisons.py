"""Coverage, size and width of `describe`, `compare` and `kaplan_meier`, over repeated studies.

    python benchmarks/comparisons.py [--studies 1000] [--rows N ...] [--only PART]

Each study is a fresh table. Noise is added to its pooled sums at the deviation that five sites'
sum would have, which is what the sites give without the time that masking takes. Widths are over
statsmodels' on the same rows. `stroke` and `million` run once, through real sites.
"""

import argparse
import itertools
import time

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight

import fedsim
from fedsim import dp
from fedsim.data.named import data_set
from fedsim.dp.queries import TableNoisySum
from fedsim.plan.aggregation import Aggregation

SITES, DELTA = 5, 1e-5
ARMS = {"arm": [0, 1]}
SCHEMA = {
    "pressure": {"bounds": (60, 240)},
    "stay": {"bounds": (0, 90)},
    **{name: {"categories": [0, 1]} for name in ("common", "rare", "event")},
}
# For each outcome: the controls' distribution, the treated's, and the treated's under the null.
OUTCOMES = {
    "pressure": (stats.norm(140, 18), stats.norm(135, 24), stats.norm(140, 24)),
    "stay": (stats.gamma(1.5, scale=6), stats.gamma(1.5, scale=5), stats.gamma(1.5, scale=6)),
    "common": (stats.bernoulli(0.3), stats.bernoulli(0.24), stats.bernoulli(0.3)),
    "rare": (stats.bernoulli(0.04), stats.bernoulli(0.028), stats.bernoulli(0.04)),
}
# Weibull times that leave 60% or 96% alive at a year, and the treated's hazard ratio.
YEAR, SHAPE, HAZARD_RATIO = 365, 0.7, 0.7
SURVIVALS = {"common": 0.6, "rare": 0.96}


class Sites(TableNoisySum):
    def __init__(self, table, noise, stream):
        super().__init__(table, stream=stream)
        self.noise_factor = Aggregation(noise=noise).noise_factor(SITES)

    def _answer(self, query, deviation):
        return super()._answer(query, deviation * self.noise_factor)


def studies(count, *labels):
    stream = dp.SecretStream.from_seed(0, repr(labels))
    return [(np.random.default_rng(stream.words(2)), stream) for _ in range(count)]


def two_arms(random, rows, **outcomes):
    arm = (random.random(rows) < 0.45) * 1
    drawn = {
        name: np.where(arm, *(each.rvs(rows, random_state=random) for each in pair[::-1]))
        for name, pair in outcomes.items()
    }
    return pd.DataFrame({"arm": arm, **drawn})


def plain_errors(table, name):
    groups = table.groupby("arm")[name]
    means, variances = groups.mean().to_numpy(), (groups.var() / groups.size()).to_numpy()
    slopes = [1] if "bounds" in SCHEMA[name] else [1, 1 / means, 1 / (means * (1 - means))]
    return np.array([np.sqrt((slope**2 * variances).sum()) for slope in slopes])


def comparisons(count, rows, epsilon, noise):
    terms = {"by": ARMS, "schema": SCHEMA, "epsilon": epsilon, "delta": DELTA}
    for name, (control, treated, null) in OUTCOMES.items():
        one, other = control.mean(), treated.mean()
        truths = np.array([other - one, other / one, other / (1 - other) * (1 - one) / one])
        covered, widths, rejected, unbounded = [], [], [], []
        for random, stream in studies(count, name, rows, epsilon, noise):
            table = two_arms(random, rows, **{name: (control, treated), "null": (control, null)})
            found = dp.compare(Sites(table, noise, stream), name, **terms).value
            limits, truth = found[["lower", "upper"]].to_numpy(copy=True), truths[: len(found)]
            covered.append((limits[:, 0] <= truth) & (truth <= limits[:, 1]))
            limits[1:] = np.log(limits[1:])
            widths.append(np.diff(limits)[:, 0] / (3.92 * plain_errors(table, name)))
            unbounded.append(not np.isfinite(limits).all())
            table = table.assign(**{name: table["null"]})
            rejected.append(
                dp.compare(Sites(table, noise, stream), name, **terms).value.p_value.iloc[0]
            )
        figures = np.mean(covered, axis=0), np.median(widths, axis=0)
        yield f"compare {name}", *figures, np.mean(np.less(rejected, 0.05)), np.mean(unbounded)


def followed(random, rows, survival, ratio):
    arm = (random.random(rows) < 0.45) * 1
    death = YEAR * (random.exponential(size=rows) / (-np.log(survival) * ratio**arm)) ** (1 / SHAPE)
    last_seen = random.uniform(60, 900, rows)
    return pd.DataFrame(
        {"arm": arm, "time": np.minimum(death, last_seen), "event": death < last_seen}
    )


def curves(count, rows, epsilon, noise):
    terms = {"time": "time", "event": "event", "horizon": YEAR, "by": ARMS}
    terms |= {"epsilon": epsilon, "delta": DELTA}
    for name, survival in SURVIVALS.items():
        covered, widths, rejected, refused = [], [], [], []
        for number, (random, stream) in enumerate(studies(count, name, rows, epsilon, noise)):
            table = followed(random, rows, survival, 1)
            found = dp.kaplan_meier(Sites(table, noise, stream), **terms).value.query("time > 0")
            truth = survival ** ((found.time / YEAR) ** SHAPE)
            covered.append(((found.lower <= truth) & (truth <= found.upper)).mean())
            rejected.append(found.p_value.iloc[0] < 0.05)
            refused.append(found.survival.isna().any())
            if number < 30:
                own, plain = (
                    found[found.arm == 0],
                    SurvfuncRight(*table[table.arm == 0][["time", "event"]].to_numpy(float).T),
                )
                errors = plain.surv_prob_se[plain.surv_times.searchsorted(own.time) - 1]
                widths.append((own.upper - own.lower) / (3.92 * errors))
        yield (
            f"curves {name}",
            np.mean(covered),
            np.median(widths),
            np.mean(rejected),
            np.mean(refused),
        )


def descriptions(count, rows, epsilon, noise):
    terms = {"by": ARMS, "schema": SCHEMA, "epsilon": epsilon, "delta": DELTA}
    pairs = {name: each[:2] for name, each in OUTCOMES.items()}
    found = pd.concat(
        dp.describe(
            Sites(two_arms(random, rows, **pairs), noise, stream), list(pairs), **terms
        ).value
        for random, stream in studies(count // 4, rows, epsilon, noise)
    ).query("category != 0")
    truths = {
        "means and shares": ("estimate", "", lambda each: each.mean()),
        "deviations": ("sd", "sd_", lambda each: each.std()),
        "medians": ("median", "median_", lambda each: each.median()),
    }
    for label, (name, prefix, figure) in truths.items():
        own = found if name == "estimate" else found[found.category.isna()]
        known = {
            (column, arm): figure(pair[arm]) for column, pair in pairs.items() for arm in (0, 1)
        }
        truth = [known[key] for key in zip(own.column, own.arm, strict=True)]
        lower, upper = own[f"{prefix}lower"], own[f"{prefix}upper"]
        covered = ((lower <= truth) & (truth <= upper))[lower.notna().to_numpy()]
        yield f"describe {label}", covered.mean(), np.nan, np.nan, own[name].isna().mean()


def stroke():
    """The largest error of either arm's curve, in each of 20 releases across the 36 countries."""
    (path,) = data_set("stroke-trial").find()
    table = pd.read_csv(
        path, usecols=["TD", "DIED", "RXASP", "COUNTRY"], encoding="latin-1"
    ).dropna()
    plain = {arm: SurvfuncRight(own.TD, own.DIED) for arm, own in table.groupby("RXASP")}
    terms = {"time": "TD", "event": "DIED", "horizon": 180, "by": {"RXASP": list(plain)}}
    errors = []
    with fedsim.open_sites(table, site_column="COUNTRY", noise="shared") as sites:
        for _ in range(20):
            found = dp.kaplan_meier(sites, epsilon=3, delta=DELTA, **terms).value.query("time > 0")
            truth = [
                plain[arm].surv_prob[plain[arm].surv_times.searchsorted(day, "right") - 1]
                for arm, day in zip(found.RXASP, found.time, strict=True)
            ]
            errors.append((found.survival - truth).abs().max())
    print(f"Stroke trial at epsilon 3: median {np.median(errors):.4f}, worst {max(errors):.4f}")


def million():
    random, terms = np.random.default_rng(0), {"by": ARMS, "epsilon": 1, "delta": DELTA}
    table = two_arms(random, 10**6, **{name: each[:2] for name, each in OUTCOMES.items()})
    table = table.join(followed(random, 10**6, 0.6, HAZARD_RATIO).drop(columns="arm"))
    calls = {
        "describe": lambda data: dp.describe(data, list(OUTCOMES), schema=SCHEMA, **terms),
        "compare": lambda data: dp.compare(data, "pressure", schema=SCHEMA, **terms),
        "kaplan_meier": lambda data: dp.kaplan_meier(
            data, time="time", event="event", horizon=YEAR, **terms
        ),
    }
    with fedsim.open_sites(table, sites=10, noise="shared") as sites:
        for (name, call), (where, data) in itertools.product(
            calls.items(), (("one table", table), ("ten sites", sites))
        ):
            started = time.process_time()
            call(data)
            print(
                f"{name}, a million rows, {where}: {time.process_time() - started:.2f} CPU seconds"
            )


def cell(figures, places):
    return " / ".join("" if np.isnan(each) else f"{each:.{places}f}" for each in np.ravel(figures))


if __name__ == "__main__":
    repeated, once = (comparisons, curves, descriptions), (stroke, million)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--only", choices=[each.__name__ for each in repeated + once])
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 20_000])
    given = parser.parse_args()
    settings = list(itertools.product(given.rows, (1, 3), ("shared", "local")))
    print(
        "analysis | rows, epsilon, noise | coverage | width | null rejected | refused or unbounded"
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        for part, setting in itertools.product(repeated, settings):
            for name, *figures in (
                part(given.studies, *setting) if given.only in (None, part.__name__) else ()
            ):
                cells = map(cell, figures, (3, 2, 3, 3))
                print(name, ", ".join(map(str, setting)), *cells, sep=" | ", flush=True)
    for part in once:
        if given.only in (None, part.__name__):
            part()
