"""Writes a model that is code, such as a function or a module, as the graphs that it traces to.

Code may branch on its inputs' sizes, so there is a graph for each way that it went.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import onnx

from jitnn.frontends.base import RANDOM_SEED, Model, TensorSpec
from jitnn.ir import sizes
from jitnn.ir.dtypes import BOOL, Array
from jitnn.ir.errors import InputError, ShapeError, UnsupportedError
from jitnn.ir.graph import topological
from jitnn.ir.index import Size
from jitnn.ir.sizes import Guard, SizeScope, SizeValues
from jitnn.ops import Tensor
from jitnn.ops.builder import Graph, apply
from jitnn.ops.leaves import Input
from jitnn.runtime.planner import Call, symbolic_call
from jitnn.saved import primitives
from jitnn.saved.weights import WeightWriter
from jitnn.saved.writer import GraphWriter
from jitnn.shapes import Range, cover

_SAMPLES = (64, 1, 2, 3, 1024)
"""Sizes to try for a dynamic axis that has no range."""
_COMPARISONS = {"==": "Equal", "!=": "Equal", ">=": "GreaterOrEqual"}


class Trace(NamedTuple):
    call: Call
    guards: list[Guard]
    graph: onnx.ModelProto
    guard_graph: onnx.ModelProto
    """Has the same inputs, and gives whether their sizes meet the guards."""


def trace_all(
    model: Model,
    inputs: Sequence[TensorSpec],
    ranges: Mapping[str, Range],
    calls: Iterable[Call],
    weights: WeightWriter,
) -> list[Trace]:
    """Graphs for all sizes in the ranges, and for the calls that the engine has served."""
    traces: list[Trace] = []

    def guards_at(call: Call) -> list[Guard]:
        for trace in traces:
            same = trace.call.signature == call.signature
            if same and SizeValues(call.symbols).satisfy(trace.guards):
                return trace.guards
        traces.append(_trace(model, call, weights))
        return traces[-1].guards

    declared = _declared_call(model, inputs)
    if all(name in ranges for name in declared.names):
        box = [ranges[name] for name in declared.names]
        cover(box, lambda symbols: guards_at(declared._replace(symbols=tuple(symbols))))
        samples = []
    else:
        samples = [declared._replace(symbols=s) for s in _samples(declared.names, ranges)]
    # Other shapes would loosen the saved inputs, whose ranges could then not be built ahead.
    served = [call for call in calls if not ranges or call.signature == declared.signature]
    for call in (*served, *samples):
        with suppress(InputError, ShapeError):
            guards_at(call)
    if not traces:
        raise UnsupportedError("the engine must be called, or given shapes, before it is saved")
    return traces


def _declared_call(model: Model, inputs: Sequence[TensorSpec]) -> Call:
    specs = [*inputs, *(spec for spec in model.optional_inputs if spec == RANDOM_SEED)]
    shapes = [spec.shape or () for spec in specs]
    return symbolic_call(
        [
            (spec.name, spec.dtype, [1 if isinstance(n, str) else n for n in shape], shape)
            for spec, shape in zip(specs, shapes, strict=True)
        ]
    )


def _samples(names: Sequence[str], ranges: Mapping[str, Range]) -> list[tuple[int, ...]]:
    """Each axis at each of its sizes, while the others stay at one of theirs."""
    choices = [ranges.get(name, _SAMPLES) for name in names]
    bases = [[each[rank % len(each)] for each in choices] for rank in range(len(_SAMPLES))]
    return [
        (*base[:axis], size, *base[axis + 1 :])
        for base, axis in itertools.product(bases, range(len(names)))
        for size in choices[axis]
    ]


def _trace(model: Model, call: Call, weights: WeightWriter) -> Trace:
    names = [n if call.names.count(n) == 1 else f"{n}.{i}" for i, n in enumerate(call.names)]
    scope = SizeScope(call.symbols, names)
    with scope.active(), Graph(_refuse_data).active():
        inputs = {name: apply(Input(kind, i)) for i, (name, kind) in enumerate(call.signature)}
        outputs = model.trace(inputs)
        out, written = _writer(inputs, weights), {x: name for name, x in inputs.items()}
        for value in sorted(topological(outputs), key=lambda value: value.serial):
            if value not in written:
                out.origin = next(iter(value.origins), None)
                written[value] = primitives.write(out, value, [written[x] for x in value.inputs])
        named = zip(model.outputs, outputs, strict=True)
        graph = out.model([(_spec(str(spec.name), x), written[x]) for spec, x in named])
        guards = list(scope.guards)
        return Trace(call, guards, graph, _guard_graph(_writer(inputs, weights), guards))


def _writer(inputs: Mapping[str, Tensor], weights: WeightWriter) -> GraphWriter:
    out = GraphWriter([_spec(name, x) for name, x in inputs.items()], weights)
    for name, x in inputs.items():
        for axis, size in enumerate(x.shape):
            out.define_symbol(size, name, axis)
    if RANDOM_SEED.name in inputs:
        out.default(RANDOM_SEED)
    return out


def _guard_graph(out: GraphWriter, guards: Sequence[Guard]) -> onnx.ModelProto:
    answers = [out.constant([True], BOOL)]
    for size, relation in guards:
        answer = out.node(_COMPARISONS[relation], out.size(size), out.size(0))
        answers.append(out.node("Not", answer) if relation == "!=" else answer)
    return out.model([(TensorSpec("guards", BOOL, (1,)), out.chain("And", answers))])


def _spec(name: str, x: Tensor) -> TensorSpec:
    def declared(size: Size) -> int | str:
        return size if isinstance(size, int) else sizes.symbolic_name(size)

    return TensorSpec(name, x.dtype, tuple(map(declared, x.shape)))


def _refuse_data(value: Tensor, as_sizes: bool) -> Array:
    raise UnsupportedError("traced code whose sizes or branches depend on its data cannot be saved")
