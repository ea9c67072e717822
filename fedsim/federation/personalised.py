"""A site's own model: the shared one, blended with what the site's rows taught without privacy.

Of a `model/`'s files, its folder has only the card at the top, so nothing can take it for one.
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, NoReturn, Self

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.encoder import VALUES_A_BLOCK
from fedsim.data.options import ReadingOptions
from fedsim.data.population import Features
from fedsim.dp.floats import Floats
from fedsim.errors import InputError
from fedsim.federation.drift import check_drift
from fedsim.federation.folder import LEDGER
from fedsim.federation.model import SHARED_FOLDER, Model, ModelCard, NewRows
from fedsim.federation.statement import Epsilon, Record
from fedsim.models.forest import Forest
from fedsim.reprs import abridged

STAYS = (
    "It is personalised: it learnt from one site's own rows with no privacy, and can reveal them. "
    "Keep it at that site, as you would the rows."
)
NOTICE = "NOT-PRIVATE.txt"
_OWN_ENCODER, _OWN_WEIGHTS = "own-encoder.json", "own-weights.safetensors"
_OF_SHARED_FOLDERS = ("statement.html", "weights.safetensors", LEDGER, "privacy.json")
_ENOUGH_TO_KNOW_COLUMNS = 60  # rows
_LEAST_PROBABILITY = 1e-12


class Personalisation(Record):
    """How a model was personalised, and what cross-validation found, exactly."""

    rows: int
    people: int | None
    weights: dict[str, float]  # of "shared", and of the site's "boosting" and "linear" if they help
    # On the site's rows: "shared", "boosting", "linear" and "personalised", each with its scores.
    scores: dict[str, dict[str, float]]
    unseen: bool  # whether the rows were said to be new to the shared model
    notes: tuple[str, ...] = ()


class PersonalisedCard(ModelCard):
    """`model.json`. A fedsim that knows nothing of personalising refuses its format."""

    format: Literal["personalised-1"] = "personalised-1"  # type: ignore[assignment]
    private: Literal[False] = False
    not_private_because: str = STAYS
    epsilon: Epsilon = math.inf
    delta: float = 1.0
    personalised: Personalisation

    @classmethod
    def over(cls, shared: ModelCard, how: Personalisation) -> Self:
        """The card of a model that is made from the `shared` one. It keeps no guarantee."""
        return cls(model=shared.model, unit=shared.unit, personalised=how)


def scores_of(predictions: Floats, encoder: Encoder) -> Floats:
    """Probabilities or values, as the [rows, outputs] that `encoder.predictions` would take."""
    if encoder.layout.classes:
        return np.log(np.maximum(predictions, _LEAST_PROBABILITY))
    return (predictions[:, None] - encoder.target.centre) / encoder.target.deviation


@dataclass(frozen=True)
class OwnPart:
    """Adds `intercept`, the weighted shared score, and `slopes` and `forest` on its features."""

    encoder: Encoder
    shared_weight: Floats  # [1]
    intercept: Floats
    slopes: Floats
    forest: Forest

    __repr__ = abridged

    def predictions(self, shared: Floats | None, rows: Features) -> Floats:
        """For `rows`, of which the shared model gave the predictions `shared`."""
        scores = np.tile(self.intercept, (len(rows), 1))
        if shared is not None:
            scores += self.shared_weight * scores_of(shared, self.encoder)
        step = max(1000, VALUES_A_BLOCK // max(1, len(self.slopes)))
        for start in range(
            0, len(rows) if self.slopes.any() or self.forest.sizes.size else 0, step
        ):
            features = self.encoder.features(rows[start : start + step])
            scores[start : start + step] += features @ self.slopes
            self.forest.add_to(scores[start : start + step], features)
        return self.encoder.predictions(scores)

    def save(self, folder: Path) -> None:
        """Writes its two files."""
        arrays = {n: each for n, each in vars(self).items() if isinstance(each, np.ndarray)}
        (folder / _OWN_WEIGHTS).write_bytes(save(arrays | vars(self.forest)))
        (folder / _OWN_ENCODER).write_text(self.encoder.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Raises ValueError or KeyError if the files do not make one."""
        encoder = Encoder.model_validate_json((folder / _OWN_ENCODER).read_bytes())
        arrays = load((folder / _OWN_WEIGHTS).read_bytes())
        forest = Forest(**{field.name: arrays[field.name] for field in fields(Forest)})
        features, outputs = len(encoder.feature_names), encoder.outputs
        shapes = {"shared_weight": (1,), "intercept": (outputs,), "slopes": (features, outputs)}
        if not forest.fits(features=features, outputs=outputs) or not all(
            arrays[n].shape == shape and np.isfinite(arrays[n]).all() for n, shape in shapes.items()
        ):
            raise ValueError("its arrays do not fit together")
        return cls(encoder, forest=forest, **{name: arrays[name] for name in shapes})


@dataclass(frozen=True, repr=False)
class PersonalisedModel(Model):
    """A model that stays at one site. It predicts as any `Model` does, and is not private.

    Args:
        module: The shared model's network, which is only a part of this one.
        encoder: The shared model's, by which rows are read.
        card: Says that it is not private. Its `personalised` has the weights and the scores.
        shared: The model that it was made from, as it was.
        own: What the site's rows added.

    Example:
        >>> import fedsim
        >>> import numpy as np
        >>> import pandas as pd
        >>> table = pd.DataFrame({"dose": np.arange(400) % 20, "ill": np.arange(400) % 20 > 8})
        >>> shared = fedsim.run(table, target="ill", engine="local").model
        >>> own = fedsim.personalise(shared, table[:100])
        >>> own.card.private, own.shared.card.private
        (False, True)
    """

    card: PersonalisedCard
    shared: Model
    own: OwnPart

    def batches(
        self, rows: NewRows, *, reading: ReadingOptions | None = None, allow_drift: bool = False
    ) -> Iterator[Floats]:
        """Predicts for many rows in bounded memory.

        Args:
            rows: A DataFrame or a table's path, with columns in any order; or an array.
            reading: What a file of `rows` leaves open, such as its decimal mark.
            allow_drift: Go on even if a column is plainly unlike the site's own rows.

        Yields:
            Probabilities or values.
        """
        table, start = self.encoder.read(rows, reading), 0
        if not allow_drift:
            knows_enough = self.card.personalised.rows >= _ENOUGH_TO_KNOW_COLUMNS
            check_drift(self.own.encoder if knows_enough else self.encoder, table)
        for batch in self.shared.batches(table, allow_drift=True):
            yield self.own.predictions(batch, table[start : (start := start + len(batch))])

    def table_network(self, purpose: str) -> NoReturn:
        """Refuses, since the shared network alone would pass for the whole model.

        Args:
            purpose: What was to be done with it, such as "exported".

        Returns:
            Never.
        """
        raise InputError(
            f"A personalised model cannot be {purpose}: it blends several, and must stay at its "
            f"site. The shared model within it can be, from its {SHARED_FOLDER}/ (`model.shared`)."
        )

    def save(self, folder: Path) -> None:
        """Writes the files that `load_model` opens, all or none, for their owner alone to read.

        Args:
            folder: A new or empty folder, outside any run's and any shared model's.
        """
        check_own_folder(folder := Path(folder))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder.parent) as scratch:
            (new := Path(scratch) / "new").mkdir(mode=0o700)
            self.shared.save(new / SHARED_FOLDER)
            self.own.save(new)
            (new / NOTICE).write_text(f"Do not share this model. {STAYS}\n", encoding="utf-8")
            (new / "model.json").write_text(self.card.model_dump_json(indent=2), encoding="utf-8")
            if folder.exists():
                folder.resolve().rmdir()
            new.rename(folder.resolve())


def check_own_folder(folder: Path) -> None:
    """Refuses a folder that is in use, or where the model could be shared by mistake."""
    path = folder.resolve()
    for parent in path.parents:
        if any((parent / name).is_file() for name in _OF_SHARED_FOLDERS):
            raise InputError(
                f"{folder} is inside {parent}, which holds a run or a model that may be shared. A "
                "personalised model must stay at its site: choose a folder outside it."
            )
    if path.name.casefold() in ("model", "release"):
        raise InputError(
            f"A folder named {path.name} is one that may be shared, and a personalised model may "
            "not. Choose another name."
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{folder} is in use, and nothing is overwritten. Choose a new folder.")
    if path == Path.cwd():
        raise InputError("The model needs a folder of its own. Name a new one.")


def load_personalised(folder: Path, shared: Model) -> PersonalisedModel:
    """The model in `folder`, over the `shared` one that the folder also holds."""
    try:
        card = PersonalisedCard.model_validate_json((folder / "model.json").read_bytes())
        own = OwnPart.load(folder)
        if own.encoder.layout != shared.encoder.layout:
            raise ValueError("it is of another shared model")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (ValidationError, SafetensorError, ValueError, KeyError):
        raise InputError(f"The model in {folder} is damaged, or from a newer fedsim.") from None
    return PersonalisedModel(shared.module, shared.encoder, card, shared, own)
