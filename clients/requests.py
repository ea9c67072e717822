"""A request for noised sums, as it travels: the queries, their shares, and the public arrays."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from flwr.app import Array, ConfigRecord, Message, RecordDict

from fedsim.clients.masking import field_of
from fedsim.clients.messages import CONFIG, MASKING, PUBLIC, arrays_of, pack
from fedsim.dp.queries import Arrays, Query
from fedsim.dp.queries.query import MAX_CELLS
from fedsim.errors import ProtocolError
from fedsim.plan.stages import Stage

_LEAST_SHARE = 1e-15


@dataclass(frozen=True)
class Request:
    """Each query takes its share of the stage's allowance, and gets the noise that that buys."""

    queries: Sequence[Query]
    shares: Sequence[float]
    public: Arrays = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(query.size for query in self.queries)

    def content(self) -> RecordDict:
        asked = [
            (type(query).__name__, query.model_dump(mode="json"), share)
            for query, share in zip(self.queries, self.shares, strict=True)
        ]
        public = pack({name: np.asarray(self.public[name]) for name in sorted(self.public)})
        return RecordDict({CONFIG: ConfigRecord({"json": json.dumps(asked)}), PUBLIC: public})

    @classmethod
    def of(cls, message: Message, stage: Stage) -> Self:
        """Raises ProtocolError for anything but well-formed queries of the stage's own kinds."""
        kinds = {kind.__name__: kind for kind in stage.queries}
        try:
            asked = json.loads(field_of(message, "json", str, record=CONFIG))
            queries = [kinds[kind].model_validate(fields) for kind, fields, _ in asked]
            request = cls(
                queries,
                [float(share) for *_, share in asked],
                arrays_of(message.content.get(PUBLIC)),
            )
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ProtocolError("The request's queries are malformed, or of other kinds.") from None
        is_finite = all(
            a.dtype.kind in "biuf" and np.isfinite(a).all() for a in request.public.values()
        )
        if not (is_finite and all(share >= _LEAST_SHARE for share in request.shares)):
            raise ProtocolError("The request's arrays are not finite, or its shares too small.")
        if not all(each.size > 0 for each in queries) or not 0 < request.size <= MAX_CELLS:
            raise ProtocolError("The request's sums are empty, or too large.")
        return request


def digest_of(content: RecordDict) -> bytes:
    """Tells one request's content from any other, its encoder included and its masking apart."""
    digest = hashlib.sha256()
    for name in sorted(content.keys() - {MASKING}):
        for key, value in sorted(content[name].items()):
            data = value.data if isinstance(value, Array) else repr(value).encode()
            digest.update(repr((name, key, len(data))).encode() + data)
    return digest.digest()
