"""Runs hand-written kernels on NumPy arrays, through nothing but the device interface."""

import ctypes
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from jitnn.devices.base import Launch


def host_array(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


@cache
def load(device, source, name="kernel", shared_bytes=0):
    return device.load(_compile(device, source), name, shared_bytes)


@cache
def _compile(device, source):
    return device.compiler.compile(source)


class Workspace:
    """A stream, and memory that is freed at the end."""

    def __init__(self, device, cleanup):
        self.device, self.stream, self._cleanup = device, device.stream(), cleanup

    def allocate(self, size):
        address = self.device.allocate(size)
        self._cleanup.callback(self.device.free, address)
        return address

    def allocate_host(self, size):
        address = self.device.allocate_host(size)
        self._cleanup.callback(self.device.free_host, address)
        return address

    def put(self, array, address=None):
        address = address or self.allocate(array.nbytes)
        host = self.allocate_host(array.nbytes)
        host_array(host, array.nbytes)[:] = np.frombuffer(array.tobytes(), np.uint8)
        self.stream.upload(address, host, array.nbytes)
        return address

    def record(self, *words):
        return self.put(np.array(words, np.uint64))

    def get(self, address, like, stream=None):
        stream = stream or self.stream
        host = self.allocate_host(like.nbytes)
        stream.download(host, address, like.nbytes)
        stream.synchronize()
        return host_array(host, like.nbytes).view(like.dtype).reshape(like.shape).copy()


@contextmanager
def workspace(device):
    with ExitStack() as cleanup:
        space = Workspace(device, cleanup)
        yield space
        space.stream.synchronize()


def run(device, source, *arguments, name="kernel", blocks=1, threads=32, shared_bytes=0):
    """Launch once on arrays and integers, and return the last array as the kernel left it."""
    function = load(device, source, name, shared_bytes)
    with workspace(device) as space:
        words = [space.put(each) if isinstance(each, np.ndarray) else each for each in arguments]
        space.stream.launch(Launch(function, blocks, threads, shared_bytes, space.record(*words)))
        last = max(i for i, each in enumerate(arguments) if isinstance(each, np.ndarray))
        return space.get(words[last], arguments[last])
