"""All that can be checked is checked before any charge, and a dry run refuses the same."""

import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.data.encoding import unmeasured_encoder
from fedsim.dp.budget import Budget
from fedsim.errors import BudgetExceededError

RUN = ["run", "hospitals", "--engine=local", "--set=privacy.budget=budget", "--set=rounds=2"]


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound and not listening, so that it is no one else's
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]], ids=["run", "dry run"])
@pytest.mark.parametrize(
    ("options", "terms", "message"),
    [
        ("--set=model.hidden=[20000,20000]", {}, "the limit is 200,000,000"),
        ("--out=budget/run", {}, "Cannot write to"),
        ("--out=.", {}, "not empty"),
        ("--resume", {}, "no run of"),
        ("--set=engine.device=cuda:99", {}, "no such GPU"),
        ("--engine=ray --address=127.0.0.1:{port}", {}, "cannot join a Ray cluster"),
        ("--engine=ray --address=127.0.0.1:port", {}, "cannot join a Ray cluster"),
        ("--reproducible", {}, "cannot cover"),
        ("--set=privacy.budget=other", {}, "no budget at"),
        ("", {"epsilon": 1}, "has epsilon 1"),
        ("", {"neighbours": "add_remove"}, "--neighbours blank"),
        ("", {"unit": "person"}, "protects one person"),
    ],
)
def test_a_run_that_cannot_finish_is_refused_with_nothing_spent(
    cli, closed_port, dry_run, options, terms, message
):
    budget = Budget(**{"epsilon": 10, "delta": 1e-4, **terms}, path="budget")
    result = cli(*RUN, *options.format(port=closed_port).split(), *dry_run)
    assert result.exit_code == 2 and message in result.output
    assert not budget.entries() and not Path("runs").exists()


def test_a_dry_run_charges_nothing_and_knows_a_run_that_has_paid(cli):
    budget = Budget(4, 1e-4, path="budget")
    assert cli(*RUN, "--dry-run").exit_code == 0
    assert not budget.entries() and not Path("runs").exists()
    assert cli(*RUN, "--set=report.pages=false").exit_code == 0
    assert cli(*RUN, "--dry-run").exit_code == 2
    assert cli(*RUN, "--dry-run", "--resume").exit_code == 0


def test_no_encoder_is_wider_than_the_model_was_checked_for(small_study, simulate):
    rng, count = np.random.default_rng(0), 3000
    rows = pd.DataFrame(
        {
            "code": [f"code {each}" for each in rng.integers(0, 150, count)],
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 900, count), "D"),
            "cost": rng.exponential(size=count) * rng.choice([0, 1, np.nan], count),
            "y": rng.choice(["yes", "no"], count),
        }
    )
    settings = {"data__target": "y", "privacy__epsilon": float("inf"), "rounds": 1}
    (width,) = simulate(rows, **settings).model.encoder.input_shape
    layout = small_study(rows, **settings).plan.metadata.layout
    (widest,) = unmeasured_encoder(layout, rows=count).input_shape
    assert widest / 2 < width <= widest


def test_a_sweep_starts_only_if_its_budget_can_pay_for_every_run(tmp_path):
    budget = Budget(7, 1e-4, path=tmp_path / "budget")
    scenario = {"rounds": 1, "data": {"generate": {"rows": 200}}, "engine": {"name": "local"}}
    scenario["privacy"] = {"epsilon": 3.0, "budget": budget.path}
    with pytest.raises(BudgetExceededError, match="together"):
        fedsim.sweep(scenario, seeds=3, out=tmp_path / "sweep")
    assert not budget.entries()
    fedsim.sweep(scenario, seeds=2, out=tmp_path / "sweep")
    assert len(budget.entries()) == 2
