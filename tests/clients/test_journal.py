import sqlite3
from contextlib import closing

import pytest

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries, Ledger, State
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.errors import InputError, ProtocolError

ROUND = Gaussian(sampling_rate=0.01, noise_multiplier=1.0, count=100)


def released(number, site=0):
    return Entries([Booking(site, "train", number, (ROUND,))])


def test_spending_adds_up_whichever_process_ran_each_round(tmp_path):
    for number in range(1, 51):
        with closing(Journal(tmp_path / "ledger")) as journal:
            journal.append(released(number))
            events = journal.events(0, "train")
    assert accounting.epsilon(events, delta=1e-5) == pytest.approx(4.202, rel=0.005)


def test_a_round_is_booked_once_and_a_refused_batch_books_nothing():
    journal = Journal()
    journal.append(released(1))
    with pytest.raises(ProtocolError):
        journal.append(Entries([*released(1, site=1).releases, *released(1).releases]))
    assert (journal.count(0, "train"), journal.history([1]).releases) == (1, [])


def test_a_reproducible_replay_is_charged_once():
    journal = Journal(replays=True)
    journal.append(released(1))
    journal.append(released(1))
    assert journal.events(0, "train") == (ROUND,)


@pytest.mark.parametrize("statement", ["DELETE FROM releases", "UPDATE releases SET number = 9"])
def test_releases_cannot_be_changed(tmp_path, statement):
    with closing(Journal(tmp_path / "ledger")) as journal:
        journal.append(released(1))
    with closing(sqlite3.connect(tmp_path / "ledger")) as database:  # noqa: SIM117
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            database.execute(statement)


def test_a_ledger_belongs_to_one_plan(tmp_path):
    Journal(tmp_path / "ledger", plan="one").close()
    with pytest.raises(InputError, match="other settings"):
        Journal(tmp_path / "ledger", plan="another")


def test_a_restarted_site_has_its_state_and_refuses_what_it_has_answered():
    journal = Journal()
    states = [State(0, 1, b"old"), State(0, 2, b"counted", 1), State(0, 3, b"pending", 2)]
    journal.append(Entries(released(3).releases, states))
    ledger = Ledger(journal.history([0]))
    assert [ledger.state(0, number) for number in (1, 2, 3)] == [None, b"counted", b"pending"]
    for number in (2, 3):
        with pytest.raises(ProtocolError, match="fresh noise"):
            ledger.check_new(0, "train", number)
    ledger.check_new(0, "train", 4)
