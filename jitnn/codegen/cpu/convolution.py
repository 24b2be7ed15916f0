"""Reads a convolution's shape back from the way its left operand divides the row and the depth."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitnn.ir.index import FloorDiv, Size, Var, exact_quotient, stride, unflatten
from jitnn.ir.kernel import MatmulKernel, Store
from jitnn.ir.scalar import Load, Scalar
from jitnn.ir.terms import Term, substitute, walk


def divisors_of(roots: Any, var: Var) -> list[Size]:
    return [t.divisor for t in walk([roots]) if isinstance(t, FloorDiv) and t.dividend is var]


def split_depth(kernel: MatmulKernel, run: Size) -> tuple[Scalar, Var, Var] | None:
    """The left operand over (tap, channel), if it is contiguous for `run` channels."""
    taps = exact_quotient(kernel.depth.extent, run)
    if taps is None or taps == 1 or run == 1:
        return None
    tap, channel = Var("tap", taps), Var("channel", run)
    left = substitute(kernel.left, {kernel.depth: tap * run + channel})
    strides = {stride(term.offset, channel) for term in walk([left]) if isinstance(term, Load)}
    return (left, tap, channel) if strides - {0} == {1} else None


def with_long_runs(kernel: MatmulKernel, lanes: int) -> MatmulKernel:
    """The same product, with `channels` changed if the input has longer contiguous runs.

    An image's few channels run on into the next pixel's. If each is a plane instead, the window's
    width is the run, and the depth is put in another order to suit.
    """
    channels, depth = kernel.channels, kernel.depth
    if not isinstance(channels, int) or not isinstance(depth.extent, int):
        return kernel
    if channels >= 2 * lanes and split_depth(kernel, channels):
        return kernel
    ends = divisors_of(kernel.left, depth)
    line = min((x for x in ends if isinstance(x, int) and x != channels), default=depth.extent)
    if line % channels or depth.extent % line:
        return kernel
    if split_depth(kernel, line):
        return kernel.changed(channels=line)
    y, x, channel = Var("y", depth.extent // line), Var("x", line // channels), Var("c", channels)
    operands = substitute((kernel.left, kernel.right), {depth: y * line + x * channels + channel})
    order = unflatten(depth, [channels, y.extent, x.extent])
    left, right = substitute(operands, dict(zip((channel, y, x), order, strict=True)))
    planar = kernel.changed(left=left, right=right, channels=x.extent, packed=False)
    return planar if split_depth(planar, x.extent) else kernel


class Window3x3(NamedTuple):
    """A convolution with a 3x3 window and a step of 1."""

    image: Var
    y: Var
    x: Var
    channel: Var
    padded_y: Var
    padded_x: Var
    pixel: Scalar
    """The padded input, over (batch, image, padded_y, padded_x, channel)."""
    stores: tuple[Store, ...]
    """Over (batch, image, y, x, column)."""
    dilations: tuple[int, int]


def _dilation(operand: Scalar, place: Var, tap: Var) -> int:
    """A guess from one load, for the caller to check."""
    offsets = [x.offset for x in walk([operand]) if isinstance(x, Load) and tap in x.free]
    far, near = (stride(offsets[0], var) if offsets else None for var in (tap, place))
    ratio = exact_quotient(far, near) if far and near else None
    return ratio if isinstance(ratio, int) and ratio > 0 else 1


def window_3x3(kernel: MatmulKernel) -> Window3x3 | None:
    channels, rows = kernel.channels, kernel.row.extent
    if kernel.depth.extent != 9 * channels:
        return None
    divisors = divisors_of(kernel.left, kernel.row)
    for width, area in [(w, a) for w in divisors for a in [*divisors, rows] if a != w]:
        height, images = exact_quotient(area, width), exact_quotient(rows, area)
        if height is None or images is None:
            continue
        image, y, x = Var("image", images), Var("y", height), Var("x", width)
        dy, dx, channel = Var("dy", 3), Var("dx", 3), Var("channel", channels)
        place: dict[Term, Size] = {kernel.row: (image * height + y) * width + x}
        left = substitute(kernel.left, place | {kernel.depth: (dy * 3 + dx) * channels + channel})
        down, across = _dilation(left, y, dy), _dilation(left, x, dx)
        padded_y, padded_x = Var("padded_y", height + 2 * down), Var("padded_x", width + 2 * across)
        pixel = substitute(left, {y: padded_y, x: padded_x, dy: 0, dx: 0})
        if substitute(pixel, {padded_y: y + dy * down, padded_x: x + dx * across}) is left:
            stores = substitute(kernel.stores, place)
            return Window3x3(
                image, y, x, channel, padded_y, padded_x, pixel, stores, (down, across)
            )
    return None
