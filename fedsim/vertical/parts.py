"""A party's rows, and the private part of the model that it fits on them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.encoding import Encoder, find_encoder
from fedsim.data.population import Indices, Layout
from fedsim.data.splits import Keys
from fedsim.dp.discovery import TableCounts
from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.sums import BETWEEN_CELLS
from fedsim.dp.randomness import SecretStream
from fedsim.settings import Settings
from fedsim.vertical import mechanisms
from fedsim.vertical.mechanisms import Terms

ABSENT = -1
SIGNAL_PENALTY = 10.0  # a label signal's variance over that of the weights that explain it


@dataclass(frozen=True, kw_only=True)
class Party:
    """One party's rows, a person each. `table` has the layout's feature columns."""

    keys: Keys
    table: pd.DataFrame
    layout: Layout


class Part(Settings):
    """A lending party's share of the model. All of it is covered by the guarantee."""

    format: Literal[1] = 1
    encoder: Encoder
    weights: tuple[float, ...]
    levels: tuple[int, ...]  # one for each score bin


def places_of(keys: Keys, among: Keys) -> Indices:
    """Where each key is, or ABSENT."""
    return pd.Index(among).get_indexer(pd.Index(keys))


def measure_encoder(
    layout: Layout, table: pd.DataFrame, privacy_filter: PrivacyFilter, stream: SecretStream
) -> Encoder:
    privacy_filter.pay([mechanisms.SCALES_SHARE])
    rho = privacy_filter.rho * mechanisms.SCALES_SHARE / BETWEEN_CELLS.l2**2
    return find_encoder(layout, TableCounts(table, PrivacyFilter(rho=rho), stream), rows=len(table))


def encode(encoder: Encoder, table: pd.DataFrame) -> NDArray[Any]:
    """A label holder may have no features at all."""
    return encoder.features(table) if encoder.columns else np.empty((len(table), 0))


def unit_rows(encoder: Encoder, table: pd.DataFrame) -> Floats:
    return mechanisms.unit_rows(encode(encoder, table), columns=len(encoder.columns))


def fit_part(
    layout: Layout, table: pd.DataFrame, signal: Floats, terms: Terms, stream: SecretStream
) -> Part:
    privacy_filter = terms.fit_filter()
    encoder = measure_encoder(layout, table, privacy_filter, stream)
    rows, penalty = unit_rows(encoder, table), SIGNAL_PENALTY / terms.signal_kept**2
    weights = mechanisms.fit_linear(
        rows, signal, privacy_filter, stream, logistic=False, penalty=penalty
    )
    bins = mechanisms.score_bins(rows, weights)
    levels = mechanisms.rank_bins(bins, privacy_filter, stream, levels=terms.score_levels)
    return Part(encoder=encoder, weights=tuple(weights.tolist()), levels=tuple(levels.tolist()))
