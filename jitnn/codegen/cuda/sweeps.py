"""A thread's share of a row or a tile: a fixed number of runs, which can sit in registers."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitnn.codegen.cuda.indices import Local, all_of, may_reach
from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.vectors import Held, Run
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.index import Index, Size, Var, free_variables, never_negative
from jitnn.ir.scalar import Buffer, ConstantBuffer, Load, Reduce, Scalar
from jitnn.ir.terms import Term, substitute, walk


@dataclass(eq=False)
class Supplied(Scalar):
    """A value that the schedule holds for each point, such as the accumulator."""

    source: Scalar
    point: tuple[Index, ...]

    def __post_init__(self) -> None:
        self.dtype = self.source.dtype


class Axis(NamedTuple):
    """The `length` values of `var` from `start` that a tile covers. They may pass `extent`."""

    name: str
    var: Var
    start: Index
    length: int
    extent: Size

    @staticmethod
    def of(var: Var, name: str, tile: Index, length: int) -> Axis:
        return Axis(name, var, tile * length, length, var.extent)

    @property
    def room(self) -> Index:
        """How far the extent lies past the tile's end."""
        return self.extent - self.start - self.length


class Team(NamedTuple):
    """The threads that share a tile."""

    member: Index
    size: int

    @staticmethod
    def block(writer: Writer) -> Team:
        """Its threads that are at work here."""
        return Team(writer.thread % writer.working, writer.working)

    def barrier(self, writer: Writer) -> None:
        """For one warp, the whole block, or teams of whole warps that start from thread 0."""
        if self.size in (WARP, writer.threads):
            writer.line("__syncthreads();" if self.size == writer.threads else "__syncwarp();")
        else:
            writer.line(f"team_sync<{self.size}>({writer.index(writer.thread // self.size)});")


@dataclass(frozen=True)
class Sweep:
    """At step `i` a thread is at `places` within the tile, and covers one run from there."""

    writer: Writer
    step: Var
    places: dict[Axis, Index]
    run: Run
    clamps: bool = True
    """Whether places past an extent move back inside, so that anything may be evaluated there."""
    takes_part: str = ""
    """The condition on the thread, if the tile is too small for them all."""
    whole: Axis | None = None
    """An axis that this tile is known not to overhang."""

    def __post_init__(self) -> None:
        if self.steps == 1:
            self.places.update({x: substitute(y, {self.step: 0}) for x, y in self.places.items()})

    @property
    def steps(self) -> int:
        assert isinstance(self.step.extent, int)
        return self.step.extent

    @contextmanager
    def loop(self, at_once: int | None = None) -> Iterator[None]:
        writer = self.writer
        with writer.unrolled("i", self.steps, at_once) if self.steps > 1 else writer.scope():
            writer.bind(self.step, "i")
            self.place()
            yield

    def array(self, element: str, hint: str) -> str:
        """Declare a variable for each step, and give it as the loop spells it."""
        if self.steps == 1:
            return self.writer.variable(element, hint)
        return self.writer.variable(element, hint, f"[{self.steps}]") + "[i]"

    def is_fixed(self, term: Term) -> bool:
        """Whether a term can be computed here, outside the loop."""
        return term.free <= self.writer.known.keys()

    def place(self) -> None:
        """Define the variables that can be here: outside the loop, those that do not move."""
        writer = self.writer
        for axis, place in self.places.items():
            position = axis.start + place
            if axis.var in writer.known or not free_variables([position]) <= writer.known.keys():
                continue
            value = writer.index(position)
            if self.clamps and self._overhangs(axis):
                width = self.run.width if axis.var is self.run.var else 1
                value = writer.at_most(value, axis.extent - width)
            writer.define(axis.var, value, axis.name)

    def inside(self, axes: Iterable[Axis] | None = None) -> str:
        """The condition that the run is within the extents, by default of all axes."""
        index = self.writer.index
        return all_of(
            f"{index(x.start + self.places[x] if self.clamps else x.var)} < {index(x.extent)}"
            for x in (self.places if axes is None else axes)
            if self._overhangs(x)
        )

    def _overhangs(self, axis: Axis) -> bool:
        return axis != self.whole and may_reach(axis.start + self.places[axis], axis.extent)

    def whole_or_ragged(self, axis: Axis, tile: Axis | None = None) -> Iterator[Sweep]:
        """Itself, in a branch for the last `tile` of an axis and in one for those with no edge."""
        tile = tile or axis
        if not self._overhangs(axis) or never_negative(tile.length - tile.extent):
            yield self
            return
        with self.writer.block(
            f"if ({self.writer.is_inner or self.writer.conditions([tile.room])})"
        ):
            yield replace(self, whole=axis)
        with self.writer.block("else"):
            yield self

    def registers(self, terms: Iterable[Scalar]) -> int:
        """About how many a thread needs to hold `terms` for the whole sweep."""
        moving = {x.var for x, place in self.places.items() if self.step in free_variables([place])}

        def for_a_run(term: Scalar) -> int:
            if share := self.run.share(term):
                return -(-share.width * term.dtype.itemsize // 4)
            lanes = 1 if self.run.is_uniform(term) else self.run.width
            return -(-term.dtype.itemsize // 4) * lanes

        return sum(for_a_run(x) * (self.steps if moving & x.free else 1) for x in terms)

    def reserve(self, terms: Iterable[Scalar]) -> dict[Term, str]:
        """Declare registers for `terms`: at each step, or once if they can be computed here."""
        held: dict[Term, str] = {}
        for term in terms:
            is_uniform, share = self.run.is_uniform(term), self.run.share(term) or self.run
            element = type_name(term.dtype) if is_uniform else share.type(term.dtype)
            declare = self.writer.variable if self.is_fixed(term) else self.array
            name = declare(element, self.writer.hint(term))
            held[term] = name if is_uniform else self.run.element(name, share)
        return held

    def fill(self, held: Held, hoisted: Held | None = None) -> None:
        """Compute what `reserve` declared. `hoisted` holds parts of indices, by step."""

        def assign(terms: Iterable[Term]) -> None:
            for term in terms:
                assert isinstance(term, Scalar)
                run = Run(self.run.var) if self.run.is_uniform(term) else self.run
                target = held[term].partition("[e")[0]
                if isinstance(term, Load) and run.width > 1 and (share := run.share(term)):
                    self.writer.line(f"{target} = {self.writer.vector(term, share)};")
                else:
                    self.writer.evaluate(target, term, run)

        assign(term for term in held if self.is_fixed(term))
        if moving := [term for term in held if not self.is_fixed(term)]:
            with self.loop():
                self.writer.known.update(hoisted or {})
                assign(moving)

    def preload(
        self, loads: Iterable[Scalar], registers: int, urgent: Container[Scalar] = ()
    ) -> dict[Term, str]:
        """Issue together as many loads as fit in `registers`."""
        self.fill(held := self.reserve(self.fitting(loads, registers, urgent)))
        return held

    def fitting(
        self, loads: Iterable[Scalar], registers: int, urgent: Container[Scalar] = ()
    ) -> list[Scalar]:
        """The urgent, and then the cheapest."""
        chosen = []
        for load in sorted(loads, key=lambda load: (load not in urgent, self.registers([load]))):
            registers -= self.registers([load])
            if registers >= 0:
                chosen.append(load)
        return chosen


def is_constant(load: Scalar) -> bool:
    return all(isinstance(x, ConstantBuffer) for x in walk([load]) if isinstance(x, Buffer))


def early_loads(roots: Sequence[Term]) -> list[Load]:
    """The loads under `roots` that can be issued ahead of the arithmetic."""

    def is_early(term: Term) -> bool:
        late = Reduce | Supplied
        return isinstance(term, Load) and not any(isinstance(x, late) for x in walk([term]))

    terms = walk(roots, lambda term: not isinstance(term, Reduce) and not is_early(term))
    return [term for term in terms if isinstance(term, Load) and is_early(term)]


def tile_sweep(
    writer: Writer, team: Team, lines: Axis, along: Axis, chunk: int, run: Run, clamps: bool = True
) -> Sweep:
    """Neighbouring threads take neighbouring chunks of a line, each in one or more runs."""
    chunks, runs = along.length // chunk, chunk // run.width
    across = math.gcd(chunks, team.size)
    down = math.gcd(team.size // across, lines.length)
    per_line = chunks // across * runs
    step = Local("i", lines.length // down * per_line)
    line, takes_part = team.member // across, ""
    if down * across < team.size:
        line, takes_part = line % down, f"{writer.index(team.member)} < {down * across}"
    in_line = step % per_line
    first = (team.member % across + in_line // runs * across) * chunk
    places = {lines: line + step // per_line * down, along: first + in_line % runs * run.width}
    return Sweep(writer, step, places, run, clamps, takes_part)


def accumulator_sweep(writer: Writer, rows: Axis, columns: Axis, run: Run) -> Sweep:
    """Over a thread's part of a warp's sums, in the layout of mma.cuh."""
    step = Local("i", rows.length * columns.length // WARP // run.width)
    i, lane, tiles = step * run.width, writer.thread % WARP, columns.length // 8
    places: dict[Axis, Index] = {
        rows: i // (4 * tiles) * 16 + i // 2 % 2 * 8 + lane // 4,
        columns: i // 4 % tiles * 8 + lane % 4 * 2 + i % 2,
    }
    return Sweep(writer, step, places, run)
