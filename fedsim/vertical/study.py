"""What a user asks of a vertical run: the arguments of a call, or a file's `[vertical]` table."""

from functools import cached_property

from pydantic import Field

from fedsim.data.settings import DataSettings, Task
from fedsim.dp.schema import Column, Value
from fedsim.plan.defaults import DEFAULT_DELTA
from fedsim.settings import Settings, parse
from fedsim.vertical.mechanisms import PartyTerms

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

    @cached_property
    def data(self) -> DataSettings:
        given = {key: each for key in _OF_THE_DATA if (each := getattr(self, key)) is not None}
        return parse(DataSettings, given, source=SECTION)

    @cached_property
    def whole(self) -> PartyTerms:
        """For a person at all parties together."""
        delta = DEFAULT_DELTA if self.delta is None else self.delta
        cap = self.epsilon if self.cap is None else self.cap
        asked = {"epsilon": self.epsilon, "delta": delta, "cap": cap}
        return parse(PartyTerms, asked, source=SECTION)
