"""What the caller knows about a table before it is read."""

from collections.abc import Sequence
from functools import cached_property

from fedsim.data.options import ReadingOptions
from fedsim.data.reading.names import is_numbered, match_columns, name_key
from fedsim.dp.schema import Column


class Hints(ReadingOptions):
    """The reading options, and what a command knows of the columns. All are optional."""

    columns: dict[str, Column] = {}  # noqa: RUF012
    expected: tuple[str, ...] = ()  # names that mark the header row
    usual_names: tuple[str, ...] | None = None  # for a file that turns out to have no such row
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    keep_empty_rows: bool = False  # so that results line up with the source
    verbatim: tuple[str, ...] = ()  # columns of names: always text, so that 007 is not 7

    @classmethod
    def of(cls, options: ReadingOptions | None, **more: object) -> "Hints":
        """Those options or hints, with `more`. Unlike `model_copy`, it copies nothing cached."""
        given = type(options).model_fields.keys() & cls.model_fields.keys() if options else ()
        return cls.model_validate({key: getattr(options, key) for key in given} | more)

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
        return self.is_verbatim(name) or (declared is not None and declared.is_text)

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
