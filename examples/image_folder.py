"""A new head on a frozen ResNet, from a folder of pictures that is opened where each site runs.

Needs timm and torchvision. Run: python examples/image_folder.py FOLDER, whose pictures lie at
FOLDER/SITE/CLASS/*.png. If there is no such folder, it is filled with made-up ones.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from torchvision import datasets, transforms

import fedsim

SITES, CLASSES = ("north", "south", "east"), ("clear", "inflamed")
PREPARE = transforms.Compose(
    [
        transforms.RandomResizedCrop(64, scale=(0.7, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class Pictures(datasets.ImageFolder):
    def find_classes(self, directory):
        # Numbered by the folders present, one rare picture could change every other's label.
        return list(CLASSES), {name: number for number, name in enumerate(CLASSES)}


def load(root, site):
    return Pictures(Path(root, site), transform=PREPARE, allow_empty=True)


def network(outputs, name="resnet18.a1_in1k", pretrained=True):
    model = timm.create_model(name, pretrained=pretrained, num_classes=outputs)
    model.requires_grad_(False).get_classifier().requires_grad_(True)
    return model


def make_up(root, count=300):
    rng = np.random.default_rng(0)
    for site in SITES:
        for number in range(count):
            label = number % 2
            pixels = rng.normal((120 + 50 * label, 110, 110), 30, (*rng.integers(64, 96, 2), 3))
            folder = Path(root, site, CLASSES[label])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")


def study(root, **backbone):
    """The arguments of `fedsim.run`."""
    data = {"factory": partial(load, Path(root).absolute()), "classes": CLASSES}
    scenario = {"data": data, "partition": {"names": SITES}}
    return {"scenario": scenario, "model": partial(network, **backbone)}


if __name__ == "__main__":
    (root,) = sys.argv[1:]
    if not Path(root).exists():
        make_up(root)
    result = fedsim.run(**study(root), epsilon=3, progress=True)
    print(result.metrics, result.folder)
