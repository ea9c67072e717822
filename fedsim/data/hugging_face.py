"""Hugging Face's Datasets, and the partitioners of flwr-datasets. Neither library is imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError

TABLES = "If they are tables, give a list of each partition's to_pandas() instead."

_LABELS = ("labels", "label")


class Partitioner(Protocol):
    """One of flwr-datasets' partitioners, or a `FederatedDataset`."""

    def load_partition(self, partition_id: int) -> object: ...


def is_partitioner(value: object) -> bool:
    return hasattr(type(value), "load_partition")


def partitions_of(source: Any) -> dict[str, Any]:
    """Each partition, by its id and never by a natural one, which would be read from the rows."""
    try:
        if hasattr(type(source), "partitioners"):  # its own `load_partition` sends telemetry
            by_split = source.partitioners
            if len(by_split) > 1 and "train" not in by_split:
                raise InputError(
                    f"The FederatedDataset partitions {', '.join(by_split)}. Give one of its "
                    ".partitioners."
                )
            source = by_split.get("train") or next(iter(by_split.values()))
        if not source.is_dataset_assigned():
            raise InputError("The partitioner has nothing to divide. Assign its .dataset first.")
        parts = [source.load_partition(number) for number in range(source.num_partitions)]
    except InputError:
        raise
    except Exception as error:  # a user's code may fail in any way
        raise InputError(f"The partitioner fails with {type(error).__name__}: {error}") from error
    if sum(map(len, parts)) > len(source.dataset):
        raise InputError(
            f"{type(source).__name__} puts a record at several sites, and the guarantee needs each "
            "at one. For sites with different columns, see fedsim.train_vertical."
        )
    if empty := [number for number, part in enumerate(parts) if not len(part)]:
        raise InputError(
            f"Partition {empty[0]} is empty. Ask for fewer partitions, or a min_partition_size."
        )
    return {f"partition-{number}": part for number, part in enumerate(parts)}


@dataclass(frozen=True)
class ColumnExamples:
    """A Dataset of named columns, whose `target` is the label and whose pictures become numbers.

    An item with one picture is that picture and its label, without its other columns.
    """

    dataset: Any
    target: str | None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> object:
        item = self.dataset[index]
        if not isinstance(item, Mapping):
            return item
        target = self.target or next((name for name in _LABELS if name in item), None)
        inputs = {name: each for name, each in item.items() if name not in (target, *_LABELS)}
        pictures = {name: _channels(each) for name, each in inputs.items() if _is_picture(each)}
        if target is None:
            return inputs | pictures
        label = np.asarray(item[target], np.int64) if _is_picture(item[target]) else item[target]
        if len(pictures) == 1:
            return *pictures.values(), label
        return inputs | pictures | {"labels": label}

    @property
    def advice(self) -> str:
        """For when no item suits the model."""
        return (
            f"The Dataset's columns are {', '.join(map(str, self.dataset.column_names))}. Name the "
            "label's as `target`, and make the model's inputs from the rest with its "
            f"select_columns or with_transform, or with `collate`. {TABLES}"
        )


def _is_picture(value: object) -> bool:
    return type(value).__module__.startswith("PIL.")


def _channels(picture: Any) -> NDArray[np.float32]:
    """Channels first, and bytes from 0 to 1, as torchvision's `ToTensor` gives them."""
    pixels = np.atleast_3d(picture.convert("RGB") if picture.mode == "P" else picture)
    scale = 255 if pixels.dtype == np.uint8 else 1
    return np.asarray(pixels.transpose(2, 0, 1) / scale, np.float32)
