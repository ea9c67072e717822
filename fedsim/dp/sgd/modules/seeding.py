"""Seeds every generator that a user's code can draw from, anew for each example.

From a generator that examples share, one more example, or one that draws more numbers, would change
what all the later ones get.
"""

import pickle
import random
import site
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from fedsim.dp.sgd.devices import TORCH_LOCK

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *site.getsitepackages())
_LEAVES = (type, ModuleType, NoneType, str, int, float, torch.Tensor, np.ndarray, *_GENERATORS)
_MOST_PARTS = 100  # a longer list holds examples, and not the steps of a transform


def parts_of(owner: object) -> Iterator[object]:
    """What code can reach by its attributes, closures, short containers and the names it uses."""
    seen: dict[int, object] = {}
    waiting = [owner]
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _within(value)


def _within(value: Any) -> list[object]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return list(parts) if len(parts) <= _MOST_PARTS else []
    if isinstance(value, FunctionType):
        # The code of libraries leads everywhere, and keeps its generators in attributes.
        named = map(value.__globals__.get, value.__code__.co_names if _is_users(value) else ())
        return [value.__closure__, value.__defaults__, *named]
    if isinstance(value, CellType):
        with suppress(ValueError):  # the variable is not yet set
            return [value.cell_contents]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, _LEAVES):
        return []
    methods = (each for kind in type(value).__mro__ for each in vars(kind).values())
    return [
        *getattr(value, "__dict__", {}).values(),
        *(each for each in methods if isinstance(each, FunctionType) and _is_users(each)),
    ]


def _is_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))


def draw_seeds(*shape: int) -> torch.Tensor:
    return torch.randint(1 << 62, shape, device="cpu")


class Seeding:
    """Covers torch's, NumPy's and Python's own generators, and any among the `owners`' parts."""

    def __init__(self, *owners: object) -> None:
        own = (each for each in parts_of(owners) if isinstance(each, _GENERATORS))
        shared = torch.default_generator, np.random, random
        self._generators: list[Any] = [
            *shared,
            *(each for each in own if not isinstance(each, random.SystemRandom)),
        ]
        self._spare = np.random.MT19937(0)

    def other_states(self) -> bytes:
        """Changes when any generator but torch's own is drawn from."""
        return pickle.dumps([_state(each) for each in self._generators[1:]])

    @contextmanager
    def __call__(self, seed: int | None = None) -> Iterator[None]:
        """Seeds them for a block, by default from torch's state, which the trainer keeps secret.

        Afterwards every generator is as it was, less any normal value that NumPy had in hand.
        """
        with TORCH_LOCK:
            seed = int(draw_seeds()) if seed is None else seed
            undo = [_seed(each, seed, n, self._spare) for n, each in enumerate(self._generators)]
            try:
                yield
            finally:
                for each in reversed(undo):
                    each()


def _state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    return state.tolist() if isinstance(state, torch.Tensor) else state


def _seed(generator: Any, seed: int, number: int, spare: np.random.MT19937) -> Callable[[], object]:
    """Gives the call that undoes it. Generators of different numbers draw differently."""
    if isinstance(generator, torch.Generator):
        undo = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed + number)
        return undo
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        before, bits.state = bits.state, type(bits)([seed, number]).state
        return partial(setattr, bits, "state", before)
    if generator is np.random:  # copying its state out and back costs more than a small example
        undo = partial(np.random.set_bit_generator, np.random.get_bit_generator())
        np.random.set_bit_generator(spare)
        generator.seed([*divmod(seed, 1 << 32), number, 0])
    elif hasattr(generator, "getstate"):
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(seed << 32 | number)
    else:
        undo = partial(generator.set_state, generator.get_state())
        generator.seed([*divmod(seed, 1 << 32), number, 0])
    return undo
