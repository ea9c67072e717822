"""Mironov's attack (2012) on Laplace noise that is drawn and added in floating point.

A sampler that takes the logarithm of a uniform double can give only some doubles, and which ones
depends on the value that the noise is added to. One output can so rule a true value out.
"""

import numpy as np
from numpy.typing import ArrayLike

from fedsim.dp.attacks.arguments import Flags, checked_scores, generator
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_size, checked_whole
from fedsim.dp.randomness import SecretStream

_UNIFORMS = 2.0**53
_NEARBY = 4  # uniform values either side of the best guess, for the rounding of exp and log


def textbook_laplace(
    value: float, *, scale: float, size: int, stream: SecretStream | None = None
) -> Floats:
    """NOT PRIVATE: the sampler to attack. Use `fedsim.dp.laplace` to protect anything.

    Args:
        value: The number that noise is added to.
        scale: The Laplace scale.
        size: How many outputs to draw.
        stream: The experiment's randomness. Give a seeded one to repeat it.

    Returns:
        Independent noised copies of the value.

    Example:
        >>> from fedsim.dp import attacks
        >>> attacks.textbook_laplace(0.0, scale=1, size=5).shape
        (5,)
    """
    rng, size = generator(stream), checked_whole("size", size, at_most=10**8)
    signs, uniforms = rng.choice([-1.0, 1.0], size), 1 - rng.random(size)
    return _release(value, checked_size("scale", scale), signs, uniforms)


def floating_point_attack(outputs: ArrayLike, *, value: float, scale: float) -> Flags:
    """Rules a true value out from the last bits of noised outputs.

    Args:
        outputs: What a Laplace sampler released.
        value: The true value to test.
        scale: The sampler's scale.

    Returns:
        For each output, whether the textbook sampler could have made it from `value`.

    Example:
        >>> from fedsim.dp import attacks
        >>> outputs = attacks.textbook_laplace(0.0, scale=1, size=200)
        >>> [bool(attacks.floating_point_attack(outputs, value=v, scale=1).all()) for v in (0, 1)]
        [True, False]
    """
    seen, scale = checked_scores("outputs", outputs), checked_size("scale", scale)
    signs = np.where(seen < value, 1.0, -1.0)
    nearest = np.rint(np.exp(-np.abs(seen - value) / scale) * _UNIFORMS)
    possible = np.zeros(len(seen), bool)
    for offset in range(-_NEARBY, _NEARBY + 1):
        uniforms = (nearest + offset).clip(1, _UNIFORMS) / _UNIFORMS
        possible |= _release(value, scale, signs, uniforms) == seen
    return possible


def _release(value: float, scale: float, signs: Floats, uniforms: Floats) -> Floats:
    return value + signs * scale * np.log(uniforms)
