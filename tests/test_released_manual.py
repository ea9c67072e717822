"""A program that follows the released manual keeps working. The pages come from git."""

import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest

from fedsim.cli.main import main
from fedsim.dp import Schema
from fedsim.plan.files import load_scenario
from fedsim.settings import parse

pytestmark = pytest.mark.slow

RELEASE = "31a564d"
each_page = pytest.mark.parametrize(
    "name",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("accounting", "attacks", "data", "deployment", "dp")),
        *(f"docs/{name}.md" for name in ("dp-sgd", "python-api", "reports", "running", "sweeps")),
        *(
            f"docs/{name}.md"
            for name in ("secure-aggregation", "synthetic", "tutorial", "vertical")
        ),
    ],
)
# Only to save time. The examples name no engine and no number of rounds.
QUICKER = {"run": ["--engine", "local"], "sweep": ["--set", "rounds=2"]}


@pytest.fixture
def page(name):
    command = ["git", "-C", Path(__file__).parent, "show", f"{RELEASE}:{name}"]
    try:
        return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"commit {RELEASE} is not in this checkout")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page, flags=re.DOTALL | re.MULTILINE)
    return [(language, block) for language, block in found if language in languages]


def commands(text):
    lines = re.findall(r"^ *(?:\$ )?fedsim (.*)", text.replace("\\\n", " "), flags=re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def run(language, block, cli, names):
    if language in ("python", "py"):
        exec(compile(block, "example", "exec"), names)
        return
    for words in commands(block):
        arguments, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
        ran = cli(*arguments, *QUICKER.get(arguments[0], ()))
        assert ran.exit_code == 0, ran.output
        if target:
            Path(target).write_text(ran.stdout)


@each_page
def test_its_complete_examples_run(page, cli, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for language, block in blocks(page, "python", "bash"):
        run(language, block, cli, vars(module))


def write_the_readers_files(cli):
    """Made-up tables, under the names that the examples take the reader to have."""
    rng, rows = np.random.default_rng(0), 3000
    age = rng.integers(18, 100, rows)
    table = pd.DataFrame(
        {
            "age": age,
            "ward": rng.choice(["cardiac", "stroke"], rows),
            "cost": rng.uniform(0, 5000, rows).round(),
            "hospital": rng.choice(["north", "south", "east"], rows),
            "readmitted": (rng.uniform(0, 120, rows) < age).astype(int),
        }
    )
    sites = dict(list(table.groupby("hospital")))
    files = {"patients": table, "visits": table.assign(patient=np.arange(rows) // 2), **sites}
    keyed = table.rename(columns={"readmitted": "default"}).assign(id=np.arange(rows))
    for held, new, column in (
        ("lender", "a", "age"),
        ("cards", "b", "cost"),
        ("savings", "c", "ward"),
    ):
        files[held] = keyed[["id", column]]
        files[new] = files[held].assign(id=keyed.id + rows)  # other people, who have spent nothing
    files["lender"] = keyed[["id", "age", "default"]]
    for stem, each in files.items():
        each.to_csv(f"{stem}.csv", index=False)
    Path("schema.toml").write_text("columns.age = { bounds = [18, 100] }")
    Path("study.toml").write_text("[data.generate]\nrows = 2000\n[partition]\nkind = 'dirichlet'")
    run("sh", "fedsim site init north --name north --table north.csv --epsilon 6", cli, {})
    return sites


@each_page
def test_its_examples_on_the_readers_own_files_run(page, cli):
    if found := blocks(page, "sh", "py"):
        names = write_the_readers_files(cli)
        for language, block in found:
            run(language, block, cli, names)


@each_page
def test_its_commands_and_their_options_exist(page):
    """This also covers a deployment's steps, which need several machines, and commands in prose."""
    fenced = re.findall(r"^ *```\w*\n(.*?)^ *```$", page, flags=re.DOTALL | re.MULTILINE)
    for words in commands("\n".join([*fenced, *re.findall(r"`(fedsim [^`\n]+)`", page)])):
        command = main
        for word in words:
            if isinstance(command, click.Group) and not word.startswith("-"):
                command = command.get_command(click.Context(command), word)
                assert command, words
            elif re.fullmatch(r"--[a-z-]+", word) and word != "--help":
                assert any(word in each.opts + each.secondary_opts for each in command.params), (
                    words
                )


@each_page
def test_the_modules_and_functions_that_it_names_exist(page):
    for name in re.findall(r"`(fedsim(?:\.\w+)+)", page):
        assert pkgutil.resolve_name(name)


@each_page
def test_its_settings_load(page):
    for _, block in blocks(page, "toml"):
        settings = tomllib.loads(block)
        if "columns" in settings:
            assert parse(Schema, settings, source="schema").columns
        else:
            data = {"files": ["patients.csv"], "target": "readmitted"} | settings.get("data", {})
            assert load_scenario(settings | {"data": data}).data.target
