"""Well-known architectures, at their published sizes and in miniature."""

from __future__ import annotations

from functools import partial
from typing import Any

from bench.feeds import SMALLEST_VOCABULARY
from bench.networks import Network, decoder, image, text, whisper_encoder


def encoder_sizes(width: int, layers: int, heads: int, inner: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }


SMALL_ENCODER = encoder_sizes(64, 2, 2, 160)
SMALL_TEXT = SMALL_ENCODER | {"vocab_size": SMALLEST_VOCABULARY}
_NO_SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)

PUBLISHED: dict[str, partial[Network]] = {
    "bert-base": partial(text, "bert"),
    "minilm": partial(text, "bert", **encoder_sizes(384, 6, 12, 1536)),
    "distilbert": partial(text, "distilbert", "AutoModelForSequenceClassification"),
    "vit": partial(image, "vit", image_size=224, num_labels=1000),
    "resnet50": partial(image, "resnet", num_labels=1000),
    "gpt2": partial(decoder, "gpt2"),
    "whisper-encoder": partial(whisper_encoder, decoder_layers=0),
    "smollm2": partial(
        decoder,
        "llama",
        **encoder_sizes(576, 30, 9, 1536),
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    ),
}

_SHRUNK: dict[str, dict[str, Any]] = {
    "bert-base": SMALL_TEXT,
    "minilm": SMALL_TEXT,
    "distilbert": {"dim": 64, "n_layers": 2, "n_heads": 2, "hidden_dim": 160, "vocab_size": 128},
    "vit": SMALL_ENCODER | {"image_size": 48, "num_labels": 10},
    "resnet50": {
        "embedding_size": 16,
        "hidden_sizes": [32, 64, 96],
        "depths": [1, 2, 1],
        "num_labels": 10,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 128} | _NO_SPECIAL_TOKENS,
    "whisper-encoder": _NO_SPECIAL_TOKENS
    | {
        "d_model": 96,
        "encoder_layers": 2,
        "encoder_ffn_dim": 160,
        "max_source_positions": 40,
        "decoder_start_token_id": 0,
        "vocab_size": 128,
    },
    "smollm2": SMALL_TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2},
}
SMALL = {name: partial(build, **_SHRUNK[name]) for name, build in PUBLISHED.items()}
