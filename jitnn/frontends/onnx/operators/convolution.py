"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn import ops
from jitnn.frontends.onnx.registry import operator
from jitnn.ir import sizes
from jitnn.ir.dtypes import DType
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, ceil_div
from jitnn.ops import Tensor

AUTO_PAD = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
Pairs = list[tuple[Size, Size]]


def per_axis(
    x: Tensor, name: str, given: Sequence[int], default: int = 1, each: int = 1
) -> list[int]:
    count = each * max(x.ndim - 2, 0)
    if given and (len(given) != count or min(given) < default):
        raise ShapeError(f"{name} for {x!r} must be {count} numbers from {default} up, not {given}")
    return list(given) or [default] * count


def explicit_padding(x: Tensor, pads: Sequence[int]) -> Pairs:
    amounts = per_axis(x, "pads", pads, 0, 2)
    return list(zip(amounts[: x.ndim - 2], amounts[x.ndim - 2 :], strict=True))


def shared_out(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """SAME_UPPER puts an odd element of padding at the end, and all else at the start."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


class Geometry:
    """The attributes that say how a window slides, with defaults and `auto_pad` worked out."""

    def __init__(
        self,
        x: Tensor,
        taps: Sequence[Size],
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Sequence[int],
        auto_pad: str,
    ) -> None:
        if len(taps) != x.ndim - 2:
            raise ShapeError(f"a window of {sizes.describe_shape(taps)} does not suit {x!r}")
        self.extents = x.shape[2:]
        self.strides = per_axis(x, "strides", strides)
        self.dilations = per_axis(x, "dilations", dilations)
        self.spans = [(t - 1) * d + 1 for t, d in zip(taps, self.dilations, strict=True)]
        self.padding = explicit_padding(x, () if auto_pad == "VALID" else pads)
        if auto_pad.startswith("SAME"):
            self.padding = [
                shared_out(
                    sizes.maximum((ceil_div(size, step) - 1) * step + span - size, 0), auto_pad
                )
                for size, step, span in zip(self.extents, self.strides, self.spans, strict=True)
            ]

    def padding_for(self, ceil_mode: int) -> Pairs:
        """With `ceil_mode`, room for a last, partial window, unless it would start in padding."""
        if not ceil_mode:
            return self.padding
        pairs = []
        axes = zip(self.extents, self.strides, self.spans, self.padding, strict=True)
        for size, step, span, (before, after) in axes:
            last = ceil_div(size + before + after - span, step) * step
            last -= step if sizes.at_most(size + before, last) else 0
            pairs.append((before, sizes.maximum(last + span - size - before, 0)))
        return pairs


@operator("Conv", auto_pad=AUTO_PAD, ignores=["kernel_shape"])
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    result_type: DType | None = None,
) -> Tensor:
    window = Geometry(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    return ops.conv(
        x,
        weight,
        bias,
        strides=window.strides,
        padding=window.padding,
        dilations=window.dilations,
        groups=group,
        dtype=result_type,
    )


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
) -> Tensor:
    window = Geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    padding = window.padding_for(ceil_mode)
    return ops.max_pool(
        x, kernel_shape, strides=window.strides, padding=padding, dilations=window.dilations
    )


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), True)
