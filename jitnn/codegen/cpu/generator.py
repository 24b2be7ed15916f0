"""Picks the schedule for each kind of kernel."""

from __future__ import annotations

from jitnn.codegen.cpu import maps, rows, winograd
from jitnn.codegen.cpu.analysis import is_contiguous
from jitnn.codegen.cpu.attention import Attention, Decoding
from jitnn.codegen.cpu.convolution import window_3x3, with_long_runs
from jitnn.codegen.cpu.few_rows import FEW_ROWS, FewRows
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.matmul import Matmul
from jitnn.codegen.cpu.microkernel import panel_width
from jitnn.codegen.cpu.rewrites import DOT_COLUMNS, as_dot_products, changed, in_pairs
from jitnn.ir import sizes
from jitnn.ir.dtypes import I8, DType
from jitnn.ir.index import Size
from jitnn.ir.kernel import (
    AttentionKernel,
    Kernel,
    MapKernel,
    MatmulKernel,
    Program,
    RowKernel,
    SerialKernel,
    WeightLayout,
)
from jitnn.ir.target import CpuTarget


def _product(frame: Frame, kernel: MatmulKernel) -> Size:
    machine = frame.machine
    pairs = kernel.left.dtype == I8
    if pairs:
        kernel = in_pairs(kernel)
    elif (dots := as_dot_products(kernel, machine.lanes)) is not None:
        return rows.row_kernel(frame, dots)
    if kernel.packed and _panel(machine, kernel.column.extent) == 1:
        kernel = changed(kernel, packed=False)
    window = window_3x3(kernel) if kernel.packed else None
    if window and winograd.pays(kernel, window):
        return winograd.Winograd(frame, kernel, window).emit()
    streams = not kernel.packed and is_contiguous([kernel.right], kernel.column, machine.lanes)
    if streams and sizes.at_most(kernel.row.extent, FEW_ROWS):
        return FewRows(frame, kernel, pairs).emit()
    return Matmul(frame, with_long_runs(kernel, machine.lanes), pairs).emit()


def _attention(frame: Frame, kernel: AttentionKernel) -> Size:
    lanes = frame.machine.lanes
    streams = is_contiguous([kernel.keys], kernel.depth, lanes)
    streams &= is_contiguous([kernel.values], kernel.channel, lanes)
    # With as many rows as keys, few rows are little work, and not worth another kernel.
    decodes = streams and kernel.row.extent != kernel.key.extent
    if decodes and sizes.at_most(kernel.row.extent, 2):
        return Decoding(frame, kernel).emit()
    return Attention(frame, kernel).emit()


def _panel(machine: Machine, columns: Size) -> int:
    few = isinstance(columns, int) and columns <= DOT_COLUMNS
    return 1 if few else panel_width(machine, columns)


class CpuGenerator:
    row_statistics = False

    def __init__(self, target: CpuTarget) -> None:
        self.machine = Machine.of(target)

    def weight_layout(self, dtype: DType, columns: int, depth: int) -> WeightLayout:
        return WeightLayout(_panel(self.machine, columns), 1)

    def generate(self, kernel: Kernel, name: str) -> Program:
        frame = Frame(kernel, name, self.machine)
        match kernel:
            case MapKernel():
                blocks = maps.map_kernel(frame, kernel)
            case RowKernel():
                blocks = rows.row_kernel(frame, kernel)
            case SerialKernel():
                blocks = maps.serial_kernel(frame, kernel)
            case MatmulKernel():
                blocks = _product(frame, kernel)
            case _:
                assert isinstance(kernel, AttentionKernel)
                blocks = _attention(frame, kernel)
        return frame.program(blocks)
