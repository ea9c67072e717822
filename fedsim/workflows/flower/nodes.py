"""An app's ClientApp as sites for our engines, each with what a SuperNode would give it."""

import copy
import os
import pickle
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, MessageTypeLegacy

from fedsim.clients.host import Host
from fedsim.clients.ledger import Entries, Ledger, State
from fedsim.clients.masking import Guard, Masking
from fedsim.secagg import RoundTerms
from fedsim.workflows.flower.app import AppFolder
from fedsim.workflows.flower.legacy import as_summable

FIRST_NODE = 1000  # a node's id is this plus its partition-id, since Flower reserves 0 and 1


@dataclass(frozen=True)
class AppNodes:
    """`configs` has each node's config, by its id."""

    app: AppFolder
    configs: Mapping[int, UserConfig]
    run_id: int
    masked: bool
    server_process: int = field(default_factory=os.getpid)

    @property
    def ids(self) -> Sequence[int]:
        return list(self.configs)

    def work(self, site: int) -> float:
        return 1.0

    def only(self, ids: Sequence[int]) -> Self:
        return replace(self, configs={node: self.configs[node] for node in ids})

    def host(self, history: Entries) -> Host:
        printed: Callable[[object], list[Any]] = lambda _: []  # noqa: E731
        if os.getpid() != self.server_process:
            printed = _capture_output()
            self.app.put_first()
        ledger = Ledger(history)
        runner = _ClientAppRunner(self, ledger)
        return Host(Masking(runner, _AppGuard()) if self.masked else runner, ledger, printed)


class _AppGuard(Guard):
    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        """A legacy strategy with no first weights takes one site's, before any training."""
        if message.metadata.message_type != MessageTypeLegacy.GET_PARAMETERS:
            super().admit(message, terms)


class _ClientAppRunner:
    """Keeps each node's state in the ledger, so that it outlives a worker."""

    def __init__(self, nodes: AppNodes, ledger: Ledger) -> None:
        self._nodes, self._ledger = nodes, ledger
        self._app = nodes.app.load(ClientApp)
        self._generators = _OwnGenerators()
        self._shown: set[tuple[str, type]] = set()

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        with self._generators.in_use():
            return [self._answer(message) for message in messages]

    def _answer(self, message: Message) -> Message:
        """As over a network, the app shares no record with the server or with another node."""
        nodes, node = self._nodes, message.metadata.dst_node_id
        before = self._ledger.state(node, 0)
        state = pickle.loads(before) if before else RecordDict()
        config, run_config = dict(nodes.configs[node]), dict(nodes.app.run_config)
        context = Context(nodes.run_id, node, config, state, run_config)
        try:
            reply = self._app(copy.deepcopy(message), context)
            if not isinstance(reply, Message):
                raise TypeError(f"The ClientApp must return a Message, not {reply!r:.80}.")
            reply = copy.deepcopy(reply)
            reply = as_summable(reply, message) if nodes.masked else reply
            after = pickle.dumps(context.state) if before or context.state else None
        except (Exception, SystemExit) as error:  # a user's code may fail in any way
            return self._failure(message, error)
        if after and after != before:
            self._ledger.keep(State(node, 0, after))
        return reply

    def _failure(self, message: Message, error: BaseException) -> Message:
        """The server gets an error, as in Flower. Each sort of failure is shown in full once."""
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        if (kind, type(error)) not in self._shown:
            self._shown.add((kind, type(error)))
            site, trace = f"Site {node - FIRST_NODE} (node {node})", self._nodes.app.explain(error)
            print(f"{site} failed to answer {kind!r}:\n{trace}", file=sys.stderr)
        reason = f"{type(error).__name__}: {error}"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


class _OwnGenerators:
    """Python's and NumPy's global generators, apart from those of a server in the same process.

    Or a site that seeds them would make the server sample the same sites in every round. They
    begin from the generators' present state, so an app that seeds them on import still repeats.
    """

    def __init__(self) -> None:
        self._other: tuple[Any, Any] = random.getstate(), np.random.get_state()  # noqa: NPY002
        with self.in_use():
            random.seed(random.getrandbits(128))
            np.random.seed(np.random.randint(2**31, size=4))  # noqa: NPY002

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        (python, numpy), self._other = self._other, (random.getstate(), np.random.get_state())  # noqa: NPY002
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _capture_output() -> Callable[[object], list[Any]]:
    """Takes over a worker's two streams, which nobody sees. The function given empties them."""
    files = {name: tempfile.TemporaryFile("a+b") for name in ("stdout", "stderr")}  # noqa: SIM115
    for name, file in files.items():
        os.dup2(file.fileno(), getattr(sys, name).fileno())

    def printed(_: object) -> list[Any]:
        texts = []
        for name, file in files.items():
            getattr(sys, name).flush()
            file.seek(0)
            texts.append((name, file.read().decode(errors="replace")))
            file.truncate(0)
        return texts

    return printed
