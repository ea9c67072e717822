"""What a row adds to each of boosting's sums. Whatever it is, the site's own clipping bounds it."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedsim.boosting.ensemble import DEPTH, Codes, Ensemble, Scorer, Whole
from fedsim.boosting.loss import residuals
from fedsim.calibrated.row_sums import Block, RowSum, Seen
from fedsim.data.encoding import Encoder
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays, CodedTable, Factored, Query
from fedsim.dp.queries.query import FACTOR_PARTS
from fedsim.errors import ProtocolError

FARTHEST_TARGET = 1000.0  # deviations
MOST_TREES_A_ROUND = 100
SLOPE_WEIGHT = 0.5
FACTORS = "factors"


def width_of(encoder: Encoder) -> int:
    """The number of scores: one for an amount or two classes, and otherwise one a class."""
    return 1 if encoder.outputs == 2 else encoder.outputs


def bins_of(encoder: Encoder) -> Whole:
    return np.array([each.size for each in encoder.binned], np.int64)


def packed(factors: Sequence[Floats]) -> Arrays:
    """Square factors that are `on_grid`, as a `TableGradient` is sent them."""
    return {FACTORS: np.concatenate([each.ravel() * FACTOR_PARTS for each in factors]).astype("i2")}


class BoostingSum(Query):
    """A sum over rows as the `encoder` bins them, and as the request's model scores them."""

    encoder: Encoder

    @property
    def columns(self) -> tuple[str, ...]:
        return (*(each.column for each in self.encoder.columns), self.encoder.layout.target)

    def _seen(self, rows: CodedTable, public: Arrays) -> tuple[Ensemble, Scorer, Floats]:
        """The model; the rows' bins; and their targets, as [outputs, rows]."""
        encoder = self.encoder
        if not 0 < len(encoder.binned) == len(encoder.columns) == len(set(self.columns)) - 1:
            raise ProtocolError("The request's encoder does not bin each of its columns once.")
        model = Ensemble.sent_in(public, bins=bins_of(encoder), width=width_of(encoder))
        scorer = rows.derived(encoder.binned, lambda _: Scorer(self._codes(rows)))
        return model, scorer, rows.derived(encoder, self._targets)

    def _codes(self, rows: CodedTable) -> Codes:
        return np.array([each.codes(rows.table).astype(np.uint8) for each in self.encoder.binned])

    def _targets(self, rows: CodedTable) -> Floats:
        layout, scale = self.encoder.layout, self.encoder.target
        if not layout.classes:
            return scale.apply(rows.numbers(layout.target), limit=FARTHEST_TARGET)[None]
        # By each cell alone. The request may name any column, whose categories are then private.
        labels = rows.table[layout.target]
        return np.array([labels.isin([each]) for each in layout.classes], float)


class ResidualSum(BoostingSum):
    """A sum of `residuals`, of which an amount's are cut at `farthest`."""

    farthest: float = Field(default=1.0, gt=0)


class TableGradient(ResidualSum):
    """Each row's residual times its features: its bin's row of each factor, and a constant."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (int(bins_of(self.encoder).sum()) + 1, width_of(self.encoder))

    def per_row(self, rows: CodedTable, public: Arrays) -> Factored:
        model, scorer, targets = self._seen(rows, public)
        sizes, flat = np.append(model.bins, 1), public.get(FACTORS, np.zeros(0))
        if flat.shape != (sizes @ sizes,):
            raise ProtocolError("The request's factors do not fit its columns.")
        parts = np.split(flat / FACTOR_PARTS, np.cumsum(sizes**2)[:-1])
        factors = [part.reshape(size, size) for part, size in zip(parts, sizes, strict=True)]
        picks = [*scorer.codes, np.zeros(len(rows), np.uint8)]
        found = residuals(targets, scorer.scores(model), farthest=self.farthest)
        return Factored(factors, picks, found.values, reach=1.0)


class LeafSums(ResidualSum):
    """The residuals and their slopes in each leaf of the model's last `trees`."""

    trees: int = Field(ge=1, le=MOST_TREES_A_ROUND)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.trees, 2**DEPTH, width_of(self.encoder) + 1)

    @property
    def l2_bound(self) -> float:
        return math.sqrt(self.trees) * math.hypot(1, SLOPE_WEIGHT / 2)

    def per_row(self, rows: CodedTable, public: Arrays) -> Factored:
        model, scorer, targets = self._seen(rows, public)
        if (first := len(model.leaves) - self.trees) < 0:
            raise ProtocolError("The request's model lacks its trees.")
        found = residuals(targets, scorer.scores(model, trees=first), farthest=self.farthest)
        picks = [scorer.leaves(model, tree) for tree in range(first, len(model.leaves))]
        weights = np.vstack([found.values, SLOPE_WEIGHT * found.slopes])
        return Factored([np.eye(2**DEPTH)] * self.trees, picks, weights)


class ScoreSum(BoostingSum):
    """One of calibrated training's sums of targets and scores. A block is (width, bound, share)."""

    function: Literal["classes", "location", "spread", "scores", "slope", "errors"]
    blocks: tuple[tuple[PositiveInt, PositiveFloat, PositiveFloat], ...] = Field(max_length=2)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(width for width, _, _ in self.blocks),)

    def per_row(self, rows: CodedTable, public: Arrays) -> Factored:
        model, scorer, targets = self._seen(rows, public)
        scores = scorer.scores(model)
        scores = np.vstack([-scores / 2, scores / 2]) if len(targets) == 2 else scores
        # An array with an entry for each row would tie a row's part to its place among the others.
        short = {n: each for n, each in public.items() if each.shape in ((1,), (len(targets),))}
        asked = RowSum(self.function, tuple(Block(*each) for each in self.blocks), short)
        try:
            vectors = asked.vectors(Seen(np.zeros(0, "f"), targets.T, scores.T), bounded=True)
        except (LookupError, ValueError):
            raise ProtocolError("The request's sum does not fit the model.") from None
        return Factored([np.ones((1, 1))], [np.zeros(len(rows), np.uint8)], vectors.T)
