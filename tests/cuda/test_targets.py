"""The same kernels under other conditions: sm_75, Hopper's features, any grid, 64-bit indices."""

import dataclasses

import numpy as np
import pytest

from jitnn import ops
from jitnn.codegen.cuda import CudaGenerator, matmul, tiling
from jitnn.ir.dtypes import BF16, F16, F32
from jitnn.ir.kernel import Kernel
from tests.cuda.checks import assert_close, attention, causal_bias, convolution, run, run_one, wide

HOPPER = ["dependent_launch", "wgmma", "tma"]


def check_every_kind_of_kernel(randn, dtype=F16, **options):
    x, keys = randn(45, 64, dtype=dtype), randn(2, 400, 32, dtype=dtype)
    long, weight = randn(9, 4500, dtype=dtype), randn(4500, 64, dtype=dtype)
    image, taps = randn(1, 9, 9, 16, dtype=dtype), randn(24, 16, 3, 3, dtype=dtype)

    def model(x, keys, long, image):
        queries = ops.reshape(x[:44], (2, 44, 32))
        return (
            (long + long) @ weight,
            long[:1] @ weight,
            ops.conv(ops.moveaxis(image, 3, 1), taps, padding=1),
            ops.attention(queries, keys, keys),
            ops.attention(queries[:, :1], keys, keys),
            ops.sum(ops.abs(long)) / 100,
            ops.cumsum(x, 1),
            ops.relu(keys.mT),
        )

    results, kernels = run(model, x, keys, long, image, **options)

    queries = x[:44].reshape(2, 44, 32)
    expected = (
        2 * wide(long) @ wide(weight),
        wide(long[:1]) @ wide(weight),
        convolution(np.moveaxis(image, 3, 1), taps, 1, 1),
        attention(queries, keys, keys),
        attention(queries[:, :1], keys, keys),
        np.abs(wide(long)).sum() / 100,
        wide(x).cumsum(1),
        np.maximum(wide(keys.mT), 0),
    )
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)
    return kernels


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_sm_75(randn, dtype):
    check_every_kind_of_kernel(randn, dtype, device="emulator", target="sm_75")


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_the_largest_heads_fit_sm_75(randn, dtype):
    q, k, v = (randn(length, 256, dtype=dtype) for length in (20, 40, 40))

    actual, _ = run_one(ops.attention, q, k, v, device="emulator", target="sm_75")

    assert_close(actual, attention(q, k, v))


@pytest.mark.parametrize("blocks", [1, 3, 1000])
def test_any_number_of_blocks_is_right(gpu_device, randn, monkeypatch, blocks):
    generate = CudaGenerator.generate

    def regridded(*arguments):
        return dataclasses.replace(generate(*arguments), blocks=blocks)

    monkeypatch.setattr(CudaGenerator, "generate", regridded)

    check_every_kind_of_kernel(randn, device=gpu_device)


def test_64_bit_indices(gpu_device, randn, monkeypatch):
    monkeypatch.setattr(Kernel, "counts_fit_int32", lambda _: False)

    kernels = check_every_kind_of_kernel(randn, device=gpu_device)

    assert all("using Index = i64" in kernel.source for kernel in kernels)


def test_hopper_features_can_be_turned_off(randn, small_device):
    kernels = check_every_kind_of_kernel(randn, device="emulator", gpu_features=())

    for kernel in kernels:
        assert not kernel.program.dependent and "warpgroups.cuh" not in kernel.source


def test_hopper_features_are_on_by_default(randn, small_device):
    kernels = check_every_kind_of_kernel(randn, device="emulator", gpu_features=None)

    assert all(kernel.program.dependent for kernel in kernels)
    assert any("warpgroups.cuh" in kernel.source for kernel in kernels)


def test_dependent_launches_wait_before_they_touch_activations(hopper, randn):
    kernels = check_every_kind_of_kernel(randn, device=hopper, gpu_features=["dependent_launch"])

    assert all(kernel.program.dependent for kernel in kernels)


@pytest.mark.parametrize(("rows", "prefetch"), [(1, "(in1.address + "), (40, "fetch_right(stage")])
def test_dependent_launches_send_for_weights_first(hopper, randn, rows, prefetch):
    x, first, second = randn(rows, 512), randn(512, 512), randn(512, 40)

    actual, kernels = run(
        lambda x: ops.relu(x @ first) @ second, x, device=hopper, gpu_features=HOPPER
    )

    assert prefetch in kernels[1].program.source.partition("wait_for_earlier_grid")[0]
    assert_close(actual, np.maximum(wide(x) @ first, 0) @ second)


@pytest.mark.parametrize("shape", tiling.GROUP_SHAPES, ids=lambda x: f"{x.rows}x{x.columns}")
def test_every_wgmma_tiling(hopper, randn, monkeypatch, shape):
    def forced(problem, target):
        matches = (x for x in tiling.candidates(problem, target) if x.family.name == "wgmma")
        return next(x for x in matches if x[:2] == shape[:2])

    monkeypatch.setattr(matmul, "ranked_tilings", lambda *args: [forced(*args)])
    a, b = randn(296, 136, dtype=BF16), randn(296, 152, dtype=BF16)

    if shape.columns % 64 == 32 < shape.columns:  # Its lines would not be swizzled.
        product, inputs = (lambda a: a.mT @ b), (a,)
    else:
        product, inputs = (lambda a, b: a.mT @ b), (a, b)
    actual, source = run_one(product, *inputs, device=hopper, gpu_features=["wgmma"])

    assert "GroupSums" in source
    assert_close(actual, wide(a).T @ wide(b))


def test_wgmma_convolution(hopper, randn, small_device):
    x, taps = randn(2, 19, 19, 40, dtype=F16), randn(120, 40, 3, 3, dtype=F16)

    def layer(x):
        return ops.moveaxis(ops.conv(ops.moveaxis(x, 3, 1), taps, padding=1), 1, 3)

    actual, source = run_one(layer, x, device=hopper, gpu_features=HOPPER)

    assert "GroupSums" in source
    assert_close(np.moveaxis(actual, 3, 1), convolution(np.moveaxis(x, 3, 1), taps, 1, 1))


@pytest.mark.parametrize(
    ("rows", "size", "dtype"), [(300, 64, F16), (70, 128, BF16), (150, 24, F16)]
)
def test_wgmma_attention(hopper, randn, small_device, rows, size, dtype):
    q, k, v = (randn(2, length, size, dtype=dtype) for length in (rows, 210, 210))

    def causal(q, k, v):
        return ops.attention(q, k, v, causal=True)

    options = {"gpu_features": ["wgmma"], "shapes": {"q": [2, "rows", size]}}
    actual, source = run_one(causal, q, k, v, device=hopper, **options)

    assert "GroupSums" in source
    assert_close(actual, attention(q, k, v, causal_bias(rows, 210)))


@pytest.mark.parametrize(
    ("rows", "features", "mark"),
    [
        (2, [], "Row reductions"),
        (45, [], "Sums<Math::F16"),
        (300, ["wgmma"], "GroupSums"),
        (300, HOPPER, "tma_load"),
        (500, ["clusters"], "tma_load<2>"),
    ],
)
def test_norms_folded_into_products(hopper, randn, small_device, rows, features, mark):
    x, scale, shift = randn(rows, 160), randn(160), randn(160)
    first, up, down = randn(160, 160) / 12, randn(160, 256) / 12, randn(256, 160) / 16

    def layers(x, norm=ops.layer_norm, relu=ops.relu):
        y = norm(x + x @ first, scale, shift)
        return norm(y + relu(y @ up) @ down, scale, shift) @ up

    actual, kernels = run(
        lambda x: layers(x), x, device=hopper, precision="float16", gpu_features=features
    )

    def norm(x, scale, shift):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(
            x.var(1, keepdims=True) + 1e-5
        ) * scale + shift

    folded = [kernel for kernel in kernels if {"matmul", "layer_norm"} <= set(kernel.ops)]
    assert len(folded) == len(kernels) and all(mark in kernel.source for kernel in folded[1:])
    assert_close(actual, layers(wide(x), norm, lambda x: np.maximum(x, 0)), F16)
