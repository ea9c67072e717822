"""A study's tables as a journal prints them. They follow from the released tables alone."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

_WITH_LIMITS = ("missing", "sd", "q1", "median", "q3")
DESCRIBED = ["estimate", "lower", "upper", "count", "rows", *_WITH_LIMITS]
DESCRIBED += [f"{name}_{end}" for name in _WITH_LIMITS for end in ("lower", "upper")]
CURVES = ["survival", "lower", "upper", "at_risk", "events", "p_value"]
DASH, INDENT = "\N{EN DASH}", "\N{NO-BREAK SPACE}" * 3
_MEASURES = {
    "logistic": "Odds ratio",
    "linear": "Difference",
    "poisson": "Rate ratio",
    "hazards": "Hazard ratio",
}
ROUGH = 2.0  # an SD whose limits are further apart than this factor is marked with ~
_CLEARLY_MISSING = 1.7  # times a 95% margin, which noise alone passes once in 2,000


def table_one(table: pd.DataFrame) -> pd.DataFrame:
    """`describe`'s table with a line for each characteristic, and a column for each group."""
    groups = group_names(table, besides=["column", "category", *DESCRIBED])
    sizes = dict(zip(groups, table["rows"], strict=True))
    lines: list[list[str]] = []
    for name, rows in table.groupby("column", sort=False) if sizes else ():
        first = rows.iloc[: len(sizes)]
        if rows["category"].isna().all():
            lines += _of_numbers(str(name), first)
        else:
            lines.append([f"{name}, n (%)", *[""] * len(sizes)])
            for start in range(0, len(rows), len(sizes)):
                each = rows.iloc[start : start + len(sizes)]
                cells = map(
                    "{} ({})".format, _texts(each["count"], 0), _texts(100 * each.estimate, 1)
                )
                lines.append([f"{INDENT}{each['category'].iloc[0]}", *cells])
        if (first.missing > _CLEARLY_MISSING * (first.missing_upper - first.missing)).any():
            lines.append([f"{INDENT}Missing, n", *_texts(first.missing, 0)])
    heads = [f"{name} (n = {text(size, 0)})" for name, size in sizes.items()]
    return pd.DataFrame(lines, columns=["Characteristic", *heads])


def _of_numbers(name: str, rows: pd.DataFrame) -> list[list[str]]:
    places = decimals_for(rows.sd.fillna(rows.sd_upper).max(), digits=2, least=1)
    is_rough = (rows.sd_upper > ROUGH * rows.sd_lower) & rows.sd.notna()
    marks = ("~" * each for each in is_rough)
    cells = map("{} ({}{})".format, _texts(rows.estimate, places), marks, _texts(rows.sd, places))
    lines = [[f"{name}, mean (SD)", *cells]]
    quartiles = rows[["median", "q1", "q3"]]
    if quartiles.notna().any(axis=None):
        places *= bool((quartiles.round(places) % 1 > 0).any(axis=None))
        texts = (_texts(each, places) for _, each in quartiles.items())
        lines.append([f"{name}, median (IQR)", *map("{} ({} to {})".format, *texts)])
    return lines


def effects(table: pd.DataFrame, groups: Sequence[str] = ("Control", "Treated")) -> pd.DataFrame:
    """`compare`'s table, with each measure beside the groups' own figures."""
    lines: list[list[str]] = []
    for _, row in table.reset_index().iterrows():
        own = row[["control", "treated"]]
        if row.measure == "difference of means":
            places = decimals_for(row.upper - row.lower)
            cells = [*_texts(own, places), with_limits(row.estimate, row.lower, row.upper)]
        elif row.measure == "risk difference":
            points = with_limits(*100 * row[["estimate", "lower", "upper"]])
            cells = [*map(percent, own), points if points == DASH else f"{points} points"]
        else:
            cells = ["", "", with_limits(row.estimate, row.lower, row.upper, least=2)]
        lines.append([row.measure.capitalize(), *cells, "" if lines else p_text(row.p_value)])
    sizes = _texts(table.iloc[0][["control_rows", "treated_rows"]], 0)
    heads = map("{} (n = {})".format, groups, sizes)
    return pd.DataFrame(lines, columns=["Measure", *heads, "Estimate (95% CI)", "P"])


def survival_summary(table: pd.DataFrame) -> pd.DataFrame:
    """`kaplan_meier`'s table at a few of its times, with a column for each group."""
    groups, times = group_names(table, besides=["time", *CURVES]), table["time"].unique()
    shown = table["time"].isin(spaced(times, 5)[1:])
    cells = [
        with_limits(*100 * row, places=1)
        for row in table.loc[shown, ["survival", "lower", "upper"]].to_numpy()
    ]
    names = list(dict.fromkeys(groups))
    by_time = np.reshape(cells, (len(names), -1 if names else 0)).T
    lines = [
        [f"Survival at {time:g}, % (95% CI)", *row]
        for time, row in zip(table["time"][shown], by_time.tolist(), strict=False)
    ]
    if names:
        lines.insert(0, ["At risk at the start", *_texts(table.at_risk[table.time == 0], 0)])
        lines.insert(1, ["Events", *_texts(table.events[table.time == times[-1]], 0)])
    if len(names) > 1:
        lines.append(["Log-rank P", p_text(table.p_value.iloc[0]), *[""] * (len(names) - 1)])
    return pd.DataFrame(lines, columns=["", *names])


def as_effects(table: pd.DataFrame, *, family: str) -> tuple[str, pd.DataFrame]:
    """A regression's terms but the intercept, on the scale of the measure that is named first."""
    table, limits = table[table["term"] != "Intercept"], ["estimate", "lower", "upper"]
    if family != "linear":
        with np.errstate(over="ignore"):
            table = table.assign(**{name: np.exp(table[name].astype(float)) for name in limits})
    return _MEASURES[family], table


def terms(table: pd.DataFrame, *, family: str) -> pd.DataFrame:
    """A regression's table, with its terms in a column."""
    measure, table = as_effects(table, family=family)
    limits = table[["estimate", "lower", "upper"]].to_numpy(float)
    cells = [with_limits(*row, least=2 * (family != "linear")) for row in limits]
    p_values = [*map(p_text, table["p_value"].astype(float))]
    names = [*map(str, table["term"])]
    return pd.DataFrame({"Term": names, f"{measure} (95% CI)": cells, "P": p_values})


def as_text(layout: pd.DataFrame) -> str:
    """In columns of plain text: the first to the left, and the others to the right."""
    lines = [[*map(str, layout.columns)], *layout.to_numpy().tolist()]
    lines = [[cell.replace(INDENT, "  ") for cell in line] for line in lines]
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = "<" + ">" * len(widths)
    return "\n".join(
        "  ".join(map("{:{}{}}".format, line, aligns, widths)).rstrip() for line in lines
    )


def spaced(times: Sequence[float] | np.ndarray, most: int) -> list[float]:
    """The first and last of the times, and enough between to make about `most` even steps."""
    steps = len(times) - 1
    if steps <= most + 2:
        return list(map(float, times))
    parts = next((n for n in (most, most + 1, most - 1, most - 2) if steps % n == 0), most)
    return [float(times[round(steps * part / parts)]) for part in range(parts + 1)]


def group_names(table: pd.DataFrame, *, besides: Sequence[str]) -> list[str]:
    """Each row's group in words, from the columns that hold its keys."""
    keys = table.drop(columns=list(besides))
    words = [[f"{name}: {key}" for key in column] for name, column in keys.items()]
    return (
        [", ".join(parts) for parts in zip(*words, strict=True)] if words else ["All"] * len(table)
    )


def decimals_for(spread: float, *, digits: int = 2, least: int = 0) -> int:
    """The places that give a spread so many significant digits."""
    if not 0 < spread < math.inf:
        return max(least, 2)
    return min(max(digits - 1 - math.floor(math.log10(spread)), least * (spread < 100), 0), 12)


def text(value: float, places: int) -> str:
    if not math.isfinite(value):
        return DASH if math.isnan(value) else "∞" if value > 0 else "-∞"
    return f"{value:z,.{places}f}"


def _texts(values: "pd.Series[float]", places: int) -> list[str]:
    return [text(value, places) for value in values]


def percent(share: float) -> str:
    return DASH if math.isnan(share) else f"{text(100 * share, 1)}%"


def with_limits(
    estimate: float, lower: float, upper: float, *, least: int = 0, places: int | None = None
) -> str:
    """As "0.96 (0.91 to 1.02)", to the places that the interval's width calls for."""
    if math.isnan(lower):
        return DASH
    if places is None:  # two places serve a ratio until its interval is narrower than 0.03
        places = decimals_for((upper - lower) * (3.3 if least else 1), least=least)
    return "{} ({} to {})".format(*(text(each, places) for each in (estimate, lower, upper)))


def p_text(p_value: float) -> str:
    """A third place where two would hide which side of 0.05 it is on."""
    return "<0.001" if p_value < 0.001 else text(p_value, 3 if p_value < 0.1 else 2)
