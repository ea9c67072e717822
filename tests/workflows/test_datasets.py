"""Whole runs on Datasets: the same plan, modes, ledger and outputs as tables have."""

import math
import os
import pickle
import sys

import numpy as np
import psutil
import pytest
import tomli_w
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fedsim
from fedsim.clients.training.metric_sums import MetricSums
from fedsim.dp import sgd
from fedsim.dp.queries.query import STEPS_PER_UNIT

QUICK = {"rounds": 3, "training.local_steps": 3, "report.pages": False}
MODULE = """
import os, pathlib, torch

def load(site):
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        print(site, os.getpid(), file=file)
    features = torch.randn(60, 3, generator=torch.Generator().manual_seed(len(site)))
    return torch.utils.data.TensorDataset(features, (features[:, 0] > 0).long())

def network():
    return torch.nn.Linear(3, 2)

def right(outputs, labels):
    return outputs.argmax(1) == labels
"""


def points(count, seed=0):
    features = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, (features[:, 0] > 0).long())


def network():
    return nn.Linear(3, 2)


def right(outputs, labels):
    return outputs.argmax(1) == labels


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data=None, settings=None, **options):
        data = {f"ward-{n}": points(60, n) for n in range(3)} if data is None else data
        options = {"model": network, "engine": "local", **options}
        return fedsim.run(data, overrides={**QUICK, **(settings or {})}, **options)

    return run


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield {
        "rounds": 2,
        "data": {"factory": "own_code:load"},
        "partition": {"names": ["a", "bb", "ccc"]},
        "model": {"factory": "own_code:network"},
        "training": {"local_steps": 2, "metrics": {"right": "own_code:right"}},
        "report": {"pages": False},
    }
    sys.modules.pop("own_code", None)


def test_the_defaults_learn_and_the_statement_has_the_users_metric_under_noise(run):
    data, name = {f"ward-{n}": points(300, n) for n in range(3)}, "<b>right</b>"
    unset = {"rounds": None, "training.local_steps": None, "report.pages": True}
    unset["report.evaluate_every"] = 5
    result = run(data, unset | {"data.test_fraction": 0.5}, metrics={name: right})
    assert result.metrics[name] > 0.9 and result.metrics_are_exact and result.privacy.epsilon <= 3
    score = result.noised_score
    assert 0 < abs(score.metrics[name] - result.metrics[name]) < 3 * score.margins[name] < 0.3
    assert all(site.held_out_events for site in result.privacy.sites)
    for page in ("report.html", "model/statement.html"):
        text = (result.folder / page).read_text()
        assert "&lt;b&gt;right" in text and name not in text
    assert not any(b"ward-" in each.read_bytes() for each in (result.folder / "model").iterdir())
    assert fedsim.load_result(result.folder).statement() == result.statement()
    with pytest.raises(fedsim.InputError, match="call its `module`"):
        result.model.predict(np.zeros((1, 3)))


def test_a_metric_is_its_mean_over_a_secret_held_out_part(run):
    def held_out():
        """Each example's metric is a bit of its own, so their sum tells which were scored."""
        numbered = {"a": TensorDataset(torch.ones(40, 3), 2.0 ** torch.arange(40))}
        parts = {"loss": lambda outputs, _: outputs.sum(1), "metrics": {"bit": lambda _, bit: bit}}
        return round(8 * run(numbered, **parts).metrics["bit"])

    first, second = held_out(), held_out()
    assert first != second and first.bit_count() == second.bit_count() == 8


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy.noise": "shared", "training.local_steps": None},
        {"privacy.noise": "central", "training.local_steps": None},
        {"privacy.unit": "site", "privacy.noise": "central"},
        {"privacy.epsilon": math.inf},
        {"strategy.name": "scaffold"},
        {"strategy.name": "fedprox", "data.test_sites": ["ward-1"]},
        {"data.test_fraction": 0, "report.pages": True},
    ],
)
def test_every_mode_takes_the_steps_that_arrays_would(run, settings):
    fixed = {"training.learning_rate": 0.1, "training.sampling_rate": 1, "privacy.clip_norm": 1}
    arrays = {f"ward-{n}": tuple(t.numpy() for t in points(60, n).tensors) for n in range(3)}
    lazily, eagerly = (
        run(data, settings | fixed | {"data.classes": [0, 1]}, reproducible=True)
        for data in (None, arrays)
    )
    assert lazily.completed_rounds == 3 and lazily.privacy.epsilon > 0
    if settings.get("privacy.epsilon"):
        assert lazily.metrics["loss"] == pytest.approx(eagerly.metrics["loss"], abs=1e-5)
    assert [(s.rows, s.steps, s.weight) for s in lazily.privacy.sites] == [
        (s.rows, s.steps, s.weight) for s in eagerly.privacy.sites
    ]


class Faulty:
    def __init__(self, fault):
        self.items, self.fault = points(60), fault

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.fault(*self.items[index]) if index % 6 == 0 else self.items[index]


def test_nothing_shared_tells_one_kind_of_failed_item_from_another(run):
    def unreadable(features, label):
        raise OSError("patient-17.png is cut short")

    shared = []
    for fault in (unreadable, lambda x, y: (x * math.nan, y), lambda x, y: (x[:2], y)):
        data = {"a": Faulty(fault), "b": points(60, 1)}
        result = run(data, {"report.pages": True}, reproducible=True)
        shared.append(
            {each.name: each.read_bytes() for each in (result.folder / "model").iterdir()}
        )
        assert any("could not be used" in note for note in result.notes)
        assert ("patient-17" in str(result.notes)) == (fault is unreadable)
    assert shared[0] == shared[1] == shared[2]


def test_a_stopped_run_resumes_to_the_same_model_and_a_callback_sees_noised_scores(run, tmp_path):
    def crash(record):
        seen.append(record)
        if len(seen) == 2:
            raise KeyboardInterrupt

    seen, data = [], {"a": points(100), "b": points(100, 1)}
    settings = {"data.test_fraction": 0.8, "privacy.epsilon": 8}
    whole = run(data, settings, reproducible=True)
    with pytest.raises(KeyboardInterrupt):
        run(data, settings, reproducible=True, callback=crash, out=tmp_path / "run")
    resumed = run(data, settings, reproducible=True, out=tmp_path / "run", resume=True)
    assert np.array_equal(*(sgd.get_weights(each.model.module) for each in (whole, resumed)))
    assert 0 < abs(seen[0].metrics["accuracy"] - whole.rounds[0].metrics["accuracy"]) < 0.2


def test_one_dataset_is_dealt_among_the_sites(run):
    result = run(points(100), sites=4)
    assert [(site.rows, site.held_out_rows) for site in result.privacy.sites] == [(20, 5)] * 4


def test_only_trained_weights_are_saved_and_the_rest_must_be_the_same(run):
    def frozen(scale=1):
        module = nn.Sequential(nn.Linear(3, 5000).requires_grad_(False), nn.Linear(5000, 2))
        module[0].bias.mul_(scale)
        return module

    result = run(settings={"seed": 7}, model=frozen)
    assert (result.folder / "model" / "weights.safetensors").stat().st_size < 41_000
    loaded, row = fedsim.load_model(result.folder, factory=frozen).module, torch.ones(1, 3)
    assert torch.equal(loaded(row), result.model.module(row))
    with pytest.raises(fedsim.InputError, match="frozen ones are not those"):
        fedsim.load_model(result.folder, factory=lambda: frozen(2))


def test_a_metric_beyond_its_bounds_is_not_stated_until_they_are_declared(run):
    data, metrics = {"a": points(200)}, {"seven": lambda *_: 7}
    settings = {"data.test_fraction": 0.9}
    result = run(data, settings, metrics=metrics)
    assert result.metrics["seven"] == 7 and "seven" not in result.statement().scores
    assert any("metric_bounds" in note for note in result.notes)
    result = run(data, settings | {"training.metric_bounds": {"seven": (0, 10)}}, metrics=metrics)
    assert result.statement().scores["seven"].value == pytest.approx(7, abs=1)


def test_one_example_moves_the_shared_sums_by_at_most_one_and_margins_cover_the_noise():
    sums, odd = MetricSums({"a": (0, 1), "b": (-2, 2)}), [0, 0.3, 1, -1e308, 9, np.inf, np.nan]
    lengths = [np.linalg.norm(sums.steps(np.array([[a, b]]))) for a in odd for b in odd]
    assert 0.999 * STEPS_PER_UNIT < max(lengths) <= STEPS_PER_UNIT
    total = sums.steps(np.tile([0.3, 1.0], (500, 1))) / STEPS_PER_UNIT
    noises = np.random.default_rng(0).normal(0, 3, (1000, sums.size))
    means, margins, _ = zip(*(sums.read(total + each, deviation=3) for each in noises), strict=True)
    assert np.std([each["b"] - 1 for each in means]) * 1.96 == pytest.approx(margins[0]["b"], 0.1)


class Stream(IterableDataset):
    def __iter__(self):
        yield from points(9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"a": DataLoader(points(9))}}, "DataLoader.*own sampling"),
        ({"data": type("DatasetDict", (dict,), {})(train=points(9))}, "splits are not sites"),
        ({"data": {"a": Stream()}}, "map-style"),
        ({"data": {"a": points(9), "b": points(0)}}, "of b is empty"),
        ({"data": {"a": points(9), "b": (np.eye(3), np.ones(3))}}, "same kind"),
        ({"data": {"a": TensorDataset(torch.ones(9, 3))}}, r"must be \(inputs, target\)"),
        ({"model": "mlp"}, "Give your own"),
        ({"model": "boosted"}, "Give your own"),
        ({"model": lambda inputs: nn.Linear(inputs, 2)}, "no arguments for a Dataset"),
        ({"model": nn.LazyLinear(2)}, "is lazy"),
        ({"model": nn.Linear(4, 2)}, "The model or the loss fails, at ward-0, .*shapes"),
        ({"metrics": {"f1": lambda outputs: 0}}, "The metric 'f1' fails"),
        ({"metrics": {"loss": right}}, "another name"),
        ({"sites": 7}, "Datasets for 3 sites"),
        ({"site_column": "ward"}, "data.site_column is for tables"),
        ({"settings": {"privacy.unit": "person"}}, "unit is one item"),
        ({"settings": {"partition.kind": "dirichlet"}}, "reads labels"),
        ({"settings": {"training.metric_bounds": {"f1": (0, 1)}}}, "not among the metrics"),
        ({"data": (np.eye(30), np.arange(30) % 2), "metrics": {"a": right}}, "are for a Dataset"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, options, message, tmp_path):
    with pytest.raises(fedsim.InputError, match=message):
        run(**options)
    assert not [*tmp_path.iterdir()]


def test_the_command_plans_and_runs_a_factory(own_code, cli, tmp_path):
    (tmp_path / "study.toml").write_text(tomli_w.dumps(own_code))
    assert "adam at a rate of" in cli("run", "study.toml", "--engine", "local", "--dry-run").output
    assert "only): right 0." in cli("run", "study.toml", "--engine", "local", "--out", "run").output
    refused = cli("predict", "run", "study.toml", "--factory", "own_code:network", "--out", "a.csv")
    assert "trained on a Dataset" in refused.output


def test_commands_that_read_rows_themselves_say_so(own_code):
    with pytest.raises(fedsim.InputError, match="needs tables or arrays"):
        fedsim.audit(own_code)


@pytest.mark.slow
def test_a_factory_is_called_only_on_rays_workers_and_gives_the_local_model(own_code, tmp_path):
    on_ray = fedsim.run(own_code, engine="ray", reproducible=True, overrides={"engine.workers": 1})
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert {site for site, _ in calls} == {"a", "bb", "ccc"}
    assert str(os.getpid()) not in {process for _, process in calls}
    local = fedsim.run(own_code, engine="local", reproducible=True)
    assert on_ray.metrics == local.metrics
    assert not fedsim.check({**own_code, "expect": {"right": {"min": 0.01}}}).failures


class Mapped:
    def __init__(self, path, count):
        self.pixels = np.memmap(path, np.uint8, "r", shape=(count + 1, 1 << 16))[1:]

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return [float(self.pixels[index].max())], 0


@pytest.mark.skipif(sys.platform != "linux", reason="others count mapped pages otherwise")
def test_a_memory_mapped_set_is_neither_copied_to_workers_nor_kept_in_memory(tmp_path):
    from fedsim.engines.ray_grid import _by_its_file, _mapped_again

    with (tmp_path / "pixels").open("wb") as file:
        file.write(bytes(2 << 16) + b"\7")
        file.truncate(3001 << 16)
    dataset = Mapped(tmp_path / "pixels", 3000)
    sent = _by_its_file(dataset.pixels)
    assert len(pickle.dumps(sent)) < 1000
    dataset.pixels = _mapped_again(sent)
    assert [dataset[n][0] for n in range(3)] == [[0], [7], [0]]
    shard, before = sgd.DatasetShard(dataset), psutil.Process().memory_info().rss
    assert all(shard.read(unit, 0) for unit in range(3000))
    assert psutil.Process().memory_info().rss - before < 50e6


def test_a_site_whose_items_cannot_be_read_adds_nothing_as_the_unit(run, monkeypatch):
    from fedsim.plan.modes import SiteContribution

    moved, clipped = {}, SiteContribution.clipped

    def watched(contribution, places, updates, weights):
        moved.update(zip(places, updates.any(axis=1), strict=True))
        return clipped(contribution, places, updates, weights)

    monkeypatch.setattr(SiteContribution, "clipped", watched)
    settings = {"privacy.unit": "site", "privacy.noise": "central", "training.weight_decay": 0.5}
    run({"blank": [None] * 60, "ward": points(60, 0)}, settings | {"training.sampling_rate": 1})
    assert moved == {0: False, 1: True}
