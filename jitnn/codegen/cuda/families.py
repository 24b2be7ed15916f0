"""The families of tensor-core instructions. A kernel's text reaches them only through these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.writer import Writer
from jitnn.ir.dtypes import F32, FLOAT8S, DType
from jitnn.ir.index import Index

_LARGEST_WARP_TILE = 64 * 64


class Math(NamedTuple):
    """How operands are multiplied: `Math` of tiles.cuh."""

    dtype: DType
    tf32: bool
    """Whether float32 operands may be rounded to TF32, and sums of float8 be about as coarse."""

    def __str__(self) -> str:
        if self.dtype == F32:
            return "Math::TF32" if self.tf32 else "Math::Float32"
        return f"Math::{type_name(self.dtype).upper()}"


class Part(NamedTuple):
    """A warp's part of a tile in shared memory: its rows, or columns, from `first` on."""

    tile: str
    first: Index = 0


@dataclass(frozen=True)
class Sums:
    """A warp's accumulator in a kernel's text, as `mma.sync` fills it."""

    writer: Writer
    name: str
    math: Math
    rows: int
    columns: int

    template: ClassVar[str] = "Sums"
    rows_apart: ClassVar[int] = 16
    """From one of the warp's runs of 16 rows to the next."""

    def declare(self) -> None:
        self.writer.line(f"{self.template}<{self.math}, {self.rows}, {self.columns}> {self.name};")

    def multiply(self, left: Part, right: Part, depth: int, first: Index = 0) -> None:
        """Add the product over `depth`, from `first` on. The tiles are free afterwards."""
        self._call(f"multiply<{self._step(depth)}>", self._operands(left, right, first))

    @property
    def may_lag(self) -> bool:
        """Whether a loop may use `begin`, `proceed` and `catch_up`, which need more registers."""
        if self.math.dtype == F32:  # Rounding to TF32 takes a third set of fragments.
            return self.math.tf32 and self.rows * self.columns < _LARGEST_WARP_TILE
        return self.math.dtype not in FLOAT8S

    def begin(self, left: Part, right: Part, first: Index = 0) -> None:
        """Send for a step's first fragments."""
        self._call("begin", self._operands(left, right, first))

    def proceed(self, left: Part, right: Part, depth: int, first: Index = 0) -> None:
        """As `multiply`, but the step's last instructions wait for the next step."""
        self._call(f"proceed<{depth}>", self._operands(left, right, first))

    def catch_up(self) -> None:
        self._call("catch_up")

    def finish(self) -> None:
        """Complete the sums, before anything reads them."""
        self._call("finish")

    def put(self, row: Index, column: Index, depth_slice: Index = 0) -> None:
        """Leave the sums in the epilogue's `results`."""
        place = ", ".join(map(self.writer.index, (row, column, depth_slice)))
        self.writer.line(f"results.put<{self.rows_apart}>({self.name}.values, {place});")

    def exchange(self, row: Index, apart: int) -> None:
        """The same for a warp's 16 rows, if they go to blocks of its cluster that lie `apart`."""
        first = self.writer.index(row)
        self.writer.line(f"results.exchange<{apart}>({self.name}.values, {first}, inbox);")

    def put_slab(self, run: Index, column: Index) -> None:
        """The same for one run of 16 rows, from a column on, as far as `results` has room."""
        run_text, first = self.writer.index(run), self.writer.index(column // 8)
        self.writer.line(f"results.put({self.name}.values[{run_text}], 0, 0, 0, {first});")

    def _step(self, depth: int) -> str:
        return str(depth)

    def _operands(self, left: Part, right: Part, first: Index = 0) -> str:
        parts = [f"{x.tile}, {self.writer.index(x.first)}" for x in (left, right)]
        return ", ".join(parts + [self.writer.index(first)] * (first != 0))

    def _call(self, method: str, arguments: str = "") -> None:
        self.writer.line(f"{self.name}.{method}({arguments});")


class GroupSums(Sums):
    """As `wgmma` fills it, for four warps at once and in the background."""

    template = "GroupSums"
    rows_apart = 64
    may_lag = False

    def start(self, left: Part, right: Part, depth: int) -> None:
        """Begin to add a product. Its tiles must stay until a `wait` has covered it."""
        self._call(f"start<{self._step(depth)}>", self._operands(left, right))

    def start_afresh(self, left: Part, right: Part, depth: int) -> None:
        """As `start`, but the product replaces the sums."""
        self._call(f"issue<{depth}>", f"{self._operands(left, right)}, true")

    def wait(self, pending: int = 0) -> None:
        """Until all but the newest `pending` products are done."""
        self._call(f"wait<{pending}>")

    def _step(self, depth: int) -> str:
        return f"{depth}, true" if self.math.tf32 and self.math.dtype in FLOAT8S else str(depth)


S = TypeVar("S", bound=Sums, covariant=True)


@dataclass(frozen=True)
class Family(Generic[S]):
    name: str
    """As schedules' labels spell it."""
    header: str
    accumulator: type[S]
    warps: int
    """Those that issue an instruction together, and so read its right operand once."""
    is_asynchronous: bool
    """Whether the tensor cores read shared memory themselves, and not through registers."""

    def sums(self, writer: Writer, name: str, math: Math, rows: int, columns: int) -> S:
        """Declare a warp's accumulator, of zeros."""
        sums = self.accumulator(writer, name, math, rows, columns)
        sums.declare()
        return sums

    def first_row(self, warp: Index, rows: int) -> Index:
        """Of a warp that has so many. The warps of a group take turns, 16 rows at a time."""
        if rows == 16:
            return warp * rows
        return warp // self.warps * self.warps * rows + warp % self.warps * 16

    def publish(self, writer: Writer) -> None:
        """Ahead of the barrier that hands over tiles which this thread has stored or copied."""
        if self.is_asynchronous:
            writer.line("fence_proxy_async();")


MMA = Family("mma", "tiles.cuh", Sums, warps=1, is_asynchronous=False)
WGMMA = Family("wgmma", "warpgroups.cuh", GroupSums, warps=4, is_asynchronous=True)
