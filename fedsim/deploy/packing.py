"""Messages between the parties as bytes: bounded, strictly typed MessagePack."""

from typing import TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict

from fedsim.errors import ProtocolError

MAX_ENVELOPE = 1 << 30
MAX_SITES = 1000  # every site masks with every other


class Packed(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


Body = TypeVar("Body", bound=Packed)


def pack(body: Packed) -> bytes:
    packed: bytes = msgpack.packb(body.model_dump())
    return packed


def unpack(kind: type[Body], data: bytes, *, longest: int = 8) -> Body:
    """Raises ProtocolError for anything else, or a list of more than `longest` items."""
    try:
        values = msgpack.unpackb(data, use_list=False, max_array_len=longest, max_map_len=8)
        return kind.model_validate(values)
    except (ValueError, msgpack.UnpackException):
        raise ProtocolError(
            "The message is malformed, or from another version of fedsim."
        ) from None


def plain(text: str) -> str:
    """Another party's words, made safe for a terminal or a log."""
    return "".join(character if character.isprintable() else " " for character in text)
