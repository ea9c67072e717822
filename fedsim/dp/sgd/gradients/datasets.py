"""Per-example gradients of a Dataset, whose examples may each have another form, or fail.

An example's own form decides how it is run, so no other example has a say in its gradient. Small
images and vectors join others of their shape, in the backend that suits such arrays. Any other
example takes a backward pass of its own.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.dp.sgd.batches import Microbatch, Sample
from fedsim.dp.sgd.datasets import DatasetShard, Example
from fedsim.dp.sgd.gradients.book_keeping import Backend, Explicit, PerExampleGradients
from fedsim.dp.sgd.gradients.selection import select_backend
from fedsim.dp.sgd.jobs import Shard
from fedsim.dp.sgd.losses import Loss, cross_entropy, squared_error
from fedsim.dp.sgd.modules.example_runner import ExampleRunner, usual_loss
from fedsim.dp.sgd.modules.preparation import copy_module
from fedsim.dp.sgd.stacks import rows_a_piece
from fedsim.dp.sgd.weights import WeightLayout

# In values. A larger example keeps the device busy by itself.
_SMALL_EXAMPLE = {"cpu": 1 << 14, "cuda": 1 << 18}
_MOST_WAITING = 512
_MOST_FORMS = 4

Form = tuple[torch.Size, torch.Size, torch.dtype]


class Piece(NamedTuple):
    """Examples of one `form`, or one example that has none."""

    shard: DatasetShard
    examples: list[Example]
    form: Form | None
    seed: int


class DatasetBackend:
    """Reads a step's sample piece by piece, so memory grows with neither data nor batch."""

    stacks, is_random, is_perceptron, floats_a_row = False, True, False, 1

    def __init__(self, module: nn.Module, loss: Loss, *, clipped: bool) -> None:
        self._original, self._loss, self._clipped = module, loss, clipped
        module = copy_module(module)
        self._layout, self._runner = WeightLayout(module), ExampleRunner(module, loss)
        self._device = self._layout.parameters[0].device
        first = next(each for each in module.modules() if [*each.parameters(recurse=False)])
        self._vector = (first.in_features,) if isinstance(first, nn.Linear) else None
        self._backend_for = lru_cache(_MOST_FORMS)(self._select)

    def batches(self, shard: DatasetShard, sample: Sample) -> Callable[[int], Iterator[Piece]]:
        """A function from a step to its pieces. Seeds come from torch's secret state."""
        seeds = torch.randint(1 << 62, (len(sample.unit), 2)).numpy()

        def pieces(step: int) -> Iterator[Piece]:
            waiting: dict[Form, list[Example]] = {}
            for place in range(*np.searchsorted(sample.step, [step, step + 1])):
                to_read, to_run = seeds[place].tolist()
                if (example := shard.read(sample.unit[place], to_read)) is None:
                    continue
                example, form = example.to(self._device), self._form(example)
                if form is None or (backend := self._backend_for(form)) is None:
                    yield Piece(shard, [example], None, to_run)
                    continue
                waiting.setdefault(form, []).append(example)
                most = min(_MOST_WAITING, rows_a_piece(backend, self._layout.size, self._device))
                if len(waiting[form]) >= most:
                    yield Piece(shard, waiting.pop(form), form, 0)
            yield from (Piece(shard, examples, form, 0) for form, examples in waiting.items())

        return pieces

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Any], PerExampleGradients]:
        def gradients(piece: Piece) -> PerExampleGradients:
            found = (self._together if piece.form else self._alone)(piece, weights, sums)
            return found or PerExampleGradients([Explicit(torch.zeros_like(sums)[None], sums)])

        return gradients

    def _alone(self, piece: Piece, weights: Tensor, sums: Tensor) -> PerExampleGradients | None:
        self._layout.load(weights[0])
        try:
            with self._runner.alone(piece.seed), torch.enable_grad():
                _, loss = self._runner.run(piece.examples[0])
                parts = torch.autograd.grad(loss, self._layout.parameters, materialize_grads=True)
        except Exception as error:  # a user's code may fail in any way
            piece.shard.note_failure(error)
            return None
        gradient = torch.cat([part.to_dense().flatten() for part in parts])
        return PerExampleGradients([Explicit(gradient[None, None], sums)])

    def _together(self, piece: Piece, weights: Tensor, sums: Tensor) -> PerExampleGradients | None:
        backend = self._backend_for(piece.form)
        assert backend is not None

        def of(examples: list[Example], sums: Tensor) -> PerExampleGradients:
            features = torch.cat([each.arguments[0] for each in examples])[None]
            targets = torch.cat([each.target for each in examples])[None]
            shares = features.new_ones(1, len(examples))
            return backend.bind(weights, sums)(Microbatch(features, targets, shares, len(examples)))

        try:
            return of(piece.examples, sums)
        except Exception:  # as when a loss refuses one example's label
            sound, scratch = [], torch.zeros_like(sums)
        for example in piece.examples:
            try:
                of([example], scratch)
                sound.append(example)
            except Exception as error:
                piece.shard.note_failure(error)
        return of(sound, sums) if sound else None

    def _form(self, example: Example) -> Form | None:
        """Only for shapes that ragged data seldom has, since each costs a trial of the model."""
        if len(example.arguments) != 1:
            return None
        (inputs,), target = example.arguments, example.target
        if not all(isinstance(e, Tensor) and e.shape[:1] == (1,) for e in (inputs, target)):
            return None
        is_image = inputs.ndim in (3, 4) and inputs.shape[-1] == inputs.shape[-2]
        is_regular = (
            inputs.dtype == torch.float32
            and inputs.numel() <= _SMALL_EXAMPLE[self._device.type]
            and (is_image or inputs.shape[1:] == self._vector)
            and target.dtype in (torch.float32, torch.int64)
            and (target.numel() == 1 or (is_image and target.shape[-2:] == inputs.shape[-2:]))
            and math.isfinite(inputs.sum())  # alone, its failure is counted
        )
        return (inputs.shape[1:], target.shape[1:], target.dtype) if is_regular else None

    def _select(self, form: Form) -> Backend | None:
        shape, target_shape, dtype = form
        features = np.zeros((0, *shape), np.float32)
        like = Shard(features, torch.zeros((0, *target_shape), dtype=dtype).numpy())
        losses = [self._loss]
        if self._loss is usual_loss and not target_shape:  # the built-in ones are quicker
            losses.insert(0, squared_error if dtype.is_floating_point else cross_entropy())
        for loss in losses:
            try:
                return select_backend(self._original, loss, like, clipped=self._clipped)
            except Exception:  # the example's own backward pass will show what is wrong
                continue
        return None
