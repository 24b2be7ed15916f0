"""Runs stages on a device. Each call in flight has a lane: a stream and an arena of its own."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnn.devices.base import Device, Launch
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import InputError
from jitnn.ir.kernel import Program
from jitnn.ir.target import GpuTarget
from jitnn.passes.layout import Role
from jitnn.runtime.library import KernelLibrary
from jitnn.runtime.placement import WORD, Placement
from jitnn.runtime.plan import Stage
from jitnn.runtime.pools import Block, Pool
from jitnn.runtime.recent import Recent
from jitnn.runtime.stats import Stats
from jitnn.runtime.weights import WeightStore

_MAX_PLACEMENTS = 512
_MAX_GRAPHS = 64


class Scheduler:
    def __init__(self, device: Device, library: KernelLibrary, stats: Stats) -> None:
        self.device, self.library, self.stats = device, library, stats
        self.memory = Pool(device.allocate, device.free)
        self.pinned = Pool(device.allocate_host, device.free_host)
        self.weights = WeightStore(device, self.memory, self.pinned, stats)
        self.functions: dict[str, Any] = {}
        """Loaded kernels, by source."""
        self.counting = threading.Lock()
        self._placements: Recent[Any, Placement] = Recent(_MAX_PLACEMENTS)
        self._idle: list[Lane] = []

    def prepare(self, stage: Stage) -> None:
        """Compile the stage's kernels, meanwhile putting its weights on the device."""
        programs = {kernel.source: kernel.program for kernel in stage.kernels}
        new = [program for source, program in programs.items() if source not in self.functions]
        with self.library.compiling(new):
            self.weights.provide(stage.slots[Role.WEIGHT])
        for program in new:
            self.functions[program.source] = self._load(program)
        self.stats.peak_device_bytes = self.memory.peak_bytes

    def _load(self, program: Program) -> Any:
        shared = program.shared_bytes if isinstance(program.shared_bytes, int) else 0
        return self.device.load(self.library.binary(program), program.name, shared)

    def placement(self, stage: Stage, symbols: Sequence[int], on_device: bool) -> Placement:
        """`on_device` says that the inputs and outputs are arrays in the device's own memory."""
        key = (stage, *symbols, on_device)
        placement = self._placements.get(key)
        if placement is None:
            placement = self._placements[key] = Placement(
                stage,
                list(symbols),
                self.weights.addresses,
                copies=not (on_device or self.device.shares_host_memory),
                any_grid=isinstance(self.device.target, GpuTarget),
            )
        return placement

    def run(self, placement: Placement, inputs: Sequence[Any]) -> list[Any]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self.device, self.memory, self.pinned)
        try:
            if lane.placement is not placement:
                lane.arrange(placement, self.functions)
                self.stats.peak_device_bytes = self.memory.peak_bytes
            if self.device.shares_host_memory:
                return lane.run_in_place(inputs)
            with self.counting:
                self.stats.bytes_to_device += placement.faults_end
                self.stats.bytes_to_host += placement.staged_end - placement.faults_start
            return lane.run_copying(inputs) if placement.copies else lane.run_borrowing(inputs)
        finally:
            self._idle.append(lane)

    def close(self) -> None:
        self._idle.clear()
        self.memory.close()
        self.pinned.close()


class Lane:
    def __init__(self, device: Device, memory: Pool, pinned: Pool) -> None:
        self._device, self._memory, self._pinned = device, memory, pinned
        self.stream = device.stream()
        self.placement: Placement | None = None
        self._arena: Block | None = None
        self._staging: Block | None = None
        self._graphs: Recent[Any, Any] = Recent(_MAX_GRAPHS)

    def arrange(self, placement: Placement, functions: dict[str, Any]) -> None:
        """Lay out the arena and the records for other sizes, and find or capture their graph."""
        self.placement = None
        arena, staging = self._reserve(placement)
        self._base, self._host_base, self._host = arena.address, staging.address, staging.as_bytes()
        words = self._host[: placement.records_end].view(np.int64)
        words[:] = placement.words
        words[placement.in_arena] += arena.address
        self._words = words.data.cast("B").cast("q")
        self._host[placement.records_end : placement.counters_end] = 0
        self._faults = self._host[placement.faults_start : placement.faults_end].data.cast("q")
        self._host[placement.faults_start : placement.faults_end] = 0
        stage = placement.stage
        self._graph = self._graphs.get((stage, placement.grids))
        if self._graph is None and stage.kernels:
            launches = [
                Launch(functions[k.source], blocks, k.program.threads, shared, arena.address + at)
                for k, (blocks, shared), at in zip(
                    stage.kernels, placement.grids, placement.record_offsets, strict=True
                )
            ]
            self._graph = self._graphs[stage, placement.grids] = self.stream.capture(launches)
        if self._device.checks_accesses:
            self._confine(placement, words.tolist())
        self._current = self.placement = placement

    def _reserve(self, placement: Placement) -> tuple[Block, Block]:
        """The arena, and the host memory that stands for its front."""
        if self._arena is None or self._arena.size < placement.size:
            self._graphs.clear()
            outgrown, self._arena = self._arena, None
            self._arena = _regrown(self._memory, outgrown, placement.size)
        if self._device.shares_host_memory:
            return self._arena, self._arena
        if self._staging is None or self._staging.size < placement.staged_end:
            outgrown, self._staging = self._staging, None
            self._staging = _regrown(self._pinned, outgrown, placement.staged_end)
        return self._arena, self._staging

    def _confine(self, placement: Placement, words: list[int]) -> None:
        ends = [*placement.record_offsets[1:], placement.records_end]
        for position, kernel in enumerate(placement.stage.kernels):
            start, end = placement.record_offsets[position], ends[position]
            record = words[start // WORD : end // WORD]
            reads, writes = [(self._base + start, end - start)], []
            for buffer, address in zip(kernel.loops.buffers, record, strict=False):
                span = (address, placement.size_of(buffer.size) * buffer.dtype.itemsize)
                (writes if buffer in kernel.loops.written else reads).append(span)
            extras = [
                placement.size_of(kernel.program.workspace_bytes),
                4 * kernel.program.counters,
            ]
            extras = [size for size in extras if size]
            writes += zip(record[len(record) - len(extras) :], extras, strict=True)
            self.stream.confine(self._base + start, reads + writes, writes)

    def run_in_place(self, inputs: Sequence[Array]) -> list[Array]:
        placement, words = self._current, self._words
        outputs = [np.empty(shape, dtype) for shape, dtype in placement.outputs]
        for word, position in placement.input_words:
            words[word] = inputs[position].ctypes.data
        for word, position in placement.output_words:
            words[word] = outputs[position].ctypes.data
        if self._graph is not None:
            self.stream.replay(self._graph)
            self.stream.synchronize()
        self._check_faults()
        return outputs

    def run_copying(self, inputs: Sequence[Array]) -> list[Array]:
        placement = self._current
        slots = placement.stage.slots
        for slot in slots[Role.INPUT]:
            array = inputs[slot.position]
            self._staged(placement.offsets[slot], array)[...] = array
        self._round_trip()
        outputs = [np.empty(shape, dtype) for shape, dtype in placement.outputs]
        for slot in slots[Role.OUTPUT]:
            array = outputs[slot.position]
            array[...] = self._staged(placement.offsets[slot], array)
        return outputs

    def run_borrowing(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs and outputs stay where they are, on the GPU."""
        device: Any = self._device
        placement, words = self._current, self._words
        borrowed = {p: device.borrow(inputs[p], self.stream) for _, p in placement.input_words}
        outputs = [device.empty(shape, dtype, self.stream) for shape, dtype in placement.outputs]
        for word, position in placement.input_words:
            words[word] = borrowed[position].data.ptr
        for word, position in placement.output_words:
            words[word] = outputs[position].data.ptr
        self._round_trip()
        return outputs

    def _staged(self, offset: int, like: Array) -> Array:
        return np.ndarray(like.shape, like.dtype, self._host.data, offset)

    def _round_trip(self) -> None:
        placement, stream = self._current, self.stream
        if self._graph is None:
            return
        start = placement.faults_start
        try:
            stream.upload(self._base, self._host_base, placement.faults_end)
            stream.replay(self._graph)
            if placement.staged_end > start:
                size = placement.staged_end - start
                stream.download(self._host_base + start, self._base + start, size)
        finally:
            stream.synchronize()
        self._check_faults()

    def _check_faults(self) -> None:
        if not any(self._faults):
            return
        placement, self.placement = self._current, None  # The next call clears the faults.
        for slot, index in zip(placement.stage.slots[Role.FAULT], self._faults, strict=True):
            if index:
                key: Any = slot.key
                place, size = key[0], placement.size_of(key[1])
                raise InputError(
                    f"{place}: index {index} is out of range for an axis of size {size}"
                )


def _regrown(pool: Pool, outgrown: Block | None, size: int) -> Block:
    if outgrown is not None:
        pool.release(outgrown)
        size = max(
            size, outgrown.size * 5 // 4
        )  # Lengths that creep up must not move it each time.
    return pool.acquire(size)
