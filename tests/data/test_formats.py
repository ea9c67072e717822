"""Archives, JSON, statistics packages' files, and the types of pandas and Arrow."""

import datetime as dt
import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from fedsim.data.reading import Hints, read_raw, read_table
from fedsim.dp.cells import DATE, MISSING, NUMBER, TEXT, RawTable
from fedsim.dp.schema import Column, Schema
from fedsim.errors import InputError

TABLE = pd.DataFrame({"age": [61, 47, 30], "lab": [1.234, np.nan, 2.5], "ward": ["Süd", "B", "B"]})
DAY = pd.Timestamp("2024-03-01")


def assert_is_the_table(path, **hints):
    pd.testing.assert_frame_equal(read_table(path, **hints).astype({"ward": "str"}), TABLE)


@pytest.mark.parametrize("suffix", ["zip", "xz", "bz2", "gz"])
def test_a_compressed_table_is_read(suffix, tmp_path):
    TABLE.to_csv(tmp_path / f"t.csv.{suffix}", index=False)
    assert_is_the_table(tmp_path / f"t.csv.{suffix}")
    cut = tmp_path / f"cut.csv.{suffix}"
    cut.write_bytes((tmp_path / f"t.csv.{suffix}").read_bytes()[:-12])
    with pytest.raises(InputError, match=r"Cannot read .*cut"):
        read_table(cut)


def test_zstandard_is_read(tmp_path):
    with pa.output_stream(tmp_path / "t.csv.zst") as stream:
        stream.write(TABLE.to_csv(index=False).encode())
    assert_is_the_table(tmp_path / "t.csv.zst")


@pytest.mark.parametrize("form", [{}, {"lines": True}, {"indent": 2}])
def test_json_records_are_read(form, tmp_path):
    TABLE.to_json(tmp_path / "t.json", orient="records", **form)
    assert_is_the_table(tmp_path / "t.json")
    assert_is_the_table(tmp_path / "t.json", decimal=",")


def test_one_json_row_cannot_add_a_column(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"a": 1, "hiv": true}\n{"a": 2}\n')
    with pytest.raises(InputError, match=r"row 2: its JSON keys differ.*--names"):
        read_table(tmp_path / "t.jsonl")
    assert read_table(tmp_path / "t.jsonl", names=["a"]).to_dict("list") == {"a": [1, 2]}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"% iris\n@RELATION iris\n@ATTRIBUTE a NUMERIC\n@DATA\n1\n", "ARFF"),
        (TABLE.to_json().encode(), "JSON"),
        (b"<html><table></table></html>", "HTML"),
        (b"SQLite format 3\0", "SQLite"),
    ],
)
def test_another_format_is_refused_by_name(content, name, tmp_path):
    (tmp_path / "t.dat").write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_table(tmp_path / "t.dat")


@pytest.mark.parametrize("writer", ["write_dta", "write_sav", "write_xport", "write_sas7bdat"])
def test_a_statistics_package_s_file_keeps_numbers_dates_and_text(writer, tmp_path):
    if not hasattr(pyreadstat, writer):
        pytest.skip("this pyreadstat cannot write the format")
    dated = TABLE.assign(seen=[DAY, pd.NaT, DAY], never=pd.to_datetime([None] * 3).as_unit("us"))
    getattr(pyreadstat, writer)(dated, tmp_path / "t.bin")
    assert_is_the_table(tmp_path / "t.bin", skip=["seen", "never"])
    raw = read_raw({"t": tmp_path / "t.bin"}, Hints()).raw
    assert list(map(raw.declared_kind, raw.names)) == ["number", "number", None, "date", "date"]
    assert raw.column("seen", "date").tolist() == [DAY, pd.NaT, DAY]
    (tmp_path / "cut.bin").write_bytes((tmp_path / "t.bin").read_bytes()[:100])
    with pytest.raises(InputError, match=r"not a readable (Stata|SPSS|SAS)"):
        read_table(tmp_path / "cut.bin")


@pytest.mark.parametrize("package", ["Stata", "SPSS"])
def test_value_labels_are_text_and_missing_codes_are_blank(package, tmp_path):
    path, labels = tmp_path / "t.bin", {"variable_value_labels": {"arm": {1: "drug", 2: "placebo"}}}
    if package == "Stata":
        frame = pd.DataFrame({"arm": [1, 2, 3], "age": [61, "a", 30]})
        pyreadstat.write_dta(frame, path, missing_user_values={"age": ["a"]}, **labels)
    else:
        frame = pd.DataFrame({"arm": [1, 2, 3], "age": [61, 999, 30]})
        pyreadstat.write_sav(frame, path, missing_ranges={"age": [999]}, **labels)
    table = read_table(path)
    assert table.arm.tolist() == ["drug", "placebo", "3"]
    assert table.age.isna().tolist() == [False, True, False]
    assert read_table(path, columns={"arm": Column(bounds=(1, 3))}).arm.tolist() == [1, 2, 3]


@pytest.mark.parametrize("version", [114, 118])
@pytest.mark.parametrize("unit", ["td", "tc", "tm"])
def test_stata_s_dates_and_single_precision_are_read_as_shown(unit, version, tmp_path):
    frame = pd.DataFrame({"seen": [DAY, pd.NaT], "lab": np.float32([0.1, 7.3])})
    frame.to_stata(
        tmp_path / "t.dta", write_index=False, convert_dates={"seen": unit}, version=version
    )
    assert read_table(tmp_path / "t.dta").to_dict("list") == {
        "seen": [DAY, pd.NaT],
        "lab": [0.1, 7.3],
    }


def test_parquet_keeps_long_keys_and_far_dates(tmp_path):
    ends = np.array(["2020-01-01", "9999-12-31", "NaT"], "datetime64[us]")
    stored = pa.table({"id": [2**60 + 1, 2**60 + 2, None], "until": ends})
    pq.write_table(
        stored, tmp_path / "t.pq", use_deprecated_int96_timestamps=True, store_schema=False
    )
    table = read_table(tmp_path / "t.pq")
    assert table.id[:2].tolist() == [2**60 + 1, 2**60 + 2]
    assert table.until[1].year == 9999
    keys = read_table(tmp_path / "t.pq", verbatim=["id"]).id
    assert keys[:2].tolist() == [str(2**60 + 1), str(2**60 + 2)]
    pq.write_table(pa.table({"a": [1], "a ": [2]}), tmp_path / "t.pq")
    with pytest.raises(InputError, match="two columns named 'a'"):
        read_table(tmp_path / "t.pq")


def arrow(value, stored):
    return pd.Series([value, None], dtype=pd.ArrowDtype(stored))


TYPES = {
    "nullable integers": (pd.Series([3, None], dtype="Int8"), 3),
    "nullable tenths": (pd.Series([0.1, None], dtype="Float32"), 0.1),
    "single tenths": (pd.Series([36.6, None], dtype="float32"), 36.6),
    "arrow tenths": (arrow(0.7, pa.float32()), 0.7),
    "arrow integers": (arrow(3, pa.uint16()), 3),
    "decimals": (pd.Series([Decimal("1.234"), None]), 1.234),
    "arrow decimals": (arrow(Decimal("1.230"), pa.decimal128(6, 3)), 1.23),
    "numbers as categories": (pd.Series([1.234, None], dtype="category"), 1.234),
    "durations": (pd.Series([pd.Timedelta(hours=36), None]), 1.5),
    "arrow durations": (arrow(dt.timedelta(hours=36), pa.duration("s")), 1.5),
    "duration objects": (pd.Series([dt.timedelta(hours=36), None], dtype=object), 1.5),
    "periods": (pd.Series(["2024-03", None], dtype="period[M]"), DAY),
    "date objects": (pd.Series([DAY.date(), None]), DAY),
    "arrow dates": (arrow(DAY.date(), pa.date32()), DAY),
    "a zone": (pd.Series([pd.Timestamp("2024-03-01 09:00", tz="Asia/Tokyo"), None]), DAY),
    "zones as objects": (
        pd.Series([pd.Timestamp("2024-03-01 01:00+01:00"), None], dtype=object),
        DAY,
    ),
    "nullable truths": (pd.Series([True, None], dtype="boolean"), "True"),
    "arrow truths": (arrow(True, pa.bool_()), "True"),
    "arrow text": (arrow("NA ward", pa.large_string()), "NA ward"),
    "arrow categories": (arrow("a", pa.dictionary(pa.int8(), pa.string())), "a"),
    "bytes": (pd.Series([b"ward", None]), "ward"),
}


@pytest.mark.parametrize("name", TYPES)
def test_every_type_keeps_its_kind_and_value(name, tmp_path):
    column, value = TYPES[name]
    frame = pd.DataFrame({"a": column})
    frame.to_parquet(tmp_path / "t.parquet")
    raw = RawTable.of(frame)
    tables = (
        raw.typed(raw.exact_kinds()),
        read_table(frame, decimal=","),
        read_table(tmp_path / "t.parquet"),
    )
    for table in tables:
        assert table.a[0] == value
        assert pd.isna(table.a[1])


def test_only_declarations_and_chosen_types_settle_a_kind():
    frame = pd.DataFrame(
        {"i": [1], "f": [0.5], "b": [True], "t": [DAY], "s": ["a"], "c": [1], "d": [1]}
    )
    schema = Schema.of({"c": {"bounds": (0, 1)}, "d": {"categories": ["a"]}})
    raw = RawTable.of(frame.assign(n=pd.array([1], "Int32")), schema)
    assert list(map(raw.declared_kind, raw.names)) == [None] * 5 + ["number", "text", "number"]


@pytest.mark.parametrize("value", [7, 1.234, 1e-7, 1e22, DAY, DAY + pd.Timedelta(hours=5), True])
@pytest.mark.parametrize("kind", ["number", "date", "text"])
def test_a_word_in_a_frame_s_column_leaves_the_other_cells_alone(value, kind):
    alone, beside = (RawTable.of(pd.DataFrame({"a": [value, other]})) for other in (value, "a"))
    assert str(alone.column("a", kind)[0]) == str(beside.column("a", kind)[0])
    assert alone.cell_kinds("a")[0] == beside.cell_kinds("a")[0]


def test_each_cell_has_its_own_kind():
    frame = pd.DataFrame({"a": ["1.5", "2024-01-31", "high", "NA", "", "-99"]})
    raw = RawTable.of(frame, Schema.of({"a": {"missing": [-99]}}))
    assert raw.cell_kinds("a").tolist() == [NUMBER, DATE, TEXT, MISSING, MISSING, MISSING]
    assert raw.column("a", "number").notna().tolist() == [True] + [False] * 5
    assert raw.column("a", "text").notna().tolist() == [True] * 4 + [False] * 2


def test_time_grows_in_proportion_to_the_columns(tmp_path):
    def seconds(width):
        rows = np.random.default_rng(0).integers(0, 99, (30, width))
        pd.DataFrame(rows).add_prefix("gene").to_csv(tmp_path / "t.csv", index=False)
        start = time.process_time()
        raw = read_raw(
            {"t": tmp_path / "t.csv"}, Hints(only=[f"GENE{n}" for n in range(width)])
        ).raw
        assert len(raw.exact_kinds()) == width
        return time.process_time() - start

    assert seconds(4000) < 25 * seconds(400)
