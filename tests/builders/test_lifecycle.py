"""Compilations, caches, executors, bindings and contexts."""

import os
import threading

import numpy as np
import pytest

import jitnn
from jitnn import nnapi, nnrt
from jitnn.nnrt import Compilation, Context, DeviceInfo, DeviceType, Executor, Tensor, TensorDesc
from tests.builders.statuses import refused
from tests.builders.test_nnapi import doubling

X = np.float32([[1, -2, 3], [4, 5, -6]])
RANGE = b'{"x.0": [1, 4]}'


def unary(name="RELU", rows=2):
    model = nnrt.Model()
    x, y = (model.add_tensor(TensorDesc("float32", [rows, 3], label)) for label in "xy")
    model.add_operation(name, [], [x], [y])
    model.specify_inputs_and_outputs([x], [y])
    model.finish()
    return model


def built(source=None, *examples, device="cpu", **settings):
    compilation = Compilation(source, *examples, device=device)
    for name, value in settings.items():
        setter = getattr(compilation, f"set_{name}", None) or getattr(compilation, name)
        setter(*value) if isinstance(value, tuple) else setter(value)
    compilation.build()
    return compilation


def result(compilation):
    return Executor(compilation).run([X])[0].tolist()


def test_devices_by_id_name_and_type():
    cpu = nnrt.find_device("cpu")
    assert cpu == nnrt.find_device(cpu.id) == nnrt.find_device(DeviceType.CPU)
    assert nnrt.find_device(0) == nnrt.devices()[0]
    assert cpu.memory_bytes > 2**20
    for missing in "cuda:99", 999, DeviceType.ACCELERATOR:
        with refused("UNAVAILABLE_DEVICE", "only .*cpu"):
            Compilation(unary()).set_device(missing)


def test_descriptors_and_tensors(tmp_path):
    desc, dynamic = TensorDesc(nnrt.DataType.FLOAT32, [2, 3]), TensorDesc("int8", [-1, 3])
    assert (desc.element_count, desc.byte_size, Tensor(desc).size) == (6, 24, 24)
    assert Tensor(dynamic, 1).size == 1
    for early in lambda: dynamic.byte_size, lambda: dynamic.element_count, lambda: Tensor(dynamic):
        with refused("DYNAMIC_SHAPE"):
            early()
    (tmp_path / "shared").write_bytes(bytes(8) + X.tobytes())
    with (tmp_path / "shared").open("r+b") as file:
        for size, offset in (23, 0), (32, 12), (4000, 0):
            with refused("INVALID_PARAMETER"):
                Tensor(desc, size, fd=file.fileno(), offset=offset)
        shared = Tensor(desc, 32, fd=file.fileno(), offset=8)
        assert (shared.fd, shared.size, shared.offset) == (file.fileno(), 32, 8)
        shared.array[0, 0] = 9
        del shared
        assert np.frombuffer(file.read(), np.float32)[2:4].tolist() == [9, -2]


def test_from_tensor_to_tensor(device):
    executor = Executor(built(unary(), device=device))
    x, y = (Tensor(desc, device="cpu") for desc in (*executor.inputs, *executor.outputs))
    x.array[...] = X
    executor.run([x], [y])
    np.testing.assert_array_equal(y.array, np.maximum(X, 0))
    assert (x.desc.name, y.desc.name, executor.output_shape(0)) == ("x", "y", (2, 3))


def test_order_of_calls():
    compilation = Compilation(unary(), device="cpu")
    for early in compilation.export_cache, lambda: Executor(compilation):
        with refused("OPERATION_FORBIDDEN", "not built"):
            early()
    compilation.build()
    for name, *arguments in [
        ("build",),
        ("set_device", "cpu"),
        ("set_priority", "LOW"),
        ("set_performance_mode", "LOW"),
        ("enable_float16",),
        ("add_extension", "fuse", b"false"),
        ("set_cache", ".", 1),
        ("import_cache", b""),
        ("set_context", Context()),
    ]:
        with refused("OPERATION_FORBIDDEN"):
            getattr(compilation, name)(*arguments)
    with refused("OPERATION_FORBIDDEN"):
        Executor(compilation).output_shape(0)


def test_settings_reach_the_engine():
    settings = {
        "performance_mode": "LOW",
        "enable_float16": True,
        "add_extension": ("fuse", b"false"),
    }
    options = built(lambda x: x + 1, X, **settings).engine.options
    assert (options.threads, options.precision, options.fuse) == (1, "float16", False)
    extreme = built(unary(rows=-1), device="emulator", performance_mode="EXTREME")
    assert extreme.engine.target.features >= {"dependent_launch", "wgmma", "tma"}
    assert extreme.engine.options.autotune
    for extension in ("colour", b"1"), ("fuse", b"no"), ("gpu_features", b'["tma"]'):
        with refused("INVALID_PARAMETER"):
            built(unary(), add_extension=extension)


def test_cache_versions(tmp_path):
    first, second = np.maximum(X, 0).tolist(), (-X).tolist()
    with refused("INVALID_PARAMETER", "no model"):
        built(cache=(tmp_path, 2))
    assert not built(unary(), cache=(tmp_path, 2)).from_cache
    for source in unary("NEG"), None:
        restored = Compilation(source, device="cpu", cache=False)
        restored.set_cache(tmp_path, 2)
        restored.build()
        assert (result(restored), restored.engine.stats.kernels_compiled) == (first, 0)
    with refused("INVALID_PARAMETER", "newer"):
        built(unary("NEG"), cache=(tmp_path, 1))
    assert result(built(unary("NEG"), cache=(tmp_path, 3))) == second
    assert result(built(cache=(tmp_path, 3))) == second
    with refused("INVALID_PATH"):
        built(unary(), cache=(tmp_path / "missing", 1))


@pytest.mark.parametrize("name", ["index.json", "engine.jitnn"])
def test_damaged_cache(tmp_path, name):
    built(unary(), cache=(tmp_path, 1))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-5])
    with refused("INVALID_FILE"):
        built(unary(), cache=(tmp_path, 1))


@pytest.mark.parametrize("rows", [2, -1])
def test_cache_buffers_and_precompiled_files(tmp_path, rows):
    compilation, buffer = built(unary("NEG", rows)), bytearray(1 << 20)
    data = buffer[: compilation.export_cache(buffer)]
    (tmp_path / "model").write_bytes(data)
    for restored in built(import_cache=data), built(data), built(tmp_path / "model"):
        assert result(restored) == (-X).tolist()
    with refused("INVALID_PARAMETER", f"{len(data)} bytes"):
        compilation.export_cache(bytearray(10))
    with refused("INVALID_FILE"):
        built(import_cache=data[:-1])


def test_input_ranges_and_real_output_shapes():
    executor = Executor(built(unary(rows=-1), add_extension=("shapes", RANGE)))
    assert executor.input_range(0) == ((1, 3), (4, 3))
    for inputs in [np.zeros((5, 3))], [X.T], [X[0]], [X, X], [X.astype(int)]:
        with refused("INVALID_PARAMETER"):
            executor.run(inputs)
    with refused("OUTPUT_INSUFFICIENT_SIZE", r"24 bytes for the shape \(2, 3\)"):
        executor.run([X], [Tensor(executor.outputs[0], 12, device="cpu")])
    assert executor.output_shape(0) == (2, 3)
    executor.run([X], [y := Tensor(executor.outputs[0], 48, device="cpu")])
    np.testing.assert_array_equal(y.array, np.maximum(X, 0), strict=True)


def test_asynchronous_runs_by_priority_and_with_a_timeout(monkeypatch):
    started, release, events = threading.Event(), threading.Event(), []

    def hold_the_queue(*_):
        started.set()
        release.wait()
        return {"y": X}

    blocking = built(unary())
    monkeypatch.setattr(blocking.engine, "run", hold_the_queue)
    low, high = (Executor(built(unary(), priority=level)) for level in ("LOW", "HIGH"))
    for executor in low, high:
        executor.on_run_done = lambda token, status, outputs: events.append(
            (token, status, outputs is None)
        )
    try:
        Executor(blocking).run_async([X])
        started.wait()
        runs = [low.run_async([X], token="low"), high.run_async([X], token="high")]
        with refused("TIMEOUT"):
            high.run_async([X], timeout_ms=1, token="late").result()
    finally:
        release.set()
    assert [run.result()[0].tolist() for run in runs] == [np.maximum(X, 0).tolist()] * 2
    assert events == [
        ("late", "TIMEOUT", True),
        ("high", "SUCCESS", False),
        ("low", "SUCCESS", False),
    ]


def test_a_device_that_fails_is_reported(monkeypatch):
    def fail(*_):
        raise jitnn.DeviceError("gone")

    compilation, lost = built(unary()), []
    monkeypatch.setattr(compilation.engine, "run", fail)
    executor = Executor(compilation)
    executor.on_device_lost = lost.append
    with refused("FAILED", "gone"):
        executor.run_async([X], token=7).result()
    assert lost == [7]


def test_falling_back_is_reported():
    context = Context(["cpu", DeviceInfo("cuda:99", float16=True)], threads=1)
    with pytest.warns(UserWarning, match="passing over device 'cuda:99'"):
        compilation = built(unary(), context=context)
    assert [device for device, _ in compilation.fallbacks] == ["cuda:99"]
    options = compilation.engine.options
    assert (options.device, options.threads, options.precision) == ("cpu", 1, None)
    with refused("UNAVAILABLE_DEVICE"):
        built(unary(), context=Context(["cuda:99"]))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot be pinned")
def test_workers_keep_to_the_chosen_cores():
    allowed = os.sched_getaffinity(0)
    assert Context(affinity="BIG_CORES").chosen_cores() <= allowed
    with refused("INVALID_PARAMETER", "cores must be among"):
        Context(cores=[max(allowed) + 1])
    context = Context(affinity="BIG_CORES", cores=[max(allowed)], threads=3)
    executor, before = Executor(built(unary(), context=context)), set(os.listdir("/proc/self/task"))
    executor.run([X])
    workers = set(os.listdir("/proc/self/task")) - before
    assert [os.sched_getaffinity(int(worker)) for worker in workers] == [{max(allowed)}] * 2
    assert os.sched_getaffinity(0) == allowed


def execution(dims=(2, 3), **settings):
    return nnapi.Execution(built(doubling(("TENSOR_FLOAT32", dims))), **settings)


def test_binding_to_regions_of_shared_memory(tmp_path):
    (tmp_path / "pool").write_bytes(bytes(4) + X.tobytes() + bytes(24))
    with (tmp_path / "pool").open("r+b") as file:
        pool, run = nnapi.Memory.from_fd(file.fileno(), 48, 4), execution()
        for offset, length in (28, 24), (0, 0), (0, 28):
            with refused("BAD_DATA"):
                run.set_input_from_memory(0, pool, offset, length)
        run.set_input_from_memory(0, pool, 0, 24)
        run.set_output_from_memory(0, pool, 24, 24)
        run.compute()
        assert file.read()[28:] == (2 * X).tobytes()


def test_rules_of_binding():
    run, whole = execution((0, 3), padding=True), nnapi.Memory(32, "cpu")
    for message, mistake in {
        "cannot be omitted": lambda: run.set_input(0, None),
        "some bytes": lambda: run.set_input(0, b""),
        "contiguous": lambda: run.set_input(0, X[::-1]),
        "not int32": lambda: run.set_input(0, X.astype(np.int32)),
        "all of its dimensions": lambda: run.set_input(0, X.tobytes()),
        "would change": lambda: run.set_input(0, X, [3, 2]),
        "needs 36 bytes": lambda: run.set_input(0, X, [3, 3]),
        "index must be": lambda: run.set_input(1, X),
        "input 0 is not bound": run.compute,
    }.items():
        with refused("BAD_DATA", message):
            mistake()
    run.set_input_from_memory(0, whole, dims=[2, 3])
    run.set_output(0, y := np.zeros(8, np.float32))
    whole.data[:24] = X.view(np.uint8).ravel()
    for early in lambda: run.set_input(0, X), lambda: run.output_dims(0):
        with refused("BAD_STATE"):
            early()
    run.compute()
    assert (run.output_dims(0), run.output_fits(0)) == ((2, 3), True)
    np.testing.assert_array_equal(y[:6], 2 * X.ravel())
    for late in run.compute, lambda: run.set_loop_timeout(1):
        with refused("BAD_STATE"):
            late()


def test_a_short_output_reports_the_shape_that_it_needs():
    run = execution(())
    run.set_input(0, X)
    run.set_output(0, bytearray(8))
    with refused("OUTPUT_INSUFFICIENT_SIZE"):
        run.compute()
    assert (run.output_dims(0), run.output_fits(0)) == ((2, 3), False)
