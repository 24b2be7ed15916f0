"""Ops that only rearrange elements. They become index arithmetic, not copies."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Op, Operand, Point, Shape, TensorType, Value
from jitnn.ir.index import Index, Size, ceil_div, exact_quotient, flatten, product, unflatten
from jitnn.ops.builder import apply, as_tensor, op
from jitnn.ops.rules import (
    aligned_shape,
    as_shape,
    as_size,
    axes_of,
    axis_of,
    broadcast_shape,
    common_type,
)
from jitnn.ops.tensor import Axes, Tensor, TensorLike

MAX_PIECES = 1 << 16


@dataclass(frozen=True)
class View(Op):
    """Each element is one element of the only input."""

    def source(self, out: Point, shape: Shape) -> Point:
        """The point of the input, whose shape is given, that `out` shows."""
        raise NotImplementedError

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        return inputs[0].at(self.source(out, inputs[0].shape))


@dataclass(frozen=True)
class Bijection(View):
    """A view that shows each input element once, so that a producer can write through it."""

    def target(self, point: Point, shape: Shape) -> Point:
        """The inverse of `source`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(Bijection):
    shape: Shape

    def result(self, inputs: Sequence[Value]) -> TensorType:
        (x,) = inputs
        if not sizes.equal(x.size, product(self.shape)):
            wanted = sizes.describe_shape(self.shape)
            raise ShapeError(f"cannot reshape {x!r} to {wanted}: the element counts differ")
        return TensorType(x.dtype, self.shape)

    def source(self, out: Point, shape: Shape) -> Point:
        return _regroup(out, self.shape, shape)

    def target(self, point: Point, shape: Shape) -> Point:
        return _regroup(point, shape, self.shape)

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        return arrays[0].reshape(shape)


def _regroup(point: Point, shape: Shape, new_shape: Shape) -> Point:
    """The same row-major position in another shape. Axes that both shapes keep pass untouched."""
    old = [(i, size) for i, size in zip(point, shape, strict=True) if size != 1]
    new = [size for size in new_shape if size != 1]
    head: list[Index] = []
    tail: list[Index] = []
    while old and new and old[0][1] == new[0]:
        head.append(old.pop(0)[0])
        new.pop(0)
    while old and new and old[-1][1] == new[-1]:
        tail.insert(0, old.pop()[0])
        new.pop()
    middle = unflatten(flatten([i for i, _ in old], [size for _, size in old]), new)
    moved = iter([*head, *middle, *tail])
    return tuple(0 if size == 1 else next(moved) for size in new_shape)


@dataclass(frozen=True)
class Transpose(Bijection):
    """Output axis i is input axis `axes[i]`."""

    axes: tuple[int, ...]

    def result(self, inputs: Sequence[Value]) -> TensorType:
        (x,) = inputs
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.axes))

    def source(self, out: Point, shape: Shape) -> Point:
        return tuple(out[self.axes.index(axis)] for axis in range(len(out)))

    def target(self, point: Point, shape: Shape) -> Point:
        return tuple(point[axis] for axis in self.axes)

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        return arrays[0].transpose(self.axes)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats along the axes where the input, of the same rank, has a static 1."""

    shape: Shape

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(inputs[0].dtype, self.shape)

    def source(self, out: Point, shape: Shape) -> Point:
        return tuple(0 if size == 1 else i for i, size in zip(out, shape, strict=True))

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(arrays[0], shape)


@dataclass(frozen=True)
class Slice(View):
    axis: int
    start: Size
    step: int
    length: Size

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(inputs[0].dtype, replaced(inputs[0].shape, self.axis, self.length))

    def source(self, out: Point, shape: Shape) -> Point:
        return replaced(out, self.axis, self.start + self.step * out[self.axis])

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        rest = builtins.slice(sizes.fixed(self.start), None, self.step)
        moved = np.moveaxis(arrays[0], self.axis, 0)[rest][: shape[self.axis]]
        return np.moveaxis(moved, 0, self.axis)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def result(self, inputs: Sequence[Value]) -> TensorType:
        length = sum(x.shape[self.axis] for x in inputs)
        return TensorType(inputs[0].dtype, replaced(inputs[0].shape, self.axis, length))

    def starts(self, parts: Sequence[Value] | Sequence[Operand]) -> list[Size]:
        """Where each part begins, and then where the last one ends."""
        return list(itertools.accumulate([0, *(part.shape[self.axis] for part in parts)]))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        starts, i = self.starts(inputs), out[self.axis]
        chosen = None
        for number, part in enumerate(inputs):
            start, end = starts[number : number + 2]
            after = (i - start,) if number else ()
            before = (end - 1 - i,) if number + 1 < len(inputs) else ()
            element = part.at(replaced(out, self.axis, i - start), after + before)
            chosen = element if chosen is None else sc.select(sc.holds(after), element, chosen)
        assert chosen is not None
        return chosen

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds the first input with the second, a scalar. A negative amount crops."""

    before: Shape
    after: Shape

    def result(self, inputs: Sequence[Value]) -> TensorType:
        amounts = zip(inputs[0].shape, self.before, self.after, strict=True)
        return TensorType(common_type(inputs), tuple(sum(sizes_) for sizes_ in amounts))

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        x, fill = inputs
        point = tuple(i - before for i, before in zip(out, self.before, strict=True))
        padded = [
            axis for axis in range(len(out)) if self.before[axis] != 0 or self.after[axis] != 0
        ]
        inside = within([point[axis] for axis in padded], [x.shape[axis] for axis in padded])
        return sc.select(sc.holds(inside), x.at(point, inside), fill.at(()))


def within(point: Sequence[Index], shape: Sequence[Size]) -> sc.Conditions:
    return tuple(c for i, size in zip(point, shape, strict=True) for c in (i, size - 1 - i))


def replaced(items: Sequence[Index], axis: int, item: Index) -> tuple[Index, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


@op
def reshape(x: TensorLike, shape: Size | Sequence[Size]) -> Tensor:
    """One size may be -1, for whatever is left."""
    x, shape = as_tensor(x), as_shape(shape)
    unknown = [axis for axis, size in enumerate(shape) if sizes.equal(size, -1)]
    shape = tuple(1 if a in unknown else sizes.dimension(size) for a, size in enumerate(shape))
    if len(unknown) > 1 or (unknown and 0 in shape):
        raise ShapeError(f"a shape for {x!r} may have one -1, and then no 0")
    if unknown and sizes.at_most(1, rest := product(shape)):
        missing = exact_quotient(x.size, rest)
        missing = sizes.dimension(x.size // rest if missing is None else missing)
        shape = replaced(shape, unknown[0], missing)
    Reshape(shape).result([x])
    if isinstance(x.op, Reshape):
        x = x.inputs[0]
    if all(isinstance(size, int) for size in shape):
        x = _at_fixed_sizes(x)
    return x if shape == x.shape else apply(Reshape(shape), x)


def _at_fixed_sizes(x: Tensor) -> Tensor:
    """An image that a model declares dynamic, but reshapes to a fixed shape, has one size.

    With that size written out, its indices need no division by sizes at run time.
    """
    dynamic = [axis for axis, size in enumerate(x.shape) if not isinstance(size, int)]
    for axis in dynamic if len(dynamic) > 1 and x.ndim > 3 else ():
        x = apply(Slice(axis, 0, 1, sizes.fixed(x.shape[axis])), x)
    return x


@op
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Output axis i is input axis `axes[i]`; by default the order is reversed."""
    x = as_tensor(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"axes {list(order)} must name each axis of {x!r} once")
    if isinstance(x.op, Transpose):
        order, x = tuple(x.op.axes[axis] for axis in order), x.inputs[0]
    return x if order == tuple(range(x.ndim)) else apply(Transpose(order), x)


@op
def swapaxes(x: TensorLike, first: int, second: int) -> Tensor:
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = axis_of(first, x.ndim), axis_of(second, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


@op
def moveaxis(x: TensorLike, source: int, destination: int) -> Tensor:
    x = as_tensor(x)
    order = list(range(x.ndim))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order)


@op
def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    x = as_tensor(x)
    rank = x.ndim + np.size(axis)
    added, kept = axes_of(axis, rank), iter(x.shape)
    return reshape(x, [1 if a in added else next(kept) for a in range(rank)])


@op
def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """By default, every axis of size 1 goes."""
    x = as_tensor(x)
    dropped = [a for a in axes_of(axis, x.ndim) if sizes.equal(x.shape[a], 1)]
    if axis is not None and len(dropped) != np.size(axis):
        raise ShapeError(f"only axes of size 1 can be squeezed, not {axis} of {x!r}")
    return reshape(x, [size for a, size in enumerate(x.shape) if a not in dropped])


@op
def broadcast_to(x: TensorLike, shape: Sequence[Size]) -> Tensor:
    x, shape = as_tensor(x), tuple(map(sizes.dimension, as_shape(shape)))
    if not sizes.same_shape(broadcast_shape(shape, x.shape), shape):
        raise ShapeError(f"{x!r} does not broadcast to {sizes.describe_shape(shape)}")
    if isinstance(x.op, Broadcast):
        x = x.inputs[0]
    x = reshape(x, aligned_shape(x.shape, shape))
    repeats = any(size == 1 and full != 1 for size, full in zip(x.shape, shape, strict=True))
    return apply(Broadcast(shape), x) if repeats else x


@op
def slice(
    x: TensorLike, axis: int, start: Size | None = None, stop: Size | None = None, step: int = 1
) -> Tensor:
    """`x[start:stop:step]` along one axis, by Python's rules."""
    x = as_tensor(x)
    axis, step = axis_of(axis, x.ndim), sizes.fixed(as_size(step))
    if step == 0:
        raise ShapeError("a slice's step must not be 0")
    size = x.shape[axis]
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        bound = as_size(bound)
        if sizes.less(bound, 0):
            return sizes.maximum(bound + size, least)
        return sizes.minimum(bound, most)

    first = clamped(start, least if step > 0 else most)
    end = clamped(stop, most if step > 0 else least)
    span = sizes.maximum(end - first if step > 0 else first - end, 0)
    length = sizes.dimension(ceil_div(span, abs(step)))
    if first == 0 and step == 1 and length == size:
        return x
    if x.op == Concat(axis) and step == 1:
        for part, begins in zip(x.inputs, Concat(axis).starts(x.inputs), strict=False):
            if begins == first and part.shape[axis] == length:
                return part
    return apply(Slice(axis, first, 1 if length == 1 else step, length), x)


@op
def split(x: TensorLike, parts: int | Sequence[Size], axis: int = 0) -> list[Tensor]:
    """Into `parts` equal pieces, or into pieces of the listed lengths."""
    x = as_tensor(x)
    size = x.shape[axis_of(axis, x.ndim)]
    if isinstance(parts, int) and parts > MAX_PIECES:
        raise ShapeError(f"a tensor is split into at most {MAX_PIECES:,} pieces, not {parts}")
    lengths = [size // max(parts, 1)] * parts if isinstance(parts, int) else as_shape(parts)
    if not sizes.equal(sum(lengths), size) or any(sizes.less(n, 0) for n in lengths):
        pieces = sizes.describe_shape(lengths)
        raise ShapeError(f"pieces of {pieces} do not add up to axis {axis} of {x!r}")
    starts = list(itertools.accumulate([0, *lengths]))
    return [slice(x, axis, start, stop) for start, stop in itertools.pairwise(starts)]


@op
def concat(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    tensors = [as_tensor(part) for part in parts]
    if not tensors:
        raise ShapeError("there must be at least one part")
    common_type(tensors)
    first = tensors[0]
    axis = axis_of(axis, first.ndim)
    for x in tensors[1:]:
        if x.ndim != first.ndim or not sizes.same_shape(
            replaced(x.shape, axis, 1), replaced(first.shape, axis, 1)
        ):
            raise ShapeError(f"parts may differ only along axis {axis}, unlike {first!r} and {x!r}")
    filled = [x for x in tensors if x.shape[axis] != 0] or [first]
    return filled[0] if len(filled) == 1 else apply(Concat(axis), *filled)


@op
def stack(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    return concat([expand_dims(part, axis) for part in parts], axis)


@op
def pad(x: TensorLike, amounts: Sequence[Sequence[Size]], value: TensorLike = 0) -> Tensor:
    """`amounts` has (before, after) for each axis. A negative amount crops."""
    x = as_tensor(x)
    if len(amounts) != x.ndim or any(len(pair) != 2 for pair in amounts):
        raise ShapeError(f"{x!r} needs {x.ndim} pairs of amounts, not {list(amounts)}")
    before, after = (as_shape([pair[side] for pair in amounts]) for side in (0, 1))
    if all(amount == 0 for amount in before + after):
        return x
    return apply(Pad(before, after), x, reshape(as_tensor(value, x.dtype), ()))


def pad_axis(x: Tensor, axis: int, before: Size, after: Size, value: TensorLike = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    return pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.ndim)], value)


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = slice(x, axis, step=-1)
    return x


def along_axis(x: Tensor, axis: int, rank: int) -> Tensor:
    """Ready to broadcast to a tensor of that rank, with its first axis at `axis`."""
    return reshape(x, x.shape + (1,) * (rank - axis_of(axis, rank) - x.ndim))


def with_least_rank(x: Tensor, rank: int) -> Tensor:
    """With leading axes of size 1, if it has too few."""
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


@dataclass(frozen=True)
class Copy(Bijection):
    """The same elements, stored anew: for an output that repeats a value, or in another layout."""

    foldable: ClassVar[bool] = False

    destination: int | str | None = None
    """Tells copies of one value apart."""

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape)

    def source(self, out: Point, shape: Shape) -> Point:
        return out

    def target(self, point: Point, shape: Shape) -> Point:
        return point


ROW_MAJOR = Copy("row-major")
"""A copy that is stored in the order of its own axes."""
