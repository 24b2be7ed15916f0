"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.geometry import AUTO_PAD, explicit_padding, per_axis, window_of
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import size_list
from jitnn.ir.dtypes import compute_type
from jitnn.ir.index import product
from jitnn.ops import Tensor
from jitnn.ops.compaction import unravel
from jitnn.ops.pool_indices import max_pool_indices, tap_positions
from jitnn.ops.reductions import norm
from jitnn.ops.rules import at_least
from jitnn.ops.transposed import full_extents
from jitnn.ops.windows import pool, window_means, without_idle_taps


@operator("MaxPool", auto_pad=AUTO_PAD)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = window.rounded_up(x.shape[2:]) if ceil_mode else window
    peaks = ops.max_pool(x, **window.pool_settings)
    if not any(outputs[1:]):
        return (peaks,)
    rank, extents = len(kernel_shape), x.shape[2:]
    positions = tap_positions(without_idle_taps(window, x), extents)
    first = max_pool_indices(x, peaks, positions)
    if storage_order:
        index = unravel(first, extents)
        first = sum((i * product(extents[:axis]) for axis, i in enumerate(index[1:], 1)), index[0])
    planes = ops.arange(product(x.shape[:2])).reshape(*x.shape[:2], *[1] * rank)
    return peaks, first + planes * product(extents)


@operator("AveragePool", auto_pad=AUTO_PAD)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    return window_means(
        x, window, ceil_mode=bool(ceil_mode), counts_padding=bool(count_include_pad)
    )


@operator("LpPool", auto_pad=AUTO_PAD)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    at_least("p", 1, p)
    window = window.rounded_up(x.shape[2:]) if ceil_mode else window
    total = pool("add", abs(x).astype(compute_type(x.dtype)) ** p, **window.pool_settings)
    return (total ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    at_least("p", 1, p)
    return norm(x.astype(compute_type(x.dtype)), range(2, x.ndim), True, p).astype(x.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    full = full_extents(x, kernel_shape, per_axis(x, "strides", strides), [1] * len(kernel_shape))
    extents = [size - sum(pair) for size, pair in zip(full, explicit_padding(x, pads), strict=True)]
    shape = [*x.shape[:2], *extents] if output_shape is None else size_list(output_shape)
    empty = ops.zeros(product(shape), x.dtype)
    return ops.put_along_axis(empty, indices.reshape(x.size), x.reshape(x.size), 0).reshape(shape)
