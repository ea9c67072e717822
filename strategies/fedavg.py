"""Federated averaging (McMahan et al. 2017)."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import strategy

from fedsim.strategies.mean import Total, total_of


class FedAvg(strategy.FedAvg):
    """Flower's FedAvg, with its arguments, and a mean that refuses what it cannot average.

    A negative weight, a NaN or a differently shaped array raises an error that names the site.
    Replies of no weight leave the model as it is. Whole numbers are rounded to the nearest.

    Args:
        **options: Those of Flower's FedAvg. A round needs only one site by default.

    Example:
        >>> from fedsim.strategies import FedAvg
        >>> FedAvg(fraction_evaluate=0).min_train_nodes
        1
    """

    def __init__(self, **options: object) -> None:
        given: dict[str, Any] = {"min_train_nodes": 1, "min_available_nodes": 1, **options}
        super().__init__(**given)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        total = total_of(replies, weight_key=self.weighted_by_key)
        if total is None:
            return None, None
        mean = total.mean(self.weighted_by_key)
        arrays = next(iter(mean.array_records.values()))
        metrics = next(iter(mean.metric_records.values()))
        return self.next_model(server_round, arrays, total), metrics

    def next_model(self, server_round: int, mean: ArrayRecord, total: Total) -> ArrayRecord:
        """The step that a subclass may change.

        Args:
            server_round: The round, from 1.
            mean: The weighted mean of the replies' arrays.
            total: Their sum, with its weight and its sites.

        Returns:
            The next global model. Here, the mean.
        """
        return mean
