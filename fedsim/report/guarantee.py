"""The privacy guarantee in words and tables. Everything here may be shared."""

import math

from fedsim.dp.events import Event
from fedsim.federation.result import Privacy, Statement
from fedsim.report.page import Block, Facts, Notice, Table, Text
from fedsim.report.wording import bound, counted, sentence

_UNITS = {
    "record": "One row of the data. A person with several rows is protected less: their "
    "epsilon grows with their count of rows.",
    "person": "One person: all of their rows together.",
    "site": "One whole site: all of its rows together.",
}
_NOISE = {
    "local": "Each site adds all of its own noise before anything leaves it.",
    "shared": "Each site adds a share of the noise, and only the masked sum carries all of it.",
    "central": "A trusted server adds the noise, to sums that it sees without any.",
}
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
# Past this, a bound no longer keeps an attacker from being right almost every time.
_WEAK_ADVANTAGE = 0.9


def is_noised(privacy: Privacy) -> bool:
    return math.isfinite(privacy.epsilon)


def warnings(statement: Statement) -> list[Block]:
    """What must be read before anything else, if anything."""
    privacy, found = statement.privacy, list[Block]()
    if not privacy.private:
        text = f"{sentence(privacy.not_private_because)} Guard the model as you do the rows."
        if is_noised(privacy):
            text += " The epsilon shown is what the same run would have with secret noise."
        found.append(Notice("Not private.", text.strip(), "warning"))
    elif privacy.attack_advantage > _WEAK_ADVANTAGE:
        text = f"At epsilon {bound(privacy.epsilon)} the bound barely limits an attacker."
        found.append(Notice("A weak guarantee.", text, "warning"))
    if privacy.masking and not privacy.masking.safe:
        text = "The scenario chose too few neighbours to be sure of hiding each site's update."
        found.append(Notice("Weakened masking.", text, "warning"))
    if not statement.completed_rounds:
        text = "No round was completed, so the model is still at its starting weights."
        found.append(Notice("Untrained.", text, "warning"))
    if statement.status == "diverged":
        text = "The run stopped early and kept its last good model. Try a lower learning rate."
        found.append(Notice("Training diverged.", text, "warning"))
    return found


def budget_figure(privacy: Privacy) -> tuple[str, str]:
    if not is_noised(privacy):
        return "∞", "no guarantee"
    if not privacy.private:
        return bound(privacy.epsilon), "nominal: not private"
    return bound(privacy.epsilon), f"delta {bound(privacy.delta)}, per {privacy.unit}"


def terms(privacy: Privacy) -> Facts:
    """Who is protected, from whom, and what the protection rests on."""
    if not is_noised(privacy):
        return Facts({"Differential privacy": "Off.", "Secure aggregation": _masking(privacy)})
    unit = _UNITS[privacy.unit]
    if privacy.unit == "person":
        most = counted(privacy.max_sites_per_person, "site")
        unit += f" A person is taken to be at no more than {most}."
    facts = {
        "What is protected": unit,
        "Neighbouring data": f"{sentence(privacy.neighbours)} Were the {privacy.unit} replaced by "
        f"any other instead, epsilon would be {bound(privacy.epsilon_replacement)}.",
        "Holds against" if privacy.private else "Would hold against": sentence(
            privacy.holds_against
        ),
        "Noise": _NOISE[privacy.noise],
        "Secure aggregation": _masking(privacy),
    }
    if privacy.masking:
        facts["If the masking fails"] = _if_masking_fails(privacy)
    return Facts(facts)


def _masking(privacy: Privacy) -> str:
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


def _if_masking_fails(privacy: Privacy) -> str:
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


def what_shows(privacy: Privacy) -> str:
    """A blank takes the unit's place, so the guarantee hides its values and not that place."""
    if privacy.unit == "site":
        return "Which sites are in the study, and their counts of rows, are not hidden."
    return f"Each site's count of {'people' if privacy.unit == 'person' else 'rows'} is not hidden."


def attack_limits(privacy: Privacy) -> list[Block]:
    rates = sorted(privacy.attack_true_positive_rates.items())
    best_guess = bound(50 + 50 * privacy.attack_advantage)
    return [
        Text(
            "Take anyone that the guarantee holds against. Give them unlimited computing power and "
            f"all the rest of the data, and ask whether one {privacy.unit}'s values were used (a "
            "member) or a blank stood in their place. If that were decided by a coin toss, they "
            f"could be right at most {best_guess}% of the time, against 50% by guessing. No attack "
            f"can do better. {what_shows(privacy)}"
        ),
        Table(
            ["Wrongly accusing", "Guessing catches", "The best attack catches at most"],
            [
                [f"{100 * false:g}% of non-members", f"{100 * false:g}%", f"{bound(100 * true)}%"]
                for false, true in rates
            ],
            "The share of members that an attacker can pick out",
        ),
    ]


def chain(statement: Statement) -> list[Block]:
    """Every release at the worst-off site, with epsilon as it grows."""
    privacy, rows = statement.privacy, list[list[object]]()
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
    if statement.noised_score:
        scoring = (
            f"The noised score has an epsilon of {bound(statement.noised_score.epsilon)} by "
            "itself. "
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
    name = stored.pop("mechanism").replace("_dp", " DP").replace("zcdp", "zCDP")
    count, rate = stored.pop("count"), stored.pop("sampling_rate", 1.0)
    noise = ", ".join(f"{key.removeprefix('noise_')} {value:.5g}" for key, value in stored.items())
    return [name if name == "zCDP" else name[0].upper() + name[1:], noise, f"{rate:.5g}", count]
