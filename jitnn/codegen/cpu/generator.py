"""Picks the schedule for each kind of kernel."""

from __future__ import annotations

from jitnn.codegen.cpu import loops, winograd
from jitnn.codegen.cpu.attention import Attention
from jitnn.codegen.cpu.convolution import window_3x3, with_long_runs
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.matmul import Matmul
from jitnn.codegen.cpu.microkernel import panel_width
from jitnn.ir.dtypes import DType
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
    window = window_3x3(kernel) if kernel.packed else None
    if window and winograd.pays(kernel, window, frame.machine):
        return winograd.Winograd(frame, kernel, window).emit()
    return Matmul(frame, with_long_runs(kernel, frame.machine.lanes)).emit()


class CpuGenerator:
    def __init__(self, target: CpuTarget) -> None:
        self.machine = Machine.of(target)

    def weight_layout(self, dtype: DType, columns: int, depth: int) -> WeightLayout:
        return WeightLayout(panel_width(self.machine, columns), 1)

    def generate(self, kernel: Kernel, name: str) -> Program:
        frame = Frame(kernel, name, self.machine)
        match kernel:
            case MapKernel():
                blocks = loops.map_kernel(frame, kernel)
            case RowKernel():
                blocks = loops.row_kernel(frame, kernel)
            case SerialKernel():
                blocks = loops.serial_kernel(frame, kernel)
            case MatmulKernel():
                blocks = _product(frame, kernel)
            case _:
                assert isinstance(kernel, AttentionKernel)
                blocks = Attention(frame, kernel).emit()
        return frame.program(blocks)
