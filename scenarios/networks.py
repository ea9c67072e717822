"""Networks that bundled scenarios name as their `model.factory`."""

from torch import nn


def pictures(outputs: int) -> nn.Module:
    """Two convolutions and 1.6 million weights, for 3 x 32 x 32 images given as flat rows."""
    first = nn.Unflatten(1, (3, 32, 32)), nn.Conv2d(3, 32, 3), nn.ReLU()
    second = nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(12544, 128), nn.ReLU(), nn.Linear(128, outputs))
