"""From a table's columns to a model's inputs, by public facts and noisy counts alone."""

from fedsim.data.encoding.binned import BinnedEncoding
from fedsim.data.encoding.binning import find_binned_encoder
from fedsim.data.encoding.columns import Effect
from fedsim.data.encoding.encoder import Encoder
from fedsim.data.encoding.fitting import find_encoder, undeclared_columns, unmeasured_encoder

__all__ = [
    "BinnedEncoding",
    "Effect",
    "Encoder",
    "find_binned_encoder",
    "find_encoder",
    "undeclared_columns",
    "unmeasured_encoder",
]
