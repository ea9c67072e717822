"""What a strategy may ask of fedsim's sites, which would ignore anything else."""

from collections.abc import Sequence

from flwr.app import Message

from fedsim.clients import messages as wire
from fedsim.errors import InputError, ProtocolError

_RECORDS = frozenset({wire.ARRAYS, wire.CONFIG, wire.CONTROL})
_KEYS = frozenset({"server-round", wire.PROXIMAL_MU, wire.COUNTED_ROUND, *wire.LEARNING_RATES})


def check_requests(messages: Sequence[Message], *, clips_updates: bool) -> None:
    """Raises InputError if a round's messages hold something that no site would act on."""
    known = _KEYS | {wire.CLIP_NORM} if clips_updates else _KEYS
    for message in {id(each.content): each for each in messages}.values():
        content = message.content
        try:
            wire.learning_rate_of(message)
        except ProtocolError as error:
            raise InputError(f"The strategy's request is wrong. {error}") from None
        if ignored := {*content} - _RECORDS or {*content.get(wire.CONFIG, ())} - known:
            raise InputError(
                f"The strategy sends {min(ignored)!r}, which fedsim's sites would ignore. They "
                "take the weights, and 'lr' and 'proximal-mu' in the config. The guarantee fixes "
                "their steps and batches beforehand: set those under [training]."
            )
