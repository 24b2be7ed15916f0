"""Reductions along rows. A group of threads takes each row, in as few passes as it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jitnn.codegen.cuda.codes import steps_and_scale
from jitnn.codegen.cuda.groups import Group, in_passes
from jitnn.codegen.cuda.indices import Local, Text, all_of
from jitnn.codegen.cuda.peeling import Peeling
from jitnn.codegen.cuda.ranges import count_range
from jitnn.codegen.cuda.row_schedules import RESIDENT_REGISTERS, Rows, choose_row_schedule
from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.sweeps import early_loads, is_constant
from jitnn.codegen.cuda.vectors import Held, Run, accesses, divides
from jitnn.codegen.cuda.writer import Writer
from jitnn.ir.index import Index, Var, ceil_div, product, unflatten
from jitnn.ir.kernel import GuardedStore, Program, RowKernel, Store
from jitnn.ir.scalar import Call, Conditions, Load, Reduce, Scalar
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import Term, substitute, walk

_LARGEST_ITEM = 8
_THREADS_OF_A_PRODUCT = 384
"""On a multiprocessor, at least."""


def generate_rows(
    kernel: RowKernel, name: str, target: GpuTarget, reads_weights: bool = False
) -> Program:
    """Reductions over other axes come first."""
    return _RowKernelWriter(kernel, target, reads_weights).write(name)


def blocks_for_a_row(kernel: RowKernel, target: GpuTarget) -> int:
    """Those that could share a row, if each pass had a launch of its own."""
    rows = _RowKernelWriter(kernel, target).describe()
    return choose_row_schedule(rows._replace(may_share=True), target).parts


def typical_blocks(kernel: RowKernel, target: GpuTarget) -> int:
    """Of a few-row product."""
    rows = _RowKernelWriter(kernel, target, reads_weights=True)
    return -(-count_range(1, rows.row.extent).typical // rows.schedule.rows)


class _RowKernelWriter:
    def __init__(self, kernel: RowKernel, target: GpuTarget, reads_weights: bool = False) -> None:
        self.kernel, self.reads_weights = kernel, reads_weights
        self.row = Local("row", product(axis.extent for axis in kernel.outer))
        self.column: Var = Local("column", product(axis.extent for axis in kernel.inner))
        coordinates = unflatten(self.column, [axis.extent for axis in kernel.inner])
        flat = dict(zip(kernel.inner, coordinates, strict=True))
        passes = in_passes([*kernel.row_stores, *kernel.stores])
        self.others = [x for each in passes for x in each if set(x.axes) != flat.keys()]
        self.passes = [own for each in passes if (own := [x for x in each if x not in self.others])]
        self.bodies = {x: substitute(x.body, flat) for each in self.passes for x in each}
        self.stores = substitute(kernel.stores, flat)
        self.edge_bodies, self.edge_stores, self.has_edge = self.bodies, self.stores, ""
        self.peeling: Peeling | None = None
        self._schedule(target)
        if not self.schedule.strided and (
            peeling := Peeling.of(self.describe().touched, self.column)
        ):
            self.peeling, self.column = peeling, peeling.run.var
            self.bodies = {x: substitute(y, peeling.into_body) for x, y in self.bodies.items()}
            self.stores = substitute(self.stores, peeling.into_body)
            self._schedule(target)
        schedule = self.schedule
        threads = schedule.members * schedule.rows
        # Left alone, ptxas converts all weights ahead, and has registers for too few warps.
        resident = -(-_THREADS_OF_A_PRODUCT // threads) if reads_weights else 1
        self.writer = Writer(kernel, target, threads, resident)
        self.member, self.part = Local("member", schedule.members), Local("part", schedule.parts)
        stride = schedule.rows if schedule.strided else 1
        self.group = Group(self.writer, self.member, schedule.members, stride)
        length = schedule.steps * schedule.members * schedule.run.width
        self.chunk = Local("chunk", ceil_div(self.column.extent, length))
        self.extent = self.peeling.length if self.peeling else self.column.extent
        self.chunks = ceil_div(self.extent, length)
        self.sweep = self.group.sweep(
            schedule.run, schedule.steps, 0 if schedule.resident else self.chunk, self.extent
        )
        self.held: dict[Term, str] = {}
        for reduction, body in (*self.bodies.items(), *self.edge_bodies.items()):
            if reduction.function in ("min", "max"):
                self.writer.keep_rounded(body)

    def _schedule(self, target: GpuTarget) -> None:
        self.work: list[Sequence[Term]] = [[self.bodies[x] for x in each] for each in self.passes]
        self.work.append(self.stores)
        self.reused = self._reused_values()
        self.schedule = choose_row_schedule(self.describe(), target)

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

    def describe(self) -> Rows:
        touched = accesses(term for roots in self.work for term in roots)
        words = sum(-(-x.dtype.itemsize // 4) for each in self.reused for x in each)
        return Rows(
            number=self.row.extent,
            column=self.column,
            last_outer=self.kernel.outer[-1] if self.kernel.outer else None,
            touched=[x for x in touched if self.column in x.free],
            kept=max(words, 1),
            may_share=len(self.passes) == 1 and not self.stores,
            peeled=self.peeling and self.peeling.run,
            reads_weights=self.reads_weights,
        )

    def write(self, name: str) -> Program:
        writer, schedule = self.writer, self.schedule
        group = Local("group", ceil_div(self.row.extent, schedule.rows))
        if schedule.parts > 1:
            most_rows = count_range(1, self.row.extent).most
            assert most_rows is not None
            results = group.extent * schedule.rows * schedule.parts * len(self.bodies)
            writer.share_between_blocks(results * _LARGEST_ITEM, -(-most_rows // schedule.rows))
        if schedule.strided:
            member, row = writer.thread // schedule.rows, writer.thread % schedule.rows
        else:
            member, row = writer.thread % schedule.members, writer.thread // schedule.members
        row += group * schedule.rows
        writer.define(self.member, writer.index(member))
        blocks = group.extent * schedule.parts
        with writer.each_block("block", blocks, waits=False) as block, ExitStack() as scope:
            writer.define_each([group, self.part], block)
            inside = writer.define_clamped(self.row, row)
            writer.define_each(self.kernel.outer, self.row)
            if self.peeling:
                self.has_edge = self.peeling.define(writer, writer.known[self.member])
            self._load_ahead()
            self._reduce_others()
            for number, reductions in enumerate(self.passes):
                self._reduce(reductions, self.reused[number] if schedule.resident else [])
            if schedule.parts > 1:
                scope.enter_context(self._join_parts(group, row))
            self._store(inside)
        where = "stays in registers" if schedule.resident else "is read in each pass"
        blocks_sharing = f" in each of {schedule.parts} blocks" * (schedule.parts > 1)
        description = f"{schedule.members} threads{blocks_sharing} share a row, which {where}."
        return writer.program(name, ["rows.cuh"], f"Row reductions. {description}")

    def _reduce_others(self) -> None:
        """What is the same for all of a block's rows, such as a norm's sums, it computes once."""
        writer, outer, count = self.writer, self.kernel.outer, self.schedule.rows
        spans = (product(x.extent for x in outer[place + 1 :]) for place in range(len(outer)))
        shared = {x for x, span in zip(outer, spans, strict=True) if divides(count, span)}
        is_shared = count > 1 and all(x.free <= shared for x in self.others)
        group = Group(writer, writer.thread, writer.threads) if is_shared else self.group
        group.reduce_short(self.others)

    def _load_ahead(self) -> None:
        """Issue together all loads that registers can hold. A weight need not wait for inputs."""
        loads = early_loads([*self.bodies.values(), *self.stores, *self.kernel.row_stores])
        resident = [x for x in loads if self.column in x.free and self.schedule.resident]
        weights = [x for x in resident if is_constant(x) and self.writer.must_wait]
        self.sweep.place()
        # Gathered positions count too, and go first: their checks would hold up later loads.
        for_the_row = [x for x in walk(loads) if isinstance(x, Load) and self.column not in x.free]
        with self.writer.loading_early():
            self.held.update(self.sweep.preload(weights, RESIDENT_REGISTERS))
            self.writer.keep([x for x in for_the_row if is_constant(x)])
        self.writer.wait_for_inputs()
        self.writer.keep(for_the_row)
        if self.peeling:
            edges = early_loads([*self.edge_bodies.values(), *self.edge_stores])
            self.writer.keep(edges)
        waiting = [load for load in resident if load not in self.held]
        budget = RESIDENT_REGISTERS - self.sweep.registers(weights)
        self.held.update(self.sweep.preload(waiting, budget, urgent=early_loads(self.work[0])))

    @contextmanager
    def _along_row(self, roots: Sequence[Term]) -> Iterator[Held]:
        """The loops over this thread's runs. They give what is held in registers there."""
        writer, held = self.writer, self.held
        with ExitStack() as loops:
            if not self.schedule.resident:
                writer.line("#pragma unroll 1")
                first, step = writer.known[self.part], str(self.schedule.parts)
                loops.enter_context(writer.loop(self.chunk, first, step, writer.index(self.chunks)))
                loads = [load for load in early_loads(roots) if self.column in load.free]
                held = self.sweep.preload(loads, RESIDENT_REGISTERS)
            with self.sweep.loop(), writer.only_if(self.sweep.inside()):
                yield held

    def _reduce(self, reductions: Sequence[Reduce], reused: Sequence[Scalar]) -> None:
        writer, run = self.writer, self.schedule.run
        bodies = [self.bodies[x] for x in reductions]
        writer.line("")
        writer.hoist(bodies, [self.column])
        terms = [term for term in reused if term not in self.held]
        saved = self.sweep.reserve(terms)
        # A long loop keeps a result for each lane: the sums are shorter, and independent.
        lanes = Run(self.column) if self.schedule.resident else run
        results = [writer.accumulator(x, lanes) for x in reductions]
        scaled = [] if terms else [x for x in map(self._scaled_codes, reductions) if x]
        with self._along_row(bodies) as held:
            if len(scaled) == len(reductions):
                self._add_scaled(scaled, [x.replace("[e]", "[0]") for x in results], held)
            else:
                with writer.lanes(run, bodies, held):
                    values = iter(writer.scalars([*terms, *bodies]))
                    for term in terms:
                        writer.line(f"{saved[term]} = {next(values).code};")
                    for reduction, result in zip(reductions, results, strict=True):
                        writer.accumulate(result, reduction, next(values))
        self.held.update(saved)
        if self.peeling:
            is_first = f"{writer.known[self.part]} == 0" * (self.schedule.parts > 1)
            with writer.only_if(all_of([self.has_edge, is_first])):
                at_edge = writer.scalars([self.edge_bodies[x] for x in reductions])
                for reduction, result, value in zip(reductions, results, at_edge, strict=True):
                    writer.accumulate(result.replace("[e]", "[0]"), reduction, value)
        partials = (result.removesuffix("[e]") for result in results)
        self.group.finish(dict(zip(reductions, partials, strict=True)))

    def _scaled_codes(self, reduction: Reduce) -> tuple[Scalar, Scalar] | None:
        """The factors of a sum over coded weights, if one scale serves each run."""
        body, run = self.bodies[reduction], self.schedule.run
        is_sum = reduction.function == "add" and isinstance(body, Call)
        factors = steps_and_scale(body, self.column) if is_sum else None
        return factors if factors and run.width > 1 and run.is_uniform(factors[1]) else None

    def _add_scaled(
        self, factors: Sequence[tuple[Scalar, Scalar]], results: Sequence[str], held: Held
    ) -> None:
        writer, (steps, scales) = self.writer, zip(*factors, strict=True)
        sums = [writer.variable("float", "unscaled", " = 0") for _ in steps]
        with writer.lanes(self.schedule.run, steps, held):
            for unscaled, value in zip(sums, writer.scalars(steps), strict=True):
                writer.line(f"{unscaled} += {value.code};")
        for result, unscaled, scale in zip(results, sums, scales, strict=True):
            writer.line(f"{result} += {unscaled} * {held.get(scale) or writer.scalar(scale)};")

    @contextmanager
    def _join_parts(self, group: Var, row: Index) -> Iterator[None]:
        """Publish this block's results. What follows runs in the last block, on those of all."""
        writer, parts, known = self.writer, self.schedule.parts, self.writer.known
        writer.section("The last block to finish joins the parts, always in the same order.")
        member, arrays = known[self.member], {}
        for number, reduction in enumerate(self.bodies):
            start = writer.index((row * len(self.bodies) + number) * parts * _LARGEST_ITEM)
            arrays[reduction] = array = writer.in_workspace(
                type_name(reduction.dtype), "parts", start
            )
            writer.line(f"if ({member} == 0) {array}[{known[self.part]}] = {known[reduction]};")
        with writer.block(f"if (is_last_block(counters + {known[group]}, {parts}))"):
            results = {reduction: writer.accumulator(reduction) for reduction in arrays}
            with writer.loop(self.part, member, str(self.schedule.members)):
                for reduction, array in arrays.items():
                    part = Text(f"{array}[{writer.known[self.part]}]")
                    writer.accumulate(results[reduction], reduction, part)
            self.group.finish(results)
            yield

    def _store(self, inside: str) -> None:
        writer = self.writer
        if self.kernel.row_stores:
            with writer.block(f"if ({all_of([inside, f'{writer.known[self.member]} == 0'])})"):
                by_guard: dict[Conditions, list[Store]] = {}
                for store in self.kernel.row_stores:
                    when = store.when if isinstance(store, GuardedStore) else ()
                    by_guard.setdefault(when, []).append(store)
                if len(by_guard) > 1:
                    writer.keep([store.value for store in by_guard[()]])
                for when, stores in by_guard.items():
                    with writer.only_if(writer.conditions(when)):
                        writer.store(stores)
        if self.stores:
            writer.line("")
            writer.hoist(self.stores, [self.column])
            with writer.only_if(inside), self._along_row(self.stores) as held:
                writer.store(self.stores, self.schedule.run, held)
            if self.peeling:
                with writer.only_if(all_of([inside, self.has_edge])):
                    writer.store(self.edge_stores)
