"""BERT, RoBERTa (which XLM-R is too) and DistilBERT, with their heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from jitnn import ops
from jitnn.ir.calls import TensorSpec
from jitnn.ir.dtypes import I64
from jitnn.models.base import Family, float_spec, token_spec
from jitnn.models.checkpoint import gives_token_types
from jitnn.models.configuration import Configuration
from jitnn.models.layers import ACTIVATIONS, Weights, visible_keys
from jitnn.ops import Tensor
from jitnn.ops.attend import join_heads, split_heads


class Bert(Family):
    prefix = "bert."
    layer_path = "encoder.layer"
    parts: ClassVar[Sequence[str]] = (
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    )
    """The names of a layer's weights, in the order of their use."""
    word_head: ClassVar[Sequence[str]] = tuple(
        f"cls.predictions.{x}"
        for x in ("transform.dense", "transform.LayerNorm", "decoder", "bias")
    )
    omittable_inputs = token_spec("attention_mask"), token_spec("token_type_ids")
    has_token_types = True
    """Whether the family's own tokenizer gives them."""

    def configure(self, config: Configuration) -> None:
        self.configure_layers(config)
        self.inputs = [token_spec("input_ids"), token_spec("attention_mask")]
        if gives_token_types(self.checkpoint.tokenizer, self.has_token_types):
            self.inputs.append(token_spec("token_type_ids"))
            self.optional_inputs = ()
        self.tied = config.get("tie_word_embeddings", True)
        self.task = self.checkpoint.architecture.partition("For")[2]
        labels = len(config.get("id2label") or range(config.size("num_labels", 2)))
        vocabulary = config.size("vocab_size", 30522)
        states = [float_spec("last_hidden_state", "sequence", self.width)]
        if "pooler.dense.weight" in self.weights:
            states.append(float_spec("pooler_output", self.width))
        self.outputs = {
            "": states,
            "MaskedLM": [float_spec("logits", "sequence", vocabulary)],
            "SequenceClassification": [float_spec("logits", labels)],
            "TokenClassification": [float_spec("logits", "sequence", labels)],
            "QuestionAnswering": [float_spec(f"{x}_logits", "sequence") for x in ("start", "end")],
            "NextSentencePrediction": [float_spec("logits", 2)],
            "PreTraining": [
                float_spec("prediction_logits", "sequence", vocabulary),
                float_spec("seq_relationship_logits", 2),
            ],
        }[self.task]
        config.skip("max_position_embeddings")

    def configure_layers(self, config: Configuration) -> None:
        self.width, self.heads = (
            config.size("hidden_size", 768),
            config.size("num_attention_heads", 12),
        )
        self.layers = config.size("num_hidden_layers", 12)
        self.activation = self.word_activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
        self.epsilon = config.number("layer_norm_eps", 1e-12)
        config.require(position_embedding_type="absolute", directionality="bidi")
        config.skip("intermediate_size", "type_vocab_size", "pooler_type", "pooler_fc_size")
        config.skip("pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head")

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        x = self.weights.layer_norm("embeddings.LayerNorm", self.embed(inputs), self.epsilon)
        mask = visible_keys(inputs["attention_mask"]) if "attention_mask" in inputs else None
        for layer in range(self.layers):
            x = self.layer(self.weights / self.layer_path / layer, x, mask)
        return self.head(x)

    def embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        w, ids = self.weights / "embeddings", inputs["input_ids"]
        x = w.embedding("word_embeddings", ids)
        types = inputs["token_type_ids"] if "token_type_ids" in inputs else ops.zeros([1], I64)
        x = x + w.embedding("token_type_embeddings", types)
        return x + w.embedding("position_embeddings", self.positions(ids))

    def positions(self, ids: Tensor) -> Tensor:
        return ops.arange(ids.shape[1])

    def layer(self, w: Weights, x: Tensor, mask: Tensor | None) -> Tensor:
        *projections, output, first_norm, up, down, last_norm = self.parts
        q, k, v = (split_heads(w.linear(name, x), self.heads) for name in projections)
        attended = w.linear(output, join_heads(ops.attention(q, k, v, mask)))
        x = w.layer_norm(first_norm, x + attended, self.epsilon)
        inner = self.activation(w.linear(up, x))
        return w.layer_norm(last_norm, x + w.linear(down, inner), self.epsilon)

    def head(self, x: Tensor) -> Sequence[Tensor]:
        w = self.weights
        match self.task:
            case "MaskedLM":
                return [self.word_logits(x)]
            case "SequenceClassification":
                return [self.classify(x)]
            case "TokenClassification":
                return [w.linear("classifier", x)]
            case "QuestionAnswering":
                logits = w.linear("qa_outputs", x)
                return [logits[..., 0], logits[..., 1]]
            case "NextSentencePrediction":
                return [w.linear("cls.seq_relationship", self.pool(x))]
            case "PreTraining":
                return [self.word_logits(x), w.linear("cls.seq_relationship", self.pool(x))]
        return [x, self.pool(x)] if "pooler.dense.weight" in w else [x]

    def pool(self, x: Tensor) -> Tensor:
        return ops.tanh(self.weights.linear("pooler.dense", x[:, 0]))

    def classify(self, x: Tensor) -> Tensor:
        return self.weights.linear("classifier", self.pool(x))

    def word_logits(self, x: Tensor) -> Tensor:
        w, (dense, norm, output, shared_bias) = self.weights, self.word_head
        x = w.layer_norm(norm, self.word_activation(w.linear(dense, x)), self.epsilon)
        table = w.output_layer(output, "embeddings.word_embeddings", self.tied)
        bias = w[f"{output}.bias" if f"{output}.bias" in w else shared_bias]
        return w.linear(table, x, bias=False) + bias


class Roberta(Bert):
    prefix = "roberta."
    word_head = ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias")
    has_token_types = False

    def configure_layers(self, config: Configuration) -> None:
        super().configure_layers(config)
        self.padding: int = config.get("pad_token_id", 1)
        self.word_activation = ops.gelu

    def positions(self, ids: Tensor) -> Tensor:
        """Padding has a position of its own, and the other tokens count on from there."""
        is_text = (ids != self.padding).astype(I64)
        return ops.cumsum(is_text, 1) * is_text + self.padding

    def classify(self, x: Tensor) -> Tensor:
        w = self.weights / "classifier"
        return w.linear("out_proj", ops.tanh(w.linear("dense", x[:, 0])))


class DistilBert(Bert):
    prefix = "distilbert."
    layer_path = "transformer.layer"
    parts = (
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    word_head = ("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias")
    has_token_types = False
    optional_inputs: Sequence[TensorSpec] = (
        replace(token_spec("token_type_ids"), is_ignored=True),
    )
    """Some versions of transformers give it BERT's tokenizer."""

    def configure_layers(self, config: Configuration) -> None:
        self.width, self.heads = config.size("dim", 768), config.size("n_heads", 12)
        self.layers, self.epsilon = config.size("n_layers", 6), 1e-12
        self.activation = self.word_activation = config.choice("activation", ACTIVATIONS, "gelu")
        # A checkpoint holds its table of positions, whether that was learnt or not.
        config.skip("hidden_dim", "sinusoidal_pos_embds", "tie_weights_")

    def embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        w, ids = self.weights / "embeddings", inputs["input_ids"]
        positions = w.embedding("position_embeddings", self.positions(ids))
        return w.embedding("word_embeddings", ids) + positions

    def classify(self, x: Tensor) -> Tensor:
        w = self.weights
        return w.linear("classifier", ops.relu(w.linear("pre_classifier", x[:, 0])))
