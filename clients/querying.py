"""Sites that answer declarative queries: statistics, and the marginals behind synthetic data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedsim.clients.answers import noised_reply, secret_stream
from fedsim.clients.guards import SumGuard
from fedsim.clients.host import Host
from fedsim.clients.ledger import Entries, Ledger
from fedsim.clients.masking import Masking, field_of
from fedsim.clients.messages import CONFIG, MEASURE, MEASUREMENTS, number_of
from fedsim.dp.events import merge
from fedsim.dp.queries.rows import CodedTable
from fedsim.plan.aggregation import Aggregation

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class QuerySites:
    """One table of all these sites' rows. `owners` gives each row's site.

    `noise_scale` is how many times a measurement's noise must grow for its event to be true of a
    whole unit of privacy.
    """

    ids: Sequence[int]
    table: "pd.DataFrame"
    owners: NDArray[np.int64]
    aggregation: Aggregation
    persons: NDArray[np.int64] | None = None
    rows_per_person: int = 1
    noise_scale: float = 1.0
    seed: int | None = None

    def work(self, site: int) -> float:
        return 1.0

    def only(self, ids: Sequence[int]) -> Self:
        rows = np.flatnonzero(np.isin(self.owners, ids))
        persons = None if self.persons is None else self.persons[rows]
        table = self.table.take(rows)
        return replace(self, ids=ids, table=table, owners=self.owners[rows], persons=persons)

    def host(self, history: Entries) -> Host:
        ledger, order = Ledger(history), np.sort(self.ids)
        guard = SumGuard(self.aggregation, ledger)
        rows = CodedTable(
            self.table,
            np.searchsorted(order, self.owners),
            len(order),
            persons=self.persons,
            rows_per_person=self.rows_per_person,
        )

        def answer(messages: Sequence[Message]) -> list[Message]:
            asked = MEASUREMENTS.validate_json(field_of(messages[0], "json", str, record=CONFIG))
            events = merge(measurement.event() for measurement in asked)
            by_noise: list[tuple[float, list[NDArray[np.int64]]]] = []
            for measurement in asked:  # neighbours with equal noise share one draw
                if not by_noise or by_noise[-1][0] != measurement.noise_multiplier:
                    by_noise.append((measurement.noise_multiplier, []))
                by_noise[-1][1].append(measurement.query.steps(rows))
            blocks = [(np.hstack(steps), noise * self.noise_scale) for noise, steps in by_noise]
            replies = []
            for message in messages:
                site = message.metadata.dst_node_id
                ledger.book(site, MEASURE, number_of(message), events)
                row, share = np.searchsorted(order, site), guard.noise_share(site)
                parts = [(steps[row], noise * share) for steps, noise in blocks]
                replies.append(noised_reply(message, parts, secret_stream(self.seed, message)))
            return replies

        return Host(Masking(answer, guard), ledger)
