"""Holding rows out for scoring: without reading their values, or by each one's own date."""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from fedsim.data.partitions import places_within
from fedsim.data.population import Indices
from fedsim.data.shuffling import Shuffle
from fedsim.dp.floats import Floats

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def keys_of(names: Iterable[str]) -> Keys:
    """A number for each name that is the same in every process and at every site."""
    digests = (hashlib.blake2b(name.encode(errors="replace"), digest_size=8) for name in names)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")


def hold_out_rows(
    sites: Indices, names: Sequence[str], *, fraction: float, shuffle: Shuffle
) -> Mask:
    """The nearest whole share of each site's rows, always leaving it one to train on."""
    lots = shuffle.lots("split", len(sites))
    if lots is None:
        places = places_within(sites, np.argsort(sites, kind="stable")).astype(np.uint64)
        lots = _scramble(_with_seed(keys_of(names), shuffle.seed)[sites] + places)
    counts = np.bincount(sites)
    held = np.minimum(np.floor(counts * fraction + 0.5), counts - 1)
    mask: Mask = places_within(sites, np.lexsort((lots, sites))) < held[sites]
    return mask


def hold_out_persons(persons: Keys, *, fraction: float, shuffle: Shuffle) -> Mask:
    """Each person with chance `fraction`. With no secret it goes by their key alone."""
    distinct, person_of_row = np.unique(persons, return_inverse=True)
    lots = shuffle.lots("split", len(distinct))
    if lots is None:
        lots = _with_seed(distinct, shuffle.seed)
    return lots[person_of_row] / 2.0**64 < fraction


def is_later(values: Floats, last: str | float) -> Mask:
    """For numbers, or for days since 1970 against a date or time in ISO form."""
    if not isinstance(last, str):
        return values > last
    moment = datetime.fromisoformat(last)
    days = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
    return values > days + 1e-10 if "T" in last else values >= days + 1


def _with_seed(keys: Keys, seed: int) -> Keys:
    return _scramble(keys ^ keys_of([str(seed)]))


def _scramble(words: Keys) -> Keys:
    """SplitMix64's output function. It serves public splits, so it need not be cryptographic."""
    words = words * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
