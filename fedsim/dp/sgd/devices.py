"""Where training runs, and at what precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fedsim.errors import InputError

# torch's generators and precision belong to the process.
TORCH_LOCK = threading.RLock()


def warm_allocator() -> None:
    """Frees one large block that was never touched, as any program with a large tensor does.

    glibc gives freed memory back to the system until it has seen that, and each step would then
    fault its tensors in again. No setting is changed, and at most 64 MB more are kept.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def find_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name!r}, but torch finds no such GPU here. Use 'cpu'.")
    return torch.device(name if index else kind)


def generator_of(device: torch.device) -> torch.Generator:
    """The one that random layers draw from."""
    if device.type == "cpu":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    generator: torch.Generator = torch.cuda.default_generators[index]
    return generator


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """Leaves torch's generators as they were, so random layers repeat their draws afterwards."""
    with TORCH_LOCK, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switches off TF32, bfloat16 and autocast, whose errors of 1e-3 would outgrow a clip norm."""
    backends: Any = torch.backends
    if device.type == "cuda":
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    else:
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def rounding(device: torch.device, *, coarse: bool) -> torch.autocast:
    """For a block whose products are in bfloat16 if it is `coarse`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=coarse, cache_enabled=False)
