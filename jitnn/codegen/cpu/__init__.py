"""Loop kernels as LLVM text for the CPU device."""

from jitnn.codegen.cpu.generator import CpuGenerator

__all__ = ["CpuGenerator"]
