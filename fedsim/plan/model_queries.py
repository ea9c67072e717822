"""Training's own sums, which read each row as the model sees it. A site's learner clips them."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedsim.calibrated.row_sums import FUNCTIONS, Block, RowSum
from fedsim.dp.queries import Arrays, Query

WEIGHTS, BASIS = "model.weights", "model.basis."  # among the public arrays
MOST_SUM_VALUES = 1 << 20

Positive = Annotated[float, Field(gt=0)]


class ModelQuery(Query):
    """A query that needs the encoder, and may need the model."""


class HeldOutScore(ModelQuery):
    """The cells of the plan's scorecard."""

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
