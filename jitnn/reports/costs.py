"""The least work that a kernel's definition asks for. These are counts, never measurements."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from jitnn.ir.dtypes import FLOATS
from jitnn.ir.index import Var
from jitnn.ir.kernel import AttentionKernel, Kernel, MatmulKernel, Store
from jitnn.ir.scalar import Buffer, Call, Hole, Load, Reduce
from jitnn.ir.sizes import SizeValues
from jitnn.ir.terms import Term, walk


class Cost(NamedTuple):
    bytes_by_buffer: list[int]
    """Each element that it touches counts once, so a gather reads only the rows that it picks."""
    flops: int
    """A multiply-add is two, and any other floating-point function is one."""

    @property
    def bytes(self) -> int:
        return sum(self.bytes_by_buffer)


def loop_extents(kernel: Kernel, size_of: SizeValues) -> dict[str, list[int]]:
    """By the part that the loops play, such as a matrix kernel's "row" and "depth"."""
    loops = {}
    for name, field in zip(type(kernel).__annotations__, kernel.fields, strict=False):
        variables = field if isinstance(field, tuple) else (field,)
        if variables and all(isinstance(var, Var) for var in variables):
            loops[name] = [size_of(var.extent) for var in variables]
    return loops


def cost_of(kernel: Kernel, size_of: SizeValues) -> Cost:
    def points(variables: Iterable[Var]) -> int:
        return math.prod(size_of(var.extent) for var in variables)

    def arithmetic(roots: Iterable[Term], accumulator: Iterable[Var]) -> int:
        """An accumulator differs at each point of its loops, though it names none of them."""
        hidden: dict[Term, frozenset[Var]] = {}
        total = 0
        for term in walk(roots):
            own = frozenset(accumulator if isinstance(term, Hole) else ())
            hidden[term] = own.union(*[hidden[child] for child in term.children])
            if isinstance(term, Call) and term.operands[0].dtype in FLOATS:
                total += points(term.free | hidden[term])
            elif isinstance(term, Reduce) and term.dtype in FLOATS:
                total += points(term.free | hidden[term] | set(term.axes))
        return total

    touched: Counter[Buffer] = Counter()
    for term in kernel.terms:
        if isinstance(term, Load | Store):
            touched[term.buffer] += points(getattr(term.offset, "free", ()))
    moved = [min(touched[b], size_of(b.size)) * b.dtype.itemsize for b in kernel.buffers]
    if isinstance(kernel, MatmulKernel):
        result = kernel.domains[0]
        return Cost(moved, 2 * points((*result, kernel.depth)) + arithmetic([kernel], result))
    if isinstance(kernel, AttentionKernel):
        scores = (kernel.batch, kernel.row, kernel.key)
        products = 2 * (points((*scores, kernel.depth)) + points((*scores, kernel.channel)))
        rest = arithmetic([kernel.score], scores) + arithmetic(kernel.stores, kernel.domains[0])
        return Cost(moved, products + rest)
    return Cost(moved, arithmetic([kernel], ()))
