"""Reads a TFLite flatbuffer."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from jitnn.frontends.operations.graph import Argument, Graph, Operand, Operation, Quantization
from jitnn.frontends.operations.interpreter import GraphModel, required_arguments
from jitnn.frontends.tflite.builtins import BUILTINS, CUSTOM, Builtin
from jitnn.ir import dtypes
from jitnn.ir.errors import ModelError, UnsupportedError

_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error)
_MAX_NESTING = 32
_QUANTISED_TYPES = (dtypes.I8, dtypes.U8, dtypes.I16)


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_TYPES = _names(tflite.TensorType)
_DTYPES = {dtype.name.upper(): dtype for dtype in dtypes.ALL}


def load(path: Path) -> GraphModel:
    name = repr(str(path))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from None
    if data[4:8] != b"TFL3":
        raise ModelError(f"{name} is not a TFLite file")
    try:
        return GraphModel(_Reader(data).graph(0, 0))
    except _MALFORMED as error:
        raise ModelError(f"{name} is truncated or damaged: {error!r}") from None


def _vector(table: Any, field: str) -> list[Any]:
    empty = getattr(table, f"{field}Length")() == 0
    return [] if empty else list(getattr(table, f"{field}AsNumpy")().tolist())


def _within(index: int, count: int) -> int:
    """The schema's accessors check no bounds."""
    if not 0 <= index < count:
        raise IndexError(f"index {index} among {count}")
    return index


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._model = data, tflite.Model.GetRootAs(data)
        self._graphs: dict[int, Graph] = {}

    def graph(self, number: int, depth: int) -> Graph:
        if number in self._graphs:
            return self._graphs[number]
        source = self._model.Subgraphs(_within(number, self._model.SubgraphsLength()))
        count, inputs = source.TensorsLength(), _vector(source, "Inputs")
        _within(depth, _MAX_NESTING)
        operands = [self._operand(source.Tensors(i), i in inputs) for i in range(count)]
        graph = Graph(operands, [], tuple(_within(i, count) for i in inputs))
        graph.outputs = tuple(_within(i, count) for i in _vector(source, "Outputs"))
        for position in range(source.OperatorsLength()):
            graph.operations.append(self._operation(source.Operators(position), graph, depth))
        graph.run_order()
        self._graphs[number] = graph
        return graph

    def _operand(self, tensor: Any, is_input: bool) -> Operand:
        """Only an input's shape is binding: the others were written for one size of input."""
        name, kind = (tensor.Name() or b"").decode(errors="replace"), _TYPES.get(tensor.Type())
        if kind not in _DTYPES or tensor.Sparsity() is not None:
            form = "sparse" if kind in _DTYPES else f"of type {kind}"
            raise UnsupportedError(f"tensor {name!r} is {form}, which is not supported")
        dtype, shape = _DTYPES[kind], _vector(tensor, "Shape")
        operand = Operand(dtype, None, _quantization(tensor.Quantization(), dtype, shape), name)
        buffer = self._model.Buffers(_within(tensor.Buffer(), self._model.BuffersLength()))
        if is_input:
            declared = _vector(tensor, "ShapeSignature") or shape
            operand.shape = tuple(None if size < 0 else size for size in declared)
        elif buffer.DataLength() or buffer.Offset() > 1:
            outside = memoryview(self._data)[buffer.Offset() :][: buffer.Size()]
            stored = buffer.DataAsNumpy() if buffer.DataLength() else outside
            operand.value = np.require(np.frombuffer(stored, dtype).reshape(shape), None, "A")
        elif tensor.IsVariable() or 0 in shape:
            zero = operand.quantization.zeros[0] if operand.quantization else 0
            operand.value = np.broadcast_to(np.array(zero, dtype), shape)
        return operand

    def _operation(self, operator: Any, graph: Graph, depth: int) -> Operation:
        codes = self._model.OperatorCodesLength()
        code = self._model.OperatorCodes(_within(operator.OpcodeIndex(), codes))
        name = _OPERATORS.get(code.BuiltinCode(), f"number {code.BuiltinCode()}")
        table = CUSTOM if name == "CUSTOM" else BUILTINS
        name = code.CustomCode().decode(errors="replace") if table is CUSTOM else name
        if name not in table:
            raise UnsupportedError(f"the TFLite operator {name!r} is not supported")
        builtin, count = table[name], len(graph.operands)
        inputs = [None if i == -1 else _within(i, count) for i in _vector(operator, "Inputs")]
        outputs = tuple(_within(i, count) for i in _vector(operator, "Outputs"))
        arguments = _named(name, builtin, inputs)
        attributes = {**builtin.fixed, **_options(name, builtin, operator)}
        if "models" in builtin.options.values():
            models = [
                Operand(dtypes.U8, (), value=self.graph(n, depth + 1))
                for n in attributes.pop("models")
            ]
            arguments["models"] = (count, count + 1)
            graph.operands += models
        for needed in required_arguments(builtin.mapping) - {*arguments, *attributes}:
            raise ModelError(f"{name} lacks its {needed!r}")
        return Operation(name, builtin.mapping, arguments, outputs, attributes)


def _quantization(table: Any, dtype: dtypes.DType, shape: list[int]) -> Quantization | None:
    scales = [] if table is None or dtype not in _QUANTISED_TYPES else _vector(table, "Scale")
    if not any(scales):
        return None
    # Some converters give a vector the axis of the filter that it belongs to.
    axis = _within(table.QuantizedDimension(), len(shape)) if len(shape) > 1 < len(scales) else 0
    return Quantization(tuple(scales), tuple(_vector(table, "ZeroPoint") or [0]), axis)


def _named(name: str, builtin: Builtin, inputs: list[int | None]) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for slot in builtin.inputs.split():
        argument, is_list, count = slot.removesuffix("?").partition("*")
        length = (int(count) if count else len(inputs)) if is_list else 1
        taken, inputs = inputs[:length], inputs[length:]
        if is_list and (len(taken) == length or slot.endswith("?")):
            arguments[argument] = tuple(taken)
        elif taken and taken[0] is not None and not is_list:
            arguments[argument] = taken[0]
        elif not slot.endswith("?"):
            raise ModelError(f"{name} lacks its input {argument!r}")
    if inputs:
        raise ModelError(f"{name} has {len(inputs)} inputs more than its ({builtin.inputs})")
    return arguments


def _options(name: str, builtin: Builtin, operator: Any) -> Mapping[str, Any]:
    """By the names of the mapping's arguments. Fields that share one form a list."""
    if name in CUSTOM:
        from flatbuffers import flexbuffers

        fields = flexbuffers.Loads(bytes(_vector(operator, "CustomOptions")))
    elif builtin.options and (stored := operator.BuiltinOptions()) is not None:
        table = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
        table.Init(stored.Bytes, stored.Pos)
        fields = {
            field: _vector(table, field)
            if hasattr(table, f"{field}Length")
            else getattr(table, field)()
            for field in builtin.options
        }
    else:
        return {}
    options: dict[str, Any] = {}
    for field, argument in builtin.options.items():
        if not argument and fields[field]:
            raise UnsupportedError(f"{name} with {field} {fields[field]} is not supported")
        if argument and field in fields:
            earlier = np.ravel(options[argument]).tolist() if argument in options else None
            options[argument] = fields[field] if earlier is None else [*earlier, fields[field]]
    if "scheme" in options:
        options["scheme"] += 1  # NNAPI counts from 1.
    return options
