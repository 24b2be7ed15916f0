"""The small mode, which takes the paths of a full run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.architectures import PUBLISHED
from bench.cases import PARTS
from bench.command import main
from bench.contenders import CONTENDERS
from bench.layers import LAYERS
from bench.operators import OPERATOR_SIZES
from bench.race import Race


def run_small(tmp_path, *arguments):
    """Gives each case's results by contender, and what was printed."""
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "bench", "--small", "--threads=1", "--output", output]
    done = subprocess.run(
        [*command, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(output.read_text())["rows"]
    return {row["case"]: row["results"] for row in rows}, done.stdout


def assert_timed(results, *contenders):
    for name in contenders:
        assert results[name]["status"] == "ok", (name, results[name])
        low, high = results[name]["quartiles"]
        assert 0 < low <= results[name]["median"] <= high


def test_gpu_parts(tmp_path, gpu_device):
    chosen = ["--cases=gpt2|resnet|narrow-mlp.*enqueue", "--contenders=jitnn$|torch-(eager|graph)"]

    cases, printed = run_small(
        tmp_path, "decoding", "resnet", "overheads", f"--device={gpu_device}", *chosen
    )

    captured = ["torch-graph"] if gpu_device == "cuda" else []
    assert_timed(cases["gpt2 1x1+9 float16"], "jitnn", "torch-eager", *captured)
    assert_timed(cases["resnet50 1x32 float16"], "jitnn", "torch-eager", *captured)
    assert_timed(cases["narrow-mlp 1x1 float16 enqueue"], "jitnn", *captured)
    assert "| gpt2 1x1+9 float16 | " in printed
    assert ("torch-graph (needs a GPU)" in printed) == (not captured)


def test_peers_that_compile_or_convert_the_model(tmp_path):
    contenders = "--contenders=basic|tuned|reduce-overhead|onnxruntime$"

    cases, _ = run_small(tmp_path, "kernels", "--device=emulator", "--cases=gelu", contenders)

    names = "jitnn-basic", "jitnn-tuned", "torch-reduce-overhead", "onnxruntime"
    assert_timed(cases["linear-gelu 4x32 float16"], *names)


def test_cases_that_are_built_together_are_each_checked_and_timed(tmp_path):
    chosen = "--cases=^(softmax|rms-norm) 33|warm", "--contenders=jitnn$|onnxruntime$"

    cases, _ = run_small(tmp_path, "cpu-bandwidth", "cpu-overheads", "--together", *chosen)

    assert {"softmax 4x32 float32", "rms-norm 4x32 float32", "minilm 1x32 float32 warm"} < {*cases}
    for results in cases.values():
        assert_timed(results, "jitnn", "onnxruntime")


def test_a_fault_in_one_case_leaves_the_others_to_run(tmp_path, monkeypatch):
    def run(race, job, contenders):
        raise OSError(f"no worker for {job.name}")

    monkeypatch.setattr(Race, "run", run)
    chosen = "--cases=^(softmax|rms-norm) 33", "--contenders=jitnn$", "--no-ceilings"

    status = main(["cpu-bandwidth", "--small", *chosen, f"--output={tmp_path / 'results.json'}"])

    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert status == 1 and len(rows) == 2
    assert all("no worker" in row["results"]["jitnn"]["reason"] for row in rows)


def test_cpu_parts(tmp_path):
    chosen = "--cases=int8|new-shape|warm|memory|(sort|scatter-rows) 37|conv-transposed 28|gru 12"

    cases, printed = run_small(tmp_path, "cpu", chosen, "--contenders=jitnn|onnxruntime")

    assert len(cases) == 11
    for name, results in cases.items():
        assert {result["status"] for result in results.values()} == {"ok"}, name
    assert cases["vit 1x32 float32 memory"]["jitnn"]["median"] > 10 << 20
    assert "GFLOP/s in int8" in printed


def test_every_case_names_a_model_and_contenders_that_exist():
    groups = [group for part in PARTS.values() for group in part]

    assert {name for group in groups for name in group.contenders} == set(CONTENDERS)
    models = {case.model for group in groups for case in group.cases}
    assert models | {"copy", "product"} == {*PUBLISHED, *LAYERS, *OPERATOR_SIZES}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["txet"], "no part txet"),
        (["ready-made"], "needs --models"),
        (["cpu", "--cases=gpt2"], "no case matches"),
        (["cpu", "--cases=("], "--cases"),
        (["cpu", "--threads=0"], "must be positive"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)

    assert message in capsys.readouterr().err
