"""What a user's traced function sees, as in `x.shape` where a size is dynamic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, SupportsInt, TypeGuard, TypeVar

import numpy as np

from jitnn.ir import sizes
from jitnn.ir.index import Expr, Size

_IN_USER_CODE = ContextVar("jitnn user code", default=False)
_EXACT_UFUNCS = (np.add, np.subtract, np.multiply, np.floor_divide, np.remainder)
"""With NumPy's wide integers, these leave a size dynamic."""
T = TypeVar("T")
Method = Callable[["DynamicSize", Any], Any]


@contextmanager
def user_code(is_running: bool) -> Iterator[None]:
    token = _IN_USER_CODE.set(is_running)
    try:
        yield
    finally:
        _IN_USER_CODE.reset(token)


def as_seen(shape: tuple[Size, ...]) -> tuple[Any, ...]:
    return tuple(map(_wrapped, shape)) if _IN_USER_CODE.get() else shape


def _wrapped(x: Any) -> Any:
    return DynamicSize(x) if isinstance(x, Expr) else x


def in_user_code() -> bool:
    return _IN_USER_CODE.get()


class StandIn:
    """What a user's function holds in place of a size or a tensor."""

    def unwrapped(self) -> Any:
        raise NotImplementedError

    def through(self, identity: Callable[[Any], Any]) -> Any:
        """The same thing, as read by an op that changes no value."""
        return identity(self)


def unwrapped(x: Any) -> Any:
    """An op's argument, with the sizes and tensors in it as jitnn holds them."""
    return mapped(lambda leaf: leaf.unwrapped() if isinstance(leaf, StandIn) else leaf, x)


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies the function to what is in nested slices, dicts, tuples and lists."""
    if isinstance(x, slice):
        return slice(*mapped(function, (x.start, x.stop, x.step)))
    if type(x) is dict:
        return {name: mapped(function, item) for name, item in x.items()}
    if type(x) in (tuple, list):
        return type(x)([mapped(function, item) for item in x])
    return function(x)


def members(x: Any, kind: type[T]) -> Iterator[T]:
    """Those of a kind in nested dicts, tuples and lists."""
    if isinstance(x, kind):
        yield x
    elif isinstance(x, list | tuple | dict):
        for member in x.values() if isinstance(x, dict) else x:
            yield from members(member, kind)


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Method, Method]:
    def method(operation: Callable[[Any, Any], Any]) -> Method:
        def call(self: DynamicSize, other: Any) -> Any:
            if not isinstance(other, DynamicSize | Real):
                return NotImplemented
            if isinstance(other, DynamicSize):
                return _wrapped(operation(self.size, other.size))
            if _never_wraps(other):
                return _wrapped(operation(self.size, int(other)))
            return operation(int(self), other)

        return call

    return method(function), method(lambda a, b: function(b, a))


def _never_wraps(x: Any) -> TypeGuard[SupportsInt]:
    """Whether it is an integer whose arithmetic with a size is that of Python's."""
    return isinstance(x, int | np.int32 | np.int64)


def _value(x: Any) -> Any:
    return int(x) if isinstance(x, Expr | DynamicSize) else x


def _floor_divide(a: Any, b: Any) -> Any:
    """Expressions divide only by what is positive."""
    if b > 0:
        return a // b
    return -a // -b if b < 0 else int(a) // 0


class DynamicSize(StandIn):
    """Acts as an int. Whatever depends on its value is recorded as a guard."""

    def __init__(self, size: Expr) -> None:
        self.size = size

    def unwrapped(self) -> Expr:
        return self.size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(n, int)` must go the way that it does for a fixed size."""
        return int

    def __reduce__(self) -> tuple[Any, ...]:
        return DynamicSize, (self.size,)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide)
    __mod__, __rmod__ = _both_ways(lambda a, b: a - b * _floor_divide(a, b))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(lambda a, b: a ** _value(b))
    __le__, __ge__ = _both_ways(operator.le)
    __lt__, __gt__ = _both_ways(operator.lt)
    __lshift__, __rlshift__ = _both_ways(lambda a, b: a * (1 << _value(b)))
    __rshift__, __rrshift__ = _both_ways(lambda a, b: a // (1 << _value(b)))
    __and__, __rand__ = _both_ways(lambda a, b: _value(a) & _value(b))
    __or__, __ror__ = _both_ways(lambda a, b: _value(a) | _value(b))
    __xor__, __rxor__ = _both_ways(lambda a, b: _value(a) ^ _value(b))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **named: Any) -> Any:
        if ufunc in _EXACT_UFUNCS and all(map(_never_wraps, given)):
            operands = [
                np.array(x if isinstance(x, DynamicSize) else int(x), object) for x in given
            ]
        else:
            operands = list(map(_value, given))
        return getattr(ufunc, method)(*operands, **named)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DynamicSize | Real) and not self - other

    def __neg__(self) -> Any:
        return _wrapped(-self.size)

    def __pos__(self) -> Any:
        return self

    def __round__(self, digits: int = 0) -> Any:
        return self if digits >= 0 else round(int(self), digits)

    def __abs__(self) -> Any:
        return self if sizes.at_most(0, self.size) else -self

    def __bool__(self) -> bool:
        return not sizes.equal(self.size, 0)

    def __index__(self) -> int:
        return sizes.fixed(self.size)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def bit_length(self) -> int:
        return int(self).bit_length()
