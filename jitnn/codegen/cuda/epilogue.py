"""The stores of a matrix or attention kernel, from a block's sums in shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitnn.codegen.cuda.families import Sums
from jitnn.codegen.cuda.groups import Group
from jitnn.codegen.cuda.hidden import Hidden
from jitnn.codegen.cuda.indices import Local, all_of
from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.statistics import Statistics
from jitnn.codegen.cuda.sweeps import Axis, Supplied, Team, early_loads, is_constant, tile_sweep
from jitnn.codegen.cuda.vectors import (
    VECTOR_BYTES,
    Run,
    accesses,
    best_run,
    is_sequential,
    widest_dividing,
)
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.index import Index, Lookup, Var
from jitnn.ir.kernel import ACCUMULATOR, CHUNK, ChunkStore, MatmulKernel, Store
from jitnn.ir.scalar import Call, Load, Narrowed, Scalar
from jitnn.ir.terms import Term, substitute, walk

_WIDEST_RUN = 8
_EARLY_REGISTERS = 32
_LATE_REGISTERS = 64
_SLAB_REGISTERS = 32
_FEW_ROWS = 4
MANY_SUMS = 64
SLAB_COLUMNS = 32
_PREFETCHED_BYTES = 64
_UNROLLED_POINTS = 32
_SHORT_FUNCTIONS = {"add", "sub", "mul", "neg", "abs", "min", "max", "eq", "ne", "lt", "le"}
_LONG_FUNCTION, _TURNING = 14, 3
"""In instructions: such as `erf`, and a sum's way into the order of the stores."""


def results_bytes(rows: int, columns: int, slices: int) -> int:
    """Enough for `Results` of tiles.cuh, whichever way it runs."""
    return 4 * slices * max(rows * (columns + 8), columns * (rows + 4))


SLAB_BYTES = results_bytes(16, SLAB_COLUMNS, 1)


def sums_chunks(stores: Sequence[Store]) -> bool:
    return any(isinstance(store, ChunkStore) for store in stores)


def cost_of_a_result(kernel: MatmulKernel) -> tuple[int, int]:
    """About how many instructions and bytes of traffic the epilogue takes for each."""
    point, varying = {kernel.row, kernel.column}, set[Term]([kernel.accumulator])
    instructions = moved = 0
    for term in walk(kernel.stores):
        is_moved = isinstance(term, Load | Store) and point <= term.free
        if isinstance(term, Load | Store) and is_moved and not isinstance(term, ChunkStore):
            moved += term.buffer.dtype.itemsize
        if is_moved or not varying.isdisjoint(term.children):
            varying.add(term)
            is_long = isinstance(term, Call) and term.function not in _SHORT_FUNCTIONS
            instructions += _LONG_FUNCTION if is_long else 3 if isinstance(term, Narrowed) else 1
    return instructions + _TURNING, moved


def store_run(stores: Sequence[Store], row: Var, column: Var, widest: int = _WIDEST_RUN) -> Run:
    """Along the axis that most of the stored memory runs along, or that chunks are summed along."""
    votes = sum(is_sequential(x, row) - is_sequential(x, column) for x in stores)
    along = row if votes > 0 and not sums_chunks(stores) else column
    return best_run(accesses(stores), along, widest_dividing(along.extent, widest))


def prefetch_inputs(
    writer: Writer, team: Team, rows: Axis, columns: Axis, stores: Sequence[Store]
) -> None:
    """Bring a residual or the like into L2, for a tile too large to hold it beside its sums.

    No load passes a store, so the epilogue would otherwise wait for memory at each of its turns.
    """
    for load in early_loads(stores):
        length = _PREFETCHED_BYTES // load.dtype.itemsize
        is_plain = not load.when and not any(isinstance(x, Lookup) for x in walk([load]))
        is_tile = rows.var in load.free and is_sequential(load, columns.var)
        if is_plain and is_tile and columns.length % length == 0:
            sweep = tile_sweep(writer, team, rows, columns, length, Run(columns.var, length))
            with replace(sweep, run=Run(columns.var)).loop():
                writer.line(f"prefetch_l2({writer.address(load)});")


class Epilogue:
    """Threads take runs in the order of the stored memory, so accesses are wide and coalesced."""

    def __init__(
        self,
        writer: Writer,
        rows: Axis,
        columns: Axis,
        slices: int,
        statistics: Statistics | None = None,
        team: Team | None = None,
        stores: tuple[Store, ...] = (),
        hidden: Hidden | None = None,
    ) -> None:
        """It does the kernel's stores unless given others. Their one value may be `hidden` too."""
        self.hidden = hidden
        self.writer, self.slices, self.statistics = writer, slices, statistics
        self.team = team or Team.block(writer)
        kernel = writer.kernel
        accumulator = kernel.accumulator if isinstance(kernel, MatmulKernel) else ACCUMULATOR
        supplied = {accumulator: Supplied(accumulator, (rows.var, columns.var))}
        stores = substitute(
            stores or kernel.stores, {**supplied, **(statistics.stand_ins if statistics else {})}
        )
        # The loaders have their own places in the tile, so these are variables of their own.
        self._renamed = {x.var: Local(f"stored_{x.name}", x.var.extent) for x in (rows, columns)}
        self.rows, self.columns = (x._replace(var=self._renamed[x.var]) for x in (rows, columns))
        self.sum, self.stores = substitute((supplied[accumulator], stores), self._renamed)
        widest = VECTOR_BYTES // hidden.value.dtype.itemsize if hidden else _WIDEST_RUN
        while widest > 1 and rows.length * columns.length % (widest * self.team.size):
            widest //= 2
        run = store_run(self.stores, self.rows.var, self.columns.var, widest)
        if rows.length == 1 and run.var is self.rows.var:
            run = Run(self.columns.var)
        self.along_rows = run.var is self.rows.var
        lines, along = (self.columns, self.rows) if self.along_rows else (self.rows, self.columns)
        self.sweep = tile_sweep(writer, self.team, lines, along, run.width, run)
        self._held: dict[Term, str] = {}

    def start(self, registers: int) -> None:
        """Load constants, wait for the earlier launch, and then send for all else that fits."""
        writer, sweep = self.writer, self.sweep
        sweep.place()
        loads = sweep.fitting(early_loads(self.stores), registers)
        with writer.loading_early():
            self._held.update(sweep.preload(filter(is_constant, loads), registers))
        writer.wait_for_inputs()
        self._held.update(sweep.preload([x for x in loads if x not in self._held], registers))
        if self.statistics:
            self.statistics.compute(self.team, 0, self.statistics.rows.length)

    def load_ahead(self, sums: int) -> None:
        """Issue loads such as bias and residual early, beside so many registers of sums."""
        self.preload(_EARLY_REGISTERS if sums < MANY_SUMS else _WIDEST_RUN)

    def load_tiles_ahead(self, slab: Var, afresh: bool) -> int:
        """Declare `load_slab(slab)`, which sends for the residuals or the like of one slab.

        Gives the number of slabs that registers allow it to run ahead, or 0 if there are none.
        """
        writer, sweep, point = self.writer, self.sweep, {self.rows.var, self.columns.var}
        loads = [x for x in early_loads(self.stores) if point <= x.free and sweep.run.share(x)]
        if not 0 < sweep.registers(loads) <= _SLAB_REGISTERS:
            return 0
        for load in loads:
            share = sweep.run.share(load) or sweep.run
            shape = f"[{slab.extent}][{sweep.steps}]"
            name = writer.variable(share.type(load.dtype), writer.hint(load), shape)
            step = "i" if sweep.steps > 1 else 0
            self._held[load] = sweep.run.element(f"{name}[slab][{step}]", share)
        with writer.block("auto load_slab = [&](int slab)", "};"):
            writer.bind(slab, "slab")
            if afresh:
                writer.read_thread_again()
            sweep.fill(self._held)
        is_crowded = self.hidden or (afresh and len(loads) > 1)
        return max(_SLAB_REGISTERS // (2 if is_crowded else 1) // sweep.registers(loads), 1)

    def declare_results(self, start: Index = 0) -> None:
        """Declare `results`, at a byte of shared memory."""
        writer, shape = self.writer, (self.rows.length, self.columns.length, self.slices)
        writer.use_shared(results_bytes(*shape))
        arguments = [type_name(self.sum.dtype), *map(str, shape), *["true"] * self.along_rows]
        writer.section("The sums go through shared memory, into the order of the stores.")
        results = f"Results<{', '.join(arguments)}>::at_byte({writer.index(start)})"
        writer.line(f"const auto results = {results};")

    def write(self) -> None:
        """Do the stores, once `results` is complete."""
        writer, sweep = self.writer, self.sweep
        self.preload(_LATE_REGISTERS)
        has_arrays = not all(map(sweep.is_fixed, self._held))
        is_short = sweep.steps * sweep.run.width <= _UNROLLED_POINTS
        at_once = None if has_arrays or is_short else _UNROLLED_POINTS // 2 // sweep.run.width
        chunked = [store for store in self.stores if isinstance(store, ChunkStore)]
        plain = [store for store in self.stores if store not in chunked]
        with writer.only_if(sweep.takes_part), sweep.loop(at_once):
            totals = {x.value: writer.variable("float", "total", " = 0") for x in chunked}
            kind = sweep.run.type(plain[0].value.dtype) if self.hidden else ""
            piece = kind and writer.variable(kind, "piece", " = {}")
            with writer.only_if(sweep.inside()):
                held = {**self._held, **self._read_shared()}
                if self.hidden:
                    with writer.scope():
                        writer.evaluate(piece, plain[0].value, sweep.run, held)
                writer.store(plain, sweep.run, held, totals)
            if self.hidden:
                row, column = (x.start + sweep.places[x] for x in (self.rows, self.columns))
                self.hidden.write(writer, sweep.run, row, column, piece)
            self._store_chunks(chunked, totals)

    def _read_shared(self) -> dict[Term, str]:
        """The run's sums, and the statistics of its rows."""
        writer, sweep, run = self.writer, self.sweep, self.sweep.run
        row = sweep.places[self.rows]
        place = ", ".join(map(writer.index, (row, sweep.places[self.columns])))
        value = f"results.get<{run.width}>({place})" + "[0]" * (run.width == 1)
        held: dict[Term, str] = {self.sum: run.lane(writer.let("auto", "acc", value))}
        if self.statistics:
            row += self.rows.start - self.statistics.rows.start
            by_lane = self.along_rows and run.width > 1
            for term, cell in self.statistics.at(writer.index(row) + " + e" * by_lane).items():
                name = cell if by_lane else writer.let("auto", "of_row", cell)
                held[substitute(term, self._renamed)] = name
        return held

    def _store_chunks(self, stores: Sequence[ChunkStore], totals: Mapping[Scalar, str]) -> None:
        """A chunk's columns lie in neighbouring threads of one warp."""
        writer, threads = self.writer, CHUNK // self.sweep.run.width
        group = Group(writer, self.team.member % threads, threads)
        for value, total in totals.items():
            writer.line(f"{total} = {group.combine('add', value.dtype, total)};")
        is_first = all_of([self.sweep.inside(), f"{writer.index(group.member)} == 0"])
        with writer.only_if(is_first if stores else ""):
            for store in stores:
                writer.line(f"{writer.element(store)} = {totals[store.value]};")

    def preload(self, registers: int) -> None:
        """Issue as many more of its loads as fit so many registers."""
        self.sweep.place()
        loads = [x for x in early_loads(self.stores) if x not in self._held]
        self._held.update(self.sweep.preload(loads, registers))


class Slabs(NamedTuple):
    """A warp's sums, 16 rows by `SLAB_COLUMNS` at a time."""

    slab: Var
    slab_count: int
    rows: Axis
    columns: Axis
    run: Index
    """Which of the warp's runs of 16 rows."""
    column: Index
    """The first, among the warp's."""


def slabs_of(sums: Sums, rows: Axis, columns: Axis) -> Slabs:
    """From the warp's first row and column. They go down first, so a bias is soon done with."""
    runs = sums.rows // 16
    slab = Local("slab", count := runs * sums.columns // SLAB_COLUMNS)
    run, column = slab % runs, slab // runs * SLAB_COLUMNS
    rows = rows._replace(start=rows.start + run * sums.rows_apart, length=16)
    columns = columns._replace(start=columns.start + column, length=SLAB_COLUMNS)
    return Slabs(slab, count, rows, columns, run, column)


def store_by_slabs(
    sums: Sums,
    rows: Axis,
    columns: Axis,
    memory: Index,
    statistics: Statistics | None = None,
    stores: tuple[Store, ...] = (),
    hidden: Hidden | None = None,
) -> None:
    """A warp's own epilogue, from its first row and column, in `SLAB_BYTES` at `memory`."""
    writer, lanes = sums.writer, Team(sums.writer.thread % WARP, WARP)
    slab, count, rows, columns, run, column = slabs_of(sums, rows, columns)
    epilogue = Epilogue(writer, rows, columns, 1, statistics, lanes, stores, hidden)
    epilogue.declare_results(memory)
    # The addresses of all a thread's rows would be kept for the next columns, and spilled.
    has_many_rows = sums.rows // 16 * epilogue.sweep.steps > _FEW_ROWS
    if ahead := min(epilogue.load_tiles_ahead(slab, has_many_rows), count):
        with writer.unrolled("slab", ahead):
            writer.line("load_slab(slab);")
    with writer.unrolled("slab", count):
        writer.bind(slab, "slab")
        if has_many_rows:
            writer.read_thread_again()
        epilogue.load_ahead(sums=0)
        sums.put_slab(run, column)
        lanes.barrier(writer)
        epilogue.write()
        lanes.barrier(writer)
        if 0 < ahead < count:
            writer.line(f"if (slab + {ahead} < {count}) load_slab(slab + {ahead});")
