"""Per-example gradients of any wiring of layers, with the units kept apart by `torch.func.vmap`.

Hooks record the input of each layer that Opacus knows, and the gradient at its output. Dense and
embedding layers stay in that factored form, and Opacus's rules write out the gradients of the rest.
Any other weight, such as attention's or a bare parameter, is differentiated under `vmap`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from opacus.layers.dp_rnn import RNNLinear
from torch import Tensor, nn
from torch.nn import functional

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.gradients.autograd import AutogradBackend
from fedsim.dp.sgd.gradients.book_keeping import Lookups, Term, dense_terms, explicit_term
from fedsim.dp.sgd.gradients.layer_replacements import replacement_for
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import RowLoss, under_vmap
from fedsim.dp.sgd.modules.preparation import copy_module, replace_layers
from fedsim.dp.sgd.weights import WeightLayout, trainable
from fedsim.errors import InputError

# For each use of each layer, the inputs and the gradients at the output, by row or by unit.
Calls = Iterable[tuple[nn.Module, Tensor, Tensor | None]]

_MOST_FLOATS_A_UNIT = 1 << 26
_FACTORED = (nn.Linear, RNNLinear, nn.Embedding)


def _fixed_norm_samples(
    layer: Any, inputs: list[Tensor], backprops: Tensor
) -> dict[Tensor, Tensor]:
    """Per-example gradients of a BatchNorm that uses its stored statistics."""
    normalised = functional.batch_norm(
        inputs[0], layer.running_mean, layer.running_var, eps=layer.eps
    )
    parts = (layer.weight, normalised.mul_(backprops)), (layer.bias, backprops)
    return {
        parameter: part.unsqueeze(2).flatten(2).sum(2)
        for parameter, part in parts
        if parameter is not None and parameter.requires_grad
    }


_SAMPLERS = {
    **GradSampleModule.GRAD_SAMPLERS,
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _fixed_norm_samples),
}


def as_vmapped(
    module: nn.Module, loss: Loss, features: Tensor, targets: Tensor, *, by_opacus: bool
) -> "VmapBackend | None":
    """The backend, if `vmap` can follow the module on these made-up rows.

    With `by_opacus`, Opacus's rules must write out the gradients of every weight.
    """
    module = copy_module(module)
    layout = WeightLayout(
        module
    )  # first, since replacements list their parameters in another order
    backend = VmapBackend(replace_layers(module, replacement_for), layout, loss, features)
    shares = torch.arange(1.0, len(features) + 1, device=features.device)
    trial = Microbatch(features[None], targets[None], shares[None], len(features))
    for with_hooks in (True, False):
        # A user's code may fail in any way under hooks or vmap.
        with suppress(Exception), torch.enable_grad():
            backend.assign_weights(trial, with_hooks=with_hooks, factored=not by_opacus)
            if not (by_opacus and backend.unhooked):
                return backend
    if by_opacus:
        raise InputError(
            "Opacus has no rule for some of this model's weights, such as attention's or a bare "
            'parameter. Set gradients to "fastest".'
        )
    return None


class VmapBackend(AutogradBackend):
    """Only a unit too large for memory takes an ordinary backward pass of its own."""

    def assign_weights(self, trial: Microbatch, *, with_hooks: bool, factored: bool) -> None:
        """Finds on made-up rows which weights hooks get right, and leaves the others `unhooked`."""
        weights = trainable(self._module)
        sums = trial.shares.new_zeros(1, self._layout.size)
        layers = [
            layer
            for layer in self._module.modules()
            if type(layer) in _SAMPLERS and {"weight", "bias"} >= trainable(layer).keys() > set()
        ]
        self._hook(layers, factored=factored)
        missed = self._missed(trial, sums) if with_hooks else set(weights.values())
        while spoilt := [each for each in layers if missed & set(each.parameters())]:
            missed.update(*(trainable(each).values() for each in spoilt))  # some may be tied
            layers = [each for each in layers if each not in spoilt]
        self._hook(layers, factored=factored)
        self.unhooked = {name: each for name, each in weights.items() if each in missed}
        if self.unhooked:
            self._terms(trial, sums)

    def _hook(self, layers: list[nn.Module], *, factored: bool) -> None:
        owners = Counter(each for layer in layers for each in layer.parameters())
        self._layers = layers
        self._factored = {
            layer
            for layer in layers
            if factored
            and type(layer) in _FACTORED
            and all(owners[each] == 1 for each in layer.parameters())
        }
        saved = sum(each.numel() for layer in self._factored for each in trainable(layer).values())
        self.floats_a_row = self._activations + self._layout.size - saved

    def _missed(self, trial: Microbatch, sums: Tensor) -> set[Tensor]:
        """The weights that are used outside a hooked layer, and would go wrong in silence."""
        weights = self._layout.parameters
        calls, gradients = self._backward_by_row(trial, weights)
        for term in self._layer_terms(calls, trial.units, sums):
            term.add(None)
        used = {w: g.to_dense() for w, g in zip(weights, gradients, strict=True) if g is not None}
        rounding = 1e-6 * max(float(gradient.norm()) for gradient in used.values())
        hooked = {each for layer in self._layers for each in layer.parameters()}
        return {
            weight
            for weight, gradient in used.items()
            if weight not in hooked
            or not (self._layout.view(sums, weight) - gradient).norm()
            <= 1e-3 * gradient.norm() + rounding
        }

    def _terms(self, piece: Microbatch, sums: Tensor) -> Sequence[Term]:
        if piece.shares.shape[1] // piece.units * self.floats_a_row > _MOST_FLOATS_A_UNIT:
            return super()._terms(piece, sums)
        backward = self._backward_by_unit if self.unhooked else self._backward_by_row
        weights = list(self.unhooked.values())
        calls, gradients = backward(piece, weights)
        return self._layer_terms(calls, piece.units, sums) + [
            explicit_term(gradient[None], units=piece.units, sums=self._layout.view(sums, weight))
            for weight, gradient in zip(weights, gradients, strict=True)
        ]

    def _record(self, zero: Tensor, used: list[nn.Module]) -> tuple[list[Tensor], list[Tensor]]:
        """Hooks the layers until `under_vmap` ends. Each call lists its layer, input and tap.

        A tap is zeros that are added to the output, so its gradient is the gradient there.
        """
        inputs: list[Tensor] = []
        taps: list[Tensor] = []

        def keep(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            used.append(layer)
            inputs.append(arguments[0].detach())
            taps.append(zero.expand_as(output))
            return output + taps[-1]

        for layer in self._layers:
            layer.register_forward_hook(keep, prepend=True)
        return inputs, taps

    def _backward_by_row(
        self, piece: Microbatch, weights: Sequence[Tensor]
    ) -> tuple[Calls, Sequence[Tensor]]:
        """One backward pass outside `vmap`, which the loss then need not suit.

        The gradients of `weights` are summed over the rows, and None for an unused one.
        """
        used: list[nn.Module] = []

        def of_row(row: Tensor, zero: Tensor) -> tuple[Any, list[Tensor], list[Tensor]]:
            inputs, taps = self._record(zero, used)
            return self._module(row[None].clone()), inputs, taps

        targets, shares = piece.targets[0], piece.shares[0]
        zeros = torch.zeros_like(shares, requires_grad=True)
        with under_vmap(self._module):
            each_row = torch.func.vmap(of_row, randomness="different")
            outputs, inputs, taps = each_row(piece.features[0], zeros)
        if isinstance(self._loss, RowLoss):
            losses = self._loss.of_batches(outputs, targets)
        else:
            losses = self._loss(outputs[:, 0], targets)
        found = torch.autograd.grad((losses * shares).sum(), [*taps, *weights], allow_unused=True)
        return zip(used, inputs, found[: len(taps)], strict=True), found[len(taps) :]

    def _backward_by_unit(
        self, piece: Microbatch, weights: Sequence[Tensor]
    ) -> tuple[Calls, Sequence[Tensor]]:
        """The backward pass under `vmap` too, which gives each unit's gradients of `weights`."""
        used: list[nn.Module] = []

        def of_unit(rows: Tensor, targets: Tensor, shares: Tensor) -> Any:
            def backward(zero: Tensor, *values: Tensor) -> tuple[Tensor, Any]:
                inputs, taps = self._record(zero, used)
                named = dict(zip(self.unhooked, values, strict=True))
                outputs = torch.func.functional_call(self._module, named, rows.clone())
                total = (self._loss(outputs, targets) * shares).sum()
                found = torch.autograd.grad(total, [*taps, *values], materialize_grads=True)
                return total, (inputs, found[: len(taps)], found[len(taps) :])

            # Taps appear only as the model runs, so vjp serves just to let autograd in.
            return torch.func.vjp(backward, piece.shares.new_zeros(()), *weights, has_aux=True)[-1]

        with under_vmap(self._module, self._loss), torch.no_grad():
            each_unit = torch.func.vmap(of_unit, randomness="different")
            inputs, backprops, gradients = each_unit(*piece.by_unit())
        return zip(used, inputs, backprops, strict=True), gradients

    @torch.no_grad()
    def _layer_terms(self, calls: Calls, units: int, sums: Tensor) -> list[Term]:
        factored: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
        explicit: dict[Tensor, Tensor] = {}
        for layer, inputs, backprops in calls:
            if backprops is None:
                continue
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
                backprops = backprops * (inputs != layer.padding_idx).unsqueeze(-1)
            if layer in self._factored:
                factored.setdefault(layer, []).append((inputs, backprops))
                continue
            found = _SAMPLERS[type(layer)](layer, [inputs.flatten(0, 1)], backprops.flatten(0, 1))
            for weight, parts in found.items():
                rows = parts.unflatten(0, inputs.shape[:2])
                rows = rows[:, 0] if rows.shape[1] == 1 else rows.sum(1)
                explicit[weight] = explicit[weight] + rows if weight in explicit else rows
        terms = [
            explicit_term(rows[None], units=units, sums=self._layout.view(sums, weight))
            for weight, rows in explicit.items()
        ]
        for layer, uses in factored.items():
            terms += self._factored_terms(layer, uses, units, sums)
        return terms

    def _factored_terms(
        self, layer: Any, calls: list[tuple[Tensor, Tensor]], units: int, sums: Tensor
    ) -> Sequence[Term]:
        looks_up = isinstance(layer, nn.Embedding)
        inputs = _positions([each.unsqueeze(-1) if looks_up else each for each, _ in calls])
        backprops = _positions([each for _, each in calls])
        if looks_up:
            return [
                Lookups(inputs[..., 0], backprops, units, self._layout.view(sums, layer.weight))
            ]
        target = partial(self._layout.target, sums)
        return dense_terms(
            inputs,
            backprops,
            units=units,
            weight_sums=target(layer.weight),
            bias_sums=target(layer.bias),
            clipped=True,
        )


def _positions(uses: list[Tensor]) -> Tensor:
    """Every use of a layer as more positions of the same rows: [1, rows * positions, width]."""
    width = uses[0].shape[-1]
    return torch.cat([use.reshape(len(use), -1, width) for use in uses], dim=1).view(1, -1, width)
