"""A new head on a frozen ResNet, from a folder of pictures that is opened where each site runs.

Needs transformers. Run: python examples/image_folder.py FOLDER, whose pictures lie at
FOLDER/SITE/CLASS/*.png. If there is no such folder, it is filled with made-up ones.
"""

import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import fedsim

PRETRAINED = "microsoft/resnet-50"
# Classes are declared. Numbered by the folders present, one rare picture could change every label.
SITES, CLASSES = ("north", "south", "east"), ("clear", "inflamed")
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Pictures:
    """A picture that cannot be read, or is of no declared class, counts as zero."""

    def __init__(self, root, site):
        self.files = sorted(Path(root, site).glob("*/*.png"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with Image.open(self.files[index]) as picture:
            crop = ImageOps.fit(picture.convert("RGB"), (96, 96), bleed=random.uniform(0, 0.1))
        pixels = (np.asarray(crop) / 255 - MEAN) / DEVIATION
        return pixels.transpose(2, 0, 1), CLASSES.index(self.files[index].parent.name)


def network(outputs, pretrained=PRETRAINED):
    model = AutoModelForImageClassification.from_pretrained(
        pretrained, num_labels=outputs, ignore_mismatched_sizes=True
    )
    model.base_model.requires_grad_(False)
    return model


def make_up(root, count=300):
    rng = np.random.default_rng(0)
    for site in SITES:
        for number in range(count):
            label = number % 2
            pixels = rng.normal((120 + 80 * label, 110, 110), 10, (*rng.integers(96, 128, 2), 3))
            folder = Path(root, site, CLASSES[label])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")


def study(root, pretrained=PRETRAINED):
    """The arguments of `fedsim.run`."""
    data = {"factory": partial(Pictures, Path(root).absolute()), "classes": CLASSES}
    scenario = {"data": data, "partition": {"names": SITES}}
    return {"scenario": scenario, "model": partial(network, pretrained=pretrained)}


if __name__ == "__main__":
    (root,) = sys.argv[1:]
    if not Path(root).exists():
        make_up(root)
    result = fedsim.run(**study(root), epsilon=3, progress=True)
    print(result.metrics, result.folder)
