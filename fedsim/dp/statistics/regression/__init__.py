"""Regression with intervals that cover sampling and noise together."""

from fedsim.dp.statistics.regression.line import USUAL_SPLIT, Line, linear_regression
from fedsim.dp.statistics.regression.models import glm, proportional_hazards
from fedsim.dp.statistics.regression.sums import REGRESSION_QUERIES

__all__ = [
    "REGRESSION_QUERIES",
    "USUAL_SPLIT",
    "Line",
    "glm",
    "linear_regression",
    "proportional_hazards",
]
