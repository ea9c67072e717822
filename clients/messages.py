"""The vocabulary of the Flower messages between coordinator and sites.

A message's `group_id` is the number of its round, or of its query.
"""

import io
import math
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from numpy.typing import NDArray

from fedsim.dp.randomness import SecretStream
from fedsim.errors import ProtocolError

# Message types.
TRAIN = "train"
SCALES = "query.scales"
ROW_SUM = "query.rows"
SCORE = "query.score"
MONITOR = "query.monitor"
MEASURE = "query.measure"

# Records, named as Flower's own strategies name them.
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
MASKING = "fedsim.masking"
SUMMED = "fedsim.summed"
SURVIVORS = "fedsim.survivors"
ENCODER = "fedsim.encoder"
BASIS = "fedsim.basis"
PUBLIC = "fedsim.public"

# Keys within records.
VALUES = "values"
WEIGHT = "num-examples"
LEARNING_RATES = ("lr", "learning-rate", "learning_rate")  # Flower's examples use all three
COUNTED_ROUND = "counted-round"
CLIP_NORM = "clip-norm"


class Failure(IntEnum):
    """Error codes, clear of Flower's own."""

    REFUSED = 100  # the request was outside the plan or the protocol
    CRASHED = 101  # the site's code raised
    DIVERGED = 102
    LOST = 103  # its worker died or timed out
    ABORTED = 104  # too few sites survived to unmask the sum


def sent_key(name: str, array: str = VALUES) -> str:
    """Where a reply holds what a client half sends as `name`, for one of the model's arrays."""
    return f"{name}/{array}"


def number_of(message: Message) -> int:
    text = message.metadata.group_id
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ProtocolError("The request does not say which round it belongs to.")
    return int(text)


def config_of(message: Message) -> Mapping[str, object]:
    return message.content.get(CONFIG) or {}


def learning_rate_of(message: Message) -> float | None:
    """The rate that the strategy asks for. It acts after the noise, so any is as private."""
    config = config_of(message)
    rates = [config[key] for key in LEARNING_RATES if key in config]
    if not rates:
        return None
    if len(rates) > 1 or not isinstance(rates[0], int | float) or not 1e-20 <= rates[0] <= 1e6:
        raise ProtocolError("The learning rate, 'lr', must be one number from 1e-20 to 1e6.")
    return float(rates[0])


def vector_of(message: Message, record: str, *, size: int) -> NDArray[np.float32]:
    vector = arrays_of(message.content.get(record)).get(VALUES, np.zeros(0))
    if vector.shape != (size,) or vector.dtype.kind != "f" or not np.isfinite(vector).all():
        raise ProtocolError(f"The request's {record} are not {size} finite numbers.")
    return vector.astype(np.float32)


def arrays_of(record: object) -> dict[str, NDArray[Any]]:
    """Empty for anything but a record of arrays."""
    return (
        {name: unpack(each) for name, each in record.items()}
        if isinstance(record, ArrayRecord)
        else {}
    )


def failure(message: Message, code: Failure, reason: str) -> Message:
    return Message(Error(int(code), reason), reply_to=message)


def weighted_reply(message: Message, arrays: dict[str, NDArray[Any]], weight: float) -> Message:
    content = {ARRAYS: pack(arrays), METRICS: MetricRecord({WEIGHT: weight})}
    return Message(RecordDict(content), reply_to=message)  # type: ignore[arg-type]


def pack(arrays: dict[str, NDArray[Any]]) -> ArrayRecord:
    """As `ArrayRecord(arrays)`, without writing the same NumPy header anew for each array."""
    record = ArrayRecord()
    for name, values in arrays.items():
        dtype, header = _form(values.dtype, values.shape)
        data = b"".join((header, np.ascontiguousarray(values).data))
        record[name] = Array(dtype, values.shape, "numpy.ndarray", data)
    return record


def unpack(array: Array) -> NDArray[Any]:
    """As `array.numpy()`, but a read-only view if the array was written the usual way."""
    try:
        _, header = _form(array.dtype, tuple(array.shape))
        if not array.data.startswith(header):
            return array.numpy()
        return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)
    except (TypeError, ValueError, EOFError):
        raise ProtocolError("An array's bytes do not match its type and shape.") from None


@lru_cache(maxsize=1024)
def _form(dtype: np.dtype[Any] | str, shape: tuple[int, ...]) -> tuple[str, bytes]:
    header = io.BytesIO()
    description = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    return str(dtype), header.getvalue()


def packed_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return len(_form(dtype, shape)[1]) + np.dtype(dtype).itemsize * math.prod(shape)


def payload_bytes(content: RecordDict) -> int:
    total = 0
    for record in content.values():
        for value in record.values():
            data = value.data if isinstance(value, Array) else value
            total += len(data) if isinstance(data, bytes | str) else 8
    return total


def secret_stream(seed: int | None, message: Message) -> SecretStream:
    """A stream for one reply: keyed by the system, or with a seed the same on every engine."""
    if seed is None:
        return SecretStream()
    address = message.metadata
    return SecretStream.from_seed(seed, address.dst_node_id, address.message_type, address.group_id)
