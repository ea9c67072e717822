"""Deployed sites that load their own Datasets, by code that their policies list."""

import sys

import pytest

from fedsim.errors import FedsimError, InputError
from fedsim.plan.files import load_scenario

CODE = """
import torch

def load(site):
    features = torch.randn(200, 3, generator=torch.Generator().manual_seed(len(site)))
    items = [({"input": row}, int(row[0] > 0)) for row in features]
    return [*items, "patient-17 is no example"]

def network():
    return torch.nn.Linear(3, 2)

def right(outputs, labels):
    return outputs.argmax(1) == labels
"""
LISTED = ["ward_code:load", "ward_code:network", "ward_code:right"]


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    (tmp_path / "ward_code.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    training = {"local_steps": 4, "sampling_rate": 0.2, "learning_rate": 1}
    yield load_scenario(
        {
            "rounds": 3,
            "data": {"factory": "ward_code:load", "test_fraction": 0.5},
            "partition": {"names": ["a", "bb", "ccc"]},
            "model": {"factory": "ward_code:network"},
            "training": {**training, "metrics": {"right": "ward_code:right"}},
            "privacy": {"epsilon": 6},
        }
    )
    sys.modules.pop("ward_code", None)


def test_sites_train_and_share_only_noised_metrics(federate, scenario):
    federation = federate(scenario)
    result = federation.run(overrides={"report.pages": True})
    assert result.completed_rounds == 3 and not result.metrics_are_exact
    assert result.metrics == result.noised_score.metrics and result.metrics["right"] > 0.7
    assert federation.released(0) == {"train": 3, "query.score": 1}
    assert federation.spent(0) == pytest.approx(result.privacy.epsilon, rel=0.01)
    assert "could not be used" not in str(result.notes)
    assert not any(b"patient-17" in reply for reply in federation.heard)


def test_a_site_calls_no_factory_that_its_policy_does_not_list(federate, scenario):
    with pytest.raises(InputError, match=r"ward_code:load.*list it under `code`"):
        federate(scenario, policy={"code": LISTED[1:]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.metrics": {"right": "math:hypot"}}, "needs 'math:hypot'"),
        ({"training.collate": "builtins:list"}, "needs 'builtins:list'"),
        ({"data.factory": "builtins:list"}, "data.factory is 'builtins:list'"),
    ],
)
def test_a_run_cannot_choose_other_code(federate, scenario, changes, message):
    federation = federate(scenario)
    with pytest.raises(FedsimError, match=message):
        federation.run(overrides=changes)
    assert federation.spent(0) == 0
