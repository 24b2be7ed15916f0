"""Generate text with SmolLM2-135M: `python examples/generate.py "Once upon a time"`.

The first run downloads the model and exports it to ONNX, which needs torch and transformers.
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import jitnn

sys.path.append(str(Path(__file__).parents[1]))
from bench.networks import cached_decoder

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT = Path(__file__).parents[1] / "build" / "smollm2" / "model.onnx"

if not EXPORT.exists():
    EXPORT.parent.mkdir(parents=True, exist_ok=True)
    cached_decoder(AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32")).export(EXPORT)

tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
prompt = " ".join(sys.argv[1:]) or "Once upon a time"
print(prompt, end="")
decoder = jitnn.Decoder(EXPORT)
for token in decoder.stream([tokenizer.encode(prompt)], 64, stop=tokenizer.eos_token_id):
    print(tokenizer.decode(token), end="", flush=True)
print()
