"""What a user can say about how a file is laid out and spelt."""

from typing import Literal

from pydantic import Field

from fedsim.settings import Settings

# What a table's file may end in. Its format is told by its content.
TABLE_SUFFIXES = frozenset({
    ".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data", ".json", ".jsonl", ".ndjson",
    ".parquet", ".pq", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".dta", ".sav", ".zsav",
    ".sas7bdat", ".xpt", ".gz", ".bz2", ".xz", ".zst", ".zip", ".arff",
})  # fmt: skip


class ReadingOptions(Settings):
    """How to read a file, where the file itself leaves it open."""

    names: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="Column names, for files with no header."
    )
    header: bool | None = Field(
        default=None,
        description="Whether files have a header. With none, and no `names`, the columns are "
        "column_1, column_2, ...",
    )
    sheet: str | None = Field(
        default=None, description="A workbook's sheet, where several hold a table."
    )
    separator: str | None = Field(
        default=None,
        min_length=1,
        max_length=1,
        description="What parts a text file's cells. By default the header shows it.",
    )
    encoding: str | None = Field(
        default=None,
        description="A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark, where numbers such as 1,234 leave it open."
    )
    day_first: bool | None = Field(
        default=None, description="Whether 01/02/2024 is in February, where dates leave it open."
    )
    skip_rows: int | None = Field(
        default=None,
        ge=0,
        description="Rows below the header that are not data, such as units. 0 keeps them all.",
    )
    skip_footer: int | None = Field(
        default=None,
        ge=0,
        description="Rows at the end that are not data, such as totals. 0 keeps them all.",
    )

    def given(self) -> dict[str, object]:
        """The reading options that are set, as keywords for `read_table`."""
        values = {key: getattr(self, key) for key in ReadingOptions.model_fields}
        return {key: value for key, value in values.items() if value is not None}
