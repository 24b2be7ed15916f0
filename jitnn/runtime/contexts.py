"""Execution contexts: what one call in flight owns. That is a stream, an arena and graphs.

A call is `arrange` (when its sizes are new to the context), `attach`, `enqueue` and `wait`.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jitnn.devices.base import Device, Launch, Stream
from jitnn.devices.tensor_map import TENSOR_MAP_BYTES, TensorMap
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import DeviceError
from jitnn.ir.plan import Role
from jitnn.runtime.overlap import require_apart
from jitnn.runtime.placement import COUNTER_BYTES, WORD, MapSite, Placement
from jitnn.runtime.pools import Block, Pool
from jitnn.runtime.stats import Stats
from jitnn.support.recent import Recent

_ByPosition = Sequence[int] | Mapping[int, int]
_MAX_GRAPHS = 64
_MAX_SHAPES = 512
_MAX_TENSOR_MAPS = 1024
# NumPy's C struct starts with the data pointer. Reading it is ten times as fast as `.ctypes.data`.
_DATA_POINTER = object.__basicsize__
_pointer_at = ctypes.c_ssize_t.from_address


def address_of(array: Array) -> int:
    return _pointer_at(id(array) + _DATA_POINTER).value


class Addresses(dict[int, int]):
    """By position. It stands for a stage's inputs, or outputs, in the runtime's own memory."""


class Resources(NamedTuple):
    """What an engine's contexts share."""

    device: Device
    memory: Pool
    pinned: Pool
    functions: Mapping[str, Any]
    """Loaded kernels, by source."""
    stats: Stats


class ExecutionContext(ABC):
    placement: Placement

    def __init__(self, resources: Resources, stream: Stream | None = None) -> None:
        self.resources, self.device = resources, resources.device
        self.stream = stream or self.device.stream()
        self.arranged: Placement | None = None
        self._arena: Block | None = None
        self._staging: Block | None = None
        self._graphs: Recent[Any, Any] = Recent(_MAX_GRAPHS)
        self._shapes_maps: Recent[Any, list[bytes]] = Recent(_MAX_SHAPES)
        self._arrays: tuple[Sequence[Any], Sequence[Any]] = (), ()

    @abstractmethod
    def attach(self, inputs: Sequence[Any], outputs: Sequence[Any] | None) -> Sequence[Any]:
        """Gives the outputs, which it makes if there are none."""

    @abstractmethod
    def enqueue(self) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    def detach(self) -> None:
        """Let go of the caller's arrays, so that an idle context keeps none alive."""
        self._arrays = (), ()

    def drain(self) -> None:
        """Wait for work that has been given up, so that none still runs on anyone's memory."""
        for stream in self._streams():
            with suppress(DeviceError):
                stream.synchronize()

    def _streams(self) -> list[Stream]:
        return [self.stream]

    def release(self) -> None:
        """Give back the context's memory. Its stream must be idle."""
        arena, staging = self._arena, self._staging
        self.arranged = self._arena = self._staging = None
        self._graphs.clear()
        self._shapes_maps.clear()
        for pool, block in ((self.resources.memory, arena), (self.resources.pinned, staging)):
            if block is not None:
                pool.release(block)

    def arrange(self, placement: Placement) -> None:
        self.arranged, self.placement = None, placement
        arena, staging = self._reserve()
        self._base, self._host_base, self._host = arena.address, staging.address, staging.as_bytes()
        self._host[placement.args_end : placement.counters_end] = 0
        self._host[placement.faults_start : placement.faults_end] = 0
        for slot in placement.stage.slots[Role.TABLE]:
            table, offset = slot.table.contents(placement.size_of), placement.offsets[slot]
            np.ndarray(table.shape, slot.dtype, self._host.data, offset)[...] = table
        words = self._host[: placement.args_end].view(np.int64)
        words[:] = placement.words
        words[placement.in_arena] += arena.address
        self._words = words.view(np.uint8).data.cast("q")
        self._faults = self._host[placement.faults_start : placement.faults_end].data.cast("q")
        self._prepare_launches()
        self._finish_args()
        self.resources.stats.peak_device_bytes = self.resources.memory.peak_bytes
        self.arranged = placement

    def _launches(self, overlapping: bool) -> list[Launch]:
        placement, launches = self.placement, list[Launch]()
        sites = zip(placement.stage.kernels, placement.blocks, placement.args_offsets, strict=True)
        for kernel, blocks, offset in sites:
            program, function = kernel.program, self.resources.functions[kernel.program.source]
            # The first launch follows the copy of the argument blocks, which it must not overtake.
            dependent = overlapping and program.dependent and bool(launches)
            shared, args = program.shared_bytes, self._base + offset
            launches.append(Launch(function, blocks, program.threads, shared, args, dependent))
        return launches

    def _prepare_launches(self) -> None:
        key = (self.placement.stage, self.placement.blocks)
        self._graph = self._graphs.get(key)
        if self._graph is None and self.placement.blocks:
            self._graph = self._graphs[key] = self.stream.capture(self._launches(True))

    def _reserve(self) -> tuple[Block, Block]:
        """The arena, and the host memory that stands for its front."""
        if self._arena is None or self._arena.size < self.placement.size:
            self._graphs.clear()
            outgrown, self._arena = self._arena, None
            self._arena = _regrown(self.resources.memory, outgrown, self.placement.size)
        return self._arena, self._arena if self.device.shares_host_memory else self._reserve_host()

    def _reserve_host(self) -> Block:
        if self._staging is None or self._staging.size < self.placement.staged_end:
            outgrown, self._staging = self._staging, None
            self._staging = _regrown(self.resources.pinned, outgrown, self.placement.staged_end)
        return self._staging

    def _finish_args(self) -> None:
        """What depends on the buffers' addresses."""
        self._write_tensor_maps(self.placement.map_sites)
        if self.device.checks_accesses:
            self._confine()

    def _write_tensor_maps(self, sites: Sequence[MapSite]) -> None:
        """Encoding them all takes longer than a small model runs, so a shape's maps are kept."""
        if not sites:
            return
        key = self.placement.stage, self._words.tobytes()
        if (maps := self._shapes_maps.get(key)) is None:
            maps = self._shapes_maps[key] = [self._encode_tensor_map(site) for site in sites]
        for site, encoded in zip(sites, maps, strict=True):
            self._write_tensor_map(site, encoded)

    def _encode_tensor_map(self, site: MapSite) -> bytes:
        view, size_of = site.view, self.placement.size_of
        width = view.buffer.dtype.itemsize
        start = self._words[site.word] + width * size_of(view.start)
        sizes, strides = (tuple(map(size_of, each)) for each in (view.sizes, view.strides))
        box = view.box, view.swizzle, view.steps, view.corners, view.rounds_to_tf32
        return self.device.encode_tensor_map(TensorMap(start, width, sizes, strides, *box))

    def _write_tensor_map(self, site: MapSite, encoded: bytes) -> None:
        self._host.data[site.offset : site.offset + TENSOR_MAP_BYTES] = encoded

    def _confine(self) -> None:
        placement = self.placement
        ends = [*placement.args_offsets[1:], placement.args_end]
        for kernel, start, end in zip(
            placement.stage.kernels, placement.args_offsets, ends, strict=False
        ):
            program, loops = kernel.program, kernel.loops
            spans = [
                (placement.size_of(b.size) * b.dtype.itemsize, b in loops.written)
                for b in loops.buffers
            ]
            spans += [(0, False)] * len(program.sizes)
            scratch = placement.size_of(program.workspace_bytes), COUNTER_BYTES * program.counters
            spans += [(size, True) for size in scratch if size]
            spans += [(TENSOR_MAP_BYTES, False)] * len(program.tensor_maps)
            args = list(zip(self._words[start // WORD : end // WORD], spans, strict=True))
            reads = [(self._base + start, end - start), *((at, size) for at, (size, _) in args)]
            writes = [(at, size) for at, (size, written) in args if written]
            self.stream.confine(self._base + start, reads, writes)

    def _upload(self, start: int, end: int) -> None:
        self.stream.upload(self._base + start, self._host_base + start, end - start)
        self.resources.stats.count_copy(to_device=end - start)

    def _download(self, start: int, end: int) -> None:
        if end > start:
            self.stream.download(self._host_base + start, self._base + start, end - start)
            self.resources.stats.count_copy(to_host=end - start)

    def _check_faults(self) -> None:
        if not any(self._faults):
            return
        placement, reports = self.placement, self._faults.tolist()
        self._host[placement.faults_start : placement.faults_end] = 0
        for slot, report in zip(placement.stage.slots[Role.FAULT], reports, strict=True):
            if report:
                raise slot.fault.error(report, placement.size_of)

    def _host_outputs(self) -> list[Array]:
        try:
            return [np.empty(shape, dtype) for shape, dtype in self.placement.outputs]
        except MemoryError as error:
            raise DeviceError(f"the outputs do not fit in host memory: {error}") from None


class HostContext(ExecutionContext):
    """On the CPU, kernels use the caller's arrays where they are."""

    def attach(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Sequence[Array]:
        outputs = self._host_outputs() if outputs is None else outputs
        words = self._words
        for word, position in self.placement.input_words:
            words[word] = address_of(inputs[position])
        for word, position in self.placement.output_words:
            words[word] = address_of(outputs[position])
        return outputs

    def enqueue(self) -> None:
        if self._graph is not None:
            self.stream.replay(self._graph)

    def wait(self) -> None:
        self._check_faults()


class CopyingContext(ExecutionContext):
    """Host arrays pass through pinned memory, in one copy each way."""

    _in_flight = False

    def attach(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Sequence[Array]:
        self._arrays = inputs, self._host_outputs() if outputs is None else outputs
        return self._arrays[1]

    def _staged(self, role: Role, arrays: Sequence[Array]) -> list[tuple[Array, Array]]:
        """Each array that the kernels use, and its place in pinned memory."""
        pairs = []
        for slot in self.placement.stage.slots[role]:
            array, offset = arrays[slot.position], self.placement.offsets[slot]
            pairs.append((array, np.ndarray(array.shape, array.dtype, self._host.data, offset)))
        return pairs

    def enqueue(self) -> None:
        if self._in_flight:
            self.stream.synchronize()  # The last call may still be reading the pinned memory.
        for array, staged in self._staged(Role.INPUT, self._arrays[0]):
            staged[...] = array
        if self.placement.blocks:
            self._in_flight = True
            self._enqueue_work()

    def _enqueue_work(self) -> None:
        self._upload(0, self.placement.faults_end)
        self.stream.replay(self._graph)
        self._download(self.placement.faults_start, self.placement.staged_end)

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight = False
            self.stream.synchronize()
            self._check_faults()
            for array, staged in self._staged(Role.OUTPUT, self._arrays[1]):
                array[...] = staged


class BorrowingContext(ExecutionContext):
    """Arrays that are on the GPU already stay there. Once attached, a call is one graph launch.

    Kernels report faults straight to pinned memory, which spares every call a download.
    """

    _fresh = False
    """Whether the device has the current argument blocks."""

    def _finish_args(self) -> None:
        """The tensor maps of the caller's arrays are left for `attach`."""
        placement = self.placement
        for word in placement.fault_words:
            self._words[word] += self._host_base - self._base
        theirs = {word for word, _ in (*placement.input_words, *placement.output_words)}
        self._their_maps = [site for site in placement.map_sites if site.word in theirs]
        self._encoded: Recent[tuple[int, int], bytes] = Recent(_MAX_TENSOR_MAPS)
        self._addresses: list[int] | None = None
        self._write_tensor_maps([site for site in placement.map_sites if site.word not in theirs])

    def attach(self, inputs: Sequence[Any], outputs: Sequence[Any] | None) -> Sequence[Any]:
        count = len(inputs)
        if outputs and type(outputs[0]) is Addresses:
            self._fresh, self._addresses = False, None
            self._point_args_at(inputs[0], outputs[0])
            return outputs
        if outputs is None:
            loans = self.device.exchange(inputs, self.placement.outputs, self.stream)
            outputs = [loan.array for loan in loans[count:]]
        else:
            # Buffers that the caller names must be used as they are, never copies of them.
            loans = self.device.borrow([*inputs, *outputs], self.stream)
            require_apart(loans[count:], loans[:count])
        self._arrays = loans, outputs
        addresses = [loan.address for loan in loans]
        if addresses != self._addresses:
            self._fresh = False
            self._point_args_at(addresses[:count], addresses[count:])
            self._addresses = addresses
        return outputs

    def _point_args_at(self, inputs: _ByPosition, outputs: _ByPosition) -> None:
        words = self._words
        for word, position in self.placement.input_words:
            words[word] = inputs[position]
        for word, position in self.placement.output_words:
            words[word] = outputs[position]
        for site in self._their_maps:
            key = site.offset, words[site.word]
            if (encoded := self._encoded.get(key)) is None:
                encoded = self._encoded[key] = self._encode_tensor_map(site)
            self._write_tensor_map(site, encoded)
        if self.device.checks_accesses:
            self._confine()

    def enqueue(self) -> None:
        if self._graph is not None:
            if not self._fresh:
                self._upload(0, self.placement.faults_start)
                self._fresh = True
            self.stream.replay(self._graph)

    def wait(self) -> None:
        self.stream.synchronize()
        self._check_faults()


def _regrown(pool: Pool, outgrown: Block | None, size: int) -> Block:
    if outgrown is not None:
        pool.release(outgrown)
        size = max(size, outgrown.size * 5 // 4)  # Creeping lengths must not move it each time.
    return pool.acquire(size)
