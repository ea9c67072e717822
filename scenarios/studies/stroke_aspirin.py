"""A stroke trial's aspirin arm, analysed across its 466 hospitals, beside the pooled answers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import fedsim
from fedsim import dp
from fedsim.computations.result import ComputationResult
from fedsim.data.named import data_set
from fedsim.data.reading import read_table
from fedsim.dp.floats import Floats
from fedsim.dp.statistics.summaries import layout
from fedsim.plan.files import load_scenario
from fedsim.report.charts.study import ForestPlot
from fedsim.report.page import Heading, LineChart, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult

HORIZON, ARMS = 180, {"N": "No aspirin", "Y": "Aspirin"}
SMALLER = {"data.site_column": None, "partition.sites": 4}
LIMITS = ["estimate", "lower", "upper"]


def run(out: Path, *, quick: bool = False) -> StudyResult:
    scenario = load_scenario("stroke-aspirin", SMALLER if quick else {})
    result = fedsim.run(scenario, out=out / "run", engine="local", reproducible=True)
    assert isinstance(result, ComputationResult)
    (path,) = data_set("stroke-trial").find() or []
    rows, tables = read_table(path, only=["DIED", *scenario.data.columns]), result.tables
    schema = {**scenario.data.columns, "DIED": dp.Column(categories=(0, 1))}

    # So large an epsilon adds no noise, and these two are then the textbook's.
    def risks(column: str) -> pd.DataFrame:
        return dp.compare(rows, column, by="RXASP", schema=schema, epsilon=1e9).value

    described = dp.describe(
        rows, list(tables["Table 1"].column.unique()), by="RXASP", schema=schema, epsilon=1e9
    ).value
    pooled = {
        "Death, risk ratio": risks("DIED").loc[["risk ratio"]],
        "Recurrence, risk ratio": risks("ISC14").loc[["risk ratio"]],
        "Adjusted odds": _logistic(rows),
        "Adjusted hazards": _cox(rows),
    }
    private = {
        "Death, risk ratio": tables["Death"][1:2],
        "Recurrence, risk ratio": tables["Recurrence"][1:2],
        "Adjusted odds": layout.as_effects(tables["Adjusted odds"], family="logistic")[1],
        "Adjusted hazards": layout.as_effects(tables["Adjusted hazards"], family="hazards")[1],
    }
    ours, theirs = (pd.concat(each.values(), ignore_index=True) for each in (private, pooled))
    names = [
        f"{name}: {term}" if term else name
        for name, table in private.items()
        for term in table.get("term", [""])
    ]
    gaps = np.abs(np.log(ours.estimate / theirs.estimate)) / theirs.standard_error
    widths = ours.standard_error / theirs.standard_error
    texts = [
        [layout.with_limits(*row, least=2) for row in t[LIMITS].to_numpy()] for t in (ours, theirs)
    ]
    curves, errors = _curves(rows, tables["Survival"])
    aspirin = [at for at, name in enumerate(names) if "RXASP" in name or ":" not in name]
    both = [
        (table, source, at) for at in aspirin for table, source in enumerate(("private", "pooled"))
    ]
    side_by_side = layout.table_one(tables["Table 1"]).merge(
        layout.table_one(described).add_prefix("Pooled, "), left_index=True, right_index=True
    )
    side_by_side = side_by_side.drop(columns="Pooled, Characteristic")
    page = write_page(
        out / "stroke_aspirin.html",
        kind="Study",
        title="Aspirin after a stroke",
        lead=f"The International Stroke Trial's {len(rows):,} patients stay in "
        f"{len(result.site_names)} sites, which share the noise. Six analyses share epsilon 3.",
        blocks=[
            Text(
                f"Aspirin's ratios are within {gaps[aspirin].max():.1f} standard errors of the "
                f"pooled ones, with intervals at most {widths[aspirin].max():.2f} times as wide. "
                f"The curves are within {errors:.4f}. The furthest of all the ratios is "
                f"{names[int(gaps.argmax())]}, at {gaps.max():.1f} standard errors. The analyst's "
                "own report is run/report.html."
            ),
            ForestPlot(
                "Aspirin against none",
                ["" if table else names[at].partition(":")[0] for table, _, at in both],
                [(ours, theirs)[table][LIMITS].to_numpy()[at] for table, _, at in both],
                [f"{texts[table][at]}, {source}" for table, source, at in both],
                "Ratio (95% CI)",
                ratios=True,
            ),
            Table(
                ["Ratio (95% CI)", "Private", "Pooled", "Standard errors apart"],
                [*map(list, zip(names, *texts, map("{:.2f}".format, gaps), strict=True))],
                note="The pooled regressions are plain maximum likelihood, and Cox's model.",
                journal=True,
            ),
            LineChart("Survival", "Days", "Survival", curves),
            Heading("Table 1"),
            Table(list(side_by_side.columns), side_by_side.to_numpy().tolist(), journal=True),
        ],
    )
    figures = {
        "sites": len(result.site_names),
        "private": dict(zip(names, ours[LIMITS].to_numpy(), strict=True)),
        "pooled": dict(zip(names, theirs[LIMITS].to_numpy(), strict=True)),
        "gaps": dict(zip(names, gaps, strict=True)),
        "aspirin_widths": widths[aspirin].tolist(),
        "curve_error": errors,
    }
    return StudyResult(page, figures)


def _terms(rows: pd.DataFrame) -> Floats:
    levels = [rows.SEX == "M", rows.RCONSC == "D", rows.RCONSC == "U"]
    return np.column_stack([rows.RXASP == "Y", rows.AGE - 70, *levels]).astype(np.float64)


def _ratios(slopes: Callable[[Floats], tuple[Floats, Floats]], terms: int) -> pd.DataFrame:
    """Newton's method, given the score and the information at any coefficients."""
    found = np.zeros(terms)
    for _ in range(12):
        score, information = slopes(found)
        found = found + np.linalg.solve(information, score)
    errors = np.sqrt(np.linalg.inv(information).diagonal())
    limits = np.exp([found, found - 1.96 * errors, found + 1.96 * errors])
    return pd.DataFrame(limits.T, columns=LIMITS).assign(standard_error=errors)


def _logistic(rows: pd.DataFrame) -> pd.DataFrame:
    x, y = np.column_stack([np.ones(len(rows)), _terms(rows)]), rows.DIED.to_numpy(float)

    def slopes(coefficients: Floats) -> tuple[Floats, Floats]:
        risks = expit(x @ coefficients)
        return x.T @ (y - risks), x.T * (risks * (1 - risks)) @ x

    return _ratios(slopes, x.shape[1])[1:]


def _cox(rows: pd.DataFrame) -> pd.DataFrame:
    """With Breslow's rule for ties."""
    rows = rows[rows.TD >= 0].sort_values("TD", ascending=False)
    x, days = _terms(rows), rows.TD.to_numpy(float)
    died = (rows.DIED == 1).to_numpy(bool) & (days <= HORIZON)
    last_at_risk = (-days).searchsorted(-days[died], "right") - 1

    def slopes(coefficients: Floats) -> tuple[Floats, Floats]:
        weights = np.exp(x @ coefficients)[:, None]
        products = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
        total, means, squares = (
            (weights * e).cumsum(axis=0)[last_at_risk] for e in (1, x, products)
        )
        means, squares = means / total, (squares / total).sum(axis=0).reshape(x.shape[1], -1)
        return (x[died] - means).sum(axis=0), squares - means.T @ means

    return _ratios(slopes, x.shape[1])


def _curves(rows: pd.DataFrame, private: pd.DataFrame) -> tuple[list[Series], float]:
    """Each arm's private and pooled curve, and the largest gap between them."""
    series, gaps = [], []
    for colour, (arm, name) in enumerate(ARMS.items()):
        own, curve = rows[(arm == rows.RXASP) & (rows.TD >= 0)], private[arm == private.RXASP]
        days = np.arange(HORIZON + 1)
        deaths = np.array([((day == own.TD) & (own.DIED == 1)).sum() for day in days])
        pooled = np.cumprod(1 - deaths / [(day <= own.TD).sum() for day in days])
        gaps.append(np.abs(curve.survival - pooled[curve.time.astype(int)])[1:].max())
        limits = curve.survival, curve.lower, curve.upper
        series += [
            Series(f"{name}, private", curve.time, *limits, style="points", colour=colour),
            Series(f"{name}, pooled", days, pooled, style="steps", colour=colour),
        ]
    return series, float(max(gaps))
