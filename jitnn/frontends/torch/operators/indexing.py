"""Operators that read or write at positions held in tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx.experimental.symbolic_shapes import statically_known_true

from jitnn import ops
from jitnn.frontends.torch.aten import memory_order
from jitnn.frontends.torch.registry import Arguments, Result, operator
from jitnn.frontends.torch.values import Operand, converted
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F64, FLOATS, I64, U8, compute_type
from jitnn.ir.graph import Shape
from jitnn.ir.index import Size, never_negative
from jitnn.ops import Tensor, compaction, fourier, rearranging, views
from jitnn.ops.builder import known_sizes
from jitnn.ops.checks import require
from jitnn.ops.creation import coordinates
from jitnn.ops.indexing import Sources, are_adjacent, combiner_for, locate, scatter_at, take_at
from jitnn.ops.leaves import Ramp
from jitnn.ops.rules import axes_of, axis_of, broadcast_shape

Indices = Sequence[Tensor | None]

_COMBINERS = {"add": "add", "sum": "add", "multiply": "mul", "prod": "mul"}
_COMBINERS |= {"amin": "min", "amax": "max"}


def _from_start(positions: Tensor) -> Tensor:
    """For the operators in which a negative index is an error, and does not count from the end."""
    source = positions
    while isinstance(source.op, views.View):
        source = source.inputs[0]
    if isinstance(source.op, Ramp) and source.op.step > 0 and never_negative(source.op.start):
        return positions
    return require(positions, positions >= 0, "an index is negative, and so out of range")


@operator("embedding", ignores=("padding_idx", "scale_grad_by_freq", "sparse"))
def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return ops.take(table, _from_start(ids))


@operator("index_select", needs_axis=True)
def index_select(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return ops.take(x, _from_start(positions), axis)


@operator("gather", needs_axis=True, ignores=("sparse_grad",))
def gather(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    if 0 in positions.shape:
        return ops.zeros(positions.shape, x.dtype)
    return ops.take_along_axis(x, _from_start(positions), axis)


def _is_mask(x: Tensor | None) -> bool:
    return x is not None and x.dtype in (BOOL, U8)


def _located(x: Tensor, indices: Indices) -> tuple[Sources, list[Tensor], Shape]:
    picks: list[Tensor | None] = []
    for index in indices:
        picks += list(ops.nonzero(index)) if index is not None and _is_mask(index) else [index]
    picked = {axis: index for axis, index in enumerate(picks) if index is not None}
    return locate(x.shape, picked, are_adjacent(picked))


@operator("index.Tensor _unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    return take_at(x, *_located(x, indices))


@operator("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    values, (*skipped, last) = values.astype(x.dtype), indices
    if last is not None and _is_mask(last) and all(index is None for index in skipped):
        rest = x.ndim - len(skipped) - last.ndim
        if not accumulate and all(size == 1 for size in values.shape[: values.ndim - rest]):
            # The same values for every chosen position: no size depends on the mask.
            fill = values.reshape(values.shape[max(values.ndim - rest, 0) :])
            return ops.where(last.astype(BOOL).reshape(last.shape + (1,) * rest), fill, x)
    sources, positions, shape = _located(x, indices)
    combine = combiner_for(x.dtype, "add") if accumulate else None
    updates = ops.broadcast_to(
        values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape
    )
    return scatter_at(x, sources, positions, updates, combine)


@operator("scatter", needs_axis=True)
def scatter(
    x: Tensor, axis: int, positions: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    if 0 in positions.shape:
        return x
    updates = converted(source, x.dtype)
    if updates.ndim:
        updates = updates[tuple(slice(size) for size in positions.shape)]
    combine = combiner_for(x.dtype, _COMBINERS[reduce]) if reduce in _COMBINERS else None
    return ops.put_along_axis(x, _from_start(positions), updates, axis, combine)


@operator("scatter_add", needs_axis=True)
def scatter_add(x: Tensor, axis: int, positions: Tensor, source: Tensor) -> Tensor:
    return scatter(x, axis, positions, source, "add")


@operator("scatter_reduce", needs_axis=True)
def scatter_reduce(
    x: Tensor, axis: int, positions: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if not include_self:
        # Any update stands for "nothing yet" in a minimum or a maximum.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source)
        x = scatter(x, axis, positions, neutral)
    if reduce != "mean":
        return scatter(x, axis, positions, source, reduce)
    counts = scatter(ops.full(x.shape, int(include_self), I64), axis, positions, 1, "add")
    total, count = scatter_add(x, axis, positions, source), ops.maximum(counts, 1).astype(x.dtype)
    return total // count if x.dtype.kind in "iu" else total / count


def _spread(positions: Tensor, axis: int, source: Tensor) -> Tensor:
    """A vector of positions along an axis, as `scatter` takes them."""
    shape = views.replaced((1,) * source.ndim, axis_of(axis, source.ndim), positions.size)
    return ops.broadcast_to(positions.reshape(shape), source.shape)


@operator("index_copy", needs_axis=True)
def index_copy(x: Tensor, axis: int, positions: Tensor, source: Tensor) -> Tensor:
    return scatter(x, axis, _spread(positions, axis, source), source)


@operator("index_add", needs_axis=True)
def index_add(x: Tensor, axis: int, positions: Tensor, source: Tensor, alpha: Operand) -> Tensor:
    if alpha != 1:
        factor = converted(alpha, source.dtype)
        source = source & factor if source.dtype == BOOL else source * factor
    return scatter_add(x, axis, _spread(positions, axis, source), source)


@operator("index_reduce", needs_axis=True)
def index_reduce(
    x: Tensor, axis: int, positions: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    return scatter_reduce(x, axis, _spread(positions, axis, source), source, reduce, include_self)


@operator("index_fill", needs_axis=True)
def index_fill(x: Tensor, axis: int, positions: Tensor, value: Operand) -> Tensor:
    indices = [*[None] * axis_of(axis, x.ndim), positions]
    return index_put(x, indices, converted(value, x.dtype), False)


@operator("take")
def take(x: Tensor, positions: Tensor) -> Tensor:
    return ops.take(x.reshape(x.size), positions)


@operator("put")
def put(x: Tensor, positions: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, places, updates = (y.reshape(y.size) for y in (x, positions, source))
    return index_put(flat, [places], updates, accumulate).reshape(x.shape)


@operator("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Size, *, result: Result) -> Tensor:
    length = least if 0 in x.shape else sizes.maximum(known_sizes(x.max() + 1)[0], least)
    return scatter(ops.zeros(length, result.dtype), 0, x, 1 if weights is None else weights, "add")


@operator("histc")
def histogram(x: Tensor, bins: int, low: Tensor | float, high: Tensor | float) -> Tensor:
    x = x.reshape(x.size).astype(compute_type(x.dtype) if x.dtype in FLOATS else F64)
    if low == high and 0 not in x.shape:
        margin = (x.min() == x.max()).astype(x.dtype)
        low, high = x.min() - margin, x.max() + margin
    places = ops.clip(((x - low) * bins / (high - low)).astype(I64), 0, bins - 1)
    return ((places == ops.arange(bins)[:, None]) & (x >= low) & (x <= high)).sum(-1)


@operator("_embedding_bag _embedding_bag_forward_only", first_only=True, ignores=("*",))
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    starts: Tensor,
    *,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
    result: Result,
) -> Tensor:
    """Padding goes into a spare bag at the end."""
    count, width = result.shape
    opened = scatter(ops.zeros(ids.size + 1, I64), 0, starts, 1, "add")
    bags = ops.where(ids == padding_idx, count, ops.cumsum(opened, 0)[:-1] - 1)
    rows = embedding(table, ids)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    empty = ops.zeros((count + 1, width), compute_type(table.dtype))
    positions = ops.broadcast_to(bags[:, None], rows.shape)
    return scatter_reduce(empty, 0, positions, rows, ("sum", "mean", "amax")[mode], False)[:count]


@operator("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return ops.nonzero(x).T


@operator("nonzero_static")
def first_nonzero(x: Tensor, count: Size, fill: int) -> Tensor:
    chosen = x.astype(BOOL).reshape(x.size)
    slots = ops.where(chosen, ops.minimum(ops.cumsum(chosen.astype(I64), 0) - 1, count), count)
    found = ops.put_along_axis(ops.full(count + 1, -1, I64), slots, ops.arange(x.size), 0)[:count]
    if not x.ndim:
        return ops.zeros((count, 0), I64)
    return ops.where(found[:, None] < 0, fill, ops.stack(compaction.unravel(found, x.shape), -1))


@operator("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape(x.shape, mask.shape)
    whole = ops.broadcast_to(x, shape)
    return ops.take(whole.reshape(whole.size), ops.flatnonzero(ops.broadcast_to(mask, shape)))


@operator("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if 0 in source.shape:
        return x
    chosen = ops.broadcast_to(mask, broadcast_shape(x.shape, mask.shape))
    earlier = ops.cumsum(chosen.reshape(chosen.size).astype(I64), 0).reshape(chosen.shape) - 1
    return ops.where(chosen, ops.take(source.reshape(source.size), ops.maximum(earlier, 0)), x)


@operator("repeat_interleave.Tensor")
def repeated_positions(counts: Tensor, total: Size | None) -> Tensor:
    total = known_sizes(counts.sum())[0] if total is None else total
    ends = ops.minimum(ops.cumsum(counts.astype(I64), 0), total)
    return ops.cumsum(scatter(ops.zeros(total + 1, I64), 0, ends, 1, "add"), 0)[:total]


def _fills_its_memory(arguments: Arguments) -> bool:
    fake = next(iter(arguments.values()))
    is_dense = fake.permute(memory_order(fake)).is_contiguous()
    return bool(is_dense) and statically_known_true(fake.storage_offset() == 0)


def _strided(shape: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Tensor:
    steps = [coordinates(shape, axis) * stride for axis, stride in enumerate(strides)]
    return ops.broadcast_to(sum(steps, converted(offset or 0, I64)), shape)


@operator("as_strided as_strided_copy prims.as_strided", when=_fills_its_memory)
def as_strided(
    x: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None,
    *,
    result: Result,
) -> Tensor:
    memory = x.transpose(memory_order(result.first_operand)).reshape(x.size)
    return ops.take(memory, _strided(shape, strides, offset))


@operator("as_strided_scatter", when=_fills_its_memory)
def as_strided_scatter(
    x: Tensor,
    part: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None,
    *,
    result: Result,
) -> Tensor:
    order = memory_order(result.first_operand)
    stored = x.transpose(order)
    positions = [_strided(shape, strides, offset)]
    memory = scatter_at(stored.reshape(x.size), (None,), positions, part.astype(x.dtype), None)
    return memory.reshape(stored.shape).transpose([*map(order.index, range(x.ndim))])


@operator("unfold", needs_axis=True)
def unfold(x: Tensor, axis: int, length: Size, step: int, *, result: Result) -> Tensor:
    axis = axis_of(axis, x.ndim)
    windows = rearranging.sliding_windows(x, axis, length, step)
    return ops.moveaxis(windows, axis + 1, -1).reshape(result.shape)


@operator(
    "unfold_backward", when=lambda arguments: bool(arguments["input_sizes"]), ignores=("size",)
)
def overlap_add(x: Tensor, shape: Sequence[Size], axis: int, *, step: int) -> Tensor:
    axis = axis_of(axis, len(shape))
    return ops.moveaxis(fourier.overlap_add(ops.moveaxis(x, axis, -2), step, shape[axis]), -1, axis)


def _matrices_last(x: Tensor, first: int, second: int) -> list[int]:
    last = axes_of((first, second), x.ndim)
    return [*(axis for axis in range(x.ndim) if axis not in last), *last]


@operator("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return rearranging.diagonal(x.transpose(_matrices_last(x, first, second)), offset)


@operator("diagonal_scatter")
def diagonal_scatter(x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    order = _matrices_last(x, first, second)
    matrices = rearranging.with_diagonal(x.transpose(order), part.astype(x.dtype), offset)
    return matrices.transpose([*map(order.index, range(x.ndim))])
