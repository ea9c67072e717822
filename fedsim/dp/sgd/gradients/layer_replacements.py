"""Stand-ins for fused layers, built of layers that have per-example gradients.

A replacement shares its original's parameters and lives only inside the trainer, so the user's
model keeps its own layers and keys.
"""

from typing import cast

import torch
from opacus.layers import DPGRU, DPLSTM, DPRNN
from torch import Tensor, nn

_RECURRENT = {nn.LSTM: DPLSTM, nn.GRU: DPGRU, nn.RNN: DPRNN}


def replacement_for(layer: nn.Module) -> nn.Module:
    """The layer itself, if it needs no replacement or has none."""
    if isinstance(layer, nn.RNNBase) and type(layer) in _RECURRENT and not layer.proj_size:
        return _unrolled(layer)
    if type(layer) is nn.EmbeddingBag and layer.mode != "max":
        return _Bag(layer)
    return layer


def _unrolled(layer: nn.RNNBase) -> nn.Module:
    names = ["num_layers", "bias", "batch_first", "dropout", "bidirectional"]
    names += ["nonlinearity"] if isinstance(layer, nn.RNN) else []
    options = {name: getattr(layer, name) for name in names}
    unrolled = _RECURRENT[type(layer)](layer.input_size, layer.hidden_size, **options)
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
