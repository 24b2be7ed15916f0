"""Attention, with a running softmax.

A block of keys and values is staged once for many rows. Each tile of rows then goes through both
products, and its scores never leave the first-level cache.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from jitnn.codegen.cpu.analysis import accesses, run_stride, task_count
from jitnn.codegen.cpu.builder import Int, Value, ceil_div, fma, least, most, select
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.memory import LINE_BYTES, prefetch, read, read_masked, write
from jitnn.codegen.cpu.microkernel import Matrix, Microkernel
from jitnn.codegen.cpu.multipliers import ROWS, Multiplier, panel_width
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.reduction import across
from jitnn.codegen.cpu.staging import Left, Right, Span, transposed
from jitnn.codegen.cpu.transcendental import at_least, softmax_weight
from jitnn.codegen.cpu.visible_keys import mask_conditions, visible_span
from jitnn.ir.dtypes import BF16, F32
from jitnn.ir.index import Size, Var
from jitnn.ir.kernel import ACCUMULATOR, AttentionKernel, Store, ZeroedRows
from jitnn.ir.scalar import Call, Cast, Load, Scalar, Select
from jitnn.ir.terms import Term, substitute, walk

_RESULT_FLOATS = 56 << 10
_DECODED_KEYS = 8
_LOWEST = float(np.finfo(np.float32).min)


def _static(var: Var) -> int:
    assert isinstance(var.extent, int)
    return var.extent


def _as_stored(weight: Value, to: Matrix) -> Value:
    """Rounding to bfloat16 may lose a NaN, which still reaches the result through the total."""
    return weight if to.element == "float" else (weight.bitcast("i32") + 0x8000 >> 16).resize("i16")


class Attention:
    def __init__(self, frame: Frame, kernel: AttentionKernel, multiplier: Multiplier) -> None:
        self.frame, self.kernel, self.f = frame, kernel, frame.function
        self.origin, machine = Point(frame), frame.machine
        self.lanes = machine.lanes
        self.depth, self.channels = _static(kernel.depth), _static(kernel.channel)
        self.scorer = Microkernel(
            multiplier, panel_width(machine, kernel.key.extent), kernel.row.extent
        )
        self.mixer = Microkernel(multiplier, panel_width(machine, self.channels), kernel.row.extent)
        self.block_keys = 256 if self.depth + self.channels <= 128 else 128
        channels = self.channels + -self.channels % self.mixer.width
        self.block_rows = max(_RESULT_FLOATS // max(channels, self.depth, 64) // ROWS, 1) * ROWS
        self.queries = Left(multiplier, kernel.queries, kernel.row, kernel.depth)
        self.keys = Right(multiplier, kernel.keys, self.scorer.width)
        self.values = Right(multiplier, kernel.values, self.mixer.width)
        self.scores = Matrix(frame.scratch(ROWS * self.block_keys), self.block_keys)
        self.weights = self.scores
        if multiplier.left == BF16:
            self.weights = Matrix(frame.scratch(ROWS * self.block_keys, 2), self.block_keys, "i16")
        self.results = Matrix(frame.scratch(self.block_rows * channels), channels)
        self.peaks = frame.scratch(self.block_rows)
        self.totals = Matrix(frame.scratch(self.block_rows * self.lanes), self.lanes)
        self.score, self.key_terms = self._hoist_key_terms()
        self.grain = 2 * self.lanes
        """Hidden keys are skipped in whole multiples of this."""
        self.key_masks = [x for x in mask_conditions(kernel.score) if kernel.row not in x.free]
        self.row_masks = [x for x in mask_conditions(self.score) if kernel.row in x.free]

    def _hoist_key_terms(self) -> tuple[Scalar, list[Store]]:
        """The score, reading from scratch memory what all rows share, such as a padding mask."""
        kernel = self.kernel

        def per_row(term: Term) -> bool:
            return kernel.row in term.free or ACCUMULATOR in walk([term])

        stores, loads = [], {}
        for term in walk([kernel.score], per_row):
            if (
                isinstance(term, Call | Cast | Select)
                and kernel.key in term.free
                and not per_row(term)
            ):
                buffer = self.frame.scratch_buffer(term.dtype, self.block_keys)
                stores.append(Store(buffer, kernel.key % self.block_keys, term))
                loads[term] = Load(buffer, stores[-1].offset, ())
        return substitute(kernel.score, loads), stores

    def emit(self) -> Size:
        kernel, f = self.kernel, self.f
        batches, rows = (self.origin.index(var.extent) for var in (kernel.batch, kernel.row))
        for (batch,), first, last in self.frame.share([batches, ceil_div(rows, ROWS)]):
            point = self.origin.at({kernel.batch: batch})
            keys = self._unpadded_keys(point)
            step = ceil_div(last - first, ceil_div(last - first, self.block_rows // ROWS))
            with f.loop(first, last, step) as tile:
                block = Span(kernel.row, tile * ROWS, least(least(tile + step, last) * ROWS, rows))
                queries = self._queries(point, block)
                with f.loop(keys.start, keys.stop, self.block_keys) as key:
                    span = Span(kernel.key, key, least(key + self.block_keys, keys.stop))
                    if self.key_terms:
                        for at in point.sweep(span.var, self.lanes, *span[1:]):
                            at.store(self.key_terms)
                    self._attend(point, block, span, queries, key > keys.start)
                self._finish(point, block)
        pairs = kernel.batch.extent * (kernel.row.extent + 8) * kernel.key.extent
        return task_count(pairs * (self.depth + self.channels + 32), self.lanes)

    def _unpadded_keys(self, point: Point) -> Span:
        """Never empty, since the first keys also start each row's sums."""
        keys = Span(self.kernel.key, 0, point.index(self.kernel.key.extent))
        if not self.key_masks:
            return keys
        start, stop = visible_span(point, self.key_masks, keys, self.grain)
        start = select(self.f.lift(start < stop), start, 0)
        return Span(keys.var, start, most(stop, least(self.grain, keys.stop)))

    def _queries(self, point: Point, rows: Span) -> Matrix:
        depths = Span(self.kernel.depth, 0, self.depth)
        matrix = self.queries.in_place(point, rows, depths)
        if matrix is None:
            matrix = self.queries.room(self.frame, self.block_rows, self.depth)
            self.queries.stage(point, rows, depths, matrix)
            self.queries.pad(rows, depths, matrix)
        return matrix

    def _staged(
        self, point: Point, operand: Right, depths: Span, columns: Span, most: tuple[int, int]
    ) -> Callable[[Value], Value]:
        """Stages up to `most` depths and columns. Gives the panel that starts at each column."""
        height, width = operand.height(most[0]), operand.width
        room = operand.room(self.frame, most[0], -(-most[1] // width))
        with self.f.loop(columns.start, columns.stop, width) as first:
            part = Span(columns.var, first, least(first + width, columns.stop))
            operand.stage(point, depths, part, room.at(0, (first - columns.start) * height))
        return lambda column: room.at(0, column * height).address

    def _attend(self, point: Point, rows: Span, keys: Span, queries: Matrix, later: Value) -> None:
        """`later` says whether other keys have come before these."""
        f, scorer, mixer, block = self.f, self.scorer, self.mixer, self.block_keys
        depths = Span(self.kernel.depth, 0, self.depth)
        channels = Span(self.kernel.channel, 0, self.channels)
        key_panel = self._staged(point, self.keys, depths, keys, (self.depth, block))
        value_panel = self._staged(point, self.values, keys, channels, (block, self.channels))
        with f.loop(0, rows.length, ROWS) as tile:
            count, seen = least(rows.length - tile, ROWS), keys
            if self.row_masks:
                own = Span(rows.var, rows.start + tile, rows.start + tile + count)
                _, stop = visible_span(point, self.row_masks, keys, self.grain, own)
                needed = select(later, keys.start, least(keys.start + self.grain, keys.stop))
                seen = keys._replace(stop=most(stop, needed))
            with f.when(seen is keys or seen.length > 0):
                with f.loop(0, seen.length, scorer.width) as key:
                    scores = self.scores.at(0, key)
                    scorer.multiply(queries.at(tile), count, key_panel(key), self.depth, scores)
                self._softmax(point, rows.start, tile, count, seen, later)
                with f.loop(0, self.channels, mixer.width) as channel:
                    right, results = value_panel(channel), self.results.at(tile, channel)
                    mixer.multiply(self.weights, count, right, seen.length, results, later)

    def _softmax(
        self, point: Point, first_row: Int, tile: Value, count: Int, keys: Span, later: Value
    ) -> None:
        """Turns scores into weights, and rescales what earlier keys gave.

        A row's peak ignores NaN, which reaches the result through its weight. It is never below
        the lowest float, so that keys at -inf weigh 0 even while no other has been seen.
        """
        f, lanes = self.f, self.lanes
        latest, width = self.frame.scratch(ROWS), 2 * self.lanes
        with f.loop(0, count) as row:
            peak = [f.constant(_LOWEST, "float", width)]
            here = point.at({self.kernel.row: first_row + tile + row})
            for at in here.sweep(keys.var, width, keys.start, keys.stop, peak):
                address = self.scores.at(row, at.index(keys.var) - keys.start).address
                product = read(address, "float", width)
                score = at.given({ACCUMULATOR: product}).operand(self.score)
                score = score if at.mask is None else select(at.mask, score, -math.inf)
                write(address, score)
                peak[0] = at_least(peak[0], score)
            while (half := peak[0].lanes // 2) > 0:
                peak[0] = at_least(peak[0].part(0, half), peak[0].part(half, half))
            write(latest.offset(row), peak[0])
        with f.loop(0, count) as row:
            peak_at, total_at = self.peaks.offset(tile + row), self.totals.at(tile + row).address
            state = [read(latest.offset(row)), f.constant(0, "float", lanes)]
            with f.when(later, state):
                before = read(peak_at)
                state[0] = at_least(state[0], before)
                scale = softmax_weight(before - state[0])
                state[1] = read(total_at, "float", lanes) * scale
                with f.loop(0, self.channels, lanes) as channel:
                    address = self.results.at(tile + row, channel).address
                    write(address, read(address, "float", lanes) * self._for_sums(scale))
            highest = state.pop(0)
            pairs = (keys.length + width - 1) // (2 * width) * (2 * width)
            for start, stop, step in [(0, pairs, 2 * width), (pairs, keys.length, width)]:
                with f.loop(start, stop, step, state) as key:
                    address = self.scores.at(row, key).address
                    weight = softmax_weight(read(address, "float", step) - highest)
                    stored = _as_stored(self._for_sums(weight), self.weights)
                    write(self.weights.at(row, key).address, stored)
                    state[0] += across("add", F32, weight, lanes)
            write(peak_at, highest)
            write(total_at, state[0])

    def _for_sums(self, weight: Value) -> Value:
        """If NaN rows are zeroed, only the total keeps a NaN: the sums show those of the values."""
        zeroes = self.kernel.zeroed_rows is ZeroedRows.NAN
        return select(weight > 0, weight, 0) if zeroes else weight

    def _finish(self, point: Point, rows: Span) -> None:
        kernel = self.kernel
        with self.f.loop(0, rows.length) as row:
            total = across("add", F32, read(self.totals.at(row).address, "float", self.lanes))
            scale = total.like(1) / total
            if kernel.zeroed_rows is ZeroedRows.HIDDEN:
                scale = select(total.equals(0), 0, scale)
            elif kernel.zeroed_rows is ZeroedRows.NAN:
                scale = select(total > 0, scale, 0)
            for at in point.at({rows.var: rows.start + row}).sweep(kernel.channel, self.lanes):
                address = self.results.at(row, at.index(kernel.channel)).address
                result = read(address, "float", self.lanes) * scale
                at.given({ACCUMULATOR: result}).store(kernel.stores)


class Decoding(Attention):
    """For a row or two, which would not repay staging: keys and values are read where they lie.

    The weights have driven them out of the caches since the last step, so each of the two products
    prefetches for the one that follows it.
    """

    def _attend(self, point: Point, rows: Span, keys: Span, queries: Matrix, later: Value) -> None:
        kernel, f, lanes = self.kernel, self.f, self.lanes
        with f.when(~later):
            self._fetch(point, kernel.keys, kernel.depth, keys.start, keys.length)
        with f.loop(keys.start, keys.stop, lanes) as first, f.loop(0, rows.length) as row:
            self._fetch(point, kernel.values, kernel.channel, first, lanes)
            products = [f.constant(0, "float", lanes)] * lanes
            for at in point.sweep(kernel.depth, lanes, values=products):
                address = queries.at(row, at.index(kernel.depth)).address
                mask = f.constant(1, "i1", lanes) if at.mask is None else at.mask
                query = read_masked(address, "float", mask, True)
                for n in range(lanes):
                    key = at.at({keys.var: least(first + n, keys.stop - 1)}).operand(kernel.keys)
                    products[n] = select(mask, fma(query, key, products[n]), products[n])
            scores = functools.reduce(operator.add, transposed(products))
            write(self.scores.at(row, first - keys.start).address, scores)
        self._softmax(point, rows.start, f.constant(0), rows.length, keys, later)
        width = self.mixer.width
        with f.loop(0, keys.length, _DECODED_KEYS) as first, f.loop(0, rows.length) as row:
            self._fetch(point, kernel.keys, kernel.depth, keys.stop + first, _DECODED_KEYS)
            for at in point.sweep(kernel.channel, width):
                address = self.results.at(row, at.index(kernel.channel)).address
                total = [f.constant(0, "float", width)]
                with f.loop(first, least(first + _DECODED_KEYS, keys.length), 1, total) as position:
                    value = at.at({keys.var: keys.start + position}).operand(kernel.values)
                    total[0] = fma(read(self.scores.at(row, position).address), value, total[0])
                earlier = select(later | (first > 0), read(address, "float", width), 0)
                write(address, total[0] + earlier)

    def _fetch(self, point: Point, operand: Scalar, along: Var, start: Int, count: Int) -> None:
        """Prefetches so many keys or values."""
        key = self.kernel.key
        with self.f.loop(start, least(start + count, point.index(key.extent))) as position:
            for load in accesses([operand]):
                is_plain = isinstance(load, Load) and key in load.free and not load.when
                if is_plain and run_stride(load.offset, along, 1) == 1:
                    address = point.at({key: position, along: 0}).address(load.buffer, load.offset)
                    for line in range(0, _static(along) * load.buffer.dtype.itemsize, LINE_BYTES):
                        prefetch(address.offset(line, "i8"))
