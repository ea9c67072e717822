"""A site's side of one round of masking (Bonawitz et al. 2017)."""

from collections.abc import Collection
from dataclasses import dataclass, field

import msgpack
import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError, ProtocolError
from fedsim.secagg import keys, messages, shamir
from fedsim.secagg.identity import (
    Identity,
    check_key,
    has_signed,
    key_statement,
    survivors_statement,
)
from fedsim.secagg.keys import BOX_BYTES, KEY_BYTES, SECRET_LIMBS, SHARE_BYTES, Pair, PairCache
from fedsim.secagg.masks import Words, apply_masks
from fedsim.secagg.messages import Body, Stage, split
from fedsim.secagg.terms import RoundTerms


@dataclass(repr=False)
class _State:
    """All that a site remembers. Each secret is forgotten after the last stage that needs it."""

    site: int
    signed: bool
    private_key: bytes
    dealing_seed: bytes
    stage: Stage | None = "keys"
    terms: RoundTerms | None = None
    round_id: bytes = b""
    round_keys: dict[int, bytes] = field(default_factory=dict)
    pairs: dict[int, Pair] = field(default_factory=dict)
    mask_seed: bytes = b""
    # By dealer: a share of its mask secret, then a share of its escrow secret.
    shares: dict[int, bytes] = field(default_factory=dict)
    binding: bytes = b""
    confirmed: tuple[int, ...] = ()


class Client:
    """One site's part in one round of secure aggregation.

    It answers each stage once, in order, and trusts nothing that the server sends. A refused
    request raises ProtocolError and changes nothing. The caller must compare `terms` with its plan
    before the second request, and never make two clients for one context.

    Args:
        site: The site's number.
        stream: The source of the round's secrets. By default a fresh one.
        identity: Its signing key and the roster, against a server that lies.

    Example:
        >>> from fedsim import secagg
        >>> design = secagg.design_graph(cohort_size=2, threshold=2)
        >>> server = secagg.Server(context=b"round 1", cohort=[0, 1], threshold=2, design=design)
        >>> client = secagg.Client(site=0)
        >>> server.receive(0, client.respond(server.requests()[0]))
        >>> client.stage
        'shares'
    """

    def __init__(
        self, *, site: int, stream: SecretStream | None = None, identity: Identity | None = None
    ) -> None:
        if identity and identity.roster.get(site) != identity.signing_key.public_key():
            raise InputError(f"The roster does not list this signing key for site {site}.")
        secrets = (stream or SecretStream()).bytes(2 * KEY_BYTES)
        self._state = _State(int(site), bool(identity), secrets[:KEY_BYTES], secrets[KEY_BYTES:])
        self._identity = identity
        self._loaded_key: X25519PrivateKey | None = None

    @property
    def stage(self) -> Stage | None:
        """The stage that it expects next, or None once it has given its shares."""
        return self._state.stage

    @property
    def terms(self) -> RoundTerms:
        """The round's terms, as the server's first request gave them."""
        if self._state.terms is None:
            raise ProtocolError("The round's terms have not arrived.")
        return self._state.terms

    def respond(self, request: bytes, *, pair_cache: PairCache | None = None) -> bytes:
        """Answers any stage but "input".

        Args:
            request: The server's request to this site.
            pair_cache: Saves time when one process simulates many sites.

        Returns:
            The reply, for `Server.receive`.
        """
        reply: tuple[bytes, ...]
        match self.stage:
            case "keys":
                reply = self._advertise(self._read(messages.KeysRequest, request).terms)
            case "shares":
                reply = self._deal(self._read(messages.SharesRequest, request), pair_cache)
            case "confirm":
                reply = self._confirm(self._read(messages.ConfirmRequest, request).survivors)
            case "unmask":
                reply = self._reveal(self._read(messages.UnmaskRequest, request))
            case _:
                raise self._out_of_turn()
        return messages.pack(reply, site=self._state.site, round_id=self._state.round_id)

    def mask(self, request: bytes, words: Words, *, binding: bytes = b"") -> Words:
        """Answers the "input" stage.

        Args:
            request: The server's request to this site.
            words: The site's input, flat, as `encode` makes it.
            binding: When survivor lists are signed, the site gives no shares unless a threshold of
                sites passed the same bytes, such as the model's digest.

        Returns:
            The masked input, in the memory of `words` if that is writeable.
        """
        if words.dtype != np.uint64 or words.ndim != 1:
            raise InputError("The input must be a flat uint64 array, as `encode` makes.")
        if self.stage != "input":
            raise self._out_of_turn()
        state = self._state
        dealers, boxes = self._read(messages.InputRequest, request)
        self._check_quorum((state.site, *dealers), among=state.round_keys)
        received = {
            dealer: keys.unseal(state.pairs[dealer][0], dealer, box)
            for dealer, box in zip(
                dealers, split(boxes, count=len(dealers), width=BOX_BYTES), strict=True
            )
        }
        masked = words if words.flags.writeable else words.copy()
        apply_masks(
            masked,
            add=[state.mask_seed, *(state.pairs[d][1] for d in dealers if d > state.site)],
            subtract=[state.pairs[d][1] for d in dealers if d < state.site],
        )
        state.shares.update(received)
        state.pairs, state.mask_seed, state.binding = {}, b"", binding
        state.stage = "confirm" if self.terms.confirm else "unmask"
        return masked

    def to_bytes(self) -> bytes:
        """The state, secrets included. Replace the stored copy before a reply leaves.

        A client restored from an older copy would answer a stage twice, which unmasks inputs.
        """
        packed: bytes = msgpack.packb((messages.FORMAT, vars(self._state)))
        return packed

    @classmethod
    def from_bytes(cls, data: bytes, identity: Identity | None = None) -> "Client":
        """Restores a client between stages.

        Args:
            data: What this site's own `to_bytes` last gave.
            identity: The one that it was made with.

        Returns:
            The client.
        """
        try:
            version, fields = msgpack.unpackb(data, use_list=False, strict_map_key=False)
            state = _State(**fields)
            state.terms = state.terms and RoundTerms(*state.terms)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise InputError("The stored masking state is damaged.") from None
        if version != messages.FORMAT or state.signed != bool(identity):
            raise InputError("The stored masking state is of another format or identity.")
        client = cls.__new__(cls)
        client._state, client._identity, client._loaded_key = state, identity, None
        return client

    def _advertise(self, terms: RoundTerms) -> messages.KeysReply:
        state = self._state
        self._check_terms(terms)
        round_id = terms.round_id()
        key = self._private_key().public_key().public_bytes_raw()
        state.terms, state.round_id, state.round_keys = terms, round_id, {state.site: key}
        state.stage = "shares"
        return messages.KeysReply(key, self._sign(key_statement(round_id, state.site, key)))

    def _deal(
        self, request: messages.SharesRequest, pair_cache: PairCache | None
    ) -> messages.SharesReply:
        state, site = self._state, self._state.site
        round_keys = self._checked_keys(request)
        pairs = keys.agree(
            self._private_key(),
            site=site,
            round_keys=round_keys,
            round_id=state.round_id,
            cache=pair_cache,
        )
        secrets, rows = shamir.deal(
            SecretStream(state.dealing_seed),
            limbs=2 * SECRET_LIMBS,
            holders=len(round_keys),
            threshold=self.terms.shamir_threshold,
        )
        dealt = split(rows.tobytes(), count=len(rows), width=2 * SHARE_BYTES)
        shares = dict(zip(round_keys, dealt, strict=True))
        (mask_seed, mask_commitment), (escrow_key, escrow_commitment) = (
            keys.key_and_commitment(secret, state.round_id)
            for secret in split(secrets.tobytes(), count=2, width=SHARE_BYTES)
        )
        seeds = [seed for _, seed in pairs.values()]

        state.round_keys, state.pairs, state.mask_seed = round_keys, pairs, mask_seed
        state.shares = {site: shares[site]}
        state.private_key, state.dealing_seed, self._loaded_key = b"", b"", None
        state.stage = "input"
        return messages.SharesReply(
            b"".join([keys.seal(pair[0], site, shares[peer]) for peer, pair in pairs.items()]),
            b"".join(map(keys.fingerprint, seeds)),
            keys.seal(escrow_key, site, b"".join(seeds)),
            mask_commitment,
            escrow_commitment,
        )

    def _confirm(self, survivors: tuple[int, ...]) -> messages.ConfirmReply:
        state = self._state
        self._check_quorum(survivors, among=state.shares)
        state.confirmed, state.stage = survivors, "unmask"
        return messages.ConfirmReply(self._sign(self._survivors_statement()))

    def _reveal(self, request: messages.UnmaskRequest) -> messages.UnmaskReply:
        state = self._state
        self._check_quorum(request.survivors, among=state.shares)
        if self._identity and self.terms.confirm:
            self._check_agreement(request, self._identity)
        survivors = set(request.survivors)
        revealed = [
            both[:SHARE_BYTES] if dealer in survivors else both[SHARE_BYTES:]
            for dealer in state.round_keys
            if (both := state.shares.get(dealer))
        ]
        state.shares, state.stage = {}, None
        return messages.UnmaskReply(b"".join(revealed))

    def _check_terms(self, terms: RoundTerms) -> None:
        try:
            terms.check()
        except InputError as error:
            raise ProtocolError(f"The round's terms are unsafe. {error}") from None
        if terms.complete and self._state.site not in terms.cohort:
            raise ProtocolError(f"Site {self._state.site} is not in the round's cohort.")
        if self._identity is None:
            if terms.confirm:
                raise ProtocolError("The round needs signatures, and this site has no identity.")
        elif not terms.complete:
            raise ProtocolError("A site with an identity masks only on the complete graph.")
        elif not self._identity.roster.keys() >= set(terms.cohort):
            raise ProtocolError("The round's cohort holds a site that is not on the roster.")

    def _checked_keys(self, request: messages.SharesRequest) -> dict[int, bytes]:
        state, terms, holders = self._state, self.terms, request.holders
        self._check_quorum(holders, among=terms.cohort if terms.complete else holders)
        if len(holders) > terms.degree + 1:
            raise ProtocolError("The request names more neighbours than the round's terms allow.")
        listed = split(request.keys, count=len(holders), width=KEY_BYTES)
        round_keys = dict(zip(holders, listed, strict=True))
        if round_keys[state.site] != state.round_keys[state.site] or len({*listed}) < len(listed):
            raise ProtocolError("The request swaps this site's round key, or repeats a key.")
        if self._identity:
            if len(request.signatures) != len(holders):
                raise ProtocolError("A round key lacks its signature.")
            for peer, key, signature in zip(holders, listed, request.signatures, strict=True):
                if peer != state.site:
                    check_key(self._identity.roster, state.round_id, peer, key, signature)
        return round_keys

    def _check_quorum(self, sites: tuple[int, ...], *, among: Collection[int]) -> None:
        distinct = set(sites)
        if len(distinct) < len(sites) or self._state.site not in distinct or distinct - {*among}:
            raise ProtocolError(
                "The request's list of sites repeats one, leaves this site out, or adds one that "
                "missed an earlier stage."
            )
        if len(sites) < self.terms.shamir_threshold:
            raise ProtocolError(
                f"The request lists {len(sites)} sites, below the threshold of "
                f"{self.terms.shamir_threshold}."
            )

    def _check_agreement(self, request: messages.UnmaskRequest, identity: Identity) -> None:
        if request.survivors != self._state.confirmed:
            raise ProtocolError("The list of survivors is not the one that this site signed.")
        signatures = dict(zip(request.signers, request.signatures, strict=False))
        statement, missing = self._survivors_statement(), self.terms.threshold
        for signer in request.survivors:
            missing -= has_signed(identity.roster, signer, signatures.get(signer, b""), statement)
            if not missing:
                return
        raise ProtocolError(
            f"Fewer than {self.terms.threshold} sites signed the same round and survivors."
        )

    def _survivors_statement(self) -> bytes:
        state = self._state
        survivors = {site: state.round_keys[site] for site in state.confirmed}
        return survivors_statement(state.round_id, state.binding, survivors)

    def _sign(self, statement: bytes) -> bytes:
        return self._identity.signing_key.sign(statement) if self._identity else b""

    def _private_key(self) -> X25519PrivateKey:
        if self._loaded_key is None:
            self._loaded_key = X25519PrivateKey.from_private_bytes(self._state.private_key)
        return self._loaded_key

    def _read(self, kind: type[Body], request: bytes) -> Body:
        return messages.unpack(kind, request, site=self._state.site, round_id=self._state.round_id)

    def _out_of_turn(self) -> ProtocolError:
        expected = f"expects the {self.stage!r} stage" if self.stage else "has finished the round"
        return ProtocolError(f"Site {self._state.site} {expected}, and answers each stage once.")
