"""What LLVM says of this machine. The cache remembers it, so that running needs no LLVM."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from jitnn.ir.target import CpuTarget

Cached = Callable[[str, Callable[[], bytes]], bytes]

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_CPUINFO = "/proc/cpuinfo"
_TRAITS = ("vendor_id", "cpu family", "model", "model name", "stepping", "flags")


class Host(NamedTuple):
    llvm_version: str
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str]


_HOST: list[Host] = []


@cache
def llvm() -> Any:
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _ask_llvm() -> bytes:
    version, triple = str(llvm().llvm_version_info), llvm().get_process_triple()
    features = llvm().get_host_cpu_features()
    if triple.startswith("aarch64") and "linux" in triple:
        # LLVM does not report this one.
        has_dots = ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        features |= {"dotprod": True} if has_dots else {}
    lists = (" ".join(x for x in features if features[x] == on) for on in (True, False))
    return "\n".join([version, triple, llvm().get_host_cpu_name(), *lists]).encode()


def _identity() -> str | None:
    """Of an x86 processor under Linux, and of llvmlite."""
    with suppress(OSError, KeyError), open(_CPUINFO) as file:
        pairs = (line.partition(":")[::2] for line in itertools.takewhile(str.strip, file))
        facts = {name.strip(): value for name, value in pairs}
        import llvmlite

        # NumPy asks the processor itself, which under an emulator is not the kernel's.
        seen = vars(sys.modules["numpy._core._multiarray_umath"])["__cpu_features__"]
        return f"{[facts[x] for x in _TRAITS]} {seen} {llvmlite.__version__} {llvmlite.__file__}"
    return None


def host(cached: Cached | None = None) -> Host:
    if not _HOST:
        identity = cached and _identity()
        text = cached(f"host {identity}", _ask_llvm) if cached and identity else _ask_llvm()
        version, triple, cpu, features, absent = text.decode().split("\n")
        _HOST.append(
            Host(version, triple, cpu, *(frozenset(x.split()) for x in (features, absent)))
        )
    return _HOST[0]


def host_target(
    threads: int, features: frozenset[str] | None = None, cached: Cached | None = None
) -> CpuTarget:
    """This machine, or with `features` a generic one of its family that has only those."""
    found = host(cached)
    if features is not None:
        return CpuTarget(found.triple, "generic", features, threads)
    return CpuTarget(found.triple, found.cpu, found.features, threads)
