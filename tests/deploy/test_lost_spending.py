"""No party to a deployment reports less than was spent, whatever became of its files."""

import shutil

import pytest

from fedsim.dp import accounting
from fedsim.dp.budget import Budget
from fedsim.errors import FedsimError, InputError


class Stop(BaseException):
    pass


def run_until(local, number):
    def stop(record):
        if record.round == number:
            raise Stop

    with pytest.raises(Stop):
        local.run("run", resume=True, on_round=stop)


def test_a_coordinator_does_not_resume_from_a_ledger_that_has_lost_rounds(federate, lose):
    local = federate(sites=3)
    ledger = local.folder / "run" / "ledger.sqlite"
    run_until(local, 1)
    older = ledger.read_bytes()
    run_until(local, 2)
    lose(ledger, older)
    with pytest.raises(InputError, match="latest copy"):
        local.run("run", resume=True)


def test_a_site_answers_no_round_again_for_nothing(federate, coordinator, lose):
    local = federate(sites=3)
    hostile = coordinator(local.cast, local)
    hostile.send(hostile.play_until("input"))
    (ledger,) = local.cast.sites[0].ledgers()
    older = ledger.read_bytes()
    hostile.send(hostile.play_until("input", hostile.questions(2)))
    local.kill(0)
    lose(ledger, older)
    local.restart(0)
    # With no ledger at all the run is a new one, for which this site has no room.
    assert any(words in hostile.refusal() for words in ("lost releases", "past the site's cap"))
    assert local.spent(0) == pytest.approx(2, abs=0.01)


def test_restoring_a_runs_whole_folder_does_not_rewind_a_site(federate, coordinator, tmp_path):
    local = federate(sites=3)
    hostile, runs = coordinator(local.cast, local), local.cast.sites[0].runs
    hostile.send(hostile.play_until("input"))
    shutil.copytree(runs, tmp_path / "backup")
    hostile.send(hostile.play_until("input", hostile.questions(2)))
    local.kill(0)
    shutil.rmtree(runs)
    shutil.copytree(tmp_path / "backup", runs)
    local.restart(0)
    assert "lost releases" in hostile.refusal()


def test_a_site_does_not_start_with_a_budget_that_lacks_its_runs(federate):
    local = federate(sites=3)
    folder = local.cast.sites[0].path
    older = (folder / "budget.sqlite").read_bytes()
    run_until(local, 1)
    (folder / "budget.sqlite").write_bytes(older)
    (folder / ".budget.sqlite.tally").unlink()
    with pytest.raises(InputError, match="lacks the charge"):
        local.restart(0)
    settings = (folder / "site.toml").read_text()
    for name, neighbours in (("counts.sqlite", "add_remove"), ("more.sqlite", "blank")):
        Budget(5, 1e-4, path=folder / name, neighbours=neighbours)
    (folder / "site.toml").write_text(settings.replace("budget.sqlite", "counts.sqlite"))
    with pytest.raises(InputError, match="--neighbours blank"):
        local.restart(0)
    (folder / "site.toml").write_text(settings.replace("budget.sqlite", "more.sqlite"))
    local.restart(0)
    assert local.run("run", resume=True).completed_rounds == 4


def test_a_site_that_left_is_reported_at_the_plan_that_it_paid_for(federate):
    local = federate(**{"secure_aggregation.enabled": True})
    result = local.run(on_round=lambda record: local.kill(3))
    site, delta = result.privacy.sites[3], result.privacy.delta
    assert [record.participants for record in result.rounds] == [4, 3, 3, 3]
    assert site.epsilon == accounting.epsilon(site.events, delta=delta)
    assert site.epsilon == pytest.approx(local.spent(3), abs=1e-6)


def test_the_coordinators_own_mistakes_cost_the_sites_nothing(federate, tmp_path):
    local = federate(sites=3, **{"data.columns": None}, policy={"max_weights": 2000})
    small = Budget(1, 1e-4, path=tmp_path / "budget")
    for overrides in ({"privacy.budget": small.path}, {"model.hidden": [30]}):
        with pytest.raises(FedsimError, match=r"Nothing was charged|max_weights"):
            local.run(overrides=overrides)
    assert [local.spent(site) for site in range(3)] == [0, 0, 0]
