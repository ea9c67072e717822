import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fedsim.dp import Gaussian, SecretStream
from fedsim.dp.queries import (
    Bins,
    Categories,
    ClippedSum,
    CodedTable,
    Counts,
    Hashed,
    Measurement,
    Moments,
    Query,
    TableNoisySum,
)
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.dp.queries.query import Beside, Outer
from fedsim.dp.queries.rows import within_cap
from fedsim.dp.queries.sums import STEPS_PER_UNIT

WARD = Categories(column="ward", values=("a", 1, 0))
BY_WARD = Counts(axes=(WARD,))
QUERIES = [
    Counts(),
    Counts(where=(WARD,)),
    Counts(axes=(Bins(column="x", edges=(0, 1)), WARD, Hashed(column="ward", buckets=3))),
    ClippedSum(column="x", bounds=(-20, 5)),
    ClippedSum(column="x", bounds=(2, 3), centre=2.5, cells=BY_WARD),
    ClippedSum(column="x", bounds=(-1, 10), power=2, cells=Counts(where=(WARD,))),
    Moments(column="x", bounds=(0.1, 0.7)),
    Moments(column="x", bounds=(-3, 3), degree=2, cells=BY_WARD),
]
ROWS = st.tuples(
    st.floats() | st.floats(-3, 3),
    st.sampled_from(["a", " A", "b", 1, 1.0, True, 0.0, -0.0, None, [1]]),
)


def table_of(rows):
    x, ward = [row[0] for row in rows], np.fromiter((row[1] for row in rows), object)
    return pd.DataFrame({"x": np.array(x, float), "ward": pd.Series(ward, dtype=object)})


def answers(rows, **cap):
    coded = CodedTable(table_of(rows), **cap)
    return [query.steps(coded)[0] / STEPS_PER_UNIT for query in QUERIES]


@given(st.lists(ROWS, max_size=6), ROWS, ROWS)
def test_one_row_moves_each_answer_by_at_most_its_sensitivity(rest, one, other):
    everything = zip(
        QUERIES, answers(rest), answers([one, *rest]), answers([*rest, other]), strict=True
    )
    for query, without, with_one, with_other in everything:
        assert np.abs(with_one - without).sum() <= 1
        assert np.abs(with_one - with_other).sum() <= query.replacement_sensitivity.l1
        assert np.linalg.norm(with_one - with_other) <= query.replacement_sensitivity.l2


@pytest.mark.parametrize(("first", "others"), [(True, 1), (-0.0, 0.0), (1.0, True)])
def test_one_rows_spelling_does_not_move_the_others(first, others):
    rest = [(0, others)] * 5
    for without, with_first in zip(answers(rest), answers([(0, first), *rest]), strict=True):
        assert np.abs(with_first - without).sum() <= 1


@given(st.lists(ROWS, max_size=8), st.randoms())
def test_the_order_of_rows_changes_no_answer(rows, random):
    shuffled = random.sample(rows, len(rows))
    assert all((a == b).all() for a, b in zip(answers(rows), answers(shuffled), strict=True))


def test_a_person_with_500_rows_moves_an_answer_by_at_most_the_cap():
    rest, heavy = [(0.5, "a"), (2.0, 1)], [(1e9, "b"), (-1e9, "a")] * 250
    without = answers(rest, persons=np.array([0, 1]), rows_per_person=3)
    with_heavy = answers(heavy + rest, persons=np.array([2] * 500 + [0, 1]), rows_per_person=3)
    moves = [np.abs(a - b).sum() for a, b in zip(without, with_heavy, strict=True)]
    assert max(moves) == 3
    assert moves[1] == 3  # the cap applies after the filter, so it is not wasted on other rows


@given(st.lists(st.integers(0, 4), max_size=40), st.integers(1, 12))
def test_the_cap_keeps_as_many_as_it_may_whoever_else_is_there(persons, limit):
    persons = np.array(persons, np.int64)
    kept = within_cap(persons, limit)
    for person in set(persons):
        own = persons == person
        assert kept[own].sum() == min(own.sum(), limit)
        assert (kept[own] == within_cap(persons[own], limit)).all()


def test_each_party_gets_the_answer_of_its_own_rows():
    rows = [(0.3, "a"), (2.0, 1), (math.nan, "a"), (-7.0, None), (0.6, "a")]
    persons = np.array([0, 0, 1, 0, 0])
    together = CodedTable(table_of(rows), np.array([0, 0, 2, 2, 2]), 3, persons=persons)
    apart = [answers(rows[part], persons=persons[part]) for part in np.s_[:2, :0, 2:]]
    for place, query in enumerate(QUERIES):
        assert (query.steps(together) / STEPS_PER_UNIT == [each[place] for each in apart]).all()


def test_moments_hold_the_count_the_sum_and_the_sum_of_squares():
    table = pd.DataFrame({"x": [0, 1, 3, 99, math.nan]})
    query = Moments(column="x", bounds=(0, 4), degree=2)
    (answer,) = TableNoisySum(table)([Measurement(query=query, noise_multiplier=0)])
    first, middle, last = answer.values
    assert (first + middle + last, 4 * (middle / 2 + last), 16 * last) == (4, 8, 26)


def test_the_noise_is_what_the_event_books_and_shares_add_up_to_it():
    stream = SecretStream.from_seed(0)
    query = Counts(axes=(Hashed(column="x", buckets=40_000),))
    measurement = Measurement(query=query, noise_multiplier=3)
    (answer,) = TableNoisySum(pd.DataFrame({"x": []}), stream=stream)([measurement])
    assert measurement.event() == Gaussian(noise_multiplier=3)
    assert answer.values.std() == pytest.approx(answer.deviation, rel=0.015) == 3
    shares = add_noise(np.zeros((466, 2000), np.int64), deviation=3 / 466**0.5, stream=stream)
    assert shares.sum(axis=0).std() == pytest.approx(3, rel=0.045)


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_survives_json(query):
    assert type(query).model_validate_json(query.model_dump_json()) == query


@pytest.mark.parametrize(
    "words", ["yes no unknown", "m f x", "a b c d e f", "0 1 2 3 4 5", "low medium high"]
)
def test_the_usual_short_vocabularies_share_no_fold(words):
    from fedsim.data.encoding.fitting import FOLDS

    axis = Hashed(column="x", buckets=1024, hash="polynomial")
    cells = axis.codes(pd.DataFrame({"x": [*words.split(), None]}))
    assert len(set(cells % FOLDS)) == len(cells)


@pytest.mark.parametrize("form", ["{}", "{:06}", "branch {}", "филиал {} ltd"])
def test_the_polynomial_hash_spreads_codes_out(form):
    axis = Hashed(column="x", buckets=1024, hash="polynomial")
    counts = np.bincount([axis.bucket(form.format(n)) for n in range(20_480)], minlength=1024)
    assert counts.var() < 1.3 * 20  # a random function gives 20


def test_impossible_queries_are_refused():
    with pytest.raises(ValidationError, match="low < high"):
        ClippedSum(column="x", bounds=(1, 1))
    with pytest.raises(ValidationError, match="low < high"):
        Moments(column="x", bounds=(-1e308, 1e308))
    with pytest.raises(ValidationError, match="cells"):
        Moments(column="x", bounds=(0, 1), cells=Counts(axes=(Hashed(column="x", buckets=10**7),)))


def test_a_table_remembers_only_so_many_filters(monkeypatch):
    from fedsim.dp.queries import rows

    monkeypatch.setattr(rows, "_MOST_BYTES_REMEMBERED", 8000)
    table = rows.CodedTable(pd.DataFrame({"x": np.arange(100) % 50}))
    for value in [*range(50), 0]:
        assert len(table.selection((Categories(column="x", values=(value,)),))) == 2
    assert len(table._selections) <= 11 and len(table._codes) <= 41


class Products(Query):
    by_person: bool = False

    @property
    def shape(self):
        return 2, 2

    def per_row(self, rows, public):
        vectors = np.column_stack([rows.numbers("a"), rows.numbers("b")])
        return Outer([vectors] if self.by_person else [vectors, vectors[:, ::-1]], self.by_person)


@given(st.floats(), st.floats())
def test_a_rows_outer_products_are_cut_to_the_bound_whatever_they_hold(a, b):
    steps = Products().steps(CodedTable(pd.DataFrame({"a": [a], "b": [b]})))
    assert 0 <= steps[0, 0] + steps[0, 3] <= STEPS_PER_UNIT >= np.linalg.norm(steps)


class VectorsAndProducts(Query):
    @property
    def shape(self):
        return 3, 2

    def per_row(self, rows, public):
        a, b, c = map(rows.numbers, "abc")
        return Beside(np.column_stack([a, a]), [np.column_stack([b, c]), np.column_stack([b, b])])


@given(st.lists(st.floats() | st.floats(-1, 1), min_size=3, max_size=3))
def test_a_vector_and_the_products_beside_it_keep_within_one_bound(row):
    steps = VectorsAndProducts().steps(CodedTable(pd.DataFrame([row], columns=list("abc"))))
    assert sum(int(each) ** 2 for each in steps[0]) <= STEPS_PER_UNIT**2


@given(st.lists(st.floats() | st.floats(-1, 1), min_size=12, max_size=12))
def test_a_person_moves_vectors_and_the_products_beside_them_by_at_most_their_rows(cells):
    table = pd.DataFrame(np.reshape(cells, (4, 3)), columns=list("abc"))
    rows = CodedTable(table, persons=np.zeros(4, int), rows_per_person=2)
    steps = VectorsAndProducts().steps(rows)
    assert sum(int(each) ** 2 for each in steps[0]) <= (2 * STEPS_PER_UNIT) ** 2


def test_products_get_only_what_the_vector_beside_them_leaves():
    table = pd.DataFrame({"a": [0.25, 0.18**0.5, 5], "b": 0.0, "c": [0.5, 1, 1]})
    steps = VectorsAndProducts().steps(CodedTable(table, np.arange(3), 3)) / STEPS_PER_UNIT
    assert steps[:, 0] == pytest.approx([0.25, 0.18**0.5, 0.5**0.5])
    assert steps[:, -1] == pytest.approx([0.25, 0.8, 0], abs=1e-3)


def test_outer_products_add_up_by_party_and_by_person():
    table = pd.DataFrame({"a": [0.5, 0.25, 30, 0.5, 0.5], "b": [0, 0.5, 40, np.nan, 0]})
    owners, persons = np.array([1, 1, 0, 0, 0]), np.array([7, 7, 7, 8, 9])
    rows = CodedTable(table, owners, 2, persons=persons, rows_per_person=2)
    by_row, by_person = (Products(by_person=each).steps(rows) / STEPS_PER_UNIT for each in (0, 1))
    assert by_row[1] == pytest.approx([0.5625, 0.25, 0.25, 0.5625])
    expected = np.array([[0.61, 0.48, 0.48, 0.64], [0.5625, 0.375, 0.375, 0.25]]) / 2
    assert by_person == pytest.approx(expected, abs=1e-3)


def test_a_person_moves_their_summed_products_by_at_most_their_rows():
    table = pd.DataFrame({"a": [1e9] * 50, "b": 1e9})
    rows = CodedTable(table, persons=np.zeros(50, int), rows_per_person=3)
    assert 2.99 < np.linalg.norm(Products(by_person=True).steps(rows)) / STEPS_PER_UNIT <= 3
