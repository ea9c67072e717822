"""A Flower reply as one vector that can be summed, and a sum of them as one reply."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from fedsim.clients.messages import (
    SUMMED,
    SURVIVORS,
    VALUES,
    WEIGHT,
    arrays_of,
    pack,
    packed_bytes,
    unpack,
)
from fedsim.errors import InputError, ProtocolError

METRIC = "metric"

_VALUES_AT_ONCE = 1 << 15  # which stay in the processor's cache


@dataclass(frozen=True)
class Part:
    """One array or metric of a reply. Its name, type and shape travel in the clear."""

    record: str
    key: str
    dtype: Annotated[str, Field(pattern=r"^(metric|bool|u?int(8|16|32|64)|float(16|32|64))$")]
    shape: tuple[Annotated[int, Field(ge=0)], ...]


Form = tuple[Part, ...]


@lru_cache(maxsize=1)
def _forms() -> TypeAdapter[Form]:
    return TypeAdapter(Form)


@lru_cache(maxsize=16)
def form_to_text(form: Form) -> str:
    return _forms().dump_json(form).decode()


@lru_cache(maxsize=16)
def form_from_text(text: str) -> Form:
    try:
        return _forms().validate_json(text)
    except ValidationError:
        raise ProtocolError("The reply's description of its arrays is malformed.") from None


def length_of(form: Form) -> int:
    return 1 + sum(math.prod(part.shape) for part in form)


def parts_of(content: RecordDict, *, weight_key: str) -> Iterator[tuple[Part, NDArray[Any]]]:
    """Every array and metric but the weight, in an order that all sites agree on."""
    for name in sorted(content):
        record = content[name]
        if isinstance(record, ArrayRecord):
            for key, array in record.items():
                yield Part(name, key, array.dtype, tuple(array.shape)), unpack(array)
        elif isinstance(record, MetricRecord):
            for key in sorted(record.keys() - {weight_key}):
                values = np.asarray(record[key], np.float64)
                yield Part(name, key, METRIC, values.shape), values


def weight_of(content: RecordDict, *, weight_key: str) -> float:
    for record in content.values():
        if isinstance(record, MetricRecord) and weight_key in record:
            weight = record[weight_key]
            if isinstance(weight, list) or not 0 <= weight < math.inf:
                raise InputError(f"The reply's {weight_key!r} must be one number, not negative.")
            return weight
    raise InputError(f"The reply has no metric named {weight_key!r}, which gives its weight.")


def flatten(content: RecordDict, *, weight_key: str) -> tuple[Form, NDArray[np.float64]]:
    """The weight, then every value times the weight."""
    weight = weight_of(content, weight_key=weight_key)
    parts = list(parts_of(content, weight_key=weight_key))
    form = tuple(part for part, _ in parts)
    vector, start = np.empty(length_of(form)), 1
    vector[0] = weight
    for _, values in parts:
        np.multiply(
            values.ravel(), weight, out=vector[start : start + values.size], dtype=np.float64
        )
        start += values.size
    return form, vector


def check_alike(form: Form, expected: Form, *, site: int) -> None:
    if form != expected:
        odd = min(set(form) - set(expected) or set(expected) - set(form) or form, key=repr)
        raise ProtocolError(
            f"Site {site}'s reply differs from the others' at {odd.key!r:.80} "
            f"({odd.dtype}, shape {odd.shape})."
        )


def mean_reply(form: Form, total: NDArray[np.float64], *, weight_key: str) -> RecordDict:
    """The weighted mean of the flattened replies in `total`, with their whole weight.

    Each array keeps its type: whole numbers are rounded to the nearest.
    """
    weight, start = float(total[0]), 1
    arrays: dict[str, dict[str, NDArray[Any]]] = {}
    metrics: dict[str, MetricRecord] = {}
    for part in form:
        size = math.prod(part.shape)
        summed = total[start : start + size].reshape(part.shape)
        start += size
        if part.dtype == METRIC:
            metrics.setdefault(part.record, MetricRecord())[part.key] = (summed / weight).tolist()
        elif part.dtype.startswith("float"):
            mean = np.divide(summed, weight, out=np.empty(part.shape, part.dtype))
            arrays.setdefault(part.record, {})[part.key] = mean
        else:
            rounded = np.asarray(np.rint(summed / weight), part.dtype)
            arrays.setdefault(part.record, {})[part.key] = rounded
    metrics = metrics or {"metrics": MetricRecord()}
    next(iter(metrics.values()))[weight_key] = weight
    return RecordDict({**{name: pack(each) for name, each in arrays.items()}, **metrics})


def mean_of_sites(
    form: Form, total: NDArray[np.float64], sites: Sequence[int], *, weight_key: str = WEIGHT
) -> RecordDict:
    """`mean_reply`, naming the sites whose replies are in it."""
    content = mean_reply(form, total, weight_key=weight_key)
    content[SURVIVORS] = _listing(sites)
    return content


def _listing(sites: Sequence[int]) -> ConfigRecord:
    return ConfigRecord({"nodes": np.array(sorted(sites), np.uint64).tobytes()})


class RunningSum:
    """Flattened replies added up in double precision, so that their order hardly matters."""

    def __init__(self) -> None:
        self.form: Form | None = None
        self.vector: NDArray[np.float64] = np.zeros(1)
        self.sites: list[int] = []

    def add(self, form: Form, vector: NDArray[np.float64], sites: Sequence[int]) -> None:
        """The first `vector` becomes the sum's own."""
        if self.form is None:
            self.form, self.vector = form, vector
        else:
            check_alike(form, self.form, site=sites[0])
            out = self.vector if self.vector.flags.writeable else None
            self.vector = np.add(self.vector, vector, out=out)
        self.sites += sites

    def reply(self, message: Message) -> Message:
        """A host's one reply for all these sites."""
        assert self.form is not None
        records = {
            SUMMED: ConfigRecord({"form": form_to_text(self.form)}),
            SURVIVORS: _listing(self.sites),
            VALUES: pack({VALUES: self.vector}),
        }
        return Message(RecordDict(records), reply_to=message)  # type: ignore[arg-type]


def add_rows(total: NDArray[np.float64], rows: NDArray[Any], factors: NDArray[np.float64]) -> None:
    """Adds each row times its factor, in double precision, with no such copy of the rows."""
    step = max(256, _VALUES_AT_ONCE // len(rows))
    for start in range(0, len(total), step):
        block = rows[:, start : start + step].astype(np.float64)
        block *= factors[:, None]
        total[start : start + step] += block[0] if len(block) == 1 else block.sum(axis=0)


def read_partial_sum(reply: Message) -> tuple[Form, NDArray[np.float64]]:
    """The form and the flattened sum of what `RunningSum.reply` made."""
    form = form_from_text(str(reply.content[SUMMED]["form"]))
    return form, arrays_of(reply.content[VALUES])[VALUES]


def bytes_of(form: Form) -> int:
    """`payload_bytes` of one site's reply in this form."""
    arrays = (part for part in form if part.dtype != METRIC)
    numbers = 1 + sum(part.dtype == METRIC for part in form)
    return 8 * numbers + sum(packed_bytes(part.dtype, part.shape) for part in arrays)
