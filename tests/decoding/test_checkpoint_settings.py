"""What a checkpoint says about generation gives the tokens that it gives in transformers."""

import numpy as np
import pytest
import torch

import jitnn
from tests.checkpoints.tiny import tiny
from tests.decoding.checkpoints import MASK, PROMPTS, checkpoint, reference
from tests.tolerances import assert_close

COUNT = 12
LLAMA, T5 = "LlamaForCausalLM", "T5ForConditionalGeneration"
RULES = {
    "penalty": lambda _: {"repetition_penalty": 5.0},
    "forced": lambda _: {"forced_bos_token_id": 7, "forced_eos_token_id": 9},
    "no token twice": lambda _: {"no_repeat_ngram_size": 1},
    "no pair twice": lambda _: {"no_repeat_ngram_size": 2, "suppress_tokens": [*range(6, 99)]},
    "words": lambda x: {"bad_words_ids": [x[0][:1], x[1][1:3]], "renormalize_logits": True},
    "renormalised": lambda _: {"suppress_tokens": [*range(6, 99)], "renormalize_logits": True},
    "length": lambda x: {"eos_token_id": x[0][1], "min_length": 9},
    "new tokens": lambda x: {"eos_token_id": x[0][1], "min_new_tokens": 5, "length_penalty": 2.0},
}
"""Each is made from the tokens that the model gives without it."""


def saved_with(folder, name, **generation):
    model = tiny(name)
    model.save_pretrained(folder)
    vars(model.generation_config).update(generation, _from_model_config=False)
    model.generation_config.to_json_file(folder / "generation_config.json")
    return model


@pytest.mark.parametrize("name", [LLAMA, T5])
@pytest.mark.parametrize("rule", RULES)
def test_greedy_and_beam_tokens_follow_the_checkpoint(tmp_path, name, rule):
    plain = reference(checkpoint(name)[1], PROMPTS, COUNT, MASK)
    model = saved_with(tmp_path, name, **RULES[rule](plain))
    decoder = jitnn.Decoder(tmp_path, 24, device="cpu")

    assert reference(model, PROMPTS, COUNT, MASK) != plain
    for beams in (1, 3):
        found = decoder.generate(PROMPTS, COUNT, attention_mask=MASK, num_beams=beams)
        assert found.tolist() == reference(model, PROMPTS, COUNT, MASK, num_beams=beams)


def test_the_callers_settings_come_after_the_checkpoints(tmp_path):
    model = saved_with(tmp_path, LLAMA, repetition_penalty=5.0, bad_words_ids=[[8]])
    seen = []

    found = jitnn.Decoder(tmp_path, 24, device="cpu").generate(
        PROMPTS[1:2], COUNT, repetition_penalty=1, logits_hook=lambda x: seen.append(x[0, 8])
    )

    assert found.tolist() == reference(model, PROMPTS[1:2], COUNT, repetition_penalty=1.0)
    assert set(seen) == {-np.inf}


@pytest.mark.parametrize(
    ("setting", "value", "place", "token"),
    [
        ("bad_words_ids", [[8], [5000, 7]], r"bad_words_ids\[1\]", 5000),
        ("bad_words_ids", [[-1]], r"bad_words_ids\[0\]", -1),
        ("forced_bos_token_id", 5000, "forced_bos_token_id", 5000),
        ("forced_eos_token_id", [9, 5000], "forced_eos_token_id", 5000),
        ("forced_eos_token_id", -1, "forced_eos_token_id", -1),
    ],
)
def test_a_token_outside_the_vocabulary_is_refused(tmp_path, setting, value, place, token):
    model = saved_with(tmp_path, T5, **{setting: value})
    decoder, last = jitnn.Decoder(tmp_path, 24, device="cpu"), model.config.vocab_size - 1

    with pytest.raises((ValueError, IndexError)):
        reference(model, PROMPTS, COUNT, MASK)
    for beams in (1, 3):
        with pytest.raises(jitnn.ModelError, match=rf"{place} .* 0 to {last}, .* not {token}:"):
            decoder.generate(PROMPTS, COUNT, attention_mask=MASK, num_beams=beams)


@pytest.mark.parametrize(
    ("name", "generation"),
    [
        (LLAMA, {"forced_bos_token_id": 5000, "suppress_tokens": [6000, 8]}),
        (T5, {"forced_bos_token_id": -1}),
    ],
)
def test_such_a_token_is_accepted_where_transformers_accepts_it(tmp_path, name, generation):
    model = saved_with(tmp_path, name, **generation)

    found = jitnn.Decoder(tmp_path, 24, device="cpu").generate(PROMPTS, COUNT, attention_mask=MASK)

    assert found.tolist() == reference(model, PROMPTS, COUNT, MASK)


def test_a_setting_that_a_decoder_lacks_is_refused(tmp_path):
    saved_with(tmp_path, T5, encoder_no_repeat_ngram_size=3)
    with pytest.raises(jitnn.UnsupportedError, match=r"encoder_no_repeat_ngram_size=3.*accelerate"):
        jitnn.Decoder(tmp_path, 24, device="cpu").generate(PROMPTS, COUNT)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_changing_rope_serves_the_trained_length_and_refuses_more(tmp_path, kind):
    rope, length = {"rope_type": kind, "factor": 2.0, "rope_theta": 100.0}, 16
    if kind == "longrope":
        rope |= {"short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
        rope["original_max_position_embeddings"], length = 16, 32
    sizes = {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": length}
    model = tiny(LLAMA, **sizes, rope_parameters=rope)
    model.save_pretrained(tmp_path)
    ids = np.arange(3, 20)[None]
    engine, decoder = (make(tmp_path, device="cpu") for make in (jitnn.compile, jitnn.Decoder))

    def logits(ids):
        return engine.run({"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"]

    assert_close(logits(ids[:, :16]), model(torch.tensor(ids[:, :16])).logits.detach().numpy())
    assert decoder.generate(ids[:, :6], 8).tolist() == reference(model, ids[:, :6], 8)
    for too_long in (lambda: logits(ids), lambda: decoder.generate(ids, 2)):
        with pytest.raises(jitnn.JitnnError, match="trained length of 16"):
            too_long()
