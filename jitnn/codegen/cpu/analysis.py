"""What expressions cost, and how they move through memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from jitnn.codegen.cpu.transcendental import VECTORISED, VECTORISED_BINARY
from jitnn.ir.functions import FUNCTIONS
from jitnn.ir.index import (
    Expr,
    Index,
    Lookup,
    Size,
    Var,
    bounds,
    ceil_div,
    product,
    stride,
    vector_access,
)
from jitnn.ir.kernel import Store
from jitnn.ir.scalar import Call, Load, Reduce
from jitnn.ir.terms import Term, substitute, walk

_CHEAP = "neg abs not add sub mul min max and or xor shl shr eq ne lt le floor ceil trunc rint"
_FUNCTION_COSTS = (
    dict.fromkeys(FUNCTIONS, 300)
    | dict.fromkeys(VECTORISED, 20)
    | dict.fromkeys(VECTORISED_BINARY, 100)
    | dict.fromkeys(["div", "sqrt"], 8)
    | dict.fromkeys(_CHEAP.split(), 1)
)
_TASK_COST = 24_000
"""About four microseconds, in vector instructions: less is not worth handing to another thread."""


@lru_cache(1 << 12)
def run_stride(x: Index, var: Var, alignment: int) -> Index | None:
    """The stride of x along `var`, between neighbouring multiples of `alignment`, if it has one."""
    if not isinstance(x, Expr) or var not in x.free:
        return 0
    step = stride(x, var)
    return vector_access(x, var, alignment)[0] if step is None and alignment > 1 else step


@lru_cache(1 << 12)
def run_pattern(x: Index, var: Var, alignment: int) -> tuple[int, ...]:
    """How far past the first each value of x is in such a run. Empty unless static and near.

    The filters of a depthwise convolution read their channels so, when each channel has several.
    """
    if has_lookup(x):
        return ()
    first = Var("run", ceil_div(var.extent, alignment)) * alignment
    start, pattern = substitute(x, {var: first}), []
    for lane in range(min(alignment, var.extent) if isinstance(var.extent, int) else alignment):
        distance = substitute(x, {var: first + lane}) - start
        if not isinstance(distance, int) or not 0 <= distance < alignment:
            return ()
        pattern.append(distance)
    return tuple(pattern)


def narrowest(x: Index) -> str:
    """The integer type for vectors of x."""
    limits = bounds(x)
    small = limits is not None and all(isinstance(v, int) and abs(v) < 1 << 30 for v in limits)
    return "i32" if small else "i64"


def accesses(roots: Iterable[Any]) -> list[Load | Store]:
    return [term for term in walk(roots) if isinstance(term, Load | Store)]


def has_lookup(x: Index) -> bool:
    """If not, x is safe to work out at any point, in range or not."""
    return any(isinstance(term, Lookup) for term in walk([x]))


def scattered(roots: Iterable[Any], var: Var, lanes: int) -> int:
    """How many loads and stores would go lane by lane if `var` were vectorised."""
    return sum(_is_scattered(x, var, lanes) for x in accesses(roots))


def _is_scattered(access: Load | Store, var: Var, lanes: int) -> bool:
    if (step := run_stride(access.offset, var, lanes)) is None and isinstance(access, Load):
        return not any(run_pattern(access.offset, var, lanes))
    return step not in (0, 1)


def is_contiguous(roots: Sequence[Any], var: Var, lanes: int) -> bool:
    """Whether vectors along `var` load something, and everything in one piece."""
    strides = {run_stride(x.offset, var, lanes) for x in accesses(roots)}
    return strides - {0} == {1}


def cost(roots: Iterable[Any]) -> Size:
    """Roughly the instructions for one vector of results."""
    total: Size = 0
    for term in walk(roots, lambda term: not isinstance(term, Reduce)):
        if isinstance(term, Reduce):
            total += points(term.axes) * cost([term.body])
        elif isinstance(term, Call):
            total += _FUNCTION_COSTS[term.function]
        elif isinstance(term, Load | Store):
            total += 4
    return total + 1


def is_costly(term: Term) -> bool:
    return isinstance(term, Call) and _FUNCTION_COSTS[term.function] > 1


def points(axes: Iterable[Var]) -> Size:
    return product(axis.extent for axis in axes)


def task_count(work: Size, lanes: int) -> Size:
    """`work` is a `cost` times the number of elements."""
    return ceil_div(work, _TASK_COST * lanes)
