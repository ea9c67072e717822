"""Made-up rows whose scale is public, so that preparing them costs no privacy."""

from dataclasses import replace
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from fedsim.data.dealing import partition_pool, site_index
from fedsim.data.follow_up import signed
from fedsim.data.pool import Pool, declared_layout
from fedsim.data.population import ArrayForm, Indices, Layout
from fedsim.data.settings import DataSettings, GenerateSettings, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import Mask
from fedsim.dp.schema import Column
from fedsim.errors import InputError

Singles = NDArray[np.float32]

DEFAULT_ROWS = 10_000
TARGET = "y"
TARGET_BOUNDS = (-3.0, 3.0)
BENT_DIRECTIONS = 4
HORIZON, WEIBULL_SHAPE, EVENT_RATE = 1.0, 1.5, 0.3


def generate_pool(data: DataSettings, partition: PartitionSettings, *, seed: int) -> Pool:
    settings = data.generate
    assert settings is not None
    for key in ("site_column", "features", "ignore", "test_after"):
        if getattr(data, key):
            raise InputError(f"data.{key} is for tables, and does not apply to data.generate.")
    layout = _layout(data, settings)
    rows = settings.rows or round(sum(partition.sizes or ())) or DEFAULT_ROWS
    total = rows + (settings.test_rows or 0)
    _check_memory(total, settings.features, layout.outputs)

    rng = np.random.default_rng([seed, *b"generate"])
    features = rng.standard_normal((total, settings.features), np.float32)
    persons = None
    if settings.rows_per_person:
        persons = _persons(total, rows, settings.rows_per_person, rng)
        # Half of a row's variance is its person's, so that one person's rows are alike.
        features += rng.standard_normal((persons[-1] + 1, settings.features), np.float32)[persons]
        features *= np.float32(0.5**0.5)
    groups, different = None, np.zeros(total, bool)
    if settings.groups:
        shares = np.array(list(settings.groups.values()))
        codes = rng.choice(len(shares), total, p=shares / shares.sum())
        codes = codes if persons is None else codes[persons]
        groups, different = np.array(list(settings.groups))[codes], codes > 0

    # A partition by label needs labels before there are sites. They are drawn again afterwards,
    # from the same teacher, so only the rows that a site's own population moves can change.
    targets = np.zeros(total, np.int64)
    if partition.reads_labels:
        targets = _label(features, different, settings, layout, seed)
    keys = None if persons is None else persons.astype(np.uint64)
    pool = Pool(features, targets, layout, data, persons=keys, groups=groups)
    pool = partition_pool(
        replace(pool, test_rows=settings.test_rows), partition, Shuffle(seed=seed)
    )
    assert pool.sites is not None

    if settings.different_site is not None:
        key = "data.generate.different_site"
        different |= pool.sites == site_index(settings.different_site, pool.site_names, key=key)
    if different.any():
        features[different] += settings.difference * rng.standard_normal(settings.features)
    if settings.shift:
        means = rng.standard_normal((len(pool.site_names), settings.features), np.float32)
        features += (settings.shift * means)[pool.sites]
    return replace(pool, targets=_label(features, different, settings, layout, seed))


def _check_memory(rows: int, features: int, outputs: int) -> None:
    # A run holds the features about four times: as made, dealt, encoded and sent to its workers.
    needed = rows * (4 * 4 * features + 8 * outputs + 100)
    memory = psutil.virtual_memory().total
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        memory = min(memory, limit)
    if needed > 0.75 * memory:
        raise InputError(
            f"data.generate: {rows:,} rows of {features:,} features would need about "
            f"{needed / 1e9:,.1f} GB of memory, and {0.75 * memory / 1e9:,.1f} GB can be spared. "
            "Lower data.generate.rows or features."
        )


def _layout(data: DataSettings, settings: GenerateSettings) -> Layout:
    regression = data.task == "regression"
    target = data.target or TARGET
    if data.task == "survival":
        timed = data.model_copy(update={"horizon": data.horizon or HORIZON})
        form = ArrayForm(shape=(settings.features,))
        return declared_layout(timed, target=target, array=form, declared=data.columns)
    return Layout(
        array=ArrayForm(shape=(settings.features,)),
        target=target,
        task="regression" if regression else "classification",
        classes=() if regression else tuple(map(str, range(settings.classes))),
        declared=({target: Column(bounds=TARGET_BOUNDS)} if regression else {}) | data.columns,
    )


def _persons(
    total: int, first_test_row: int, mean_rows: float, rng: np.random.Generator
) -> Indices:
    """Runs of geometric length, so that a few persons have many rows."""
    starts = rng.random(total) < 1 / mean_rows
    starts[0] = starts[first_test_row % total] = True
    return np.cumsum(starts) - 1


def _label(
    features: Singles, different: Mask, settings: GenerateSettings, layout: Layout, seed: int
) -> NDArray[Any]:
    # The teachers do not depend on the number of rows, so that studies of size compare like with
    # like.
    usual, other, rng = np.random.default_rng([seed, *b"teacher"]).spawn(3)
    scores = _teach(features, layout.outputs, settings.nonlinearity, usual)
    if different.any():
        turn = settings.difference * np.pi / 2
        unrelated = _teach(features[different], layout.outputs, settings.nonlinearity, other)
        scores[different] = np.cos(turn) * scores[different] + np.sin(turn) * unrelated
    signal = settings.signal
    targets: NDArray[Any]
    if layout.task == "survival":
        # Proportional hazards, with follow-up that ends at random within 1.25 horizons.
        hazards = np.exp((1 if signal is None else signal) * scores[:, 0].astype(np.float64))
        times = (rng.exponential(size=len(scores)) / hazards) ** (1 / WEIBULL_SHAPE)
        ends = rng.uniform(0, 1.25 * HORIZON, len(scores))
        times /= np.quantile(times / ends, settings.positive_rate or EVENT_RATE)
        targets = signed(np.minimum(times, ends), times <= ends)
    elif layout.task == "regression":
        targets = scores[:, 0].astype(np.float64)
        if signal is not None:
            targets = (signal * targets + rng.standard_normal(len(targets))) / np.hypot(signal, 1)
    else:
        if signal is not None:
            scores = signal * scores + rng.gumbel(size=scores.shape)
        if settings.positive_rate:
            lead = scores[:, -1] - scores[:, :-1].max(axis=1)
            scores[:, -1] -= np.quantile(lead, 1 - settings.positive_rate)
        targets = scores.argmax(axis=1)
    if settings.label_noise:
        swapped = rng.random(len(targets)) < settings.label_noise
        targets[swapped] = rng.choice(targets, swapped.sum())
    return np.asarray(targets)


def _teach(features: Singles, outputs: int, nonlinearity: float, rng: np.random.Generator) -> Any:
    """A score for each output, of unit variance on standard normal features."""
    scores = features @ _directions(features.shape[1], outputs, rng)
    if nonlinearity:
        # An even function of a normal variable is uncorrelated with every linear one.
        folded = np.abs(features @ _directions(features.shape[1], BENT_DIRECTIONS, rng))
        bent = (folded - (2 / np.pi) ** 0.5) / (1 - 2 / np.pi) ** 0.5
        mixed = bent @ _directions(BENT_DIRECTIONS, outputs, rng)
        scores = (1 - nonlinearity) ** 0.5 * scores + nonlinearity**0.5 * mixed
    return scores


def _directions(inputs: int, count: int, rng: np.random.Generator) -> Singles:
    weights = rng.standard_normal((inputs, count), np.float32)
    if (inputs, count) == (1, 2):
        weights[0, 1] = -weights[0, 0]  # equal directions would leave one class empty
    unit: Singles = weights / np.linalg.norm(weights, axis=0)
    return unit
