"""Sorting, top-k and the grouping of equal rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import F64, FLOATS, I32, I64, U32, U64, compute_type, value_range
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Operand, Point, Shape, TensorType, Value
from jitnn.ir.index import Index, Size, Var, ceil_div, product
from jitnn.ir.kernel import LONGEST_SORT, POSITION, Kernel, SortKernel
from jitnn.ops import elementwise as ew
from jitnn.ops import reductions, views
from jitnn.ops.builder import apply, as_tensor, op
from jitnn.ops.compaction import flatnonzero
from jitnn.ops.creation import arange, zeros
from jitnn.ops.indexing import Sequential, cumsum, put_along_axis, take, take_along_axis
from jitnn.ops.native import Native, StoreAt
from jitnn.ops.rules import as_size, axis_of
from jitnn.ops.tensor import Tensor, TensorLike

RANKED_RUN = 64
"""Runs this long are sorted by comparing all pairs, and then merged."""
MAX_PICKS = 16
"""Up to this many extremes are found by one pass over the row for each."""
_MAX_LENGTH = 1 << 30
_CHUNK_WIDTHS = (32, 8)
_MAX_CHUNKS = 512
_SHORT_ROW = 512
_FEW_KEYS, _SMALL_CHUNK = 1 << 13, 8
"""So few keys are merged in short chunks, which give more threads something to do."""
_GROUP = 32
"""Chunks that are merged side by side."""
_SHRINKING = 3
"""Choosing before sorting pays if it leaves this many times fewer keys."""


@dataclass(frozen=True)
class MergePath(Sequential):
    """For a matrix whose rows hold two sorted halves: how much of a merge the left one gives.

    The first `length` places of each row are cut into chunks, which are independent. Each finds
    the count at its start by bisection, and then at each of its places by one comparison. The
    result is [group, step, chunk in the group], and its last `chunk + 1` steps are those counts.
    """

    starts_as_copy: ClassVar[bool] = False

    length: int
    chunk: int

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    def _bisections(self, keys: Value | Operand) -> int:
        return (sizes.fixed(keys.shape[1]) // 2).bit_length() if self.chunks > 1 else 1

    def result(self, inputs: Sequence[Value]) -> TensorType:
        (keys,) = inputs
        if min(self.length, self.chunk) < 1 or keys.ndim != 2:
            raise ShapeError(f"{keys!r} has no merge of {self.length} in chunks of {self.chunk}")
        groups = ceil_div(keys.shape[0] * self.chunks, _GROUP)
        return TensorType(I32, (groups, self._bisections(keys) + self.chunk, _GROUP))

    def domain(self, inputs: Sequence[Value]) -> tuple[Shape, tuple[int, ...]]:
        return self.result(inputs).shape, (0, 2)

    def step(
        self, point: Point, state: Operand, inputs: Sequence[Operand]
    ) -> tuple[Point, sc.Scalar]:
        (keys,), (group, step, member) = inputs, point
        rows, half = keys.shape[0], sizes.fixed(keys.shape[1]) // 2

        def number(x: Index) -> sc.Scalar:
            return sc.cast(sc.index_value(x), I32)

        def clamped(position: sc.Scalar, extent: Size) -> Index:
            inside = sc.call("min", sc.call("max", position, 0), number(extent - 1))
            return sc.lookup(sc.cast(inside, I64), extent)

        chunk = group * _GROUP + member
        row, to_go = (
            clamped(number(chunk // self.chunks), rows),
            number(self._bisections(keys) - 1 - step),
        )
        place = number(chunk % self.chunks * self.chunk) - sc.call("min", to_go, 0)
        taken = state.at((group, step - 1, member), (step - 1,))
        trial = taken + sc.call("shl", sc.const(1, I32), sc.call("max", to_go, 0))
        right = place - trial
        a, b = keys.at((row, clamped(trial - 1, half))), keys.at((row, half + clamped(right, half)))
        fits = (trial <= half) & (right >= 0) & ((right >= half) | (a <= b))
        return point, sc.select(fits, trial, taken)


@dataclass(frozen=True)
class SortRows(Native):
    """The positions of the `count` least int32 keys of each row of a matrix, in order."""

    kind: ClassVar[type[Kernel]] = SortKernel

    count: Size

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(I32, (inputs[0].shape[0], self.count))

    def kernel(self, inputs: Sequence[Operand], store: StoreAt) -> Kernel:
        (keys,) = inputs
        row, place, rank = map(Var, ("row", "place", "rank"), (*keys.shape, self.count))
        return SortKernel(row, place, rank, keys.at((row, place)), (store((row, rank), POSITION),))


def merge_order(keys: Tensor, length: int, chunk: int = _SMALL_CHUNK) -> Tensor:
    """For rows that hold two sorted halves: where the first `length` of their merge lie."""
    *batch, width = keys.shape
    merge, rows = MergePath(length, chunk), product(batch)
    path = apply(merge, keys.reshape(rows, width))[:, -chunk - 1 :].transpose(0, 2, 1)
    path = path.reshape(path.shape[0] * _GROUP, chunk + 1)[: rows * merge.chunks]
    path = path.reshape(rows, merge.chunks, chunk + 1)
    before, after = path[..., :-1], path[..., 1:]
    places = arange(merge.chunks * chunk, dtype=I32).reshape(merge.chunks, chunk)
    picks = ew.where(after > before, before, places - before + width // 2)
    return picks.reshape(*batch, places.size)[..., :length]


def integer_keys(x: Tensor) -> Tensor:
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
    own, others = keys[..., None, :], keys[..., None]
    # Choosing between integers is far cheaper than logic on vectors of truth values.
    wins_ties = (places[:, None] < places).astype(I32)
    ranks = ew.where(others == own, wins_ties, (others < own).astype(I32)).sum(-2)
    return ew.where(ranks[..., None] == places, places[:, None], 0).sum(-2)


def _native_order(keys: Tensor, count: Size) -> Tensor:
    """Int64 keys are sorted by their lower halves, and then by their upper ones."""
    *batch, length = keys.shape
    if keys.dtype == I32:
        return apply(SortRows(count), keys.reshape(product(batch), length)).reshape(*batch, count)
    order = _native_order(keys.astype(I32) ^ value_range(I32)[0], length)
    upper = (take_along_axis(keys, order, -1) >> 32).astype(I32)
    return take_along_axis(order, _native_order(upper, count), -1)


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
    # In their own order, they keep that of ties.
    if count > MAX_PICKS:
        best = _least_in_place(padded.min(-1), count).astype(I64)
    else:
        best = _first_in_order(padded.min(-1), count)
        best = take_along_axis(best, _ranked_order(best.astype(I32)), -1)
    inside = take_along_axis(padded, views.broadcast_to(best[..., None], (rows, count, width)), 1)
    picks = _first_in_order(inside.reshape(rows, count * width), count)
    return take_along_axis(best, picks // width, -1) * width + picks % width


def key_at_place(keys: Tensor, count: int | Tensor) -> Tensor:
    """The key of each row that comes at place `count`, found a bit at a time."""
    least = value_range(keys.dtype)[0]
    found = as_tensor(least, keys.dtype)
    for bit in reversed(range(8 * keys.dtype.itemsize)):
        trial = found ^ (least if 1 << bit == -least else 1 << bit)
        found = ew.where((keys < trial).astype(I32).sum(-1, True) < count, trial, found)
    return found


def _least_in_place(keys: Tensor, count: int) -> Tensor:
    """The positions of the `count` least keys of each row, in their own order."""
    limit, length = key_at_place(keys, count), keys.shape[-1]
    # One scan counts both the keys below the limit and, in the upper half, those that tie with it.
    both = cumsum((keys < limit).astype(I64) + (keys == limit).astype(I64) * (1 << 32), -1)
    below, ties = both.astype(I32), (both >> 32).astype(I32)
    chosen = below + ew.minimum(ties, count - below[:, -1:])
    bits = 8
    while sizes.less(1 << bits, length):
        bits += 2
    wanted, places = arange(count, dtype=I32), zeros((keys.shape[0], count), I32)
    for bit in reversed(range(bits)):
        last = ew.minimum(places + ((1 << bit) - 1), length - 1)
        places = ew.where(take_along_axis(chosen, last, -1) <= wanted, last + 1, places)
    return places


def _by_merging(keys: Tensor, count: Size) -> Tensor:
    rows, length = keys.shape
    runs, longest = 2, LONGEST_SORT if SortRows.is_available() else RANKED_RUN
    while sizes.less(runs * longest, length):
        runs *= 2
    choices = range(longest // 2, longest + 1, longest // 8)
    run = next(n for n in choices if sizes.at_most(length, runs * n))
    chunk = _SMALL_CHUNK if sizes.at_most(keys.size, _FEW_KEYS) else run * RANKED_RUN // longest
    keys = views.pad(keys, [(0, 0), (0, runs * run - length)], value_range(keys.dtype)[1])
    keys = keys.reshape(rows, runs, run)
    picks = _native_order(keys, run) if SortRows.is_available() else _ranked_order(keys)
    order = views.broadcast_to(arange(runs * run, dtype=I32).reshape(runs, run), keys.shape)
    while True:
        keys, order = (take_along_axis(x, picks, -1) for x in (keys, order))
        if runs == 1:
            return order[:, 0, :count]
        runs, width = runs // 2, 2 * sizes.fixed(keys.shape[-1])
        keys, order = (x.reshape(rows, runs, width) for x in (keys, order))
        enough = isinstance(count, int) and count <= width // 2
        picks = merge_order(keys, width // 2 if enough else width, chunk)


def _first_in_order(keys: Tensor, count: Size) -> Tensor:
    """The positions of the `count` least keys of each row of a matrix. Ties keep their order."""
    length = keys.shape[-1]

    def fits_one_kernel() -> bool:
        return SortRows.is_available() and sizes.at_most(length, LONGEST_SORT)

    if isinstance(count, int) and count > 0:
        for width in _CHUNK_WIDTHS if 1 < count <= _MAX_CHUNKS else ():
            if sizes.less(max(_SHRINKING * count * width, _SHORT_ROW), length):
                return _from_best_chunks(keys, count, width)
        if count <= MAX_PICKS and keys.dtype == I32:
            return _picked_in_turn(keys, count)
        if sizes.less(max(_SHRINKING * count, 2 * RANKED_RUN), length) and not fits_one_kernel():
            chosen = _least_in_place(keys, count)
            order = _first_in_order(take_along_axis(keys, chosen, -1), count)
            return take_along_axis(chosen, order, -1).astype(I64)
    if sizes.at_most(length, RANKED_RUN):
        return _ranked_order(keys)[:, :count].astype(I64)
    return (_native_order if fits_one_kernel() else _by_merging)(keys, count).astype(I64)


@op
def top_k(x: TensorLike, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The k extreme values in order, and their indices. NaN is largest; an earlier tie wins."""
    x, k = as_tensor(x), as_size(k)
    keys = views.moveaxis(integer_keys(x), axis, -1)
    *batch, length = keys.shape
    if sizes.less(k, 0) or sizes.less(length, k):
        raise ShapeError(
            f"k must be from 0 to the length of axis {axis} of {x!r}, not {sizes.describe(k)}"
        )
    if sizes.less(_MAX_LENGTH, length):
        raise ShapeError(
            f"axis {axis} of {x!r} is longer than the {_MAX_LENGTH:,} that can be sorted"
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


class Groups(NamedTuple):
    first: Tensor
    """Where each distinct row first occurs."""
    inverse: Tensor
    """The group of each row."""
    counts: Tensor


def inverse_permutation(order: Tensor) -> Tensor:
    return put_along_axis(zeros(order.shape, I64), order, arange(order.size), 0)


def equal_runs(x: Tensor) -> Groups:
    """Groups the rows of a matrix that equal their neighbours. NaN equals nothing."""
    count, differs = x.shape[0], reductions.any(x[1:] != x[:-1], 1)
    opens = views.pad(differs, [(count - differs.shape[0], 0)], True)
    starts = flatnonzero(opens)
    return Groups(
        starts, cumsum(opens.astype(I64), 0) - 1, views.pad(starts, [(-1, 1)], count) - starts
    )


def equal_rows(x: Tensor, *, equal_nan: bool = True) -> Groups:
    """Groups the equal rows of a matrix, in ascending order."""
    order = arange(x.shape[0])
    for column in reversed(range(sizes.fixed(x.shape[1]))):
        order = take(order, argsort(take(x[:, column], order)))
    starts, groups, counts = equal_runs(take(integer_keys(x) if equal_nan else x, order))
    return Groups(take(order, starts), take(groups, inverse_permutation(order)), counts)
