"""A party's rows, and the private part of the model that it fits on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.discovery import find_layout
from fedsim.data.encoding import Encoder, find_encoder
from fedsim.data.pool import Pool
from fedsim.data.population import Indices, Layout
from fedsim.data.splits import Keys
from fedsim.dp.discovery import TableCounts
from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.settings import Settings
from fedsim.vertical import mechanisms
from fedsim.vertical.mechanisms import PartyTerms

ABSENT = -1
SIGNAL_PENALTY = 10.0  # a label signal's variance over that of the weights that explain it
DISCOVERY_SHARE = 0.35  # the most of a lending party's fit that goes on its undeclared columns


@dataclass(frozen=True, kw_only=True)
class Party:
    """One party's rows, a person each: a pool to train on, or a table that a model has read."""

    keys: Keys
    rows: Pool | pd.DataFrame
    header: Sequence[str] = ()  # without the key

    @property
    def pool(self) -> Pool:
        assert isinstance(self.rows, Pool)
        return self.rows

    def table(self, layout: Layout) -> pd.DataFrame:
        """The feature columns, of the layout's kinds."""
        table = self.rows.features_by(layout) if isinstance(self.rows, Pool) else self.rows
        assert isinstance(table, pd.DataFrame)
        return table


class PartyModel(Settings):
    """A lending party's share of the model. All of it is covered by the guarantee."""

    format: Literal[1] = 1
    encoder: Encoder
    weights: tuple[float, ...]
    levels: tuple[int, ...]  # one for each score bin


def places_of(keys: Keys, among: Keys) -> Indices:
    """Where each key is, or ABSENT."""
    return pd.Index(among).get_indexer(pd.Index(keys))


@contextmanager
def discovering(privacy_filter: PrivacyFilter, most_share: float) -> Iterator[PrivacyFilter]:
    """Lends a share of the filter, with all its thresholds' delta, and takes back what is left."""
    lent = PrivacyFilter(
        rho=privacy_filter.rho * most_share, threshold_delta=privacy_filter.threshold_delta
    )
    yield lent
    if lent.left < 1:
        privacy_filter.pay([most_share * (1 - lent.left)])


def layout_among(
    party: Party, people: Indices, privacy_filter: PrivacyFilter, stream: SecretStream
) -> Layout:
    """Reads the rows of `people` alone, since the others spend their epsilon on a level."""
    return find_layout(party.pool, privacy_filter, stream, units=lambda mask: people[mask[people]])


def encode(encoder: Encoder, table: pd.DataFrame) -> NDArray[Any]:
    """A label holder may have no features at all."""
    return encoder.features(table) if encoder.columns else np.empty((len(table), 0))


def unit_rows(encoder: Encoder, table: pd.DataFrame) -> Floats:
    return mechanisms.unit_rows(encode(encoder, table), columns=len(encoder.columns))


def fit_part(
    party: Party, people: Indices, signal: Floats, terms: PartyTerms, stream: SecretStream
) -> PartyModel:
    """Spends `terms.fit_events()` on the rows of `people`, who have one `signal` each."""
    privacy_filter = terms.fit_filter()
    with discovering(privacy_filter, DISCOVERY_SHARE) as lent:
        layout = layout_among(party, people, lent, stream)
        table = party.table(layout).take(people)
        encoder = find_encoder(layout, TableCounts(table, lent, stream), rows=len(people))
    rows, penalty = unit_rows(encoder, table), SIGNAL_PENALTY / terms.signal_kept**2
    weights = mechanisms.fit_linear(
        rows, signal, privacy_filter, stream, logistic=False, penalty=penalty
    )
    bins = mechanisms.score_bins(rows, weights)
    levels = mechanisms.rank_bins(bins, privacy_filter, stream, levels=terms.score_levels)
    return PartyModel(
        encoder=encoder, weights=tuple(weights.tolist()), levels=tuple(levels.tolist())
    )
