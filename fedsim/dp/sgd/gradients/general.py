"""Gradients of any module, one job at a time, by the fastest way that is right for it.

Those that clip give the module one unit at a time, and let it keep nothing from one to the next.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from opacus.layers.dp_rnn import RNNLinear
from torch import Tensor, nn
from torch.nn import functional

from fedsim.dp.sgd.batches import Piece
from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.gradients.book_keeping import Explicit, Lookups, Term, dense_terms, explicit_term
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import Memory, RowLoss, under_vmap
from fedsim.dp.sgd.weights import Slots, trainable

_MOST_FLOATS_A_UNIT = 1 << 26


class OneAtATime:
    """A backward pass for each unit: slow, and right for every module."""

    stacks, is_random, uses_autograd = False, True, True

    def __init__(
        self, module: nn.Module, slots: Slots, loss: Loss, *, activations: int, takes: torch.dtype
    ) -> None:
        self._module, self._loss, self._slots, self._takes = module, loss, slots, takes
        self.floats_a_row = activations + slots.size

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Piece], Sequence[Term]]:
        def terms(piece: Piece) -> Sequence[Term]:
            self._slots.load(weights[0])
            piece = piece._replace(features=piece.features.to(self._takes))
            with torch.enable_grad():
                return self._terms(piece.without_broken_rows(), sums)

        return terms

    def suits(self, features: Tensor, targets: Tensor) -> bool:
        """Whether this way gives these made-up rows their right gradients."""
        shares = torch.ones(1, len(features), device=features.device)
        piece = Piece(features[None], targets[None], shares, len(features))
        try:
            with torch.enable_grad():
                return self._is_right(piece, shares.new_zeros(1, self._slots.size))
        except Exception:  # a user's code may fail in any way under hooks or vmap
            return False

    def _is_right(self, piece: Piece, sums: Tensor) -> bool:
        return bool(self._terms(piece, sums))  # a unit alone in its batch can only fail outright

    def _terms(self, piece: Piece, sums: Tensor) -> Sequence[Term]:
        gradients, memory = [], Memory(self._module, self._loss)
        for unit in zip(*piece.by_unit(), strict=True):
            with memory:
                gradients.append(self._flat_gradient(*unit))
        return [Explicit(torch.stack(gradients)[None], sums)]

    def _total(self, features: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return (self._loss(self._module(features.clone()), targets) * shares).sum()

    def _flat_gradient(self, *columns: Tensor) -> Tensor:
        total = self._total(*columns)
        parts = torch.autograd.grad(total, self._slots.parameters, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts])


class WholeBatch(OneAtATime):
    """Plain training: one ordinary backward pass. Nothing is kept from one job to the next."""

    def __init__(self, module: nn.Module, slots: Slots, loss: Loss, **options: Any) -> None:
        super().__init__(module, slots, loss, **options)
        self.floats_a_row -= slots.size
        self._untrained = Memory(module)

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Piece], Sequence[Term]]:
        self._untrained.forget()
        return super().bind(weights, sums)

    def _terms(self, piece: Piece, sums: Tensor) -> Sequence[Term]:
        with Memory(self._loss):
            self._add(piece.features[0], piece.targets[0], piece.shares[0], sums=sums[0])
        return []

    def _add(self, *columns: Tensor, sums: Tensor) -> None:
        gradient = self._flat_gradient(*columns)
        if gradient.sum().isfinite():
            sums.add_(gradient)
        elif len(columns[0]) > 1 and all(each.isfinite().all() for each in self._slots.parameters):
            for half in zip(*(column.chunk(2) for column in columns), strict=True):
                self._add(*half, sums=sums)  # to leave out only the rows at fault


class Vectorised(OneAtATime):
    """Every unit as its own batch under `torch.func.vmap`, as in Opacus's functorch mode."""

    def _terms(self, piece: Piece, sums: Tensor) -> Sequence[Term]:
        def total(
            values: dict[str, Tensor], rows: Tensor, targets: Tensor, shares: Tensor
        ) -> Tensor:
            outputs = torch.func.functional_call(self._module, values, rows.clone())
            return (self._loss(outputs, targets) * shares).sum()

        parameters = trainable(self._module)
        each = torch.func.vmap(torch.func.grad(total), (None, 0, 0, 0), randomness="different")
        with under_vmap(self._module, self._loss):
            values = {name: parameter.detach() for name, parameter in parameters.items()}
            gradients = each(values, *piece.by_unit())
        return [
            explicit_term(
                gradients[name][None], units=piece.units, sums=self._slots.view(sums, parameter)
            )
            for name, parameter in parameters.items()
        ]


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


class LayerByLayer(OneAtATime):
    """One backward pass to each layer's output, and Opacus's per-example gradients from there.

    The forward pass takes each row as its own batch, under `vmap`. Dense and embedding layers
    whose weights are their own stay factored, which is far cheaper.
    """

    _FACTORED: tuple[type[nn.Module], ...] = (nn.Linear, RNNLinear, nn.Embedding)

    def __init__(self, module: nn.Module, slots: Slots, loss: Loss, **options: Any) -> None:
        super().__init__(module, slots, loss, **options)
        self._layers = [
            layer for layer in module.modules() if type(layer) in _SAMPLERS and trainable(layer)
        ]
        owners = Counter(id(each) for layer in self._layers for each in layer.parameters())
        self._factored = {
            layer
            for layer in self._layers
            if type(layer) in self._FACTORED
            and all(owners[id(each)] == 1 for each in layer.parameters())
        }
        self.floats_a_row -= sum(
            each.numel() for layer in self._factored for each in trainable(layer).values()
        )

    def _is_right(self, piece: Piece, sums: Tensor) -> bool:
        """A weight used outside its layer, or rows out of order, would go wrong in silence."""
        scales = piece.shares.cumsum(1)
        with same_draws(sums.device):
            for term in self._layer_terms(piece, sums):
                term.add(scales)
        with Memory(self._module):
            expected = self._flat_gradient(piece.features[0], piece.targets[0], scales[0])[None]
        errors, sizes = (
            torch.stack([self._slots.view(flat, each).norm() for each in self._slots.parameters])
            for flat in (sums - expected, expected)
        )
        return bool((errors <= 1e-3 * sizes + 1e-6 * sizes.max()).all())

    def _terms(self, piece: Piece, sums: Tensor) -> Sequence[Term]:
        rows_a_unit = piece.shares.shape[1] // piece.units
        if rows_a_unit * self.floats_a_row <= _MOST_FLOATS_A_UNIT:
            return self._layer_terms(piece, sums)
        return super()._terms(piece, sums)

    def _layer_terms(self, piece: Piece, sums: Tensor) -> Sequence[Term]:
        terms: list[Term] = []
        explicit: dict[Tensor, Tensor] = {}
        for layer, calls in self._calls(piece).items():
            if layer in self._factored:
                terms += self._factored_terms(layer, calls, piece.units, sums)
                continue
            for inputs, backprops in calls:
                with torch.no_grad():
                    found = _SAMPLERS[type(layer)](
                        layer, [inputs.flatten(0, 1)], backprops.flatten(0, 1)
                    )
                for parameter, parts in found.items():
                    rows = parts.unflatten(0, inputs.shape[:2])
                    rows = rows[:, 0] if rows.shape[1] == 1 else rows.sum(1)
                    explicit[parameter] = (
                        explicit[parameter] + rows if parameter in explicit else rows
                    )
        return terms + [
            explicit_term(rows[None], units=piece.units, sums=self._slots.view(sums, parameter))
            for parameter, rows in explicit.items()
        ]

    def _calls(self, piece: Piece) -> dict[nn.Module, list[tuple[Tensor, Tensor]]]:
        """For each use of each layer, every row's input and gradient at the output."""
        used: list[nn.Module] = []

        def of_row(row: Tensor, zero: Tensor) -> tuple[Any, list[Tensor], list[Tensor]]:
            seen, taps = [], []

            def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
                # The gradient at zeros that are added to an output is the gradient at that output.
                used.append(layer)
                seen.append(inputs[0].detach())
                taps.append(zero.expand_as(output))
                return output + taps[-1]

            for layer in self._layers:  # under_vmap takes these off again
                layer.register_forward_hook(keep, prepend=True)
            return self._module(row[None].clone()), seen, taps

        targets, shares = piece.targets[0], piece.shares[0]
        zeros = torch.zeros_like(shares, requires_grad=True)
        with under_vmap(self._module):
            each_row = torch.func.vmap(of_row, randomness="different")
            outputs, seen, taps = each_row(piece.features[0], zeros)
        if isinstance(self._loss, RowLoss):
            losses = self._loss.of_batches(outputs, targets)
        else:
            losses = self._loss(outputs[:, 0], targets)
        gradients = torch.autograd.grad((losses * shares).sum(), taps, allow_unused=True)
        calls: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
        for layer, inputs, backprops in zip(used, seen, gradients, strict=True):
            if backprops is None:
                continue
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
                backprops = backprops * (inputs != layer.padding_idx).unsqueeze(-1)
            calls.setdefault(layer, []).append((inputs, backprops))
        return calls

    def _factored_terms(
        self, layer: Any, calls: list[tuple[Tensor, Tensor]], units: int, sums: Tensor
    ) -> Sequence[Term]:
        looks_up = isinstance(layer, nn.Embedding)
        inputs = _positions([each.unsqueeze(-1) if looks_up else each for each, _ in calls])
        backprops = _positions([each for _, each in calls])
        if looks_up:
            return [Lookups(inputs[..., 0], backprops, units, self._slots.view(sums, layer.weight))]
        target = partial(self._slots.target, sums)
        return dense_terms(
            inputs,
            backprops,
            units=units,
            weight_sums=target(layer.weight),
            bias_sums=target(layer.bias),
            clipped=True,
        )


class ByOpacus(LayerByLayer):
    """Opacus writes out every layer's per-example gradients."""

    _FACTORED = ()


def _positions(uses: list[Tensor]) -> Tensor:
    """Every use of a layer as more positions of the same rows: [1, rows * positions, width]."""
    width = uses[0].shape[-1]
    return torch.cat([use.reshape(len(use), -1, width) for use in uses], dim=1).view(1, -1, width)
