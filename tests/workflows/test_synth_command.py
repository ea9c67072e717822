import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from fedsim.cli.main import main
from fedsim.data import site_tables
from fedsim.dp.budget import Budget
from fedsim.scenarios.studies._patients import patients

REAL = patients(4000, seed=0)[["age", "sex", "bmi", "readmitted"]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    REAL.assign(ward=["=north", "=south"] * 2000).to_csv("real.csv", index=False)
    Path("schema.toml").write_text("[columns]\nAge = { bounds = [30, 70] }\n")


def synth(line):
    return CliRunner().invoke(main, ["synth", *shlex.split(line)])


def test_a_table_becomes_a_synthetic_one_that_can_be_drawn_again():
    result = synth("real.csv --epsilon 5 --schema schema.toml --rows 500 --out a.csv --save g")
    assert result.exit_code == 0, result.output
    assert "Privacy: epsilon 5, delta 1e-09" in result.stdout
    assert "Choosing and measuring marginals" in result.stderr
    rows = pd.read_csv("a.csv")
    assert list(rows) == [*REAL, "ward"]
    assert len(rows) == 500
    assert rows.age.dtype == "int64"
    assert rows.age.between(30, 70).all()
    assert rows.bmi.hasnans
    assert set(rows.ward) == {"'=north", "'=south"}  # not formulas
    assert synth("--from g --rows 7 --out b.parquet").exit_code == 0
    assert pd.read_parquet("b.parquet").shape == (7, 5)


def test_a_report_is_scored_on_rows_kept_out_of_the_fit():
    line = "real.csv --epsilon inf --method mst --ignore ward --target sex --out a.csv"
    result = synth(f"{line} --report page.html")
    assert "NOT PRIVATE" in result.stdout
    figures = json.loads(Path("page.json").read_text())
    assert figures["real_rows"] + figures["holdout_rows"] == 4000
    assert 700 < figures["holdout_rows"] < 900
    assert figures["utility"]["target"] == "sex"
    assert "Do not publish" in Path("page.html").read_text()


def test_several_files_or_a_site_column_are_federated():
    for number in range(3):
        REAL[number::3].to_csv(f"{number}.csv", index=False)
    options = "--epsilon 9 --method mst --out a.csv"
    result = synth(f"0.csv 1.csv 2.csv --noise shared --holdout real.csv --report p.html {options}")
    assert "any site, with shared noise" in result.stdout
    assert "any site, with local noise" in synth(f"real.csv --site-column ward {options}").stdout
    assert list(pd.read_csv("a.csv")) == list(REAL)


def test_a_fit_draws_on_its_share_of_an_allocated_budget():
    shares = Budget(10, 1e-6, path="study.db", analyst="ann").allocate({"copy": 1, "rest": 1})
    options = "--budget study.db --reservation copy --analyst ann"
    result = synth(f"real.csv --epsilon 4 --method independent --out a.csv {options}")
    assert result.exit_code == 0, result.output
    assert [round(each.remaining.epsilon, 2) for each in shares.values()] == [1, 5]


def test_a_note_that_quotes_a_real_cell_says_that_it_is_not_private():
    Path("stray.csv").write_text("age\n" + "40\n41\n" * 500 + "ask Ann Lee\n")
    result = synth("stray.csv --epsilon 5 --method independent --out a.csv")
    (note,) = (line for line in result.output.splitlines() if "Ann Lee" in line)
    assert note.startswith("Note: (not private)")


def test_only_reproducible_repeats_the_noise():
    def written(options):
        result = synth(f"real.csv --epsilon 5 --method independent --seed 1 --out a.csv {options}")
        assert ("NOT PRIVATE" in result.stdout) == bool(options)
        return Path("a.csv").read_bytes()

    assert written("--reproducible") == written("--reproducible")
    assert written("") != written("")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out real.csv", "also an input"),
        ("--out a.xlsx", "Name a .csv"),
        ("--out real.csv/a.csv", "Cannot write"),
        ("--out a.csv --save budget.db", "also an input"),
        ("--out a.csv --rows -1", "rows"),
        ("--out a.csv --ignore wards", "Did you mean 'ward'"),
        ("--out a.csv --method amm", "Did you mean 'aim'"),
        ("--out a.csv --set max_cell=2000", "Did you mean 'max_cells'"),
        ("--out a.csv --set nonsense", "KEY=VALUE"),
        ("--out a.csv --noise shared", "several sites"),
        ("--out a.csv --schema absent.toml", "Cannot read"),
        ("--out a.csv --report p.html --holdout absent.csv", "absent.csv"),
        ("--out a.csv --reproducible", "reproducible"),
        ("--out a.csv --from g", "takes only"),
    ],
)
def test_a_mistake_exits_2_before_any_budget_is_spent(options, message):
    budget = Budget(2, 1e-6, path=Path("budget.db"))
    result = synth(f"real.csv --epsilon 1 --budget budget.db {options}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert budget.remaining.epsilon == 2
    assert not Path("a.csv").exists()


def test_no_output_replaces_a_budget_that_was_not_named():
    budget = Budget(2, 1e-6, path=Path("other.db"))
    result = synth("real.csv --epsilon 1 --out a.csv --save other.db")
    assert "is a budget or a ledger" in result.stderr
    assert budget.remaining.epsilon == 2


def test_a_date_in_doubt_costs_nothing_and_an_option_settles_it():
    Path("days.csv").write_text("seen\n" + "01/02/2024\n03/02/2024\n" * 500)
    budget = Budget(20, 1e-6, path=Path("budget.db"))
    line = "days.csv --epsilon 9 --budget budget.db --out a.csv"
    assert synth(line).exit_code == 2
    assert not budget.entries()
    assert synth(f"{line} --day-first").exit_code == 0
    assert set(pd.read_csv("a.csv").seen) == {"2024-02-01", "2024-02-03"}


def test_held_out_rows_are_read_as_the_fitted_ones_were():
    REAL.assign(ward="=north", age=["old"] * 1000 + [50] * 3000).to_csv("other.csv", index=False)
    line = "real.csv --epsilon 9 --method independent --out a.csv --target age"
    result = synth(f"{line} --report page.html --holdout other.csv")
    assert result.exit_code == 0, result.output
    assert json.loads(Path("page.json").read_text())["utility"]["trained_on_real"]["r2"] is not None


def test_rows_are_dealt_by_the_seed_only_when_reproducible(monkeypatch):
    dealt, deal = [], site_tables.deal

    def watched(*arguments, **options):
        dealt.append(tuple(owners := deal(*arguments, **options)))
        return owners

    monkeypatch.setattr(site_tables, "deal", watched)
    for options in ("", "", "--reproducible", "--reproducible"):
        synth(f"real.csv --sites 3 --seed 1 --epsilon 9 --method independent --out a.csv {options}")
    assert dealt[0] != dealt[1] != dealt[2] == dealt[3]


def test_an_ignored_column_is_not_read_and_need_not_be_at_every_site():
    REAL[::2].assign(dose=[f"{n} mg" for n in range(2000)]).to_csv("a.csv", index=False)
    REAL[1::2].to_csv("b.csv", index=False)
    options = "--epsilon 9 --method independent --out made.csv"
    for tables in ("a.csv", "b.csv a.csv"):
        assert synth(f"{tables} {options}").exit_code == 2
        assert synth(f"{tables} {options} --ignore Dose").exit_code == 0
        assert list(pd.read_csv("made.csv")) == list(REAL)
    assert synth(f"real.csv {options} --site-column ward --ignore Ward").exit_code == 0


def test_a_row_with_only_its_site_adds_nothing_to_a_tvae(monkeypatch):
    from fedsim.workflows import study

    class Seen(BaseException):
        pass

    def look(prepared, **options):
        raise Seen(sum(prepared.plan.metadata.rows), len(prepared.population.train))

    monkeypatch.setattr(study, "execute", look)
    table = pd.read_csv("real.csv")
    table.loc[:299, list(REAL)] = None
    table.to_csv("real.csv", index=False)
    with pytest.raises(Seen) as seen:
        synth("real.csv --site-column ward --epsilon 9 --method tvae --out a.csv")
    assert seen.value.args == (4000, 3700)
