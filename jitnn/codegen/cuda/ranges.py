"""The few ranges of dynamic sizes that schedules are chosen for.

All kernels share these limits, so a model is compiled again only when its token count or its
image count crosses one, and results never depend on the order of calls.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jitnn.ir import sizes
from jitnn.ir.index import Extent, Size, exact_quotient, polynomial
from jitnn.ir.kernel import FEW_ROWS
from jitnn.ir.terms import walk


class Range(NamedTuple):
    typical: int
    most: int | None


_FEW = Range(1, FEW_ROWS)
_TOKENS = (_FEW, Range(128, 256), Range(1024, 2048), Range(4096, 6144), Range(16384, None))
_PIXELS = (_FEW, *(Range(49 << n, 64 << n) for n in range(0, 10, 2)), Range(65536, None))
"""Powers of four, which a feature map passes through as it is halved."""
_IMAGES = (_FEW, Range(16, 31), Range(64, None))
_LEAST_IMAGE = 32
_LONGEST_SHORT_ROW = 2048
_ASSUMED_LENGTH = 256


def static_factor(size: Size) -> int:
    return math.gcd(*polynomial(size).values())


def count_range(rows: Size, repeats: Size = 1) -> Range:
    """The range of `rows * repeats`. It guards on the dynamic part of that product alone."""
    count = rows * repeats
    if isinstance(count, int):
        return Range(count, count)
    factor = static_factor(count)
    dynamic = exact_quotient(count, factor)
    assert dynamic is not None
    is_derived = any(isinstance(term, Extent) for term in walk([dynamic]))
    ranges = _IMAGES if static_factor(rows) >= _LEAST_IMAGE else _PIXELS if is_derived else _TOKENS
    typical, most = ranges[sizes.bucket(dynamic, [x.most for x in ranges if x.most])]
    return Range(typical * factor, most and most * factor)


def rows_and_repeats(rows: Size, repeats: Size) -> tuple[int, int]:
    """Stand-ins for both, whose product is typical of their range."""
    count = count_range(rows, repeats).typical
    if isinstance(rows, int):
        return rows, count // rows
    if isinstance(repeats, int):
        return count // repeats, repeats
    typical_rows = min(count // static_factor(repeats), assumed(rows))
    return typical_rows, count // typical_rows


def assumed(size: Size) -> int:
    """A stand-in for a size that must not cause a compile."""
    return size if isinstance(size, int) else max(_ASSUMED_LENGTH, static_factor(size))


def typical_length(size: Size) -> int:
    """A stand-in for the length of a row, which tells only short from long."""
    if isinstance(size, int) or sizes.at_most(size, _LONGEST_SHORT_ROW):
        return assumed(size)
    return 16 * _LONGEST_SHORT_ROW


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
