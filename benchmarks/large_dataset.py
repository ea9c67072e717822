"""Peak memory in training on a 5 GB memory-mapped set of images, every page of which is read.

    python benchmarks/large_dataset.py [local ray plain]

The file is sparse, but a page that has been read counts like any other: "plain" only reads the
images, without fedsim, to show that.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure

SHAPE, SITES, IMAGES_A_SITE = (3, 512, 512), 4, 1600


class Images:
    def __init__(self, path, site):
        self.pixels = np.memmap(path, np.uint8, "r").reshape(SITES, IMAGES_A_SITE, *SHAPE)[site]

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return np.array(self.pixels[index])[:, ::16, ::16] / 255, index % 2


def train(path, engine):
    sites = {f"site-{site}": Images(path, site) for site in range(SITES)}
    if engine == "plain":
        return print(sum(1 for images in sites.values() for _ in images), "images")
    from torch import nn

    import fedsim

    layers = nn.Conv2d(3, 8, 5, 2), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(392, 2)
    whole_pass = {"rounds": 1, "training.local_steps": 1, "training.sampling_rate": 1}
    result = fedsim.run(
        sites,
        model=nn.Sequential(*layers),
        engine=engine,
        overrides=whole_pass,
        out=Path(path).with_name(engine),
    )
    assert not result.notes, result.notes
    return print(sum(site.rows + site.held_out_rows for site in result.privacy.sites), "images")


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images")
        with path.open("wb") as file:
            file.truncate(SITES * IMAGES_A_SITE * int(np.prod(SHAPE)))
        print(f"{path.stat().st_size / 1e9:.2f} GB on disk")
        for engine in sys.argv[1:] or ("local", "ray", "plain"):
            found = measure([sys.executable, __file__, "--train", path, engine], memory=True)
            print(
                f"{engine:8}{found.gigabytes:6.2f} GB{found.seconds:6.0f} s  {found.output.strip()}"
            )


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["--train"] else main()
