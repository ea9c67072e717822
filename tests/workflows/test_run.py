import json
import math

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.dp.budget import Budget
from fedsim.errors import BudgetExceededError, InputError, TrainingError

LOCAL = {"engine": "local", "overrides": {"rounds": 4}}


def independent_epsilon(events, delta):
    """By Opacus's own accountant, which shares no code with ours, with its lower bound."""
    from opacus.accountants.analysis import prv

    delta -= sum(event.get("delta", 0) for event in events)  # of discovery's thresholds
    events = [event for event in events if event["mechanism"] == "gaussian"]
    pairs = [
        prv.PoissonSubsampledGaussianPRV(e["sampling_rate"], e["noise_multiplier"]) for e in events
    ]
    counts = [event["count"] for event in events]
    reach = prv.compute_safe_domain_size(pairs, counts, eps_error=0.005, delta_error=delta / 1000)
    mesh = 0.005 / math.sqrt(sum(counts) * math.log(12_000 / delta) / 2)
    domain = prv.Domain.create_aligned(-reach, reach, mesh)
    grids = [
        prv.discretize(prv.TruncatedPrivacyRandomVariable(p, domain.t_min, domain.t_max), domain)
        for p in pairs
    ]
    composed = prv.compose_heterogeneous(grids, counts)
    return composed.compute_epsilon(delta, delta / 1000, 0.005)[1]


def patients(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(60, 12, rows), rng.choice(["A", "B", "C"], rows)
    risk = (age - 60) / 6 + 2 * (ward == "A") - 0.7 + rng.logistic(size=rows)
    hospital = rng.choice(["north", "south", "east"], rows, p=[0.6, 0.3, 0.1])
    return pd.DataFrame(
        {"age": age, "ward": ward, "hospital": hospital, "back": np.where(risk > 0, "yes", "no")}
    )


@pytest.mark.filterwarnings("ignore")
def test_each_sites_epsilon_follows_from_its_events(tmp_path):
    settings = {"rounds": 6, "training.batch_size": 16, "faults.dropout": 0.2}
    fedsim.run(
        patients(),
        target="back",
        site_column="hospital",
        engine="local",
        overrides=settings,
        out=tmp_path,
    )
    privacy = json.loads((tmp_path / "result.json").read_text())["privacy"]
    for site in privacy["sites"]:
        recomputed = independent_epsilon(site["events"], privacy["delta"])
        assert site["epsilon"] == pytest.approx(recomputed, rel=0.01)
        assert max(site["epsilon"], recomputed) <= 3
        assert len(site["events"]) == 3  # discovery's counts and thresholds, and training
    epsilons = [site["epsilon"] for site in privacy["sites"]]
    assert privacy["epsilon"] == max(epsilons) > min(epsilons)


def test_the_run_folder_opens_again_whole(simulate, tmp_path):
    result = simulate(out=tmp_path)
    stored = json.loads((tmp_path / "result.json").read_text())
    assert (stored["format"], stored["privacy"]["private"], stored["privacy"]["unit"]) == (
        1,
        True,
        "record",
    )
    assert {"round", "status", "seconds", "participants", "dropped", "bytes", "loss"} <= set(
        stored["rounds"][0]
    )
    assert {path.name for path in (tmp_path / "model").iterdir()} == {
        "weights.safetensors",
        "encoder.json",
        "model.json",
        "statement.html",
    }
    loaded = fedsim.load_result(tmp_path)
    assert loaded.model_dump() == result.model_dump()
    rows = np.eye(4, dtype=np.float32)
    np.testing.assert_array_equal(
        loaded.model.predict_proba(rows), result.model.predict_proba(rows)
    )


def test_a_run_never_overwrites_another(simulate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (fedsim.run(patients(), target="back", **LOCAL) for _ in range(2))
    assert first.folder != second.folder
    before = (first.folder / "result.json").read_bytes()
    with pytest.raises(InputError, match="never overwrites"):
        simulate(out=first.folder)
    assert (first.folder / "result.json").read_bytes() == before


def test_two_runs_differ_unless_reproducible_and_then_are_not_private(simulate, weights_of):
    assert np.abs(weights_of(simulate()) - weights_of(simulate())).max() > 1e-3
    first, second = simulate(reproducible=True), simulate(reproducible=True)
    np.testing.assert_array_equal(weights_of(first), weights_of(second))
    assert not first.privacy.private
    assert not first.model.card.private


def test_no_dp_is_said_everywhere(simulate, tmp_path):
    result = simulate(privacy__epsilon=math.inf, out=tmp_path)
    assert result.privacy.epsilon == math.inf
    assert "Infinity" not in (tmp_path / "result.json").read_text()
    assert not fedsim.load_model(tmp_path).card.private
    for page in ("report.html", "model/statement.html"):
        assert "not private" in (tmp_path / page).read_text().lower()


@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize(
    ("data", "score", "least"),
    [
        ({"data__generate__classes": 4}, "accuracy", 0.75),
        ({"data__task": "regression"}, "r2", 0.75),
    ],
)
def test_many_classes_and_regression_are_learnt(simulate, model, data, score, least):
    result = simulate(
        reproducible=True,
        training={},
        rounds=8,
        privacy={},
        model__kind=model,
        data__generate__rows=2000,
        **data,
    )
    assert result.metrics[score] > least
    assert result.noised_score.metrics[score] == pytest.approx(result.metrics[score], abs=0.4)


def test_the_noised_score_is_near_the_exact_one_and_costs_nothing_more(simulate):
    result = simulate(reproducible=True, data__generate__test_rows=4000, data__generate__signal=2)
    score = result.noised_score
    for name in ("accuracy", "auc"):
        assert 0 < abs(score.metrics[name] - result.metrics[name]) < 2 * score.margins[name] + 0.01
    assert score.epsilon < min(site.epsilon for site in result.privacy.sites)
    assert all(site.held_out_events for site in result.privacy.sites)


def test_masking_changes_nothing_but_what_the_server_sees(simulate, weights_of):
    settings = {"reproducible": True, "partition__sites": 10, "faults__dropout": 0.15}
    masked, plain = (simulate(secure_aggregation__enabled=on, **settings) for on in (True, False))
    assert any(record.dropped for record in masked.rounds)
    assert weights_of(masked) == pytest.approx(weights_of(plain), abs=1e-4)


@pytest.mark.parametrize(
    ("stage", "counted", "charged"),
    [("keys", 3, 2), ("shares", 3, 2), ("input", 3, 2), ("unmask", 4, 3)],
)
def test_a_named_site_drops_and_pays_only_for_what_it_sent(simulate, stage, counted, charged):
    result = simulate(faults__drop=[{"site": "site-2", "round": 2, "stage": stage}])
    assert [record.participants for record in result.rounds] == [4, counted, 4]
    assert [site.rounds for site in result.privacy.sites] == [3, charged, 3, 3]


def test_an_aborted_round_keeps_the_model_and_is_charged(simulate, weights_of):
    drops = [{"site": name, "round": 2, "stage": "unmask"} for name in ("site-1", "site-2")]
    settings = {"reproducible": True, "privacy__noise_multiplier": 1}
    result = simulate(rounds=2, faults__drop=drops, **settings)
    assert [record.status for record in result.rounds] == ["completed", "aborted"]
    assert "below the threshold" in result.rounds[1].reason
    assert [site.rounds for site in result.privacy.sites] == [2] * 4
    np.testing.assert_array_equal(weights_of(result), weights_of(simulate(rounds=1, **settings)))


def test_a_straggler_is_charged_but_not_counted(simulate):
    result = simulate(rounds=10, faults__stragglers=0.2, round_timeout=1)
    assert sum(record.dropped for record in result.rounds) > 0
    assert min(site.rounds for site in result.privacy.sites) == 10
    patient = simulate(rounds=10, faults__stragglers=0.2, round_timeout=3600)
    assert sum(record.dropped for record in patient.rounds) == 0


def test_the_later_rounds_models_are_averaged(simulate, weights_of):
    settings = {"reproducible": True, "privacy__noise_multiplier": 1}
    models = [weights_of(simulate(rounds=rounds, **settings)) for rounds in (3, 4)]
    averaged = simulate(rounds=4, training__average_last=0.5, **settings)
    assert weights_of(averaged) == pytest.approx(np.mean(models, axis=0), abs=1e-6)


def test_the_schedule_spans_the_whole_run(small_study):
    plan = small_study(rounds=5, training__warmup=0.2, training__decay="linear").plan
    rates = np.concatenate([plan.learning_rates(number, 2) for number in range(1, 6)])
    assert rates == pytest.approx([0.25, 0.5, *np.linspace(0.5, 0, 8, endpoint=False)])


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("rate", [3.0, 1e30])
def test_a_diverging_model_stops_with_the_last_good_one(simulate, tmp_path, masked, rate):
    with pytest.raises(TrainingError, match=r"diverged in round \d+.*learning_rate"):
        simulate(
            out=tmp_path,
            rounds=30,
            data__task="regression",
            privacy__epsilon=math.inf,
            training__learning_rate=rate,
            secure_aggregation__enabled=masked,
        )
    result = fedsim.load_result(tmp_path)
    assert result.status == "diverged"
    assert (tmp_path / "model").exists() == (result.completed_rounds > 0) == (rate < 1e30)
    if result.completed_rounds:
        assert np.isfinite(fedsim.load_model(tmp_path).predict(np.eye(4))).all()


def test_a_site_whose_code_raises_stops_the_run_with_its_traceback(simulate):
    def broken(weights, start):
        raise ZeroDivisionError("in my correction")

    with pytest.raises(
        TrainingError, match=r"(?s)Site 'site-\d' failed.*in broken.*in my correction"
    ):
        simulate(training__correction=broken)


def text_model(outputs):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.read = torch.nn.Embedding(10, 6), torch.nn.GRU(6, 6, batch_first=True)
            self.norm, self.head = torch.nn.BatchNorm1d(6), torch.nn.Linear(6, outputs)

        def forward(self, tokens):
            return self.head(self.norm(self.read(self.words(tokens))[0][:, -1]))

    return Model()


def test_a_users_text_model_trains_and_loads_only_with_its_factory(tmp_path):
    tokens = np.random.default_rng(0).integers(10, size=(600, 3))
    seen, settings = [], {"training.optimizer": "adam", "training.learning_rate": 0.05}
    settings |= {"rounds": 6, "training.sampling_rate": 0.2, "training.local_steps": 3}
    result = fedsim.run(
        (tokens, tokens[:, -1] % 2),
        sites=2,
        epsilon=8,
        model=text_model,
        callback=seen.append,
        engine="local",
        overrides=settings,
        out=tmp_path,
        reproducible=True,
    )
    assert result.metrics["auc"] > 0.85
    assert [record.round for record in seen] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(InputError, match="If you trust that code"):
        fedsim.load_model(tmp_path)
    loaded = fedsim.load_model(tmp_path, factory=text_model)
    np.testing.assert_array_equal(loaded.predict_proba(tokens), result.model.predict_proba(tokens))


def test_frozen_layers_keep_their_starting_weights(simulate, tmp_path):
    start = simulate(out=tmp_path, model__hidden=[5]).model.module.state_dict()
    first_layer = next(iter(start)).rpartition(".")[0]
    tuned = simulate(
        model={
            "hidden": [5],
            "weights": tmp_path / "model" / "weights.safetensors",
            "frozen": [first_layer],
        },
        strategy__name="scaffold",
    ).model.module.state_dict()
    assert [torch.equal(start[name], tuned[name]) for name in start] == [True, True, False, False]


@pytest.mark.parametrize("epsilon", [8, math.inf])
def test_class_weights_raise_a_rare_outcomes_sensitivity(simulate, epsilon):
    def called_positive(**settings):
        rare = {"data__generate__positive_rate": 0.1, "data__generate__signal": 1, "rounds": 10}
        result = simulate(reproducible=True, privacy__epsilon=epsilon, **rare, **settings)
        return (result.held_out.predictions[:, 1] > 0.5).mean()

    assert called_positive(training__class_weights={"1": 9}) > called_positive() + 0.15


def test_a_site_held_out_whole_trains_nothing(simulate):
    result = simulate(data__test_sites=["site-4"])
    assert result.test_sites == ("site-4",)
    assert [site.rounds for site in result.privacy.sites] == [3, 3, 3, 0]


def test_a_budget_is_charged_first_and_refuses_a_second_run(simulate, tmp_path):
    budget = Budget(4, 1e-4, path=tmp_path / "budget")
    simulate(privacy__budget=tmp_path / "budget")
    assert budget.spent.epsilon == pytest.approx(3, rel=0.01)
    with pytest.raises(BudgetExceededError):
        simulate(privacy__budget=tmp_path / "budget", tap=pytest.fail)
