"""`linear_regression`: the linear family's fit, as a line."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import Bounds, checked_bounds
from fedsim.dp.mechanisms.release import WITH_SAMPLING, Release
from fedsim.dp.privacy_filter import shares_of
from fedsim.dp.statistics.ranges import Declared, declared_ranges
from fedsim.dp.statistics.regression.design import MOST_TERMS, Design, Number
from fedsim.dp.statistics.regression.engine import fit
from fedsim.dp.statistics.regression.families import Linear
from fedsim.dp.statistics.regression.models import notes_on
from fedsim.dp.statistics.regression.rounds import LEAST_SHARE, Rounds
from fedsim.dp.statistics.regression.sums import Specification
from fedsim.dp.statistics.source import Columns, Data, Source
from fedsim.dp.statistics.survey import Options, Survey
from fedsim.errors import InputError

USUAL_SPLIT = {"count": 1, "x": 2, "y": 2, "xx": 3, "xy": 4}


@dataclass(frozen=True, eq=False)
class Line:
    """y = slope * x + intercept.

    Args:
        slope: A number, or with several features an array in their order.
        intercept: The line's height where every feature is zero.
    """

    slope: float | Floats
    intercept: float

    def predict(self, x: ArrayLike) -> Floats:
        """The line's heights.

        Args:
            x: Values of the feature, or a row of them for each point.

        Returns:
            A height for each point.
        """
        return np.asarray(np.dot(np.asarray(x, np.float64), self.slope) + self.intercept)

    def __str__(self) -> str:
        slope = np.array2string(np.asarray(self.slope), formatter={"all": "{:.4g}".format})
        return f"(slope {slope}, intercept {self.intercept:.4g})"


def linear_regression(
    data: Data,
    target: str | ArrayLike,
    *,
    epsilon: float,
    features: Columns = None,
    bounds: Declared = None,
    target_bounds: Bounds | None = None,
    split: Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> Release[Line]:
    """A line through the complete rows, clamped to their bounds. `glm` gives it as a table.

    Args:
        data: An array, a table, `People`, or sites.
        target: A column's name or, beside a table, an array.
        epsilon: The cost of the whole fit.
        features: The numeric columns to fit it on. By default, all the others.
        bounds: One pair for all features, or a pair for any columns by name.
        target_bounds: The target's pair.
        split: Weights for five kinds of sum: "count" for the rows, "x" and "y" for the columns'
            scales, "xx" for the curvature and "xy" for the residuals' products with the features.
            Each kind's usual share grows as its weight does over 1, 2, 2, 3 and 4.
        **options: `delta`, `budget`, `where`, `neighbours` and `stream`, as for every statistic.

    Returns:
        The `Line`. Its error is a `Line` too, whose bounds hold all at once and cover sampling as
        well as noise. They are infinite where the rows and the budget fix no line.

    Example:
        >>> import numpy as np
        >>> from fedsim import dp
        >>> x = np.linspace(0, 10, 5000)
        >>> y = 2 * x + np.random.default_rng(0).normal(size=5000)
        >>> line = dp.linear_regression(x, y, bounds=(0, 10), target_bounds=(-5, 25), epsilon=2)
        >>> round(line.value.slope)
        2
    """
    source = Source(data)
    if not np.isscalar(target):
        source.need_table("linear_regression with an array for its target")
    survey = Survey(source, epsilon=epsilon, options=options)
    label = source.check(source.target(target), numeric=True)
    survey.choose(features, besides=[label])
    if label in survey.columns or len(survey.columns) >= MOST_TERMS:
        raise InputError(f"Give up to {MOST_TERMS - 1} features, without the target among them.")
    lone = len(survey.columns) == 1 and not survey.many
    ranges = declared_ranges(source, survey.columns, bounds)
    ranges += declared_ranges(source, [label], bounds if isinstance(bounds, Mapping) else None)
    pairs = [each.bounds if each else None for each in ranges]
    if target_bounds is not None:
        pairs[-1] = checked_bounds(target_bounds, "target_bounds")
    split = USUAL_SPLIT if split is None else split
    if not isinstance(split, Mapping) or split.keys() != USUAL_SPLIT.keys():
        raise InputError(f"split must weight each kind of sum, as {USUAL_SPLIT} does.")
    growths = shares_of("Each weight in split", split.values()) / [USUAL_SPLIT[k] for k in split]
    tilts = dict(zip(split, (growths / growths.max()).tolist(), strict=True))
    survey.columns.append(label)
    *numbers, outcome = (
        Number(column=name, bounds=pair) for name, pair in zip(survey.columns, pairs, strict=True)
    )
    design = Design(features=tuple(numbers))
    model = Specification(design=design, family=Linear(outcome=outcome), where=survey.where)
    survey.begin("linear regression", least_share=LEAST_SHARE * min(tilts.values()))
    found = fit(model, Rounds(survey, tilts))
    errors = np.where(found.is_sound, found.errors, np.inf)

    def line(figures: Floats) -> Line:
        return Line(float(figures[1]) if lone else figures[1:], float(figures[0]))

    refused = [name for name, error in zip(design.names, errors, strict=True) if error == np.inf]
    survey.notes += notes_on(found, refused)
    survey.covered = found.sites
    release = survey.finish(
        line(found.coefficients), bound=lambda miss: line(errors * -ndtri(miss / 2 / len(errors)))
    )
    return replace(release, _covers=WITH_SAMPLING)
