"""Runs a padded batch's matmuls on its tokens alone, where that changes no token's results.

A padded position then gets a copy of another's result. The analysis follows those wrong elements
through the graph, and succeeds if each is hidden by the mask or stays at a padded position.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jitnn import ops
from jitnn.ir import scalar as sc
from jitnn.ir.dtypes import BOOL, FLOATS, compute_type
from jitnn.ir.graph import Point, Shape, broadcast_point, schedule
from jitnn.ir.index import Index, Var, free_variables, product
from jitnn.ir.terms import substitute
from jitnn.ops import Tensor
from jitnn.ops.attend import Attention, score_input
from jitnn.ops.builder import apply
from jitnn.ops.elementwise import Pointwise
from jitnn.ops.indexing import Sequential
from jitnn.ops.packed_rows import Padded, TakeRows
from jitnn.ops.products import Matmul
from jitnn.ops.reductions import RowOp
from jitnn.ops.views import Reshape
from jitnn.passes.attention import recognise_attention
from jitnn.passes.composites import recognise_composite
from jitnn.passes.inlining import KernelBuilder, Memory
from jitnn.passes.rewrite import attributed_to, rebuild, rewrite

_HIDING_BIAS = -1e4
"""The weakest that models add to a score to hide its key."""

Token = tuple[Index, Index]
"""A row of the batch, and a position in it."""


class Packing(NamedTuple):
    mask: Tensor
    """The model's own, as [batch, length]. It is 0 in the padding, which ends each row."""
    places: Tensor
    """Of each token in the flattened batch. Each row has at least one."""
    numbers: Tensor
    """Of each position's token among those, as [batch, length]."""
    is_token: Tensor
    """As [batch, length]."""


class _ReachesTokens(Exception):
    pass


def without_padding(marked: Sequence[Tensor]) -> Sequence[Tensor]:
    """For outputs that are marked as `Padded`. The marks go, whether or not it succeeds."""
    if (mark := next((x for x in marked if isinstance(x.op, Padded)), None)) is None:
        return marked
    assert isinstance(mark.op, Padded)
    outputs = [x.inputs[0] if isinstance(x.op, Padded) else x for x in marked]
    packing, cuts = Packing(*mark.inputs[1:]), mark.op.cuts
    whole = rewrite(rewrite(outputs, [recognise_composite]), [recognise_attention])
    analysis = _Analysis(packing.mask)
    try:
        for value in schedule(whole):
            analysis.visit(value)
    except _ReachesTokens:
        return outputs
    wrong = [x for x in whole if x in analysis.tokens]
    if not all(cuts and analysis.token_axes(x) == 2 for x in wrong):
        return outputs
    return rebuild(whole, _Packer(packing, analysis).rewritten)


def _axes(shape: Shape) -> Point:
    return broadcast_point([Var(f"axis{n}", size) for n, size in enumerate(shape)], shape)


def _is_projection(value: Tensor) -> bool:
    if not isinstance(value.op, Matmul):
        return False
    return value.inputs[1].is_constant and product(value.inputs[1].shape[:-2]) == 1


class _Probe(KernelBuilder):
    """Notes where a definition reads wrong values, and takes the mask to be 0 at `padded`."""

    def __init__(self, analysis: _Analysis, padded: Token | None = None) -> None:
        super().__init__(Memory())
        self._analysis, self._padded = analysis, padded
        self.read: set[Token] = set()

    def element(self, value: Tensor, point: Point, when: sc.Conditions) -> sc.Scalar:
        dtype = compute_type(value.dtype)
        if value is self._analysis.mask and point == self._padded and not when:
            return sc.const(0, dtype)
        if (token := self._analysis.token_at(value, point)) is not None:
            self.read.add(token)
        elif (
            value.is_constant
            or (self._padded and value in self._analysis.from_mask)
            or not value.needs_kernel
        ):
            return super().element(value, point, when)
        return sc.Hole(f"value{value.serial}", dtype)


class _Analysis:
    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.from_mask = {mask}
        """The values that follow from it by a few cheap steps."""
        self.tokens: dict[Tensor, Token] = {}
        """Over a value's `_axes`: its element can be wrong only if this token is padding."""

    def token_at(self, value: Tensor, point: Point) -> Token | None:
        if value not in self.tokens:
            return None
        pairs = zip(_axes(value.shape), point, strict=True)
        return substitute(self.tokens[value], {a: i for a, i in pairs if isinstance(a, Var)})

    def _rows(self, shape: Shape) -> dict[int, Token]:
        """The tokens of its rows, by the number of leading axes that hold the batch's."""
        (batch, length), axes = self.mask.shape, _axes(shape)
        if shape[:2] == (batch, length):
            return {2: (axes[0], axes[1])}
        return {1: (axes[0] // length, axes[0] % length)} if shape[:1] == (batch * length,) else {}

    def token_axes(self, value: Tensor) -> int | None:
        """2 or 1, if it is wrong just in its padded rows, as [batch, length, ...] or flattened."""
        rows = self._rows(value.shape)
        return next((count for count in rows if rows[count] == self.tokens.get(value)), None)

    def visit(self, value: Tensor) -> None:
        if value.is_constant or 0 in value.shape:
            return
        point, token = _axes(value.shape), None
        if any(x in self.tokens for x in value.inputs):
            is_attention = isinstance(value.op, Attention)
            token = self._of_attention(value, point) if is_attention else self._read(value, point)
        elif not (value.op.costly or isinstance(value.op, RowOp)) and self._reads_mask(value):
            self.from_mask.add(value)
        if token is None and _is_projection(value):
            rows = self._rows(value.shape[:-1])
            token = next(iter(rows.values()), None)
        if token is not None:
            self.tokens[value] = token

    def _read(self, value: Tensor, point: Point) -> Token | None:
        if isinstance(value.op, Sequential):
            raise _ReachesTokens
        probe = _Probe(self)
        value.op.element(point, probe.operands(value))
        tokens = {token for token in probe.read if token[1] != 0}  # No row starts with padding.
        if len(tokens) > 1 or not free_variables([*tokens]) <= free_variables(point):
            raise _ReachesTokens
        token = tokens.pop() if tokens else None
        if token and isinstance(value.op, Pointwise) and self._reads_mask(value):
            element = value.op.element(point, _Probe(self, token).operands(value))
            return None if _is_masked(element) else token
        return token

    def _reads_mask(self, value: Tensor) -> bool:
        return not self.from_mask.isdisjoint(value.inputs)

    def _of_attention(self, value: Tensor, point: Point) -> Token | None:
        assert isinstance(value.op, Attention)
        queries, keys, values, *extras = value.inputs
        *batch, row, _ = point
        key, depth = Var("key", keys.shape[-2]), Var("depth", keys.shape[-1])
        query = self.token_at(queries, (*batch, row, depth))
        read = {self.token_at(x, (*batch, key, depth)) for x in (keys, values)} - {None}
        if any(x in self.tokens for x in extras) or depth in free_variables([query or (), *read]):
            raise _ReachesTokens
        for token in read:
            score = value.op.score_at((*batch, row, key), _Probe(self, token).operands(value))
            if not _hides(score):
                raise _ReachesTokens
        return query


def _is_masked(element: sc.Scalar) -> bool:
    """As a term of a masked mean or maximum is."""
    if isinstance(element, sc.Call) and element.function == "mul":
        return any(isinstance(x, sc.Const) and x.value == 0 for x in element.operands)
    return isinstance(element, sc.Const)


def _hides(score: sc.Scalar) -> bool:
    match score:
        case sc.Const():
            return bool(score.value <= _HIDING_BIAS)
        case sc.Call("add", operands):
            return any(map(_hides, operands))
        case sc.Cast(operand) if operand.dtype in FLOATS:
            return _hides(operand)
        case sc.Select(test, first, second):
            return (_is(test, False) or _hides(first)) and (_is(test, True) or _hides(second))
    return False


def _is(test: sc.Scalar, outcome: bool) -> bool:
    match test:
        case sc.Call("not", (operand,)):
            return _is(operand, not outcome)
        case sc.Call("and" | "or" as function, operands):
            combine = any if outcome == (function == "or") else all
            return combine(_is(x, outcome) for x in operands)
    return isinstance(test, sc.Const) and test.value == outcome


class _Packer:
    """A packed value has its tokens in place of [batch, length], as [1, tokens], or flattened."""

    def __init__(self, packing: Packing, analysis: _Analysis) -> None:
        self._packing, self._analysis = packing, analysis
        self._packed: dict[Tensor, Tensor] = {}

    def rewritten(self, value: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        with attributed_to(value.origins):
            if isinstance(value.op, Attention):
                return self._attention(value, [new.get(x, x) for x in value.inputs])
            axes = self._analysis.token_axes(value)
            if axes is None or (packed := self._on_tokens(value, axes, new)) is None:
                return None
            self._packed[value], rest = packed, value.shape[axes:]
            rows = packed.reshape(*self._packing.places.shape, *rest)
            return apply(TakeRows(), rows, self._packing.numbers).reshape(value.shape)

    def _on_tokens(self, value: Tensor, axes: int, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        lead = (1, *self._packing.places.shape)[-axes:]
        packed = [x for x in value.inputs if x in self._packed]
        if isinstance(value.op, Reshape) and packed:
            return self._packed[packed[0]].reshape(*lead, *value.shape[axes:])
        is_by_rows = isinstance(value.op, Pointwise | RowOp) and packed
        if not (is_by_rows or (_is_projection(value) and value.ndim > axes)):
            return None
        if any(x.shape[:axes] != value.shape[:axes] or x.ndim != value.ndim for x in packed):
            return None

        def operand(x: Tensor) -> Tensor:
            if x in self._packed:
                return self._packed[x]
            shape = (1,) * (value.ndim - x.ndim) + x.shape
            x, rest = new.get(x, x), shape[axes:]
            if product(shape[:axes]) == 1:
                return x
            whole = ops.broadcast_to(x, value.shape[:axes] + rest)
            rows = whole.reshape(self._packing.mask.size, *rest)
            return apply(TakeRows(), rows, self._packing.places).reshape(*lead, *rest)

        if isinstance(value.op, Matmul):
            return apply(value.op, operand(value.inputs[0]), value.inputs[1])
        return apply(value.op, *map(operand, value.inputs))

    def _attention(self, value: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
        """Says in the plainest way which keys are needed. A padded query sees only the first."""
        op, tokens, is_token = value.op, self._analysis.tokens, self._packing.is_token
        assert isinstance(op, Attention)
        batch, length = is_token.shape
        for x in value.inputs[:2]:
            axes = _axes(x.shape)
            if x.ndim != 4 or x.shape[::2] != (batch, length) or tokens.get(x) != axes[::2]:
                return None
        is_first = (ops.arange(length) == 0)[None, None, None]
        masks = is_token[:, None, None], is_token[:, None, :, None], is_first
        key, query, first = (score_input(len(inputs) - 3 + n, BOOL) for n in range(len(masks)))
        score = sc.select(key & sc.call("or", query, first), op.score, -math.inf)
        return apply(dataclasses.replace(op, score=score), *inputs, *masks)
