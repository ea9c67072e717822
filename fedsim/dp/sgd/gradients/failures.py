"""Leaves out the rows on which a model or loss raises an error, which would reveal them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.gradients.book_keeping import Explicit, PerExampleGradients
from fedsim.dp.sgd.modules.isolation import failing_rows

Bind = Callable[[Tensor, Tensor], Callable[[Microbatch], PerExampleGradients]]


def without_failing_rows(
    bind: Bind, weights: Tensor, sums: Tensor, piece: Microbatch
) -> PerExampleGradients:
    """The gradients of a piece that has failed, with the rows at fault made padding.

    Each is replaced by a sound row with no share, so the piece keeps its shape, and the others
    their rounding. An error that no single row causes is raised.
    """
    jobs, rows = (torch.arange(count, device=sums.device) for count in piece.shares.shape)

    def run(job: Tensor, part: slice) -> None:
        bind(weights[job[0]], sums[job[0]])(piece.rows_at(job, rows[part]))

    sound = torch.ones_like(piece.shares, dtype=torch.bool)
    for job in jobs:
        for row, error in failing_rows(partial(run, job.view(1, 1)), 0, len(rows)):
            sound[job, row] = False
            if piece.shares[job, row]:
                piece.note_failure(error)
    if not sound.any():
        return no_gradient(sums)
    # A job with no sound row borrows another's, and the weights at which those are sound.
    donors = jobs.where(sound.any(1), sound.any(1).int().argmax())
    places = rows.where(sound, sound[donors].int().argmax(1, keepdim=True))
    mended = piece.rows_at(donors[:, None], places)
    return bind(weights[donors], sums)(
        mended._replace(shares=piece.shares * sound, units=piece.units)
    )


def no_gradient(sums: Tensor) -> PerExampleGradients:
    return PerExampleGradients([Explicit(torch.zeros_like(sums)[:, None], sums)])
