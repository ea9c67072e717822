"""Records the torch calls that a user's code makes on ONE made-up example.

The record is a function of one example, so running it for many cannot mix them, and it has no
state in which to remember one. It is made under `torch.func.vmap`, which refuses any code whose
course or shapes depend on the example's values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from fedsim.dp.sgd.devices import generator_of, same_draws
from fedsim.dp.sgd.modules.isolation import under_vmap
from fedsim.dp.sgd.modules.seeding import Seeding

# Questions whose answers are the same for every example and every step.
_FORM = {
    *("__get__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "type"),
    *("is_floating_point", "is_complex", "is_contiguous", "element_size", "get_device"),
}
# Tensors lie otherwise in memory when the record is run.
_STAND_INS: dict[Any, Any] = {
    Tensor.view: Tensor.reshape,
    Tensor.view_as: Tensor.reshape_as,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
}
_LARGE = 1 << 16


@dataclass(eq=False)
class Symbol:
    """A tensor that varies with the example, the trainable weights or a random draw."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    learns: bool  # whether a gradient passes through it
    weight: Tensor | None = None  # the trainable parameter that it is


@dataclass(eq=False)
class Call:
    """One call. Its arguments are flattened to `leaves`, which are symbols and constants."""

    function: Callable[..., Any]
    leaves: list[Any]
    spec: TreeSpec
    results: list[Symbol]
    writes: bool  # to its first argument, which is then its result
    is_random: bool

    @property
    def sources(self) -> list[Symbol]:
        return [each for each in self.leaves if isinstance(each, Symbol)]

    def run(self, known: dict[Symbol, Tensor]) -> None:
        leaves = [known[each] if isinstance(each, Symbol) else each for each in self.leaves]
        if self.writes:
            leaves[0] = leaves[0].clone()
        arguments, keywords = tree_unflatten(leaves, self.spec)
        with torch.set_grad_enabled(any(each.learns for each in self.results)):
            found = self.function(*arguments, **keywords)
        known.update(zip(self.results, _tensors(leaves[0] if self.writes else found), strict=True))


@dataclass
class Trace:
    inputs: list[Symbol]
    calls: list[Call]
    outputs: list[Symbol]
    spec: TreeSpec  # of the outputs

    def constants(self) -> set[Tensor]:
        return {each for call in self.calls for each in call.leaves if isinstance(each, Tensor)}


class UntraceableError(Exception):
    """The code does something that a record of its calls would miss."""


def trace(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    *,
    weights: Iterable[Tensor],
    owners: object,
    seeding: Seeding,
) -> Trace:
    """Records `function` of `inputs`, each a batch of one, or raises. `owners` hold its state."""
    weights = list(weights)
    try:
        return _trace(function, inputs, weights, owners, seeding)
    except Exception:  # a user's code may fail in any way
        with _as_if_compiling():
            return _trace(function, inputs, weights, owners, seeding)


@contextmanager
def _as_if_compiling() -> Iterator[None]:
    """Libraries such as transformers then skip the short cuts that look at a mask's values."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def _trace(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    weights: list[Tensor],
    owners: object,
    seeding: Seeding,
) -> Trace:
    device = inputs[0].device
    recorder, found = _Recorder(weights, device), []

    def record(*example: Tensor) -> Tensor:
        given = [recorder.add(each) for each in example]
        with recorder:
            outputs = function(*example)
        leaves, spec = tree_flatten(outputs)
        symbols = [recorder.symbol(each) for each in leaves]
        if recorder.fault or not all(isinstance(each, Symbol) for each in symbols):
            raise UntraceableError(recorder.fault or "An output is constant.")
        found.append(Trace(given, _needed(recorder.calls, symbols), symbols, spec))
        return example[0]

    states = seeding.other_states()
    with same_draws(device), under_vmap(owners), torch.enable_grad():
        torch.func.vmap(record, randomness="different")(*(each[None].clone() for each in inputs))
    if states != seeding.other_states():
        raise UntraceableError("A draw from Python or NumPy would be the same ever after.")
    return found[0]


def _needed(calls: list[Call], outputs: list[Symbol]) -> list[Call]:
    wanted, kept = set(outputs), []
    for call in reversed(calls):
        if wanted.intersection(call.results):
            wanted.update(call.sources)
            kept.append(call)
    return kept[::-1]


class _Recorder(TorchFunctionMode):
    """A `fault` is noted and not raised, since the user's code might catch it."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self._generator = generator_of(device)
        self.calls: list[Call] = []
        self.fault = ""
        # A tensor is held so that its id is not used again.
        self._known: dict[int, tuple[Symbol, object, Tensor]] = {}
        for weight in weights:
            self.add(weight).weight = weight

    def add(self, tensor: Tensor) -> Symbol:
        symbol = Symbol(
            tensor.shape, tensor.dtype, tensor.device, debug_unwrap(tensor).requires_grad
        )
        self._known[id(tensor)] = symbol, _version(tensor), tensor
        return symbol

    def symbol(self, leaf: Any) -> Any:
        """What stands for an argument in the record."""
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) in self._known:
            symbol, version, _ = self._known[id(leaf)]
            if version != _version(leaf):
                self.fault = "A tensor was changed through a view of it, or in its shape."
            return symbol
        if _is_batched(leaf) or (leaf.requires_grad and not leaf.is_leaf):
            self.fault = "A tensor was made out of torch's sight."
        is_lasting = isinstance(leaf, nn.Parameter) or leaf.numel() > _LARGE
        return leaf if is_lasting and not leaf.requires_grad else leaf.detach().clone()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is functional.multi_head_attention_forward and _redispatch is not None:
            with self:  # to find the dense layers within
                return _redispatch(func, types, args, kwargs)
        leaves, spec = tree_flatten((args, kwargs))
        tensors = _tensors(leaves)
        versions = [_version(each) for each in tensors]
        fault, symbols = self.fault, [self.symbol(each) for each in leaves]
        drawn = self._draws()
        found = func(*args, **kwargs)
        results, writes = _tensors(found), versions != [_version(each) for each in tensors]
        if not results and name in _FORM:
            self.fault = fault
        elif any(id(each) in self._known or _is_batched(each) for each in (*tensors, *results)):
            if writes:
                results = tensors[:1]
                if "out" in kwargs or args[0] is not results[0] or not _is_batched(args[0]):
                    self.fault = f"{name} writes to something that outlasts an example."
                if debug_unwrap(results[0]).requires_grad and not torch.is_grad_enabled():
                    self.fault = f"{name} writes behind the back of autograd."
            elif any(found is each for each in tensors):
                return found  # as from dropout that is switched off
            is_cast = any(torch.is_autocast_enabled(each.device.type) for each in results)
            if not results or is_cast or "as_strided" in name:
                self.fault = f"{name} cannot be recorded."
            if not any(isinstance(each, torch.dtype) for each in leaves):
                func = _STAND_INS.get(func, func)
            made, is_random = [*map(self.add, results)], drawn != self._draws()
            self.calls.append(Call(func, symbols, spec, made, writes, is_random))
        return found

    def _draws(self) -> bytes:
        return self._generator.get_state().numpy().tobytes()


_redispatch = getattr(torch.overrides, "redispatch_function", None)  # not in every torch


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _is_batched(tensor: Tensor) -> bool:
    return debug_unwrap(tensor) is not tensor


def _version(tensor: Tensor) -> object:
    """Changes whenever the tensor, or a view of it, is changed in place."""
    whole = debug_unwrap(tensor)
    return whole._version, whole.requires_grad, tensor.shape
