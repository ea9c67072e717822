"""What a simulation asks of Datasets before it starts, in a process where the sites will run."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fedsim.data.datasets import Factory, GivenDatasets, dataset_names, open_dataset
from fedsim.data.population import Rows
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario

Found = TypeVar("Found")


def dataset_lengths(scenario: Scenario) -> dict[str, int]:
    """All that is public of them."""
    if not scenario.trains:
        raise InputError("A Dataset has no columns to analyse. Give a table.")
    names, factory = dataset_names(scenario.data, scenario.partition), scenario.data.factory
    assert factory is not None
    return _at_the_sites(scenario, partial(_lengths, factory, names))


def check_examples(plan: Plan, rows: Rows) -> None:
    """Raises InputError if the model, the loss or a metric fits none of a few training `rows`."""
    from fedsim.clients.datasets import try_examples  # which needs torch
    from fedsim.clients.site import for_workers

    factory = plan.scenario.data.factory
    assert factory is not None
    _at_the_sites(plan.scenario, partial(try_examples, for_workers(plan), factory, rows))


def _lengths(factory: Factory, names: tuple[str, ...]) -> dict[str, int]:
    return {name: len(open_dataset(factory, name)) for name in names}


def _at_the_sites(scenario: Scenario, work: Callable[[], Found]) -> Found:
    """A cluster's files need not be on this machine."""
    engine = scenario.engine
    if engine.name == "local" or isinstance(scenario.data.factory, GivenDatasets):
        return work()
    from fedsim.engines.ray_runtime import ray_session

    with ray_session(workers=0 if engine.address else 1, address=engine.address):
        from fedsim.engines.ray_grid import on_a_worker

        return on_a_worker(work)
