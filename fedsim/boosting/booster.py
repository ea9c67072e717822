"""A boosted fit from first sum to last: the target, the tables, the trees, and the last step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsim.boosting.ensemble import Ensemble
from fedsim.boosting.loss import Loss, as_scores
from fedsim.boosting.queries import (
    BoostingSum,
    LeafSums,
    ScoreSum,
    TableGradient,
    bins_of,
    packed,
    width_of,
)
from fedsim.boosting.schedule import TREES_A_ROUND, Schedule
from fedsim.boosting.tables import Tables
from fedsim.boosting.trees import Trees
from fedsim.calibrated.last_step import last_step
from fedsim.calibrated.method import Method
from fedsim.calibrated.row_sums import Ask, Mean, RowSum
from fedsim.calibrated.targets import measure_amount, measure_classes
from fedsim.data.encoding import Encoder
from fedsim.dp.queries import Arrays

# Asks for a sum at a share of the budget. It gives the mean over the rows of the sites that
# answered, so that a dropout does not shrink it, or None if the sum was lost.
AskMean = Callable[[BoostingSum, Arrays, float], Mean | None]

WEIGHTS_A_COLUMN = 2  # in effect, by which the last step allows for overfitting
FAR_SLOPE = 1.25  # from which one step falls short, as it does for nearly separable classes


class Booster:
    """Measures the target at once. Then call `play` for each round, and `finish`.

    Args:
        encoder: The columns' bins, and the target's scale.
        method: The public facts.
        ask: The only way to the rows.
        directions: For the columns whose tables must rise (1) or fall (-1). No tree splits them,
            so the whole model is monotone in them.
        random: Draws the trees.
        trees: Whether it may have trees, where the budget bears them.
    """

    def __init__(
        self,
        encoder: Encoder,
        method: Method,
        ask: AskMean,
        *,
        directions: Mapping[str, int],
        random: np.random.Generator,
        trees: bool = True,
    ) -> None:
        self._encoder, self._method, self._ask, self._random = encoder, method, ask, random
        columns, classes = encoder.binned, len(encoder.layout.classes)
        signs = [directions.get(column.column, 0) for column in columns]
        self._free = np.array([c.size > 1 and not s for c, s in zip(columns, signs, strict=True)])
        trees = trees and bool(self._free.any())
        self._schedule = Schedule.of(method, constrained=len(directions), allowed=trees)
        self._played, self._filled = 0, 1.0
        self._trees: Trees | None = None
        self._finished: Ensemble | None = None

        blank = Ensemble.constant(bins_of(encoder), np.zeros(width_of(encoder)))
        asker = self._asker(blank, method.target_shares)
        if classes:
            target = measure_classes(asker, method, classes=classes)
        else:
            target, scale = measure_amount(asker, method, encoder), encoder.target
            centre = scale.centre + target.shift * scale.deviation
            zoomed = {"centre": centre, "deviation": scale.deviation * target.stretch}
            self._encoder = encoder.model_copy(update={"target": scale.model_copy(update=zoomed)})
        self._target, self._filled, self._loss = target, target.filled, Loss.of(target, method)
        start = replace(blank, intercept=as_scores(target.constant))
        steps = self._schedule.table_rounds
        self._tables = Tables(columns, start, self._loss, directions=signs, steps=steps)

    @property
    def model(self) -> Ensemble:
        """What the run would give if it ended now, in the units of the given encoder."""
        model = self._finished or self._fitted
        return model.rescaled(np.array(self._target.shift), self._target.stretch)

    def play(self) -> None:
        """Plays the next round. If its sum is lost, the model stays as it was."""
        encoder, tables, farthest = self._encoder, self._tables, self._loss.farthest
        share = self._schedule.round_shares[self._played]
        self._played += 1
        if self._played <= self._schedule.table_rounds:
            gradient = TableGradient(encoder=encoder, farthest=farthest)
            public = {**tables.ahead.sent(), **packed(tables.factors)}
            tables.step(self._mean(gradient, public, share))
            return
        if self._trees is None:
            weights = (tables.deviations() + 1e-9) * self._free
            self._trees = Trees(
                encoder.binned, tables.model, self._loss, weights=weights, random=self._random
            )
        drawn = self._trees.drawn(TREES_A_ROUND)
        leaves = LeafSums(encoder=encoder, farthest=farthest, trees=TREES_A_ROUND)
        if found := self._mean(leaves, drawn.sent(), share):
            self._trees.keep(drawn, found)

    def finish(self) -> None:
        """Corrects the scores' level and slope, which early stopping and clipping leave off."""
        model, method = self._fitted, self._method
        method = replace(method, columns=WEIGHTS_A_COLUMN * method.columns)
        for part in self._schedule.last_step_parts if method.noise else ():
            asker = self._asker(model, [part * each for each in self._schedule.last_step_shares])
            level, slope = last_step(asker, method, self._target)
            self._finished = model = model.rescaled(as_scores(level), slope)
            if slope < FAR_SLOPE:
                break

    @property
    def _fitted(self) -> Ensemble:
        return (self._trees or self._tables).model

    def _mean(self, query: BoostingSum, public: Arrays, share: float) -> Mean | None:
        """Over the rows that have a target."""
        found = self._ask(query, public, share)
        return found and Mean(found.values / self._filled, found.deviation / self._filled)

    def _asker(self, model: Ensemble, shares: Sequence[float]) -> Ask:
        left = iter(shares)

        def ask(asked: RowSum) -> list[Mean] | None:
            fields = {"encoder": self._encoder, "function": asked.function, "blocks": asked.blocks}
            query = ScoreSum.model_validate(fields)
            public = {name: np.atleast_1d(each) for name, each in asked.public.items()}
            found = self._mean(query, {**model.sent(), **public}, next(left))
            return found and asked.means(found)

        return ask
