import numpy as np
import pytest
import torch

import fedsim
from fedsim.clients import messages as wire
from fedsim.dp import sgd
from fedsim.errors import InputError
from fedsim.strategies import ClientAlgorithm
from fedsim.workflows.audit.runs import tap, values_in

HEAD = 2 * 3 + 2


class OwnHead(ClientAlgorithm):
    local_layers = ("2",)


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))


OWN = {"model__factory": network, "strategy__client": OwnHead, "report__pages": False}


def test_a_head_never_leaves_and_is_trained_on_from_round_to_round(simulate, weights_of, tmp_path):
    heads = []

    def listen(messages, send):
        replies = send(messages)
        if messages[0].metadata.message_type == wire.TRAIN:
            heads.extend(values_in(each)[-HEAD:] for each in (*messages, *replies))
        return replies

    # With one site, a head that stays must end where a shared one does.
    alone = {"partition__sites": 1, "reproducible": True, **OWN}
    result = simulate(tap=tap(listen), out=tmp_path, **alone)
    shared = simulate(**alone | {"strategy__client": None})
    assert len(heads) == 6 and np.ptp(heads, axis=0).max() == 0
    own = fedsim.load_model(tmp_path, factory=network, site=result.privacy.sites[0].name)
    assert sgd.get_weights(own.module) == pytest.approx(weights_of(shared), abs=1e-4)
    assert result.metrics == pytest.approx(shared.metrics, abs=1e-3)
    assert result.noised_score.metrics["auc"] == pytest.approx(shared.noised_score.metrics["auc"])
    by_ledger = fedsim.load_model(
        tmp_path / "model", factory=network, site=tmp_path / "ledger.sqlite"
    )
    assert (by_ledger.predict(np.eye(4)) == own.predict(np.eye(4))).all()
    with pytest.raises(InputError, match="only the shared part"):
        fedsim.load_model(tmp_path, factory=network).predict(np.eye(4))
    with pytest.raises(InputError, match="no site named"):
        fedsim.load_model(tmp_path, factory=network, site="elsewhere")


def test_a_head_gets_the_noise_that_is_booked(simulate, weights_of, tmp_path):
    def wide():
        return torch.nn.Sequential(
            torch.nn.Linear(4, 2000), torch.nn.Tanh(), torch.nn.Linear(2000, 2)
        )

    still = {"training__loss": lambda outputs, _: 0 * outputs[:, 0], "reproducible": True}
    result = simulate(out=tmp_path, **OWN | still | {"model__factory": wide})
    site = result.privacy.sites[0]
    own = sgd.get_weights(fedsim.load_model(tmp_path, factory=wide, site=site.name).module)
    expected = 0.5 * site.noise_multiplier * np.sqrt(6) / (site.rows * site.sampling_rate)
    assert (own - weights_of(result))[-4002:].std() == pytest.approx(expected, rel=0.05)


def test_survival_curves_are_fitted_to_the_sites_own_heads(simulate):
    def timed(outputs):
        return torch.nn.Sequential(*network()[:2], torch.nn.Linear(3, outputs))

    alone = {"partition__sites": 1, "reproducible": True, "data__task": "survival", **OWN}
    own, shared = (
        simulate(**alone | {"model__factory": timed, "strategy__client": half}).metrics["loss"]
        for half in (OwnHead, None)
    )
    assert own == pytest.approx(shared, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stopping__patience": 2}, "cannot go back"),
        ({"data__test_sites": ["site-1"]}, "never trains"),
    ],
)
def test_a_model_that_no_site_has_is_never_scored(simulate, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**OWN | settings)


@pytest.mark.parametrize(("layers", "message"), [(("3",), "no layer '3'"), (("0", "2"), "not all")])
def test_layers_that_cannot_stay_are_refused(simulate, layers, message):
    half = type("Half", (ClientAlgorithm,), {"local_layers": layers})
    with pytest.raises(InputError, match=message):
        simulate(**OWN | {"strategy__client": half})
