"""One budget of epsilon 10 across statistics, training and synthetic data."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim import dp
from fedsim.errors import BudgetExceededError
from fedsim.models import ModelSettings, build_model, outputs_of
from fedsim.report.page import BarChart, Heading, Notice, Table, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._patients import SCHEMA, TARGET, patients

EPSILON, DELTA = 10.0, 1e-5
WEIGHTS = {"statistics": 2, "training": 5, "synthesis": 3}

Finding = tuple[str, float, float, float | None]


def run(out: Path, *, quick: bool = False) -> StudyResult:
    table, held_out = patients(1000 if quick else 20_000, seed=0), patients(5000, seed=1)
    budget = dp.Budget(EPSILON, DELTA, analyst="study")
    stages, stream = budget.allocate(WEIGHTS), dp.SecretStream.from_seed(0)
    allotted = [stage.remaining.epsilon for stage in stages.values()]
    findings = [
        *_describe(table, stages["statistics"], stream),
        _train(table, held_out, stages["training"], stream),
        _synthesise(table, stages["synthesis"], stream, method="mst" if quick else "aim"),
    ]
    spent = np.subtract(allotted, [stage.remaining.epsilon for stage in stages.values()])
    for stage in stages.values():
        stage.release()
    try:
        dp.count(table, epsilon=0.1, budget=budget)
    except BudgetExceededError as error:
        refused, ending = True, Notice("One more count is refused.", str(error))
    else:
        refused = False
        ending = Notice("One more count was allowed.", f"{budget.remaining} is left.", "warning")
    charges = [each for each in budget.entries() if isinstance(each, dp.Charge)]
    page = write_page(
        out / "one_budget.html",
        title="One budget for a whole project",
        lead=f"Statistics, a model and a synthetic table of {len(table):,} made-up patients "
        f"draw on one budget of epsilon {EPSILON:g} and delta {DELTA:g}. Together they cost "
        f"{budget.spent}.",
        blocks=[
            BarChart("Epsilon by stage", list(stages), {"Allotted": allotted, "Spent": spent}),
            Heading("What it bought"),
            Table(
                ["Result", "Private", "For comparison", "95% error bound"],
                findings,
                note="The comparison is the exact figure, and for the model the accuracy of "
                "always guessing the commoner class. Those are not private.",
            ),
            Heading("The audit trail"),
            Table(["Release", "Cost"], [[each.description, str(each.cost)] for each in charges]),
            ending,
        ],
    )
    return StudyResult(
        page,
        {
            "spent": budget.spent.epsilon,
            "refused": refused,
            "results": {name: values for name, *values in findings},
        },
    )


def _describe(table: pd.DataFrame, stage: dp.Reservation, stream: dp.SecretStream) -> list[Finding]:
    each = stage.remaining.epsilon / 4
    ages, pressures = tuple(SCHEMA["age"]["bounds"]), tuple(SCHEMA["systolic"]["bounds"])
    smokers = dp.count(
        table, where={"smoker": "current"}, epsilon=each, budget=stage, stream=stream
    )
    age = dp.mean(table, "age", bounds=ages, epsilon=each, budget=stage, stream=stream)
    spread = dp.standard_deviation(
        table, "age", bounds=ages, epsilon=each, budget=stage, stream=stream
    )
    pressure = dp.median(
        table, "systolic", bounds=pressures, epsilon=each, budget=stage, stream=stream
    )
    return [
        ("Current smokers", float(smokers), (table.smoker == "current").sum(), smokers.error),
        ("Mean age", float(age), table.age.mean(), age.error),
        ("Deviation of age", float(spread), float(np.std(table.age)), spread.error),
        ("Median systolic pressure", float(pressure), table.systolic.median(), None),
    ]


def _train(
    table: pd.DataFrame, held_out: pd.DataFrame, stage: dp.Reservation, stream: dp.SecretStream
) -> Finding:
    features, truth = _encoded(table), (held_out[TARGET] == "yes").to_numpy()
    shape = features.shape[1:]
    trained = dp.train_private(
        model=build_model(
            ModelSettings(kind="linear"), input_shape=shape, outputs=2, seed=0, private=True
        ),
        features=features,
        targets=(table[TARGET] == "yes").to_numpy(np.int64),
        epsilon=stage.remaining.epsilon,
        delta=stage.remaining.delta,
        recipe=dp.Recipe(learning_rate=0.1, decay="linear"),
        budget=stage,
        stream=stream,
    )
    guesses = outputs_of(trained.model, _encoded(held_out)).argmax(axis=1)
    guessing = max(truth.mean(), 1 - truth.mean())
    return "Accuracy in predicting readmission", float(np.mean(guesses == truth)), guessing, None


def _synthesise(
    table: pd.DataFrame, stage: dp.Reservation, stream: dp.SecretStream, *, method: str
) -> Finding:
    generator = dp.synthetic.fit(
        table,
        epsilon=stage.remaining.epsilon,
        delta=stage.remaining.delta,
        method=method,
        schema=SCHEMA,
        budget=stage,
        stream=stream,
    )
    private, exact = (rows.age.corr(rows.systolic) for rows in (generator.sample(seed=0), table))
    return "Correlation of age and pressure in synthetic rows", private, exact, None


def _encoded(table: pd.DataFrame) -> NDArray[np.float32]:
    """Features made from the public schema alone."""
    columns = []
    for name, declared in SCHEMA.items():
        if "bounds" in declared:
            scaled = np.interp(table[name], declared["bounds"], (-1, 1))
            columns.append(np.nan_to_num(scaled))
        elif name != TARGET:
            columns += [table[name].to_numpy() == value for value in declared["categories"]]
    return np.stack(columns, axis=1).astype(np.float32)
