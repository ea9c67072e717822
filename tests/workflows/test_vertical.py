"""Vertical federation from tables to predictions: what it gains, what travels, what it refuses."""

import copy
import json
import math
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message, RecordDict

from fedsim.clients.messages import ARRAYS, pack, unpack
from fedsim.data.settings import DataSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import hold_out_persons, keys_of
from fedsim.dp import Budget
from fedsim.engines.local import LocalGrid
from fedsim.errors import BudgetExceededError, InputError
from fedsim.federation.metrics import scores
from fedsim.vertical.lenders import BLIND, COUNT, FIT, HEADER, JOIN, SCORE, Lenders
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.tables import party_files, read_parties
from fedsim.workflows import vertical

# The plain join gives the same model sooner. Tests of the join itself ask for the private one.
train_vertical = partial(vertical.train_vertical, join="plain")
predict_vertical = partial(vertical.predict_vertical, join="plain")


def banks(count=3000, start=0):
    random = np.random.default_rng(start)
    people = pd.DataFrame(random.normal(size=(count, 4)), columns=["age", "debt", "spend", "saved"])
    people["plan"] = random.choice(["basic", "gold"], count)
    people["id"] = [f"c{number}" for number in range(start, start + count)]
    risk = people.age + people.debt + 1.5 * people.spend - people.saved + (people.plan == "gold")
    people["default"] = np.where(risk + random.logistic(size=count) > 1.5, "yes", "no")
    people["loss"] = 5000 + 1000 * (risk + random.normal(size=count))
    return {
        "lender": people[["id", "age", "debt", "default", "loss"]],
        "cards": people[["age", "spend", "id"]].sample(frac=1, random_state=1),
        "savings": people[["id", "saved", "plan"]].iloc[::-1],
    }


def train(tables, out, **settings):
    usual = {"key": "id", "target": "default", "ignore": ["loss"], "reproducible": True}
    return train_vertical(tables, out=out, **usual | {"epsilon": 9} | settings)  # 3 a party


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(banks(), tmp_path_factory.mktemp("vertical"))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "run")


@pytest.fixture
def wire(monkeypatch):
    """Every (type, site, request's arrays, reply's arrays) that passes between parties."""
    seen, exchange = [], LocalGrid.exchange

    def arrays(message):
        return {name: unpack(each).tolist() for name, each in message.content[ARRAYS].items()}

    def watched(self, messages, timeout):
        replies = exchange(self, messages, timeout)
        for asked, reply in zip(messages, replies, strict=True):
            address = asked.metadata
            seen.append((address.message_type, address.dst_node_id, arrays(asked), arrays(reply)))
        return replies

    monkeypatch.setattr(LocalGrid, "exchange", watched)
    return seen


def test_the_vertical_model_beats_the_label_holder_alone_at_epsilon_three(tmp_path):
    result = train_vertical(
        banks(12_000), key="id", target="default", ignore=["loss"], out=tmp_path, reproducible=True
    )
    assert (result.epsilon_at_all_parties, result.terms.epsilon) == (3, 1)
    assert result.metrics["auc"] > result.alone["auc"] + 0.015


def test_each_party_books_its_share_of_epsilon(trained):
    assert trained.terms.epsilon == 3
    assert trained.metrics["auc"] > trained.alone["auc"] + 0.05
    assert trained.epsilon_at_all_parties == 9
    for party in trained.parties:
        assert party.fit_events == [each.to_dict() for each in trained.terms.fit_events()]
        assert party.level_events == [
            {"mechanism": "pure_dp", "epsilon": 3, "count": 1, "neighbours": "replace"}
        ]


def test_it_beats_the_label_holder_on_real_credit_data(real_data, tmp_path):
    table = pd.read_csv(next((real_data / "credit-default").glob("*.csv")))
    held = ([*range(6), 24], [0, *range(6, 12)], [0, *range(12, 24)])
    tables = [table.iloc[:, columns] for columns in held]
    result = train(tables, tmp_path, key="ID", target=table.columns[24], ignore=[])
    assert result.metrics["auc"] > result.alone["auc"] + 0.07


def test_regression_gains_too_and_predicts_in_the_targets_units(tmp_path):
    result = train(banks(), tmp_path, target="loss", ignore=["default"])
    assert result.metrics["r2"] > result.alone["r2"] + 0.15
    new = banks(300, start=5000)
    errors = predict_vertical(tmp_path, new)["prediction"] - new["lender"]["loss"]
    assert errors.abs().mean() < 1600


def test_a_label_holder_with_no_features_and_gaps_in_everything_still_learns(tmp_path):
    tables = banks()
    tables["lender"] = tables["lender"][["id", "default"]].copy()
    tables["lender"].loc[::7, "default"] = None
    tables["cards"] = tables["cards"].iloc[:2000]
    result = train(tables, tmp_path, ignore=[])
    assert [party.people for party in result.parties] == [3000, 2000, 3000]
    assert result.alone["auc"] == 0.5
    assert result.metrics["auc"] > 0.7
    new = banks(20, start=5000)
    predicted = predict_vertical(tmp_path, new | {"cards": new["cards"].iloc[:5]})
    assert predicted["scores_used"].value_counts().to_dict() == {1: 15, 2: 5}


def overlapping():
    """Each party lacks people whom the others hold, and one spells its keys otherwise."""
    tables = {name: table.sort_index() for name, table in banks(400).items()}
    cards = tables["cards"][100:].assign(id=lambda table: " " + table["id"].str.upper())
    return {"lender": tables["lender"][:300], "cards": cards, "savings": tables["savings"][50:350]}


def test_the_private_join_gives_the_same_model_and_predictions_as_the_plain_one(tmp_path):
    plain, hidden = (train(overlapping(), tmp_path / j, join=j) for j in ("plain", "private"))
    assert [party.people for party in hidden.parties] == [300, 200, 250]
    assert all(plain.part_path(s).read_text() == hidden.part_path(s).read_text() for s in range(3))
    new = banks(30, start=5000)
    new["cards"] = new["cards"][:10]
    predicted = vertical.predict_vertical(hidden.folder, new)
    assert predicted.equals(predict_vertical(plain.folder, new))
    assert set(predicted["id"][predicted["scores_used"] == 2]) == set(new["cards"]["id"])


def test_by_default_no_message_names_a_person_and_none_recurs_in_the_next_join(wire, tmp_path):
    tables, options = overlapping(), {"key": "id", "target": "default", "reproducible": True}
    result = vertical.train_vertical(tables, epsilon=9, out=tmp_path, **options)
    trained = len(wire)
    vertical.predict_vertical(tmp_path, tables, skip_spent=True)
    assert "The join shows who is shared, and nobody else" in result.report.read_text()

    def words(messages):
        found = set()
        for arrays in (arrays for each in messages for arrays in each[2:]):
            found |= {*arrays.get("tags", ()), *arrays.get("signal", ())}
            found |= set(np.array(arrays.get("points", ()), np.uint8).view(np.uint64).tolist())
        return found

    first, second = words(wire[:trained]), words(wire[trained:])
    assert len(second) == 300 + 2 * 2 * 4 * 300  # tags, and points there and back
    assert not first & second
    assert not (first | second) & set(keys_of(banks(400)["lender"]["id"]).tolist())
    # In the clear, the signals of people whom a party lacks would be three values.
    signal = next(each[2]["signal"] for each in wire if each[0] == FIT)
    assert len(set(signal)) == len(signal) > 100


def test_only_tags_and_levels_travel_and_each_person_is_used_once(wire, tmp_path):
    train(overlapping(), tmp_path, join="private")
    for site in (1, 2):
        steps = {each[0]: each[2:] for each in wire if each[1] == site}
        assert {
            step: (set(asked) - {"join"}, set(said)) for step, (asked, said) in steps.items()
        } == {
            HEADER: (set(), {"names"}),
            BLIND: (set(), {"points"}),
            JOIN: ({"points"}, set()),
            COUNT: ({"tags"}, {"shared"}),
            FIT: ({"tags", "signal"}, set()),
            SCORE: ({"tags", "wishes"}, {"levels"}),
        }
        assert set(steps[SCORE][1]["levels"]) == {-1, 0, 1, 2}
        used = steps[FIT][0]["tags"] + steps[SCORE][0]["tags"]
        assert len(used) == len(set(used)) == 300
    first, second = (each[2] | {"join": ""} for each in wire if each[0] == FIT)
    assert first == second  # one release, however many parties hear it


def test_a_table_sorted_by_its_target_shows_only_three_levels_in_the_order_of_tags(wire, tmp_path):
    tables = banks(600)
    train(tables | {"lender": tables["lender"].sort_values("default")}, tmp_path)
    assert len(wire) == 10
    assert all(asked["tags"] == sorted(asked["tags"]) for _, _, asked, _ in wire[2:])
    assert set(np.array(wire[6][2]["signal"], np.uint64).view(float)) == {-1, 0, 1}


def test_scores_carry_the_booked_noise_and_depend_on_one_persons_row(trained, wire, tmp_path):
    def levels(name, spend):
        new = banks(6000, start=5000)
        new["cards"] = new["cards"].assign(age=0.0, spend=spend)
        predict_vertical(shutil.copytree(trained.folder, tmp_path / name), new)
        return np.array(wire[-2][3]["levels"])

    high, low = levels("high", 3.0), levels("low", -3.0)
    assert math.log(np.mean(high == 2) / np.mean(low == 2)) == pytest.approx(3, abs=0.15)
    assert np.sum(levels("neighbour", np.r_[-1e9, np.full(5999, 3.0)]) != high) == 1


def test_private_runs_draw_new_noise(wire, tmp_path):
    results = [train(banks(600), tmp_path / name, reproducible=False) for name in "ab"]
    signals = [each[2]["signal"] for each in wire if each[:2] == (FIT, 1)]
    assert signals[0] != signals[1]
    assert results[0].part_path(1).read_text() != results[1].part_path(1).read_text()
    page = results[0].report.read_text()
    assert "The join is not private" in page
    assert "epsilon 9 at delta 1e-05" in page
    assert "epsilon 9 per person, 3 at each of 3 parties, with a plain join" in str(results[0])


def test_a_score_is_repeated_for_nothing_and_a_new_one_is_refused_past_the_cap(run):
    new = banks(200, start=5000)
    first = predict_vertical(run, new)
    assert first["id"].tolist() == new["lender"]["id"].tolist()
    changed = new | {"cards": new["cards"].assign(spend=9.0)}
    assert predict_vertical(run, changed).equals(first)
    with pytest.raises(BudgetExceededError, match="200 of these 200 people would pass the cap"):
        predict_vertical(run, changed, afresh=True)
    assert predict_vertical(run, changed, afresh=True, skip_spent=True).equals(first)


def test_the_saved_model_repeats_the_held_out_scores_and_gains_on_new_people(trained, run):
    def scored(tables):
        chances = predict_vertical(run, tables)[["probability_no", "probability_yes"]].to_numpy()
        return scores(chances, (tables["lender"]["default"] == "yes").to_numpy(int))

    known = banks()
    test = hold_out_persons(keys_of(known["lender"]["id"]), fraction=0.2, shuffle=Shuffle(seed=0))
    assert scored(known | {"lender": known["lender"][test]}) == pytest.approx(trained.metrics)
    assert scored(banks(2000, start=5000))["auc"] > trained.alone["auc"] + 0.05


def test_people_in_the_fit_have_spent_their_budget(run):
    with pytest.raises(BudgetExceededError, match="used in the fit"):
        predict_vertical(run, banks())
    used = predict_vertical(run, banks(), skip_spent=True)["scores_used"]
    assert (used == 0).mean() == pytest.approx(0.8 * 0.65, abs=0.03)


def test_a_higher_cap_buys_exactly_that_many_scores(tmp_path):
    declared = {"columns": {"*": {"bounds": (-3, 3)}}, "classes": ["no", "yes"]}
    train(banks(600), tmp_path, epsilon=0.3, cap=0.9, **declared)
    new = banks(50, start=5000)
    answers = [predict_vertical(tmp_path, new, afresh=True) for _ in range(3)]
    assert not answers[0].equals(answers[1])
    with pytest.raises(BudgetExceededError):
        predict_vertical(tmp_path, new, afresh=True)


def test_neither_editing_the_cap_nor_removing_the_ledger_resets_it(run):
    record = json.loads((run / "result.json").read_text())
    record["terms"]["cap"] = 100
    (run / "result.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="other settings"):
        predict_vertical(run, banks(20))
    (run / "ledger.sqlite").unlink()
    with pytest.raises(InputError, match="without its ledger"):
        predict_vertical(run, banks(20))


def test_a_ledger_that_has_lost_scores_does_not_reset_the_cap(run, lose):
    ledger = run / "ledger.sqlite"
    older = ledger.read_bytes()
    predict_vertical(run, banks(20), skip_spent=True)
    lose(ledger, older)
    with pytest.raises(InputError, match=r"latest copy|without its ledger"):
        predict_vertical(run, banks(20), skip_spent=True)


def test_a_party_refuses_requests_that_would_use_a_person_twice():
    data = DataSettings(target="default")
    parties = read_parties(party_files(banks(200)), data, key="id", label_holder=None)[0]
    terms, keys = PartyTerms(epsilon=3, delta=1e-5, cap=6), np.sort(parties["cards"].keys)
    lenders = Lenders(parties={1: parties["cards"], 2: parties["savings"]}, parts={}, terms=terms)
    grid, numbers = LocalGrid(copy.deepcopy(lenders.only([1]))), iter(range(1, 99))

    def ask(purpose, keys, number=None, afresh=False, **changes):
        arrays = {"tags": keys, "signal": keys * 0, "wishes": np.array([afresh, False])}
        arrays |= {"join": np.zeros(0, np.uint8)} | changes
        content, number = RecordDict({ARRAYS: pack(arrays)}), number or next(numbers)
        [reply] = grid.send_and_receive([Message(content, 1, purpose, group_id=str(number))])
        if reply.has_error():
            return reply.error.reason
        return [unpack(each).tolist() for each in reply.content[ARRAYS].values()]

    assert "no join" in ask(COUNT, keys)  # so a label holder cannot choose the plain join
    assert "no join" in ask(JOIN, keys)
    earlier, later = (np.array(ask(BLIND, keys)[0], np.uint8) for _ in range(2))
    assert "no join" in ask(JOIN, keys, points=earlier, join=earlier[:32])
    assert ask(JOIN, keys, points=later, join=later[:32]) == []
    assert "no join" in ask(COUNT, keys, join=earlier[:32])
    assert ask(COUNT, keys, join=later[:32]) == [[0]]
    grid = LocalGrid(replace(lenders.only([1]), join="plain"))
    assert "no fitted part" in ask(SCORE, keys)
    assert "each once" in ask(FIT, keys[[0, 0, 1]])
    assert "wrong type or length" in ask(FIT, keys, signal=keys[:3])
    assert "holds none" in ask(FIT, keys + 1)
    wild = np.r_[np.nan, np.inf, np.zeros(98)].view(np.uint64)
    assert ask(FIT, keys[:100], 50, signal=wild) == ask(FIT, keys[100:], 50) == []
    assert "only once" in ask(FIT, keys[100:])
    assert "each once" in ask(SCORE, keys[[150, 150]])
    assert ask(SCORE, keys + 1) == [[-1] * 200]
    first = ask(SCORE, keys[99:], 60, afresh=True)
    assert set(first[0]) == {0, 1, 2}
    assert ask(SCORE, keys[99:], 60, afresh=True) == first  # a repeat draws nothing
    assert "never answers again" in ask(SCORE, keys[:5], 60)
    assert "1 of these 101 people would pass the cap" in ask(SCORE, keys[99:], 61, afresh=True)
    assert "only joins" in ask("train", keys)


def altered(name, **columns):
    return lambda tables: tables | {name: tables[name].assign(**columns)}


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (altered("cards", id=["a", "A ", *range(198)]), {}, "cards: 1 rows repeat .* row 2"),
        (altered("cards", id=[*range(199), None]), {}, "cards: 1 rows have no 'id'.* row 200"),
        (altered("savings", id=range(200)), {}, "savings and lender have 0 people in common"),
        (altered("cards", default="no"), {}, "lender and cards each have 'default'"),
        (altered("lender", default=None), {}, "has no row with a value"),
        (altered("lender", default="no"), {}, "nothing to learn"),
        (altered("lender", default=list("abcd") * 50), {}, "has 4 classes"),
        (lambda tables: [tables["lender"]], {}, "two or more parties"),
        (dict, {"key": "idd"}, "lender has no column 'idd'. Did you mean 'id'"),
        (dict, {"target": "defalt"}, "No party has the target 'defalt'. Did you mean"),
        (dict, {"label_holder": "cards"}, "cards has no column 'default'"),
        (dict, {"label_holder": "bank"}, "no party 'bank'"),
        (dict, {"ignore": ["los"]}, "No party has a column 'los'"),
        (dict, {"ignore": ["saved", "plan"]}, "savings has 0 columns"),
        (altered("lender", default="2024-01-01"), {}, "holds dates"),
        (altered("cards", spend=["1/2/2024", "3/4/2024"] * 100), {}, "cards: .*spend"),
        (dict, {"classes": ["no", "maybe"]}, "not among its classes"),
        (dict, {"epsilon": 0.1}, "too few people to find the target's classes"),
        (dict, {"epsilon": math.nan}, "epsilon"),
        (dict, {"epsilon": 0}, "epsilon"),
        (dict, {"join": "psi"}, "join must be"),
        (dict, {"cap": 2}, "cap must be at least epsilon"),
        (dict, {"test_fraction": 1}, "test_fraction"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(tmp_path, change, settings, message):
    with pytest.raises(InputError, match=message):
        train(change(banks(200)), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_party_with_nothing_but_identifiers_is_refused_before_anything_is_spent(tmp_path):
    tables = altered("savings", plan=[f"n{number}x" for number in range(3000)])(banks())
    with pytest.raises(InputError, match="savings: No column has values that recur"):
        train(tables, tmp_path / "run", ignore=["saved"])
    assert not (tmp_path / "run").exists()


def test_prediction_names_what_is_missing(run):
    new = banks(20, start=5000)
    with pytest.raises(InputError, match="cards has no column 'spend'"):
        predict_vertical(run, new | {"cards": new["cards"].drop(columns="spend")})
    with pytest.raises(InputError, match="lender, cards, savings"):
        predict_vertical(run, list(new.values())[:2])
    with pytest.raises(InputError, match="Name a vertical run"):
        predict_vertical(run / "parts", new)


def test_the_command_trains_and_predicts_from_files(cli, tmp_path):
    for prefix, tables in (("", banks(600)), ("new-", banks(30, start=5000))):
        for name, table in tables.items():
            table.to_csv(f"{prefix}{name}.csv", index=False)
    options = ["--key", "id", "--target", "default", "--ignore", "loss", "--epsilon", "inf"]
    tables = ["cards.csv", "<b>/../bank=lender.csv", "savings.csv"]
    said = cli("vertical", "train", *tables, *options, "--out", "run").output
    assert "Not private" in said
    assert "The join shows who is shared, and nobody else" in said
    assert "<b>" not in (tmp_path / "run/report.html").read_text()
    parts = sorted(path.name for path in (tmp_path / "run/parts").iterdir())
    assert parts == ["1-cards.json", "2--b-bank.json", "3-savings.json"]
    new = ["new-cards.csv", "new-lender.csv", "new-savings.csv"]
    assert cli("vertical", "predict", "run", *new, "--out", new[0]).exit_code == 2
    assert cli("vertical", "predict", "run", *new, "--out", "out.csv").exit_code == 0
    predicted = pd.read_csv("out.csv")
    assert predicted["id"].tolist() == [f"c{number}" for number in range(5000, 5030)]
    assert (predicted["scores_used"] == 2).all()


def private(tmp_path, **settings):
    return train(banks(600), tmp_path / "run", reproducible=False, **settings)


def test_training_and_each_new_score_are_charged_for_replacing_a_person(tmp_path):
    budget = Budget(25, 1e-5)
    run = private(tmp_path, cap=27, budget=budget).folder
    assert (budget.spent.epsilon, budget.spent.delta) == (9, 1e-5)
    new = banks(20, start=5000)
    spent = []
    for tables, afresh in (
        (new, False),
        (new, False),
        (new, True),
        (new | {"cards": banks(20, start=9000)["cards"]}, True),
    ):
        predict_vertical(run, tables, afresh=afresh, budget=budget)
        spent.append(budget.spent.epsilon)
    assert spent == [15, 15, 21, 24]
    assert {(each.unit, each.neighbours) for each in budget.entries()} == {("person", "replace")}


def test_a_budget_for_blanks_is_charged_the_same(tmp_path):
    budget = Budget(15, 1e-5, neighbours="blank")
    run = private(tmp_path, budget=budget).folder
    assert budget.spent.epsilon == 9
    predict_vertical(run, banks(20, start=5000), budget=budget)
    assert budget.spent.epsilon == 15


@pytest.mark.parametrize(
    ("terms", "settings", "message"),
    [
        ({"epsilon": 8}, {}, "needs epsilon 9"),
        ({"neighbours": "add_remove"}, {}, "adding or removing"),
        ({"unit": "record"}, {}, "protects one record"),
        ({}, {"epsilon": math.inf}, "no noise"),
        ({}, {"reproducible": True}, "reproducible"),
        ({}, {"target": "defalt"}, "No party has the target"),
        ({}, {"positive": "yess"}, "no class 'yess'"),
    ],
)
def test_refused_training_charges_nothing_and_leaves_no_folder(tmp_path, terms, settings, message):
    budget = Budget(**{"epsilon": 20, "delta": 1e-5} | terms)
    with pytest.raises((InputError, BudgetExceededError), match=message):
        train(banks(200), tmp_path / "run", budget=budget, **{"reproducible": False} | settings)
    assert budget.entries() == []
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_taken_is_refused_before_the_charge(run):
    budget = Budget(20, 1e-5)
    with pytest.raises(InputError, match="not empty"):
        train(banks(200), run, reproducible=False, budget=budget)
    assert budget.entries() == []


def test_a_refusal_by_one_party_or_by_the_budget_costs_nobody_anything(tmp_path):
    run, new, budget = private(tmp_path).folder, banks(20, start=5000), Budget(5)
    without_savings = new | {"savings": banks(20, start=9000)["savings"]}
    with pytest.raises(BudgetExceededError, match="needs epsilon 6"):
        predict_vertical(run, new, budget=budget)
    predict_vertical(run, without_savings, afresh=True)
    with pytest.raises(BudgetExceededError, match="cards gave no answer"):
        predict_vertical(run, new, afresh=True, budget=budget)
    assert budget.entries() == []
    without_cards = new | {"cards": banks(20, start=9000)["cards"]}
    assert (predict_vertical(run, without_cards, afresh=True)["scores_used"] == 1).all()


def write_files(tables):
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    return [f"{name}.csv" for name in tables]


def test_an_output_that_cannot_be_written_or_would_do_harm_is_refused_before_the_charge(
    cli, tmp_path
):
    private(tmp_path)
    budget = Budget(6, path=tmp_path / "budget.csv")
    (tmp_path / "folder.csv").mkdir()
    words = ["vertical", "predict", "run", *write_files(banks(20, start=5000))]
    words += ["--afresh", "--budget", "budget.csv", "--out"]
    harmful = ["cards.csv", "budget.csv", "run/result.json", "run/ledger.sqlite", "run/parts/1.csv"]
    for out in ("p.xlsx", "folder.csv", "cards.csv/p.csv", *harmful):
        assert cli(*words, out).exit_code == 2
    assert cli(*words, "run/predictions.csv").exit_code == 0  # so the cap is whole as well
    assert budget.spent.epsilon == 6


def test_each_file_is_read_by_its_own_options_and_the_model_keeps_none(cli):
    def write_cards(table):
        table = table.rename(columns={"spend": "траты"}).round(3)
        table.to_csv("cards.csv", index=False)
        table.to_csv("russian.csv", index=False, sep=";", decimal=",", encoding="cp1251")

    russian = ["lender.csv", "cards=russian.csv", "savings.csv"]
    russian += ["--read", "cards.encoding=cp1251", "--read", "cards.decimal=,"]
    write_files(tables := banks(600))
    write_cards(tables["cards"])
    options = ["--key", "id", "--target", "default", "--epsilon", "inf", "--out", "run"]
    options += ["--join", "plain"]
    assert cli("vertical", "train", *russian, *options).exit_code == 0
    plain = write_files(new := banks(50, start=5000))
    write_cards(new["cards"])
    for out, words in (("a.csv", plain), ("b.csv", [*russian, "--decimal", "."])):
        assert cli("vertical", "predict", "run", *words, "--afresh", "--out", out).exit_code == 0
    assert pd.read_csv("a.csv").equals(pd.read_csv("b.csv"))
    for read, message in (("card.decimal=,", "no party 'card'"), ("cards", "write it as")):
        said = cli("vertical", "predict", "run", *plain, "--read", read, "--out", "c.csv")
        assert message in said.output


def test_the_split_is_secret_unless_the_run_is_reproducible(wire, tmp_path):
    for name, reproducible in zip("abcd", (True, True, False, False), strict=True):
        train(banks(600), tmp_path / name, reproducible=reproducible)
    a, b, c, d = (each[2]["tags"] for each in wire if each[:2] == (FIT, 1))
    assert a == b
    assert c != a != d != c


def layouts(result):
    parts = (result.part_path(site).read_text() for site in range(len(result.parties)))
    return [json.loads(part)["encoder"]["layout"] for part in parts]


def test_one_persons_cells_set_no_class_kind_or_category(tmp_path):
    tables = banks(1000)
    tables["cards"] = tables["cards"].assign(sparse=None)
    usual = train(tables, tmp_path / "usual")
    for table, column in (("lender", "default"), ("cards", "sparse"), ("savings", "plan")):
        tables[table] = tables[table].copy()
        tables[table].loc[3, column] = "Zebedee"
    result = train(tables, tmp_path / "run")
    assert layouts(result) == layouts(usual)
    assert not any(b"Zebedee" in each.read_bytes() for each in result.folder.rglob("*.*"))
    assert "lender: 1 rows have no 'default' to learn from, and count as blank." in result.notes
    assert '"gold"' in result.part_path(2).read_text()


def test_an_ambiguous_column_stops_a_party_before_anything_is_fitted(tmp_path):
    tables = banks(600)
    cells = [*["word"] * 4, "1,234", "1,5", "1.234", "2.345"]
    tables["cards"] = tables["cards"].assign(sparse=[*cells, *[None] * 592])
    with pytest.raises(InputError, match=r"cards.*'sparse'.*--decimal"):
        train(tables, tmp_path)
    assert not list(tmp_path.rglob("ledger*"))


def test_a_small_table_with_few_positives_trains_with_no_setting(tmp_path):
    tables = banks(800)
    lender = tables["lender"]
    tables["lender"] = lender.assign(default=(lender.pop("loss").rank() > 750).astype(int))
    result = train_vertical(tables, key="id", target="default", out=tmp_path, reproducible=True)
    assert layouts(result)[0]["classes"] == ["0", "1"]
    assert result.metrics["auc"] > 0.65


def test_keys_match_whatever_their_case_and_padding(trained, tmp_path):
    tables = banks()
    tables["cards"] = tables["cards"].assign(id=" " + tables["cards"]["id"].str.upper())
    assert train(tables, tmp_path).metrics == trained.metrics


def test_the_default_delta_does_not_follow_the_count_of_rows(tmp_path):
    assert train(banks(12_000), tmp_path).terms.delta == 1e-5 / 3


@pytest.mark.slow
def test_ray_workers_give_the_same_model_and_keep_the_same_ledger(trained, tmp_path):
    assert train(banks(), tmp_path, engine="ray", join="private").metrics == pytest.approx(
        trained.metrics
    )
    with pytest.raises(BudgetExceededError):
        predict_vertical(tmp_path, banks(), engine="ray")
