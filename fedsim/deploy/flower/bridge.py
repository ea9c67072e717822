"""Takes the link's letters to Flower's own nodes, as the messages of one long Flower run."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple, NoReturn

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

from fedsim.deploy.access import LinkAccess
from fedsim.deploy.flower.records import unwrap, wrap
from fedsim.deploy.flower.transfer import Download, Upload, connect, heartbeats, pause
from fedsim.deploy.mail.client import LONGEST_PAUSE
from fedsim.deploy.mail.office import Letter
from fedsim.errors import ProtocolError

logger = logging.getLogger(__name__)

RESEND_SECONDS = 60  # and then twice as long. The SuperLink hands a message out only once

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
# Flower wants a ServerApp named, but never loads it: the bridge takes its task.
RELAY_APP = b"from fedsim.deploy.flower.relay import app as client\n\nserver = None\n"


class ServerTask(NamedTuple):
    client: RuntimeHttpClient
    token: str
    run_id: int


@contextmanager
def flower_run(access: LinkAccess, *, app: bytes = RELAY_APP) -> Iterator[ServerTask]:
    """Submits a bundle whose `app.py` is `app`, and holds its server's task until the end."""
    with ExitStack() as stack:
        control = stack.enter_context(connect(ControlHttpClient, access))
        tasks = stack.enter_context(connect(RuntimeHttpClient, access))
        run_id = _submit(control, app)
        wanted = runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        # An earlier attempt may have failed between these two steps, and left its task.
        while (acquired := tasks.AcquireTask(wanted)).token and acquired.task.run_id != run_id:
            pass
        token = RuntimeTokenHttpInterceptor(acquired.token)
        client = stack.enter_context(connect(RuntimeHttpClient, access, token))
        TaskIdentity.task_id = client.PullTaskInput(runtime.PullTaskInputRequest()).task_id
        TaskIdentity.run_id, TaskIdentity.node_id = run_id, SUPERLINK_NODE_ID
        try:
            with heartbeats(lambda: client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())):
                yield ServerTask(client, acquired.token, run_id)
        finally:
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))


def _submit(control: ControlHttpClient, app: bytes) -> int:
    bundle, _ = build_fab_from_files({"pyproject.toml": _MANIFEST, "app.py": app})
    request = StartRunRequest(fab=Fab(hash_str=sha256(bundle).hexdigest(), content=bundle))
    return control.StartRun(request).run_id


class Bridge:
    """`letters` gives the unanswered ones of the sites whose stock nodes are online, by site.

    `answer` takes a site, its letter and the reply, which is empty if its process gave none.
    """

    def __init__(
        self,
        node_keys: Sequence[bytes],
        letters: Callable[[], dict[int, Letter]],
        answer: Callable[[int, Letter, bytes], None],
    ) -> None:
        self._sites = {key: site for site, key in enumerate(node_keys)}
        self._letters, self._answer = letters, answer

    def run(self, access: LinkAccess) -> NoReturn:
        """Whatever fails, the letters are sent again in a new run, which costs a site nothing."""
        while True:
            time.sleep(0.2)
            try:
                if self._letters():
                    with flower_run(access) as run:
                        self._carry(run)
            except Exception as error:  # or the link would go on without its stock nodes
                logger.warning("Flower's run ended: %.200r. Starting another.", error)
                time.sleep(LONGEST_PAUSE)

    def _carry(self, run: ServerTask) -> NoReturn:
        sent: dict[str, tuple[int, Letter]] = {}
        arriving: dict[str, Download] = {}
        due: dict[bytes, tuple[float, float]] = {}  # when a letter is sent again, and the next wait
        busy = time.monotonic()
        while True:
            letters, now = self._letters(), time.monotonic()
            due = {each.name: due.get(each.name, (0, RESEND_SECONDS)) for each in letters.values()}
            sent = {name: pair for name, pair in sent.items() if pair[1].name in due}
            arriving = {name: each for name, each in arriving.items() if name in sent}
            if new := {site: each for site, each in letters.items() if due[each.name][0] <= now}:
                for name, (site, letter) in self._send(run, new).items():
                    sent[name], wait = (site, letter), due[letter.name][1]
                    due[letter.name], busy = (now + wait, 2 * wait), now
            if unheard := sent.keys() - arriving.keys():
                request = runtime.PullAppMessagesRequest(message_ids=unheard)
                pulled = run.client.PullMessages(request)
                for head, tree in zip(
                    pulled.messages_list, pulled.message_object_trees, strict=True
                ):
                    name = head.metadata.reply_to_message_id
                    if name in sent and head.HasField("error"):
                        self._answer(*sent.pop(name), b"")
                    elif name in sent:
                        arriving[name] = Download(run.client, tree, node=_LINK, run_id=run.run_id)
            for name, download in arriving.items():
                try:
                    if message := download.poll():
                        self._answer(*sent.pop(name), unwrap(message.content))
                except ProtocolError:
                    self._answer(*sent.pop(name), b"")
            pause(busy)

    def _send(self, run: ServerTask, letters: dict[int, Letter]) -> dict[str, tuple[int, Letter]]:
        """Each letter and its site, by the id of its message."""
        online = run.client.GetNodes(runtime.GetNodesRequest()).nodes
        nodes = {self._sites.get(each.public_key): each.node_id for each in online}
        going = [(site, letter) for site, letter in letters.items() if site in nodes]
        if not going:
            return {}
        upload = Upload([Message(wrap(each.envelope), nodes[s], "query") for s, each in going])
        response = run.client.PushMessages(
            runtime.PushAppMessagesRequest(
                messages_list=upload.heads, message_object_trees=upload.trees
            )
        )
        upload.finish(run.client, response, node=_LINK)
        return {name: pair for name, pair in zip(response.message_ids, going, strict=True) if name}
