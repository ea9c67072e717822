"""What `model/` says of its run.

No type here has a field for a site's name, a count of rows or sites, or anything that the planner
derives from those: rounds, sampling rates, noise, the clip norm, events or the epsilon achieved.
"""

import math
from decimal import ROUND_CEILING, Decimal
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from fedsim.reprs import abridged, shown, summary

if TYPE_CHECKING:
    from fedsim.federation.model import ModelCard

# JSON has no infinity: an epsilon of null there means no guarantee.
Epsilon = Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    __repr__ = abridged

    def __str__(self) -> str:
        return repr(self)


class StatedGuarantee(Record):
    """A run's guarantee as it is stored and shared: who is protected, and from whom."""

    private: bool
    not_private_because: str = ""
    delta: float
    unit: Literal["record", "person", "site"]
    neighbours: str  # in words
    noise: Literal["local", "shared", "central"]
    holds_against: str  # in words
    max_sites_per_person: int
    epsilon: Epsilon  # in `model/`: the target, or a rough upper bound where there is none

    def __repr__(self) -> str:
        against = f"holds against: {self.holds_against}" * self.private
        return summary(f"{type(self).__name__}: {in_brief(self)}", against)


class RoundedScore(Record):
    """A score from noised sums, too coarse to give back the counts behind it."""

    value: float
    margin: float  # covers the noise 19 times in 20

    @classmethod
    def of(cls, value: float, margin: float) -> "RoundedScore":
        """Keeps one figure of the margin, and at most two of the value."""
        rounded = float(f"{value:.2g}") if abs(value) > 1 else round(value, 2) or 0.0
        return cls(value=rounded, margin=round_up(margin + abs(rounded - value), figures=1))


class Description(Record):
    """What the scenario declares of a run, and what was found under noise.

    Attributes:
        name: The scenario's.
        status: "failed" if every round aborted.
        task: The kind of prediction.
        target: The column that is predicted.
        classes: Its classes, with the positive one last.
        event: For survival, the column that says whether the event was seen.
        horizon: For survival, the longest time that the model predicts for.
        test_after: In words, which later rows were held out.
        columns: Each feature's kind, by name.
        declared_columns: Those whose bounds or categories were declared.
        architecture: The model, in words.
        parameters: How many weights it has.
        strategy: The strategy's name.
        partition_reads_labels: Whether the simulated sites were made from the labels, which is
            outside the guarantee.
        caveats: What else is not covered.
    """

    name: str
    status: Literal["completed", "diverged", "failed"]
    task: Literal["classification", "regression", "survival", "custom"]
    target: str
    classes: tuple[str, ...]
    event: str = ""
    horizon: float | None = None
    test_after: str = ""
    columns: dict[str, str]
    declared_columns: tuple[str, ...]
    architecture: str
    parameters: int
    strategy: str
    partition_reads_labels: bool
    caveats: tuple[str, ...] = ()


class Statement(Description):
    """Everything that may be shared with the model, and nothing else."""

    privacy: StatedGuarantee
    scores: dict[str, RoundedScore] | None  # None if none was released; empty if noise hid them

    def __repr__(self) -> str:
        scores = (f"{n} {s.value:g} ± {s.margin:g}" for n, s in (self.scores or {}).items())
        return summary(
            f"Statement of {shown(self.name)}: {self.architecture}",
            in_brief(self.privacy),
            f"noised scores: {', '.join(scores) or 'none'}",
        )


def in_brief(privacy: "StatedGuarantee | ModelCard") -> str:
    """The guarantee in a line, or why there is none."""
    if not privacy.private:
        return f"NOT PRIVATE. {privacy.not_private_because}".strip()
    epsilon = round_up(privacy.epsilon, figures=3)
    return f"epsilon {epsilon:g}, delta {round_up(privacy.delta, figures=3):g} per {privacy.unit}"


def round_up(value: float, *, figures: int) -> float:
    """An upper bound to so many significant figures, which is then itself an upper bound."""
    if not math.isfinite(value) or value == 0:
        return value
    exact = Decimal(f"{value:.12g}")
    return float(exact.quantize(Decimal(1).scaleb(exact.adjusted() - figures + 1), ROUND_CEILING))
