"""Pillow's resize: its order of the axes and its fixed point, so that the bytes agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, I32, U8, compute_type
from jitnn.ir.index import Size, ceil_div
from jitnn.ops import Tensor, sampling
from jitnn.ops.builder import as_tensor

_FRACTION_BITS = 22
_MOST_UNROLLED = 48
"""Unrolled taps share one checked position, which on a CPU beats a sum over an axis."""


class Kernel(NamedTuple):
    width: int
    weight: Callable[[Tensor], Tensor]
    """Of a pixel at a signed distance."""


def _sinc(x: Tensor) -> Tensor:
    return ops.where(x == 0, 1, ops.sin(x * math.pi) / (x * math.pi))


def _hamming(x: Tensor) -> Tensor:
    window = ops.cos(x * math.pi) * float(np.float32(0.46)) + float(np.float32(0.54))
    return ops.where(abs(x) < 1, _sinc(x) * window, 0)


KERNELS = {
    "linear": Kernel(2, lambda x: sampling.LINEAR.weight(abs(x))),
    "cubic": Kernel(4, lambda x: sampling.cubic(-0.5).weight(abs(x))),
    "area": Kernel(1, lambda x: ((x > -0.5) & (x <= 0.5)).astype(F64)),
    "hamming": Kernel(2, _hamming),
    "lanczos": Kernel(6, lambda x: ops.where(abs(x) < 3, _sinc(x) * _sinc(x / 3), 0)),
}


class Span(NamedTuple):
    """An axis of `old` pixels becomes one of `new`, of which only a part is wanted."""

    old: Size
    new: Size
    start: Size
    length: Size


def resize(x: Tensor, rows: Span, columns: Span, interpolation: str, antialias: bool) -> Tensor:
    if interpolation == "nearest":
        return ops.take(ops.take(x, _nearest(rows), 1), _nearest(columns), 2)
    kernel, passes, first = KERNELS[interpolation], [(2, columns), (1, rows)], 0
    lost_rows, lost_columns = rows.old - rows.new, columns.old - columns.new
    if sizes.less(2 * lost_columns, lost_rows) and sizes.less(0, lost_rows):
        passes.reverse()
    (early_axis, early), (late_axis, late) = passes
    if all(isinstance(size, int) for size in late):
        # The first pass skips what the second will not read.
        old, new, start, length = map(int, late)
        margin = _tap_count(late, kernel, antialias)
        first = max(start * old // new - margin, 0)
        x = ops.slice(x, late_axis, first, ceil_div((start + length) * old, new) + margin)
    x = _resample(x, early_axis, early, kernel, antialias, 0)
    return _resample(x, late_axis, late, kernel, antialias, first)


def _nearest(span: Span) -> Tensor:
    """Pillow adds up its steps, and their rounding decides where a centre falls on a border."""
    old, new, start, length = map(sizes.fixed, span)
    centres = np.cumsum([old / new / 2, *[old / new] * (new - 1)])
    return ops.constant(centres[start : start + length], I32)


def _tap_count(span: Span, kernel: Kernel, antialias: bool) -> int:
    """For dynamic sizes it is rounded up to 2, 3, 4, 6, 8, 12..., so that few plans serve all."""
    reach = kernel.width * span.old
    if not antialias:
        count = kernel.width
    elif isinstance(reach, int) and isinstance(span.new, int):
        count = max(-(-reach // span.new), kernel.width)
    else:
        ladder = (step << shift for shift in itertools.count() for step in (2, 3))
        count = next(n for n in ladder if n >= kernel.width and sizes.at_most(reach, n * span.new))
    return sizes.fixed(sizes.minimum(count, span.old))


def _taps(span: Span, kernel: Kernel, antialias: bool) -> tuple[Tensor, Tensor]:
    """The first pixel that each result reads, and the float64 weights, as [tap, result]."""
    count, old = _tap_count(span, kernel, antialias), as_tensor(span.old, F64)
    scale = old / as_tensor(span.new, F64)
    stretch = ops.maximum(scale, 1) if antialias else as_tensor(1, F64)
    centres = (ops.arange(span.start, span.start + span.length, dtype=F64) + 0.5) * scale
    begins, ends = (ops.floor(centres + stretch * (s * kernel.width) + 0.5) for s in (-0.5, 0.5))
    firsts = ops.clip(begins, 0, old - count)
    pixels = firsts + ops.arange(count, dtype=F64)[:, None]
    weights = kernel.weight((pixels - centres + 0.5) * (1 / stretch))
    weights = ops.where((pixels >= begins) & (pixels < ends), weights, 0)
    total = weights.sum(0)
    return firsts.astype(I32), weights / ops.where(total == 0, 1, total)


def _resample(
    x: Tensor, axis: int, span: Span, kernel: Kernel, antialias: bool, skipped: int
) -> Tensor:
    if span.old == span.new:
        return ops.slice(x, axis, span.start - skipped, span.start - skipped + span.length)
    firsts, weights = _taps(span, kernel, antialias)
    if x.dtype == U8:
        weights = (weights * (1 << _FRACTION_BITS) + ops.sign(weights) / 2).astype(I32)
    wide, count = I32 if x.dtype == U8 else compute_type(x.dtype), int(weights.shape[0])
    weights = weights.astype(wide).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    if count <= _MOST_UNROLLED:
        room = x.shape[axis] - count + 1
        pixels = [
            ops.take(ops.slice(x, axis, n, n + room), firsts - skipped, axis) for n in range(count)
        ]
        total = pairwise_sum([p.astype(wide) * w for p, w in zip(pixels, weights, strict=True)])
    else:
        positions = firsts - skipped + ops.arange(count, dtype=I32)[:, None]
        total = (ops.take(x, positions, axis).astype(wide) * weights).sum(axis)
    if x.dtype == U8:
        total = ops.clip(ops.right_shift(total + (1 << _FRACTION_BITS - 1), _FRACTION_BITS), 0, 255)
    return total.astype(x.dtype)


def pairwise_sum(terms: Sequence[Tensor]) -> Tensor:
    """Shallow, since fusion cuts a long chain into several kernels."""
    half = len(terms) // 2
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:]) if half else terms[0]
