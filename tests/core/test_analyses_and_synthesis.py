"""[[analysis]] and [synthesis] scenarios, as simulations."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import tomli_w

import fedsim
from fedsim.dp import Budget, synthetic

MEAN = {"name": "age", "kind": "mean", "column": "age"}
EVERY_KIND = [
    {"name": "count", "kind": "count", "where": {"ward": "A"}},
    {"name": "fraction", "kind": "fraction", "where": {"ward": "A"}, "rows": 6000},
    {"name": "histogram", "kind": "histogram", "column": "age", "bins": 4},
    {"name": "proportions", "kind": "proportions", "column": "ward"},
    {"name": "quantiles", "kind": "quantiles", "column": "age", "q": [0.25, 0.75]},
    {"name": "by ward", "kind": "mean", "column": "Age", "by": "ward", "share": 3},
    *(
        {"name": kind, "kind": kind, "column": "age"}
        for kind in ("sum", "mean", "variance", "standard_deviation", "median", "find_bounds")
    ),
]


@pytest.fixture
def scenario(patients, declared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients.to_csv("patients.csv", index=False)
    data = {"files": [str(tmp_path / "patients.csv")], "columns": declared, "ignore": ["who"]}
    base = {"data": data, "partition": {"sites": 3}, "engine": {"name": "local"}}
    return lambda **settings: {**base, "privacy": {"epsilon": 4}, **settings}


def test_every_kind_gives_a_table_near_the_truth(scenario, patients):
    result = fedsim.run(scenario(analysis=EVERY_KIND), reproducible=True)
    age, tables = patients["age"], fedsim.load_result(result.folder).tables
    truths = {
        "count": [(patients["ward"] == "A").sum()],
        "fraction": [(patients["ward"] == "A").mean()],
        "proportions": patients["ward"].value_counts(normalize=True).sort_index(),
        "by ward": age.groupby(patients["ward"]).mean(),
        "sum": [age.sum()],
        "mean": [age.mean()],
        "standard_deviation": [age.std()],
    }
    for name, truth in truths.items():
        table = tables[name]
        assert table["estimate"].tolist() == pytest.approx(list(truth), rel=0.05), name
        assert (table["lower"] < table["estimate"]).all() and (
            table["upper"] > table["lower"]
        ).all()
    assert tables["by ward"]["ward"].tolist() == ["A", "B"]
    assert tables["median"]["estimate"][0] == pytest.approx(age.median(), abs=2)
    assert len(tables) == len(EVERY_KIND) and 3.99 < result.privacy.epsilon <= 4
    assert json.loads((result.folder / "release" / "privacy.json").read_text())["reproducible"]


def test_the_intervals_hold_the_truth_as_often_as_they_say(scenario):
    counts = [{"name": f"n{number}", "kind": "count"} for number in range(300)]
    table = pd.concat(
        fedsim.run(
            scenario(analysis=counts, report={"pages": False}), reproducible=True
        ).tables.values()
    )
    assert 0.9 < ((table["lower"] <= 6000) & (table["upper"] >= 6000)).mean() < 0.99


def test_undeclared_kinds_are_paid_for_and_only_where_read(scenario):
    plain = scenario(analysis=[MEAN | {"bounds": [18, 100]}])
    declared = fedsim.run(plain, overrides={"data.ignore": []})
    plain["data"] = {"files": plain["data"]["files"]}
    found = fedsim.run(plain)
    assert (len(declared.privacy.events), len(found.privacy.events)) == (1, 2)
    assert 3.99 < found.privacy.epsilon <= 4
    assert found.tables["age"]["estimate"][0] == pytest.approx(50, abs=1)


def test_a_persons_rows_are_capped(scenario):
    people = {"data.person_column": "who", "data.ignore": [], "privacy.max_rows_per_person": 2}
    result = fedsim.run(scenario(analysis=[{"name": "n", "kind": "count"}]), overrides=people)
    assert result.privacy.unit == "person"
    assert result.tables["n"]["estimate"][0] == pytest.approx(4000, abs=40)


def test_only_a_row_with_no_value_at_all_is_left_out(scenario, patients):
    patients.loc[:999, "age"] = patients.loc[500:1499, "ward"] = None
    patients.to_csv("patients.csv", index=False)
    analyses = [{"name": "n", "kind": "count"}, MEAN]
    for count in (1, 2):
        result = fedsim.run(scenario(analysis=analyses[:count]))
        assert result.tables["n"]["estimate"][0] == pytest.approx(5500, abs=30)


def test_a_row_that_names_no_person_adds_nothing(scenario, patients):
    patients.loc[:999, ["who", "ward"]] = None
    patients.to_csv("patients.csv", index=False)
    people = {"data.person_column": "who", "data.ignore": [], "data.target": "ward"}
    people |= {"privacy.max_rows_per_person": 3, "privacy.epsilon": 1000}
    result = fedsim.run(scenario(analysis=[{"name": "n", "kind": "count"}]), overrides=people)
    assert result.tables["n"]["estimate"][0] == pytest.approx(5000, abs=1)


def test_the_release_says_when_sites_are_missing_but_never_counts_them(scenario):
    counts = [{"name": f"n{number}", "kind": "count"} for number in range(5)]
    for dropout in (0, 0.2):
        faults = {"partition.sites": 13, "faults.dropout": dropout}
        result = fedsim.run(scenario(analysis=counts), overrides=faults)
        shared = json.loads((result.folder / "release" / "privacy.json").read_text())
        assert any("dropped out" in note for note in shared["notes"]) == bool(dropout)
        assert 13 not in shared.values()
    stated = shared["privacy"]
    assert 2 * stated["epsilon"] < stated["epsilon_replacement"] < 2.5 * stated["epsilon"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"analysis": [MEAN, MEAN | {"name": "b", "kind": "maen"}]}, "Did you mean 'mean'"),
        ({"analysis": [MEAN, MEAN | {"name": "b", "column": "aeg"}]}, "aeg"),
        ({"analysis": [MEAN, MEAN | {"name": "b", "column": "ward"}]}, "'b'.*ward"),
        ({"analysis": [MEAN, MEAN | {"name": "b", "bins": 3}]}, "takes no bins"),
        ({"analysis": [MEAN, MEAN | {"name": "b", "epsilon": 3}]}, "whole run's"),
        ({"analysis": [MEAN, MEAN | {"name": "Age"}]}, "two analyses"),
        ({"analysis": [MEAN | {"name": "../age"}]}, "name"),
        ({"analysis": [MEAN], "rounds": 3}, "rounds is for training"),
        ({"analysis": [MEAN], "synthesis": {}}, "only one"),
        ({"synthesis": {"method": "tvae"}}, "fedsim synth"),
        ({"synthesis": {"row": 5}}, "row"),
        ({"computation": {"kind": "json:loads"}}, "subclass"),
    ],
)
def test_a_mistake_costs_nothing(scenario, settings, message, tmp_path):
    budget = Budget(5, 1e-4, path=tmp_path / "budget")
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run(scenario(**settings), overrides={"privacy.budget": str(budget.path)})
    assert budget.spent.epsilon == 0 and not (tmp_path / "runs").exists()


def test_one_that_the_noise_swamps_is_blank(scenario, tmp_path):
    hopeless = {"name": "few", "kind": "find_bounds", "column": "age", "share": 1e-7}
    result = fedsim.run(scenario(analysis=[hopeless, MEAN]), reproducible=True)
    assert result.tables["few"]["estimate"].isna().all() and result.tables["age"]["estimate"][0] > 0
    assert any(note.startswith("few:") and "'age'" in note for note in result.notes)


def test_the_command_line_plans_runs_and_checks(scenario, cli, tmp_path):
    expect = {"age": {"min": 49, "max": 51}, "age.rows": {"max": 1}, "epsilon": {"max": 4}}
    (tmp_path / "s.toml").write_text(tomli_w.dumps(scenario(analysis=[MEAN], expect=expect)))
    assert "Nothing was run" in cli("run", "s.toml", "--dry-run").output
    assert not (tmp_path / "runs").exists()
    assert "Spent epsilon 4.000" in cli("run", "s.toml", "--out", "run").output
    assert cli("run", "run/scenario.toml").exit_code == 0
    assert cli("check", "s.toml").exit_code == 0
    assert cli("check", "s.toml", "--set", "expect.age.max=49.5").exit_code == 1


def keeps_the_link(table):
    return table.groupby("ward", observed=True)["age"].mean().tolist() == pytest.approx(
        [40, 60], abs=2.5
    )


@pytest.mark.parametrize("method", ["aim", "mst", "copula"])
def test_synthesis_keeps_a_link_and_resumes(scenario, method, tmp_path, monkeypatch):
    from fedsim.computations.synthesis import Synthesis

    settings = scenario(synthesis={"method": method, "rows": 3000})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Synthesis, "tables", lambda *_: 1 / 0)
        fedsim.run(settings, out=tmp_path / "run")
    answers = {path: path.read_bytes() for path in (tmp_path / "run").glob("answers/*-*")}
    result = fedsim.run(settings, out=tmp_path / "run", resume=True)
    assert answers == {path: path.read_bytes() for path in (tmp_path / "run").glob("answers/*")}
    table = pd.read_csv(tmp_path / "run" / "release" / "synthetic.csv")
    assert len(table) == 3000 and (method == "copula" or keeps_the_link(table))
    generator = synthetic.load(tmp_path / "run" / "release" / "generator.safetensors")
    assert generator.card.privacy.epsilon == pytest.approx(result.privacy.epsilon, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"analysis": EVERY_KIND}, {"synthesis": {"rows": 3000}}])
def test_a_rehearsal_matches_the_simulation(scenario, settings, tmp_path):
    (tmp_path / "s.toml").write_text(tomli_w.dumps(scenario(**settings)))
    command = [sys.executable, "-m", "fedsim", "deploy", "rehearse", "s.toml", "--out", "run"]
    subprocess.run(command, check=True)
    deployed, simulated = fedsim.load_result("run"), fedsim.run("s.toml")
    assert deployed.privacy.events == simulated.privacy.events
    if "synthesis" in settings:
        assert keeps_the_link(deployed.tables["synthetic"])
        return
    for name in ("count", "sum", "by ward", "histogram"):
        ours, theirs = deployed.tables[name], simulated.tables[name]
        width = theirs["upper"] - theirs["lower"]
        assert (ours["upper"] - ours["lower"]).tolist() == pytest.approx(width.tolist(), rel=0.1)
        assert ((ours["estimate"] - theirs["estimate"]).abs() < 2 * width).all()
