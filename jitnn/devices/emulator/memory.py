"""The emulator's address spaces. Kernels reach the device's memory, and the host's if pinned."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitnn.ir.arena import ALIGNMENT
from jitnn.ir.errors import DeviceError, OutOfMemoryError
from jitnn.ir.locks import Lock

Span = tuple[int, int]
"""An address and a size in bytes."""

_POISON = 0xFF
_GAP_BYTES = 4096
_SECTOR_BYTES = 32


class Allocation:
    def __init__(self, size: int) -> None:
        # The gaps keep an overrun from landing in another allocation.
        storage = np.full(size + 2 * _GAP_BYTES, _POISON, np.uint8)
        offset = _GAP_BYTES - storage.ctypes.data % ALIGNMENT
        self.data = storage[offset : offset + size]
        self.start: int = self.data.ctypes.data
        self.end = self.start + size
        self._stamps = np.zeros(size // _SECTOR_BYTES + 1, np.uint32)
        self.stamps_base = self._stamps.ctypes.data - self.start // _SECTOR_BYTES * 4
        self.confinements: dict[int, tuple[list[Span], list[Span]]] = {}
        """For each argument block in this allocation, what its kernel reads and writes."""


class Snapshot(NamedTuple):
    """The allocations at one moment, which it keeps alive."""

    allocations: list[Allocation]
    regions: NDArray[np.uint64]
    """One `Region` of block.h for each."""


class AddressSpace:
    def __init__(self, kind: str, capacity: int) -> None:
        self._kind = kind
        self.free_bytes = capacity
        self._allocations: list[Allocation] = []
        self._snapshot: Snapshot | None = None
        # Reentrant, since the garbage collector may free memory at any point.
        self._lock = Lock()

    def allocate(self, size: int) -> int:
        assert size > 0
        with self._lock:
            if size > self.free_bytes:
                raise OutOfMemoryError(
                    f"out of {self._kind} memory: {size} bytes asked for, {self.free_bytes} free"
                )
            allocation = Allocation(size)
            self.free_bytes -= size
            self._allocations.insert(self._index_after(allocation.start), allocation)
            self._snapshot = None
        return allocation.start

    def free(self, address: int) -> None:
        with self._lock:
            allocation = self.find(address, 1)
            if allocation.start != address:
                raise DeviceError(f"{address:#x} is not the start of a {self._kind} allocation")
            self._allocations.remove(allocation)
            self.free_bytes += allocation.data.size
            self._snapshot = None

    def find(self, address: int, size: int) -> Allocation:
        with self._lock:
            index = self._index_after(address)
            if not index or address + size > self._allocations[index - 1].end:
                raise DeviceError(f"{size} bytes at {address:#x} are not in {self._kind} memory")
            return self._allocations[index - 1]

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        allocation = self.find(address, size)
        return allocation.data[address - allocation.start :][:size]

    def accessible(self, args: int, pinned: AddressSpace) -> Snapshot:
        """The memory that the kernel with this argument block may use."""
        if (confinement := self.find(args, 1).confinements.get(args)) is not None:
            return self._confined(*confinement, pinned)
        own, mapped = self._whole(), pinned._whole()
        regions = np.concatenate([own.regions, mapped.regions])
        return Snapshot(own.allocations + mapped.allocations, regions[regions[:, 0].argsort()])

    def _whole(self) -> Snapshot:
        with self._lock:
            if self._snapshot is None:
                allocations = list(self._allocations)
                rows = [(each.start, each.end, True, each.stamps_base) for each in allocations]
                self._snapshot = Snapshot(allocations, _regions(rows))
            return self._snapshot

    def _holds(self, address: int) -> bool:
        with self._lock:
            index = self._index_after(address)
            return index > 0 and address < self._allocations[index - 1].end

    def _confined(self, reads: list[Span], writes: list[Span], pinned: AddressSpace) -> Snapshot:
        allocations: list[Allocation] = []
        rows: list[tuple[int, int, bool, int]] = []
        spans = [(span, False) for span in reads] + [(span, True) for span in writes]
        for (start, size), writable in sorted(each for each in spans if each[0][1]):
            allocations.append((pinned if pinned._holds(start) else self).find(start, size))
            end = start + size
            if rows and start < rows[-1][1]:  # Overlapping views of one buffer.
                start, last_end, last_writable, _ = rows.pop()
                end, writable = max(end, last_end), writable or last_writable
            rows.append((start, end, writable, allocations[-1].stamps_base))
        return Snapshot(allocations, _regions(rows))

    def _index_after(self, address: int) -> int:
        return bisect_right(self._allocations, address, key=lambda allocation: allocation.start)


def _regions(rows: Iterable[tuple[int, int, bool, int]]) -> NDArray[np.uint64]:
    return np.array(list(rows), np.int64).astype(np.uint64).reshape(-1, 4)
