"""Small products on Hopper, whose blocks share loads and the depth within a cluster."""

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.codegen.cuda import clustered
from jitnn.codegen.cuda.boxed import Cluster
from jitnn.codegen.cuda.clustered import ClusteredWriter, Schedule
from jitnn.devices.emulator import EmulatorDevice
from jitnn.ir.dtypes import BF16, F16, I32
from tests.cuda.checks import assert_close, convolution, run, run_one, wide

FEATURES = ["dependent_launch", "clusters"]
SCHEDULES = [
    Schedule(128, 48, Cluster(), 3),
    Schedule(64, 16, Cluster(across=8), 4),
    Schedule(128, 96, Cluster(across=2, parts=4), 2),
    Schedule(64, 32, Cluster(down=4, parts=2), 8),
    Schedule(64, 128, Cluster(parts=8), 3),
]


@pytest.fixture
def force(monkeypatch):
    def forcing(schedule):
        def generate(kernel, name, target):
            return ClusteredWriter(kernel, target, schedule).write(name)

        monkeypatch.setattr("jitnn.codegen.cuda.generate_matmul", generate)

    return forcing


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda x: x.label)
def test_two_layers_with_a_residual(hopper, randn, force, schedule):
    force(schedule)
    x, bias = randn(139, 600, dtype=F16), randn(600, dtype=F16)
    up, down = randn(600, 296, dtype=F16) / 16, randn(296, 600, dtype=F16) / 16

    def layers(x, relu=ops.relu):
        return relu(x @ up) @ down + bias + x

    actual, kernels = run(lambda x: layers(x), x, device=hopper, gpu_features=FEATURES)

    assert ["stages of TMA" in kernel.source for kernel in kernels] == [True, True]
    assert_close(actual, layers(wide(x), lambda x: np.maximum(x, 0)))


@pytest.mark.parametrize("schedule", SCHEDULES[1:], ids=lambda x: x.label)
def test_a_cluster_takes_several_tiles(hopper, randn, force, monkeypatch, schedule):
    force(schedule)
    monkeypatch.setattr(clustered, "_most_blocks", lambda cluster, _: cluster.size)
    x, weight = randn(300, 1096, dtype=F16), randn(1096, 136, dtype=F16) / 32

    actual, _ = run(lambda x: x @ weight, x, device=hopper, gpu_features=FEATURES)

    assert_close(actual, wide(x) @ wide(weight))


@pytest.mark.parametrize("schedule", SCHEDULES[2:4], ids=lambda x: x.label)
def test_batches_stored_along_their_rows(hopper, randn, force, schedule):
    force(schedule)
    a, b = randn(2, 72, 264, dtype=BF16), randn(2, 37, 264, dtype=BF16)

    actual, _ = run_one(lambda a, b: (a @ b.mT).mT, a, b, device=hopper, gpu_features=FEATURES)

    assert_close(actual, wide(b) @ wide(a).mT)


@pytest.mark.parametrize("cluster", [Cluster(across=8), Cluster(down=2, parts=4)], ids=str)
def test_operands_that_run_along_their_rows(hopper, randn, force, cluster):
    force(Schedule(64, 64, cluster, 3))
    a, b = randn(2, 300, 72, dtype=F16), randn(2, 300, 136, dtype=F16)

    actual, _ = run_one(lambda a, b: a.mT @ b, a, b, device=hopper, gpu_features=FEATURES)

    assert_close(actual, wide(a).mT @ wide(b))


@pytest.mark.parametrize("schedule", SCHEDULES[1:4], ids=lambda x: x.label)
def test_convolutions(hopper, randn, force, schedule):
    force(schedule)
    x, taps = randn(1, 13, 11, 64, dtype=F16), randn(45, 64, 3, 3, dtype=F16)

    def layer(x):
        return ops.moveaxis(ops.conv(ops.moveaxis(x, 3, 1), taps, padding=1), 1, 3)

    actual, source = run_one(layer, x, device=hopper, gpu_features=FEATURES)

    assert "tma_load_windows" in source
    assert_close(np.moveaxis(actual, 3, 1), convolution(np.moveaxis(x, 3, 1), taps, 1, 1))


@pytest.mark.parametrize("schedule", [SCHEDULES[0], SCHEDULES[2]], ids=lambda x: x.label)
def test_a_cluster_takes_several_tiles_if_it_must(hopper, force, monkeypatch, schedule):
    force(schedule)
    monkeypatch.setattr(clustered, "_most_blocks", lambda cluster, target: cluster.size)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in [(200, 1200), (1200, 200)])

    actual, _ = run_one(
        lambda a: ops.matmul(a, b, dtype=I32), a, device=hopper, gpu_features=FEATURES
    )

    np.testing.assert_array_equal(actual, a.astype(I32) @ b.astype(I32))


def test_the_chosen_schedule_serves_its_range_and_repeats_exactly(hopper, randn):
    weight, shapes = randn(2056, 136, dtype=F16), {"x": ["rows", 2056]}
    example = randn(20, 2056, dtype=F16)
    engine = jitnn.compile(
        lambda x: x @ weight, example, device=hopper, shapes=shapes, gpu_features=FEATURES
    )

    for rows in (5, 256, 77):
        x = randn(rows, 2056, dtype=F16)
        assert "results.exchange" in engine.plan({"x": x}).kernels[0].source
        assert_close(first := engine(x), wide(x) @ wide(weight))
        np.testing.assert_array_equal(engine(x), first)


def test_a_shape_that_comes_again_encodes_no_tensor_maps(randn, monkeypatch):
    encode, encoded = EmulatorDevice.encode_tensor_map, []
    monkeypatch.setattr(
        EmulatorDevice, "encode_tensor_map", lambda *args: encoded.append(args) or encode(*args)
    )
    weight, shapes = randn(2056, 136, dtype=F16), {"x": ["rows", 2056]}
    inputs = [randn(rows, 2056, dtype=F16) for rows in (77, 20, 77, 20)]
    engine = jitnn.compile(lambda x: x @ weight, inputs[0], device="emulator", shapes=shapes)

    for x in inputs:
        assert_close(engine(x), wide(x) @ wide(weight))

    assert len(encoded) == 2 * 2


def test_clusters_stay_behind_their_feature(hopper, randn):
    x, weight = randn(77, 1032, dtype=F16), randn(1032, 1536, dtype=F16)

    actual, source = run_one(lambda x: x @ weight, x, device=hopper, gpu_features=["tma"])

    assert "stages of TMA" in source and "cluster" not in source
    assert_close(actual, wide(x) @ wide(weight))
