"""The stores of a matrix or attention kernel, from a block's sums in shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from jitnn.codegen.cuda.indices import Local
from jitnn.codegen.cuda.scalars import type_name
from jitnn.codegen.cuda.sweeps import Axis, Supplied, Team, early_loads, tile_sweep
from jitnn.codegen.cuda.vectors import Run, accesses, best_run, is_sequential, widest_dividing
from jitnn.codegen.cuda.writer import Writer
from jitnn.ir.index import Index, Var
from jitnn.ir.kernel import ACCUMULATOR, MatmulKernel, Store
from jitnn.ir.terms import Term, substitute

_WIDEST_RUN = 8
_EARLY_REGISTERS = 32
_LATE_REGISTERS = 64
_MANY_SUMS = 64
_UNROLLED_POINTS = 32


def results_bytes(rows: int, columns: int, slices: int) -> int:
    """Enough for `Results` of tiles.cuh, whichever way it runs."""
    return 4 * slices * max(rows * (columns + 8), columns * (rows + 4))


def store_run(stores: Sequence[Store], row: Var, column: Var, widest: int = _WIDEST_RUN) -> Run:
    """Along the axis that most of the stored memory runs along."""
    votes = sum(is_sequential(x, row) - is_sequential(x, column) for x in stores)
    along = row if votes > 0 else column
    return best_run(accesses(stores), along, widest_dividing(along.extent, widest))


class Epilogue:
    """Threads take runs in the order of the stored memory, so accesses are wide and coalesced."""

    def __init__(
        self,
        writer: Writer,
        rows: Axis,
        columns: Axis,
        slices: int,
        team: Team | None = None,
    ) -> None:
        # The loaders have their own places in the tile, so these are variables of their own.
        renamed = {x.var: Local(f"stored_{x.name}", x.var.extent) for x in (rows, columns)}
        self.rows, self.columns = (x._replace(var=renamed[x.var]) for x in (rows, columns))
        kernel = writer.kernel
        accumulator = kernel.accumulator if isinstance(kernel, MatmulKernel) else ACCUMULATOR
        self.sum = Supplied(accumulator, tuple(renamed.values()))
        self.stores = substitute(kernel.stores, {**renamed, accumulator: self.sum})
        self.writer, self.slices = writer, slices
        team, widest = team or Team.block(writer), _WIDEST_RUN
        while widest > 1 and rows.length * columns.length % (widest * team.size):
            widest //= 2
        run = store_run(self.stores, self.rows.var, self.columns.var, widest)
        self.along_rows = run.var is self.rows.var
        lines, along = (self.columns, self.rows) if self.along_rows else (self.rows, self.columns)
        self.sweep = tile_sweep(writer, team, lines, along, run.width, run)
        self._held: dict[Term, str] = {}

    def load_ahead(self, sums: int) -> None:
        """Issue loads such as bias and residual early, beside so many registers of sums."""
        self._preload(_EARLY_REGISTERS if sums < _MANY_SUMS else _WIDEST_RUN)

    def declare_results(self, start: Index = 0) -> None:
        """Declare `results`, at a byte of shared memory."""
        writer, shape = self.writer, (self.rows.length, self.columns.length, self.slices)
        writer.use_shared(results_bytes(*shape))
        arguments = (
            ", ".join([type_name(self.sum.dtype), *map(str, shape)]) + ", true" * self.along_rows
        )
        writer.section("The sums go through shared memory, into the order of the stores.")
        writer.line(f"const auto results = Results<{arguments}>::at_byte({writer.index(start)});")

    def write(self) -> None:
        """Do the stores, once `results` is complete."""
        writer, sweep = self.writer, self.sweep
        self._preload(_LATE_REGISTERS)
        has_arrays = not all(map(sweep.is_fixed, self._held))
        is_short = sweep.steps * sweep.run.width <= _UNROLLED_POINTS
        at_once = None if has_arrays or is_short else _UNROLLED_POINTS // 2 // sweep.run.width
        with writer.only_if(sweep.takes_part), sweep.loop(at_once), writer.only_if(sweep.inside()):
            place = ", ".join(writer.index(sweep.places[x]) for x in (self.rows, self.columns))
            value = f"results.get<{sweep.run.width}>({place})" + "[0]" * (sweep.run.width == 1)
            sums = sweep.run.lane(writer.let("auto", "acc", value))
            writer.store(self.stores, sweep.run, {**self._held, self.sum: sums})

    def _preload(self, registers: int) -> None:
        self.sweep.place()
        loads = [x for x in early_loads(self.stores) if x not in self._held]
        self._held.update(self.sweep.preload(loads, registers))
