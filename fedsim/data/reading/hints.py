"""What the caller knows about a table before it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedsim.data.reading.names import name_key
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column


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
    only: Sequence[str] | None = None
    skip: Sequence[str] = ()
    keep_empty_rows: bool = False  # so that results line up with the source
    verbatim: Sequence[str] = ()  # columns of names: always text, in which "NA" is a name

    def declaration(self, name: str) -> Column | None:
        return self.columns.get(name) or self._declared.get(name_key(name))

    def wildcard(self) -> Column:
        return self.columns.get(EVERY_OTHER_NUMBER) or Column()

    def is_verbatim(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.verbatim)

    def is_text(self, name: str) -> bool:
        declared = self.declaration(name)
        return self.is_verbatim(name) or (declared is not None and declared.kind == "text")

    @cached_property
    def _declared(self) -> dict[str, Column]:
        return {name_key(name): column for name, column in self.columns.items()}
