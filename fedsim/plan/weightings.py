"""How much each site's update counts, from public facts alone."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from fedsim.dp.accounting.analytic_gaussian import gaussian_noise_for
from fedsim.errors import InputError, suggest
from fedsim.plan.resolve import check_known
from fedsim.plan.scenario import Privacy, Strategy
from fedsim.settings import load_object

# A column's noise in a site's sum, as the number of rows whose sampling error equals it. It is
# sized for an outcome of one row in ten: with a commoner one, the weights matter little.
_NOISE_IN_ROWS = 20


@dataclass(frozen=True)
class SiteFacts:
    """What a weighting may look at."""

    name: str
    rows: int
    sampling_rate: float
    steps: int
    noise_multiplier: float


Weighting = Callable[[SiteFacts], float]


def inverse_variance(site: SiteFacts) -> float:
    """One over the noise variance of the site's mean gradient. With no noise, its size."""
    if not site.noise_multiplier:
        return site.rows
    return site.steps * (site.sampling_rate * site.rows / site.noise_multiplier) ** 2


def against_local_noise(privacy: Privacy, *, columns: int) -> Weighting:
    """One over the variance of a site's mean gradient: its rows' sampling error, and its noise.

    So a large site counts by its size, and a small one by its size squared.
    """
    assert privacy.epsilon and privacy.delta
    once = gaussian_noise_for(epsilon=privacy.epsilon, delta=privacy.delta)
    swamped = _NOISE_IN_ROWS * (columns + 1) * once**2
    return lambda site: site.rows**2 / (site.rows + swamped)


def weigh(
    sites: Sequence[SiteFacts], strategy: Strategy, *, default: str | Weighting = "size"
) -> list[float]:
    """Each site's weight, scaled so that they add up to the rows, as size weights do."""
    weighting = _weighting(
        default if strategy.weighting is None else strategy.weighting, strategy, sites
    )
    weights = [weighting(site) if site.rows else 0.0 for site in sites]
    for site, weight in zip(sites, weights, strict=True):
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise InputError(
                f"strategy.weighting gives site {site.name!r} the weight {weight!r}. Weights "
                "must be finite and not negative."
            )
    if not any(weights):
        raise InputError("strategy.weighting gives every site a weight of 0.")
    scale = sum(site.rows for site in sites) / math.fsum(weights)
    return [float(weight) * scale for weight in weights]


def _weighting(choice: object, strategy: Strategy, sites: Sequence[SiteFacts]) -> Weighting:
    cap = strategy.weight_cap or statistics.median(site.rows for site in sites if site.rows)
    built_in: dict[str, Weighting] = {
        "size": lambda site: site.rows,
        "uniform": lambda site: 1.0,
        "power": lambda site: float(site.rows**strategy.weight_power),
        "capped": lambda site: min(site.rows, cap),
        "inverse_variance": inverse_variance,
    }
    if isinstance(choice, Mapping):
        check_known("strategy.weighting", choice, (site.name for site in sites), noun="site")
        for site in sites:
            if site.rows and site.name not in choice:
                raise InputError(f"strategy.weighting has no weight for site {site.name!r}.")
        return lambda site: choice[site.name]
    if isinstance(choice, str) and choice in built_in:
        return built_in[choice]
    if callable(choice) or (isinstance(choice, str) and ":" in choice):
        function: Weighting = load_object(choice)
        return function
    raise InputError(
        f"strategy.weighting is one of {', '.join(built_in)}, a table by site, or module:function, "
        f"not {choice!r}.{suggest(str(choice), built_in)}"
    )
