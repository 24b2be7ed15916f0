import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import jitnn
from jitnn.cli.commands import COMMANDS
from jitnn.devices.nvrtc import NvrtcCompiler
from jitnn.devices.offline import OfflineDevice
from jitnn.ir.target import gpu_target
from jitnn.reports import demo
from jitnn.runtime.weights import WeightStore
from jitnn.saved import loading
from tests.onnx.models import parsed
from tests.tools.models import assert_close, by_onnxruntime, mlp, model_of, positives

ROOT = Path(__file__).parents[2]
HOSTILE = "[bold red]\x1b[2J\x9b0m[/nope]\n../../<b>:smile:"


def test_run_writes_the_outputs(cli, folder, device):
    outcome = cli("run", "model.onnx", "--inputs", "x.npz", "-o", "y", "--device", device, "--json")

    assert (outcome.status, outcome.err) == (0, "")
    assert json.loads(outcome.out)["outputs"] == [
        {"name": "y", "dtype": "float32", "shape": [5, 7]}
    ]
    assert_close(np.load("y")["y"], by_onnxruntime(mlp(), np.load("x.npz"))[0])


@pytest.mark.parametrize("shape", ["rows=3", "x=3x24", "x=3,24"])
def test_inputs_are_generated(cli, folder, shape):
    outcome = cli("run", "model.onnx", "--shape", shape, "--json")
    assert json.loads(outcome.out)["outputs"][0]["shape"] == [3, 7]


@pytest.mark.parametrize("name", ["file", "allow_pickle", "a/b.npy", HOSTILE])
def test_names_from_a_model_are_only_text(cli, folder, randn, name):
    onnx.save(mlp(y=name, name=name), "model.onnx")
    common = ["model.onnx", "--inputs", "x.npz"]
    ran = cli("run", *common, "-o", "y.npz")
    explained = cli("explain", *common, "--no-fuse")
    built = cli("build", *common, "-o", "engine", "--dump", "dump")
    onnx.save(mlp(x=name), "model.onnx")
    refused = cli("run", *common)

    assert [each.status for each in (ran, explained, built, refused)] == [0, 0, 0, 1]
    assert list(np.load("y.npz")) == [name]
    assert name[:10] in ran.out and name[:10] in refused.err
    assert not set("\x1b\x9b😄") & set(ran.out + explained.out + built.out + refused.err)
    assert refused.err.count("\n") == 1
    assert {p.name for p in folder.iterdir()} == {"model.onnx", "x.npz", "y.npz", "engine", "dump"}


@pytest.mark.parametrize("ending", ["", "@main/onnx/model.onnx"])
def test_a_model_by_its_name_on_the_hub(cli, ending):
    model = f"hf://Xenova/all-MiniLM-L6-v2{ending}"
    outcome = cli("run", model, "--shape", "input_ids=2x8", "--device", "cpu", "--json")
    assert json.loads(outcome.out)["outputs"][0]["shape"] == [2, 8, 384]


def test_a_wrong_file_on_the_hub_gets_the_right_ones_listed(cli):
    outcome = cli("run", "hf://Xenova/all-MiniLM-L6-v2/absent.onnx")
    assert outcome.status == 1 and "onnx/model.onnx" in outcome.err
    assert outcome.err.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_options_file_as_editors_save_it(cli, folder, encoding):
    Path("settings").mkdir()
    text = '{\r\n\t"device": "emulator", "memory_limit": "1 MB",\r\n\t"cache": "kernéls"\r\n}\r\n'
    Path("settings/options.json").write_bytes(text.encode(encoding))

    outcome = cli(
        "run", "model.onnx", "-i", "x.npz", "--options", "settings/options.json", "--json"
    )

    assert json.loads(outcome.out)["device"] == "emulator"
    assert list(Path("settings/kernéls").iterdir())


@pytest.mark.parametrize("name", [each.__name__ for each in COMMANDS])
def test_json_is_all_that_any_command_prints(cli, folder, name, capsys):
    model = "model.onnx -i x.npz"
    arguments = {"devices": "", "cache": "", "build": f"{model} -o engine"}
    arguments["demo"] = "--seconds 0 --no-estimate"
    arguments["selftest"] = "--device cpu"
    arguments["bench"] = arguments["ablate"] = f"{model} --seconds 0"
    if name == "generate":
        from tests.decoding.test_text import chat_model

        arguments[name] = f"{chat_model(Path('chat'))} hello -n 2"
        capsys.readouterr()

    outcome = cli(name, *arguments.get(name, model).split(), "--json")

    assert (outcome.status, outcome.err) == (0, "")
    assert json.loads(outcome.out, parse_constant=pytest.fail)


def test_bfloat16_passes_through_npz_files(cli, folder):
    kind = TensorProto.BFLOAT16
    negation = [helper.make_node("Neg", ["x"], ["y"])]
    onnx.save(model_of(negation, [("x", [2], kind)], [("y", [2], kind)]), "model.onnx")
    np.savez("x.npz", x=np.array([1.5, -2], ml_dtypes.bfloat16))

    assert cli("run", "model.onnx", "-i", "x.npz", "-o", "y.npz").status == 0
    assert np.load("y.npz")["y"].tolist() == [-1.5, 2]


RUN = "run model.onnx -i x.npz"
MISTAKES = {
    "run absent.onnx -i x.npz -o y.npz": "absent.onnx",
    "run cut.onnx -i x.npz -o y.npz": "truncated",
    "run x.npz -i x.npz -o y.npz": "not an ONNX model",
    "run .. -i x.npz -o y.npz": "folder",
    "run owner/repo -o y.npz": "write hf://owner/repo",
    "run hf://owner -o y.npz": "OWNER/REPO/FILE",
    "run hf://owner/repo/../model.onnx -o y.npz": "OWNER/REPO/FILE",
    "run model.onnx -i absent.npz -o y.npz": "absent.npz",
    "run model.onnx -i model.onnx -o y.npz": "not an .npz",
    "run model.onnx -i cut.npz -o y.npz": "not an .npz",
    "run model.onnx -i pickled.npz -o y.npz": "not an .npz",
    "run model.onnx -i misnamed.npz -o y.npz": "no input 'z'",
    "run model.onnx -i misshapen.npz -o y.npz": "axis 1 is 23",
    "run model.onnx -i text.npz -o y.npz": "must be float32",
    "run model.onnx -o y.npz": "rows=N",
    "run model.onnx --shape rows -o y.npz": "--shape takes",
    "run model.onnx --shape cols=3 -o y.npz": "'cols'",
    "run model.onnx --shape rows=0 -o y.npz": "positive",
    "run model.onnx --shape rows=999999999999999 -o y.npz": "too large",
    f"{RUN} --shape rows=5 -o y.npz": "not both",
    f"{RUN} -o absent/y.npz": "no folder",
    f"{RUN} -o .": "it is a folder",
    f"{RUN} -o pipe": "not a plain file",
    f"{RUN} -o x.npz": "inputs",
    f"{RUN} -o link": "inputs",
    f"{RUN} -o list.json --tuning list.json": "inputs",
    f"{RUN} -o new.json --autotune 1 --tuning ./new.json": "inputs",
    "run split.onnx -i x.npz -o split.data": "inputs",
    f"{RUN} -o y.npz --device tpu": "'tpu'",
    f"{RUN} -o y.npz --device cuda:99": "cuda:99",
    f"{RUN} -o y.npz --precision int3": "'int3'",
    f"{RUN} -o y.npz --threads 0": "threads",
    f"{RUN} -o y.npz --threads many": "--threads",
    f"{RUN} -o y.npz --memory-limit lots": "'lots'",
    f"{RUN} -o y.npz --device emulator --memory-limit 1kB": "at least",
    f"{RUN} -o y.npz --options unknown.json": "'fuze' (did you mean 'fuse'?); option threads must",
    f"{RUN} -o y.npz --options repeated.json": "'fuse' is given 2 times",
    f"{RUN} -o y.npz --options list.json": "JSON object",
    f"{RUN} -o y.npz --options mistyped.json": "fuse must be",
    f"{RUN} -o y.npz --options model.onnx": "cannot read options",
    f"{RUN} --colour": "--colour",
    "run": "MODEL",
    "walk": "walk",
    "bench model.onnx -i x.npz --no-fuse": "both",
    "bench model.onnx -i x.npz --seconds nan": "seconds",
    "bench model.onnx --sweep rows=1..4": "--sweep takes",
    "bench model.onnx --sweep cols=1,2": "'cols'",
    "bench model.onnx -i x.npz --sweep rows=1,2": "neither",
    "bench model.onnx -i x.npz --plot plot.bmp": ".png",
    "bench model.onnx -i x.npz --plot a.svg --trace a.svg": "two files",
    "profile model.onnx -i x.npz --trace x.npz": "inputs",
    "profile model.onnx -i x.npz --trace trace.json --device emulator": "only counts",
    "check model.onnx -i x.npz --tolerance -1": "tolerance",
    "check model.onnx -i x.npz --against tpu": "'tpu'",
    "explain model.onnx -i x.npz --kernel 99": "--kernel",
    "build model.onnx -i x.npz": "--output",
    "build model.onnx -i x.npz -o y.npz --target sm_1": "'sm_1'",
    "build model.onnx -i x.npz -o y.npz --dump x.npz": "folder",
    "build model.onnx -i x.npz -o . --dump dump": "it is a folder",
    "build model.onnx -i x.npz -o model.onnx": "inputs",
    "cache --cache x.npz": "x.npz",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_takes_one_line_and_changes_nothing(cli, folder, randn, command):
    for name in ("model.onnx", "x.npz"):
        Path(name).with_stem("cut").write_bytes(Path(name).read_bytes()[:300])
    onnx.save(mlp(), "split.onnx", save_as_external_data=True, location="split.data")
    np.savez("pickled.npz", x=np.array([{}], object))
    np.savez("misnamed.npz", z=randn(5, 24))
    np.savez("misshapen.npz", x=randn(5, 23))
    np.savez("text.npz", x=np.full((5, 24), "a"))
    Path("unknown.json").write_text('{"fuze": false, "threads": 1.5}')
    Path("repeated.json").write_text('{"fuse": false, "fuse": true}')
    Path("list.json").write_text("[]")
    Path("mistyped.json").write_text('{"fuse": "no"}')
    Path("y.npz").write_text("earlier results")
    Path("link").symlink_to("model.onnx")
    os.mkfifo("pipe")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}

    before = contents()
    outcome = cli(*command.split())

    assert outcome.status in (1, 2)
    assert outcome.err.startswith("jitnn: error: ") and outcome.err.count("\n") == 1
    assert MISTAKES[command] in outcome.err
    assert outcome.out == "" and contents() == before


def test_flags_override_the_options_file(cli, folder):
    Path("options.json").write_text('{"fuse": false, "device": "emulator"}')
    command = "explain model.onnx -i x.npz --options options.json --device cpu --json"
    report = json.loads(cli(*command.split()).out)
    assert (report["device"], len(report["kernels"])) == ("cpu", 4)


def test_explain_prints_a_kernel_and_saves_a_page(cli, folder):
    command = ["explain", "model.onnx", "-i", "x.npz", "--target", "sm_80"]
    assert "__global__" in cli(*command, "--kernel", 0).out
    loops = cli(*command, "--pseudocode").out
    assert loops.startswith("# 0: k_") and "acc = sum(x[" in loops and "__global__" not in loops
    assert "Plan for sm_80" in cli(*command, "-o", "plan.html").out
    assert "layer2" in Path("plan.html").read_text()


def test_build_needs_no_gpu_and_packs_no_weights(cli, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(WeightStore, "provide")
        command = "build model.onnx --target sm_80 -i x.npz -o engine --dump dump"
        assert cli(*command.split()).status == 0
    assert cli("run", "engine", "-i", "x.npz", "-o", "y.npz", "--trusted").status == 0

    sources, binaries = (sorted(Path("dump").glob(pattern)) for pattern in ("*.cu", "*.cubin"))
    assert [path.stem for path in sources] == [path.stem for path in binaries] != []
    with zipfile.ZipFile("engine") as archive:
        saved = {archive.read(name) for name in archive.namelist() if name.startswith("kernels/")}
    assert saved == {path.read_bytes() for path in binaries}
    assert all(binary.startswith(b"\x7fELF") for binary in saved)
    assert_close(np.load("y.npz")["y"], by_onnxruntime(mlp(), np.load("x.npz"))[0])


def test_a_build_serves_its_ranges_on_any_card_of_its_architecture(cli, folder, monkeypatch, randn):
    command = "build model.onnx --target sm_80 --shape rows=1..5000 -o engine"
    assert cli(*command.split()).status == 0
    smaller = type(gpu_target("sm_80"))("sm_80", gpu_target("sm_80").shared_bytes, 2)
    card = OfflineDevice(smaller, NvrtcCompiler(smaller))
    monkeypatch.setattr(loading, "open_device", lambda *_: card)

    engine = jitnn.load("engine", trusted=True, cache=False)
    for rows in (1, 5, 300, 5000):
        engine.plan({"x": randn(rows, 24)})

    assert engine.stats.kernels_compiled == 0


def test_build_follows_sizes_that_depend_on_data(cli, folder):
    onnx.save(positives(), "model.onnx")
    outcome = cli("build", "model.onnx", "--target", "sm_80", "-o", "engine", "--dump", "dump")

    assert outcome.status == 0
    cuda_machine = (190).to_bytes(2, "little")
    assert {path.read_bytes()[18:20] for path in Path("dump").glob("*.cubin")} == {cuda_machine}
    assert jitnn.load("engine")(np.arange(-6, 3, dtype=np.float32)).tolist() == [1, 2]


def test_build_has_both_sides_of_a_branch(cli, folder):
    text = """g (float[4] x, bool p) => (float[4] y) {
        y = If(p) <then_branch = a () => (float[4] t) { t = Sin(x) },
                   else_branch = b () => (float[4] f) { f = Exp(x) }>
    }"""
    onnx.save(parsed(text), "model.onnx")
    outcome = cli("build", "model.onnx", "--target", "sm_80", "-o", "engine", "--dump", "dump")

    assert outcome.status == 0
    assert {"k_sin", "k_exp"} <= {path.stem[4:] for path in Path("dump").glob("*.cu")}
    with zipfile.ZipFile("engine") as archive:
        saved = {archive.read(name) for name in archive.namelist() if name.startswith("kernels/")}
    assert saved == {path.read_bytes() for path in Path("dump").glob("*.cubin")}


def test_demo_matches_numpy(cli, device):
    outcome = cli("demo", "--seconds", 0, "--device", device, "--no-estimate", "--json")

    assert (outcome.status, outcome.err) == (0, "")
    for report in json.loads(outcome.out)["workloads"].values():
        fused, unfused = report["contenders"]
        assert 2 * fused["launches"] < unfused["launches"] and report["bounds"]


def test_demo_fails_on_a_wrong_result(cli, monkeypatch):
    monkeypatch.setattr(demo.ops, "gelu", demo.ops.relu)
    outcome = cli("demo", "--seconds", 0, "--device", "cpu")
    assert outcome.status == 1 and "wrong" in outcome.err


def test_devices_names_each_kind_once(cli):
    listing = json.loads(cli("devices", "--json").out)
    names = [device["name"] for device in listing["devices"]]

    assert names == [device.name for device in jitnn.devices()]
    kinds = {name.partition(":")[0] for name in names}
    assert sorted([*kinds, *listing["missing"]]) == ["cpu", "cuda", "emulator"]


def test_cache_lists_and_clears_only_its_own_files(cli, folder):
    cli("run", "model.onnx", "-i", "x.npz", "--cache", ".")
    listing = json.loads(cli("cache", "--cache", ".", "--list", "--json").out)

    assert listing["bytes"] == sum(path.stat().st_size for path in folder.glob("*.kernel")) > 0
    assert "0 entries" in cli("cache", "--cache", ".", "--clear").out
    assert sorted(path.name for path in folder.iterdir()) == ["model.onnx", "x.npz"]


def output_and_imports(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "jitnn", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_and_import_load_nothing_heavy():
    output, loaded = output_and_imports("run", "--help")

    assert "--inputs" in output and "typer" in loaded
    assert not loaded & {"numpy", "onnx", "llvmlite", "cupy", "torch", "platformdirs"}


def test_a_second_run_imports_no_front_end_and_no_ops(folder):
    arguments = "run", folder / "model.onnx", "-i", folder / "x.npz", "--cache", folder / "cache"
    first, second = (output_and_imports(*arguments, "--device", "cpu")[1] for _ in "12")

    heavy = {"onnx", "jitnn.ops.builder", "jitnn.passes.fusion", "jitnn.codegen"}
    assert heavy <= first and not heavy & second
