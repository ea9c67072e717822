"""The label holder's side of a vertical federation. Only its label signal ever leaves it."""

import math
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, ndtri

from fedsim.data.encoding import Encoder
from fedsim.data.population import Indices, Layout
from fedsim.data.splits import Mask
from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.settings import Settings
from fedsim.vertical import mechanisms
from fedsim.vertical.mechanisms import Terms
from fedsim.vertical.parts import ABSENT, Party, encode, measure_encoder, unit_rows

TARGET_REACH = 3.0  # deviations of a regression target that map to 1, where residuals are clipped
PRIVATE_PENALTY = 1.0
OWN_PENALTY, BLEND_PENALTY = 10.0, 1.0


class HolderPart(Settings):
    """The label holder's share of the model. It is exact, so it must stay with the label holder.

    `weights` make its own model, and `blend` joins that model's output to the others' levels.
    """

    format: Literal[1] = 1
    encoder: Encoder
    weights: tuple[float, ...]
    blend: tuple[float, ...] = (0.0, 1.0)

    def output(self, table: pd.DataFrame) -> Floats:
        return _apply(self.weights, encode(self.encoder, table))

    def predict(self, table: pd.DataFrame, evidence: Floats | None = None) -> Floats:
        """Both classes' probabilities, or values; without `evidence`, from its own columns."""
        output = self.output(table)
        if evidence is not None:
            output = _apply(self.blend, np.column_stack([output, evidence]))
        if self.encoder.layout.classes:
            return np.column_stack([expit(-output), expit(output)])
        return self.encoder.predictions(output)

    def blended(self, table: pd.DataFrame, targets: Floats, evidence: Floats) -> "HolderPart":
        inputs = np.column_stack([self.output(table), evidence])
        blend = _fit_exactly(self.encoder, inputs, targets, BLEND_PENALTY)
        return self.model_copy(update={"blend": blend})


def fit_alone(layout: Layout, table: pd.DataFrame, targets: Floats) -> HolderPart:
    """A linear model of these rows with no noise."""
    encoder = _measure(layout, table, targets, PrivacyFilter(rho=math.inf), SecretStream())
    weights = _fit_exactly(encoder, encode(encoder, table), targets, OWN_PENALTY)
    return HolderPart(encoder=encoder, weights=weights)


def make_signal(
    holder: Party, targets: Floats, *, fitted: Mask, told: Mask, terms: Terms, stream: SecretStream
) -> Floats:
    """The label signal of the people in `told`, from a private model of those in `fitted`."""
    privacy_filter, logistic = terms.fit_filter(), bool(holder.layout.classes)
    encoder = _measure(holder.layout, holder.table[fitted], targets[fitted], privacy_filter, stream)
    if not logistic:
        targets = encoder.targets(targets).astype(np.float64) / TARGET_REACH
    rows = unit_rows(encoder, holder.table)
    weights = mechanisms.fit_linear(
        rows[fitted],
        targets[fitted],
        privacy_filter,
        stream,
        logistic=logistic,
        penalty=PRIVATE_PENALTY,
    )
    outputs = rows[told] @ weights
    return mechanisms.label_signal(targets[told], outputs, terms, stream, logistic=logistic)


def evidence_of(levels: Indices, terms: Terms) -> Floats:
    """Two inputs for each party's level, which are zero where the party lacks the person."""
    normal = ndtri((np.arange(terms.score_levels) + 0.5) / terms.score_levels)
    bend = normal**2 - np.mean(normal**2)
    return np.hstack([np.where(levels == ABSENT, 0, shape[levels]) for shape in (normal, bend)])


def _measure(
    layout: Layout,
    table: pd.DataFrame,
    targets: Floats,
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
) -> Encoder:
    target = pd.Series(targets, table.index, name=layout.target)
    return measure_encoder(layout, pd.concat([table, target], axis=1), privacy_filter, stream)


def _fit_exactly(
    encoder: Encoder, inputs: NDArray[Any], targets: Floats, penalty: float
) -> tuple[float, ...]:
    from sklearn.linear_model import LogisticRegression, Ridge

    known = ~np.isnan(targets)
    classifies = bool(encoder.layout.classes)
    model = LogisticRegression(C=1 / penalty, max_iter=1000) if classifies else Ridge(penalty)
    # A column of zeros stands in for the features of a label holder that has none.
    padded = np.column_stack([inputs[known], np.zeros(known.sum())])
    model.fit(padded, encoder.targets(targets[known]))
    return tuple(np.append(model.intercept_, model.coef_)[:-1].tolist())


def _apply(weights: tuple[float, ...], inputs: NDArray[Any]) -> Floats:
    return np.asarray(weights[0] + inputs @ np.array(weights[1:]))
