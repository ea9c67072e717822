"""What the coordinator tells the sites about a run. Each derives the plan and its cost itself."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from fedsim.computations.planning import plan_for
from fedsim.deploy.files import read_bytes, read_json
from fedsim.dp.schema import Value
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.files import plain_values
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.settings import Settings, parse

FILE_NAME = "proposal.json"
MAX_ROWS = 10**12
# What a connection proposes for any one statistic, since a site prices an analysis by its stage.
ANY_STATISTIC = {"name": "sums", "kind": "count"}

# All that a site takes from a scenario. Paths, faults, callbacks and keys yet to be invented are
# refused because they are not listed.
SHARED_KEYS = {
    "": "name rounds seed",
    "model": "kind hidden activation factory frozen",
    "training": "calibrated batch_size sampling_rate local_epochs local_steps learning_rate "
    "optimizer momentum weight_decay warmup decay average_last class_weights loss correction "
    "gradients precision metrics metric_bounds collate",
    "strategy": "name client weighting weight_power weight_cap fraction sampling",
    "privacy": "epsilon noise_multiplier delta clip_norm unit noise colluders site_epsilon "
    "max_sites_per_person max_rows_per_person clip_quantile preprocessing_share correlation",
    "stopping": "patience keep_best metric goal every",
    "secure_aggregation": "enabled threshold",
}
_COMPUTATIONS = ("analysis", "synthesis", "computation")  # each checks its own keys
_SHARED = {(section, key) for section, keys in SHARED_KEYS.items() for key in keys.split()}

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Proposed(Settings):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    run: str = Field(pattern=r"^[0-9a-f]{32}$")
    settings: dict[str, Any]

    @classmethod
    def read(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise ProtocolError("The proposal is malformed, or from another version.") from None

    @cached_property
    def text(self) -> str:
        return self.model_dump_json()

    def check_same(self, path: Path) -> None:
        """Raises ProtocolError unless it is the proposal that a site has kept there."""
        if not path.exists() or read_json(type(self), path).text != self.text:
            raise ProtocolError("The site began a run with this id under another plan.")


class PartyProposal(_Proposed):
    """A run that is not sums. Only its own kind of party reads its `settings`."""

    name: str = Field(max_length=200)


class Proposal(_Proposed):
    """`weights` is the digest of starting weights that a site needs a copy of its own of.

    `positive` has the labels that count as such, for an outcome other than the federation's own.
    """

    format: Literal[1, 2] = 2  # in a run of format 1, sites split their rows by the public seed
    census: PublicMetadata  # under its name in format 1
    weights: Digest | None = None
    positive: tuple[Value, ...] | None = None
    plan_digest: str = ""  # so that a site whose fedsim plans otherwise notices

    @classmethod
    def of(cls, plan: StagedPlan, *, run: str, positive: tuple[Value, ...] | None = None) -> Self:
        scenario, values = plan.scenario, plain_values(plan.scenario)
        keys = (*SHARED_KEYS[""].split(), *_COMPUTATIONS)
        settings = {key: values[key] for key in keys if key in values}
        for section in filter(None, SHARED_KEYS):
            given = values[section].items()
            settings[section] = {key: each for key, each in given if (section, key) in _SHARED}
        if not scenario.stopping.is_on:
            del settings["stopping"]
        # The server's own code stays with it: sites need only the weights that it gave.
        strategy = settings["strategy"]
        if ":" in strategy["name"]:
            strategy["name"] = "custom"
        if isinstance(plan, Plan) and _names_code(strategy.get("weighting")):
            strategy["weighting"] = {site.name: site.weight for site in plan.sites}
        model = scenario.model
        needed = model.weights if model.frozen or model.factory else None
        digest = digest_of(needed) if needed else None
        draft = cls(
            run=run, settings=settings, census=plan.metadata, weights=digest, positive=positive
        )
        derived = plan_of(draft)
        if plan.deployed and _essentials(derived) != _essentials(plan):
            raise InputError(
                "The sites would derive another plan than this one, so it has a setting that "
                "they are not sent. Simulate it instead, and please report this."
            )
        return draft.model_copy(update={"plan_digest": derived.digest})

    def substance(self) -> object:
        """All of it but its id and the sites' counts."""
        counted = {"run": True, "plan_digest": True, "census": {"rows", "held_out_rows"}}
        return self.model_dump_json(exclude=counted), self.census.trainers  # type: ignore[arg-type]

    def scenario(self) -> Scenario:
        """Raises InputError for any setting that is not the coordinator's to choose."""
        for name, value in self.settings.items():
            if name in _COMPUTATIONS:
                continue
            is_section = name and isinstance(value, dict)
            for pair in [(name, key) for key in value] if is_section else [("", name)]:
                if pair not in _SHARED:
                    key = ".".join(filter(None, pair))
                    raise InputError(f"A coordinator cannot set {key!r:.80} at a site.")
        scenario = parse(Scenario, self.settings, source="The proposal")
        if _names_code(scenario.strategy.weighting):
            raise InputError(
                "strategy.weighting names code, and a site imports none for a message."
            )
        return scenario


def run_of(proposal: str) -> str:
    """The run's id in any kind of proposal, or nothing if it has none."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return _Proposed(run=json.loads(proposal)["run"], settings={}).run
    return ""


def plan_of(proposal: Proposal) -> StagedPlan:
    """The plan as every site derives it. It imports the scenario's computation, if it has one."""
    metadata = proposal.census
    counts = (*metadata.rows, *metadata.held_out_rows)
    aligned = len(metadata.names) == len(metadata.rows) == len(metadata.held_out_rows)
    if not aligned or not all(0 <= count <= MAX_ROWS for count in counts):
        raise InputError("The proposal's row counts are impossible.")
    return plan_for(proposal.scenario(), metadata, deployed=True)


def digest_of(path: Path) -> str:
    return hashlib.sha256(read_bytes(path)).hexdigest()


def _essentials(plan: StagedPlan) -> object:
    """Who answers what, and at what cost."""
    shared = plan.stages, plan.delta, replace(plan.aggregation, neighbours=None)
    if not isinstance(plan, Plan):
        return shared
    return shared, plan.cohorts, [(site.rounds, site.steps, site.costs) for site in plan.sites]


def _names_code(weighting: object) -> bool:
    return isinstance(weighting, str) and ":" in weighting
