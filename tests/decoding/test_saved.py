"""Decoders in another process: from a saved file, or from the cache of plans."""

import shutil
import subprocess
import sys
import time

import pytest

import jitnn
from jitnn.compiler import plan_cache
from jitnn.compiler.stages import StageBuilder
from jitnn.support.digests import Stamp
from tests.decoding.checkpoints import MASK, PROMPTS, checkpoint, reference
from tests.runtime.test_decoder_exports import greedy, quantised


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_saved_checkpoint_needs_neither_its_folder_nor_a_compiler(name, tmp_path):
    folder, model = checkpoint(name)
    decoder = jitnn.Decoder(shutil.copytree(folder, tmp_path / "copy"), 24, device="cpu")
    decoder.generate(PROMPTS, 9, attention_mask=MASK)
    with pytest.raises(jitnn.JitnnError, match="config"):
        decoder.save(tmp_path / "copy" / "config.json")
    decoder.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "copy")

    jitnn.load(tmp_path / "saved", True, device="cpu").save(tmp_path / "again")
    loaded = jitnn.load(tmp_path / "saved", trusted=True, device="cpu", cache=False)

    assert isinstance(loaded, jitnn.Decoder) and loaded.max_length == 24
    expected = reference(model, PROMPTS, 9, MASK)
    assert loaded.generate(PROMPTS, 9, attention_mask=MASK).tolist() == expected
    assert loaded.engine.stats.kernels_compiled == 0
    assert jitnn.load(tmp_path / "again", max_length=30, device="cpu").max_length == 30


def test_a_saved_export_keeps_its_padding_and_precision(device, randn, tmp_path):
    model = quantised(randn)
    jitnn.Decoder(model, 20, device="cpu", precision="tf32").save(tmp_path / "saved")

    loaded = jitnn.load(tmp_path / "saved", device=device)

    assert loaded.engine.options.precision == "tf32"
    found = loaded.generate([[0, 0, 5], [7, 3, 11]], 4, attention_mask=[[0, 0, 1], [1, 1, 1]])
    assert found.tolist() == [greedy(model, prompt, 4) for prompt in ([5], [7, 3, 11])]


def settle(folder):
    while not all(Stamp.of(file).is_settled_by(time.time_ns()) for file in folder.iterdir()):
        time.sleep(0.01)  # A file that has only just been written is not cached.


def test_a_saved_decoder_is_planned_once(tmp_path, monkeypatch):
    folder, model = checkpoint()
    jitnn.Decoder(folder, 24, device="cpu").save(tmp_path / "saved")
    for _ in range(2):
        with jitnn.load(tmp_path / "saved", device="cpu", cache=tmp_path / "cache") as decoder:
            assert decoder.generate([[5, 6, 7]], 4).tolist() == reference(model, [[5, 6, 7]], 4)
        monkeypatch.delattr(StageBuilder, "stage", raising=False)


def test_a_file_that_joins_a_checkpoint_before_its_plan_is_stored_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "_DELAY_SECONDS", 1000)
    folder = shutil.copytree(checkpoint()[0], tmp_path / "copy")
    (folder / "generation_config.json").unlink(missing_ok=True)
    settle(folder)
    options = {"device": "cpu", "cache": tmp_path / "cache"}
    with jitnn.Decoder(folder, **options) as decoder:
        decoder.generate([[5, 6, 7]], 1)
        (folder / "generation_config.json").write_text('{"eos_token_id": 17}')

    assert jitnn.Decoder(folder, **options).stop_tokens == {17}


def test_a_second_process_neither_loads_the_model_nor_traces_it(tmp_path):
    folder, model = checkpoint()
    settle(folder)
    options = {"device": "cpu", "cache": str(tmp_path)}
    with jitnn.Decoder(folder, **options) as decoder:
        decoder.generate([[5, 6, 7, 8, 9]], 4)
    script = f"""
import sys, jitnn
print(jitnn.Decoder({str(folder)!r}, **{options}).generate([[9, 8, 7, 6, 5, 4]], 4).tolist())
print([x for x in ("torch", "onnx", "safetensors", "jitnn.ops") if x in sys.modules])
"""

    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=100)

    assert printed.splitlines() == [str(reference(model, [[9, 8, 7, 6, 5, 4]], 4)), "[]"]
