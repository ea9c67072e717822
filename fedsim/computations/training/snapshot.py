"""A strategy's state as JSON and arrays, so that a checkpoint needs no pickle.

Numbers, text, arrays, tensors, Flower's records, random generators and containers are saved whole.
Any other object is put back into the one that the strategy's constructor made, since a file never
chooses a class. Where that cannot be done, resuming is refused.
"""

import copyreg
import hashlib
import logging
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Generator
from itertools import chain, repeat
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from numpy.typing import NDArray
from torch import nn

from fedsim.clients.messages import pack, unpack
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.strategies import reuse

Arrays = dict[str, NDArray[Any]]

_SEQUENCES: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {
    each.__name__: each
    for each in (dict, OrderedDict, Counter, defaultdict, ConfigRecord, MetricRecord)
}
_FACTORIES = {each.__name__: each for each in (int, float, list, dict, set, deque)}
_STATELESS = (FunctionType, MethodType, ModuleType, type, logging.Logger, Plan)
_ABSENT = object()


def snapshot(owner: object, arrays: Arrays) -> dict[str, Any]:
    """The state as JSON values, which refer to what this adds to `arrays`."""
    return _Writer(owner, arrays).attributes(owner)


def restore(owner: object, state: dict[str, Any], arrays: Arrays) -> None:
    """Raises InputError, naming the attribute, if some of the state cannot be put back."""
    reader, made = _Reader(owner, arrays), _state_of(owner)
    for name, value in state.items():
        try:
            vars(owner)[name] = reader.read(value, made.get(name, _ABSENT))
        except _LostError as error:
            raise InputError(
                f"This run cannot be resumed: {type(owner).__name__}.{name} held a {error}, which "
                "a checkpoint cannot put back. Start a new run, and keep such state in numbers, "
                "arrays and containers, or in objects that the strategy's constructor makes."
            ) from None


class _LostError(Exception):
    """Names the type of a value that cannot be put back."""


def _state_of(owner: object) -> dict[str, Any]:
    """Its attributes, with the containers that it keeps on its class."""
    on_class = {
        name: value
        for name, value in vars(type(owner)).items()
        if not name.startswith("_") and isinstance(value, list | dict | set | deque | np.ndarray)
    }
    return {
        name: value for name, value in (on_class | vars(owner)).items() if name != reuse.ATTRIBUTE
    }


def _is_its_attributes(value: Any) -> bool:
    """Whether pickle would save the object's `__dict__` and nothing else."""
    try:
        make, arguments, *rest = value.__reduce_ex__(2)
    except Exception:  # a user's object may fail in any way
        return False
    return (
        make is vars(copyreg)["__newobj__"]
        and len(arguments) == 1
        and hasattr(value, "__dict__")
        and isinstance(rest[0], dict | None)
        and not any(rest[1:])
    )


def _digest(value: Any) -> str:
    """Tells whether a value has changed. A lock or an open file holds no state of the run's."""
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except Exception:
        return type(value).__name__


class _Writer:
    """A value met again is saved as its number, so that what was one object stays one."""

    def __init__(self, owner: object, arrays: Arrays) -> None:
        self._arrays, self._numbers, self._alive = arrays, {id(owner): 0}, [owner]

    def attributes(self, owner: object) -> dict[str, Any]:
        state = _state_of(owner)
        if "server_state" in vars(type(owner)):  # declared, by this very class and by its bases
            declared = [vars(each).get("server_state", ()) for each in type(owner).__mro__]
            state = {name: state[name] for name in chain(*declared) if name in state}
        return {name: self._write(value) for name, value in state.items()}

    def _write(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) not in (tuple, frozenset):
            if id(value) in self._numbers:
                return ["same", self._numbers[id(value)]]
            self._numbers[id(value)] = len(self._numbers)
            self._alive.append(value)  # or another could take its id
        return self._parts(value)

    def _parts(self, value: Any) -> list[Any]:
        kind, write = type(value).__name__, self._write
        if type(value) is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, ArrayRecord):
            return ["record", write({name: unpack(each) for name, each in value.items()})]
        if isinstance(value, Array):
            return ["flower array", write(unpack(value))]
        if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
            return ["tensor", write(value.detach().cpu().numpy()), value.requires_grad]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return ["scalar", write(np.asarray(value))]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            name = f"strategy.{len(self._arrays)}"
            self._arrays[name] = np.require(value, requirements="C")
            return ["array", name]
        if type(value) in _SEQUENCES.values():
            plain = all(type(each) is int for each in value)
            items = list(value) if plain else [write(each) for each in value]
            return [kind, items, *([value.maxlen] if kind == "deque" else [])]
        if type(value) in _MAPPINGS.values():
            default = getattr(value, "default_factory", None)
            named = [getattr(default, "__name__", "function")] if default else []
            return [kind, write(list(value)), write(list(value.values())), *named]
        if type(value) is random.Random:
            return ["random", write(value.getstate())]
        if type(value) is np.random.Generator:
            return ["generator", write(value.bit_generator.state)]
        if type(value) is np.random.RandomState:
            return ["random state", write(value.get_state())]
        if isinstance(value, _STATELESS):
            return ["as made", kind, None]
        if isinstance(value, Generator):
            return ["lost", kind]
        if _is_its_attributes(value):
            return ["object", kind, self.attributes(value)]
        return ["as made", kind, _digest(value)]


class _Reader:
    """Numbers values as the writer did. `made` is what the constructor left in a value's place."""

    def __init__(self, owner: object, arrays: Arrays) -> None:
        self._arrays, self._values = arrays, [owner]

    def read(self, saved: Any, made: Any = _ABSENT) -> Any:
        if not isinstance(saved, list):
            return saved
        if saved[0] == "same":
            if self._values[saved[1]] is _ABSENT:
                raise _LostError("container that holds itself")
            return self._values[saved[1]]
        if saved[0] in ("tuple", "frozenset"):
            return self._from_parts(saved, made)
        number = len(self._values)
        self._values.append(made if saved[0] == "object" else _ABSENT)
        self._values[number] = self._from_parts(saved, made)
        return self._values[number]

    def _from_parts(self, saved: list[Any], made: Any) -> Any:
        match saved:
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["array", name]:
                return self._arrays[name]
            case ["record", inner]:
                return pack(self.read(inner))
            case ["flower array", inner]:
                return Array(self.read(inner))
            case ["scalar", inner]:
                return self.read(inner)[()]
            case ["tensor", inner, *learns]:
                tensor = torch.tensor(self.read(inner))
                if not isinstance(made, nn.Parameter):
                    return tensor.requires_grad_(any(learns))
                made.data = tensor.to(made.device)
                return made
            case [kind, items, *limit] if kind in _SEQUENCES:
                before = made if isinstance(made, list | tuple | deque) else ()
                places = chain(before, repeat(_ABSENT))
                return _SEQUENCES[kind](list(map(self.read, items, places)), *limit)
            case [kind, keys, values, *default] if kind in _MAPPINGS:
                return self._mapping(kind, self.read(keys), values, default, made)
            case ["random", inner]:
                numbers = random.Random()
                numbers.setstate(self.read(inner))
                return numbers
            case ["generator", inner]:
                state = self.read(inner)
                kinds: Any = {
                    each.__name__: each for each in np.random.BitGenerator.__subclasses__()
                }
                bits = kinds[state["bit_generator"]]()
                bits.state = state
                return np.random.Generator(bits)
            case ["random state", inner]:
                legacy = np.random.RandomState()
                legacy.set_state(self.read(inner))
                return legacy
            case ["object", kind, attributes] if type(made).__name__ == kind:
                own = _state_of(made)
                for name, value in attributes.items():
                    vars(made)[name] = self.read(value, own.get(name, _ABSENT))
                return made
            case ["as made", kind, digest] if type(made).__name__ == kind and made is not _ABSENT:
                if digest is None or digest == _digest(made):
                    return made
        raise _LostError(saved[1])

    def _mapping(
        self, kind: str, keys: list[Any], values: Any, default: list[str], made: Any
    ) -> Any:
        before = made if isinstance(made, dict) else {}
        read = self.read(values, [before.get(key, _ABSENT) for key in keys])
        mapping = _MAPPINGS[kind]()
        for key, value in zip(keys, read, strict=True):
            mapping[key] = value
        for name in default:
            mapping.default_factory = getattr(made, "default_factory", _FACTORIES.get(name))
            if mapping.default_factory is None:
                raise _LostError(kind)
        return mapping
