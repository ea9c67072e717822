"""What an audit found. `Audit` is `audit.json`. None of it is covered by the guarantee."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, computed_field

from fedsim.dp.attacks.membership import Membership
from fedsim.dp.attacks.one_run import OneRunBound
from fedsim.dp.intervals import Interval
from fedsim.federation.statement import Epsilon, Record
from fedsim.reprs import shown, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


CONFIDENCE = 0.95


class Check(Record):
    """A measurement of what the claim rests on. A correct run fails it once in a billion."""

    name: str
    measures: str
    measured: float
    low: float = 0.0
    high: float

    @classmethod
    def near_one(cls, name: str, measures: str, ratio: float, *, within: float) -> Self:
        return cls(name=name, measures=measures, measured=ratio, low=1 - within, high=1 + within)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.low <= self.measured <= self.high


class WhiteBox(Record):
    """The canary run: the scenario's privacy settings against the strongest attacker allowed."""

    epsilon_claimed: Epsilon  # by this run's own ledger
    bound: OneRunBound
    attacker: str
    site: str  # whose sampling and target were copied
    sites: int
    rounds: int
    steps: int  # a round
    sampling_rate: float
    noise_multiplier: float
    # How many canaries had each score, in deviations from the median.
    centres: tuple[float, ...]
    members: tuple[int, ...]
    non_members: tuple[int, ...]


class MembershipFinding(Record):
    attack: Literal["loss threshold", "likelihood ratio"]
    with_dp: bool
    auc: Interval
    true_positive_rates: dict[float, Interval | None]  # None where it cannot be measured
    members: int
    non_members: int
    shadows: int = 0
    curve: tuple[tuple[float, ...], tuple[float, ...]]  # false-, then true-positive rates

    @classmethod
    def of(cls, found: Membership, **facts: Any) -> Self:
        return cls(
            auc=found.auc,
            true_positive_rates=dict(found.true_positive_rates),
            members=found.members,
            non_members=found.non_members,
            curve=tuple(each.tolist() for each in found.curve()),
            **facts,
        )


class InversionFinding(Record):
    """`error` is the median over the examples: 0 is exact, and 1 is guessing the average row."""

    update: Literal["bare", "masked", "noised"]
    method: str
    error: float
    examples: int
    batch_size: int = 1
    local_steps: int = 1
    batch_norm: str
    # Rebuilt training rows, which only the page shows.
    true: Any = Field(default=None, exclude=True, repr=False)
    rebuilt: Any = Field(default=None, exclude=True, repr=False)


class LinkageFinding(Record):
    quasi_identifiers: tuple[str, ...]
    k: int
    rows: int
    unique_rows: int


class Audit(Record):
    """`epsilon_claimed` is the canary run's; `scenario_epsilon` that of the scenario's own run."""

    format: Literal[1] = 1
    name: str
    epsilon_lower_bound: float
    epsilon_claimed: Epsilon
    scenario_epsilon: Epsilon
    delta: float
    confidence: float = CONFIDENCE
    unit: str
    noise: str
    reproducible: bool
    white_box: WhiteBox | None = None  # if a model is trained
    sums: dict[str, int]  # how many the run asked for, by stage
    checks: tuple[Check, ...]
    membership: tuple[MembershipFinding, ...] = ()
    # By the claim, at each false-positive rate.
    true_positive_rates_allowed: dict[float, float] = {}  # noqa: RUF012
    inversion: tuple[InversionFinding, ...] = ()
    linkage: LinkageFinding | None
    not_run: dict[str, str]  # why, for each attack
    seconds: float
    folder: Path | None = Field(default=None, exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failures(self) -> tuple[str, ...]:
        """The names of the tests that contradict the claim."""
        refuted = ["epsilon"] if self.epsilon_lower_bound > self.epsilon_claimed else []
        return (*refuted, *(check.name for check in self.checks if not check.passed))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        passing = sum(each.passed for each in self.checks)
        verdict = "passed" if self.passed else f"FAILED {', '.join(self.failures)}"
        return summary(
            f"Audit of {shown(self.name)}: {verdict}",
            f"epsilon is at least {self.epsilon_lower_bound:.3g}, of {self.epsilon_claimed:.3g} "
            f"claimed; {passing} of {len(self.checks)} checks pass",
            "exact, for the analyst only" + f": {self.folder}" * bool(self.folder),
        )

    def figures(self) -> dict[str, "Figure"]:
        """The page's charts as new matplotlib Figures, by title. They are not private.

        Example: `audit.figures()["Epsilon"].savefig("epsilon.pdf")`.
        """
        from fedsim.report.page import figures_of
        from fedsim.workflows.audit.page import audit_blocks

        return figures_of(audit_blocks(self))
