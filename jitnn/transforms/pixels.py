"""Transforms that change the values of pixels, or their layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, F64, I32, U8
from jitnn.ir.errors import ShapeError
from jitnn.ops import Tensor
from jitnn.ops.resizing import pairwise_sum
from jitnn.transforms.base import Transform, per_channel
from jitnn.transforms.parameters import (
    LEVEL,
    POSITIVE,
    Given,
    Interval,
    Parameter,
    Values,
    Varying,
    listed,
    pair,
    refusing_unless,
)

_BITS = Interval(1, 8, whole=True)
_LUMA = (19595, 38470, 7471)
"""The weights of red, green and blue in ITU-R 601, in 16-bit fixed point."""


def _as_floats(x: Tensor) -> Tensor:
    return x.astype(F64 if x.dtype == F64 else F32)


def _channels(x: Tensor, *allowed: int) -> int:
    if (count := sizes.fixed(x.shape[3])) not in allowed:
        raise ShapeError(f"the channels of {x!r} must number one of {allowed}")
    return count


def _bytes(x: Tensor) -> Tensor:
    if x.dtype != U8:
        raise ShapeError(f"the images must still be uint8, not {x!r}")
    return x


@dataclass(frozen=True)
class Rescale(Transform):
    factor: float = 1 / 255

    def __post_init__(self) -> None:
        self.check("factor", POSITIVE)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        return _as_floats(x) * self.factor


@dataclass(frozen=True)
class Normalize(Transform):
    """(x - mean) / std, with one value for all channels or one for each."""

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        count = len(listed(self.mean)) or 1
        self.check("mean", LEVEL, count)
        self.check("std", LEVEL._replace(above=True), count)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        x = _as_floats(x)
        return (x - per_channel(self.mean, x, x.dtype)) / per_channel(self.std, x, x.dtype)


@dataclass(frozen=True)
class Solarize(Transform):
    """Inverts the levels from `low` to `high`."""

    low: Parameter = 128
    high: Parameter = 255

    def __post_init__(self) -> None:
        self.check("low", LEVEL, varies=True)
        lows = self.low.ends if isinstance(self.low, Varying) else [self.low]
        self.check("high", LEVEL._replace(low=max(lows, default=0)), varies=True)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        low, high = (values.of(p, LEVEL).astype(F32) for p in (self.low, self.high))
        if isinstance(self.low, Given) or isinstance(self.high, Given):
            low = refusing_unless(low <= high, low, "low must be at most its high")
        levels = _bytes(x).astype(F32)
        return ops.where((levels >= low) & (levels <= high), 255 - x, x)


@dataclass(frozen=True)
class Posterize(Transform):
    """Keeps the top `bits` of each level."""

    bits: Parameter

    def __post_init__(self) -> None:
        self.check("bits", _BITS, varies=True)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        return _bytes(x) & (256 - 2 ** (8 - values.of(self.bits, _BITS).astype(I32))).astype(U8)


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Over (height, width) pixels, mirrored at the edges. By default sigma follows the size."""

    size: int | Sequence[int]
    sigma: Parameter | None = None

    def __post_init__(self) -> None:
        self.check("size", Interval(1, 255, whole=True), 1, 2)
        self.require("size", all(n % 2 for n in listed(self.size)), "odd")
        if self.sigma is not None:
            self.check("sigma", POSITIVE, varies=True)

    def apply(self, x: Tensor, values: Values) -> Tensor:
        levels, given = (
            _as_floats(x),
            None if self.sigma is None else values.of(self.sigma, POSITIVE),
        )
        for axis, size in enumerate(pair(self.size), 1):
            sigma = values.of(0.15 * size + 0.35, POSITIVE) if given is None else given
            distances = ops.arange(-(size // 2), size // 2 + 1, dtype=F64).reshape(-1, 1, 1, 1, 1)
            weights = ops.exp(ops.square(distances / sigma) / -2)
            weights = (weights / weights.sum(0)).astype(levels.dtype)
            amounts = [[size // 2 * (a == axis)] * 2 for a in range(4)]
            padded, length = ops.pad_from_edges(levels, amounts, "reflect"), x.shape[axis]
            levels = pairwise_sum(
                [ops.slice(padded, axis, n, n + length) * w for n, w in enumerate(weights)]
            )
        return (ops.round(levels) if x.dtype == U8 else levels).astype(x.dtype)


class Grayscale(Transform):
    """To one channel. Any alpha is dropped."""

    def apply(self, x: Tensor, values: Values) -> Tensor:
        if _channels(x, 1, 2, 3, 4) < 3:
            return x[..., :1]
        wide = x.astype(I32) if x.dtype == U8 else _as_floats(x)
        luma = pairwise_sum([wide[..., c : c + 1] * weight for c, weight in enumerate(_LUMA)])
        return (ops.right_shift(luma + 2**15, 16) if x.dtype == U8 else luma / 2**16).astype(
            x.dtype
        )


class ToRGB(Transform):
    """Repeats a grey channel. Any alpha is dropped."""

    def apply(self, x: Tensor, values: Values) -> Tensor:
        kept = 1 if _channels(x, 1, 2, 3, 4) < 3 else 3
        return ops.broadcast_to(x[..., :kept], (*x.shape[:3], 3))


class SwapRedBlue(Transform):
    """Between RGB and BGR."""

    def apply(self, x: Tensor, values: Values) -> Tensor:
        return ops.take(x, ops.constant([2, 1, 0, 3][: _channels(x, 3, 4)]), 3)


class ToChannelsFirst(Transform):
    """The result is [batch, channels, height, width], wherever this step is listed."""

    goes_last = True

    def apply(self, x: Tensor, values: Values) -> Tensor:
        return ops.moveaxis(x, 3, 1)
