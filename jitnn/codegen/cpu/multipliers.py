"""The instruction at the heart of a matrix product, and the form in which it wants its operands.

Each multiplies `group` steps of the depth of one row, which are mostly 32 bits, by as many steps of
each of a vector of columns. So a panel is stored as [depth // group][column][depth % group].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jitnn.codegen.cpu.analysis import run_stride
from jitnn.codegen.cpu.arithmetic import pairwise, widen
from jitnn.codegen.cpu.builder import Function, Value, call, fma
from jitnn.codegen.cpu.machine import Machine
from jitnn.codegen.cpu.memory import read, read_ones
from jitnn.codegen.cpu.reduction import across
from jitnn.ir.dtypes import BF16, F32, I8, I16, U8, DType
from jitnn.ir.index import Size
from jitnn.ir.kernel import MatmulKernel
from jitnn.ir.scalar import Load

ROWS = 6
"""Of a register tile."""
DOT_COLUMNS = 3
"""A product with at most this many columns or rows may be done as dot products."""
_SHORT_DEPTH = 16
_LATENCY, _PAIR_CYCLES, _CALL_CYCLES = 4, 3, 30
_WORTH_RUNS = 0.95
"""The share of a tile's cycles that may remain."""


def panel_width(machine: Machine, columns: Size) -> int:
    """The widest, or as many vectors as a narrow matrix fills."""
    width = machine.widest_panel
    while isinstance(columns, int) and width > machine.lanes and columns <= width // 2:
        width //= 2
    return width


@dataclass(frozen=True)
class Multiplier:
    """Float32's fused multiply-add, to which 16-bit floats are widened."""

    machine: Machine

    left: ClassVar[DType] = F32
    right: ClassVar[DType] = F32
    """The types in which the operands are staged."""
    total: ClassVar[str] = "float"
    unroll: ClassVar[int] = 4
    shift: ClassVar[int] = 0
    """What staging adds to each left element, and so must be taken out of the sums."""

    @property
    def group(self) -> int:
        return 4 // self.left.itemsize

    @property
    def columns(self) -> int:
        """How many a vector holds."""
        return self.machine.lanes

    @property
    def staged_lanes(self) -> int:
        """How many left elements are best evaluated at once."""
        return self.machine.lanes * min(4 // self.left.itemsize, 2)

    def panel_width(self, columns: Size) -> int:
        return panel_width(self.machine, columns)

    def zeros(self, f: Function) -> Value:
        return f.constant(0, self.total, self.columns)

    def factor(self, address: Value) -> Value:
        """A group of a left row, for each column."""
        return read(address, self.total).spread(self.columns)

    def sums(self, totals: Sequence[Value]) -> list[Value]:
        """From a row's vectors, those with one lane for each column."""
        return list(totals)

    def as_right(self, x: Value, dtype: DType) -> Value:
        return x if dtype == self.right else widen(x, dtype, self.machine)

    def as_left(self, x: Value, dtype: DType) -> Value:
        return self.as_right(x, dtype)

    def multiply_add(self, row: Value, columns: Value, total: Value) -> Value:
        """`row` has the same 32 bits in each lane."""
        return fma(row, columns, total)


@dataclass(frozen=True)
class FloatRuns(Multiplier):
    """For few columns: each has several lanes, for as many steps.

    Fewer lanes are then padding, and a tile has enough sums to keep the multipliers busy.
    """

    width: int
    steps: int

    @staticmethod
    def of(machine: Machine, columns: int, steps: int) -> FloatRuns:
        widest = machine.widest_panel // steps
        return FloatRuns(machine, min(1 << (columns - 1).bit_length(), widest), steps)

    @property
    def group(self) -> int:
        return self.steps

    @property
    def columns(self) -> int:
        return min(self.width, self.machine.lanes // self.steps)

    def panel_width(self, columns: Size) -> int:
        return self.width

    def zeros(self, f: Function) -> Value:
        return f.constant(0, "float", self.columns * self.steps)

    def factor(self, address: Value) -> Value:
        return read(address, "float", self.steps).shuffle([*range(self.steps)] * self.columns)

    def sums(self, totals: Sequence[Value]) -> list[Value]:
        if self.width == 1:
            return [across("add", F32, total) for total in totals]
        for _ in range(self.steps.bit_length() - 1):
            totals = [_added_pairs(*totals[n : n + 2]) for n in range(0, len(totals), 2)]
        return list(totals)

    def cycles(self, columns: int, depth: int) -> float:
        """For `ROWS` rows, on a core that starts two multiplications and two loads in a cycle."""

        def tile(width: int) -> float:
            vectors = -(-width // self.columns)
            step = max(ROWS * vectors / 2, (ROWS + vectors) / 2, _LATENCY)
            step += self.steps // 4  # As measured, longer runs take longer to load.
            adding_up = ROWS * vectors * _PAIR_CYCLES * (1 - 1 / self.steps)
            return depth / self.steps * step + adding_up + _CALL_CYCLES

        whole, rest = divmod(columns - 1, self.width)
        return whole * tile(self.width) + tile(rest + 1)


def _added_pairs(first: Value, second: Value | None = None) -> Value:
    """Neighbouring lanes, of the two vectors end to end."""
    if second is not None and second.lanes < first.lanes:
        second = second.shuffle([*range(second.lanes)] * (first.lanes // second.lanes))
    count = first.lanes * (1 if second is None else 2)
    even, odd = (first.shuffle(range(start, count, 2), second) for start in (0, 1))
    return even + odd


class Bfloat16Pairs(Multiplier):
    """The instruction takes subnormal numbers for zeros."""

    left = right = BF16

    def multiply_add(self, row: Value, columns: Value, total: Value) -> Value:
        operands = [x.reinterpret("bfloat") for x in (row, columns)]
        return call("llvm.x86.avx512bf16.dpbf16ps.512", "float", total.lanes, total, *operands)


class Int16Pairs(Multiplier):
    """Int8s are widened, since the instruction for pairs of bytes may saturate."""

    left, right, total = I16, I8, "i32"
    unroll = 1
    """LLVM regroups unrolled sums, and then runs out of registers."""

    def as_left(self, x: Value, dtype: DType) -> Value:
        return x.resize("i16")

    def multiply_add(self, row: Value, columns: Value, total: Value) -> Value:
        a, b = row.reinterpret("i16"), columns.resize("i16")
        if "pmaddwd" not in self.machine.dots:
            # Products of int8s fit the halves.
            both = (a * b).reinterpret("i32")
            return total + ((both << 16 >> 16) + (both >> 16))
        return total + pairwise(a, b)


class UnsignedQuads(Multiplier):
    """VNNI multiplies unsigned by signed bytes."""

    left, right, total, shift = U8, I8, "i32", 128

    def as_left(self, x: Value, dtype: DType) -> Value:
        return x ^ self.shift

    def multiply_add(self, row: Value, columns: Value, total: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
        return call(name, "i32", total.lanes, total, row, columns.reinterpret("i32"))


class SmallQuads(UnsignedQuads):
    """For weights in `WeightLayout.if_small`: times 255, a pair of them still fits an int16."""

    unroll = 1

    def multiply_add(self, row: Value, columns: Value, total: Value) -> Value:
        name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[total.lanes]
        pairs = call(f"llvm.x86.{name}", "i16", 2 * total.lanes, row.reinterpret("i8"), columns)
        return total + pairwise(pairs, read_ones(row.function, pairs.lanes))


class SignedQuads(Multiplier):
    left, right, total = I8, I8, "i32"

    def multiply_add(self, row: Value, columns: Value, total: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call(name, "i32", total.lanes, total, columns, row.reinterpret("i8"))


def multiplier_for(machine: Machine, dtype: DType) -> Multiplier:
    if dtype != I8:
        in_pairs = dtype == BF16 and "vdpbf16ps" in machine.dots
        return Bfloat16Pairs(machine) if in_pairs else Multiplier(machine)
    if "vpdpbusd" in machine.dots:
        return UnsignedQuads(machine)
    return SignedQuads(machine) if "sdot" in machine.dots else Int16Pairs(machine)


def packed_multiplier(
    machine: Machine, dtype: DType, columns: int, depth: int, channels: int
) -> Multiplier:
    """For constant weights with more than `DOT_COLUMNS` columns."""
    usual, lanes = multiplier_for(machine, dtype), machine.lanes
    if dtype != F32 or depth < _SHORT_DEPTH:
        return usual
    # A run that spans two pixels of a window would keep it from being read in place.
    longest = math.gcd(depth if channels <= DOT_COLUMNS else channels, lanes)
    runs = [FloatRuns.of(machine, columns, 1 << n) for n in range(longest.bit_length())]
    runs = [x for x in runs if x.width > DOT_COLUMNS]
    best = min(runs, key=lambda x: x.cycles(columns, depth))
    pays = best.cycles(columns, depth) <= _WORTH_RUNS * runs[0].cycles(columns, depth)
    return best if pays else usual


def _dot_multiplier(machine: Machine, columns: int, depth: int) -> Multiplier:
    """Each of very few columns is a panel, as dot products want it too."""
    steps = math.gcd(depth, machine.lanes)
    pays = depth >= _SHORT_DEPTH and steps > columns
    return FloatRuns(machine, 1, steps) if pays else Multiplier(machine)


def small_multiplier(machine: Machine, dtype: DType) -> Multiplier | None:
    """A faster one that is exact only for small weights."""
    in_pairs = isinstance(multiplier_for(machine, dtype), Int16Pairs)
    return SmallQuads(machine) if in_pairs and "pmaddubsw" in machine.dots else None


def multiplier_of(machine: Machine, kernel: MatmulKernel) -> Multiplier:
    """The layout of packed weights shows which one they were packed for."""
    right, columns, depth = kernel.right, kernel.column.extent, kernel.depth.extent
    if not kernel.packed or not isinstance(right, Load):
        return multiplier_for(machine, right.dtype)
    assert isinstance(columns, int) and isinstance(depth, int)
    group = run_stride(right.offset, kernel.column, DOT_COLUMNS + 1)  # No panel is narrower.
    if kernel.left.dtype == F32 and columns <= DOT_COLUMNS:
        return _dot_multiplier(machine, columns, depth)
    if kernel.left.dtype == F32 and isinstance(group, int) and group > 1:
        return FloatRuns.of(machine, columns, group)
    small = small_multiplier(machine, right.dtype)
    return small if small and group == small.group else multiplier_for(machine, kernel.left.dtype)
