"""A boosted model's tables: how much each column matters, and the shape of what it adds."""

import math
from collections.abc import Sequence

import numpy as np

from fedsim.boosting.kernels import shares_of
from fedsim.data.encoding import BinnedEncoding
from fedsim.dp.floats import Floats
from fedsim.federation.result import Result
from fedsim.models import BoostedModel
from fedsim.report.markup import left_out, shorten
from fedsim.report.page import BarChart, Block, Heading, LineChart, Series, Text
from fedsim.report.run.coefficients import WeightNoise, within_noise

_MOST_COLUMNS, _MOST_BARS, _MOST_CLASSES = 24, 12, 5
_MOST_BINS_AS_BARS, _TICKS = 6, 5
_MARGIN = 2.0  # over the usual size of a column with no signal


def shapes(result: Result) -> list[Block]:
    """Nothing for any other model. The charts follow from the model alone, and from no row."""
    # Asked first, since a stored model of the user's own design does not load without its code.
    is_additive = result.completed_rounds and "additive" in result.architecture
    if not (is_additive and isinstance(module := result.model.module, BoostedModel)):
        return []
    encoder, classes = result.model.encoder, result.classes
    columns, unit = encoder.binned, encoder.target.deviation
    tables = [
        _centred(module.table(j).astype(float) * unit, each) for j, each in enumerate(columns)
    ]
    sizes = np.sqrt(
        [shares_of(c) @ (t**2).mean(axis=1) for c, t in zip(columns, tables, strict=True)]
    )
    order = np.argsort(-sizes, kind="stable")
    clear = order[sizes[order] > unit * _by_chance(result, module)]
    label = "Log odds" if classes else f"Change in {shorten(result.target, 30)}"
    blocks: list[Block] = [
        Heading("What the model relies on"),
        Text(_meaning(result, module.trees)),
    ]
    if len(shown := clear[:_MOST_COLUMNS]):
        names = [columns[j].column for j in shown]
        note = "The deviation of what it adds, over the rows. "
        note += left_out(len(clear), len(shown), "columns")
        blocks.append(
            BarChart("How much each column matters", names, {label: sizes[shown]}, label, note=note)
        )
    series = classes[:_MOST_CLASSES] if len(classes) > 2 else (label,)
    blocks += [_shape(columns[j], tables[j], series, label) for j in shown]
    faint = [columns[j].column for j in order[len(clear) :]]
    return blocks + within_noise(faint, part="shapes", lacking="chart", most=_MOST_COLUMNS)


def _centred(table: Floats, column: BinnedEncoding) -> Floats:
    """Against the average row, and for many classes against the average class."""
    if table.shape[1] > 1:
        table = np.diff(table) if table.shape[1] == 2 else table - table.mean(axis=1, keepdims=True)
    return np.asarray(table - shares_of(column) @ table)


def _by_chance(result: Result, module: BoostedModel) -> float:
    """About the most that noise, and the luck of the rows, give a column with no signal."""
    noise, curvature = WeightNoise.of(result), 0.5
    if result.classes:
        odds = np.exp(module.intercept.detach().numpy() - module.intercept.max().item())
        curvature = max(0.02, (1 - (odds @ odds) / odds.sum() ** 2) / (len(odds) - 1) / 2)
    from_noise = noise.on_gradients * math.sqrt(len(module.bins)) / curvature
    return _MARGIN * math.sqrt(from_noise**2 + 4 / (noise.rows * curvature))


def _meaning(result: Result, trees: int) -> str:
    target, classes = shorten(result.target, 60), result.classes
    what = f"the predicted {target}"
    if len(classes) == 2:
        what = f"the log odds that {target} is “{shorten(classes[1], 60)}”"
    elif classes:
        what = "each class's log odds" + f", for the first {_MOST_CLASSES}" * (
            len(classes) > _MOST_CLASSES
        )
    rest = f" Its {trees:,} trees add what columns do together, which is not drawn." * bool(trees)
    return (
        f"Each chart shows what a column adds to {what}, against the average row.{rest} These are "
        "associations, and not causes. Small steps, and the values of rare bins, are mostly noise."
    )


def _shape(column: BinnedEncoding, table: Floats, names: Sequence[str], label: str) -> Block:
    shares, labels, title = np.array(column.shares), column.labels, shorten(column.column, 60)
    if column.groups or column.size <= _MOST_BINS_AS_BARS:
        unnamed = np.char.startswith(labels, "other values") & (shares > 0)
        named = np.flatnonzero((shares > 0) & ~(unnamed & (unnamed.sum() > 1)))
        bins = named[np.argsort(-shares[named], kind="stable")[:_MOST_BARS]]
        bins = bins[np.argsort(-table[bins, 0])] if column.groups else np.sort(bins)
        if not len(bins):
            return Text(f"{title} matters, but none of its values is common enough to be named.")
        bars = {name: table[bins, k] for k, name in enumerate(names)}
        note = f"The {len(bins)} commonest of {len(named)} categories." * (len(bins) < len(named))
        return BarChart(title, [labels[each] for each in bins], bars, label, note=note)
    count = column.size - 1
    corners = np.repeat(np.arange(count + 1), 2)[1:-1]
    lines = [Series(name, corners, np.repeat(table[:-1, k], 2)) for k, name in enumerate(names)]
    places = np.unique(np.linspace(1, count - 1, _TICKS).round().astype(int)).tolist()
    ticks = {place: column.shown(column.edges[place - 1], figures=3) for place in places}
    note = f"A missing value adds {table[-1, 0]:+.3g}." if shares[-1] and len(names) == 1 else ""
    return LineChart(title, f"{title}, a step for each bin", label, lines, x_ticks=ticks, note=note)
