"""Runs a plan of several stages as a host program, which is one native call on the CPU.

The program starts as a single stop. Each time that a call reaches a stop in place of a stage, that
stage's code is appended and the stop becomes a jump, so it covers the ways that calls take.
"""

from __future__ import annotations

import copy
import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from jitnn.devices.cpu import CpuStream
from jitnn.devices.cpu_routines import INSTRUCTION_WORDS
from jitnn.ir import deadline
from jitnn.ir.dtypes import I64, Array
from jitnn.ir.errors import OutOfMemoryError
from jitnn.ir.index import product
from jitnn.ir.plan import (
    Branch,
    Choice,
    Edge,
    Fork,
    Join,
    LoopStart,
    ReadSizes,
    Role,
    Stage,
    TripEnd,
    Visit,
)
from jitnn.ir.sizes import SizeValues
from jitnn.runtime.buffers import Buffer, DeviceBuffers, HostBuffers
from jitnn.runtime.contexts import address_of
from jitnn.runtime.host_program import ENDED, PAUSED, HostProgram, Variable
from jitnn.runtime.launchers import DeviceLauncher, Launcher, NativeLauncher
from jitnn.runtime.loops import LoopClock, RunningLoop
from jitnn.runtime.scheduler import Scheduler


class LinkedPlan:
    """What one call in flight owns. It serves later calls too, unless one fails."""

    def __init__(
        self,
        entry: Choice,
        scheduler: Scheduler,
        stream: CpuStream,
        loop_timeout: float | None,
        is_resident: bool,
    ) -> None:
        """`is_resident` keeps the tensors between stages in a GPU's own memory."""
        self._scheduler, self._stream = scheduler, stream
        self._program = program = HostProgram()
        self._buffers = buffers = (
            DeviceBuffers(program, scheduler.device, scheduler.stats)
            if is_resident
            else HostBuffers(program)
        )
        self._clock = LoopClock(program, loop_timeout)
        on_host = scheduler.device.shares_host_memory
        self._gate = scheduler.gate if on_host else nullcontext()
        kind = NativeLauncher if on_host else DeviceLauncher
        self._launcher: Launcher = kind(scheduler, program, buffers)
        self._register = functools.cache(lambda number: buffers.new())
        self._loops: dict[LoopStart, RunningLoop] = {}
        self._choices: dict[Choice, int] = {}
        self._kept: list[Any] = []
        """What the program has addresses of."""
        self._missing, self._position = entry, ENDED
        self._symbol_words = [program.symbol(n).position for n in range(entry.symbol_count)]
        self._allocated: Sequence[Array] = ()
        self.outputs: Sequence[Array] | None = None
        """Set by a call that reaches the plan's end."""
        self.visits: list[Visit] | None = None
        """If it is a list, a first call's stages are added to it."""
        self._go_to(entry)

    def start(self, symbols: Sequence[int], inputs: Sequence[Array]) -> None:
        """The caller keeps the inputs alive."""
        words, set_input, register = self._program.words, self._buffers.set_input, self._register
        for number, array in enumerate(inputs):
            set_input(register(number), array)
        for word, value in zip(self._symbol_words, symbols):  # noqa: B905
            words[word] = value
        self._position = 0
        self._clock.start()

    def close(self) -> None:
        self._buffers.close()

    is_speculating = False

    @property
    def symbols(self) -> list[int]:
        """At the choice that `advance` gave."""
        return self._symbols(self._missing)

    def advance(self) -> Choice | None:
        """Runs to the call's end, or to a choice that has no stage for its sizes."""
        position, handlers, address = self._position, self._program.handlers, self._program.address
        self._clock.resume()
        with self._gate:
            self._scheduler.require_open()
            while position >= 0:
                stop = self._stream.interpret(address, position, self._launcher.scratch_bytes)
                if (handler := handlers.get(stop)) is None:
                    deadline.check()
                    position = stop
                else:
                    following = handler()
                    position = stop + INSTRUCTION_WORDS if following is None else following
        if position == ENDED:
            self._position = ENDED
            return None
        self._position = stop
        self._clock.pause()
        return self._missing

    def _symbols(self, choice: Choice) -> list[int]:
        program = self._program
        return [program.value(program.symbol(n)) for n in range(choice.symbol_count)]

    def _set_symbols(self, first: int, values: Sequence[Any]) -> None:
        targets = [self._program.symbol(first + i) for i in range(len(values))]
        self._program.assign(targets, values)

    def _stub(self, assemble: Callable[[int], int | None]) -> int:
        """A stop that makes way for new code. That code goes on to another stub if it must."""

        def extend() -> int:
            following = self._stub(assemble)
            start = self._program.label()
            if (instead := assemble(following)) is not None:
                return instead
            self._program.redirect(stop, start)
            return start

        stop = self._program.stop(extend)
        return stop

    # Stages

    def _go_to(self, choice: Choice) -> None:
        def assemble(otherwise: int) -> int | None:
            if (stage := choice.pick(self._symbols(choice))) is None:
                self._missing = choice
                return PAUSED
            self._check_guards(choice, stage, otherwise)
            self._note_visit(choice, stage)
            if isinstance(stage.exit, TripEnd):
                self._assemble_batches(choice, stage.exit)
            self._assemble_stage(choice, stage)
            return None

        if choice in self._choices:
            self._program.jump(self._choices[choice])
        else:
            self._choices[choice] = self._stub(assemble)

    def _check_guards(self, choice: Choice, stage: Stage, otherwise: int) -> None:
        program, usual = self._program, self._program.on_overflow

        def exactly() -> int:
            return passed if SizeValues(self._symbols(choice)).satisfy(stage.guards) else otherwise

        program.on_overflow = exactly
        for size, relation in stage.guards:
            value = program.size(size)
            if relation == ">=":
                program.jump_if_less(value, 0, otherwise)
            elif relation == "==":
                program.jump_if_different(value, 0, otherwise)
            else:
                differs = program.jump_if_different(value, 0)
                program.jump(otherwise)
                program.land(differs)
        passed, program.on_overflow = program.label(), usual

    def _assemble_batches(self, choice: Choice, end: TripEnd) -> None:
        program = self._program
        for batch in end.batches:
            assert isinstance(batch.exit, TripEnd) and end.loop.most is not None
            left = program.size(end.loop.most - end.loop.trip + 1)
            enough = program.jump_if_less(batch.exit.trips - 1, left)
            unfit = program.jump_if_less(0, 1)
            program.land(enough)
            self._check_guards(choice, batch, unfit)
            self._assemble_stage(choice, batch)
            program.land(unfit)

    def _inputs(self, stage: Stage) -> dict[int, Buffer]:
        return {x.position: self._register(x.position) for x in stage.slots[Role.INPUT]}

    def _assemble_stage(self, choice: Choice, stage: Stage) -> None:
        program, symbols = self._program, functools.partial(self._symbols, choice)
        self._kept.append(stage)
        if stage.exit is None:
            outputs = self._assemble_results(choice, stage)
        else:
            outputs = [self._register(register) for register in stage.registers]
            for buffer, (dtype, shape) in zip(outputs, stage.outputs, strict=True):
                self._buffers.reserve(buffer, program.size(product(shape) * dtype.itemsize))
        self._launcher.assemble(stage, symbols, self._inputs(stage), outputs)
        match stage.exit:
            case None:
                program.stop(functools.partial(self._finish, outputs))
            case Branch() as branch:
                probe = self._probe(stage, outputs[0])
                self._stub(functools.partial(self._assemble_case, branch, probe))
            case Join(branch, edge):
                before, deciding = branch.place
                for register, result in enumerate(outputs, deciding.registers[-1] + 1):
                    self._buffers.swap(self._register(register), result)
                self._follow(edge, before)
            case ReadSizes() as read:
                probe = self._probe(stage, outputs[0])
                self._stub(functools.partial(self._assemble_sizes, read, probe))
            case LoopStart() as start:
                self._start_loop(start)
            case TripEnd() as end:
                self._end_trip(end, stage, outputs)

    def _assemble_results(self, choice: Choice, stage: Stage) -> list[Buffer]:
        """Each call's results are new arrays, which the caller then owns."""
        program, buffers = self._program, [self._buffers.new() for _ in stage.outputs]
        types = [(tuple(map(program.size, shape)), dtype) for dtype, shape in stage.outputs]
        value, set_output = program.value, self._buffers.set_output

        def allocate() -> None:
            try:
                self._allocated = [np.empty([*map(value, shape)], kind) for shape, kind in types]
            except (MemoryError, ValueError) as error:
                raise OutOfMemoryError(f"the outputs do not fit in host memory: {error}") from None
            for buffer, array in zip(buffers, self._allocated):  # noqa: B905
                set_output(buffer, array)

        program.stop(allocate)
        return buffers

    def _finish(self, results: Sequence[Buffer]) -> int:
        self._buffers.deliver(results, self._allocated)
        self.outputs, self._allocated = self._allocated, ()
        return ENDED

    def _note_visit(self, choice: Choice, stage: Stage) -> None:
        if self.visits is None:
            return
        symbols = self._symbols(choice)
        if all(symbols[loop.trip.number] == 1 for loop in choice.loops()):
            views = self._buffers.read_all(
                stage.slots[Role.INPUT], self._inputs(stage), SizeValues(symbols)
            )
            self.visits.append(Visit(stage, symbols, copy.deepcopy(views)))

    # Branches and sizes

    def _probe(self, stage: Stage, first_output: Buffer) -> Variable:
        """The address at which the program can read it."""
        dtype, shape = stage.outputs[0]
        size = self._program.size(product(shape) * dtype.itemsize)
        return self._buffers.on_host(first_output, size)

    def _answer(self, fork: Fork, probe: Variable) -> Array:
        choice, stage = fork.place
        dtype, shape = stage.outputs[0]
        size = SizeValues(self._symbols(choice))(product(shape)) * dtype.itemsize
        return np.frombuffer(ctypes.string_at(self._program.value(probe), size), dtype)

    def _assemble_case(self, branch: Branch, probe: Variable, otherwise: int) -> None:
        self._kept.append(case := self._answer(branch, probe))
        differs = self._program.differs(probe, address_of(case), case.nbytes)
        self._program.jump_if_different(differs, 0, otherwise)
        self._go_to(branch.successor(case.tobytes()))

    def _assemble_sizes(self, read: ReadSizes, probe: Variable, otherwise: int) -> None:
        program, choice = self._program, read.place[0]
        found = self._answer(read, probe).tolist()
        entries = program.variables(len(found))
        program.copy(program.address_of(entries[0]), probe, len(found) * I64.itemsize)
        for entry, size in zip(entries, found, strict=True):
            if size > 0:
                program.jump_if_less(entry, 1, otherwise)
            else:
                program.jump_if_different(entry, size, otherwise)
        positive = [entry for entry, size in zip(entries, found, strict=True) if size > 0]
        self._set_symbols(choice.symbol_count, positive)
        self._go_to(read.successor(tuple(None if x > 0 else x for x in found), len(positive)))

    # Loops

    def _start_loop(self, start: LoopStart) -> None:
        if start not in self._loops:
            around = [self._loops[loop] for loop in start.place[0].loops()]
            self._loops[start] = RunningLoop(start, around, self._buffers, self._clock)
        self._loops[start].assemble_start()
        self._set_symbols(start.trip.number, [1])
        self._go_to(start.first_trip)

    def _end_trip(self, end: TripEnd, stage: Stage, outputs: Sequence[Buffer]) -> None:
        program, start, loop = self._program, end.loop, self._loops[end.loop]
        first_row = end.has_condition + len(start.state)
        stacks = loop.assemble_rows(stage.outputs[first_row:], outputs[first_row:])
        ends = []
        if end.has_condition:
            goes_on = program.variable()
            program.copy(program.address_of(goes_on), self._probe(stage, outputs[0]), 1)
        for register, new in zip(start.state, outputs[end.has_condition : first_row], strict=True):
            self._buffers.swap(self._register(register), new)
        if end.has_condition:
            ends.append(program.jump_if_less(goes_on, 1))
        if start.most is not None:
            following = program.size(start.trip + end.trips)
            ends.append(program.jump_if_less(program.size(start.most), following))
        loop.assemble_time_check()
        self._follow(end.again, start.place[0])
        program.land(*ends)
        for register, stack in enumerate(stacks, start.state.stop):
            self._buffers.swap(self._register(register), stack)
        self._follow(end.done, start.place[0])

    def _follow(self, edge: Edge, outer: Choice) -> None:
        self._set_symbols(outer.symbol_count, [self._program.size(x) for x in edge.sizes])
        self._go_to(edge.target)
