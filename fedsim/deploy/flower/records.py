"""Flower's records as bytes, and bytes as Flower's records."""

from flwr.app import ConfigRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto

from fedsim.deploy.packing import MAX_ENVELOPE

PIECE = 1 << 22  # each record is one HTTP request
MAX_PIECES = MAX_ENVELOPE // PIECE


def records_to_bytes(records: RecordDict) -> bytes:
    data: bytes = recorddict_to_proto(records).SerializeToString(deterministic=True)
    return data


def records_from_bytes(data: bytes) -> RecordDict:
    """Raises ValueError if they are malformed."""
    try:
        return recorddict_from_proto(RecordDictProto.FromString(data))
    except Exception as error:  # protobuf and each kind of record have errors of their own
        raise ValueError from error


def wrap(envelope: bytes) -> RecordDict:
    starts = enumerate(range(0, len(envelope), PIECE))
    return RecordDict(
        {f"{n:04}": ConfigRecord({"piece": envelope[start : start + PIECE]}) for n, start in starts}
    )


def unwrap(records: RecordDict) -> bytes:
    """Whatever is not a piece of an envelope is left out, for its reader to find it malformed."""
    # Many records can name one stored object, so a small message could spell a huge envelope.
    pieces = (records[name].get("piece") for name in sorted(records)[:MAX_PIECES])
    return b"".join(piece for piece in pieces if isinstance(piece, bytes) and len(piece) <= PIECE)
