"""The built-in models. Each is a plain `nn.Sequential`, which trains on the fast path."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from fedsim.errors import InputError
from fedsim.models.settings import count_weights


def linear(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """Starts at zero: the problem is convex, and private training has few steps to spare."""
    model = mlp(input_shape, outputs, hidden=())
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def mlp(
    input_shape: Sequence[int], outputs: int, *, hidden: Sequence[int], activation: str = "relu"
) -> nn.Module:
    sizes = list(pairwise([math.prod(input_shape), *hidden, outputs]))
    count_weights(math.prod(input_shape), hidden, outputs)
    layers: list[nn.Module] = [] if len(input_shape) == 1 else [nn.Flatten()]
    for inputs, width in sizes:
        layers += [nn.Linear(inputs, width), nn.Tanh() if activation == "tanh" else nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def cnn(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """A small tanh network, since bounded activations suit clipping (Papernot et al. 2021).

    On 28 x 28 grey images with ten classes it has 26,010 weights, as in Tramer and Boneh (2021).
    """
    if len(input_shape) not in (2, 3) or min(input_shape[-2:]) < 4:
        raise InputError(
            "model.kind = 'cnn' needs images of at least 4 x 4, shaped [channels, height, width] "
            f"or [height, width], but each row has shape {list(input_shape)}. For a table, use "
            "'linear' or 'mlp'; for images with channels last, move that axis first."
        )
    channels, height, width = (1, *input_shape)[-3:]
    layers: list[nn.Module] = [nn.Unflatten(1, (1, height))] if len(input_shape) == 2 else []
    if min(height, width) >= 20:
        layers += [nn.Conv2d(channels, 16, 8, stride=2, padding=2), nn.MaxPool2d(2, 1), nn.Tanh()]
        layers += [nn.Conv2d(16, 32, 4, stride=2), nn.MaxPool2d(2, 1), nn.Tanh()]
        sides, maps = [(side // 2 - 6) // 2 for side in (height, width)], 32
    else:
        layers += [nn.Conv2d(channels, 16, 3, padding=1), nn.MaxPool2d(2), nn.Tanh()]
        sides, maps = [height // 2, width // 2], 16
    if max(sides) > 6:  # noise grows with the number of weights, so large images are pooled
        sides = [min(side, 6) for side in sides]
        layers.append(nn.AdaptiveAvgPool2d((sides[0], sides[1])))
    head = [nn.Linear(maps * math.prod(sides), 32), nn.Tanh(), nn.Linear(32, outputs)]
    return nn.Sequential(*layers, nn.Flatten(), *head)
