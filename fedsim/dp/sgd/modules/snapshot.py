"""Puts back what a user's code has written to its own state."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

_LARGE = 1 << 16
_PLAIN = frozenset({type(None), bool, int, float, str})


class StateSnapshot:
    """The state of some code as it is now, which `restore` or leaving the block puts back.

    That is its attributes, buffers and closures, and the objects, containers, arrays and tensors
    in them. Global variables and files are beyond it. Without `parameters`, their values are not
    copied: under `vmap` no row can be written to them. The caller resets those in `leaving`.
    """

    def __init__(
        self, *owners: object, parameters: bool = True, leaving: Iterable[object] = ()
    ) -> None:
        self._parameters = parameters
        self._containers: list[tuple[Any, Any]] = []
        self._undo: list[Callable[[], None]] = []
        seen, waiting = {id(each): each for each in leaving}, list(owners)
        while waiting:
            if type(value := waiting.pop()) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._parts(value)

    def restore(self) -> None:
        for container, before in self._containers:
            if before or container:
                _refill(container, before)
        for undo in self._undo:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _parts(self, value: Any) -> Any:
        kind: type = type(value)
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
                self._undo.append(_kept(value))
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
        elif not isinstance(value, type) and _holds_state(kind):
            slots = _slot_values(value)
            if _slots(kind):
                self._undo.append(partial(_refill_slots, value, slots))
            return getattr(value, "__dict__", None), *slots.values()
        return ()


@lru_cache(256)
def _holds_state(kind: type) -> bool:
    """Loggers, queues and ledgers serve other threads too. Tables and Datasets are too large."""
    package = str(kind.__module__).partition(".")[0]
    is_foreign = package not in sys.stdlib_module_names and package != "fedsim"
    is_data = issubclass(kind, Sized) and hasattr(kind, "__getitem__")
    is_code = any("__call__" in vars(base) for base in kind.__mro__)
    is_record = is_dataclass(kind) or issubclass(kind, SimpleNamespace)
    return is_code or is_record or (is_foreign and not is_data)


@lru_cache(256)
def _slots(kind: type) -> list[MemberDescriptorType]:
    owners = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for own in owners for each in own.values() if type(each) is MemberDescriptorType]


def _slot_values(value: object) -> dict[MemberDescriptorType, object]:
    found = {}
    kind: type = type(value)
    for slot in _slots(kind):
        with suppress(AttributeError):  # it is not set
            found[slot] = slot.__get__(value)
    return found


def _refill_slots(value: object, before: dict[MemberDescriptorType, object]) -> None:
    for slot in _slot_values(value).keys() - before.keys():
        slot.__delete__(value)
    for slot, content in before.items():
        slot.__set__(value, content)


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _kept(tensor: Tensor) -> Callable[[], None]:
    """The call that puts it back. Large frozen weights are copied only if they are written to."""
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.numel() > _LARGE:
        with suppress(RuntimeError):  # memory that torch does not own
            return partial(_reset_lazily, tensor, torch._lazy_clone(tensor.detach()))
    return partial(_reset_tensor, tensor, tensor.detach().clone())


def _reset_lazily(tensor: Tensor, before: Tensor) -> None:
    address = torch._C._data_address  # type: ignore[attr-defined]
    if address(tensor) != address(before) or tensor.shape != before.shape:
        tensor.data = torch._lazy_clone(before)


def _reset_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.dtype != before.dtype or not torch.equal(tensor, before):
        tensor.data = before.clone()
