"""The errors that fedsim raises on purpose. Their messages never hold a secret."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedsimError(Exception):
    """The root of every error that carries a message meant for the user."""


class InputError(FedsimError, ValueError):
    """A setting, argument or file is wrong. The message names it and the remedy."""


class MissingDataError(InputError):
    """A named data set has not been fetched."""


class BudgetExceededError(FedsimError):
    """A release would overspend a privacy budget. Nothing was read or charged."""


class ProtocolError(FedsimError):
    """Another party sent something that the protocol or the plan does not allow."""


class TrainingError(FedsimError):
    """Training cannot go on: the model diverged, or the sites' code failed."""


class StopTraining(Exception):
    """Raised by a run's callback to end the training there, and keep the model."""


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence naming the option nearest to a misspelt name, or nothing."""
    by_folded = {option.casefold(): option for option in options}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
