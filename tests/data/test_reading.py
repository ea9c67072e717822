import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.reading import Hints, body, find_column, read_raw, read_table
from fedsim.data.writing import write_table
from fedsim.dp.schema import Column
from fedsim.errors import InputError

ROWS = 30
TABLE = pd.DataFrame(
    {
        "age": np.arange(ROWS) + 40,
        "cost": [np.nan, *(np.arange(1, ROWS) * 431.25 - 2000)],
        "ward": ["Zürich Süd", "Genève, côté lac", None] * 10,
        "seen": pd.date_range("2024-01-05", periods=ROWS, freq="9D").astype("datetime64[us]"),
        "ill": ["yes", "no"] * 15,
    }
)
CSV = TABLE.to_csv(index=False)
HEADER, *LINES = CSV.splitlines(keepends=True)
BODY = "".join(LINES)


def text(**options):
    return TABLE.to_csv(**{"index": False, **options})


def costs(spell, **options):
    spelt = TABLE.assign(cost=TABLE.cost.map(spell, na_action="ignore"))
    return spelt.to_csv(index=False, **options)


def swap_marks(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "plain": CSV,
    "semicolons": text(sep=";"),
    "tabs": text(sep="\t"),
    "pipes": text(sep="|"),
    "spaces": text(sep=" ", na_rep="#N/A"),
    "windows line ends": text(lineterminator="\r\n"),
    "old mac line ends": text(lineterminator="\r"),
    "byte order mark": CSV.encode("utf-8-sig"),
    "utf-16": text(sep="\t").encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "space after the comma": text(sep="|", quoting=csv.QUOTE_NONNUMERIC).replace("|", ", "),
    "decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "thousands commas": costs(lambda cost: f"{cost:,.2f}"),
    "thousands points": costs(swap_marks, sep=";"),
    "thousands spaces": costs(lambda cost: swap_marks(cost).replace(".", "\u202f"), sep=";"),
    "currency": costs(lambda cost: f"${cost:,.2f}" if cost > 0 else f"(${-cost:,.2f})"),
    "percent": costs(lambda cost: f"{cost * 100:.0f}%"),
    "unicode minus": costs(lambda cost: str(cost).replace("-", "\u2212")),
    "question marks": costs(str).replace("40,,", "40,?,"),
    "spreadsheet errors": text(na_rep="#N/A"),
    "day first": text(date_format="%d/%m/%Y"),
    "month first": text(date_format="%m/%d/%y"),
    "dotted dates": text(date_format="%d.%m.%Y %H:%M"),
    "month names": text(date_format="%d %b %Y"),
    "long dates": text(date_format="%B %d, %Y"),
    "utc times": text(date_format="%Y-%m-%dT%H:%M:%SZ"),
    "title": "Admissions, 2024\n\n" + CSV,
    "padded title": "Admissions,,,,\n,,,,\n" + CSV,
    "comments": "# exported, by, the, ward, system\n" + CSV + "# end\n",
    "header as a comment": "# made by NumPy\n# " + CSV,
    "separator line": "sep=;\n" + text(sep=";"),
    "blank lines": HEADER + "\n".join(LINES) + "\n  \n",
    "empty rows": CSV + ",,,,\n" * 3,
    "repeated header": HEADER + "".join(LINES[:9]) + HEADER + "".join(LINES[9:]),
    "joined files": "\ufeff" + HEADER + "".join(LINES[:9]) + "\ufeff" + HEADER + "".join(LINES[9:]),
    "footer": CSV + "\nSource: the ward\n",
    "padded footer": CSV + "Source: the ward,,,,\n",
    "trailing separator": CSV.replace("\n", ",\n"),
    "trailing separator in rows only": HEADER + BODY.replace("\n", ",\n"),
    "row numbers": text(index=True),
    "row numbers as R writes them": text(index=True, index_label=False),
    "the same with spaces": text(index=True, index_label=False, sep=" ", na_rep="#N/A"),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def read_tables(sources, hints):
    raw = read_raw(sources, hints).raw
    return read_table(raw.typed(raw.exact_kinds()))


def assert_is_the_table(found):
    pd.testing.assert_frame_equal(found.astype({"ward": "str", "ill": "str"}), TABLE)


@pytest.mark.parametrize("form", SAVED)
def test_each_saved_form_gives_the_same_table(form, saved):
    assert_is_the_table(read_table(saved(SAVED[form])))


def test_binary_forms_give_the_same_table_whatever_their_extension(saved, tmp_path):
    assert_is_the_table(read_table(saved(TABLE.to_parquet(), "table.dat")))
    assert_is_the_table(read_table(saved(gzip.compress(CSV.encode()), "table.csv.gz")))
    assert_is_the_table(read_table(TABLE))
    assert_is_the_table(read_table(TABLE.astype(object)))
    assert_is_the_table(read_table(TABLE.convert_dtypes()))
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["this study"]}).to_excel(book, sheet_name="Cover", index=False)
        TABLE.to_excel(book, sheet_name="Rows", index=False, startrow=2, startcol=1)
    assert_is_the_table(read_table((tmp_path / "book.xlsx").rename(tmp_path / "book.xls")))
    with pytest.raises(InputError, match=r"no sheet 'Row'. Did you mean 'Rows'"):
        read_table(tmp_path / "book.xls", sheet="Row")


@pytest.mark.parametrize("word", ["Łódź", "東京病院", "👩‍🔬 ✅ №5 µm", "ÀÉÎ¿¡«»", "São Paulo"])
def test_utf_8_is_never_taken_for_another_encoding(word, saved):
    for rows in (2, 300):
        assert read_table(saved("n,name\n" + f"1,{word}\n" * rows)).name[0] == word


def test_another_code_page_can_be_named(saved):
    path = saved("n,name\n1,Москва\n".encode("cp1251"))
    with pytest.raises(InputError, match=r"--encoding \(data.encoding\)"):
        read_table(path)
    assert read_table(path, encoding="cp1251").name[0] == "Москва"
    with pytest.raises(InputError, match="cannot be read as utf-8"):
        read_table(path, encoding="utf-8")


def test_a_file_without_a_header_keeps_its_first_row(saved):
    assert_is_the_table(read_table(saved(BODY), names=list(TABLE)))
    assert_is_the_table(read_table(saved(CSV), names=list(TABLE)))
    assert read_table(saved(BODY), header=False).shape == TABLE.shape
    assert read_table(saved(BODY), expected=["column_5"]).shape == TABLE.shape
    assert_is_the_table(read_table(saved("a,b,c,d,e\n" + BODY), names=list(TABLE), header=True))
    for content in (
        BODY,
        "y,n\nn,y\ny,y\nn,n\n" * 3,
        "Ann,F\nBo,M\nCy,F\n",
        ">89,1\n" + "5,2\n" * 9,
        ">89,yes\n" + "5,yes\n6,no\n" * 9,
    ):
        with pytest.raises(InputError, match=r"line 1, may be a row .* --no-header .* --names"):
            read_table(saved(content), expected=["y"])
    with pytest.raises(InputError, match=r"has 2 columns, but .* has 5"):
        read_table(saved(BODY), names=["a", "b"])


@pytest.mark.parametrize("line", ["1,2,3\n", "1,2,3,4,5,6\n", "stray words\n"])
def test_a_ragged_row_is_named_by_its_line(line, saved):
    content = "Title\n\n" + HEADER + '7,1,"two\nlines",,no\n\n' + line + BODY
    with pytest.raises(InputError, match=r"table.csv, line 7: \d values?, where the table has 5"):
        read_table(saved(content))


@pytest.mark.parametrize(
    "content",
    [TABLE.rename("P{}".format).to_csv(index_label=False), text(index=True, index_label="age")],
    ids=["row names as R writes them", "a name twice"],
)
def test_a_header_without_a_name_for_each_column_must_be_replaced(content, saved):
    with pytest.raises(InputError, match="--header and --names"):
        read_table(saved(content))
    assert_is_the_table(read_table(saved(content), header=True, names=["n", *TABLE], skip=["n"]))


def test_a_header_with_too_few_names_is_refused(saved):
    with pytest.raises(InputError, match="column 3 holds values, but has no name"):
        read_table(saved("a,y\n1,2,3\n1,5,6\n"))


def test_one_value_after_the_last_separator_does_not_shift_the_names(saved):
    rows = [f"{number},{number % 3},\n" for number in range(9)]
    assert read_table(saved("id,n\n" + "".join(rows))).id.tolist() == list(range(9))
    with pytest.raises(InputError, match="column 3 holds values, but has no name"):
        read_table(saved("id,n\n" + "".join(rows) + "9,1,x\n"))


WORDS = "sex,ward,ill\n" + "F,A,yes\nM,B,no\nF,B,no\n" * 10


@pytest.mark.parametrize(
    ("title", "content"),
    [
        ("Admissions,North,wing,2024,final\n", CSV),
        ("Admissions, by age, cost, ward, and day\n\n", CSV),
        ("Patient,Stay,Outcome\n", WORDS),
    ],
    ids=["with a year", "prose", "above words"],
)
def test_a_title_as_wide_as_the_table_yields_to_expected_names_or_stops(title, content, saved):
    clean, path = read_table(saved(content)), saved(title + content)
    pd.testing.assert_frame_equal(read_table(path, expected=["ill"]), clean)
    with pytest.raises(InputError, match="a title, remove it, or pass --header, --names and a --s"):
        read_table(path)
    mended = read_table(path, header=True, names=list(clean), skip_rows=1)
    pd.testing.assert_frame_equal(mended, clean)


@pytest.mark.parametrize(
    "content",
    [
        LINES[1] + HEADER + BODY,
        "F,A,yes\nX,Y,ill\n" + "F,A,no\n" * 9,
        "X,Y,Z\nF,W,ill\n" + "F,A,no\n" * 9,
    ],
    ids=["a row above the header", "a row above the name", "the name in a row"],
)
def test_an_expected_name_makes_no_row_a_title_or_a_header(content, saved):
    with pytest.raises(InputError, match=r"no column 'ill'|may be a row"):
        find_column("ill", list(read_table(saved(content), expected=["ill"])), context="It")


@pytest.mark.parametrize("line", ["(F/M),,", "(F/M),[code],", "---,---,---", "code,code,", "-----"])
def test_units_or_a_rule_above_words_stop_the_reading(line, saved):
    path = saved(WORDS.replace("\n", f"\n{line}\n", 1))
    with pytest.raises(InputError, match=r"--skip-rows.*data.skip_rows"):
        read_table(path)
    assert read_table(path, skip_rows=1).sex.tolist() == ["F", "M", "F"] * 10


@pytest.mark.parametrize("line", ["(unknown),A,no", "X,,", "X,Y,no"])
def test_a_first_row_of_rare_words_is_a_row(line, saved):
    assert len(read_table(saved(WORDS.replace("\n", f"\n{line}\n", 1)))) == 31


def test_a_cut_off_file_is_refused(saved):
    with pytest.raises(InputError, match=f"line {ROWS + 2}: 2 values"):
        read_table(saved(CSV + "70,12"))


def test_an_open_quote_does_not_swallow_the_rows_below(saved):
    with pytest.raises(InputError, match="line 3: a quoted value is not closed"):
        read_table(saved('a,b\n1,x\n2,"y\n3,z\n4,z\n'))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (HEADER, "has no rows"),
        (b"PAR1 broken", "not a readable Parquet"),
        (b"PK\x03\x04 broken", "not a zip file"),
        (np.random.default_rng(0).bytes(3000), "not a table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_useless_file_is_named(content, message, saved):
    with pytest.raises(InputError, match=f"table.csv.* {message}"):
        read_table(saved(content))


def test_a_missing_file_names_its_near_match(saved):
    with pytest.raises(InputError, match=r"Did you mean 'table.csv'"):
        read_table(saved(CSV).with_name("tabel.csv"))


def test_ambiguous_values_are_not_guessed(saved):
    dates = saved("day,n\n01/01/2024,1\n01/02/2024,2\n")
    with pytest.raises(InputError, match=r"'01/02/2024' in row 2 .*data.day_first"):
        read_table(dates)
    assert read_table(dates, day_first=True).day[1].month == 2
    assert read_table(dates, day_first=False).day[1].month == 1
    for mark, other in (",.", ".,"):
        numbers = saved(f"cost;n\n1{mark}234;1\n12;2\n")
        with pytest.raises(InputError, match=r"in row 1 .*data.decimal"):
            read_table(numbers)
        assert read_table(numbers, decimal=mark).cost[0] == 1.234
        assert read_table(numbers, decimal=other).cost[0] == 1234


def test_a_stray_word_does_not_turn_numbers_into_text_and_is_reported(saved):
    table = read_table(saved("dose,n\n" + "5,1\n" * 20 + "<0.5,1\n"))
    assert table.dose.isna().tolist() == [False] * 20 + [True]
    assert "'<0.5' in row 21" in table.attrs["notes"][0]


def test_text_that_turns_up_late_keeps_the_spelling_of_earlier_cells(saved, monkeypatch):
    monkeypatch.setattr(body, "CELLS_A_BATCH", 0)
    table = read_table(saved("code,n\n" + "007,1\n" * 1200 + "V57,2\n" * 1200))
    assert table.code.value_counts().to_dict() == {"007": 1200, "V57": 1200}
    assert table.n.sum() == 3600


def test_declarations_decide_kinds_and_missing_values(saved):
    columns = {
        "zip": Column(kind="text"),
        "chol": Column(missing=(0, "lost")),
        "region": Column(categories=("NA", "EU")),
    }
    table = read_table(saved("zip,chol,region\n01234,0,NA\n9,lost,EU\n9,5,\n"), columns=columns)
    assert table.zip[0] == "01234"
    assert table.chol.isna().tolist() == [True, True, False]
    assert table.region.isna().tolist() == [False, False, True]
    with pytest.raises(InputError, match="'ward' should hold numbers"):
        read_table(saved(CSV), columns={"ward": Column(bounds=(0, 1))})


def test_files_may_differ_in_form_and_in_the_order_and_spelling_of_columns(saved):
    south = TABLE[12:].iloc[:, ::-1].rename(columns=str.upper)
    sources = {
        "north": saved(TABLE[:12].to_csv(index=False), "north.csv"),
        "south": saved(south.to_csv(index=False, sep=";", decimal=","), "south.csv"),
    }
    assert_is_the_table(read_tables(sources, Hints()))
    sources["west"] = saved(
        TABLE.rename(columns={"ward": "wards"}).assign(cost=7).to_csv(index=False), "west.csv"
    )
    with pytest.raises(InputError, match=r"west.csv has no column 'ward'. Did you mean 'wards'"):
        read_tables(sources, Hints())


def test_a_column_that_one_site_never_fills_takes_its_kind_from_the_others():
    blank = TABLE.assign(ward=np.nan, seen=np.nan, cost=None)
    table = read_tables({"blank": blank, "full": TABLE}, Hints())
    assert_is_the_table(table[ROWS:].reset_index(drop=True))


def test_written_formulas_stay_text_and_read_back(tmp_path):
    cells = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "a\r=1", "plain"]
    frame = pd.DataFrame({"=name": cells, "kind": pd.Categorical(cells), "n": np.arange(6) - 3})
    write_table(frame, tmp_path / "out.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_bytes().decode(), newline="")))
    assert rows[1] == ["'=1+1", "'=1+1", "-3"]
    assert len(rows) == 7
    assert not any(cell[0] in "=+-@" for row in rows for cell in row[:2])
    assert read_table(tmp_path / "out.csv").to_dict("list") == frame.to_dict("list")
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz"])
def test_written_text_is_what_pandas_writes(tmp_path, name):
    rng, separator = np.random.default_rng(0), "\t" if name == "out.tsv" else ","
    edges = [0.0, -0.0, 1, -3, 1e-4, 9.9e-5, 1e10, 1e10 - 1, 1e16, np.inf, -np.inf, np.nan]
    floats = np.r_[edges, rng.normal(size=588) * 10.0 ** rng.integers(-20, 20, 588)]
    texts = np.resize(["a,b", 'a"b', "a\tb", "a\nb", "a\rb", " a ", "é", "", None, "-1.5e3"], 600)
    days = pd.Series(pd.date_range("2020", periods=600)).mask(floats > 1)
    frame = pd.DataFrame(
        {"a,b": floats, "single": floats.astype(np.float32), "whole": np.arange(600) - 9}
        | {"nullable": pd.array([1, None] * 300), "flag": floats > 0, 7: texts, "day": days}
        | {"coded": pd.Categorical(texts), "time": days + pd.Timedelta("90s")}
        | {"zoned": days.dt.tz_localize("UTC"), "span": days - days[0]}
    )
    for table in (frame, frame[["a,b"]], frame[[7]], frame[:0]):
        write_table([table[:200], table[200:]], tmp_path / name)
        written = (tmp_path / name).read_bytes()
        expected = table.to_csv(index=False, sep=separator, lineterminator="\r\n").encode()
        assert (gzip.decompress(written) if name.endswith("gz") else written) == expected


def test_a_formula_after_any_white_space_is_guarded(tmp_path):
    spaces = [each for each in map(chr, range(0x3001)) if each.isspace()]
    cells = [*(f"{each}=1" for each in spaces), "-1\n", "-1-1", "\t1"]
    write_table(pd.DataFrame({"a": cells}), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        assert [*csv.reader(file)][1:] == [[f"'{each}"] for each in cells]


@given(
    numbers=st.lists(st.floats(allow_nan=False), min_size=1, max_size=8),
    suffix=st.sampled_from([".csv", ".tsv", ".parquet"]),
)
def test_written_numbers_read_back_exactly(numbers, suffix, tmp_path_factory):
    path = tmp_path_factory.mktemp("written") / f"table{suffix}"
    write_table(pd.DataFrame({"value": numbers, "name": "row"}), path)
    assert read_table(path).value.tolist() == numbers


@given(st.text('ab1209.,;"\t\r\n -/#?%', max_size=60))
def test_any_text_gives_a_table_or_a_clear_error(tmp_path_factory, content):
    path = tmp_path_factory.mktemp("fuzzed") / "table.csv"
    path.write_bytes(content.encode())
    try:
        assert len(read_table(path)) > 0
    except InputError as error:
        assert "table.csv" in str(error)


def test_published_files_load_as_they_are(real_data):
    shapes = {
        "adult/adult.data": (32561, 15),
        "adult/adult.test": (16281, 15),
        "bank-marketing/bank-full.csv": (45211, 17),
        "heart-disease/processed.hungarian.data": (294, 14),
        "heart-disease/processed.switzerland.data": (123, 14),
        "heart-disease/processed.va.data": (200, 14),
        "stroke-trial/IST.csv": (19435, 112),
    }
    present = {name: shape for name, shape in shapes.items() if (real_data / name).exists()}
    tables = {
        name: read_table(real_data / name, header=None if ".csv" in name else False)
        for name in present
    }
    assert {name: table.shape for name, table in tables.items()} == present


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (HEADER + "years,EUR,,,\n" + BODY, {"skip_rows": 1}),
        (HEADER + "(years),[EUR],,,\n" + BODY, {"skip_rows": 1}),
        (HEADER + "---,---,---,---,---\n" + BODY, {"skip_rows": 1}),
        (HEADER + "-,-,,,\n" + BODY, {"skip_rows": 1}),
        (CSV + "Total,99,,,\n", {"skip_footer": 1}),
        (CSV + "Total,99,,,\nMean,3,,,\n\nSource: the ward,,,,\n", {"skip_footer": 3}),
        (CSV + f"{TABLE.age.sum()},{TABLE.cost.sum()},,,\n", {"skip_footer": 1}),
        (CSV + "Total,99,,,\nConfidential\n# end\n", {"skip_footer": 3}),
    ],
    ids=["units", "bracketed units", "rule", "no units", "total", "summary", "sums", "remarks"],
)
def test_units_and_totals_stop_the_reading_and_name_the_remedy(content, remedy, saved):
    ((key, count),) = remedy.items()
    with pytest.raises(InputError, match=rf"--{key.replace('_', '-')} {count} \(data.{key}"):
        read_table(saved(content))
    assert_is_the_table(read_table(saved(content), **remedy))
    assert len(read_table(saved(content), **{key: 0})) > ROWS


@pytest.mark.parametrize("last", ["", "Unknown,50,no\n"])
def test_no_row_is_dropped_for_saying_total(last, saved):
    content = "procedure,age,ill\n" + "Partial,61,no\n" * 30 + "Total,70,yes\n" * 30 + last
    assert (read_table(saved(content)).procedure == "Total").sum() == 30


def test_a_footer_that_is_declared_too_short_still_stops(saved):
    with pytest.raises(InputError, match="--skip-footer 2"):
        read_table(saved(CSV + "Total,99,,,\nSource: the ward\n"), skip_footer=1)


def test_a_lone_sentence_among_the_rows_is_not_dropped_in_silence(saved):
    path = saved("procedure,age,ill\nPartial,1,no\nTotal knee replacement,,\nPartial,2,no\n")
    with pytest.raises(InputError, match="--skip-footer 0"):
        read_table(path)
    assert len(read_table(path, skip_footer=0)) == 3


def test_empty_rows_can_be_kept_wherever_they_are(saved):
    for content, names in (('"a\nb",c\n,\n1,2\n,\n3,4\n', None), (",\n1,2\n,\n3,4\n", [*"ac"])):
        table = read_table(saved(content), names=names, keep_empty_rows=True)
        assert table.c.isna().tolist() == [True, False, True, False]
        assert "2 empty rows were kept" in table.attrs["notes"][0]


def test_without_a_header_two_separators_that_fit_alike_are_a_stop(saved):
    assert read_table(saved("1,5;2\n2,5;3\n" * 3), header=False).column_1[0] == 1.5
    path = saved("a;b,1\nb;c,2\n" * 3)
    with pytest.raises(InputError, match="--separator"):
        read_table(path, expected=["column_2"])
    assert read_table(path, header=False, separator=",").column_1[0] == "a;b"
    with pytest.raises(InputError, match="--separator"):
        read_table(saved("Ann,1,a;b\nBo,2,c;d\nCy,3,e;f\n"))


def test_a_table_of_text_needs_no_setting(saved):
    content = "Survey\n\nward,smoker,y\n" + "A,yes,y\nB,no,n\n" * 4 + "Source: the ward,,\n"
    assert read_table(saved(content), expected=["y"]).shape == (8, 3)


def test_a_header_may_hold_numbers_if_a_declared_name_vouches_for_it(saved):
    path = saved("2019,2020,ill\n1,2,yes\n3,4,no\n")
    with pytest.raises(InputError, match="--header"):
        read_table(path)
    for hints in ({"expected": ["ill"]}, {"header": True}):
        assert list(read_table(path, **hints)) == ["2019", "2020", "ill"]


def test_a_mark_is_missing_among_numbers_and_a_value_in_text(saved):
    table = read_table(saved("n,test,country,symptom\n1,+,NA,None\n-,-,DE,cough\nNA,,?,#N/A\n"))
    assert table.notna().sum().to_dict() == {"n": 1, "test": 2, "country": 3, "symptom": 2}


def test_a_column_must_be_numbers_in_every_file_or_in_none(saved):
    south = TABLE.assign(age=(TABLE.age + 1).astype(str) + " years", cost=1)
    sources = {"north": saved(CSV, "north.csv"), "south": saved(south.to_csv(), "south.csv")}
    with pytest.raises(
        InputError, match=r"'age' holds numbers in .*north.csv.* not in .*south.csv"
    ):
        read_tables(sources, Hints())
    with pytest.raises(InputError, match=r"south.csv, column 'age' holds numbers with a unit"):
        read_table(sources["south"])
    assert len(read_tables(sources, Hints(columns={"age": Column(kind="text")}))) == 2 * ROWS
    assert read_table(saved("dose,n\n" + "10 mg,1\n20 mg,2\n" * 9)).dose.nunique() == 2


@pytest.mark.parametrize("form", ["copy", "shuffled", "parquet", "frame", "extended", "renumbered"])
def test_the_same_rows_twice_are_refused(form, saved):
    shuffled = TABLE.sample(frac=1, random_state=0).iloc[:, ::-1]
    again = {
        "copy": lambda: saved(CSV, "again.csv"),
        "shuffled": lambda: saved(
            shuffled.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y"), "again.csv"
        ),
        "parquet": lambda: saved(shuffled.to_parquet(), "again.parquet"),
        "frame": lambda: shuffled,
        "extended": lambda: pd.concat(
            [TABLE, TABLE[:5].assign(age=range(5), cost=0.5, seen=pd.date_range("2001", periods=5))]
        ),
        "renumbered": lambda: TABLE.assign(age=TABLE.age + 1000),
    }[form]()
    with pytest.raises(InputError, match=r"table.csv and .*again.* hold the same rows"):
        read_tables({"first": saved(CSV), "again": again}, Hints(only=["ill"]))


def test_dates_count_in_whether_rows_are_the_same(saved):
    visits = TABLE[["seen", "ill"]]
    path = saved(visits.to_csv(index=False, date_format="%d/%m/%Y"))
    with pytest.raises(InputError, match="the same rows"):
        read_raw({"first": path, "again": visits[::-1]}, Hints())
    later = visits.assign(seen=visits.seen + pd.Timedelta(days=1))
    assert len(read_raw({"first": path, "later": later}, Hints()).raw) == 2 * ROWS


@pytest.mark.parametrize(("sites", "rows"), [(2, 3), (40, 6), (3, 60), (2, 3000)])
@pytest.mark.parametrize("width", [1, 3, 12])
def test_rows_that_are_alike_by_chance_are_not_refused(sites, rows, width):
    rng = np.random.default_rng(0)
    frames = {
        str(site): pd.DataFrame(rng.integers(0, 2, (rows, width))).assign(number=range(rows))
        for site in range(sites)
    }
    assert len(read_tables(frames, Hints())) == sites * rows


def test_a_workbook_with_several_tables_asks_which(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        TABLE.to_excel(book, sheet_name="North", index=False)
        TABLE[:-1].to_excel(book, sheet_name="South", index=False)
    with pytest.raises(InputError, match=r"'North', 'South'.*--sheet"):
        read_table(tmp_path / "book.xlsx")
    assert_is_the_table(read_table(tmp_path / "book.xlsx", sheet="North"))


@pytest.mark.parametrize("separator", ",;")
def test_a_column_of_words_can_be_tried_as_numbers_or_dates(separator, saved):
    cells = ["high", "low"] * 5 + ["1,234", "01/02/2024", "7", "2024-03-01"]
    path = saved(pd.DataFrame({"n": 1, "a": cells}).to_csv(index=False, sep=separator))
    raw = read_raw({"t": path}, Hints()).raw
    assert raw.column("a", "number").dropna().tolist() == [7]
    assert raw.column("a", "date").dropna().tolist() == [pd.Timestamp("2024-03-01")]


def test_an_ambiguous_cell_stops_the_reading_itself_or_nothing(saved):
    def reading(words):
        content = "n;a\n" + "1;1,234\n" * 5 + "2;1,5\n" * 5 + "3;high\n" * words
        try:
            raw = read_raw({"t": saved(content)}, Hints()).raw
        except InputError as error:
            assert "--decimal" in str(error)
            return "stop"
        return str(raw.column("a", "number")[0])

    # Replacing a number by a word moves two steps, and so cannot pass over the stops.
    assert list(map(reading, range(10, 14))) == ["1.234", "stop", "stop", "nan"]
    with pytest.raises(InputError, match="--day-first"):
        read_raw({"t": saved("n,a\n" + "1,01/02/2024\n" * 8 + "2,never\n" * 2)}, Hints())


@pytest.mark.parametrize("place", [0, 998, 999, 1000, 2499])
def test_odd_lines_are_read_alike_wherever_a_batch_ends(place, saved, monkeypatch):
    monkeypatch.setattr(body, "CELLS_A_BATCH", 0)

    def read(line):
        lines = [f"{number},x\n" for number in range(2500)]
        return read_table(saved("".join(["n,a\n", *lines[:place], line, *lines[place:]])))

    for line in ("\n", ",\n", "n,a\n", "# note,\n"):
        assert read(line).n.tolist() == list(range(2500))
    table = read('-1,"two\n3,lines"\n')
    assert (len(table), table.a[place]) == (2501, "two\n3,lines")
    for line in ('-1,"open\n', "1,2,3\n"):
        with pytest.raises(InputError, match=f"line {place + 2}:"):
            read(line)


def test_a_byte_order_mark_wins_over_a_declared_encoding(saved):
    assert_is_the_table(read_table(saved(CSV.encode("utf-8-sig")), encoding="cp1251"))


def test_a_doubt_that_the_wildcards_missing_codes_leave_stops_the_reading_and_not_the_typing():
    table = pd.DataFrame({"dose": ["1,234"] * 20 + ["9,5"] * 20})
    assert read_table(table)["dose"][0] == 1.234
    hints = Hints(columns={"*": Column(missing=["9,5"])})
    with pytest.raises(InputError, match="decimals or thousands"):
        read_raw({"the table": table.assign(dose=[*table.dose[1:], "8,5"])}, hints)


def test_options_are_checked_and_declarations_may_be_plain_dicts():
    table = pd.DataFrame({"dose": [1.5, -9]})
    assert read_table(table, columns={"Dose": {"missing": [-9]}}).dose.isna().tolist() == [0, 1]
    with pytest.raises(InputError, match="Did you mean 'separator'"):
        read_table(table, seperator=";")
