"""The frame of every kernel: its record, its signature, and its `Program`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jitnn.codegen.cuda.cards import card_of
from jitnn.codegen.cuda.indices import Local
from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.vectors import VectorPrinter
from jitnn.ir.index import Extent, Index, Size, Var
from jitnn.ir.kernel import PREFETCHES, Kernel, Program, TiledView
from jitnn.ir.magnitudes import INT32_MAX, all_within, magnitude
from jitnn.ir.scalar import Buffer, Checked, ConstantBuffer, Narrowed, Reduce
from jitnn.ir.target import GpuTarget
from jitnn.ir.terms import Term

WARP = 32
_SHARED_ALIGNMENT = 1024
"""What a swizzled tile needs."""


def shared_aligned(size: int) -> int:
    return -(-size // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT


def _prefetch_bytes(target: GpuTarget) -> int:
    """L2 must also keep the weights of this launch and of one that it overlaps, and their data."""
    return min(card_of(target).l2_mebibytes << 18, target.multiprocessors << 16)


class RoundsEachProduct:
    """Marks kernels that must compute equal values alike, which fused multiply-adds may not."""


class Writer(VectorPrinter):
    """Collects the body of one kernel. Buffers, sizes and `thread` are declared at the start."""

    def __init__(
        self, kernel: Kernel, target: GpuTarget, threads: int, resident: int | None = None
    ) -> None:
        """`resident` blocks must fit a multiprocessor. Without it, ptxas may spill to fit more."""
        super().__init__("Index")
        self.kernel, self.target, self.threads = kernel, target, threads
        self.rounds_each_product = isinstance(kernel, RoundsEachProduct)
        self.thread, self.working = Local("thread", threads), threads
        self.must_wait = self._is_dependent = "dependent_launch" in target.features
        """Whether the previous kernel may still be running at this point of the text."""
        self.is_inner = ""
        """If declared, a flag that is set in the steps that have no edge: see `steps`."""
        self.cluster = 1
        """The blocks that run together, and can reach each other's shared memory."""
        self._bounds = f"{threads}, {resident}" if resident else str(threads)
        self._fields: list[str] = []
        self._blocks: Size = 1
        self._shared_bytes = self.shared_peak = self._counters = 0
        self._workspace_bytes: Size = 0
        self._tensor_maps: list[TiledView] = []
        self._field_of: dict[Buffer, str] = {}
        for buffer in kernel.buffers:
            role, access = ("out", "") if buffer in kernel.written else ("in", "const ")
            name = f"{role}{buffer.position}"
            self._fields.append(f"{access}{type_name(buffer.dtype)}* {name};")
            self._field_of[buffer] = name
        self.read_pointers_again()
        for symbol in kernel.symbols:
            self._fields.append(f"i64 {symbol};")
            value = f"natural<{self.index_type}>(args->{symbol})"
            self.known[symbol] = self.let(self.index_type, str(symbol), value)
        self._fields.append(f"struct {{ const u8* start; i64 bytes; }} next[{PREFETCHES}];")
        for term in kernel.terms:
            if isinstance(term, Extent):
                value = f"natural<{self.index_type}>({self.index(term.size)})"
                self.known[term] = self.let(self.index_type, "extent", value)
        self.define(self.thread, f"thread_of<{threads}>()")
        for term in kernel.terms:
            if isinstance(term, Reduce) and term.function in ("min", "max"):
                self.keep_rounded(term.body)
            elif isinstance(term, Narrowed) and term.fault not in self.faults:
                self.faults[term.fault] = self.variable("bool", "overflowed", " = false")
            elif isinstance(term, Checked) and term.fault not in self.faults:
                self.faults[term.fault] = self.variable("i64", "bad_position", " = 0")
        self.line("prefetch_next_record(args);")
        self.line("prefetch_weights(args->next);")

    def read_pointers_again(self) -> None:
        """For the rest of this block, so that they need no registers before it."""
        for buffer, field in self._field_of.items():
            wrapper = "read_only" if isinstance(buffer, ConstantBuffer) else "as_global"
            self.known[buffer] = self.let("auto", field, f"{wrapper}(args->{field})")

    def start_afresh(self, warp: Var) -> None:
        """Read pointers and thread again, so that no address of what follows is held till then."""
        self.read_pointers_again()
        self.read_thread_again()
        self.define(warp, self.index(self.thread // WARP))

    def read_thread_again(self) -> None:
        self.define(self.thread, f"thread_from_here<{self.threads}>()")

    def share_between_blocks(self, workspace_bytes: Size, counters: int) -> None:
        """Declare `workspace` and `counters`."""
        self._workspace_bytes, self._counters = workspace_bytes, counters
        self._pointer("u8", "workspace")
        self._pointer("u32", "counters")

    def in_workspace(self, element: str, hint: str, start: str) -> str:
        """Declare a pointer to a byte of the workspace."""
        return self.variable("auto", hint, f" = reinterpret_cast<{element}*>(workspace + {start})")

    def add_tensor_map(self, name: str, view: TiledView) -> None:
        self._tensor_maps.append(view)
        self._fields.append(f"const TensorMap* {name};")
        self.line(f"const TensorMap* {name} = args->{name};")

    def use_shared(self, size: int) -> None:
        """Use so many bytes from the start of shared memory, whatever else lies there."""
        self._shared_bytes = max(self._shared_bytes, size)

    def allocate_shared(self, size: int) -> int:
        start = shared_aligned(self._shared_bytes)
        self._shared_bytes = start + size
        return start

    @contextmanager
    def borrowing_shared(self) -> Iterator[None]:
        """Shared memory that is allocated inside is free again afterwards."""
        before = self._shared_bytes
        yield
        self.shared_peak, self._shared_bytes = max(self.shared_peak, self._shared_bytes), before

    @contextmanager
    def phase(self, threads: int) -> Iterator[None]:
        """A block for the first so many threads, which allocates shared memory from its start."""
        before, self._shared_bytes, self.working = self._shared_bytes, 0, threads
        with self.block(f"if ({self.known[self.thread]} < {threads})"):
            yield
        self._shared_bytes, self.working = max(before, self._shared_bytes), self.threads

    def wait_for_inputs(self) -> None:
        """Before this, a dependent launch touches nothing but its record and its weights."""
        if self.must_wait:
            self.line("wait_for_earlier_grid();")
            self.line("allow_next_grid();")
        self.must_wait = False

    @contextmanager
    def loading_early(self) -> Iterator[None]:
        """For loads that must stay ahead of the wait. ptxas would move read-only ones behind it."""
        constants: dict[Term, str] = {
            x: name for x, name in self.known.items() if isinstance(x, ConstantBuffer)
        }
        if self.must_wait:
            self.known.update({x: f"{name}.address" for x, name in constants.items()})
        yield
        self.known.update(constants)

    def meet(self) -> None:
        """A barrier for all threads of the cluster, or else of the block."""
        self.line("cluster_sync();" if self.cluster > 1 else "__syncthreads();")

    def define_warps(self, **counts: int) -> list[Index]:
        """This warp's position in a grid of them, with so many along each named axis."""
        axes = [Local(name, count) for name, count in counts.items()]
        warp = Local("warp", self.working // WARP)
        self.define(warp, self.index(self.thread // WARP))
        self.define_each(axes, warp)
        return [axis if axis.extent != 1 else 0 for axis in axes]

    @contextmanager
    def steps(self, step: Var, first: int, end: str, inner: str | None = None) -> Iterator[None]:
        """A main loop. Steps before `inner` get a copy of their own, in which `is_inner` is set."""
        if inner is None:
            self.line("#pragma unroll 1")
            with self.loop(step, str(first), end=end):
                yield
            return
        kind = self.index_type
        middle = self.let(
            kind, "middle", f"at_most<{kind}>({inner} < {first} ? {first} : {inner}, {end})"
        )
        with self.unrolled("copy", 2):
            self.line(f"{self.is_inner} = copy == 0;")
            self.line("#pragma unroll 1")
            with self.loop(step, f"copy ? {middle} : {first}", end=f"(copy ? {end} : {middle})"):
                yield

    @contextmanager
    def each_block(
        self, name: str, count: Size, waits: bool = True, most: int | None = None
    ) -> Iterator[Var]:
        """The loop that deals `count` pieces of work to the blocks, of which `most` are wanted."""
        self._blocks = (
            count if most is None else min(most, count) if isinstance(count, int) else most
        )
        if waits:
            self.wait_for_inputs()
        self.line("")
        with self.loop(piece := Local(name, count), "blockIdx.x", "gridDim.x"):
            self.line(f"__builtin_assume({self.known[piece]} >= 0);")
            yield piece

    def program(self, name: str, headers: Sequence[str], description: str) -> Program:
        self.use_shared(self.shared_peak)
        assert self._shared_bytes <= self.target.shared_bytes and not self.must_wait, name
        # Read only now, their addresses take no registers.
        for fault, noted in self.faults.items():
            self.line(f"report(as_global(args->{self._field_of[fault]}), {noted});")
        cluster = f"__cluster_dims__({self.cluster}, 1, 1) " * (self.cluster > 1)
        magnitudes = (magnitude(*parts) for parts in self.printed)
        is_small = self.kernel.counts_fit_int32() and all_within(magnitudes, INT32_MAX)
        lines = [
            *textwrap.wrap(description, 100, initial_indent="// ", subsequent_indent="// "),
            *(f'#include "{header}"' for header in headers),
            "",
            f"using {self.index_type} = {'int' if is_small else 'i64'};",
            "",
            "struct Args {",
            *(f"  {field}" for field in self._fields),
            "};",
            "",
            f'extern "C" __global__ void {cluster}__launch_bounds__({self._bounds})',
            f"{name}(const Args* args) {{",
            self.text() + "}\n",
        ]
        return Program(
            name,
            "\n".join(lines),
            (*self.kernel.symbols, *[0, 0] * PREFETCHES),
            self._blocks,
            self.threads,
            self._shared_bytes,
            self._workspace_bytes,
            self._counters,
            dependent=self._is_dependent,
            tensor_maps=tuple(self._tensor_maps),
            prefetch_bytes=_prefetch_bytes(self.target),
        )

    def _pointer(self, element: str, name: str) -> str:
        self._fields.append(f"{element}* {name};")
        self.line(f"{element}* {self.fresh(name)} = as_global(args->{name});", declares=name)
        return name
