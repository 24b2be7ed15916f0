"""Sorting, and the ops whose result's size depends on the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F64, FLOATS, I32, I64, U32, U64, compute_type, value_range
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Op, Operand, Point, TensorType, Value
from jitnn.ir.index import Size, ceil_div, product
from jitnn.ops import elementwise as ew
from jitnn.ops import reductions, views
from jitnn.ops.builder import apply, as_tensor, known_sizes, op
from jitnn.ops.creation import arange, zeros
from jitnn.ops.indexing import cumsum, put_along_axis, take, take_along_axis
from jitnn.ops.rules import as_size, axis_of
from jitnn.ops.tensor import Tensor, TensorLike

RANKED_RUN = 64
"""Runs this long are sorted by comparing all pairs, and then merged."""
MAX_PICKS = 16
"""Up to this many extremes are found by one pass over the row for each."""
_CHUNK_WIDTHS = (32, 8)
_MAX_CHUNKS = 512
_SHORT_ROW = 512
_SHRINKING = 3
"""Choosing among chunks first pays if it leaves this many times fewer keys."""


@dataclass(frozen=True)
class MergeOrder(Op):
    """For rows that hold two sorted halves: where the first `length` of their merge lie."""

    costly: ClassVar[bool] = True

    length: int

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(I64, (*inputs[0].shape[:-1], self.length))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        (keys,) = inputs
        half, place = sizes.fixed(keys.shape[-1]) // 2, sc.index_value(out[-1])

        def key(position: sc.Scalar) -> sc.Scalar:
            inside = sc.call("min", sc.call("max", position, 0), 2 * half - 1)
            return keys.at((*out[:-1], sc.lookup(inside, 2 * half)))

        def left_is_next(left: sc.Scalar, right: sc.Scalar) -> sc.Scalar:
            return (left < half) & ((right >= half) | (key(left) <= key(right + half)))

        # A binary search for how many of the elements before `place` come from the left half.
        taken: sc.Scalar = sc.const(0, I64)
        for bit in reversed(range(half.bit_length())):
            trial = taken + (1 << bit)
            taken = sc.select(
                (trial <= place) & left_is_next(trial - 1, place - trial), trial, taken
            )
        return sc.select(left_is_next(taken, place - taken), taken, place - taken + half)


def _integer_keys(x: Tensor) -> Tensor:
    """Signed integers in the order of x, with NaN last and both zeros alike."""
    keys = I64 if x.dtype.itemsize == 8 else I32
    least, most = value_range(keys)
    if x.dtype in FLOATS:
        wide = x.astype(compute_type(x.dtype))
        size = ew.bitcast(abs(wide), I64 if wide.dtype == F64 else I32)
        return ew.where(ew.isnan(wide), most, ew.where(wide < 0, -size, size))
    return x.astype(keys) ^ least if x.dtype in (U32, U64) else x.astype(keys)


def _ranked_order(keys: Tensor) -> Tensor:
    places = arange(keys.shape[-1], dtype=I32)
    own, others = keys[..., None], keys[..., None, :]
    earlier = (others < own) | ((others == own) & (places < places[:, None]))
    ranks = earlier.astype(I32).sum(-1)
    return ew.where(ranks[..., None, :] == places[:, None], places, 0).sum(-1).astype(I64)


def _picked_in_turn(keys: Tensor, count: int) -> Tensor:
    """Each int32 key carries its position in the lower half of an int64, so no two are equal."""
    tagged = keys.astype(I64) * (1 << 32) + arange(keys.shape[-1])
    picks = [tagged.min(-1, True)]
    while len(picks) < count:
        picks.append(ew.where(tagged > picks[-1], tagged, value_range(I64)[1]).min(-1, True))
    return views.concat([pick & 0xFFFFFFFF for pick in picks], -1)


def _from_best_chunks(keys: Tensor, count: int, width: int) -> Tensor:
    """The least keys lie in the `count` chunks of `width` whose own least keys come first."""
    rows, length = keys.shape
    chunks = ceil_div(length, width)
    padded = views.pad(keys, [(0, 0), (0, chunks * width - length)], value_range(keys.dtype)[1])
    padded = padded.reshape(rows, chunks, width)
    best = _first_in_order(padded.min(-1), count)
    # In their own order, they keep that of ties.
    best = take_along_axis(best, _ranked_order(best.astype(I32)), -1)
    inside = take_along_axis(padded, views.broadcast_to(best[..., None], (rows, count, width)), 1)
    picks = _first_in_order(inside.reshape(rows, count * width), count)
    return take_along_axis(best, picks // width, -1) * width + picks % width


def _first_in_order(keys: Tensor, count: Size) -> Tensor:
    """The positions of the `count` least keys of each row of a matrix. Ties keep their order."""
    rows, length = keys.shape
    if isinstance(count, int) and 1 < count <= _MAX_CHUNKS:
        for width in _CHUNK_WIDTHS:
            if sizes.less(max(_SHRINKING * count * width, _SHORT_ROW), length):
                return _from_best_chunks(keys, count, width)
    few = isinstance(count, int) and 0 < count <= MAX_PICKS
    if few and keys.dtype == I32 and sizes.at_most(length, 1 << 32):
        return _picked_in_turn(keys, sizes.fixed(count))
    if sizes.at_most(length, RANKED_RUN):
        return _ranked_order(keys)[:, :count]
    runs = 2
    while sizes.less(runs * RANKED_RUN, length):
        runs *= 2
    padding = [(0, 0), (0, runs * RANKED_RUN - length)]
    keys = views.pad(keys, padding, value_range(keys.dtype)[1]).reshape(rows, runs, RANKED_RUN)
    picks, order = _ranked_order(keys), arange(runs * RANKED_RUN).reshape(runs, RANKED_RUN)
    order = views.broadcast_to(order, keys.shape)
    while True:
        keys, order = (take_along_axis(x, picks, -1) for x in (keys, order))
        if runs == 1:
            return order[:, 0, :count]
        runs, width = runs // 2, 2 * sizes.fixed(keys.shape[-1])
        keys, order = (x.reshape(rows, runs, width) for x in (keys, order))
        enough = isinstance(count, int) and count <= width // 2
        picks = apply(MergeOrder(width // 2 if enough else width), keys)


@op
def top_k(x: TensorLike, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The k extreme values in order, and their indices. NaN is largest; an earlier tie wins."""
    x, k = as_tensor(x), as_size(k)
    keys = views.moveaxis(_integer_keys(x), axis, -1)
    *batch, length = keys.shape
    if sizes.less(k, 0) or sizes.less(length, k):
        raise ShapeError(
            f"k must be from 0 to the length of axis {axis} of {x!r}, not {sizes.describe(k)}"
        )
    rows = (~keys if largest else keys).reshape(product(batch), length)
    indices = views.moveaxis(_first_in_order(rows, k).reshape(*batch, k), -1, axis)
    return take_along_axis(x, indices, axis), indices


@op
def argsort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Stable."""
    x = as_tensor(x)
    return top_k(x, x.shape[axis_of(axis, x.ndim)], axis, largest=descending)[1]


@op
def sort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@op
def flatnonzero(x: TensorLike) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    x = as_tensor(x)
    chosen = x.astype(BOOL).reshape(x.size)
    (count,) = known_sizes(reductions.sum(chosen))
    slots = ew.where(chosen, cumsum(chosen.astype(I64), 0), 0)
    return put_along_axis(zeros(count + 1, I64), slots, arange(x.size), 0)[1:]


def unravel(positions: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    """The index along each axis of `shape`, for row-major positions."""
    return [positions // product(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


@op
def nonzero(x: TensorLike) -> Tensor:
    """The indices of the elements that are not zero, as [rank, count]."""
    x = as_tensor(x)
    positions = flatnonzero(x)
    return views.stack(unravel(positions, x.shape)) if x.ndim else zeros((0, *positions.shape), I64)


class Groups(NamedTuple):
    first: Tensor
    """Where each distinct row first occurs."""
    inverse: Tensor
    """The group of each row."""
    counts: Tensor


def inverse_permutation(order: Tensor) -> Tensor:
    return put_along_axis(zeros(order.shape, I64), order, arange(order.size), 0)


def equal_rows(x: Tensor) -> Groups:
    """Groups the equal rows of a matrix, in ascending order."""
    count, order = x.shape[0], arange(x.shape[0])
    for column in reversed(range(sizes.fixed(x.shape[1]))):
        order = take(order, argsort(take(x[:, column], order)))
    ordered = take(_integer_keys(x), order)
    differs = reductions.any(ordered[1:] != ordered[:-1], 1)
    opens = views.pad(differs, [(count - differs.shape[0], 0)], True)
    starts = flatnonzero(opens)
    inverse = take(cumsum(opens.astype(I64), 0) - 1, inverse_permutation(order))
    return Groups(take(order, starts), inverse, views.pad(starts, [(-1, 1)], count) - starts)
