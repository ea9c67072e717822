"""Sites whose examples are a Dataset. Only its length is read, and a row is an item's number."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fedsim.data.hugging_face import ColumnExamples, is_partitioner, partitions_of
from fedsim.data.pool import Pool
from fedsim.data.population import Layout
from fedsim.data.settings import DataSettings, PartitionSettings
from fedsim.data.targets import declared_classes
from fedsim.errors import FedsimError, InputError
from fedsim.settings import load_object

if TYPE_CHECKING:
    from fedsim.dp.sgd.datasets import Dataset

Factory: TypeAlias = str | Callable[[str], object]

POOLED = "the one Dataset to deal"

_OF_DATASETS = {"factory", "target", "classes", "test_fraction", "test_sites"}
_ITEMS = "Give a map-style Dataset, with a length and items by number"


def is_dataset(value: object) -> bool:
    """By the names of its classes, so that no library is imported and no item is read."""
    names = {kind.__name__ for kind in type(value).__mro__}
    if names & {"Dataset", "IterableDataset", "DataLoader"}:
        return True
    is_known = isinstance(value, str | bytes | tuple | list | Mapping) or hasattr(value, "shape")
    return not is_known and hasattr(value, "__len__") and hasattr(value, "__getitem__")


@dataclass(frozen=True)
class GivenDatasets:
    """The factory of datasets that were passed as objects: one a site, or one `pooled` to deal.

    `partitioned` says that a partitioner made the sites, perhaps from the records' values.
    """

    by_site: Mapping[str, Any]
    pooled: Any = None
    partitioned: bool = False

    @classmethod
    def of(cls, data: object) -> "GivenDatasets | None":
        """None if the data is of another kind. A site's list of items is a Dataset too."""
        if is_partitioner(data):
            return cls(partitions_of(data), partitioned=True)
        if is_dataset(data):
            return cls({}, data)
        if isinstance(data, list):
            data = {f"site-{number}": each for number, each in enumerate(data, 1)}
            is_one = is_dataset
        else:
            is_one = _is_sites_dataset
        if not isinstance(data, Mapping) or not any(map(is_one, data.values())):
            return None
        if type(data).__name__ == "DatasetDict" and "train" in data:
            raise InputError(
                "A DatasetDict's splits are not sites. Give one, such as data['train']."
            )
        if not all(map(is_one, data.values())):
            raise InputError("Some sites have a Dataset, and some do not. Give all the same kind.")
        return cls({str(name): each for name, each in data.items()})

    def __call__(self, site: str) -> Any:
        return self.by_site.get(site, self.pooled)

    def only(self, sites: Sequence[str]) -> "GivenDatasets":
        return replace(self, by_site={n: self.by_site[n] for n in sites if n in self.by_site})

    def as_examples(self, target: str | None) -> "GivenDatasets":
        """With those that have named columns read by `ColumnExamples`."""

        def adapted(dataset: Any) -> Any:
            return ColumnExamples(dataset, target) if hasattr(dataset, "column_names") else dataset

        by_site = {name: adapted(each) for name, each in self.by_site.items()}
        return replace(self, by_site=by_site, pooled=adapted(self.pooled))


def _is_sites_dataset(value: object) -> bool:
    return isinstance(value, list) or is_dataset(value)


def open_dataset(factory: Factory, site: str) -> "Dataset":
    """Calls the factory, in the process where the site runs."""
    try:
        dataset: Dataset = load_object(factory)(site)
        names = {kind.__name__ for kind in type(dataset).__mro__}
        if "DataLoader" in names:
            raise InputError(
                f"{site} has a DataLoader, but the guarantee rests on fedsim's own sampling. Give "
                "its .dataset, and any collate_fn as collate."
            )
        if "IterableDataset" in names or not _is_sites_dataset(dataset):
            raise InputError(f"{site} has a {type(dataset).__name__}. {_ITEMS}.")
        if not len(dataset):
            raise InputError(f"The Dataset of {site} is empty. Leave that site out.")
    except FedsimError:
        raise
    except Exception as error:  # a user's code may fail in any way
        raise InputError(
            f"The Dataset of {site} cannot be opened: {type(error).__name__}: {error}. {_ITEMS}, "
            "or as data.factory a function from a site's name to one."
        ) from error
    return dataset


def refuse_datasets(data: DataSettings) -> None:
    if data.factory is not None:
        raise InputError(
            "This command reads the rows itself, so it needs tables or arrays. A Dataset can be "
            "trained on by `run`, `sweep`, `check` and `deploy`."
        )


def dataset_names(data: DataSettings, partition: PartitionSettings | None) -> tuple[str, ...]:
    """The names that the factory is called with."""
    given = data.factory if isinstance(data.factory, GivenDatasets) else None
    if partition and partition.reads_labels:
        raise InputError(
            f'partition.kind = "{partition.kind}" reads labels, and a Dataset\'s are not read for '
            "free. Deal it yourself, and give each site its part."
        )
    if given and given.pooled is not None:
        return (POOLED,)
    if partition and (partition.kind != "iid" or (given and partition.names)):
        raise InputError("Each site has its own Dataset, so there is nothing to partition.")
    if given and partition and len(partition.site_names) != len(given.by_site):
        raise InputError(f"There are Datasets for {len(given.by_site)} sites. Leave out `sites`.")
    return tuple(given.by_site) if given else (partition or PartitionSettings()).site_names


def dataset_layout(data: DataSettings) -> Layout:
    for key, field in DataSettings.model_fields.items():
        if key not in _OF_DATASETS and getattr(data, key) != field.default:
            raise InputError(f"data.{key} is for tables and arrays. With a Dataset, remove it.")
    target = data.target or "labels"
    classes = declared_classes(data, target) or ()
    return Layout(target=target, task="custom", classes=tuple(map(str, classes)))


def dataset_pool(lengths: Mapping[str, int], data: DataSettings) -> Pool:
    """Each row's one feature is the number of its item, in its own dataset."""
    numbers = np.concatenate([np.arange(length) for length in lengths.values()])
    sites = np.repeat(np.arange(len(lengths)), [*lengths.values()])
    layout, blank = dataset_layout(data), np.zeros(len(numbers), np.int64)
    return Pool(numbers[:, None], blank, layout, data, tuple(lengths), sites)
