"""Matrix products and convolutions for each of several jobs, by the quickest kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# torch gives float32 products to MKL, which on AMD's processors leaves AVX-512 unused and runs at
# half the speed of oneDNN. But oneDNN takes longer to start each product.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_FOR_ONEDNN = 1 << 21
_MOST_RESULT = 1 << 20  # in floats. A larger one would leave the cache, and be faulted in anew


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """[jobs, m, k] times [jobs, k, n], plus [jobs, 1, n]."""
    jobs, rows, inner = left.shape
    if rows * inner * right.shape[2] < _LEAST_FOR_ONEDNN or not _suits_onednn(left):
        return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)
    found: list[Tensor] = [
        torch.ops.mkldnn._linear_pointwise(
            left[job], _dense(right[job].T), None if bias is None else bias[job, 0], "none", [], ""
        )
        for job in range(jobs)
    ]
    return found[0][None] if jobs == 1 else torch.stack(found)


def add_product(sums: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds a `product` to sums of any shape. A product of few terms is never written out."""
    _, height, inner = left.shape
    rows = max(1, _MOST_RESULT // right.shape[2])
    # Into a strided view, torch would multiply job by job.
    if sums.is_contiguous() and sums.ndim == 3 and (inner < 32 or not _suits_onednn(left)):
        sums.baddbmm_(left, right)
    elif rows >= height:
        found = product(left, right)
        sums.add_(found if sums.ndim == 3 else found.view(sums.shape))
    else:
        for part, factor in zip(sums.split(rows, dim=1), left.split(rows, dim=1), strict=True):
            part.add_(product(factor, right).view(part.shape))


def _suits_onednn(values: Tensor) -> bool:
    return _HAS_ONEDNN and values.is_cpu and values.dtype == torch.float32


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


class Window(NamedTuple):
    """How a kernel moves over an image. Images are [sets, images, height, width, channels].

    Each set has kernels of its own, [sets, outputs, height, width, channels], and torch is given
    the sets as the groups of one convolution.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def meets(self, sides: Sequence[int]) -> bool:
        """Whether the kernel reads any pixel of such an image, and does not step over them all."""
        axes = zip(sides, self.size, self.stride, self.padding, self.dilation, strict=True)
        return all(
            any(
                0 <= start + tap * gap < side
                for start in range(-margin, side + margin - (size - 1) * gap, stride)
                for tap in range(size)
            )
            for side, size, stride, margin, gap in axes
        )

    def convolve(self, images: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
        sets, bias = len(images), None if bias is None else bias.flatten()
        outputs = torch.convolution(_joined(images), _kernels(kernels), bias, *self._terms(sets))
        return _parted(outputs, sets)

    def image_gradients(self, backprops: Tensor, images: Tensor, kernels: Tensor) -> Tensor:
        return _parted(self._backward(backprops, images, kernels, wanted=0), len(images))

    def kernel_gradients(self, backprops: Tensor, images: Tensor) -> Tensor:
        """Summed over the images of each set."""
        shape = len(images), backprops.shape[4], *self.size, images.shape[4] // self.groups
        found = self._backward(backprops, images, images.new_empty(shape), wanted=1)
        return found.permute(0, 2, 3, 1).reshape(shape)

    def gradients_by_patches(self, backprops: Tensor, images: Tensor) -> Tensor:
        """The same, for one group, and always in float32."""
        found = product(backprops.float().flatten(1, 3).mT, self.patches(images.float()))
        return found.view(*found.shape[:2], *self.size, -1)

    def patches(self, images: Tensor) -> Tensor:
        """What the kernel sees at each place: [sets, images * places, its size * channels]."""

        def windows(values: Tensor, *, axis: int, side: int) -> Tensor:
            size, gap = self.size[side], self.dilation[side]
            return values.unfold(axis, (size - 1) * gap + 1, self.stride[side])[..., ::gap]

        padded = images.flatten(0, 1)
        if any(self.padding):
            down, across = self.padding
            padded = functional.pad(padded, (0, 0, across, across, down, down))
        columns = windows(padded, axis=2, side=1).permute(0, 2, 1, 4, 3)
        if columns.shape[3] * columns.shape[4] < 32:
            columns = columns.contiguous()  # short runs copy slowly, so copy each of them once
        patches = windows(columns, axis=2, side=0).permute(0, 2, 1, 5, 3, 4).contiguous()
        return patches.view(len(images), -1, patches.shape[3:].numel())

    def patch_grams(self, grams: Tensor, sides: Sequence[int]) -> Tensor:
        """From each set's products of pixels [..., pixels, pixels], those of its `patches`.

        Only for a stride and dilation of one.
        """
        sets = grams.shape[:-2]
        pixels = (grams.shape[-1] // math.prod(sides), *sides)
        # With the sets last, every shift below moves long runs.
        grams = grams.view(sets.numel(), -1).T.contiguous().view(*pixels, *pixels, -1)
        for axis, size, margin, side in zip((1, 2), self.size, self.padding, sides, strict=True):
            shape, places = list(grams.shape), side + 2 * margin - size + 1
            shape[axis] = shape[axis + 3] = places
            summed = grams.new_zeros(shape)
            for shift in range(max(-margin, 1 - places), min(size - margin, side)):
                first = max(0, -shift)
                count = min(places, side - shift) - first
                moved = grams.narrow(axis, first + shift, count)
                into = summed.narrow(axis, first, count).narrow(axis + 3, first, count)
                into.add_(moved.narrow(axis + 3, first + shift, count))
            grams = summed
        places = grams.shape[:3].numel()
        return grams.view(places**2, -1).T.contiguous().view(*sets, places, places)

    def _backward(self, backprops: Tensor, images: Tensor, kernels: Tensor, wanted: int) -> Tensor:
        tensors = _joined(backprops), _joined(images), _kernels(kernels)
        found: list[Tensor] = torch.ops.aten.convolution_backward.default(
            *tensors, None, *self._terms(len(images)), [wanted == 0, wanted == 1, False]
        )
        return found[wanted]

    def _terms(self, sets: int) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, (0, 0), sets * self.groups


def _joined(images: Tensor) -> Tensor:
    """As torch's [images, sets * channels, height, width], with the channels last in memory."""
    _, count, height, width, _ = images.shape
    return images.movedim(0, 3).contiguous().view(count, height, width, -1).permute(0, 3, 1, 2)


def _parted(images: Tensor, sets: int) -> Tensor:
    parted: Tensor = images.permute(0, 2, 3, 1).unflatten(3, (sets, -1))
    return parted.movedim(3, 0).contiguous()


def _kernels(kernels: Tensor) -> Tensor:
    return kernels.flatten(0, 1).permute(0, 3, 1, 2)
