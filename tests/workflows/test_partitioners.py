"""Partitioners as sites: flwr-datasets' if it is installed, and one of their shape."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from fedsim.data.datasets import GivenDatasets

datasets = pytest.importorskip("datasets")
Image = pytest.importorskip("PIL.Image")

QUICK = {"rounds": 2, "training.local_steps": 10, "report.pages": False}


class Listed:
    """Partitions of the given items."""

    def __init__(self, dataset, *parts):
        self.dataset, self.parts, self.num_partitions = dataset, parts, len(parts)

    def is_dataset_assigned(self):
        return self.dataset is not None

    def load_partition(self, number):
        return self.dataset.select(self.parts[number])


@pytest.fixture(scope="module")
def pictures():
    """Bright and dark ones, by three writers."""
    shades = [number % 2 for number in range(90)]
    return datasets.Dataset.from_dict(
        {
            "img": [Image.new("RGB", (4, 2), (255 * shade, 51, 0)) for shade in shades],
            "writer": [("ann", "bob", "cyd")[number % 3] for number in range(90)],
            "age": list(range(90)),
            "shade": shades,
        }
    )


@pytest.fixture
def halves(pictures):
    return Listed(pictures, range(40), range(40, 90))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data, **options):
        model = nn.Sequential(nn.Flatten(), nn.Linear(24, 2))
        usual = {"model": model, "target": "shade", "engine": "local", "overrides": QUICK}
        return fedsim.run(data, **{**usual, **options})

    return run


def item_of(dataset, target=None):
    return GivenDatasets.of([dataset]).as_examples(target)("site-1")[1]


def test_pictures_train_with_no_transform_and_the_statement_says_who_made_the_sites(run, halves):
    rate = {"training.learning_rate": 0.5, **QUICK}
    result = run(halves, epsilon=50, reproducible=True, overrides=rate)
    assert result.metrics["accuracy"] == 1 and not result.notes
    assert any("partitioner" in each for each in result.caveats)


def test_a_picture_has_its_channels_first_and_runs_from_0_to_1(pictures):
    for dataset, target in [(pictures, "shade"), (pictures.rename_column("shade", "label"), None)]:
        pixels, label = item_of(dataset, target)
        assert (pixels.shape, label) == ((3, 2, 4), 1)
        assert pixels[:, 0, 0] == pytest.approx([1, 0.2, 0])


def test_a_picture_that_is_the_target_keeps_its_class_numbers():
    grey = [Image.new("L", (3, 2), 5)] * 2
    pixels, mask = item_of(datasets.Dataset.from_dict({"scan": grey, "mask": grey}), "mask")
    assert pixels == pytest.approx(np.full((1, 2, 3), 5 / 255))
    assert mask.tolist() == [[5] * 3] * 2


def test_the_target_takes_the_place_of_any_other_label():
    dataset = datasets.Dataset.from_dict({"x": [[1.0], [2.0]], "label": [0, 0], "fine": [6, 7]})
    assert item_of(dataset, "fine") == {"x": [2.0], "labels": 7}


def test_collate_gets_items_as_they_are(run, halves):
    def collate(items):
        (item,) = items
        pixels = torch.tensor(np.array(item["img"].convert("RGB")), dtype=torch.float32)
        return pixels[None], torch.tensor([item["shade"]])

    assert not run(halves, collate=collate).notes


def test_no_item_is_read_until_it_is_needed(pictures):
    read = []
    watched = pictures.with_transform(lambda batch: read.append(batch) or batch)
    given = GivenDatasets.of(Listed(watched, range(40), range(40, 90))).as_examples("shade")
    assert [len(given(f"partition-{number}")) for number in (0, 1)] == [40, 50] and not read


def test_mistakes_name_their_remedies(run, pictures, halves):
    table = Listed(pictures.select_columns(["age", "shade"]), range(40), range(40, 90))
    for data, options, remedy in [
        (Listed(None, [0]), {}, "Assign its .dataset"),
        (Listed(pictures, range(90), range(90)), {}, "a record at several sites"),
        (Listed(pictures, range(90), []), {}, "Partition 1 is empty"),
        (Listed(pictures, [90]), {}, "fails with IndexError"),
        (halves, {"target": None}, "columns are img, writer, age, shade. Name the label's"),
        (halves, {"target": "shades"}, "KeyError: 'shades'"),
        (halves, {"sites": 3}, "Leave out `sites`"),
        (table, {"model": None}, "to_pandas"),
    ]:
        with pytest.raises(fedsim.InputError, match=remedy):
            run(data, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Iid", [4]), ("Dirichlet", [3, "shade", 2.0, 5]), ("NaturalId", ["writer"])],
)
def test_flowers_partitions_are_the_sites(run, pictures, name, arguments):
    partitioners = pytest.importorskip("flwr_datasets.partitioner")
    partitioner = getattr(partitioners, f"{name}Partitioner")(*arguments)
    with pytest.raises(fedsim.InputError, match=r"Assign its \.dataset"):
        run(partitioner)
    partitioner.dataset = pictures
    for number, part in enumerate(GivenDatasets.of(partitioner).by_site.values()):
        assert part["age"] == partitioner.load_partition(number)["age"]
    result = run(partitioner, epsilon=3)
    assert result.status == "completed" and result.privacy.epsilon <= 3
    assert "cyd" not in result.model_dump_json()


def test_a_federated_dataset_gives_its_training_partitions(pictures, tmp_path, monkeypatch):
    library = pytest.importorskip("flwr_datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.federated_dataset, "event", pytest.fail)
    for split in ("train", "test"):
        pictures.to_parquet(tmp_path / "files" / f"{split}.parquet")
    federated = library.FederatedDataset(
        dataset=str(tmp_path / "files"), partitioners={"test": 2, "train": 3}, cache_dir=tmp_path
    )
    assert [*map(len, GivenDatasets.of(federated).by_site.values())] == [30] * 3
    vertical = library.partitioner.VerticalEvenPartitioner(2)
    vertical.dataset = pictures
    with pytest.raises(fedsim.InputError, match="train_vertical"):
        GivenDatasets.of(vertical)


@pytest.mark.slow
def test_the_manuals_example_learns(tmp_path, monkeypatch):
    pytest.importorskip("flwr_datasets")
    page = (Path(__file__).parents[2] / "docs" / "flower.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```py\n")[1].split("```")[0], names := {})
    assert names["result"].metrics["accuracy"] > 0.4  # of ten digits
