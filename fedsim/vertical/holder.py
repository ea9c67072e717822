"""The label holder's side of a vertical federation. Only its label signal ever leaves it."""

import math
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, ndtri

from fedsim.data.encoding import Encoder, find_encoder
from fedsim.data.pool import Pool, has_target
from fedsim.data.population import Indices, Layout
from fedsim.data.splits import Mask
from fedsim.data.targets import arranged
from fedsim.dp.discovery import OTHER, TableCounts
from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError
from fedsim.settings import Settings
from fedsim.vertical import mechanisms
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import ABSENT, Party, discovering, encode, layout_among, unit_rows

DISCOVERY_SHARE = 0.5  # more than a lending party's, since the target has to be found too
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
        if not any(blend):  # with nothing to blend by, its own model stands
            blend = (0.0, 1.0, *blend[2:])
        return self.model_copy(update={"blend": blend})


def targets_of(pool: Pool, layout: Layout) -> Floats:
    """Each row's class or value; NaN where it has none, or a label that is not of the layout."""
    targets = pool.targets_by(layout)
    return np.where(has_target(targets), targets, np.nan)


def too_many_classes(target: str, count: int) -> InputError:
    return InputError(
        f"The target {target!r} has {count} classes, and a vertical model takes two. "
        "Name the --positive ones, or for a quantity pass --task regression."
    )


def exact_encoder(layout: Layout, table: pd.DataFrame, targets: Floats) -> Encoder:
    return _find_encoder(layout, table, targets, PrivacyFilter(rho=math.inf), SecretStream())


def fit_alone(layout: Layout, table: pd.DataFrame, targets: Floats) -> HolderPart:
    """A linear model of these rows with no noise."""
    encoder = exact_encoder(layout, table, targets)
    weights = _fit_exactly(encoder, encode(encoder, table), targets, OWN_PENALTY)
    return HolderPart(encoder=encoder, weights=weights)


def make_signal(
    holder: Party, *, fitted: Mask, told: Mask, terms: PartyTerms, stream: SecretStream
) -> tuple[Layout, Floats]:
    """The layout that the people outside `told` show, and the label signal of those in it.

    The signal comes from a private model of the people in `fitted`, none of whom is in `told`.
    """
    privacy_filter = terms.fit_filter()
    with discovering(privacy_filter, DISCOVERY_SHARE) as lent:
        found = layout_among(holder, np.flatnonzero(~told), lent, stream)
        layout = _with_two_classes(found, holder.pool)
        table, targets = holder.table(layout), targets_of(holder.pool, layout)
        encoder = _find_encoder(layout, table[~told], targets[~told], lent, stream)
    blank, logistic = np.isnan(targets), bool(layout.classes)
    if not logistic:
        targets = np.where(blank, np.nan, encoder.targets(targets) / TARGET_REACH)
    rows = unit_rows(encoder, table)
    rows[blank] = 0
    weights = mechanisms.fit_linear(
        rows[fitted],
        targets[fitted],
        privacy_filter,
        stream,
        logistic=logistic,
        penalty=PRIVATE_PENALTY,
    )
    outputs = rows[told] @ weights
    return layout, mechanisms.label_signal(targets[told], outputs, terms, stream, logistic=logistic)


def evidence_of(levels: Indices, terms: PartyTerms) -> Floats:
    """Two inputs for each party's level, which are zero where the party lacks the person."""
    normal = ndtri((np.arange(terms.score_levels) + 0.5) / terms.score_levels)
    bend = normal**2 - np.mean(normal**2)
    return np.hstack([np.where(levels == ABSENT, 0, shape[levels]) for shape in (normal, bend)])


def _with_two_classes(layout: Layout, pool: Pool) -> Layout:
    """Beside two named classes, a row whose label is too rare to name is taken as blank."""
    if len(layout.classes) <= 2:
        return layout
    named = [label for label in layout.classes if label != OTHER]
    if len(named) > 2:
        raise too_many_classes(layout.target, len(named))
    return layout.model_copy(update={"classes": arranged(named, pool.data, layout.target)})


def _find_encoder(
    layout: Layout,
    table: pd.DataFrame,
    targets: Floats,
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
) -> Encoder:
    """A row with no target is among the public number of rows, and in no noisy count."""
    target = pd.Series(targets, table.index, name=layout.target)
    filled = pd.concat([table, target], axis=1)[~np.isnan(targets)]
    return find_encoder(layout, TableCounts(filled, privacy_filter, stream), rows=len(table))


def _fit_exactly(
    encoder: Encoder, inputs: NDArray[Any], targets: Floats, penalty: float
) -> tuple[float, ...]:
    from sklearn.linear_model import LogisticRegression, Ridge

    known = ~np.isnan(targets)
    classifies = bool(encoder.layout.classes)
    if len(np.unique(targets[known])) < 2:  # a rare label may miss the group
        return tuple(np.zeros(1 + inputs.shape[1]).tolist())
    model = LogisticRegression(C=1 / penalty, max_iter=1000) if classifies else Ridge(penalty)
    # A column of zeros stands in for the features of a label holder that has none.
    padded = np.column_stack([inputs[known], np.zeros(known.sum())])
    model.fit(padded, encoder.targets(targets[known]))
    return tuple(np.append(model.intercept_, model.coef_)[:-1].tolist())


def _apply(weights: tuple[float, ...], inputs: NDArray[Any]) -> Floats:
    return np.asarray(weights[0] + inputs @ np.array(weights[1:]))
