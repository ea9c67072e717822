"""Stand-ins for fused layers, built of layers that have per-example gradients.

A replacement shares its original's parameters and lives only inside the trainer, so the user's
model keeps its own layers and keys.
"""

from typing import cast

import torch
from torch import Tensor, nn

from fedsim.dp.sgd.modules.preparation import copy_module, replace_layers
from fedsim.dp.sgd.weights import WeightLayout


def with_replacements(module: nn.Module) -> tuple[nn.Module, WeightLayout]:
    """The module itself, or a copy with its fused layers replaced, and where its weights lie."""
    if not any(isinstance(each, nn.RNNBase | nn.EmbeddingBag) for each in module.modules()):
        return module, WeightLayout(module)
    module = copy_module(module)
    layout = WeightLayout(module)  # first, since replacements list their weights in another order
    return replace_layers(module, _replacement), layout


def _replacement(layer: nn.Module) -> nn.Module:
    is_stock = type(layer) in (nn.LSTM, nn.GRU, nn.RNN)
    if isinstance(layer, nn.RNNBase) and is_stock and not layer.proj_size:
        return _unrolled(layer)
    if type(layer) is nn.EmbeddingBag and layer.mode != "max":
        return _Bag(layer)
    return layer


def _unrolled(layer: nn.RNNBase) -> nn.Module:
    from opacus import layers  # which is slow to import

    names = ["num_layers", "bias", "batch_first", "dropout", "bidirectional"]
    names += ["nonlinearity"] if isinstance(layer, nn.RNN) else []
    options = {name: getattr(layer, name) for name in names}
    kind = {nn.LSTM: layers.DPLSTM, nn.GRU: layers.DPGRU, nn.RNN: layers.DPRNN}[type(layer)]
    unrolled = kind(layer.input_size, layer.hidden_size, **options)
    for inner_name, name in unrolled.old_to_new.items():
        owner, _, attribute = inner_name.rpartition(".")
        shared = getattr(layer, name)
        unrolled.get_submodule(owner)._parameters[attribute] = unrolled._parameters[name] = shared
    unrolled.flatten_parameters = lambda: None
    return cast(nn.Module, unrolled)


class _Bag(nn.Module):
    def __init__(self, layer: nn.EmbeddingBag) -> None:
        super().__init__()
        self.table = nn.Embedding(1, 1)
        self.table.weight, self.table.padding_idx = layer.weight, layer.padding_idx
        self.table.num_embeddings, self.table.embedding_dim = layer.weight.shape
        self._is_mean = layer.mode == "mean"

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.clamp(0, self.table.num_embeddings - 1)
        padding = -1 if self.table.padding_idx is None else self.table.padding_idx
        counted = (tokens != padding).unsqueeze(2)
        total = torch.sum(self.table(tokens) * counted, dim=1)
        return total / counted.sum(1).clamp(min=1) if self._is_mean else total
