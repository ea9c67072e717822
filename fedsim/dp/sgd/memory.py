"""Takes back whatever a user's model, loss or correction keeps of the values that it was given."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = frozenset({type(None), bool, int, float, str})


class Memory:
    """The state of some code as it is now, which `forget` or leaving the block puts back.

    That is its attributes, buffers and closures, and the containers, arrays and tensors in them.
    Global variables and files are beyond it. Without `parameters`, their values are not copied:
    under `vmap` no row can be written to them.
    """

    def __init__(self, *owners: object, parameters: bool = True) -> None:
        self._parameters = parameters
        self._seen: dict[int, object] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._undo: list[Callable[[], None]] = []
        for owner in owners:
            self._note(owner)

    def forget(self) -> None:
        for container, before in self._containers:
            if before or container:
                _refill(container, before)
        for undo in self._undo:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()

    def _note(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part in self._parts(value):
            self._note(part)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            return value.values()
        if isinstance(value, list | deque | set):
            self._containers.append((value, list(value)))
            return value
        if isinstance(value, tuple):
            return value
        if isinstance(value, Tensor):
            wanted = self._parameters or not isinstance(value, nn.Parameter)
            if wanted and value.layout == torch.strided:
                self._undo.append(partial(_reset_tensor, value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, CellType):
            with suppress(ValueError):  # the variable is not yet set
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return (value.cell_contents,)
        elif isinstance(value, FunctionType):
            return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        elif isinstance(value, MethodType):
            return value.__func__, getattr(value.__self__, "__dict__", None)
        elif isinstance(value, partial):
            return value.func, value.args, value.keywords
        elif not isinstance(value, type) and (
            callable(value) or is_dataclass(value) or isinstance(value, SimpleNamespace)
        ):
            return (getattr(value, "__dict__", None),)
        return ()


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _reset_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.dtype != before.dtype or not torch.equal(tensor, before):
        tensor.data = before.clone()
