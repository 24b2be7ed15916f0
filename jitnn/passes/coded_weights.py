"""Keeps 8- and 4-bit weights as codes, which a matmul expands as it loads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jitnn.ir import scalar as sc
from jitnn.ir.codes import words, zero_and_scale
from jitnn.ir.dtypes import (
    BF16,
    F16,
    F32,
    FLOATS,
    I8,
    I32,
    U8,
    U16,
    Array,
    DType,
    compute_type,
    value_range,
)
from jitnn.ir.evaluate import evaluate_scalar
from jitnn.ir.graph import broadcast_point, schedule, topological
from jitnn.ir.index import FloorDiv, Index, Var, flatten, free_variables, product
from jitnn.ir.kernel import WeightLayout
from jitnn.ir.names import suffixed
from jitnn.ir.plan import Role, Slot
from jitnn.ir.terms import substitute, walk
from jitnn.ops import Tensor
from jitnn.ops.builder import contents, make_constant, uniform_value
from jitnn.ops.elementwise import Cast, Pointwise
from jitnn.ops.products import Matmul
from jitnn.ops.views import Concat, Reshape, Transpose, View
from jitnn.passes import layout
from jitnn.passes.algebra import function_of
from jitnn.passes.inlining import KernelBuilder
from jitnn.passes.weight_quantization import BLOCK, MIDDLE_BYTE, MIN_WEIGHTS, Quantized, quantize

_MIN_BLOCK = 8
"""With fewer codes for each scale, the scales would outweigh them."""


class _Matrix(NamedTuple):
    """`(codes - zero) * scale` in float32, under reshapes, transposes and casts."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    above: list[Tensor]
    """Those operations, from the product up."""

    def arranged(self, array: Array) -> Array:
        """Something that broadcasts to the codes, as [depth, column]."""
        array = np.broadcast_to(array, cast(Any, self.codes.shape))
        for value in self.above:
            if isinstance(value.op, View):
                array = cast(Array, value.op.fold([array], cast(Any, value.shape)))
        return array.reshape(array.shape[-2:])

    def block(self, parameter: Tensor, shape: tuple[int, int]) -> int:
        """How many steps of the depth share each element of a scale or zero point."""
        depth = Var("depth", shape[0])
        rank = (self.above[-1] if self.above else self.codes).ndim
        point: tuple[Index, ...] = (*[0] * (rank - 2), depth, Var("column", shape[1]))
        for value in reversed(self.above):
            if isinstance(value.op, View):
                point = value.op.source(point, value.inputs[0].shape)
        point = broadcast_point(point, parameter.shape)
        while isinstance(parameter.op, View | Cast):
            if isinstance(parameter.op, View):
                point = parameter.op.source(point, parameter.inputs[0].shape)
            (parameter,) = parameter.inputs
        divisors = [t.divisor for t in walk(point) if type(t) is FloorDiv and t.dividend is depth]
        block = min(cast(list[int], divisors), default=shape[0])
        blocks, within = Var("block", -(-shape[0] // block)), Var("within", block)
        shared = within not in free_variables(substitute(point, {depth: blocks * block + within}))
        return block if shared else 1

    def blocks(self, depth: int) -> list[int]:
        shape = depth, cast(int, self.codes.size) // depth
        return [self.block(x, shape) for x in (self.scale, self.zero) if x is not None]

    @property
    def code_range(self) -> tuple[int, int]:
        return _code_range(self.codes)

    @property
    def only_zero(self) -> float | None:
        """The zero point, if all codes share it."""
        return 0 if self.zero is None else uniform_value(self.zero)

    def read_codes(self) -> Array:
        return self.arranged(contents(self.codes))

    def read_scales(self, block: int) -> Array:
        return self.arranged(contents(self.scale))[::block]

    def read_zeros(self, block: int) -> Array:
        return self.arranged(np.zeros((), F32) if self.zero is None else contents(self.zero))[
            ::block
        ]


class _Rounded:
    """Likewise, for float weights that the option `weights` has quantised."""

    def __init__(self, floats: Tensor, bits: int, above: list[Tensor]) -> None:
        self.floats, self.bits, self.above = floats, bits, above
        self.code_range = 0, (1 << bits) - 1
        self.only_zero = MIDDLE_BYTE if bits == 8 else None
        self._unread: dict[str, Array] = {}

    def _replace(self, above: list[Tensor]) -> _Rounded:
        return _Rounded(self.floats, self.bits, above)

    def blocks(self, depth: int) -> list[int]:
        return [BLOCK]

    def _read(self, part: str) -> Array:
        """All parts are worked out together, and each is kept only until it is read."""
        if part not in self._unread:
            floats = contents(self.floats)
            self._unread = quantize(floats.reshape(floats.shape[-2:]), self.bits)._asdict()
            if self.only_zero is not None:
                del self._unread["zeros"]
        return self._unread.pop(part)

    def _blocks_at(self, block: int) -> Array:
        return np.arange(0, cast(int, self.floats.shape[-2]), block) // BLOCK

    def read_codes(self) -> Array:
        return self._read("codes")

    def read_scales(self, block: int) -> Array:
        return self._read("scales")[self._blocks_at(block)]

    def read_zeros(self, block: int) -> Array:
        if self.only_zero is None:
            return self._read("zeros")[self._blocks_at(block)]
        shape = len(self._blocks_at(block)), cast(int, self.floats.shape[-1])
        return np.full(shape, self.only_zero, F32)


def _matrices(weights: Tensor) -> list[_Matrix | _Rounded] | None:
    """Side by side, as merged projections are."""
    above: list[Tensor] = []
    value = weights
    while isinstance(value.op, Reshape | Transpose | Cast) and value.inputs[0].dtype in FLOATS:
        above.insert(0, value)
        (value,) = value.inputs
    if any(step.dtype not in FLOATS for step in above):
        return None
    if isinstance(value.op, Concat) and value.op.axis == value.ndim - 1:
        parts = [_matrices(part) for part in value.inputs]
        if any(isinstance(step.op, View) for step in above) or not all(parts):
            return None
        casts = [step for step in above if isinstance(step.op, Cast)]
        return [m._replace(above=m.above + casts) for part in parts for m in part or ()]
    if isinstance(value.op, Quantized) and not any(isinstance(x.op, View) for x in above):
        return [_Rounded(value.inputs[0], value.op.bits, above)]
    if function_of(value) != "mul" or value.dtype != F32:
        return None
    for steps, scale in (value.inputs, value.inputs[::-1]):
        steps, zero = steps.inputs if function_of(steps) == "sub" else (steps, None)
        widened = isinstance(steps.op, Cast) and steps.inputs[0].dtype in (I8, U8)
        if widened and steps.shape == value.shape:
            return [_Matrix(steps.inputs[0], scale, zero, above)]
    return None


def _is_one_matrix(weights: Tensor) -> bool:
    size = weights.size
    return isinstance(size, int) and size >= MIN_WEIGHTS and product(weights.shape[:-2]) == 1


def keep_as_weights(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Expanded codes outgrow what is folded, and would otherwise be computed in every call."""
    for value in schedule(outputs):
        if isinstance(value.op, Matmul) and not value.is_constant:
            weights = value.inputs[1]
            if _is_one_matrix(weights) and _matrices(weights):
                make_constant(weights)
    return outputs


def _code_range(codes: Tensor) -> tuple[int, int]:
    """What the operations that unpack the codes can give, found without running them on all."""
    while isinstance(codes.op, View):
        (codes,) = codes.inputs
    if function_of(codes) == "and":
        masks = [mask for x in codes.inputs if (mask := uniform_value(x)) is not None]
        if masks and masks[0] >= 0:
            return 0, masks[0]
    steps = topological([codes], lambda value: isinstance(value.op, Pointwise))
    sources = [x for x in steps if not isinstance(x.op, Pointwise) and x.size != 1]
    if len(sources) != 1 or sources[0].dtype not in (I8, U8):
        return cast(tuple[int, int], value_range(codes.dtype))
    byte, every_byte = Var("byte", 256), sc.Buffer(0, sources[0].dtype, 256)
    scalars = {sources[0]: sc.load(every_byte, byte)}
    for x in steps:
        if isinstance(x.op, Pointwise):
            scalars[x] = x.op.compute(*[scalars[operand] for operand in x.inputs])
        elif x is not sources[0]:
            scalars[x] = sc.const(contents(x).item(), compute_type(x.dtype))
    given = {every_byte: np.arange(256).astype(every_byte.dtype)}
    values = evaluate_scalar(scalars[codes], given, [byte])
    return int(values.min()), int(values.max())


def coded_element(
    weights: Tensor,
    depth: Index,
    column: Index,
    builder: KernelBuilder,
    weight_layout: Callable[[DType, int, int, int], WeightLayout],
) -> sc.Scalar | None:
    """An element of a matmul's constant right input, if that is worth keeping as codes.

    Codes are stored unsigned, with the zero points shifted to match. Two 4-bit codes that follow
    each other in depth share a byte. The layout for uint8 is that of codes. If it has groups, and
    whole `BLOCK`s share a scale, the generator multiplies such blocks as integers.
    """
    matrices = _matrices(weights) if _is_one_matrix(weights) else None
    if not matrices:
        return None
    depths, columns = cast(tuple[int, int], weights.shape[-2:])
    blocks = [size for matrix in matrices for size in matrix.blocks(depths)]
    block = math.gcd(*[size for size in blocks if size < depths]) or depths
    casts = {tuple(x.dtype for x in m.above if isinstance(x.op, Cast)) for m in matrices}
    if block < _MIN_BLOCK or len(casts) > 1:
        return None
    ranges = [matrix.code_range for matrix in matrices]
    low = min(least for least, _ in ranges)
    span = max(most for _, most in ranges) - low
    if span > 255:
        return None
    per_byte = 2 if span < 16 else 1
    column_bytes = -(-depths // per_byte)
    panel, multiple, group, *_ = weight_layout(U8, columns, column_bytes, column_bytes)
    in_blocks = group > 1 and (block % BLOCK == 0 or block == depths)
    code_layout = (
        WeightLayout(panel, BLOCK // per_byte, group)
        if in_blocks
        else WeightLayout(panel, multiple)
    )

    def stored(name: str, dtype: DType, step: int, make: Callable[[], Array]) -> sc.Scalar:
        """An array with a row for each `step` steps of the depth."""
        wanted = code_layout if dtype == U8 else WeightLayout(panel, 1)
        shape, group = layout.packed_shape(1, -(-depths // step), columns, wanted), wanted.group
        key = weights.fingerprint, name, shape, group

        def packed() -> Array:
            return layout.packed(make().astype(dtype, copy=False)[None], shape, wanted)

        slot, row = Slot(Role.WEIGHT, dtype, product(shape), key, packed, weights), depth // step
        slot.name = suffixed(weights.name or "weight", name)
        point = 0, column // panel, row // group, column % panel, row % group
        offset = flatten(point, (*shape[:2], shape[2] // group, panel, group))
        return sc.load(builder.buffer(slot), offset)

    def codes() -> Array:
        unsigned = np.hstack([m.read_codes().view(U8) - U8.type(low % 256) for m in matrices])
        if per_byte == 1:
            return unsigned
        even = np.pad(unsigned, [(0, 1), (0, 0)]) if depths % 2 else unsigned
        return cast(Array, even[0::2] | even[1::2] * U8.type(16))

    def zeros() -> Array:
        return cast(Array, np.hstack([m.read_zeros(block) for m in matrices], dtype=F32) - low)

    def scales() -> Array:
        result = np.hstack([m.read_scales(block) for m in matrices], dtype=F32)
        if weights.dtype == F16:
            # Codes that are rounded here have their zero point among them.
            steps = span if rounded else span + abs(zeros())
            if (steps * abs(result) > 65504).any():
                contents(weights)  # It raises if narrowing does overflow.
        return result

    code = stored("codes", U8, per_byte, codes)
    if per_byte == 2:
        code = sc.cast(code, I32)
        code = sc.select(sc.holds([depth % 2 - 1]), sc.call("shr", code, 4), code & 15)
    rounded = all(isinstance(matrix, _Rounded) for matrix in matrices)
    if rounded and per_byte == 2:
        kind = U16 if in_blocks else F32
        word = stored("words", kind, block, lambda: words(zeros(), scales(), kind))
        zero, scale = zero_and_scale(word)
    else:
        fills = {matrix.only_zero for matrix in matrices}
        fill = fills.pop() if len(fills) == 1 else None
        zero = stored("zeros", F32, block, zeros) if fill is None else sc.const(fill - low, F32)
        is_short = rounded and in_blocks
        scale = sc.cast(stored("scales", BF16 if is_short else F32, block, scales), F32)
    element = (sc.cast(code, F32) - zero) * scale
    for dtype in casts.pop():
        element = sc.cast(element, dtype)
    return element
