"""What a user asks of a vertical run: the arguments of a call, or a file's `[vertical]` table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from fedsim.data.options import ReadingOptions
from fedsim.data.settings import DataSettings, Task
from fedsim.dp.schema import Column, Value
from fedsim.errors import InputError
from fedsim.plan.defaults import DEFAULT_DELTA
from fedsim.plan.files import set_dotted_key
from fedsim.settings import Settings, parse, read_toml
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.tables import PartyFile, party_file

SECTION = "vertical"
_OF_THE_DATA = ("target", "ignore", "columns", "positive", "task", "classes", "test_fraction")


class VerticalStudy(Settings):
    """Each key is as in `train_vertical`. `data` and `whole` check the values."""

    key: str
    target: str
    epsilon: float = Field(default=3.0, allow_inf_nan=True)
    delta: float | None = None
    cap: float | None = Field(default=None, allow_inf_nan=True)
    label_holder: str | None = None
    ignore: tuple[str, ...] = ()
    columns: dict[str, Column] = Field(default={})
    positive: Value | tuple[Value, ...] | None = None
    task: Task | None = None
    classes: tuple[Value, ...] | None = None
    test_fraction: float = 0.2

    @property
    def data(self) -> DataSettings:
        given = {key: each for key in _OF_THE_DATA if (each := getattr(self, key)) is not None}
        return parse(DataSettings, given, source=SECTION)

    @property
    def whole(self) -> PartyTerms:
        """For a person at all parties together."""
        delta = DEFAULT_DELTA if self.delta is None else self.delta
        cap = self.epsilon if self.cap is None else self.cap
        asked = {"epsilon": self.epsilon, "delta": delta, "cap": cap}
        return parse(PartyTerms, asked, source=SECTION)


class StudyFile(VerticalStudy):
    """A study to deploy. Of `tables`, only a rehearsal reads any but the label holder's."""

    tables: dict[str, Path] = Field(min_length=1)
    reading: ReadingOptions = ReadingOptions()
    party_reading: dict[str, ReadingOptions] = Field(default={})
    budget: Path | None = None

    def file(self, party: str) -> PartyFile:
        source = self.tables.get(party, Path())
        return party_file(party, source, self.reading, self.party_reading.get(party))


def is_study(source: str) -> bool:
    """Whether a command's SCENARIO is the file of a vertical study."""
    return Path(source).is_file() and SECTION in read_toml(Path(source))


def load_study(
    source: str | Path | Mapping[str, Any] | StudyFile, overrides: Mapping[str, Any] | None = None
) -> StudyFile:
    """A file's paths are relative to it. `overrides` have dotted keys, such as vertical.epsilon."""
    if isinstance(source, StudyFile):
        return source
    if isinstance(source, Mapping):
        return parse(StudyFile, source, source=SECTION)
    values, folder = read_toml(Path(source)), Path(source).absolute().parent
    for key, value in (overrides or {}).items():
        set_dotted_key(values, key, value)
    if values.keys() != {SECTION} or not isinstance(values[SECTION], dict):
        raise InputError(f"{source}: every key of a vertical study belongs under [vertical].")
    study = parse(StudyFile, values[SECTION], source=f"{source} [vertical]")
    tables = {name: folder / path.expanduser() for name, path in study.tables.items()}
    budget = study.budget and folder / study.budget.expanduser()
    return study.model_copy(update={"tables": tables, "budget": budget})
