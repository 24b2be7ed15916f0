"""Large matrix products on sm_90a: one thread loads with TMA, and warpgroups multiply with wgmma.

Blocks stay for many tiles, and the loads of the next tile run ahead during an epilogue.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from jitnn.codegen.cuda.choices import Write
from jitnn.codegen.cuda.epilogue import Epilogue, results_bytes, store_run
from jitnn.codegen.cuda.indices import Local
from jitnn.codegen.cuda.operands import declare_tile, math_name, tile_bytes
from jitnn.codegen.cuda.products import Grid
from jitnn.codegen.cuda.ranges import assumed
from jitnn.codegen.cuda.statistics import Statistics
from jitnn.codegen.cuda.sweeps import Axis, Team
from jitnn.codegen.cuda.vectors import VECTOR_BYTES, divides
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.dtypes import HALVES
from jitnn.ir.index import Index, Var, ceil_div, free_variables, never_negative, stride
from jitnn.ir.kernel import MatmulKernel, Program, TiledView
from jitnn.ir.scalar import Load, Scalar
from jitnn.ir.target import GpuTarget

_GROUP = 128
_ROWS = 128
_DEPTH = 64
_SWIZZLE = 128
_SLAB_COLUMNS = 32
_LONG_DEPTH = 2048
_LEAST_FILL = 0.7
_RING_BYTES_FOR_A_STAGE = 16


class Schedule(NamedTuple):
    columns: int
    groups: int
    """The warpgroups that multiply."""
    stages: int
    blocks: int
    """On each multiprocessor. With two, one multiplies during the other's epilogue."""
    loader_registers: int


_WIDE = Schedule(256, 2, 4, 1, 40)
_SQUARE = Schedule(128, 1, 3, 2, 24)
_MULTIPLIER_REGISTERS = 232


def persistent_schedules(kernel: MatmulKernel, target: GpuTarget) -> dict[str, Write]:
    """For plain 16-bit matrices with enough tiles to fill the device. The likelier comes first."""
    dtype = kernel.left.dtype
    if "tma" not in target.features or dtype not in HALVES or kernel.right.dtype != dtype:
        return {}
    # The addresses of scalar stores would not fit the registers beside the sums.
    if store_run(kernel.stores, kernel.row, kernel.column).width == 1 or not kernel.fits_int32():
        return {}

    def write(schedule: Schedule, grid: Grid, views: list[TiledView], name: str) -> Program:
        return _PersistentWriter(kernel, target, schedule, grid, views).write(name)

    columns, depth = assumed(kernel.column.extent), assumed(kernel.depth.extent)
    # A wide tile loads less for each product, but leaves the tensor cores idle in its epilogue.
    order = [_WIDE, _SQUARE] if depth >= _LONG_DEPTH else [_SQUARE, _WIDE]
    found: dict[str, Write] = {}
    for schedule in order if columns % _WIDE.columns == 0 else [_SQUARE]:
        grid = Grid(kernel, _ROWS, schedule.columns)
        left = _view(kernel, kernel.left, grid.rows)
        right = _view(kernel, kernel.right, grid.columns)
        fills = grid.typical_count >= _LEAST_FILL * target.multiprocessors
        if left and right and fills and columns > schedule.columns // 2:
            label = f"tma {_ROWS}x{schedule.columns}x{_DEPTH} stages={schedule.stages}"
            found[label] = partial(write, schedule, grid, [left, right])
    return found


def _view(kernel: MatmulKernel, operand: Scalar, rows: Axis) -> TiledView | None:
    """The operand as TMA sees it: depth is contiguous, and the other strides are aligned."""
    if not isinstance(operand, Load) or operand.when or stride(operand.offset, kernel.depth) != 1:
        return None
    axes = [rows.var, *([kernel.batch] if kernel.batch in operand.free else [])]
    start, strides = operand.offset - kernel.depth, list[Index]()
    for axis in axes:
        step = stride(operand.offset, axis)
        if step is None or not never_negative(step - 1):
            return None
        start -= step * axis
        strides.append(step * operand.dtype.itemsize)
    byte_offsets = [start * operand.dtype.itemsize, *strides]
    if not all(divides(VECTOR_BYTES, x) and not free_variables([x]) for x in byte_offsets):
        return None
    sizes = (kernel.depth.extent, *(axis.extent for axis in axes))
    box = (_DEPTH, rows.length, 1)[: len(sizes)]
    return TiledView(operand.buffer, start, sizes, tuple(strides), box, _SWIZZLE)


class _PersistentWriter:
    def __init__(
        self,
        kernel: MatmulKernel,
        target: GpuTarget,
        schedule: Schedule,
        grid: Grid,
        views: list[TiledView],
    ) -> None:
        self.kernel, self.schedule, self.grid, self.views = kernel, schedule, grid, views
        self.writer = Writer(kernel, target, (schedule.groups + 1) * _GROUP, schedule.blocks)
        self.step = Local("step", ceil_div(kernel.depth.extent, _DEPTH))
        self.operands = {"left": grid.rows, "right": grid.columns}
        self.warp = Team(self.writer.thread % WARP, WARP)
        self.most_blocks = schedule.blocks * target.multiprocessors

    def write(self, name: str) -> Program:
        writer, schedule = self.writer, self.schedule
        for (side, rows), view in zip(self.operands.items(), self.views, strict=True):
            writer.add_tensor_map(f"{side}_map", view)
            declare_tile(writer, side, view.buffer.dtype, rows.length, _DEPTH, schedule.stages)
        warps = schedule.groups * _GROUP // WARP
        slabs = writer.allocate_shared(warps * results_bytes(16, _SLAB_COLUMNS, 1))
        ring = writer.allocate_shared(schedule.stages * _RING_BYTES_FOR_A_STAGE)
        writer.line(f"auto ring = Ring<{schedule.stages}>::at_byte({ring}, {warps});")
        writer.wait_for_inputs()
        writer.line("")
        with writer.block(f"if ({writer.known[writer.thread]} >= {warps * WARP})"):
            writer.line(f"release_registers<{schedule.loader_registers}>();")
            writer.line(f"if ({writer.known[writer.thread]} != {warps * WARP}) return;")
            self._load()
        with writer.block("else"):
            writer.line(f"claim_registers<{_MULTIPLIER_REGISTERS}>();")
            self._multiply(slabs)
        description = (
            f"A persistent matrix product in tiles of {_ROWS} x {schedule.columns}. The last "
            f"warpgroup loads {schedule.stages} stages with TMA, and the others multiply."
        )
        return writer.program(name, ["warpgroups.cuh"], description)

    def _load(self) -> None:
        writer, dtype = self.writer, self.kernel.left.dtype
        for side in self.operands:
            writer.line(f"acquire_tensor_map({side}_map);")
        with writer.each_block("tile", self.grid.count, most=self.most_blocks) as tile:
            writer.define_each(self.grid.order, tile)
            with writer.loop(self.step):
                size = sum(
                    tile_bytes(x.length, _DEPTH, dtype, False) for x in self.operands.values()
                )
                writer.line(f"const u32 landed = ring.claim({size});")
                for (side, rows), view in zip(self.operands.items(), self.views, strict=True):
                    corner = (self.step * _DEPTH, rows.start, self.kernel.batch)[: len(view.sizes)]
                    arguments = ", ".join(map(writer.index, corner))
                    writer.line(
                        f"tma_load({side}[ring.stage].start, {side}_map, landed, {arguments});"
                    )
                writer.line("ring.advance();")

    def _multiply(self, slabs: int) -> None:
        writer, schedule, grid = self.writer, self.schedule, self.grid
        warp = Local("warp", schedule.groups * _GROUP // WARP)
        writer.define(warp, writer.index(writer.thread // WARP))
        passes = _ROWS // 64 // schedule.groups
        statistics = Statistics(writer, self.kernel, grid.rows)
        with writer.each_block("tile", grid.count, most=self.most_blocks) as tile:
            writer.define_each(grid.order, tile)
            for first in range(0, 64 * passes, 64):
                statistics.compute(self.warp, first + warp * 16, 16)
            math = math_name(self.kernel.left.dtype, self.kernel.tf32)
            writer.line(f"GroupSums<{math}, {16 * passes}, {schedule.columns}> sums;")
            with writer.loop(self.step):
                row = writer.index(warp * 16 if schedule.groups > 1 else 0)
                writer.line("ring.wait_until_full();")
                writer.line(f"sums.start<{_DEPTH}>(left[ring.stage], {row}, right[ring.stage], 0);")
                writer.line("sums.wait<1>();")
                writer.line(f"ring.release_previous({writer.known[self.step]} > 0);")
                writer.line("ring.advance();")
            writer.line("sums.wait();")
            writer.line("ring.release_previous();")
            self._store(
                warp, passes, slabs + warp * results_bytes(16, _SLAB_COLUMNS, 1), statistics
            )

    def _store(self, warp: Var, passes: int, own_slab: Index, statistics: Statistics) -> None:
        """Each warp turns its sums round in shared memory of its own, a slab at a time."""
        writer, grid, across = self.writer, self.grid, self.schedule.columns // _SLAB_COLUMNS
        slab = Local("slab", passes * across)
        rows = grid.rows._replace(
            start=grid.rows.start + slab // across * 64 + warp * 16, length=16
        )
        start = grid.columns.start + slab % across * _SLAB_COLUMNS
        columns = grid.columns._replace(start=start, length=_SLAB_COLUMNS)
        epilogue = Epilogue(writer, rows, columns, 1, statistics, self.warp)
        epilogue.declare_results(own_slab)
        with writer.unrolled("slab", passes * across):
            writer.bind(slab, "slab")
            epilogue.load_ahead(sums=0)
            first = writer.index(slab % across * (_SLAB_COLUMNS // 8))
            writer.line(
                f"results.put(sums.values[{writer.index(slab // across)}], 0, 0, 0, {first});"
            )
            writer.line("__syncwarp();")
            epilogue.write()
            writer.line("__syncwarp();")
