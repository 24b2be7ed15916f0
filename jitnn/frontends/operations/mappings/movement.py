"""Operations that rearrange or pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitnn import ops
from jitnn.frontends.operations.arguments import (
    Ints,
    channels_first,
    chosen,
    counted,
    in_layout,
    int_list,
    moves,
    of_shape,
    one_int,
    pairs,
    size_list,
)
from jitnn.frontends.operations.graph import Operand
from jitnn.ir import sizes
from jitnn.ir.dtypes import I32, INTEGERS
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor, rearranging, sequences, views
from jitnn.ops.builder import from_sizes
from jitnn.ops.elementwise import as_tensors
from jitnn.ops.rules import at_least, axis_of


@moves
def identity(x: Tensor) -> Tensor:
    """Also changes the scale, or quantises, where the output's operand says so."""
    return x


@moves
def reshape(x: Tensor, shape: Ints) -> Tensor:
    return x.reshape(size_list(shape))


@moves
def expand_dims(x: Tensor, axis: Ints) -> Tensor:
    return ops.expand_dims(x, int_list(axis))


@moves
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    listed = [] if axes is None else int_list(axes)
    return ops.squeeze(x, sorted({axis_of(axis, x.ndim) for axis in listed}) or None)


@moves
def transpose(x: Tensor, order: Ints | None = None) -> Tensor:
    return ops.transpose(x, None if order is None else int_list(order))


@moves
def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return ops.concat(parts, axis)


@moves
def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return ops.stack(parts, axis)


@moves
def unstack(x: Tensor, axis: int, outputs: Sequence[Operand]) -> list[Tensor]:
    rows = ops.moveaxis(x, axis, 0)
    return list(of_shape("the input", rows, (len(outputs), *rows.shape[1:])))


@moves
def split(
    x: Tensor, axis: Ints, outputs: Sequence[Operand], count: int = 0, lengths: Ints = ()
) -> list[Tensor]:
    """Into equal parts, or into `lengths`, of which one may be -1 for the rest."""
    along, given = axis_of(one_int(axis), x.ndim), int_list(lengths)
    rest = x.shape[along] - sum(length for length in given if length != -1)
    parts = [rest if length == -1 else length for length in given] or count or len(outputs)
    return counted("the list of parts", ops.split(x, parts, along), len(outputs))


@moves
def window(x: Tensor, begin: Ints, size: Ints, axes: Ints = ()) -> Tensor:
    """A size of -1 takes the rest."""
    along = int_list(axes) or list(range(x.ndim))
    starts = counted("begin", size_list(begin), len(along))
    lengths = counted("size", size_list(size), len(along))
    for axis, start, length in zip(along, starts, lengths, strict=True):
        whole = x.shape[axis_of(axis, x.ndim)]
        stop = whole if sizes.equal(length, -1) else start + length
        if sizes.less(start, 0) or sizes.less(stop, start) or sizes.less(whole, stop):
            span = f"{sizes.describe(start)} to {sizes.describe(stop)}"
            raise ShapeError(f"the slice from {span} does not lie within axis {axis} of {x!r}")
        x = ops.slice(x, axis, start, stop)
    return x


@moves
def strided_slice(
    x: Tensor,
    begin: Ints,
    end: Ints,
    strides: Ints,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    end_is_length: bool = False,
    strict: bool = False,
) -> Tensor:
    """If `strict`, an axis that shrinks must be sliced forwards to a length of 1."""
    starts = size_list(begin)
    stops = counted("end", size_list(end), len(starts))
    steps = counted("strides", int_list(strides), len(starts))
    key: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        first = None if begin_mask >> i & 1 else start
        last = None if end_mask >> i & 1 else stop + start * end_is_length
        if ellipsis_mask >> i & 1:
            key.append(...)
        elif new_axis_mask >> i & 1:
            key.append(None)
        elif shrink_mask >> i & 1:
            if strict and (
                step < 1 or sizes.fixed(ops.slice(x, i, first, last, step).shape[i]) != 1
            ):
                raise ShapeError(f"axis {i} shrinks, so needs a positive stride and a length of 1")
            key.append(0 if first is None else first)
        else:
            key.append(slice(first, last, step))
    return x[tuple(key)]


@moves
def tile(x: Tensor, multiples: Ints) -> Tensor:
    counts = size_list(multiples)
    return rearranging.tile(views.with_least_rank(x, len(counts)), counts)


@moves
def broadcast_to(x: Tensor, shape: Ints) -> Tensor:
    return ops.broadcast_to(x, size_list(shape))


@moves
def reverse(x: Tensor, axes: Ints) -> Tensor:
    return views.flip(x, int_list(axes))


def pad(x: Tensor, pads: Ints, value: Tensor | float = 0) -> Tensor:
    fill = value.reshape(()) if isinstance(value, Tensor) else value
    return ops.pad(x, pairs("pads", pads, x.ndim), fill)


@moves
def pad_stored(x: Tensor, pads: Ints, value: float) -> Tensor:
    """For a quantised tensor, the value is a stored integer."""
    return pad(x, pads, value)


@moves
def mirror_pad(x: Tensor, pads: Ints, mode: int) -> Tensor:
    name, amounts = (
        chosen("mode", {0: "reflect", 1: "symmetric"}, mode),
        pairs("pads", pads, x.ndim),
    )
    for size, pair in zip(x.shape, amounts, strict=True):
        if sizes.less(size - 1 + mode, max(pair)):
            raise ShapeError(f"pads of {list(pair)} reach beyond the mirror image of {x!r}")
    return ops.pad_from_edges(x, amounts, name)


@moves
def gather(x: Tensor, indices: Tensor, axis: Ints = 0, batch_dims: int = 0) -> Tensor:
    along = axis_of(one_int(axis), x.ndim)
    if not batch_dims:
        return ops.take(x, indices, along)
    batch = axis_of(batch_dims, indices.ndim + 1) - (batch_dims < 0)
    picked = rearranging.gather_nd(ops.moveaxis(x, along, batch), indices[..., None], batch)
    between = range(indices.ndim, indices.ndim + along - batch)
    order = [*range(batch), *between, *range(batch, indices.ndim)]
    return picked.transpose(*order, *range(len(order), picked.ndim))


@moves
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return rearranging.gather_nd(x, indices)


def scatter_nd(indices: Tensor, updates: Tensor, shape: Ints) -> Tensor:
    """Onto zeros. Updates to one place add up."""
    blank = ops.zeros(size_list(shape), updates.dtype)
    return rearranging.scatter_nd(blank, indices, updates, "add")


def sparse_to_dense(
    indices: Tensor, shape: Ints, values: Tensor, default: Tensor | float = 0
) -> Tensor:
    blank = fill(shape, default).astype(values.dtype)
    rows = indices.reshape(-1, blank.ndim)
    return rearranging.scatter_nd(blank, rows, ops.broadcast_to(values, rows.shape[:1]), None)


@moves
def hashtable_lookup(queries: Tensor, keys: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    found = queries[:, None] == of_shape("keys", keys, x.shape[:1])
    hits, rows = ops.any(found, 1), ops.take(x, ops.argmax(found.astype(I32), 1))
    return ops.where(views.along_axis(hits, 0, x.ndim), rows, 0), hits


def fill(shape: Ints, value: Tensor | float) -> Tensor:
    return ops.full(size_list(shape), value.reshape(()) if isinstance(value, Tensor) else value)


def one_hot(indices: Tensor, depth: Ints, on: Tensor, off: Tensor, axis: int = -1) -> Tensor:
    chosen = sequences.one_hot(indices, one_int(depth), axis)
    return ops.where(chosen, on.reshape(()), off.reshape(()))


def arange(start: Tensor | float, limit: Tensor | float, delta: Tensor | float) -> Tensor:
    first, last, step = as_tensors(start, limit, delta)
    if first.dtype in INTEGERS:
        return ops.arange(
            size_list(first.reshape(1))[0], size_list(last.reshape(1))[0], one_int(step)
        )
    return sequences.float_range(first, last, step)


def shape_of(x: Tensor) -> Tensor:
    return from_sizes(list(x.shape), I32)


def rank(x: Tensor) -> Tensor:
    return ops.constant(x.ndim, I32)


@moves
def channel_shuffle(x: Tensor, groups: int, axis: int) -> Tensor:
    at_least("groups", 1, groups)
    last = ops.moveaxis(x, axis, -1)
    grouped = last.reshape(*last.shape[:-1], groups, last.shape[-1] // groups)
    return ops.moveaxis(grouped.mT.reshape(last.shape), -1, axis)


@moves
def depth_to_space(x: Tensor, block: int, nchw: bool = False, mode: str = "DCR") -> Tensor:
    return in_layout(rearranging.depth_to_space(channels_first(x, nchw), block, mode), nchw)


@moves
def space_to_depth(x: Tensor, block: int, nchw: bool = False) -> Tensor:
    return in_layout(rearranging.space_to_depth(channels_first(x, nchw), block), nchw)


def _blocks(x: Tensor, block: Ints) -> list[int]:
    counts = counted("the block", int_list(block), x.ndim - 2)
    at_least("the block", 1, *counts)
    return counts


def space_to_batch(x: Tensor, block: Ints, pads: Ints, nchw: bool = False) -> Tensor:
    x, counts = ops.moveaxis(x, 1 if nchw else -1, -1), _blocks(x, block)
    x = ops.pad(x, [(0, 0), *pairs("pads", pads, len(counts)), (0, 0)])
    for axis, count in reversed(list(enumerate(counts, 1))):
        before, coarse, after = x.shape[:axis], x.shape[axis] // count, x.shape[axis + 1 :]
        phases = ops.moveaxis(x.reshape(*before, coarse, count, *after), axis + 1, 0)
        x = phases.reshape(count * before[0], *before[1:], coarse, *after)
    return ops.moveaxis(x, -1, 1 if nchw else -1)


@moves
def batch_to_space(x: Tensor, block: Ints, crops: Ints | None = None, nchw: bool = False) -> Tensor:
    x, counts = ops.moveaxis(x, 1 if nchw else -1, -1), _blocks(x, block)
    cut = [(0, 0)] * len(counts) if crops is None else pairs("crops", crops, len(counts))
    for axis, (count, (front, back)) in enumerate(zip(counts, cut, strict=True), 1):
        shape = [x.shape[0] // count, *x.shape[1:]]
        x = ops.moveaxis(x.reshape(count, *shape), 0, axis + 1)
        shape[axis] *= count
        x = ops.slice(x.reshape(shape), axis, front, sizes.maximum(shape[axis] - back, 0))
    return ops.moveaxis(x, -1, 1 if nchw else -1)
