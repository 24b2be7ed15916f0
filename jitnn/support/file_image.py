"""Reads parts of a large file into memory, without making the reader wait for the copy.

Filling new memory takes several times as long as mapping the file, but a mapping shows later writes
and crashes the process if the file is truncated. So the file is mapped only under a lease, for
which Linux makes writers wait. Soon a thread puts copies in huge pages at the same addresses, and
gives the lease up. Without a lease, each part is copied as it is read.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import BinaryIO

import numpy as np

from jitnn.ir.dtypes import Array
from jitnn.ir.locks import Lock

_HUGE_PAGE = 2 << 20
_WORTH_MAPPING = 2 * _HUGE_PAGE
_PIECE = 16 * _HUGE_PAGE
"""So much at most is in memory twice."""
_DELAY_SECONDS = 1
"""Copying waits this long, so that it slows no first call."""
_MAP_FIXED, _MREMAP_TO, _MADV_POPULATE_READ, _FAILED = 0x10, 3, 22, -1

_MAPPINGS: set[_Mapping] = set()


@cache
def _libc(name: str) -> Callable[..., int]:
    """A function whose arguments are all words. It releases the GIL."""
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = ctypes.c_ssize_t
    return lambda *words: int(function(*map(ctypes.c_ssize_t, words)))


def _checked(name: str, *words: int) -> int:
    if (result := _libc(name)(*words)) == _FAILED:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def _from_huge_page(memory: Array) -> Array:
    return memory[-memory.ctypes.data % _HUGE_PAGE :]


def _lease(file: BinaryIO, size: int) -> int:
    """A descriptor of its own, which holds the lease until it is closed and unmapped."""
    import fcntl

    descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
    try:
        # A waiting writer is announced by a signal. Unlike SIGIO, this one is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        if os.fstat(descriptor).st_size < size:
            raise OSError("the file is too short")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _replace_by_copy(address: int, size: int, parts: list[tuple[int, int]]) -> None:
    """In one step, so that kernels may go on reading. All but the parts becomes zeros."""
    access, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    reserved = _checked("mmap", 0, size + _HUGE_PAGE, access, private, -1, 0)
    copy = reserved + -reserved % _HUGE_PAGE
    _libc("munmap")(reserved, copy - reserved)
    _libc("munmap")(copy + size, reserved + _HUGE_PAGE - copy)
    _libc("madvise")(copy, size, mmap.MADV_HUGEPAGE)
    for start, stop in parts:
        if (first := max(start, address)) < (last := min(stop, address + size)):
            ctypes.memmove(copy + first - address, first, last - first)
    _checked("mremap", copy, size, size, _MREMAP_TO, address)


class _Mapping:
    """Shows a file in some memory, under a lease, until the memory is freed or holds a copy."""

    def __init__(self, file: BinaryIO, size: int, memory: Array) -> None:
        self._memory, self._lock = weakref.ref(memory), Lock()
        self._mapped_from = address = _from_huge_page(memory).ctypes.data
        self._stop = address + size + -size % _HUGE_PAGE
        self._parts: list[tuple[int, int]] = []
        # Unlike an event, a bare lock is safe to use from the garbage collector.
        (in_use := threading.Lock()).acquire()
        weakref.finalize(memory, in_use.release).atexit = False
        with self._lock:
            self._descriptor = _lease(file, size)
            _MAPPINGS.add(self)
            try:
                threading.Thread(target=self._end_soon, args=[in_use], daemon=True).start()
                flags = mmap.MAP_PRIVATE | _MAP_FIXED
                _checked("mmap", address, size, mmap.PROT_READ, flags, self._descriptor, 0)
            except (OSError, RuntimeError):
                self._give_up_lease()
                raise

    def keep(self, part: Array) -> Array:
        """Has a part of the memory go on showing the file. Gives what is left for the caller to
        read: as much of its start as is no longer mapped."""
        with self._lock:
            address = part.ctypes.data
            start, stop = max(address, self._mapped_from), address + part.size
            if start >= stop:
                return part
            unmapped = part[: start - address]
            self._parts.append((start, stop))
        start -= start % mmap.PAGESIZE
        try:  # Unlike a page fault, this reports a failure to read.
            _checked("madvise", start, stop - start, _MADV_POPULATE_READ)
        except OSError as error:
            if error.errno != errno.EINVAL:  # As before Linux 5.14.
                raise
        return unmapped

    def end(self) -> None:
        """Copies the parts, and gives up the lease. If there is no room for them, it goes on."""
        with self._lock, suppress(OSError):
            if self not in _MAPPINGS:
                return
            memory = self._memory()
            while memory is not None and (size := min(_PIECE, self._stop - self._mapped_from)):
                _replace_by_copy(self._mapped_from, size, self._parts)
                self._mapped_from += size
            self._give_up_lease()

    def _end_soon(self, in_use: threading.Lock) -> None:
        in_use.acquire(timeout=_DELAY_SECONDS)
        self.end()

    def _give_up_lease(self) -> None:
        _MAPPINGS.remove(self)
        os.close(self._descriptor)


class FileImage:
    """All parts share one allocation, which gets huge pages and lasts as long as any of them."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._lock = file, size, Lock()
        self._memory: Callable[[], Array | None] = lambda: None
        self._mapping: _Mapping | None = None

    def read(self, start: int, size: int) -> Array:
        """Raises `OSError` if the file does not have those bytes."""
        with self._lock:
            if (memory := self._memory()) is None:
                memory = self._allocate()
        if start + size > self._size:
            raise OSError("the file is too short")
        part = _from_huge_page(memory)[start : start + size]
        unread = self._mapping.keep(part) if self._mapping else part
        while unread.size:
            if not (count := os.preadv(self._file.fileno(), [unread.data], start)):
                raise OSError("the file is too short")
            unread, start = unread[count:], start + count
        return part

    def _allocate(self) -> Array:
        try:
            room = self._size + -self._size % _HUGE_PAGE + _HUGE_PAGE
            pages = mmap.mmap(-1, room, mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        memory = np.frombuffer(pages, np.uint8)
        self._memory, self._mapping = weakref.ref(memory), None
        if sys.platform == "linux" and self._size >= _WORTH_MAPPING:
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            with suppress(OSError, RuntimeError):  # No thread starts while Python shuts down.
                self._mapping = _Mapping(self._file, self._size, memory)
        return memory


def end_mappings() -> None:
    for mapping in list(_MAPPINGS):
        mapping.end()


# A child would have no thread to do it, and should share its parent's copies.
os.register_at_fork(before=end_mappings)
