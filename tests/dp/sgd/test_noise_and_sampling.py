"""The noise and the sampling measured in real updates are the ones that are booked."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Shard, StepPlan, Trainer, stacks
from fedsim.dp.sgd.noise import gaussian, gaussians, round_to_noise_grid, seed_torch
from fedsim.dp.sgd.trainer import poisson_sample

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
stream = SecretStream.from_seed


def output_itself(outputs, targets):
    """With a linear layer, each row's gradient is the row."""
    return outputs[:, 0]


def counting_trainer(width, **options):
    return Trainer(nn.Linear(width, 1, bias=False), output_itself, **options)


def shard_of(features, units=None):
    return Shard(features, np.zeros(len(features)), units)


def is_normal(values, deviation):
    return stats.kstest(np.ravel(values) / deviation, "norm").pvalue > 1e-3


def test_noise_is_standard_normal_and_uncorrelated():
    noise = gaussian(stream(0), 200_001).double().numpy()
    assert is_normal(noise, 1.0)
    assert not is_normal(noise, 1.03)
    assert stats.kurtosis(noise) == pytest.approx(0, abs=0.05)
    pairs = gaussians([stream(1)], steps=50_000, count=4)[0].numpy()
    for values in (pairs, pairs**2):
        assert np.abs(np.corrcoef(values.T) - np.eye(4)).max() < 0.02


class FixedBits:
    """Gives Box-Muller one radius word and one angle word."""

    def __init__(self, radius, angle):
        self.words = np.append(
            np.full(2, radius, np.int64).view(np.int32), np.full(2, angle, np.int32)
        )

    def fill(self, array):
        array[:] = self.words


@pytest.mark.parametrize("angle", [0, 12345, 2**30, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("radius", [0, 1, 2**16, -(2**40), 2**62, -(2**63)])
def test_noise_follows_box_muller_out_to_nine_deviations(radius, angle):
    length = np.sqrt(-np.log(2.0**-126 + (radius / 2**63) ** 2).clip(max=0))
    expected = length * np.exp(1j * np.pi * angle / 2**31)
    first, _, second, _ = gaussian(FixedBits(radius, angle), 4).tolist()
    assert complex(first, second) == pytest.approx(expected, abs=1e-5)
    assert radius or length > 9.3


@pytest.mark.parametrize("count", [1, 7, 70_001])
def test_a_streams_noise_does_not_depend_on_what_is_drawn_with_it(count):
    together = gaussians([stream(0), stream(1)], steps=5, count=count)[1]
    alone = stream(1)
    torch.testing.assert_close(together, torch.stack([gaussian(alone, count) for _ in range(5)]))


def test_noise_ignores_global_seeds_and_leaves_them_alone():
    trainer, shard = counting_trainer(8), shard_of(np.eye(8))
    results = []
    for _ in range(2):
        before = torch.manual_seed(0).get_state()
        results.append(
            trainer.train(np.zeros(8), [Job(shard, StepPlan(0.5, 2, 1.0, 1.0), SecretStream())])
        )
        assert torch.equal(torch.get_rng_state(), before)
    assert not np.array_equal(*results)


def test_one_stream_used_twice_gives_fresh_noise():
    trainer = counting_trainer(8)
    job = Job(shard_of(np.eye(8)), StepPlan(1.0, 1, 1.0, 1.0), stream(0))
    assert not np.array_equal(*(trainer.noisy_sums(np.zeros(8), [job]) for _ in range(2)))


def test_dropout_draws_from_a_whole_secret_state():
    def draws(key):
        with torch.random.fork_rng(devices=[]):
            seed_torch(stream(key), torch.device("cpu"))
            return torch.rand(5000).numpy()

    assert np.array_equal(draws(0), draws(0))
    assert (draws(0) == draws(1)).sum() == 0
    assert stats.kstest(draws(0), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("at_once", [7000, 1 << 17])
def test_each_job_in_a_stack_gets_its_own_booked_noise(monkeypatch, device, at_once):
    monkeypatch.setitem(stacks._NOISE_SIZE, device, at_once)
    width, rate = 20_000, 0.1
    trainer = counting_trainer(width, device=device)
    settings = [(50, StepPlan(0.02, 9, 1.5, 0.3)), (10, StepPlan(0.3, 4, 0.7, 2.0))]
    jobs = [
        Job(shard_of(np.zeros((rows, width))), plan, stream(rows), rate) for rows, plan in settings
    ]
    updates, sums = trainer.train(np.zeros(width), jobs), trainer.noisy_sums(np.zeros(width), jobs)
    for (rows, plan), update, total in zip(settings, updates, sums, strict=True):
        event = plan.event()
        a_step = event.noise_multiplier * plan.clip_norm
        # Over a third of the first job's batches are empty, and those steps add noise too.
        in_all = rate * a_step * np.sqrt(event.count) / (event.sampling_rate * rows)
        for values, deviation in ((total, a_step), (update, in_all)):
            assert values.std() == pytest.approx(deviation, rel=0.02)
            assert is_normal(values, deviation)
            assert not is_normal(values, deviation * 1.1)
            grid = np.diff(np.unique(values)).min()
            assert np.log2(grid) % 1 == 0
            assert deviation / 2048 < grid <= deviation / 1024
            assert not (values % grid).any()
    assert abs(np.corrcoef(updates)[0, 1]) < 0.03
    assert abs(np.corrcoef(sums[0, :14_000].reshape(2, -1))[0, 1]) < 0.05


def test_rounding_leaves_noiseless_values_and_hides_the_sign_of_zero():
    values = np.array([[0.123456, -1e-9], [0.123456, -1e-9]], np.float32)
    rounded = round_to_noise_grid(values, np.array([[0.0], [1.0]]))
    assert np.array_equal(rounded[0], values[0])
    assert rounded[1].tolist() == [126 / 1024, 0]
    assert not np.signbit(rounded[1, 1])


def times_taken(shard, plan, *, device="cpu"):
    """Each row is one coordinate, so an update counts the steps that took each row."""
    width = shard.features.shape[1]
    job = Job(shard, plan, stream(3), learning_rate=plan.sampling_rate * shard.unit_count)
    return -counting_trainer(width, device=device).train(np.zeros(width), [job])[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "batch", "steps"), [(100, 64, 200), (930, 10, 930)])
def test_rows_are_sampled_independently_at_the_booked_rate(monkeypatch, rows, batch, steps, device):
    monkeypatch.setattr(stacks, "_ROWS_A_DRAW", 4096)
    plan = StepPlan(batch / rows, steps, 0.0, 1.0)
    counts, rate = (
        np.rint(times_taken(shard_of(np.eye(rows)), plan, device=device)),
        plan.event().sampling_rate,
    )
    assert rate == batch / rows
    assert stats.binomtest(int(counts.sum()), rows * steps, rate).pvalue > 1e-3
    assert stats.binomtest(int(counts.sum()), rows * steps, rate * 1.06).pvalue < 1e-3
    # Shuffled batches would take every row equally often.
    assert counts.var() == pytest.approx(steps * rate * (1 - rate), rel=0.35)


def test_every_subset_of_units_has_its_poisson_probability():
    shard, steps = shard_of(np.zeros((3, 1))), 20_000
    sample = poisson_sample([Job(shard, StepPlan(0.3, steps), stream(0))], np.array([steps]))
    subsets = np.bincount(np.bincount(sample.step, 2**sample.unit, steps).astype(int))
    sizes = np.array([subset.bit_count() for subset in range(8)])
    assert stats.chisquare(subsets, steps * 0.3**sizes * 0.7 ** (3 - sizes)).pvalue > 1e-3
    assert stats.chisquare(subsets, steps * 0.315**sizes * 0.685 ** (3 - sizes)).pvalue < 1e-3


@pytest.mark.parametrize(("rate", "taken"), [(1.0, 40), (1e-300, 0)])
def test_the_extreme_rates_take_everything_and_nothing(rate, taken):
    job = Job(shard_of(np.zeros((10, 1))), StepPlan(rate, 4), stream(0))
    assert len(poisson_sample([job], np.array([4])).unit) == taken


def test_a_persons_rows_are_sampled_together():
    units = np.repeat(np.arange(30), [1, 2, 5] * 10)
    sizes = np.bincount(units)[units]
    counts = np.rint(
        times_taken(shard_of(np.eye(80), units), StepPlan(0.25, 100, 0.0, 1.0)) * sizes
    )
    by_person = counts[np.unique(units, return_index=True)[1]]
    assert np.array_equal(counts, by_person[units])
    assert stats.binomtest(int(by_person.sum()), 3000, 0.25).pvalue > 1e-3
    assert stats.binomtest(int(by_person.sum()), 3000, 0.3).pvalue < 1e-3


def test_only_plain_training_shuffles_and_it_claims_no_privacy():
    plan = StepPlan(0.1, 30)
    np.testing.assert_allclose(times_taken(shard_of(np.eye(50)), plan), 3, rtol=1e-5)
    assert not plan.event().private
    assert times_taken(shard_of(np.eye(50)), StepPlan(0.1, 30, 0.0, 1.0)).std() > 1
