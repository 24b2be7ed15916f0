"""A small projection and its attention in one launch on sm_90a, with a cluster for each head.

The cluster computes its head's queries, keys and values for all rows. It meets at a barrier, reads
them back from L2, and shares out the tiles of attention.
"""

from __future__ import annotations

from functools import partial

from jitnn.codegen.cuda import clustered, time_model
from jitnn.codegen.cuda.attention import AttentionWriter
from jitnn.codegen.cuda.attention_schedules import Problem, Schedule
from jitnn.codegen.cuda.boxed import Cluster, may_use_tma
from jitnn.codegen.cuda.boxes import LINE_BYTES, plain_boxes
from jitnn.codegen.cuda.cards import card_of
from jitnn.codegen.cuda.choices import Choices
from jitnn.codegen.cuda.epilogue import Epilogue, results_bytes
from jitnn.codegen.cuda.families import WGMMA, Math, Part
from jitnn.codegen.cuda.indices import Local, all_of
from jitnn.codegen.cuda.matmul import has_few_rows, least_cycles, problem_of
from jitnn.codegen.cuda.ranges import count_range
from jitnn.codegen.cuda.rings import Feed, Ring, open_rings, stage_bytes
from jitnn.codegen.cuda.statistics import Statistics, bytes_for_a_row, row_statistics
from jitnn.codegen.cuda.sweeps import Axis, Team
from jitnn.codegen.cuda.tiling import half_of_shared
from jitnn.codegen.cuda.vectors import divides
from jitnn.codegen.cuda.writer import WARP, Writer, shared_aligned
from jitnn.ir.dtypes import HALVES
from jitnn.ir.index import Index, Var, ceil_div
from jitnn.ir.kernel import Program, ProjectedAttentionKernel
from jitnn.ir.sizes import fixed
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import substitute

_BLOCKS = 8
_PARTS = 3
_ACROSS = {16: 1, 32: 2, 64: 4, 128: 4}
"""By the size of a head, the blocks that take different columns of the same rows."""
_MOST_ROWS = 256
_SWIZZLE_LINES = 8
_MOST_STAGES = 8
_EARLY_REGISTERS = 48


def projected_choices(kernel: ProjectedAttentionKernel, target: GpuTarget) -> Choices:
    plans = sorted(_plans(kernel, target), key=lambda plan: plan.cycles())
    sizes = problem_of(kernel.projection, target)[:4]
    return Choices(sizes, {plan.label: partial(_write, plan) for plan in plans}, plans[0].cycles())


def gains_by_joining(kernel: ProjectedAttentionKernel, target: GpuTarget) -> bool:
    if not (plans := _plans(kernel, target)):
        return False
    attention = plans[0].attention
    apart = least_cycles(kernel.projection, target) + time_model.launch_cycles(target)
    apart += time_model.cycles(attention.work(attention.schedules()[0]), target)
    return min(plan.cycles() for plan in plans) < apart


def _plans(kernel: ProjectedAttentionKernel, target: GpuTarget) -> list[_Plan]:
    product = kernel.projection
    if "clusters" not in target.features or not may_use_tma(product, target):
        return []
    types = product.left.dtype, kernel.attention.queries.dtype
    if not HALVES.issuperset(types) or kernel.attention.depth.extent not in _ACROSS:
        return []
    most_rows = count_range(product.row.extent).most
    if most_rows is None or most_rows > _MOST_ROWS or has_few_rows(product):
        return []
    plans = [_Plan(kernel, target, groups) for groups in (1, 2)]
    return [plan for plan in plans if plan.is_possible() and kernel.counts_fit_int32()]


class _Plan:
    """Each block has so many warpgroups, which take 64 rows each, and one more warp that loads."""

    def __init__(self, kernel: ProjectedAttentionKernel, target: GpuTarget, groups: int) -> None:
        self.kernel, self.target, self.groups = kernel, target, groups
        product, size = kernel.projection, fixed(kernel.attention.depth.extent)
        self.rows, self.width = 64 * groups, size // _ACROSS[size]
        self.head = Local("head", kernel.heads)
        self.member, self.down = (
            Local("member", _ACROSS[size]),
            Local("down", _BLOCKS // _ACROSS[size]),
        )
        self.turn = Local(
            "turn", ceil_div(product.row.extent, self.rows * _BLOCKS // _ACROSS[size])
        )
        length = LINE_BYTES // product.left.dtype.itemsize
        self.step = Local("step", ceil_div(product.depth.extent, length))
        self.depth = Axis.of(product.depth, "k", self.step, length)
        self.own_rows = Axis.of(
            product.row, "row", self.turn * self.down.extent + self.down, self.rows
        )
        self.attention = Problem(kernel.attention, target)
        self.schedule = self.attention.fit(Schedule(16, 32, groups, 4))
        self.shares_weights = divides(_SWIZZLE_LINES * fixed(self.down.extent), self.width)
        """Whether blocks with different rows load their columns once for all."""
        self.feeds = self._feeds()
        statistics = self.rows * bytes_for_a_row(row_statistics(product))
        self.room = half_of_shared(target) - shared_aligned(statistics) - shared_aligned(1)
        fitting = self.room // max(stage_bytes(self.feeds), 1)
        self.stages = min(fitting, _MOST_STAGES, fixed(self.step.extent) + 1)

    @property
    def label(self) -> str:
        return f"tma {self.rows}x{_PARTS * self.width} stages={self.stages} {self.schedule.label}"

    def column(self, part: Index, within: Index) -> Index:
        """Of the product, in a block's share of its head's queries, keys or values."""
        first = self.head * self.kernel.pitch + self.member * self.width
        return first + part * self.kernel.gap + within

    def _feeds(self) -> list[Feed]:
        """The three parts of the weight follow each other in a stage, and so make one tile."""
        product, rows = self.kernel.projection, self.own_rows
        parts = [
            Axis("column", product.column, self.column(part, 0), self.width, product.column.extent)
            for part in range(_PARTS)
        ]
        share = rows._replace(length=rows.length // fixed(self.member.extent))
        left = plain_boxes(product.left, self.depth, share)
        down, apart = (self.down.extent, self.member.extent) if self.shares_weights else (1, 1)
        right = plain_boxes(
            product.right, self.depth, parts[0]._replace(length=self.width // fixed(down))
        )
        if not (left and right and product.packed):
            return []
        weights = (
            Feed(f"right{number}", right, self.depth, part, is_constant=True, apart=fixed(apart))
            for number, part in enumerate(parts)
        )
        return [Feed("left", left, self.depth, rows), *weights]

    @property
    def least_bytes(self) -> int:
        """What lies over the stages when they are not in use."""
        results = results_bytes(self.rows, _PARTS * self.width, 1)
        return max(results, self.attention.shared_bytes(self.schedule))

    def is_possible(self) -> bool:
        fits = self.stages >= 2 and self.least_bytes <= self.room
        return bool(self.feeds) and fits and self.schedule.threads == 2 * self.rows

    def cycles(self) -> float:
        target, card = self.target, card_of(self.target)
        problem, at_once = (
            problem_of(self.kernel.projection, target),
            self.rows * fixed(self.down.extent),
        )
        cluster = Cluster(
            fixed(self.down.extent) if self.shares_weights else 1, fixed(self.member.extent)
        )
        tiles = clustered.Schedule(self.rows, _PARTS * self.width, cluster, self.stages)
        first_rows = problem._replace(rows=min(problem.rows, at_once))
        turn = time_model.cycles(clustered.work(first_rows, tiles), target)
        work, blocks = self.attention.work(self.schedule), self.kernel.heads * _BLOCKS
        # The arguments are at hand, and the warps have set themselves up.
        rest = work.rest._replace(
            trips=work.rest.trips - 1, instructions=work.rest.instructions / 2
        )
        tile = time_model.cycles(work._replace(blocks=min(work.blocks, blocks), rest=rest), target)
        meeting = card.l2_latency  # Stores must reach L2 before the barrier that ends a turn.
        one_wave = (turn + meeting) * -(-problem.rows // at_once) + tile * -(-work.blocks // blocks)
        resident = 2 // self.groups * time_model.usable_multiprocessors(card, _BLOCKS)
        return one_wave * -(-blocks // resident)


def _write(plan: _Plan, name: str) -> Program:
    kernel, threads = plan.kernel, plan.schedule.threads
    writer = Writer(kernel, plan.target, threads + WARP, 2 // plan.groups)
    writer.cluster = _BLOCKS
    ring = Ring(writer, "ring", plan.stages, [plan.feeds], threads // WARP, plan.least_bytes)
    open_rings(writer, [ring], threads)
    with writer.each_block("block", kernel.heads * _BLOCKS, waits=False) as block:
        writer.define_each([plan.head, plan.down, plan.member], block)
        writer.line("#pragma unroll 1")
        with writer.loop(plan.turn):
            _project(plan, writer, ring)
            WGMMA.publish(writer)
            writer.meet()
        with writer.phase(threads):
            _attend(plan, writer, block % _BLOCKS)
        writer.line(f"if ({writer.known[block]} + gridDim.x >= {block.extent}) break;")
        WGMMA.publish(writer)
        writer.meet()
    description = (
        f"A projection and its attention, with {_BLOCKS} blocks for each head. Each multiplies "
        f"tiles of {plan.rows} x {_PARTS * plan.width} from {plan.stages} stages of TMA, and then "
        f"takes {plan.schedule.rows} queries at a time."
    )
    return writer.program(name, ["attention.cuh", WGMMA.header], description)


def _project(plan: _Plan, writer: Writer, ring: Ring) -> None:
    """Blocks whose rows lie past the end only wait, unless they load for others."""
    rows, threads, must_wait = plan.own_rows, plan.schedule.threads, writer.must_wait
    has_work = f"{writer.index(rows.start)} < {writer.index(rows.extent)}"
    member: Index = plan.member
    if plan.shares_weights:
        has_work, member = "", plan.down * plan.member.extent + plan.member
    thread = writer.known[writer.thread]
    with writer.block(f"if ({thread} >= {threads})"):
        with writer.block(f"if ({all_of([f'{thread} == {threads}', has_work])})"):
            ring.fill_each(plan.step, str(plan.step.extent), member, plan.feeds)
        Team(writer.thread % WARP, WARP).barrier(writer)
    writer.must_wait = must_wait
    with writer.block("else"):
        with writer.only_if(has_work):
            _multiply(plan, writer, ring, Team(writer.thread % threads, threads))
        writer.must_wait = must_wait and bool(has_work)
        writer.wait_for_inputs()


def _multiply(plan: _Plan, writer: Writer, ring: Ring, team: Team) -> None:
    product, rows, width = plan.kernel.projection, plan.own_rows, plan.width
    column = Var("own_column", _PARTS * width)
    stores = substitute(
        product.stores, {product.column: plan.column(column // width, column % width)}
    )
    statistics = Statistics(writer, product.changed(column=column, stores=stores), rows)
    columns = Axis.of(column, "column", 0, _PARTS * width)
    epilogue = Epilogue(writer, rows, columns, 1, statistics, team, stores)
    epilogue.start(_EARLY_REGISTERS)
    sums = WGMMA.sums(writer, "sums", Math(product.left.dtype, product.tf32), 16, columns.length)
    row = team.member // WARP * 16
    ring.accumulate(plan.step, sums, Part("left", row), Part("right0"), plan.depth.length)
    epilogue.declare_results()
    team.barrier(writer)
    sums.put(row, 0)
    team.barrier(writer)
    epilogue.write()


def _attend(plan: _Plan, writer: Writer, rank: Index) -> None:
    tiles = AttentionWriter(plan.attention, plan.schedule, writer)
    batch, heads = plan.kernel.attention.batch, plan.kernel.heads
    repeat = Local("repeat", batch.extent // heads)
    tile = Local("tile", repeat.extent * tiles.row_tile.extent)
    writer.line("#pragma unroll 1")
    with writer.loop(tile, writer.index(rank), str(_BLOCKS)):
        writer.define_each([repeat, tiles.row_tile, tiles.part], tile)
        writer.define(batch, writer.index(repeat * heads + plan.head))
        tiles.write_tile(tile)
