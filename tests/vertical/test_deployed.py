"""A vertical study at sites: who keeps what, what the link can read, and how it carries on."""

import json
import sqlite3
import threading
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.site import Site
from fedsim.dp import Budget
from fedsim.dp.events import ApproximateDP
from fedsim.errors import BudgetExceededError, FedsimError, InputError, ProtocolError
from fedsim.vertical import leading, lenders, sealing
from fedsim.vertical.lenders import BLIND, COUNT, FIT, JOIN, SCORE
from fedsim.vertical.study import load_study
from fedsim.workflows.deployment_rehearsal import staged
from fedsim.workflows.vertical import deploy_vertical, predict_deployed, predict_vertical
from fedsim.workflows.vertical.rehearsal import vertical_cast

STUDY = """
[vertical]
key = "id"
target = "default"
classes = ["no", "yes"]
epsilon = 24
cap = 48
columns = { "*" = { bounds = [-3, 3] } }
tables = { lender = "lender.csv", cards = "cards.csv", savings = "savings.csv" }
"""


def write_tables(folder, count=200, start=0):
    """Cards lacks the lender's first tenth, and savings its last."""
    random = np.random.default_rng(start)
    people = pd.DataFrame(random.normal(size=(count, 3)), columns=["debt", "spend", "saved"])
    people["id"] = [f"c{number}" for number in range(start, start + count)]
    people["default"] = np.where(people.spend - people.saved > 0, "yes", "no")
    people[["id", "debt", "default"]].to_csv(folder / "lender.csv", index=False)
    people[["id", "spend"]][count // 10 :].to_csv(folder / "cards.csv", index=False)
    people[["saved", "id"]][: -count // 10].to_csv(folder / "savings.csv", index=False)
    (folder / "study.toml").write_text(STUDY)
    return folder / "study.toml"


class Died(BaseException):
    pass


class Federation:
    """Sites in this process, and their transport. `after(step)` follows each exchange."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.study = folder, write_tables(folder)
        self.cast = vertical_cast(load_study(self.study), folder)
        self.sites = list(map(Site, self.cast.sites))
        self.wire, self.said, self.after = [], [], lambda step: None
        exchange = sealing.SealedGrid.exchange

        def watched(grid, messages, timeout):
            replies = exchange(grid, messages, timeout)
            self.said += [*messages, *replies]
            self.after(messages[0].metadata.message_type)
            return replies

        monkeypatch.setattr(sealing.SealedGrid, "exchange", watched)

    def deliver(self, envelopes, **_):
        replies = {site: self.sites[site].handle(each) for site, each in envelopes.items()}
        self.wire += [*envelopes.values(), *replies.values()]
        return replies

    def restart(self, site):
        self.sites[site].close()
        self.sites[site] = Site(SiteFolder(self.cast.sites[site].path))

    def train(self, *, resume=False, **changes):
        study = load_study(self.study, {f"vertical.{key}": each for key, each in changes.items()})
        options = {"out": self.folder / "run", "resume": resume, "patience": 0, "transport": self}
        return deploy_vertical(self.cast.coordinator.path, study, **options)

    def predict(self, **options):
        where = self.cast.coordinator.path, self.folder / "run", self.folder / "lender.csv"
        return predict_deployed(*where, patience=0, transport=self, **options)

    def spent(self):
        return [site.budget().spent.epsilon for site in self.cast.sites]


def uses(site):
    """How many people a site has used how often, and how many of its releases drew noise."""
    with closing(sqlite3.connect(site.ledgers()[0])) as db:
        (data,) = db.execute("SELECT data FROM states WHERE number = 1").fetchone()
        (drawn,) = db.execute("SELECT count(*) FROM releases WHERE events != '[]'").fetchone()
    return np.bincount(np.frombuffer(data, lenders._ACCOUNT)["uses"])[1:].tolist(), drawn


@pytest.fixture
def federation(tmp_path, monkeypatch):
    made = Federation(tmp_path, monkeypatch)
    yield made
    for site in made.sites:
        site.close()


def test_each_party_keeps_its_own_part_and_ledger_and_scores_new_people(federation, tmp_path):
    result = federation.train()
    assert [(each.name, each.people, each.columns) for each in result.parties] == [
        ("lender", 200, ("debt",)),
        ("cards", 180, ("spend",)),
        ("savings", 180, ("saved",)),
    ]
    assert [path.name for path in (result.folder / "parts").iterdir()] == ["1-lender.json"]
    for site, column in zip(federation.cast.sites, ("spend", "saved"), strict=True):
        part = json.loads(next(site.runs.glob("*/part.json")).read_text())
        assert list(part["encoder"]["layout"]["columns"]) == [column]
        assert uses(site) == ([180], 2)
    write_tables(tmp_path, 100, start=5000)
    first, truth = federation.predict(), pd.read_csv(tmp_path / "lender.csv")["default"]
    assert first["scores_used"].tolist() == [1] * 10 + [2] * 80 + [1] * 10
    assert (first["prediction"] == truth).mean() > 0.7
    federation.restart(0)
    assert federation.predict().equals(first)
    federation.predict(afresh=True)
    with pytest.raises(BudgetExceededError, match=r"cards gave no answer.* 90 of these 90"):
        federation.predict(afresh=True)
    assert uses(federation.cast.sites[0]) == ([180, 90], 4)
    assert federation.spent() == [16, 16]
    with pytest.raises(InputError, match="fedsim deploy predict"):
        predict_vertical(result.folder, {})
    wire = b"".join(federation.wire)
    contents = [each.content["arrays"] for each in federation.said if each.has_content()]
    secrets = [array.data[-16:] for each in contents for array in each.values()]
    assert len(secrets) > 50
    assert not any(each in wire for each in [*secrets, b"would pass the cap"])


def test_a_sealed_reply_opens_only_for_its_party_and_its_request(federation):
    own, roster = federation.cast.coordinator.signing_key, federation.cast.coordinator.federation
    cards, savings = (sealing.PartyBox(own, key) for key in roster.roster.values())
    at_cards = sealing.PartyBox(federation.cast.sites[0].signing_key(), own.public_key())
    request, again = cards.seal(b"tags"), cards.seal(b"tags")
    reply = at_cards.seal(b"levels", answering=request)
    assert (at_cards.open(request), cards.open(reply, answering=request)) == (b"tags", b"levels")
    for box, sealed, asked in (
        (savings, reply, request),
        (cards, reply, again),
        (cards, request, request),
        (cards, reply[:-1], request),
        (cards, b"", request),
    ):
        with pytest.raises(ProtocolError):
            box.open(sealed, answering=asked)


@pytest.mark.slow
@pytest.mark.parametrize("step", [BLIND, JOIN, COUNT, FIT, SCORE])
def test_a_run_outlives_a_restart_of_every_party_and_draws_nothing_twice(federation, step):
    budget = Budget(24, 1e-5, path=federation.folder / "budget.sqlite")
    faults = [lambda: federation.restart(1), Died]

    def after(done):
        if done == step and faults and (error := faults.pop()()):
            raise error

    federation.after = after
    with pytest.raises(Died):
        federation.train(budget="budget.sqlite")
    federation.restart(0)
    with pytest.raises(InputError, match="other settings"):
        federation.train(resume=True, epsilon=12)
    result = federation.train(resume=True, budget="budget.sqlite")
    assert not faults
    assert [uses(site) for site in federation.cast.sites] == [([180], 2)] * 2
    assert (federation.spent(), budget.spent.epsilon) == ([16, 16], 24)
    assert [party.level_events[0]["count"] for party in result.parties] == [1] * 3
    assert federation.train(resume=True).metrics == result.metrics


def test_a_run_resumes_with_its_own_groups_after_a_partys_table_has_grown(federation, tmp_path):
    def die(step):
        if step == SCORE:
            raise Died

    federation.after = die
    with pytest.raises(Died):
        federation.train()
    federation.after = lambda step: None
    everyone = pd.read_csv(tmp_path / "lender.csv").rename(columns={"debt": "spend"})
    everyone[["id", "spend"]].to_csv(tmp_path / "cards.csv", index=False)
    assert federation.train(resume=True).parties[1].people == 200
    assert [uses(site) for site in federation.cast.sites] == [([180], 2)] * 2
    asked = [m for m in federation.said if m.metadata.message_type == COUNT]
    named = [m.content["arrays"]["tags"].shape for m in asked if "tags" in m.content["arrays"]]
    assert len(named) == 8 and named[:4] == named[4:]


def test_a_label_holders_fit_that_fails_is_not_drawn_again_for_the_same_charge(
    federation, monkeypatch
):
    draws = []

    def fail(*_, **__):
        draws.append(1)
        raise InputError("No class stands out from the noise.")

    monkeypatch.setattr(leading, "make_signal", fail)
    with pytest.raises(InputError, match="No class"):
        federation.train()
    with pytest.raises(InputError, match="Start a new run"):
        federation.train(resume=True)
    assert (len(draws), federation.spent()) == (1, [0, 0])


@pytest.mark.slow
def test_a_site_whose_budget_ran_out_after_it_agreed_gives_no_score_however_often_asked(federation):
    other = ApproximateDP(epsilon=10, delta=0, neighbours="blank")
    budgets = [site.budget() for site in federation.cast.sites]

    def spend(step):
        while step == COUNT and budgets:
            budgets.pop().spend(other, description="Another study", unit="record")

    federation.after = spend
    for attempt in range(3):
        with pytest.raises(ProtocolError, match="past the site's cap"):
            federation.train(resume=attempt > 0)
    assert not any(each.metadata.message_type == SCORE for each in federation.said)


@pytest.mark.slow
def test_a_party_that_keeps_losing_the_join_is_not_joined_for_ever(federation):
    federation.after = lambda step: step == BLIND and federation.restart(0)
    with pytest.raises(FedsimError, match=r"cards gave no answer.* no join"):
        federation.train()
    assert sum(each.metadata.message_type == BLIND for each in federation.said) == 4 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cap": 60}, "past the site's cap"),
        ({"cap": float("inf")}, "without noise"),
        ({"key": "debt"}, "vertical.key is not as when the sites joined"),
        ({"columns.spend.missing": [0]}, "vertical.columns is not as"),
        ({"party_reading.cards.decimal": ","}, "vertical.reading is not as"),
        ({"label_holder": "cards"}, "The label holder is the coordinator"),
        ({"ignore": ["spend"]}, "cards has 0 columns"),
        ({"ignore": ["spent"]}, "No party has a column 'spent'. Did you mean"),
        ({"target": "defalt"}, "lender has no column 'defalt'"),
        ({"reproducible": True}, "unknown key"),
    ],
)
def test_a_study_that_cannot_run_costs_no_site_anything(federation, changes, message):
    with pytest.raises(FedsimError, match=message):
        federation.train(**changes)
    assert federation.spent() == [0, 0]


@pytest.mark.slow
def test_keys_that_do_not_match_cost_nothing_and_the_run_resumes_once_they_do(federation, tmp_path):
    table = pd.read_csv(tmp_path / "cards.csv")
    table.assign(id="0" + table["id"]).to_csv(tmp_path / "cards.csv", index=False)
    with pytest.raises(InputError, match="cards and lender have 0 people in common"):
        federation.train()
    assert federation.spent() == [0, 0]
    table.assign(id=table["id"].str.upper()).to_csv(tmp_path / "cards.csv", index=False)
    assert federation.train(resume=True).parties[1].people == 180


def test_no_word_of_an_error_in_a_sites_rows_leaves_it(federation, monkeypatch, caplog):
    def fail(*_):
        raise InputError("Row 7 holds Zebedee.")

    monkeypatch.setattr(lenders, "fit_part", fail)
    with pytest.raises(FedsimError, match="Its own log has the reason") as raised:
        federation.train()
    assert "Zebedee" not in str(raised.value)
    assert "Zebedee" in caplog.text


def test_a_site_joins_only_if_its_policy_allows_and_is_told_what_it_gives(cli, tmp_path):
    write_tables(tmp_path)
    for name, policy in (("cards", ["--policy", 'computations=["vertical"]']), ("savings", [])):
        words = [name, "--name", name, "--table", f"{name}.csv", "--epsilon", "16", *policy]
        assert cli("site", "init", *words).exit_code == 0
    (tmp_path / "lender.csv").unlink()  # preparing reads no table
    words = ["study.toml", "cards/card.json", "savings/card.json", "--address", "127.0.0.1:9092"]
    assert cli("deploy", "init", *words).exit_code == 0
    file = tmp_path / "federation/federation.json"
    agreed = [str(file), "--fingerprint", CoordinatorFolder(file.parent).federation.fingerprint]
    said = cli("site", "join", "cards", *agreed).output
    assert "Columns: spend" in said
    assert "whether it holds each person whom it asks about" in said
    assert "policy has computations" in cli("site", "join", "savings", *agreed).output


@pytest.mark.slow
def test_real_processes_train_and_predict_through_a_killed_party(cli, tmp_path, monkeypatch):
    study, exchange = write_tables(tmp_path, 3000), sealing.SealedGrid.exchange
    with staged(lambda folder: vertical_cast(load_study(study), folder)) as stage:
        steps, federation, run = [JOIN, FIT, SCORE], stage.cast.coordinator.path, tmp_path / "run"
        starts = []

        def interrupted(grid, messages, timeout):
            if steps and messages[0].metadata.message_type == steps[0]:
                if steps.pop(0) == SCORE:
                    exchange(grid, messages, timeout)
                    raise Died
                stage.processes.stop("site0")
                starts.append(threading.Timer(1, stage.start_site, [0]))
                starts[-1].start()
            return exchange(grid, messages, timeout)

        monkeypatch.setattr(sealing.SealedGrid, "exchange", interrupted)
        with pytest.raises(Died):
            deploy_vertical(federation, study, out=run, patience=120)
        result = deploy_vertical(federation, study, out=run, resume=True, patience=120)
        assert result.metrics["auc"] > 0.9 > 0.6 > result.alone["auc"]
        assert [uses(site) for site in stage.cast.sites] == [([2700], 2)] * 2
        write_tables(tmp_path, 200, start=5000)
        predicted = predict_deployed(federation, run, tmp_path / "lender.csv", patience=120)
        truth = pd.read_csv(tmp_path / "lender.csv")["default"]
        assert (predicted["prediction"] == truth).mean() > 0.8
        table, out = tmp_path / "lender.csv", tmp_path / "predictions.csv"
        assert (
            cli("deploy", "predict", *map(str, (federation, run, table, "--out", out))).exit_code
            == 0
        )
        assert np.allclose(pd.read_csv(out)["probability_yes"], predicted["probability_yes"])


@pytest.mark.slow
def test_the_command_rehearses_a_study_of_two_parties(cli, tmp_path):
    words = [str(write_tables(tmp_path, 2000)), "--set", "vertical.tables.savings=", "--out", "run"]
    said = cli("deploy", "rehearse", *words)
    assert said.exit_code == 0, said.output
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (len(result["parties"]), result["deployed"]) == (2, True)
    assert result["metrics"]["auc"] > 0.7
