"""What every method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery import NoisyCounts
from fedsim.dp.synthetic.columns.domain import Domain
from fedsim.dp.synthetic.graphical.bayesian_network import Cells
from fedsim.dp.synthetic.graphical.junction_tree import Clique
from fedsim.dp.synthetic.graphical.private_pgm import NoisyMarginal, PrivatePGM

Progress = Callable[[str, float], None]
"""Told what is being done, and the fraction of the whole fit that is finished."""


class JointModel(Protocol):
    """A distribution over the domain's coarse cells."""

    def sample(self, rows: int, rng: np.random.Generator) -> Cells: ...

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Everything needed to build it again."""


@dataclass(frozen=True)
class FitTask:
    """The domain is learned and each column measured. The rest of the budget is the method's."""

    counts: NoisyCounts
    domain: Domain
    one_way: list[NoisyMarginal]
    rng: np.random.Generator
    progress: Progress

    def estimator(self) -> PrivatePGM:
        return PrivatePGM(self.one_way, rows=self.domain.rows)

    def cliques(self, width: int) -> list[Clique]:
        """Every set of `width` columns that vary."""
        varying = [column for column, size in enumerate(self.domain.sizes) if size > 1]
        return list(combinations(varying, width))
