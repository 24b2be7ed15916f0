"""Scalar expressions: what a kernel computes for one element.

They are pure, and safe to evaluate in full wherever the loop variables are in range: a load that
could leave its buffer carries the conditions under which it happens. Build them with the
functions and operators here, which simplify, and not with the classes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jitnn.ir import dtypes
from jitnn.ir.dtypes import BOOL, HALVES, I64, DType, Number
from jitnn.ir.functions import FUNCTIONS, convert
from jitnn.ir.index import Index, Lookup, Size, Var, free_variables, never_negative
from jitnn.ir.terms import Term, term_class

Conditions = tuple[Index, ...]
"""They hold when each expression is at least zero."""
_SMALL_STEP = 1 << 16


@term_class
class Buffer(Term):
    """A flat array, whose address is word `position` of the kernel's argument block.

    Distinct buffers never overlap if either is written. On a GPU they are aligned to 16 bytes;
    on the CPU, only to an element. A bool takes one byte.
    """

    position: int
    dtype: DType
    size: Size

    def moved_to(self, position: int) -> Buffer:
        return type(self)(position, self.dtype, self.size)


@term_class
class ConstantBuffer(Buffer):
    """One that no launch writes, such as a weight, so that it may be read at any time."""

    @cached_property
    def digest(self) -> str:
        """It makes no difference to what a kernel computes, which tuning files know it by."""
        return Buffer(*self.fields).digest


class Scalar(Term):
    dtype: DType

    def __add__(self, other: Operand) -> Scalar:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return call("sub", self, other)

    def __mul__(self, other: Operand) -> Scalar:
        return call("mul", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return call("div", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return call("sub", other, self)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return call("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Scalar:
        return call("neg", self)

    def __lt__(self, other: Operand) -> Scalar:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return call("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return call("le", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return call("or", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value until its kernel runs")


Operand = Scalar | Number


@term_class
class Const(Scalar):
    dtype: DType
    bits: bytes

    @cached_property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0].item()


@term_class
class Hole(Scalar):
    """A value that the emitter supplies, such as a matrix kernel's accumulator."""

    name: str
    dtype: DType


@term_class
class IndexValue(Scalar):
    """An index expression as an int64."""

    index: Index

    def __post_init__(self) -> None:
        self.dtype = I64

    def rebuilt(self, *fields: Any) -> Scalar:
        return index_value(*fields)


@term_class
class Holds(Scalar):
    conditions: Conditions

    def __post_init__(self) -> None:
        self.dtype = BOOL

    def rebuilt(self, *fields: Any) -> Scalar:
        return holds(*fields)


@term_class
class Load(Scalar):
    """`buffer[offset]`. Where `when` fails it is zero, and memory must not be touched."""

    buffer: Buffer
    offset: Index
    when: Conditions

    def __post_init__(self) -> None:
        self.dtype = self.buffer.dtype

    def rebuilt(self, *fields: Any) -> Scalar:
        return load(*fields)


@term_class
class Checked(Scalar):
    """An int64 position along an axis, in [0, extent). A negative one counts from the end.

    One outside [-extent, extent) gives 0 instead, and if `when` holds it is written to the int64
    `fault[0]`, for the runtime to report. Any one of several offending values will do.
    """

    position: Scalar
    extent: Size
    fault: Buffer
    when: Conditions

    def __post_init__(self) -> None:
        self.dtype = I64


@term_class
class Call(Scalar):
    """One of `FUNCTIONS`."""

    function: str
    operands: tuple[Scalar, ...]

    def __post_init__(self) -> None:
        self.dtype = BOOL if FUNCTIONS[self.function].gives_bool else self.operands[0].dtype

    def rebuilt(self, *fields: Any) -> Scalar:
        return call(fields[0], *fields[1])


@term_class
class Cast(Scalar):
    """As `functions.convert`, between any two types."""

    operand: Scalar
    dtype: DType

    def rebuilt(self, *fields: Any) -> Scalar:
        return cast(*fields)


@term_class
class Narrowed(Scalar):
    """A float32 cast to float16. If a finite value becomes infinite, `fault[0]` is set to 1."""

    operand: Scalar
    fault: Buffer

    def __post_init__(self) -> None:
        self.dtype = dtypes.F16


@term_class
class Bitcast(Scalar):
    """The same bits as another type of the same size, other than bool."""

    operand: Scalar
    dtype: DType


@term_class
class Select(Scalar):
    """Of any type, 16-bit floats included. A NaN in the side not chosen has no effect."""

    condition: Scalar
    if_true: Scalar
    if_false: Scalar

    def __post_init__(self) -> None:
        self.dtype = self.if_true.dtype

    def rebuilt(self, *fields: Any) -> Scalar:
        return select(*fields)


@term_class
class Reduce(Scalar):
    """`body` combined over all values of `axes`, in any fixed order, starting from `identity`.

    `function` is "add", "mul", "min" or "max". A reduction in the body that does not depend on
    `axes` may bind the same variables, so emitters compute it before opening this one's loops.
    """

    function: str
    axes: tuple[Var, ...]
    body: Scalar

    def __post_init__(self) -> None:
        self.dtype = self.body.dtype

    def _free_variables(self) -> frozenset[Any]:
        return self.body.free - set(self.axes)

    def rebuilt(self, *fields: Any) -> Scalar:
        function, axes, body = fields
        if axes != self.axes:
            axes = tuple(sorted(free_variables(axes), key=lambda var: (len(var.name), var.name)))
        return Reduce(function, axes, body)

    @property
    def identity(self) -> Const:
        return identity(self.function, self.dtype)


def const(value: Any, dtype: DType) -> Const:
    return Const(dtype, convert(np.asarray(value), dtype).tobytes())


def identity(function: str, dtype: DType) -> Const:
    least, most = dtypes.value_range(dtype)
    return const({"add": 0, "mul": 1, "min": most, "max": least}[function], dtype)


def index_value(index: Index) -> Scalar:
    return const(index, I64) if isinstance(index, int) else IndexValue(index)


def lookup(position: Scalar, extent: Size) -> Index:
    """An int64 scalar that is known to lie in [0, extent), as an index."""
    if isinstance(position, Const):
        return int(position.value)
    return position.index if isinstance(position, IndexValue) else Lookup(position, extent)


def open_conditions(conditions: Iterable[Index]) -> Conditions | None:
    """Those that are not always true, or None if one is always false."""
    remaining = tuple(dict.fromkeys(c for c in conditions if not never_negative(c)))
    return None if any(never_negative(-1 - c) for c in remaining) else remaining


def as_ranges(conditions: Sequence[Index]) -> list[tuple[Index, Size | None]]:
    """Each `x >= 0` with the `x < limit` that goes with it, if any: one comparison tests both."""
    ranges: list[tuple[Index, Size | None]] = []
    remaining = list(conditions)
    while remaining:
        low = remaining.pop(0)
        sums = ((high, low + high) for high in remaining)
        pair = next((x for x in sums if not free_variables(x[1:]) and never_negative(x[1])), None)
        if pair:
            remaining.remove(pair[0])
        ranges.append((low, pair and pair[1] + 1))
    return ranges


def holds(conditions: Iterable[Index]) -> Scalar:
    remaining = open_conditions(conditions)
    return Holds(remaining) if remaining else const(remaining is not None, BOOL)


def load(buffer: Buffer, offset: Index, when: Iterable[Index] = ()) -> Scalar:
    remaining = open_conditions(when)
    return const(0, buffer.dtype) if remaining is None else Load(buffer, offset, remaining)


def _scalars(operands: Sequence[Operand]) -> tuple[Scalar, ...]:
    dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
    scalars = tuple(x if isinstance(x, Scalar) else const(x, dtype) for x in operands)
    assert all(x.dtype == dtype for x in scalars), [x.dtype for x in scalars]
    return scalars


def _as_array(x: Const) -> dtypes.Array:
    return np.frombuffer(x.bits, x.dtype).reshape(())


def _on_indices(function: str, a: Index, b: Index) -> Scalar | None:
    """Arithmetic on positions stays index arithmetic, so that a gather by it is a plain load."""
    if function in ("le", "lt"):
        decided = holds([b - a - (function == "lt")])
        return decided if isinstance(decided, Const) else None
    # Kernels may count in 32 bits, which only small steps are sure to leave room for.
    small = all(abs(x) <= _SMALL_STEP for x in (a, b) if isinstance(x, int))
    if function in ("add", "sub") and small:
        return index_value(a + b if function == "add" else a - b)
    return None


def call(function: str, *operands: Operand) -> Scalar:
    scalars = _scalars(operands)
    dtype, meaning = scalars[0].dtype, FUNCTIONS[function]
    assert dtype in meaning.accepts and dtype not in HALVES, f"{function} of {dtype}"
    constants = [_as_array(x) for x in scalars if isinstance(x, Const)]
    if len(constants) == len(scalars):
        with np.errstate(all="ignore"):
            return const(meaning.numpy(*constants), BOOL if meaning.gives_bool else dtype)
    chosen = scalars[0]
    if meaning.gives_bool and isinstance(chosen, Select) and constants:
        sides = [
            call(function, side, scalars[1])
            for side in (chosen.if_true, chosen.if_false)
            if isinstance(side, Const)
        ]
        if len(sides) == 2:
            return select(chosen.condition, *sides)
    indices = [x.index for x in scalars if isinstance(x, IndexValue)]
    if indices and len(indices) + len(constants) == len(scalars) == 2:
        folded = _on_indices(function, *(lookup(x, 0) for x in scalars))
        if folded is not None:
            return folded
    if function in ("mul", "div") and isinstance(scalars[1], Const) and scalars[1].value == 1:
        return scalars[0]
    return Call(function, scalars)


def cast(x: Scalar, dtype: DType) -> Scalar:
    if x.dtype == dtype:
        return x
    if isinstance(x, Const):
        return const(_as_array(x), dtype)
    if isinstance(x, Cast) and x.operand.dtype == dtype and dtypes.covers(x.dtype, dtype):
        return x.operand
    return Cast(x, dtype)


def _is_zero_unless(x: Scalar, conditions: Conditions) -> bool:
    while isinstance(x, Cast | Narrowed):
        x = x.operand
    return isinstance(x, Load) and set(conditions) <= set(x.when)


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    if_true, if_false = _scalars([if_true, if_false])
    if isinstance(condition, Const):
        return if_true if condition.value else if_false
    if if_true is if_false:
        return if_true
    if if_true.dtype == BOOL and isinstance(if_true, Const) and isinstance(if_false, Const):
        return condition if if_true.value else call("not", condition)
    zero_otherwise = isinstance(if_false, Const) and not any(if_false.bits)
    if (
        zero_otherwise
        and type(condition) is Holds
        and _is_zero_unless(if_true, condition.conditions)
    ):
        return if_true
    return Select(condition, if_true, if_false)


def reduction_axes(extents: Sequence[Size], outside: Iterable[Any]) -> tuple[Var, ...]:
    """Variables for a reduction whose position is given by the indices `outside`.

    The names depend only on the nesting, so that reductions over one row share their loads.
    """
    taken = {var.name.partition("_")[0] for var in free_variables(outside)}
    prefix = next(name for level in range(len(taken) + 1) if (name := f"r{level}") not in taken)
    return tuple(Var(f"{prefix}_{axis}", extent) for axis, extent in enumerate(extents))


def reduce_over(
    function: str,
    extents: Sequence[Size],
    outside: Iterable[Any],
    body: Callable[[tuple[Index, ...]], Scalar],
) -> Scalar:
    """Combine `body(point)` over all points within `extents`."""
    axes = reduction_axes(extents, outside)
    element = body(tuple(var if var.extent not in (0, 1) else 0 for var in axes))
    if 0 in extents:
        return identity(function, element.dtype)
    loops = tuple(var for var in axes if var.extent != 1)
    return Reduce(function, loops, element) if loops else element
