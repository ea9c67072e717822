"""A deployed run in two steps: `propose` gets every site's consent, and `execute` trains."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from fedsim.clients.journal import Journal
from fedsim.computations.planning import plan_for, training_of
from fedsim.computations.result import ComputationResult
from fedsim.computations.training import OnRound
from fedsim.core.execution import ledger_in
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.coordinator.grid import Mishaps, SiteGrid
from fedsim.deploy.coordinator.pipeline import PipelinedGrid
from fedsim.deploy.coordinator.sites import PATIENCE, MessageTransport, RemoteSites
from fedsim.deploy.files import read_json
from fedsim.deploy.proposal import FILE_NAME, Proposal
from fedsim.durable import write_atomically
from fedsim.errors import InputError, TrainingError
from fedsim.federation.channel import Channel
from fedsim.federation.folder import claim_folder
from fedsim.federation.result import Result, RoundRecord
from fedsim.plan.faults import Faults
from fedsim.plan.files import ScenarioSource, load_scenario, with_earlier_choices
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Engine, Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.strategies.choice import with_client
from fedsim.workflows.computation import release
from fedsim.workflows.preflight import check_start, preflight
from fedsim.workflows.study import train

# Sites have paid for the whole plan, so its rounds must not all be lost to one lasting fault.
MOST_ABORTS_IN_A_ROW = 3


def deploy(
    federation: str | PathLike[str],
    scenario: ScenarioSource,
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    patience: float = PATIENCE,
    on_round: OnRound | None = None,
    transport: MessageTransport | None = None,
) -> Result | ComputationResult:
    """Runs a scenario at the sites of a federation, whose SuperLink must be running.

    Args:
        federation: The folder that `fedsim deploy init` made.
        scenario: A TOML file, a bundled name, or a mapping of the same shape.
        out: The run's folder. By default a new one under runs/.
        resume: Whether to carry on the run in `out`, or else the latest of its name.
        patience: How many seconds to wait for the link, for an operator's approval, or for sites
            that the run cannot go on without.
        on_round: Called with the record of each round of training.
        transport: Carries the messages in place of the link.

    Returns:
        A `Result` if the scenario trains, or else a `ComputationResult`.

    Example:
        >>> import fedsim
        >>> fedsim.deploy("federation", "study.toml").privacy.epsilon  # doctest: +SKIP
    """
    folder, loaded = CoordinatorFolder(Path(federation)), load_scenario(scenario)
    where = None if out is None else Path(out)
    with propose(
        folder, loaded, out=where, resume=resume, patience=patience, transport=transport
    ) as deployment:
        return deployment.execute(on_round)


@dataclass(frozen=True)
class Deployment:
    """A run that every site has agreed to, and the transport to those sites."""

    plan: StagedPlan
    proposal: Proposal
    sites: RemoteSites
    claim: Callable[[], Path]
    notes: tuple[str, ...]
    mishaps: Mishaps | None = None

    def execute(self, on_round: OnRound | None = None) -> Result | ComputationResult:
        plan, folder = self.plan, self.claim()
        if not isinstance(plan, Plan):
            return release(self, folder)
        listeners = (on_round, _StopIfStuck()) if on_round else (_StopIfStuck(),)
        return train(
            training_of(plan.scenario)(listeners=listeners), self, folder, notes=self.notes
        )

    def ledger(self, folder: Path | None) -> Journal:
        # A release that is asked for again after a crash is not booked twice.
        journal = Journal(ledger_in(folder), plan=f"deployed {self.plan.digest}", replays=True)
        if folder:
            write_atomically(folder / FILE_NAME, self.proposal.text.encode())
        return journal

    @contextmanager
    def open(self, journal: Journal, key: bytes) -> Iterator[Channel]:
        plan = self.plan
        grid = SiteGrid(self.sites, plan, self.proposal, journal, self.mishaps)
        yield Channel(
            grid,
            plan.aggregation,
            names=plan.metadata.names,
            timeout=plan.scenario.round_timeout,
            secure=lambda inner, _: PipelinedGrid(inner, grid),
        )
        grid.transcript.end()

    def book_preparation(self, journal: Journal) -> None:
        """No row of a deployed site is read but by its own sums."""


@contextmanager
def propose(
    coordinator: CoordinatorFolder,
    scenario: Scenario,
    *,
    out: Path | None = None,
    resume: bool = False,
    patience: float = PATIENCE,
    transport: MessageTransport | None = None,
    dry_run: bool = False,
    mishaps: Mishaps | None = None,
) -> Iterator[Deployment]:
    """A new run needs every site to be there and to agree. A resumed one needs only enough.

    A `dry_run` does not wait for the sites' operators. A rehearsal has `mishaps`.
    """
    terms = coordinator.federation.table_terms
    layout, positive = terms.layout_for(scenario), terms.positive_for(scenario)
    notes = _unplayed(scenario.faults, rehearsed=mishaps is not None)
    scenario = deployable(scenario)
    with ExitStack() as stack:
        sites = stack.enter_context(coordinator.sites(patience=patience, transport=transport))

        def claim() -> Path:
            return stack.enter_context(claim_folder(out, name=scenario.name, resume=resume))

        folder = claim() if resume else None
        earlier = None
        if folder and (folder / FILE_NAME).exists():
            earlier = read_json(Proposal, folder / FILE_NAME)
            scenario = with_earlier_choices(scenario, earlier.settings)
        test_sites = scenario.data.test_sites if scenario.trains else ()
        metadata = earlier.census if earlier else sites.metadata(layout, test_sites)
        plan = plan_for(scenario, metadata, deployed=True)
        if isinstance(plan, Plan):
            preflight(plan)
        check_start(plan, out=folder or out, resume=resume)
        run = earlier.run if earlier else uuid.uuid4().hex
        proposal = Proposal.of(plan, run=run, positive=positive)
        if earlier is None:
            sites.propose(proposal.text, wait=not dry_run)
        elif (proposal.plan_digest, layout) != (earlier.plan_digest, metadata.layout):
            raise InputError(
                f"{folder} is a run with other settings. Resume it with the same ones (its "
                "scenario.toml has them), or start a new run."
            )
        yield Deployment(
            plan, earlier or proposal, sites, lambda: folder or claim(), notes, mishaps
        )


def deployable(scenario: Scenario) -> Scenario:
    """The scenario without what only a simulation has. Refuses what no site would agree to."""
    privacy = scenario.privacy
    if (
        privacy.noise == "central"
        or privacy.epsilon == float("inf")
        or privacy.noise_multiplier == 0
    ):
        raise InputError(
            "In a deployment nothing leaves a site without noise. Give privacy.epsilon a finite "
            'value, with privacy.noise = "local" or "shared".'
        )
    simulated = {"partition": None, "faults": Faults(), "engine": Engine()}
    return with_client(scenario).model_copy(update=simulated)


def _unplayed(faults: Faults, *, rehearsed: bool) -> tuple[str, ...]:
    if rehearsed:
        return ("A rehearsal leaves out faults.poison.",) if faults.poison else ()
    return ("The scenario's [faults] are for simulations and rehearsals.",) * (faults != Faults())


class _StopIfStuck:
    def __init__(self) -> None:
        self._aborts = 0

    def __call__(self, record: RoundRecord) -> None:
        self._aborts = self._aborts + 1 if record.status == "aborted" else 0
        if self._aborts == MOST_ABORTS_IN_A_ROW:
            raise TrainingError(
                f"{self._aborts} rounds in a row aborted. {record.reason} Once that is mended, "
                "pass --resume."
            )
