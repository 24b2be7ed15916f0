import numpy as np

import jitnn
from jitnn import ops
from jitnn.ir.dtypes import F16
from tests.cuda.checks import assert_close, run, softmax, wide


def shares_rows(kernels):
    return ["is_last_block" in kernel.source for kernel in kernels]


def test_softmax_of_a_vocabulary_takes_a_launch_for_each_pass(gpu_device, randn):
    x = randn(3, 50_257)
    x[1] *= 1e30  # Only a product that is rounded alike in each pass cancels its own maximum.
    engine = jitnn.compile(
        lambda x: ops.softmax(x * 0.3), x, device=gpu_device, shapes={"x": ["batch", 50_257]}
    )

    kernels = engine.plan({"x": x}).kernels
    assert shares_rows(kernels) == [True, True, False]
    assert all("__fmul_rn" in kernel.source for kernel in kernels)
    assert "50257" in str(engine.explain({"x": x})).replace(",", "")
    for batch in (3, 1):
        for actual, row in zip(engine(x[:batch]), x, strict=False):
            assert_close(actual, softmax(wide(row) * 0.3))


def test_a_norm_across_pixels_keeps_its_statistics_and_epilogue(gpu_device, randn):
    x, gain = randn(2, 1601, 40, dtype=F16) + F16.type(3), randn(40, dtype=F16)

    def instance_norm(x):
        return ops.relu(ops.layer_norm(x, axis=1) * gain), ops.mean(x, 1)

    (actual, mean), kernels = run(instance_norm, x, device=gpu_device)

    assert shares_rows(kernels) == [True, True, False]
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * wide(gain)
    assert_close(actual, np.maximum(expected, 0))
    assert_close(mean, wide(x).mean(1))


def test_the_position_of_a_maximum_needs_no_map(gpu_device, randn):
    x = randn(70_001)

    actual, kernels = run(lambda x: ops.argmax(x * 0.3 + 1, 0), x, device=gpu_device)

    assert shares_rows(kernels) == [True, True]
    assert actual == x.argmax()
