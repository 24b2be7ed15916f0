"""Writes a model that came from ONNX back as it was, with its weights in the saved engine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx

from jitnn.frontends.onnx.model import OnnxModel
from jitnn.saved.weights import WeightWriter


def self_contained(model: OnnxModel, weights: WeightWriter) -> onnx.ModelProto:
    model.reader.check_unchanged()
    proto = onnx.ModelProto()
    proto.CopyFrom(model.structure)
    for tensor in _tensors_in(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(weights.tensor(tensor.name, model.reader.array(tensor)))
    for name, weight in model.weights.items():
        proto.graph.initializer.append(weights.tensor(name, weight.array))
    return proto


def _tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(part)
