"""The terms of one sum across sites: how it is masked, and who adds how much of its noise."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from fedsim.errors import InputError
from fedsim.secagg import GraphDesign, default_threshold, design_graph

NoiseMode = Literal["local", "shared", "central"]


@dataclass(frozen=True, kw_only=True)
class Aggregation:
    """`threshold` and `neighbours` apply to cohorts of `cohort_size`, or to all if that is None.

    `complete` asks for the complete graph, which a server that may cheat makes necessary.
    """

    masked: bool = True
    threshold: int | None = None
    neighbours: int | None = None
    cohort_size: int | None = None
    complete: bool = False
    noise: NoiseMode = "local"
    colluders: int = 1

    def threshold_for(self, sites: int) -> int:
        """The fewest survivors whose sum may be unmasked.

        Unless it is set, two thirds, or as many more as leave no two lists of survivors that could
        each be signed by so many.
        """
        if self.threshold is None or self.cohort_size not in (None, sites):
            agreeing = (sites + self.colluders) // 2 + 1 if self.confirms_survivors else 0
            return max(default_threshold(sites), min(sites, agreeing))
        return self.threshold

    def graph_for(self, sites: int) -> GraphDesign:
        return design_graph(
            cohort_size=sites,
            threshold=self.threshold_for(sites),
            colluders=self.colluders if self.noise == "shared" else None,
            neighbours=self.neighbours if self.cohort_size in (None, sites) else None,
            complete=self.complete,
        )

    @property
    def confirms_survivors(self) -> bool:
        """Whether sites must sign one list of survivors before any gives out a share."""
        return self.complete and self.noise == "shared"

    def site_share(self, sites: int) -> float:
        """The deviation that each site adds, as a share of the deviation that is booked.

        Any sum that can be unmasked has at least threshold - colluders shares that the server
        does not know, and their variances add up to the whole.
        """
        if self.noise == "shared":
            return 1 / math.sqrt(self.threshold_for(sites) - self.colluders)
        return 1.0 if self.noise == "local" else 0.0

    @property
    def server_share(self) -> float:
        return 1.0 if self.noise == "central" else 0.0

    def noise_factor(self, sites: int) -> float:
        """The deviation of a sum that lost no site, over the deviation that is booked."""
        return math.hypot(self.site_share(sites) * math.sqrt(sites), self.server_share)

    def needs(self, sites: int) -> str:
        """What shared noise asks of a deployment of so many sites, and gains it, in plain words."""
        if self.noise != "shared":
            return ""
        sites = self.cohort_size or sites
        deployed = replace(self, complete=True)
        if 2 * deployed.threshold_for(sites) <= sites + self.colluders:
            deployed = replace(deployed, threshold=None)
        threshold = deployed.threshold_for(sites)
        spare = f"{sites - threshold} may" if threshold < sites else "none may"
        return (
            f"Deployed, shared noise against {self.colluders} colluding needs {threshold} of the "
            f"{sites} sites in every sum, so {spare} drop out. A sum then has "
            f"{deployed.noise_factor(sites):.2f} times one site's full noise, where local noise "
            f'gives {math.sqrt(sites):.2f}. Each site\'s policy must list "shared" noise.'
        )

    def check(self, sites: int) -> None:
        """Raises an InputError unless a cohort of this size can be summed safely."""
        if not self.masked:
            if self.noise == "shared":
                raise InputError(
                    'privacy.noise = "shared" rests on masking, which needs two sites or more and '
                    'secure_aggregation.enabled = true. Otherwise use "local" or "central" noise.'
                )
            return
        if sites < 2:
            raise InputError(
                "Masking needs at least two sites in a round. Add sites, raise "
                "strategy.fraction, or set secure_aggregation.enabled = false."
            )
        threshold = self.threshold_for(sites)
        if not sites / 2 < threshold <= sites:
            raise InputError(
                f"secure_aggregation.threshold is {threshold}, but with {sites} sites in a round "
                f"it must be from {sites // 2 + 1} to {sites}."
            )
        if self.noise == "shared":
            self._check_shared(sites, threshold)
        self.graph_for(sites)

    def _check_shared(self, sites: int, threshold: int) -> None:
        if self.colluders >= threshold:
            raise InputError(
                f"privacy.colluders is {self.colluders}, but must be below the threshold of "
                f"{threshold} survivors, or no noise would be secret."
            )
        if self.neighbours is not None and self.neighbours < sites - 1:
            raise InputError(
                "With shared noise the guarantee rests on the masking graph, so its degree is "
                "derived. Remove secure_aggregation.neighbours."
            )
        if self.confirms_survivors and 2 * threshold <= sites + self.colluders:
            raise InputError(
                "Deployed shared noise needs 2 x threshold > sites + colluders. Remove "
                "secure_aggregation.threshold, or set it to at least "
                f"{(sites + self.colluders) // 2 + 1}."
            )
