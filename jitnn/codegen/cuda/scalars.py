"""Scalar expressions as C++. Each printed expression has exactly its term's type."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jitnn.codegen.cuda.indices import Binding, IndexPrinter, Text, c_cast, infix
from jitnn.ir import dtypes
from jitnn.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, HALVES, INTEGERS, DType
from jitnn.ir.index import Expr, Lookup
from jitnn.ir.kernel import Store
from jitnn.ir.scalar import (
    Bitcast,
    Buffer,
    Call,
    Cast,
    Checked,
    Const,
    Holds,
    IndexValue,
    Load,
    Narrowed,
    Reduce,
    Scalar,
    Select,
    const,
)
from jitnn.ir.terms import Term, substitute, walk

_LONGEST_INLINE = 48
_LARGEST_DIVISOR = 1e30
_TYPE_NAMES = {BOOL: "bool", F16: "f16", BF16: "bf16", F32: "float", F64: "double"}
_TYPE_NAMES |= {dtypes.E4M3: "e4m3", dtypes.E5M2: "e5m2"}
_STORAGE_ONLY = HALVES | dtypes.FLOAT8S
_INTEGER_SUFFIXES = {dtypes.I32: "", dtypes.U32: "u", dtypes.I64: "ll", dtypes.U64: "ull"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
FLOAT_OPERATORS = {
    "add": ("+", Binding.SUM),
    "sub": ("-", Binding.SUM),
    "mul": ("*", Binding.PRODUCT),
    "div": ("/", Binding.PRODUCT),
}
BIT_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
_LOGIC_OPERATORS = {"and": "&&", "min": "&&", "or": "||", "max": "||", "xor": "!="}
_LIBRARY_NAMES = {"abs": "fabs", "rem": "fmod"}


def type_name(dtype: DType) -> str:
    return _TYPE_NAMES.get(dtype) or f"{dtype.kind}{8 * dtype.itemsize}"


def literal(x: Const) -> Text:
    name, value = type_name(x.dtype), x.value
    bits = int.from_bytes(x.bits, "little")
    if x.dtype == BOOL:
        return Text(str(value).lower())
    if x.dtype in _STORAGE_ONLY:
        return Text(f"{name}{{{bits:#06x}}}")
    if x.dtype in INTEGERS:
        if x.dtype not in _INTEGER_SUFFIXES:
            return Text(f"{name}({value})")
        if value < 0 and value == dtypes.value_range(x.dtype)[0]:  # Its magnitude does not fit.
            return Text(f"{name}({bits:#x})")
        code = f"{value}{_INTEGER_SUFFIXES[x.dtype]}"
    elif math.isnan(value):
        return Text(f"bit_cast<{name}>({bits:#x}{'u' if x.dtype == F32 else 'ull'})")
    elif math.isinf(value):
        code = "-" * (value < 0) + ("INF" if x.dtype == F32 else "double(INF)")
    else:
        code = f"{np.float32(value)!s}f" if x.dtype == F32 else repr(value)
    return Text(code, Binding.UNARY if code.startswith("-") else Binding.ATOM)


def apply(function: str, dtype: DType, *operands: Text) -> Text:
    """One of `FUNCTIONS` on operands of `dtype`."""
    first, last = operands[0], operands[-1]
    if function in COMPARISONS:
        return infix(first, COMPARISONS[function], last, Binding.COMPARISON)
    if dtype == BOOL:
        if function == "not":
            return Text(f"!{first.within(Binding.ATOM)}", Binding.UNARY)
        left, right = first.within(Binding.UNARY), last.within(Binding.UNARY)
        return Text(f"{left} {_LOGIC_OPERATORS[function]} {right}", Binding.LOGIC)
    if dtype in INTEGERS:
        if function == "not":
            return Text(f"{type_name(dtype)}(~{first.within(Binding.ATOM)})")
        if function in BIT_OPERATORS:
            joined = f" {BIT_OPERATORS[function]} ".join(x.within(Binding.UNARY) for x in operands)
            return Text(f"{type_name(dtype)}({joined})")
        return _call(f"integer_{function}", operands)
    if function in FLOAT_OPERATORS:
        operator, binding = FLOAT_OPERATORS[function]
        return infix(first, operator, last, binding)
    if function == "neg":
        return Text(f"-{first.within(Binding.ATOM)}", Binding.UNARY)
    if function in ("min", "max"):
        return _call(f"{function}_nan", operands)
    return _call(_LIBRARY_NAMES.get(function, function) + "f" * (dtype == F32), operands)


def _call(function: str, operands: Iterable[Text]) -> Text:
    return Text(f"{function}({', '.join(x.code for x in operands)})")


def _under_one_plus(function: str, term: Scalar) -> Scalar | None:
    """The x of a float32 `1 + function(x)`."""
    if isinstance(term, Call) and term.function == "add" and term.dtype == F32:
        for first, second in (term.operands, term.operands[::-1]):
            if isinstance(first, Call) and first.function == function and second is const(1, F32):
                return first.operands[0]
    return None


def _shortcut(term: Call, texts: dict[Term, Text]) -> Text | None:
    """For GELU, sigmoids and norms. An exact division or root has a branch, which stalls a warp."""
    if (x := _under_one_plus("erf", term)) is not None and x in texts:
        return _call("one_plus_erf", [texts[x]])
    match term:
        case Call("div", (above, below)) if _under_one_plus("exp", below) is not None:
            return _call("divide_approx", [texts[above], texts[below]])
        case Call("div", (above, Call("sqrt", (x,)))) if above is const(1, F32) and x in texts:
            return _call("rsqrtf", [texts[x]])
    return None


def without_divisions(value: Scalar) -> Scalar:
    """With reciprocals for constant divisors, where a division's time matters more than a bit."""
    for term in walk([value]):
        match term:
            case Call("div", (x, Const(value=divisor))) if term.dtype == F32 and (
                1 / _LARGEST_DIVISOR < abs(divisor) < _LARGEST_DIVISOR
            ):
                return without_divisions(substitute(value, {term: x * (1 / divisor)}))
    return value


def _convert(x: Text, source: DType, dtype: DType) -> Text:
    if source in _STORAGE_ONLY:
        x, source = _call("to_float", [x]), F32
    if dtype in _STORAGE_ONLY:
        x = x if source in FLOATS else c_cast("float", x)
        return _call(f"to_{type_name(dtype)}", [x])
    if source in FLOATS and dtype in INTEGERS:
        return _call(f"saturate<{type_name(dtype)}>", [x])
    return x if source == dtype else c_cast(type_name(dtype), x)


class ScalarPrinter(IndexPrinter):
    def __init__(self, index_type: str) -> None:
        super().__init__(index_type)
        self.faults: dict[Buffer, str] = {}
        """For each fault buffer, the variable in which a thread notes overflow or a bad index."""
        self.rounds_each_product = False
        self._rounded: set[Term] = set()

    def keep_rounded(self, x: Scalar) -> None:
        """Keep products that x may equal out of fused multiply-adds, so that `x - max(x) <= 0`."""
        if isinstance(x, Select):
            self.keep_rounded(x.if_true)
            self.keep_rounded(x.if_false)
        elif isinstance(x, Call) and x.function == "neg":
            self.keep_rounded(x.operands[0])
        else:
            self._rounded.add(x)

    def scalar(self, x: Scalar) -> str:
        return self.scalars([x])[0].code

    def scalars(self, roots: Sequence[Scalar]) -> list[Text]:
        """Expressions for `roots`, after statements that name what is shared, loaded or long."""

        def is_open(term: Term) -> bool:
            return term not in self.known and not isinstance(term, Reduce)

        terms = [x for x in walk(roots, is_open) if isinstance(x, Scalar | Lookup)]
        uses = Counter[Term](roots)
        uses.update(child for term in terms if is_open(term) for child in term.children)
        indexed = {term.scalar for term in terms if isinstance(term, Lookup)}
        texts: dict[Term, Text] = {}
        for term in terms:
            if isinstance(term, Expr):
                continue
            if isinstance(term, Const):
                texts[term] = self.constant(term)
                continue
            if isinstance(term, Reduce) and term not in self.known:
                self.known[term] = self.reduce(term)
            if term not in self.known:
                texts[term] = text = self._expression(term, texts)
                is_long = len(text.code) > _LONGEST_INLINE and term not in roots
                if uses[term] <= 1 and term not in indexed and not is_long:
                    continue
                self.name(term, text.code)
            texts[term] = Text(self.known[term])
        return [texts[root] for root in roots]

    def constant(self, term: Const) -> Text:
        return literal(term)

    def name(self, term: Scalar, value: str) -> None:
        self.known[term] = self.let(type_name(term.dtype), self.hint(term), value)

    def hint(self, term: Scalar) -> str:
        return f"x{term.buffer.position}" if isinstance(term, Load) else "t"

    def keep(self, terms: Sequence[Scalar]) -> None:
        """Compute terms here, for use in inner blocks."""
        wanted = [x for x in terms if x not in self.known and not isinstance(x, Const)]
        for term, text in zip(wanted, self.scalars(wanted), strict=True):
            if term not in self.known:
                self.name(term, text.code)

    def element(self, access: Load | Store) -> str:
        return f"{self.known[access.buffer]}[{self.index(access.offset)}]"

    def lookup(self, atom: Lookup) -> str:
        return self.scalar(atom.scalar)

    def reduce(self, term: Reduce) -> str:
        raise NotImplementedError

    def _expression(self, term: Scalar, texts: dict[Term, Text]) -> Text:
        match term:
            case Call(function, operands):
                arguments = [texts[x] for x in operands]
                if shorter := _shortcut(term, texts):
                    return shorter
                is_product = function == "mul" and term.dtype in FLOATS
                if is_product and (self.rounds_each_product or term in self._rounded):
                    return _call("__fmul_rn" if term.dtype == F32 else "__dmul_rn", arguments)
                return apply(function, operands[0].dtype, *arguments)
            case Load(when=when):
                element = self.element(term)
                if not when:
                    return Text(element)
                zero = f"{type_name(term.dtype)}()"
                return Text(f"{self.conditions(when)} ? {element} : {zero}", Binding.CHOICE)
            case Cast(operand, dtype):
                return _convert(texts[operand], operand.dtype, dtype)
            case Narrowed(operand, fault):
                return _call("to_f16", [texts[operand], Text(self.faults[fault])])
            case Bitcast(operand, dtype):
                return _call(f"bit_cast<{type_name(dtype)}>", [texts[operand]])
            case Select(condition, if_true, if_false):
                parts = (texts[x].within(Binding.LOGIC) for x in (condition, if_true, if_false))
                return Text("{} ? {} : {}".format(*parts), Binding.CHOICE)
            case IndexValue(index):
                return self.index_text(index, as_int64=True)
            case Holds(conditions):
                return Text(self.conditions(conditions), Binding.LOGIC)
        assert isinstance(term, Checked), f"{term} has no value here"
        arguments = [texts[term.position], self.index_text(term.extent)]
        arguments += [Text(x) for x in (self.faults[term.fault], self.conditions(term.when)) if x]
        return _call("checked_position", arguments)
