import json
import math
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from fedsim import dp
from fedsim.cli.main import main
from fedsim.computations.questions import STATISTICS, Question
from fedsim.errors import BudgetExceededError, InputError
from fedsim.workflows.query import open_sites, query

RANDOM = np.random.default_rng(0)
VISITS = pd.DataFrame(
    {
        "Patient": np.arange(3000) // 3,
        "hospital": np.arange(3000) // 500,
        "age": RANDOM.integers(18, 91, 3000),
        "ward": RANDOM.choice(["a", "b, east"], 3000),
    }
)
TERMS = {"epsilon": 1, "delta": 1e-5}
MULTIPLIER = 3.7306
CAPS = {"max_rows_per_person": 3, "max_sites_per_person": 2}


def sites_with(**terms):
    return open_sites(VISITS, site_column="hospital", reproducible_seed=0, **terms)


@pytest.mark.parametrize(
    ("statistic", "arguments"),
    [
        (dp.count, {"where": {"ward": "a"}}),
        (dp.sum, {"column": "age", "bounds": (0, 100)}),
        (dp.mean, {"column": "age", "by": {"ward": ["a", "b, east"]}}),
        (dp.variance, {"column": "age", "bounds": (0, 100)}),
        (dp.histogram, {"column": "age", "bins": [0, 40, 65, 100]}),
        (dp.quantiles, {"column": "age", "bounds": (0, 100), "q": (0.21, 0.72)}),
    ],
)
def test_sites_give_the_pooled_answer_and_book_what_the_release_states(statistic, arguments):
    terms = {"epsilon": 1e5, "delta": 1e-5, **arguments}
    budget = dp.Budget(1e5, 1e-5)
    with sites_with(noise="shared") as sites:
        across = statistic(sites, budget=budget, **terms)
        ledgers = sites.events()
    pooled = statistic(VISITS, stream=dp.SecretStream.from_seed(0), **terms)
    assert np.asarray(across.value) == pytest.approx(np.asarray(pooled.value), rel=1e-4)
    assert len(ledgers) == 6
    for events in ledgers.values():
        assert 0.9999e5 < dp.epsilon(events, delta=1e-5) <= 1e5
    assert [charge.events for charge in budget.entries()] == [across.events]


@pytest.mark.parametrize(
    ("terms", "factor"),
    [
        ({"noise": "central"}, 1),
        ({"noise": "shared"}, math.sqrt(6 / (4 - 1))),
        ({"noise": "local"}, math.sqrt(6)),
        ({"noise": "central", "person_column": "patient", **CAPS}, 3 * 2),
    ],
)
def test_the_noise_in_the_sum_is_what_the_release_reports(terms, factor):
    with sites_with(**terms) as sites:
        empty = {"where": {"ward": "none"}, "bins": 5000, "bounds": (0, 100), "non_negative": False}
        release = dp.histogram(sites, "age", **empty, **TERMS)
    assert release.scale == pytest.approx(MULTIPLIER * factor, rel=1e-4)
    assert release.value.std() == pytest.approx(release.scale, rel=0.035)
    assert release.unit == ("person" if "person_column" in terms else "record")


@pytest.mark.parametrize(
    ("hints", "neighbours"),
    [(None, "blank"), ({"columns": {"hospital": {"categories": range(6)}}}, "add_remove")],
)
def test_a_sites_ledger_names_the_neighbours_that_the_release_does(hints, neighbours):
    with sites_with(hints=hints) as sites:
        assert dp.count(sites, **TERMS).neighbours == neighbours
        assert {each.neighbours for own in sites.events().values() for each in own} == {neighbours}


def test_a_row_with_only_its_site_adds_nothing_where_the_guarantee_is_for_blanks(tmp_path):
    table = pd.DataFrame({"hospital": ["a", "b"] * 300, "ward": "x", "age": 50.0})
    table.loc[:299, "age"] = None
    table.loc[:99, "ward"] = None
    terms = {"schema": {"age": {"bounds": [0, 100]}}, "epsilon": 20, "delta": 1e-6}
    with open_sites(table, site_column="hospital") as sites:
        found = [dp.describe(sites, "age", **terms)]
    table.to_csv(tmp_path / "visits.csv", index=False)
    schema = dp.Schema.of(terms.pop("schema"))
    question = Question(statistic="describe", columns=["age"], arguments=terms)
    division = {"site_column": "hospital"}
    found.append(query(question, [tmp_path / "visits.csv"], schema=schema, federation=division))
    for each in found:
        assert each.neighbours == "blank"
        assert each.value.loc[0, ["rows", "missing"]].tolist() == pytest.approx([500, 200], abs=15)


def test_a_ledger_holds_nothing_to_check_a_guess_of_an_exact_sum_by(tmp_path):
    with open_sites(VISITS, site_column="hospital", ledger=tmp_path / "ledger") as sites:
        dp.count(sites, **TERMS)
    with closing(sqlite3.connect(tmp_path / "ledger")) as ledger:
        # Every site has 500 rows.
        assert len({*ledger.execute("SELECT receipt FROM releases")}) == 6


def test_sites_take_terms_past_a_scenarios_limits():
    terms = {"person_column": "Patient", "max_sites_per_person": 400, "reproducible_seed": -1}
    with open_sites(VISITS, site_column="hospital", **terms) as sites:
        assert dp.count(sites, **TERMS).scale == pytest.approx(MULTIPLIER * 20 * 6**0.5, rel=1e-3)


def test_a_refused_or_mistaken_query_asks_the_sites_nothing():
    with sites_with() as sites:
        with pytest.raises(BudgetExceededError):
            dp.count(sites, budget=dp.Budget(0.5, 1e-5), **TERMS)
        for message, call in {
            "needs a delta": lambda: dp.count(sites, epsilon=1),
            "Did you mean 'age'": lambda: dp.mean(sites, "agee", **TERMS),
            "List those to report": lambda: dp.count(sites, by="ward", **TERMS),
            "one table": lambda: dp.linear_regression(sites, [1, 2], **TERMS),
        }.items():
            with pytest.raises(InputError, match=message):
                call()
        assert not any(sites.events().values())


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    VISITS.to_csv("visits.csv", index=False)
    dp.Budget(2, 1e-5, path="study.db")

    def ask(words, *more, status=0):
        result = CliRunner().invoke(main, ["query", *words.split(), *more], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.output) if "--json" in words else result.output

    return ask


def values_of(summary):
    return [each["value"] for each in summary["results"]]


@pytest.mark.parametrize("statistic", list(STATISTICS)[: list(STATISTICS).index("describe")])
def test_every_statistic_prints_its_value_error_and_guarantee(statistic, ask):
    extra = {"count": "", "fraction": "--rows 3000"}.get(statistic, "--column AGE")
    output = ask(f"{statistic} visits.csv --epsilon 1 {extra}")
    assert f"{statistic}  ±" in output
    assert "epsilon 1, for adding or removing one record" in output
    assert "Not charged to any budget" in output
    assert "noise alone, not on sampling error" in output


def test_queries_draw_on_a_budget_until_it_refuses(ask):
    words = "count visits.csv --where ward=a --epsilon 1 --budget study.db --analyst ada"
    assert "Left: epsilon 1," in ask(words)
    dp.Budget.open("study.db", analyst="bo").reserve("mine", epsilon=1)
    assert "Nothing was charged" in ask(words, status=2)
    assert "Left: epsilon 0" in ask(words.replace("ada", "bo --reservation mine"))
    first = dp.Budget.open("study.db").entries()[0]
    assert (first.analyst, first.description) == ("ada", "count where ward is a")


def test_groups_filters_and_a_schema(ask, tmp_path):
    (tmp_path / "public.toml").write_text(
        '[columns]\nage = { bounds = [0, 50] }\nward = { categories = ["a", "b, east", "c"] }'
    )
    exact = "visits.csv --epsilon 1e8 --json --schema public.toml"
    counts = ask(f"histogram {exact} --column ward")
    assert values_of(counts) == [*VISITS.ward.value_counts().sort_index(), 0]
    means = ask(f"mean {exact} --column age --by ward --where hospital=0,1")
    truth = VISITS[:1000].age.clip(0, 50).groupby(VISITS.ward).mean()
    assert values_of(means)[:2] == pytest.approx(truth.tolist())
    assert means["results"][2] == {"key": {"ward": "c"}, "value": 25, "error": 50}
    quoted = ask(f"count {exact}", "--where", 'ward="b, east"')
    assert values_of(quoted) == values_of(counts)[1:2]
    assert values_of(ask(f"count {exact}", "--where", 'ward=a\n"b, east"')) == [len(VISITS)]
    bins = ask(f"histogram {exact} --column age --bins 0,40,100")
    assert bins["results"][0]["key"] == {"age": [0, 40]}


def test_output_holds_no_private_cell_and_no_control_character(ask):
    table = VISITS.astype({"age": object}).replace({"ward": {"a": "\x1b[2J"}})
    table.loc[7, ["age", "ward", "hospital"]] = ["Ada Secret", "Ada Secret", None]
    table.to_csv("odd.csv", index=False)
    output = ask("mean odd.csv --column age --by ward --by hospital --epsilon 5 --delta 1e-9")
    assert "Secret" not in output
    assert "'\\x1b[2J'  0 " in output


def test_several_tables_are_sites_with_ledgers_and_people(ask):
    for name, rows in VISITS.groupby(VISITS.hospital % 3):
        rows.to_csv(f"site{name}.csv", index=False)
    people = "--person-column patient --max-rows-per-person 2 --max-sites-per-person 2"
    words = f"count site0.csv site1.csv site2.csv --noise shared {people} --ledger sites.db --json"
    summary = ask(f"{words} --epsilon 1e5")
    assert values_of(summary) == [VISITS.groupby(["hospital", "Patient"]).size().clip(0, 2).sum()]
    assert (summary["unit"], summary["delta"]) == ("person", 1e-9)
    assert summary["notes"][0].startswith("The sites shared the noise")
    ask(f"{words} --epsilon 1")
    with open_sites(["site0.csv", "site1.csv", "site2.csv"], ledger=Path("sites.db")) as sites:
        assert [len(events) for events in sites.events().values()] == [2, 2, 2]


def test_one_table_is_split_by_a_column_or_dealt_out(ask):
    for split, neighbours in (("--site-column hospital", "blank"), ("--sites 4", "add_remove")):
        summary = ask(f"median visits.csv --column age --bounds 0 100 {split} --epsilon 1e5 --json")
        assert values_of(summary) == pytest.approx([VISITS.age.median()], abs=1)
        assert summary["neighbours"] == neighbours


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("meen visits.csv", "Did you mean 'mean'"),
        ("mean visits.csv", "needs a --column"),
        ("mean absent.csv --column age", "absent.csv"),
        ("mean visits.csv --column aeg", "Did you mean 'age'"),
        ("mean visits.csv --column ward", "does not hold numbers"),
        ("mean visits.csv --column age --bounds 5 1", "low < high"),
        ("mean visits.csv --column age --bins 4", "mean takes no --bins"),
        ("count visits.csv --column age", "count takes no --column"),
        ("fraction visits.csv", "needs --rows"),
        ("count visits.csv --where ward", "COLUMN=VALUE"),
        ("count visits.csv --by ward", "give a delta"),
        ("count visits.csv --by ward=a --by age", "every --by column"),
        ("count visits.csv --delta nan", "delta must be"),
        ("count visits.csv --noise shared", "--noise is for sites"),
        ("count visits.csv --max-rows-per-person 2", "needs --person-column"),
        ("quantiles visits.csv --column age --q half", "--q takes numbers"),
    ],
)
def test_a_mistake_exits_2_and_costs_nothing(words, message, ask):
    assert message in ask(f"{words} --epsilon 1 --budget study.db", status=2)
    assert not dp.Budget.open("study.db").entries()


def test_people_at_sites_are_told_apart_by_identifiers_of_any_form(tmp_path):
    names = [10**18 + number for number in range(95)] + [f"A{number}" for number in range(5)]
    pd.DataFrame({"Person": names, "age": 40}).to_csv(tmp_path / "people.csv", index=False)
    with open_sites(tmp_path / "people.csv", sites=3, person_column="person") as sites:
        assert dp.count(sites, epsilon=1e4, delta=1e-6).value == 100


def test_a_person_counts_under_any_spelling_and_at_no_more_sites_than_the_cap(ask):
    rows = [("P1", "x"), ("p1", "y"), (" P1", "y"), ("P1", "z"), ("P2", "x"), ("P3", "y")]
    table = pd.DataFrame([*rows, ("P4", "z")], columns=["patient", "site"])
    table.to_csv("few.csv", index=False)
    words = "count few.csv --person-column patient --max-rows-per-person 9 --epsilon 1e6 --json"
    assert values_of(ask(words)) == [7]
    assert values_of(ask(f"{words} --site-column site")) == [5]
    assert values_of(ask(f"{words} --site-column site --max-sites-per-person 2")) == [6]
    with open_sites(table, sites=2, person_column="patient") as sites:
        assert dp.count(sites, epsilon=1e6, delta=1e-6).value == 4


def test_a_site_that_one_row_names_does_not_show(ask):
    VISITS.assign(hospital=["Ann's home", *VISITS.hospital[1:]]).to_csv("own.csv", index=False)
    words = "--site-column hospital --epsilon 1 --json"
    usual, own = (ask(f"count {name} {words}") for name in ("visits.csv", "own.csv"))
    for summary in (usual, own):
        del summary["results"][0]["value"]
    assert usual == own


def test_sites_that_were_declared_keep_the_guarantee_for_adding_a_row(ask, tmp_path):
    dp.Budget(1e7, 1e-5, path="strict.db", neighbours="add_remove")
    (tmp_path / "sites.toml").write_text("[columns]\nhospital = { categories = [0, 1, 2, 9] }")
    words = "count visits.csv --site-column hospital --epsilon 1e6 --budget strict.db"
    ask(words, status=2)
    summary = ask(f"{words} --schema sites.toml --json")
    assert (values_of(summary), summary["neighbours"]) == ([len(VISITS)], "add_remove")


def test_cells_are_read_by_the_reading_options_and_keys_keep_their_spelling(ask, tmp_path):
    rows = "007;1,250;01/02/1970\n7;2,250;03/02/1970\n" * 50
    (tmp_path / "ru.csv").write_bytes(f"код;доза;день\n{rows}".encode("cp1251"))
    words = "ru.csv --encoding cp1251 --decimal , --day-first --epsilon 1e8 --json"
    doses = ask(f"mean {words} --column доза --bounds 0 9 --by код --delta 1e-9")
    assert [each["key"]["код"] for each in doses["results"]] == ["007", "7"]
    assert values_of(doses) == pytest.approx([1.25, 2.25], abs=1e-3)
    days = ask(f"mean {words} --column день --bounds 0 99 --where день=1970-02-03")
    assert values_of(days) == pytest.approx([33], abs=1e-3)


@pytest.mark.parametrize("ledger", ["visits.csv", "study.db"])
def test_a_ledger_is_never_an_input_or_the_budget(ledger, ask):
    words = f"count visits.csv --sites 2 --epsilon 1 --budget study.db --ledger {ledger}"
    assert "also an input" in ask(words, status=2)
