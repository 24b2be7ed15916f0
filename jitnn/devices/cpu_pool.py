"""The process's worker threads. They run native code only, which is in `cpu_routines.py`."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

import numpy as np

from jitnn.devices import cpu_routines
from jitnn.devices.cpu_compiler import LlvmCompiler, link
from jitnn.devices.cpu_host import Cached, host_target
from jitnn.ir.arena import ALIGNMENT
from jitnn.ir.dtypes import Array
from jitnn.ir.locks import Lock


def aligned_bytes(size: int) -> Array:
    """Uninitialised memory at a multiple of `ALIGNMENT`."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def _quota(folder: Path) -> float:
    """The cores' worth of time that one control group allows, in either version's files."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            allowed, period = map(int, " ".join((folder / n).read_text() for n in names).split())
        except (OSError, ValueError):
            continue
        if allowed > 0:
            return allowed / period
    return math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process's affinity and control groups let it keep busy."""
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
    # Hardware threads of one core share its multipliers, so a second one only adds waiting.
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in allowed})
    groups = [Path()]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            groups += [group, *group.parents]
    mounts = [root / "sys/fs/cgroup", root / "sys/fs/cgroup/cpu"]
    quota = min(_quota(mount / group) for mount in mounts for group in set(groups))
    return math.ceil(min(cores, quota))


def _compile_routines(compiler: LlvmCompiler) -> bytes:
    from jitnn.devices.cpu_translator import translate

    return compiler.compile(translate(cpu_routines, compiler.target.triple), has_variables=True)


class Pool:
    """`threads - 1` workers, which last as long as the process. The caller is the other thread."""

    def __init__(self, threads: int, cached: Cached) -> None:
        compiler = LlvmCompiler(host_target(threads, frozenset()))
        files = [
            Path(cpu_routines.__file__).with_stem(f"cpu_{x}") for x in ("routines", "translator")
        ]
        identity = compiler.identity + "".join(file.read_text() for file in files)
        self._code = link(cached(identity, partial(_compile_routines, compiler)), "start", "run")
        self._state = aligned_bytes(cpu_routines.SLOTS + threads * cpu_routines.LINE)
        self._state[:] = 0
        self.address: int = self._state.ctypes.data
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(word, pointer, pointer, word, pointer, word)(self._code["run"])
        # Workers may still be spinning while the interpreter shuts down, so this is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        ctypes.CFUNCTYPE(None, pointer, word)(self._code["start"])(self.address, threads)


_PINNED: ContextVar[frozenset[int] | None] = ContextVar("pinned cores", default=None)


@contextmanager
def pinned_to(cores: frozenset[int] | None) -> Iterator[None]:
    """Keeps this thread on some cores. Its workers are its own, and inherit them as they start."""
    if cores is None:
        yield
        return
    before, token = os.sched_getaffinity(0), _PINNED.set(cores)
    try:
        os.sched_setaffinity(0, cores)
        yield
    finally:
        _PINNED.reset(token)
        os.sched_setaffinity(0, before)


class _Pools:
    """One pool for each thread count and set of pinned cores, shared by all engines."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._pools: dict[tuple[int, frozenset[int] | None], Pool] = {}
        self._lock = Lock()

    def get(self, threads: int, cached: Cached) -> Pool:
        key = threads, _PINNED.get()
        if key not in self._pools:
            with self._lock:
                if key not in self._pools:
                    self._pools[key] = Pool(threads, cached)
        return self._pools[key]


POOLS = _Pools()
