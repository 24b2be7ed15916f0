"""Llama, which SmolLM and SmolLM2 are too, and its variants: Mistral, Qwen and SmolLM3."""

from __future__ import annotations

from typing import ClassVar

from jitnn import ops
from jitnn.ir.errors import ModelError
from jitnn.models.base import Cache, CausalModel
from jitnn.models.configuration import Configuration, NotImplementedSetting
from jitnn.models.layers import ACTIVATIONS, Weights
from jitnn.models.rotary import read_rotation
from jitnn.ops import Tensor
from jitnn.ops.attend import join_heads, split_heads


class Llama(CausalModel):
    prefix = "model."
    defaults: ClassVar[dict[str, int]] = {}
    """Those of a variant's settings, where they are not Llama's."""
    normalizes_heads = False

    def configure(self, config: Configuration) -> None:
        def size(name: str, default: int) -> int:
            return config.size(name, self.defaults.get(name, default))

        width, self.heads = size("hidden_size", 4096), size("num_attention_heads", 32)
        self.layers, self.vocabulary = size("num_hidden_layers", 32), size("vocab_size", 32000)
        is_grouped = config.get("num_key_value_heads", True) is not None
        self.key_heads = size("num_key_value_heads", self.heads) if is_grouped else self.heads
        self.head_size = size("head_dim", width // self.heads)
        self.max_positions = size("max_position_embeddings", 2048)
        base = self.defaults.get("rope_theta", 10_000)
        self.rotation = read_rotation(config, self.head_size, base, self.max_positions)
        self.activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        tied = config.get("tie_word_embeddings", self.defaults.get("tie_word_embeddings"))
        self.output = self.weights.output_layer("lm_head", "embed_tokens", tied)
        self.has_logits = self.checkpoint.architecture.endswith("ForCausalLM")
        self.outputs = [self.main_output(width)]
        self.windows: list[int | None] = [None] * self.layers
        self.rotates = [True] * self.layers
        self.input_bias = self.output_bias = self.mlp_bias = False
        self.configure_variant(config)
        config.require(rope_interleaved=False, use_mrope=False)
        config.skip("intermediate_size")

    def configure_variant(self, config: Configuration) -> None:
        self.input_bias = self.output_bias = config.get("attention_bias", False)
        self.mlp_bias = config.get("mlp_bias", False)

    def decode(self, input_ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        x = self.weights.embedding("embed_tokens", input_ids)
        angles = self.rotation.at(positions)
        for layer in range(self.layers):
            w = self.weights / "layers" / layer
            normed = w.rms_norm("input_layernorm", x, self.epsilon)
            x = x + self.attention(w / "self_attn", normed, angles, cache, layer)
            x = x + self.mlp(w / "mlp", w.rms_norm("post_attention_layernorm", x, self.epsilon))
        return self.weights.rms_norm("norm", x, self.epsilon)

    def attention(
        self, w: Weights, x: Tensor, angles: tuple[Tensor, Tensor], cache: Cache, layer: int
    ) -> Tensor:
        q = split_heads(w.linear("q_proj", x, bias=self.input_bias), self.heads)
        k = split_heads(w.linear("k_proj", x, bias=self.input_bias), self.key_heads)
        v = split_heads(w.linear("v_proj", x, bias=self.input_bias), self.key_heads)
        if self.normalizes_heads:
            q, k = w.rms_norm("q_norm", q, self.epsilon), w.rms_norm("k_norm", k, self.epsilon)
        if self.rotates[layer]:
            q, k = ops.rotary_embedding(q, *angles), ops.rotary_embedding(k, *angles)
        attended = cache.attend(layer, q, k, v, window=self.windows[layer])
        return w.linear("o_proj", join_heads(attended), bias=self.output_bias)

    def mlp(self, w: Weights, x: Tensor) -> Tensor:
        gate, up = (w.linear(name, x, bias=self.mlp_bias) for name in ("gate_proj", "up_proj"))
        return w.linear("down_proj", self.activation(gate) * up, bias=self.mlp_bias)

    def set_windows(self, config: Configuration, window: int | None, slides: list[bool]) -> None:
        """`slides` says which layers have the window, unless the configuration lists them."""
        if (kinds := config.get("layer_types")) is not None:
            if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
                raise NotImplementedSetting(f"jitnn has no definition for layer_types={kinds!r}")
            slides = [kind == "sliding_attention" for kind in kinds]
        if len(slides) < self.layers:
            raise ModelError(f"the settings describe {len(slides)} of {self.layers} layers")
        self.windows = [window if each else None for each in slides]


class Mistral(Llama):
    defaults: ClassVar = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}

    def configure_variant(self, config: Configuration) -> None:
        self.windows = [config.get("sliding_window", 4096)] * self.layers
        config.require(attention_bias=False, mlp_bias=False)


class Qwen2(Llama):
    defaults: ClassVar = {"vocab_size": 151_936, "max_position_embeddings": 32_768}

    def configure_variant(self, config: Configuration) -> None:
        self.input_bias = True
        window, first = config.get("sliding_window", 4096), config.get("max_window_layers", 28)
        window = window if config.get("use_sliding_window") else None
        self.set_windows(config, window, [layer >= first for layer in range(self.layers)])


class Qwen3(Qwen2):
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}
    normalizes_heads = True

    def configure_variant(self, config: Configuration) -> None:
        super().configure_variant(config)
        self.input_bias = self.output_bias = config.get("attention_bias", False)


class SmolLM3(Llama):
    defaults: ClassVar = {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
    }

    def configure_variant(self, config: Configuration) -> None:
        super().configure_variant(config)
        interval = config.size("no_rope_layer_interval", 4)
        usual = [(layer + 1) % interval != 0 for layer in range(self.layers)]
        # Despite its name, this marks the layers that have the rotation.
        self.rotates = config.get("no_rope_layers") or usual
        slides = config.get("use_sliding_window")
        window = config.get("sliding_window")
        self.set_windows(config, window, [bool(slides) and not each for each in self.rotates])
        config.skip("max_window_layers")
