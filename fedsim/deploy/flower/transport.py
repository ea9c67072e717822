"""The coordinator's side of the SuperLink: one Flower run, carried out by this process."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple

import httpx
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID, SubStatus
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from fedsim.deploy.flower.records import unwrap, wrap
from fedsim.deploy.flower.transfer import Download, Upload, connect, heartbeats, pause
from fedsim.errors import InputError, ProtocolError, TrainingError

LINK_WAIT_SECONDS = 15  # for one that is still starting
GRACE_SECONDS = 10  # for sites that an exchange does not need

_LINK = Node(node_id=SUPERLINK_NODE_ID)
_MANIFEST = b"""\
[project]
name = "fedsim"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedsim"

[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"
"""
# Flower wants a ServerApp named, but never loads it: the coordinator's process takes its task.
RELAY_APP = b"from fedsim.deploy.flower.relay import app as client\n\nserver = None\n"


class FlowerRun(NamedTuple):
    client: RuntimeHttpClient
    token: str
    run_id: int


@contextmanager
def flower_run(address: str, authority: str, *, app: bytes = RELAY_APP) -> Iterator[FlowerRun]:
    """Submits a bundle whose `app.py` is `app`, and holds its server's task until the end."""
    with ExitStack() as stack:
        control = stack.enter_context(
            connect(ControlHttpClient, address, authority, use_proxy=False)
        )
        tasks = stack.enter_context(connect(RuntimeHttpClient, address, authority, use_proxy=False))
        run_id = _submit(control, app)
        wanted = runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        # An earlier coordinator may have died between these two steps, and left its task.
        while (acquired := tasks.AcquireTask(wanted)).token and acquired.task.run_id != run_id:
            pass
        token = RuntimeTokenHttpInterceptor(acquired.token)
        client = connect(RuntimeHttpClient, address, authority, token, use_proxy=False)
        stack.enter_context(client)
        TaskIdentity.task_id = client.PullTaskInput(runtime.PullTaskInputRequest()).task_id
        TaskIdentity.run_id, TaskIdentity.node_id = run_id, SUPERLINK_NODE_ID
        try:
            with heartbeats(lambda: client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())):
                yield FlowerRun(client, acquired.token, run_id)
        finally:
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))


def _submit(control: ControlHttpClient, app: bytes) -> int:
    bundle, _ = build_fab_from_files({"pyproject.toml": _MANIFEST, "app.py": app})
    request = StartRunRequest(fab=Fab(hash_str=sha256(bundle).hexdigest(), content=bundle))
    started = time.monotonic()
    while True:
        try:
            return control.StartRun(request).run_id
        except httpx.HTTPError as error:  # its text would show the secret in the address
            absent = isinstance(error, httpx.ConnectError)
            if not absent or time.monotonic() - started > LINK_WAIT_SECONDS:
                raise InputError(
                    "This federation's SuperLink does not answer. Start it on this machine with "
                    "`fedsim deploy link`."
                ) from None
            pause(started)


class FlowerTransport:
    """Takes envelopes to the SuperNodes whose public keys are `node_keys`, in the sites' order."""

    def __init__(self, run: FlowerRun, node_keys: list[bytes]) -> None:
        self._client, self._run_id = run.client, run.run_id
        self._sites = {key: site for site, key in enumerate(node_keys)}

    def deliver(
        self, envelopes: Mapping[int, bytes], *, timeout: float, optional: Collection[int] = ()
    ) -> dict[int, bytes]:
        try:
            return self._collect(self._send(envelopes, timeout), timeout, optional)
        except httpx.HTTPError:
            raise TrainingError(
                "The SuperLink stopped answering. Start it again, and pass --resume."
            ) from None

    def _online(self) -> dict[int, int]:
        nodes = self._client.GetNodes(runtime.GetNodesRequest()).nodes
        return {self._sites[n.public_key]: n.node_id for n in nodes if n.public_key in self._sites}

    def _send(self, envelopes: Mapping[int, bytes], timeout: float) -> dict[str, int]:
        """The site that each message went to, by the message's id."""
        nodes = {site: node for site, node in self._online().items() if site in envelopes}
        if not nodes:
            return {}
        upload = Upload(
            [Message(wrap(envelopes[s]), node, "query", ttl=timeout) for s, node in nodes.items()]
        )
        response = self._client.PushMessages(
            runtime.PushAppMessagesRequest(
                messages_list=upload.heads, message_object_trees=upload.trees
            )
        )
        upload.finish(self._client, response, node=_LINK)
        return {name: site for name, site in zip(response.message_ids, nodes, strict=True) if name}

    def _collect(
        self, sent: dict[str, int], timeout: float, optional: Collection[int]
    ) -> dict[int, bytes]:
        started, replies = time.monotonic(), {}
        arriving: dict[int, Download] = {}
        while True:
            arriving |= self._announced(sent)
            for site, download in list(arriving.items()):
                with suppress(ProtocolError):
                    if message := download.poll():
                        replies[site] = unwrap(message.content)
                    elif site in self._online():
                        continue
                del arriving[site]
            waiting = {*sent.values(), *arriving}
            limit = timeout if waiting - set(optional) else min(timeout, GRACE_SECONDS)
            if not waiting or time.monotonic() - started > limit:
                return replies
            pause(started)

    def _announced(self, sent: dict[str, int]) -> dict[int, Download]:
        """The replies that have begun to arrive. Their messages, and failed ones, leave `sent`."""
        pulled = self._client.PullMessages(runtime.PullAppMessagesRequest(message_ids=sent))
        downloads = {}
        for head, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            site = sent.pop(head.metadata.reply_to_message_id, None)
            if site is not None and not head.HasField("error"):
                downloads[site] = Download(self._client, tree, node=_LINK, run_id=self._run_id)
        return downloads
