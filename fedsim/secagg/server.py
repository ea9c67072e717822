"""The server's side of one round of masking (Bonawitz et al. 2017; Bell et al. 2020)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError, ProtocolError
from fedsim.secagg import keys, messages
from fedsim.secagg.design import GraphDesign
from fedsim.secagg.graph import Flags, Graph
from fedsim.secagg.identity import SIGNATURE_BYTES, Roster, check_key
from fedsim.secagg.keys import BOX_BYTES, KEY_BYTES
from fedsim.secagg.masks import Words
from fedsim.secagg.messages import Body, Stage, check_length
from fedsim.secagg.terms import SITE_LIMIT, RoundTerms
from fedsim.secagg.unmasking import RoundAborted, Unmasking


class Server:
    """Relays the sites' messages and sums their masked inputs.

    At each stage, send `requests()`, `receive` the replies that come in time, and `advance`. The
    round ends with the exact sum of the survivors' inputs, or with RoundAborted.

    Args:
        context: Bytes that are unique to the run and round.
        cohort: The sites' numbers.
        threshold: The fewest sites that must answer every stage, which is more than half.
        design: The graph, from `design_graph` for this cohort size and threshold.
        confirm: Whether sites sign the list of survivors before they give shares.
        stream: Places the sites on the graph. By default a fresh one.
        length: The inputs' length, which the first to arrive otherwise fixes.
        roster: The sites' public keys. With it, a site whose round key is badly signed drops out
            alone. Without it, the other sites refuse that key and the round aborts.

    Example:
        >>> from fedsim import secagg
        >>> design = secagg.design_graph(cohort_size=2, threshold=2)
        >>> server = secagg.Server(context=b"round 1", cohort=[0, 1], threshold=2, design=design)
        >>> for site, request in server.requests().items():
        ...     server.receive(site, secagg.Client(site=site).respond(request))
        >>> server.advance()
        >>> server.stage
        'shares'
    """

    def __init__(
        self,
        *,
        context: bytes,
        cohort: Sequence[int],
        threshold: int,
        design: GraphDesign,
        confirm: bool = False,
        stream: SecretStream | None = None,
        length: int | None = None,
        roster: Roster | None = None,
    ) -> None:
        sites = sorted(map(int, cohort))
        if (len(sites), threshold) != (design.cohort_size, design.threshold):
            raise InputError("The graph was designed for another cohort size or threshold.")
        if len(set(sites)) < len(sites) or sites[0] < 0 or sites[-1] >= SITE_LIMIT:
            raise InputError("The cohort must list different sites, each from 0 to 2^64 - 1.")
        self.terms = RoundTerms(
            context=context,
            cohort_size=len(sites),
            threshold=int(threshold),
            colluders=int(design.colluders),
            degree=int(design.degree),
            shamir_threshold=int(design.shamir_threshold),
            confirm=confirm,
            cohort=tuple(sites) if design.complete else (),
        )
        self.terms.check()
        self._round_id, self._roster, self._length = self.terms.round_id(), roster, length
        self._sites = np.array(sites, np.uint64)
        self._graph = Graph(design, stream or SecretStream())
        self._unmasking = Unmasking(
            self._graph, sites, shamir_threshold=design.shamir_threshold, round_id=self._round_id
        )

        self._stages: list[Stage] = ["keys", "shares", "input", "confirm", "unmask"]
        if not confirm:
            self._stages.remove("confirm")
        self._answered = {stage: np.zeros(len(sites), bool) for stage in self._stages}
        self._awaited = {site: place for place, site in enumerate(sites)}
        self._keys = np.zeros(len(sites), f"V{KEY_BYTES}")
        self._seen_keys: set[bytes] = set()
        self._key_signatures: dict[int, bytes] = {}
        self._boxes = np.zeros(self._graph.members.shape, f"V{BOX_BYTES}")
        self._confirmations: dict[int, bytes] = {}
        self._sum: Words | None = None

    @property
    def stage(self) -> Stage | None:
        """None once the round has finished or aborted."""
        return self._stages[0] if self._stages else None

    @property
    def survivors(self) -> tuple[int, ...]:
        """The sites whose input is in the sum. There are none after an abort."""
        return () if self._sum is None else tuple(self._sites[self._answered["input"]].tolist())

    def total(self) -> Words:
        """The survivors' sum, for `decode`. Without one, it raises ProtocolError."""
        if self._stages or self._sum is None:
            raise ProtocolError("The round has no sum: it is unfinished, or it aborted.")
        return self._sum

    def requests(self) -> dict[int, bytes]:
        """This stage's request for each site that has yet to answer it."""
        round_id = b"" if self.stage == "keys" else self._round_id
        return {
            site: messages.pack(self._request(place), site=site, round_id=round_id)
            for site, place in self._awaited.items()
        }

    def receive(self, site: int, reply: bytes, masked: Words | None = None) -> None:
        """Takes a site's one reply to this stage. After a bad one, the site counts as dropped.

        A late or repeated reply also raises ProtocolError, and changes nothing.

        Args:
            site: The site's number.
            reply: What its client's `respond` gave, or empty at the "input" stage.
            masked: What its client's `mask` gave, at that stage alone.
        """
        stage, place = self.stage, self._awaited.pop(site, None)
        if stage is None or place is None:
            raise ProtocolError(f"No reply is awaited from site {site}: it is late or repeated.")
        if (masked is not None) != (stage == "input") or (stage == "input" and reply):
            raise ProtocolError(f"Site {site}'s reply does not belong to the {stage!r} stage.")
        if masked is not None:
            self._add_input(site, masked)
        elif stage == "keys":
            self._take_key(site, place, self._read(messages.KeysReply, site, reply))
        elif stage == "shares":
            self._take_shares(place, self._read(messages.SharesReply, site, reply))
        elif stage == "confirm":
            signature = self._read(messages.ConfirmReply, site, reply).signature
            check_length(signature, count=1, width=SIGNATURE_BYTES)
            self._confirmations[int(site)] = signature
        else:
            dealers = self._answered["shares"][self._graph.members[place]]
            self._unmasking.reveal(place, dealers, self._read(messages.UnmaskReply, site, reply))
        self._answered[stage][place] = True

    def advance(self) -> None:
        """Closes the stage: whoever has not answered it has dropped out."""
        if not self._stages:
            raise ProtocolError("The round is over.")
        stage = self._stages.pop(0)
        self._awaited = {}
        try:
            self._close(stage)
        except RoundAborted:
            self._stages, self._sum = [], None
            raise
        if self._stages:
            places = np.flatnonzero(self._answered[stage])
            self._awaited = dict(zip(self._sites[places].tolist(), places.tolist(), strict=True))

    def _close(self, stage: Stage) -> None:
        answered = self._answered
        if (count := np.count_nonzero(answered[stage])) < self.terms.threshold:
            raise RoundAborted(
                f"Only {count} of {self.terms.cohort_size} sites answered the {stage!r} stage, "
                f"below the threshold of {self.terms.threshold}."
            )
        if stage == "input" and not self._graph.connects(answered["input"]):
            raise RoundAborted(
                "Dropouts split the graph, so unmasking would show each part's own sum. More "
                "neighbours would stand more dropouts."
            )
        if stage == "unmask" and self._sum is not None:
            self._unmasking.unmask(
                self._sum,
                keyed=answered["keys"],
                survived=answered["input"],
                revealed=answered["unmask"],
            )

    def _request(self, place: int) -> tuple[Any, ...]:
        if self.stage == "keys":
            return messages.KeysRequest(self.terms)
        members = self._graph.members[place]
        if self.stage == "shares":
            holders = members[self._answered["keys"][members]]
            sites = self._sites[holders].tolist()
            signatures = [self._key_signatures.get(s, b"") for s in sites if self._key_signatures]
            return messages.SharesRequest(sites, self._keys[holders].tobytes(), tuple(signatures))
        if self.stage == "input":
            slots = self._peer_slots(place, "shares")
            boxes = self._boxes[members[slots], self._graph.mirror[place][slots]]
            return messages.InputRequest(self._sites[members[slots]].tolist(), boxes.tobytes())
        survivors = self._sites[members[self._answered["input"][members]]].tolist()
        if self.stage == "confirm":
            return messages.ConfirmRequest(survivors)
        signed = self._confirmations
        return messages.UnmaskRequest(survivors, tuple(signed), tuple(signed.values()))

    def _take_key(self, site: int, place: int, reply: messages.KeysReply) -> None:
        # The site's neighbours would refuse each of these keys, and so drop out with it.
        if not keys.is_usable(reply.key) or reply.key in self._seen_keys:
            raise ProtocolError(f"Site {site}'s round key is malformed, of low order or copied.")
        if self._roster is not None:
            check_key(self._roster, self._round_id, int(site), reply.key, reply.signature)
        if reply.signature:
            check_length(reply.signature, count=1, width=SIGNATURE_BYTES)
            self._key_signatures[site] = reply.signature
        self._seen_keys.add(reply.key)
        self._keys[place] = reply.key

    def _take_shares(self, place: int, reply: messages.SharesReply) -> None:
        slots = self._peer_slots(place, "keys")
        check_length(reply.boxes, count=int(np.count_nonzero(slots)), width=BOX_BYTES)
        self._unmasking.deposit(place, slots, reply)
        self._boxes[place][slots] = np.frombuffer(reply.boxes, self._boxes.dtype)

    def _add_input(self, site: int, masked: Words) -> None:
        length = masked.size if self._length is None else self._length
        if masked.dtype != np.uint64 or masked.shape != (length,):
            raise ProtocolError(f"Site {site}'s input is not a flat array of {length} words.")
        if self._sum is None:
            self._length, self._sum = length, masked.copy()
        else:
            self._sum += masked

    def _peer_slots(self, place: int, stage: Stage) -> Flags:
        """The slots of a site's neighbours who answered a stage."""
        members = self._graph.members[place]
        slots: Flags = self._answered[stage][members] & (members != place)
        return slots

    def _read(self, kind: type[Body], site: int, reply: bytes) -> Body:
        return messages.unpack(kind, reply, site=site, round_id=self._round_id)
