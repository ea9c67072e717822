"""The manual is true: its examples run, its scenarios load, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
import tomllib
import types
from pathlib import Path

import click
import pytest

from fedsim.cli.main import main

pytestmark = pytest.mark.end_to_end

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return [(language, block) for language, block in found if language in languages]


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    words = (
        shlex.split(line.removeprefix("$ "), comments=True)
        for line in lines
        if re.match(r"(\$ )?fedsim ", line)
    )
    return [each[1:] for each in words]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "bash")], ids=lambda page: page.name
)
def test_examples_run(page, cli, monkeypatch):
    """`python` and `bash` blocks run in order; `py` and `sh` ones only illustrate."""
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for language, block in blocks(page, "python", "bash"):
        if language == "python":
            exec(compile(block, page.name, "exec"), vars(module))
            continue
        for words in commands(block):
            arguments, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
            ran = cli(*arguments, *(["--engine", "local"] if arguments[0] == "run" else []))
            assert ran.exit_code == 0, ran.output
            if target:
                Path(target).write_text(ran.stdout)


@each_page
def test_commands_and_their_options_exist(page):
    for _, block in blocks(page, "sh", "console", "text", ""):
        for words in commands(block):
            command = main
            for word in words:
                if isinstance(command, click.Group) and not word.startswith("-"):
                    command = command.get_command(click.Context(command), word)
                    assert command, words
                elif re.fullmatch(r"--[a-z-]+", word) and word != "--help":
                    assert any(
                        word in [*each.opts, *each.secondary_opts] for each in command.params
                    ), words


@each_page
def test_toml_is_valid_and_links_resolve(page):
    for _, block in blocks(page, "toml"):
        assert tomllib.loads(block)
    for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_api_reference_is_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "api_reference.py"))
    written = {
        page.name: page.read_text(encoding="utf-8") for page in generator["FOLDER"].iterdir()
    }
    assert written == generator["pages"](), "run: python docs/api_reference.py"


def test_the_scenario_reference_is_the_schemas():
    generator = runpy.run_path(str(ROOT / "docs" / "scenario_reference.py"))
    written = generator["PAGE"].read_text(encoding="utf-8")
    assert written == generator["page"](), "run: python docs/scenario_reference.py"
