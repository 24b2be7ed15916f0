"""Random numbers, each a hash of a key and its own position, so that they fuse like any op."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnn.ir.dtypes import F32, U64
from jitnn.ir.index import Size, product
from jitnn.ops import elementwise as ew
from jitnn.ops.creation import arange
from jitnn.ops.reductions import argmax
from jitnn.ops.tensor import Tensor

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_FRACTION_BITS = 24


def mixed(bits: Tensor) -> Tensor:
    """SplitMix64's scrambling of a uint64."""
    bits = (bits ^ ew.right_shift(bits, 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ ew.right_shift(bits, 27)) * 0x94D049BB133111EB
    return bits ^ ew.right_shift(bits, 31)


def _fractions(key: Tensor, shape: Sequence[Size]) -> tuple[Tensor, Tensor]:
    bits = mixed(
        (arange(product(shape), dtype=U64).reshape(shape) + 1) * _GOLDEN_RATIO + mixed(key)
    )
    high, low = ew.right_shift(bits, 64 - _FRACTION_BITS), bits & ((1 << _FRACTION_BITS) - 1)
    return high.astype(F32) * 2.0**-_FRACTION_BITS, low.astype(F32) * 2.0**-_FRACTION_BITS


def uniform(key: Tensor, shape: Sequence[Size]) -> Tensor:
    """float32 in [0, 1). The key is a uint64 scalar."""
    return _fractions(key, shape)[0]


def normal(key: Tensor, shape: Sequence[Size]) -> Tensor:
    """float32, by the Box-Muller transform."""
    radius, turn = _fractions(key, shape)
    return ew.sqrt(-2 * ew.log(1 - radius)) * ew.cos(turn * math.tau)


def categorical(key: Tensor, logits: Tensor, count: Size) -> Tensor:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    rows, classes = logits.shape
    noise = -ew.log(-ew.log(uniform(key, (rows, count, classes))))
    return argmax(logits.astype(F32)[:, None] + noise, -1)
