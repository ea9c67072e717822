"""Thresholds by cost and by the share to review, and the gains that go with them."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.federation.result import Decision
from fedsim.federation.thresholds import Gains
from fedsim.plan.files import load_scenario
from fedsim.plan.scenario import Report
from fedsim.report.page import Figures, Table
from fedsim.report.run.gains import _noise_in_caught, acting

SCENARIO = {
    "data": {"generate": {"rows": 12_000, "features": 4, "signal": 1.5, "positive_rate": 0.15}},
    "engine": {"name": "local"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    reports = {
        "plain": {"pages": True},
        "share": {"review_share": 0.1},
        "cost": {"miss_cost": 4},
    }
    return {
        name: fedsim.run(
            SCENARIO | {"report": report}, reproducible=True, out=tmp_path_factory.mktemp(name)
        )
        for name, report in reports.items()
    }


def test_gains_by_hand():
    chances = np.array([0.9, 0.8, 0.7, 0.7, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05])
    gains = Gains.of_rows(chances, np.array([1, 1, 1, 0, 0, 1, 0, 0, 0, 0], bool))
    table = gains.table([0.2, 0.3, 0.5, 1])
    assert table.to_numpy() == pytest.approx(
        np.array([
            [0.8, 0.2, 0.5, 1, 2.5],
            [0.8, 0.2, 0.5, 1, 2.5],  # the third and fourth tie
            [0.5, 0.5, 0.75, 0.6, 1.5],
            [0.05, 1, 1, 0.4, 1],
        ])
    )  # fmt: skip
    assert gains.costs([0.5, 1], miss_cost=5) == pytest.approx([(2 + 5) / 10, 20 / 10])


@pytest.mark.parametrize("share", [0.001, 0.07, 0.29, 0.999])
@pytest.mark.parametrize("figures", [1, 9])
def test_a_share_is_never_exceeded_and_is_filled_as_ties_allow(share, figures):
    chances = np.random.default_rng(0).random(100).round(figures)
    flagged = chances >= fedsim.choose_threshold(chances, review_share=share)
    assert flagged.mean() <= share < (chances >= chances[~flagged].max()).mean()


def test_the_threshold_for_a_cost_is_near_the_cheapest(runs):
    result = runs["cost"]
    chances, positive = result.held_out.predictions[:, 1], result.held_out.targets == 1

    def cost(threshold):
        return np.where(chances >= threshold, ~positive, 4 * positive).mean()

    assert result.threshold == result.noised_score.threshold == 0.2
    assert cost(0.2) < 1.05 * min(map(cost, np.linspace(0, 1, 101))) < 0.9 * cost(0.5)
    page = (result.folder / "report.html").read_text()
    assert "a miss costs 4 false alarms" in page
    (figures,) = (each for each in acting(result, result.held_out, 0.2) if type(each) is Figures)
    assert figures.values["Cost of 1,000 rows"][0] == pytest.approx(1000 * cost(0.2))


def test_a_threshold_read_from_exact_rows_does_not_reach_the_model(runs):
    result = runs["share"]
    assert (result.held_out.predictions[:, 1] >= result.threshold).mean() == pytest.approx(0.1)
    assert fedsim.load_result(result.folder).threshold == result.threshold
    assert result.noised_score == runs["plain"].noised_score
    for path in (result.folder / "model").iterdir():
        assert path.read_bytes() == (runs["plain"].folder / "model" / path.name).read_bytes()
    assert {"Gains", "Lift"} <= set(result.figures())
    assert "it is not private" in (result.folder / "report.html").read_text()


def test_counts_in_bins_give_the_exact_gains_to_within_their_noise(runs):
    exact, noised = runs["share"], fedsim.load_result(runs["share"].folder)
    score, shares, columns = (
        noised.noised_score,
        np.array([0.05, 0.1, 0.3]),
        ["threshold", "caught"],
    )
    chances, targets = exact.held_out.predictions[:, 1], exact.held_out.targets
    counts = np.array([np.histogram(chances[targets == k], score.edges)[0] for k in (0, 1)])
    truth = exact.gains(shares)[columns].to_numpy()
    binned = Gains.of_noised(score.edges, counts, 0).table(shares)
    assert binned[columns].to_numpy() == pytest.approx(truth, abs=0.02)

    noise = np.random.default_rng(1).normal(0, score.deviation, (100, *counts.shape))
    draws = [
        Gains.of_noised(score.edges, counts + each, 0).table(shares)["caught"] for each in noise
    ]
    reach = _noise_in_caught(score.gains(), shares, score.deviation)
    assert reach == pytest.approx(1.96 * np.std(draws, axis=0), rel=0.3)

    decision = Decision.of(Report(review_share=0.1), None, score)
    assert decision.threshold == noised.gains([0.1])["threshold"].item() != exact.threshold
    (table,) = (each for each in acting(noised, None, 0.3) if isinstance(each, Table))
    assert "from noised counts" in table.caption


def test_counts_that_noise_hides_give_no_threshold(runs, simulate):
    unscored = simulate(data__generate__test_rows=0, report__review_share=0.1)
    assert "so the threshold is 0.5" in unscored.notes[0]
    hidden = runs["share"].noised_score.model_copy(update={"deviation": 1e4})
    assert Decision.of(Report(review_share=0.1), None, hidden) == Decision()


@pytest.mark.parametrize(
    ("name", "value"), [("threshold", 0.3), ("miss_cost", 9), ("review_share", 0.05)]
)
def test_the_command_and_python_flag_the_same_rows(runs, cli, name, value):
    rows = pd.DataFrame(
        np.random.default_rng(0).normal(size=(200, 4)), columns=["x1", "x2", "x3", "x4"]
    )
    rows.to_csv("t.csv", index=False)
    option = "--" + name.replace("_", "-")
    ran = cli("predict", runs["plain"].folder, "t.csv", "--out", "p.csv", option, value)
    written = pd.read_csv("p.csv")
    least = {"threshold": 0.3, "miss_cost": 0.1}.get(
        name, written["probability_1"].nlargest(10).min()
    )
    expected = (written["probability_1"] >= least).astype(int).tolist()
    assert written["prediction"].tolist() == expected
    assert runs["plain"].model.predict(rows, **{name: value}).tolist() == expected
    assert f"{sum(expected)} rows" in ran.output


@pytest.mark.parametrize(
    "given",
    [
        {"miss_cost": 0},
        {"review_share": 5},
        {"threshold": np.nan},
        {"threshold": 0.5, "miss_cost": 2},
    ],
    ids=str,
)
def test_a_bad_rule_is_refused_by_name(runs, given):
    with pytest.raises(InputError, match=next(iter(given))):
        runs["plain"].model.predict(np.zeros((1, 4)), **given)


def test_a_scenario_has_one_rule_and_only_for_two_classes(small_study):
    with pytest.raises(InputError, match="only one"):
        load_scenario(SCENARIO | {"report": {"threshold": 0.2, "miss_cost": 3}})
    changed = load_scenario(SCENARIO | {"report": {"threshold": 0.2}}, {"report.miss_cost": 3})
    assert changed.report.public_threshold == 0.25
    with pytest.raises(InputError, match="two classes"):
        small_study(data__generate__classes=3, report__review_share=0.1)
