import json
import math

import numpy as np
import pytest

from fedsim.dp import accounting
from fedsim.dp.events import (
    ZCDP,
    ApproximateDP,
    Gaussian,
    Laplace,
    PureDP,
    event_from_dict,
    merge,
)
from fedsim.errors import InputError

EVENTS = [
    Gaussian(noise_multiplier=2.14, sampling_rate=0.064, count=480),
    Laplace(noise_multiplier=10),
    PureDP(epsilon=0.1, count=3),
    ApproximateDP(epsilon=1, delta=1e-6),
    ZCDP(rho=0.5),
]


def test_the_stored_form_of_a_training_event_is_fixed():
    stored = (
        '{"mechanism": "gaussian", "sampling_rate": 0.064, "noise_multiplier": 2.14, "count": 480}'
    )
    assert json.dumps(EVENTS[0].to_dict()) == stored


@pytest.mark.parametrize("event", EVENTS, ids=repr)
def test_events_survive_json(event):
    assert event_from_dict(json.loads(json.dumps(event.to_dict()))) == event


def test_numpy_scalars_become_plain_numbers():
    event = Gaussian(noise_multiplier=np.float32(2), count=np.int64(3))
    assert json.dumps(event.to_dict()) == json.dumps(
        Gaussian(noise_multiplier=2, count=3).to_dict()
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1, "1", None, True])
@pytest.mark.parametrize("event", EVENTS, ids=repr)
def test_every_bad_parameter_is_refused_by_name(event, bad):
    for name in event.to_dict().keys() - {"mechanism"}:
        with pytest.raises(InputError, match=name):
            event_from_dict(event.to_dict() | {name: bad})


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"mechanism": "gausian"}, "Did you mean 'gaussian'"),
        ({"mechanism": "gaussian", "sigma": 1}, "noise_multiplier"),
        ({"mechanism": "gaussian", "noise_multiplier": 1, "sampling_rate": 1.5}, "at most 1"),
        ({"mechanism": "zcdp", "rho": 1, "count": 1.5}, "whole number"),
        ([], "mapping"),
    ],
)
def test_malformed_stored_events_are_refused(stored, message):
    with pytest.raises(InputError, match=message):
        event_from_dict(stored)


def test_merging_adds_like_events_in_order_and_drops_empty_ones():
    events = [
        ZCDP(rho=1),
        PureDP(epsilon=1),
        Laplace(noise_multiplier=1, count=0),
        ZCDP(rho=1, count=2),
    ]
    assert merge(iter(events)) == (ZCDP(rho=1, count=3), PureDP(epsilon=1))


def test_a_bare_number_is_not_an_event():
    with pytest.raises(InputError, match="PureDP"):
        merge(0.1)


@pytest.mark.parametrize(
    ("named", "asked", "holds_for", "epsilon"),
    [
        (["add_remove", "add_remove"], "add_remove", "add_remove", 2),
        (["add_remove", "add_remove"], "blank", "blank", 2),
        (["add_remove", "blank"], "add_remove", "blank", 2),
        (["add_remove", "blank"], "replace", "replace", 4),
        (["replace", "replace"], "add_remove", "replace", 2),
        (["replace", "replace"], "replace", "replace", 2),
        (["blank", "replace"], "blank", "replace", 4),
    ],
)
def test_a_guarantee_names_only_neighbours_for_which_every_event_holds(
    named, asked, holds_for, epsilon
):
    events = [event_from_dict(PureDP(epsilon=1, neighbours=each).to_dict()) for each in named]
    found = accounting.guarantee(events, delta=0, neighbours=asked)
    assert (found.neighbours, found.epsilon) == (holds_for, epsilon)
