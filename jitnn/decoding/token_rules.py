"""What a checkpoint's generation settings forbid or force, as transformers applies them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from jitnn.decoding.settings import Settings, require_number, token_array
from jitnn.ir.dtypes import Array
from jitnn.ir.errors import ModelError, UnsupportedError

_LENGTHS = ("min_length", "min_new_tokens", "no_repeat_ngram_size")
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")
_UNSUPPORTED = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "sequence_bias": None,
}
"""Each with the value that does nothing."""


def usual_settings(generation: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that a checkpoint gives. Whether to sample or to search is the caller's."""
    for name, neutral in _UNSUPPORTED.items():
        if (value := generation.get(name)) not in (None, neutral):
            advice = "load the model with transformers, and give it to jitnn.accelerate"
            raise UnsupportedError(f"a decoder lacks the checkpoint's {name}={value!r}: {advice}")
    searches = given.get("num_beams") not in (None, 1)
    of_search = ("length_penalty", "early_stopping") if searches else ()
    return {name: generation.get(name) for name in ("repetition_penalty", *of_search)}


def with_rules(
    settings: Settings, generation: Mapping[str, Any], prompt_length: int, count: int
) -> Settings:
    """The rules run as a hook, ahead of the caller's. A checkpoint with none costs nothing."""
    for name in _LENGTHS:
        require_number(f"the checkpoint's {name}", generation.get(name) or 0, Integral, math.inf)
    shortest, fewest_new, ngram = (generation.get(name) or 0 for name in _LENGTHS)
    shortest = prompt_length + fewest_new if fewest_new else shortest
    forced = {
        length: (name, token_array(name, generation[name]))
        for name, length in zip(_FORCED, (1, prompt_length + count - 1), strict=True)
        if generation.get(name) is not None and length >= prompt_length
    }
    listed = [
        token_array("bad_words_ids", x).ravel() for x in generation.get("bad_words_ids") or ()
    ]
    words = {
        f"bad_words_ids[{n}]": x
        for n, x in enumerate(listed)
        if len(x) > 1 or not settings.stops.issuperset(x.tolist())
    }
    renormalises = generation.get("renormalize_logits") and settings.num_beams > 1
    if not (shortest > prompt_length or ngram or forced or words or renormalises):
        return settings

    @functools.cache
    def check_words(vocabulary: int) -> None:
        for name, word in words.items():
            _require_tokens(name, word, vocabulary)

    def hook(tokens: Array, logits: Array) -> Array:
        length, vocabulary = tokens.shape[1], logits.shape[1]
        check_words(vocabulary)
        if length in forced:
            name, ids = forced[length]
            _require_tokens(name, ids, vocabulary)
            logits[:] = -np.inf
            logits[:, ids] = 0
        else:
            _ban_repeats(tokens, logits, ngram)
            for word in words.values():
                if len(word) <= length:
                    logits[_ends_with(tokens, word[:-1]), word[-1]] = -np.inf
            if length < shortest:
                logits[:, [x for x in settings.stops if 0 <= x < vocabulary]] = -np.inf
        logits = settings.hooked(tokens, logits)
        return _log_softmax(logits) if renormalises else logits

    return dataclasses.replace(settings, logits_hook=hook)


def _require_tokens(name: str, ids: Array, vocabulary: int) -> None:
    """As in transformers, only a forced first token may count back from the vocabulary's end."""
    least = -vocabulary if name == _FORCED[0] else 0
    for token in ids[(ids < least) | (ids >= vocabulary)].tolist():
        raise ModelError(
            f"the checkpoint's {name} must have token ids from 0 to {vocabulary - 1}, which is "
            f"the model's vocabulary, not {token}: correct it in generation_config.json"
        )


def _log_softmax(logits: Array) -> Any:
    gaps = logits - logits.max(1, keepdims=True)
    return gaps - np.log(np.exp(gaps).sum(1, keepdims=True))


def _ends_with(tokens: Array, ending: Array) -> Any:
    return (tokens[:, tokens.shape[1] - len(ending) :] == ending).all(1)


def _ban_repeats(tokens: Array, logits: Array, size: int) -> None:
    """Of any run of `size` tokens."""
    if 0 < size <= tokens.shape[1]:
        runs = np.lib.stride_tricks.sliding_window_view(tokens, size, 1)
        rows, starts = (runs[..., :-1] == runs[:, -1:, 1:]).all(2).nonzero()
        logits[rows, runs[rows, starts, -1]] = -np.inf
