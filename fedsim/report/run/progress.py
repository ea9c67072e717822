"""The parts of a run's report on its rounds and its sites."""

from collections import Counter

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.federation import metrics
from fedsim.federation.result import HeldOut, Result
from fedsim.report.guarantee import is_noised
from fedsim.report.markup import left_out
from fedsim.report.page import MOST_ROWS, BarChart, Block, LineChart, Series, Table, Text, show
from fedsim.report.run.quality import (
    MOST_WITH_INTERVALS,
    estimates_by,
    has_rare_class,
    score_chart,
)
from fedsim.report.wording import SCORE_NAMES, bound, counted, main_score, sentence


def training(result: Result) -> list[Block]:
    rounds = result.rounds
    if not rounds:
        return [Text("No round was run.")]
    numbers = [record.round for record in rounds]
    blocks: list[Block] = [Text(_progress(result))]
    if scored := [record for record in rounds if record.metrics or record.loss is not None]:
        at = [record.round for record in scored]
        rare = len(result.classes) == 2 and metrics.is_rare(result.metrics)
        names = ("auc",) if rare else ("auc", "accuracy") if result.classes else ("r2", "c_index")
        series = [
            Series(
                SCORE_NAMES.get(name, name),
                at,
                [record.metrics.get(name, np.nan) for record in scored],
            )
            for name in (scored[-1].metrics if result.task == "custom" else names)
            if name in scored[-1].metrics
        ]
        losses = [np.nan if record.loss is None else record.loss for record in scored]
        label = series[0].name if len(series) == 1 else "Score"
        note = "The final score may differ: it uses all held-out rows, and any averaging of rounds."
        blocks += [LineChart("Held-out score", "Round", label, series, note=note)] if series else []
        blocks.append(LineChart("Held-out loss", "Round", "Loss", [Series("Loss", at, losses)]))
        if result.simulated_seconds is not None:
            times = [record.simulated_seconds or np.nan for record in scored]
            by_time = [Series("Loss", times, losses)]
            blocks.append(LineChart("Held-out loss by simulated time", "Seconds", "Loss", by_time))
    if result.checks:
        verdicts = {False: "Passed", True: "Failed"}
        checks = [
            [c.round, c.score, c.margin, "No answer" if c.score is None else verdicts[c.failed]]
            for c in result.checks
        ]
        note = "A check fails if it is no better than the best before it, beyond their noise."
        heads = ["Round", "Noised score", "Margin", "Check"]
        blocks.append(Table(heads, checks, "Checks for stopping", note=note))
    if is_noised(result.privacy):
        spent = [Series("Spent", numbers, [record.epsilon for record in rounds])]
        top = result.privacy.epsilon
        if target := result.privacy.target_epsilon:
            ends = [numbers[0], numbers[-1]]
            spent.append(Series("Budget", ends, [target] * 2, style="reference"))
            top = max(top, target)
        blocks.append(LineChart("Epsilon", "Round", "Epsilon", spent, y_range=(0, 1.05 * top)))
    if any(record.dropped for record in rounds):
        counts = np.array([[record.participants, record.dropped] for record in rounds], dtype=float)
        turnout = [
            Series(name, numbers, values)
            for name, values in zip(("Counted", "Dropped"), counts.T, strict=True)
        ]
        if masking := result.privacy.masking:
            ends = [numbers[0], numbers[-1]]
            turnout.append(Series("Threshold", ends, [masking.threshold] * 2, style="reference"))
        blocks.append(LineChart("Dropouts", "Round", "Sites", turnout))
    if aborted := [record for record in rounds if record.status == "aborted"]:
        rows = [[str(record.round), sentence(record.reason)] for record in aborted]
        note = "The model stayed as it was. What the sites had sent is charged all the same."
        blocks.append(Table(["Round", "Why"], rows, "Abandoned rounds", note=note))
    return blocks


def _progress(result: Result) -> str:
    rounds = result.rounds
    completed = sum(record.status == "completed" for record in rounds)
    text = f"{completed:,} of {counted(result.planned_rounds, 'round')} completed"
    if all(record.dropped is not None for record in rounds):
        text += f", in {show(sum(record.seconds or 0 for record in rounds))} seconds"
    if sent := sum(record.bytes or 0 for record in rounds):
        text += f" and {show(sent / 1e6)} MB of messages"
    if result.simulated_seconds is not None:
        text += f" ({show(result.simulated_seconds)} seconds by the simulated clock)"
    if any(record.dropped is None for record in rounds):
        return f"{text}. Which sites took part, and how many, is kept secret."
    dropped = sum(record.dropped or 0 for record in rounds)
    if not dropped:
        return f"{text}. No site dropped out."
    hit = sum(bool(record.dropped) for record in rounds)
    return f"{text}, with {counted(dropped, 'dropout')} over {counted(hit, 'round')}."


def sites(result: Result, held_out: HeldOut | None) -> list[Block]:
    records = result.privacy.sites
    sizes = np.array([site.rows for site in records])
    weights = np.array([site.weight for site in records])
    scores: dict[str, Floats] = {}
    if held_out:
        scores = metrics.scores_by(
            held_out.predictions, held_out.targets, held_out.sites, count=len(records)
        )
        if has_rare_class(held_out):
            del scores["accuracy"]
    unit = "Rows" if result.test_after else "Training rows"
    unit = "People" if result.privacy.unit == "person" else unit
    charts: list[Block] = []
    if 1 < len(records) <= MOST_WITH_INTERVALS:
        names = [site.name for site in records]
        if held_out:
            found = estimates_by(held_out, held_out.sites, len(names))
            charts.append(score_chart(names, found, noun="site", classes=len(result.classes)))
        shares = {unit: 100 * sizes / max(1, sizes.sum()), "Weight": 100 * weights}
        charts.append(BarChart("Share of the data and of the weight", names, shares, "Per cent"))
    elif len(records) > MOST_WITH_INTERVALS:
        trained = sizes > 0
        panels = {"Weight, per cent": 100 * weights}
        if scores:
            score = main_score(scores, len(result.classes))
            panels = {SCORE_NAMES[score]: scores[score], **panels}
        for label, values in panels.items():
            points = [Series("Sites", sizes[trained], values[trained], style="points")]
            title = f"{label.split(',')[0]} by size of site"
            charts.append(LineChart(title, unit, label, points, log_x=True))
    return [*charts, _site_table(result, scores, unit)]


def _site_table(result: Result, scores: dict[str, Floats], unit: str) -> Table:
    records, unseen = result.privacy.sites, set(result.test_sites)
    dropouts = Counter(name for record in result.rounds for name in record.dropped_sites)
    order = list(range(len(records)))
    note = "A score from few held-out rows says little." if scores else ""
    if len(records) > MOST_WITH_INTERVALS:
        order = sorted(order, key=lambda at: -records[at].rows)[:MOST_ROWS]
        note = f"Largest first. {left_out(len(records), len(order), 'sites')} {note}"
    shown = [records[at] for at in order]
    columns: dict[str, list[object]] = {
        "Site": [site.name + " (held out whole)" * (site.name in unseen) for site in shown],
        unit: [site.rows for site in shown],
        "Held out": [site.held_out_rows for site in shown],
        "Weight": [f"{show(100 * site.weight)}%" for site in shown],
    }
    if result.test_after:  # the public counts are then of all rows
        columns[unit] = [max(site.rows, site.held_out_rows) for site in shown]
        del columns["Held out"]
        if scores:
            columns["Later rows"] = scores["rows"][order].astype(int).tolist()
    means = ("mean_predicted", "mean_observed")
    for name in ("auc", "accuracy", "c_index", "brier", "r2", "rmse", *means):
        if name in scores:
            columns[SCORE_NAMES[name]] = scores[name][order].tolist()
    if dropouts:
        columns["Dropouts"] = [dropouts[site.name] for site in shown]
    if is_noised(result.privacy):
        columns["Rounds charged"] = [site.rounds for site in shown]
        columns["Steps a round"] = [site.steps if site.rows else None for site in shown]
        columns["Sampling rate"] = [site.sampling_rate if site.rows else None for site in shown]
        columns["Noise multiplier"] = [
            site.noise_multiplier if site.rows else None for site in shown
        ]
        columns["Epsilon"] = [bound(site.epsilon) for site in shown]
    return Table(list(columns), list(zip(*columns.values(), strict=True)), note=note)
