"""Operators that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.registry import Takes, operator
from jitnn.frontends.onnx.types import Ints, Traced, int_list, scalar, size_list
from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, ceil_div
from jitnn.ops import Tensor, rearranging
from jitnn.ops.padding import pad_from_edges
from jitnn.ops.rules import axes_of, axis_of, broadcast_shape


@operator("Identity", takes=Takes.ANYTHING)
def identity(x: Traced) -> Traced:
    return x


@operator("Reshape", takes=Takes.BITS)
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    wanted = size_list(shape)
    for axis, size in enumerate(wanted):
        if not allowzero and sizes.equal(size, 0):
            wanted[axis] = x.shape[axis_of(axis, x.ndim)]
    return ops.reshape(x, wanted)


@operator("Flatten", takes=Takes.BITS)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return rearranging.flatten(x, axis)


@operator("Squeeze", takes=Takes.BITS)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return ops.squeeze(x, None if axes is None else int_list(axes))


@operator("Unsqueeze", takes=Takes.BITS)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return ops.expand_dims(x, int_list(axes))


@operator("Transpose", takes=Takes.BITS)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@operator("Expand", takes=Takes.BITS)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, broadcast_shape(x.shape, [*map(sizes.dimension, size_list(shape))]))


@operator("Tile", takes=Takes.BITS)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return rearranging.tile(x, size_list(repeats))


@operator("Concat", takes=Takes.BITS)
def concat(*parts: Tensor, axis: int) -> Tensor:
    # Exporters leave in PyTorch's empty vector, which it lets join a tensor of any shape.
    return ops.concat([x for x in parts if x.shape != (0,)] or parts, axis)


@operator("Split", takes=Takes.BITS)
def split(
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    if split is not None:
        return tuple(ops.split(x, size_list(split), axis))
    if num_outputs is None:
        return tuple(ops.split(x, len(outputs), axis))
    if num_outputs != len(outputs):
        raise ShapeError(f"num_outputs is {num_outputs}, but it has {len(outputs)} outputs")
    length = ceil_div(x.shape[axis_of(axis, x.ndim)], num_outputs)
    return tuple(rearranging.pieces(x, axis, length, num_outputs))


@operator("Slice", takes=Takes.BITS)
def slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    firsts, stops = size_list(starts), size_list(ends)
    along = axes_of(range(len(firsts)) if axes is None else int_list(axes), x.ndim)
    strides = [1] * len(along) if steps is None else int_list(steps)
    if not len(firsts) == len(stops) == len(along) == len(strides):
        raise ShapeError("starts, ends, axes and steps must have one length")
    for axis, start, stop, step in zip(along, firsts, stops, strides, strict=True):
        if step < 0 and sizes.less(start + x.shape[axis], 0):
            start = 0  # Python would give nothing here, but ONNX clamps to the first element.
        x = ops.slice(x, axis, start, stop, step)
    return x


@operator("Pad", takes=Takes.BITS, mode=("constant", "reflect", "edge", "wrap"))
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensor:
    along, given = axes_of(None if axes is None else int_list(axes), x.ndim), size_list(pads)
    if len(given) != 2 * len(along):
        raise ShapeError(f"padding {len(along)} axes takes {2 * len(along)} pads, not {len(given)}")
    amounts: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for position, axis in enumerate(along):
        amounts[axis] = given[position], given[position + len(along)]
    if mode != "constant":
        return pad_from_edges(x, amounts, mode)
    if isinstance(value, Tensor):
        value = None if value.size == 0 else scalar(value)
    return ops.pad(x, amounts, 0 if value is None else value)


@operator("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return rearranging.depth_to_space(x, blocksize, mode)


@operator("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return rearranging.space_to_depth(x, blocksize, mode)
