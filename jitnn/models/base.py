"""What a family's definition gives an engine, and what it gives a decoder."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from jitnn import ops
from jitnn.frontends.base import Model
from jitnn.ir.calls import TensorSpec
from jitnn.ir.dtypes import F32, I64
from jitnn.models.checkpoint import Checkpoint
from jitnn.models.configuration import Configuration
from jitnn.models.layers import Weights, grouped_attention, visible_keys
from jitnn.ops import Tensor
from jitnn.ops.attend import causal_mask

PositionBias = Callable[[Tensor], Tensor]
"""From each key's position less each query's, as [batch or 1, queries, keys], to what is added to
the scores, as [batch or 1, heads, queries, keys]."""


def token_spec(name: str, length: str = "sequence") -> TensorSpec:
    return TensorSpec(name, I64, ("batch", length))


def float_spec(name: str, *shape: int | str) -> TensorSpec:
    return TensorSpec(name, F32, ("batch", *shape))


class Family(Model):
    """A checkpoint's model. Its constructor reads each setting that it implements."""

    is_cacheable = True
    prefix: ClassVar[str] = ""
    """What starts the names of the weights, where a checkpoint has a head."""

    omittable_inputs: Sequence[TensorSpec] = (token_spec("attention_mask"),)
    """Those that `trace` reads if they are given, and can do without."""

    def __init__(self, checkpoint: Checkpoint, config: Configuration) -> None:
        self.checkpoint, self.data_files = checkpoint, checkpoint.files
        self.weights = Weights.without_prefix(checkpoint.arrays, self.prefix)
        self.configure(config)
        config.require_all_read()

    @abstractmethod
    def configure(self, config: Configuration) -> None:
        """Also sets `inputs` and `outputs`."""


class Cache(Protocol):
    """Holds the keys and values of earlier positions, and knows which of them are padding.

    Queries, keys, values and results are [batch, heads, new positions, size]. There may be fewer
    heads of keys and values than of queries. The scale defaults to 1 / sqrt(size).
    """

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: PositionBias | None = None,
    ) -> Tensor:
        """Appends, then attends causally. A query sees at most `window` keys, its own included."""

    def attend_encoder(self, layer: int, queries: Tensor, *, scale: float | None = None) -> Tensor:
        """Attends to that layer's pair from `EncoderDecoder.encoder_keys_and_values`."""


class LanguageModel(Family):
    layers: int
    key_heads: int
    head_size: int
    vocabulary: int
    max_positions: int | None
    """The length that it was made for, if it has one."""
    has_logits: bool
    """Whether the checkpoint has the head that generation needs."""
    output: str
    """The name of that head's weights."""

    @abstractmethod
    def decode(self, input_ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The last hidden states, as [batch, new, width], from two tensors of [batch, new]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """From [..., width] to [..., vocabulary]."""
        return self.weights.linear(self.output, hidden, bias=False)

    def main_output(self, width: int, length: str = "sequence") -> TensorSpec:
        if self.has_logits:
            return float_spec("logits", length, self.vocabulary)
        return float_spec("last_hidden_state", length, width)

    def whole_sequence(self, input_ids: Tensor, cache: NoCache) -> Tensor:
        hidden = self.decode(input_ids, ops.arange(input_ids.shape[1])[None], cache)
        return self.logits(hidden) if self.has_logits else hidden


class CausalModel(LanguageModel):
    inputs: Sequence[TensorSpec] = (token_spec("input_ids"), token_spec("attention_mask"))

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return [self.whole_sequence(inputs["input_ids"], NoCache(inputs.get("attention_mask")))]


class EncoderDecoder(LanguageModel):
    encoder_inputs: Sequence[TensorSpec]
    """Where one is "attention_mask", it also hides the encoder's padding from the decoder."""

    @abstractmethod
    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The encoder's last hidden states, as [batch, length, width]."""

    @abstractmethod
    def encoder_keys_and_values(self, encoded: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each layer of the decoder, as [batch, key_heads, length, head_size]."""

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        encoded = self.encode(inputs)
        pairs = self.encoder_keys_and_values(encoded)
        cache = NoCache(inputs.get("decoder_attention_mask"), pairs, inputs.get("attention_mask"))
        return [self.whole_sequence(inputs["decoder_input_ids"], cache), encoded]


@dataclass(frozen=True)
class NoCache:
    """A `Cache` for a whole sequence at once."""

    mask: Tensor | None
    encoder: Sequence[tuple[Tensor, Tensor]] = ()
    encoder_mask: Tensor | None = None

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: PositionBias | None = None,
    ) -> Tensor:
        positions = ops.arange(keys.shape[2])
        distance = positions - positions[:, None]
        mask = causal_mask(distance, window)
        if self.mask is not None:
            mask = mask & visible_keys(self.mask)
        if bias is not None:
            mask = ops.where(mask, bias(distance[None]), -math.inf)
        return grouped_attention(queries, keys, values, mask, scale)

    def attend_encoder(self, layer: int, queries: Tensor, *, scale: float | None = None) -> Tensor:
        mask = None if self.encoder_mask is None else visible_keys(self.encoder_mask)
        return grouped_attention(queries, *self.encoder[layer], mask, scale)
