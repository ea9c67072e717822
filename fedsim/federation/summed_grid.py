"""An unmasked round whose replies are added up where they are made."""

from collections.abc import Sequence

from flwr.app import ConfigRecord, Message, RecordDict

from fedsim.clients.flattening import RunningSum, mean_of_sites, read_partial_sum
from fedsim.clients.messages import SUMMED
from fedsim.engines.grid import WrappedGrid
from fedsim.strategies.mean import senders_of


class SummedGrid(WrappedGrid):
    """Lets each host answer for all its sites with one sum. Like a `SecureGrid` it gives one reply,
    their weighted mean, which any errors follow."""

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        shared = {id(message.content): message.content for message in messages}
        marked = {key: RecordDict({**each, SUMMED: ConfigRecord()}) for key, each in shared.items()}
        for message in messages:
            message.content = marked[id(message.content)]
        total, errors = RunningSum(), []
        for reply in self.forward(messages, timeout):
            if reply.has_error():
                errors.append(reply)
            else:
                total.add(*read_partial_sum(reply), senders_of(reply))
        if total.form is None or not total.vector[0] > 0:
            return errors
        first = min(total.sites)
        asked = next(each for each in messages if each.metadata.dst_node_id == first)
        return [
            Message(mean_of_sites(total.form, total.vector, total.sites), reply_to=asked),
            *errors,
        ]
