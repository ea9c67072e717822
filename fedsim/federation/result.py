"""What a run found and what it cost. `Result` is `result.json`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
)

from fedsim.dp.events import Event, event_from_dict

if TYPE_CHECKING:
    from fedsim.federation.model import Model

# JSON has no infinity: an epsilon of null there means no guarantee.
Epsilon = Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)]
StoredEvent = Annotated[
    Event,
    PlainValidator(lambda value: event_from_dict(value) if isinstance(value, dict) else value),
    PlainSerializer(lambda event: event.to_dict()),
]
Events = tuple[StoredEvent, ...]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class RoundRecord(Record):
    """One round. The time and counts are None where the guarantee needs the cohort kept secret."""

    round: int
    status: Literal["completed", "aborted"]
    seconds: float | None  # the whole wall time, evaluation and checkpoint included
    participants: int | None  # sites whose update is in the model
    dropped: int | None
    dropped_sites: tuple[str, ...] = ()
    bytes: int | None  # payload in both directions
    epsilon: Epsilon  # so far, at the site furthest through its plan
    loss: float | None = None  # on held-out rows
    metrics: dict[str, float] = Field(default={})
    reason: str = ""  # why the round aborted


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


class Stage(Record):
    """A link in the chain from single releases to the final epsilon."""

    purpose: Literal["preprocessing", "training", "score"]
    events: Events
    epsilon: Epsilon  # of this stage and those before it


class Masking(Record):
    cohort: int
    threshold: int
    neighbours: int  # cohort - 1 on the complete graph
    safe: bool = True  # False if the scenario chose too few neighbours to hide each update


class Privacy(Record):
    """The guarantee that covers `model/`. The headline is the worst-off unit's."""

    private: bool
    not_private_because: str = ""
    epsilon: Epsilon
    delta: float
    unit: Literal["record", "person", "site"]
    neighbours: str  # in words
    noise: Literal["local", "shared", "central"]
    holds_against: str  # in words
    target_epsilon: Epsilon | None = None
    method: str  # the accountant that gave the bound
    events: Events  # behind the headline
    stages: tuple[Stage, ...]
    epsilon_replacement: Epsilon
    epsilon_if_masking_fails: Epsilon | None = None  # shared noise only
    attack_advantage: float  # the most that true- can exceed false-positive rate
    attack_true_positive_rates: dict[float, float]  # the most, by false-positive rate
    clip_norm: float | None
    colluders: int
    max_sites_per_person: int
    masking: Masking | None
    sites: tuple[SiteRecord, ...]


class NoisedScore(Record):
    """Scores from noised sums over held-out rows. They are covered by the guarantee."""

    metrics: dict[str, float]  # accuracy and, for two classes, auc; or rmse and r2
    margins: dict[str, float]  # 95% half-widths from the noise alone
    rows: int
    epsilon: Epsilon
    deviation: float  # of the noise on each count
    # For two classes: noised rows by class (negative first) and bin of predicted probability.
    edges: tuple[float, ...] = ()  # from 0 to 1
    counts: tuple[tuple[float, ...], ...] = ()


class Statement(Record):
    """Everything that may be shared: public facts and charged releases, and nothing else."""

    name: str
    status: Literal["completed", "diverged"]
    task: Literal["classification", "regression"]
    target: str
    classes: tuple[str, ...]
    columns: dict[str, str]  # kind by name
    declared_columns: tuple[str, ...]
    architecture: str  # in words
    parameters: int
    strategy: str
    planned_rounds: int
    completed_rounds: int = 0
    partition_reads_labels: bool  # building that simulated world is outside the guarantee
    privacy: Privacy
    noised_score: NoisedScore | None


class Result(Statement):
    """A finished run. `metrics` and `rounds` hold exact scores: they are for the analyst alone."""

    format: Literal[1] = 1
    metrics: dict[str, float]
    metrics_are_exact: bool = True  # False in a deployment, where they are `noised_score`'s
    rounds: tuple[RoundRecord, ...]
    test_sites: tuple[str, ...] = ()  # held out whole
    notes: tuple[str, ...] = ()
    folder: Path = Field(default=Path(), exclude=True)
    _held_out: "HeldOut | None" = PrivateAttr(default=None)
    _model: "Model | None" = PrivateAttr(default=None)

    @property
    def held_out(self) -> "HeldOut | None":
        """The predictions on held-out rows, in the process that made the run."""
        return self._held_out

    @property
    def model(self) -> "Model":
        if self._model is None:
            from fedsim.federation.model import load_model

            self._model = load_model(self.folder)
        return self._model

    def attach(self, model: "Model", held_out: "HeldOut | None") -> None:
        self._model, self._held_out = model, held_out

    def statement(self) -> Statement:
        return Statement(**{name: getattr(self, name) for name in Statement.model_fields})


@dataclass(frozen=True)
class HeldOut:
    """The final model's predictions on the held-out rows. They are never stored."""

    predictions: NDArray[np.floating]  # [rows, classes] probabilities, or [rows] values
    targets: NDArray[Any]
    sites: NDArray[np.integer]  # positions in `Privacy.sites`
    groups: NDArray[Any] | None
    persons: NDArray[np.integer] | None = None
