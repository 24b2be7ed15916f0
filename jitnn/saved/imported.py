"""ONNX models in a saved engine. Each keeps its own nodes, with its weights as external data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from jitnn.frontends.base import Model
from jitnn.frontends.onnx.model import OnnxModel
from jitnn.frontends.onnx.reader import WeightReader, tensors_in
from jitnn.frontends.onnx.types import bit_width
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import ModelError
from jitnn.saved.archive import Piece
from jitnn.saved.traced import TracedGraph, TracedModel, Variant
from jitnn.saved.weights import WEIGHTS, WeightWriter

_INLINE_BYTES = 1024
"""ONNX's tools read shapes and axes only from tensors that are stored in the graph."""


def parts_of(model: Model, weights: WeightWriter) -> list[dict[str, bytes]]:
    if isinstance(model, OnnxModel):
        return [{"model": self_contained(model, weights)}]
    assert isinstance(model, TracedModel)
    return [
        {"model": self_contained(graph, weights), "guards": self_contained(guards, weights)}
        for graph, guards in model.variants
    ]


def model_in(
    graphs: Sequence[Mapping[str, Piece]], outputs: Sequence[str], weights: Piece, name: str
) -> Model:
    def proto(data: Piece) -> Any:
        try:
            return onnx.ModelProto.FromString(bytes(data))
        except DecodeError as error:
            raise ValueError(str(error)) from None

    reader = _StoredWeights(memoryview(weights))
    if "guards" not in graphs[0]:
        return OnnxModel(proto(graphs[0]["model"]), {}, reader, name)
    protos = (proto(graph[part]) for graph in graphs for part in ("model", "guards"))
    traced = [TracedGraph(each, reader, name, number) for number, each in enumerate(protos)]
    return TracedModel([*map(Variant, traced[::2], traced[1::2])], outputs)


def self_contained(model: OnnxModel, weights: WeightWriter) -> bytes:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.structure)
    for tensor in tensors_in(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(_tensor(tensor.name, model.reader.array(tensor), weights))
    for name, weight in model.weights.items():
        proto.graph.initializer.append(_tensor(name, weight.array, weights))
    return bytes(proto.SerializeToString())


def _tensor(name: str, array: Array, weights: WeightWriter) -> onnx.TensorProto:
    if array.nbytes <= _INLINE_BYTES:
        return numpy_helper.from_array(array, name)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, data_type=code, dims=array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    if bit_width(array.dtype) < 8:
        array = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    place = {"location": WEIGHTS, "offset": weights.offset_of(array), "length": array.nbytes}
    for entry, value in place.items():
        tensor.external_data.add(key=entry, value=str(value))
    return tensor


class _StoredWeights(WeightReader):
    """Serves external data from the saved engine itself, and never from another file."""

    def __init__(self, data: memoryview) -> None:
        super().__init__(None)
        self._data = data

    def _external(self, entries: dict[str, str], needed: int) -> memoryview:
        location, offset = entries.get("location"), int(entries.get("offset", 0))
        if location != WEIGHTS or offset < 0:
            raise ModelError(f"its data must be in {WEIGHTS}, not at {offset} in {location!r}")
        return self._data[offset:][:needed]
