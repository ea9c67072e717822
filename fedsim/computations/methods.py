"""A plan's analyses as a paper's methods paragraph, from what is public of them alone."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

from fedsim.computations.result import AnalysisRecord, ComputationResult
from fedsim.dp.statistics.source import listed
from fedsim.federation.statement import round_up

_NOISE = {
    "local": "Each site added all of its own noise.",
    "shared": "The sites shared the noise among them, which assumes that at most {} of them "
    "colluded with the coordinator.",
    "central": "A trusted coordinator added the noise.",
}
_FITS = {
    "logistic": "Odds ratios for the outcome {} were estimated by logistic regression",
    "linear": "Differences in mean {} were estimated by linear regression",
    "poisson": "Rate ratios for {} were estimated by Poisson regression",
}
_ROBUST = ", with bounded-influence weights, robust standard errors and Wald tests"


def methods_of(result: ComputationResult) -> str:
    """It names no site, and does not count them."""
    sentences = _privacy(result)
    measures: tuple[str, ...] = ()
    for record in result.analyses:
        sentences.append(summary_of(record, likewise=record.measures == measures != ()))
        measures = record.measures
    bounds = {name: each for record in result.analyses for name, each in record.bounds.items()}
    if bounds:
        ranges = (f"{name} {low:g} to {high:g}" for name, (low, high) in bounds.items())
        sentences.append(f"Numbers were clamped to ranges set in advance ({', '.join(ranges)}).")
    if any("found privately" in note for each in result.analyses for note in each.notes):
        sentences.append("Where no range was set, one was found under noise, within the budget.")
    if plain := [each.name for each in result.analyses if not each.covers_sampling]:
        sentences.append(f"The 95% intervals of {_series(plain)} bound the added noise alone.")
    if len(plain) < len(result.analyses):
        sentences.append(
            f"{'All other' if plain else 'All'} 95% confidence intervals and two-sided P values "
            "allow for both sampling error and the added noise. They take "
            f"{'people' if result.privacy.unit == 'person' else 'rows'} to be independent, and "
            "are not adjusted for site or for multiple comparisons. Each analysis left out the "
            "rows that lacked a value that it needed."
        )
    if partial := [each.name for each in result.analyses if each.lacks_sites]:
        sentences.append(f"Some sites dropped out of {_series(partial)}, which cover the others.")
    return " ".join(sentences)


def _privacy(result: ComputationResult) -> list[str]:
    sums = "securely aggregated sums" if result.masked else "sums"
    opening = (
        f"Data were analysed with fedsim {version('fedsim-dp')}, from {sums} over the sites' rows "
        "with Gaussian noise added."
    )
    if result.reproducible:
        return [opening, "The noise followed from a public seed, so the results are not private."]
    total = sum(each.share for each in result.analyses)
    shares = [f"{each.name} ({each.share:.0%})" for each in result.analyses]
    shares += [f"finding the columns' types ({1 - total:.0%})"] * (total < 0.999)
    return [
        opening,
        f"Together the results satisfy differential privacy with epsilon "
        f"{round_up(result.privacy.epsilon, figures=3):g} and "
        f"delta {round_up(result.privacy.delta, figures=3):g} "
        f"for each {result.privacy.unit}, with the sites' sizes taken as public.",
        _NOISE[result.privacy.noise].format(result.privacy.colluders),
        f"The privacy budget was divided in advance among {_series(shares)}."
        if len(shares) > 1
        else "The privacy budget went to one analysis.",
    ]


def summary_of(record: AnalysisRecord, *, likewise: bool = False) -> str:
    """One sentence on what an analysis did. `likewise` follows a comparison of the same kind."""
    given, kind = record.arguments, record.kind
    column = _series(listed(given.get("columns", given.get("column", ()))))
    by = f" by {_series(listed(given['by']))}" if "by" in given else ""
    terms = [
        *listed(given.get("features", ())),
        *map(_product, listed(given.get("interactions", ()))),
    ]
    if likewise:
        text = f"The outcome {column} was compared{by} in the same way"
    elif kind == "describe":
        text = (
            f"Characteristics were summarised{by} as counts and percentages, or as means and "
            "standard deviations"
            + (" with medians and quartiles" * (given.get("quartiles") is not False))
        )
    elif kind == "compare" and "risk ratio" in record.measures:
        text = (
            f"The outcome {column} was compared{by} with Pearson's test, Newcombe's interval for "
            "the risk difference, and Donner and Zou's for the risk ratio and odds ratio"
        )
    elif kind == "compare":
        text = f"Mean {column} was compared{by} with Welch's interval and test"
    elif kind == "kaplan_meier":
        text = (
            f"Survival ({_follow_up(given)}) was estimated{by} "
            "with Kaplan-Meier curves on a grid of times set in advance"
            + (", and compared with the log-rank test" if by else "")
        )
    elif kind == "glm":
        fitted = _FITS[str(given["family"])].format(given["outcome"])
        text = f"{fitted} on {_series(terms)}{_ROBUST}"
    elif kind == "proportional_hazards":
        text = (
            f"Hazard ratios ({_follow_up(given)}) were "
            f"estimated by a parametric proportional-hazards model of {_series(terms)}{_ROBUST}"
        )
    else:
        text = f"The {kind.replace('_', ' ')} of {column or 'rows'} was measured{by}"
    where = given.get("where")
    filters = where.items() if isinstance(where, Mapping) else ()
    kept = [f"{name} was {' or '.join(map(str, listed(values)))}" for name, values in filters]
    return text + (f", where {_series(kept)}." if kept else ".")


def _follow_up(given: Mapping[str, object]) -> str:
    return "event {event}, time {time}, censored at {horizon}".format_map(given)


def _product(pair: object) -> str:
    return " by ".join(pair.split(":") if isinstance(pair, str) else map(str, listed(pair)))


def _series(items: Sequence[object]) -> str:
    *first, last = [*map(str, items)] or [""]
    return f"{', '.join(first)} and {last}" if first else last
