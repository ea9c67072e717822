"""The join finds just the shared keys, and its messages give a guess nothing to be tested on."""

import time

import numpy as np
import pytest
from nacl import bindings as sodium
from scipy.stats import binomtest, kendalltau

from fedsim.data.splits import keys_of
from fedsim.errors import ProtocolError
from fedsim.vertical import intersection
from fedsim.vertical.intersection import Aliases, Blinding, HolderSecret


def people(start, stop):
    return keys_of(map(str, range(start, stop)))


def join(held, lent):
    secret, blinding = HolderSecret(), Blinding(lent)
    evaluated = secret.evaluate(blinding.points)
    return secret.aliases(held), blinding.aliases(evaluated), blinding, evaluated


def test_just_the_shared_people_have_the_same_tag_and_pad_at_both_parties(monkeypatch):
    monkeypatch.setattr(intersection, "_POINTS_A_TASK", 7)
    holder, lender, *_ = join(people(0, 60), people(40, 110))
    assert np.flatnonzero(np.isin(lender.tags, holder.tags)).tolist() == list(range(20))
    assert (holder.tags[40:] == lender.tags[:20]).all()
    assert (holder.pads[40:] == lender.pads[:20]).all()
    assert len({*holder.tags, *holder.pads, *lender.tags, *lender.pads}) == 2 * 110


def test_a_right_guess_matches_nothing_that_a_party_can_work_out():
    """Each side tries the other's true keys, under every secret and point that it has."""
    held, lent = people(0, 30), people(20, 50)
    holder, lender, blinding, evaluated = join(held, lent)
    own, guesses = blinding._scalar, held[:20]
    inverse = sodium.crypto_core_ed25519_scalar_invert(own)
    hashed = [intersection._hash_to_group(key) for key in intersection._spelt(held)]
    seen = intersection._split(np.r_[blinding.points, evaluated])
    known = [*hashed, *seen]
    known += [*intersection._multiply(own, known), *intersection._multiply(inverse, known)]

    def found(keys):
        tried = np.repeat(keys, len(known))
        return np.isin(holder.tags, Aliases.of(tried, known * len(keys)).tags).sum()

    assert found(guesses) == 0
    assert found(held[20:]) == 10  # the same search does find the people whom it holds
    assert not np.isin(guesses, holder.tags).any()
    assert not set(hashed) & set(seen)
    assert np.isin(lender.tags, holder.tags).sum() == 10


def test_no_bit_or_place_of_a_message_follows_the_key():
    """On a curve with a twist or a cofactor, some property of a point survives the blinding."""
    keys = people(0, 600)
    first, second = Blinding(keys), Blinding(keys)
    assert all(map(sodium.crypto_core_ed25519_is_valid_point, intersection._split(first.points)))
    hashed = intersection._joined(list(map(intersection._hash_to_group, intersection._spelt(keys))))
    one, other = (each.points.reshape(-1, 32)[each._places] for each in (first, second))
    for known in (hashed.reshape(-1, 32), other):
        agreeing = np.unpackbits(~(one ^ known), axis=1).sum(axis=0)
        assert binomtest(int(np.abs(agreeing - 300.0).max()) + 300, 600).pvalue > 1e-10
    for order in (np.arange(600), keys, second._places):
        assert kendalltau(first._places, order).pvalue > 1e-7


ORDER_TWO = (2**255 - 20).to_bytes(32, "little")
GENERATOR = sodium.crypto_scalarmult_ed25519_base_noclamp((1).to_bytes(32, "little"))
INVALID = {
    "the identity": (1).to_bytes(32, "little"),
    "of order two": ORDER_TWO,
    "outside the subgroup": sodium.crypto_core_ed25519_add(GENERATOR, ORDER_TWO),
    "off the curve": (2).to_bytes(32, "little"),
    "not canonical": b"\xff" * 32,
    "cut short": GENERATOR[:31],
}


@pytest.mark.parametrize("point", INVALID.values(), ids=INVALID)
def test_both_parties_refuse_what_is_not_a_point_of_the_group(point):
    points = np.frombuffer(GENERATOR + point, np.uint8)
    with pytest.raises(ProtocolError, match="not a point"):
        HolderSecret().evaluate(points)
    with pytest.raises(ProtocolError, match="point"):
        Blinding(people(0, 2)).aliases(points)


@pytest.mark.slow
def test_a_hundred_thousand_keys_a_party_are_joined_in_a_minute_of_one_core():
    started = time.process_time()
    holder, lender, *_ = join(people(0, 100_000), people(50_000, 150_000))
    assert np.isin(lender.tags, holder.tags).sum() == 50_000
    assert time.process_time() - started < 60
