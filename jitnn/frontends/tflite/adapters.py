"""The operators that only TFLite has, or that it takes in another form than the shared mappings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnn import ops
from jitnn.frontends.operations.arguments import (
    Ints,
    Stored,
    counted,
    int_list,
    moves,
    of_shape,
    one_int,
    size_list,
    takes_stored,
)
from jitnn.frontends.operations.graph import Operand, Quantization
from jitnn.frontends.operations.mappings import (
    detection,
    fixed_point,
    integer_lstm,
    layers,
    recurrent,
)
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, F64, FLOATS, I8, I16, I64, U32, U64, value_range
from jitnn.ir.errors import UnsupportedError
from jitnn.ir.index import Size
from jitnn.ops import Tensor, rearranging, sequences, sorting, special
from jitnn.ops.builder import from_sizes
from jitnn.ops.fourier import fourier_transform
from jitnn.ops.rules import at_least, axis_of, common_type, of_least_rank, of_rank
from jitnn.ops.views import along_axis

_GRID_BITS = 10
_LSTM_INTERMEDIATES = 5
"""Of an integer LSTM with 16-bit gates. The last has the scale of the unprojected output."""


def resize(x: Tensor, size: Ints, function: Callable[..., Tensor], **how: bool) -> Tensor:
    return function(x, *counted("size", int_list(size), 2), **how)


@takes_stored
def resize_bilinear(
    x: Stored, size: Stored, align_corners: bool = False, half_pixel: bool = False
) -> Tensor:
    """For signed integers, TFLite places its samples on a grid of 1/1024 of a pixel."""
    if x.tensor.dtype not in (I8, I16):
        how = {"align_corners": align_corners, "half_pixel": half_pixel}
        return resize(x.real(), size.tensor, layers.resize_bilinear, **how)
    image, whole = of_rank("an image", x.tensor, 4), 1 << _GRID_BITS
    for axis, length in enumerate(counted("size", int_list(size.tensor), 2), 1):
        at_least("each size", 1, length, image.shape[axis])
        ends, last = int(align_corners and length > 1), image.shape[axis] - 1
        step = ((last + 1 - ends) * whole + (length - ends) // 2) // (length - ends)
        points = ops.relu(ops.arange(length) * step + half_pixel * (step // 2 - whole // 2))
        share = along_axis(points & whole - 1, axis, 4)
        below, above = (
            ops.take(image, ops.minimum((points >> _GRID_BITS) + n, last), axis).astype(I64)
            for n in (0, 1)
        )
        image = below * (whole - share) + above * share
    result: Tensor = fixed_point.shifted_down(image, 2 * _GRID_BITS)
    return result


def conv_3d(weight: Tensor, **rest: Any) -> Tensor:
    """The weight is [depth, height, width, channels, filters]."""
    return layers.conv(weight=ops.moveaxis(weight, -1, 0), **rest)


def transpose_conv_3d(weight: Tensor, **rest: Any) -> Tensor:
    """The weight is [depth, height, width, filters, channels]."""
    return layers.transpose_conv(weight=ops.moveaxis(weight, -2, 0), **rest)


def add_all(parts: Sequence[Tensor]) -> Tensor:
    at_least("the number of inputs", 1, len(parts))
    return functools.reduce(ops.add, parts)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Floats are divided in float64, so unlike in NumPy an infinity stays one."""
    if common_type([a, b]) not in FLOATS:
        return ops.floor_divide(a, b)
    return ops.floor(a.astype(F64) / b.astype(F64)).astype(a.dtype)


def arg_extreme(x: Tensor, axis: Ints, largest: bool) -> Tensor:
    """Any number beats a NaN."""
    if x.dtype in FLOATS:
        return ops.argmin(sorting.integer_keys(-x if largest else x), one_int(axis))
    return (ops.argmax if largest else ops.argmin)(x, one_int(axis))


@moves
def top_k(x: Tensor, k: Ints) -> tuple[Tensor, Tensor]:
    """Any number beats a NaN."""
    at_least("k", 1, count := one_int(k))
    if x.dtype not in FLOATS:
        return ops.top_k(x, count)
    negated, positions = ops.top_k(-x, count, largest=False)
    return -negated, positions


def cumsum(x: Tensor, axis: Ints, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return sequences.running("add", x, one_int(axis), exclusive, reverse)


def bucketize(x: Tensor, boundaries: Sequence[float]) -> Tensor:
    x = x if x.dtype == F64 else x.astype(F32)
    return sequences.bucketize(x, ops.constant(boundaries, F32).astype(x.dtype), right=True)


def bitcast(x: Tensor, outputs: Sequence[Operand]) -> Tensor:
    return ops.bitcast(x, outputs[0].dtype)


def broadcast_shapes(a: Tensor, b: Tensor) -> Tensor:
    both = ops.zeros(size_list(a)) + ops.zeros(size_list(b))
    return from_sizes(list(both.shape), a.dtype)


@moves
def update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """The starts are clamped, so that the update fits."""
    inside = ops.constant(True)
    of_rank("the update", update, x.ndim)
    for axis, (size, length) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size != length:
            place = ops.arange(size, dtype=starts.dtype) - ops.clip(starts[axis], 0, size - length)
            update = ops.take(update, ops.clip(place, 0, length - 1), axis)
            inside &= along_axis((place >= 0) & (place < length), axis, x.ndim)
    return ops.where(inside, update, x)


@moves
def set_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    *batch, rows, columns = of_least_rank("the input", x, 2).shape
    of_shape("the diagonal", diagonal, (*batch, sizes.minimum(rows, columns)))
    return rearranging.with_diagonal(x, diagonal)


def diagonal_matrix(diagonal: Tensor) -> Tensor:
    of_least_rank("the diagonal", diagonal, 1)
    return set_diagonal(ops.zeros((*diagonal.shape, diagonal.shape[-1]), diagonal.dtype), diagonal)


@moves
def reverse_sequences(x: Tensor, lengths: Tensor, time: int = 0, batch: int = 0) -> Tensor:
    of_shape("the lengths", lengths, [x.shape[axis_of(batch, x.ndim)]])
    return sequences.reverse_sequences(x, lengths, batch % x.ndim, time)


@moves
def unique(x: Tensor) -> list[Tensor]:
    """In the order of their first occurrence; and the place of each element among them."""
    of_rank("the input", x, 1)
    values, _, inverse, _ = sequences.unique(x, 0, sequences.by_first_occurrence)
    return [values, inverse]


def segments(x: Tensor, ids: Tensor, combine: str, count: Tensor | None = None) -> Tensor:
    """A negative id leaves its row out, and an extreme leaves NaN out."""
    total: Size = counted("the count", size_list(ids.max() + 1 if count is None else count), 1)[0]
    least, most = value_range(x.dtype)
    if x.dtype.kind == "f":
        least, most = -float(np.finfo(x.dtype).max), float(np.finfo(x.dtype).max)
    neutral = {"add": 0, "mul": 1, "max": least, "min": most}[combine]
    kept = (ids >= 0).reshape(*ids.shape, *[1] * (x.ndim - ids.ndim))
    kept = kept & (x == x) if combine in ("max", "min") else kept
    blank = ops.full((total, *x.shape[ids.ndim :]), neutral, x.dtype)
    places = ops.maximum(ids, 0)[..., None]
    return rearranging.scatter_nd(blank, places, ops.where(kept, x, neutral), combine)


def suppress_boxes(
    boxes: Tensor,
    scores: Tensor,
    most: Ints,
    iou: Tensor,
    least_score: Tensor,
    sigma: Tensor | None = None,
) -> list[Tensor]:
    """The positions of the boxes that are taken in turn, filled out with zeros, and their number.

    With a `sigma`, each lowers the scores of those that it overlaps, and the scores are given too.
    """
    at_least("the number of boxes", 1, count := one_int(most))
    of_rank("the scores", scores, 1)
    iou, least_score = iou.reshape(()), least_score.reshape(())
    sigma = None if sigma is None else sigma.reshape(())
    ends = of_shape("the boxes", boxes, (scores.size, 4)).reshape(-1, 2, 2)
    corners = ops.concat([ends.min(1), ends.max(1)], 1)

    def lowered(left: Tensor, overlap: Tensor, _: Tensor) -> Tensor:
        if sigma is not None:
            left = left * ops.where(sigma > 0, ops.exp(overlap * overlap / (-2 * sigma)), 1)
        return ops.where(overlap < iou, detection.above(left, least_score), -math.inf)

    candidates = detection.above(scores, least_score)  # Otherwise a NaN would be taken first.
    rows = detection.take_in_turn(candidates[None], corners[None], count, lowered)
    taken, positions = (row.reshape(count) for row in rows)
    found = taken > least_score
    kept_scores = [] if sigma is None else [ops.where(found, taken, 0)]
    return [ops.where(found, positions, 0), *kept_scores, found.sum()]


# Complex numbers, which are carried as the bits of both parts


def as_complex(z: Tensor) -> Tensor:
    return ops.bitcast(z.astype(F32), U32).astype(U64)


def real_part(z: Tensor) -> Tensor:
    return ops.bitcast(z.astype(U32), F32)


def imaginary_part(z: Tensor) -> Tensor:
    return real_part(ops.right_shift(z, 32))


def magnitude(z: Tensor) -> Tensor:
    return special.hypot(real_part(z), imaginary_part(z))


def real_fourier_2d(x: Tensor, lengths: Ints) -> Tensor:
    """The last two axes are first cut, or filled out with zeros, to the lengths."""
    height, width = counted("the lengths", int_list(lengths), 2)
    at_least("the lengths", 1, height, width)
    of_least_rank("the input", x, 2)
    x = ops.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, height - x.shape[-2]), (0, width - x.shape[-1])])
    real, imaginary = fourier_transform(x, None, width // 2 + 1)
    if height > 1:
        real, imaginary = (part.mT for part in fourier_transform(real.mT, imaginary.mT, height))
    return as_complex(real) | ops.left_shift(as_complex(imaginary), 32)


# Recurrent layers, which give their output and then their states


def rnn(x: Tensor, weights: Sequence[Tensor], state: Tensor, act: int) -> list[Tensor]:
    return recurrent.rnn(x, [*weights, state], act)


@takes_stored
def sequence_lstm(
    x: Stored, intermediates: Sequence[Quantization | None], time_major: bool, **given: Any
) -> list[Tensor]:
    if x.quantization is None:
        lists = {name: recurrent.reals(given[name]) for name in ("cell", "states", "norms")}
        return recurrent.sequence_lstm(x.real(), time_major=time_major, **given | lists)
    if len(intermediates) != _LSTM_INTERMEDIATES or intermediates[-1] is None:
        rule = f"an integer LSTM needs {_LSTM_INTERMEDIATES} quantised intermediates"
        raise UnsupportedError(f"{rule}, not {len(intermediates)}")
    if x.tensor.dtype != I8:
        layer = recurrent.quantized_layer(x, hidden=intermediates[-1], **given)
        return recurrent.one_way(layer, x.real(), time_major)
    given.pop("act", None)  # The integer kernel always takes tanh.
    time, scales = int(not time_major), [steps.scales[0] if steps else 0 for steps in intermediates]
    steps = x._replace(tensor=x.tensor.swapaxes(0, time))
    y, *states = integer_lstm.sequence(steps, gate_scales=scales, hidden=intermediates[-1], **given)
    return [y.swapaxes(0, time), *states]


@takes_stored
def lstm(x: Stored, intermediates: Sequence[Quantization | None], **given: Any) -> list[Tensor]:
    step = x._replace(tensor=of_rank("the input", x.tensor, 2)[None])
    y, *states = sequence_lstm(step, intermediates, True, **given)
    return [y[0], *states]


@takes_stored
def svdf(
    x: Stored,
    features: Stored,
    times: Stored,
    state: Stored,
    offset: Stored | None = None,
    **rest: Any,
) -> list[Tensor]:
    """An integer bias counts in steps of the state's scale times the time weights'."""
    bias = None if offset is None else offset.real().astype(F32)
    if bias is not None and x.quantization is not None:
        bias *= state.scale * times.scale
    return recurrent.svdf(x.real(), features.real(), times.real(), bias, state.real(), **rest)[::-1]
