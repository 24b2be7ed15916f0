"""The score formula of an attention kernel: its code, and the keys that it is known to hide."""

from __future__ import annotations

import math

from jitnn.codegen.cuda.indices import Binding, Local
from jitnn.codegen.cuda.sweeps import Axis, Supplied, Sweep, early_loads
from jitnn.codegen.cuda.vectors import Run
from jitnn.codegen.cuda.writer import WARP, Writer
from jitnn.ir.dtypes import F32, FLOATS, I64
from jitnn.ir.index import Index, Lookup, stride
from jitnn.ir.kernel import ACCUMULATOR, AttentionKernel
from jitnn.ir.scalar import Call, Cast, Const, Holds, IndexValue, Scalar, Select
from jitnn.ir.terms import Term, substitute, walk

_MASK_REGISTERS = 32
_LARGEST_OFFSET = 1 << 24
_LARGEST_DIVISOR = 1e30


class Scores:
    """Turns a warp's products into scores where they lie. Its rows and keys are the axes given."""

    def __init__(self, writer: Writer, score: Scalar, rows: Axis, keys: Axis) -> None:
        self.writer, self.keys = writer, keys
        self.product = Supplied(ACCUMULATOR, (rows.var, keys.var))
        self.score = substitute(_without_divisions(score), {ACCUMULATOR: self.product})
        writer.keep_rounded(self.score)
        i, lane, tiles = (
            Local("i", rows.length * keys.length // WARP),
            writer.thread % WARP,
            keys.length // 8,
        )
        places = {  # The layout of an accumulator, from mma.cuh.
            rows: i // (4 * tiles) * 16 + i // 2 % 2 * 8 + lane // 4,
            keys: i // 4 % tiles * 8 + lane % 4 * 2 + i % 2,
        }
        self.sweep = Sweep(writer, i, places, Run(keys.var))
        self._held: dict[Term, str] = {}

    def load_ahead(self) -> None:
        """Issue the loads of a mask or bias, whose latency the product then hides."""
        self._held = self.sweep.preload(early_loads([self.score]), _MASK_REGISTERS)

    def write(self) -> None:
        writer = self.writer
        with self.sweep.loop():
            writer.known.update({**self._held, self.product: "scores[i]"})
            score = writer.scalars([self.score])[0]
            if inside := self.sweep.inside([self.keys]):
                inside = writer.let("bool", "inside", inside)
                writer.line(f"scores[i] = {inside} ? {score.within(Binding.LOGIC)} : -INF;")
            else:
                writer.line(f"scores[i] = {score.code};")


def _without_divisions(score: Scalar) -> Scalar:
    """A division costs more than all the rest of a score, so scale by the reciprocal instead."""
    for term in walk([score]):
        match term:
            case Call("div", (x, Const(value=divisor))) if term.dtype == F32 and (
                1 / _LARGEST_DIVISOR < abs(divisor) < _LARGEST_DIVISOR
            ):
                return _without_divisions(substitute(score, {term: x * (1 / divisor)}))
    return score


def last_visible_key(kernel: AttentionKernel, last_row: Index) -> Index | None:
    """A key past which all scores are -inf, for rows up to `last_row`, as under a causal mask."""
    for condition in _needed_to_be_seen(kernel.score):
        slope = stride(condition, kernel.row)
        is_plain = not any(isinstance(term, Lookup) for term in walk([condition]))
        if (
            stride(condition, kernel.key) == -1
            and isinstance(slope, int)
            and slope >= 0
            and is_plain
        ):
            return condition + kernel.key + slope * (last_row - kernel.row)
    return None


def _needed_to_be_seen(score: Scalar) -> list[Index]:
    """Expressions that are at least zero wherever the score is not -inf."""
    match score:
        case Select(condition, seen, Const(value=hidden)) if hidden == -math.inf:
            return _implied(condition, True) + _needed_to_be_seen(seen)
        case Select(condition, Const(value=hidden), seen) if hidden == -math.inf:
            return _implied(condition, False) + _needed_to_be_seen(seen)
        case Call("add", (first, second)):
            return _needed_to_be_seen(first) + _needed_to_be_seen(second)
        case Cast(operand) if operand.dtype in FLOATS:
            return _needed_to_be_seen(operand)
    return []


def _implied(condition: Scalar, outcome: bool) -> list[Index]:
    """Expressions that are at least zero wherever a condition has this outcome."""
    match condition:
        case Holds(conditions) if outcome:
            return list(conditions)
        case Call("not", (operand,)):
            return _implied(operand, not outcome)
        case Call(function, (first, second)) if function == ("and" if outcome else "or"):
            return _implied(first, outcome) + _implied(second, outcome)
        case Call("lt" | "le" as function, (first, second)):
            low, high = _as_index(first), _as_index(second)
            if low is not None and high is not None:
                margin = high - low - (function == "lt")
                return [margin if outcome else -1 - margin]
    return []


def _as_index(x: Scalar) -> Index | None:
    match x:
        case IndexValue(index):
            return index
        case Const() if x.dtype == I64 and abs(x.value) < _LARGEST_OFFSET:
            return int(x.value)
        case Call("add" | "sub" as function, operands):
            first, second = map(_as_index, operands)
            if first is not None and second is not None:
                return first + second if function == "add" else first - second
    return None
