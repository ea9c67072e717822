"""One run of a sweep, from what it depends on to the scores that are kept of it."""

import copy
import hashlib
import json
import math
import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from fedsim.data.dealing import Dealing
from fedsim.data.discovery import exact_layout
from fedsim.data.loading import deal_rows
from fedsim.data.population import Population
from fedsim.data.shuffling import Shuffle
from fedsim.errors import InputError, TrainingError
from fedsim.federation import metrics
from fedsim.federation.metrics import Array
from fedsim.federation.result import ItemScores, RoundRecord
from fedsim.federation.thresholds import threshold_of
from fedsim.plan.files import load_scenario, plain_values
from fedsim.plan.modes import mode_of
from fedsim.plan.scenario import Scenario
from fedsim.plan.units import planned_epsilon
from fedsim.report.run.diagnostics import estimates
from fedsim.workflows import baselines
from fedsim.workflows.datasets import dataset_lengths
from fedsim.workflows.outputs import FailedRunError
from fedsim.workflows.preparation import Study, prepare
from fedsim.workflows.study import execute
from fedsim.workflows.sweep import datasets
from fedsim.workflows.sweep.converged import Learners
from fedsim.workflows.sweep.journal import Parts, TrialOutcome, TrialSpending
from fedsim.workflows.sweep.personalised import Personalising

_NO_EFFECT_ON_SCORES = ("name", "description", "callback", "engine", "expect")


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    arrangement: str  # "federated", "pooled" or "alone"
    train_fraction: float
    reproducible: bool
    inputs: str  # from `digest_inputs`
    call: str  # tells this call of `sweep` from every other
    left_out: str | None = None  # the site whose rows alone are scored
    personalises: bool = False  # whether each site also scores its personalised model

    @cached_property
    def key(self) -> str:
        """Equal for two trials that are the same experiment, in this sweep or an earlier one."""
        settings = plain_values(self.scenario)
        for name in _NO_EFFECT_ON_SCORES:
            settings.pop(name, None)
        # The keys that release 0.1.0 stored lack these, so they count only where they are set.
        if not self.scenario.model.monotone:
            del settings["model"]["monotone"]
        for name in ("stopping", "clock"):
            if not plain_values(getattr(self.scenario, name), defaults=False):
                del settings[name]
        facts = [settings, self.arrangement, self.train_fraction, self.reproducible, self.inputs]
        facts += [] if self.left_out is None else [self.left_out]
        # Nothing says that a Python object is the one that an earlier sweep had under its name.
        objects = _object_ids(self.scenario)
        return _digest([*facts, objects, self.call if objects else ""])[:24]

    @property
    def source(self) -> str:
        """Equal for two trials that start from the same rows."""
        scenario = self.scenario
        return _digest([scenario.seed, plain_values([scenario.data, scenario.partition or {}])])

    @property
    def is_plain(self) -> bool:
        """Whether it has no DP."""
        return self.scenario.privacy.epsilon == math.inf

    def shown(self, outcome: TrialOutcome) -> TrialOutcome:
        """Without its time, if that would tell the sizes of secret cohorts."""
        secret = mode_of(self.scenario).secret_rate is not None
        return outcome.model_copy(update={"seconds": None}) if secret else outcome


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _object_ids(value: Any) -> list[int]:
    if isinstance(value, str | int | float | Path | None):
        return []
    if isinstance(value, list | tuple):
        return [token for each in value for token in _object_ids(each)]
    if isinstance(value, dict) or hasattr(value, "model_fields_set"):
        return _object_ids([*dict(value).values()])
    return [id(value)]


def digest_inputs(files: tuple[Path, ...], supplied: Any) -> str:
    """A digest of the files' and the supplied data's contents, so that new data is run anew."""
    digest = hashlib.sha256()
    pickle.dump(supplied, SimpleNamespace(write=digest.update))
    by_site = supplied.values() if isinstance(supplied, Mapping) else supplied
    listed = by_site if isinstance(supplied, Mapping | list) else ()
    for path in (*files, *(Path(each) for each in listed if isinstance(each, str | PathLike))):
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


class Bench:
    """Runs trials one after another, and keeps the last rows loaded for the next.

    Trials of one seed are dealt and split alike, by the sweep's `secret` if it has one.
    """

    def __init__(self, supplied: Any, secret: bytes | None) -> None:
        self.supplied, self.secret = supplied, secret
        self._loaded: dict[str, Dealing] = {}
        self._personalising = Personalising()

    def dealing(self, trial: Trial) -> Dealing:
        scenario, is_dataset = trial.scenario, trial.scenario.data.factory is not None
        if is_dataset or trial.source not in self._loaded:  # a factory's name does not tell which
            self._loaded.clear()
            supplied = dataset_lengths(scenario) if is_dataset else self.supplied
            shuffle = Shuffle(seed=scenario.seed, secret=self.secret)
            self._loaded[trial.source] = deal_rows(
                scenario.data, scenario.partition, shuffle, supplied=supplied
            )
        return baselines.thinned(self._loaded[trial.source], trial.train_fraction)

    def run(self, trial: Trial) -> TrialOutcome:
        """In this process, whatever the scenario's engine."""
        start, key = time.perf_counter(), trial.key
        trial = replace(trial, scenario=load_scenario(trial.scenario, {"engine.name": "local"}))
        dealing = self.dealing(trial)
        try:
            if trial.arrangement == "alone":
                is_dataset = dealing.pool.layout.is_dataset
                found = (_each_dataset_alone if is_dataset else _each_alone)(trial, dealing)
            else:
                found = _together(trial, dealing, self._personalising)
        except TrainingError as error:
            found = self.failure(trial, str(error))
            if isinstance(error, FailedRunError):
                found["aborted_rounds"] = error.aborted_rounds
        return TrialOutcome(key=key, seconds=time.perf_counter() - start, **found)

    def failure(self, trial: Trial, error: str) -> dict[str, Any]:
        """That a run failed depends on its rows too, so it costs all that it had planned."""
        if trial.is_plain or not (plan := study_of(trial, self.dealing(trial)).plan).noised:
            return {"error": error}
        cost = {"epsilon": planned_epsilon(plan), "spending": TrialSpending.of(plan)}
        return {"error": error, "private": not trial.reproducible, **cost}


def study_of(trial: Trial, dealing: Dealing) -> Study:
    """For a trial that is one run, federated or pooled."""
    scenario, name = trial.scenario, trial.scenario.strategy.name
    if not isinstance(name, str):  # the user's object must not carry one run into the next
        scenario = load_scenario(scenario, {"strategy.name": copy.deepcopy(name)})
    rows: Dealing | Population = dealing
    if trial.arrangement != "federated":
        if dealing.pool.layout.is_dataset:  # which has no blanks, and nothing to discover
            scenario, rows = datasets.pooled(scenario, _seen(dealing))
        elif trial.is_plain:
            rows = baselines.pooled(_seen(dealing))[0]
        else:
            rows = baselines.pooled_dealing(dealing)
    return prepare(scenario, rows, reproducible=trial.reproducible)


def _seen(dealing: Dealing) -> Population:
    """Whoever holds the rows in one place sees their kinds and classes."""
    return dealing.population(exact_layout(dealing.pool))


def _together(trial: Trial, dealing: Dealing, personalising: Personalising) -> dict[str, Any]:
    study, found, personalised = study_of(trial, dealing), {}, {}
    is_dataset = study.population.layout.is_dataset
    if trial.is_plain and trial.arrangement == "pooled" and not is_dataset:
        learners = Learners(study)
        predictions = learners.predictions(learners.own_model)
    else:
        result = execute(study, save=False)
        found = {
            "aborted_rounds": sum(each.status == "aborted" for each in result.rounds),
            "private": result.privacy.private,
            "epsilon": result.privacy.epsilon,
            "spending": TrialSpending.of(study.plan) if study.plan.noised else None,
            "rounds": [
                {"round": each.round, **scored}
                for each in result.rounds
                if (scored := _round_scores(each, with_loss=is_dataset))
            ],
        }
        if items := result.item_scores:
            return found | datasets.scores(_seen(dealing), items, left_out=trial.left_out)
        assert result.held_out is not None
        predictions = result.held_out.predictions
        if trial.personalises:
            personalised = personalising.scores(result.model, study.population, trial.scenario.seed)
    population = study.population
    if trial.arrangement == "pooled":
        population = dealing.population(population.layout)
        predictions = predictions[baselines.pooled(population)[1].argsort()]
    scored_parts = _scores(trial, population, predictions)
    scored_parts["sites"].columns.update(personalised)
    return found | scored_parts


def _round_scores(record: RoundRecord, *, with_loss: bool) -> dict[str, float]:
    return record.metrics | ({"loss": record.loss} if with_loss and record.loss is not None else {})


def _each_dataset_alone(trial: Trial, dealing: Dealing) -> dict[str, Any]:
    population, found = _seen(dealing), {}
    failure = TrainingError("No site has both items to train on and items held out.")
    test, names = population.test, population.site_names
    for site in np.intersect1d(population.train.sites, test.sites).tolist():
        rows = baselines.alone(population, site)
        study = prepare(trial.scenario, rows, reproducible=trial.reproducible)
        try:
            found[site] = execute(study, save=False).item_scores
        except TrainingError as error:
            failure = error
    if not (scored := {site: items for site, items in found.items() if items}):
        raise failure
    metrics = next(iter(scored.values())).names
    values = np.full((len(test), len(metrics)), np.nan)
    values[answered := np.isin(test.sites, [*scored])] = np.concatenate(
        [items.values for items in scored.values()]
    )
    items = ItemScores(metrics, values, test.sites)
    outcome = datasets.scores(population, items, left_out=None, whole=bool(answered.all()))
    models = tuple("factory" * (site in scored) for site in range(len(names)))
    return outcome | {"sites": outcome["sites"].model_copy(update={"alone_models": models})}


def _each_alone(trial: Trial, dealing: Dealing) -> dict[str, Any]:
    population = _seen(dealing)
    test, layout = population.test, population.layout
    predictions = np.zeros((len(test), layout.outputs) if layout.classes else len(test))
    if layout.event:  # every site's curves must reach as far
        everyone = baselines.pooled(population)[0]
        encoder = prepare(trial.scenario, everyone, reproducible=trial.reproducible).encoder
        horizon = encoder.baseline.horizon if encoder.baseline else None
        population = replace(population, layout=layout.model_copy(update={"horizon": horizon}))
        predictions = encoder.predictions(predictions)
    answered = np.isin(test.sites, population.train.sites)
    models = [""] * len(population.site_names)
    for site in np.unique(test.sites[answered]).tolist():
        own = slice(*test.sites.searchsorted([site, site + 1]))
        rows = baselines.alone(population, site)
        learners = Learners(prepare(trial.scenario, rows, reproducible=trial.reproducible))
        try:
            name, learner = learners.best()
            predictions[own], models[site] = learners.predictions(learner), name
        except TrainingError:
            answered[own] = False
            if not answered.any():
                raise
    return _scores(trial, population, predictions, answered, tuple(models))


def _scores(
    trial: Trial,
    population: Population,
    predictions: Array,
    answered: Array | None = None,
    alone_models: tuple[str, ...] = (),
) -> dict[str, Any]:
    """A site with no model of its own leaves rows unanswered, and then the whole has no score."""
    test, count = population.test, len(population.site_names)
    if trial.left_out is not None:
        own = np.flatnonzero(test.sites == population.site_names.index(trial.left_out))
        test, predictions = test.take(own), predictions[own]
    answered = np.ones(len(test), bool) if answered is None else answered
    scores_by = partial(
        metrics.scores_by, threshold=threshold_of(trial.scenario.report, predictions[answered])
    )
    by_site: dict[str, Array] = scores_by(
        predictions[answered], test.targets[answered], test.sites[answered], count=count
    )
    by_site |= {"rows": test.counts(count), "training_rows": population.train.counts(count)}
    found: dict[str, Any] = {"sites": _parts(population.site_names, by_site, alone_models)}
    if answered.all():
        found["metrics"] = metrics.final_scores(predictions, test.targets)
        if test.groups is not None:
            names, groups = np.unique(test.groups, return_inverse=True)
            by_group = scores_by(predictions, test.targets, groups, count=len(names))
            found["groups"] = _parts(tuple(names.tolist()), by_group)
    if trial.left_out is not None:
        found["left_out"] = {"rows": len(test)}
        for name, each in estimates(predictions, test.targets, test.persons).items():
            found["left_out"] |= {f"{name}_lower": each.lower, f"{name}_upper": each.upper}
    return found


def _parts(
    names: tuple[str, ...], table: dict[str, Array], alone_models: tuple[str, ...] = ()
) -> Parts:
    columns = {"held_out_rows" if name == "rows" else name: table[name].tolist() for name in table}
    return Parts(names=names, columns=columns, alone_models=alone_models)
