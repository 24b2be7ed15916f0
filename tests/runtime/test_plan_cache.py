"""Plans in the disk cache: a later engine builds nothing, and never runs a stale or damaged one."""

import io
import os
import platform
import subprocess
import sys
import time
import zipfile
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import jitnn
from jitnn import ops
from jitnn.compiler import model_cache
from jitnn.compiler.stages import StageBuilder
from jitnn.frontends import onnx as front_end
from jitnn.saved import models as saved_models
from tests.onnx.models import assert_same, oracle, parsed
from tests.tolerances import assert_close

LAYER = """g (float[n, 70] x, int64 trips) => (float[m] kept, float[n, 70] y) {
    y = Loop(trips, , x) <body = b (int64 i, bool c, float[n, 70] v) => (bool c, float[n, 70] u) {
        p = MatMul(v, w)
        u = Tanh(p)
    }>
    positive = Greater(y, zero)
    flat = Reshape(positive, all)
    kept = Compress(y, flat)
}"""
PLAIN = "g (float[n, 70] x) => (float[n, 70] y) { p = MatMul(x, w)  y = Tanh(p) }"


def save(path, text, seed):
    weight = np.random.default_rng(seed).standard_normal((70, 70), np.float32) / 8
    model = parsed(text, w=weight, zero=np.float32(0), all=np.array([-1]))
    reference = oracle(model)
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=path.with_suffix(".data").name)
    time.sleep(0.03)  # A file that is newer than that could still change unseen.
    return reference


class Site:
    def __init__(self, folder, text=PLAIN):
        self.path, self.cache, self.text = folder / "model.onnx", folder / "cache", text
        self.reference = save(self.path, text, 0)

    def engine(self, device="cpu", **options):
        return jitnn.compile(self.path, device=device, cache=self.cache, **options)

    def check(self, engine, rows=3, reference=None):
        feed = {"x": np.random.default_rng(rows).standard_normal((rows, 70), np.float32)}
        feed |= {"trips": np.array(rows)} if self.text is LAYER else {}
        expected = (reference or self.reference).run(None, feed)
        for found, wanted in zip(engine.run(feed).values(), expected, strict=True):
            assert_same(found, wanted)
        return feed

    def warm(self, **options):
        with self.engine(**options) as engine:
            self.check(engine)
        return self


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.chdir(tmp_path)
    with jitnn.compile(site.path, device="cpu", cache="cache") as engine:
        (other := tmp_path / "other").mkdir()
        monkeypatch.chdir(other)
        site.check(engine)

    assert not any(other.iterdir()) and any(site.cache.iterdir())


@pytest.mark.parametrize("text", [PLAIN, LAYER], ids=["plain", "control flow"])
def test_a_later_engine_parses_and_builds_nothing(tmp_path, monkeypatch, device, text):
    site = Site(tmp_path, text).warm(device=device)
    with site.engine(device) as engine:
        with monkeypatch.context() as patch:
            patch.delattr(front_end, "load")
            patch.delattr(StageBuilder, "stage")
            feed = site.check(engine)
            assert any("MatMul" in kernel.ops for kernel in engine.plan(feed).kernels)
        assert engine.stats.kernels_compiled == 0
        site.check(engine, rows=40 if device != "cpu" else 300)


@pytest.mark.parametrize("is_code", [False, True])
def test_a_saved_engine_is_parsed_and_planned_once(tmp_path, monkeypatch, randn, is_code):
    def source(weight):
        return (lambda x: ops.tanh(x @ weight), x) if is_code else (parsed(PLAIN, w=weight),)

    def check(x, weight):
        with jitnn.load(path, device="cpu", cache=tmp_path / "cache") as engine:
            assert_close(engine(x), np.tanh(x.astype(np.float64) @ weight))

    x, path = randn(3, 70), tmp_path / "saved.jitnn"
    for weight in randn(2, 70, 70) / 8:
        jitnn.compile(*source(weight), device="cpu", cache=False).save(path)
        check(x, weight)
        with monkeypatch.context() as patch:
            patch.delattr(saved_models, "model_in")
            patch.delattr(StageBuilder, "stage")
            check(x, weight)
        check(randn(300, 70), weight)
        check(randn(0, 70), weight)

    first = path.read_bytes()
    jitnn.load(path, device="cpu", cache=tmp_path / "cache").save(path)
    assert without_kernels(path.read_bytes()) == without_kernels(first)


def without_kernels(saved):
    with zipfile.ZipFile(io.BytesIO(saved)) as file:
        return {name: file.read(name) for name in file.namelist() if "kernels/" not in name}


def test_a_later_process_imports_no_compiler(tmp_path):
    site = Site(tmp_path)
    script = f"""
import sys, numpy, jitnn
engine = jitnn.compile({str(site.path)!r}, device="cpu", cache={str(site.cache)!r})
y = engine(numpy.ones((3, 70), "f4"))
names = "onnx", "jitnn.ops", "jitnn.codegen", "llvmlite.binding"
print(y.sum(), *(name in sys.modules for name in names))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]).split() for _ in "12")

    needs_llvm = str((sys.platform, platform.machine()) != ("linux", "x86_64")).encode()
    assert first[1:] == [b"True"] * 4 and second == [first[0], *[b"False"] * 3, needs_llvm]


def test_other_weights_or_options_get_plans_of_their_own(tmp_path):
    site = Site(tmp_path).warm()
    with site.engine(fuse=False) as unfused:
        assert len(unfused.plan(site.check(unfused)).kernels) == 2
    graph = site.path.read_bytes()

    site.reference = save(site.path, PLAIN, 1)

    assert site.path.read_bytes() == graph
    site.warm().warm()


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_engine_outlives_its_files_and_the_cache(tmp_path, is_deleted):
    site = Site(tmp_path).warm()
    engine = site.engine()
    site.check(engine)
    save(site.path, PLAIN, 1)
    for file in [*site.cache.iterdir(), *[site.path] * is_deleted]:
        file.unlink()

    site.check(engine, rows=300)
    engine.save(tmp_path / "saved.jitnn")
    site.check(jitnn.load(tmp_path / "saved.jitnn", device="cpu"))


def deployments(folder):
    """Two versions of a model, and the first again through a link."""
    for name in ("old", "new"):
        (folder / name).mkdir()
    (folder / "current").symlink_to("old")
    current, new = Site(folder / "current"), Site(folder / "new")
    new.reference = save(new.path, PLAIN, 1)
    current.cache = new.cache = folder / "cache"
    return current, new


def move_link(folder):
    (folder / "current").unlink()
    (folder / "current").symlink_to("new")


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_link_that_moves_to_an_older_model_mixes_up_neither(tmp_path, is_warm):
    current, new = deployments(tmp_path)
    if is_warm:
        current.warm()
    with current.engine() as engine:
        move_link(tmp_path)
        current.check(engine)
        current.check(engine, rows=300)
        engine.save(tmp_path / "saved.jitnn")

    current.check(jitnn.load(tmp_path / "saved.jitnn", device="cpu"))
    new.warm()


def test_a_link_that_moves_while_the_model_is_read_poisons_no_cache(tmp_path, monkeypatch):
    current, new = deployments(tmp_path)
    load = front_end.load

    def load_and_move(*arguments, **options):
        model = load(*arguments, **options)
        move_link(tmp_path)
        return model

    with monkeypatch.context() as patch:
        patch.setattr(front_end, "load", load_and_move)
        current.warm()
    new.warm()


def test_a_file_that_changes_before_its_plan_is_stored_is_not_cached(tmp_path):
    site = Site(tmp_path)
    with site.engine() as engine:
        site.check(engine)
        site.reference = save(site.path, PLAIN, 1)

    site.warm()


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: bytes(len(x))])
def test_damage_to_any_entry_costs_only_time(tmp_path, damage):
    site = Site(tmp_path).warm()
    entries = {file: file.read_bytes() for file in site.cache.iterdir()}
    for file, contents in entries.items():
        file.write_bytes(damage(contents))
        site.warm()
        file.write_bytes(contents)


def test_a_truncated_copy_of_the_model_is_made_again(tmp_path):
    site = Site(tmp_path).warm()
    data = site.path.with_suffix(".data")
    (copy,) = (file for file in site.cache.iterdir() if file.read_bytes() == data.read_bytes())
    copy.write_bytes(b"")

    with site.warm().engine() as engine:
        data.unlink()
        engine.save(tmp_path / "saved.jitnn")
    site.check(jitnn.load(tmp_path / "saved.jitnn", device="cpu"))


def test_another_release_of_onnx_gets_plans_of_its_own(tmp_path, monkeypatch):
    (package := tmp_path / "onnx.py").touch()
    monkeypatch.setattr(model_cache, "find_spec", lambda _: SimpleNamespace(origin=package))
    site = Site(tmp_path).warm()
    os.utime(package, (0, 0))

    monkeypatch.delattr(StageBuilder, "stage")
    with pytest.raises(AttributeError, match="stage"):
        site.warm()


def test_large_weights_survive_damage_before_and_after_they_are_read(tmp_path):
    """So large a file is mapped at first."""
    weight = np.random.default_rng(0).standard_normal((70, 20_001), np.float32) / 8
    model = parsed(PLAIN.replace("70] y", "20001] y"), w=weight)
    site = Site(tmp_path)
    site.reference = oracle(model)
    onnx.save(model, site.path)
    time.sleep(0.03)
    site.warm()

    def packed_weights():
        return max(site.cache.iterdir(), key=lambda x: x.stat().st_size)

    with packed_weights().open("r+b") as file:
        file.seek(3_000_000)
        file.write(b"damage")
    site.warm()
    with site.engine() as engine:
        site.check(engine)
        assert engine.stats.kernels_compiled == 0
        packed_weights().write_bytes(b"")
        site.check(engine)


def test_damage_to_weights_that_are_streamed_costs_only_time(tmp_path, gpu_device):
    site = Site(tmp_path)
    weights = {name: np.full((70, 70), n / 70, np.float32) for n, name in enumerate("abcde", 1)}
    steps = "p = MatMul(x, a) q = MatMul(p, b) r = MatMul(q, c) s = MatMul(r, d) y = MatMul(s, e)"
    model = parsed(f"g (float[n, 70] x) => (float[n, 70] y) {{ {steps} }}", **weights)
    site.reference = oracle(model)
    onnx.save(model, site.path)
    time.sleep(0.03)
    options = {"device": gpu_device, "gpu_features": (), "memory_limit": 80_000, "fuse": False}
    site.warm(**options)
    holders = (x for x in site.cache.iterdir() if weights["e"][0].tobytes() in x.read_bytes())
    (packed,) = (x for x in holders if x.read_bytes() != site.path.read_bytes())
    packed.write_bytes(bytes(packed.stat().st_size))

    site.warm(**options)


def test_a_model_too_large_for_the_cache_leaves_only_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNN_CACHE_BYTES", "60000")

    site = Site(tmp_path).warm().warm()

    assert max(file.stat().st_size for file in site.cache.iterdir()) < 70 * 70 * 4


def test_a_long_chain_of_branches_is_cached_whole(tmp_path, monkeypatch):
    link = """s{0} = ReduceSum<keepdims = 0>(x{0})  c{0} = Greater(s{0}, zero)
    x{1} = If(c{0}) <then_branch = t () => (float[n, 70] a) {{ a = Sin(x{0}) }},
                     else_branch = e () => (float[n, 70] b) {{ b = Neg(x{0}) }}>"""
    links = " ".join(link.format(n, n + 1) for n in range(80))
    text = f"g (float[n, 70] x) => (float[n, 70] x80) {{ x0 = MatMul(x, w) {links} }}"
    site = Site(tmp_path, text).warm()

    monkeypatch.delattr(StageBuilder, "stage")
    site.warm()
