"""A calibrated run's sums. Each answer is kept, so that a resumed run replays it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedsim.calibrated.basis import Weights
from fedsim.calibrated.last_step import last_step
from fedsim.calibrated.row_sums import Ask, Mean, RowSum
from fedsim.clients.messages import ARRAYS, BASIS, ROW_SUM, VALUES, pack, row_sum_records
from fedsim.dp.floats import Floats
from fedsim.errors import ProtocolError
from fedsim.federation.channel import Channel
from fedsim.federation.progress import Progress
from fedsim.federation.surveys import server_stream
from fedsim.plan.plan import Plan
from fedsim.plan.tuning import Tuning, of_filled_rows


@dataclass
class Calibration:
    """`save` makes the progress durable. Nothing is done if the plan has no sums."""

    plan: Plan
    channel: Channel
    progress: Progress
    save: Callable[[], object]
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
        method = self.plan.method
        return method is not None and len(self.progress.answers) > method.sums_before

    def finish(self) -> bool:
        """Takes the last step, and says whether one was due."""
        method, progress, tuning = self.plan.method, self.progress, self.progress.tuning
        trained = any(record.status == "completed" for record in progress.rounds)
        if self._finished or not (method and tuning and self.plan.noised and trained):
            return False
        model = {
            ARRAYS: pack({VALUES: tuning.untilted(progress.trained_weights)}),
            BASIS: pack(tuning.basis.arrays()),
        }
        ask = of_filled_rows(self._asker(method.sums_before, model), tuning.target)
        level, slope = last_step(ask, method, tuning.target)
        progress.tuning, self._finished = replace(tuning, level=level, slope=slope), True
        return True

    def _asker(self, first: int, model: dict[str, ArrayRecord]) -> Ask:
        numbers, answers = count(first), self.progress.answers

        def ask(query: RowSum) -> list[Mean] | None:
            number = next(numbers)
            if number == len(answers):
                answers.append(
                    self._answer(number, RecordDict({**model, **row_sum_records(query)}))
                )
                self.save()
            answer = answers[number]
            return query.means(Mean(answer[1:], float(answer[0]))) if answer.size else None

        return ask

    def _answer(self, number: int, content: RecordDict) -> Floats:
        """The noise's deviation and then the sum, over the rows that answered. Empty if lost."""
        plan = self.plan
        noise = {site: plan.row_sum_noise(site, number) for site in sorted(plan.summed)}
        try:
            total, deviation, counted = self.channel.noisy_total(
                ROW_SUM, number, noise, content, stream=server_stream(plan, ROW_SUM, number)
            )
        except ProtocolError:
            return np.zeros(0)
        mean: Floats = np.append(deviation, total) / sum(plan.sites[site].rows for site in counted)
        return mean
