"""GPT-2."""

from __future__ import annotations

from jitnn import ops
from jitnn.models.base import Cache, CausalModel
from jitnn.models.configuration import Configuration
from jitnn.models.layers import ACTIVATIONS, Weights
from jitnn.ops import Tensor
from jitnn.ops.attend import join_heads, split_heads


class Gpt2(CausalModel):
    prefix = "transformer."

    def configure(self, config: Configuration) -> None:
        width, self.key_heads = config.size("n_embd", 768), config.size("n_head", 12)
        self.layers, self.head_size = config.size("n_layer", 12), width // self.key_heads
        self.vocabulary = config.size("vocab_size", 50257)
        self.max_positions = config.size("n_positions", 1024)
        self.activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
        self.epsilon = config.number("layer_norm_epsilon", 1e-5)
        self.scale = self.head_size**-0.5 if config.get("scale_attn_weights", True) else 1
        self.scales_by_layer = config.get("scale_attn_by_inverse_layer_idx")
        tied = config.get("tie_word_embeddings", True)
        self.output = self.weights.output_layer("lm_head", "wte", tied)
        self.has_logits = self.checkpoint.architecture.endswith("LMHeadModel")
        self.outputs = [self.main_output(width)]
        config.require(n_special=0, predict_special_tokens=True)
        config.skip("n_inner", "n_ctx", "reorder_and_upcast_attn", "summary_type")
        config.skip("summary_use_proj", "summary_activation", "summary_proj_to_labels")

    def decode(self, input_ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        x = self.weights.embedding("wte", input_ids) + self.weights.embedding("wpe", positions)
        for layer in range(self.layers):
            w = self.weights / "h" / layer
            x = x + self.attention(w / "attn", w.layer_norm("ln_1", x, self.epsilon), cache, layer)
            inner = w.linear("mlp.c_fc", w.layer_norm("ln_2", x, self.epsilon), transposed=True)
            x = x + w.linear("mlp.c_proj", self.activation(inner), transposed=True)
        return self.weights.layer_norm("ln_f", x, self.epsilon)

    def attention(self, w: Weights, x: Tensor, cache: Cache, layer: int) -> Tensor:
        parts = ops.split(w.linear("c_attn", x, transposed=True), 3, -1)
        q, k, v = (split_heads(part, self.key_heads) for part in parts)
        scale = self.scale / (layer + 1) if self.scales_by_layer else self.scale
        attended = cache.attend(layer, q, k, v, scale=scale)
        return w.linear("c_proj", join_heads(attended), transposed=True)
