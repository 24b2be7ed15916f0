import _thread
import asyncio
import os
import queue
import signal
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from unittest.mock import Mock

import numpy as np
import pytest

import jitnn
from jitnn.runtime.contexts import HostContext
from jitnn.runtime.dispatch import Dispatcher
from jitnn.runtime.library import KernelLibrary
from jitnn.runtime.stats import Stats
from jitnn.support.cache import DiskCache
from tests.runtime.models import encoder, expected, ids
from tests.tolerances import assert_close


def test_threads_get_the_single_threaded_results(device):
    lengths = [1, 3, 9, 40, 17, 300, 2]
    alone = encoder(device)
    wanted = {rows: alone(ids(rows)) for rows in lengths}
    engine = encoder(device, cache=False)
    calls = np.random.default_rng(0).choice(lengths, 40 if device == "emulator" else 2000).tolist()
    with ThreadPoolExecutor(8) as pool:
        for rows, result in zip(calls, pool.map(lambda n: engine(ids(n)), calls), strict=True):
            np.testing.assert_array_equal(result, wanted[rows])


def test_map_keeps_order_and_copes_with_a_reused_buffer(device):
    def feeds():
        buffer = ids(6)
        for seed in range(9):
            buffer[:] = ids(6, seed)
            yield {"ids": buffer}
        yield {"wrong": buffer}

    results = encoder(device).map(feeds())
    for seed in range(9):
        assert_close(next(results)["output"], expected(ids(6, seed)))
    with pytest.raises(jitnn.InputError, match="no input 'wrong'"):
        next(results)


def test_submit_works_with_asyncio_and_carries_errors(device):
    engine = encoder(device)

    async def call(rows):
        return await asyncio.wrap_future(engine.submit({"ids": rows}))

    assert_close(asyncio.run(call(ids(7)))["output"], expected(ids(7)))
    with pytest.raises(jitnn.InputError, match="index 99"):
        asyncio.run(call([99]))


def test_priority_timeout_and_cancellation():
    dispatcher, started, release, ran = Dispatcher(1), threading.Event(), threading.Event(), []
    dispatcher.submit(lambda: started.set() or release.wait(), 0, None)
    started.wait()
    futures = {
        name: dispatcher.submit(lambda name=name: ran.append(name), priority, timeout)
        for name, priority, timeout in [
            ("low", -1, None),
            ("plain", 0, None),
            ("late", 9, 0.01),
            ("cancelled", 9, None),
            ("high", 5, None),
        ]
    }
    assert futures["cancelled"].cancel()
    with pytest.raises(TimeoutError, match=r"timeout of 0\.01 s"):
        futures["late"].result()
    release.set()
    futures["low"].result()
    assert ran == ["high", "plain", "low"]
    assert not wait(futures.values(), 60).not_done
    with pytest.raises(CancelledError):
        futures["cancelled"].result()


def test_an_interrupt_while_tracing_leaves_the_engine_usable():
    interrupts = queue.SimpleQueue()

    def model(x):
        if not interrupts.empty():
            raise interrupts.get()
        return x + 1

    engine = jitnn.compile(model, [1.0], device="cpu")
    interrupts.put(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        engine([1.0, 2.0])
    assert engine([1.0, 2.0]).tolist() == [2, 3]


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield _thread.interrupt_main
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_or_a_timeout_stops_a_long_run_between_kernels(ctrl_c):
    """The whole run would take minutes."""
    weights = np.eye(1024, dtype=np.float32)

    def model(x):
        for _ in range(300):
            x = x @ weights
        return x

    small, large = np.ones((1, 1024), np.float32), np.ones((32768, 1024), np.float32)
    engine = jitnn.compile(model, small, device="cpu", threads=1, shapes={"x": ["n", 1024]})
    engine.plan({"x": large})
    threading.Timer(0.2, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        engine(large)
    with pytest.raises(TimeoutError):
        engine.submit({"x": large}, timeout=0.2).result()
    np.testing.assert_array_equal(engine.submit({"x": small}).result(60)["output"], small)


def test_a_signal_handler_may_close_the_engine_in_the_midst_of_a_call(monkeypatch):
    engine, enqueue = encoder("cpu"), HostContext.enqueue

    def interrupted(lane):
        engine.close()
        assert engine.pools()["device"].held
        enqueue(lane)

    monkeypatch.setattr(HostContext, "enqueue", interrupted)
    assert_close(engine(ids(5)), expected(ids(5)))
    with pytest.raises(jitnn.JitnnError, match="closed"):
        engine(ids(5))


def test_closing_waits_for_a_bound_call(monkeypatch):
    engine, enqueue, out = encoder("cpu"), HostContext.enqueue, np.empty((5, 64), np.float32)
    call, closing = engine.bind([ids(5)], [out]), threading.Thread(target=engine.close)

    def overtaken(lane):
        closing.start()
        closing.join(0.2)
        assert closing.is_alive()
        enqueue(lane)

    monkeypatch.setattr(HostContext, "enqueue", overtaken)
    call()
    closing.join()
    assert_close(out, expected(ids(5)))


def test_kernels_that_were_started_ahead_are_dropped_if_generating_fails():
    compiler, release = Mock(identity=""), threading.Event()
    compiler.compile.side_effect = lambda source: release.wait()
    library, usual = KernelLibrary(compiler, DiskCache(None), Stats()), sys.getswitchinterval()
    before = set(threading.enumerate())

    with pytest.raises(KeyboardInterrupt), library.compiling_ahead() as start:
        for number in range(os.cpu_count() + 5):
            start(Mock(source=str(number)))
        raise KeyboardInterrupt
    release.set()
    for thread in set(threading.enumerate()) - before:
        thread.join()

    assert compiler.compile.call_count <= os.cpu_count()
    assert sys.getswitchinterval() == usual
