"""Divides a softmax or norm of a few huge rows into one launch for each of its passes.

Blocks cannot wait for each other, so only then can several of them share a row.
"""

from __future__ import annotations

from dataclasses import dataclass

from jitnn.codegen.cuda.groups import in_passes
from jitnn.codegen.cuda.rows import blocks_for_a_row
from jitnn.codegen.cuda.writer import RoundsEachProduct
from jitnn.ir.index import Var, flatten, product, stride
from jitnn.ir.kernel import Kernel, MapKernel, RowKernel, Store
from jitnn.ir.scalar import Buffer, Reduce, Scalar, load
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import substitute

_LEAST_BLOCKS = 6
"""For each row. With fewer, the added launches cost about as much as they save."""


@dataclass(eq=False)
class _Reducing(RowKernel, RoundsEachProduct):
    outer: tuple[Var, ...]
    inner: tuple[Var, ...]


@dataclass(eq=False)
class _Storing(MapKernel, RoundsEachProduct):
    axes: tuple[Var, ...]


def divide_rows(kernel: RowKernel, target: GpuTarget) -> list[Kernel]:
    passes = in_passes([*kernel.row_stores, *kernel.stores])
    is_one_pass = len(passes) + bool(kernel.stores) == 1
    if is_one_pass or not passes or blocks_for_a_row(kernel, target) < _LEAST_BLOCKS:
        return [kernel]
    extents = [axis.extent for axis in kernel.outer]
    row, rows = flatten(kernel.outer, extents), product(extents)
    known: dict[Reduce, Scalar] = {}
    parts: list[Kernel] = []
    for reductions in passes:
        is_last = reductions is passes[-1]
        handed_on = reductions if kernel.stores or not is_last else []
        first = len(kernel.buffers) + len(known)
        buffers = {
            x: Buffer(position, x.dtype, rows) for position, x in enumerate(handed_on, first)
        }
        stores = [Store(buffer, row, x) for x, buffer in buffers.items()]
        stores += kernel.row_stores if is_last else ()
        parts.append(_Reducing(kernel.outer, kernel.inner, substitute(tuple(stores), known), ()))
        known |= {x: load(buffer, row) for x, buffer in buffers.items()}
    if kernel.stores:
        parts.append(_Storing(_in_memory_order(kernel), substitute(kernel.stores, known)))
    return parts


def _in_memory_order(kernel: RowKernel) -> tuple[Var, ...]:
    def rank(axis: Var) -> tuple[bool, int]:
        """A dynamic stride counts as longer than any other."""
        step = stride(kernel.stores[0].offset, axis)
        return (True, -abs(step)) if isinstance(step, int) else (False, 0)

    return tuple(sorted((*kernel.outer, *kernel.inner), key=rank))
