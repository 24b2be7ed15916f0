"""Small products on sm_90a: a tile for each block, in clusters that share loads and the depth.

One more warp loads with TMA. Blocks that share a tile's depth each store some of its rows, whose
sums the others send straight from their registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jitnn.codegen.cuda import tiling, time_model
from jitnn.codegen.cuda.boxed import PANEL, BoxedProduct, Cluster, may_use_tma
from jitnn.codegen.cuda.boxes import LINE_BYTES
from jitnn.codegen.cuda.epilogue import Epilogue, results_bytes
from jitnn.codegen.cuda.families import WGMMA, Math
from jitnn.codegen.cuda.indices import Local
from jitnn.codegen.cuda.rings import Ring, open_rings
from jitnn.codegen.cuda.roles import LEAST_FILL, ROWS
from jitnn.codegen.cuda.statistics import Statistics
from jitnn.codegen.cuda.sweeps import Team
from jitnn.codegen.cuda.tiling import Problem, half_of_shared
from jitnn.codegen.cuda.time_model import CLUSTER_TRIPS, TMA_TRIPS, WAVEFRONT_BYTES, Demand, Work
from jitnn.codegen.cuda.writer import WARP, Writer, shared_aligned
from jitnn.ir.dtypes import FLOAT8S, DType
from jitnn.ir.index import Var
from jitnn.ir.kernel import MatmulKernel, Program
from jitnn.ir.target import GpuTarget

_ROWS = (128, 64)
_COLUMNS = (16, 32, 48, 64, 96, 128)
_COUNTS = (1, 2, 4, 8)
_MOST_BLOCKS = 8
"""Of a cluster that any card can run."""
_MOST_STAGES = 8
_RESIDENT = 2
"""One block leaves room for the next kernel's."""
_BESIDE_STAGES = 1024
_REGISTERS, _SCHEDULERS = 1 << 16, 4
_WARP_INSTRUCTIONS = 150
"""Outside the main loop, beside those for its results."""
_OTHER_REGISTERS = 48
"""What a thread needs beside its sums and the epilogue's early loads."""


class Schedule(NamedTuple):
    rows: int
    columns: int
    cluster: Cluster
    stages: int

    @property
    def label(self) -> str:
        shape = "x".join(map(str, self.cluster))
        return f"tma {self.rows}x{self.columns} cluster={shape} stages={self.stages}"

    @property
    def results_bytes(self) -> int:
        return results_bytes(self.rows // self.cluster.parts, self.columns, self.cluster.parts)

    def blocks(self, problem: Problem) -> int:
        rows, columns = self.rows * self.cluster.down, self.columns * self.cluster.across
        clusters = problem.batch * -(-problem.rows // rows) * -(-problem.columns // columns)
        return clusters * self.cluster.size


def clustered_schedules(
    kernel: MatmulKernel, problem: Problem, target: GpuTarget
) -> list[Schedule]:
    """For a product with too few large tiles to fill the device. The cheapest first."""
    large_tiles = Schedule(ROWS, ROWS, Cluster(), 0).blocks(problem)
    if large_tiles >= LEAST_FILL * target.multiprocessors or not may_use_tma(kernel, target):
        return []
    if not kernel.counts_fit_int32() or not BoxedProduct(kernel, ROWS, ROWS, Cluster()).stretches:
        return []
    return time_model.ranked({x: work(problem, x) for x in _candidates(problem, target)}, target)


def work(problem: Problem, schedule: Schedule) -> Work:
    rows, columns, cluster, stages = schedule
    steps = -(-problem.depth * problem.dtype.itemsize // (LINE_BYTES * cluster.parts))
    line, points = steps * LINE_BYTES, rows * columns
    left, right = min(rows, problem.rows), min(columns, problem.columns)
    # A stage is released only during the step after its own.
    laps = (steps - 2) // (stages - 1) if steps > stages else 0
    loop = Demand(
        group_products=points * line / 2,
        wavefronts=line * (2 * rows + columns + columns * rows // 64) / WAVEFRONT_BYTES,
        l2_bytes=line * (left / cluster.across + right / cluster.down),
        moved_bytes=line * (left + right),
        trips=laps * (TMA_TRIPS + CLUSTER_TRIPS * (cluster.sharing > 1)),
    )
    rest = tiling.epilogue_demand(problem, points / cluster.parts, points)
    rest = rest._replace(
        instructions=rest.instructions + _WARP_INSTRUCTIONS * rows // 16,
        moved_bytes=rest.moved_bytes + 4 * points * (1 - 1 / cluster.parts),
        trips=TMA_TRIPS + CLUSTER_TRIPS * (cluster.size > 1),
    )
    warps = rows // 16 + 1
    found = Work(schedule.blocks(problem), warps, _RESIDENT, loop, rest, cluster.size)
    return tiling.with_cold_weight(found, problem)


def _candidates(problem: Problem, target: GpuTarget) -> Iterator[Schedule]:
    """Those whose blocks all run at once, and all have work."""
    steps = -(-problem.depth * problem.dtype.itemsize // LINE_BYTES)
    counts = _COUNTS if "clusters" in target.features else (1,)
    clusters = [Cluster(*x) for x in itertools.product(counts, repeat=3) if 1 in x[:2]]
    for rows, columns, cluster in itertools.product(_ROWS, _COLUMNS, clusters):
        down, across, parts = cluster
        if cluster.size > _MOST_BLOCKS or columns % (8 * down):
            continue
        is_ragged = problem.along_rows[1] and columns % PANEL
        if is_ragged or _spare_registers(rows, columns, problem.dtype) < 0:
            continue
        has_work = (down - 1) * rows < problem.rows and (across - 1) * columns < problem.columns
        if columns % problem.column_multiple or parts > steps or not has_work:
            continue
        schedule = Schedule(rows, columns, cluster, _MOST_STAGES)
        room = half_of_shared(target) - _BESIDE_STAGES - rows // parts * problem.row_bytes
        # Sums from other blocks may come while the stages are still in use.
        for_stages = room - shared_aligned(schedule.results_bytes) * (parts > 1)
        fitting = for_stages // ((rows + columns) * LINE_BYTES)
        stages = min(fitting, _MOST_STAGES, max(-(-steps // parts), 2))
        fits = schedule.results_bytes <= room and stages >= 2
        if fits and schedule.blocks(problem) <= _most_blocks(cluster, target):
            yield schedule._replace(stages=stages)


def _spare_registers(rows: int, columns: int, dtype: DType) -> int:
    """Those of a thread for the epilogue's early loads. Float8 keeps two sets of sums."""
    warps_of_a_scheduler = -(-_RESIDENT * (rows // 16 + 1) // _SCHEDULERS)
    registers = _REGISTERS // (_SCHEDULERS * warps_of_a_scheduler * WARP)
    return registers - _OTHER_REGISTERS - columns // 2 * (1 + (dtype in FLOAT8S))


def _most_blocks(cluster: Cluster, target: GpuTarget) -> int:
    return _RESIDENT * target.multiprocessors // cluster.size * cluster.size


class ClusteredWriter:
    def __init__(self, kernel: MatmulKernel, target: GpuTarget, schedule: Schedule) -> None:
        self.kernel, self.schedule, self.cluster = kernel, schedule, schedule.cluster
        self.product = BoxedProduct(kernel, schedule.rows, schedule.columns, self.cluster)
        self.warp = Local("warp", schedule.rows // 16)
        threads = schedule.rows // 16 * WARP
        self.writer = writer = Writer(kernel, target, threads + WARP, _RESIDENT)
        writer.cluster = self.cluster.size
        self.team = Team(writer.thread % threads, threads)

    def write(self, name: str) -> Program:
        writer, schedule, product = self.writer, self.schedule, self.product
        overlaid = schedule.results_bytes * (self.cluster.parts == 1)
        self.results = 0 if overlaid else writer.allocate_shared(schedule.results_bytes)
        warps = self.team.size // WARP
        ring = Ring(writer, "ring", schedule.stages, product.fillings, warps, overlaid)
        if self.cluster.parts > 1:
            writer.line(f"auto inbox = Inbox::at_byte({ring.spare_barrier});")
        open_rings(writer, [ring], self.team.size)
        most = _most_blocks(self.cluster, writer.target)
        with writer.each_block("block", product.blocks, waits=False, most=most) as block:
            writer.define_each(product.order, block)
            must_wait = writer.must_wait
            with writer.block(f"if ({writer.known[writer.thread]} >= {self.team.size})"):
                self._load(ring)
            writer.must_wait = must_wait
            with writer.block("else"):
                self._multiply(ring)
            self._end_tile(block)
        if self.cluster.sharing > 1:
            with writer.block(f"if ({writer.known[writer.thread]} == {self.team.size})"):
                ring.drain()
        return writer.program(name, [WGMMA.header], self._description())

    def _load(self, ring: Ring) -> None:
        writer = self.writer
        with writer.block(f"if ({writer.known[writer.thread]} == {self.team.size})"):
            self.product.load(ring)
        Team(writer.thread % WARP, WARP).barrier(writer)

    def _multiply(self, ring: Ring) -> None:
        writer, product, team = self.writer, self.product, self.team
        writer.define(self.warp, writer.index(writer.thread // WARP))
        rows = product.rows._replace(length=product.rows.length // self.cluster.parts)
        first = product.part * rows.length if self.cluster.parts > 1 else 0
        rows = rows._replace(start=rows.start + first)
        statistics = Statistics(writer, self.kernel, rows)
        epilogue = Epilogue(writer, rows, product.columns, self.cluster.parts, statistics, team)
        epilogue.start(_spare_registers(*self.schedule[:2], self.kernel.left.dtype))
        math = Math(self.kernel.left.dtype, self.kernel.tf32)
        sums = WGMMA.sums(writer, "sums", math, 16, product.columns.length)
        product.accumulate(ring, sums, self.warp * 16)
        epilogue.declare_results(self.results)
        if self.cluster.parts > 1:
            sums.exchange(self.warp * 16, self.cluster.sharing)
            if statistics.stand_ins:
                team.barrier(writer)
        else:
            team.barrier(writer)
            sums.put(self.warp * 16, 0)
            team.barrier(writer)
        epilogue.write()

    def _end_tile(self, block: Var) -> None:
        """No block may load another tile while others still reach into it."""
        writer = self.writer
        is_last = f"{writer.known[block]} + gridDim.x >= {writer.index(block.extent)}"
        writer.line(f"if ({is_last}) break;")
        WGMMA.publish(writer)
        writer.meet()

    def _description(self) -> str:
        (rows, columns, (down, across, parts), stages) = self.schedule
        text = f"A matrix product in tiles of {rows} x {columns}, from {stages} stages of TMA."
        text += f" {down} blocks of a cluster load their columns once for all." * (down > 1)
        text += f" {across} blocks of a cluster load their rows once for all." * (across > 1)
        return text + f" {parts} blocks of a cluster share each tile's depth." * (parts > 1)
