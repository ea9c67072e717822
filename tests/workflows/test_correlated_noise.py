"""DP-FTRL in whole runs. The sites' steps are too short to matter, so a model moves by noise."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from scipy.linalg import toeplitz

import fedsim
from fedsim.dp import accounting, sgd
from fedsim.dp.correlated import Blt
from fedsim.dp.events import Gaussian
from fedsim.errors import InputError
from fedsim.plan.learner import module_of
from fedsim.workflows.study import execute

ROUNDS = 12
BLT = {
    "rounds": ROUNDS,
    "partition.sites": 12,
    "model.hidden": [400],
    "training.learning_rate": 1e-12,
    "training.local_steps": 1,
    "data.generate.test_rows": 12,
    "strategy.fraction": 0.25,
    "privacy.unit": "site",
    "privacy.noise": "central",
    "privacy.correlation": "blt",
    "report.pages": False,
}


class Crash(BaseException):
    pass


class Watcher:
    def __init__(self, crash_at=0):
        self.models, self.crash_at = {}, crash_at

    def __call__(self, record):
        self.models[record.round] = sgd.get_weights(record.model.module)
        if record.round == self.crash_at:
            raise Crash


def test_the_rounds_are_one_gaussian_release_for_the_cohorts_that_were_asked(small_study):
    study = small_study(callback=(seen := Watcher()), reproducible=True, **BLT)
    plan, result = study.plan, execute(study, save=False)
    (booked,) = result.privacy.events
    assert booked == Gaussian(noise_multiplier=booked.noise_multiplier, neighbours="blank")
    assert 2.99 < accounting.epsilon([booked], delta=1e-5) == result.privacy.epsilon <= 3
    assert result.privacy.masking.cohort == 3 and result.strategy == "DP-FTRL"

    c = np.tril(toeplitz(plan.correlation[0].coefficients(ROUNDS)))
    asked = [[site in plan.cohorts.eligible(n + 1) for site in range(12)] for n in range(ROUNDS)]
    assert np.sum(asked, axis=0).tolist() == [3] * 12
    start = sgd.get_weights(module_of(plan, study.encoder))
    sums = 3 * np.diff([start, *seen.models.values()], axis=0)
    white = c @ sums / (booked.noise_multiplier * np.linalg.norm(c @ asked, axis=0).max())
    assert white.std() == pytest.approx(1, rel=0.02)
    assert np.abs(np.corrcoef(white) - np.eye(ROUNDS)).max() < 0.1


def test_it_leaves_less_noise_than_independent_noise_on_the_same_cohorts(simulate, weights_of):
    plain = {"privacy.correlation": None, "strategy.sampling": "cyclic"}
    start, correlated, independent = (
        weights_of(simulate(reproducible=True, **BLT | each))
        for each in ({"privacy.epsilon": float("inf"), "rounds": 1}, {}, plain)
    )
    assert (correlated - start).std() < 0.75 * (independent - start).std()


def test_an_aborted_round_still_takes_its_noise(simulate, weights_of, small_study):
    cohort = small_study(**BLT).plan.cohorts.eligible(5)
    drops = [{"site": f"site-{site + 1}", "round": 5} for site in cohort]
    settings = BLT | {"reproducible": True, "model.hidden": [2000]}
    start, whole, gapped = (
        simulate(**settings | each)
        for each in ({"privacy.epsilon": float("inf"), "rounds": 1}, {}, {"faults.drop": drops})
    )
    assert gapped.rounds[4].status == "aborted" and gapped.privacy.epsilon == whole.privacy.epsilon
    first, second = (weights_of(each) - weights_of(start) for each in (whole, gapped))
    assert second.std() == pytest.approx(first.std(), rel=0.03)


def test_it_resumes_but_never_goes_back_and_then_forgets_its_noise(simulate, weights_of, tmp_path):
    unbroken = simulate(reproducible=True, **BLT)
    settings = BLT | {"reproducible": True, "out": tmp_path / "run", "resume": True}
    checkpoint = tmp_path / "run" / "checkpoint.safetensors"
    for number in (3, 6):
        with pytest.raises(Crash):
            simulate(callback=Watcher(number), **settings)
        shutil.copy(checkpoint, tmp_path / str(number))
    shutil.copy(tmp_path / "3", checkpoint)
    with pytest.raises(InputError, match="cannot go back"):
        simulate(**settings)
    shutil.copy(tmp_path / "6", checkpoint)
    assert any(each.ndim == 2 for each in safetensors.numpy.load_file(checkpoint).values())
    for _ in range(2):
        resumed = simulate(**settings)
        np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))
    assert resumed.privacy.events == unbroken.privacy.events
    assert all(each.ndim < 2 for each in safetensors.numpy.load_file(checkpoint).values())


@pytest.mark.parametrize("change", [{"privacy.unit": "record"}, {"privacy.noise": "shared"}])
def test_it_needs_sites_as_the_unit_and_a_trusted_server(simulate, change):
    with pytest.raises(InputError, match="only a trusted server"):
        simulate(**BLT | change)


@pytest.mark.slow
@pytest.mark.parametrize("too_little_noise", [False, True])
def test_the_audit_passes_and_catches_a_sensitivity_for_one_round(monkeypatch, too_little_noise):
    if too_little_noise:
        honest = Blt.sensitivity
        monkeypatch.setattr(Blt, "sensitivity", lambda blt, _, n: honest(blt, [(0,)], n))
    settings = BLT | {"model.hidden": [4], "training.learning_rate": 0.1}
    audit = fedsim.audit(
        {"data": {"generate": {"rows": 600}}}, overrides=settings, reproducible=True
    )
    assert [each.name for each in audit.checks if not each.passed] == ["noise"] * too_little_noise
