"""Scenarios as regression tests: run reproducibly, and compare with their [expect]."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fedsim.computations.result import ComputationResult
from fedsim.errors import FedsimError, InputError, MissingDataError, suggest
from fedsim.federation.result import Result
from fedsim.plan.files import ScenarioSource, load_scenario
from fedsim.plan.scenario import Range, Scenario

SCORES = (
    *("accuracy", "auc", "average_precision", "c_index", "loss", "r2", "rmse"),
    *("brier", "calibration_slope", "mean_predicted", "mean_observed"),
)
MEASURES = (*SCORES, "epsilon", "completed_rounds", "aborted_rounds", "dropouts")


@dataclass(frozen=True)
class Finding:
    """One expectation. A measure that the run does not have is None, and fails."""

    measure: str
    value: float | None
    expected: Range

    @property
    def passed(self) -> bool:
        low, high = self.expected.min, self.expected.max
        if self.value is None:
            return False
        return (low is None or self.value >= low) and (high is None or self.value <= high)

    @property
    def range(self) -> str:
        bounds = (("at least", self.expected.min), ("at most", self.expected.max))
        return " and ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None)

    def __str__(self) -> str:
        found = "not measured" if self.value is None else f"{self.value:.6g}"
        return f"{self.measure} is {found}, expected {self.range}"


@dataclass(frozen=True)
class Outcome:
    """`skipped` says which named data set is absent, and `error` why the run stopped."""

    name: str
    seconds: float
    findings: tuple[Finding, ...] = ()
    skipped: str = ""
    error: str = ""

    @property
    def failures(self) -> list[str]:
        """Empty if the scenario passed, or was skipped."""
        return [self.error] if self.error else [str(f) for f in self.findings if not f.passed]


def load_checkable(source: ScenarioSource, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """The scenario, on the local engine unless overridden: both engines give the same model."""
    scenario = load_scenario(
        source, {"engine.name": "local", "privacy.budget": None, **(overrides or {})}
    )
    if not scenario.expect:
        raise InputError(f"{scenario.name} has no [expect], so there is nothing to check.")
    own = scenario.training.own_metrics.keys()
    for measure in scenario.expect.keys() - {*MEASURES, *own} if scenario.trains else ():
        hint = suggest(measure, MEASURES) or f" There are: {', '.join(MEASURES)}."
        raise InputError(
            f"{scenario.name}: expect.{measure} is not something a run measures.{hint}"
        )
    return scenario


def check(scenario: ScenarioSource, overrides: Mapping[str, object] | None = None) -> Outcome:
    """Runs a scenario as a test, and compares its results with its [expect].

    The noise follows from the seed, so the result repeats. It writes nothing and charges no budget.

    Args:
        scenario: A TOML file, a bundled name or a mapping of settings, with an [expect].
        overrides: Values for any of the scenario's keys. The engine is "local" unless set here.

    Returns:
        The `findings`, one for each expectation, and the `failures` in words. `skipped` says which
        named data set is absent, and `error` why the run stopped.

    Example:
        >>> import fedsim
        >>> scenario = {"rounds": 2, "data": {"generate": {"rows": 500, "features": 5}}}
        >>> fedsim.check({**scenario, "expect": {"completed_rounds": {"min": 3}}}).failures
        ['completed_rounds is 2, expected at least 3']
    """
    from fedsim.workflows.computation import prepare_job
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.study import execute

    loaded, started = load_checkable(scenario, overrides), time.perf_counter()
    try:
        if loaded.trains:
            measured = _measures(execute(prepare(loaded, reproducible=True), save=False))
        else:
            measured = _released(prepare_job(loaded, reproducible=True).run(save=False))
    except MissingDataError as error:
        return Outcome(loaded.name, 0.0, skipped=str(error))
    except InputError:
        raise
    except FedsimError as error:
        return Outcome(loaded.name, time.perf_counter() - started, error=str(error))
    findings = tuple(Finding(name, measured.get(name), to) for name, to in loaded.expect.items())
    return Outcome(loaded.name, time.perf_counter() - started, findings)


def write_junit(outcomes: Iterable[Outcome], path: Path) -> None:
    suite = ElementTree.Element("testsuite", name="fedsim check")
    for outcome in outcomes:
        names = {"classname": "fedsim", "name": _xml_text(outcome.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{outcome.seconds:.3f}")
        if outcome.skipped:
            ElementTree.SubElement(case, "skipped", message=_xml_text(outcome.skipped))
        elif outcome.failures:
            ElementTree.SubElement(case, "failure", message=_xml_text("; ".join(outcome.failures)))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _xml_text(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _released(result: ComputationResult) -> dict[str, float]:
    """Each table's rows as NAME.rows, and as NAME its estimate if it has only one."""
    measures = {"epsilon": result.privacy.epsilon}
    for name, table in result.tables.items():
        measures[f"{name}.rows"] = len(table)
        if len(table) == 1 and "estimate" in table:
            measures[name] = float(table["estimate"].iloc[0])
    return measures


def _measures(result: Result) -> dict[str, float]:
    completed = sum(record.status == "completed" for record in result.rounds)
    return {
        **result.metrics,
        "epsilon": result.privacy.epsilon,
        "completed_rounds": completed,
        "aborted_rounds": len(result.rounds) - completed,
        "dropouts": sum(record.dropped or 0 for record in result.rounds),
    }
