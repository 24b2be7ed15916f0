"""A checkpoint's `config.json`, which notes the settings that a definition has read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from jitnn.ir.errors import ModelError, UnsupportedError

_WITHOUT_EFFECT = "|".join(
    [
        # Records of where the checkpoint came from.
        r"_.*|model_type|architectures|(torch_)?dtype|name_or_path|.*_version|unsloth_.*",
        r"transformers\.js_config|is_llama_config|sbert_ce_.*|sentence_transformers",
        # Training.
        r".*(dropout|pdrop|layerdrop).*|init(ializer)?_.*|gradient_checkpointing|pretraining_tp",
        r"apply_spec_augment|mask_(time|feature)_.*|finetuning_task|problem_type",
        # Text and labels, which stay outside the model.
        r".*_token_ids?|tokenizer_class|prefix|id2label|label2id|num_labels",
        # Generation.
        r"task_specific_params|use_cache|output_past|(max|min)_length|do_sample|temperature",
        r"top_[kp]|typical_p|num_(beams|beam_groups|return_sequences)|early_stopping",
        r".*_penalty|.*no_repeat_ngram_size|.*suppress_tokens|forced_decoder_ids|bad_words_ids",
        r"output_scores|return_dict.*|remove_invalid_values|is_encoder_decoder",
        # How transformers computes the same results.
        r"attn_implementation|chunk_size_feed_forward|torchscript|use_bfloat16|tf_legacy_loss",
    ]
)
_OFF_BY_DEFAULT = (
    *("output_attentions", "output_hidden_states", "is_decoder", "add_cross_attention"),
    *("tie_encoder_decoder", "pruned_heads"),
)
"""Any model of transformers has these."""


class NotImplementedSetting(UnsupportedError):
    """No definition computes this checkpoint, though transformers may."""


class Configuration:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._unread = {name for name, value in settings.items() if value is not None}

    def get(self, name: str, default: Any = None) -> Any:
        """The default stands only for a setting that is left out, since None has meanings."""
        self._unread.discard(name)
        return self._settings.get(name, default)

    def size(self, name: str, default: int) -> int:
        value = self.get(name)
        if value is not None and (type(value) is not int or value < 1):
            raise ModelError(f"the setting {name!r} must be a positive integer, not {value!r}")
        return value or default

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float):
            raise ModelError(f"the setting {name!r} must be a number, not {value!r}")
        return float(value)

    def choice(self, name: str, choices: Mapping[Any, Any], default: Any) -> Any:
        value = self.get(name, default)
        if value not in list(choices):
            raise self._not_implemented(name)
        return choices[value]

    def require(self, **only_values: Any) -> None:
        """For settings of which the definition has just the usual value."""
        for name, value in only_values.items():
            if self.get(name) not in (value, None):
                raise self._not_implemented(name)

    def skip(self, *names: str) -> None:
        """For settings that the weights' shapes repeat, or that only other heads read."""
        self._unread.difference_update(names)

    def require_all_read(self) -> None:
        for name in sorted(self._unread):
            is_off = name in _OFF_BY_DEFAULT and not self._settings[name]
            if not is_off and not re.fullmatch(_WITHOUT_EFFECT, name):
                raise self._not_implemented(name)

    def _not_implemented(self, name: str) -> NotImplementedSetting:
        return NotImplementedSetting(f"jitnn has no definition for {name}={self._settings[name]!r}")
