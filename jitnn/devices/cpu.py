"""The CPU device. Its streams do their work at once, in the calling thread and the pool.

A kernel is `void (ptr args, ptr scratch, i64 first, i64 last, i64 total)`, and does the part of
its work between the fractions `first / total` and `last / total`. The pool chooses the cuts, and
makes at most `Launch.blocks` parts.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnn.devices.base import Device, Launch, Stream
from jitnn.devices.cpu_compiler import LlvmCompiler, link
from jitnn.devices.cpu_host import Cached, host_target
from jitnn.devices.cpu_pool import POOLS, aligned_bytes, usable_cores
from jitnn.devices.cpu_routines import INSTRUCTION_WORDS, LAUNCH, STOP
from jitnn.ir import deadline
from jitnn.ir.arena import ALIGNMENT
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import DeviceError, OptionError
from jitnn.ir.target import CpuTarget

MAX_THREADS = 1024


class _Kernel(NamedTuple):
    address: int
    library: Any


class _Graph:
    """A host program of nothing but launches, whose block counts follow its code."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.kernels = [launch.function for launch in launches]
        self.end = INSTRUCTION_WORDS * len(launches)
        counts = enumerate(launches, self.end + INSTRUCTION_WORDS)
        code = [word for at, x in counts for word in (LAUNCH, x.function.address, x.args, at)]
        self.words = np.array([*code, STOP, 0, 0, 0, *(x.blocks for x in launches)], np.int64)
        self.address: int = self.words.ctypes.data
        self.scratch_bytes = max((launch.shared_bytes for launch in launches), default=0)


def host_bytes(size: int) -> Array:
    try:
        return aligned_bytes(size)
    except (MemoryError, ValueError):
        raise DeviceError(f"cpu: out of memory while allocating {size:,} bytes") from None


class CpuStream(Stream):
    def __init__(self, threads: int, cached: Cached) -> None:
        self._threads = threads
        self._cached = cached
        self._reserve_scratch(0)

    def _reserve_scratch(self, size: int) -> None:
        stride = size + -size % ALIGNMENT
        self._scratch = host_bytes(stride * self._threads)
        self._scratch_address: int = self._scratch.ctypes.data
        self._stride = stride

    def upload(self, device_address: int, host_address: int, size: int) -> None:
        ctypes.memmove(device_address, host_address, size)

    def download(self, host_address: int, device_address: int, size: int) -> None:
        ctypes.memmove(host_address, device_address, size)

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def launch(self, launch: Launch) -> None:
        self.replay(_Graph([launch]))

    def capture(self, launches: Sequence[Launch]) -> _Graph:
        return _Graph(launches)

    def replay(self, graph: _Graph) -> None:
        position = 0
        while (
            position := self.interpret(graph.address, position, graph.scratch_bytes)
        ) < graph.end:
            deadline.check()

    def interpret(self, program: int, position: int, scratch_bytes: int) -> int:
        """Runs a host program from a position, and gives that of the instruction it stops at."""
        if scratch_bytes > self._stride:
            self._reserve_scratch(scratch_bytes)
        pool = POOLS.get(self._threads, self._cached)
        stop: int = pool.run(pool.address, program, position, self._scratch_address, self._stride)
        return stop

    def record(self) -> None:
        """Work is done before its call returns, so every event has already happened."""

    def wait(self, event: None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class CpuDevice(Device):
    """`features` narrows the instruction sets, by LLVM's names, to fewer than the host has."""

    name = "cpu"
    shares_host_memory = True
    target: CpuTarget

    def __init__(
        self,
        threads: int | None = None,
        features: frozenset[str] | None = None,
        cached: Cached = lambda key, build: build(),
    ) -> None:
        if threads is None:
            threads = usable_cores()
        if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
            raise OptionError(f"threads must be an int from 1 to {MAX_THREADS}, not {threads!r}")
        host = host_target(threads, cached=cached)
        if features is not None and (missing := features - host.features):
            raise DeviceError(f"this processor lacks {', '.join(sorted(missing))}")
        self.target = host if features is None else host_target(threads, features)
        self.description = f"{host.cpu}, {threads} thread{'s' * (threads > 1)}"
        self.compiler = LlvmCompiler(self.target)
        self._cached = cached
        self._allocations: dict[int, Array] = {}

    def load(self, binary: bytes, name: str, shared_bytes: int) -> _Kernel:
        try:
            library = link(binary, name)
        except RuntimeError as error:
            raise DeviceError(f"cpu: kernel {name} cannot be loaded: {error}") from None
        return _Kernel(library[name], library)

    def allocate(self, size: int) -> int:
        memory = host_bytes(size)
        address: int = memory.ctypes.data
        self._allocations[address] = memory
        return address

    def free(self, address: int) -> None:
        del self._allocations[address]

    allocate_host = allocate
    free_host = free

    def stream(self, priority: int = 0) -> CpuStream:
        return CpuStream(self.target.threads, self._cached)
