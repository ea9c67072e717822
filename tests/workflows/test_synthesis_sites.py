import math
from contextlib import closing, contextmanager

import numpy as np
import pandas as pd
import pytest

from fedsim.clients.journal import Journal
from fedsim.clients.messages import MEASURE, TRAIN
from fedsim.dp import accounting
from fedsim.dp.budget import Budget
from fedsim.dp.synthetic import RARE, TVAE, evaluate
from fedsim.errors import BudgetExceededError, InputError
from fedsim.scenarios.studies._patients import SCHEMA, patients
from fedsim.workflows import synthesis_sites
from fedsim.workflows.synthesis_sites import fit_across_sites

COLUMNS = ["age", "diagnosis", "days_in_hospital", "readmitted"]
DECLARED = {name: SCHEMA[name] for name in COLUMNS}
REAL = patients(9000, seed=0)[COLUMNS].sort_values("age")  # so that no site is typical
SITES = [REAL[start : start + 3000] for start in (0, 3000, 6000)]


def fitted(sites=SITES, **options):
    defaults = {"epsilon": 3, "schema": DECLARED, "noise": "shared", "reproducible": True}
    return fit_across_sites(sites, **defaults | options)


def gap(rows):
    """How much more often heart failure ends in readmission than no diagnosis does."""
    rates = (rows.readmitted == "yes").groupby(rows.diagnosis).mean()
    return rates["heart failure"] - rates["none"]


@pytest.fixture
def sums(monkeypatch):
    """Every federated sum that was opened, with its sites' ledgers as they stood at the end."""
    ledgers, real = [], synthesis_sites.federated_sum

    @contextmanager
    def watched(*args, **options):
        with real(*args, **options) as noisy_sum:
            yield noisy_sum
            ledgers.append(noisy_sum.events())

    monkeypatch.setattr(synthesis_sites, "federated_sum", watched)
    return ledgers


@pytest.mark.parametrize(
    ("method", "noise"), [("aim", "shared"), ("mst", "local"), ("copula", "central")]
)
def test_every_sites_ledger_adds_up_to_what_was_booked(method, noise, sums):
    generator = fitted(method=method, noise=noise, schema=DECLARED | {"age": {}})
    assert generator.privacy.central_kinds
    (booked,) = generator.events
    for events in sums[0].values():
        spent = math.fsum(event.count / 2 / event.noise_multiplier**2 for event in events)
        assert 0.999 * booked.rho < spent <= booked.rho
    rows = generator.sample(seed=0)
    assert 0 < abs(generator.card.domain.rows - len(REAL)) < 60
    assert rows.dtypes.equals(REAL.dtypes)
    assert evaluate(REAL, rows).two_way_tvd < 0.09
    assert gap(rows) > 0.1


def test_the_coordinator_learns_only_from_the_sums(monkeypatch):
    """Given the same noisy sums, sites with other rows yield the same generator."""
    tape, real = [], synthesis_sites.federated_sum

    def taped(replay):
        @contextmanager
        def opened(*args, **options):
            with real(*args, **options) as noisy_sum:

                def call(measurements):
                    if not replay:
                        tape.append(noisy_sum(measurements))
                    return tape.pop(0) if replay else tape[-1]

                call.noise_factor, call.neighbours = noisy_sum.noise_factor, noisy_sum.neighbours
                yield call

        return opened

    generators = []
    for replay, sites in enumerate([SITES, [SITES[0][:50].assign(diagnosis="other")] * 3]):
        monkeypatch.setattr(synthesis_sites, "federated_sum", taped(replay))
        generators.append(fitted(sites, schema=None, public_dtypes=True))
    assert generators[0].card == generators[1].card
    np.testing.assert_equal(*(generator.model.arrays() for generator in generators))
    assert set(generators[0].sample().diagnosis) == set(REAL.diagnosis)


def test_names_stay_at_their_sites(tmp_path):
    sites = [s[["readmitted"]].assign(name=[f"Person {i}" for i in s.index]) for s in SITES]
    generator = fitted(sites, schema=None, epsilon=1000, method="independent")
    assert set(generator.sample().name) == {RARE}
    assert b"Person" not in generator.save(tmp_path / "generator").read_bytes()


@pytest.mark.parametrize(("noise", "steps"), [("shared", 60), ("local", 150)])
def test_a_federated_tvae_learns_within_the_budget(noise, steps):
    method = TVAE(steps=steps, hidden=(16,), latent=2, sampling_rate=0.05, learning_rate=0.06)
    generator = fitted(method=method, epsilon=8, noise=noise)
    assert 7.9 < accounting.epsilon(generator.events, delta=1e-9) <= 8
    assert gap(generator.sample(seed=0)) > 0.05


def test_the_sites_ledger_holds_a_tvaes_training_as_well_as_its_sums(tmp_path):
    generator = fitted(method=TVAE(steps=2, hidden=(4,), latent=2), ledger=tmp_path / "ledger")
    names = ("site-1", "site-2", "site-3")
    with closing(Journal(tmp_path / "ledger", plan=repr(names))) as journal:
        for site in range(3):
            assert journal.events(site, MEASURE)
            assert journal.events(site, TRAIN) == generator.events[-1:]


def test_a_budget_is_charged_once_and_only_for_a_fit_that_can_start():
    with pytest.raises(InputError, match="reveals exactly how many"):
        fitted(budget=Budget(4, 1e-6, neighbours="add_remove"), method="tvae")
    budget = Budget(4, 1e-6, neighbours="add_remove")
    with pytest.raises(InputError, match="threshold"):
        fitted(budget=budget, threshold=1)
    generator = fitted(budget=budget, method="independent", reproducible=False)
    assert generator.privacy.private
    assert "any site, with shared noise" in str(generator.privacy)
    assert budget.remaining.epsilon == pytest.approx(1, abs=1e-3)
    with pytest.raises(BudgetExceededError):
        fitted(budget=budget)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (REAL, {}, "one for each site"),
        ([SITES[0], pd.DataFrame()], {}, "none empty"),
        ({"a": SITES[0], "b": SITES[1].drop(columns="age")}, {}, "one of a and b has the column"),
        (SITES, {"method": "ctgan"}, "one table only"),
    ],
)
def test_mistakes_are_named(sites, options, message):
    with pytest.raises(InputError, match=message):
        fitted(sites, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aim", TVAE(steps=10)])
def test_ray_and_the_local_engine_agree(method):
    local, ray = (fitted(method=method, engine=engine) for engine in ("local", "ray"))
    assert local.card == ray.card
    for name, array in local.model.arrays().items():
        np.testing.assert_allclose(array, ray.model.arrays()[name], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("values", [range(2011, 2017), (-40.5, -40.25, -39), (3, 6, 700_000)])
def test_sums_alone_bring_a_column_of_few_values_down_to_those(values, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "few": rng.choice(values, 3000),
            "age": rng.integers(18, 90, 3000),
            "ward": rng.choice(["Cardiac", "Stroke", "General"], 3000),
        }
    )
    terms = {"schema": None, "epsilon": 1, "noise": "local", "method": "mst", "seed": seed}
    rows = fitted([table[site::3] for site in range(3)], **terms).sample(seed=0)
    assert set(rows.few) == set(values)
    assert set(rows.ward) == set(table.ward)


def test_a_generator_holds_no_site_and_no_exact_count(tmp_path):
    generator = fitted(dict(zip(["Leeds", "York", "Hull"], SITES, strict=True)), method="mst")
    saved = generator.save(tmp_path / "generator").read_bytes()
    assert b"Leeds" not in saved
    assert generator.privacy.sites is None
    assert generator.card.domain.rows != len(REAL)
