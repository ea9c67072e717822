"""A trained model with its encoder: what `model/` holds, and the one part of a run to share."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.baseline import INTERVALS
from fedsim.data.follow_up import risks_of, survival_at
from fedsim.data.options import ReadingOptions
from fedsim.data.population import Features
from fedsim.dp.discovery import OTHER
from fedsim.dp.schema import Value
from fedsim.errors import InputError
from fedsim.federation.drift import check_drift
from fedsim.federation.result import RunPrivacy
from fedsim.federation.statement import Epsilon, Record, in_brief
from fedsim.federation.thresholds import rule_of, threshold_of
from fedsim.models import ModelSettings, fine_tuned, outputs_of, save_weights
from fedsim.models.attribution import Boosted, DenseNetwork, table_network
from fedsim.models.fitted import FittedEstimator
from fedsim.plan.files import plain_values
from fedsim.plan.scenario import Scenario
from fedsim.reprs import shown, summary

if TYPE_CHECKING:
    import pandas as pd

NewRows: TypeAlias = "pd.DataFrame | NDArray[Any] | str | PathLike[str]"

SHARED_FOLDER = "shared"  # within a personalised model's
DATASET_MODEL = (
    "This model was trained on a Dataset, so only your own code knows its inputs. In Python, call "
    "its `module` on a batch."
)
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
    # Where only trained weights are saved: the factory's seed, and the frozen ones' digest.
    base: tuple[int, str] | None = None
    local_layers: tuple[str, ...] | None = None  # which stayed at the sites, and are untrained here

    @classmethod
    def of(cls, settings: ModelSettings, privacy: RunPrivacy) -> "ModelCard":
        network = plain_values(settings.model_copy(update={"weights": None}))
        return cls(model=network, **privacy.guarantee().model_dump(include=set(cls.model_fields)))

    def for_dataset(self, module: nn.Module, scenario: Scenario) -> "ModelCard":
        """Frozen weights are left to the factory, unless they came from a file."""
        if scenario.model.weights or not fine_tuned.has_a_base(module):
            return self
        return self.model_copy(update={"base": (scenario.seed, fine_tuned.frozen_digest(module))})


@dataclass(frozen=True)
class Model(FittedEstimator):
    """A trained network and its encoder. `fedsim.load_model` and `Result.model` give one.

    Args:
        module: The network, which takes encoded rows.
        encoder: Turns rows into the network's inputs, and its outputs into predictions.
        card: How the network is built, and its guarantee in brief.

    Example:
        >>> import fedsim, numpy as np
        >>> made_up = {"data": {"generate": {"rows": 2000, "features": 3}, "task": "survival"}}
        >>> model = fedsim.run(made_up, engine="local").model
        >>> model.predict_survival(np.zeros((2, 3)), times=[0.25, 0.5, 1]).shape
        (2, 3)
    """

    module: nn.Module
    encoder: Encoder
    card: ModelCard

    def __repr__(self) -> str:
        layout, card = self.encoder.layout, self.card
        kind = card.model.get("factory") or card.model.get("kind", "a network")
        task = f"predicts {shown(layout.target)} ({layout.task})"
        task += f" from {len(self.columns):,} columns" * bool(self.columns)
        task = "for a Dataset's items" if layout.is_dataset else task
        return summary(
            f"{type(self).__name__}: {kind}, {task}",
            f"classes: {shown(self.classes)}" if layout.classes else "",
            f"without {shown(card.local_layers)}, which stayed at the sites"
            * bool(card.local_layers),
            in_brief(card),
        )

    @property
    def classes(self) -> tuple[Value, ...]:
        """As `predict` gives them, in the order of `predict_proba`'s columns; or none."""
        return tuple(_typed(self.encoder.layout.classes).tolist())

    @property
    def horizon(self) -> float | None:
        """The longest time that a survival model predicts for. Any other model has none."""
        return self.encoder.baseline.horizon if self.encoder.baseline else None

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that it reads. Images and tokens have none."""
        return self.encoder.layout.feature_columns

    def predict(
        self,
        rows: NewRows,
        *,
        threshold: float | None = None,
        miss_cost: float | None = None,
        review_share: float | None = None,
        reading: ReadingOptions | None = None,
        allow_drift: bool = False,
    ) -> NDArray[np.generic]:
        """Predicts the target of new rows.

        Args:
            rows: A DataFrame or a table's path, with columns in any order; or an array.
            threshold: With two classes, give the positive one from this probability up.
            miss_cost: Or where that is cheaper, if a miss costs so many false alarms.
            review_share: Or to at most this share of `rows`, the likeliest.
            reading: What a file of `rows` leaves open, such as its decimal mark.
            allow_drift: Go on even if a column plainly does not fit, such as one in other units.

        Returns:
            Each row's value; its likeliest class, as an integer, float, boolean or text; or for
            survival its chance of the event by the `horizon`.
        """
        batches = self.batches(rows, reading=reading, allow_drift=allow_drift)
        given = {"threshold": threshold, "miss_cost": miss_cost, "review_share": review_share}
        if rule := rule_of(classes=len(self.classes), **given):
            chances = np.concatenate([batch[:, 1] for batch in batches])
            return _typed(self.encoder.layout.classes).take(chances >= threshold_of(rule, chances))
        if self.horizon:
            return np.concatenate([risks_of(batch) for batch in batches])
        if not (names := self.encoder.layout.classes):
            return np.concatenate([*batches])
        return _typed(names).take(np.concatenate([batch.argmax(axis=1) for batch in batches]))

    def predict_proba(
        self, rows: NewRows, *, reading: ReadingOptions | None = None, allow_drift: bool = False
    ) -> NDArray[np.float64]:
        """Predicts a classifier's probabilities.

        Args:
            rows: A DataFrame or a table's path, with columns in any order; or an array.
            reading: What a file of `rows` leaves open, such as its decimal mark.
            allow_drift: Go on even if a column plainly does not fit, such as one in other units.

        Returns:
            [rows, classes], with a column for each of `classes`.
        """
        if self.horizon:
            raise InputError("A survival model has no classes. Use predict or predict_survival.")
        if not (self.classes or self.encoder.layout.is_dataset):
            raise InputError("A regression has no probabilities. Use predict.")
        return np.concatenate([*self.batches(rows, reading=reading, allow_drift=allow_drift)])

    def predict_survival(
        self,
        rows: NewRows,
        times: Sequence[float] | None = None,
        *,
        reading: ReadingOptions | None = None,
        allow_drift: bool = False,
    ) -> "pd.DataFrame":
        """Predicts a survival model's curves.

        Args:
            rows: A DataFrame or a table's path, with columns in any order; or an array.
            times: From 0 to the `horizon`, in the target's units. By default each tenth of it.
            reading: What a file of `rows` leaves open, such as its decimal mark.
            allow_drift: Go on even if a column plainly does not fit, such as one in other units.

        Returns:
            Each row's chance of being without the event, in a column for each time.
        """
        import pandas as pd

        asked = survival_times(self.horizon, times)
        batches = self.batches(rows, reading=reading, allow_drift=allow_drift)
        curves = np.concatenate([survival_at(batch, asked) for batch in batches])
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(curves, index, pd.Index(asked, name=self.encoder.layout.target))

    def batches(
        self, rows: NewRows, *, reading: ReadingOptions | None = None, allow_drift: bool = False
    ) -> Iterator[NDArray[np.float64]]:
        """Predicts for many rows in bounded memory.

        Args:
            rows: A DataFrame or a table's path, with columns in any order; or an array.
            reading: What a file of `rows` leaves open, such as its decimal mark.
            allow_drift: Go on even if a column plainly does not fit, such as one in other units.

        Yields:
            Probabilities, values, or for survival [rows, 2, 12] times and cumulative hazards.
        """
        for _, _, outputs in self._steps(rows, reading, allow_drift, self._network()):
            yield self.encoder.predictions(outputs)

    def explain(
        self,
        rows: NewRows,
        reasons: int = 3,
        *,
        reading: ReadingOptions | None = None,
        allow_drift: bool = False,
    ) -> "pd.DataFrame":
        """Gives each row's main reasons, for a linear, MLP or boosted model.

        Args:
            rows: A DataFrame or a table's path, with columns in any order; or an array.
            reasons: How many columns to name for each row, the largest effect first.
            reading: What a file of `rows` leaves open, such as its decimal mark.
            allow_drift: Go on even if a column plainly does not fit, such as one in other units.

        Returns:
            Each row's `score`: the log odds of the positive class, or among many of the likeliest
            against the next; the predicted amount; or the log hazard ratio. It is the sum of a
            typical row's `baseline`, of `reason_1_effect` and the like, and of `other_effects`.
            `reason_1` names a column, and `reason_1_value` is the row's cell.
        """
        import pandas as pd

        batches = self.explained_batches(rows, reasons, reading=reading, allow_drift=allow_drift)
        table = pd.concat([each for _, each in batches], ignore_index=True)
        return table.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else table

    def explained_batches(
        self,
        rows: NewRows,
        reasons: int,
        *,
        reading: ReadingOptions | None = None,
        allow_drift: bool = False,
    ) -> "Iterator[tuple[NDArray[np.float64], pd.DataFrame]]":
        """Predicts and explains many rows in bounded memory.

        Args:
            rows, reasons, reading, allow_drift: As for `explain`.

        Yields:
            What `batches` gives, and what `explain` gives for the same rows.
        """
        from fedsim.federation.reasons import reasons_of

        network, encoder = self.table_network("explained"), self.encoder
        for part, features, outputs in self._steps(rows, reading, allow_drift, network):
            found = reasons_of(network, encoder, part, features, outputs, reasons)
            yield encoder.predictions(outputs), found

    def table_network(self, purpose: str) -> DenseNetwork | Boosted:
        """Opens up a built-in table model, and refuses any other.

        Args:
            purpose: What is to be done with it, such as "exported".

        Returns:
            Its weights, in double precision.
        """
        if network := self._network():
            return network
        raise InputError(
            f"Only a linear, mlp or boosted model of a table can be {purpose}, and not a network "
            "of your own or one for images. Its torch module is the model's `module`."
        )

    def _network(self) -> DenseNetwork | Boosted | None:
        if self.card.local_layers:
            raise InputError(
                f"{', '.join(self.card.local_layers)} stayed at the sites, so this is only the "
                "shared part. Name a site with --site, or fedsim.load_model(RUN, site=NAME)."
            )
        if "factory" in self.card.model or not self.columns:
            return None
        return table_network(self.module, [np.array(each.shares) for each in self.encoder.binned])

    def _steps(
        self,
        rows: NewRows,
        reading: ReadingOptions | None,
        allow_drift: bool,
        network: DenseNetwork | Boosted | None,
    ) -> Iterator[tuple[Features, NDArray[Any], NDArray[Any]]]:
        """Some rows as they were read, their features, and their outputs."""
        encoder, classes = self.encoder, len(self.encoder.layout.classes)
        if encoder.layout.is_dataset:
            raise InputError(DATASET_MODEL)
        if encoder.array:
            ready: Features = encoder.features(encoder.read(rows, reading) if reading else rows)
        else:
            ready = encoder.read(rows, reading)
            if not allow_drift:
                check_drift(encoder, ready)
        width = 2 * INTERVALS if self.horizon else encoder.outputs
        step = max(1000, _VALUES_A_BATCH // max(width, math.prod(encoder.input_shape)))
        for start in range(0, max(1, len(ready)), step):
            part = ready[start : start + step]
            features = part if isinstance(part, np.ndarray) else encoder.features(part)
            if network:
                yield part, features, network.outputs(features)
            else:
                yield part, features, outputs_of(self.module, features, classes=classes)

    def save(self, folder: Path) -> None:
        """Writes the files that `load_model` opens.

        Args:
            folder: Where they go. It is made if it is missing.
        """
        folder.mkdir(exist_ok=True)
        if self.card.base:
            fine_tuned.save_trained(self.module, folder)
        else:
            save_weights(self.module, folder / "weights.safetensors")
        (folder / "encoder.json").write_text(self.encoder.model_dump_json(), encoding="utf-8")
        card = self.card.model_dump_json(indent=2, exclude_none=True)
        (folder / "model.json").write_text(card, encoding="utf-8")


def survival_times(horizon: float | None, times: Sequence[float] | None) -> list[float]:
    """The `times`, or else each tenth of the horizon. Raises InputError for any beyond it."""
    if horizon is None:
        raise InputError('Only a survival model has curves. Train one with data.task = "survival".')
    if times is None:
        return [min(horizon, float(f"{horizon * tenth / 10:.12g}")) for tenth in range(1, 11)]
    try:
        asked = np.array(times, np.float64, ndmin=1)
    except (TypeError, ValueError):
        asked = np.zeros(0)
    if asked.ndim != 1 or not asked.size or not ((asked >= 0) & (asked <= horizon)).all():
        raise InputError(
            f"The times must be numbers from 0 to the model's horizon, {horizon:.12g}, not "
            f"{times!r:.80}. For later ones, train with a longer data.horizon."
        )
    return list(dict.fromkeys(asked.tolist()))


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
