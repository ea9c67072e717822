"""What a round is, as the server announces it and every key and signature is bound to it."""

import hashlib
from typing import Annotated, NamedTuple

import msgpack
from pydantic import Field

from fedsim.errors import InputError
from fedsim.secagg.design import MAX_DEGREE, check_quorum

MAX_CONTEXT_BYTES = 4096
SITE_LIMIT = 2**64

Site = Annotated[int, Field(ge=0, lt=SITE_LIMIT)]
Sites = Annotated[tuple[Site, ...], Field(max_length=MAX_DEGREE + 1)]


class RoundTerms(NamedTuple):
    """What the server proposes for a round.

    A site checks that these are coherent. Whether they match its plan is for its caller.

    Attributes:
        context: Bytes that are unique to the run and round.
        cohort_size: How many sites take part in the round.
        threshold: The fewest sites that must answer every stage, which is more than half.
        colluders: How many sites may side with the server.
        degree: How many neighbours each site masks with.
        shamir_threshold: How many shares rebuild one of a site's secrets.
        confirm: Whether sites sign the list of survivors before they give shares.
        cohort: The sites in ascending order on the complete graph, and otherwise empty.
    """

    context: bytes
    cohort_size: int
    threshold: int
    colluders: int
    degree: int
    shamir_threshold: int
    confirm: bool
    cohort: Sites

    @property
    def complete(self) -> bool:
        """Whether every site masks with every other."""
        return self.degree == self.cohort_size - 1

    def round_id(self) -> bytes:
        """The terms' digest, to which every key and message of the round is bound."""
        return hashlib.sha256(b"fedsim masking round" + msgpack.packb(self)).digest()

    def check(self) -> None:
        """Raises InputError unless the terms are coherent."""
        check_quorum(
            cohort_size=self.cohort_size,
            threshold=self.threshold,
            colluders=self.colluders,
            confirm=self.confirm,
        )
        if len(self.context) > MAX_CONTEXT_BYTES:
            raise InputError(f"A round's context may be at most {MAX_CONTEXT_BYTES} bytes.")
        if self.complete:
            if len(self.cohort) != self.cohort_size or sorted(set(self.cohort)) != [*self.cohort]:
                raise InputError(f"The cohort must list {self.cohort_size} different sites.")
            if self.shamir_threshold != self.threshold:
                raise InputError("On the complete graph, a secret needs `threshold` shares.")
        elif self.confirm:
            raise InputError("Signed survivor lists need the complete graph.")
        elif self.cohort or not 2 <= self.shamir_threshold <= self.degree < self.cohort_size:
            raise InputError("The sparse graph's degree and Shamir threshold do not fit together.")
