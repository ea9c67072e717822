"""A fitted generator: drawing rows from it, and its file."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError, safe_open

from fedsim import durable
from fedsim.dp import accounting
from fedsim.dp.events import Event, checked_count, event_from_dict
from fedsim.dp.synthetic.columns.domain import Domain
from fedsim.dp.synthetic.graphical.bayesian_network import BayesianNetwork
from fedsim.dp.synthetic.methods.base import JointModel
from fedsim.dp.synthetic.methods.copula import GaussianCopula
from fedsim.dp.synthetic.methods.decoder import Decoder
from fedsim.dp.synthetic.settings import Method
from fedsim.errors import InputError
from fedsim.settings import Settings, parse

MOST_VALUES = 10**9
_ROWS_A_BLOCK = 200_000
_CARD_KEY = "fedsim.generator"


class GeneratorPrivacy(Settings):
    """The guarantee for one `unit`, for its events' neighbours. With no epsilon there is none.

    Across sites, where `noise` says who added it, it is each site's guarantee; `central_kinds` says
    that the columns' kinds were found from all sites' rows in one place. `reproducible` says that
    the caller supplied the noise: whoever can repeat that stream can remove it.
    """

    epsilon: float | None
    delta: float
    events: tuple[dict[str, Any], ...]
    reproducible: bool = False
    sites: int | None = None  # only in files from 0.1.0
    noise: str | None = None
    central_kinds: bool = False
    unit: str = "row"

    @classmethod
    def of(cls, events: Sequence[Event], *, delta: float, **facts: Any) -> Self:
        epsilon = accounting.epsilon(events, delta=delta)
        stored = tuple(event.to_dict() for event in events)
        return cls(
            epsilon=epsilon if epsilon < math.inf else None, delta=delta, events=stored, **facts
        )

    @property
    def private(self) -> bool:
        return self.epsilon is not None and not self.reproducible

    def __str__(self) -> str:
        if self.epsilon is None:
            return "NOT PRIVATE: no noise was added"
        terms = f"epsilon {self.epsilon:.4g}, delta {self.delta:g}, for one {self.unit}"
        if self.noise:
            terms += f" at any site, with {self.noise} noise"
        if any(event.get("neighbours") == "blank" for event in self.events):
            terms += "; which site holds a row, and each site's size, are not hidden"
        if self.central_kinds:
            terms += "; undeclared kinds of column were found centrally, within this cost"
        return f"NOT PRIVATE: the noise can be repeated ({terms})" if self.reproducible else terms


class GeneratorCard(Settings):
    """Everything in a generator but the joint model's numbers."""

    format: Literal[1] = 1
    method: Method = Field(discriminator="name")
    privacy: GeneratorPrivacy
    domain: Domain
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Generator:
    """Holds only what the guarantee covers, so it and any number of its rows may be shared.

    Attributes:
        card: Its method, guarantee and columns.
        model: The joint distribution of the columns' cells.
    """

    card: GeneratorCard
    model: JointModel

    @property
    def privacy(self) -> GeneratorPrivacy:
        """The guarantee, which prints as a sentence."""
        return self.card.privacy

    @property
    def events(self) -> tuple[Event, ...]:
        """What the fit cost, for an accountant."""
        return tuple(map(event_from_dict, self.privacy.events))

    @property
    def notes(self) -> tuple[str, ...]:
        """What the noise hid, such as rare categories. They may be shared too."""
        return self.card.notes

    @property
    def rows(self) -> int:
        """The declared number of rows, or else a noisy count."""
        return round(self.card.domain.rows)

    def __repr__(self) -> str:
        shape = f"{len(self.card.domain.columns)} columns"
        return f"<Generator: {self.card.method.name}, {shape}, {self.privacy}>"

    def sample(self, rows: int | None = None, *, seed: int | None = None) -> pd.DataFrame:
        """Synthetic rows, at no further cost in privacy.

        Args:
            rows: How many. By default, `self.rows`.
            seed: Makes the draw repeatable. It need not be secret.

        Returns:
            A table with the real one's columns, in their order.
        """
        domain = self.card.domain
        count = self.rows if rows is None else checked_rows(rows, len(domain.columns))
        rng = np.random.default_rng(None if seed is None else checked_count("seed", seed))
        cells = np.empty((len(domain.columns), count), np.min_scalar_type(max(domain.sizes)))
        for block in np.array_split(cells, math.ceil(count / _ROWS_A_BLOCK) or 1, axis=1):
            block[:] = self.model.sample(block.shape[1], rng)
        return domain.decode(cells, rng)

    def save(self, path: str | Path) -> Path:
        """Writes one safetensors file, whose header holds the card as JSON.

        Args:
            path: The file. Its folder is made if need be.

        Returns:
            That path.
        """
        arrays = {name: np.ascontiguousarray(a) for name, a in self.model.arrays().items()}
        contents = safetensors.numpy.save(arrays, {_CARD_KEY: self.card.model_dump_json()})
        path = Path(path)
        with durable.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_atomically(path, contents)
        return path


def checked_rows(rows: int, columns: int) -> int:
    if checked_count("rows", rows) * columns > MOST_VALUES:
        raise InputError(
            f"{rows:,} rows of {columns} columns is more than {MOST_VALUES:,} values. "
            "Save the generator and draw them in parts."
        )
    return int(rows)


def load(path: str | Path) -> Generator:
    """Reads a file that `Generator.save` wrote. Nothing in it is run or unpickled.

    Args:
        path: The file.

    Returns:
        The generator.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp import synthetic
        >>> saved = synthetic.fit(pd.DataFrame({"ward": ["A"] * 999}), epsilon=3).save("generator")
        >>> synthetic.load(saved).sample(2).ward.tolist()
        ['A', 'A']
    """
    try:
        with safe_open(path, "numpy") as stored:
            header = json.loads((stored.metadata() or {})[_CARD_KEY])
            arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        card = parse(GeneratorCard, header, source=str(path))
        generator = Generator(card, _model(card, arrays))
        if not all(np.isfinite(each).all() for each in arrays.values()):
            raise ValueError("a number is not finite")
        generator.sample(2, seed=0)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'no such file'}.") from None
    except (SafetensorError, LookupError, TypeError, ValueError):
        raise InputError(f"{path} is not a saved generator, or is damaged.") from None
    return generator


def _model(card: GeneratorCard, arrays: Mapping[str, NDArray[Any]]) -> JointModel:
    match card.method.name:
        case "copula":
            return GaussianCopula.from_arrays(card.domain.sizes, arrays)
        case "tvae" | "ctgan":
            return Decoder.from_arrays(card.domain.sizes, arrays)
        case _:
            return BayesianNetwork.from_arrays(card.domain.sizes, arrays)
