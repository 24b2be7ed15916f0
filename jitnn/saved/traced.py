"""Traced code as format 1 holds it: ONNX graphs, each for the sizes that meet its guards."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import onnx

from jitnn.frontends.base import Model
from jitnn.frontends.onnx.graph import Node
from jitnn.frontends.onnx.interpreter import Interpreter
from jitnn.frontends.onnx.model import OnnxModel
from jitnn.frontends.onnx.reader import WeightReader
from jitnn.frontends.onnx.types import Traced, Weight
from jitnn.frontends.stored.model import UnsavedShape
from jitnn.ir import sizes
from jitnn.ir.calls import TensorSpec
from jitnn.ir.errors import ShapeError
from jitnn.ir.graph import Origin, TensorType
from jitnn.ir.index import Size
from jitnn.ops import Tensor
from jitnn.ops.builder import apply, known
from jitnn.ops.leaves import Input
from jitnn.passes.rewrite import attributed_to
from jitnn.saved import operators  # noqa: F401 (adds those of format 1 to the table)
from jitnn.support.text import printable

SOURCE_KEY = "jitnn.source"
"""Node metadata: the number, kind and place of the operation that the node is a part of."""


class TracedGraph(OnnxModel):
    """Its nodes count as the operations that they were traced from, in plans and in errors."""

    def __init__(
        self, proto: onnx.ModelProto, weights: WeightReader, name: str, number: int
    ) -> None:
        super().__init__(proto, {}, weights, name)
        # Each graph numbers its weights from 0, but one engine holds those of all the graphs.
        own = cast(dict[str, Weight], self.weights)
        for tensor in proto.graph.initializer:
            offset = {entry.key: entry.value for entry in tensor.external_data}.get("offset")
            key = f"{tensor.name} of graph {number}" if offset is None else f"weight at {offset}"
            own[tensor.name] = replace(own[tensor.name], key=key)
        by_source: dict[str, Origin] = {}
        self._origins: dict[str, Origin] = {}
        for node in proto.graph.node:
            for source in (entry.value for entry in node.metadata_props if entry.key == SOURCE_KEY):
                order, kind, place = json.loads(source)
                origin = Origin(printable(kind), printable(place), int(order))
                self._origins[node.output[0]] = by_source.setdefault(source, origin)

    def interpreter(self, seed: Tensor) -> Interpreter:
        return _Attributing(seed, self._origins)


class _Attributing(Interpreter):
    def __init__(self, seed: Tensor, origins: Mapping[str, Origin]) -> None:
        super().__init__(seed)
        self._origins = origins

    def _apply(self, node: Node) -> Sequence[Traced]:
        origin = self._origins.get(next(iter(node.outputs), ""))
        with attributed_to(() if origin is None else (origin,)):
            return super()._apply(node)


class Variant(NamedTuple):
    graph: TracedGraph
    guards: TracedGraph


class TracedModel(Model):
    is_saved = True

    def __init__(self, variants: Sequence[Variant], output_names: Sequence[str]) -> None:
        self.variants, first = variants, variants[0].graph
        self.inputs: Sequence[TensorSpec] = _merged([v.graph.inputs for v in variants])
        self.optional_inputs = first.optional_inputs
        outputs = zip(output_names, _merged([v.graph.outputs for v in variants]), strict=True)
        self.outputs: Sequence[TensorSpec] = [TensorSpec(n, x.dtype, x.shape) for n, x in outputs]

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        for graph, guards in self.variants:
            fitted = _fitted(graph.inputs, inputs)
            if fitted is not None and _hold(guards, fitted):
                return graph.trace(fitted)
        raise UnsavedShape.of(inputs)


def _hold(guards: TracedGraph, inputs: Mapping[str, Tensor]) -> bool:
    try:
        return bool(known(guards.trace(inputs)[0]).all())
    except ShapeError:  # A later count is worked out as if the guards on an earlier one held.
        return False


def _merged(alternatives: Sequence[Sequence[TensorSpec]]) -> list[TensorSpec]:
    """Axes on which the graphs differ are dynamic, under one name if they differ alike."""
    names: dict[tuple[int | str, ...], str] = {}
    merged = []
    for specs in zip(*alternatives, strict=True):
        first, shapes = specs[0], [spec.shape or () for spec in specs]
        shape = tuple(
            each[0] if len(set(each)) == 1 else names.setdefault(each, f"{first.name}.{axis}")
            for axis, each in enumerate(zip(*shapes, strict=False))
        )
        one_rank = len(set(map(len, shapes))) == 1
        merged.append(TensorSpec(first.name, first.dtype, shape if one_rank else None))
    return merged


def _fitted(specs: Sequence[TensorSpec], inputs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The inputs with the sizes that a graph declares, if they have them."""
    named: dict[str, Size] = {}
    fitted = dict(inputs)
    for spec in specs:
        x, declared = inputs[spec.name], spec.shape or ()
        if len(declared) != x.ndim:
            return None
        pairs = zip(declared, x.shape, strict=True)
        shape = tuple(named.setdefault(n, size) if isinstance(n, str) else n for n, size in pairs)
        if not sizes.same_shape(shape, x.shape):
            return None
        if isinstance(x.op, Input):  # A decoder gives other values, whose sizes agree already.
            fitted[spec.name] = apply(Input(TensorType(x.dtype, shape), x.op.position))
    return fitted
