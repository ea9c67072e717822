"""What is declared, and so public, about a table's columns."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fedsim.settings import Settings, parse, read_toml

__all__ = ["Column", "Schema", "read_schema"]

Value = str | bool | int | float
Kind = Literal["number", "text", "date"]

EVERY_OTHER_NUMBER = "*"


class Column(Settings):
    """Public knowledge of one column. Using it costs no privacy.

    Example:
        >>> from fedsim.dp import Column
        >>> Column(bounds=(18, 100), missing=[-1]).bounds
        (18.0, 100.0)
    """

    bounds: tuple[float, float] | None = Field(
        default=None, description="The least and greatest value; others are clamped."
    )
    categories: tuple[Value, ...] | None = Field(
        default=None, min_length=1, description="The values that the column takes."
    )
    missing: tuple[Value, ...] = Field(
        default=(), description="Values that mean missing, beside the usual marks."
    )
    kind: Kind | None = Field(
        default=None, description="Read the column as this, whatever it looks like."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bounds and self.categories:
            raise ValueError("give bounds or categories, not both.")
        if self.bounds and not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds must be [low, high] with low < high, not {self.bounds}.")
        if self.categories and len(set(self.categories)) < len(self.categories):
            raise ValueError("a category is listed twice.")
        return self

    @property
    def is_text(self) -> bool:
        """Whether it is declared as text, or lists a word among its categories."""
        return self.kind == "text" or any(isinstance(each, str) for each in self.categories or ())


class Schema(Settings):
    """What is declared of a table's columns.

    Example:
        >>> from fedsim.dp import Schema
        >>> schema = Schema.of({"ward": {"categories": ["A", "B"]}, "*": {"bounds": [0, 100]}})
        >>> schema.column("age", numeric=True).bounds
        (0.0, 100.0)
    """

    columns: dict[str, Column] = Field(
        default={}, description='By name. "*" stands for every other numeric column.'
    )

    @staticmethod
    def of(columns: "SchemaLike") -> "Schema":
        """Checks declarations in any of the forms that a `schema` argument takes.

        Args:
            columns: A `Column`, or its keywords, for each name; a schema, or its file; or None.

        Returns:
            The schema.
        """
        if isinstance(columns, str | PathLike):
            return read_schema(columns)
        if isinstance(columns, Schema):
            return columns
        return parse(Schema, {"columns": dict(columns or {})}, source="schema")

    def column(self, name: str, *, numeric: bool) -> Column:
        """Looks a column up.

        Args:
            name: Its exact name.
            numeric: Whether it holds numbers, and so is covered by "*".

        Returns:
            Its declaration, which is empty if it has none.
        """
        wildcard = self.columns.get(EVERY_OTHER_NUMBER) if numeric else None
        return self.columns.get(name) or wildcard or Column()


SchemaLike = Schema | Mapping[str, Column | Mapping[str, object]] | str | PathLike[str] | None


def read_schema(path: str | PathLike[str]) -> Schema:
    """Reads declarations from a file.

    Args:
        path: A TOML file whose `[columns]` is like a scenario's `[data.columns]`.

    Returns:
        The schema.

    Example:
        >>> from pathlib import Path
        >>> from fedsim.dp import read_schema
        >>> _ = Path("schema.toml").write_text("columns.age = { bounds = [18, 100] }")
        >>> read_schema("schema.toml").columns["age"].bounds
        (18.0, 100.0)
    """
    return parse(Schema, read_toml(Path(path)), source=str(path))


def renamed(columns: Mapping[str, Column], find: Callable[[str], str | None]) -> dict[str, Column]:
    """The declarations under a table's own names, less those for which `find` gives none."""
    names = (name if name == EVERY_OTHER_NUMBER else find(name) for name in columns)
    return {n: each for n, each in zip(names, columns.values(), strict=True) if n is not None}
