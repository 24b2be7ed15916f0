"""The few facts about a processor that schedules depend on."""

from __future__ import annotations

from dataclasses import dataclass

from jitnn.ir.target import CpuTarget


@dataclass(frozen=True)
class Machine:
    lanes: int
    """Float32 lanes in a vector register."""
    registers: int
    converts_f16: bool
    multiplies_pairs: str | None
    """The intrinsic that multiplies int16s and adds neighbours, a register at a time."""
    threads: int

    @staticmethod
    def of(target: CpuTarget) -> Machine:
        features, threads = target.features, target.threads
        if not target.triple.startswith("x86_64"):
            return Machine(4, 32, target.triple.startswith(("aarch64", "arm64")), None, threads)
        if "avx512f" in features:
            pairs = "llvm.x86.avx512.pmaddw.d.512" if "avx512bw" in features else None
            return Machine(16, 32, True, pairs, threads)
        if features & {"avx", "avx2"}:
            pairs = "llvm.x86.avx2.pmadd.wd" if "avx2" in features else None
            return Machine(8, 16, "f16c" in features, pairs, threads)
        return Machine(4, 16, False, "llvm.x86.sse2.pmadd.wd", threads)
