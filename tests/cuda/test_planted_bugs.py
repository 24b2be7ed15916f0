"""The emulator catches mistakes in what passes between generated kernels, planted in their text."""

import dataclasses

import numpy as np
import pytest

from jitnn import ops
from jitnn.codegen.cuda import CudaGenerator
from jitnn.codegen.cuda.boxed import Cluster
from jitnn.codegen.cuda.clustered import ClusteredWriter, Schedule
from jitnn.devices.nvrtc import kernel_headers
from jitnn.ir.dtypes import F16
from jitnn.ir.errors import DeviceError
from tests.cuda.checks import run

X, WEIGHT = np.ones((160, 160), F16), np.ones((160, 128), F16)


def plant(monkeypatch, edit):
    generate = CudaGenerator.generate

    def edited(*arguments):
        program = generate(*arguments)
        return dataclasses.replace(program, source=edit(program.source))

    monkeypatch.setattr(CudaGenerator, "generate", edited)


@pytest.mark.parametrize(
    ("second", "features", "mark"),
    [
        (lambda y: y @ WEIGHT, [], "A matrix product"),
        (lambda y: y @ WEIGHT, ["tma"], "A persistent matrix product"),
        (lambda y: ops.attention(y, y, y), [], "Flash attention"),
        (lambda y: ops.softmax(y, -1), [], "Row reductions"),
    ],
)
def test_a_missing_wait_for_the_earlier_grid(monkeypatch, small_device, second, features, mark):
    plant(monkeypatch, lambda x: x.replace("wait_for_earlier_grid();", "") if mark in x else x)
    options = {"device": "emulator", "gpu_features": ["dependent_launch", *features]}

    with pytest.raises(DeviceError, match=r"reads .* before griddepcontrol\.wait"):
        run(lambda x: second(x @ x.mT), X, **options)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ring.drain();", "which has ended"),
        ("cluster_sync_mbarriers();", "before it is initialised|race"),
        ("mbarrier_wait_for_cluster(inbox.barrier, inbox.lap);", "without waiting|which has ended"),
    ],
)
def test_a_missing_wait_within_a_cluster(monkeypatch, line, complaint):
    headers = {name: text.decode() for name, text in kernel_headers().items()}
    whole = headers["warpgroups.cuh"].replace('#include "tiles.cuh"', headers["tiles.cuh"])

    def generate(kernel, name, target):
        schedule = Schedule(64, 32, Cluster(across=2, parts=4), 2)
        program = ClusteredWriter(kernel, target, schedule).write(name)
        source = program.source.replace('#include "warpgroups.cuh"', whole)
        assert line in source
        source = source.replace(line, "").replace("#pragma once", "")
        return dataclasses.replace(program, source=source)

    monkeypatch.setattr("jitnn.codegen.cuda.generate_matmul", generate)
    weight = np.ones((1024, 64), F16)

    with pytest.raises(DeviceError, match=complaint):
        run(lambda x: x @ weight, np.ones((64, 1024), F16), device="emulator")


def test_a_split_k_counter_that_is_not_reset(monkeypatch):
    headers = {name: text.decode() for name, text in kernel_headers().items()}
    tiles = headers["tiles.cuh"].replace('#include "rows.cuh"', headers["rows.cuh"])
    broken = tiles.replace("*counter = 0;", ";").replace("#pragma once", "")
    plant(monkeypatch, lambda source: source.replace('#include "tiles.cuh"', broken))
    weight = np.ones((8200, 16), F16)

    with pytest.raises(DeviceError, match="counter is not back at zero"):
        run(lambda x: x @ weight, np.ones((9, 8200), F16), device="emulator")
