"""T5, with version 1.1 and Flan-T5."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jitnn import ops
from jitnn.ir.dtypes import F32, I64, Array
from jitnn.models.base import Cache, EncoderDecoder, PositionBias, float_spec, token_spec
from jitnn.models.configuration import Configuration
from jitnn.models.layers import ACTIVATIONS, Weights, visible_keys
from jitnn.ops import Tensor
from jitnn.ops.attend import join_heads, split_heads


class T5(EncoderDecoder):
    encoder_inputs = (token_spec("input_ids"), token_spec("attention_mask"))
    max_positions = None

    def configure(self, config: Configuration) -> None:
        self.width, self.vocabulary = config.size("d_model", 512), config.size("vocab_size", 32128)
        self.key_heads, self.head_size = config.size("num_heads", 8), config.size("d_kv", 64)
        self.encoder_layers = config.size("num_layers", 6)
        self.layers = config.size("num_decoder_layers", self.encoder_layers)
        self.buckets = config.size("relative_attention_num_buckets", 32)
        self.max_distance = config.size("relative_attention_max_distance", 128)
        self.epsilon = config.number("layer_norm_epsilon", 1e-6)
        kinds = {name: name for name in ACTIVATIONS} | {f"gated-{x}": x for x in ACTIVATIONS}
        activation = config.choice("feed_forward_proj", kinds | {"gated-gelu": "gelu_new"}, "relu")
        self.activation = config.choice("dense_act_fn", ACTIVATIONS, activation)
        self.is_gated = config.get("is_gated_act", "gated" in config.get("feed_forward_proj", ""))
        tied = config.get("tie_word_embeddings") is not False
        self.scales_output = config.get("scale_decoder_outputs", tied)
        self.output = self.weights.output_layer("lm_head", "shared", tied=True)
        self.has_logits = self.checkpoint.architecture.endswith(("Generation", "LMHeadModel"))
        self.inputs = [*self.encoder_inputs, token_spec("decoder_input_ids", "target")]
        encoded = float_spec("encoder_last_hidden_state", "sequence", self.width)
        self.outputs = [self.main_output(self.width, "target"), encoded]
        config.skip("d_ff", "n_positions")

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = self.embed("encoder", inputs["input_ids"])
        positions = ops.arange(x.shape[1])
        bias = self.position_bias("encoder")((positions - positions[:, None])[None])
        if "attention_mask" in inputs:
            bias = ops.where(visible_keys(inputs["attention_mask"]), bias, -math.inf)
        for layer in range(self.encoder_layers):
            own, mlp = (self.weights / f"encoder.block.{layer}.layer.{i}" for i in range(2))
            q, k, v = self.project(own / "SelfAttention", self.norm(own, x), "qkv")
            attended = ops.attention(q, k, v, bias, scale=1)
            x = x + own.linear("SelfAttention.o", join_heads(attended), bias=False)
            x = x + self.mlp(mlp / "DenseReluDense", self.norm(mlp, x))
        return self.weights.rms_norm("encoder.final_layer_norm", x, self.epsilon)

    def encoder_keys_and_values(self, encoded: Tensor) -> list[tuple[Tensor, Tensor]]:
        paths = [f"decoder.block.{i}.layer.1.EncDecAttention" for i in range(self.layers)]
        return [(k, v) for k, v in (self.project(self.weights / x, encoded, "kv") for x in paths)]

    def decode(self, input_ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        x, bias = self.embed("decoder", input_ids), self.position_bias("decoder")
        for layer in range(self.layers):
            own, cross, mlp = (self.weights / f"decoder.block.{layer}.layer.{i}" for i in range(3))
            q, k, v = self.project(own / "SelfAttention", self.norm(own, x), "qkv")
            attended = cache.attend(layer, q, k, v, scale=1, bias=bias)
            x = x + own.linear("SelfAttention.o", join_heads(attended), bias=False)
            (q,) = self.project(cross / "EncDecAttention", self.norm(cross, x), "q")
            attended = cache.attend_encoder(layer, q, scale=1)
            x = x + cross.linear("EncDecAttention.o", join_heads(attended), bias=False)
            x = x + self.mlp(mlp / "DenseReluDense", self.norm(mlp, x))
        return self.weights.rms_norm("decoder.final_layer_norm", x, self.epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden * self.width**-0.5 if self.scales_output else hidden)

    def embed(self, stack: str, ids: Tensor) -> Tensor:
        table = self.weights.output_layer(f"{stack}.embed_tokens", "shared", tied=True)
        return self.weights.embedding(table, ids)

    def norm(self, w: Weights, x: Tensor) -> Tensor:
        return w.rms_norm("layer_norm", x, self.epsilon)

    def project(self, w: Weights, x: Tensor, names: str) -> list[Tensor]:
        return [split_heads(w.linear(name, x, bias=False), self.key_heads) for name in names]

    def mlp(self, w: Weights, x: Tensor) -> Tensor:
        inner = self.activation(w.linear("wi_0" if self.is_gated else "wi", x, bias=False))
        if self.is_gated:
            inner = inner * w.linear("wi_1", x, bias=False)
        return w.linear("wo", inner, bias=False)

    def position_bias(self, stack: str) -> PositionBias:
        """The first layer of a stack holds the table for all of them."""
        reach = self.max_distance
        distances = np.arange(-reach, reach + 1)
        if stack == "encoder":
            half = self.buckets // 2
            buckets = _bucket(abs(distances), half, reach) + half * (distances > 0)
        else:
            buckets = _bucket(np.maximum(-distances, 0), self.buckets, reach)
        w = self.weights / f"{stack}.block.0.layer.0.SelfAttention"
        table = w.embedding("relative_attention_bias", ops.constant(buckets)).T
        return lambda x: ops.take(table, ops.clip(x, -reach, reach) + reach, 1).swapaxes(0, 1)


class T5Encoder(T5):
    def configure(self, config: Configuration) -> None:
        super().configure(config)
        self.inputs, self.outputs = self.encoder_inputs, [self.main_output(self.width)]

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return [self.encode(inputs)]


def _bucket(distances: Array, count: int, reach: int) -> Array:
    """Half of the buckets hold one distance each, and the rest grow evenly on a log scale."""
    exact = count // 2
    # Rounded as transformers does, since some distances fall on the edge of a bucket.
    logs = np.log(np.maximum(distances, exact) / exact).astype(F32)
    far = exact + (logs / math.log(reach / exact) * (count - exact)).astype(I64)
    return np.where(distances < exact, distances, np.minimum(far, count - 1))
