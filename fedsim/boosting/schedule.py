"""What public facts fix of a boosted run: whether it has trees, and what each sum may spend."""

from dataclasses import dataclass
from typing import Self

from fedsim.boosting.ensemble import MOST_TREES
from fedsim.calibrated.method import LAST_STEP_SHARES, Method

TABLE_ROUNDS, TREE_ROUNDS, LEAST_ROUNDS = 24, 12, 10
TREES_A_ROUND = 16
MOST_NOISE_FOR_TREES = 1 / 2000
TREE_SHARE = 0.45  # of the rounds' budget
CLASS_LAST_STEP = 0.06  # an amount's mean needs the whole of calibrated training's
REPEAT_SHARE = 0.25  # of that, kept for a second last step where the noise is low enough for trees
# The sums are numbered as if the target took this many, so that the rounds' numbers are fixed.
SUMS_BEFORE, SUMS_AFTER = 4, 2 * len(LAST_STEP_SHARES)


@dataclass(frozen=True)
class Schedule:
    """The shares are of the squared signal-to-noise ratio, and add up to 1 over all the sums."""

    method: Method
    trees: bool

    @classmethod
    def of(cls, method: Method, *, constrained: int, allowed: bool = True) -> Self:
        """Trees need two columns free of constraints, and leaves that stand out of the noise."""
        bears_them = method.noise <= MOST_NOISE_FOR_TREES and method.columns - constrained > 1
        return cls(method, bears_them and allowed)

    @property
    def usual_rounds(self) -> int:
        return TABLE_ROUNDS + TREE_ROUNDS * self.trees

    @property
    def tree_rounds(self) -> int:
        rounds = self.method.rounds * TREE_ROUNDS // (TABLE_ROUNDS + TREE_ROUNDS)
        return min(rounds, MOST_TREES // TREES_A_ROUND) * self.trees

    @property
    def table_rounds(self) -> int:
        return self.method.rounds - self.tree_rounds

    @property
    def last_step_shares(self) -> tuple[float, ...]:
        scale = 1 if self.method.amount else CLASS_LAST_STEP / sum(LAST_STEP_SHARES)
        return tuple(scale * share for share in LAST_STEP_SHARES)

    @property
    def last_step_parts(self) -> tuple[float, ...]:
        """How those are split between the last step and its repeat."""
        return (1 - REPEAT_SHARE, REPEAT_SHARE) if self.trees and not self.method.amount else (1.0,)

    @property
    def round_shares(self) -> tuple[float, ...]:
        left = 1 - sum(self.method.target_shares) - sum(self.last_step_shares)
        for_trees = left * TREE_SHARE * self.trees
        tables = ((left - for_trees) / self.table_rounds,) * self.table_rounds
        return tables + (for_trees / max(self.tree_rounds, 1),) * self.tree_rounds
