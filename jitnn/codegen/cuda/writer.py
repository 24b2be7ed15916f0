"""The frame of every kernel: its record, its signature, and its `Program`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.vectors import VectorPrinter
from jitnn.ir import sizes
from jitnn.ir.index import Size, Var, unflatten
from jitnn.ir.kernel import Kernel, Program
from jitnn.ir.scalar import Reduce
from jitnn.ir.target import GpuTarget

WARP = 32


class Writer(VectorPrinter):
    """Collects the body of one kernel. Buffers, sizes and `thread` are declared at the start."""

    def __init__(self, kernel: Kernel, target: GpuTarget, threads: int) -> None:
        is_small = kernel.fits_int32() and all(sizes.at_most(x, 1 << 30) for x in kernel.symbols)
        super().__init__("int" if is_small else "i64")
        self.kernel, self.target, self.threads = kernel, target, threads
        self.thread = Var("thread", threads)
        self.shared_bytes = 0
        self._fields: list[str] = []
        self._blocks: Size = 1
        self._workspace_bytes: Size = 0
        self._counters = 0
        for buffer in kernel.buffers:
            role, access = ("out", "") if buffer in kernel.written else ("in", "const ")
            name = f"{role}{buffer.position}"
            self.known[buffer] = self._pointer(access + type_name(buffer.dtype), name)
        for symbol in kernel.symbols:
            self._fields.append(f"i64 {symbol};")
            self.known[symbol] = self.let(self.index_type, str(symbol), f"args->{symbol}")
        self.define(self.thread, "threadIdx.x")
        for term in kernel.terms:
            if isinstance(term, Reduce) and term.function in ("min", "max"):
                self.keep_rounded(term.body)

    def share_between_blocks(self, workspace_bytes: Size, counters: int) -> None:
        """Declare `workspace` and `counters`."""
        self._workspace_bytes, self._counters = workspace_bytes, counters
        self._pointer("u8", "workspace")
        self._pointer("u32", "counters")

    def use_shared(self, end: int) -> None:
        self.shared_bytes = max(self.shared_bytes, end)

    def define_warps(self, **axes: tuple[int, int]) -> list[str]:
        """Each warp's position along some axes, given as (warps, length that each takes)."""
        counts = [count for count, _ in axes.values()]
        positions = zip(axes.items(), unflatten(self.thread // WARP, counts), strict=True)
        return [
            self.let("int", name, self.index(position * length)) if count > 1 else "0"
            for (name, (count, length)), position in positions
        ]

    @contextmanager
    def each_block(self, name: str, count: Size) -> Iterator[Var]:
        """The loop that deals `count` pieces of work to the blocks."""
        self._blocks = count
        self.line("")
        with self.loop(piece := Var(name, count), "blockIdx.x", "gridDim.x"):
            yield piece

    def program(self, name: str, header: str, description: str) -> Program:
        assert self.shared_bytes <= self.target.shared_bytes, f"{name}: {self.shared_bytes} bytes"
        lines = [
            *textwrap.wrap(description, 100, initial_indent="// ", subsequent_indent="// "),
            f'#include "{header}"',
            "",
            "struct Args {",
            *(f"  {field}" for field in self._fields),
            "};",
            "",
            f'extern "C" __global__ void __launch_bounds__({self.threads})',
            f"{name}(const Args* args) {{",
            textwrap.indent(self.text(), "  ") + "}\n",
        ]
        return Program(
            name,
            "\n".join(lines),
            tuple(self.kernel.symbols),
            self._blocks,
            self.threads,
            self.shared_bytes,
            self._workspace_bytes,
            self._counters,
        )

    def _pointer(self, element: str, name: str) -> str:
        self._fields.append(f"{element}* {name};")
        self.line(f"{element}* {self.fresh(name)} = as_global(args->{name});", declares=name)
        return name
