"""The thread pool, the compiler and the device's own checks."""

import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitnn.devices.base import Launch
from jitnn.devices.cpu import CpuDevice
from jitnn.devices.cpu_compiler import LlvmCompiler
from jitnn.devices.cpu_host import host_target
from jitnn.devices.cpu_pool import usable_cores
from jitnn.ir.arena import ALIGNMENT
from jitnn.ir.dtypes import I64
from jitnn.ir.errors import DeviceError, OptionError
from jitnn.ir.index import Var
from jitnn.ir.kernel import MapKernel
from tests.cpu.harness import Compiled, generator_for
from tests.cpu.kernels import Tensor, softmax

SIZE = 5003


def reversing_increment(threads):
    i = Var("i", SIZE)
    value = Tensor(0, SIZE, dtype=I64)(SIZE - 1 - i) + 1
    return Compiled(MapKernel((i,), (Tensor(1, SIZE, dtype=I64).store(value, i),)), threads=threads)


def relay_is_right(compiled, replays=50):
    """Each launch reads what other threads wrote in the one before."""
    data = np.stack([np.arange(SIZE)] * 2)
    records = np.array([[a.ctypes.data, b.ctypes.data] for a, b in (data, data[::-1])], np.uint64)
    stream = compiled.device.stream()
    graph = stream.capture(
        [Launch(compiled.function, n + 1, 1, 0, records[n % 2].ctypes.data) for n in range(40)]
    )
    for _ in range(replays):
        stream.replay(graph)
    return (data[0] == np.arange(SIZE) + 40 * replays).all()


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_launches_run_in_order_and_in_full(threads):
    assert relay_is_right(reversing_increment(threads))


def test_threads_replay_at_once():
    with ThreadPoolExecutor(5) as executor:
        assert all(executor.map(lambda _: relay_is_right(reversing_increment(3)), range(10)))


def test_workers_wake_after_sleeping():
    compiled = reversing_increment(2)
    for _ in range(5):
        assert relay_is_right(compiled, 1)
        time.sleep(0.02)


def test_threads_compile_the_same_code_together_as_in_turn():
    generator = generator_for("host")
    sources = [generator.generate(softmax((5, 30 + n), 1), "k").source for n in range(24)]
    compiler = LlvmCompiler(host_target(1))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(compiler.compile, sources))

    assert together == [LlvmCompiler(host_target(1)).compile(source) for source in sources]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_old_and_new_kernels():
    compiled = reversing_increment(2)
    assert relay_is_right(compiled)
    if (child := os.fork()) == 0:
        right = False
        try:
            signal.alarm(60)
            right = relay_is_right(compiled) and relay_is_right(reversing_increment(2))
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0
    assert relay_is_right(compiled)


def test_a_graph_keeps_its_code_loaded_and_no_longer():
    compiled = reversing_increment(1)
    library = weakref.ref(compiled.function.library)
    graph = compiled.device.stream().capture([Launch(compiled.function, 1, 1, 0, 0)])
    del compiled
    gc.collect()
    assert library() is not None
    del graph
    assert library() is None


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "50000 100000\n"}, 1),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n % 4)
                for n in range(8)
            },
            4,
        ),
    ],
)
def test_default_threads_respect_limits(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_bad_thread_counts_are_refused(threads):
    with pytest.raises(OptionError, match="threads"):
        CpuDevice(threads)


def test_device_errors():
    with pytest.raises(DeviceError, match="lacks warp-drive"):
        CpuDevice(features=frozenset({"warp-drive"}))
    device = CpuDevice(1)
    with pytest.raises(DeviceError, match="out of memory"):
        device.allocate(1 << 62)
    with pytest.raises(DeviceError, match="cannot be loaded"):
        device.load(b"not an object file", "kernel", 0)
    assert device.allocate(3) % ALIGNMENT == 0
