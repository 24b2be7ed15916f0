"""Residual blocks: products that are added share a launch, and chains store results on the way."""

import numpy as np
import pytest

from jitnn import ops
from jitnn.ir.dtypes import BF16, F16, F32, I16
from tests.cuda.checks import assert_close, convolution, run, wide

TMA = ["dependent_launch", "tma"]
CLUSTERS = ["dependent_launch", "clusters"]


@pytest.mark.parametrize(
    ("dtype", "features", "rows", "mark"),
    [
        (F32, [], 45, "Math::Float32"),
        (F16, [], 45, "add_parts"),
        (BF16, ["wgmma"], 12_001, "GroupSums"),
        (F16, CLUSTERS, 45, "results.exchange"),
        (F16, CLUSTERS, 12_001, "persistent"),
    ],
)
def test_added_products_are_one_launch(hopper, randn, dtype, features, rows, mark):
    depths = (72, 8, 136) if rows > 100 else (2568, 8, 904)
    inputs = [randn(rows, depth, dtype=dtype) for depth in depths]
    weights, bias = [randn(depth, 72, dtype=dtype) for depth in depths], randn(72)

    def cell(a, b, c, product=lambda x, w: ops.matmul(x, w, dtype=F32)):
        first, second, third = map(product, (a, b, c), weights)
        return abs((first + bias) + (second + 1) + third)

    actual, (kernel,) = run(
        lambda a, b, c: cell(a, b, c), *inputs, device=hopper, gpu_features=features
    )

    assert mark in kernel.source
    assert_close(actual, cell(*inputs, product=lambda x, w: wide(x) @ wide(w)))


@pytest.mark.parametrize(
    "combine",
    [
        lambda p, q: p - q,
        lambda p, q: 2 * p + q,
        lambda p, q: p + 2 * q,
        lambda p, q: p + q + abs(q),
        lambda p, q: p + p + q,
        lambda p, q: (p + q) * p,
        lambda p, q: p[::-1] + q,
    ],
)
def test_products_that_are_not_just_added_stay_apart(gpu_device, randn, combine):
    a, b, first, second = randn(24, 16), randn(24, 8), randn(16, 12), randn(8, 12)

    actual, kernels = run(lambda a, b: combine(a @ first, b @ second), a, b, device=gpu_device)

    assert len(kernels) == 2
    assert_close(actual, combine(wide(a) @ first, wide(b) @ second))


@pytest.mark.parametrize(
    ("features", "target", "mark"),
    [([], "sm_86", "Sums<"), (TMA, "sm_90a", "tma_load"), (CLUSTERS, "sm_90a", "tma_load<2>")],
)
@pytest.mark.parametrize("wide_channels", [120, 256])
def test_two_bottlenecks_take_two_launches(
    randn, small_device, features, target, mark, wide_channels
):
    x = randn(5, 7, 9, 64, dtype=F16)
    shapes = [(40, 64, 3), (wide_channels, 40, 1), (wide_channels, 64, 1), (64, wide_channels, 1)]
    shapes += [(64, 64, 3), (wide_channels, 64, 1), (24, wide_channels, 1)]
    taps = [(randn(o, i, n, n) / (n * i**0.5)).astype(F16) for o, i, n in shapes]

    def blocks(x, m=ops, conv=lambda x, w, pad: ops.conv(x, w, padding=pad)):
        def layer(x, number):
            return conv(x, taps[number], taps[number].shape[-1] // 2)

        x = m.moveaxis(x, 3, 1)
        x = abs(layer(abs(layer(x, 0)), 1) + layer(x, 2))
        x = abs(layer(abs(layer(abs(layer(x, 3)), 4)), 5) + x)
        return m.moveaxis(layer(x, 6), 1, 3)

    options = {"target": target, "gpu_features": features, "shapes": {"x": ["n", 7, 9, 64]}}
    actual, kernels = run(lambda x: blocks(x), x, device="emulator", **options)

    assert [kernel.ops.count("conv") for kernel in kernels] == [4, 3]
    assert all(mark in kernel.source for kernel in kernels)
    expected = blocks(wide(x), np, lambda x, w, pad: convolution(x, w, 1, pad))
    assert_close(actual, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("features", [[], TMA])
def test_rows_past_the_end_report_no_overflow(hopper, randn, small_device, features):
    x, first, second = abs(randn(301, 24, dtype=F16)), abs(randn(24, 40)), randn(40, 8)

    def model(x):
        return 1 / (x.astype(F32) @ first + 1e-6) @ second

    actual, (_,) = run(model, x, device=hopper, precision="float16", gpu_features=features)

    assert_close(actual, model(wide(x)), F16)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("features", [[], CLUSTERS])
def test_a_residual_stream_travels_in_halves_and_loses_nothing(hopper, randn, precision, features):
    """The products add zeros, so the stream must come out as it went in."""
    x = randn(45, 96) * np.float32(10) ** np.arange(-3, 3).repeat(16).astype(F32)
    x[3, 5] = 0.0
    nothing = np.zeros((96, 96), F32)
    up = [randn(96, 288) for _ in range(2)]

    def layers(x):
        x = x + x @ nothing
        for weight in up:
            x = x + abs(ops.layer_norm(x) @ weight) @ np.zeros((288, 96), F32)
        return x

    actual, kernels = run(layers, x, device=hopper, precision=precision, gpu_features=features)

    stored = [
        {store.buffer.dtype for store in k.loops.stores if store.buffer.size == x.size}
        for k in kernels
    ]
    assert sum(I16 in types for types in stored) == 2
    assert not any(F32 in types for types in stored[:-1])
    np.testing.assert_allclose(actual, x, rtol=2**-23 * (precision == "bfloat16"), atol=2**-25)


@pytest.mark.parametrize("features", [[], TMA])
def test_under_a_memory_limit_a_block_runs_apart_with_the_same_bits(
    hopper, randn, small_device, features
):
    x = randn(4001, 64, dtype=F16)
    up, shortcut, down = (randn(*shape, dtype=F16) / 8 for shape in [(64, 128)] * 2 + [(128, 64)])

    def block(x):
        middle = abs(x @ up + x[::-1] @ shortcut)
        return middle, middle @ down

    options = {"device": hopper, "gpu_features": features}
    whole, (_,) = run(block, x, **options)
    apart, (_, _) = run(block, x, memory_limit=2_000_000, **options)

    assert_close(whole[1], block(wide(x))[1])
    for together, alone in zip(whole, apart, strict=True):
        np.testing.assert_array_equal(together, alone)
