"""Flash attention on the matrix kernel's tile pieces. Scores never leave the registers."""

from __future__ import annotations

from typing import NamedTuple

from jitnn.codegen.cuda.epilogue import Epilogue, results_bytes
from jitnn.codegen.cuda.operands import (
    Operand,
    in_one_type,
    math_name,
    pipeline,
    runs_along_rows,
    stages_for,
    tile_aligned,
    tile_bytes,
)
from jitnn.codegen.cuda.ranges import assumed, power_of_two, rows_and_repeats
from jitnn.codegen.cuda.sweeps import Axis, Supplied, Sweep, early_loads
from jitnn.codegen.cuda.tiling import INSTRUCTION_BYTES, shared_budget
from jitnn.codegen.cuda.vectors import Run
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.dtypes import F32
from jitnn.ir.index import Var, ceil_div
from jitnn.ir.kernel import ACCUMULATOR, AttentionKernel, Program
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import substitute

_WARPS = 4
_STAGES = 2
_MASK_REGISTERS = 32
_EXCHANGED_BYTES = 8


class Schedule(NamedTuple):
    warp_rows: int
    warp_keys: int
    row_warps: int
    slices: int
    """The warps that share the keys of the same rows, which is how few rows fill the device."""

    @property
    def rows(self) -> int:
        return self.warp_rows * self.row_warps

    @property
    def keys(self) -> int:
        return self.warp_keys * self.slices


def _padded(head: Var) -> int:
    assert isinstance(head.extent, int)
    return -(-head.extent // 16) * 16


def _shared_bytes(kernel: AttentionKernel, schedule: Schedule) -> int:
    queries, keys, values = in_one_type(kernel.queries, kernel.keys, kernel.values)
    depth, channels, dtype = _padded(kernel.depth), _padded(kernel.channel), queries.dtype
    tiles = (
        tile_bytes(schedule.rows, depth, dtype, runs_along_rows(queries, kernel.row, kernel.depth)),
        _STAGES
        * tile_bytes(schedule.keys, depth, dtype, runs_along_rows(keys, kernel.key, kernel.depth)),
        _STAGES
        * tile_bytes(
            channels, schedule.keys, dtype, runs_along_rows(values, kernel.channel, kernel.key)
        ),
    )
    results = results_bytes(schedule.rows, channels, schedule.slices)
    return (
        max(sum(map(tile_aligned, tiles)), results)
        + schedule.rows * schedule.slices * _EXCHANGED_BYTES
    )


def _choose_schedule(kernel: AttentionKernel, target: GpuTarget) -> Schedule:
    dtype = in_one_type(kernel.queries, kernel.keys, kernel.values)[0].dtype
    rows, heads = rows_and_repeats(kernel.row.extent, kernel.batch.extent)
    head_size = max(_padded(kernel.depth), _padded(kernel.channel))

    def fills(block_rows: int, share: float) -> bool:
        blocks = heads * -(-rows // block_rows)
        return block_rows < 2 * rows and blocks >= share * target.multiprocessors

    keys = 32 if dtype == F32 or head_size > 128 else 64
    if dtype != F32 and head_size <= 64 and fills(128, 4):
        schedule = Schedule(32, keys, _WARPS, 1)
    elif fills(64, 1):
        schedule = Schedule(16, keys, _WARPS, 1)
    else:
        row_warps = 2 if fills(32, 0.6) else 1
        schedule = Schedule(16, 32, row_warps, _WARPS // row_warps)
    fewest_keys, most_keys = (
        INSTRUCTION_BYTES // dtype.itemsize,
        power_of_two(assumed(kernel.key.extent)),
    )
    while schedule.warp_keys > fewest_keys and (
        schedule.keys > most_keys or _shared_bytes(kernel, schedule) > shared_budget(target)
    ):
        schedule = schedule._replace(warp_keys=schedule.warp_keys // 2)
    while _shared_bytes(kernel, schedule) > target.shared_bytes:
        if schedule.slices > 1:
            schedule = schedule._replace(slices=schedule.slices // 2)
        else:
            schedule = schedule._replace(row_warps=schedule.row_warps // 2)
    return schedule


def generate_attention(kernel: AttentionKernel, name: str, target: GpuTarget) -> Program:
    schedule = _choose_schedule(kernel, target)
    writer = Writer(kernel, target, WARP * schedule.row_warps * schedule.slices)
    queries, keys, values = in_one_type(kernel.queries, kernel.keys, kernel.values)
    math = math_name(queries.dtype, kernel.tf32)
    row_tile = Var("row_tile", ceil_div(kernel.row.extent, schedule.rows))
    step = Var("step", ceil_div(kernel.key.extent, schedule.keys))
    stages = stages_for(step.extent, _STAGES)
    warp_row, warp_slice = writer.define_warps(
        warp_row=(schedule.row_warps, schedule.warp_rows), slice=(schedule.slices, 1)
    )
    warp_key = writer.let("int", "warp_key", f"{warp_slice} * {schedule.warp_keys}")
    with writer.each_block("block", kernel.batch.extent * row_tile.extent) as block:
        writer.define_each([kernel.batch, row_tile], block)
        rows = Axis.of(kernel.row, "row", row_tile, schedule.rows)
        key_axis = Axis.of(kernel.key, "key", step, schedule.keys)
        depth = Axis.of(kernel.depth, "k", 0, _padded(kernel.depth))
        channels = Axis.of(kernel.channel, "channel", 0, _padded(kernel.channel))
        query_tile = Operand(writer, "queries", queries, rows, depth, 1)
        operands = [
            Operand(writer, "keys", keys, key_axis, depth, stages),
            Operand(writer, "values", values, channels, key_axis, stages),
        ]
        query_tile.write_once()
        epilogue = Epilogue(writer, kernel.stores, rows, channels, schedule.slices)
        writer.line(f"WeightedSums<{math}, {schedule.warp_rows}, {channels.length}> sums;")
        with pipeline(writer, operands, step, stages, lambda: None) as stage:
            scores = _Scores(writer, kernel, schedule, rows, key_axis)
            writer.line(f"Sums<{math}, {schedule.warp_rows}, {schedule.warp_keys}> scores;")
            writer.line(
                f"scores.multiply<{depth.length}>(queries, {warp_row}, keys[{stage}], {warp_key});"
            )
            writer.line("scores.finish();")
            scores.write()
            writer.line(f"sums.add(scores.values, values[{stage}], {warp_key});")
        writer.section("The sums take the operands' place in shared memory.")
        results = epilogue.declare_results()
        exchange = f"shared_memory<float2>() + {writer.shared_bytes // _EXCHANGED_BYTES}"
        writer.use_shared(writer.shared_bytes + schedule.rows * schedule.slices * _EXCHANGED_BYTES)
        options = f"{schedule.slices}, {str(kernel.zero_nan_rows).lower()}"
        writer.line(f"sums.normalise<{options}>({exchange}, {warp_row}, {warp_slice});")
        writer.line(f"sums.put({results}, {warp_row}, {warp_slice});")
        writer.line("__syncthreads();")
        epilogue.write(results)
        writer.line("__syncthreads();")
    description = (
        f"Flash attention over tiles of {schedule.rows} queries and {schedule.keys} keys. "
        f"Each warp takes {schedule.warp_rows} x {schedule.warp_keys} scores at a time."
    )
    return writer.program(name, "attention.cuh", description)


class _Scores:
    """Turns products into scores where they lie. Creating it issues the loads of mask or bias."""

    def __init__(
        self, writer: Writer, kernel: AttentionKernel, schedule: Schedule, rows: Axis, keys: Axis
    ) -> None:
        self.writer, self.keys = writer, keys
        self.product = Supplied(ACCUMULATOR, (rows.var, keys.var))
        self.score = substitute(kernel.score, {ACCUMULATOR: self.product})
        writer.keep_rounded(self.score)
        i, thread = Var("i", schedule.warp_rows * schedule.warp_keys // WARP), writer.thread
        warp, tiles = thread // WARP, schedule.warp_keys // 8
        # The layout of an accumulator, from mma.cuh.
        row = i // (4 * tiles) * 16 + i // 2 % 2 * 8 + thread % WARP // 4
        key = i // 4 % tiles * 8 + thread % 4 * 2 + i % 2
        places = {
            rows: warp // schedule.slices * schedule.warp_rows + row,
            keys: warp % schedule.slices * schedule.warp_keys + key,
        }
        self.sweep = Sweep(writer, i, places, Run(keys.var))
        self.held = self.sweep.preload(early_loads([self.score]), _MASK_REGISTERS)

    def write(self) -> None:
        writer = self.writer
        with self.sweep.loop():
            writer.known.update({**self.held, self.product: "scores[i]"})
            writer.line(f"scores[i] = {writer.scalar(self.score)};")
            if inside := self.sweep.inside([self.keys]):
                writer.line(f"if (!({inside})) scores[i] = -INF;")
