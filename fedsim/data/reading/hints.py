"""What the caller knows about a table before it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedsim.data.reading.names import is_numbered, match_columns, name_key
from fedsim.dp.schema import Column


@dataclass(frozen=True, kw_only=True)
class Hints:
    """All optional. Those before `columns` are the `ReadingOptions`."""

    names: Sequence[str] | None = None
    header: bool | None = None
    sheet: str | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    columns: Mapping[str, Column] = field(default_factory=dict)
    expected: Sequence[str] = ()  # names that mark the header row
    usual_names: Sequence[str] | None = None  # for a file that turns out to have no such row
    only: Sequence[str] | None = None
    skip: Sequence[str] = ()
    keep_empty_rows: bool = False  # so that results line up with the source
    verbatim: Sequence[str] = ()  # columns of names: always text, so that 007 is not 7

    def declaration(self, name: str) -> Column | None:
        return self.columns.get(name) or self._declared.get(name_key(name))

    def names_under(self, top: Sequence[str]) -> Sequence[str] | None:
        """The names to give a file whose first line is `top`, if not its own."""
        if self.names or self.header or not self.usual_names:
            return self.names
        is_header = 2 * len(match_columns(self.expected, top)) > len(self.expected)
        return None if is_header and self.header is None else self.usual_names

    def is_verbatim(self, name: str) -> bool:
        return name_key(name) in self._verbatim

    def is_text(self, name: str) -> bool:
        declared = self.declaration(name)
        if declared is None or self.is_verbatim(name):
            return self.is_verbatim(name)
        return declared.kind == "text" or any(isinstance(c, str) for c in declared.categories or ())

    def wanted(self, header: Sequence[str]) -> set[str]:
        """The columns to read. There is always one, by which to count the rows."""
        chosen = set(header) if self.only is None else match_columns(self.only, header)
        return chosen - match_columns(self.skip, header) or set(header[:1])

    @cached_property
    def numbered(self) -> set[str]:
        """The declared names, such as column_5, that a file with no header has."""
        return set(filter(is_numbered, {*self.expected, *self.columns, *(self.only or ())}))

    @cached_property
    def _verbatim(self) -> set[str]:
        return set(map(name_key, self.verbatim))

    @cached_property
    def _declared(self) -> dict[str, Column]:
        return {name_key(name): column for name, column in self.columns.items()}
