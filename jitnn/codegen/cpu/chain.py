"""Back-to-back products of small weights: a block of rows passes them all within the cache."""

from __future__ import annotations

from jitnn.codegen.cpu.analysis import points, task_count
from jitnn.codegen.cpu.arithmetic import stored_element
from jitnn.codegen.cpu.builder import ceil_div, least
from jitnn.codegen.cpu.frame import Frame
from jitnn.codegen.cpu.matmul import Matmul, as_stored
from jitnn.codegen.cpu.multipliers import ROWS, multiplier_of
from jitnn.codegen.cpu.point import Point
from jitnn.codegen.cpu.staging import Span
from jitnn.ir import sizes
from jitnn.ir.index import Size
from jitnn.ir.kernel import WIDEST_CHAIN, ChainKernel, Store
from jitnn.ir.scalar import Buffer, load

_MAX_WEIGHTS = 1 << 16
_TILES = 8


def fits_in_cache(chain: ChainKernel) -> bool:
    """Convolutions with windows have better schedules of their own."""
    weights = sum(points([layer.column, layer.depth]) for layer in chain.layers)
    is_plain = chain.layers[0].channels == chain.layers[0].depth.extent
    widest = max(sizes.fixed(layer.column.extent) for layer in chain.layers)
    return is_plain and widest <= WIDEST_CHAIN and sizes.fixed(weights) <= _MAX_WEIGHTS


def chain_kernel(frame: Frame, chain: ChainKernel) -> Size:
    layers, hidden = list(chain.layers), list[tuple[Buffer, int]]()
    for n, value in enumerate(chain.hidden):
        before, after = layers[n : n + 2]
        width = sizes.fixed(before.column.extent)
        buffer = frame.scratch_buffer(value.dtype, _TILES * ROWS * width)
        store = Store(buffer, before.row * width + before.column, value)
        layers[n] = before.changed(stores=(store,))
        layers[n + 1] = after.changed(left=load(buffer, after.row * width + after.depth))
        hidden.append((buffer, width))
    layers = [as_stored(frame.machine, layer) for layer in layers]
    products = [Matmul(frame, x, multiplier_of(frame.machine, x)) for x in layers]
    f, origin, scratch = frame.function, Point(frame), dict(frame.addresses)
    rows, tiles = products[0].rows, min(_TILES, *[product.tiles for product in products])
    for _, first, last in frame.share([ceil_div(rows, ROWS)]):
        with f.loop(first, last, tiles) as tile:
            start, stop = tile * ROWS, least(least(tile + tiles, last) * ROWS, rows)
            for buffer, width in hidden:
                # Offsets count from the matrix's first row, and the scratch from the block's.
                frame.addresses[buffer] = scratch[buffer].offset(
                    start * -width, stored_element(buffer.dtype)
                )
            for product in products:
                kernel, panels = product.kernel, ceil_div(product.columns, product.width)
                block = Span(kernel.row, start, stop)
                product.block(origin.at({kernel.batch: 0}), block, f.lift(0), f.lift(panels))
    work = sum(points([x.row, x.column]) * (x.depth.extent + 8) for x in layers)
    return task_count(work, frame.machine.lanes)
