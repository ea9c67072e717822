"""The book-keeping backend: runs a model's trace for many rows and jobs, and one pass back."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.gradients import weighted_layers as weighted
from fedsim.dp.sgd.gradients import weightless_layers as weightless
from fedsim.dp.sgd.gradients.batched_layers import Pass, Vmapped
from fedsim.dp.sgd.gradients.book_keeping import Backend, PerExampleGradients, cheapest, merged
from fedsim.dp.sgd.gradients.failures import without_failing_rows
from fedsim.dp.sgd.gradients.known_calls import batched_layers
from fedsim.dp.sgd.gradients.tracing import Trace
from fedsim.dp.sgd.losses import Loss, if_label_free, is_built_in, output_gradient
from fedsim.dp.sgd.modules.isolation import RowLoss, under_vmap
from fedsim.dp.sgd.weights import WeightLayout

FEW_BARE_WEIGHTS = 1 << 12
_MOST_FLOATS_A_UNIT = 1 << 26
_PERCEPTRON = (weighted.Dense, weightless.Relu, weightless.Tanh, weightless.Sum, weightless.Reshape)


class TracedBackend:
    """With no `loss`, the trace's one output is the example's loss.

    Each use of a weight gives a term. Where no layer knows the use, the weight is `bare`: every row
    gets it as an input of its own, and so has its gradient written out. A person with too many rows
    for that goes to the `spare` backend.
    """

    spare: Backend | None = None

    def __init__(
        self, trace: Trace, layout: WeightLayout, loss: Loss | None, *, clipped: bool, coarse: bool
    ) -> None:
        self._trace, self._layout, self._loss, self._clipped = trace, layout, loss, clipped
        self._label_free = if_label_free(loss) if loss and clipped else None
        self.layers = line = batched_layers(trace, coarse=coarse)
        self._backwards = [each for each in line[::-1] if any(r.learns for r in each.results)]
        self.bare = [p for each in line if type(each) is weighted.Repeated for p in each.parameters]
        self.bare_floats = sum(each.numel() for each in self.bare)
        uses = Counter(parameter for each in line for parameter in each.parameters)
        self._shared = [parameter for parameter, count in uses.items() if count > 1]
        self._plan_memory()
        is_vmapped = any(isinstance(each, Vmapped) for each in line)
        self._forward_mode = under_vmap if is_vmapped else nullcontext
        own_loss = loss is not None and is_built_in(loss)
        self.is_random = any(call.is_random for call in trace.calls) or not own_loss
        self.uses_autograd = is_vmapped or not own_loss or self.bare_floats > FEW_BARE_WEIGHTS
        self.uses_autograd |= len(trace.outputs[0].shape) != 2  # see `output_gradient`
        self.is_coarse = any(each.is_coarse for each in line)
        self.is_perceptron = own_loss and not self.is_coarse
        self.is_perceptron &= all(type(each) in _PERCEPTRON for each in line)
        self.is_perceptron &= not (constants := trace.constants())
        # In bfloat16, the shape of a stack would bear on each job's rounding.
        self.stacks = not self.is_coarse and self.bare_floats <= FEW_BARE_WEIGHTS
        self.stacks &= all(each.stacks for each in line)
        # Every microbatch reads all the weights, and calls every layer.
        weights = layout.size + sum(each.numel() for each in constants)
        calls = sum(7 if isinstance(each, weighted.Convolution) else 1 for each in line)
        self.least_floats = max(4 * weights, min(calls, 128) << 18)
        self.floats_a_row = (
            sum(each.shape.numel() for each in trace.inputs)
            + sum(each.floats_a_row(clipped=clipped) for each in line)
            + clipped * sum(each.numel() for each in self._shared)
        )

    def _plan_memory(self) -> None:
        """Finds which inputs may be overwritten, and after which layer each is let go."""
        readers = Counter([*self._trace.outputs, *(s for e in self.layers for s in e.sources)])
        fresh = {each.result for each in self.layers if each.is_fresh}
        self._forwards, shared = [], set(self._shared)
        for layer in self.layers:
            layer.is_shared = not shared.isdisjoint(layer.parameters)
            layer.in_place = any(s in fresh and readers[s] == 1 for s in layer.sources[:1])
        for layer in self.layers:
            readers.subtract(layer.sources)
            self._forwards.append((layer.run, {s for s in layer.sources if not readers[s]}))

    def try_on(self, piece: Microbatch) -> None:
        """Raises what running would, given made-up rows."""
        weights = torch.cat([each.detach().flatten() for each in self._layout.parameters])[None]
        with nullcontext() if self.uses_autograd else torch.inference_mode():
            self._bind(weights, torch.empty_like(weights))(piece).terms[0].squared_norms()
        self.forget()

    def forget(self) -> None:
        """Lets go of the last microbatch's memory, and of the weights and sums."""
        nothing = torch.empty(1, self._layout.size, device="meta")
        self._bind(nothing, nothing)
        for layer in self.layers:
            layer.kept = None

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Microbatch], PerExampleGradients]:
        of = self._bind(weights, sums)

        def gradients(piece: Microbatch) -> PerExampleGradients:
            with suppress(Exception):  # as when a loss refuses one row's label
                return of(piece)
            found = without_failing_rows(self._bind, weights, sums, piece)
            self._bind(weights, sums)
            return found

        return gradients

    def _bind(self, weights: Tensor, sums: Tensor) -> Callable[[Microbatch], PerExampleGradients]:
        for layer in self.layers:
            layer.bind(self._layout, weights, sums)
        self._bound = weights, sums
        takes = self._trace.inputs[0].dtype
        self._takes = weights.dtype if takes == torch.float32 else takes
        self._targets = {self._layout.view(sums, each).data_ptr() for each in self._shared}
        return self._gradients

    def _gradients(self, piece: Microbatch) -> PerExampleGradients:
        length = piece.shares.shape[1] // piece.units
        if self.spare and length > 1 and length * self.bare_floats > _MOST_FLOATS_A_UNIT:
            return self.spare.bind(*self._bound)(piece)
        if isinstance(self._loss, RowLoss):
            piece = piece.without_broken_rows()  # quicker than to find them by a loss's errors
        if self._label_free and length > 1:
            piece = self._with_row_weights(piece, self._label_free.label_free_norm or 1.0)
        if not self._clipped and (totals := self._pass(piece, None)).are_finite():
            return totals
        return self._pass(piece, piece.units)

    def _pass(self, piece: Microbatch, units: int | None) -> PerExampleGradients:
        inputs = piece.features.to(self._takes), *piece.more_features
        values = dict(zip(self._trace.inputs, inputs, strict=True))
        state = Pass(piece.shares, units, values, piece.seeds)
        with self._forward_mode():
            for run, spent in self._forwards:
                run(state)
                for symbol in spent:
                    del values[symbol]
        inflation = self._start_back(state, piece)
        for layer in self._backwards:
            layer.run_back(state)
        terms = merged(state.terms, self._targets) if self._shared else state.terms
        return PerExampleGradients(cheapest(terms), inflation)

    def _start_back(self, state: Pass, piece: Microbatch) -> Tensor | None:
        """Sends the losses' gradient to the outputs, and gives any label-free inflation."""
        loss, output = self._loss, self._trace.outputs[0]
        if isinstance(loss, RowLoss):
            self._start_from_users_loss(loss, state, piece)
            return None
        outputs = state.values[output].float() if self.is_coarse else state.values[output]
        if loss is None:
            state.send(output, piece.shares + 0 * outputs)  # NaN unless the loss is finite
            return None
        state.send(output, found := output_gradient(loss, outputs, piece.targets, piece.shares))
        if self._label_free and state.units == state.rows[1] and outputs.ndim == 3:
            return self._label_free.worst_label_ratio(outputs, found)
        return None

    @torch.enable_grad()
    def _start_from_users_loss(self, loss: RowLoss, state: Pass, piece: Microbatch) -> None:
        symbols = self._trace.outputs
        ends = {each: state.leaf(each) for each in symbols}
        outputs = tree_unflatten([ends[each].clone() for each in symbols], self._trace.spec)
        losses = loss.of_batches(outputs, piece.targets.flatten(0, 1))
        state.send_by_autograd([losses @ piece.shares.flatten().to(losses.dtype)], None, ends)

    def _with_row_weights(self, piece: Microbatch, norm: float) -> Microbatch:
        """Label-free weights for a person's rows, whose mean is then clipped as any other is."""
        rows = piece._replace(shares=torch.ones_like(piece.shares), units=piece.shares.shape[1])
        weights = self._gradients(rows).squared_norms().rsqrt_().mul_(norm)
        return piece._replace(shares=piece.shares * weights.clamp_max_(1.0).nan_to_num_(0.0))
