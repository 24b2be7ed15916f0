"""Runs stages on a device, each call in flight on a context of its own."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jitnn.devices.base import CallerOutOfMemory, Device, Stream
from jitnn.ir.arena import ALIGNMENT, aligned
from jitnn.ir.errors import JitnnError, OutOfMemoryError
from jitnn.ir.kernel import Program
from jitnn.ir.locks import TaskLock, is_free_to_wait
from jitnn.ir.plan import Role, Slot, Stage
from jitnn.ir.sizes import SizeValues, fixed
from jitnn.runtime.binding import Binding
from jitnn.runtime.budget import BudgetPlacement
from jitnn.runtime.contexts import (
    BorrowingContext,
    CopyingContext,
    ExecutionContext,
    HostContext,
    Resources,
)
from jitnn.runtime.dispatch import PRIORITY
from jitnn.runtime.gate import Gate
from jitnn.runtime.library import KernelLibrary
from jitnn.runtime.placement import Placement, footprint
from jitnn.runtime.pools import OverLimit, Pool
from jitnn.runtime.retention import Retention
from jitnn.runtime.stats import Stats
from jitnn.runtime.streaming import StreamingContext
from jitnn.runtime.weights import WeightStore
from jitnn.support.recent import Recent

_MAX_PLACEMENTS = 512
_TOP_PRIORITY = 2
"""Each level of stream has arenas of its own, so there are few."""
_MOST_PATIENCE = 64


class Scheduler:
    def __init__(
        self, device: Device, library: KernelLibrary, stats: Stats, memory_limit: int | None = None
    ) -> None:
        self.device, self.library, self.stats = device, library, stats
        limit = None if device.shares_host_memory else memory_limit
        self.memory = Pool(device.allocate, device.free, limit)
        self.pinned = Pool(device.allocate_host, device.free_host)
        self.weights = WeightStore(device, self.memory, self.pinned, stats)
        self.functions: dict[str, Any] = {}
        self._resources = Resources(device, self.memory, self.pinned, self.functions, stats)
        self._placements: Recent[Any, Placement] = Recent(_MAX_PLACEMENTS)
        self._footprints: Recent[Any, Placement] = Recent(_MAX_PLACEMENTS)
        self._idle: defaultdict[tuple[bool, int], list[ExecutionContext]] = defaultdict(list)
        """By whether they copy, and by their stream's priority."""
        self.gate = Gate()
        self._budget: int | None = None
        """Set while memory is short. Calls then take turns on the streaming context."""
        self._generation = 0
        """Counts the times that the weights have come back, each time at new addresses."""
        self._is_over_limit = False
        """Whether the user's limit made it stream, which no freed memory will change."""
        self._patience = self._calls_to_wait = 0
        """Streamed calls before the weights may come back. Each relapse doubles them."""
        self._streaming: StreamingContext | None = None
        self._weight_slots: dict[Hashable, Slot] = {}
        """Of all stages, on a device with memory of its own."""
        self._lacks_weights: weakref.WeakSet[Stage] = weakref.WeakSet()
        self._providing = TaskLock()
        self._kernel_users, self._weight_users = Retention[tuple[str, str]](), Retention[Hashable]()
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._closed = False

    @property
    def is_streaming(self) -> bool:
        return self._budget is not None

    def require_open(self) -> None:
        if self._closed:
            raise JitnnError("the engine is closed")

    def prepare(self, stage: Stage, is_first: bool) -> None:
        """Compile the stage's kernels, meanwhile putting its weights on the device."""
        programs = {kernel.program.source: kernel.program for kernel in stage.kernels}
        if self.device.runs:
            self._retain(stage, programs)
        new = [program for source, program in programs.items() if source not in self.functions]
        with self.library.compiling(new):
            if not self.device.runs:
                return
            # On a GPU, the weights of a side that no call takes could force the others to stream.
            if is_first or self.device.shares_host_memory:
                self._provide_weights(stage)
            else:
                self.weights.hold_stored(stage.slots[Role.WEIGHT])
                self._lacks_weights.add(stage)
        for program in new:
            binary, shared = self.library.binary(program), program.shared_bytes
            self.functions[program.source] = self.device.load(binary, program.name, shared)
        self.stats.peak_device_bytes = self.memory.peak_bytes

    def _provide_weights(self, stage: Stage) -> None:
        weights = stage.slots[Role.WEIGHT]
        stays_on_host = self.device.shares_host_memory and self._budget is None
        read = self.weights.read_ahead(weights if stays_on_host else ())
        try:
            with self.gate, self._providing:
                self.require_open()
                if not self.device.shares_host_memory:
                    self._weight_slots |= {slot.key: slot for slot in weights}
                if self._budget is None:
                    self.weights.provide(weights, read)
        except OutOfMemoryError as error:
            self._start_streaming(error)
        self._lacks_weights.discard(stage)

    def _retain(self, stage: Stage, programs: Mapping[str, Program]) -> None:
        """Keep what the stage uses for as long as it lives, and drop what dead ones have left."""
        kernels = [(source, self.library.key(program)) for source, program in programs.items()]
        weights = [slot.key for slot in stage.slots[Role.WEIGHT] if not slot.is_state]
        with self.gate:
            self._kernel_users.add(stage, kernels, lambda kernel: self._drop_kernel(*kernel))
            self._weight_users.add(stage, weights, self._drop_weight)

    def _drop_kernel(self, source: str, key: str) -> None:
        self.functions.pop(source, None)
        self.library.forget(key)

    def _drop_weight(self, key: Hashable) -> None:
        self._weight_slots.pop(key, None)
        self.weights.forget(key)
        if self._streaming is not None:
            self._streaming.forget(key)

    def placement(self, stage: Stage, symbols: Sequence[int], on_device: bool) -> Placement:
        """`on_device` says that the inputs and outputs are arrays in the device's own memory."""
        if stage in self._lacks_weights:
            self._provide_weights(stage)
        if self._budget is not None:
            with self.gate.alone():
                self._review_memory(stage, symbols)
        elif placement := self._placements.get((stage, *symbols, on_device, None)):
            return placement
        with self.gate:
            self.require_open()
            return self._placement(stage, symbols, on_device)

    def _placement(self, stage: Stage, symbols: Sequence[int], on_device: bool) -> Placement:
        key = (stage, *symbols, on_device, self._budget)
        placement = self._placements.get(key)
        if placement is None:
            if self._budget is None:
                copies = not (on_device or self.device.shares_host_memory)
                placement = self._resident_placement(stage, SizeValues(list(symbols)), copies)
            else:
                placement = BudgetPlacement(stage, symbols, self._budget)
            placement.generation = self._generation
            self._placements[key] = placement
        return placement

    def _up_to_date(self, placement: Placement) -> Placement:
        """Callers keep placements, which may have the addresses of weights that have moved."""
        if placement.generation == self._generation:
            return placement
        return self._placement(placement.stage, placement.size_of.symbols, not placement.copies)

    def _resident_placement(self, stage: Stage, size_of: SizeValues, copies: bool) -> Placement:
        key = (stage, copies, footprint(stage, size_of))
        similar = self._footprints.get(key)
        if similar is not None:
            return similar.resized(size_of)
        placement = Placement(stage, size_of.symbols, self.weights.addresses, copies)
        self._footprints[key] = placement
        return placement

    def bind(
        self, placement: Placement, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any
    ) -> Binding:
        with self.gate:
            self.require_open()
            if self._budget is not None:
                raise OutOfMemoryError("bind needs room on the device for the whole model")
            placement = self._up_to_date(placement)
            if stream is not None:
                stream = self.device.adopt(stream)
            elif not placement.copies:
                stream = self.device.current_stream([*inputs, *outputs])
            context = self._new_context(placement, stream)
            binding = Binding(context, self.gate, (inputs, outputs, self.weights))
            context.arrange(placement)
            context.attach(inputs, outputs)
            self._bindings.add(binding)
        return binding

    def _new_context(self, placement: Placement, stream: Stream | None = None) -> ExecutionContext:
        if self.device.shares_host_memory:
            return HostContext(self._resources, stream)
        return (CopyingContext if placement.copies else BorrowingContext)(self._resources, stream)

    def run(
        self, placement: Placement, inputs: Sequence[Any], outputs: Sequence[Any] | None = None
    ) -> Sequence[Any] | None:
        """None if the arrays are on the device but it is streaming, which takes host arrays."""
        while True:
            try:
                with self.gate:
                    if self._budget is None:
                        return self._run_resident(placement, inputs, outputs)
            except CallerOutOfMemory:
                raise
            except OutOfMemoryError as error:
                self._start_streaming(error, placement)
            stage, symbols = placement.stage, placement.size_of.symbols
            with self.gate.alone():
                self._review_memory(stage, symbols)
                if self._budget is not None:
                    if not placement.copies:
                        return None
                    return self._run_streaming(stage, symbols, inputs, outputs)

    def _run_streaming(
        self,
        stage: Stage,
        symbols: Sequence[int],
        inputs: Sequence[Any],
        outputs: Sequence[Any] | None,
    ) -> Sequence[Any]:
        assert self._streaming is not None
        placement = self._placement(stage, symbols, False)
        self._calls_to_wait -= 1
        results = self.device.while_current(_call, self._streaming, placement, inputs, outputs)
        self._review_memory(stage, symbols)
        return results

    def run_on(self, stream: Stream, placement: Placement, inputs: Sequence[Any]) -> None:
        """One call on a context of its own, for a stream that times its work."""
        with self.gate:
            self.require_open()
            if self._budget is not None:
                raise OutOfMemoryError("profile needs room on the device for the whole model")
            context = self._new_context(placement, stream)
            try:
                _call(context, self._up_to_date(placement), inputs, None)
            finally:
                context.release()

    def _run_resident(
        self, placement: Placement, inputs: Sequence[Any], outputs: Sequence[Any] | None
    ) -> Sequence[Any]:
        self.require_open()
        on_host, level = self.device.shares_host_memory, 0
        if not on_host:
            placement, level = self._up_to_date(placement), _stream_priority()
        idle = self._idle[placement.copies, level]
        try:
            context = idle.pop()
        except IndexError:
            context = self._new_context(placement, self.device.stream(level))
        try:
            if on_host:
                return _call(context, placement, inputs, outputs)
            return self.device.while_current(_call, context, placement, inputs, outputs)
        finally:
            idle.append(context)

    def _start_streaming(self, cause: OutOfMemoryError, wanted: Placement | None = None) -> None:
        """Take back all device memory, once the calls in flight have ended, to use as a budget."""
        if self.device.shares_host_memory or self._bindings:
            raise cause
        with self.gate.alone():
            if self._budget is not None:
                return
            budget = self._room()
            if wanted is not None:
                # A call that would fail in any case must not slow all the later ones.
                BudgetPlacement(wanted.stage, wanted.size_of.symbols, budget)
            self._streaming = self._streaming or StreamingContext(self._resources)
            self._streaming.bring_home(self._resident_states())
            self._drop_contexts()
            self.weights.release()
            self.memory.trim()
            self._budget, self._is_over_limit = budget, isinstance(cause, OverLimit)
            self._back_off()
        if not self._is_over_limit:
            short = f"{self.device.name} is short of memory ({cause})"
            slow = "this engine streams its weights from the host, slowly, until there is room"
            warnings.warn(f"{short}: {slow}", stacklevel=2)

    def _review_memory(self, stage: Stage, symbols: Sequence[int]) -> None:
        """Stop streaming if the weights and this call fit again, or else keep the budget true."""
        self.require_open()
        if self._budget is None:
            return
        assert self._streaming is not None
        weights = sum(aligned(fixed(slot.bytes)) for slot in self._weight_slots.values())
        context, room = self._streaming, self._room(self.device.cached_bytes())
        may_stop = self._calls_to_wait <= 0 and not self._is_over_limit and weights < room
        if may_stop and weights + _arena_bytes(stage, symbols) <= room:
            self._stop_streaming(context)
        if self._budget is not None and (room > 2 * self._budget or not context.holds_memory):
            self.device.empty_caches()
            if (budget := self._room()) > 2 * self._budget or not context.holds_memory:
                context.vacate()
                self.memory.trim()
                self._budget = budget

    def give_way(self) -> None:
        """Free the memory that streaming holds. The next call makes do with what is left then."""
        with self.gate.alone():
            if self._budget is not None and self._streaming is not None:
                self._streaming.vacate()
            self.memory.trim()

    def _stop_streaming(self, context: StreamingContext) -> None:
        context.vacate()
        self.memory.trim()
        try:
            self.weights.provide(self._weight_slots.values())
            context.hand_over(self._resident_states())
        except BaseException as error:
            self.weights.release()
            self._back_off()
            if isinstance(error, OutOfMemoryError):
                return
            raise
        self._placements.clear()
        self._footprints.clear()
        self._generation, self._budget = self._generation + 1, None
        context.free_homes()
        self.pinned.trim()

    def _room(self, cached_bytes: int = 0) -> int:
        """How much of the device's memory the engine could hold in all."""
        room = self.device.free_bytes() + cached_bytes + self.memory.held_bytes
        room -= room // 16  # Leave some for the driver.
        room = room if self.memory.limit is None else min(room, self.memory.limit)
        return room - room % ALIGNMENT

    def _back_off(self) -> None:
        self._calls_to_wait = self._patience
        self._patience = min(max(2 * self._patience, 1), _MOST_PATIENCE)

    def _resident_states(self) -> list[tuple[Slot, int]]:
        at = self.weights.addresses
        return [(x, at[key]) for key, x in self._weight_slots.items() if x.is_state and key in at]

    def _drop_contexts(self) -> None:
        for context in itertools.chain(*self._idle.values()):
            context.release()
        self._idle.clear()

    def close(self) -> None:
        if not is_free_to_wait():
            # This is a signal handler, and the call that it interrupted still needs the memory.
            self._closed = True
            return
        with self.gate.alone():
            self._closed = True
            for binding in list(self._bindings):
                binding.close()
            self._drop_contexts()
            self._streaming = None
            self.functions.clear()
            self._weight_slots.clear()
            self._placements.clear()
            self._footprints.clear()
            self.weights.close()
            self.memory.close()
            self.pinned.close()


def _arena_bytes(stage: Stage, symbols: Sequence[int]) -> int:
    return Placement(stage, symbols, defaultdict(int), copies=True).size


def _stream_priority() -> int:
    return int(min(max(PRIORITY.get(), 0), _TOP_PRIORITY))


def _call(
    context: ExecutionContext,
    placement: Placement,
    inputs: Sequence[Any],
    outputs: Sequence[Any] | None,
) -> Sequence[Any]:
    try:
        if context.arranged is not placement:
            context.arrange(placement)
        outputs = context.attach(inputs, outputs)
        context.enqueue()
        context.wait()
    except BaseException:
        context.arranged = None
        context.drain()
        raise
    finally:
        context.detach()
    return outputs
