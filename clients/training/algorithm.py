"""The client half of a federated algorithm: what a site does before and after its local steps.

A half is shown public and noised values, and never a row. So it cannot weaken the guarantee.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


@dataclass(frozen=True)
class SiteRound:
    """One round, as one site's half sees it. Every vector has a value for each trained weight.

    Args:
        number: The round, from 1.
        weights: The model from which the site starts: the global one, with any layers of its own.
        learning_rates: The rate of each of the site's steps.
        numbers: What the server sent for each of the half's `numbers`.
        vectors: What the server sent for each of the half's `vectors`.
        state: The half's `state`, as the site's last round that counted left it. At first it is 0.
        momentum: That of the site's SGD.
    """

    number: int
    weights: Vector
    learning_rates: NDArray[np.float64]
    numbers: Mapping[str, float]
    vectors: Mapping[str, Vector]
    state: Mapping[str, Vector]
    momentum: float = 0.0


@dataclass(frozen=True)
class GradientTerms:
    """What is added to each step's gradient, after its clipping and noise.

    Args:
        offset: A vector that is the same for every step of the round.
        proximal_mu: The factor of the site's current weights less the global ones.
    """

    offset: Vector | None = None
    proximal_mu: float = 0.0


@dataclass(frozen=True)
class SiteReply:
    """What a half makes of the site's round.

    Args:
        update: The change in the weights that the server is sent.
        sent: A vector for each of the half's `sends`. The server gets their weighted mean.
        state: A vector for each of the half's `state`.
        reported: A number for each of the half's `reports`. The server gets their weighted mean.
    """

    update: Vector
    sent: Mapping[str, Vector] = field(default_factory=dict)
    state: Mapping[str, Vector] = field(default_factory=dict)
    reported: Mapping[str, float] = field(default_factory=dict)


class ClientAlgorithm:
    """The base of client halves. A subclass declares what it gets, keeps and sends, by name.

    `numbers` and `vectors` come from the server's half, and `reports` and `sends` go to it. `state`
    is stored in the run's ledger, so it outlives a crash. So are the `local_layers`, which are
    clipped and noised with the others, but stay at the site: their part of the update is 0. One
    object serves many sites: keep nothing on it.

    Example:
        >>> from fedsim.strategies import ClientAlgorithm, SiteReply
        >>> class Halving(ClientAlgorithm):
        ...     def after(self, site, update):
        ...         return SiteReply(update / 2)
    """

    numbers: ClassVar[tuple[str, ...]] = ()
    vectors: ClassVar[tuple[str, ...]] = ()
    state: ClassVar[tuple[str, ...]] = ()
    sends: ClassVar[tuple[str, ...]] = ()
    reports: ClassVar[tuple[str, ...]] = ()
    local_layers: ClassVar[tuple[str, ...]] = ()

    def before(self, site: SiteRound) -> GradientTerms:
        """Called before the site's steps.

        Args:
            site: The round, as this site sees it.

        Returns:
            The terms to add to each gradient. By default, none.
        """
        return GradientTerms()

    def after(self, site: SiteRound, update: Vector) -> SiteReply:
        """Called after the site's steps.

        Args:
            site: The round, as `before` saw it.
            update: The change in the weights that the steps made, with its noise.

        Returns:
            What to send and keep. By default, the update.
        """
        return SiteReply(update)


class Proximal(ClientAlgorithm):
    """FedProx (Li et al. 2020): local steps are pulled towards the global model."""

    numbers = ("proximal-mu",)  # as Flower's own FedProx names it

    def before(self, site: SiteRound) -> GradientTerms:
        return GradientTerms(proximal_mu=site.numbers["proximal-mu"])


class ControlVariates(ClientAlgorithm):
    """SCAFFOLD (Karimireddy et al. 2020, option II): each gradient is corrected for drift."""

    vectors = state = sends = ("control",)

    def before(self, site: SiteRound) -> GradientTerms:
        return GradientTerms(offset=site.vectors["control"] - site.state["control"])

    def after(self, site: SiteRound, update: Vector) -> SiteReply:
        change = -site.vectors["control"] - update / np.float32(site.learning_rates.sum())
        return SiteReply(update, {"control": change}, {"control": site.state["control"] + change})


class NormalisedSteps(ClientAlgorithm):
    """FedNova (Wang et al. 2020): the update is scaled to a common total weight of gradients."""

    numbers, reports = ("common-length",), ("length",)

    def after(self, site: SiteRound, update: Vector) -> SiteReply:
        steps = np.arange(1, len(site.learning_rates) + 1)
        length = float(site.learning_rates @ (1 - site.momentum**steps)) / (1 - site.momentum)
        factor = np.float32(site.numbers["common-length"] / length)
        return SiteReply(update * factor, reported={"length": length})


class DynamicRegulariser(ClientAlgorithm):
    """FedDyn (Acar et al. 2021): steps are pulled to the global model, less the site's past."""

    numbers, state = ("dynamic-alpha",), ("moved",)

    def before(self, site: SiteRound) -> GradientTerms:
        alpha = site.numbers["dynamic-alpha"]
        return GradientTerms(np.float32(alpha) * site.state["moved"], proximal_mu=alpha)

    def after(self, site: SiteRound, update: Vector) -> SiteReply:
        return SiteReply(update, state={"moved": site.state["moved"] + update})


class Discounted(ClientAlgorithm):
    """FedBuff (Nguyen et al. 2022): a stale update counts for less."""

    numbers = ("staleness-discount",)

    def after(self, site: SiteRound, update: Vector) -> SiteReply:
        return SiteReply(update * np.float32(site.numbers["staleness-discount"]))
