"""Reads a model file and its weights, which are viewed where they lie instead of copied."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from jitnn.frontends.onnx.types import bit_width, element_type
from jitnn.ir.dtypes import BOOL, U8, Array, DType
from jitnn.ir.errors import ModelError

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the model itself with 'git lfs pull'",
    b"PK\x03\x04": "a zip archive, a PyTorch checkpoint, or a saved engine for jitnn.load",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint",
    b"\x80\x04": "a pickle, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"<": "a web page or XML",
    b"{": "JSON",
}
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    encoded: memoryview
    payload: memoryview


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError("a number is cut short")


def _fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    while end < len(message):
        start = end
        tag, payload = _varint(message, start)
        if tag & 7 == _DELIMITED:
            length, payload = _varint(message, payload)
            end = payload + length
        elif tag & 7 == _VARINT:
            end = _varint(message, payload)[1]
        elif tag & 7 in _FIXED_WIDTHS:
            end = payload + _FIXED_WIDTHS[tag & 7]
        else:
            raise DecodeError("it is not a Protocol Buffers message")
        if end > len(message):
            raise DecodeError(f"it is truncated, by at least {end - len(message)} bytes")
        yield _Field(tag >> 3, message[start:end], message[payload:end])


def _split(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without one field, and that field's payloads."""
    fields = list(_fields(message))
    rest = b"".join(field.encoded for field in fields if field.number != number)
    return rest, [field.payload for field in fields if field.number == number]


def _parse(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """Protocol Buffers would copy each weight twice, so the initializers' bytes stay out of it."""
    rest, graphs = _split(data, onnx.ModelProto.GRAPH_FIELD_NUMBER)
    model, payloads = onnx.ModelProto.FromString(rest), {}
    for graph in graphs:
        rest, initializers = _split(graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            rest, raw = _split(initializer, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if raw:
                payloads[tensor.name] = raw[-1]
    return model, payloads


def read_model(path: Path) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model, and by name the bytes that its main graph's initializers are left without."""
    name = repr(str(path))
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{name} is {'a folder, ' if path.is_dir() else ''}not a model file")
        # NumPy allocates huge pages, which makes this faster than reading into bytes.
        data = memoryview(np.fromfile(path, U8).data).toreadonly()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if not data:
        raise ModelError(f"{name} is empty")
    for signature, kind in _OTHER_FORMATS.items():
        if data[: len(signature)] == signature:
            raise ModelError(f"{name} is not an ONNX model, but {kind}")
    try:
        return _parse(data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is damaged: {error}") from None


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class WeightReader:
    """Decodes tensors, and maps the files of external data beside the model at `path`."""

    def __init__(self, path: Path | None) -> None:
        self.folder = path and path.absolute().parent
        # A download cache links a model and its data to files that share another folder.
        self.real_folders = [path.parent.resolve(), path.resolve().parent] if path else []
        self._mapped: dict[Path, tuple[memoryview, os.stat_result]] = {}

    @property
    def files(self) -> list[Path]:
        """The files of external data that have been read."""
        return list(self._mapped)

    def check_unchanged(self) -> None:
        """A mapped file that was rewritten in place no longer holds this model's weights."""
        for path, (_, before) in self._mapped.items():
            now = path.stat() if path.exists() else before
            if os.path.samestat(now, before) and _stamp(now) != _stamp(before):
                raise ModelError(f"{str(path)!r} changed after it was loaded: compile it again")

    def array(self, tensor: onnx.TensorProto, raw: memoryview | bytes | None = None) -> Array:
        """`raw` stands for the tensor's `raw_data`."""
        try:
            return self._decode(tensor, raw)
        except (ModelError, ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        try:
            array = np.zeros(tuple(sparse.dims), values.dtype)
            if indices.ndim == 1:
                array.flat[indices] = values
            else:
                array[tuple(indices.T)] = values
        except (IndexError, ValueError, MemoryError) as error:
            raise ModelError(f"sparse tensor {sparse.values.name!r}: {error}") from None
        return array

    def _decode(self, tensor: onnx.TensorProto, raw: memoryview | bytes | None) -> Array:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"sizes must not be negative, unlike {list(shape)}")
        needed = -(-math.prod(shape) * bit_width(dtype) // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external({entry.key: entry.value for entry in tensor.external_data}, needed)
        elif raw is None and not tensor.HasField("raw_data"):
            return numpy_helper.to_array(tensor)
        raw = tensor.raw_data if raw is None else raw
        if len(raw) != needed:
            raise ModelError(f"{dtype}{list(shape)} takes {needed} bytes, but has {len(raw)}")
        return _from_bytes(raw, dtype, tensor)

    def _external(self, entries: dict[str, str], needed: int) -> memoryview:
        location, start = entries.get("location", ""), int(entries.get("offset", 0))
        if self.folder is None:
            raise ModelError(f"its data is in {location!r}: pass the model's path, not a proto")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(f"external data must be in the model's folder, unlike {location!r}")
        data, end = self._map(self.folder / location), start + int(entries.get("length", needed))
        if not 0 <= start <= end <= len(data):
            held = f"{location!r} has {len(data)} bytes"
            raise ModelError(f"its external data is bytes {start} to {end}, but {held}")
        return data[start:end]

    def _map(self, path: Path) -> memoryview:
        if path not in self._mapped:
            if not path.is_file():
                raise ModelError(f"its external data file {str(path)!r} is missing")
            if not any(path.resolve().is_relative_to(folder) for folder in self.real_folders):
                raise ModelError(f"{str(path)!r} is a link that leads out of the model's folder")
            try:
                with path.open("rb") as file:
                    status = os.fstat(file.fileno())
                    mapped = status.st_size and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from None
            self._mapped[path] = memoryview(mapped or b""), status
        return self._mapped[path][0]


def _from_bytes(raw: memoryview | bytes, dtype: DType, tensor: onnx.TensorProto) -> Array:
    if bit_width(dtype) < 8:
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(raw))
        return numpy_helper.to_array(packed)
    flat = np.frombuffer(raw, U8) != 0 if dtype == BOOL else np.frombuffer(raw, dtype)
    return flat.reshape(tuple(tensor.dims))
