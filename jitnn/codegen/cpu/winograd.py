"""3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a 4x4 tile of pixels, not 144.

Weights keep their usual layout and are transformed as they are used, which reads a quarter of the
memory that storing them transformed would. The transforms smear an infinity or a NaN over its
whole tile, so a tile that comes out with one is computed again directly.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitnn.codegen.cpu.arithmetic import element_of, widen
from jitnn.codegen.cpu.builder import Int, Value, any_lane, ceil_div, fma, least, most, select
from jitnn.codegen.cpu.convolution import Window3x3
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.matmul import few_tasks, packed_address
from jitnn.codegen.cpu.memory import read, write
from jitnn.codegen.cpu.microkernel import Matrix, Microkernel, Prefetch
from jitnn.codegen.cpu.multipliers import ROWS, Multiplier, panel_width
from jitnn.codegen.cpu.point import Point
from jitnn.ir import index, sizes
from jitnn.ir.index import Size
from jitnn.ir.kernel import ACCUMULATOR, MatmulKernel

# The polynomials are evaluated at 0, +-A, +-B and infinity. These round about three times less
# than the textbook's 1 and 2, and all their products are still exact in binary.
_A, _B = 0.625, 1.5
_PLANES = 36
_CHANNEL_BLOCK = 64
_PANEL_FLOATS = 2048
_SUM_FLOATS = 64 << 10
_INPUT_FLOATS = 256 << 10
_SKEW = 16
"""Floats between planes, so that the same place in each falls in another set of the cache."""


def _spread_input(d: Sequence[Value]) -> list[Value]:
    def end(low: Value, middle: Value, high: Value) -> Value:
        return fma(low, (_A * _B) ** 2, fma(middle, -(_A**2 + _B**2), high))

    def pair(own: float, other: float) -> list[Value]:
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        return [fma(odd, own, even), fma(-odd, own, even)]

    return [end(*d[0::2]), *pair(_A, _B), *pair(_B, _A), end(*d[1::2])]


def _spread_weights(g: Sequence[Value]) -> list[Value]:
    def pair(at: float) -> list[Value]:
        even = fma(g[2], at**2, g[0])
        return [fma(g[1], at, even), fma(-g[1], at, even)]

    return [g[0], *pair(_A), *pair(_B), g[2]]


def _gather_output(m: Sequence[Value]) -> list[Value]:
    """It also divides by the interpolation's denominators, which the weights are spared."""
    a, b = 0.5 / (_A**2 * (_A**2 - _B**2)), 0.5 / (_B**2 * (_B**2 - _A**2))
    sum_a, sum_b, gap_a, gap_b = m[1] + m[2], m[3] + m[4], m[1] - m[2], m[3] - m[4]
    return [
        fma(sum_a, a, fma(sum_b, b, m[0] * (_A * _B) ** -2)),
        fma(gap_a, a * _A, gap_b * (b * _B)),
        fma(sum_a, a * _A**2, sum_b * (b * _B**2)),
        fma(gap_a, a * _A**3, fma(gap_b, b * _B**3, m[5])),
    ]


def is_wide_enough(channels: Size, filters: Size) -> bool:
    return isinstance(channels, int) and isinstance(filters, int) and min(channels, filters) >= 16


def pays(kernel: MatmulKernel, window: Window3x3) -> bool:
    """Whether there are enough channels, filters and pixels to outweigh the transforms."""
    if not is_wide_enough(kernel.channels, kernel.column.extent):
        return False
    axes = zip((window.y, window.x), window.dilations, strict=True)
    return all(sizes.at_most(5 * gap, var.extent) for var, gap in axes)


class Winograd:
    """A unit of work is a block of tiles times a panel of filters."""

    def __init__(self, frame: Frame, kernel: MatmulKernel, window: Window3x3) -> None:
        self.frame, self.kernel, self.window, self.f = frame, kernel, window, frame.function
        self.origin, self.lanes = Point(frame), frame.machine.lanes
        assert isinstance(kernel.channels, int)
        self.channels = kernel.channels
        self.width = panel_width(frame.machine, kernel.column.extent)
        self.down, self.across = window.dilations
        self.grid = [
            window.image.extent,
            index.ceil_div(window.y.extent, 4 * self.down) * self.down,
            index.ceil_div(window.x.extent, 4 * self.across) * self.across,
        ]
        tiles = index.product(self.grid)
        self.micro = Microkernel(Multiplier(frame.machine), self.width, tiles)
        self.block = min(
            _CHANNEL_BLOCK, _PANEL_FLOATS // self.width, self.channels + -self.channels % self.lanes
        )
        blocks = -(-self.channels // self.block)
        fitting = _INPUT_FLOATS // (_PLANES * ROWS * blocks * self.block)
        self.row_tiles = max(min(fitting, _SUM_FLOATS // (_PLANES * ROWS * self.width)), 3)
        if isinstance(self.micro.total_rows, int):
            self.row_tiles = min(self.row_tiles, -(-self.micro.total_rows // ROWS))

        def planes(count: int, floats: int) -> Matrix:
            return Matrix(frame.scratch(count * (floats + _SKEW)), floats + _SKEW)

        self.inputs = planes(blocks * _PLANES, self.row_tiles * ROWS * self.block)
        self.weights = planes(_PLANES, self.block * self.width)
        self.sums = planes(_PLANES, self.row_tiles * ROWS * self.width)

    def emit(self) -> Size:
        f, kernel, threads = self.f, self.kernel, self.frame.machine.threads
        tiles, batches = map(self.origin.index, (self.micro.total_rows, kernel.batch.extent))
        panels = ceil_div(self.origin.index(kernel.column.extent), self.width)
        row_tiles = ceil_div(tiles, ROWS)
        enough = least(row_tiles, ceil_div(threads, batches * panels))
        blocks = most(ceil_div(row_tiles, self.row_tiles), enough)
        for (batch, block), first, last in self.frame.share([batches, blocks, panels]):
            point = self.origin.at({kernel.batch: batch})
            start, stop = (row_tiles * (block + i) // blocks * ROWS for i in (0, 1))
            count = least(stop, tiles) - start
            with f.loop(0, count) as tile:
                self._transform_input(point, start + tile, tile)
            with f.loop(first, last) as panel:
                with f.loop(0, self.channels, self.block) as channel:
                    self._multiply(point, panel, channel, count)
                with f.loop(0, count) as tile:
                    self._finish(point, start + tile, tile, panel)
        return few_tasks(kernel, self.frame.machine)

    def _corner(self, tile: Value) -> tuple[Value, Value, Value]:
        """With a dilation, a tile's pixels lie that far apart, and other tiles fill the gaps."""
        _, down, across = map(self.origin.index, self.grid)
        top, left = (
            number * 4 if gap == 1 else number * 4 - number % gap * 3
            for number, gap in ((tile // across % down, self.down), (tile % across, self.across))
        )
        return tile // (down * across), top, left

    def _inputs(self, channel: Value, plane: Int) -> Matrix:
        return Matrix(self.inputs.at(channel // self.block * _PLANES + plane).address, self.block)

    def _transform_input(self, point: Point, tile: Value, slot: Value) -> None:
        """Where a tile overhangs the image it repeats the edge, which reaches no stored pixel."""
        f, window, lanes = self.f, self.window, self.lanes
        image, top, left = self._corner(tile)
        height, width = (point.index(var.extent) for var in (window.padded_y, window.padded_x))
        halfway = Matrix(self.frame.scratch(_PLANES * self.block), self.block)
        with f.loop(0, self.channels, self.block) as start:
            stop = least(start + self.block, self.channels)
            with f.loop(0, 6) as i:
                line = point.at(
                    {window.image: image, window.padded_y: least(top + i * self.down, height - 1)}
                )
                for at in line.sweep(window.channel, lanes, start, stop):
                    pixels = [
                        at.at({window.padded_x: least(left + j * self.across, width - 1)})
                        for j in range(6)
                    ]
                    to = halfway.at(i * 6, at.index(window.channel) - start)
                    for j, x in enumerate(_spread_input([p.operand(window.pixel) for p in pixels])):
                        write(to.at(j).address, x)
            with f.loop(0, 6) as dx, f.loop(0, stop - start, lanes) as channel:
                source = halfway.at(dx, channel)
                column = [read(source.at(6 * i).address, "float", lanes) for i in range(6)]
                to = self._inputs(start, dx).at(slot, channel)
                for row, x in enumerate(_spread_input(column)):
                    write(to.at(0, 6 * row * self.inputs.stride).address, x)

    def _weight(self, point: Point, panel: Value, tap: Int, channel: Value, column: Int) -> Value:
        dtype = self.kernel.right.dtype
        start = packed_address(point, self.kernel, panel, channel).offset(column, element_of(dtype))
        address = start.offset(tap * self.channels * self.width, element_of(dtype))
        return widen(read(address, element_of(dtype), self.lanes), dtype, self.frame.machine)

    def _multiply(self, point: Point, panel: Value, start: Value, count: Int) -> None:
        f, depth = self.f, least(self.channels - start, self.block)
        used = self._used_columns(panel)
        with f.loop(0, depth) as k, f.loop(0, used, self.lanes) as lane:
            position = k * self.width + lane
            taps = [self._weight(point, panel, tap, start, position) for tap in range(9)]
            to = self.weights.at(0, position)
            columns = [_spread_weights(taps[dx::3]) for dx in range(3)]
            for i, line in enumerate(zip(*columns, strict=True)):
                for j, x in enumerate(_spread_weights(line)):
                    write(to.at(6 * i + j).address, x)
        onward = start + self.block < self.channels
        following = select(onward, panel, panel + 1), select(onward, start + self.block, 0)
        row_tiles = ceil_div(count, ROWS)
        with f.loop(0, _PLANES) as plane, f.loop(0, count, ROWS) as row:
            tap = plane // 4 * self.channels
            ahead = Prefetch(
                packed_address(point, self.kernel, following[0], following[1] + tap),
                plane % 4 * row_tiles + row // ROWS,
                row_tiles * (16 // self.kernel.right.dtype.itemsize),
            )
            sums = Matrix(self.sums.at(plane).address, self.width).at(row)
            left, right = self._inputs(start, plane).at(row), self.weights.at(plane).address
            for width in self.micro.used_columns(f, self.kernel.column.extent, used):
                operands = left, least(count - row, ROWS), right, depth
                self.micro.multiply(*operands, sums, start > 0, ahead, width)

    def _used_columns(self, panel: Value) -> Int:
        total = self.kernel.column.extent
        last = self.micro.last_columns(total)
        if last == self.width or sizes.at_most(total, self.width):
            return last
        return select(panel * self.width + last >= self.origin.index(total), last, self.width)

    def _finish(self, point: Point, tile: Value, slot: Value, panel: Value) -> None:
        f, window, column = self.f, self.window, self.kernel.column
        width = min(self.width, 2 * self.lanes)
        image, top, left = self._corner(tile)
        rows = least(ceil_div(point.index(window.y.extent) - top, self.down), 4)
        columns = least(ceil_div(point.index(window.x.extent) - left, self.across), 4)
        point = point.at({window.image: image})
        halfway = Matrix(self.frame.scratch(24 * self.width), self.width)
        results = Matrix(self.frame.scratch(16 * self.width), self.width)
        used = self._used_columns(panel)
        with f.loop(0, 6) as i, f.loop(0, used, self.lanes) as lane:
            source = self.sums.at(6 * i, slot * self.width + lane)
            line = [read(source.at(j).address, "float", self.lanes) for j in range(6)]
            for j, x in enumerate(_gather_output(line)):
                write(halfway.at(4 * i, lane).at(j).address, x)
        total = [f.constant(0, "float", self.lanes)]
        with f.loop(0, 4, 1, total) as part, f.loop(0, used, self.lanes, total) as lane:
            position = part * self.width + lane
            source = halfway.at(0, position)
            line = [read(source.at(4 * i).address, "float", self.lanes) for i in range(6)]
            y = _gather_output(line)
            for row, x in enumerate(y):
                write(results.at(0, position).at(4 * row).address, x)
            total[0] += (y[0] + y[1]) + (y[2] + y[3])
        spoiled = any_lane((total[0] - total[0]).is_nan())
        with f.when(spoiled), f.loop(0, rows) as dy, f.loop(0, columns) as dx:
            self._directly(
                point, panel, top + dy * self.down, left + dx * self.across, results.at(4 * dy + dx)
            )
        start = panel * self.width
        for at in point.sweep(
            column, width, start, least(start + self.width, point.index(column.extent))
        ):
            with f.loop(0, rows) as dy, f.loop(0, columns) as dx:
                place = results.at(4 * dy + dx, at.index(column) - start)
                pixel = at.at({window.y: top + dy * self.down, window.x: left + dx * self.across})
                pixel.given({ACCUMULATOR: read(place.address, "float", width)}).store(window.stores)

    def _directly(self, point: Point, panel: Value, y: Value, x: Value, to: Matrix) -> None:
        f, window = self.f, self.window
        with f.loop(0, self.width, self.lanes) as lane:
            total = [f.constant(0, "float", self.lanes)]
            with f.loop(0, 9 * self.channels, 1, total) as k:
                tap, channel = k // self.channels, k % self.channels
                place = {
                    window.padded_y: y + tap // 3 * self.down,
                    window.padded_x: x + tap % 3 * self.across,
                }
                pixel = point.at(place | {window.channel: channel}).operand(window.pixel)
                total[0] = fma(pixel, self._weight(point, panel, 0, k, lane), total[0])
            write(to.at(0, lane).address, total[0])
