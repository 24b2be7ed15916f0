"""How the windows of convolution and pooling slide, from ONNX's attributes."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.windows import Window, window_for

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


def window_of(
    x: Tensor,
    taps: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str = "NOTSET",
) -> Window:
    """With defaults and `auto_pad` worked out."""
    if len(taps) != x.ndim - 2:
        raise ShapeError(f"a window of {sizes.describe_shape(taps)} does not suit {x!r}")
    steps, gaps = per_axis(x, "strides", strides), per_axis(x, "dilations", dilations)
    padding = explicit_padding(x, () if auto_pad == "VALID" else pads)
    window = window_for(x, taps, steps, padding, gaps)
    if auto_pad.startswith("SAME"):
        return window.with_same_padding(x.shape[2:], auto_pad == "SAME_UPPER")
    return window
