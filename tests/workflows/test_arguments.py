"""`run`, `sweep` and `check` take a study in the same words, whatever form its rows have."""

import inspect

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.workflows.arguments import StudyArguments
from fedsim.workflows.run import assemble, part_settings
from fedsim.workflows.sweep import datasets
from fedsim.workflows.sweep.trials import Bench, Trial, digest_inputs, study_of

CALLS = (fedsim.run, fedsim.sweep, fedsim.check)
QUICK = {"rounds": 2, "training.local_steps": 3, "report.pages": False}


def points(count, seed=0, sign=1):
    features = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, (sign * features[:, 0] > 0).long())


def study(**changes):
    def wrong(outputs, labels):
        return outputs.argmax(1) != labels

    data = {"north": points(40), "south": points(25, 1)}
    given = {"data": data, "model": lambda: nn.Linear(2, 2), "metrics": {"wrong": wrong}}
    return {**given, "overrides": QUICK, "engine": "local", **changes}


def table(count=300):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"dose": rng.normal(size=count), "ward": rng.choice(["a", "b"], count)})
    return rows.assign(ill=(rows["dose"] > 0).astype(int), key=range(count))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_three_calls_share_their_arguments_with_types_defaults_and_words():
    run, *others = (inspect.signature(call).parameters for call in CALLS)
    shared = {"scenario", "overrides", *StudyArguments.__annotations__}
    assert run.keys() - shared == {"out", "reproducible", "resume", "progress"}
    for call, own in zip(CALLS[1:], others, strict=True):
        assert "progress" in own
        for name in shared:
            assert (own[name].annotation, own[name].default) == (run[name].annotation, None)
            (entry,) = (e for e in fedsim.run.__doc__.splitlines() if e.startswith(f"    {name}:"))
            assert entry in call.__doc__
    assert run.keys() <= others[0].keys()
    assert [*others[1]][:2] == ["scenario", "overrides"]
    plain = dict.fromkeys(shared - {"scenario", "overrides", "data", "computation"}, "a:b")
    assert len(part_settings(**plain)) == len(plain)


@pytest.mark.parametrize("call", CALLS)
def test_an_unknown_argument_is_refused_by_name(call):
    with pytest.raises(TypeError, match=f"{call.__name__}.*'epsilom'"):
        call("hospitals", epsilom=1)


def test_lists_of_items_stand_in_place_of_a_scenario_and_a_misspelt_section_does_not():
    items = [([0.0, 1.0], 1)] * 5
    assert assemble({"north": items}, model=nn.Linear(2, 2))[0].data.factory("north") is items
    with pytest.raises(fedsim.InputError, match="analysis"):
        assemble({"analyses": [{"name": "rows", "kind": "count"}]})


def test_each_site_may_have_its_own_file():
    table()[:150].to_csv("one.csv", index=False)
    table()[150:].to_csv("two.csv", index=False)
    given = {"north": "one.csv", "south": "two.csv"}
    result = fedsim.run(given, target="ill", engine="local", overrides=QUICK)
    assert [site.name for site in result.privacy.sites] == ["north", "south"]
    with pytest.raises(fedsim.InputError, match="twice"):
        fedsim.run(given | {"east": "one.csv"}, target="ill")


def test_a_sweep_tells_when_a_named_sites_file_has_changed():
    digests = set()
    for count in (5, 6):
        table(count).to_csv("one.csv")
        digests.add(digest_inputs((), {"north": "one.csv"}))
    assert len(digests) == 2


@pytest.mark.parametrize("of_table", [False, True])
def test_the_three_calls_find_the_same_score(of_table):
    rounds, given, name = [], study(), "wrong"
    if of_table:
        given = {"data": table(), "target": "ill", "site_column": "ward", "ignore": ["key"]}
        given, name = given | {"model": "linear", "overrides": QUICK, "engine": "local"}, "auc"
    given |= {
        "epsilon": 2,
        "strategy": "fedavg",
        "callback": lambda each: rounds.append(each.round),
    }
    result = fedsim.run(**given, reproducible=True)
    checked = fedsim.check(**given, expect={name: {"max": 1}, "epsilon": {"min": 1.9, "max": 2}})
    swept = fedsim.sweep(**given, seeds=1, reproducible=True)
    assert checked.findings[0].value == result.metrics[name] and not checked.failures
    assert swept.runs[name].tolist() == [result.metrics[name]]
    assert rounds == [1, 2] * 3


def test_a_sweep_of_datasets_scores_each_site_by_its_own_items_beside_every_baseline():
    opposed = {"north": points(40), "south": points(20, 1, sign=-1)}
    settings = QUICK | {"training.collate": torch.utils.data.default_collate}
    given = study(data=opposed, overrides=settings)
    found = fedsim.sweep(**given, seeds=1, baselines=True, reproducible=True)
    assert set(found.runs["status"]) == {"completed"} and found.score == "wrong"
    assert found.runs["epsilon"].lt(np.inf).tolist() == [True, False, True, False, False]
    wrong = found.sites.set_index(["training", "site"])["wrong"]
    assert wrong["alone"].max() <= 0.25 < 0.75 <= wrong["pooled", "south"]
    assert found.runs["wrong"][1] == pytest.approx(np.average(wrong["pooled"], weights=[8, 4]))
    assert found.joining().set_index("site")["gain"]["south"] < 0  # by the loss
    assert "wrong" in found.report.read_text() and "loss" in found.rounds


@pytest.mark.parametrize("dealt", [False, True])
def test_pooled_datasets_hold_the_same_items_in_the_same_parts(dealt):
    items = [([float(number), 0.0], 0) for number in range(30)]
    data = TensorDataset(torch.arange(30.0)[:, None].expand(-1, 2), torch.zeros(30).long())
    given = {"data": data, "sites": 3} if dealt else {"data": {"a": items[:7], "b": items[7:]}}
    scenario, _ = assemble(None, **study(**given))
    trial = Trial(scenario, "federated", 1.0, True, "", "")
    apart = study_of(trial, Bench(None, None).dealing(trial)).population
    pooled, together = datasets.pooled(scenario, apart)
    whole, seen = pooled.data.factory("pooled"), []
    for own, merged in ((apart.train, together.train), (apart.test, together.test)):
        sources = [scenario.data.factory(apart.site_names[site]) for site in own.sites]
        read = [float(whole[int(number)][0][0]) for number in merged.features[:, 0]]
        assert read == [each[n][0][0] for each, n in zip(sources, own.features[:, 0], strict=True)]
        seen += read
    assert sorted(seen) == [*range(30)]


@pytest.mark.slow
def test_each_dataset_is_left_out_in_turn():
    given = study(data={name: points(20, len(name)) for name in ("a", "bb", "ccc")})
    by_site = fedsim.sweep(**given, leave_sites_out=True, reproducible=True).by_left_out_site()
    assert by_site["rows"].tolist() == [20] * 3
    assert (by_site["loss_lower"] < by_site["loss"]).all() and "wrong_upper" in by_site


def test_a_metric_cannot_take_the_name_of_a_column_of_the_results():
    with pytest.raises(fedsim.InputError, match="'gain' already"):
        fedsim.sweep(**study(metrics={"gain": lambda outputs, labels: labels}))


def test_a_run_that_a_callback_stopped_is_not_kept_for_a_sweep_without_it():
    def stop(record):
        raise fedsim.StopTraining

    given = {"target": "ill", "seeds": 1, "overrides": QUICK, "engine": "local"}
    fedsim.sweep(table(), callback=stop, **given)
    assert fedsim.sweep(table(), **given).reused == 0


def test_blanks_do_not_steer_the_plan_of_a_pooled_baseline_with_dp():
    def planned(rows):
        scenario, supplied = assemble(rows, target="ill", site_column="ward", ignore="key")
        trial = Trial(scenario, "pooled", 1.0, True, "", "")
        return study_of(trial, Bench(supplied, None).dealing(trial)).plan

    rows = table(1000)
    full, holed = planned(rows), planned(rows.assign(ill=rows["ill"].where(rows["key"] % 3 > 0)))
    assert full.metadata.rows == holed.metadata.rows == (800,)
    assert full.digest == holed.digest and full.metadata.discovered


@pytest.mark.slow
def test_objects_and_mapped_datasets_reach_a_sweep_on_ray(tmp_path):
    class Mapped:
        def __init__(self, name):
            self.values = np.lib.format.open_memmap(tmp_path / name, "w+", np.float32, (30, 2))
            self.values[:] = np.random.default_rng(0).normal(size=(30, 2))

        def __len__(self):
            return 30

        def __getitem__(self, index):
            assert self.values.base is not None and not self.values.flags.owndata
            return np.array(self.values[index]), int(self.values[index, 0] > 0)

    given = study(
        data={name: Mapped(name) for name in "ab"}, overrides=QUICK | {"engine.workers": 2}
    )
    on_ray, here = (
        fedsim.sweep(**given | {"engine": name}, seeds=1, baselines=["alone"], reproducible=True)
        for name in ("ray", "local")
    )
    assert on_ray.runs["loss"].tolist() == pytest.approx(here.runs["loss"].tolist())
