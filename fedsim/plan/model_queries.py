"""Training's own sums, which read each row as the model sees it. A site's learner clips them."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedsim.calibrated.row_sums import FUNCTIONS, Block, RowSum
from fedsim.data.settings import MAX_GROUPS
from fedsim.dp.queries import Arrays, Query

# Among the public arrays.
WEIGHTS, BASIS, BASELINE = "model.weights", "model.basis.", "model.baseline"
STATE = "model.state."  # before each name in a boosted model's state, whose shapes it learnt
MOST_SUM_VALUES, MOST_BINS = 1 << 20, 64

Positive = Annotated[float, Field(gt=0)]


class ModelQuery(Query):
    """A query that needs the encoder, and may need the model."""


class HeldOutScore(ModelQuery):
    """A scorecard of all rows, or one for each of the `groups`, and a row is in at most one."""

    cells: int
    bins: int = Field(ge=2, le=MOST_BINS)
    threshold: float = Field(default=0.5, ge=0, le=1)
    group_column: str = ""
    groups: tuple[str, ...] = Field(default=(), max_length=MAX_GROUPS)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.groups) or 1, self.cells)


class HeldOutLoss(ModelQuery):
    """The sums behind a table's held-out loss."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)


class HeldOutMetrics(ModelQuery):
    """The sums behind a Dataset's metrics."""

    cells: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.cells,)


class CalibrationSum(ModelQuery):
    """A `RowSum`, less its public arrays. Each block has its width, bound and share."""

    function: str
    blocks: tuple[tuple[Annotated[int, Field(gt=0)], Positive, Positive], ...] = Field(max_length=2)
    sampling_rate: float = Field(gt=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.function not in FUNCTIONS or self.size > MOST_SUM_VALUES:
            raise ValueError("the sum is unknown, or too large.")
        return self

    @classmethod
    def of(cls, asked: RowSum) -> Self:
        return cls(function=asked.function, blocks=asked.blocks, sampling_rate=asked.sampling_rate)

    def row_sum(self, public: Arrays) -> RowSum:
        own = {name: each for name, each in public.items() if not name.startswith("model.")}
        return RowSum(self.function, tuple(Block(*b) for b in self.blocks), own, self.sampling_rate)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.row_sum({}).size,)
