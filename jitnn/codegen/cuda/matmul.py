"""Matrix products and convolutions on the tensor cores."""

from __future__ import annotations

from jitnn.codegen.cuda.epilogue import Epilogue
from jitnn.codegen.cuda.operands import (
    Operand,
    copy_width,
    in_one_type,
    math_name,
    pipeline,
    runs_along_rows,
    stages_for,
)
from jitnn.codegen.cuda.ranges import assumed, count_range, rows_and_repeats
from jitnn.codegen.cuda.rows import generate_rows
from jitnn.codegen.cuda.sweeps import Axis
from jitnn.codegen.cuda.tiling import Problem, Tiling, choose_tiling
from jitnn.codegen.cuda.vectors import VECTOR_BYTES
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.dtypes import F32, DType
from jitnn.ir.index import Size, Var, ceil_div, product
from jitnn.ir.kernel import ACCUMULATOR, MatmulKernel, Program, RowKernel, WeightLayout
from jitnn.ir.scalar import Reduce, Scalar, cast
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import substitute

_FEW_ROWS = 4
_CACHE_LINE = 128


def weight_layout(dtype: DType, depth: int) -> WeightLayout:
    """Each column's depth is contiguous, which every schedule reads best, and starts aligned."""
    is_long = depth * dtype.itemsize > _CACHE_LINE
    return WeightLayout(1, (_CACHE_LINE if is_long else VECTOR_BYTES) // dtype.itemsize)


def generate_matmul(kernel: MatmulKernel, name: str, target: GpuTarget) -> Program:
    batch, rows = kernel.batch.extent, kernel.row.extent
    most_rows = count_range(rows).most if isinstance(batch, int) or isinstance(rows, int) else None
    if most_rows is not None and most_rows <= _FEW_ROWS:
        return generate_rows(_as_dot_products(kernel), name, target)
    is_static = all(isinstance(x.extent, int) for x in (kernel.batch, kernel.column, kernel.depth))
    tiling = choose_tiling(_problem(kernel, target, is_static and most_rows is not None), target)
    return _write(kernel, name, target, tiling, most_rows or 0)


def _as_dot_products(kernel: MatmulKernel) -> RowKernel:
    """With few rows, reading the right operand is all that takes time, and a reduction does it best."""
    axes = [kernel.batch, kernel.column, kernel.row]
    if runs_along_rows(kernel.right, kernel.column, kernel.depth):
        axes = [kernel.batch, kernel.row, kernel.column]
    single = {axis: 0 for axis in axes if axis.extent == 1}
    body = substitute(cast(kernel.left, F32) * cast(kernel.right, F32), single)
    stores = substitute(
        kernel.stores, {**single, ACCUMULATOR: Reduce("add", (kernel.depth,), body)}
    )
    return RowKernel(tuple(x for x in axes if x not in single), (kernel.depth,), stores, ())


def _right_depth(kernel: MatmulKernel) -> Size:
    """The depth of the right operand that may be read, which includes a packed weight's zeros."""
    depth = kernel.depth.extent
    if not kernel.packed or not isinstance(depth, int):
        return depth
    multiple = weight_layout(kernel.right.dtype, depth).depth_multiple
    return ceil_div(depth, multiple) * multiple


def _problem(kernel: MatmulKernel, target: GpuTarget, may_split: bool) -> Problem:
    left, right = in_one_type(kernel.left, kernel.right)

    def loader(value: Scalar, row: Var, depth: Size) -> tuple[bool, bool]:
        along_rows = runs_along_rows(value, row, kernel.depth)
        along, extent = (row, row.extent) if along_rows else (kernel.depth, depth)
        return copy_width(value, along, extent, target) > 0, along_rows

    loaders = (
        loader(left, kernel.row, kernel.depth.extent),
        loader(right, kernel.column, _right_depth(kernel)),
    )
    copied, along_rows = zip(*loaders, strict=True)
    rows, batch = rows_and_repeats(kernel.row.extent, kernel.batch.extent)
    columns, depth = assumed(kernel.column.extent), assumed(kernel.depth.extent)
    return Problem(
        batch, rows, columns, depth, left.dtype, kernel.tf32, copied, along_rows, may_split
    )


def _write(
    kernel: MatmulKernel, name: str, target: GpuTarget, tiling: Tiling, most_rows: int
) -> Program:
    writer = Writer(kernel, target, tiling.threads)
    left, right = in_one_type(kernel.left, kernel.right)
    row_tile = Var("row_tile", ceil_div(kernel.row.extent, tiling.rows))
    column_tile = Var("column_tile", ceil_div(kernel.column.extent, tiling.columns))
    part = Var("part", tiling.parts)
    step = Var("step", ceil_div(kernel.depth.extent, tiling.depth * tiling.parts))
    stages = stages_for(step.extent, tiling.stages)
    # Blocks that run together share tiles of the larger operand, which is then read from memory once.
    is_tall = rows_and_repeats(kernel.row.extent, kernel.batch.extent)[0] > assumed(
        kernel.column.extent
    )
    order = [kernel.batch, *((row_tile, column_tile) if is_tall else (column_tile, row_tile))]
    tiles, points = product(x.extent for x in order), tiling.rows * tiling.columns
    if tiling.parts > 1:
        most_tiles = kernel.batch.extent * column_tile.extent * ceil_div(most_rows, tiling.rows)
        assert isinstance(most_tiles, int)
        writer.share_between_blocks(tiles * tiling.parts * points * F32.itemsize, most_tiles)
    warp_row, warp_column, warp_slice = writer.define_warps(
        warp_row=(tiling.warps[0], tiling.warp_shape[0]),
        warp_column=(tiling.warps[1], tiling.warp_shape[1]),
        slice=(tiling.warps[2], 1),
    )
    with writer.each_block("block", tiles * tiling.parts) as block:
        writer.define_each([*order, part], block)
        rows = Axis.of(kernel.row, "row", row_tile, tiling.rows)
        columns = Axis.of(kernel.column, "column", column_tile, tiling.columns)
        depth = Axis.of(
            kernel.depth, "k", (part if tiling.parts > 1 else 0) * step.extent + step, tiling.depth
        )
        operands = [
            Operand(writer, "left", left, rows, depth, stages),
            Operand(
                writer, "right", right, columns, depth._replace(extent=_right_depth(kernel)), stages
            ),
        ]
        epilogue = Epilogue(writer, kernel.stores, rows, columns, tiling.warps[2])
        warp_rows, warp_columns, warp_depth = tiling.warp_shape
        writer.line(
            f"Sums<{math_name(left.dtype, kernel.tf32)}, {warp_rows}, {warp_columns}> sums;"
        )
        with pipeline(writer, operands, step, stages, epilogue.load_early) as stage:
            arguments = f"left[{stage}], {warp_row}, right[{stage}], {warp_column}"
            arguments += f", {warp_slice} * {warp_depth}" * (tiling.warps[2] > 1)
            writer.line(f"sums.multiply<{warp_depth}>({arguments});")
        writer.line("sums.finish();")
        writer.section("The sums take the operands' place in shared memory.")
        results = epilogue.declare_results()
        writer.line("__syncthreads();")
        writer.line(f"{results}.put(sums.values, {warp_row}, {warp_column}, {warp_slice});")
        writer.line("__syncthreads();")
        is_last = ""
        if tiling.parts > 1:
            tile = writer.let("int", "tile", f"{writer.known[block]} / {tiling.parts}")
            start = f" = reinterpret_cast<float*>(workspace) + {tile} * {tiling.parts * points}"
            arguments = f"{writer.variable('float*', 'parts', start)}, {writer.known[part]}, counters + {tile}"
            is_last = f"{results}.join<{tiling.parts}, {tiling.threads}>({arguments})"
        with writer.only_if(is_last):
            epilogue.write(results, is_joined=tiling.parts > 1)
        writer.line("__syncthreads();")
    description = (
        f"A matrix product in tiles of {tiling.rows} x {tiling.columns}, over {stages} stages of depth {tiling.depth}. "
        f"Its {tiling.threads // WARP} warps each take {warp_rows} x {warp_columns} x {warp_depth}."
    )
    description += f" {tiling.parts} blocks share each tile's depth." * (tiling.parts > 1)
    return writer.program(name, "tiles.cuh", description)
