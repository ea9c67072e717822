"""A client of the SuperLink's own APIs: it connects, stays alive, and moves a message's objects."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ObjectTree,
    PullObjectRequest,
    PushObjectRequest,
)
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from fedsim.deploy.access import LinkAccess, trusting
from fedsim.deploy.flower.records import MAX_PIECES, PIECE
from fedsim.deploy.packing import MAX_ENVELOPE
from fedsim.engines.flower_internals import set_message_id
from fedsim.errors import ProtocolError

HEARTBEAT_SECONDS = 10

Client = TypeVar("Client", bound=ProtobufClient)


def connect(
    kind: type[Client], access: LinkAccess, *interceptors: ProtobufClientInterceptor
) -> Client:
    trust = trusting(access.authority)
    client = kind(f"https://{access.address}", interceptors=interceptors, verify=trust)
    client.close()
    client._client = httpx.Client(
        headers=access.headers(), verify=trust, timeout=HEARTBEAT_SECONDS, trust_env=False
    )
    return client


def pause(since: float) -> None:
    """Sleeps between polls: briefly just after a message, and up to a second when all is quiet."""
    time.sleep(min(1.0, max(0.02, (time.monotonic() - since) / 5)))


@contextmanager
def heartbeats(beat: Callable[[], object]) -> Iterator[None]:
    stopped = threading.Event()

    def loop() -> None:
        while not stopped.wait(HEARTBEAT_SECONDS / 2):
            with suppress(httpx.HTTPError, RuntimeError):  # the main thread meets these as well
                beat()

    threading.Thread(target=loop, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


class Upload:
    """Messages as the SuperLink takes them: `heads` and `trees` first, then what it asks for."""

    def __init__(self, messages: list[Message]) -> None:
        self._objects: dict[str, Any] = {}
        with no_object_id_recompute():
            for message in messages:
                set_message_id(message, message.object_id)
                self._objects |= get_all_nested_objects(message)
            self.heads = [message_to_proto(remove_content_from_message(each)) for each in messages]
            self.trees = [get_object_tree(message) for message in messages]

    def finish(self, client: Any, response: Any, *, node: Node) -> None:
        run_id = self.heads[0].metadata.run_id
        for name in response.objects_to_push:
            if name in self._objects:
                request = PushObjectRequest(
                    node=node,
                    run_id=run_id,
                    session_id=response.session_id,
                    object_id=name,
                    object_content=self._objects[name].deflate(),
                )
                if not client.PushObject(request).stored:
                    raise ProtocolError("The SuperLink did not take the message.")


class Download:
    """A message whose sender may still be uploading it, or may have died doing so."""

    def __init__(self, client: Any, tree: ObjectTree, *, node: Node, run_id: int) -> None:
        self._client, self._name, self._where = client, tree.object_id, (node, run_id)
        self._wanted = list({each.object_id for each in iterate_object_tree(tree)})
        self._contents: dict[str, bytes] = {}

    def poll(self) -> Message | None:
        """The message, once all of it is there. Raises ProtocolError if it never will be."""
        node, run_id = self._where
        while self._wanted:
            size = sum(map(len, self._contents.values()))
            if len(self._wanted) > MAX_PIECES + 2 or size > MAX_ENVELOPE + PIECE:
                raise ProtocolError("The message is too large.")
            request = PullObjectRequest(node=node, run_id=run_id, object_id=self._wanted[-1])
            response = self._client.PullObject(request)
            if not response.object_found:
                raise ProtocolError("The SuperLink no longer has the message.")
            if not response.object_available:
                return None
            self._contents[self._wanted.pop()] = response.object_content
        self._client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=node, run_id=run_id, message_object_id=self._name)
        )
        try:
            message = inflate_object_from_contents(self._name, self._contents)
        except Exception:  # each kind of object has errors of its own
            message = None
        if not isinstance(message, Message) or not message.has_content():
            raise ProtocolError("The message is malformed.")
        set_message_id(message, self._name)
        return message
