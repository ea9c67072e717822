"""What a simulation asks of Datasets before it starts, in a process where the sites will run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from fedsim.data.datasets import Factory, GivenDatasets, dataset_names, open_dataset
from fedsim.data.hugging_face import TABLES, ColumnExamples
from fedsim.data.population import Rows
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.workflows.preflight import check_cluster

Found = TypeVar("Found")


def with_examples(scenario: Scenario) -> Scenario:
    """The scenario with Hugging Face's Datasets made fit for a model, unless it collates them."""
    data = scenario.data
    if not isinstance(data.factory, GivenDatasets) or scenario.training.collate:
        return scenario
    if data.factory.partitioned and not scenario.model.factory:
        raise InputError(f"A partitioner's sites are Datasets, which need your own model. {TABLES}")
    adapted = data.model_copy(update={"factory": data.factory.as_examples(data.target)})
    return scenario.model_copy(update={"data": adapted})


def dataset_lengths(scenario: Scenario) -> dict[str, int]:
    """All that is public of them."""
    if not scenario.trains:
        raise InputError("A Dataset has no columns to analyse. Give a table.")
    names, factory = dataset_names(scenario.data, scenario.partition), scenario.data.factory
    assert factory is not None
    return _at_the_sites(scenario, partial(_lengths, factory, names))


def check_examples(plan: Plan, rows: Rows) -> None:
    """Raises InputError if the model, the loss or a metric fits none of a few training `rows`."""
    from fedsim.clients.site import for_workers
    from fedsim.clients.training.datasets import try_examples  # which needs torch

    factory = plan.scenario.data.factory
    assert factory is not None
    try:
        _at_the_sites(plan.scenario, partial(try_examples, for_workers(plan), factory, rows))
    except InputError as error:
        first = factory(plan.metadata.names[0]) if isinstance(factory, GivenDatasets) else None
        if isinstance(first, ColumnExamples):
            raise InputError(f"{error}\n{first.advice}") from None
        raise


def _lengths(factory: Factory, names: tuple[str, ...]) -> dict[str, int]:
    return {name: len(open_dataset(factory, name)) for name in names}


@contextmanager
def sites_runtime(scenario: Scenario) -> Iterator[bool]:
    """Whether a factory is called on Ray. If so, one Ray serves all that is done in the block."""
    engine, factory = scenario.engine, scenario.data.factory
    if engine.name == "local" or factory is None or isinstance(factory, GivenDatasets):
        yield False
        return
    from fedsim.engines.ray_runtime import ray_session, worker_count

    if engine.address:
        check_cluster(engine.address)
    sites = len(dataset_names(scenario.data, scenario.partition))
    workers = 0 if engine.address else worker_count(engine.workers, most=sites)
    with ray_session(workers=workers, address=engine.address):
        yield True


def _at_the_sites(scenario: Scenario, work: Callable[[], Found]) -> Found:
    """A cluster's files need not be on this machine."""
    with sites_runtime(scenario) as on_ray:
        if not on_ray:
            return work()
        from fedsim.engines.ray_grid import on_a_worker

        return on_a_worker(work)
