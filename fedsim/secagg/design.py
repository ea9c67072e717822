"""How many neighbours each site masks with, and how many of their shares rebuild a secret.

The sparse graph is that of Bell et al. 2020: sites stand in random order on a ring, and each is
linked to the degree / 2 nearest on either side. Its odds assume a server that follows the
protocol, and colluders and dropouts that do not depend on the order drawn.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError

PRIVACY_FAILURE = 2.0**-40
RECOVERY_FAILURE = 2.0**-20
LARGEST_SMALL_COHORT = 32
MAX_COHORT = 100_000
MAX_DEGREE = 2_000
MAX_LINKS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class GraphDesign:
    """A masking graph's shape, and bounds on the chance that one round on it fails.

    Attributes:
        cohort_size: How many sites take part in the round.
        threshold: The fewest sites that must answer every stage, which is more than half.
        colluders: How many sites may side with the server.
        degree: How many neighbours each site masks with.
        shamir_threshold: How many shares rebuild one of a site's secrets.
        privacy_failure: The chance that the server and the colluders learn more than the sum of the
            other survivors.
        recovery_failure: The chance that the round aborts although `threshold` sites stay to the
            end.
    """

    cohort_size: int
    threshold: int
    colluders: int
    degree: int
    shamir_threshold: int
    privacy_failure: float = 0.0
    recovery_failure: float = 0.0

    @property
    def complete(self) -> bool:
        """Whether every site masks with every other."""
        return self.degree == self.cohort_size - 1

    @property
    def private(self) -> bool:
        """Whether a privacy guarantee may rest on the masking. Too few `neighbours` undo it."""
        return self.privacy_failure <= PRIVACY_FAILURE


def default_threshold(cohort_size: int) -> int:
    """The threshold that a round has unless one is set.

    Args:
        cohort_size: How many sites take part in the round.

    Returns:
        Two thirds of the cohort, rounded up.

    Example:
        >>> from fedsim import secagg
        >>> secagg.default_threshold(10)
        7
    """
    return -(-2 * cohort_size // 3)


def check_quorum(*, cohort_size: int, threshold: int, colluders: int, confirm: bool) -> None:
    """Raises InputError unless these numbers can keep one site's input hidden."""
    if not 2 <= cohort_size <= MAX_COHORT:
        raise InputError(
            f"Secure aggregation needs 2 to {MAX_COHORT:,} sites in a round, not {cohort_size:,}. "
            "Change the cohort, or turn it off."
        )
    if not cohort_size / 2 < threshold <= cohort_size:
        raise InputError(
            f"The secure aggregation threshold must exceed half of the {cohort_size} sites in a "
            f"round: choose from {cohort_size // 2 + 1} to {cohort_size}, not {threshold}."
        )
    if not 0 <= colluders < threshold:
        raise InputError(
            f"colluders must be from 0 to {threshold - 1}, below the threshold, not {colluders}."
        )
    if confirm and 2 * threshold <= cohort_size + colluders:
        raise InputError(
            "Signed survivor lists need 2 x threshold > cohort + colluders. With "
            f"{cohort_size} sites and {colluders} colluding, raise the threshold from {threshold} "
            f"to {(cohort_size + colluders) // 2 + 1}."
        )


@lru_cache(maxsize=1024)
def design_graph(
    *,
    cohort_size: int,
    threshold: int,
    colluders: int | None = None,
    neighbours: int | None = None,
    complete: bool = False,
) -> GraphDesign:
    """The cheapest graph that fails with odds of at most 2^-40 (privacy) and 2^-20 (recovery).

    Small cohorts get the complete graph, which cannot fail.

    Args:
        cohort_size: How many sites take part in the round.
        threshold: The fewest sites that must answer every stage, which is more than half.
        colluders: How many sites may side with the server. By default 5% of the cohort, rounded up.
        neighbours: An even degree to use in place of the derived one, whatever odds it gives.
        complete: Demands the complete graph, whatever `neighbours` says.

    Returns:
        The graph's shape, and its odds of failing.

    Example:
        >>> from fedsim import secagg
        >>> design = secagg.design_graph(cohort_size=10, threshold=7)
        >>> design.degree, design.private
        (9, True)
    """
    if colluders is None:
        colluders = math.ceil(cohort_size / 20)
    check_quorum(cohort_size=cohort_size, threshold=threshold, colluders=colluders, confirm=False)
    if neighbours is not None and neighbours < cohort_size - 1 and not complete:
        if neighbours < 2 or neighbours % 2:
            raise InputError(
                f"neighbours must be an even number from 2 up, half on each side of a site, not "
                f"{neighbours}. Leave it out to have a safe number derived."
            )
        _check_size(cohort_size, neighbours)
        return _RingOdds(cohort_size, threshold, colluders).design(neighbours)
    if neighbours is None and cohort_size > LARGEST_SMALL_COHORT and not complete:
        odds = _RingOdds(cohort_size, threshold, colluders)
        for degree in range(2, cohort_size - 1, 2):
            _check_size(cohort_size, degree)
            design = odds.design(degree)
            if design.private and design.recovery_failure <= RECOVERY_FAILURE:
                return design
    _check_size(cohort_size, cohort_size - 1)
    return GraphDesign(
        cohort_size=cohort_size,
        threshold=threshold,
        colluders=colluders,
        degree=cohort_size - 1,
        shamir_threshold=threshold,
    )


def _check_size(cohort_size: int, degree: int) -> None:
    if degree > MAX_DEGREE or cohort_size * degree > MAX_LINKS:
        raise InputError(
            f"Masking {cohort_size:,} sites this way passes the limit of {MAX_DEGREE:,} neighbours "
            f"a site or {MAX_LINKS:,} in all. Use a smaller cohort, fewer neighbours or colluders, "
            "or a higher threshold."
        )


class _RingOdds:
    """Union bounds over the random order of the ring, from exact hypergeometric tails."""

    def __init__(self, cohort_size: int, threshold: int, colluders: int) -> None:
        self._size, self._threshold, self._colluders = cohort_size, threshold, colluders
        self._log_factorials = np.array([math.lgamma(n + 1) for n in range(cohort_size + 1)])

    def design(self, degree: int) -> GraphDesign:
        size = self._size
        dropouts = size - self._threshold
        split = self._split(degree, missing=dropouts + self._colluders)
        # Indexed by the Shamir threshold t: some site has t colluding neighbours, or fewer than
        # t that stay.
        colluding = self._draws(size - 1, self._colluders, degree)
        staying = self._draws(size - 1, min(self._threshold, size - 1), degree)
        exposed = size * np.cumsum(colluding[::-1])[::-1]
        lost = size * np.concatenate([[0.0], np.cumsum(staying[:-1])])

        # The highest threshold that recovery allows, raised if privacy needs it, but only while
        # exposure is the larger risk to privacy.
        recoverable = int(np.count_nonzero(lost <= RECOVERY_FAILURE)) - 1
        tolerated = PRIVACY_FAILURE - split if split < PRIVACY_FAILURE else split
        hiding = int(np.count_nonzero(exposed > tolerated))
        shamir_threshold = min(max(recoverable, hiding, 2), degree)
        return GraphDesign(
            cohort_size=size,
            threshold=self._threshold,
            colluders=self._colluders,
            degree=degree,
            shamir_threshold=shamir_threshold,
            privacy_failure=min(1.0, split + float(exposed[shamir_threshold])),
            recovery_failure=min(
                1.0, float(lost[shamir_threshold]) + self._split(degree, missing=dropouts)
            ),
        )

    def _split(self, degree: int, *, missing: int) -> float:
        """The odds that the sites not `missing` fall into groups with no link between them.

        A ring cut once is still connected, so it takes two separate runs of degree / 2 missing
        sites.
        """
        placements = self._size * (self._size - degree - 1) / 2
        return placements * float(self._draws(self._size, missing, degree)[degree])

    def _draws(self, population: int, marked: int, draws: int) -> NDArray[np.float64]:
        """The chance of 0, 1, ... `draws` marked items in a draw without replacement."""
        hits = np.arange(max(0, draws - (population - marked)), min(draws, marked) + 1)
        chances = np.zeros(draws + 1)
        chances[hits] = np.exp(
            self._log_choose(marked, hits)
            + self._log_choose(population - marked, draws - hits)
            - self._log_choose(population, np.array(draws))
        )
        return chances

    def _log_choose(self, items: int, chosen: NDArray[np.int64]) -> NDArray[np.float64]:
        table = self._log_factorials
        return np.asarray(table[items] - table[chosen] - table[items - chosen])
