"""Each named set's files as a pool of rows."""

import gzip
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.arrays import array_pool
from fedsim.data.pool import Pool
from fedsim.data.population import ArrayForm
from fedsim.data.settings import DataSettings
from fedsim.dp.schema import Column, Value
from fedsim.errors import InputError

TUMOUR_MEASURES = (
    "radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity",
    "concave points", "symmetry", "fractal dimension",
)  # fmt: skip
TUMOUR_COLUMNS = tuple(
    form.format(measure)
    for form in ("mean {}", "{} error", "worst {}")
    for measure in TUMOUR_MEASURES
)
HEART_COLUMNS = (
    "age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak",
    "slope", "ca", "thal", "num",
)  # fmt: skip
GARMENTS = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
    "Ankle boot",
)  # fmt: skip
TCGA_REGIONS = ("Northeast", "South", "West", "Midwest", "Europe", "Canada")


def tables(paths: Sequence[Path], data: DataSettings) -> Pool:
    """All files as one table."""
    pool = _table_pool({path.name: path for path in paths}, data)
    return pool if data.site_column else replace(pool, site_names=(), sites=None)


def breast_cancer(paths: Sequence[Path], data: DataSettings) -> Pool:
    import pandas as pd

    values = np.loadtxt(paths[0], delimiter=",", skiprows=1)
    table = pd.DataFrame(values[:, :-1], columns=list(TUMOUR_COLUMNS))
    table["diagnosis"] = np.where(values[:, -1] == 0, "malignant", "benign")
    return _table_pool(
        {"breast-cancer": table}, _knowing(data, "diagnosis", ("benign", "malignant"))
    )


def heart(paths: Sequence[Path], data: DataSettings) -> Pool:
    """As FLamby prepares it: without slope, ca, thal and the rows that are then incomplete."""
    from fedsim.data.reading import read_table

    hospitals = {}
    for path in paths:
        table = read_table(path, names=HEART_COLUMNS, skip=("slope", "ca", "thal")).dropna()
        table["disease"] = np.where(table.pop("num") > 0, "present", "absent")
        hospitals[path.name.split(".")[1]] = table
    return _table_pool(hospitals, _knowing(data, "disease", ("absent", "present")))


def tcga_brca(paths: Sequence[Path], data: DataSettings) -> Pool:
    """FLamby's patients, regions and split. Every feature but age is 0 or 1."""
    from fedsim.data.reading import read_table

    patients, folds = (read_table(path) for path in paths)
    table = folds.merge(patients, on="pid").sort_values(
        "fold", key=lambda fold: fold == "test", kind="stable"
    )
    flags = {name: Column(categories=(0, 1)) for name in patients.columns[2:-2]}
    table["region"] = [TCGA_REGIONS[int(fold[-1])] for fold in table.pop("fold2")]
    held_out = int((table.pop("fold") == "test").sum())
    table = table.drop(columns=["pid"] if data.site_column == "region" else ["pid", "region"])
    declared = data.model_copy(update={"columns": flags | data.columns})
    return replace(_table_pool({"tcga-brca": table}, declared), test_rows=held_out)


def digits(paths: Sequence[Path], data: DataSettings) -> Pool:
    values = np.loadtxt(paths[0], delimiter=",", dtype=np.uint8)
    data = _knowing(data, "digit", tuple(range(10)))
    pool = array_pool({"digits": (values[:, :-1].reshape(-1, 1, 8, 8), values[:, -1])}, data)
    form = ArrayForm(shape=(1, 8, 8), divisor=16)
    return replace(pool, layout=pool.layout.model_copy(update={"array": form}))


def fashion_mnist(paths: Sequence[Path], data: DataSettings) -> Pool:
    train_images, train_labels, test_images, test_labels = map(_read_idx, paths)
    images = np.concatenate([train_images, test_images])[:, None]
    labels = np.array(GARMENTS)[np.concatenate([train_labels, test_labels])]
    pool = array_pool({"fashion-mnist": (images, labels)}, data)
    return replace(pool, test_rows=len(test_labels))


def _knowing(data: DataSettings, target: str, classes: tuple[Value, ...]) -> DataSettings:
    """With the publisher's classes declared, which a small set could ill afford to find."""
    applies = data.target == target and data.task != "regression" and not data.classes
    return data.model_copy(update={"classes": classes}) if applies else data


def _read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Remove it, and fetch it again.") from None


def _table_pool(sources: dict[str, Any], data: DataSettings) -> Pool:
    from fedsim.data.tables import table_pool  # images need no pandas

    return table_pool(sources, data)
