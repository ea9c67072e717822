"""Each figure of a run holds for every unit, not only at the site with the largest epsilon."""

from functools import partial

import pandas as pd
import pytest
import torch

import fedsim
from fedsim.dp import accounting
from fedsim.dp.budget import Budget
from fedsim.errors import BudgetExceededError, InputError, TrainingError
from fedsim.strategies.fedavg import FedAvg
from fedsim.workflows.outputs import load_result

UNEQUAL = {
    "data__generate__rows": 20_100,
    "partition": {"kind": "sizes", "sizes": [20_000, 100]},
    "training": {"batch_size": 32, "local_steps": 5, "learning_rate": 0.1},
}


def test_attack_risk_and_the_replacement_figure_are_the_worst_of_any_site(simulate):
    privacy = simulate(**UNEQUAL).privacy
    ledgers = [each for site in privacy.sites for each in (site.events, site.held_out_events)]
    advantages = [accounting.attack_risk(events).advantage for events in ledgers]
    replaced = [accounting.epsilon(e, delta=1e-5, neighbours="replace") for e in ledgers]
    assert privacy.attack_advantage == max(advantages) > 5 * min(advantages)
    assert privacy.epsilon_replacement == max(replaced)


def test_a_zcdp_budget_is_charged_for_its_dearest_site(simulate, tmp_path):
    Budget(20, 1e-8, rule="zcdp", path=tmp_path / "budget")
    with pytest.raises(BudgetExceededError):
        simulate(**UNEQUAL, privacy__budget=tmp_path / "budget")


def test_a_budget_for_records_refuses_a_run_that_protects_sites(simulate, tmp_path):
    Budget(10, 1e-4, unit="record", path=tmp_path / "budget")
    with pytest.raises(InputError, match="site"):
        simulate(privacy__unit="site", privacy__budget=tmp_path / "budget")


def test_a_budget_is_charged_for_a_site_that_only_scores(simulate, tmp_path):
    budget = Budget(10, 1e-4, path=tmp_path / "budget")
    privacy = {"epsilon": 1, "site_epsilon": {"site-4": 8}, "budget": tmp_path / "budget"}
    result = simulate(privacy=privacy, data__test_sites=["site-4"])
    assert budget.spent.epsilon >= result.privacy.epsilon > 3.9


def test_the_headline_covers_a_person_at_several_held_out_sites(simulate, tmp_path):
    rows = pd.DataFrame({"x": range(120), "y": ["a", "b"] * 60, "site": list("abcdef") * 20})
    run = partial(
        simulate,
        rows.assign(who=rows.index // 3),
        data={
            "target": "y",
            "classes": ["a", "b"],
            "site_column": "site",
            "person_column": "who",
            "test_sites": list("def"),
            "test_fraction": 0,
            "columns": {"x": {"bounds": [0, 120]}},
        },
        privacy={"unit": "person", "max_sites_per_person": 3},
        faults__drop=[{"site": "a", "stage": "keys"}, {"site": "b", "stage": "keys"}],
    )
    with pytest.raises(TrainingError, match="No round completed"):
        run(out=tmp_path)
    result = load_result(tmp_path)
    assert result.privacy.epsilon == result.noised_score.epsilon > 1.4


def test_the_figure_without_masking_covers_the_held_out_score(simulate):
    privacy = simulate(
        rounds=10,
        partition__sites=30,
        strategy__fraction=0.1,
        privacy__noise="shared",
        training__local_steps=None,
    ).privacy
    assert privacy.epsilon_if_masking_fails > privacy.epsilon + 0.5


def test_held_out_rows_never_pass_through_the_released_model(simulate):
    class Remembering(torch.nn.Linear):
        def __init__(self, inputs, outputs):
            super().__init__(inputs, outputs)
            self.register_buffer("largest", torch.zeros(()))

        def forward(self, rows):
            if not self.training:
                self.largest.copy_(rows.max())
            return super().forward(rows)

    assert simulate(model__factory=Remembering).model.module.largest == 0


def test_a_run_shows_its_counts_so_a_budget_for_adding_or_removing_refuses_it(simulate, tmp_path):
    budget = Budget(10, 1e-4, neighbours="add_remove", path=tmp_path / "budget")
    with pytest.raises(InputError, match="--neighbours blank"):
        simulate(privacy__budget=budget.path, tap=pytest.fail)
    assert not budget.entries()


def test_a_runs_events_are_for_blanks_and_cost_more_under_replacement(simulate, tmp_path):
    budget = Budget(20, 1e-4, neighbours="replace", path=tmp_path / "budget")
    privacy = simulate(privacy__budget=budget.path).privacy
    events = [*privacy.events, *privacy.sites[0].held_out_events, *budget.entries()[0].events]
    assert {event.neighbours for event in events} == {"blank"}
    assert budget.spent.epsilon == pytest.approx(privacy.epsilon_replacement)


class StopsAsking(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        asked = super().configure_train(server_round, arrays, config, grid)
        return asked if server_round == 1 else []


def test_a_strategy_that_could_stop_a_run_does_not_lower_its_epsilon(simulate):
    own = {
        "strategy__name": StopsAsking,
        "strategy__needs_only_mean": True,
        "faults__dropout": 0.01,
    }
    result = simulate(**own)
    assert result.completed_rounds == 1
    assert result.privacy == simulate().privacy


def test_a_diverged_run_reports_the_epsilon_of_its_plan(simulate, tmp_path):
    with pytest.raises(TrainingError, match="diverged"):
        simulate(rounds=9, training__learning_rate=1e9, out=tmp_path)
    result = fedsim.load_result(tmp_path)
    assert len(result.rounds) < 8
    assert result.privacy == simulate(rounds=9).privacy


def test_rounds_that_the_scenario_takes_from_a_site_are_not_charged(simulate):
    drops = [{"site": "site-1", "round": number, "stage": "keys"} for number in (2, 3)]
    first, *others = simulate(faults__drop=drops).privacy.sites
    assert (first.rounds, [site.rounds for site in others]) == (1, [3] * 3)
    assert first.epsilon < others[0].epsilon - 0.5
    assert accounting.epsilon(first.held_out_events, delta=1e-5) <= first.epsilon
