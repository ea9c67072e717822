import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real public tables. Tests that ask for it skip without one."""
    folder = os.environ.get("FEDSIM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set FEDSIM_DATA to a folder filled by `fedsim data`")
    return Path(folder)


SMALL = {
    "rounds": 3,
    "data": {"generate": {"rows": 400, "features": 4, "test_rows": 200}},
    "partition": {"sites": 4},
    "training": {"sampling_rate": 0.25, "local_steps": 2, "learning_rate": 0.5},
    "privacy": {"epsilon": 3.0, "delta": 1e-5, "clip_norm": 1.0},
    "engine": {"name": "local"},
}


@pytest.fixture(scope="session")
def small_study():
    """Plans a quick study of four sites. `small_study(privacy__epsilon=1)` overrides a key."""
    from fedsim.plan.files import load_scenario
    from fedsim.workflows.preparation import prepare

    def make(rows=None, *, reproducible=False, earlier=None, **settings):
        overrides = {key.replace("__", "."): value for key, value in settings.items()}
        if rows is not None:
            overrides = {"data.generate": None, "partition": None, **overrides}
        return prepare(
            load_scenario(SMALL, overrides), rows, reproducible=reproducible, earlier=earlier
        )

    return make


@pytest.fixture(scope="session")
def simulate(small_study):
    """Runs such a study, writing nothing unless given `out`."""
    from fedsim.workflows.study import execute

    def run(rows=None, *, out=None, resume=False, tap=None, **settings):
        study = small_study(rows, earlier=out if resume else None, **settings)
        return execute(study, save=out is not None, out=out, resume=resume, tap=tap)

    return run


@pytest.fixture(scope="session")
def weights_of():
    from fedsim.dp.sgd import get_weights

    return lambda result: get_weights(result.model.module)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a fedsim command in an empty folder, in this process."""
    from click.testing import CliRunner

    from fedsim.cli.main import main

    monkeypatch.chdir(tmp_path)
    runner = CliRunner(catch_exceptions=False)
    return lambda *arguments: runner.invoke(main, [str(each) for each in arguments])


@pytest.fixture(params=["missing", "emptied", "halved", "cut short", "older"])
def lose(request):
    """`lose(path, older)` damages a file in each way in turn. `older` is an earlier copy."""

    def lose(path, older):
        whole = path.read_bytes()
        left = {"emptied": b"", "halved": whole[: len(whole) // 2], "cut short": whole[:-30]}
        if request.param == "missing":
            path.unlink()
        else:
            path.write_bytes(left.get(request.param, older))

    return lose
