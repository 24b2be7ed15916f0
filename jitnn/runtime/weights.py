"""Puts each weight on the device once, for all of an engine's plans."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from jitnn.devices.base import Device
from jitnn.devices.cpu import host_bytes
from jitnn.ir.arena import aligned
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import DeviceError
from jitnn.ir.plan import Slot
from jitnn.ir.sizes import fixed
from jitnn.runtime.dispatch import Dispatcher
from jitnn.runtime.pools import Block, Pool
from jitnn.runtime.stats import Stats

_STAGING_BYTES = 8 << 20
_WORTH_A_THREAD, _MOST_READERS = 1 << 18, 8
_CACHE_LINE = 64
_WORTH_ALIGNING = range(1 << 13, 1 << 20)
"""A weight of this size may be a panel, whose every vector would be read from two lines."""


def _placed_or_made(placed: weakref.ref[Array], make: Callable[[], Array]) -> Array:
    """The disk cache need not pack a weight again while an engine has it."""
    return make() if (array := placed()) is None else array


class WeightStore:
    def __init__(self, device: Device, memory: Pool, pinned: Pool, stats: Stats) -> None:
        self._device, self._memory, self._pinned, self._stats = device, memory, pinned, stats
        self.addresses: dict[Hashable, int] = {}
        """By slot key."""
        self._on_host: dict[Hashable, Array] = {}
        self._held: dict[Hashable, Array] = {}
        self._blocks: dict[Block, set[Hashable]] = {}
        """Each with the keys of the weights in it."""

    def read_ahead(self, slots: Iterable[Slot]) -> dict[Slot, Array]:
        """Those from the disk cache. Faulting in their memory is most of a later process's start,
        so threads share it."""
        stored = {x.key: x for x in slots if x.source is None and not x.is_state}
        large = [x for x in stored.values() if fixed(x.bytes) >= _WORTH_A_THREAD]
        missing = [x for x in large if x.key not in self.addresses]
        pool = Dispatcher(min(os.cpu_count() or 1, _MOST_READERS), lingers=False)
        jobs = {x: pool.submit(partial(_contents, x), 0, None) for x in missing}
        return {slot: job.result() for slot, job in jobs.items()}

    def hold_stored(self, slots: Iterable[Slot]) -> None:
        """Copies those of the disk cache until their upload, so that damage to it shows now."""
        for slot in slots:
            if slot.source is None and not slot.is_state and slot.key not in self.addresses:
                if slot.key not in self._held:
                    self._held[slot.key] = _contents(slot).copy()
                assert slot.contents is not None
                held = weakref.ref(self._held[slot.key])
                slot.contents = partial(_placed_or_made, held, slot.contents)

    def provide(self, slots: Iterable[Slot], read: Mapping[Slot, Array] = {}) -> None:
        slots = list(slots)
        missing = {slot.key: slot for slot in slots if slot.key not in self.addresses}
        if not self._device.shares_host_memory:
            if missing:
                self._upload(list(missing.values()))
            return
        self._place_on_host(list(missing.values()), read)
        for slot in slots:
            if slot.source is not None and slot.contents is not None:
                placed = weakref.ref(self._on_host[slot.key])
                slot.contents = partial(_placed_or_made, placed, slot.contents)

    def _place_on_host(self, slots: list[Slot], read: Mapping[Slot, Array]) -> None:
        """Those that must be copied share one allocation, which then gets huge pages."""
        free, to_come = None, sum(aligned(fixed(x.bytes)) for x in slots if not x.is_state)
        for slot in slots:
            if (array := read.get(slot)) is None:
                array = _untouched_zeros(slot) if slot.is_state else _contents(slot)
            straddles = array.ctypes.data % _CACHE_LINE and array.nbytes in _WORTH_ALIGNING
            if straddles or not (array.flags.c_contiguous and array.flags.aligned):
                free = host_bytes(to_come) if free is None else free
                self._memory.count(slot.key, aligned(array.nbytes))
                copy = free[: array.nbytes].view(array.dtype).reshape(array.shape)
                copy[...] = array
                array, free = copy, free[aligned(array.nbytes) :]
            to_come -= 0 if slot.is_state else aligned(array.nbytes)
            self._on_host[slot.key], self.addresses[slot.key] = array, array.ctypes.data
            slot.release_source()

    def forget(self, key: Hashable) -> None:
        """No plan may still use the weight."""
        self.addresses.pop(key, None)
        self._on_host.pop(key, None)
        self._held.pop(key, None)
        self._memory.count(key, 0)
        for block, keys in list(self._blocks.items()):
            keys.discard(key)
            if not keys:
                del self._blocks[block]
                self._memory.release(block)

    def release(self) -> None:
        self.addresses.clear()
        while self._on_host:
            self._memory.count(self._on_host.popitem()[0], 0)
        while self._blocks:
            self._memory.release(self._blocks.popitem()[0])

    def close(self) -> None:
        self._held.clear()
        self.release()

    def _upload(self, slots: list[Slot]) -> None:
        """Two pinned buffers take turns, so that packing one weight overlaps copying the last."""
        total = sum(aligned(fixed(slot.bytes)) for slot in slots)
        with ExitStack() as on_failure, ExitStack() as cleanup:
            block = self._memory.acquire(total)
            on_failure.callback(self._memory.release, block)
            turns: list[tuple[Block, Any]] = []
            for _ in range(2):
                staging, stream = (
                    self._pinned.acquire(min(total, _STAGING_BYTES)),
                    self._device.stream(),
                )
                cleanup.callback(self._pinned.release, staging)
                cleanup.callback(stream.synchronize)
                turns.append((staging, stream))
            addresses, address = {}, block.address
            for slot in slots:
                data = np.ascontiguousarray(_contents(slot)).reshape(-1).view(np.uint8)
                for start in range(0, data.size, _STAGING_BYTES):
                    piece = data[start : start + _STAGING_BYTES]
                    turns.reverse()
                    staging, stream = turns[0]
                    stream.synchronize()
                    staging.as_bytes()[: piece.size] = piece
                    stream.upload(address + start, staging.address, piece.size)
                slot.release_source()
                addresses[slot.key] = address
                address += aligned(data.size)
                self._stats.count_copy(to_device=data.size)
            on_failure.pop_all()
        self._blocks[block] = set(addresses)
        self.addresses.update(addresses)
        for key in addresses:
            self._held.pop(key, None)


def write_weight(slot: Slot, pool: Pool) -> Block:
    """Into a pool whose memory the host can address."""
    array = _contents(slot)
    block = pool.acquire(array.nbytes)
    block.as_bytes()[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block


def _untouched_zeros(slot: Slot) -> Array:
    """In small pages, so that a decoder's cache takes memory and time only as it fills."""
    try:
        return np.frombuffer(mmap.mmap(-1, fixed(slot.bytes), mmap.MAP_PRIVATE), slot.dtype)
    except OSError:
        raise DeviceError(f"cpu: out of memory while allocating {slot.bytes:,} bytes") from None


def _contents(slot: Slot) -> Array:
    assert slot.contents is not None
    array = slot.contents()
    assert array.dtype == slot.dtype and array.size == slot.count, slot.key
    return array
