"""Each way of sorting and of choosing the least keys, with many ties."""

import numpy as np
import pytest

import jitnn
from jitnn.ir.kernel import SortKernel
from jitnn.ops.sorting import merge_order, top_k


def tied(rows, length, dtype):
    x = np.random.default_rng(length).integers(-length // 5 - 1, length // 5 + 1, (rows, length))
    if np.dtype(dtype).kind == "i":
        x = np.where(x % 7 == 0, np.iinfo(dtype).max, np.where(x % 7 == 1, np.iinfo(dtype).min, x))
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("device", "rows", "length", "k", "dtype"),
    [
        ("cpu", 3, 65, 65, np.float32),
        ("cpu", 40, 257, 257, np.int32),
        ("emulator", 70, 121, 121, np.int32),
        ("cpu", 2, 400, 70, np.int64),
        ("cpu", 3, 1100, 101, np.int32),
        ("cpu", 1, 700, 20, np.int64),
        ("cpu", 2, 8193, 8193, np.int32),
        ("cpu", 1, 20_011, 9000, np.int64),
        ("cpu", 2, 30_001, 900, np.float32),
    ],
)
@pytest.mark.usefixtures("either_form")
def test_ties_keep_their_order(device, rows, length, k, dtype):
    x = tied(rows, length, dtype)
    engine = jitnn.compile(lambda x: top_k(x, k, largest=False)[1], x, device=device)
    for keys in (x, np.full_like(x, x.max()), np.full_like(x, x.min())):
        np.testing.assert_array_equal(engine(keys), np.argsort(keys, kind="stable")[:, :k])


@pytest.mark.parametrize("k", [None, 90])
@pytest.mark.usefixtures("either_form")
def test_one_engine_serves_every_shape(k):
    engine = jitnn.compile(
        lambda x: top_k(x, k or x.shape[1], largest=False)[1],
        tied(2, 100, np.float32),
        device="cpu",
        shapes={"x": ["rows", "length"]},
    )
    for shape in [(2, 100), (5, 112), (1, 97), (3, 600), (7, 633), (2, 9001)]:
        x = tied(*shape, np.float32)
        np.testing.assert_array_equal(engine(x), np.argsort(x, kind="stable")[:, :k])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint64])
def test_a_short_row_is_sorted_by_one_kernel_for_each_half_of_its_keys(dtype):
    x = np.random.default_rng(0).integers(0, 256, (5, 211 * np.dtype(dtype).itemsize), np.uint8)
    x = x.view(dtype)
    if x.dtype.kind == "f":
        x[:, ::9] = np.resize([np.nan, -0.0, 0, -np.nan, np.inf, -np.inf], x[:, ::9].shape)
    engine = jitnn.compile(lambda x: top_k(x, 211, largest=False)[1], x, device="cpu")

    np.testing.assert_array_equal(engine(x), np.argsort(x, kind="stable"))
    kinds = [type(kernel.loops) for kernel in engine.plan({"x": x}).kernels]
    assert kinds.count(SortKernel) == (2 if x.itemsize == 8 else 1)


def test_a_merge_may_end_within_a_chunk():
    keys = np.sort(tied(6, 21, np.int32)).reshape(3, 42)
    order = jitnn.compile(lambda x: merge_order(x, 37), keys, device="cpu")(keys)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable")[:, :37])
