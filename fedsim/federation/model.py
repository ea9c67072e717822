"""A trained model with its encoder: what `model/` holds, and the one part of a run to share."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import nn

from fedsim.data.encoding import Encoder
from fedsim.data.options import ReadingOptions
from fedsim.data.population import Features
from fedsim.dp.discovery import OTHER
from fedsim.errors import InputError
from fedsim.federation.drift import check_drift
from fedsim.federation.result import Epsilon, Record, RunPrivacy
from fedsim.models import ModelSettings, build_model, outputs_of, save_weights
from fedsim.plan.files import plain_values

if TYPE_CHECKING:
    import pandas as pd

NewRows: TypeAlias = "pd.DataFrame | NDArray[Any] | str | PathLike[str]"

_VALUES_A_BATCH = 8_000_000
# Codes such as "01" and "+1" stay text, since a number would lose their spelling.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


class ModelCard(Record):
    """`model.json`: how to build the network again, and its guarantee in brief."""

    format: Literal[1] = 1
    model: dict[str, Any]
    private: bool
    not_private_because: str
    epsilon: Epsilon
    delta: float
    unit: str

    @classmethod
    def of(cls, settings: ModelSettings, privacy: RunPrivacy) -> "ModelCard":
        network = plain_values(settings.model_copy(update={"weights": None}))
        return cls(model=network, **privacy.guarantee().model_dump(include=set(cls.model_fields)))


@dataclass(frozen=True)
class Model:
    """Rows may be a DataFrame or a table's path, with columns in any order; or an array."""

    module: nn.Module
    encoder: Encoder
    card: ModelCard

    @property
    def classes(self) -> tuple[Any, ...]:
        """As `predict` gives them, in the order of `predict_proba`'s columns; or none."""
        return tuple(_typed(self.encoder.layout.classes).tolist())

    def predict(
        self, rows: NewRows, *, reading: ReadingOptions | None = None, allow_drift: bool = False
    ) -> NDArray[Any]:
        """Each row's value, or its likeliest class: an integer, float, boolean or text.

        `reading` says what a file of `rows` leaves open, such as its decimal mark.
        Raises InputError if a column of `rows` plainly does not fit the model, such as one in
        other units. `allow_drift` goes on regardless.
        """
        batches = self.batches(rows, reading=reading, allow_drift=allow_drift)
        if not (names := self.encoder.layout.classes):
            return np.concatenate([*batches])
        return _typed(names).take(np.concatenate([batch.argmax(axis=1) for batch in batches]))

    def predict_proba(
        self, rows: NewRows, *, reading: ReadingOptions | None = None, allow_drift: bool = False
    ) -> NDArray[np.float64]:
        """Each row's probability of each of `classes`. The arguments are those of `predict`."""
        if not self.classes:
            raise InputError("A regression has no probabilities. Use predict.")
        return np.concatenate([*self.batches(rows, reading=reading, allow_drift=allow_drift)])

    def batches(
        self, rows: NewRows, *, reading: ReadingOptions | None = None, allow_drift: bool = False
    ) -> Iterator[NDArray[np.float64]]:
        """Probabilities or values, a few million at a time. It takes what `predict` takes."""
        encoder, classes = self.encoder, len(self.encoder.layout.classes)
        if encoder.array:
            ready: Features = encoder.features(encoder.read(rows, reading) if reading else rows)
        else:
            from fedsim.data.pool import PREPARED  # pandas is slow to import

            ready = encoder.read(rows, reading)
            ready.attrs[PREPARED] = True
            if not allow_drift:
                check_drift(encoder, ready)
        step = max(1000, _VALUES_A_BATCH // max(encoder.outputs, math.prod(encoder.input_shape)))
        for start in range(0, max(1, len(ready)), step):
            part = ready[start : start + step]
            features = part if isinstance(part, np.ndarray) else encoder.features(part)
            yield encoder.predictions(outputs_of(self.module, features, classes=classes))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_weights(self.module, folder / "weights.safetensors")
        (folder / "encoder.json").write_text(self.encoder.model_dump_json(), encoding="utf-8")
        (folder / "model.json").write_text(self.card.model_dump_json(indent=2), encoding="utf-8")


def _typed(names: tuple[str, ...]) -> NDArray[Any]:
    """The classes in the target's own type, judged by their public names and not by any row."""
    named = [name for name in names if name != OTHER]
    values: dict[str, Any] = {}
    if {name.casefold() for name in named} <= {"true", "false"}:
        values = {name: name.casefold() == "true" for name in named}
    elif all(_NUMBER.fullmatch(name) for name in named):
        kind = float if any("." in name for name in named) else int
        values = {name: kind(name) for name in named}
    if not values or len(set(values.values())) < len(named):
        return np.array(names)
    return np.array([values.get(name, name) for name in names], object if OTHER in names else None)


def load_model(folder: str | PathLike[str], *, factory: Any = None) -> Model:
    """Opens a run's folder, or its `model/`.

    A model of your own design needs its `factory` again, since a file never chooses code to run.
    """
    path = Path(folder) / "model" if (Path(folder) / "model").is_dir() else Path(folder)
    _refuse_untrained(path.parent if path.name == "model" else path)
    try:
        card = ModelCard.model_validate_json((path / "model.json").read_bytes())
        encoder = Encoder.model_validate_json((path / "encoder.json").read_bytes())
        stored = {"factory": factory, "weights": path / "weights.safetensors"}
        settings = ModelSettings.model_validate({**card.model, **stored})
    except OSError as error:
        raise InputError(f"{folder} is not a finished run: cannot read {error.filename}.") from None
    except ValidationError:
        raise InputError(f"The model in {path} is damaged, or from a newer fedsim.") from None
    if "factory" in card.model and factory is None:
        raise InputError(
            f"This model was built by {card.model['factory']!r:.200}. If you trust that code, pass "
            "it as the factory (--factory)."
        )
    module = build_model(
        settings, input_shape=encoder.input_shape, outputs=encoder.outputs, seed=0, private=False
    )
    return Model(module, encoder, card)


class _Outcome(Record):
    completed_rounds: int


def _refuse_untrained(run: Path) -> None:
    """A run's result says whether it trained. A `model/` that was shared has none beside it."""
    with suppress(OSError, ValidationError):
        if not _Outcome.model_validate_json((run / "result.json").read_bytes()).completed_rounds:
            raise InputError(f"No round of {run} completed, so it has no trained model. Run again.")
