"""The frame of a persistent kernel on sm_90a: one thread loads with TMA, and warpgroups multiply.

Blocks stay for many tiles, and the loads of the next tile run ahead during an epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from jitnn.codegen.cuda.epilogue import SLAB_BYTES, store_by_slabs, store_run
from jitnn.codegen.cuda.families import WGMMA, Sums
from jitnn.codegen.cuda.hidden import Hidden
from jitnn.codegen.cuda.indices import Local
from jitnn.codegen.cuda.rings import Feed, Ring, open_rings
from jitnn.codegen.cuda.statistics import Statistics
from jitnn.codegen.cuda.sweeps import Axis, Team
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.index import Size, Var
from jitnn.ir.kernel import Kernel, Store
from jitnn.ir.target import GpuTarget

ROWS = 128
LEAST_FILL = 0.7
"""The share of the multiprocessors that must get a tile."""
_GROUP = 128
_MULTIPLIER_REGISTERS = 232
_LOADER_REGISTERS = {1: 24, 2: 40}
"""What is left beside one or two groups that multiply."""


def may_persist(kernel: Kernel, row: Var, column: Var, target: GpuTarget) -> bool:
    if target.features.isdisjoint(["tma", "clusters"]):
        return False
    # The addresses of scalar stores would not fit the registers beside the sums.
    return store_run(kernel.stores, row, column).width > 1 and kernel.counts_fit_int32()


class Roles:
    """Two groups share a multiprocessor: in one block, or in two, whose epilogues then overlap."""

    def __init__(
        self, kernel: Kernel, target: GpuTarget, groups: int, paired: bool = False
    ) -> None:
        resident = 2 // groups
        self.writer = Writer(kernel, target, (groups + 1) * _GROUP, resident)
        self.paired, self.writer.cluster = paired, 1 + paired
        self.groups, self.passes = groups, ROWS // 64 // groups
        self.warps = groups * _GROUP // WARP
        self.warp = Local("warp", self.warps)
        self.lanes = Team(self.writer.thread % WARP, WARP)
        self.multipliers = Team(self.writer.thread % (self.warps * WARP), self.warps * WARP)
        self._most_blocks = resident * target.multiprocessors // (1 + paired) * (1 + paired)
        self._rings: list[Ring] = []

    def add_ring(self, name: str, stages: int, *fillings: Sequence[Feed]) -> Ring:
        self._rings.append(ring := Ring(self.writer, name, stages, fillings, self.warps))
        return ring

    def write(
        self, load: Callable[[], None], multiply: Callable[[], None], warp_bytes: int = SLAB_BYTES
    ) -> None:
        """Each warp that multiplies gets `warp_bytes` of shared memory, at `own_memory`."""
        writer, loader = self.writer, self.warps * WARP
        self.own_memory = writer.allocate_shared(self.warps * warp_bytes) + self.warp * warp_bytes
        open_rings(writer, self._rings, loader)
        writer.wait_for_inputs()
        writer.line("")
        with writer.block(f"if ({writer.known[writer.thread]} >= {loader})"):
            writer.line(f"release_registers<{_LOADER_REGISTERS[self.groups]}>();")
            writer.line(f"if ({writer.known[writer.thread]} != {loader}) return;")
            load()
            for ring in self._rings if self.paired else ():
                ring.drain()
        with writer.block("else"):
            writer.line(f"claim_registers<{_MULTIPLIER_REGISTERS}>();")
            writer.read_pointers_again()
            writer.define(self.warp, writer.index(writer.thread // WARP))
            multiply()

    def each_tile(self, count: Size) -> AbstractContextManager[Var]:
        return self.writer.each_block("tile", count, most=self._most_blocks)

    def store(
        self,
        sums: Sums,
        rows: Axis,
        columns: Axis,
        statistics: Statistics | None = None,
        stores: tuple[Store, ...] = (),
        hidden: Hidden | None = None,
    ) -> None:
        """Each warp turns its sums round in shared memory of its own, a slab at a time."""
        rows = self.own_rows(sums, rows)
        store_by_slabs(sums, rows, columns, self.own_memory, statistics, stores, hidden)

    def own_rows(self, sums: Sums, rows: Axis) -> Axis:
        """From this warp's first."""
        return rows._replace(start=rows.start + WGMMA.first_row(self.warp, sums.rows))
