"""Whisper."""

from __future__ import annotations

from collections.abc import Mapping

from jitnn import ops
from jitnn.models.base import Cache, EncoderDecoder, float_spec, token_spec
from jitnn.models.configuration import Configuration
from jitnn.models.layers import ACTIVATIONS, Weights
from jitnn.ops import Tensor
from jitnn.ops.attend import join_heads, split_heads


class Whisper(EncoderDecoder):
    prefix = "model."
    omittable_inputs = ()

    def configure(self, config: Configuration) -> None:
        width, self.vocabulary = config.size("d_model", 384), config.size("vocab_size", 51865)
        self.encoder_layers = config.size("encoder_layers", 4)
        self.encoder_heads = config.size("encoder_attention_heads", 6)
        self.layers = config.size("decoder_layers", 4)
        self.key_heads = config.size("decoder_attention_heads", 6)
        self.head_size = width // self.key_heads
        self.max_positions = config.size("max_target_positions", 448)
        self.activation = config.choice("activation_function", ACTIVATIONS, "gelu")
        tied = config.get("tie_word_embeddings", True)
        self.output = self.weights.output_layer("proj_out", "decoder.embed_tokens", tied)
        self.has_logits = self.checkpoint.architecture.endswith("Generation")
        bins, length = config.size("num_mel_bins", 80), config.size("max_source_positions", 1500)
        self.encoder_inputs = [float_spec("input_features", bins, 2 * length)]
        self.inputs = [*self.encoder_inputs, token_spec("decoder_input_ids", "target")]
        encoded = float_spec("encoder_last_hidden_state", length, width)
        self.outputs = [self.main_output(width, "target"), encoded]
        config.require(scale_embedding=False, num_hidden_layers=self.encoder_layers)
        config.skip("encoder_ffn_dim", "decoder_ffn_dim", "median_filter_width")
        config.skip("use_weighted_layer_sum", "classifier_proj_size")

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        encoder, x = self.weights / "encoder", inputs["input_features"]
        for w, stride in ((encoder / "conv1", 1), (encoder / "conv2", 2)):
            x = ops.gelu(ops.conv(x, w["weight"], w["bias"], strides=stride, padding=1))
        x = x.swapaxes(1, 2) + encoder["embed_positions.weight"]
        for layer in range(self.encoder_layers):
            w = encoder / "layers" / layer
            normed = w.layer_norm("self_attn_layer_norm", x)
            q, k, v = _project(w / "self_attn", normed, "qkv", self.encoder_heads)
            x = x + w.linear("self_attn.out_proj", join_heads(ops.attention(q, k, v)))
            x = x + self.mlp(w, x)
        return encoder.layer_norm("layer_norm", x)

    def encoder_keys_and_values(self, encoded: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers = [self.weights / f"decoder.layers.{i}.encoder_attn" for i in range(self.layers)]
        return [(k, v) for k, v in (_project(w, encoded, "kv", self.key_heads) for w in layers)]

    def decode(self, input_ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        decoder = self.weights / "decoder"
        x = decoder.embedding("embed_tokens", input_ids)
        x = x + decoder.embedding("embed_positions", positions)
        for layer in range(self.layers):
            w = decoder / "layers" / layer
            normed = w.layer_norm("self_attn_layer_norm", x)
            q, k, v = _project(w / "self_attn", normed, "qkv", self.key_heads)
            x = x + w.linear("self_attn.out_proj", join_heads(cache.attend(layer, q, k, v)))
            normed = w.layer_norm("encoder_attn_layer_norm", x)
            (q,) = _project(w / "encoder_attn", normed, "q", self.key_heads)
            x = x + w.linear("encoder_attn.out_proj", join_heads(cache.attend_encoder(layer, q)))
            x = x + self.mlp(w, x)
        return decoder.layer_norm("layer_norm", x)

    def mlp(self, w: Weights, x: Tensor) -> Tensor:
        inner = w.linear("fc1", w.layer_norm("final_layer_norm", x))
        return w.linear("fc2", self.activation(inner))


def _project(w: Weights, x: Tensor, names: str, heads: int) -> list[Tensor]:
    return [split_heads(w.linear(f"{name}_proj", x, bias=name != "k"), heads) for name in names]
