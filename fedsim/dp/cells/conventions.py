"""Which of two conventions a file follows, such as its decimal mark.

A convention applies to many rows and is not charged to the budget. So the evidence for one answer
and for the other lie at least three votes apart, with no answer between them. A row has one vote,
and replacing it moves the lead by two at most: it can stop the reading, but never turn it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Votes:
    """How many more rows fit only the usual convention than only the other, and how many both."""

    lead: int
    open: int

    @classmethod
    def of(cls, usual: Mask, other: Mask, rows: NDArray[np.int64]) -> Self:
        """From which spellings fit each convention, and the rows that have each spelling."""
        return cls(int(rows[usual].sum() - rows[other].sum()), int(rows[usual & other].sum()))

    @property
    def clear(self) -> bool:
        """Whether the lead, either way, is too large to be a few slips."""
        return abs(self.lead) >= 3 + self.open // 20

    def keep_usual(self, *, presumed: bool) -> bool | None:
        """None if the votes do not say. A `presumed` convention needs no votes of its own."""
        slips = self.open // 100
        if self.lead >= (-slips if presumed else 1 + slips):
            return True
        return False if (self.clear if presumed else self.lead <= -2 - slips) else None
