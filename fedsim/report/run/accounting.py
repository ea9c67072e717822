"""The guarantee in detail. Its figures follow from counts of rows, so they are the analyst's."""

import json
import math

from fedsim.dp.accounting import AttackRisk
from fedsim.dp.events import Event
from fedsim.federation.result import Result, RunPrivacy
from fedsim.report import guarantee
from fedsim.report.page import Block, Facts, Notice, Table, Text
from fedsim.report.wording import bound, counted

_MOST_EVENTS = 60
_PURPOSES = {
    "preprocessing": "Measuring the columns",
    "training": "Training",
    "score": "Scoring held-out rows",
}
_METHODS = {
    "pld": "privacy loss distributions (PLD)",
    "rdp": "Rényi differential privacy",
    "zcdp": "zero-concentrated differential privacy",
}


def warnings(result: Result) -> list[Block]:
    """What must be read before anything else, if anything."""
    found, masking = guarantee.warnings(result.statement()), result.privacy.masking
    if not result.completed_rounds:
        found = [each for each in found if each is not guarantee.DIVERGED]
        found.append(
            Notice("Untrained.", "No round was completed, so there is no model.", "warning")
        )
    if masking and not masking.safe:
        text = "The scenario chose too few neighbours to be sure of hiding each site's update."
        found.append(Notice("Weakened masking.", text, "warning"))
    return found


def details(result: Result) -> list[Block]:
    """The terms, the limits on an attacker that the releases give, and the releases themselves."""
    privacy, stated = result.privacy, result.privacy.guarantee()
    if not guarantee.is_noised(privacy):
        return [Facts({"Differential privacy": "Off.", "Secure aggregation": _masking(privacy)})]
    facts = guarantee.terms(
        stated, if_replaced=f"epsilon would be {bound(privacy.epsilon_replacement)}"
    )
    facts["Secure aggregation"] = _masking(privacy)
    if privacy.masking:
        facts["If the masking fails"] = _if_masking_fails(privacy)
    risk = AttackRisk(privacy.attack_advantage, privacy.attack_true_positive_rates)
    events = json.dumps([event.to_dict() for event in privacy.events[:_MOST_EVENTS]])
    return [
        Facts(facts),
        *(guarantee.attack_limits(stated, risk) if privacy.private else ()),
        *_chain(result),
        Facts({"To check it with another accountant": f"delta = {privacy.delta!r}; {events}"}),
    ]


def _masking(privacy: RunPrivacy) -> str:
    if privacy.masking is None:
        return "Off: the server sees each site's update by itself."
    cohort, threshold, peers = (
        privacy.masking.cohort,
        privacy.masking.threshold,
        privacy.masking.neighbours,
    )
    partners = "every other" if peers >= cohort - 1 else counted(peers, "other")
    if not privacy.masking.safe:
        return (
            f"Each of a round's {cohort:,} sites masks its update with only {partners}. That is "
            "too few to be sure that the server sees nothing but the whole sum."
        )
    return (
        f"The server sees only sums over at least {threshold:,} of a round's {cohort:,} sites; "
        f"with fewer, the round is abandoned. Each site masks its update with {partners}."
    )


def _if_masking_fails(privacy: RunPrivacy) -> str:
    if privacy.noise == "local":
        return "Nothing changes: the guarantee does not rest on the masking."
    if privacy.noise == "central":
        return "The server, which is trusted already, would see single sites' sums with no noise."
    left = privacy.epsilon_if_masking_fails
    if left is None or math.isinf(left):
        return "No guarantee is left against someone who sees a single site's update."
    return (
        "Someone who sees a single site's update meets only that site's share of the noise. "
        f"Against them, epsilon is {bound(left)}. Against those who see only the model, "
        f"it stays {bound(privacy.epsilon)}."
    )


def _chain(result: Result) -> list[Block]:
    """Every release at the worst-off site, with epsilon as it grows."""
    privacy, rows = result.privacy, list[list[object]]()
    for stage in privacy.stages:
        for at, event in enumerate(stage.events, start=1):
            total = bound(stage.epsilon) if at == len(stage.events) else ""
            rows.append([_PURPOSES[stage.purpose], *_described(event), total])
    clipping = ""
    if privacy.clip_norm is not None:
        clipping = (
            f"In training, what one {privacy.unit} adds to a step is cut to a length of "
            f"{privacy.clip_norm:g}. A multiplier is the size of the noise over the most that one "
            f"{privacy.unit} can move a release. "
        )
    method, scoring = _METHODS.get(privacy.method, privacy.method), ""
    if result.noised_score:
        scoring = (
            f"The noised score has an epsilon of {bound(result.noised_score.epsilon)} by itself. "
        )
        if privacy.unit != "site":
            scoring += (
                "It reads only held-out rows, which training never does, so the two do not add up."
            )
    return [
        Text(
            "Every release of anything drawn from the data is entered in a ledger, and epsilon is "
            f"worked out from those entries alone. {clipping}These are the entries for the "
            f"{privacy.unit} that is worst off."
        ),
        Table(
            ["Step", "Mechanism", "Noise", "Sampling rate", "Releases", "Epsilon so far"],
            rows,
            note=f"Composed by {method} at delta {privacy.delta:.6g}, which "
            f"gives epsilon {bound(privacy.epsilon)}. {scoring}",
        ),
    ]


def _described(event: Event) -> list[object]:
    stored = event.to_dict()
    stored.pop("neighbours", None)  # the page states them once, in words
    name = str(stored.pop("mechanism")).replace("_dp", " DP").replace("zcdp", "zCDP")
    count, rate = stored.pop("count"), stored.pop("sampling_rate", 1.0)
    noise = ", ".join(f"{key.removeprefix('noise_')} {value:.5g}" for key, value in stored.items())
    return [name if name == "zCDP" else name[0].upper() + name[1:], noise, f"{rate:.5g}", count]
