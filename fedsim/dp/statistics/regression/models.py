"""`glm` and `proportional_hazards`: from arguments to a model, and from its fit to a table."""

from collections.abc import Mapping, Sequence
from typing import Literal, Unpack

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from fedsim.dp.mechanisms.arguments import checked_size
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.schema import Schema, SchemaLike, Value
from fedsim.dp.statistics.regression.declarations import Declarations
from fedsim.dp.statistics.regression.design import INTERCEPT, Design
from fedsim.dp.statistics.regression.engine import fit
from fedsim.dp.statistics.regression.families import (
    Family,
    Hazards,
    Linear,
    Logistic,
    Poisson,
    Truths,
)
from fedsim.dp.statistics.regression.rounds import LEAST_SHARE, Rounds
from fedsim.dp.statistics.regression.sandwich import Fit
from fedsim.dp.statistics.regression.sums import Specification
from fedsim.dp.statistics.source import Data, Source, listed
from fedsim.dp.statistics.survey import Options, Survey
from fedsim.errors import InputError, suggest
from fedsim.settings import parse

FAMILIES = ("logistic", "linear", "poisson")
Interactions = Sequence[str | Sequence[str]]


def glm(
    data: Data,
    outcome: str,
    *,
    features: str | Sequence[str],
    family: Literal["logistic", "linear", "poisson"],
    epsilon: float,
    schema: SchemaLike = None,
    reference: Mapping[str, Value] | None = None,
    interactions: Interactions = (),
    **options: Unpack[Options],
) -> Release[pd.DataFrame]:
    """Logistic, linear or Poisson regression, with intervals that cover sampling and noise.

    The standard errors are robust: they hold under overdispersion, under unequal variances, and
    where a person has several rows. Rows that lack any of the model's cells are left out.

    Args:
        data: A table, `People`, or sites.
        outcome: The column to explain. For "logistic" it holds 0 and 1, true and false, yes and
            no, or two declared categories, of which the second is the event.
        features: The columns that explain it. One with declared categories gets a term for each
            but the first. Any other is a number.
        family: "logistic" for log odds ratios, "linear" for differences in the mean, or "poisson"
            for log rate ratios.
        epsilon: The cost of the whole fit.
        schema: Public categories, bounds and missing codes. Bounds are optional.
        reference: For any columns, the category to compare with in place of the first.
        interactions: Pairs of the features, each as "age:arm" or ("age", "arm").
        **options: `delta`, `budget`, `where`, `neighbours` and `stream`, as for every statistic.
            Give a delta: Laplace noise makes the intervals far wider.

    Returns:
        A table by term, with `estimate`, `standard_error`, `lower`, `upper` (95%) and `p_value`,
        on the link scale and in the columns' own units. A term with too little information has NaN
        throughout, and a note says why.

    Example:
        >>> import numpy as np, pandas as pd
        >>> from fedsim import dp
        >>> random = np.random.default_rng(0)
        >>> trial = pd.DataFrame({"arm": random.choice(["placebo", "drug"], 8000)})
        >>> trial["died"] = random.random(8000) < np.where(trial.arm == "drug", 0.2, 0.4)
        >>> schema = {"arm": {"categories": ["placebo", "drug"]}}
        >>> terms = {"schema": schema, "epsilon": 1, "delta": 1e-6}
        >>> table = dp.glm(trial, "died", features=["arm"], family="logistic", **terms).value
        >>> list(table.index), bool(table.upper["arm[drug]"] < 0)
        (['Intercept', 'arm[drug]'], True)
    """
    if family not in FAMILIES:
        hint = suggest(str(family), FAMILIES)
        raise InputError(f"family is logistic, linear or poisson, not {family!r}.{hint}")
    survey = Survey(Source(data), epsilon=epsilon, options=options)
    columns = Declarations(survey.source, Schema.of(schema), reference or {})
    chosen: Family
    if family == "logistic":
        chosen = Logistic(outcome=columns.truths(outcome))
    else:
        chosen = (Linear if family == "linear" else Poisson)(outcome=columns.number(outcome))
    model = _model(survey, columns, chosen, features, interactions)
    survey.begin(f"{family} regression", least_share=LEAST_SHARE)
    return _release(survey, fit(model, Rounds(survey)))


def proportional_hazards(
    data: Data,
    *,
    time: str,
    event: str,
    horizon: float,
    features: str | Sequence[str],
    epsilon: float,
    schema: SchemaLike = None,
    reference: Mapping[str, Value] | None = None,
    interactions: Interactions = (),
    **options: Unpack[Options],
) -> Release[pd.DataFrame]:
    """Log hazard ratios, as Cox's model gives, with intervals that cover sampling and noise.

    Args:
        data: A table, `People`, or sites.
        time: The column of times to the event, or to censoring.
        event: The column that says which: 1, true, yes or the second of two declared categories
            for an event.
        horizon: A public end of follow-up, in the time's units. Later times are censored at it.
        features: The columns that explain the hazard, as for `glm`.
        epsilon: The cost of the whole fit.
        schema: Public categories, bounds and missing codes.
        reference: For any columns, the category to compare with in place of the first.
        interactions: Pairs of the features, each as "age:arm" or ("age", "arm").
        **options: `delta`, `budget`, `where`, `neighbours` and `stream`, as for every statistic.

    Returns:
        A table like `glm`'s, with no intercept.

    Example:
        >>> import numpy as np, pandas as pd
        >>> from fedsim import dp
        >>> random = np.random.default_rng(0)
        >>> trial = pd.DataFrame({"drug": random.integers(0, 2, 8000), "died": 1})
        >>> trial["days"] = random.exponential(200 + 200 * trial.drug)
        >>> terms = {"features": ["drug"], "horizon": 365, "epsilon": 1, "delta": 1e-6}
        >>> table = dp.proportional_hazards(trial, time="days", event="died", **terms).value
        >>> bool(0.4 < np.exp(table.estimate["drug"]) < 0.6)
        True
    """
    survey = Survey(Source(data), epsilon=epsilon, options=options)
    columns = Declarations(survey.source, Schema.of(schema), reference or {})
    family = Hazards(
        outcome=columns.truths(event),
        time=columns.number(time).model_copy(update={"bounds": None}),
        times=(0, checked_size("horizon", horizon, within=1e15)),
    )
    model = _model(survey, columns, family, features, interactions)
    survey.begin("proportional hazards", least_share=LEAST_SHARE)
    return _release(survey, fit(model, Rounds(survey)))


def _model(
    survey: Survey,
    columns: Declarations,
    family: Family,
    features: str | Sequence[str],
    interactions: Interactions,
) -> Specification:
    names = survey.source.columns(listed(features), numeric=False)
    outcomes = [family.outcome.column, *([family.time.column] if family.kind == "hazards" else [])]
    if {*names} & {*outcomes} or len({*outcomes}) < len(outcomes):
        raise InputError("A column may have one part in a model: an outcome is not a feature.")
    if not isinstance(columns.reference, Mapping) or columns.reference.keys() - {*names, *outcomes}:
        raise InputError("reference must map features to categories, such as {'arm': 'placebo'}.")
    pairs = []
    for each in listed(interactions):
        pair = each.split(":") if isinstance(each, str) else listed(each)
        if len(pair) != 2 or pair[0] == pair[1] or not all(name in names for name in pair):
            raise InputError(f"An interaction is two of the features, as in 'a:b', not {each!r}.")
        pairs.append([names.index(name) for name in pair])
    if len({*map(frozenset, pairs)}) < len(pairs):
        raise InputError("An interaction is listed twice.")
    fields = {"features": [columns.feature(name) for name in names], "pairs": pairs}
    design = parse(Design, fields, source="The model")
    if len({*design.names}) < design.width:
        raise InputError("Two of the model's terms would have one name. Rename a column.")
    survey.columns = [*outcomes, *names]
    return Specification(design=design, family=family, where=survey.where)


def _release(survey: Survey, found: Fit) -> Release[pd.DataFrame]:
    model = found.start.model
    index = pd.Index(model.design.names, name="term")
    estimates = pd.Series(found.coefficients, index).where(found.is_sound)
    errors = pd.Series(found.errors, index).where(found.is_sound)
    if isinstance(model.family, Hazards):
        estimates, errors = estimates.drop(INTERCEPT), errors.drop(INTERCEPT)

    def bound(miss: float) -> "pd.Series[float]":
        return errors * -float(ndtri(miss / 2))

    table = pd.DataFrame({"estimate": estimates, "standard_error": errors})
    table = table.assign(lower=estimates - bound(0.05), upper=estimates + bound(0.05))
    table["p_value"] = 2 * ndtr(-np.abs(estimates / errors))
    survey.notes += notes_on(found, [str(name) for name in table.index[errors.isna()]])
    survey.covered = found.sites
    return survey.finish(table, bound=bound)


def notes_on(found: Fit, refused: Sequence[str]) -> list[str]:
    """What a reader must know of a fit, in which the `refused` terms have no interval."""
    start, family = found.start, found.start.model.family
    notes = [f"There are no intervals: {doubt}" for doubt in start.doubts]
    if found.is_lost.any() and not notes:
        lost = ", ".join(np.array(start.model.design.names)[found.is_lost])
        notes.append(
            f"There is too little information for any interval: the fit cannot tell {lost} from "
            "the other terms. Drop a column that is constant or that others repeat, declare "
            "closer bounds, or raise epsilon."
        )
    if refused and not notes:
        notes.append(
            f"There is too little information for an interval on {', '.join(refused)}. Raise "
            "epsilon, use fewer terms, or merge rare categories."
        )
    if start.left_out:
        notes.append(
            f"About {start.rows:,.0f} rows were fitted. About {start.left_out:,.0f} were left out, "
            "for a cell that is missing or holds no declared category."
        )
    return notes + (family.outcome.notes if isinstance(family.outcome, Truths) else [])
