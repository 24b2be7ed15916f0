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
    dots: frozenset[str]
    """The instructions that add up several narrow products in each lane of a whole register."""
    threads: int
    streams_into_l1: bool = False
    """Whether weights that are read once are best prefetched into the first-level cache."""

    @property
    def widest_panel(self) -> int:
        """In floats: as many vectors as leave registers for the operands."""
        return self.lanes * self.registers // 8

    @staticmethod
    def of(target: CpuTarget) -> Machine:
        def having(**needs: set[str]) -> frozenset[str]:
            return frozenset(name for name, needed in needs.items() if needed <= target.features)

        features, threads = target.features, target.threads
        if not target.triple.startswith("x86_64"):
            is_arm = target.triple.startswith(("aarch64", "arm64"))
            return Machine(4, 32, is_arm, having(sdot={"dotprod"}), threads)
        is_amd = "sse4a" in features
        if "avx512f" in features:
            # Intel's `vdpbf16ps` is no faster than multiplying as float32.
            dots = having(
                pmaddwd={"avx512bw"},
                pmaddubsw={"avx512bw"},
                vpdpbusd={"avx512bw", "avx512vnni"},
                vdpbf16ps={"avx512bf16", "sse4a"},
            )
            return Machine(16, 32, True, dots, threads, is_amd)
        if features & {"avx", "avx2"}:
            dots = having(pmaddwd={"avx2"}, pmaddubsw={"avx2"}, vpdpbusd={"avxvnni"})
            return Machine(8, 16, "f16c" in features, dots, threads, is_amd)
        return Machine(4, 16, False, frozenset({"pmaddwd"}), threads)
