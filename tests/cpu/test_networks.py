"""Schedules that are best reached from whole graphs, on each processor's kernels."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import jitnn
from jitnn import ops
from jitnn.codegen.cpu.narrow_groups import NarrowGroups
from jitnn.devices import cpu
from jitnn.devices.cpu_host import host_target
from jitnn.ops.builder import op
from jitnn.ops.rearranging import tile
from jitnn.ops.sequences import running
from tests.cpu.harness import assert_close, randn


@pytest.mark.parametrize(
    ("groups", "size", "stride"), [(13, 4, 1), (2, 3, 2), (5, 8, 2), (7, 6, 1)]
)
@np.errstate(invalid="ignore")
def test_narrow_groups(compile_for, monkeypatch, groups, size, stride):
    emitted, emit = [], NarrowGroups.emit
    monkeypatch.setattr(NarrowGroups, "emit", lambda self: emitted.append(self) or emit(self))
    w, bias = randn(groups * size, size, 3, 3), randn(groups * size)

    def convolved(x):
        y = ops.conv(x.transpose(0, 3, 1, 2), w, bias, strides=stride, padding=1, groups=groups)
        return y.transpose(0, 2, 3, 1)

    shapes = {"x": ["images", "height", "width", groups * size]}
    engine = compile_for(convolved, randn(2, 5, 6, groups * size), shapes=shapes)
    for shape in [(2, 5, 6), (3, 11, 9)]:
        x = randn(*shape, groups * size)
        x[0, 2, 2, size] = np.nan
        operands = [torch.from_numpy(a).double() for a in (x.transpose(0, 3, 1, 2), w, bias)]
        expected = torch.conv2d(*operands, stride, 1, 1, groups).permute(0, 2, 3, 1)
        assert_close(engine(x), expected.numpy())
    assert emitted


@pytest.mark.parametrize("widths", [(20, 36, 35, 3), (7, 2, 130, 70), (1100, 9, 1)])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-6), ("bfloat16", 2e-2)])
def test_small_layers_are_one_kernel(compile_for, widths, precision, tolerance):
    weights = [randn(a, b) for a, b in itertools.pairwise(widths)]

    def layers(x, relu=ops.relu):
        for w in weights[:-1]:
            x = relu(x @ w + w[0])
        return x @ weights[-1]

    shapes = {"x": ["rows", widths[0]]}
    engine = compile_for(layers, randn(9, widths[0]), shapes=shapes, precision=precision)
    for rows in (2, 9, 1003):
        x = randn(rows, widths[0])
        assert_close(engine(x), layers(x.astype(np.float64), lambda y: y.clip(0)), tolerance)
        assert f"k_chain_of_{len(weights)}" in [k.name for k in engine.plan({"x": x}).kernels]


@pytest.mark.parametrize("widths", [(9, 4, 3), (4, 2, 37), (33, 70, 5)])
@pytest.mark.parametrize("largest", [64, 127])
def test_small_int8_layers_never_saturate(compile_for, widths, largest):
    """Four rows of a narrow matrix lie as far apart as the groups of a small one do."""
    x = (randn(50, widths[0]) * 99).clip(-128, 127).astype(np.int8)
    a, b = (np.sign(randn(*s) + 1).astype(np.int8) * largest for s in itertools.pairwise(widths))

    def layers(x):
        hidden = (ops.matmul(x, a, dtype=np.int32) >> 7).astype(np.int8)
        return ops.matmul(hidden, b, dtype=np.int32)

    engine, hidden = compile_for(layers, x), (x.astype(np.int32) @ a >> 7).astype(np.int8)
    np.testing.assert_array_equal(engine(x), hidden.astype(np.int32) @ b)
    assert [kernel.name for kernel in engine.plan({"x": x}).kernels] == ["k_chain_of_2"]


@pytest.mark.parametrize(
    ("shape", "channels_last"), [((2, 5, 23, 37), False), ((1, 70, 125, 123), True)]
)
def test_depthwise_strips(compile_for, shape, channels_last):
    """The second is large enough to be prefetched."""
    x, w = randn(*shape), randn(shape[1], 1, 5, 3)
    order, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if channels_last else [(0, 1, 2, 3)] * 2

    def convolved(x):
        return ops.conv(x.transpose(*back), w, padding=(2, 1), groups=len(w)).transpose(*order)

    stored = np.ascontiguousarray(x.transpose(order))
    operands = [torch.from_numpy(a).double() for a in (x, w)]
    expected = torch.conv2d(*operands, None, 1, (2, 1), 1, len(w)).permute(order)
    assert_close(compile_for(convolved, stored)(stored), expected.numpy())


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_products_of_wide_types(compile_for, dtype):
    a, b = ((randn(*shape) * 1e5).astype(np.int64) for shape in [(23, 201), (201, 19)])
    operands = a.astype(dtype), b.astype(dtype)
    np.testing.assert_array_equal(compile_for(ops.matmul, *operands)(*operands), a @ b)


def test_a_short_row_is_tiled(compile_for):
    x = randn(5, 7)
    engine = compile_for(lambda x: tile(x, (3, 11)), x)
    np.testing.assert_array_equal(engine(x), np.tile(x, (3, 11)))


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize(("shape", "axis"), [((7, 777), 1), ((21, 70), 0)])
def test_reversed_scans_need_no_copy(tmp_path, device, shape, axis):
    x = np.where(randn(*shape) < 0, -1, 1).astype(np.int32)

    @op
    def totals(x):
        return running("add", x, axis, 1, 1), running("mul", x, axis, 0, 1)

    engine = jitnn.compile(totals, x, device=device)
    engine.save(tmp_path / "engine")
    back = np.flip(x, axis)
    expected = np.flip([back.cumsum(axis) - back, back.cumprod(axis)], axis + 1)
    for each in (engine, jitnn.load(tmp_path / "engine", device=device)):
        np.testing.assert_array_equal(each(x), expected)
        assert len(each.plan({"x": x}).kernels) == 2


def test_kernels_from_another_processor_or_other_weights_are_not_run(tmp_path, monkeypatch):
    x, options = np.full((7, 40), 127, np.int8), {"device": "cpu", "cache": tmp_path}

    def product(w, x):
        return ops.matmul(x, w, dtype=np.int32)

    for value in (64, 127):
        w = np.full((40, 24), value, np.int8)
        engine = jitnn.compile(partial(product, w), x, **options)
        np.testing.assert_array_equal(engine(x), x.astype(np.int32) @ w)
    engine.save(tmp_path / "engine")
    assert jitnn.load(tmp_path / "engine", trusted=True, **options).stats.kernels_compiled == 0

    monkeypatch.setattr(cpu, "host_target", lambda threads, **_: host_target(threads, frozenset()))
    elsewhere = jitnn.load(tmp_path / "engine", trusted=True, **options)

    assert elsewhere.stats.kernels_compiled == 1
    np.testing.assert_array_equal(elsewhere(x), engine(x))
