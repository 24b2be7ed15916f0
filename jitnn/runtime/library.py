"""An engine's compiled kernels."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial

from jitnn.devices.base import Compiler
from jitnn.devices.opening import numba_compiler_beside
from jitnn.ir.kernel import Program
from jitnn.runtime.dispatch import Dispatcher
from jitnn.runtime.stats import Stats
from jitnn.support.cache import DiskCache, cache_key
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
    def compiling(self, programs: Iterable[Program]) -> Iterator[None]:
        """Compile whatever is missing, in parallel, while the body runs."""
        missing: dict[str, Program] = {}
        for program in programs:
            key = self.key(program)
            if key in self.binaries or key in missing:
                continue
            if (binary := self._cache.read(key)) is None:
                missing[key] = program
            else:
                self.binaries[key] = binary
        pool, jobs = Dispatcher(os.cpu_count() or 1), {}
        try:
            for key, program in sorted(missing.items(), key=lambda item: -len(item[1].source)):
                work = partial(self.compiler_of(program).compile, program.source)
                jobs[key] = pool.submit(work, 0, None)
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
