"""fedsim as a user gets it: built, installed elsewhere, and run outside the checkout."""

import os
import re
import shutil
import signal
import site
import subprocess
import sys
import time
import tomllib
import venv
import zipfile
from collections import Counter
from importlib import metadata
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fedsim

ROOT = Path(__file__).parent.parent
MAPPED = ["clients", "scenarios", "strategies"]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def checkout(folder, links):
    """A copy of the source. Git without symbolic links, and a zip, leave each as a text file."""
    caches = shutil.ignore_patterns("__pycache__")
    for name in ["fedsim", *MAPPED]:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=caches)
    for name in ["pyproject.toml", "setup.py", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, folder)
    for name in MAPPED:
        link = folder / "fedsim" / name
        link.unlink(missing_ok=True)
        if links == "present":
            link.symlink_to(f"../{name}")
        elif links == "text":
            link.write_text(f"../{name}")
    return folder


def build(source, *options):
    command = [sys.executable, "-m", "build", "--no-isolation", *options]
    subprocess.run(command, cwd=source, env=CLEAN, check=True)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def install(folder, *what):
    """A new environment's `fedsim`. It borrows our dependencies, but not our editable install."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    command = [folder / "bin" / "python", "-m", "pip", "install", *options, *what]
    subprocess.run(command, cwd=folder, env=CLEAN, check=True)
    return folder / "bin" / "fedsim"


@pytest.mark.parametrize(
    ("links", "options"),
    [
        ("text", ["--wheel"]),
        pytest.param("absent", ["--wheel"], marks=pytest.mark.slow),
        pytest.param("present", ["--wheel"], marks=pytest.mark.slow),
        pytest.param("present", [], marks=pytest.mark.slow, id="by way of the sdist"),
    ],
)
def test_the_wheel_holds_every_file_whatever_became_of_the_links(tmp_path, links, options):
    source = checkout(tmp_path, links)
    for package in ("fedsim", "clients"):
        (source / package / "added").mkdir()
        (source / package / "added" / "__init__.py").touch()
    expected = {
        str(Path("fedsim" if name in MAPPED else "", path.relative_to(source)))
        for name in ["fedsim", *MAPPED]
        for path in (source / name).rglob("*")
        if path.is_file()
    } - {f"fedsim/{name}" for name in MAPPED}
    with zipfile.ZipFile(build(source, *options)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.slow
def test_an_editable_install_needs_no_links(tmp_path):
    command = install(tmp_path / "venv", "--editable", checkout(tmp_path / "source", "text"))
    planned = [command, "run", "hospitals", "--dry-run"]
    subprocess.run(planned, cwd=tmp_path, env=CLEAN, check=True)
    listed = subprocess.check_output([command, "study"], cwd=tmp_path, env=CLEAN, text=True)
    assert "inversion" in listed


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_git_plans_the_demo(tmp_path):
    command = install(tmp_path / "venv", f"git+{ROOT.as_uri()}")
    subprocess.run([command, "run", "hospitals", "--dry-run"], cwd=tmp_path, env=CLEAN, check=True)


@pytest.mark.slow
def test_the_installed_wheel_runs_the_demo_through_a_kill(tmp_path):
    program = install(tmp_path / "venv", build(checkout(tmp_path / "source", "text")))
    shutil.rmtree(tmp_path / "source")
    command = [program, "run", "hospitals", "--set", "rounds=40", "--out", "run", "--resume"]
    log = tmp_path / "run" / "rounds.jsonl"
    with subprocess.Popen(command, cwd=tmp_path, env=CLEAN) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (log.parent / "result.json").exists()
    before = log.read_text().splitlines()[:2]

    subprocess.run(command, cwd=tmp_path, env=CLEAN, check=True)
    result = fedsim.load_result(log.parent)
    assert log.read_text().splitlines()[:2] == before
    assert [record.round for record in result.rounds] == list(range(1, 41))
    assert result.privacy.epsilon <= 3
    assert "<svg" in (log.parent / "report.html").read_text()
    assert (log.parent / "model" / "statement.html").exists()


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().split()
    pins = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for direct in map(Requirement, chain(project["dependencies"], *extras.values())):
        assert pins[canonicalize_name(direct.name)] in direct.specifier
    for direct in map(Requirement, [*project["dependencies"], *extras["dev"]]):
        if direct.name == "torch":  # what it needs depends on the accelerator that it was built for
            continue
        for needed in map(Requirement, metadata.requires(direct.name) or []):
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                assert canonicalize_name(needed.name) in pins


def test_no_two_classes_have_one_name():
    root = Path(__file__).parents[1]
    files = [
        path.resolve()
        for folder in ("fedsim", "clients", "strategies")
        for path in (root / folder).rglob("*.py")
    ]
    names = Counter(
        name
        for path in set(files)
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    )
    assert len(names) > 300
    assert [name for name, count in names.items() if count > 1] == []
