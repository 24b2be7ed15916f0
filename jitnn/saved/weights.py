"""The weights of a saved engine: one member, which its graphs refer to as ONNX external data."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import onnx
from onnx import numpy_helper

from jitnn.frontends.onnx.reader import WeightReader
from jitnn.frontends.onnx.types import bit_width
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import ModelError
from jitnn.saved.archive import ALIGNMENT, Piece

WEIGHTS = "weights.bin"
_INLINE_BYTES = 1024
"""ONNX's tools read shapes and axes only from tensors that are stored in the graph."""


class WeightWriter:
    """Lays out arrays without copying them."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._size = 0
        self._offsets: dict[Hashable, int] = {}
        self._placed: dict[int, memoryview] = {}

    def tensor(self, name: str, array: Array, key: Hashable = None) -> onnx.TensorProto:
        """Arrays with the same `key`, or else in the same memory, are stored once."""
        if array.nbytes <= _INLINE_BYTES:
            return numpy_helper.from_array(array, name)
        if bit_width(array.dtype) < 8:
            array_bytes = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
        else:
            array_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        key = key or (array_bytes.ctypes.data, array_bytes.size)
        if key not in self._offsets:
            self._offsets[key], self._placed[self._size] = self._size, array_bytes.data
            self.pieces += [array_bytes.data, bytes(-array_bytes.size % ALIGNMENT)]
            self._size += array_bytes.size + len(self.pieces[-1])
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, data_type=code, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": WEIGHTS, "offset": self._offsets[key], "length": array_bytes.size}
        for entry, value in place.items():
            tensor.external_data.add(key=entry, value=str(value))
        return tensor

    def reader(self) -> StoredWeights:
        return StoredWeights(self._placed.__getitem__)


class StoredWeights(WeightReader):
    """Serves external data from the saved engine itself, and never from another file."""

    def __init__(self, bytes_from: Callable[[int], memoryview]) -> None:
        super().__init__(None)
        self._bytes_from = bytes_from

    def _external(self, entries: dict[str, str], needed: int) -> memoryview:
        location, offset = entries.get("location"), int(entries.get("offset", 0))
        if location != WEIGHTS or offset < 0:
            raise ModelError(f"its data must be in {WEIGHTS}, not at {offset} in {location!r}")
        return self._bytes_from(offset)[:needed]
