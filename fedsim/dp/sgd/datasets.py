"""A map-style Dataset as one party's examples, each read by itself when it is sampled."""

import logging
import mmap
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.dp.sgd.modules.seeding import Seeding, parts_of
from fedsim.errors import InputError

logger = logging.getLogger(__name__)

LABELS = ("labels", "label")
_READS_A_RELEASE = 32


class Dataset(Protocol):
    """Torch's map-style datasets, Hugging Face's, and lists are all of this kind."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class Example(NamedTuple):
    """One item as a batch of its own, so nothing is padded and no other item bears on it."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any

    def to(self, device: torch.device) -> "Example":
        if device.type == "cpu":
            return self
        moved: Example = tree_map_only(Tensor, lambda each: each.to(device), self)
        return moved


class DatasetShard:
    """One party's examples, read lazily. Each is a unit, and only their number is public.

    An item is `(inputs, target)`, or a dict with `labels`. A tuple of inputs reaches the model by
    position, and a dict by name. An item that cannot be read or used counts as zero.

    Args:
        dataset: Anything with a length and items by number.
        indices: The items that belong to the shard. By default all.
        collate: Makes a batch from a list of items, as a `DataLoader`'s does. It is given each
            item alone. By default numbers become tensors with a first axis of one.

    Example:
        >>> from fedsim.dp import sgd
        >>> sgd.DatasetShard([([1, 5, 2], 0), ([7], 1)]).unit_count
        2
    """

    def __init__(
        self,
        dataset: Dataset,
        indices: NDArray[np.integer] | None = None,
        *,
        collate: Callable[[list[object]], object] | None = None,
    ) -> None:
        self._dataset, self._collate = dataset, collate
        self._indices = np.arange(len(dataset)) if indices is None else indices
        self._seeding, self._reads = Seeding(dataset, collate), 0
        # Pages of a file that were read count as this process's memory until they are given back.
        self._maps = [
            each.base
            for each in map(_whole_array, parts_of(dataset))
            if isinstance(each, np.memmap) and each.mode != "c" and isinstance(each.base, mmap.mmap)
        ]
        self.examples_read, self.failures, self.first_failure = 0, 0, ""

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def unit_count(self) -> int:
        """How many examples there are."""
        return len(self)

    def read(self, unit: int, seed: int) -> Example | None:
        """Reads, transforms and collates one item.

        Args:
            unit: Its place in the shard.
            seed: For every random generator that its transforms draw from.

        Returns:
            A batch of one, or None if that failed.
        """
        try:
            with self._seeding(seed):
                item = self._dataset[int(self._indices[unit])]
                batch = _cloned(self._collate([item])) if self._collate else _batch(item)
                example = _example(batch)
            self.examples_read += 1
            return example
        except Exception as error:  # a user's code may fail in any way
            self.note_failure(error)
            return None
        finally:
            self._reads += 1
            if self._reads % _READS_A_RELEASE == 0 and hasattr(mmap, "MADV_DONTNEED"):
                for each in self._maps:
                    each.madvise(mmap.MADV_DONTNEED)

    def note_failure(self, error: Exception) -> None:
        """Counts an example that added nothing. Only whoever holds the rows may be told.

        Args:
            error: Why.
        """
        if not self.failures:
            self.first_failure = f"{type(error).__name__}: {error}"
            logger.info("An example counts as zero. %s", self.first_failure)
        self.failures += 1


def _whole_array(value: Any) -> Any:
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value


def _batch(item: object) -> object:
    """An item's own parts stay apart, even if it is a list of two numbers."""
    return _batch_of_one(tuple(item) if isinstance(item, list) else item)


def _batch_of_one(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _batch_of_one(each) for name, each in value.items()}
    if isinstance(value, Tensor):
        return _copy(value[None])
    if _is_numbers(value):
        array = np.array(value)[None]
        is_wide = array.dtype.kind in "iu" and array.dtype != np.uint8
        return _copy(torch.from_numpy(array.astype(np.int64) if is_wide else array))
    return tuple(map(_batch_of_one, value)) if isinstance(value, tuple | list) else [value]


def _is_numbers(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Number) or (
        isinstance(value, list)
        and all(not isinstance(each, np.ndarray) and _is_numbers(each) for each in value)
    )


def _cloned(batch: Any) -> Any:
    return tree_map_only(Tensor, _copy, dict(batch) if isinstance(batch, Mapping) else batch)


def _copy(values: Tensor) -> Tensor:
    """A model that works in place must not change the dataset."""
    return values.detach().to(torch.float32 if values.is_floating_point() else None, copy=True)


def _example(batch: Any) -> Example:
    if isinstance(batch, Mapping):
        named = {name: each for name, each in batch.items() if name not in LABELS}
        return Example((), named, next((batch[n] for n in LABELS if n in batch), None))
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError("An item must be (inputs, target), or a dict with 'labels'.")
    inputs, target = batch[0] if len(batch) == 2 else batch[:-1], batch[-1]
    if isinstance(inputs, Mapping):
        return Example((), dict(inputs), target)
    is_several = isinstance(inputs, tuple) or (isinstance(inputs, list) and len(inputs) > 1)
    return Example(tuple(inputs) if is_several else (inputs,), {}, target)
