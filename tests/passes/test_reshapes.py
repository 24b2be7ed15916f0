"""Reshapes that read a row-major copy, and those that need none."""

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.ir import sizes
from jitnn.ir.index import Symbol, exact_quotient
from tests.support import run
from tests.tolerances import assert_close

WEIGHT = np.linspace(-1, 1, 18, dtype=np.float32).reshape(6, 3, 1, 1)


def flattened(y):
    return y.reshape(y.shape[0], -1).max(1)


def in_patches(y):
    n, c, h, w = y.shape
    y = y.reshape(n * c * (h // 2), 2, w // 2, 2).transpose(0, 2, 1, 3)
    return y.reshape(n, c, (h // 2) * (w // 2), 4).max(1)


def shifted(y):
    y = y.max(1)
    n, h, w = y.shape
    joined = np.concatenate([y[..., :1] * 0, y], -1)
    return joined.reshape(n, w + 1, h)[:, 1:].max(1)


def pixels_merged(y):
    return y.reshape(*y.shape[:2], -1).max(2)


def merged_and_restored(y):
    return (y.reshape(y.shape[0], 2, -1) * 2).reshape(y.shape).max(1)


def written_out(y):
    return y.reshape(y.shape[0], -1)


@pytest.mark.parametrize(
    ("function", "is_copied"),
    [(x, True) for x in (flattened, in_patches, shifted)]
    + [(x, False) for x in (pixels_merged, merged_and_restored, written_out)],
)
def test_only_a_reshape_that_would_divide_reads_a_copy(randn, function, is_copied):
    def model(x):
        return function(ops.conv(x, WEIGHT))

    x, shapes = randn(2, 3, 4, 10), {"x": ["n", 3, "h", "w"]}
    engine, plain = (
        jitnn.compile(model, x, device="cpu", shapes=shapes, without=without)
        for without in ([], ["row_major_reshapes"])
    )
    assert len(engine.plan({"x": x}).kernels) - len(plain.plan({"x": x}).kernels) == is_copied
    for x in (randn(2, 3, 4, 10), randn(3, 3, 6, 18)):
        y = np.einsum("nchw,fc->nfhw", x.astype(np.float64), WEIGHT[:, :, 0, 0])
        assert_close(engine(x), function(y))


def test_patches_of_a_fixed_size_need_no_copy(randn):
    x = randn(2, 3, 4, 10)

    found, kernels = run(lambda x: in_patches(ops.conv(x, WEIGHT)), x, device="cpu")

    assert len(kernels) == 2
    assert_close(found, in_patches(np.einsum("nchw,fc->nfhw", x, WEIGHT[:, :, 0, 0], dtype=float)))


def test_a_product_of_quotients_keeps_its_factors():
    images, height = Symbol(0), Symbol(1)
    with sizes.SizeScope([2, 9]).active():
        merged, half = sizes.dimension(6 * images * (height // 2)), sizes.dimension(height // 2)
    assert exact_quotient(merged, half) == 6 * images
