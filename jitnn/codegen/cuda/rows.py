"""Reductions along rows. A group of threads takes each row, in as few passes as it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from jitnn.codegen.cuda.indices import Local, Text, all_of
from jitnn.codegen.cuda.ranges import count_range, power_of_two, typical_length
from jitnn.codegen.cuda.scalars import apply, type_name
from jitnn.codegen.cuda.sweeps import Axis, Sweep, early_loads, may_reach
from jitnn.codegen.cuda.vectors import (
    VECTOR_BYTES,
    Run,
    accesses,
    best_run,
    is_sequential,
    widest_dividing,
)
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.index import Index, Var, ceil_div, product, unflatten
from jitnn.ir.kernel import Program, RowKernel
from jitnn.ir.scalar import Buffer, Load, Reduce, Scalar
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import Term, substitute, walk

_SMALLEST_BLOCK = 128
_MOST_MEMBERS = 1024
_MOST_RESIDENT_MEMBERS = 512
_RESIDENT_REGISTERS = 64
_THREADS_FOR_EACH_MULTIPROCESSOR = 512
_SHORTEST_PART = 8192
_LARGEST_ITEM = 8


class Schedule(NamedTuple):
    run: Run
    members: int
    """The threads that share a row."""
    rows: int
    """The rows that a block takes at once."""
    strided: bool = False
    """Whether neighbouring threads take neighbouring rows, since that is how memory runs."""
    resident: bool = False
    """Whether the row is read once and stays in registers."""
    parts: int = 1
    """The blocks that share a row. The last to finish joins their results."""


def generate_rows(
    kernel: RowKernel, name: str, target: GpuTarget, weight: Buffer | None = None
) -> Program:
    """`weight` is a buffer that no kernel writes."""
    return _RowKernelWriter(kernel, target, weight).write(name)


def _passes(kernel: RowKernel) -> list[list[Reduce]]:
    """The reductions, grouped so that each needs only those of earlier groups."""
    depths: dict[Term, int] = {}
    passes: dict[int, list[Reduce]] = {}
    for term in kernel.terms:
        depths[term] = max((depths[child] for child in term.children), default=0)
        if isinstance(term, Reduce):
            depths[term] += 1
            passes.setdefault(depths[term], []).append(term)
    return [passes[depth] for depth in sorted(passes)]


class _RowKernelWriter:
    def __init__(self, kernel: RowKernel, target: GpuTarget, weight: Buffer | None) -> None:
        self.kernel, self.weight = kernel, weight
        self.row = Local("row", product(axis.extent for axis in kernel.outer))
        self.column = Local("column", product(axis.extent for axis in kernel.inner))
        coordinates = unflatten(self.column, [axis.extent for axis in kernel.inner])
        flat = dict(zip(kernel.inner, coordinates, strict=True))
        self.passes = _passes(kernel)
        self.bodies = {x: substitute(x.body, flat) for each in self.passes for x in each}
        self.stores = substitute(kernel.stores, flat)
        self.work: list[Sequence[Term]] = [[self.bodies[x] for x in each] for each in self.passes]
        self.work.append(self.stores)
        self.reused = self._reused_values()
        self.schedule = self._choose_schedule(target)
        self.writer = Writer(kernel, target, self.schedule.members * self.schedule.rows)
        self.member = Local("member", self.schedule.members)
        self.part = Local("part", self.schedule.parts)
        self.held: dict[Term, str] = {}
        self.sweep = self._resident_sweep() if self.schedule.resident else None
        for reduction, body in self.bodies.items():
            if reduction.function in ("min", "max"):
                self.writer.keep_rounded(body)

    def _reused_values(self) -> list[list[Scalar]]:
        """For each pass, the values that it computes along the row and that a later pass needs."""
        first_pass: dict[Term, int] = {}
        reused: list[list[Scalar]] = [[] for _ in self.work]
        for number, roots in enumerate(self.work):
            for term in walk(roots, lambda x: self.column in x.free and x not in first_pass):
                if isinstance(term, Scalar) and self.column in term.free:
                    first = first_pass.setdefault(term, number)
                    if first < number and term not in reused[first]:
                        reused[first].append(term)
        return reused

    def _choose_schedule(self, target: GpuTarget) -> Schedule:
        touched = accesses(term for roots in self.work for term in roots)
        touched = [x for x in touched if self.column in x.free]
        length, rows = typical_length(self.column.extent), count_range(1, self.row.extent).typical
        filling = target.multiprocessors * _THREADS_FOR_EACH_MULTIPROCESSOR
        outer = self.kernel.outer[-1] if self.kernel.outer else None
        votes = (
            is_sequential(x, outer) - is_sequential(x, self.column)
            for x in touched
            if outer and outer in x.free
        )
        if outer and sum(votes) > 0:
            across = (
                min(WARP, power_of_two(outer.extent)) if isinstance(outer.extent, int) else WARP
            )
            members = min(
                power_of_two(length // 4), _MOST_MEMBERS // across, power_of_two(filling // rows)
            )
            across = max(across, _SMALLEST_BLOCK // members)
            schedule = Schedule(Run(self.column), members, across, strided=True)
        else:
            run = best_run(touched, self.column, widest_dividing(self.column.extent, VECTOR_BYTES))
            runs = -(-length // run.width)
            # Few rows get a thread for each run, for latency; many get fewer, to save barriers.
            wanted = max(power_of_two(filling // rows), power_of_two(-(-length // 32)), WARP)
            members = min(power_of_two(runs), wanted, _MOST_RESIDENT_MEMBERS)
            schedule = Schedule(run, members, max(_SMALLEST_BLOCK // members, 1))
            if isinstance(self.column.extent, int):
                values = max(
                    1, sum(-(-x.dtype.itemsize // 4) for each in self.reused for x in each)
                )
                registers = -(-runs // members) * run.width * min(values, max(2, values - 1))
                if registers <= _RESIDENT_REGISTERS:
                    return schedule._replace(resident=True)
        blocks = ceil_div(self.row.extent, schedule.rows)
        if isinstance(blocks, int) and len(self.passes) == 1 and not self.stores:
            parts = min(
                2 * target.multiprocessors // blocks, length * schedule.rows // _SHORTEST_PART
            )
            return schedule._replace(parts=max(parts, 1))
        return schedule

    def write(self, name: str) -> Program:
        writer, schedule = self.writer, self.schedule
        group = Local("group", ceil_div(self.row.extent, schedule.rows))
        if schedule.parts > 1:
            assert isinstance(group.extent, int)
            results = group.extent * schedule.rows * schedule.parts * len(self.bodies)
            writer.share_between_blocks(results * _LARGEST_ITEM, group.extent)
        if schedule.strided:
            member, row = writer.thread // schedule.rows, writer.thread % schedule.rows
        else:
            member, row = writer.thread % schedule.members, writer.thread // schedule.members
        row += group * schedule.rows
        writer.define(self.member, writer.index(member))
        blocks = group.extent * schedule.parts
        with writer.each_block("block", blocks, waits=False) as block, ExitStack() as scope:
            writer.define_each([group, self.part], block)
            inside = self._find_row(row)
            self._load_ahead()
            for number, reductions in enumerate(self.passes):
                self._reduce(reductions, self.reused[number])
            if schedule.parts > 1:
                scope.enter_context(self._join_parts(group, row))
            self._store(inside)
        where = "stays in registers" if schedule.resident else "is read in each pass"
        blocks_sharing = f" in each of {schedule.parts} blocks" * (schedule.parts > 1)
        description = f"{schedule.members} threads{blocks_sharing} share a row, which {where}."
        return writer.program(name, ["rows.cuh"], f"Row reductions. {description}")

    def _find_row(self, row: Index) -> str:
        """Define this thread's row, and give the condition that it exists."""
        writer, position, inside = self.writer, self.writer.index(row), ""
        if may_reach(row, self.row.extent):
            # Threads past the last row repeat it, since all must join in the exchanges.
            inside = writer.let("bool", "inside", f"{position} < {writer.index(self.row.extent)}")
            position = writer.at_most(position, self.row.extent - 1)
        writer.define(self.row, position)
        writer.define_each(self.kernel.outer, self.row)
        return inside

    def _load_ahead(self) -> None:
        """Issue together all loads that registers can hold. A weight need not wait for inputs."""
        roots = [*self.bodies.values(), *self.stores, *self.kernel.row_stores]
        loads = early_loads(roots)
        along_row = [load for load in loads if self.column in load.free]
        weights = [x for x in along_row if x.buffer is self.weight and self.writer.must_wait]
        if self.sweep:
            self.sweep.place()
            self.held.update(self.sweep.preload(weights, _RESIDENT_REGISTERS))
        self.writer.wait_for_inputs()
        # Gathered positions count too, and go first: their checks would hold up later loads.
        for_the_row = (x for x in walk(loads) if isinstance(x, Load) and self.column not in x.free)
        self.writer.keep(list(for_the_row))
        if self.sweep:
            first_pass = early_loads(self.work[0])
            budget = _RESIDENT_REGISTERS - self.sweep.registers(weights)
            waiting = [load for load in along_row if load not in self.held]
            self.held.update(self.sweep.preload(waiting, budget, first_pass))

    def _resident_sweep(self) -> Sweep:
        run, members, length = self.schedule.run, self.schedule.members, self.column.extent
        assert isinstance(length, int)
        step = Local("i", -(-length // (members * run.width)))
        axis = Axis("column", self.column, 0, length, length)
        return Sweep(self.writer, step, {axis: (step * members + self.member) * run.width}, run)

    @contextmanager
    def _along_row(self, at_once: int) -> Iterator[None]:
        writer, run, members, parts = (
            self.writer,
            self.schedule.run,
            self.schedule.members,
            self.schedule.parts,
        )
        if self.sweep:
            with self.sweep.loop(), writer.only_if(self.sweep.inside()):
                yield
            return
        start = writer.index(((self.part * members if parts > 1 else 0) + self.member) * run.width)
        writer.line(f"#pragma unroll {at_once}")
        with writer.loop(self.column, start, str(parts * members * run.width)):
            yield

    def _reduce(self, reductions: Sequence[Reduce], reused: Sequence[Scalar]) -> None:
        writer, run = self.writer, self.schedule.run
        bodies = [self.bodies[x] for x in reductions]
        writer.line("")
        writer.hoist(bodies, [self.column])
        saved = {}
        if self.sweep:
            saved = self.sweep.reserve(x for x in reused if x not in self.held)
        # A long loop keeps a result for each lane: the sums are shorter, and independent.
        lanes = Run(self.column) if self.sweep else run
        results = [writer.accumulator(x, lanes) for x in reductions]
        with self._along_row(4 if run.width > 1 else 8), writer.lanes(run, bodies, self.held):
            terms = [x for x in reused if x in saved]
            values = writer.scalars([*terms, *bodies])
            for term, value in zip(terms, values, strict=False):
                writer.line(f"{saved[term]} = {value.code};")
            for reduction, result, value in zip(
                reductions, results, values[len(terms) :], strict=True
            ):
                writer.accumulate(result, reduction, value)
        self.held.update(saved)
        for reduction, result in zip(reductions, results, strict=True):
            self._combine(reduction, result.removesuffix("[e]"))

    def _combine(self, reduction: Reduce, partial: str) -> None:
        """Make a reduction known to all of the row's threads, from the result of each."""
        writer, schedule, element = self.writer, self.schedule, type_name(reduction.dtype)
        stride = schedule.rows if schedule.strided else 1
        if schedule.members * stride > WARP:
            writer.use_shared(writer.threads * reduction.dtype.itemsize)
        joined = apply(reduction.function, reduction.dtype, Text("a"), Text("b")).code
        function = f"[]({element} a, {element} b) {{ return {joined}; }}"
        group = f"{schedule.members}, {stride}" if schedule.strided else schedule.members
        value = f"combine<{group}>({partial}, {function})"
        writer.known[reduction] = writer.let(element, f"row_{partial}", value)

    @contextmanager
    def _join_parts(self, group: Var, row: Index) -> Iterator[None]:
        """Publish this block's results. What follows runs in the last block, on those of all."""
        writer, parts = self.writer, self.schedule.parts
        writer.section("The last block to finish joins the parts, always in the same order.")
        arrays = {}
        for number, reduction in enumerate(self.bodies):
            element = type_name(reduction.dtype)
            start = writer.index((row * len(self.bodies) + number) * parts * _LARGEST_ITEM)
            arrays[reduction] = writer.in_workspace(element, "parts", start)
            place = f"{arrays[reduction]}[{writer.known[self.part]}]"
            writer.line(
                f"if ({writer.known[self.member]} == 0) {place} = {writer.known[reduction]};"
            )
        with writer.block(f"if (is_last_block(counters + {writer.known[group]}, {parts}))"):
            for reduction, array in arrays.items():
                result, part = writer.accumulator(reduction), Local("part", parts)
                with writer.loop(part, writer.known[self.member], str(self.schedule.members)):
                    writer.accumulate(result, reduction, Text(f"{array}[{writer.known[part]}]"))
                self._combine(reduction, result)
            yield

    def _store(self, inside: str) -> None:
        writer = self.writer
        if self.kernel.row_stores:
            with writer.block(f"if ({all_of([inside, f'{writer.known[self.member]} == 0'])})"):
                writer.store(self.kernel.row_stores)
        if self.stores:
            writer.line("")
            writer.hoist(self.stores, [self.column])
            with writer.only_if(inside), self._along_row(2):
                writer.store(self.stores, self.schedule.run, self.held)
