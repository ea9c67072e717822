"""One row must not change how the others are read."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.dealing import split_pool
from fedsim.data.loading import load_population
from fedsim.data.reading import Hints, read_raw, read_table
from fedsim.data.settings import DataSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.tables import site_pool
from fedsim.dp.cells.conventions import Votes
from fedsim.dp.schema import Column
from fedsim.errors import InputError


def load_site(data, path, *, name, layout, seed):
    pool = site_pool(path, data, name=name, layout=layout)
    return split_pool(pool, Shuffle(seed=seed)).population(layout)


def save(path, cells, *, sep=","):
    pd.DataFrame({"value": cells, "n": 1}).to_csv(path, sep=sep, index=False)
    return path


@pytest.mark.parametrize("odd", [1, 400])
def test_a_declared_convention_wins_over_any_evidence(odd, tmp_path):
    def read(cell, other, **hints):
        return read_table(save(tmp_path / "t.csv", [other] * odd + [cell] * 9), **hints).value

    assert read("3.991", "1,5", decimal=".").tolist() == [1.5] * odd + [3.991] * 9
    assert read("3,991", "1.5", decimal=",").tolist() == [1.5] * odd + [3.991] * 9
    dates = read("01.04.2019", "01.13.2020", day_first=True)
    assert dates.dt.month.tolist() == [1] * odd + [4] * 9


@pytest.mark.parametrize(
    ("cell", "odd", "value", "key"),
    [
        ("3.991", "1,5", 3.991, "data.decimal"),
        ("01.04.2019", "01.13.2020", pd.Timestamp("2019-04-01"), "data.day_first"),
    ],
)
def test_a_slip_leaves_the_usual_convention_or_stops_the_reading(cell, odd, value, key, tmp_path):
    table = read_table(save(tmp_path / "t.csv", [odd] + [cell] * 299))
    assert (table.value[1:] == value).all()
    with pytest.raises(InputError, match=key):
        read_table(save(tmp_path / "t.csv", [odd] * 5 + [cell] * 299))


@pytest.mark.parametrize("presumed", [True, False])
def test_no_replaced_vote_turns_one_answer_into_the_other(presumed):
    for lead, open_ in product(range(-20, 20), range(250)):
        # The replaced row votes for, against, for both or not at all.
        answers = {
            Votes(lead + vote, open_ + both).keep_usual(presumed=presumed)
            for vote, both in ((1, 0), (-1, 0), (0, 1), (0, 0))
        }
        assert not {True, False} <= answers


NUMBERS = ["3.991", "3,991", "1.5", "1,5", "7"]
DATES = ["01.04.2019", "01/04/2019", "13.01.2020", "01.13.2020", "13/01/2020", "01/13/2020"]


@given(data=st.data(), cells=st.sampled_from([NUMBERS, DATES]), sep=st.sampled_from(",;\t"))
def test_any_first_row_leaves_the_others_as_they_are(data, cells, sep, tmp_path_factory):
    others = data.draw(st.lists(st.sampled_from(cells), min_size=1, max_size=5))
    path, readings = tmp_path_factory.mktemp("neighbours") / "t.csv", set()
    for cell in data.draw(st.permutations(cells))[:3]:
        try:
            readings.add(tuple(read_table(save(path, [cell, *others], sep=sep)).value[1:]))
        except InputError as error:
            assert "(data.d" in str(error)
    assert len(readings) <= 1


def test_a_row_of_many_cells_has_one_vote(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("a,b,c,d,e,f\n1," + ",".join(['"1,5"'] * 5) + "\n" + "3.991,1,1,1,1,1\n" * 150)
    assert (read_table(path).a[1:] == 3.991).all()


def test_a_time_zone_applies_to_its_own_cell(tmp_path):
    cells = ["2020-01-01T00:00+09:00", "2020-01-01T12:00"]
    assert read_table(save(tmp_path / "t.csv", cells)).value.dt.hour.tolist() == [15, 12]


@pytest.mark.parametrize(("most", "one"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_row_in_another_encoding_stops_the_reading(most, one, tmp_path):
    path = tmp_path / "t.csv"
    others = ("n,ward\n" + "1,Zürich\n" * 299).encode(most)
    path.write_bytes(others + "2,Genève\n".encode(most))
    assert read_table(path).ward.tolist() == ["Zürich"] * 299 + ["Genève"]
    path.write_bytes(others + "2,Genève\n".encode(one))
    with pytest.raises(InputError, match=r"UTF-8 in some places.*--encoding"):
        read_table(path)
    with pytest.raises(InputError, match="cannot be read as utf-8"):
        read_table(path, encoding="utf-8")


@pytest.mark.parametrize("last", ["00.20", "V1"])
def test_codes_keep_their_spelling_whatever_the_other_cells_are(last, tmp_path):
    path = save(tmp_path / "north.csv", ["00.10"] * 5 + [last])
    raw = read_raw({"north": path}, Hints()).raw
    assert raw.column("value", "text").tolist() == ["00.10"] * 5 + [last]
    declared = {"value": Column(categories=("00.10", "V1"))}
    assert read_table(path, columns=declared).value[0] == "00.10"


@pytest.mark.parametrize("most_cells", [0, 100])
@pytest.mark.parametrize("cell", ["", "inf", "-inf", "1e39"])
def test_an_array_layout_refuses_what_is_not_finite(cell, most_cells, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.data.pool.MOST_CELLS_IN_DOUBLE_PRECISION", most_cells)
    arrays = np.zeros((20, 2)), np.arange(20) % 2
    layout = load_population(DataSettings(), None, seed=0, supplied=arrays).layout
    (tmp_path / "own.csv").write_text(f"x1,x2,y\n1,2,0\n{cell},2,1\n")
    with pytest.raises(InputError, match="missing or infinite"):
        load_site(DataSettings(), tmp_path / "own.csv", name="own", layout=layout, seed=0)
