"""Fixed buffers, and arrays that live on the device."""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import pytest

import jitnn
from jitnn.devices.base import Loan
from jitnn.devices.emulator import EmulatorDevice
from jitnn.engine import engine as engine_module
from jitnn.ir.target import gpu_target
from tests.runtime.models import encoder, expected, ids
from tests.tolerances import assert_close


def test_a_binding_reads_and_writes_its_buffers(device):
    engine, given, out = encoder(device), ids(6), np.empty((6, 64), np.float32)
    call = engine.bind({"ids": given}, [out])
    for seed in range(3):
        given[:] = ids(6, seed)
        call()
        engine(ids(40))
        call.wait()
        assert_close(out, expected(given))
    given[0] = 77
    call()
    with pytest.raises(jitnn.InputError, match="index 77"):
        call.wait()
    given[0] = 1
    call()
    call.wait()
    assert_close(out, expected(given))
    engine.close()
    with pytest.raises(jitnn.JitnnError, match="closed"):
        call()


def test_a_buffer_that_would_need_a_copy_is_refused():
    engine, out = encoder("cpu"), np.empty((6, 64), np.float32)
    for given in (ids(12)[::2], ids(6).astype(np.int32), ids(6).tolist()):
        with pytest.raises(jitnn.InputError, match="bound input 'ids' must be contiguous"):
            engine.bind({"ids": given}, out)
    with pytest.raises(jitnn.InputError, match="must not overlap"):
        engine.bind(out.view(np.int64)[0, :6], out)


class EmulatedArray:
    """Stands for a CuPy array. The emulator's device memory is host memory underneath."""

    def __init__(self, device, shape, dtype):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        size = self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        self.data = SimpleNamespace(ptr=device.allocate(size))
        self.peek = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(self.data.ptr))

    def __dlpack_device__(self):
        return 2, 0


class ExchangingEmulator(EmulatorDevice):
    exchanges_arrays = True

    def borrow(self, arrays, stream):
        return [Loan(x, x.data.ptr, x.nbytes) for x in arrays]

    def exchange(self, inputs, outputs, stream):
        return self.borrow([*inputs, *(EmulatedArray(self, *kind) for kind in outputs)], stream)


def test_device_arrays_never_cross_to_the_host(monkeypatch):
    devices = []

    def open_device(name, arch, threads, cache):
        devices.append(ExchangingEmulator(gpu_target("sm_90a"), cache.cached))
        return devices[0]

    monkeypatch.setattr(engine_module, "open_device", open_device)
    engine = encoder("emulator")
    given = EmulatedArray(devices[0], [30], np.int64)
    given.peek[:] = ids(30)
    out = engine(given)
    assert_close(out.peek, expected(ids(30)))
    call = engine.bind([given], [out])
    call()
    call.wait()
    uploaded = engine.stats.bytes_to_device
    given.peek[:] = ids(30, 1)
    call()
    call.wait()
    assert_close(out.peek, expected(ids(30, 1)))
    assert engine.stats.bytes_to_device == uploaded and engine.stats.bytes_to_host == 0
    given.data.ptr = out.data.ptr + 256
    with pytest.raises(jitnn.InputError, match="must not overlap"):
        engine.bind([given], [out])


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_gpu_arrays_come_back_in_their_own_library(library):
    module = pytest.importorskip(library)
    if not module.cuda.is_available():
        pytest.skip(f"needs {library}'s CUDA build")
    options = {"device": "cuda"} if library == "torch" else {}
    engine, given = encoder("cuda"), module.asarray(ids(30), **options)
    out = engine(given)
    assert type(out) is type(given) and out.device == given.device
    assert_close(np.array(out.tolist(), np.float32), expected(ids(30)))
    stream = module.cuda.Stream()
    call = engine.bind([given], [out], stream=stream)
    given[:] = module.asarray(ids(30, 1), **options)
    (module.cuda.synchronize if library == "torch" else module.cuda.Device().synchronize)()
    call()
    call.wait()
    assert_close(np.array(out.tolist(), np.float32), expected(ids(30, 1)))


def test_a_binding_outlives_its_engine():
    """The folded weight is large enough for its memory to be unmapped, once nothing holds it."""
    x, y = np.ones((2, 10 << 20), np.float32)
    weights = np.arange(x.size, dtype=np.float32)
    engine = jitnn.compile(lambda x: x - jitnn.ops.negative(weights), x, device="cpu")
    call = engine.bind([x], [y])
    del engine
    gc.collect()
    call()
    np.testing.assert_array_equal(y, weights + 1)
