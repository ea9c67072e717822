"""The guarantee in words, as both the statement and the analyst's report give it."""

import math

from fedsim.dp.accounting import AttackRisk
from fedsim.federation.statement import StatedGuarantee, Statement
from fedsim.report.page import Block, Notice, Table, Text
from fedsim.report.wording import bound, counted, sentence

UNITS = {
    "record": "One row of the data. A person with several rows is protected less: their "
    "epsilon grows with their count of rows.",
    "person": "One person: all of their rows together.",
    "site": "One whole site: all of its rows together.",
}
NOISE = {
    "local": "Each site adds all of its own noise before anything leaves it.",
    "shared": "Each site adds a share of the noise, and only the masked sum carries all of it.",
    "central": "A trusted server adds the noise, to sums that it sees without any.",
}
# Past this, epsilon and delta alone let an attacker be right almost every time.
_WEAK_EPSILON = 10.0
DIVERGED = Notice(
    "Training diverged.",
    "The run stopped early and kept its last good model. Try a lower learning rate.",
    "warning",
)


def is_noised(privacy: StatedGuarantee) -> bool:
    return math.isfinite(privacy.epsilon)


def warnings(statement: Statement) -> list[Block]:
    """What must be read before anything else, if anything."""
    privacy, found = statement.privacy, list[Block]()
    if not privacy.private:
        text = f"{sentence(privacy.not_private_because)} Guard the model as you do the rows."
        if is_noised(privacy):
            text += " The epsilon shown is what the same run would have with secret noise."
        found.append(Notice("Not private.", text.strip(), "warning"))
    found += weakness(privacy)
    if statement.status == "diverged":
        found.append(DIVERGED)
    return found


def weakness(privacy: StatedGuarantee) -> list[Block]:
    """A warning, if there is a guarantee and it says little."""
    if not (privacy.private and privacy.epsilon > _WEAK_EPSILON):
        return []
    text = f"At epsilon {bound(privacy.epsilon)} the bound barely limits an attacker."
    return [Notice("A weak guarantee.", text, "warning")]


def noise_figure(privacy: StatedGuarantee, *, masked: bool) -> tuple[str, str]:
    return privacy.noise.capitalize(), "with masking" if masked else "with no masking"


def budget_figure(privacy: StatedGuarantee) -> tuple[str, str]:
    if not is_noised(privacy):
        return "∞", "no guarantee"
    if not privacy.private:
        return bound(privacy.epsilon), "nominal: not private"
    return bound(privacy.epsilon), f"delta {bound(privacy.delta)}, per {privacy.unit}"


def terms(privacy: StatedGuarantee, *, if_replaced: str) -> dict[str, object]:
    """Who is protected, and from whom. `if_replaced` is the guarantee under replacement."""
    unit = UNITS[privacy.unit]
    if privacy.unit == "person":
        most = counted(privacy.max_sites_per_person, "site")
        unit += f" A person is taken to be at no more than {most}."
    return {
        "What is protected": unit,
        "Neighbouring data": f"{sentence(privacy.neighbours)} Were the {privacy.unit} replaced by "
        f"any other instead, {if_replaced}.",
        "Holds against" if privacy.private else "Would hold against": sentence(
            privacy.holds_against
        ),
        "Noise": NOISE[privacy.noise],
    }


def what_shows(privacy: StatedGuarantee) -> str:
    """A blank takes the unit's place, so the guarantee hides its values and not that place."""
    if privacy.unit == "site":
        return "Which sites are in the study, and their counts of rows, are public."
    return f"Each site's count of {'people' if privacy.unit == 'person' else 'rows'} is public."


def attack_limits(privacy: StatedGuarantee, risk: AttackRisk) -> list[Block]:
    rates = sorted(risk.true_positive_rates.items())
    best_guess = bound(50 + 50 * risk.advantage)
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
