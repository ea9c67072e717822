"""The privacy onion (Carlini et al. 2022): removing exposed records exposes the next ones."""

from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedsim.dp.attacks.arguments import Flags, generator
from fedsim.dp.attacks.membership import Membership, evaluate_membership
from fedsim.dp.attacks.shadow_models import Shadows, train_shadows
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_stream, checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Loss, Recipe, StepPlan
from fedsim.dp.sgd.central import shard_of
from fedsim.reprs import abridged


class ShadowSettings(TypedDict, total=False):
    """The keywords of `train_shadows`."""

    count: int
    epsilon: float
    delta: float
    recipe: Recipe
    plan: StepPlan | None
    loss: Loss | None
    known: tuple[ArrayLike, ArrayLike] | None
    device: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Onion:
    """Membership attacks before and after the most exposed rows are removed.

    Attributes:
        removed: The places of those rows.
        next_layer: The places of as many kept rows, which were the next most exposed.
        everyone: The attack on all rows.
        expected: What removal would leave if records did not shield each other.
        actual: What it does leave.
        after_random_removal: What removing as many random rows leaves.
        exposure_before: Each row's exposure, in deviations.
        exposure_after: The same after removal, and NaN for a row that is gone.
    """

    removed: NDArray[np.intp]
    next_layer: NDArray[np.intp]
    everyone: Membership
    expected: Membership
    actual: Membership
    after_random_removal: Membership
    exposure_before: Floats
    exposure_after: Floats

    __repr__ = abridged


def peel_onion(
    model: nn.Module,
    features: ArrayLike,
    targets: ArrayLike,
    *,
    remove: int = 100,
    stream: SecretStream | None = None,
    **training: Unpack[ShadowSettings],
) -> Onion:
    """Removes the most exposed rows, retrains, and attacks the rest again.

    One set of shadows ranks the rows and fresh sets measure them. Otherwise the kept rows would
    look more exposed afterwards merely for having been measured too low before. Each model is
    attacked on every row, so the results' intervals are for these rows, not for new ones.

    Args:
        model: The untrained model.
        features: The rows, as an array, a tensor or a numeric table.
        targets: One for each row: whole numbers for classes, or floats.
        remove: How many rows to remove, at most half.
        stream: The experiment's randomness. Give a seeded one to repeat it.
        **training: Passed to `train_shadows`.

    Returns:
        The attacks before and after.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import attacks
        >>> rows = np.eye(40), np.arange(40) % 2
        >>> attacks.peel_onion(nn.Linear(40, 2), *rows, remove=5, count=8).removed.shape
        (5,)
    """
    stream, rows = checked_stream(stream), shard_of(model, features, targets, None)
    size = len(rows.targets)
    remove = checked_whole("remove", remove, at_most=size // 2)
    everyone = np.ones(size, bool)

    def shadows(kept: Flags) -> Shadows:
        return train_shadows(
            model, rows.features[kept], rows.targets[kept], stream=stream, **training
        )

    def without(gone: NDArray[Any]) -> Flags:
        return ~np.isin(np.arange(size), gone)

    ranking = np.argsort(-shadows(everyone).exposure())
    kept = without(ranking[:remove])
    before, after = shadows(everyone), shadows(kept)
    control = shadows(without(generator(stream).choice(size, remove, replace=False)))
    scores, exposure_after = before.scores_on_each_other(), np.full(size, np.nan)
    exposure_after[kept] = after.exposure()
    return Onion(
        removed=ranking[:remove],
        next_layer=ranking[remove : 2 * remove],
        everyone=_pooled(scores, before.inside),
        expected=_pooled(scores[:, kept], before.inside[:, kept]),
        actual=_pooled(after.scores_on_each_other(), after.inside),
        after_random_removal=_pooled(control.scores_on_each_other(), control.inside),
        exposure_before=before.exposure(),
        exposure_after=exposure_after,
    )


def _pooled(scores: Floats, inside: Flags) -> Membership:
    return evaluate_membership(scores.ravel(), inside.ravel())
