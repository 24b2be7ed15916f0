"""Picks the schedule for each kind of kernel."""

from __future__ import annotations

from jitnn.codegen.cpu import maps, ranking, rows, winograd
from jitnn.codegen.cpu.analysis import is_contiguous
from jitnn.codegen.cpu.attention import Attention, Decoding
from jitnn.codegen.cpu.chain import chain_kernel, fits_in_cache
from jitnn.codegen.cpu.coded_matmul import CODE_GROUP, CodedMatmul, as_codes
from jitnn.codegen.cpu.convolution import window_3x3, with_long_runs
from jitnn.codegen.cpu.few_rows import FEW_ROWS, FewRows
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.matmul import Matmul, as_stored, is_narrow
from jitnn.codegen.cpu.multipliers import (
    Multiplier,
    multiplier_for,
    multiplier_of,
    packed_multiplier,
    small_multiplier,
)
from jitnn.codegen.cpu.narrow_groups import as_narrow_groups
from jitnn.codegen.cpu.rewrites import as_dot_products
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I8, U8, DType
from jitnn.ir.index import Size
from jitnn.ir.kernel import (
    AttentionKernel,
    ChainKernel,
    Generator,
    Kernel,
    MapKernel,
    MatmulKernel,
    Program,
    RowKernel,
    SerialKernel,
    SortKernel,
    SuppressionKernel,
    WeightLayout,
)
from jitnn.ir.target import CpuTarget

_STREAMED_WEIGHTS = 1 << 16
"""With fewer, reading them costs too little to be worth halving."""


def _product(frame: Frame, kernel: MatmulKernel) -> Size:
    machine = frame.machine
    if (codes := as_codes(kernel, machine)) is not None:
        return CodedMatmul(frame, kernel, codes).emit()
    multiplier, floats = multiplier_of(machine, kernel), kernel.left.dtype != I8
    # A tile of a narrow convolution's pixels shares its loads of weights and its padding tests.
    in_tiles = (
        kernel.packed and kernel.channels != kernel.depth.extent and is_narrow(kernel.column.extent)
    )
    if floats and not in_tiles and (dots := as_dot_products(kernel, machine.lanes)) is not None:
        return rows.row_kernel(frame, dots)
    window = window_3x3(kernel) if kernel.packed and multiplier.group == 1 else None
    if window and winograd.pays(kernel, window):
        return winograd.Winograd(frame, kernel, window).emit()
    if floats and (narrow := as_narrow_groups(frame, kernel)):
        return narrow.emit()
    streams = not kernel.packed and is_contiguous([kernel.right], kernel.column, machine.lanes)
    if floats and streams and sizes.at_most(kernel.row.extent, FEW_ROWS):
        return FewRows(frame, kernel, Multiplier(machine)).emit()
    kernel = with_long_runs(kernel, machine.lanes)
    return Matmul(frame, kernel, multiplier_of(machine, kernel)).emit()


def _attention(frame: Frame, kernel: AttentionKernel) -> Size:
    lanes = frame.machine.lanes
    streams = is_contiguous([kernel.keys], kernel.depth, lanes)
    streams &= is_contiguous([kernel.values], kernel.channel, lanes)
    # With as many rows as keys, few rows are little work, and not worth another kernel.
    decodes = streams and kernel.row.extent != kernel.key.extent
    if decodes and sizes.at_most(kernel.row.extent, 2):
        return Decoding(frame, kernel, Multiplier(frame.machine)).emit()
    dtypes = {operand.dtype for operand in (kernel.queries, kernel.keys, kernel.values)}
    multiplier = multiplier_for(frame.machine, dtypes.pop() if len(dtypes) == 1 else F32)
    return Attention(frame, kernel, multiplier).emit()


class CpuGenerator(Generator):
    optional_kernels = frozenset({SortKernel, SuppressionKernel})

    def __init__(self, target: CpuTarget) -> None:
        self.machine = Machine.of(target)

    def weight_layout(self, dtype: DType, columns: int, depth: int, channels: int) -> WeightLayout:
        if is_narrow(columns):
            return WeightLayout(1, 1)
        if dtype == U8:
            group = CODE_GROUP if "pmaddwd" in self.machine.dots else 1
            return WeightLayout(Multiplier(self.machine).panel_width(columns), group, group)

        def layout(multiplier: Multiplier) -> WeightLayout:
            panel, group = multiplier.panel_width(columns), multiplier.group
            return WeightLayout(panel, group, group, column_sums=multiplier.shift != 0)

        if depth == 9 * channels and winograd.is_wide_enough(channels, columns):
            usual = multiplier_for(self.machine, dtype)  # Winograd reads no other layout.
        else:
            usual = packed_multiplier(self.machine, dtype, columns, depth, channels)
        small = small_multiplier(self.machine, dtype)
        widens = dtype == F32 and usual.group == 1 and columns * depth >= _STREAMED_WEIGHTS
        return layout(usual)._replace(if_small=layout(small) if small else None, widens=widens)

    def fits_on_chip(self, chain: ChainKernel) -> bool:
        return not any(layer.stores for layer in chain.layers[:-1]) and fits_in_cache(chain)

    def generate(self, kernel: Kernel, name: str) -> Program:
        frame = Frame(kernel, name, self.machine)
        match kernel:
            case MapKernel():
                blocks = maps.map_kernel(frame, kernel)
            case RowKernel():
                blocks = rows.row_kernel(frame, kernel)
            case SerialKernel():
                blocks = maps.serial_kernel(frame, kernel)
            case SuppressionKernel():
                blocks = ranking.Suppression(frame, kernel).emit()
            case SortKernel():
                blocks = ranking.sort_kernel(frame, kernel)
            case ChainKernel():
                blocks = chain_kernel(frame, kernel)
            case MatmulKernel():
                blocks = _product(frame, as_stored(self.machine, kernel))
            case _:
                assert isinstance(kernel, AttentionKernel)
                blocks = _attention(frame, kernel)
        return frame.program(blocks)
