"""Traces a parsed graph: applies each node's mapping to the values so far."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx

from jitnn.frontends.onnx.graph import Body, Node
from jitnn.frontends.onnx.registry import Operator, Takes
from jitnn.frontends.onnx.types import AnyTensor, Narrow, Traced, stored, tagged, tensors_in
from jitnn.ir.dtypes import U64
from jitnn.ir.errors import ModelError, ShapeError
from jitnn.ops import Tensor, random
from jitnn.ops.builder import current_graph, holding, source_operation


class Closure(NamedTuple):
    """A loop's body with the values around it, which can be traced at any later time."""

    call: Callable[[Tensor, Sequence[Traced]], list[Traced]]
    """Takes the trip's number, and the body's inputs."""
    reads: list[Traced]


class Interpreter:
    def __init__(self, seed: Tensor) -> None:
        self.seed = seed
        self.left_padded = False
        """See `Model.trace_left_padded`."""
        self._frames: list[tuple[Body, dict[str, Traced]]] = []
        self._nodes: list[Node] = []
        self._repeats: tuple[int, ...] = ()

    def live_values(self) -> list[Tensor]:
        values = [value for _, frame in self._frames for value in frame.values()]
        return list(dict.fromkeys(tensors_in(values)))

    @property
    def place(self) -> tuple[str, str]:
        """The kind and the place of the current node."""
        return self._nodes[-1].kind, self._nodes[-1].place

    def stream(self, seed: bytes = b"") -> int:
        """The number of the current node's stream of random numbers, the same in every trace."""
        path = repr([*(node.outputs for node in self._nodes), self._repeats]).encode()
        return int.from_bytes(hashlib.blake2b(path + seed, digest_size=8).digest())

    def repeated(self, number: int) -> Interpreter:
        """For one of several runs of the same body, which each draw random numbers of their own."""
        inner = copy.copy(self)
        inner._repeats = (*self._repeats, number)
        return inner

    def closure(self, body: Body) -> Closure:
        captured = {name: self._lookup(name) for name in body.captured}
        node, stream = self._nodes[-1], self.stream()

        def call(trip: Tensor, arguments: Sequence[Traced]) -> list[Traced]:
            inner = copy.copy(self)
            inner._frames, inner._nodes = [(body, captured)], [node]
            with inner.own_work():
                inner.seed = (random.mixed(self.seed) ^ stream) + trip.astype(U64)
            with holding(inner.live_values):
                return inner.call(body, arguments)

        return Closure(call, [stored(x) if isinstance(x, Narrow) else x for x in captured.values()])

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Attributes ops to the current node. Those of its subgraphs stand for themselves."""
        with source_operation(*self.place):
            yield

    def call(self, body: Body, arguments: Sequence[Traced]) -> list[Traced]:
        if len(arguments) != len(body.inputs):
            with self.own_work():
                raise ModelError(f"its body takes {len(body.inputs)} inputs, not {len(arguments)}")
        return self.run(body, dict(zip(body.inputs, arguments, strict=True)))

    def run(self, body: Body, inputs: Mapping[str, Traced]) -> list[Traced]:
        current_graph().count_operations(len(body.nodes) + 1)
        values = dict(inputs)
        self._frames.append((body, values))
        try:
            for node in body.nodes:
                values.update(zip(node.outputs, self._apply(node), strict=False))
                for name in node.last_to_read:
                    values.pop(name, None)
            return [self._lookup(name) for name in body.outputs]
        finally:
            self._frames.pop()

    def _lookup(self, name: str) -> Traced:
        for body, values in reversed(self._frames if name else []):
            if name in values:
                return values[name]
            if name in body.weights:
                return body.weights[name].traced()
        return None

    def _apply(self, node: Node) -> Sequence[Traced]:
        inputs, action = [self._lookup(name) for name in node.inputs], node.action
        self._nodes.append(node)
        try:
            if isinstance(action, Body):
                return self._call_function(action, inputs)
            attributes = node.attributes
            if isinstance(action, Operator) and "interpreter" in action.signature.parameters:
                attributes = {**attributes, "interpreter": self}
                if node.subgraphs:
                    with self.own_work():
                        _check_inputs(action, inputs)
                    return _listed(node, action.function(*inputs, **attributes))
            with self.own_work():
                if isinstance(action, Operator):
                    return _listed(node, _apply_mapping(action, inputs, attributes))
                assert action is not None
                return self._call_function(action(tuple(map(_serialised_type, inputs))), inputs)
        finally:
            self._nodes.pop()

    def _call_function(self, body: Body, inputs: list[Traced]) -> list[Traced]:
        return self.call(body, inputs + [None] * (len(body.inputs) - len(inputs)))


def _apply_mapping(mapping: Operator, inputs: list[Any], attributes: Mapping[str, Any]) -> Any:
    if mapping.takes is Takes.BITS and inputs and isinstance(inputs[0], Narrow):
        dtype = inputs[0].dtype
        bits = [stored(x) if isinstance(x, Narrow) and x.dtype == dtype else x for x in inputs]
        moved = _apply_mapping(mapping, bits, attributes)
        return tuple(tagged(x, dtype) for x in (moved if isinstance(moved, tuple) else [moved]))
    _check_inputs(mapping, inputs)
    return mapping.function(*inputs, **attributes)


def _check_inputs(mapping: Operator, inputs: Sequence[Traced]) -> None:
    """Against the mapping's annotations."""
    for position, x in enumerate(inputs):
        name, kinds = mapping.input_kinds[min(position, len(mapping.input_kinds) - 1)]
        if isinstance(x, Tensor):
            found, fits = "a tensor", "list" not in kinds
        elif isinstance(x, Narrow):
            found, fits = str(x.dtype), "AnyTensor" in kinds
        elif isinstance(x, list):
            of_tensors = "Traced" in kinds or all(isinstance(item, Tensor) for item in x)
            found, fits = "this sequence", "list" in kinds and of_tensors
        else:
            found, fits = "nothing", "None" in kinds
        if not fits and not ("Traced" in kinds and "list" not in kinds):
            raise ShapeError(f"it does not take {found} as its input {position} ({name})")


def _listed(node: Node, result: Any) -> Sequence[Traced]:
    """Several outputs come as a tuple, since a list is a sequence."""
    results = result if isinstance(result, tuple) else (result,)
    if any(node.outputs[len(results) :]):
        raise ModelError(f"it gives {len(results)} outputs here, not {len(node.outputs)}")
    return results


def _serialised_type(x: Traced) -> bytes:
    proto = onnx.TypeProto()
    if isinstance(x, AnyTensor):
        shape = [size if isinstance(size, int) else None for size in x.shape]
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        proto = onnx.helper.make_tensor_type_proto(code, shape)
    elif x is not None:
        element = onnx.TypeProto.FromString(_serialised_type(x[0] if x else None))
        proto = onnx.helper.make_sequence_type_proto(element)
    return bytes(proto.SerializeToString())
