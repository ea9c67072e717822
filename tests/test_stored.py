"""Files that earlier releases wrote open whole. Each folder in stored/ is named for its release."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.deploy.proposal import Proposal
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.site import Site
from fedsim.dp import synthetic
from fedsim.dp.budget import Budget
from fedsim.errors import InputError, ProtocolError
from fedsim.workflows.deployment import deploy

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=["0.1.0"])
def release(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "release")


@pytest.fixture(params=["0.1.0-folders"])
def folders(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "release")


class StoredSites:
    """The stored deployment's sites, in this process, and the transport to them."""

    def __init__(self, folders):
        self.root = folders / "deployment"
        self.folders = [SiteFolder(self.root / name) for name in ("east", "north", "south")]
        self.sites = list(map(Site, self.folders))

    def deliver(self, envelopes, *, timeout, optional=()):
        return {site: self.sites[site].handle(each) for site, each in envelopes.items()}

    def run(self, out, **options):
        scenario, out = self.root.parent / "study.toml", self.root / out
        return deploy(self.root / "coordinator", scenario, out=out, transport=self, **options)

    def spent(self):
        return [folder.budget().spent.epsilon for folder in self.folders]


def test_a_finished_run_keeps_its_result_and_its_predictions(release):
    stored = json.loads((release / "run" / "result.json").read_text())
    reread = fedsim.load_result(release / "run").model_dump(mode="json")
    assert {key: reread[key] for key in stored} == stored
    found = fedsim.load_model(release / "run").predict_proba(release / "rows.csv")
    expected = pd.read_csv(release / "predictions.csv")["probability_yes"]
    np.testing.assert_allclose(found[:, 1], expected, atol=1e-5)


def test_a_finished_run_gives_its_figures(release):
    assert {"Held-out loss", "Epsilon"} <= set(fedsim.load_result(release / "run").figures())


def test_an_interrupted_run_resumes_with_its_spending(release):
    folder = release / "interrupted"
    result = fedsim.run(folder / "scenario.toml", out=folder, resume=True)
    assert [record.status for record in result.rounds] == ["completed"] * 4
    assert [site.rounds for site in result.privacy.sites] == [4] * 3


def test_a_budget_keeps_its_charges(release):
    budget = Budget.open(release / "budget.sqlite")
    assert (budget.epsilon, budget.spent.epsilon) == (5, pytest.approx(3.25, abs=0.01))
    assert [entry.description for entry in budget.entries()][-1] == "fedsim run rows"


def test_a_generator_still_draws_its_columns(release):
    rows = synthetic.load(release / "generator.safetensors").sample(2000, seed=0)
    assert list(rows) == ["age", "ward"]
    assert (rows["ward"] == "A").mean() == pytest.approx(0.75, abs=0.15)


def test_a_vertical_model_still_scores_new_people(release):
    rows = pd.read_csv(release / "rows.csv").assign(id=lambda table: table["id"] + 1000)
    held = {"lender": rows[["id", "ward"]], "cards": rows[["id", "age"]]}
    predicted = fedsim.predict_vertical(release / "vertical", held)
    assert np.corrcoef(predicted["probability_yes"], rows["age"])[0, 1] > 0.5


@pytest.mark.parametrize("name", ["undeclared", "killed"])
def test_a_run_with_undeclared_columns_resumes_and_is_charged_once(folders, name):
    result = fedsim.run(folders / name / "scenario.toml", out=folders / name, resume=True)
    assert [record.status for record in result.rounds] == ["completed"] * 4
    assert [site.rounds for site in result.privacy.sites] == [4] * 3
    assert [stage.purpose for stage in result.privacy.stages] == ["preprocessing", "training"]
    assert 2.97 < result.privacy.epsilon <= 3
    assert len(Budget.open(folders / "budget.sqlite").entries()) == 1


@pytest.mark.parametrize(("name", "finished"), [("sweep", 2), ("sweep-interrupted", 1)])
def test_a_sweep_keeps_its_runs_and_their_cost(folders, name, finished):
    vary = {"privacy.epsilon": [1.0, 3.0]}
    found = fedsim.sweep(folders / "sweep.toml", vary=vary, seeds=1, out=folders / name)
    assert found.reused == finished
    assert [(each.runs, 3 < each.epsilon < 4) for each in found.composed] == [(2, True)]


def test_a_deployed_run_keeps_its_result(folders):
    run = folders / "deployment" / "finished"
    stored = json.loads((run / "result.json").read_text())
    reread = fedsim.load_result(run).model_dump(mode="json")
    assert {key: reread[key] for key in stored} == stored
    assert fedsim.load_model(run).predict_proba(folders / "east.csv").shape == (150, 2)


def test_a_deployed_run_resumes_at_sites_that_have_paid_for_it(folders):
    sites = StoredSites(folders)
    result = sites.run("interrupted", resume=True, patience=0)
    assert [record.participants for record in result.rounds] == [3] * 4
    assert 2.97 < result.privacy.epsilon <= 3
    assert sites.spent() == pytest.approx([6] * 3, abs=0.01)
    assert [sum(run.values()) for run in sites.folders[0].releases().values()] == [6, 6]


def test_a_federation_takes_a_new_run_on_top_of_its_spending(folders):
    sites = StoredSites(folders)
    assert sites.run("new", patience=0).completed_rounds == 4
    assert sites.spent() == pytest.approx([9] * 3, abs=0.03)
    earlier = [each.what for each in sites.folders[0].log().entries() if "before" in each.what]
    assert "4 noised answers to train, before this log began" in earlier


def test_a_budget_that_holds_a_run_no_longer_claims_adding_or_removing(release):
    statement = Budget.open(release / "budget.sqlite").statement()
    assert (statement.neighbours, statement.entries[-1].neighbours) == ("blank", "blank")
    assert {event.neighbours for event in statement.entries[-1].events} == {"blank"}


def test_a_killed_run_that_has_lost_its_write_ahead_log_is_refused(folders):
    (folders / "killed" / "ledger.sqlite-wal").unlink()
    with pytest.raises(InputError, match="latest copy"):
        fedsim.run(folders / "killed" / "scenario.toml", out=folders / "killed", resume=True)


def test_a_checkpoint_is_checked_against_its_ledger_by_its_rounds(release):
    folder = release / "interrupted"
    (folder / "rounds.jsonl").unlink()
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as db:
        db.executescript("DROP TRIGGER no_removals; DELETE FROM releases WHERE number > 1")
    with pytest.raises(InputError, match="older copy"):
        fedsim.run(folder / "scenario.toml", out=folder, resume=True)


def test_a_sweep_whose_table_has_runs_that_its_journal_lacks_is_refused(folders):
    shutil.copy(folders / "sweep-interrupted" / "journal.jsonl", folders / "sweep")
    with pytest.raises(InputError, match="lacks runs"):
        fedsim.sweep(folders / "sweep.toml", seeds=1, out=folders / "sweep")


def test_a_site_whose_budget_was_made_anew_does_not_start(folders):
    site = SiteFolder(folders / "deployment" / "east")
    (site.path / "budget.sqlite").unlink()
    Budget(10, 1e-4, path=site.path / "budget.sqlite")
    with pytest.raises(InputError, match="lacks the charge"):
        Site(site)


def test_a_site_reads_as_format_1_only_for_the_very_run_that_began_so(folders):
    """That reading leaves blank rows out, so refusals by its counts would tell their number."""
    sites = StoredSites(folders)
    begun = Proposal.model_validate_json((sites.root / "interrupted/proposal.json").read_bytes())
    guess = begun.model_copy(update={"census": begun.census.model_copy(update={"rows": (1,) * 3})})
    with pytest.raises(ProtocolError, match="began a run with this id"):
        sites.sites[0].service.offer(guess.text)
    sites.folders[0].table.write_text("secret\n1\n")
    with pytest.raises(ProtocolError, match="cannot be read") as refusal:
        sites.sites[0].service.offer(begun.text)
    assert "secret" not in str(refusal.value)
