"""Where a run goes when its scenario does not say, and how many threads it takes there."""

import pytest
import torch
from torch import nn

from fedsim.engines import choice, threads
from fedsim.engines.grid import ExchangeGrid
from fedsim.plan.files import load_scenario
from fedsim.report.terminal import headline
from fedsim.workflows.computation import prepare_job

LONG = {"rounds": 300, "model__hidden": [512, 512], "training__local_steps": 20}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(choice, "allowed_cores", lambda: 4)


@pytest.fixture
def chosen(small_study):
    def engine_of(**settings):
        plan = small_study(engine__name=None, privacy__epsilon=float("inf"), **settings).plan
        name = plan.scenario.engine.name
        assert headline(plan).endswith({"ray": "on Ray", "local": "in this process"}[name])
        return name

    return engine_of


def test_only_work_that_repays_rays_start_goes_to_ray(chosen, monkeypatch):
    assert (chosen(), chosen(**LONG)) == ("local", "ray")
    assert chosen(rounds=20_000, secure_aggregation__enabled=False) == "local"  # all messages
    monkeypatch.setattr(choice, "allowed_cores", lambda: 1)
    assert chosen(**LONG) == "local"


def test_a_convolution_counts_for_every_place_that_it_is_used(chosen):
    def network(side):
        first = nn.Linear(4, 4), nn.Unflatten(1, (4, 1, 1)), nn.Upsample(side)
        last = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)
        return nn.Sequential(*first, nn.Conv2d(4, 64, 5, padding=2), *last)

    engines = [chosen(rounds=200, model__factory=network(side)) for side in (1, 64)]
    assert engines == ["local", "ray"]


def test_workers_an_address_or_a_limit_on_ones_own_code_mean_ray(chosen):
    own = {"training__correction": torch.sub}
    assert chosen(engine__workers=1) == chosen(engine__address="auto") == "ray"
    assert chosen(round_timeout=5, **own) == "ray"
    assert chosen(round_timeout=5) == chosen(**own) == "local"


def test_a_small_analysis_stays_in_this_process_and_the_demo_goes_to_ray():
    counting = {"data": {"generate": {"rows": 200}}, "analysis": [{"name": "n", "kind": "count"}]}
    plan = prepare_job(load_scenario(counting)).plan
    assert choice.with_engine(plan).scenario.engine.name == "local"
    assert load_scenario("hospitals").engine.name == "ray"


def test_torch_keeps_to_the_free_cores(monkeypatch):
    class Counting(ExchangeGrid):
        get_node_ids = list

        def exchange(self, messages, timeout):
            return [torch.get_num_threads()]

    # At each look: the time, and the idle seconds so far.
    looks = iter([(-4, 0.0), (-3, 1.3), (-2, 3.2), (-1, 11.0)])
    monkeypatch.setattr(threads, "_clocks", looks.__next__)
    before = torch.get_num_threads()
    with threads.torch_threads(3):
        grid = threads.OnFreeCores(Counting())
        assert [grid.exchange([None], None) for _ in range(3)] == [[1], [2], [3]]
    assert torch.get_num_threads() == before


def test_a_sweep_goes_to_ray_when_it_has_runs_enough(small_study):
    plan, scenario = small_study().plan, load_scenario({})
    assert [choice.sweep_takes_ray(scenario, [(plan, n)]) for n in (0, 3, 30)] == [0, 0, 1]
