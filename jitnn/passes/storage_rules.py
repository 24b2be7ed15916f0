"""When a value that no kernel's epilogue can take is worth a kernel of its own.

Otherwise it is inlined: each reader computes the elements it needs as it loads them.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from jitnn.ir import dtypes, sizes
from jitnn.ir.dtypes import F32, HALVES, I8
from jitnn.ir.index import product
from jitnn.ir.kernel import FEW_ROWS, accumulator_for
from jitnn.ops import Tensor
from jitnn.ops.attend import Attention
from jitnn.ops.barriers import Barrier
from jitnn.ops.builder import uniform_value
from jitnn.ops.elementwise import Bitcast, Cast, Pointwise
from jitnn.ops.indexing import Cumulative, Scatter, Take
from jitnn.ops.native import Native
from jitnn.ops.packed_rows import TakeRows
from jitnn.ops.products import Contraction, Matmul
from jitnn.ops.reductions import Normalize, RowOp
from jitnn.ops.views import Broadcast, Concat, Copy, Pad, Reshape, Transpose, View
from jitnn.ops.windows import Conv

MATRIX_TYPES = HALVES | dtypes.FLOAT8S | {F32, I8}
CHEAP = 4
"""The cost up to which computing a value again beats a trip through memory."""
MIN_CHANNELS = 8
"""With fewer, an image gains nothing from being channels-last."""
_LOOP_INVARIANT = 48
_ONE_TILE = 256
"""Up to this many columns, a matrix kernel loads each left element about once."""
_MIN_COLUMNS = 32
_MAX_WEIGHTS = 1 << 23
"""A larger product takes so long that a launch more or less makes no difference."""


def uses_matrix_kernel(value: Tensor) -> bool:
    """The tuned schedule declines other types, empty sums and depthwise convolution."""
    op = value.op
    if not isinstance(op, Contraction):
        return False
    left, right = value.inputs
    if left.dtype not in MATRIX_TYPES or 0 in left.shape:
        return False
    if dtypes.compute_type(value.dtype) != accumulator_for(left.dtype).dtype:
        return False
    depthwise = isinstance(op, Conv) and op.groups > 1 and right.shape[-2] in (1, 2)
    return not depthwise


def is_widening(value: Tensor) -> bool:
    return isinstance(value.op, Cast) and dtypes.covers(value.dtype, value.inputs[0].dtype)


def is_free(value: Tensor) -> bool:
    """Whether readers do better to load this value's input."""
    return isinstance(value.op, Reshape | Transpose) or is_widening(value)


def _passes_through(value: Tensor) -> bool:
    if isinstance(value.op, Pad):
        return bool(uniform_value(value.inputs[1]) == 0)
    if isinstance(value.op, Bitcast):
        return value.dtype in dtypes.FLOAT8S
    return isinstance(value.op, View | Barrier | TakeRows) and not isinstance(value.op, Copy)


def _gathers_single_elements(value: Tensor) -> bool:
    """Unlike a gather of rows, it checks and loads each element by itself."""
    varies = any(x.shape[-1:] not in ((), (1,)) for x in value.inputs[1:])
    return isinstance(value.op, Take) and varies


def own_cost(value: Tensor) -> int:
    if _passes_through(value) or not value.inputs:
        return 0
    if isinstance(value.op, Pointwise):
        on_positions = not value.needs_kernel and value.dtype not in dtypes.FLOATS
        return value.op.cost - on_positions
    if isinstance(value.op, Take) and not any(x.needs_kernel for x in value.inputs[1:]):
        return 1
    if _gathers_single_elements(value):
        return CHEAP + 1
    return len(value.inputs) - 1 if isinstance(value.op, Concat) else 3


class Demand(NamedTuple):
    """How a value is read, seen through any views."""

    readers: int = 0
    repeated: bool = False
    """Whether one reader loads an element many times."""
    loader_budget: int | None = None
    """The most that the matrix and attention kernels among its readers can afford to compute."""

    def __or__(self, other: Demand) -> Demand:
        budgets = [b for b in (self.loader_budget, other.loader_budget) if b is not None]
        readers = self.readers + other.readers
        return Demand(readers, self.repeated or other.repeated, min(budgets, default=None))


def _loader_budget(reader: Tensor, position: int) -> int:
    """A loader that computes gives up asynchronous copies, and repeats its work for each tile."""
    op = reader.op
    if not isinstance(op, Contraction):
        return 2 * CHEAP if position == 0 else 0
    extents = op.as_matrices(reader)
    if isinstance(op, Conv):
        channels = reader.inputs[1].shape[-2]
        if isinstance(channels, int) and channels < MIN_CHANNELS:
            return 1  # Too few channels to copy, in any case.
        if op.window.taps != op.window.strides:
            return 0
    across = extents.rows if position else extents.columns
    return CHEAP if isinstance(across, int) and across <= _ONE_TILE else 0


def _direct_demand(reader: Tensor, position: int) -> Demand:
    op, value = reader.op, reader.inputs[position]
    if uses_matrix_kernel(reader) or (isinstance(op, Attention) and position < 3):
        return Demand(1, False, _loader_budget(reader, position))
    if isinstance(op, Pointwise) or (isinstance(op, Take) and position):
        return Demand(1, value.size != reader.size)
    if isinstance(op, Concat) and isinstance(value.op, Copy):
        return Demand(1, repeated=True)  # A block of a long concatenation.
    return Demand(1, not isinstance(op, RowOp | Concat | Pad | Scatter | Cumulative | Native))


def demands(
    values: Sequence[Tensor], readers: Mapping[Tensor, list[Tensor]]
) -> dict[Tensor, Demand]:
    result: dict[Tensor, Demand] = {}
    for value in reversed(values):
        total = Demand()
        for reader in readers[value]:
            if _passes_through(reader):
                total |= result[reader] | Demand(repeated=isinstance(reader.op, Broadcast))
            else:
                position = next(i for i, x in enumerate(reader.inputs) if x is value)
                total |= _direct_demand(reader, position)
        result[value] = total
    return result


def loaders_of_norm(
    norm: Tensor, readers: Mapping[Tensor, list[Tensor]], delivered: Container[Tensor]
) -> list[Tensor]:
    """A norm with its gain and shift, if only products of a few rows read them, as in decoding.

    Those products compute them as they load, which saves a launch.
    """
    if not isinstance(norm.op, Normalize) or norm.op.axes != (norm.ndim - 1,):
        return []
    steps, products = [norm], []
    for step in steps:
        if step in delivered or step.shape[-1:] != norm.shape[-1:] or len(steps) > 2 * CHEAP:
            return []
        for reader in readers[step]:
            if any(x is not step and not x.is_constant for x in reader.inputs):
                return []
            if _is_small_projection(reader):
                products.append(reader)
            elif isinstance(reader.op, Pointwise | Reshape) and own_cost(reader) <= 1:
                steps.append(reader)
            else:
                return []
    same_rows = all(x.size == norm.size for x in steps)
    rows = product(norm.shape[:-1])
    return steps if products and same_rows and sizes.at_most(rows, FEW_ROWS) else []


def _is_small_projection(value: Tensor) -> bool:
    if not (isinstance(value.op, Matmul) and uses_matrix_kernel(value)):
        return False
    weights = value.inputs[1]
    if not weights.is_constant or weights.dtype not in dtypes.FLOATS:
        return False
    *batch, depth, columns = map(sizes.fixed, weights.shape)
    return product(batch) == 1 and columns >= _MIN_COLUMNS and depth * columns <= _MAX_WEIGHTS


def reason_to_store(value: Tensor, cost: int, demand: Demand) -> str | None:
    """`cost` is that of computing one element from stored values."""
    if (budget := demand.loader_budget) is not None and cost > budget:
        limit = f"costs {cost}, and its prologue may cost {budget}"
        limit = limit if budget else f"is inlined only into matmuls of up to {_ONE_TILE} columns"
        return f"a matmul or attention kernel would compute it again for each tile: it {limit}"
    if cost <= (_LOOP_INVARIANT if value.size == 1 else CHEAP):
        return None
    limit = f"it costs {cost} operations, and up to {CHEAP} are repeated"
    if demand.repeated:
        return f"its reader would compute each element many times: {limit}"
    return (
        f"{demand.readers} readers would each compute it: {limit}" if demand.readers > 1 else None
    )
