"""The discrete Fourier transform, as matrix products. A complex tensor is a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, DType
from jitnn.ir.index import Size, ceil_div
from jitnn.ops import elementwise as ew
from jitnn.ops import views
from jitnn.ops.creation import arange
from jitnn.ops.products import matmul
from jitnn.ops.tensor import Tensor

Pair = tuple[Tensor, Tensor]

LONGEST_DIRECT = 1024
"""A longer transform is split in two, or if its length is dynamic or prime, is a convolution."""


def _roots(rows: Size, columns: Size, length: Size, dtype: DType) -> Pair:
    """exp(-2 pi i * row * column / length), with the angle reduced exactly first."""
    steps = arange(rows)[:, None] * arange(columns) % length
    angles = steps.astype(F64) / length * math.tau
    # A real signal's highest frequency has no imaginary part, whose sign would decide its phase.
    sines = ew.where(ew.equal(steps * 2, length), 0, ew.sin(-angles))
    return ew.cos(angles).astype(dtype), sines.astype(dtype)


def overlap_add(frames: Tensor, step: Size, length: Size) -> Tensor:
    """Sums windows, which are the last two axes and start `step` apart, into `length` samples."""
    *batch, count, width = frames.shape
    layers = sizes.fixed(ceil_div(width, step))
    frames = fitted(frames, layers * step).reshape(*batch, count, layers, step)
    # Sample r of block b is the sum over the layers l of that of frame b - l.
    rows = arange(count + layers - 1) - arange(layers)[:, None] + (layers - 1)
    padded = views.pad_axis(frames, -3, layers - 1, layers - 1)
    blocks = padded[..., rows, arange(layers)[:, None], :].sum(-3)
    return fitted(blocks.reshape(*batch, (count + layers - 1) * step), length)


def fitted(x: Tensor, length: Size) -> Tensor:
    """The last axis cut to a length, or filled up with zeros."""
    return views.pad_axis(x, -1, 0, length - x.shape[-1])


def complex_product(
    a: Pair, b: Pair, times: Callable[[Tensor, Tensor], Tensor] = ew.multiply
) -> Pair:
    """`times` may be any product that is linear in both operands."""
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def fourier_transform(real: Tensor, imaginary: Tensor | None, bins: Size) -> Pair:
    """The first `bins` frequencies along the last axis."""
    *batch, length = real.shape
    if sizes.at_most(length, LONGEST_DIRECT):
        cos, sin = _roots(length, bins, length, real.dtype)
        if imaginary is None:
            return real @ cos, real @ sin
        return complex_product((real, imaginary), (cos, sin), matmul)
    divisors = range(math.isqrt(length), 1, -1) if isinstance(length, int) else ()
    inner = next((n for n in divisors if length % n == 0), None)
    if inner is None:
        return _by_convolution(real, imaginary, bins)
    # Cooley and Tukey: transform the columns of an [outer, inner] matrix, turn, then its rows.
    outer = length // inner
    columns = None if imaginary is None else imaginary.reshape(*batch, outer, inner).mT
    partial = fourier_transform(real.reshape(*batch, outer, inner).mT, columns, outer)
    a, b = complex_product(partial, _roots(inner, outer, length, real.dtype))
    a, b = fourier_transform(a.mT, b.mT, inner)
    return a.mT.reshape(*batch, length)[..., :bins], b.mT.reshape(*batch, length)[..., :bins]


def _by_convolution(real: Tensor, imaginary: Tensor | None, bins: Size) -> Pair:
    """Bluestein's way. One power of two serves a range of dynamic lengths."""
    length, padded = real.shape[-1], 2 * LONGEST_DIRECT
    while sizes.less(padded, 2 * length - 1):
        padded *= 2

    def chirp(steps: Tensor) -> Pair:
        angles = (steps * steps % (2 * length)).astype(F64) / length * math.pi
        return ew.cos(angles).astype(real.dtype), ew.sin(-angles).astype(real.dtype)

    cos, sin = turn = chirp(arange(length))
    a, b = (
        (real * cos, real * sin) if imaginary is None else complex_product((real, imaginary), turn)
    )
    cos, sin = chirp(ew.minimum(arange(padded), padded - arange(padded)))
    signal = fourier_transform(fitted(a, padded), fitted(b, padded), padded)
    a, b = inverse_transform(*complex_product(signal, fourier_transform(cos, -sin, padded)))
    return complex_product((a[..., :bins] / padded, b[..., :bins] / padded), chirp(arange(bins)))


def inverse_transform(real: Tensor, imaginary: Tensor | None) -> Pair:
    """Not divided by the length. It is the conjugate of the transform of the conjugate."""
    a, b = fourier_transform(real, None if imaginary is None else -imaginary, real.shape[-1])
    return a, -b


def real_inverse_transform(real: Tensor, imaginary: Tensor | None, length: Size) -> Tensor:
    """The real signal, times its length, whose frequencies up to the middle one are given."""
    bins = length // 2 + 1
    # Each frequency between the first and the middle also stands for its mirror image.
    twice = 2 * arange(bins)
    copies = ew.where((twice == 0) | (twice == length), 1, 2).astype(real.dtype)
    real = fitted(real, bins) * copies
    imaginary = None if imaginary is None else fitted(imaginary, bins) * copies
    if sizes.less(LONGEST_DIRECT, length):
        given = None if imaginary is None else fitted(imaginary, length)
        return inverse_transform(fitted(real, length), given)[0]
    cos, sin = _roots(bins, length, length, real.dtype)
    return real @ cos if imaginary is None else real @ cos + imaginary @ sin
