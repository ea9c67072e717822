"""Whether a model is any better than a constant, in plain words."""

from fedsim.federation.result import HeldOut, NoisedScore, Result
from fedsim.report import diagnostics


def no_better_than_a_constant(result: Result, held_out: HeldOut | None) -> str:
    """Empty if the held-out rows show the model to be better, or cannot be scored at all."""
    constant = "the same probabilities" if result.classes else "the mean"
    useless = (
        "The model is no better than a constant: held-out rows cannot tell it from giving every "
        f"row {constant}."
    )
    if held_out is None:
        return useless if result.noised_score and _at_chance(result.noised_score) else ""
    scored = (held_out.predictions, held_out.targets, held_out.persons)
    gain = diagnostics.gain_over_constant(*scored)
    if gain is None or gain.low > 0:
        return ""
    auc = diagnostics.estimates(*scored).get("auc")
    if auc is None or auc.low <= 0.5:
        return useless
    if gain.value > 0:
        return ""
    return (
        "The model ranks rows better than chance, but its probabilities are no better than a "
        "constant: do not read them as risks."
    )


def _at_chance(score: NoisedScore) -> bool:
    found = score.informative()
    return any(
        name in found and found[name] - score.margins.get(name, 0.0) <= chance
        for name, chance in (("auc", 0.5), ("r2", 0.0))
    )
