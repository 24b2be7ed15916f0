"""The emulator as a device: its memory, its kernels and its streams.

Queued work runs as late as it may: only when its own stream is synchronised, or a stream that
waits for one of its events. A missing dependency therefore gives a wrong result every time.
"""

from __future__ import annotations

import itertools
import os
import struct
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from jitnn.devices.base import Device, Launch, Stream
from jitnn.devices.emulator.assembler import Program, assemble
from jitnn.devices.emulator.compilers import PtxCompiler
from jitnn.devices.emulator.memory import AddressSpace, Span
from jitnn.devices.emulator.native import Cached, Interpreter, NativeLaunch, check_host
from jitnn.devices.emulator.ptx import Module
from jitnn.devices.tensor_map import TENSOR_MAP_BYTES, TensorMap
from jitnn.ir.errors import DeviceError
from jitnn.ir.locks import Lock
from jitnn.ir.target import GpuTarget
from jitnn.support.text import quoted_line

_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_THREADS = 1024
_MAX_BLOCKS = 2**31 - 1
_MAX_CLUSTER, _MAX_THREADS_IN_A_CLUSTER = 8, 3072

# The interpreter exists once in a process, and runs one launch at a time, on all cores.
_running = Lock()
_interpreter: Interpreter | None = None
_serials = itertools.count(1)


@dataclass(frozen=True)
class _Kernel:
    name: str
    program: Program
    max_shared_bytes: int

    @property
    def max_threads(self) -> int:
        directives = self.program.directives
        return min(directives.get("maxntid", directives.get("reqntid", _MAX_THREADS)), _MAX_THREADS)

    @property
    def cluster(self) -> int:
        return self.program.directives.get("reqnctapercluster", 1)


@dataclass
class _Event:
    stream: EmulatorStream
    happened: bool = False
    fault: DeviceError | None = None


class EmulatorDevice(Device):
    name = "emulator"
    shares_host_memory = False
    checks_accesses = True
    target: GpuTarget

    def __init__(
        self,
        target: GpuTarget,
        cached: Cached = lambda _key, build: build(),
        memory_bytes: int | None = None,
    ) -> None:
        """`memory_bytes` is the device's capacity; by default half of the host's."""
        check_host()
        self.target = target
        self.description = f"{target.arch} emulated on the CPU"
        self.compiler = PtxCompiler(target)
        self._cached = cached
        half_of_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        self._memory = AddressSpace("device", memory_bytes or half_of_host)
        self._host_memory = AddressSpace("pinned host", half_of_host)

    def load(self, binary: bytes, name: str, shared_bytes: int) -> _Kernel:
        """`binary` is PTX, from any compiler."""
        module = Module(binary.decode())
        if name not in module.kernels:
            raise DeviceError(f"the binary has no kernel named {name}")
        program = assemble(module, name, self._load_interpreter().decode)
        static = program.static_shared_bytes
        if static + shared_bytes > self.target.shared_bytes:
            raise DeviceError(
                f"kernel {name} needs {static + shared_bytes} bytes of shared memory, "
                f"but {self.target.arch} has {self.target.shared_bytes}"
            )
        return _Kernel(name, program, max(shared_bytes, _DEFAULT_SHARED_BYTES - static))

    def allocate(self, size: int) -> int:
        return self._memory.allocate(size)

    def free(self, address: int) -> None:
        self._memory.free(address)

    def allocate_host(self, size: int) -> int:
        return self._host_memory.allocate(size)

    def free_host(self, address: int) -> None:
        self._host_memory.free(address)

    def free_bytes(self) -> int:
        return self._memory.free_bytes

    def stream(self, priority: int = 0) -> EmulatorStream:
        return EmulatorStream(self)

    def encode_tensor_map(self, tensor_map: TensorMap) -> bytes:
        def five(*values: int) -> tuple[int, ...]:
            return (*values, 0, 0, 0)[:5]

        return struct.pack(
            "Q2I5Q5Q5H5H4b2?",  # `EncodedMap` of tma.cpp.
            *(tensor_map.address, len(tensor_map.sizes), tensor_map.swizzle),
            *five(*tensor_map.sizes),
            *five(tensor_map.element_bytes, *tensor_map.strides),
            *five(*tensor_map.box),
            *five(*tensor_map.all_steps),
            *(tensor_map.corners or (0, 0, 0, 0)),
            tensor_map.corners is not None,
            tensor_map.rounds_to_tf32,
        ).ljust(TENSOR_MAP_BYTES, b"\0")

    def _load_interpreter(self) -> Interpreter:
        global _interpreter
        with _running:
            _interpreter = _interpreter or Interpreter(self._cached)
            return _interpreter

    def count(
        self,
        launch: Launch,
        parameters: bytes,
        regions: NDArray[np.uint64],
        cluster: int,
        counts: NDArray[np.void],
        prefetched: NDArray[np.float64],
    ) -> None:
        """Run one cluster of a launch at once, in the given memory. See `counting.py`."""
        _check_limits(launch, self.target)
        native, length = (
            self._native(launch, parameters, regions),
            len(launch.function.program.code),
        )
        with _running:
            self._load_interpreter().count(native, length, cluster, counts, prefetched)
        _raise_fault(launch.function, native)

    def _run(self, launch: Launch, parameters: bytes, serial: int, oldest_running: int) -> None:
        kernel: _Kernel = launch.function
        try:
            accessible = self._memory.accessible(launch.args, self._host_memory)
        except DeviceError as error:
            raise DeviceError(f"kernel {kernel.name} has a bad argument block: {error}") from None
        native = self._native(launch, parameters, accessible.regions)
        native.serial, native.oldest_running = serial, oldest_running
        self._load_interpreter().launch(native)
        _raise_fault(kernel, native)

    def _native(
        self, launch: Launch, parameters: bytes, regions: NDArray[np.uint64]
    ) -> NativeLaunch:
        kernel: _Kernel = launch.function
        program = kernel.program
        return NativeLaunch(
            code=program.code.ctypes.data,
            constants=program.constants.ctypes.data,
            constant_count=len(program.constants),
            local_arrays=program.local_arrays.ctypes.data,
            local_array_count=len(program.local_arrays),
            parameters=parameters,
            parameter_bytes=len(parameters),
            regions=regions.ctypes.data,
            region_count=len(regions),
            data_start=program.data.ctypes.data,
            data_end=program.data.ctypes.data + program.data.size,
            register_words=program.register_words,
            local_bytes=program.local_bytes,
            static_shared_bytes=program.static_shared_bytes,
            shared_bytes=launch.shared_bytes,
            blocks=launch.blocks,
            threads=launch.threads,
            cluster=kernel.cluster,
            capability=self.target.capability,
            cores=len(os.sched_getaffinity(0)),
            resident=program.directives.get("minnctapersm", 1),
        )


def _raise_fault(kernel: _Kernel, native: NativeLaunch) -> None:
    if native.faulted:
        at, program = native.fault_at, kernel.program
        line = program.module.source_line(program.places[at - 1]) if at else None
        place = f"kernel {kernel.name}" + (f", line {line}" if line else "")
        source = program.module.source
        quote = f"\n{quoted_line(source, line)}" if source and line else ""
        raise DeviceError(f"{place}, {native.fault.decode()}{quote}")


class EmulatorStream(Stream):
    def __init__(self, device: EmulatorDevice) -> None:
        self._device = device
        self._queue: deque[Callable[[], None] | _Event] = deque()
        self._fault: DeviceError | None = None
        # The first of the launches that a dependent one may overlap.
        self._oldest_running: int | None = None

    def upload(self, device_address: int, host_address: int, size: int) -> None:
        device = self._device
        self._queue_copy(device._memory, device_address, device._host_memory, host_address, size)

    def download(self, host_address: int, device_address: int, size: int) -> None:
        device = self._device
        self._queue_copy(device._host_memory, host_address, device._memory, device_address, size)

    def copy(self, to: int, source: int, size: int) -> None:
        self._queue_copy(self._device._memory, to, self._device._memory, source, size)

    def confine(self, args: int, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        """From here on in the stream, let the kernel with these `args` touch only these spans.

        That catches overruns between tensors that share an allocation. The argument block itself
        must be among the reads.
        """

        def apply() -> None:
            self._device._memory.find(args, 1).confinements[args] = spans

        spans = list(reads), list(writes)
        self._queue.append(apply)

    def launch(self, launch: Launch, parameters: bytes | None = None) -> None:
        """`parameters` are for a kernel that takes something other than an argument block."""
        _check_limits(launch, self._device.target)
        self._queue.append(partial(self._run, launch, parameters))

    def capture(self, launches: Sequence[Launch]) -> tuple[Launch, ...]:
        for launch in launches:
            _check_limits(launch, self._device.target)
        return tuple(launches)

    def replay(self, graph: tuple[Launch, ...]) -> None:
        self._queue.extend(partial(self._run, launch) for launch in graph)

    def record(self) -> _Event:
        event = _Event(self)
        self._queue.append(event)
        return event

    def wait(self, event: _Event) -> None:
        self._queue.append(partial(_await, event))

    def synchronize(self) -> None:
        try:
            _await(self.record())
        finally:
            self._fault = self._oldest_running = None

    def _queue_copy(
        self, to: AddressSpace, to_address: int, source: AddressSpace, from_address: int, size: int
    ) -> None:
        def copy() -> None:
            to.view(to_address, size)[:] = source.view(from_address, size)
            self._oldest_running = None

        if size:
            self._queue.append(copy)

    def _run(self, launch: Launch, parameters: bytes | None = None) -> None:
        if parameters is None:
            parameters = launch.args.to_bytes(8, "little")
        serial = next(_serials)
        if not launch.dependent or self._oldest_running is None:
            self._oldest_running = serial
        self._device._run(launch, parameters, serial, self._oldest_running)

    def _step(self) -> None:
        """Run the oldest queued work. After a fault, work is dropped until `synchronize`."""
        work = self._queue.popleft()
        if isinstance(work, _Event):
            work.happened, work.fault = True, self._fault
        elif self._fault is None:
            try:
                work()
            except DeviceError as fault:
                self._fault = fault


def _await(event: _Event) -> None:
    with _running:
        while not event.happened:
            event.stream._step()
    if event.fault is not None:
        raise event.fault


def _check_limits(launch: Launch, target: GpuTarget) -> None:
    kernel: _Kernel = launch.function
    if launch.dependent and target.capability < 90:
        raise DeviceError(f"kernel {kernel.name} is a dependent launch, which {target.arch} lacks")
    if kernel.cluster > 1 and (
        launch.blocks % kernel.cluster
        or kernel.cluster > _MAX_CLUSTER
        or kernel.cluster * -(-launch.threads // 32) * 32 > _MAX_THREADS_IN_A_CLUSTER
    ):
        raise DeviceError(
            f"kernel {kernel.name} has clusters of {kernel.cluster}, which must divide its grid "
            f"and hold at most {_MAX_CLUSTER} blocks and {_MAX_THREADS_IN_A_CLUSTER} threads, but "
            f"is launched with {launch.blocks} blocks of {launch.threads} threads"
        )
    for what, value, least, most in (
        ("blocks", launch.blocks, 1, _MAX_BLOCKS),
        ("threads", launch.threads, 1, kernel.max_threads),
        ("bytes of shared memory", launch.shared_bytes, 0, kernel.max_shared_bytes),
    ):
        if not least <= value <= most:
            raise DeviceError(
                f"kernel {kernel.name} is launched with {value} {what}, outside {least} to {most}"
            )
