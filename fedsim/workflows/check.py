"""Scenarios as regression tests: run reproducibly, and compare with their [expect]."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack
from xml.etree import ElementTree

from fedsim.computations.result import ComputationResult
from fedsim.errors import FedsimError, InputError, MissingDataError, suggest
from fedsim.federation.result import Result
from fedsim.plan.files import ScenarioSource
from fedsim.plan.scenario import Range, Scenario
from fedsim.reprs import shown, summary
from fedsim.workflows.arguments import Data, StudyArguments, takes_study_arguments
from fedsim.workflows.run import assemble, train_scenario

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

    def __repr__(self) -> str:
        verdict = "FAILED" if self.failures else "skipped" if self.skipped else "passed"
        lines = self.failures or [*filter(None, [self.skipped]), *map(str, self.findings)]
        return summary(f"Check of {shown(self.name)}: {verdict}", *lines)


def load_checkable(
    source: Any, overrides: Mapping[str, Any] | None = None, **arguments: Unpack[StudyArguments]
) -> tuple[Scenario, Any]:
    """What `assemble` gives, on the local engine unless it is set: both give the same model."""
    arguments["engine"] = arguments.get("engine") or "local"
    changes = {"privacy.budget": None, **(overrides or {})}
    scenario, supplied = assemble(source, overrides=changes, **arguments)
    if not scenario.expect:
        raise InputError(
            f"{scenario.name} has no [expect], so there is nothing to check. In Python, pass one "
            'such as expect={"loss": {"max": 0.5}}.'
        )
    known = [*dict.fromkeys([*scenario.training.own_metrics, *MEASURES])]
    for measure in scenario.expect.keys() - {*known} if scenario.trains else ():
        hint = suggest(measure, known) or f" There are: {', '.join(known)}."
        raise InputError(
            f"{scenario.name}: expect.{measure} is not something a run measures.{hint}"
        )
    return scenario, supplied


@takes_study_arguments
def check(
    scenario: "ScenarioSource | Data | None" = None,
    overrides: Mapping[str, object] | None = None,
    *,
    expect: Mapping[str, Mapping[str, float]] | None = None,
    progress: bool = False,
    **arguments: Unpack[StudyArguments],
) -> Outcome:
    """Runs a scenario as a test, and compares its results with its [expect].

    The noise follows from the seed, so the result repeats. It writes nothing and charges no budget.
    The engine is "local" unless it is set in this call.

    Args:
        expect: A `min` or a `max` for each measure, in place of the scenario's [expect].
        progress: Whether to show a progress bar.

    Returns:
        The `findings`, one for each expectation, and the `failures` in words. `skipped` says which
        named data set is absent, and `error` why the run stopped.

    Example:
        >>> import fedsim
        >>> scenario = {"rounds": 2, "data": {"generate": {"rows": 500, "features": 5}}}
        >>> fedsim.check(scenario, expect={"completed_rounds": {"min": 3}}).failures
        ['completed_rounds is 2, expected at least 3']
    """
    from fedsim.workflows.computation import prepare_job

    changes = {**({} if expect is None else {"expect": expect}), **(overrides or {})}
    loaded, rows = load_checkable(scenario, changes, **arguments)
    started = time.perf_counter()
    try:
        if loaded.trains:
            result = train_scenario(
                loaded,
                rows,
                out=None,
                reproducible=True,
                resume=False,
                progress=progress,
                save=False,
            )
            measured = _measures(result)
        else:
            measured = _released(prepare_job(loaded, rows, reproducible=True).run(save=False))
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
