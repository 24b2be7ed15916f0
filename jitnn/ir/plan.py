"""Plans: all that running a model takes, as data. The compiler makes them for the runtime.

A plan is a graph of stages. A stage is a list of launches that is valid while its guards hold, and
ends with what decides the next stage: a branch or its join, a size, or a loop's start or end. Each
stage is compiled for the exact types that reach it, so the graph grows as calls bring new sizes.

Tensors pass between stages in numbered registers, of which the first are the call's inputs. Sizes
pass in numbered symbols, of which the first are the inputs' dynamic sizes.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jitnn.ir.arena import ArenaPlanner
from jitnn.ir.dtypes import U8, Array, DType
from jitnn.ir.errors import DeadlineError
from jitnn.ir.faults import Fault
from jitnn.ir.graph import Origin, Table, TensorType, Value, topological
from jitnn.ir.index import Size, Symbol
from jitnn.ir.kernel import Kernel, Program
from jitnn.ir.names import Names, named_source, shared_name, short_name
from jitnn.ir.sizes import Guard, SizeValues


class Role(Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    TABLE = "table"
    TEMPORARY = "temporary"
    FAULT = "fault"
    """One int64, where kernels report what is wrong with a call's data."""


@dataclass(eq=False)
class Slot:
    """A piece of memory that the runtime provides."""

    role: Role
    dtype: DType
    count: Size
    key: Hashable = None
    """An input's register, an output's position, a weight's identity, a `Table` or a `Fault`."""
    contents: Callable[[], Array] | None = None
    """Gives a weight, to be stored in row-major order."""
    source: Value | None = None
    """The constant that a weight is made from."""
    is_state: bool = False
    """Whether kernels write this weight, for later calls to read."""
    name: str = ""
    """What the model calls a weight, or a name from the operation that computes a result."""

    def __post_init__(self) -> None:
        if self.source is not None:
            self.name = self.source.name

    @property
    def position(self) -> int:
        assert isinstance(self.key, int)
        return self.key

    @property
    def table(self) -> Table:
        assert isinstance(self.key, Table)
        return self.key

    @property
    def fault(self) -> Fault:
        assert isinstance(self.key, Fault)
        return self.key

    @property
    def bytes(self) -> Size:
        return self.count * self.dtype.itemsize

    def release_source(self) -> None:
        """Once a weight is packed, its mapped file need not be resident. Any use reads it again."""
        for value in topological([] if self.source is None else [self.source]):
            owner: Any = value.op.data
            while isinstance(owner, np.ndarray | memoryview):
                owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
            if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
                owner.madvise(mmap.MADV_DONTNEED)


class Step(NamedTuple):
    """What one launch computes."""

    name: str
    kernel: Kernel
    slots: list[Slot]
    """One for each of the kernel's buffers."""
    origins: list[Origin]
    refusals: list[str]
    apart: tuple[Step, ...] = ()
    """Launches with the same effect, if it is a fusion that tuning may undo."""
    at_barrier: bool = False
    """Whether the user has asked that it shares no launch with what reads its results."""


class LaunchNames(NamedTuple):
    own: Names
    shared: Names
    """What all the launches of its kernel have in common."""


@dataclass(frozen=True, repr=False)
class PlannedKernel:
    """One launch."""

    step: Step
    program: Program
    names: LaunchNames | None = field(default=None, kw_only=True, compare=False)
    """A `Plan` fills these in. The runtime has no use for them."""

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def source(self) -> str:
        """CUDA C++, numba's Python or LLVM IR. Launches that share a kernel have the same."""
        if self.names is None or self.program.edit_of:
            return self.program.source
        return named_source(self.program.source, self.names.shared).text

    @property
    def buffer_names(self) -> tuple[str, ...]:
        """What the generated source calls each buffer, in the order of the argument block."""
        assert self.names is not None
        return named_source(self.program.generated.source, self.names.shared).buffers

    @property
    def pseudocode(self) -> str:
        """What it computes, as a few loops in Python."""
        from jitnn.ir.printer import pseudocode

        return pseudocode(self.loops, self.names and self.names.own)

    @property
    def ops(self) -> tuple[str, ...]:
        """The kinds of the source operations that it carries out, in the model's order."""
        return tuple(origin.kind for origin in self.step.origins)

    @property
    def nodes(self) -> tuple[str, ...]:
        """The same operations, each with its name or its place in the source."""
        return tuple(map(str, self.step.origins))

    @property
    def refusals(self) -> tuple[str, ...]:
        """Why each operation that reads its results is not part of it."""
        return tuple(self.step.refusals)

    @property
    def loops(self) -> Kernel:
        return self.step.kernel

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {', '.join(self.ops)}>"


class Stage:
    """Launches that run with no decision between them."""

    def __init__(
        self, kernels: list[PlannedKernel], outputs: list[TensorType], guards: list[Guard]
    ) -> None:
        self.kernels, self.outputs, self.guards = kernels, outputs, guards
        self.exit: Exit | None = None
        """None if its outputs are the model's."""
        self.registers: Sequence[int] = ()
        """Where each output goes. One that is updated in place has its input's register."""
        self.aliases: Mapping[Symbol, Symbol] = {}
        """In the first of several stages, the symbols that all of them treat as one."""
        self.workspaces = {
            position: Slot(Role.TEMPORARY, U8, kernel.program.workspace_bytes)
            for position, kernel in enumerate(kernels)
            if kernel.program.workspace_bytes != 0
        }
        lifetimes = {slot: (position, position) for position, slot in self.workspaces.items()}
        for position, kernel in enumerate(kernels):
            for slot in kernel.step.slots:
                lifetimes[slot] = (lifetimes.get(slot, (position,))[0], position)
        self.lifetimes = lifetimes
        """The first and the last launch that uses each slot."""
        self.slots = {role: [slot for slot in lifetimes if slot.role is role] for role in Role}

    @cached_property
    def arena(self) -> ArenaPlanner:
        return ArenaPlanner([self.lifetimes[slot] for slot in self.slots[Role.TEMPORARY]])

    @cached_property
    def dynamic_bytes(self) -> list[Size]:
        return _dynamic(slot.bytes for slot in self.lifetimes)

    @cached_property
    def dynamic_blocks(self) -> list[Size]:
        return _dynamic(kernel.program.blocks for kernel in self.kernels)

    def arguments(self, launch: int) -> list[Slot | Size]:
        """What a launch's argument block holds, apart from a GPU's counters and tensor maps."""
        kernel = self.kernels[launch]
        workspace = [self.workspaces[launch]] if launch in self.workspaces else []
        return [*kernel.step.slots, *kernel.program.sizes, *workspace]


def _dynamic(sizes: Iterable[Size]) -> list[Size]:
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]


@dataclass(eq=False)
class Choice:
    """A point in a plan, with the stages that have been compiled for it. Guards pick one."""

    symbol_count: int
    answer: Any = None
    """What the compiler learns here: a branch's bytes, a pattern of sizes, or types."""
    after: tuple[Choice, Stage] | None = None
    """The stage whose exit leads here, and its own place. After a loop or a join, it is the one
    that started the loop or the branch."""
    stages: list[Stage] = field(default_factory=list)
    refusals: list[list[Guard]] = field(default_factory=list)
    """The sizes for which building ahead has failed. A call that comes here gets the error."""

    @property
    def is_after(self) -> bool:
        """Whether ways meet here: the sides of a branch, or the ends of a loop."""
        return isinstance(self.answer, Carried) and self.answer.is_after

    def pick(self, symbols: Sequence[int]) -> Stage | None:
        values = SizeValues(symbols)
        return next((stage for stage in self.stages if values.satisfy(stage.guards)), None)

    def way(self) -> list[Choice]:
        """From the plan's start to here."""
        choices = [self]
        while (after := choices[-1].after) is not None:
            choices.append(after[0])
        return choices[::-1]

    def copies(self) -> int:
        """How many ways through the plan may each need their own stage for this part."""
        forks = ((x.after[1].exit, x) for x in self.way() if x.after)
        return math.prod(fork.alternatives(x) for fork, x in forks if isinstance(fork, Fork))

    def loops(self) -> list[LoopStart]:
        """Those whose body this is in, the outermost first."""
        trips = (x for x in self.way() if isinstance(x.answer, Carried) and not x.answer.is_after)
        return [
            x.after[1].exit for x in trips if x.after and isinstance(x.after[1].exit, LoopStart)
        ]

    def reachable(self) -> Iterator[Stage]:
        """Every stage from here on. Within a loop's body, it ends with the trip."""
        pending = [self]
        while pending:
            for stage in list(pending.pop().stages):
                yield stage
                if isinstance(stage.exit, TripEnd):
                    yield from stage.exit.batches
                if isinstance(stage.exit, Fork):
                    pending += list(stage.exit.successors.values())


@dataclass(eq=False)
class Fork:
    """An exit with a successor for each answer that it has had, or that is foreseen."""

    place: tuple[Choice, Stage]
    successors: dict[Hashable, Choice] = field(default_factory=dict, init=False)

    def successor(self, answer: Hashable, new_symbols: int = 0) -> Choice:
        choice = Choice(self.place[0].symbol_count + new_symbols, answer, self.place)
        return self.successors.setdefault(answer, choice)

    def alternatives(self, successor: Choice) -> int:
        """How many successors like this one go on separately."""
        return sum(x.is_after for x in list(self.successors.values())) if successor.is_after else 1


@dataclass(eq=False)
class Branch(Fork):
    """The bytes of the stage's first output are the answer."""

    rejoins: bool = False
    """Whether its sides end with a `Join`. Otherwise each has its own copy of what follows."""

    def alternatives(self, successor: Choice) -> int:
        return super().alternatives(successor) if self.rejoins else 2


class ReadSizes(Fork):
    """The stage's first output holds int64s. Each positive one becomes the next symbol.

    The answer has None for those, and the others as they are.
    """


class Carried(NamedTuple):
    """The answer at the start of a loop's trip, or after a loop or a join."""

    types: tuple[TensorType, ...]
    """Of the state, or of a side's results. After a loop, those of its stacked rows follow."""
    is_after: bool


@dataclass(eq=False)
class LoopStart(Fork):
    """The stage's last outputs are the first state. A trip has one more symbol, its number from 1.

    The stacked rows go into the registers after the state's.
    """

    name: str
    most: Size | None
    state: range
    """Its registers."""
    is_timed: bool
    """Whether the engine's `loop_timeout` holds, as it does unless rows of a tensor bound it."""
    has_call_timeout: bool
    late: type[DeadlineError]

    @property
    def trip(self) -> Symbol:
        return Symbol(self.place[0].symbol_count)

    @property
    def first_trip(self) -> Choice:
        types = self.place[1].outputs[len(self.place[1].outputs) - len(self.state) :]
        return self.successor(Carried(tuple(types), False), 1)


class Edge(NamedTuple):
    target: Choice
    sizes: tuple[Size, ...]
    """The values of the target's symbols, beyond those from before the loop or the branch."""


class Join(NamedTuple):
    """Ends a side. The stage's outputs go into the registers after those of the branch's stage."""

    branch: Branch
    edge: Edge


@dataclass(eq=False)
class TripEnd:
    """The stage's outputs are a boolean if the loop may end early, then the state, then rows."""

    loop: LoopStart
    trips: int
    """How many the stage makes. Each of its rows has that many along its first axis."""
    has_condition: bool
    again: Edge
    done: Edge
    batches: list[Stage] = field(default_factory=list)
    """Stages that make several such trips at once, the longest first."""

    def repeats(self, choice: Choice) -> bool:
        """Whether the next trip starts at `choice` again, with only its number changed."""
        return self.again.target is choice and len(self.again.sizes) == 1


Exit = Branch | Join | ReadSizes | LoopStart | TripEnd


class Visit(NamedTuple):
    """A stage as a call first reaches it."""

    stage: Stage
    symbols: Sequence[int]
    inputs: Sequence[Array | None] = ()
    """By register, if they were asked for."""


@dataclass(frozen=True)
class Plan:
    """The way that one call takes through a model's plan. A loop shows as one trip."""

    visits: Sequence[Visit] = field(repr=False)
    input_names: Sequence[str] = field(default=(), repr=False)
    output_names: Sequence[str] = field(default=(), repr=False)
    size_names: Sequence[str] = field(default=(), repr=False)
    other_visits: Sequence[Visit] = field(default=(), repr=False)

    @cached_property
    def others(self) -> Plan:
        """The rest for these shapes: other sides of branches, and trips unlike the first."""
        return replace(self, visits=self.other_visits, other_visits=())

    @property
    def reachable_kernels(self) -> list[PlannedKernel]:
        """This call's, and then those of `others`."""
        return [*self.kernels, *self.others.kernels]

    def launches(self) -> Iterator[tuple[PlannedKernel, SizeValues]]:
        """Each with the values of its sizes."""
        kernels = iter(self._kernels)
        for stage, symbols, _ in self.visits:
            size_of = SizeValues(symbols)
            yield from ((next(kernels), size_of) for _ in stage.kernels)

    @property
    def stages(self) -> list[Stage]:
        return [visit.stage for visit in self.visits]

    @property
    def kernels(self) -> list[PlannedKernel]:
        """The launches, in order."""
        return list(self._kernels)

    def interface_name(self, slot: Slot, stage: int) -> str | None:
        """If the slot is an input or an output of the model, and not of that stage alone."""
        outputs = self.output_names if self.visits[stage].stage.exit is None else ()
        names = {Role.INPUT: self.input_names, Role.OUTPUT: outputs}.get(slot.role, ())
        return names[slot.position] if names and slot.position < len(names) else None

    @cached_property
    def _kernels(self) -> list[PlannedKernel]:
        sizes, launches = tuple(map(short_name, self.size_names)), []
        sharing: dict[str, list[tuple[str, ...]]] = {}
        for number, stage in enumerate(self.stages):
            for kernel in stage.kernels:
                buffers = tuple(self._short_name(slot, number) for slot in kernel.step.slots)
                launches.append((kernel, Names(buffers, sizes)))
                sharing.setdefault(kernel.program.generated.source, []).append(buffers)
        shared = {
            source: Names(tuple(map(shared_name, zip(*each, strict=True))), sizes)
            for source, each in sharing.items()
        }
        return [
            replace(kernel, names=LaunchNames(own, shared[kernel.program.generated.source]))
            for kernel, own in launches
        ]

    def _short_name(self, slot: Slot, stage: int) -> str:
        role = "carried" if slot.role is Role.INPUT else slot.role.value
        return short_name(self.interface_name(slot, stage) or slot.name) or role

    def __repr__(self) -> str:
        return f"<plan of {len(self.kernels)} launches>"


Prepare = Callable[[Stage, bool], None]
"""Makes a stage ready to run, before any call can reach it. It is told if that is the first."""
