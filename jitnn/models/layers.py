"""The layers that the families share. They compute in float32, whatever the weights' type."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from jitnn import ops
from jitnn.ir.dtypes import BOOL, F32, FLOATS, Array
from jitnn.ir.errors import ModelError
from jitnn.ops import Tensor
from jitnn.ops.attend import for_each_query_head
from jitnn.ops.builder import source_operation
from jitnn.ops.checks import require

_TANH_GELU = partial(ops.gelu, approximate="tanh")
ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu", "gelu_python"), ops.gelu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _TANH_GELU),
    **dict.fromkeys(("silu", "swish"), ops.silu),
    "relu": ops.relu,
    "tanh": ops.tanh,
}
_FORMER_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class Weights:
    """The arrays of a checkpoint under one path. `weights / "encoder"` goes down a level."""

    arrays: Mapping[str, Array]
    names: Mapping[str, str]
    """From those that definitions use to the checkpoint's own."""
    path: str = ""

    @classmethod
    def without_prefix(cls, arrays: Mapping[str, Array], prefix: str) -> Weights:
        """A checkpoint has the prefix only if it was saved with a head."""
        parts = {name: name.removeprefix(prefix).rpartition(".") for name in arrays}
        names = {f"{a}{dot}{_FORMER_NAMES.get(b, b)}": n for n, (a, dot, b) in parts.items()}
        return cls(arrays, names)

    def __truediv__(self, part: str | int) -> Weights:
        return Weights(self.arrays, self.names, f"{self.path}{part}.")

    def __contains__(self, name: str) -> bool:
        return self.path + name in self.names

    def __getitem__(self, name: str) -> Tensor:
        return self._stored(name).astype(F32)

    def _stored(self, name: str) -> Tensor:
        if (name := self.path + name) not in self.names:
            raise ModelError(f"the checkpoint lacks the weight {name!r}")
        if (array := self.arrays[self.names[name]]).dtype not in FLOATS:
            raise ModelError(f"the weight {name!r} must hold floats, not {array.dtype}")
        return ops.constant(array, key=f"checkpoint {name}", name=name)

    def embedding(self, name: str, ids: Tensor) -> Tensor:
        with source_operation("embedding", repr(self.path + name)):
            ids = require(ids, ids >= 0, "an id is negative, and so out of range")
            return ops.take(self._stored(f"{name}.weight"), ids).astype(F32)

    def linear(
        self, name: str, x: Tensor, *, bias: bool = True, transposed: bool = False
    ) -> Tensor:
        """The weight is [outputs, inputs], unless it is `transposed`."""
        with source_operation("linear", repr(self.path + name)):
            weight = self[f"{name}.weight"]
            y = x @ (weight if transposed else weight.T)
            return y + self[f"{name}.bias"] if bias else y

    def layer_norm(self, name: str, x: Tensor, epsilon: float = 1e-5) -> Tensor:
        with source_operation("layer_norm", repr(self.path + name)):
            return ops.layer_norm(x, self[f"{name}.weight"], self[f"{name}.bias"], epsilon=epsilon)

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        with source_operation("rms_norm", repr(self.path + name)):
            return ops.rms_norm(x, self[f"{name}.weight"], epsilon=epsilon)

    def output_layer(self, name: str, embedding: str, tied: bool) -> str:
        """A checkpoint may leave out an output layer that shares the embedding's weight."""
        return embedding if tied and f"{name}.weight" not in self else name


def visible_keys(attention_mask: Tensor) -> Tensor:
    """A tokenizer's mask, ready to broadcast to [batch, heads, queries, keys]."""
    return attention_mask.astype(BOOL)[:, None, None, :]


def grouped_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """Over [batch, heads, length, size], where several heads of queries may share one of keys."""
    keys, values = (for_each_query_head(x, queries) for x in (keys, values))
    return ops.attention(queries, keys, values, mask, scale=scale)
