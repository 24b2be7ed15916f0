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
    threads: int

    @staticmethod
    def of(target: CpuTarget) -> Machine:
        if target.triple.startswith(("aarch64", "arm64")):
            return Machine(4, 32, True, target.threads)
        if "avx512f" in target.features:
            return Machine(16, 32, True, target.threads)
        lanes = 8 if target.features & {"avx", "avx2"} else 4
        return Machine(lanes, 16, "f16c" in target.features, target.threads)
