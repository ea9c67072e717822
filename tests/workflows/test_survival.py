"""Survival as a task, from the table to the curves."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedsim
from fedsim.data.follow_up import signed, unsigned
from fedsim.data.loading import load_population
from fedsim.data.settings import DataSettings
from fedsim.dp.sgd.survival_loss import SurvivalLoss
from fedsim.errors import StopTraining
from fedsim.plan.files import load_scenario
from fedsim.report.run.survival import kaplan_meier
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

DECLARED = {"age": {"bounds": [30, 90]}, "stage": {"categories": ["I", "II"]}}
QUICK = {"engine.name": "local", "secure_aggregation.enabled": False, "partition.sites": 2}


def patients(rows=4000, seed=0):
    """A hazard that falls with time, and ratios of 1.65 for ten years of age and 3 for stage II."""
    rng = np.random.default_rng(seed)
    age, late = rng.uniform(30, 90, rows).round(), rng.random(rows) < 0.3
    days = 900 * (rng.exponential(size=rows) / np.exp(0.05 * (age - 60)) / 3**late) ** 1.4
    ends = rng.uniform(30, 700, rows)
    table = {"age": age, "stage": np.where(late, "II", "I"), "days": np.minimum(days, ends).round()}
    return pd.DataFrame(table | {"died": (days < ends).astype(int)})


def scenario(**settings):
    data = {"target": "days", "event": "died", "horizon": 500, "columns": DECLARED}
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    return load_scenario({"data": data}, QUICK | overrides)


def train(table=None, **settings):
    rows = patients() if table is None else table
    return execute(prepare(scenario(**settings), rows, reproducible=True), save=False)


def largest_gap(model, table):
    """Between the mean predicted curve and Kaplan and Meier's."""
    times = np.linspace(0.1, 1, 10) * model.horizon
    observed = kaplan_meier(signed(table.days, table.died), times)[0]
    return np.abs(model.predict_survival(table, times).mean().to_numpy() - observed).max()


def test_the_loss_is_poissons_and_its_gradient_is_right_and_bounded():
    outputs = torch.tensor([[-1.0], [0.5], [0.5], [9.0], [200.0], [-200.0]], requires_grad=True)
    targets, loss = torch.tensor([0.3, -0.3, 0.3, 1.0, -1.0, 1e-9]), SurvivalLoss(2.0)
    expected = targets.abs()[:3] * outputs[:3, 0].exp()
    torch.testing.assert_close(
        loss(outputs, targets)[:3], 2 * (expected - (targets[:3] > 0) * expected.log())
    )
    (slow,) = torch.autograd.grad(loss(outputs, targets).sum(), outputs)
    fast = loss.gradient(outputs.detach()[None], targets[None], torch.ones(1, 6))
    torch.testing.assert_close(fast[0], slow)
    assert slow.abs().max() == 8


def test_a_run_ranks_is_calibrated_in_each_group_and_pays_for_everything():
    result, fresh = train(data__group_column="stage"), patients(20_000, seed=1)
    assert result.task == "survival" and result.metrics["c_index"] > 0.7
    assert result.metrics["calibration_slope"] == pytest.approx(1, abs=0.2)
    for rows in (fresh, fresh[fresh.stage == "II"], fresh[fresh.age < 50]):
        assert largest_gap(result.model, rows) < 0.045
    assert 2.95 < result.privacy.epsilon <= 3
    noised = result.noised_score
    assert abs(noised.metrics["c_index"] - result.metrics["c_index"]) < noised.margins["c_index"]
    assert "c_index" in result.statement().scores
    assert result.groups["II"]["mean_observed"] > result.groups["I"]["mean_observed"]


def test_with_no_privacy_the_hazard_ratios_are_coxs():
    cox = pytest.importorskip("statsmodels.duration.hazard_regression").PHReg
    table = patients()
    model = train(table, privacy__epsilon=math.inf, data__test_fraction=0, rounds=40).model
    design, ended = (
        np.column_stack([table.age, table.stage == "II"]),
        table.died * (table.days <= 500),
    )
    fitted = cox(table.days.clip(upper=500), design, status=ended).fit()
    rows = pd.DataFrame({"age": [60, 61, 60], "stage": ["I", "I", "II"]})
    logs = np.log(-np.log1p(-model.predict(rows)))
    assert (np.abs(logs[1:] - logs[0] - fitted.params) < fitted.bse).all()
    assert largest_gap(model, table) < 0.012


class Network(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.line, self.gain = nn.Linear(inputs, 1), nn.Parameter(torch.ones(()))

    def forward(self, rows):
        return self.gain * self.line(rows)[:, 0] + 3  # far from any hazard ratio at the start


@pytest.mark.parametrize(
    "settings",
    [
        {"model__hidden": [8], "rounds": 25},
        {"model__factory": Network, "rounds": 4},
        {"strategy__name": "scaffold", "rounds": 4},
        {"strategy__name": "median", "rounds": 4, "partition__sites": 3},
        {"strategy__name": "fedadam"},
        {"privacy__noise": "central", "data__horizon": None, "data__columns": None},
        pytest.param(
            {"privacy__unit": "site", "privacy__noise": "central", "partition__sites": 800},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda settings: str(next(iter(settings.values())))[:20],
)
def test_any_model_and_strategy_gives_calibrated_curves(settings):
    result = train(**settings)
    assert result.metrics["c_index"] > 0.68
    assert result.metrics["calibration_slope"] == pytest.approx(1, abs=0.35)
    assert largest_gap(result.model, patients(10_000, seed=1)) < 0.06
    assert result.privacy.epsilon <= 3


def test_a_horizon_that_is_found_is_paid_for_and_follows_no_one_row():
    table = patients()
    far = table.assign(days=table.days.where(table.index != 7, 1e6))
    studies = [
        prepare(scenario(data__horizon=None), each, reproducible=True) for each in (table, far)
    ]
    first, second = (study.encoder.baseline.horizon for study in studies)
    assert first == second == pytest.approx(table.days.quantile(0.95), rel=0.1)
    assert studies[0].plan.preparation_costs()[0]
    bounded = scenario(data__horizon=None, data__columns=DECLARED | {"days": {"bounds": [0, 90]}})
    assert prepare(bounded, table).encoder.baseline.horizon == 90
    with pytest.raises(fedsim.InputError, match=r"data\.horizon"):
        _ = prepare(scenario(data__horizon=None, privacy__epsilon=0.1), table[:200]).encoder


def targets_of(table, **settings):
    data = DataSettings(target="days", event="died", test_fraction=0, **settings)
    population = load_population(data, None, seed=0, supplied={"only": table})
    return population.train.targets, population


@pytest.mark.parametrize(
    ("no", "yes", "positive"),
    [
        (False, True, None),
        ("0.0", "1.0", None),
        ("N", "y", None),
        ("Alive", " DEAD", None),
        ("0:LIVING", "1:DECEASED", None),
        (1, 2, 2),
        (1, 0, 0),
        ("other cause", "relapse", ["relapse", "progression"]),
    ],
)
def test_events_are_read_in_their_usual_spellings(no, yes, positive):
    table = patients(40)
    found, population = targets_of(
        table.assign(died=table.died.map({0: no, 1: yes})), positive=positive
    )
    np.testing.assert_array_equal(unsigned(found), [table.days, table.died])
    assert list(population.layout.columns) == ["age", "stage"] and not population.notes


@pytest.mark.parametrize(("listed", "event"), [(["well", "ill"], "ill"), ([1, 2], 2), ([1, 0], 1)])
def test_of_two_declared_categories_the_second_is_the_event_unless_they_say(listed, event):
    table = pd.DataFrame({"days": [1, 2], "died": listed, "x": 1})
    found, _ = targets_of(table, columns={"died": {"categories": listed}})
    assert unsigned(found)[1].tolist() == [each == event for each in listed]


def test_a_row_with_no_time_or_event_is_a_blank_and_time_zero_keeps_its_event():
    table = pd.DataFrame({"days": [0, 0, -3, None, 5, 7], "died": [1, 0, 1, 1, "NA", 0], "x": 1})
    found, population = targets_of(table)
    np.testing.assert_array_equal(unsigned(found), [[0, 0, 7], [1, 0, 0]])
    assert population.notes[0].startswith("3 rows have no 'days'")
    days = pd.to_timedelta([1.5, 2], unit="D")
    found, _ = targets_of(pd.DataFrame({"days": days, "died": [1, 0], "x": 1}))
    assert found.tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("columns", "settings", "complaint"),
    [
        ({"died": np.resize([1, 2], 50)}, {}, "'2', which is neither 1 nor 0"),
        ({"days": pd.Timestamp(0)}, {}, "must be a number"),
        ({"died": 0}, {}, "No training row has a time and an event"),
        ({}, {"data__positive": "dead"}, "No training row has a time and an event"),
        ({}, {"data__event": None, "data__task": "survival"}, "needs data.event"),
        ({}, {"data__event": "dide"}, "died"),
        ({}, {"data__event": "days"}, "both the target and the event"),
        ({}, {"data__task": "regression"}, 'for task = "survival"'),
        ({}, {"data__horizon": -1}, "data.horizon"),
    ],
)
def test_mistakes_are_named(columns, settings, complaint):
    with pytest.raises(fedsim.InputError, match=complaint):
        prepare(scenario(**settings), patients(50).assign(**columns))


def test_arrays_take_a_time_and_an_event_for_each_row():
    table = patients(50)
    features, data = table[["age"]].to_numpy(), DataSettings(task="survival", test_fraction=0)
    pairs = {"only": (features, table[["days", "died"]].to_numpy())}
    found = load_population(data, None, seed=0, supplied=pairs).train.targets
    np.testing.assert_array_equal(unsigned(found), [table.days, table.died])
    with pytest.raises(fedsim.InputError, match=r"\[rows, 2\]"):
        load_population(data, None, seed=0, supplied=(features, table.days.to_numpy()))


def test_the_commands_train_report_and_predict_curves(cli, tmp_path):
    patients(1500).to_csv("rows.csv", index=False)
    settings = ["--set", "data.event=died", "--set", "data.horizon=500", "--engine", "local"]
    ran = cli("run", "rows.csv", "--target", "days", "--sites", 2, *settings, "--out", "run")
    assert "C-index 0." in ran.output
    page = (tmp_path / "run/report.html").read_text()
    assert "Kaplan-Meier" in page and "Hazard ratio" in page and "Odds ratio" not in page
    assert "the time until died" in (tmp_path / "run/model/statement.html").read_text()

    cli(
        "predict",
        "run",
        "rows.csv",
        "--out",
        "curves.csv",
        "--time",
        0,
        "--time",
        90,
        "--time",
        500,
    )
    written, model = pd.read_csv("curves.csv"), fedsim.load_model("run")
    assert list(written) == ["prediction", "survival_0", "survival_90", "survival_500"]
    np.testing.assert_allclose(
        written.iloc[:, 1:], model.predict_survival("rows.csv", [0, 90, 500])
    )
    np.testing.assert_allclose(written.prediction, model.predict("rows.csv"))
    np.testing.assert_allclose(written.prediction, 1 - written.survival_500)
    curves = model.predict_survival(patients(20)[5:])
    assert list(curves) == [*range(50, 501, 50)] and list(curves.index) == [*range(5, 20)]
    assert (np.diff(curves, prepend=1) < 0).all()
    late = cli("predict", "run", "rows.csv", "--out", "late.csv", "--time", 501)
    assert late.exit_code and "horizon, 500" in late.output
    with pytest.raises(fedsim.InputError, match="predict_survival"):
        model.predict_proba("rows.csv")


@pytest.mark.slow
def test_a_run_that_is_stopped_early_or_resumed_still_fits_its_curves(tmp_path):
    def run(out, callback=None, **options):
        given = scenario(rounds=4, report__pages=False)
        return fedsim.run(
            given,
            data=patients(),
            out=tmp_path / out,
            reproducible=True,
            callback=callback,
            **options,
        )

    def raising(error, number):
        def callback(record):
            assert record.loss is not None
            if record.round == number:
                raise error

        return callback

    whole = run("whole").model.encoder.baseline
    with pytest.raises(KeyboardInterrupt):
        run("cut", raising(KeyboardInterrupt, 4))
    assert run("cut", resume=True).model.encoder.baseline == whole
    assert largest_gap(run("early", raising(StopTraining, 2)).model, patients()) < 0.04


@pytest.mark.slow
def test_a_sweep_has_every_baseline(tmp_path):
    given = scenario(rounds=20, data__horizon=None)
    found = fedsim.sweep(
        given, data=patients(1200), seeds=1, baselines=True, out=tmp_path, reproducible=True
    )
    assert found.score == "c_index" and len(found.runs) == 5
    assert found.runs.c_index.min() > 0.66
    assert (found.runs.calibration_slope - 1).abs().max() < 0.35
    assert len(found.joining()) == 2


@pytest.mark.slow
def test_the_audit_finds_every_sum_bounded_and_noised_as_booked(cli):
    patients(900).assign(year=np.resize([2022, 2023, 2024], 900)).to_csv("rows.csv", index=False)
    settings = ["data.event=died", "data.horizon=500", "data.group_column=stage", "rounds=3"]
    settings += ["data.test_after={column='year', value=2023}", "engine.name=local"]
    options = [word for each in settings for word in ("--set", each)]
    audited = cli("audit", "rows.csv", "--target", "days", "--canaries", 500, *options)
    assert audited.exit_code == 0, audited.output


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "least"), [(1, 0.78), (3, 0.83)])
def test_flambys_split_of_tcga_brca(real_data, epsilon, least):
    if not (real_data / "tcga-brca").is_dir():
        pytest.skip("run: fedsim data tcga-brca")
    settings = {"privacy.epsilon": epsilon, "engine.name": "local"}
    studies = (load_scenario("tcga-brca", settings | {"seed": seed}) for seed in range(50))
    results = [execute(prepare(each, reproducible=True), save=False) for each in studies]
    sizes = {site.name: (site.rows, site.held_out_rows) for site in results[0].privacy.sites}
    assert sizes["Northeast"] == (248, 63) and sizes["Canada"] == (40, 11)
    assert np.mean([result.metrics["c_index"] for result in results]) >= least
