"""The [model] section of a scenario. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from fedsim.errors import InputError
from fedsim.settings import Settings

Width = Annotated[int, Field(ge=1, le=1 << 20, strict=True)]
MAX_WEIGHTS = 200_000_000


def count_weights(inputs: int, hidden: Sequence[int], outputs: int) -> int:
    """The weights of these dense layers. Raises InputError if there are too many to build."""
    count = sum((before + 1) * width for before, width in pairwise([inputs, *hidden, outputs]))
    if count > MAX_WEIGHTS:
        raise InputError(
            f"This model could have {count:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Make model.hidden smaller, or use fewer features."
        )
    return count


class ModelSettings(Settings):
    """The model that the sites train."""

    kind: Literal["linear", "mlp", "cnn", "boosted"] = Field(
        default="linear", description="A built-in model. Giving `hidden` alone chooses `mlp`."
    )
    hidden: tuple[Width, ...] = Field(
        default=(64, 32), max_length=100, description="The widths of an `mlp`'s hidden layers."
    )
    activation: Literal["relu", "tanh"] = Field(
        default="relu", description="What follows each hidden layer of an `mlp`."
    )
    monotone: dict[str, Literal["increasing", "decreasing"]] = Field(
        default={},
        description="Numeric columns with which a `boosted` model's prediction may only rise, or "
        "only fall.",
    )
    trees: bool | None = Field(
        default=None,
        description="With false, a `boosted` model stays additive, and so has a scorecard. By "
        "default it has trees where the budget can bear them.",
    )
    factory: str | Callable[..., Any] | None = Field(
        default=None,
        description="In place of `kind`: `package.module:function`, which returns an `nn.Module`. "
        "It is given whichever of `input_shape`, `inputs` (their number) and `outputs` it names.",
    )
    weights: Path | None = Field(
        default=None, description="A safetensors file of starting weights, which must be public."
    )
    frozen: tuple[str, ...] = Field(
        default=(),
        description="The names of layers or parameters that keep their starting weights.",
    )

    @property
    def is_boosted(self) -> bool:
        """Whether it is fitted from noisy sums, and not by gradients of a network."""
        return self.kind == "boosted" and self.factory is None

    def dense_weights(self, inputs: int, outputs: int) -> int:
        """`count_weights` of a linear model or an `mlp`. Any other must be built, and gives 0."""
        if self.factory is not None or self.kind not in ("linear", "mlp"):
            return 0
        return count_weights(inputs, self.hidden if self.kind == "mlp" else (), outputs)

    @model_validator(mode="before")
    @classmethod
    def _hidden_layers_mean_an_mlp(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and "hidden" in values:
            return {"kind": "mlp", **values}
        return values
