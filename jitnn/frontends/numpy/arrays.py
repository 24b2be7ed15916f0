"""The array that a traced function sees, and how NumPy's calls on it reach their rules."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from jitnn import ops
from jitnn.frontends.numpy import indexing, ufuncs
from jitnn.frontends.numpy.promotion import for_ufunc, require_castable
from jitnn.frontends.numpy.storage import TRACE, Storage, View
from jitnn.ir import dtypes, sizes
from jitnn.ir.dtypes import BOOL, Array
from jitnn.ir.errors import JitnnError, ShapeError, UnsupportedError
from jitnn.ops import Tensor
from jitnn.ops.builder import caller, contents, source_operation
from jitnn.ops.dynamic import DynamicSize, StandIn, as_seen, mapped, members, user_code

Rule = Callable[..., Any]
ON_TENSORS: dict[Any, Rule] = {}
"""For NumPy's functions that make new arrays."""
ON_ARRAYS: dict[Any, Rule] = {}
"""For those that make views or change an array."""
_OPERATION_NAMES = {"divide": "true_divide", "remainder": "mod", "absolute": "abs"}
_OPERATION_NAMES |= {"invert": "bitwise_not", "astype": "cast"}
"""As plans and `keep_wide` have them."""
_METHODS = (
    "all any argmax argmin argsort clip cumprod cumsum diagonal dot nonzero prod ravel repeat "
    "round searchsorted squeeze std swapaxes take trace var"
)
_BINARY: dict[np.ufunc, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}
_BINARY |= {np.divide: "truediv", np.floor_divide: "floordiv", np.mod: "mod", np.power: "pow"}
_BINARY |= {np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"}
_BINARY |= {np.left_shift: "lshift", np.right_shift: "rshift", np.matmul: "matmul"}
_OF_VALUES = ("op", "inputs", "serial", "origins", "fingerprint", "needs_kernel")
_NEVER_SCALAR = (np.empty_like, np.full_like, np.ones_like, np.zeros_like, np.where)
_signature = functools.cache(inspect.signature)


class _MissingMember(UnsupportedError, AttributeError):
    """Lets `hasattr` answer."""


def implements(*functions: Any, table: dict[Any, Rule] = ON_TENSORS) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(functions, rule))
        return rule

    return register


def operation(name: str) -> AbstractContextManager[None]:
    return source_operation(_OPERATION_NAMES.get(name, name), caller())


class TracedArray(StandIn, Tensor):
    """Acts as a `numpy.ndarray`. Unlike a plain `Tensor`, it can change, and has views."""

    def __init__(
        self, storage: Storage, views: tuple[View, ...] = (), *, is_scalar: bool = False
    ) -> None:
        self.storage, self.views = storage, views
        self.is_scalar = is_scalar
        """NumPy's scalars never change: `+=` makes a new one."""
        self._latest: tuple[Tensor, Tensor] | None = None
        """The storage's tensor when this was last read, and what this showed of it."""

    # Reading and writing

    @property
    def tensor(self) -> Tensor:
        whole = self.storage.tensor
        if self._latest is None or self._latest[0] is not whole:
            self._latest = whole, self._part_of(whole)
        return self._latest[1]

    def _part_of(self, whole: Tensor) -> Tensor:
        if not self.views:
            return whole
        with operation("getitem"):
            return functools.reduce(lambda x, view: view.read(x), self.views, whole)

    @property
    def for_ops(self) -> Tensor:
        whole = self.storage.for_ops
        return self.tensor if whole is None else self._part_of(whole)

    def unwrapped(self) -> Tensor:
        TRACE.get().uses_ops = True
        return self.tensor

    def through(self, identity: Callable[[Tensor], Tensor]) -> TracedArray:
        with operation(identity.__name__):
            result = self.viewed(View(identity, lambda _, part: part, keeps_contiguous=True))
        result.is_scalar = self.is_scalar
        return result

    def viewed(self, view: View) -> TracedArray:
        if self.is_scalar:
            return self.copied(view.read)
        result = TracedArray(self.storage, (*self.views, view))
        result._latest = self.storage.tensor, view.read(self.tensor)
        return result

    def copied(self, read: Callable[[Tensor], Tensor], *, is_row_major: bool = True) -> TracedArray:
        result = TracedArray(Storage(read(self.tensor), is_row_major=is_row_major))
        if self.storage.for_ops is not None:
            result.storage.for_ops = read(self.for_ops)
        return result

    def assign(self, value: Any, *, by_operator: bool = False) -> None:
        """As `self[...] = value`."""
        if self.is_scalar or any(view.write is None for view in self.views):
            raise ShapeError(f"{self!r} is a scalar or a read-only view: change a copy of it")
        wholes = [self.storage.tensor]
        for view in self.views:
            wholes.append(view.read(wholes[-1]))
        part = wholes.pop()
        part = indexing.fitted(value, part, part.shape)
        for view, whole in zip(reversed(self.views), reversed(wholes), strict=True):
            assert view.write is not None
            part = view.write(whole, part)
        self.storage.replace(part)
        self.storage.is_assigned |= not by_operator

    @property
    def is_contiguous(self) -> bool:
        return self.storage.is_row_major and all(view.keeps_contiguous for view in self.views)

    @property
    def is_in_order(self) -> bool:
        return self.storage.is_row_major and all(view.keeps_order for view in self.views)

    def __getitem__(self, key: Any) -> TracedArray:
        with operation("getitem"):
            items = indexing.items_of(tensors_in(key))
            read = functools.partial(indexing.read, items=items)
            is_basic = indexing.is_basic(items)
            is_scalar = len(items) == self.ndim and all(map(indexing.is_position, items))
            integers = [x for x in arrays_in(key) if x.is_scalar and x.dtype != BOOL]
            if not is_scalar and len(integers) == sum(isinstance(x, Tensor) for x in items):

                def write(whole: Tensor, part: Tensor) -> Tensor:
                    return indexing.written(whole, items, part)

                return self.viewed(View(read, write, is_basic and indexing.keeps_contiguous(items)))
            result = self.copied(read, is_row_major=self.is_in_order and len(items) == 1)
            result.is_scalar = is_scalar
            return result

    def __setitem__(self, key: Any, value: Any) -> None:
        with operation("setitem"):
            if (
                type(key) is int
                and self._is_stale_view(value)
                and not _is_assigning(sys._getframe(1))
            ):
                raise UnsupportedError(
                    "NumPy's shuffle would duplicate the rows of a traced array: "
                    "write x[:] = x[rng.permutation(len(x))]"
                )
            items, new = indexing.items_of(tensors_in(key)), tensors_in(value)
            # `x[key] += y` ends by assigning the view to itself.
            if indexing.is_basic(items) and new is indexing.read(self.tensor, items):
                self.storage.replace(self.storage.tensor)
            else:
                self.assign(indexing.written(self.tensor, items, new))
            self.storage.is_assigned = True

    def _is_stale_view(self, x: Any) -> bool:
        """Whether it is a view of this array that has not been read since the last change."""
        is_view = isinstance(x, TracedArray) and x.storage is self.storage
        return is_view and x._latest is not None and x._latest[0] is not self.storage.tensor

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **named: Any) -> Any:  # type: ignore[override]
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        with operation(name):
            if method == "at":
                return _combine_at(ufunc, *given)
            if method not in ufuncs.METHODS or not ufuncs.has_rule(ufunc):
                return _on_constants(f"numpy.{name}", getattr(ufunc, method), given, named)
            out = named.pop("out", ())
            where = named.pop("where", True) if method in ("__call__", "outer") else True
            if where is not True and not out:
                raise ShapeError("where= needs out=, for the elements that it leaves out")
            result = computed(ufuncs.METHODS[method], (ufunc, *given), named)
            is_operator = method == "__call__" and ufunc in _BINARY and not (out or named)
            if is_operator and isinstance(given[0], np.ndarray | np.generic):  # `array * self`
                return _with_type_for_ops(result, f"__r{_BINARY[ufunc]}__", *given[::-1])
            if not out:
                return result
            results = result if isinstance(result, tuple) else (result,)
            stored = [_stored(x, each, where) for x, each in zip(results, out, strict=True)]
            return tuple(stored) if len(stored) > 1 else stored[0]

    def __array_function__(
        self, function: Any, _: Any, args: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        return call(function, *args, **named)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # `np.asarray` must give this same array, which only its stand-in can.
        if self.tensor.needs_kernel or not TRACE.get().has_stand_ins:
            problem = f"NumPy cannot compute on a traced tensor ({self!r}) in this way"
            self._refuse(f"{problem}: {PLAIN_ARRAY_ADVICE}")
        (array := np.array(self.contents(), dtype)).flags.writeable = bool(copy)
        return array

    def contents(self) -> Array:
        """If they do not depend on the call's arrays."""
        if self.tensor.needs_kernel:
            self._refuse(f"a traced tensor ({self!r}) is no Python number: {_NUMBER_ADVICE}")
        with user_code(False):
            return contents(self.tensor)

    def _refuse(self, message: str) -> NoReturn:
        TRACE.get().met_plain_array = True
        with operation("array"):
            raise ShapeError(message)

    def __bool__(self) -> bool:
        if not self.tensor.needs_kernel:
            return bool(self.contents())
        advice = "use np.where in place of `if`, and a fixed count in place of `while`"
        with operation("condition"):
            raise ShapeError(f"a traced tensor ({self!r}) has no truth value: {advice}")

    def __float__(self) -> float:
        return float(self.contents())

    def __int__(self) -> int:
        return int(self.contents())

    def __index__(self) -> int:
        return int(self.contents().__index__())

    def item(self, *position: Any) -> Any:
        return self.contents().item(*position)

    def tolist(self) -> Any:
        return self.contents().tolist()

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    # Attributes and methods

    @property
    def shape(self) -> Any:  # type: ignore[override]
        with user_code(False):
            shape = self.tensor.shape
        return as_seen(shape)

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def T(self) -> Any:
        return call(np.transpose, self)

    @property
    def mT(self) -> Any:
        return call(np.swapaxes, self, -1, -2)

    @property
    def real(self) -> TracedArray:
        return self

    def conj(self) -> TracedArray:
        return self

    def __repr__(self) -> str:
        with user_code(False):
            return repr(self.tensor)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS.split():
            return functools.partial(call, getattr(np, name), self)
        if name in _OF_VALUES:
            return getattr(self.tensor, name)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise _MissingMember(f"numpy.ndarray.{name} {caller()} is not supported")

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return call(np.astype, self, dtype, copy=copy)

    def reshape(self, *shape: Any, **named: Any) -> Any:
        return call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **named)

    def transpose(self, *axes: Any) -> Any:
        is_whole = len(axes) == 1 and not isinstance(axes[0], int)
        return call(np.transpose, self, axes[0] if is_whole else axes or None)

    def swapaxes(self, first: int, second: int) -> Any:
        return call(np.swapaxes, self, first, second)

    def copy(self, order: str = "C") -> TracedArray:
        result = self.copied(lambda x: x, is_row_major=order == "C")
        result.is_scalar = self.is_scalar
        return result

    def __copy__(self, _: Any = None) -> TracedArray:
        return self.copy("C" if self.is_in_order else "K")

    __deepcopy__ = __copy__

    def flatten(self, order: str = "C") -> Any:
        return call(np.ravel, self, order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **named: Any) -> None:
        self[...] = call(np.sort, self, *args, **named)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    __hash__ = object.__hash__


PLAIN_ARRAY_ADVICE = (
    "make the array that is written to with np.zeros_like(x, shape=...) of a traced x, join arrays "
    "with np.stack, and pass a table that is indexed as an argument"
)
_NUMBER_ADVICE = "keep it as an array, with NumPy's functions in place of those of math and Python"


def _is_assigning(frame: FrameType) -> bool:
    """False where compiled code is, as when `shuffle` swaps rows as it would a list's items."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR"


def arrays_in(tree: Any) -> list[TracedArray]:
    return list(members(tree, TracedArray))


def tensors_in(tree: Any, *, for_ops: bool = False) -> Any:
    """With arrays as they are now, and sizes as jitnn holds them."""

    def plain(x: Any) -> Any:
        if isinstance(x, TracedArray):
            return x.for_ops if for_ops else x.tensor
        return x.size if isinstance(x, DynamicSize) else x

    return mapped(plain, tree)


def new_arrays(tree: Any, *, is_row_major: bool = True) -> Any:
    def new(x: Any) -> Any:
        if isinstance(x, TracedArray) or not isinstance(x, Tensor):
            return x
        return TracedArray(Storage(x, is_row_major=is_row_major), is_scalar=not x.ndim)

    return mapped(new, tree)


def call(function: Any, /, *args: Any, **named: Any) -> Any:
    """One of NumPy's functions, with a traced array among its arguments."""
    if isinstance(function, np.ufunc):
        return function(*args, **named)
    with operation(function.__name__):
        if function in ON_ARRAYS:
            return _bound(ON_ARRAYS[function], args, named)
        if function not in ON_TENSORS:
            name = f"{function.__module__}.{function.__name__}"
            return _on_constants(name, function, args, named)
        out = named.pop("out", None)
        result = computed(ON_TENSORS[function], args, named)
        if function in _NEVER_SCALAR and isinstance(result, TracedArray):
            result.is_scalar = False
        return result if out is None else _stored(result, out)


def _bound(rule: Rule, args: Sequence[Any], named: dict[str, Any]) -> Any:
    try:
        _signature(rule).bind(*args, **named)
    except TypeError as error:
        raise UnsupportedError(f"these arguments are not supported: {error}") from None
    return rule(*args, **named)


def computed(rule: Rule, args: Sequence[Any], named: dict[str, Any]) -> Any:
    plain = [x for x in args if isinstance(x, np.ndarray)]
    in_order = all(x.is_in_order for x in arrays_in(args)) and all(
        x.flags.c_contiguous for x in plain
    )
    is_product = args[0] is np.matmul if args else False
    return new_arrays(_bound(rule, *tensors_in((args, named))), is_row_major=in_order or is_product)


def _on_constants(name: str, function: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
    """NumPy itself serves for what has no rule, if nothing depends on the call's arrays."""
    refusal = UnsupportedError(f"{name} is not supported: call it outside the compiled function")

    def read_only(x: Any) -> Any:
        if not isinstance(x, TracedArray):
            return x
        if x.tensor.needs_kernel:
            raise refusal
        (array := np.array(x.contents())).flags.writeable = False
        return array

    args, named = mapped(read_only, (args, named))
    result = function(*args, **named)
    parts = result if isinstance(result, tuple | list) else [result]
    if any(isinstance(x, np.ndarray) and not x.flags.writeable for x in parts):
        raise refusal  # It is a view, which would miss later changes.
    return mapped(traced_copy, result)


def is_traceable(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype in dtypes.ALL


def traced_copy(x: Any) -> Any:
    """Of an array that NumPy has just made. Anything else stays as it is."""
    if not is_traceable(x):
        return x
    return TracedArray(Storage(ops.constant(x), is_row_major=x.flags.c_contiguous))


def _combine_at(ufunc: np.ufunc, x: Any, key: Any, value: Any = None) -> None:
    target = writable(x)
    combine, items = ufuncs.combiner(ufunc, target.dtype), indexing.items_of(tensors_in(key))
    _, operand = for_ufunc(ufunc, [target.tensor, tensors_in(value)])
    require_castable(operand, target.dtype)
    target.assign(indexing.written(target.tensor, items, operand, combine))


def writable(x: Any) -> TracedArray:
    if not isinstance(x, TracedArray):
        TRACE.get().met_plain_array = True
        raise UnsupportedError(
            f"a plain NumPy array cannot hold traced values: {PLAIN_ARRAY_ADVICE}"
        )
    return x


def _stored(result: TracedArray, out: Any, where: Any = True) -> TracedArray:
    if out is None:
        return result
    target, tensor = writable(out), result.tensor
    require_castable(tensor, target.dtype)
    if where is not True:
        tensor = ops.where(tensors_in(where), ops.cast(tensor, target.dtype), target.tensor)
    target.assign(tensor)
    return target


# Operators


def _with_type_for_ops(result: Any, name: str, *operands: Any) -> Any:
    """`jitnn.ops` keep their operands' type where NumPy widens it, as for `x / np.sqrt(2)`."""
    arrays = arrays_in(operands)
    is_same = result.dtype in (BOOL, arrays[0].dtype)
    if not is_same or any(x.storage.for_ops is not None for x in arrays):
        with suppress(JitnnError, AttributeError):
            first, *rest = tensors_in(operands, for_ops=True)
            if (other := getattr(first, name)(*rest)).dtype != result.dtype:
                result.storage.for_ops = other
    return result


def _operator(name: str, ufunc: np.ufunc, *, is_reflected: bool = False) -> Rule:
    def method(self: TracedArray, *other: Any) -> Any:
        if name in ("__eq__", "__ne__") and isinstance(other[0], str | None):
            return NotImplemented
        with operation(ufunc.__name__):
            operands = (*other, self) if is_reflected else (self, *other)
            result = computed(ufuncs.call, (ufunc, *operands), {})
            return _with_type_for_ops(result, name, self, *other)

    return method


def _in_place(name: str, ufunc: np.ufunc) -> Rule:
    def method(self: TracedArray, other: Any) -> Any:
        with operation(ufunc.__name__):
            result = getattr(self, name)(other)
            if self.is_scalar or not sizes.same_shape(result.tensor.shape, self.tensor.shape):
                return result
            require_castable(result.tensor, self.dtype)
            keeps_type = result.for_ops.dtype == self.for_ops.dtype
            self.assign(result.tensor, by_operator=True)
            if keeps_type and not self.views:
                self.storage.for_ops = result.storage.for_ops
            return self

    return method


def _reduction(name: str) -> Rule:
    def method(self: TracedArray, axis: Any = None, *rest: Any, **named: Any) -> Any:
        if rest and isinstance(rest[0], bool):  # The order of `jitnn.ops`.
            return method(self, axis, keepdims=rest[0])
        with operation(name):
            result = call(getattr(np, name), self, axis, *rest, **named)
            if rest or named.keys() - {"keepdims"}:
                return result
            return _with_type_for_ops(result, name, self, axis, named.get("keepdims", False))

    return method


def _add_methods() -> None:
    binary = {name: ufunc for ufunc, name in _BINARY.items()}
    others: dict[str, np.ufunc]
    others = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
    others |= {"eq": np.equal, "ne": np.not_equal, "neg": np.negative, "pos": np.positive}
    others |= {"abs": np.absolute, "invert": np.invert}
    for name, ufunc in (binary | others).items():
        setattr(TracedArray, f"__{name}__", _operator(f"__{name}__", ufunc))
    for name, ufunc in binary.items():
        setattr(TracedArray, f"__r{name}__", _operator(f"__r{name}__", ufunc, is_reflected=True))
        setattr(TracedArray, f"__i{name}__", _in_place(f"__{name}__", ufunc))
    for name in ("sum", "mean", "max", "min"):
        setattr(TracedArray, name, _reduction(name))


_add_methods()
