"""What every method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.synthetic.domain import Domain
from fedsim.dp.synthetic.estimation import Estimator, Observation
from fedsim.dp.synthetic.junction import Clique
from fedsim.dp.synthetic.network import Cells

Progress = Callable[[str, float], None]
"""Told what is being done, and the fraction of the whole fit that is finished."""


class JointModel(Protocol):
    """A distribution over the domain's coarse cells."""

    def sample(self, rows: int, rng: np.random.Generator) -> Cells: ...

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Everything needed to build it again."""


@dataclass(frozen=True)
class Task:
    """The domain is learned and each column measured. The rest of the budget is the method's."""

    counts: NoisyCounts
    domain: Domain
    one_way: list[Observation]
    notes: tuple[str, ...]
    rng: np.random.Generator
    progress: Progress

    def estimator(self) -> Estimator:
        return Estimator(self.one_way, rows=self.domain.rows)

    def cliques(self, width: int) -> list[Clique]:
        """Every set of `width` columns that vary."""
        varying = [column for column, size in enumerate(self.domain.sizes) if size > 1]
        return list(combinations(varying, width))
