import numpy as np
import pytest
import torch

from jitnn import ops
from jitnn.ir.dtypes import value_range
from tests import support
from tests.support import run
from tests.tolerances import assert_close

RNG = np.random.default_rng(5)


def integers(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def dequantized(x, scale, zero):
    return (x.astype(np.float32) - np.asarray(zero, np.float32)) * scale


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 131), (np.int8, -7)])
@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_dequantised_operands_multiply_as_integers(device, kind, dtype, zero):
    if kind == "matmul":
        x, weights = integers(dtype, 2, 19, 40), integers(dtype, 24, 40)
    else:
        x, weights = integers(dtype, 2, 8, 7, 6), integers(dtype, 24, 8, 3, 3)
    per_filter = (24, *[1] * (weights.ndim - 1))
    scales, zeros = (
        RNG.uniform(0.01, 0.1, per_filter).astype(np.float32),
        integers(dtype, *per_filter),
    )

    def model(f, x, weights):
        x, weights = dequantized(x, 0.02, zero), dequantized(weights, scales, zeros)
        return x @ weights.T if kind == "matmul" else f.conv(x, weights, padding=1)

    result, kernels = run(lambda x: model(ops, x, ops.constant(weights)), x, device=device)
    assert {k.loops.left.dtype.name for k in kernels if hasattr(k.loops, "left")} == {"int8"}
    assert_close(result, model(support, x, weights))


def quantized(x, scale, zero, dtype):
    steps = np.rint(x / np.float32(scale)) + np.float32(zero)
    return (steps.clip(*value_range(dtype)) if type(x) is np.ndarray else steps).astype(dtype)


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 131), (np.uint8, 0), (np.int8, -7)])
@pytest.mark.parametrize("scale", [0.0123, 1, -0.5])
def test_quantised_tensors_are_moved_as_integers(device, dtype, zero, scale):
    x, y = integers(dtype, 2, 5, 9, 7), integers(np.int8, 2, 3, 4, 5)

    def model(x, y, pool):
        pooled = pool(dequantized(x, np.float32(scale), zero)).transpose(0, 1, 3, 2)
        joined = np.concatenate([pooled, dequantized(y, np.float32(0.02), 3)], 1)
        return quantized(joined.reshape(2, -1), scale, zero, np.dtype(dtype))

    def traced(x, y):
        return model(x, y, lambda x: ops.max_pool(x, 3, strides=2, padding=1))

    result, kernels = run(traced, x, y, device=device)

    expected = model(x, y, lambda x: torch.max_pool2d(torch.from_numpy(x), 3, 2, 1).numpy())
    np.testing.assert_array_equal(result, expected)
    assert ("float32" in kernels[0].pseudocode) == (scale < 0)


def test_a_scale_that_varies_along_the_depth_stays_in_float32():
    x, weights = integers(np.int8, 5, 40), integers(np.int8, 40, 24)
    scales = RNG.uniform(0.01, 0.1, (40, 1)).astype(np.float32)

    def model(x, weights):
        return dequantized(x, 0.5, 3) @ dequantized(weights, scales, 1)

    result, (kernel,) = run(lambda x: model(x, ops.constant(weights)), x, device="cpu")
    assert kernel.loops.left.dtype == np.float32
    assert_close(result, model(x, weights))
