"""Opens the engine that a scenario asks for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from flwr.serverapp import Grid

from fedsim.clients.host import Hostable
from fedsim.clients.journal import Journal
from fedsim.engines.local import LocalGrid
from fedsim.plan.scenario import Engine


@contextmanager
def open_engine(
    settings: Engine,
    sites: Hostable,
    journal: Journal | None = None,
    *,
    one_thread: bool = False,
    leave_warm: bool = False,
    cohorts: Sequence[Sequence[int]] = (),
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[Grid]:
    """A Grid whose sites are ready. `meanwhile` runs while workers load.

    Cores beyond one a worker go to torch's threads, unless `one_thread` fixes the arithmetic. With
    `leave_warm`, a private Ray's workers serve the next run too. `cohorts` are the sites of
    the rounds that are known. "auto" means Ray here, since the work's cost is then unknown.
    """
    if settings.name == "local":
        meanwhile()
        yield LocalGrid(sites, journal)
        return
    from fedsim.engines.ray_runtime import allowed_cores, is_private, ray_session, worker_count

    most, address = len(sites.ids), settings.address
    workers = 0 if address else worker_count(settings.workers, most=most)
    with ray_session(workers=workers, address=address, keep=True):
        from fedsim.engines.ray_grid import RayGrid
        from fedsim.engines.ray_placement import places

        workers = workers or worker_count(settings.workers, most=most, address=address)
        spare_cores = is_private() and not (one_thread or settings.workers)
        threads = allowed_cores() // workers if spare_cores else 1
        with (
            places(workers, settings.device) as options,
            closing(
                RayGrid(sites, journal, workers=options, threads=threads, cohorts=cohorts)
            ) as grid,
        ):
            meanwhile()
            grid.wait_until_ready()
            yield grid
            if leave_warm and is_private() and settings.device == "cpu":  # or they hold the GPU
                grid.leave_warm()
