"""Gaussian training noise from secret streams, and the rounding that hides its low bits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.dp.randomness import SecretStream

# Noise is made in tiles whose size depends on the vector's length alone, so a stream gives the
# same noise however many steps and other streams are drawn along with it.
_PAIRS_A_TILE = 1 << 14
_PAIRS_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 22}
_CPU = torch.device("cpu")


def gaussian(stream: SecretStream, count: int) -> Tensor:
    """Standard normal float32 values, with tails to 9.3 deviations."""
    return gaussians([stream], steps=1, count=count)[0, 0] if count else torch.empty(0)


def gaussians(
    streams: Sequence[SecretStream], *, steps: int, count: int, device: torch.device = _CPU
) -> Tensor:
    """Standard normal values [streams, steps, count], each row from its own stream."""
    tiles = math.ceil(count / (2 * _PAIRS_A_TILE))
    pairs = 2 * math.ceil(count / (4 * tiles))
    noise = torch.empty(len(streams), steps * tiles, 2, pairs, device=device)
    tiles_at_once = _PAIRS_AT_ONCE[device.type] // pairs
    streams_at_once = max(1, tiles_at_once // (steps * tiles))
    for first in range(0, len(streams), streams_at_once):
        group = slice(first, first + streams_at_once)
        for tile in range(0, steps * tiles, tiles_at_once):
            part = noise[group, tile : tile + tiles_at_once]
            bits = np.empty((*part.shape[:2], 3 * pairs), np.int32)
            for stream, own_bits in zip(streams[group], bits, strict=True):
                stream.fill(own_bits)
            _box_muller(bits, out=part)
    return noise.view(len(streams), steps, -1)[..., :count]


def _box_muller(bits: NDArray[np.int32], *, out: Tensor) -> None:
    """Two normal values from a 63-bit radius and a 32-bit angle."""
    pairs = out.shape[-1]
    words = bits[..., : 2 * pairs].view(np.int64), bits[..., 2 * pairs :]
    # On a CPU, NumPy's logarithms and sines take a third of the time of torch's.
    arrays: Any = np if out.is_cpu else torch
    into: Any = out.numpy() if out.is_cpu else out
    radius, angle = (
        each.astype(np.float32) if out.is_cpu else torch.from_numpy(each).to(out.device).float()
        for each in words
    )
    # The square of a uniform value u, so that minus its logarithm is -2 ln u.
    radius *= 2.0**-63
    radius *= radius
    radius += 2.0**-126
    arrays.sqrt(arrays.negative(arrays.log(radius, out=radius), out=radius), out=radius)
    angle *= math.pi * 2.0**-31
    arrays.multiply(arrays.cos(angle), radius, out=into[..., 0, :])
    arrays.multiply(arrays.sin(angle, out=angle), radius, out=into[..., 1, :])


def round_to_noise_grid(
    values: NDArray[np.floating[Any]],
    deviation: float | NDArray[np.floating[Any]],
    *,
    in_place: bool = False,
) -> NDArray[np.floating[Any]]:
    """Rounds noisy values to the power of two between 1/2048 and 1/1024 of their noise.

    The last bits of a floating-point sum can show what the noise was added to (Mironov 2012).
    `deviation` broadcasts against `values`; where it is 0, they are left as they are.
    """
    noisy = np.asarray(deviation) > 0
    if not noisy.any():
        return values
    with np.errstate(all="ignore"):  # a diverged job's values stay huge or non-finite
        grid = np.ldexp(1.0, np.maximum(np.frexp(deviation)[1] - 11, -126)).astype(values.dtype)
        where = True if noisy.all() else noisy
        rounded = values if in_place else values.copy()
        np.multiply(values, 1 / grid, out=rounded, where=where)
        np.rint(rounded, out=rounded, where=where)
        np.multiply(rounded, grid, out=rounded, where=where)
        rounded += 0.0  # the sign of a zero is one more low bit
    return rounded


def seed_torch(stream: SecretStream, device: torch.device) -> None:
    """Makes dropout and other random layers draw from a secret state.

    Masks are dealt by position in the batch, so one who knew them could tell that a row had
    shifted the others. The CPU generator keeps 32 bits of a seed, so its whole state is set.
    """
    generator = torch.default_generator.manual_seed(0)
    state = generator.get_state()
    stream.fill(state.numpy()[24 : 24 + 624 * 8])  # the Mersenne Twister's words
    generator.set_state(state)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(int(stream.words(1)[0]))
