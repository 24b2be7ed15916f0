"""The arithmetic and the memory traffic that a case cannot avoid."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple

import onnx


class Work(NamedTuple):
    operations: int
    """Two for each multiply-add of a matrix product or a convolution."""
    bytes: int
    """Inputs, outputs and weights, once each."""


def profiled_operations(profile: Path) -> int:
    """From ONNX Runtime's profile of one run, which holds the shapes that each node met."""
    total = 0
    for event in json.loads(profile.read_text()):
        node = event.get("args", {})
        if node.get("output_type_shape"):
            inputs, outputs = (
                [shape for typed in node[f"{side}_type_shape"] for shape in typed.values()]
                for side in ("input", "output")
            )
            total += 2 * _multiply_adds(node["op_name"], inputs, outputs[0])
    return total


def _multiply_adds(kind: str, inputs: list[list[int]], output: list[int]) -> int:
    match kind:
        case "MatMul" | "MatMulInteger":
            return math.prod(output) * inputs[0][-1]
        case "Gemm":
            return math.prod(inputs[0]) * output[1]
        case "Conv" | "ConvInteger":
            return math.prod(output) * math.prod(inputs[1][1:])
        case "ConvTranspose":
            return math.prod(inputs[0]) * math.prod(inputs[1][1:])
        case "LSTM" | "GRU":
            return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return 0


def weight_bytes(path: Path, precision: str) -> int:
    """Embedding tables do not count, since a call reads little of them."""
    graph = onnx.load(path, load_external_data=False).graph
    read = {name for node in graph.node if node.op_type != "Gather" for name in node.input}
    widest = 2 if precision in ("float16", "bfloat16") else 4
    return sum(
        math.prod(weight.dims)
        * min(onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize, widest)
        for weight in graph.initializer
        if weight.name in read
    )
