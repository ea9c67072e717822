"""What any one source is read into."""

from dataclasses import dataclass, field

from fedsim.data.reading.names import Header
from fedsim.dp.cells.columns import Part


@dataclass
class Sheet:
    """A source's whole header, and the cells of the columns that were wanted."""

    header: Header
    columns: dict[str, Part]
    rows: int
    notes: list[str] = field(default_factory=list)
