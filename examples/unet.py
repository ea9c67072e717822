"""A U-Net learns to outline lesions, from scans that three hospitals read lazily and never pool.

The scans are made up. Run: python examples/unet.py
"""

import random
import zlib

import torch
from torch import nn
from torch.nn import functional

import fedsim

SIDE = 32


class Scans(torch.utils.data.Dataset):
    """Stands for a folder of files. An item is a scan [1, H, W] and its mask [H, W]."""

    def __init__(self, site, count):
        self.first, self.count = zlib.crc32(site.encode()), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        source = torch.Generator().manual_seed(self.first + index)
        x, y, radius = torch.rand(3, generator=source) * torch.tensor([SIDE, SIDE, 6])
        axis = torch.arange(SIDE)
        mask = (axis - x) ** 2 + (axis[:, None] - y) ** 2 < (4 + radius) ** 2
        scan = mask + 0.5 * torch.randn(1, SIDE, SIDE, generator=source)
        if random.random() < 0.5:  # fedsim seeds each item's augmentation by itself
            scan, mask = scan.flip(-1), mask.flip(-1)
        return scan, mask.long()


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down, self.bottom = block(1, width), block(width, 2 * width)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.join, self.head = block(2 * width, width), nn.Conv2d(width, 2, 1)

    def forward(self, scans):
        fine = self.down(scans)
        coarse = self.up(self.bottom(functional.max_pool2d(fine, 2)))
        return self.head(self.join(torch.cat([fine, coarse], dim=1)))


def pixel_loss(outputs, masks):
    return functional.cross_entropy(outputs, masks, reduction="none").mean((1, 2))


def dice(outputs, masks):
    found = outputs.argmax(1)
    return (2 * (found * masks).sum((1, 2)) + 1) / ((found + masks).sum((1, 2)) + 1)


def study(scans=600):
    """The arguments of `fedsim.run`."""
    data = {site: Scans(site, scans) for site in ("north", "south", "east")}
    return {"data": data, "model": UNet, "loss": pixel_loss, "metrics": {"dice": dice}}


if __name__ == "__main__":
    result = fedsim.run(**study(), epsilon=3, progress=True)
    print(result.metrics, result.folder)
