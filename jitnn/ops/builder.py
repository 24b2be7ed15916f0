"""Builds the graph: validates each op as it is applied, shares repeats and folds constants."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from jitnn.ir import dtypes, sizes
from jitnn.ir.dtypes import F32, I64, Array, DType
from jitnn.ir.errors import JitnnError, ShapeError, UnsupportedError
from jitnn.ir.evaluate import MAX_STEPS, evaluate
from jitnn.ir.graph import MAX_RANK, Op, Origin, TensorType, topological
from jitnn.ir.index import Expr, Size
from jitnn.ir.names import inherited_name
from jitnn.ir.terms import walk
from jitnn.ops.dynamic import StandIn, in_user_code, members, unwrapped, user_code
from jitnn.ops.leaves import Constant, Empty, Sizes
from jitnn.ops.tensor import DynamicTensor, Tensor, TensorLike
from jitnn.ops.variables import variable_name

if TYPE_CHECKING:
    from jitnn.ir.kernel import Kernel
    from jitnn.ops.loops import Loop, Results

P = ParamSpec("P")
R = TypeVar("R")

SMALL = 256
"""Constants of up to this many elements are folded at once, larger ones when first needed."""
MAX_FOLDED_GROWTH = 1 << 20
"""Folding may make a constant this large, or as large as its inputs. Kernels compute the rest."""
MAX_ELEMENTS = 1 << 48
MAX_OPERATIONS = 1_000_000
"""Of a model with its calls expanded and loops unrolled, which a small file can nest at will."""
_FREE_GROWTH = 16
"""Constants that are folded may be this many times as large as those that they come from."""
_SPARE_ELEMENTS = 1 << 27
"""What a graph's folded constants may hold beyond that, in all."""
_SPARE_STEPS, _SPARE_STEPS_IN_ALL = 1 << 27, 1 << 31
"""Likewise for the elements that are computed to read one constant, and all of a graph's."""

DataReader = Callable[[Tensor, bool], Array]
"""Gives the contents of a tensor that depends on the call's data; if asked, as sizes."""

_COPIES: weakref.WeakValueDictionary[tuple[TensorType, str], Array] = weakref.WeakValueDictionary()
"""By contents, so that each trace of a function does not hold its weights again."""


class Recorder(Protocol):
    """Keeps control flow as nodes of a stored graph. Where it gives None, the data decides."""

    def call(self, op: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        """Applies a public op, which it may keep as one node."""

    def branch(
        self, condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> list[Tensor] | None: ...

    def repeat(self, loop: Loop, short: int) -> Results | None: ...

    def before_export(self) -> None:
        """Raises if the current sizes are not worth an export by torch."""


class Graph:
    """The values made while tracing one plan."""

    def __init__(
        self,
        read_data: DataReader,
        first_serial: int = 0,
        optional_kernels: frozenset[type[Kernel]] = frozenset(),
    ) -> None:
        """Values of another graph may be used in this one, if their serials are lower."""
        self.read_data = read_data
        self.repeat: Callable[[Loop], Results] | None = None
        """Runs a `Loop` outside the graph, and gives its results. Without it, loops unroll."""
        self.branch: Callable[[Tensor, Callable[[bool], Any]], Any] | None = None
        """Takes a condition and what traces a side, and gives the results. Without it, the
        condition is read."""
        self.optional_kernels = optional_kernels
        """Those of the code generator that the graph is traced for."""
        self.before_unrolled_trip: Callable[[], None] = lambda: None
        """May raise, if the work is not worth it."""
        self.recorder: Recorder | None = None
        """Set while the model is traced to be stored, and not for a plan."""
        self.origins: tuple[Origin, ...] | None = None
        """What new values are attributed to; None between the user's operations."""
        self.live_values: Callable[[], Sequence[Tensor]] = tuple
        """The front end's values that are still to be used, which a cut in the plan keeps."""
        self.show: Callable[[Any], Any] = lambda result: result
        """Turns an op's result into what the user's function is given."""
        self._values: dict[tuple[Any, ...], Tensor] = {}
        self._serials = itertools.count(first_serial)
        self.operations = 0
        self.repeats = 1
        """How often the loops that are being unrolled will still trace the current code."""
        self._spare_elements, self.spare_steps = _SPARE_ELEMENTS, _SPARE_STEPS_IN_ALL

    @contextmanager
    def active(self) -> Iterator[Graph]:
        token = _GRAPH.set(self)
        try:
            yield self
        finally:
            _GRAPH.reset(token)

    def next_serial(self) -> int:
        return next(self._serials)

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that forgets all later values, whose guards need not hold any more."""
        count, operations = len(self._values), self.operations

        def roll_back() -> None:
            while len(self._values) > count:
                self._values.popitem()
            self.operations = operations

        return roll_back

    def count_operations(self, count: int, foreseen: int = 0) -> None:
        """Notes operations of the model. Refuses at once if more that are certain would not fit."""
        self.operations += count
        if self.operations + foreseen > MAX_OPERATIONS:
            raise UnsupportedError(f"a model may unroll to at most {MAX_OPERATIONS:,} operations")

    def apply(self, op: Op, inputs: tuple[Tensor, ...]) -> Tensor:
        key = (op, *[x.serial for x in inputs])
        if key not in self._values:
            value = self._values[key] = self._make(op, inputs)
            if value.is_constant and not value.name and any(x.name for x in inputs):
                value.name = inherited_name(inputs)
        return self._values[key]

    def _make(self, op: Op, inputs: tuple[Tensor, ...]) -> Tensor:
        result = _checked(op.result(inputs))
        if 0 in result.shape and not isinstance(op, Empty):
            return self.apply(Empty(result), ())
        is_static = all(isinstance(size, int) for size in result.shape)
        kind: type[Tensor] = Tensor if is_static else DynamicTensor
        value = kind(op, inputs, result, self.next_serial())
        value.origins = self.origins or ()
        value.needs_kernel |= not inputs and not op.foldable and not isinstance(op, Sizes)
        if isinstance(op, Constant):
            value.fingerprint, value.given_elements = op.fingerprint, op.array.size
            return value
        count = value.size
        if not isinstance(count, int) or not op.foldable or _uses_sizes(op):
            return value
        if count <= SMALL and not isinstance(op, Empty):
            folded = _fold_small(value)
            if folded is not None:
                return folded
        if all(x.is_constant for x in inputs) and not op.costly:
            read = sum(cast(int, x.size) for x in inputs)
            if count <= max(MAX_FOLDED_GROWTH, read) and self._has_room_for(value, count):
                value.fingerprint = _digest(repr((op, [x.fingerprint for x in inputs])).encode())
        return value

    def _has_room_for(self, value: Tensor, count: int) -> bool:
        """Steps that each double a constant, or very many steps, must not fill the memory."""
        given = max((x.given_elements for x in value.inputs), default=0)
        if count > max(MAX_FOLDED_GROWTH, _FREE_GROWTH * given):
            given = _given_elements(topological([value]))
        value.given_elements, excess = given, max(count - _FREE_GROWTH * given, 0)
        if excess > min(self._spare_elements, _SPARE_ELEMENTS // 8):
            return False
        self._spare_elements -= excess
        return True


def _given_elements(values: Sequence[Tensor]) -> int:
    return sum(x.op.array.size for x in values if isinstance(x.op, Constant))


_GRAPH: ContextVar[Graph] = ContextVar("jitnn graph")


def current_graph() -> Graph:
    graph = _GRAPH.get(None)
    if graph is None:
        raise JitnnError("jitnn.ops work only in a function given to jitnn.jit or jitnn.compile")
    return graph


@contextmanager
def holding(values: Callable[[], Any]) -> Iterator[None]:
    """Counts the tensors in some nested lists as live, besides those that are already."""
    graph = current_graph()
    outer = graph.live_values
    graph.live_values = lambda: [*outer(), *members(values(), Tensor)]
    try:
        yield
    finally:
        graph.live_values = outer


def apply(op: Op, *inputs: Tensor) -> Tensor:
    if in_user_code():  # As for a constant, or a primitive of the user's own.
        with user_code(False):
            result = current_graph().apply(op, unwrapped(inputs))
        return shown(result)
    return current_graph().apply(op, inputs)


def _checked(result: TensorType) -> TensorType:
    shape = tuple(sizes.dimension(size) for size in result.shape)
    now = [sizes.current(size) for size in shape]
    if min(now, default=0) < 0:
        raise ShapeError(f"sizes must not be negative, but the result's shape would be {now}")
    if math.prod(max(size, 1) for size in now) > MAX_ELEMENTS or len(now) > MAX_RANK:
        limits = f"at most 2^48 elements and {MAX_RANK} axes"
        raise ShapeError(f"a tensor has {limits}, but the result's shape would be {now}")
    return TensorType(result.dtype, shape)


def _uses_sizes(op: Op) -> bool:
    return any(isinstance(term, Expr) for term in walk(vars(op).values()))


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _fold_small(value: Tensor) -> Tensor | None:
    if not all(isinstance(x.op, Constant | Sizes | Empty) for x in value.inputs):
        return None
    if not any(isinstance(x.op, Sizes) for x in value.inputs):
        cheap = all(x.is_constant and cast(int, x.size) <= MAX_FOLDED_GROWTH for x in value.inputs)
        return constant(evaluate(value, [known(x) for x in value.inputs])) if cheap else None
    if not all(isinstance(x.size, int) and x.size <= SMALL for x in value.inputs):
        return None
    folded = value.op.fold([_entries(x) for x in value.inputs], cast(Any, value.shape))
    return None if folded is None else from_sizes(folded, value.dtype)


def _entries(x: Tensor) -> Array:
    if isinstance(x.op, Sizes):
        return np.array(x.op.entries, object).reshape(cast(Any, x.shape))
    return known(x).astype(object) if x.dtype in dtypes.INTEGERS else known(x)


def make_constant(x: Tensor) -> None:
    """Count x as a constant, if only its growth kept it from being one."""
    digests: dict[Tensor, str | None] = {}
    most = min(MAX_STEPS, _FREE_GROWTH * _given_elements(topological([x])))
    for value in topological([x], lambda value: not value.is_constant):
        digests[value] = value.fingerprint
        if not value.is_constant:
            small = isinstance(value.size, int) and value.size <= most
            if value.needs_kernel or not (small and value.op.foldable) or _uses_sizes(value.op):
                return
            digests[value] = _digest(repr((value.op, [digests[v] for v in value.inputs])).encode())
    x.fingerprint = digests[x]


# Making tensors


def supported(dtype: Any) -> DType:
    try:
        result: DType = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise ShapeError(f"{dtype!r} is not a data type") from None
    if result not in dtypes.ALL:
        raise UnsupportedError(f"tensors of type {result} are not supported")
    return result


def constant(array: Any, dtype: Any = None, *, key: str | None = None, name: str = "") -> Tensor:
    """A tensor with fixed contents, copied from `array`.

    A front end passes `key` for an array that never changes, to spare copying and hashing it. The
    key must stand for the same contents in every plan of an engine. Kernels show it by its `name`,
    or else by that of a variable in which the calling code holds it.
    """
    if not name and key is None and isinstance(array, np.ndarray):
        name = variable_name(array, _calling_frame())
    array = np.asarray(array, dtype)
    kind = TensorType(supported(array.dtype), array.shape)
    if key is None or array.size <= SMALL:
        array, key = shared_copy(array.astype(kind.dtype, copy=False))
    result = apply(Constant(kind, _digest(repr((kind, key)).encode()), array))
    if name and not (value := unwrapped(result)).name:
        value.name = name
    return result


def shared_copy(array: Array) -> tuple[Array, str]:
    """A row-major copy, which nobody may change since equal arrays share it, and its digest."""
    array = np.require(array, None, "C")
    key = TensorType(array.dtype, array.shape), _digest(array.reshape(-1).view(np.uint8).data)
    earlier = _COPIES.get(key)
    array = _COPIES[key] = array.copy() if earlier is None else earlier
    return array, key[1]


def from_sizes(entries: Any, dtype: DType = I64) -> Tensor:
    """An integer tensor from nested sizes, such as a shape."""
    array = np.array(entries, object)
    if any(isinstance(entry, Expr) for entry in array.flat):
        flat = tuple(entry if isinstance(entry, Expr) else int(entry) for entry in array.flat)
        return apply(Sizes(TensorType(dtype, array.shape), flat))
    wrapped = [int(entry) % (1 << 64) for entry in array.flat]
    return constant(np.array(wrapped, np.uint64).astype(dtype).reshape(array.shape))


def as_tensor(x: TensorLike | Sequence[Any], like: DType | None = None) -> Tensor:
    """Numbers take the type `like`; without it, floats are float32 and integers int64."""
    if isinstance(x, StandIn):
        x = x.unwrapped()
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Expr):
        from jitnn.ops.elementwise import cast as convert

        return convert(from_sizes(x), I64 if like is None else like)
    if isinstance(x, np.ndarray):
        return constant(x)
    array = np.asarray(x)
    if array.dtype == object or array.dtype.kind in "USc":
        raise ShapeError(f"expected a tensor, an array or a number, not {type(x).__name__}")
    if like is None:
        return constant(array, F32 if array.dtype == np.float64 else None)
    with np.errstate(all="ignore"):
        converted = array.astype(like)
    if like not in dtypes.FLOATS and not np.array_equal(converted, array):
        raise ShapeError(f"{x} is not a value of {like}, the other operand's type: cast that first")
    return constant(converted)


# Reading tensors while tracing


def contents(x: Tensor) -> Array:
    """Evaluate a tensor that does not depend on the call's data."""
    if isinstance(x.op, Constant):
        return x.op.array
    arrays: dict[Tensor, Array] = {}
    values = topological([x])
    _spend_steps(values)
    last_readers = {operand: value for value in values for operand in value.inputs}
    for value in values:
        arrays[value] = evaluate(value, [arrays[operand] for operand in value.inputs])
        for operand in value.inputs:
            if last_readers[operand] is value:
                arrays.pop(operand, None)
    return arrays[x]


def _spend_steps(values: Sequence[Tensor]) -> None:
    free = _FREE_GROWTH * _given_elements(values)
    steps = sum(max(sizes.current(value.size) - free, 0) for value in values)
    unfolded = sum(max(sizes.current(x.size) - free, 0) for x in values if not x.is_constant)
    if graph := _GRAPH.get(None):
        graph.spare_steps -= steps
    if unfolded > _SPARE_STEPS or (graph and graph.spare_steps < 0):
        raise ShapeError("working out its constants takes far more steps than the model has data")


@user_code(False)
def known(x: Tensor) -> Array:
    """The contents in this call. If they could differ in another, the plan is tied to them."""
    if not (x := unwrapped(x)).needs_kernel:
        return contents(x)
    return current_graph().read_data(x, False)


@user_code(False)
def known_sizes(x: Tensor) -> list[Size]:
    """The entries of an integer tensor as sizes, which stay dynamic wherever they can."""
    if (x := unwrapped(x)).dtype not in dtypes.INTEGERS:
        raise ShapeError(f"sizes must be integers, not {x!r}")
    if isinstance(x.op, Sizes):
        return list(x.op.entries)
    if sizes.less(MAX_FOLDED_GROWTH, x.size):
        raise ShapeError(f"a list of sizes has at most 2^20 entries, unlike {x!r}")
    if not x.needs_kernel:
        return list(contents(x).reshape(-1).tolist())
    return list(current_graph().read_data(x, True).reshape(-1).tolist())


def uniform_value(x: Tensor) -> Any:
    """The one number that fills a small constant, else None."""
    if not isinstance(x.op, Constant) or x.op.array.size > SMALL:
        return None
    array = x.op.array
    first = array.flat[0]
    return first.item() if array.tobytes() == first.tobytes() * array.size else None


# Attributing values and errors to the user's operations


@contextmanager
def source_operation(kind: str, place: str) -> Iterator[None]:
    """Ops applied inside count as one operation of the user's model, which errors then name."""
    graph = current_graph()
    if graph.origins is not None:
        yield
        return
    graph.origins = (Origin(kind, place, graph.next_serial()),)
    decisions = sizes.decisions()
    try:
        with user_code(False):
            yield
    except JitnnError as error:
        if isinstance(error, ShapeError):
            error.at_any_size = sizes.decisions() == decisions
        error.args = (f"{kind} {place}: {error}",)
        raise
    finally:
        graph.origins = None


_NOT_CALLERS = ("jitnn.ops", "jitnn.frontends.numpy", "numpy.")


def shown(result: R) -> R:
    return cast(R, current_graph().show(result)) if in_user_code() else result


def _calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame = frame.f_back
    return frame


def caller() -> str:
    frame = _calling_frame()
    return f"({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a public op: called from a traced function, it is one source operation."""

    @functools.wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> R:
        graph = current_graph()
        run: Callable[..., R] = function
        if graph.recorder is not None:
            run = functools.partial(graph.recorder.call, function)
        if graph.origins is not None:
            return run(*args, **kwargs)
        with source_operation(function.__name__, caller()):
            result = run(*unwrapped(args), **unwrapped(kwargs))
        return shown(result)

    return traced
