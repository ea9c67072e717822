"""A calibrated run's sums, and those that fit a survival model's curves."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from fedsim.calibrated.basis import Weights
from fedsim.calibrated.last_step import last_step
from fedsim.calibrated.row_sums import Ask, Mean, RowSum
from fedsim.calibrated.survival import refit_baseline
from fedsim.computations.training.progress import Progress
from fedsim.core.aggregator import Aggregator
from fedsim.dp.queries import Arrays
from fedsim.errors import ProtocolError
from fedsim.plan.calibrated import sum_shares
from fedsim.plan.costs import CALIBRATION
from fedsim.plan.model_queries import BASIS, WEIGHTS, CalibrationSum
from fedsim.plan.plan import Plan
from fedsim.plan.tuning import Tuning, of_filled_rows


@dataclass
class Calibration:
    """Nothing is done if the plan has no sums. `lost` counts those that got no answer."""

    plan: Plan
    aggregator: Aggregator
    progress: Progress
    lost: int = 0
    _finished: bool = False

    def begin(self, first_weights: Weights) -> None:
        progress = self.progress
        if self.plan.method:
            progress.tuning = Tuning.measure(self._asker(0, {}), self.plan, progress.encoder)
            if not progress.rounds:
                progress.weights = progress.tuning.start(first_weights)

    @property
    def has_ended_training(self) -> bool:
        """Whether the last step has begun, after which the weights must stay as they are."""
        return bool(self.plan.summed) and self.aggregator.has_answer(CALIBRATION, self._before)

    @property
    def _before(self) -> int:
        return self.plan.method.sums_before if self.plan.method else 0

    def finish(self) -> bool:
        """Takes the last step, and says whether one was due."""
        method, progress, tuning = self.plan.method, self.progress, self.progress.tuning
        trained = any(record.status == "completed" for record in progress.rounds)
        if (first := progress.encoder.baseline) and trained and not self._finished:
            metadata, unit = self.plan.metadata, self.plan.scenario.privacy.unit
            progress.baseline = refit_baseline(
                self._asker(self._before, {WEIGHTS: progress.released_weights}),
                first,
                units=metadata.units(sorted(self.plan.summed), unit=unit),
                columns=metadata.layout.feature_count,
            )
            self._finished = True
            return True
        if self._finished or not (method and tuning and self.plan.noised and trained):
            return False
        model = {
            WEIGHTS: tuning.untilted(progress.trained_weights),
            **{BASIS + name: each for name, each in tuning.basis.arrays().items()},
        }
        ask = of_filled_rows(self._asker(method.sums_before, model), tuning.target)
        level, slope = last_step(ask, method, tuning.target)
        progress.tuning, self._finished = replace(tuning, level=level, slope=slope), True
        return True

    def _asker(self, first: int, model: Arrays) -> Ask:
        plan, numbers = self.plan, count(first)
        planned = sum_shares(plan.metadata, plan.method)
        shares = np.divide(planned, sum(planned) or 1).tolist()
        self.aggregator.skip(CALIBRATION, first)

        def ask(query: RowSum) -> list[Mean] | None:
            public = {**model, **{name: np.atleast_1d(v) for name, v in query.public.items()}}
            asked, share = CalibrationSum.of(query), shares[next(numbers)]
            try:
                (total,) = self.aggregator.sum(
                    CALIBRATION, [asked], public=public, shares=[share], optional=True
                )
            except ProtocolError:
                self.lost += 1
                return None
            rows = plan.metadata.units(total.sites, unit=plan.scenario.privacy.unit)
            return query.means(Mean(total.values / rows, total.deviation / rows))

        return ask
