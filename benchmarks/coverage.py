"""How often the intervals of `glm` and `proportional_hazards` hold the truth, and their widths.

`coverage` fits made-up studies, through the product's own queries and engine. The sums get the
noise of five sites, shared or local, but no masks. `weights` shows what the weights cost with no
noise, `stroke` fits the stroke trial across simulated sites, and `speed` times a million rows.

Run: python benchmarks/coverage.py [coverage|weights|stroke|speed] [--fits N] [--only CASE ...]
"""

import argparse
import resource
import time
import zlib
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import fedsim
from fedsim import dp
from fedsim.dp.queries import Answer, CodedTable
from fedsim.dp.queries.query import STEPS_PER_UNIT

DELTA, HORIZON, SIZES = 1e-5, 730, (2000, 20_000)
NOISE_FACTORS = {"shared": 1.5**0.5, "local": 5**0.5}
CASES = (
    *("logistic", "logistic, 4%"),
    *("linear", "linear, unequal variances", "linear, skewed"),
    *("poisson", "poisson, overdispersed"),
    *("hazards", "hazards, 4%"),
)
SCHEMA = {
    "age": {"bounds": (18, 100)},
    "pressure": {"bounds": (60, 260)},
    "arm": {"categories": ["placebo", "drug"]},
    "stage": {"categories": ["I", "II", "III"]},
}
EFFECTS = pd.Series(
    {"age": 0.02, "pressure": 0, "arm[drug]": -0.35, "stage[II]": 0.25, "stage[III]": 0.55}
)


class PooledSum:
    """A `NoisySum` with the noise that sites would add up to, drawn quickly and not securely."""

    def __init__(self, table, noise_factor, random):
        self.columns, self.noise_factor, self.rounds = list(table), noise_factor, 0
        self._rows, self._random = CodedTable(table), random

    def __call__(self, measurements):
        self.rounds += 1
        return [self._answer(each.query, each.noise_multiplier) for each in measurements]

    def _answer(self, query, multiplier):
        exact = query.steps(self._rows).reshape(query.shape) / STEPS_PER_UNIT
        deviation = multiplier * self.noise_factor
        return Answer(self._random.normal(exact, deviation), deviation)


def terms_of(table):
    levels = {"arm[drug]": table.arm == "drug"}
    levels |= {f"stage[{each}]": table.stage == each for each in ("II", "III")}
    return table[["age", "pressure"]].assign(**levels, **table.filter(like="test")).astype(float)


def study(case, rows, random, tests=0):
    """A table whose outcome is `y`, and its true coefficients. The `tests` have no effect."""
    age = 30 + 60 * random.beta(3, 2, rows)
    pressure = (100 + 0.5 * age) * random.lognormal(0, 0.12, rows)
    stage = np.searchsorted([0.9, 1.3], age / 100 + random.uniform(-0.2, 0.9, rows))
    table = pd.DataFrame({"age": age, "pressure": pressure.clip(60, 260)})
    for name, codes in (("arm", random.integers(0, 2, rows)), ("stage", stage)):
        table[name] = pd.Categorical.from_codes(codes, SCHEMA[name]["categories"])
    for number in range(tests):
        table[f"test{number}"] = (pressure - 133) / 35 + random.normal(size=rows)
    effects = EFFECTS.reindex(terms_of(table).columns, fill_value=0)
    family, _, kind = case.partition(", ")
    intercept = {"logistic": -2.2, "linear": 3, "poisson": -0.3, "hazards": -2.1}[family]
    intercept = -4.68 if kind == "4%" else intercept
    predictor = intercept + terms_of(table).to_numpy() @ effects.to_numpy()
    if family == "logistic":
        table["y"] = (random.random(rows) < expit(predictor)) * 1
    elif family == "linear":
        errors = (
            random.gamma(1.5, size=rows) - 1.5 if kind == "skewed" else random.normal(size=rows)
        )
        spreads = (0.6 + 0.5 * stage) * age / 66 if kind == "unequal variances" else 1
        table["y"] = predictor + errors * spreads
    elif family == "poisson":
        table["y"] = random.poisson(
            np.exp(predictor) * (random.gamma(3, 1 / 3, rows) if kind else 1)
        )
    else:
        event = HORIZON * (random.exponential(size=rows) / np.exp(predictor)) ** 0.75
        end = np.minimum(random.uniform(0.3, 3, rows), 1) * HORIZON
        return table.assign(days=np.minimum(event, end), y=(event <= end) * 1), effects
    return table, pd.concat([pd.Series({"Intercept": intercept}), effects])


def private_fit(case, data, **terms):
    schema = SCHEMA | {name: {"bounds": (-6, 6)} for name in data.columns if "test" in name}
    terms |= {"features": list(schema), "schema": schema, "delta": DELTA}
    if case.startswith("hazards"):
        return dp.proportional_hazards(data, time="days", event="y", horizon=HORIZON, **terms)
    return dp.glm(data, "y", family=case.partition(",")[0], **terms)


def plain_fit(case, terms, outcomes, times=None):
    """statsmodels's estimates and standard errors: Cox's, or a sandwich's."""
    import statsmodels.api as sm

    if case.startswith("hazards"):
        found = sm.PHReg(times, terms, outcomes, ties="efron").fit()
    else:
        kinds = {"logistic": "Binomial", "linear": "Gaussian", "poisson": "Poisson"}
        family = getattr(sm.families, kinds[case.partition(",")[0]])()
        terms = terms.assign(Intercept=1.0)[["Intercept", *terms]]
        found = sm.GLM(outcomes, terms, family).fit(cov_type="HC0")
    return pd.DataFrame({"estimate": found.params, "standard_error": found.bse}, index=list(terms))


def plain_study(case, table):
    return plain_fit(case, terms_of(table), table.y, table.get("days"))


def simulate(case, rows, settings, fits, seed=0, tests=0):
    """A row for each term of each fit, at each (epsilon, noise) in `settings`."""
    random, found = np.random.default_rng([seed, rows, zlib.crc32(case.encode())]), []
    for _ in range(fits):
        table, truth = study(case, rows, random, tests)
        for epsilon, noise in settings:
            sums = PooledSum(table, NOISE_FACTORS[noise], random)
            value = private_fit(case, sums, epsilon=epsilon).value
            found.append(
                value.assign(truth=truth, epsilon=epsilon, noise=noise, rounds=sums.rounds)
            )
    return pd.concat(found)


def summary(found):
    """Coverage and rejections are among the terms that got an interval."""
    given = found.dropna()
    return {
        "refused": 1 - len(given) / len(found),
        "coverage": ((given.lower <= given.truth) & (given.truth <= given.upper)).mean(),
        "nulls": (given.truth == 0).sum(),
        "null rejected": (given.p_value[given.truth == 0] < 0.05).mean(),
        "rounds": found.rounds.max(),
    }


def coverage(options):
    lines = []
    for case, rows in product(options.only, options.rows):
        fits = options.fits if rows == 2000 else options.fits // 3
        settings = [(1, "shared")] if options.tests else [*product((1, 3), NOISE_FACTORS)]
        found = simulate(case, rows, settings, fits, options.seed, options.tests)
        random = np.random.default_rng(options.seed)
        tables = (study(case, rows, random, options.tests)[0] for _ in range(40_000 // rows))
        plain = sum(plain_study(case, each).standard_error for each in tables) / (40_000 // rows)
        for (epsilon, noise), own in found.groupby(["epsilon", "noise"], sort=False):
            width = (own.standard_error / plain[own.index]).median()
            cell = {"case": case, "rows": rows, "epsilon": epsilon, "noise": noise, "fits": fits}
            lines.append(cell | summary(own) | {"width": width})
    print(pd.DataFrame(lines).round(3).to_string(index=False))


def weights(options):
    """With no noise: at the bounds that epsilon 1 has, and at those that a vast epsilon has."""

    class Exact(PooledSum):
        def _answer(self, query, multiplier):
            return super()._answer(query, 1e-6)

    random = np.random.default_rng(options.seed)
    for case, (rows, epsilon) in product(options.only, ((2000, 1), (20_000, 1), (2000, 1e6))):
        gaps, ratios = [], []
        for table, _ in (study(case, rows, random) for _ in range(40_000 // rows + 1)):
            sums = Exact(table, NOISE_FACTORS["shared"], random)
            ours, plain = private_fit(case, sums, epsilon=epsilon).value, plain_study(case, table)
            gaps += [*(ours.estimate - plain.estimate) / plain.standard_error]
            ratios += [*ours.standard_error / plain.standard_error]
        gap, ratio = np.sqrt(np.mean(np.square(gaps))), np.mean(ratios)
        print(f"{case:26} {rows:6} rows, epsilon {epsilon:<6g} gap {gap:.3f}, errors {ratio:.3f}")


def stroke_trial():
    """The table, what is asked of it, and the pooled answers."""
    from fedsim.data.named.files import data_folders

    paths = (folder / "stroke-trial" / "IST.csv" for folder in data_folders())
    table = pd.read_csv(next(path for path in paths if path.exists()), low_memory=False)
    levels = {"RXASP": "NY", "SEX": "FM", "RCONSC": "FDU", "RATRIAL": "NY", "RVISINF": "NY"}
    schema = {name: {"categories": list(each)} for name, each in levels.items()}
    schema |= {"AGE": {"bounds": (16, 100)}, "RSBP": {"bounds": (70, 300)}}
    schema |= {"RDELAY": {"bounds": (0, 48)}}
    table = table[[*schema, "DIED", "TD", "HOSPNUM", "COUNTRY"]]
    whole = table.dropna()
    dummies = {f"{n}[{v}]": whole[n] == v for n, each in levels.items() for v in each[1:]}
    terms = whole[["AGE", "RSBP", "RDELAY"]].assign(**dummies).astype(float)
    pooled = {
        "odds": plain_fit("logistic", terms, whole.DIED),
        "hazards": plain_fit(
            "hazards", terms, whole.DIED * (whole.TD <= 180), whole.TD.clip(0, 180)
        ),
    }
    return table, {"features": list(schema), "schema": schema, "epsilon": 3, "delta": DELTA}, pooled


def stroke_fits(sites, asked):
    hazards = dp.proportional_hazards(sites, time="TD", event="DIED", horizon=180, **asked)
    return {
        "odds": dp.glm(sites, "DIED", family="logistic", **asked).value,
        "hazards": hazards.value,
    }


def stroke(options):
    """The furthest estimate from the pooled one, in pooled standard errors."""
    table, asked, pooled = stroke_trial()
    for column, repeats in (("COUNTRY", 10), ("HOSPNUM", 2)):
        with fedsim.open_sites(table, site_column=column, noise="shared") as sites:
            for name, ours in (
                each for _ in range(repeats) for each in stroke_fits(sites, asked).items()
            ):
                plain = pooled[name]
                gaps = ((ours.estimate - plain.estimate) / plain.standard_error).abs()
                width = (ours.standard_error / plain.standard_error).median()
                worst = f"{gaps.max(skipna=False):.2f} ({gaps.idxmax()})"
                print(f"{len(sites.site_names)} sites, {name}: gap {worst}, width {width:.2f}")


def speed(options):
    for case in (each for each in options.only if "," not in each):
        table, _ = study(case, 10**6, np.random.default_rng(0))
        start = time.process_time()
        private_fit(case, table, epsilon=1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{case}: {time.process_time() - start:.1f} CPU seconds, {peak:.1f} GB so far")


def main():
    parts = {each.__name__: each for each in (coverage, weights, stroke, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="coverage")
    parser.add_argument("--fits", type=int, default=300, help="at 2,000 rows; a third at 20,000")
    parser.add_argument("--rows", nargs="+", type=int, choices=SIZES, default=SIZES)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tests", type=int, default=0, help="more features, at epsilon 1, shared")
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
