import hashlib
import importlib
import json
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import jitnn
from jitnn.saved import archive
from tests.tools.models import assert_close, by_onnxruntime, mlp, model_of, positives

DATA = Path(__file__).parent / "data"


def rewrite(path, change):
    """Change a file's members, and give it a matching checksum."""
    members = dict(archive.read_archive(Path(path).read_bytes(), "test"))
    change(members)
    with open(path, "w+b") as file:
        archive.write_archive(file, {name: [data] for name, data in members.items()})


def change_manifest(**fields):
    def change(members):
        manifest = json.loads(bytes(members["manifest.json"]))
        members["manifest.json"] = json.dumps(manifest | fields).encode()

    return change


@pytest.fixture
def saved(folder):
    engine = jitnn.compile("model.onnx", device="cpu")
    engine.run(dict(np.load("x.npz")))
    engine.save("engine")
    return folder / "engine"


def test_the_file_stands_alone_and_moves_between_devices(folder, device, randn):
    onnx.save(mlp(), "split.onnx", save_as_external_data=True, location="split.data")
    jitnn.compile("split.onnx", device="cpu", shapes={"rows": 3}).save("engine")
    for name in ("split.onnx", "split.data", "model.onnx"):
        Path(name).unlink()

    x = randn(3, 24)
    assert_close(jitnn.load("engine", True, device=device)(x), by_onnxruntime(mlp(), {"x": x})[0])


def test_unzipped_it_is_a_standard_onnx_model(saved, randn):
    zipfile.ZipFile(saved).extractall("parts")
    data, feed = saved.read_bytes(), {"x": randn(2, 24)}

    onnx.checker.check_model("parts/model.onnx", full_check=True)
    assert np.array_equal(by_onnxruntime("parts/model.onnx", feed), by_onnxruntime(mlp(), feed))
    assert data[-64:].decode() == hashlib.sha256(data[:-64]).hexdigest()


def test_trusted_ranges_never_compile(folder, device, randn):
    engine = jitnn.compile("model.onnx", device=device, shapes={"rows": (1, 300)})
    engine.save("engine")
    jitnn.load("engine", trusted=True, device=device, cache=False).save("engine")

    loaded = jitnn.load("engine", trusted=True, device=device, cache=False)
    for x in (randn(rows, 24) for rows in (1, 4, 5, 77, 300)):
        assert np.array_equal(loaded(x), engine(x))
    assert loaded.stats.kernels_compiled == 0


def test_kernels_are_used_only_when_trusted(saved):
    def spoil(members):
        members.update({name: b"junk" for name in members if name.startswith("kernels/")})

    rewrite(saved, spoil)
    feed = dict(np.load("x.npz"))

    engine = jitnn.load(saved, device="cpu", cache=saved.with_name("cache"))
    assert_close(engine.run(feed)["y"], by_onnxruntime(mlp(), feed)[0])
    assert b"junk" not in engine.library.binaries.values()
    assert set(jitnn.load(saved, True, device="cpu").library.binaries.values()) == {b"junk"}
    with pytest.raises(jitnn.OptionError, match="trusted"):
        jitnn.load(saved, trusted="no")


def test_options_are_kept_unless_replaced(folder):
    steering = {"fuse": False, "without": ("attention",), "split_at": ("layer2",)}
    jitnn.compile("model.onnx", device="emulator", precision="float16", **steering).save("engine")
    kept, replaced = jitnn.load("engine").options, jitnn.load("engine", precision=None).options

    assert (kept.precision, kept.fuse, kept.device) == ("float16", False, "auto")
    assert (kept.without, kept.split_at) == (steering["without"], steering["split_at"])
    assert (replaced.precision, replaced.fuse) == (None, False)


def test_a_pickle_keeps_the_device_and_the_kernels(device, randn):
    engine, x = jitnn.compile(mlp(), device=device, cache=False), randn(6, 24)
    expected = engine(x)

    twin = pickle.loads(pickle.dumps(engine))

    assert np.array_equal(twin(x), expected)
    assert (twin.device, twin.stats.kernels_compiled) == (engine.device, 0)


def test_a_later_change_to_the_proto_is_not_saved(tmp_path, randn):
    proto, x = mlp(), randn(2, 24)
    engine = jitnn.compile(proto)
    proto.graph.node[2].op_type = "Neg"
    proto.graph.initializer[0].raw_data = bytes(24 * 40 * 4)

    engine.save(tmp_path / "engine")
    assert np.array_equal(jitnn.load(tmp_path / "engine")(x), engine(x))


def test_weights_of_every_kind_survive(folder, randn):
    constant, codes = randn(600), (np.arange(3000) % 16 - 8).astype(ml_dtypes.int4)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(constant)),
        helper.make_node("Sum", ["c", "default", "sparse"], ["y"]),
        helper.make_node("Cast", ["codes"], ["z"], to=TensorProto.FLOAT),
    ]
    weights = {"default": np.ones(600, np.float32), "codes": codes}
    model = model_of(nodes, [("default", [600])], [("y", [600]), ("z", [3000])], weights)
    entries = (
        numpy_helper.from_array(np.float32([5]), "sparse"),
        numpy_helper.from_array(np.array([7])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*entries, [600]))
    onnx.save(
        model, "m.onnx", save_as_external_data=True, location="m.data", convert_attribute=True
    )
    jitnn.compile("m.onnx").save("engine")
    Path("m.data").unlink()

    engine, sparse = jitnn.load("engine"), 5 * (np.arange(600) == 7)
    y, z = engine()
    assert_close(y, constant + 1 + sparse)
    assert np.array_equal(z, codes.astype(np.float32))
    assert_close(engine(default=constant)[0], 2 * constant + sparse)


def test_sizes_that_depend_on_data(tmp_path):
    engine, x = jitnn.compile(positives(), device="cpu"), np.arange(-6, 3, dtype=np.float32)
    engine(x)
    engine.save(tmp_path / "engine")

    loaded = jitnn.load(tmp_path / "engine", trusted=True, device="cpu", cache=False)
    assert (loaded(x).tolist(), loaded.stats.kernels_compiled) == ([1, 2], 0)


def test_a_large_file_may_be_saved_over(saved, monkeypatch):
    monkeypatch.setattr("jitnn.frontends.files._MAPPED_FROM_BYTES", 0)
    engine, feed = jitnn.load(saved), dict(np.load("x.npz"))
    engine.save(saved)
    assert_close(engine.run(feed)["y"], by_onnxruntime(mlp(), feed)[0])


def test_any_changed_or_missing_byte_is_noticed(saved):
    data, rng = saved.read_bytes(), np.random.default_rng(0)
    for at in [0, 29, 30, len(data) - 65, len(data) - 1, *rng.integers(len(data), size=100)]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(jitnn.ModelError, match=r"damaged|not a saved engine"):
                jitnn.load(saved, trusted=True)


def point_outside(members):
    model = onnx.ModelProto.FromString(bytes(members["model.onnx"]))
    model.graph.initializer[0].external_data[0].value = "x.npz"
    members["model.onnx"] = model.SerializeToString()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_manifest(format=3), "has format 3"),
        (change_manifest(format="1"), "damaged"),
        (change_manifest(graphs=[]), "damaged"),
        (change_manifest(graphs=[{"model": "../model.onnx"}]), "damaged"),
        (change_manifest(options=[]), "damaged"),
        (change_manifest(options={"precision": 3}), "precision"),
        (change_manifest(options={"shapes": {"rows": [9, 1]}}), "shapes"),
        (change_manifest(gpu={"arch": "sm_80", "multiprocessors": 0, "features": []}), "damaged"),
        (lambda members: members.update({"manifest.json": b"[" * 100_000}), "damaged"),
        (lambda members: members.update({"model.onnx": b"\xff\xff"}), "damaged"),
        (lambda members: members.update({"weights.bin": b""}), "tensor 'w'"),
        (lambda members: members.pop("manifest.json"), "damaged"),
        (point_outside, "must be in weights.bin"),
    ],
)
def test_malformed_contents_are_refused(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(jitnn.JitnnError, match=message):
        jitnn.load(saved)


def test_a_file_cannot_choose_the_machines_options(saved):
    rewrite(saved, change_manifest(options={"cache": "chosen", "device": "emulator"}, hint=1))
    options = jitnn.load(saved).options
    assert (options.cache, options.device) == (None, "auto")


@pytest.mark.parametrize("path", ["absent", ".", "model.onnx", "x.npz", "nul\0", 3])
def test_other_files_are_refused(folder, path):
    with pytest.raises(jitnn.ModelError):
        jitnn.load(path)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def fill_the_disk(file, members):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    engine, before = jitnn.load(saved), {p: p.read_bytes() for p in saved.parent.iterdir()}
    monkeypatch.setattr("jitnn.saved.saving.write_archive", fill_the_disk)
    with pytest.raises(jitnn.JitnnError, match=r"engine.*No space left"):
        engine.save(saved)
    assert {p: p.read_bytes() for p in saved.parent.iterdir()} == before


@pytest.mark.parametrize("name", ["onnx", "traced"])
def test_files_of_format_1_still_open(name, device):
    """Never regenerate these files. The expected outputs are ONNX Runtime's and NumPy's."""
    engine = jitnn.load(DATA / f"format1-{name}.jitnn", device=device)
    arrays = np.load(DATA / "format1-expected.npz")
    for case in ("short", "long"):
        for output, found in engine.run({"x": arrays[case]}).items():
            assert_close(found, arrays[f"{name} {case} {output}"])


def test_the_graphs_of_format_1_each_keep_their_own_weights(randn):
    """Never regenerate this file. Its function multiplies over 4 rows by another matrix."""
    engine = jitnn.load(DATA / "format1-weights.jitnn", device="cpu")
    for rows, period in ((2, 7), (8, 5)):
        x = randn(rows, 17)
        assert_close(engine(x), x.astype(np.float64) @ (np.arange(289).reshape(17, 17) % period))


def test_a_sort_of_format_1_still_opens(randn):
    """Never regenerate this file. It has `MergeOrder` nodes, which nothing else writes."""
    x = randn(2, 700).round(1)
    order = jitnn.load(DATA / "format1-sort.jitnn", device="cpu")(x)
    np.testing.assert_array_equal(order, x.argsort(kind="stable"), strict=True)


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("MergePath<length=5, chunk=9>(x)", "4, 1"),
        ("MergeOrder<length=9>(x)", "4, 2"),
        ("Take<sources=[-1, -1]>(x, s, x)", "1, 1"),
        ("Scatter<sources=[-1]>(x, x, x)", "1, 1"),
    ],
)
def test_our_own_operators_are_checked_like_any_other(node, shape):
    importlib.import_module("jitnn.saved.operators")
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23, "ai.jitnn": 1]>
        g (int32[{shape}] x) => (int32[] y) <int64[2] s = {{1, 1}}> {{ y = ai.jitnn.{node} }}"""
    )
    with pytest.raises(jitnn.ShapeError, match=r"no two halves|do not fit int32|do not fit i32"):
        jitnn.compile(model, device="cpu")


def test_ranges_never_compile_after_a_widening_either(tmp_path):
    options = {"device": "cpu", "precision": "float16", "shapes": {"rows": (1, 300)}}
    engine = jitnn.compile(mlp(), **options)
    with pytest.warns(UserWarning, match="does not fit in float16"):
        engine(np.full((1, 24), 1e5, np.float32))
    engine.save(tmp_path / "wide.jitnn")
    loaded = jitnn.load(tmp_path / "wide.jitnn", trusted=True, device="cpu", cache=False)
    assert loaded.stats.kernels_compiled == 0
