"""Ops that read or write at positions held in tensors. Every position is checked."""

from __future__ import annotations

import builtins
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, ClassVar

import numpy as np

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, I64, INTEGERS, U64, Array, DType, compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.functions import FUNCTIONS
from jitnn.ir.graph import Op, Operand, Point, Shape, TensorType, Value, broadcast_point
from jitnn.ir.index import Expr, Lookup, Size
from jitnn.ir.magnitudes import INT64_MAX
from jitnn.ir.terms import walk
from jitnn.ops import views
from jitnn.ops.builder import apply, as_tensor, op, uniform_value
from jitnn.ops.elementwise import minimum
from jitnn.ops.leaves import Sizes
from jitnn.ops.rules import aligned_shape, axis_of, broadcast_shape, common_type
from jitnn.ops.tensor import Tensor, TensorLike
from jitnn.ops.views import Broadcast, broadcast_to, replaced, reshape

Sources = tuple[int | None, ...]
"""For each axis of the data: the axis of the other side that runs along it, or None where the
next position tensor says."""

_NOT_POSITIONS = slice | EllipsisType | None


def _data_point(
    sources: Sources, point: Point, shape: Shape, positions: Sequence[Operand]
) -> Point:
    given = iter(positions)
    result = []
    for source, extent in zip(sources, shape, strict=True):
        if source is None:
            holder = next(given)
            result.append(holder.position(broadcast_point(point, holder.shape), extent))
        else:
            result.append(point[source])
    return tuple(result)


def _check_positions(
    sources: Sources, data: Value, positions: Sequence[Value], shape: Shape
) -> None:
    for x in positions:
        if x.dtype not in INTEGERS:
            raise ShapeError(f"indices must be integers, not {x!r}")
    for axis, source in enumerate(sources):
        if source is None and data.shape[axis] == 0 and 0 not in shape:
            raise ShapeError(f"axis {axis} of {data!r} is empty, so no index is in range")
        if source is not None and sizes.less(data.shape[axis], shape[source]):
            wanted = sizes.describe(shape[source])
            raise ShapeError(f"axis {axis} of {data!r} is shorter than the indices' {wanted}")


@dataclass(frozen=True)
class Take(Op):
    """Inputs: the data, then position tensors that broadcast to `shape`."""

    sources: Sources
    shape: Shape

    def result(self, inputs: Sequence[Value]) -> TensorType:
        _check_positions(self.sources, inputs[0], inputs[1:], self.shape)
        return TensorType(inputs[0].dtype, self.shape)

    def element(self, out: Point, inputs: Sequence[Operand]) -> sc.Scalar:
        data, *positions = inputs
        point = _data_point(self.sources, out, data.shape, positions)
        element = data.at(point)
        # Data that is the same all along an axis ignores the position, which must still be checked.
        used = set(walk([element]))
        for position in point:
            if isinstance(position, Lookup) and position not in used:
                element = sc.select(position.scalar >= 0, element, 0)
        return element

    def fold(self, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array | None:
        data, *positions = arrays
        if data.dtype != object or any(isinstance(p, Expr) for x in positions for p in x.flat):
            return None
        grid, given = np.indices(shape, sparse=True), iter(positions)
        key = [next(given).astype(np.int64) if s is None else grid[s] for s in self.sources]
        try:
            return np.broadcast_to(np.asarray(data[tuple(key)], object), shape)
        except IndexError as error:
            raise ShapeError(str(error)) from None


@dataclass(frozen=True)
class Sequential(Op):
    """Writes its result step by step, in order."""

    costly: ClassVar[bool] = True
    foldable: ClassVar[bool] = False
    starts_as_copy: ClassVar[bool] = True
    """Whether the result starts as its first input. If not, the steps write all of it."""

    def domain(self, inputs: Sequence[Value]) -> tuple[Shape, tuple[int, ...]]:
        """The shape of all the steps, and its axes along which they are independent."""
        raise NotImplementedError

    def step(
        self, point: Point, state: Operand, inputs: Sequence[Operand]
    ) -> tuple[Point, sc.Scalar]:
        """Which element of the result to set, and to what. `state` reads the result so far."""
        raise NotImplementedError


@dataclass(frozen=True)
class Scatter(Sequential):
    """Inputs: the data, the updates, then position tensors that broadcast to the updates."""

    sources: Sources
    combine: str | None

    def result(self, inputs: Sequence[Value]) -> TensorType:
        data, updates, *positions = inputs
        _check_positions(self.sources, data, positions, updates.shape)
        return TensorType(common_type([data, updates]), data.shape)

    def domain(self, inputs: Sequence[Value]) -> tuple[Shape, tuple[int, ...]]:
        return inputs[1].shape, tuple(axis for axis in self.sources if axis is not None)

    def step(
        self, point: Point, state: Operand, inputs: Sequence[Operand]
    ) -> tuple[Point, sc.Scalar]:
        _, updates, *positions = inputs
        target, update = _data_point(self.sources, point, state.shape, positions), updates.at(point)
        return target, sc.call(self.combine, state.at(target), update) if self.combine else update


@dataclass(frozen=True)
class Cumulative(Sequential):
    starts_as_copy: ClassVar[bool] = False

    function: str
    axis: int
    reverse: bool

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(common_type(inputs, FUNCTIONS[self.function].accepts), inputs[0].shape)

    def domain(self, inputs: Sequence[Value]) -> tuple[Shape, tuple[int, ...]]:
        shape = inputs[0].shape
        return shape, tuple(axis for axis in range(len(shape)) if axis != self.axis)

    def step(
        self, point: Point, state: Operand, inputs: Sequence[Operand]
    ) -> tuple[Point, sc.Scalar]:
        earlier, last = point[self.axis] - 1, state.shape[self.axis] - 1
        before, here = (
            replaced(point, self.axis, last - step if self.reverse else step)
            for step in (earlier, earlier + 1)
        )
        so_far, own = state.at(before, (earlier,)), inputs[0].at(here)
        return here, sc.select(sc.holds([earlier]), sc.call(self.function, so_far, own), own)


def as_positions(x: Tensor) -> Tensor:
    """As int64. A uint64 beyond that range stays out of range, and does not count from the end."""
    return (minimum(x, INT64_MAX) if x.dtype == U64 else x).astype(I64)


def _aligned(positions: Sequence[Tensor], shape: Shape) -> list[Tensor]:
    signed = [as_positions(x) if x.dtype == U64 else x for x in positions]
    aligned = [reshape(x, aligned_shape(x.shape, shape)) for x in signed]
    return [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in aligned]


def take_at(data: Tensor, sources: Sources, positions: Sequence[Tensor], shape: Shape) -> Tensor:
    """The general gather; see `Take`."""
    shape = tuple(map(sizes.dimension, shape))
    return apply(Take(sources, shape), data, *_aligned(positions, shape))


def combiner_for(dtype: DType, combine: str) -> str:
    """The sum of bools is their maximum, and their product their minimum."""
    return {"add": "max", "mul": "min"}.get(combine, combine) if dtype == BOOL else combine


def scatter_at(
    data: Tensor,
    sources: Sources,
    positions: Sequence[Tensor],
    updates: Tensor,
    combine: str | None,
) -> Tensor:
    """The general scatter; see `Scatter`. `combine` is "add", "mul", "min", "max" or None."""
    if combine is not None:
        common_type([data], FUNCTIONS[combine].accepts)
    scattered = apply(Scatter(sources, combine), data, updates, *_aligned(positions, updates.shape))
    return data if 0 in updates.shape else scattered


def locate(
    shape: Shape, picks: Mapping[int, Tensor], adjacent: bool
) -> tuple[Sources, list[Tensor], Shape]:
    """NumPy's advanced indexing, as the arguments of `take_at`. `picks` has the indices by axis.

    Their common axes stand where they do if they are `adjacent` in the key, and otherwise first.
    """
    common = broadcast_shape(*[positions.shape for positions in picks.values()])
    kept = [axis for axis in range(len(shape)) if axis not in picks]
    cut = min(picks) if adjacent else 0
    before, after = kept[:cut], kept[cut:]
    order = [*before, *[None] * len(common), *after]
    sources = tuple(None if axis in picks else order.index(axis) for axis in range(len(shape)))
    positions = [reshape(x, x.shape + (1,) * len(after)) for x in picks.values()]
    return sources, positions, (*(shape[a] for a in before), *common, *(shape[a] for a in after))


def are_adjacent(places: Collection[int]) -> bool:
    return max(places) - min(places) + 1 == len(places)


def without_ellipsis(x: Tensor, items: Sequence[Any], used: int) -> list[Any]:
    """A key that indexes `used` axes, with slices for `...` and for the axes that are left over."""
    at, *others = [n for n, item in enumerate(items) if item is ...] or [len(items)]
    if used > x.ndim or others:
        raise ShapeError(f"{x!r} takes at most {x.ndim} indices and one '...'")
    return [*items[:at], *[builtins.slice(None)] * (x.ndim - used), *items[at + 1 :]]


def _pick(x: Tensor, axis: int, position: Size) -> Tensor:
    size = x.shape[axis]
    start = position + size if sizes.less(position, 0) else position
    if sizes.less(start, 0) or sizes.at_most(size, start):
        index = sizes.describe(position)
        raise ShapeError(f"index {index} is out of range for axis {axis} of {x!r}")
    return reshape(views.slice(x, axis, start, start + 1), x.shape[:axis] + x.shape[axis + 1 :])


@op
def take(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """As `numpy.take`: the axes of `indices` replace `axis`."""
    x, indices = as_tensor(x), as_tensor(indices)
    axis = axis_of(axis, x.ndim)
    if indices.size == 1 and indices.dtype in INTEGERS:
        only = indices.op.entries[0] if isinstance(indices.op, Sizes) else uniform_value(indices)
        if only is not None:
            shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
            return reshape(_pick(x, axis, only), shape)
    return take_at(x, *locate(x.shape, {axis: indices}, adjacent=True))


def _along(x: Tensor, indices: Tensor, axis: int) -> Sources:
    if indices.ndim != x.ndim:
        raise ShapeError(f"the indices must have the rank of {x!r}, unlike {indices!r}")
    axis = axis_of(axis, x.ndim)
    return tuple(None if a == axis else a for a in range(x.ndim))


@op
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int) -> Tensor:
    """The result has the shape of `indices`."""
    x, indices = as_tensor(x), as_tensor(indices)
    return take_at(x, _along(x, indices, axis), [indices], indices.shape)


@op
def put_along_axis(
    x: TensorLike, indices: TensorLike, values: TensorLike, axis: int, combine: str | None = None
) -> Tensor:
    """A copy of x with `values` written, or combined by "add", "mul", "min" or "max", in order."""
    x, indices = as_tensor(x), as_tensor(indices)
    if combine not in (None, "add", "mul", "min", "max"):
        raise ShapeError(f"combine must be 'add', 'mul', 'min', 'max' or None, not {combine!r}")
    updates = broadcast_to(as_tensor(values, x.dtype), indices.shape)
    return scatter_at(x, _along(x, indices, axis), [indices], updates, combine)


@op
def cumsum(x: TensorLike, axis: int) -> Tensor:
    return cumulative("add", as_tensor(x), axis)


@op
def cumprod(x: TensorLike, axis: int) -> Tensor:
    return cumulative("mul", as_tensor(x), axis)


def cumulative(function: str, x: Tensor, axis: int, reverse: bool = False) -> Tensor:
    wide = x.astype(compute_type(x.dtype))
    return apply(Cumulative(function, axis_of(axis, x.ndim), reverse), wide).astype(x.dtype)


@op
def getitem(x: Tensor, key: Any) -> Tensor:
    """NumPy's indexing, with integers, slices, None, `...` and adjacent arrays of indices."""
    given = key if isinstance(key, tuple) else (key,)
    places = [n for n, item in enumerate(given) if not isinstance(item, _NOT_POSITIONS)]
    items = without_ellipsis(x, given, sum(item is not None and item is not ... for item in given))
    picks = [i for i, item in enumerate(items) if not isinstance(item, _NOT_POSITIONS)]
    by_arrays = any(not isinstance(items[i], int | np.integer | Expr) for i in picks)
    if by_arrays and not are_adjacent(picks):
        raise ShapeError("arrays of indices, and integers used with them, must be adjacent")
    for axis, item in enumerate(items):
        if item is None:
            x = views.expand_dims(x, axis)
        elif isinstance(item, builtins.slice):
            x = views.slice(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
    if not by_arrays:
        for axis in reversed(picks):
            x = take(x, items[axis], axis)
        return x
    positions = {axis: as_tensor(items[axis]) for axis in picks}
    return take_at(x, *locate(x.shape, positions, are_adjacent(places)))
