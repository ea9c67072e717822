import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.dp.events import Gaussian
from fedsim.dp.sgd import get_weights
from fedsim.errors import InputError, TrainingError
from fedsim.federation.result import AccountingStep, HeldOut
from fedsim.report.run.coefficients import WeightNoise
from fedsim.report.run.page import write_report
from fedsim.report.statement import write_statement
from fedsim.report.terminal import show_result
from fedsim.report.wording import bound

pytestmark = pytest.mark.end_to_end

MARKUP = "<b>'\"</text><script>alert(1)</script>"
SITES = [MARKUP, "south", "east", "west"]


def patients(rows=3000):
    rng = np.random.default_rng(0)
    age, smoker = rng.uniform(20, 80, rows), rng.random(rows) < 0.4
    risk = 0.07 * (age - 50) + 1.5 * smoker - 1
    return pd.DataFrame(
        {
            f"age {MARKUP}": age,
            "habit": np.where(smoker, f"smoker {MARKUP}", "never"),
            "sex": rng.choice(["female", f"male {MARKUP}"], rows),
            "site": rng.choice(SITES, rows),
            "ill": np.where(rng.logistic(size=rows) < risk, "yes", "no"),
        }
    )


def run(folder, source=None, **settings):
    overrides = {"rounds": 3, **settings.pop("overrides", {})}
    source = source or {"data": {"generate": {"rows": 600, "features": 4, "signal": 2}}}
    return fedsim.run(source, overrides=overrides, engine="local", out=folder, **settings)


def text_of(path):
    return " ".join(
        re.sub(r"<style>.*?</style>|<[^>]*>", " ", path.read_text(), flags=re.S).split()
    )


def pages(result):
    return text_of(result.folder / "report.html"), text_of(result.folder / "model/statement.html")


def rewrite(path, result, held_out):
    encoder = result.model.encoder
    return write_report(path, result, held_out, encoder=encoder, weights=None, threshold=0.5)


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    scenario = {
        "name": MARKUP,
        "data": {"target": "ill", "site_column": "site", "group_column": "sex"},
        "faults": {"drop": [{"site": "south", "round": 2}]},
        "report": {"threshold": 0.3},
    }
    return run(tmp_path_factory.mktemp("run"), scenario, data=patients())


def test_a_result_gives_the_report_s_charts_as_figures(hospitals):
    figures = hospitals.figures(threshold=0.3)
    page = (hospitals.folder / "report.html").read_text()
    assert list(figures) == re.findall("<svg[^>]*><title>(.*?)</title>", page)
    false, true = figures["ROC curve"].axes[0].lines[0].get_data()
    assert abs(np.trapezoid(true, false)) == pytest.approx(hospitals.metrics["auc"], abs=0.005)


def test_a_stored_result_gives_the_figures_that_need_no_predictions(hospitals):
    figures = fedsim.load_result(hospitals.folder).figures()
    assert {"ROC curve, from noised counts", "The strongest effects", "Epsilon"} <= set(figures)
    assert "ROC curve" not in figures
    losses = figures["Held-out loss"].axes[0].lines[0].get_ydata()
    assert losses[-1] == pytest.approx(hospitals.rounds[-1].loss)


def test_a_stored_result_gives_figures_without_its_models_code(simulate, tmp_path):
    def linear(inputs, outputs):
        return torch.nn.Linear(inputs, outputs)

    simulate(model__factory=linear, report__pages=False, out=tmp_path)
    assert "Held-out loss" in fedsim.load_result(tmp_path).figures()


def cells(page, first):
    rows = page.evaluate(
        "[...document.querySelectorAll('tr')].map(row => [...row.cells].map(c => c.textContent))"
    )
    return next(row for row in rows if row[0] == first)


def test_the_report_of_four_sites_shows_the_run_and_keeps_markup_as_text(hospitals, open_page):
    page = open_page(hospitals.folder / "report.html")
    assert page.locator("h1").inner_text() == MARKUP
    assert page.locator(".figures dd").first.inner_text() == f"{hospitals.metrics['auc']:.3f}"
    titles = page.locator("figcaption").all_inner_texts()
    assert {"ROC curve", "Precision and recall", "Calibration", "Epsilon", "Dropouts"} < set(titles)
    for site in hospitals.privacy.sites:
        row = cells(page, site.name)
        assert (row[1], row[-1]) == (f"{site.rows:,}", bound(site.epsilon))
        assert row[-6] == str(int(site.name == "south"))
    held_out = hospitals.held_out
    assert cells(page, f"male {MARKUP}")[1] == str((held_out.groups != "female").sum())
    caught = (held_out.predictions[held_out.targets == 1, 1] >= 0.3).mean()
    assert cells(page, "Sensitivity")[1].startswith(f"{caught:.3f} (")
    assert cells(page, f"habit = smoker {MARKUP}")[1] == "against never"


def test_odds_ratios_recover_the_truth_in_the_columns_units(tmp_path, open_page):
    run(tmp_path, {"data": {"target": "ill"}}, data=patients(8000), epsilon=math.inf)
    page = open_page(tmp_path / "report.html")
    _, unit, ratio = cells(page, f"age {MARKUP}")
    assert (unit, float(ratio)) == ("per 10 units", pytest.approx(math.exp(0.7), rel=0.1))
    smoking = float(cells(page, f"habit = smoker {MARKUP}")[2])
    assert smoking == pytest.approx(math.exp(1.5), rel=0.2)


@pytest.mark.parametrize("deployed", [False, True])
def test_no_effect_is_shown_that_noise_explains(tmp_path, open_page, deployed):
    rows = patients().drop(columns="site")
    for number, values in enumerate(np.random.default_rng(2).normal(size=(6, len(rows)))):
        rows[f"dice {number}"] = values
    scenario = {"data": {"target": "ill", "columns": {"dice 0": {"bounds": [-3, 3]}}}}
    result = run(tmp_path, scenario, data=rows, reproducible=True, overrides={"rounds": 20})
    encoder, weights = result.model.encoder, get_weights(result.model.module)
    weights[encoder.feature_names.index("dice 0 is missing")] = 9
    path = write_report(
        tmp_path / "again.html",
        result,
        None,
        encoder=encoder,
        weights=weights,
        threshold=0.5,
        rows=None if deployed else rows,
    )
    table = open_page(path).locator("table", has_text="Odds ratio")
    names = table.locator("td:first-child").all_inner_texts()
    assert [name.split()[0] for name in names] == ["age", "habit"]
    assert "they may matter: dice 0; dice 1;" in text_of(path)
    assert not re.search("is missing|bucket", text_of(path))


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_the_weights_of_idle_columns_are_as_noisy_as_reckoned(simulate, weights_of, noise):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(2000, 60))).add_prefix("x")
    data = {"target": "y", "columns": {"*": {"bounds": [-2.5, 2.5]}}}
    settings = {"rounds": 20, "privacy": {"epsilon": 1, "noise": noise}}
    settings["training"] = {"calibrated": False}  # or a model of nothing shrinks to the constant
    result = simulate(
        rows.assign(y=rng.integers(2, size=2000)), data=data, reproducible=True, **settings
    )
    matrix = weights_of(result)[:-2].reshape(2, -1)
    effects, reckoned = result.model.encoder.effects(matrix[1] - matrix[0]), WeightNoise.of(result)
    assert sum(reckoned.stands_out(effects, log_odds=0.0, unit=1.0)) <= 1
    assert sum(reckoned.stands_out(effects, log_odds=0.0, unit=0.2)) > 5


def test_the_statement_gives_the_guarantee_and_no_value_from_a_row(hospitals, open_page):
    text = open_page(hospitals.folder / "model/statement.html").locator("main").inner_text()
    for words in (
        "Differentially private.",
        "Replacing any one record's values with a blank",
        "Each site's count of rows is public.",
        "e to the power 3 (epsilon)",
        "epsilon would be at most 6, at delta 2.11e-4",
        hospitals.privacy.holds_against,
        "right at most 95.3%",
        "ask the analyst for report.html and result.json",
        f"{round(hospitals.noised_score.metrics['auc'], 2)}",
        f"age {MARKUP}",
    ):
        assert words in text
    assert not re.search("smoker|female|south", text)


def test_the_report_holds_the_detail_that_the_statement_leaves_out(hospitals):
    privacy, (report, statement) = hospitals.privacy, pages(hospitals)
    for words in (
        f"epsilon would be {bound(privacy.epsilon_replacement)}",
        f"right at most {bound(50 + 50 * privacy.attack_advantage)}%",
        "Measuring the columns",
        repr(privacy.events[-1].noise_multiplier),
        "of a round&#39;s 4 sites",
    ):
        assert words in report
        assert words not in statement


def test_exact_scores_have_no_way_into_the_statement(hospitals):
    other = hospitals.model_copy(update={"metrics": {"auc": 0.123}, "rounds": (), "notes": ("x",)})
    assert other.statement() == hospitals.statement()


def test_a_caveat_is_shown_among_what_is_not_covered(hospitals, tmp_path):
    statement = hospitals.model_copy(update={"caveats": ("Wards were public.",)}).statement()
    text = text_of(write_statement(tmp_path / "statement.html", statement))
    assert text.index("not covered") < text.index("Wards were public.") < text.index("Predicts")


def spread_over(result, count):
    """The run as if its rows were at `count` sites of very unlike sizes."""
    rng = np.random.default_rng(0)
    sites = tuple(
        result.privacy.sites[0].model_copy(update={"name": f"{MARKUP} {n}", "rows": int(rows)})
        for n, rows in enumerate(rng.lognormal(3, 1, count) + 1)
    )
    probabilities = rng.dirichlet([1, 1], 4 * count)
    held_out = HeldOut(
        probabilities,
        (rng.random(4 * count) < probabilities[:, 1]).astype(int),
        np.sort(rng.integers(count, size=4 * count)),
        None,
    )
    privacy = result.privacy.model_copy(update={"sites": sites})
    return result.model_copy(update={"privacy": privacy}), held_out


def test_466_sites_are_all_listed(hospitals, tmp_path, open_page):
    result, held_out = spread_over(hospitals, 466)
    page = open_page(rewrite(tmp_path / "report.html", result, held_out))
    assert page.locator(".long tbody tr").count() == 466
    assert page.evaluate("document.documentElement.scrollHeight") < 6000
    assert "AUC by size of site" in page.locator("figcaption").all_inner_texts()


@pytest.mark.slow
def test_a_hundred_thousand_sites_make_small_pages(hospitals, tmp_path):
    result, held_out = spread_over(hospitals, 100_000)
    path = rewrite(tmp_path / "report.html", result, held_out)
    assert path.stat().st_size < 1_000_000
    assert "100,000 sites" in text_of(path)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"epsilon": math.inf}, "no noise was added"), ({"reproducible": True}, "from the seed")],
)
def test_a_run_that_is_not_private_says_so_first_and_promises_nothing(tmp_path, settings, reason):
    for text in pages(run(tmp_path, **settings)):
        assert text.index("Not private.") < text.index(reason) < text.index("Epsilon")
        assert not re.search("Differentially private|Holds against|attacker|To share", text)


def test_shared_noise_says_what_is_left_if_the_masking_fails(tmp_path):
    result = run(tmp_path, overrides={"privacy.noise": "shared"})
    left = result.privacy.epsilon_if_masking_fails
    assert left > result.privacy.epsilon
    assert f"Against them, epsilon is {bound(left)}." in pages(result)[0]
    for text in pages(result):
        assert "up to 1 other site" in text


def test_a_large_epsilon_is_not_passed_off_as_reassuring(hospitals, tmp_path):
    assert "Little can be learned" in pages(run(tmp_path / "small", epsilon=1))[1]
    assert not re.search("Little can be learned|weak guarantee", pages(hospitals)[1])
    statement = pages(run(tmp_path / "large", epsilon=50))[1]
    assert "A weak guarantee." in statement
    assert "Little can be learned" not in statement


def test_too_few_neighbours_withdraw_the_assurance_about_masking(tmp_path):
    sparse = {"partition.sites": 12, "secure_aggregation.neighbours": 2, "rounds": 1}
    report, statement = pages(run(tmp_path, overrides=sparse))
    assert "Weakened masking." in report
    assert "sees only sums" not in report + statement


def test_held_out_rows_can_be_the_worst_off(hospitals, tmp_path):
    result = hospitals
    score = AccountingStep(purpose="score", events=(Gaussian(noise_multiplier=3),), epsilon=1.3)
    privacy = result.privacy.model_copy(update={"stages": (score,)})
    path = rewrite(tmp_path / "again.html", result.model_copy(update={"privacy": privacy}), None)
    assert "Scoring held-out rows Gaussian multiplier 3 1 1 1.3" in text_of(path)


def test_a_secret_cohort_is_not_shown(tmp_path):
    site_level = {"privacy.unit": "site", "privacy.noise": "central", "strategy.fraction": 0.5}
    report, statement = pages(run(tmp_path, overrides=site_level))
    assert "is kept secret" in report
    assert "Which sites are in the study, and their counts of rows, are public." in statement


def test_a_deployment_is_reported_from_noised_counts(hospitals, tmp_path, open_page):
    rounds = tuple(
        each.model_copy(update={"metrics": {}, "loss": None}) for each in hospitals.rounds
    )
    deployed = hospitals.model_copy(update={"metrics_are_exact": False, "rounds": rounds})
    text = open_page(rewrite(tmp_path / "report.html", deployed, None)).locator("main").inner_text()
    assert "A deployed run." in text
    assert "AUC, noised" in text
    assert "ROC curve, from noised counts" in text
    assert "For the analyst only" not in text


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"data.generate.classes": 4}, ["Confusion", "By class", "against the average class"]),
        ({"data.task": "regression"}, ["R²", "RMSE", "Actual against predicted", "Change in y"]),
        ({"data.test_sites": ["site-2"]}, ["Transfer to new sites", "site-2 (held out whole)"]),
        ({"data.test_fraction": 0}, ["There are no held-out predictions"]),
    ],
)
def test_each_kind_of_run_gets_its_own_sections(tmp_path, open_page, overrides, expected):
    run(tmp_path, overrides=overrides)
    open_page(tmp_path / "model/statement.html")
    text = open_page(tmp_path / "report.html").locator("main").inner_text()
    assert [words for words in expected if words not in text] == []
    assert not re.search(r"\b(nan|inf|None)\b", text)


def test_a_run_with_no_completed_round_fails_and_leaves_its_spending_but_no_model(tmp_path):
    late = [{"site": f"site-{number}", "stage": "unmask"} for number in (1, 2, 3)]
    with pytest.raises(TrainingError, match="No round completed"):
        run(tmp_path, overrides={"faults.drop": late})
    result = fedsim.load_result(tmp_path)
    assert result.status == "failed"
    assert result.privacy.epsilon > 2.9
    assert not (tmp_path / "model").exists()
    for words in ("Untrained.", "0 of 3 rounds completed", "Abandoned rounds"):
        assert words in text_of(tmp_path / "report.html")
    with pytest.raises(InputError, match="no trained model"):
        fedsim.load_model(tmp_path)


@pytest.mark.parametrize("part", ["", "model"])
def test_a_stored_model_that_never_trained_is_refused(tmp_path, part):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0/run", tmp_path / "run")
    result = json.loads((stored / "result.json").read_text())
    (stored / "result.json").write_text(json.dumps({**result, "completed_rounds": 0}))
    with pytest.raises(InputError, match="no trained model"):
        fedsim.load_model(stored / part)


def test_a_rare_outcome_leads_with_average_precision_and_not_accuracy(tmp_path, open_page, capsys):
    rows = patients(4000)
    rare = (rows["ill"] == "yes") & (np.arange(4000) % 8 == 0)
    result = run(tmp_path, {"data": {"target": "ill"}}, data=rows.assign(ill=rare.astype(int)))
    page = open_page(tmp_path / "report.html")
    assert page.locator(".figures dt").all_inner_texts()[:3] == [
        "Average precision",
        "Base rate",
        "AUC",
    ]
    assert cells(page, "Brier score")[1] == f"{result.metrics['brier']:.3f}"
    assert cells(page, "Mean observed")[1] == f"{result.held_out.targets.mean():.3f}"
    sites = page.locator("table", has_text="Noise multiplier").filter(has_text="Held out")
    assert "Brier score" in sites.locator("th").all_inner_texts()
    show_result(result)
    shown = capsys.readouterr().out
    assert "Classes of ill: '0', '1' (positive)" in shown
    assert re.search(r"only\): average precision 0\.\d+ \(base rate 0\.0\d+\)  auc", shown)
    assert "Accuracy" not in "".join(pages(result)) and "accuracy" not in shown


@pytest.mark.parametrize(
    ("signal", "shift", "words"),
    [(1, 0, ""), (0, 0, "is no better than a constant"), (1, 3, "ranks rows better than chance")],
)
def test_a_model_that_is_no_better_than_a_constant_is_called_so(
    hospitals, tmp_path, capsys, signal, shift, words
):
    rng, held_out = np.random.default_rng(1), hospitals.held_out
    # The run's own labels follow its secret split.
    held_out = replace(held_out, targets=np.minimum(np.arange(len(held_out.targets)) % 3, 1))
    odds = np.exp(
        signal * (2 * held_out.targets - 1) + rng.normal(size=len(held_out.targets)) + shift
    )
    held_out = replace(held_out, predictions=np.column_stack([1 / (1 + odds), odds / (1 + odds)]))
    result = hospitals.model_copy()
    result.attach(hospitals.model, held_out)
    show_result(result)
    for text in (capsys.readouterr().out, text_of(rewrite(tmp_path / "r.html", result, held_out))):
        assert words in text
        assert ("no better than a constant" in text) == bool(words)


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("probability", [0.0, 0.5, np.nan])
def test_a_few_rows_and_a_useless_model_still_make_a_report(hospitals, tmp_path, rows, probability):
    held_out = replace(
        hospitals.held_out,
        predictions=np.tile([1 - probability, probability], (rows, 1)),
        targets=np.arange(rows) % 2,
        sites=np.zeros(rows, int),
        groups=np.array(["a"] * rows),
    )
    text = text_of(rewrite(tmp_path / "report.html", hospitals, held_out))
    assert "How good the model is" in text
    assert not re.search(r"\b(nan|inf|None)\b", text)


def test_a_sweep_counts_the_abandoned_rounds_of_a_run_that_failed(tmp_path):
    scenario = {"data": {"generate": {"rows": 200}}, "rounds": 3, "engine": {"name": "local"}}
    vary = {"faults.dropout": [0, 1]}
    runs = fedsim.sweep(scenario, vary=vary, seeds=1, baselines=[], out=tmp_path).runs
    assert runs["status"].tolist() == ["completed", "failed"]
    assert runs["aborted_rounds"].tolist() == [0, 3]
