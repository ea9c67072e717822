"""Per-example gradients of a Dataset, whose examples may each have another form, or fail.

An example's own form decides how it is run, so no other example has a say in its gradient. Small
images, vectors and sequences of tokens join others of their shape, in a trace that was made on
zeros of that shape. Any other example takes a backward pass of its own.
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
from fedsim.dp.sgd.devices import rounding, same_draws
from fedsim.dp.sgd.gradients.book_keeping import Explicit, PerExampleGradients
from fedsim.dp.sgd.gradients.failures import no_gradient
from fedsim.dp.sgd.gradients.layer_replacements import with_replacements
from fedsim.dp.sgd.gradients.traced import TracedBackend
from fedsim.dp.sgd.gradients.tracing import trace
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.example_runner import ExampleRunner
from fedsim.dp.sgd.modules.preparation import copy_module
from fedsim.dp.sgd.modules.seeding import draw_seeds
from fedsim.dp.sgd.stacks import rows_a_piece
from fedsim.dp.sgd.weights import WeightLayout

# In values. A larger example keeps the device busy by itself.
_SMALL_EXAMPLE = {"cpu": 1 << 14, "cuda": 1 << 18}
_MOST_TOKENS = 256
_MOST_WAITING = 512
_MOST_FLOATS_A_TRACE = 1 << 20
_COARSE_PIECE = 4


class Form(NamedTuple):
    """An example's keywords, and the shape and type of its arguments, keywords and target."""

    names: tuple[str, ...]
    tensors: tuple[tuple[torch.Size, torch.dtype], ...]


class Piece(NamedTuple):
    """Examples of one `form`, or one example that has none. Each comes with a seed to run by."""

    shard: DatasetShard
    examples: list[tuple[Example, int]]
    form: Form | None


class DatasetBackend:
    """Reads a step's sample piece by piece, so memory grows with neither data nor batch."""

    stacks, is_random, is_perceptron, is_coarse = False, True, False, False
    uses_autograd = True
    floats_a_row = least_floats = 1

    def __init__(self, module: nn.Module, loss: Loss, *, clipped: bool, coarse: bool) -> None:
        self._loss, self._clipped, self._coarse = loss, clipped, coarse
        original, module = module, copy_module(module)
        self._layout, self._runner = WeightLayout(module), ExampleRunner(module, loss)
        twin, self._traced_layout = with_replacements(module)
        self._traced_runner = self._runner if twin is module else ExampleRunner(twin, loss)
        # Traces read frozen weights from a module that is never run. The runner's are copied on
        # write, and oneDNN takes reading for writing.
        pairs = zip(twin.parameters(), with_replacements(original)[0].parameters(), strict=True)
        self._untouched = {id(own): untouched for own, untouched in pairs}
        self._device = self._layout.parameters[0].device
        first = next(each for each in module.modules() if [*each.parameters(recurse=False)])
        self._vector = (first.in_features,) if isinstance(first, nn.Linear) else None
        self._backend_for = lru_cache(_MOST_TOKENS)(self._select)
        self._last: TracedBackend | None = None

    def batches(self, shard: DatasetShard, sample: Sample) -> Callable[[int], Iterator[Piece]]:
        """A function from a step to its pieces. Seeds come from torch's secret state."""
        seeds = draw_seeds(len(sample.unit), 2).numpy()

        def pieces(step: int) -> Iterator[Piece]:
            waiting: dict[Form, list[tuple[Example, int]]] = {}
            for place in range(*np.searchsorted(sample.step, [step, step + 1])):
                to_read, to_run = seeds[place].tolist()
                if (example := shard.read(sample.unit[place], to_read)) is None:
                    continue
                example = self._runner.taken(example)
                example, form = example.to(self._device), self._form(example)
                if form is None or (backend := self._backend_for(form)) is None:
                    yield Piece(shard, [(example, to_run)], None)
                    continue
                waiting.setdefault(form, []).append((example, to_run))
                if len(waiting[form]) >= self._most_examples(backend):
                    yield Piece(shard, waiting.pop(form), form)
            yield from (Piece(shard, examples, form) for form, examples in waiting.items())

        return pieces

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Any], PerExampleGradients]:
        return lambda piece: (self._together if piece.form else self._alone)(piece, weights, sums)

    def _alone(self, piece: Piece, weights: Tensor, sums: Tensor) -> PerExampleGradients:
        self._layout.load(weights[0])
        ((example, seed),) = piece.examples
        try:
            with self._runner.alone(seed), torch.enable_grad():
                with rounding(self._device, coarse=self._coarse):
                    _, loss = self._runner.run(example)
                gradient = self._layout.gradient(loss)
        except Exception as error:  # a user's code may fail in any way
            piece.shard.note_failure(error)
            return no_gradient(sums)
        return PerExampleGradients([Explicit(gradient[None, None], sums)])

    def _together(self, piece: Piece, weights: Tensor, sums: Tensor) -> PerExampleGradients:
        backend = self._backend_for(piece.form)
        assert backend is not None
        if self._last not in (None, backend):
            self._last.forget()
        self._last = backend
        # In bfloat16, the number of examples would bear on each one's rounding.
        is_fixed = backend.is_coarse and self._clipped
        count = self._most_examples(backend) if is_fixed else len(piece.examples)
        rows = _microbatch(piece.examples, count)._replace(note_failure=piece.shard.note_failure)
        return backend.bind(weights, sums)(rows)

    def _most_examples(self, backend: TracedBackend) -> int:
        most = _COARSE_PIECE if backend.is_coarse and self._clipped else _MOST_WAITING
        return min(most, rows_a_piece(backend, self._device))

    def _form(self, example: Example) -> Form | None:
        """Only for shapes of which ragged data has few, since each costs a trace of the model."""
        *inputs, target = tensors = _tensors(example)
        if not inputs or not all(map(_is_usual, tensors)):
            return None
        main = max(inputs, key=Tensor.numel)
        is_image = main.ndim in (3, 4) and main.shape[-1] == main.shape[-2]
        if main.is_floating_point():
            is_small = main.numel() <= _SMALL_EXAMPLE[self._device.type]
            is_regular = is_small and (is_image or main.shape[1:] == self._vector)
        else:
            is_regular = main.ndim == 2 and 0 < main.numel() <= _MOST_TOKENS
        is_regular = (
            is_regular
            and all(each.numel() == 1 or each.shape == main.shape for each in inputs)
            and (target.numel() == 1 or target.shape[-2:] == main.shape[-2:])
            and all(math.isfinite(each.sum()) for each in tensors)  # alone, its failure is counted
        )
        shapes = tuple((each.shape, each.dtype) for each in tensors)
        return Form(tuple(example.keywords), shapes) if is_regular else None

    def _select(self, form: Form) -> TracedBackend | None:
        runner, layout = self._traced_runner, self._traced_layout
        zeros = [
            torch.zeros(shape, dtype=kind, device=self._device) for shape, kind in form.tensors
        ]
        unnamed = len(zeros) - len(form.names) - 1

        def example_of(*tensors: Tensor) -> Example:
            keywords = dict(zip(form.names, tensors[unnamed:-1], strict=True))
            return Example(tensors[:unnamed], keywords, tensors[-1])

        def loss_of(*tensors: Tensor) -> Tensor:
            return runner.outputs_and_loss(example_of(*tensors))[1]

        try:
            with same_draws(self._device), runner.alone(0):
                record = trace(
                    loss_of,
                    zeros,
                    weights=layout.parameters,
                    owners=runner.alone.owners,
                    seeding=runner.alone.seeding,
                )
                own = (each for each in record.constants() if not isinstance(each, nn.Parameter))
                if sum(map(Tensor.numel, own)) > _MOST_FLOATS_A_TRACE:
                    return None
                for call in record.calls:
                    call.leaves = [self._untouched.get(id(each), each) for each in call.leaves]
                backend = TracedBackend(
                    record, layout, None, clipped=self._clipped, coarse=self._coarse
                )
                backend.try_on(_microbatch([(example_of(*zeros), 0)], 1))
        except Exception:  # the example's own backward pass will show what is wrong
            return None
        return backend


def _is_usual(part: object) -> bool:
    kinds = torch.float32, torch.int64, torch.int32, torch.bool
    if not isinstance(part, Tensor) or part.layout != torch.strided or part.is_nested:
        return False
    return part.dtype in kinds and part.shape[:1] == (1,)


def _tensors(example: Example) -> list[Any]:
    return [*example.arguments, *example.keywords.values(), example.target]


def _microbatch(examples: list[tuple[Example, int]], count: int) -> Microbatch:
    """Padded to `count` with the first example. The trace takes the target as one more input."""
    padded, seeds = zip(*examples, *examples[:1] * (count - len(examples)), strict=True)
    first, *others = (
        torch.cat(column)[None] for column in zip(*map(_tensors, padded), strict=True)
    )
    shares = (torch.arange(count, device=first.device) < len(examples)).float()[None]
    return Microbatch(first, others[-1], shares, count, tuple(others), seeds)
