"""What a strategy may ask of fedsim's sites, which would ignore anything else."""

from collections.abc import Sequence

from flwr.app import Message

from fedsim.clients import messages as wire
from fedsim.clients.training.halves import halves_for
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.plan import Plan


def check_requests(messages: Sequence[Message], plan: Plan) -> None:
    """Raises InputError if a round's messages hold something that no site would act on."""
    for message in {id(each.content): each for each in messages}.values():
        content, halves = message.content, halves_for(plan, message.content)
        try:
            wire.learning_rate_of(message)
        except ProtocolError as error:
            raise InputError(f"The strategy's request is wrong. {error}") from None
        records = {wire.ARRAYS, wire.CONFIG, *(name for half in halves for name in half.vectors)}
        keys = {"server-round", wire.COUNTED_ROUND, *wire.LEARNING_RATES}
        keys |= {name for half in halves for name in half.numbers}
        keys |= {wire.CLIP_NORM} if plan.mode.protects_sites else set()
        if ignored := {*content} - records or {*content.get(wire.CONFIG, ())} - keys:
            raise InputError(
                f"The strategy sends {min(ignored)!r}, which fedsim's sites would ignore. They "
                "take the weights, 'lr' and 'proximal-mu' in the config, and what a client half "
                "declares. The guarantee fixes their steps and batches beforehand: set those "
                "under [training]."
            )
