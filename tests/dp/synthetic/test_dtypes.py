"""Output types are found under noise or chosen by a user, and no single cell decides one."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

from fedsim import dp
from fedsim.cli.main import main
from fedsim.dp.synthetic import load
from fedsim.errors import InputError
from fedsim.workflows.synthesis_sites import fit_across_sites

ROWS = 4000
RANDOM = np.random.default_rng(0)
WHOLE, GAPS = pd.Series(RANDOM.integers(0, 200, ROWS)), RANDOM.random(ROWS) < 0.2
DAYS = pd.Timestamp("2023-02-01") + pd.to_timedelta(WHOLE, "D")  # across a change of the clocks
CHOSEN = pd.DataFrame(
    {
        "UInt8": WHOLE.astype("UInt8").mask(GAPS),
        "tenths": (WHOLE / 10).astype("float32"),
        "truth": (WHOLE > 50).astype("boolean").mask(GAPS),
        "ward": pd.Series(np.where(WHOLE > 90, "a", "b"), dtype="category"),
        "day": DAYS.astype("date32[pyarrow]").mask(WHOLE == 100),
        "zoned": DAYS.dt.tz_localize("Europe/Berlin"),
        "price": (WHOLE / 4).astype(pd.ArrowDtype(pa.decimal128(8, 2))),
        "stay": pd.to_timedelta(WHOLE, "h"),
        "month": DAYS.dt.to_period("M"),
    }
)


@pytest.mark.parametrize("entry", ["table", "sites", "parquet"])
def test_every_chosen_type_comes_back_with_its_values(entry, fitted, tmp_path):
    if entry == "table":
        generator = fitted(CHOSEN, epsilon=30, method="independent")
    elif entry == "sites":
        sites = [CHOSEN[::2], CHOSEN[1::2]]
        generator = fit_across_sites(sites, epsilon=30, method="independent", reproducible=True)
    else:
        CHOSEN.to_parquet(tmp_path / "real.parquet")
        words = ["synth", "--epsilon", "30", "--method", "independent", "--reproducible"]
        words += [tmp_path / "real.parquet", "--out", tmp_path / "made.parquet"]
        words += ["--save", tmp_path / "g", "--report", tmp_path / "report.html"]
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        generator = load(tmp_path / "g")
    rows = load(generator.save(tmp_path / "again")).sample(seed=0)
    assert rows.dtypes.astype(str).to_dict() == CHOSEN.dtypes.astype(str).to_dict()
    assert rows.isna().mean().to_numpy() == pytest.approx(CHOSEN.isna().mean().to_numpy(), abs=0.03)
    assert rows.tenths.isin(CHOSEN.tenths).mean() > 0.95
    assert rows.zoned.dt.normalize().equals(rows.zoned)
    assert set(rows.month) == set(CHOSEN.month)
    assert abs(rows.stay.median() - CHOSEN.stay.median()) < pd.Timedelta(hours=9)


@pytest.mark.parametrize("stranger", [None, "ask Ann", 0.5])
def test_one_cell_changes_no_dtype(stranger, fitted):
    columns = {"whole": WHOLE, "truth": WHOLE > 50, "day": DAYS, "share": WHOLE / 8}
    columns |= {"ward": CHOSEN.ward, "empty": pd.Series([np.nan] * ROWS)}
    lists = {name: column.tolist() for name, column in columns.items()}
    expected = ["int64", "bool", "datetime64[us]", "float64", "str", "float64"]
    for table in (lists, {name: [stranger, *cells[1:]] for name, cells in lists.items()}):
        rows = fitted(pd.DataFrame(table), method="independent").sample(seed=0)
        assert rows.dtypes.astype(str).tolist() == expected
        assert rows.notna().mean().tolist() == [1, 1, 1, 1, 1, 0]


def test_dates_in_several_zones_are_dates(fitted):
    zones = RANDOM.choice(["Asia/Tokyo", "America/Lima"], ROWS)
    times = [day.tz_localize(zone) for day, zone in zip(DAYS, zones, strict=True)]
    made = fitted(pd.DataFrame({"seen": times}), method="independent").sample(seed=0).seen
    assert abs(made.median() - DAYS.median()) < pd.Timedelta(days=8)


def test_bounds_in_days_leave_dates_as_dates(fitted):
    schema = {"day": {"bounds": [19_400, 19_500]}}
    made = fitted(DAYS.to_frame("day"), schema=schema).sample(seed=0).day
    assert (str(made.min().date()), str(made.max().date())) == ("2023-02-12", "2023-05-23")


def test_eight_digits_declared_as_dates_are_dates(fitted):
    table = DAYS.dt.strftime("%Y%m%d").astype(int).to_frame("day")
    made = fitted(table, schema={"day": {"kind": "date"}}).sample(seed=0).day
    assert abs(made.median() - DAYS.median()) < pd.Timedelta(days=8)


def test_numbers_past_the_octaves_are_learned_or_ask_for_bounds(fitted):
    nanoseconds = DAYS.astype("datetime64[ns]").astype("int64")
    made = fitted(nanoseconds.to_frame("x"), epsilon=1).sample(seed=0).x
    assert made.median() == pytest.approx(nanoseconds.median(), rel=1e-3)
    with pytest.raises(InputError, match="values pass 1e19"):
        fitted((nanoseconds * 1e9).to_frame("x"), epsilon=1)


@pytest.mark.parametrize("name", ["day", "zoned", "stay", "price"])
def test_a_statistic_reads_every_type_of_quantity(name):
    days = (DAYS - pd.Timestamp(0)).dt.days.mean()
    truth = {"stay": WHOLE.mean() / 24, "price": WHOLE.mean() / 4}.get(name, days)
    mean = dp.mean(CHOSEN, name, bounds=(0, 20_000), epsilon=1e8).value
    assert mean == pytest.approx(truth, abs=0.1)
