"""The one report on a plan of analyses, in a real browser, and the same from Python."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.data.named.trial import HAZARD_RATIO, trial_table
from fedsim.plan.files import BUNDLED
from fedsim.settings import read_toml

TRIAL = read_toml(BUNDLED / "trial.toml")
MARKUP = "<b>$x$</b>"
OTHERS = [
    {"name": "Women", "kind": "compare", "column": "died", "by": "arm", "where": {"sex": "female"}},
    {"name": "Odds", "kind": "glm", "outcome": "died", "features": ["arm"], "family": "logistic"},
    {"name": "Ages", "kind": "quantiles", "column": "age"},
]


def run(folder, *analyses, **settings):
    scenario = TRIAL | {"analysis": list(analyses), "expect": {}}
    return fedsim.run(scenario, out=folder, engine="local", reproducible=True, **settings)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run(tmp_path_factory.mktemp("trial") / "run", *TRIAL["analysis"], *OTHERS)


def test_the_page_has_table_1_forests_curves_and_methods(result, open_page):
    page = open_page(result.folder / "release" / "report.html")
    text, table = page.inner_text("main"), result.tables["Table 1"]
    assert (
        f"{table.estimate[0]:.1f} ({table.sd[0]:.1f})"
        in page.locator(".journal").first.inner_text()
    )
    charts = page.locator("svg.chart").all_text_contents()
    assert len(charts) == 7 and result.methods in text and "Not private." in text
    at_risk = result.tables["Survival"].query("time == 360").at_risk
    assert (
        all(f"{rows:,.0f}" in charts[2] for rows in at_risk) and "Log-rank P < 0.001" in charts[2]
    )
    hazards = np.exp(
        result.tables["Adjusted hazards"].iloc[0][["estimate", "lower", "upper"]].astype(float)
    )
    assert "{:.2f} ({:.2f} to {:.2f})".format(*hazards) in charts[3]
    assert hazards.lower < HAZARD_RATIO < hazards.upper
    assert "covers all 8 sites" in open_page(result.folder / "report.html").inner_text("main")


def test_a_loaded_result_draws_the_same_figures(result):
    def words(figure):
        return [each.get_text() for axes in figure.axes for each in axes.texts]

    drawn, loaded = result.figures(), fedsim.load_result(result.folder).figures()
    assert list(drawn) == [
        "Death",
        "Pressure",
        "Survival",
        "Adjusted hazards",
        "Women",
        "Odds",
        "Risk ratios",
    ]
    assert [*map(words, drawn.values())] == [*map(words, loaded.values())]
    drawn["Survival"].savefig(result.folder / "survival.pdf")


def test_the_methods_say_what_was_done_and_for_what_share(result):
    assert (result.folder / "release" / "methods.txt").read_text() == f"{result.methods}\n"
    for words in (
        "log-rank",
        "Welch",
        "where sex was female",
        "age 18 to 100",
        "Ages bound the added",
    ):
        assert words in result.methods
    assert [each.share for each in result.analyses[:2]] == pytest.approx([1 / 8, 1 / 16])


def test_quantiles_have_limits(result):
    table, truth = result.tables["Ages"], trial_table().age.quantile([0.25, 0.5, 0.75]).to_numpy()
    assert ((table.lower <= truth) & (truth <= table.upper) & (table.upper < table.lower + 3)).all()


def test_after_dropouts_only_the_analyst_learns_which_sites_each_analysis_covers(tmp_path):
    result = run(tmp_path / "run", *TRIAL["analysis"][:4], overrides={"faults.dropout": 0.15})
    rows = trial_table()
    assert min(map(len, result.sites.values())) < 8
    for name, column in ("Table 1", "rows"), ("Survival", "at_risk"):
        covered = rows.hospital.isin(result.sites[name]) & (rows.arm == "placebo")
        assert result.tables[name][column][0] == pytest.approx(covered.sum(), abs=60)
    shared = "".join(path.read_text() for path in (result.folder / "release").iterdir())
    own = (result.folder / "report.html").read_text()
    assert "dropped out" in shared and "H1," not in shared and '"H1"' not in shared and "H1," in own
    assert fedsim.load_result(result.folder).sites == result.sites


def test_names_stay_text_and_hopeless_analyses_still_make_a_page(tmp_path, open_page):
    table = trial_table()[:3000].drop(columns="hospital")
    table = table.assign(
        arm=table.arm.replace("drug", MARKUP), died=table.died * (table.arm == "drug")
    )
    columns = TRIAL["data"]["columns"] | {"died": {"categories": [0, 1]}}
    columns["arm"] = {"categories": ["placebo", MARKUP]}
    hopeless = [each | {"name": f"Few {each['name']}", "share": 1e-6} for each in TRIAL["analysis"]]
    scenario = {"data": {"columns": columns}, "analysis": TRIAL["analysis"][:4] + hopeless}
    result = fedsim.run(
        scenario, data=table, sites=3, epsilon=3, engine="local", out=tmp_path / "run"
    )
    text = open_page(result.folder / "report.html").inner_text("main")
    assert f"arm: {MARKUP}" in text and "too little information" in text
    assert "epsilon 3 and delta 1e-05 for each record" in result.methods


def test_a_dry_run_shows_each_share(cli):
    lines = [line.split() for line in cli("run", "trial", "--dry-run").output.splitlines()]
    assert ["Death", "10.0%", "0.835"] in lines and [
        "Adjusted",
        "hazards",
        "40.0%",
        "1.793",
    ] in lines


def test_the_same_questions_from_the_command_line(cli, tmp_path):
    trial_table()[:4000].to_csv(tmp_path / "t.csv", index=False)

    def ask(*words):
        ran = cli("query", words[0], "t.csv", *words[1:], "--epsilon", "3", "--delta", "1e-6")
        assert ran.exit_code == 0, ran.output
        return ran.output

    arms, followed = "--by=arm=placebo,drug", ["--time=Days", "--event=died", "--horizon=600"]
    assert "Risk ratio" in ask("compare", "--column=diabetes", "--categories=no,yes", arms)
    assert "age, mean (SD)" in ask("describe", "--column=age", "--column=died", arms)
    assert "Log-rank P" in ask("kaplan-meier", *followed, arms, "--site-column=hospital")
    assert "Intercept" in ask("glm", "--outcome=died", "--features=age", "--family=logistic")
    found = json.loads(ask("kaplan_meier", *followed, "--times=2", "--json"))
    assert [row["time"] for row in found["results"]] == [0, 300, 600]
    assert "sampling and noise" in found["error_covers"]
    assert (
        "needs --horizon"
        in cli("query", "kaplan-meier", "t.csv", *followed[:2], "--epsilon=1").output
    )


@pytest.mark.slow
def test_a_rehearsed_deployment_gives_the_same_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    three = ["--set", "partition.sites=3", "--set", "privacy.noise=local"]
    command = [
        sys.executable,
        "-m",
        "fedsim",
        "deploy",
        "rehearse",
        "trial",
        *three,
        "--out",
        "run",
    ]
    subprocess.run(command, check=True)
    deployed = fedsim.load_result("run")
    simulated = fedsim.run("trial", sites=3, overrides={"privacy.noise": "local"}, engine="local")
    assert deployed.methods == simulated.methods and list(deployed.figures()) == list(
        simulated.figures()
    )
    assert (tmp_path / "run" / "release" / "report.html").exists()
    for name, theirs in simulated.tables.items():
        ours = pd.read_csv(tmp_path / "run" / "release" / f"{name}.csv")
        width = theirs.upper - theirs.lower
        assert (ours.upper - ours.lower).tolist() == pytest.approx(width.tolist(), rel=0.2)
        assert ((ours.lower - theirs.lower).abs() <= 2 * width).all()
