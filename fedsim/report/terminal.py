"""A run in the terminal: its plan, its progress and its outcome."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from fedsim.dp import accounting
from fedsim.engines.choice import with_engine
from fedsim.federation.result import Result, RoundRecord
from fedsim.plan import wording
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.report.markup import shorten, show
from fedsim.report.run.diagnostics import no_better_than_a_constant
from fedsim.report.wording import headline_scores

MOST_SITES_SHOWN = 50
MOST_CLASSES_SHOWN = 12
LINES_WHEN_LOGGED = 10
_LEADING = ("auc", "accuracy", "c_index", "r2", "rmse")


def plain_console(*, stderr: bool = False) -> Console:
    """A console on which users' text stays text."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def headline(plan: Plan) -> str:
    scenario, privacy = plan.scenario, plan.scenario.privacy
    units = "people" if privacy.unit == "person" else "rows"
    target = (
        f"noise {privacy.noise_multiplier}"
        if privacy.epsilon is None
        else f"epsilon {privacy.epsilon:g}"
    )
    guarantee = f"{target}, delta {plan.delta:.3g} a {privacy.unit}, {privacy.noise} noise"
    size = f"training {units}"
    if split := plan.metadata.layout.test_after:
        size = f"{units} less those with {printable(str(split))}"
    return (
        f"{printable(scenario.name)}: {len(plan.metadata.trainers):,} sites, "
        f"{sum(plan.metadata.rows):,} {size}, {plan.rounds} rounds; "
        f"{guarantee if plan.noised else 'NOT PRIVATE'}; "
        f"{masking_and_engine(plan)}"
    )


def masking_and_engine(plan: StagedPlan) -> str:
    masking = f"masking {'on' if plan.aggregation.masked else 'off'}"
    if plan.deployed:
        return masking
    is_local = with_engine(plan).scenario.engine.name == "local"
    return f"{masking}; {'in this process' if is_local else 'on Ray'}"


def show_plan(plan: Plan, *, epsilon: float) -> None:
    """What each site would do and spend. `epsilon` is the worst-off unit's."""
    console, training = plain_console(), plan.scenario.training
    table = Table(box=None, pad_edge=False)
    table.add_column("site", overflow="fold")
    for name in ("rows", "weight", "rounds", "steps", "sampling rate", "noise", "epsilon"):
        table.add_column(name, justify="right")
    whole_weight = sum(site.weight for site in plan.sites)
    for number in plan.metadata.trainers[:MOST_SITES_SHOWN]:
        site = plan.sites[number]
        spent = accounting.epsilon(plan.planned_events(number), delta=plan.delta)
        table.add_row(
            printable(site.name),
            f"{site.rows:,}",
            f"{site.weight / whole_weight:.4f}",
            str(site.rounds),
            f"{site.rounds * site.steps.steps:,}",
            f"{site.costs.round.sampling_rate:.4g}",
            f"{site.costs.round.noise_multiplier:.4g}",
            rounded_up(spent),
        )
    console.print(headline(plan), table, sep="\n")
    if (hidden := len(plan.metadata.trainers) - MOST_SITES_SHOWN) > 0:
        console.print(f"and {hidden:,} more sites")
    how = "fitted from one noisy sum a round"
    if not plan.mode.boosts:
        how = f"{training.optimizer} at a rate of {training.learning_rate:.3g}"
        how += f"; clip norm {plan.scenario.privacy.clip_norm}"
    console.print(f"Model: {wording.architecture(plan)}; {how}.")
    if plan.surveyed and plan.noised:
        events = plan.sites[min(plan.surveyed)].costs.discovery
        console.print(
            "Each epsilon includes finding what was not declared of the columns, which alone "
            f"costs {accounting.epsilon(events, delta=plan.delta):.3f}."
        )
    if reason := wording.not_private_because(plan):
        console.print(f"NOT PRIVATE. {reason}")
    else:
        against = wording.holds_against(plan)
        console.print(f"Epsilon {rounded_up(epsilon)} would hold against: {against}")
    console.print("Nothing was trained or spent.")


@contextmanager
def live_progress(plan: Plan) -> Iterator[Callable[[RoundRecord], None]]:
    """A bar on a terminal, and a few lines anywhere else."""
    console = plain_console(stderr=True)
    console.print(headline(plan))
    columns = (TextColumn("round"), MofNCompleteColumn(), BarColumn(16), TimeElapsedColumn())
    bar = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("starting the sites", total=plan.rounds)
    dropouts, aborted, score = 0, 0, ""

    def on_round(record: RoundRecord) -> None:
        nonlocal dropouts, aborted, score
        dropouts += record.dropped or 0
        aborted += record.status == "aborted"
        leading = [name for name in _LEADING if name in record.metrics]
        score = printable(_scores(record.metrics, [*leading, *record.metrics][:1])) or score
        parts = [
            score,
            _epsilon(record.epsilon),
            f"dropouts {dropouts}",
            aborted and f"aborted {aborted}",
        ]
        line = "  ".join(str(part) for part in parts if part)
        bar.update(task, completed=record.round, description=line)
        due = record.round % math.ceil(plan.rounds / LINES_WHEN_LOGGED) == 0
        if bar.disable and (due or record.round == plan.rounds):
            console.print(f"round {record.round}/{plan.rounds}  {line}")

    if bar.disable:
        yield on_round
        return
    with bar:
        yield on_round


def show_result(result: Result) -> None:
    console, privacy = plain_console(), result.privacy
    for note in result.notes:
        console.print(f"Note: {printable(note)}")
    if aborted := [record for record in result.rounds if record.status == "aborted"]:
        console.print(
            f"{len(aborted)} of {len(result.rounds)} rounds aborted. {printable(aborted[0].reason)}"
        )
    if result.simulated_seconds is not None:
        console.print(f"Simulated time: {show(result.simulated_seconds)} seconds")
    if result.classes:
        console.print(_classes(result))
    if result.horizon:
        horizon = f"{result.target} = {show(result.horizon)}"
        console.print(printable(f"Survival until {result.event}, predicted up to {horizon}"))
    for line in (*_held_out_scores(result), no_better_than_a_constant(result, result.held_out)):
        if line:
            console.print(line)
    if (why := result.decision.why) and (gains := result.gains_of(result.held_out)):
        flagged, caught = map(float, gains.at(result.threshold))
        console.print(
            f"Threshold {result.threshold:.4g} ({why}): flags {flagged:.1%} of held-out rows and "
            f"catches {caught:.1%} of positives ({'exact' if gains.exact else 'noised'})"
        )
    if privacy.private:
        console.print(
            f"Private for each {privacy.unit}: {_epsilon(privacy.epsilon)}, "
            f"delta {privacy.delta:.3g}"
        )
    else:
        console.print(f"NOT PRIVATE. {privacy.not_private_because}")
    report = result.folder / "report.html"
    console.print(
        f"Report: {report}" if report.exists() else f"Result: {result.folder / 'result.json'}"
    )
    console.print(
        f"Model{' (the only part to share)' if privacy.private else ''}: {result.folder / 'model'}"
    )


def _classes(result: Result) -> str:
    names = [repr(shorten(name, 40)) for name in result.classes[:MOST_CLASSES_SHOWN]]
    if len(result.classes) == 2:
        names[1] += " (positive)"
    if (hidden := len(result.classes) - len(names)) > 0:
        names.append(f"and {hidden:,} more")
    return printable(f"Classes of {result.target}: {', '.join(names)}")


def _held_out_scores(result: Result) -> list[str]:
    found = result.metrics
    if not result.metrics_are_exact and result.noised_score:
        shown = result.noised_score.informative()
        scores = _scores(shown, list(shown)) or "the rows were too few to score through the noise"
        return [f"Held-out scores (noised): {scores}", _calibration(result.noised_score.clear())]
    if not found:
        return []
    names = [*found] if result.task == "custom" else headline_scores(found, len(result.classes))
    scores = printable(_scores(found, names))
    exact = scores and f"Held-out scores (exact, for the analyst only): {scores}"
    return [exact, _calibration(found)]


def _calibration(found: dict[str, float]) -> str:
    calibration = []
    if "mean_predicted" in found and "mean_observed" in found:
        means = show(found["mean_predicted"]), show(found["mean_observed"])
        calibration.append("mean predicted {} against {} observed".format(*means))
    if "calibration_slope" in found:
        calibration.append(f"slope {found['calibration_slope']:.2f}")
    return f"Calibration: {', '.join(calibration)}" if calibration else ""


def _scores(metrics: dict[str, float], names: Sequence[str]) -> str:
    parts = [
        f"{name.replace('c_index', 'C-index').replace('_', ' ')} {metrics[name]:.3f}"
        for name in names
    ]
    if names and names[0] == "average_precision" and "mean_observed" in metrics:
        parts[0] += f" (base rate {show(metrics['mean_observed'])})"
    return "  ".join(parts)


def _epsilon(epsilon: float) -> str:
    return f"epsilon {rounded_up(epsilon)}" if epsilon < math.inf else "not private"


def rounded_up(epsilon: float) -> str:
    """To three places, so that the figure shown is itself a true bound."""
    return f"{math.ceil(epsilon * 1000) / 1000 if epsilon < math.inf else epsilon:.3f}"
