"""Operators that make tensors, or rearrange their elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jitnn import ops
from jitnn.frontends.torch.registry import Arguments, Result, operator
from jitnn.frontends.torch.values import Operand, converted
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, F64, FLOATS, I64, U8, DType
from jitnn.ir.index import Size, ceil_div, product
from jitnn.ops import Tensor, views
from jitnn.ops.rearranging import pieces, tile
from jitnn.ops.rules import axis_of

ALL = ("*",)
_COPIES = "clone detach_copy lift_fresh_copy _to_copy prims.clone"
_MAY_ALIAS = (
    "alias contiguous detach lift_fresh to type_as resolve_conj resolve_neg "
    "prims.convert_element_type prims.device_put prims.view_of"
)
SAME_VALUES = f"{_COPIES} {_MAY_ALIAS}"
ONES = "ones ones_like new_ones"


@operator(_COPIES, ignores=ALL)
@operator(_MAY_ALIAS, ignores=ALL, aliases=True)
def same_values(x: Tensor) -> Tensor:
    return x


@operator("view reshape _unsafe_view prims.reshape", aliases=True)
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return ops.reshape(x, shape)


@operator(
    "squeeze unsqueeze unflatten view_as reshape_as _reshape_alias "
    "prims.squeeze prims.split_dim prims.collapse_view prims.collapse",
    ignores=ALL,
)
def reshape_to_result(x: Tensor, *, result: Result) -> Tensor:
    return ops.reshape(x, result.shape)


@operator("flatten.using_ints", needs_axis=True)
def flatten(x: Tensor, start: int, end: int) -> Tensor:
    start, stop = axis_of(start, x.ndim), axis_of(end, x.ndim) + 1
    return x.reshape(*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:])


def reinterpreted(x: Tensor, dtype: DType, shape: Sequence[Size]) -> Tensor:
    """The same bytes, low ones first. Another width changes the size of the last axis."""
    old, new = x.dtype.itemsize, dtype.itemsize
    bits = x.astype(U8) if x.dtype == BOOL else x
    if new < old:
        shifts = ops.arange(0, 8 * old, 8 * new, f"u{old}")
        bits = (ops.bitcast(bits, f"u{old}")[..., None] >> shifts).astype(f"u{new}")
    elif new > old:
        pieces = ops.bitcast(bits, f"u{old}").reshape(*shape, new // old).astype(f"u{new}")
        placed = [pieces[..., n] << 8 * old * n for n in range(new // old)]
        bits = functools.reduce(ops.bitwise_or, placed)
    return (bits.astype(BOOL) if dtype == BOOL else ops.bitcast(bits, dtype)).reshape(shape)


@operator("view.dtype view_copy.dtype prims.view_of_dtype")
def reinterpret(x: Tensor, *, result: Result) -> Tensor:
    return reinterpreted(x, result.dtype, result.shape)


@operator("expand expand_as broadcast_to", ignores=ALL)
def expand(x: Tensor, *, result: Result) -> Tensor:
    return ops.broadcast_to(x, result.shape)


@operator("prims.broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[Size], kept: Sequence[int]) -> Tensor:
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return ops.broadcast_to(ops.expand_dims(x, added), shape)


@operator("permute prims.transpose")
def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.transpose(x, axes)


@operator("transpose.int", needs_axis=True)
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    return ops.swapaxes(x, first, second)


@operator("t")
def reverse_axes(x: Tensor) -> Tensor:
    return x.T


_LARGEST_SIZE = 1 << 62


@operator("slice.Tensor slice_copy.Tensor")
def slice_(x: Tensor, axis: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    is_open = isinstance(end, int) and end > _LARGEST_SIZE
    return ops.slice(x, axis, start, None if is_open else end, step)


@operator("select.int select_copy.int")
def select(x: Tensor, axis: int, position: Size) -> Tensor:
    return ops.take(x, position, axis)


operator("flip prims.rev", needs_axis=True)(views.flip)


@operator("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, lengths: Sequence[Size], axis: int) -> list[Tensor]:
    return ops.split(x, lengths, axis)


@operator("split.Tensor split_copy.Tensor unsafe_split")
def split(x: Tensor, length: Size, axis: int) -> list[Tensor]:
    size = x.shape[axis]
    count = 1 if size == 0 else sizes.fixed(ceil_div(size, sizes.dimension(length)))
    return pieces(x, axis, length, count)


@operator("unbind.int")
def unbind(x: Tensor, axis: int) -> list[Tensor]:
    return [ops.take(x, position, axis) for position in range(sizes.fixed(x.shape[axis]))]


@operator("cat prims.cat")
def cat(parts: Sequence[Tensor], axis: int, *, result: Result) -> Tensor:
    """An empty vector may stand among parts of any rank."""
    kept = [x.astype(result.dtype) for x in parts if x.shape != (0,)]
    return ops.concat(kept, axis) if kept else parts[0]


@operator("stack")
def stack(parts: Sequence[Tensor], axis: int, *, result: Result) -> Tensor:
    return ops.stack([x.astype(result.dtype) for x in parts], axis)


@operator("repeat")
def repeat(x: Tensor, counts: Sequence[Size]) -> Tensor:
    return tile(views.with_least_rank(x, len(counts)), counts)


@operator("constant_pad_nd")
def pad(x: Tensor, amounts: Sequence[Size], value: Operand) -> Tensor:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return ops.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, converted(value, x.dtype))


def _takes_a_run(arguments: Arguments) -> bool:
    return isinstance(arguments["step"], int) and arguments["step"] == 1


@operator("slice_scatter", when=_takes_a_run, ignores=("step",))
def slice_scatter(x: Tensor, part: Tensor, axis: int, start: Size | None, _end: Any) -> Tensor:
    before = ops.slice(x, axis, None, 0 if start is None else start)
    after = ops.slice(x, axis, before.shape[axis] + part.shape[axis])
    return ops.concat([before, part.astype(x.dtype), after], axis)


@operator("select_scatter")
def select_scatter(x: Tensor, part: Tensor, axis: int, position: Size) -> Tensor:
    return slice_scatter(x, ops.expand_dims(part, axis), axis, position, None)


@operator("copy fill prims.fill")
def overwrite(x: Tensor, source: Operand) -> Tensor:
    source = converted(source, x.dtype)
    return ops.broadcast_to(source.reshape(source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)


@operator(
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted prims.empty prims.empty_strided prims.empty_permuted",
    ignores=ALL,
)
def zeros(*, result: Result) -> Tensor:
    return ops.zeros(result.shape, result.dtype)


@operator(ONES, ignores=ALL)
def ones(*, result: Result) -> Tensor:
    return ops.ones(result.shape, result.dtype)


@operator("full full_like new_full prims.full prims.full_like", ignores=ALL)
def full(*, fill_value: Operand, result: Result) -> Tensor:
    return ops.full(result.shape, converted(fill_value, result.dtype))


@operator("scalar_tensor prims.scalar_tensor")
def scalar_tensor(value: Operand, *, result: Result) -> Tensor:
    return converted(value, result.dtype)


@operator("arange prims.iota", ignores=ALL)
def arange(*, start: Any = 0, step: Any = 1, result: Result) -> Tensor:
    (length,) = result.shape
    if isinstance(step, int) and not isinstance(start, float):
        return ops.arange(start, start + length * step, step)
    wide = F64 if result.dtype in FLOATS else I64
    return ops.arange(length, dtype=wide) * converted(step, wide) + converted(start, wide)
