"""Products of a few rows. Their time goes into reading the weight, which a reduction does best."""

from __future__ import annotations

from jitnn.codegen.cuda.codes import steps_and_scale
from jitnn.codegen.cuda.operands import runs_along_rows
from jitnn.codegen.cuda.rows import generate_rows, typical_blocks
from jitnn.codegen.cuda.scalars import without_divisions
from jitnn.codegen.cuda.statistics import row_statistics
from jitnn.codegen.cuda.vectors import divides
from jitnn.ir.index import Var
from jitnn.ir.kernel import MatmulKernel, Program, RowKernel
from jitnn.ir.scalar import Reduce, cast
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import substitute, walk

_WARPS = 4
_BYTES_FOR_A_POINT = 8
"""Of weights, that a thread's registers have room for."""


def dot_product(kernel: MatmulKernel) -> Reduce:
    left, right = (cast(x, kernel.accumulator.dtype) for x in (kernel.left, kernel.right))
    coded = steps_and_scale(right, kernel.depth)
    return Reduce("add", (kernel.depth,), left * coded[0] * coded[1] if coded else left * right)


def generate_dot_products(kernel: MatmulKernel, name: str, target: GpuTarget) -> Program:
    """A thread takes as many columns as still give each multiprocessor a block.

    They share its loads of their row, a norm's sums, and what a warp does to get started.
    """
    sums = 1 + sum(isinstance(x, Reduce) and kernel.column in x.free for x in walk(kernel.stores))
    size = 1 if steps_and_scale(kernel.right, kernel.depth) else kernel.right.dtype.itemsize
    rows = _as_rows(kernel, 1)
    is_packed = not runs_along_rows(kernel.right, kernel.column, kernel.depth)
    for at_once in (4, 2) if is_packed else ():
        fits = at_once * sums * size <= _BYTES_FOR_A_POINT
        if fits and divides(at_once * _WARPS, kernel.column.extent):
            wider = _as_rows(kernel, at_once)
            if typical_blocks(wider, target) >= target.multiprocessors:
                return generate_rows(wider, name, target, reads_weights=True)
    return generate_rows(rows, name, target, reads_weights=is_packed)


def _as_rows(kernel: MatmulKernel, at_once: int) -> RowKernel:
    quicker = {x: without_divisions(x) for x in row_statistics(kernel)}
    stores = substitute(kernel.stores, {kernel.accumulator: dot_product(kernel), **quicker})
    axes = [kernel.batch, kernel.column, kernel.row]
    if runs_along_rows(kernel.right, kernel.column, kernel.depth):
        axes = [kernel.batch, kernel.row, kernel.column]
    elif divides(_WARPS, kernel.column.extent):  # Then a block has one row, and so one norm.
        run, within = (
            Var("columns", kernel.column.extent // (_WARPS * at_once)),
            Var("within", _WARPS),
        )
        columns = [(run * _WARPS + within) * at_once + x for x in range(at_once)]
        stores = tuple(y for x in columns for y in substitute(stores, {kernel.column: x}))
        axes = [kernel.batch, run, kernel.row, within]
    stores = substitute(stores, {axis: 0 for axis in axes if axis.extent == 1})
    return RowKernel(tuple(x for x in axes if x.extent != 1), (kernel.depth,), stores, ())
