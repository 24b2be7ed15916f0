"""An engine's compiled kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial

from jitnn.devices.base import Compiler
from jitnn.devices.opening import numba_compiler_beside
from jitnn.ir.kernel import Program
from jitnn.runtime.dispatch import CallFuture, Dispatcher
from jitnn.runtime.stats import Stats
from jitnn.support.cache import DiskCache, cache_key
from jitnn.support.gil import switching_often
from jitnn.support.progress import progress


@lru_cache(128)
def _key(identity: str, source: str) -> str:
    """Loading a stage asks for each of its keys three times."""
    return cache_key(f"{identity}\n{source}")


class KernelLibrary:
    def __init__(
        self, compiler: Compiler, cache: DiskCache, stats: Stats, given: Mapping[str, bytes] = {}
    ) -> None:
        """`given` are a saved engine's binaries, which no cache may have."""
        self.compiler, self._cache, self._stats = compiler, cache, stats
        self.given, self.binaries = frozenset(given), dict(given)
        """By `key`."""
        self._pool = Dispatcher(os.cpu_count() or 1, lingers=False)
        self._started: dict[str, CallFuture] = {}

    def compiler_of(self, program: Program) -> Compiler:
        is_python = program.language == "python"
        return numba_compiler_beside(self.compiler) if is_python else self.compiler

    def key(self, program: Program) -> str:
        return _key(self.compiler_of(program).identity, program.source)

    def binary(self, program: Program) -> bytes:
        return self.binaries[self.key(program)]

    def forget(self, key: str) -> None:
        if key not in self.given:
            self.binaries.pop(key, None)

    @contextmanager
    def compiling_ahead(self) -> Iterator[Callable[[Program], None]]:
        """Gives what starts to compile a program, for a later `compiling` to finish."""
        keys = []

        def start(program: Program) -> None:
            if job := self._job(program):
                keys.append(key := self.key(program))
                self._started[key] = job

        try:
            with switching_often():
                yield start
        except BaseException:
            for key in keys:
                if job := self._started.pop(key, None):
                    job.cancel()
            raise

    def _job(self, program: Program) -> CallFuture | None:
        """None if its binary is at hand. A job has one owner, who may cancel it."""
        job = self._started.pop(key := self.key(program), None)
        if key in self.binaries:
            return None
        if job and not job.is_inherited:
            return job
        if (binary := self._cache.read(key)) is not None:
            self.binaries[key] = binary
            return None
        work = partial(self.compiler_of(program).compile, program.source)
        return self._pool.submit(work, len(program.source), None)

    @contextmanager
    def compiling(self, programs: Iterable[Program]) -> Iterator[None]:
        """Compile whatever is missing, in parallel and longest first, while the body runs."""
        jobs: dict[str, CallFuture] = {}
        try:
            for program in programs:
                if (key := self.key(program)) not in jobs and (job := self._job(program)):
                    jobs[key] = job
            with progress("compiling kernels", len(jobs)) as activity:
                for job in jobs.values():
                    job.add_done_callback(activity.advance)
                yield
                for key, job in jobs.items():
                    self.binaries[key] = job.result()
                    self._stats.kernels_compiled += 1
                    self._cache.write(key, self.binaries[key])
        finally:
            for job in jobs.values():
                job.cancel()
