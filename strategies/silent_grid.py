"""A Grid to show a strategy that must reach no site."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from flwr.serverapp import Grid

from fedsim.errors import InputError


class SilentGrid(Grid):
    """It lists a cohort, and does nothing else."""

    def __init__(self, cohort: Sequence[int]) -> None:
        self._cohort = cohort

    def get_node_ids(self) -> Iterable[int]:
        return self._cohort

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InputError("Here a strategy only configures and combines rounds, and sends nothing.")

    send_and_receive = push_messages = pull_messages = create_message = set_run = _refuse
    run = property(_refuse)
