"""What a run found and what it cost. `Result` is `result.json`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from fedsim.dp.events import Event, event_from_dict
from fedsim.errors import InputError
from fedsim.federation.metrics import is_rare
from fedsim.federation.statement import (
    Description,
    Epsilon,
    Record,
    RoundedScore,
    StatedGuarantee,
    Statement,
    round_up,
)
from fedsim.federation.thresholds import SHARES, Gains, threshold_of
from fedsim.plan.scenario import Report
from fedsim.reprs import abridged

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fedsim.federation.model import Model

# Past a quarter of the way from chance to perfect, a margin leaves nothing to learn from a score.
_WIDEST_MARGINS = {"auc": 0.125, "accuracy": 0.125, "r2": 0.25, "c_index": 0.125}
_MEANS = ("mean_predicted", "mean_observed", "calibration_gap")

StoredEvent = Annotated[
    Event,
    PlainValidator(lambda value: event_from_dict(value) if isinstance(value, dict) else value),
    PlainSerializer(lambda event: event.to_dict()),
]
Events = tuple[StoredEvent, ...]


class RoundRecord(Record):
    """One round. The time and counts are None where the guarantee needs the cohort kept secret.

    Attributes:
        round: Its number, from 1.
        status: Whether it changed the model.
        seconds: Its whole wall time, evaluation and checkpoint included.
        participants: How many sites' updates are in the model.
        dropped: How many sites were asked, and are not.
        dropped_sites: Their names.
        bytes: The payload in both directions.
        epsilon: What is spent so far, at the site furthest through its plan.
        loss: On held-out rows.
        metrics: The other scores on held-out rows.
        reason: Why the round aborted.
        simulated_seconds: When it ended by the scenario's [clock], if that is kept.

    Example:
        >>> def callback(record):
        ...     print(record.round, record.epsilon)
    """

    round: int
    status: Literal["completed", "aborted"]
    seconds: float | None
    participants: int | None
    dropped: int | None
    dropped_sites: tuple[str, ...] = ()
    bytes: int | None
    epsilon: Epsilon
    loss: float | None = None
    metrics: dict[str, float] = Field(default={})
    reason: str = ""
    simulated_seconds: float | None = Field(default=None, exclude_if=lambda value: value is None)


class LiveRound(RoundRecord):
    """What a callback is given. Its scores are noised, or missing, unless the run has no noise.

    Example:
        >>> def callback(record):
        ...     print(record.round, record.model.module)
    """

    _make_model: "Callable[[], Model]" = PrivateAttr()

    @cached_property
    def model(self) -> "Model":
        """A copy of the model that this round left, under the whole run's guarantee."""
        return self._make_model()


class StoppingCheck(Record):
    """One of [stopping]'s checks. `margin` covers its noise 19 times in 20."""

    round: int
    score: float | None  # None if the sites could not give one
    margin: float
    failed: bool


class SiteRecord(Record):
    """One site's public facts, and what its ledger holds."""

    name: str
    epsilon: Epsilon
    events: Events  # every release that touched its training rows
    held_out_events: Events = ()  # on disjoint rows, and never costlier than `events`
    rows: int  # for training; people, when the unit is a person
    held_out_rows: int
    weight: float  # its share of all sites' weight
    rounds: int  # those it was charged for; all planned ones when DP is off
    sampling_rate: float
    steps: int  # a round
    noise_multiplier: float


class AccountingStep(Record):
    """A link in the chain from single releases to the final epsilon."""

    purpose: Literal["preprocessing", "training", "score"]
    events: Events
    epsilon: Epsilon  # of this stage and those before it


class MaskingRecord(Record):
    cohort: int
    threshold: int
    neighbours: int  # cohort - 1 on the complete graph
    safe: bool = True  # False if the scenario chose too few neighbours to hide each update


class AccountedGuarantee(StatedGuarantee):
    """With the events behind it, and the figure against any other unit in one's place."""

    events: Events
    epsilon_replacement: Epsilon
    colluders: int


class RunPrivacy(AccountedGuarantee):
    """The guarantee in full, for the analyst. The headline is the worst-off unit's."""

    target_epsilon: Epsilon | None = None
    method: str  # the accountant that gave the bound
    stages: tuple[AccountingStep, ...]
    epsilon_if_masking_fails: Epsilon | None = None  # shared noise only
    attack_advantage: float  # the most that true- can exceed false-positive rate
    attack_true_positive_rates: dict[float, float]  # the most, by false-positive rate
    clip_norm: float | None
    masking: MaskingRecord | None
    sites: tuple[SiteRecord, ...]

    def guarantee(self) -> StatedGuarantee:
        """The part to share. The epsilon achieved has digits that follow from counts of rows."""
        target = self.target_epsilon
        epsilon = target if target and self.epsilon <= target else round_up(self.epsilon, figures=2)
        stated = self.model_dump(include=set(StatedGuarantee.model_fields))
        return StatedGuarantee.model_validate(stated | {"epsilon": epsilon})


class NoisedMetrics(Record):
    """Scores from one noised sum. `calibration_gap` is the mean predicted less that observed."""

    metrics: dict[str, float]
    margins: dict[str, float]  # 95% half-widths from the noise alone
    noised_rows: int | None = None  # that were no blanks

    def clear(self) -> dict[str, float]:
        """Every score whose margin leaves something to learn from it."""
        widest = {**_WIDEST_MARGINS, "calibration_slope": 0.5}
        widest |= dict.fromkeys(("sensitivity", "false_positive_rate"), 0.25)
        if "rmse" in self.metrics:  # the means are then in the target's units
            spread = self.metrics["rmse"]
            widest |= dict.fromkeys(("rmse", *_MEANS), spread / 2)
        return {
            name: value
            for name, value in self.metrics.items()
            if self.margins.get(name, 0.0) <= widest.get(name, 0.125)
        }


class NoisedScore(NoisedMetrics):
    """Scores from noised sums over held-out rows, with the public counts that they rest on."""

    rows: int
    epsilon: Epsilon
    deviation: float  # of the noise on each count
    # For two classes: noised rows by class (negative first) and bin of predicted probability.
    edges: tuple[float, ...] = ()  # from 0 to 1
    counts: tuple[tuple[float, ...], ...] = ()
    threshold: float = 0.5  # of the sensitivity and the false-positive rate
    # For survival, by band of rising risk: the events in the intervals that end at these times, the
    # rows censored in each, and those that outlast them.
    times: tuple[float, ...] = ()
    life_table: tuple[tuple[float, ...], ...] = ()
    groups: dict[str, NoisedMetrics] = Field(default={})
    # For a Dataset: what each metric was clipped to, and those that often lay beyond it.
    bounds: dict[str, tuple[float, float]] = Field(default={})
    clipped: tuple[str, ...] = ()

    @model_serializer(mode="wrap")
    def _as_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Leaves out what its task, or the release that made it, does not have."""
        kept = {*self.model_fields_set, "edges", "counts"}
        return {name: value for name, value in dump(self).items() if name in kept}

    def gains(self) -> Gains | None:
        """For two classes, if both stand out of the noise."""
        return Gains.of_noised(self.edges, self.counts, self.deviation)

    def group_metrics(self) -> dict[str, dict[str, float]]:
        """Each group's scores, with its noised count as `rows`."""
        return {
            name: {"rows": group.noised_rows or 0, **group.metrics}
            for name, group in self.groups.items()
        }

    def informative(self) -> dict[str, float]:
        """The scores that stand out of the noise, less accuracy where the outcome is rare."""
        if self.bounds:
            widest = {n: (b[1] - b[0]) / 8 for n, b in self.bounds.items() if n not in self.clipped}
            return {n: v for n, v in self.metrics.items() if self.margins[n] <= widest.get(n, -1)}
        names = [
            name
            for name, widest in _WIDEST_MARGINS.items()
            if name in self.metrics and self.margins.get(name, 0.0) <= widest
        ]
        if self.counts and is_rare(self.metrics):
            names = [name for name in names if name != "accuracy"]
        if "r2" in names:
            names.append("rmse")
        return {name: self.metrics[name] for name in names}


class Decision(Record):
    """The threshold, and what chose it. One for a share to review may be read from exact rows."""

    threshold: float = 0.5
    miss_cost: float | None = None
    review_share: float | None = None  # None too if the held-out rows could give no threshold

    @classmethod
    def of(cls, rule: Report, held_out: "HeldOut | None", score: NoisedScore | None) -> "Decision":
        """By the exact rows where there are any, or else by the noised counts."""
        if not rule.review_share:
            return cls(threshold=rule.public_threshold, miss_cost=rule.miss_cost)
        if held_out:
            threshold = threshold_of(rule, held_out.predictions)
        elif score and (gains := score.gains()):
            threshold = float(gains.thresholds(rule.review_share))
        else:
            return cls()
        return cls(threshold=threshold, review_share=rule.review_share)

    @property
    def why(self) -> str:
        """What chose the threshold, in a few words; or nothing, if it was given."""
        if self.review_share:
            return f"to review {100 * self.review_share:.4g}% of rows"
        return f"a miss costs {self.miss_cost:g} false alarms" if self.miss_cost else ""


class Result(Description):
    """A finished run, for the analyst alone. `statement()` is the part that may be shared.

    Attributes:
        planned_rounds: How many rounds the plan had.
        completed_rounds: How many changed the model.
        privacy: The guarantee in full, with each site's events.
        noised_score: Held-out scores that the guarantee covers, if the sites could give them.
        format: The version of result.json.
        metrics: The final model's scores on held-out rows.
        groups: Those scores for each value of `data.group_column`.
        decision: The threshold that [report] gives or chooses, and how.
        metrics_are_exact: False in a deployment, where they are `noised_score`'s.
        rounds: A record of each round.
        checks: The noised scores by which [stopping] judged them.
        kept_round: The round whose model this is, if [stopping] went back to an earlier one.
        test_sites: The sites that were held out whole.
        notes: What the analyst should know.
        folder: The run's folder.

    Example:
        >>> import fedsim
        >>> study = {"data": {"generate": {"rows": 600}}, "report": {"pages": False}}
        >>> result = fedsim.run(study, engine="local")
        >>> "auc" in result.metrics, result.statement().privacy.epsilon
        (True, 3.0)
    """

    planned_rounds: int
    completed_rounds: int = 0
    privacy: RunPrivacy
    noised_score: NoisedScore | None
    format: Literal[1] = 1
    metrics: dict[str, float]
    groups: dict[str, dict[str, float]] = Field(default={})
    decision: Decision = Field(default_factory=Decision)
    metrics_are_exact: bool = True
    rounds: tuple[RoundRecord, ...]
    checks: tuple[StoppingCheck, ...] = ()
    kept_round: int | None = None
    test_sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    folder: Path = Field(default=Path(), exclude=True)
    _held_out: "HeldOut | None" = PrivateAttr(default=None)
    _item_scores: "ItemScores | None" = PrivateAttr(default=None)
    _model: "Model | None" = PrivateAttr(default=None)

    @property
    def simulated_seconds(self) -> float | None:
        """How long the rounds took by the scenario's [clock], if that is kept."""
        return self.rounds[-1].simulated_seconds if self.rounds else None

    @property
    def held_out(self) -> "HeldOut | None":
        """The predictions on held-out rows, in the process that made the run."""
        return self._held_out

    @property
    def item_scores(self) -> "ItemScores | None":
        """For a Dataset, each held-out item's exact metrics, in the process that made the run."""
        return self._item_scores

    @property
    def model(self) -> "Model":
        """The trained model, as `load_model` gives it."""
        if self._model is None:
            from fedsim.federation.model_loading import load_model

            self._model = load_model(self.folder)
        return self._model

    def attach(self, model: "Model", held_out: "HeldOut | ItemScores | None") -> None:
        """Keeps in memory what the run has at hand.

        Args:
            model: The trained model.
            held_out: Its predictions, or its scores on a Dataset, if the run holds the rows.
        """
        self._model = model
        if isinstance(held_out, ItemScores):
            self._item_scores = held_out
        else:
            self._held_out = held_out

    @property
    def threshold(self) -> float:
        """The one that [report] gives or chooses. It is never part of the model."""
        return self.decision.threshold

    def gains(self, shares: Sequence[float] = SHARES) -> "pd.DataFrame":
        """Says what reviewing only the likeliest rows would catch. It is not private.

        A deployment, or a result loaded from disk, has it from the noised counts.

        Args:
            shares: The shares of the rows that might be reviewed.

        Returns:
            For each: the `threshold`, the share `flagged`, the share of positives `caught`, the
            `precision` and the `lift`.
        """
        if not (gains := self.gains_of(self.held_out)):
            raise InputError("Gains need two classes, each with enough held-out rows to show.")
        return gains.table(shares)

    def gains_of(self, held_out: "HeldOut | None") -> Gains | None:
        """Finds the whole curve of gains.

        Args:
            held_out: Exact predictions, or None for the noised counts.

        Returns:
            The curve, or None without two classes that both show.
        """
        if held_out is None or len(self.classes) != 2:
            return self.noised_score.gains() if self.noised_score else None
        return Gains.of_rows(held_out.predictions[:, 1], held_out.targets == 1)

    def figures(self, *, threshold: float | None = None) -> dict[str, "Figure"]:
        """The report's charts as new matplotlib Figures, by title. They are not private.

        Held-out predictions are never stored, so a result loaded from disk has only the curves that
        its noised counts give.

        Args:
            threshold: The probability that the curves mark. By default the run's.

        Returns:
            The figures, as in `result.figures()["Held-out score"].savefig("score.pdf")`.
        """
        from fedsim.report.run.page import run_figures

        return run_figures(self, threshold=self.threshold if threshold is None else threshold)

    def statement(self) -> Statement:
        """The part that may be shared with the model."""
        scores = None
        if noised := self.noised_score:
            scores = {
                name: RoundedScore.of(value, noised.margins.get(name, 0.0))
                for name, value in noised.informative().items()
            }
        described = self.model_dump(include=set(Description.model_fields))
        return Statement(**described, privacy=self.privacy.guarantee(), scores=scores)

    def __repr__(self) -> str:
        from fedsim.report.notebook import result_text

        return result_text(self)

    def _repr_html_(self) -> str:
        from fedsim.report.notebook import result_html

        return result_html(self)


@dataclass(frozen=True)
class HeldOut:
    """The final model's predictions on the held-out rows. They are never stored."""

    # [rows, classes] probabilities, [rows] values, or [rows, 2, 12] times and cumulative hazards
    predictions: NDArray[np.floating]
    targets: NDArray[Any]  # for survival, times that are negative where the row was censored
    sites: NDArray[np.integer]  # positions in `RunPrivacy.sites`
    groups: NDArray[Any] | None
    persons: NDArray[np.integer] | None = None

    __repr__ = abridged


@dataclass(frozen=True)
class ItemScores:
    """The final model's metrics on a Dataset's held-out items. They are never stored."""

    names: tuple[str, ...]
    values: NDArray[np.float64]  # [items, names], and not finite where one fails
    sites: NDArray[np.integer]  # positions in `RunPrivacy.sites`, in order

    __repr__ = abridged

    def means(self) -> dict[str, float]:
        """Of each metric that some item has."""
        defined = zip(self.names, (own[np.isfinite(own)] for own in self.values.T), strict=True)
        return {name: float(own.mean()) for name, own in defined if own.size}

    def table(self) -> "pd.DataFrame":
        """A row for each item, indexed by its site's position, with NaN where a metric fails."""
        import pandas as pd

        values = np.where(np.isfinite(self.values), self.values, np.nan)
        return pd.DataFrame(values, pd.Index(self.sites, name="site"), list(self.names))
