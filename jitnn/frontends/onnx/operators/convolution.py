"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.geometry import (
    AUTO_PAD,
    explicit_padding,
    per_axis,
    window_of,
)
from jitnn.frontends.onnx.registry import operator
from jitnn.frontends.onnx.types import size_list
from jitnn.ir import sizes
from jitnn.ir.dtypes import compute_type
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import product
from jitnn.ops import Tensor
from jitnn.ops.indexing import scatter_at
from jitnn.ops.pool_indices import tap_positions
from jitnn.ops.rules import at_least, of_least_rank, of_rank
from jitnn.ops.sampling import LINEAR, taps_around, total, weighted_pixels
from jitnn.ops.transposed import full_extents
from jitnn.ops.windows import halves


def _check_kernel(weight: Tensor, kernel_shape: Sequence[int]) -> None:
    if kernel_shape and not sizes.same_shape(weight.shape[2:], kernel_shape):
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the weight is {weight!r}")


@operator("Conv", auto_pad=AUTO_PAD)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    _check_kernel(weight, kernel_shape)
    window = window_of(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    return ops.conv(x, weight, bias, groups=group, **window.settings)


@operator("ConvTranspose", auto_pad=AUTO_PAD)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    dilations: Sequence[int] = (),
    group: int,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    _check_kernel(weight, kernel_shape)
    of_least_rank("the input", x, 3)
    strides, dilations = per_axis(x, "strides", strides), per_axis(x, "dilations", dilations)
    extra = per_axis(x, "output_padding", output_padding, 0)
    padding = explicit_padding(x, () if auto_pad == "VALID" else pads)
    if output_shape or auto_pad.startswith("SAME"):
        same = [size * step for size, step in zip(x.shape[2:], strides, strict=True)]
        wanted = output_shape[-len(same) :] or same
        full = full_extents(x, weight.shape[2:], strides, dilations)
        for axis, size in enumerate(wanted):
            spare = full[axis] + extra[axis] - size
            is_cut = sizes.at_most(0, spare)
            padding[axis] = halves(spare, auto_pad == "SAME_UPPER") if is_cut else (0, spare)
    padding = [(before, after - more) for (before, after), more in zip(padding, extra, strict=True)]
    return ops.conv_transpose(
        x, weight, bias, strides=strides, padding=padding, dilations=dilations, groups=group
    )


@operator("DeformConv")
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int,
    kernel_shape: Sequence[int] = (),
    offset_group: int,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    _check_kernel(weight, kernel_shape)
    of_least_rank("the input", x, 3)
    at_least("the groups", 1, group, offset_group)
    (images, channels, *extents), taps, grid = x.shape, weight.shape[2:], offsets.shape[2:]
    wide, rows = compute_type(x.dtype), images * offset_group
    offsets = offsets.astype(wide).reshape(rows, 1, product(taps), len(taps), *grid)
    regular = tap_positions(window_of(x, taps, strides, dilations, pads), extents)
    points = [
        offsets[:, :, :, axis].reshape(rows, 1, *taps, *grid) + positions.astype(wide)
        for axis, positions in enumerate(regular)
    ]
    pixels = x.astype(wide).reshape(rows, channels // offset_group, *extents)
    columns = total(weighted_pixels(pixels, [taps_around(p, LINEAR) for p in points], "zeros"))
    if mask is not None:
        columns *= mask.astype(wide).reshape(rows, 1, *taps, *grid)
    columns = columns.astype(x.dtype).reshape(images, channels * product(taps), *grid)
    return ops.conv(
        columns, weight.reshape(weight.shape[0], -1, *[1] * len(grid)), bias, groups=group
    )


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    extents, taps = size_list(image_shape), size_list(block_shape)
    of_rank("the input", x, 3)
    at_least("the block", 1, *taps)
    image = ops.zeros((x.shape[0], x.shape[1] // product(taps), *extents), x.dtype)
    window = window_of(image, taps, strides, dilations, pads)
    positions = list(map(ops.add, tap_positions(window, extents), window.before))
    grid = [p.shape[len(taps) + axis] for axis, p in enumerate(positions)]
    updates = x.reshape(*image.shape[:2], *taps, *grid)
    padded = ops.pad(image, [(0, 0), (0, 0), *window.padding])
    padded = scatter_at(padded, (0, 1, *[None] * len(taps)), positions, updates, "add")
    return ops.pad(
        padded, [(0, 0), (0, 0), *[(-before, -after) for before, after in window.padding]]
    )
