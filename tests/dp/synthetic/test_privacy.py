import math

import numpy as np
import pandas as pd
import pytest

from fedsim.dp import accounting, privacy_filter
from fedsim.dp.budget import Budget
from fedsim.dp.discovery import NoisyCounts, TableCounts, frequent_values
from fedsim.dp.events import ZCDP
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import Categories, TableNoisySum
from fedsim.dp.queries.axes import Fingerprints, numbers_of, texts_of
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Schema
from fedsim.dp.sgd import Trainer
from fedsim.dp.synthetic import CTGAN, RARE, TVAE, fit
from fedsim.dp.synthetic.columns.declared import cells_of_table, conform, declare, public_kinds
from fedsim.dp.synthetic.methods import selection
from fedsim.dp.synthetic.methods.selection import Candidate, ExponentialSelector
from fedsim.errors import BudgetExceededError, InputError


@pytest.fixture
def costs(monkeypatch):
    """The rho of every draw of noise, worked out from the noise itself and not from the filter."""
    costs = []
    answer, add_noise, race = TableNoisySum.__call__, privacy_filter.add_noise, selection.race

    def summed(self, measurements):
        costs.extend(0.5 / each.noise_multiplier**2 for each in measurements)
        return answer(self, measurements)

    def thresholded(steps, *, deviation, stream):
        costs.append(len(steps) * 0.5 / deviation**2)
        return add_noise(steps, deviation=deviation, stream=stream)

    def raced(stream, scores, *, rate):
        costs.append((2 * rate) ** 2 / 8)
        return race(stream, scores, rate=rate)

    monkeypatch.setattr(TableNoisySum, "__call__", summed)
    monkeypatch.setattr(privacy_filter, "add_noise", thresholded)
    monkeypatch.setattr(selection, "race", raced)
    return costs


@pytest.mark.parametrize(
    ("method", "width"),
    [
        ("aim", 1),
        ("aim", 5),
        ("aim", 21),
        ("mst", 2),
        ("mst", 50),
        ("copula", 9),
        ("independent", 3),
    ],
)
def test_noise_drawn_adds_up_to_what_was_booked(method, width, costs, fitted):
    values = np.random.default_rng(0).integers(1, 4, (20_000, width))
    table = pd.DataFrame(values).add_prefix("c").astype({"c0": "str"})
    booked = fitted(table, epsilon=1, method=method).events[0].rho
    assert min(costs) > 0
    assert 0.999 * booked < math.fsum(costs) <= booked


@pytest.mark.parametrize("kind", [TVAE, CTGAN])
def test_real_rows_meet_a_network_only_in_the_steps_booked(
    kind, people, costs, fitted, monkeypatch
):
    plans, noisy_sums = [], Trainer.noisy_sums

    def watched(self, weights, jobs):
        plans.extend(job.plan for job in jobs if job.shard.unit_count == len(people))
        return noisy_sums(self, weights, jobs)

    monkeypatch.setattr(Trainer, "noisy_sums", watched)
    columns, _, training = fitted(people, method=kind(steps=4, hidden=(4,))).events
    assert [plan.event() for plan in plans] == [training] * training.count
    assert all(plan.clip_norm for plan in plans)
    assert math.fsum(costs) <= columns.rho


def test_rows_are_read_only_through_noise(people, fitted, monkeypatch):
    """Given one table's noisy answers, its neighbour yields the same generator to the last bit."""
    stranger = {"job": "Spy", "age": 117, "gain": -1e12, "score": 0.123, "ill": True}
    neighbour = pd.concat([people, pd.DataFrame([stranger])], ignore_index=True)
    tape, replayed = [], []

    def taped(function):
        def call(*args, **options):
            exact = function(*args, **options)
            if not replayed:
                tape.append(exact)
                return exact
            return tape.pop(0)

        return call

    monkeypatch.setattr(TableNoisySum, "__call__", taped(TableNoisySum.__call__))
    monkeypatch.setattr(PrivacyFilter, "perturb", taped(PrivacyFilter.perturb))
    monkeypatch.setattr(TableCounts, "above_threshold", taped(TableCounts.above_threshold))
    monkeypatch.setattr(ExponentialSelector, "choose", taped(ExponentialSelector.choose))
    monkeypatch.setattr(SecretStream, "words", _fixed_seed(SecretStream.words))
    first = fitted(people)
    replayed.append(True)
    second = fitted(neighbour)
    assert not tape
    assert first.card == second.card
    np.testing.assert_equal(first.model.arrays(), second.model.arrays())


def _fixed_seed(words):
    """The public generator's seed is two words, read after however much noise the table needed."""
    return lambda self, count: np.array([1, 2], np.uint64) if count == 2 else words(self, count)


@pytest.mark.parametrize("epsilon", [1, 1e5, math.inf])
@pytest.mark.parametrize("rule", [None, "zcdp"])
def test_a_name_held_by_one_person_never_appears(epsilon, rule, people, fitted, tmp_path):
    table = people[["job"]].assign(
        name=[f"Person {number}" for number in range(len(people))],
        account=np.random.default_rng(0).integers(10**11, 10**12, len(people)),
    )
    table.loc[0, "job"] = "Astronaut"
    budget = Budget(epsilon, 1e-9, rule=rule) if rule and epsilon < math.inf else None
    generator = fitted(table, epsilon=epsilon, method="independent", budget=budget)
    rows, saved = generator.sample(seed=0), generator.save(tmp_path / "g").read_bytes()
    assert set(rows.name) == {RARE}
    assert set(people.job) <= set(rows.job) <= {*people.job, RARE}
    assert not rows.account.isin(table.account).any()
    assert b"Person" not in saved
    assert b"Astronaut" not in saved
    assert not any(str(account).encode() in saved for account in table.account[:500])
    assert any("'name'" in note for note in generator.notes)


def test_one_persons_outlier_blank_or_fraction_leaves_no_trace(fitted):
    ages = np.random.default_rng(0).integers(20, 61, 2000)
    table = pd.DataFrame({"age": [*ages, 117, np.nan, 33.25]})
    for seed in range(5):
        rows = fitted(table, epsilon=1, seed=seed).sample(20_000, seed=0)
        assert rows.age.dtype == "int64"
        assert rows.age.notna().all()
        assert 14 <= rows.age.min() < rows.age.max() <= 64
    assert fitted(table, epsilon=math.inf).sample(20_000, seed=0).age.max() > 116


@pytest.mark.parametrize(
    ("usual", "stranger", "schema"),
    [
        (pd.Timestamp("2020-01-01"), pd.Timestamp("2020-01-01 10:00"), {"kind": "text"}),
        (pd.Timedelta(days=1), pd.Timedelta(hours=25), {}),
        (pd.Timestamp("2020-01-01"), "soon", {"kind": "date"}),
        (1.5, "high", {"kind": "number"}),
        ("9999-12-31", "2020-01-01T00:00:00.123456789", {"kind": "date"}),
        (20200101, None, {"kind": "text"}),
        (10**17 + 1, 0, {"categories": [10**17 + 1], "missing": [0]}),
        (True, None, {"kind": "text"}),
    ],
)
def test_one_row_does_not_change_how_the_others_are_read(usual, stranger, schema):
    def first_row(values):
        declared = Schema.of({"a": schema})
        real = cells_of_table(pd.DataFrame({"a": values}), declared)
        kinds = public_kinds(real, declared, public_dtypes=False)
        (column,) = declare(real, declared, kinds, public_dtypes=False)
        rows = conform(real, [column])
        if column.schema.categories:
            return Categories(column="a", values=column.schema.categories).codes(rows)[0]
        return column, (texts_of(rows.a)[1] if column.kind == "text" else numbers_of(rows.a))[0]

    assert first_row([usual]) == first_row([usual, stranger])


def test_dates_declared_as_text_are_learned(fitted):
    table = pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2021-06-30"] * 500)})
    generator = fitted(table, method="independent", schema={"day": {"kind": "text"}})
    assert set(generator.sample(seed=0).day) == {"2020-01-01", "2021-06-30"}


@pytest.mark.parametrize("mistake", [{"stream": 0}, {"budget": 1.0}, {"budget": "person"}])
def test_a_wrong_stream_or_budget_is_refused_before_any_charge(mistake, people):
    budget = Budget(2, 1e-6, unit="person" if "budget" in mistake else None)
    options = {"budget": budget} | ({} if mistake.get("budget") == "person" else mistake)
    with pytest.raises(InputError):
        fit(people, epsilon=1, **options)
    assert not budget.entries()


def test_the_row_count_is_noisy_unless_declared(people, fitted):
    table = people[["ill"]][:1003]
    counts = [
        fitted(table, epsilon=0.3, seed=seed, public_dtypes=True).card.domain.rows
        for seed in range(10)
    ]
    assert 1003 not in counts
    assert 10 < np.std(counts) < 150
    assert len(fitted(table, public_rows=1003).sample()) == 1003


def test_a_budget_is_charged_first_and_refuses_before_any_read(people, costs):
    budget = Budget(1.5, 1e-6)
    generator = fit(people, epsilon=1, method="independent", budget=budget)
    assert generator.privacy.private
    assert budget.remaining.epsilon == pytest.approx(0.5, abs=1e-3)
    costs.clear()
    for epsilon in (1, math.inf):
        with pytest.raises(BudgetExceededError):
            fit(people, epsilon=epsilon, budget=budget)
    assert not costs


def test_aim_books_one_zcdp_event_beforehand(people, fitted):
    generator = fitted(people[["ill"]], epsilon=1, public_dtypes=True)
    assert generator.events == (ZCDP(rho=accounting.zcdp_for(epsilon=1, delta=1e-9)),)
    assert not generator.privacy.private  # its noise was seeded


def test_counts_refuse_to_overspend(people):
    counts = NoisyCounts(TableNoisySum(people), PrivacyFilter(rho=1.0))
    counts([((), 0.6)])
    for share in (0.5, 0.0, -1.0, math.nan):
        with pytest.raises(BudgetExceededError):
            counts([((), share)])


def test_lone_values_pass_the_threshold_no_more_often_than_delta():
    table = pd.DataFrame({"id": np.arange(40_000)})
    axis = Fingerprints(column="id", numeric=True)
    allowed = PrivacyFilter(rho=1e-4, threshold_delta=0.02)
    counts = TableCounts(table, allowed, SecretStream.from_seed(0))
    passed = len(frequent_values(counts, {axis: 1.0})[axis]) / len(table)
    assert 0.017 < passed < 0.022


def test_selection_has_the_odds_of_the_exponential_mechanism():
    table = pd.DataFrame({"a": [1] * 10, "b": [1] * 10})
    axes = tuple(Categories(column=name, values=(1,)) for name in table)
    exact = np.array([10.0, 0, 0])
    # Scores 2 and 0, and sensitivity 2 from the larger weight. Each pick is at epsilon 2.
    candidates = [Candidate((0,), exact + 1, 1.0), Candidate((1,), exact, 0.0, weight=2)]
    counts = TableCounts(table, PrivacyFilter(rho=750), SecretStream.from_seed(0))
    selector = ExponentialSelector(counts, axes)
    picks = [selector.choose(candidates, picks=1, share=1 / 1500) for _ in range(1500)]
    assert picks.count([(0,)]) / 1500 == pytest.approx(math.e / (1 + math.e), abs=0.035)


@pytest.mark.parametrize("cells", [["b", None, " a", "a", "b "], [None, None], [3, 1, None, 3]])
def test_a_categorical_column_has_the_texts_of_its_cells(cells):
    plain = pd.Series(cells, dtype=object)
    positions, texts = texts_of(plain.astype(pd.CategoricalDtype(["unused", *{*cells} - {None}])))
    assert (positions.tolist(), texts) == (texts_of(plain)[0].tolist(), texts_of(plain)[1])
