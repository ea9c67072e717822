"""The privacy onion (Carlini et al. 2022): removing exposed records exposes the next ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedsim.dp.attacks.arguments import Flags, Floats, generator
from fedsim.dp.attacks.membership import Membership, evaluate_membership
from fedsim.dp.attacks.shadow_models import Shadows, train_shadows
from fedsim.dp.mechanisms.arguments import checked_stream, checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.central import shard_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Onion:
    """The attack on all rows; on the kept ones before and after; and after a random removal.

    `expected` is what removal would leave if records did not shield each other, and `actual` what
    it does leave. `next_layer` numbers the kept rows that were most exposed. Exposures are in
    deviations, by row, and NaN for a row that is gone.
    """

    removed: NDArray[np.intp]
    next_layer: NDArray[np.intp]
    everyone: Membership
    expected: Membership
    actual: Membership
    after_random_removal: Membership
    exposure_before: Floats
    exposure_after: Floats


def peel_onion(
    model: nn.Module,
    features: Any,
    targets: Any,
    *,
    remove: int = 100,
    stream: SecretStream | None = None,
    **training: Any,
) -> Onion:
    """Removes the most exposed rows and retrains. `training` is passed to `train_shadows`.

    One set of shadows ranks the rows and fresh sets measure them. Otherwise the kept rows would
    look more exposed afterwards merely for having been measured too low before. Each model is
    attacked on every row, so the results' intervals are for these rows, not for new ones.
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
