"""Matrix, convolution and attention schedules at awkward sizes."""

import itertools

import numpy as np
import pytest

from jitnn.codegen.cpu import winograd
from jitnn.codegen.cpu.convolution import window_3x3
from jitnn.codegen.cpu.generator import CpuGenerator
from jitnn.codegen.cpu.multipliers import DOT_COLUMNS, multiplier_of
from jitnn.ir.dtypes import BF16, F16, F32, F64
from jitnn.ir.index import Symbol
from jitnn.ir.kernel import ACCUMULATOR, MatmulKernel, ZeroedRows
from jitnn.ir.scalar import cast
from tests.cpu.harness import VARIANTS, Compiled, assert_close, generator_for, randn, run, unset
from tests.cpu.kernels import (
    Tensor,
    attend,
    attention,
    attention_inputs,
    convolve,
    matmul,
    pack,
    patches,
    variables,
)
from tests.cpu.processors import target_of


def check_product(compiled, left, right, expected, symbols=(), tolerance=2e-6):
    batches, rows, columns = expected.shape
    bias = randn(columns)
    outputs = unset(batches, rows, columns), unset(batches, columns, rows)
    *_, activated, transposed = compiled(left, right, bias, *outputs, symbols=symbols)
    assert_close(transposed, expected.transpose(0, 2, 1), tolerance)
    np.testing.assert_array_equal(activated, np.maximum(transposed.transpose(0, 2, 1) + bias, 0))
    return activated


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("batches", "rows", "columns", "depth", "dtype"),
    [
        (1, 1, 1, 1, F32),
        (1, 1, 200, 900, F32),
        (2, 50, 3, 301, F16),
        (2, 7, 5, 3, F32),
        (1, 157, 70, 45, F32),
        (1, 70, 1101, 1571, F32),
        (3, 13, 33, 801, F16),
        (1, 40, 64, 64, BF16),
        *((2, 13, columns, 48, F32) for columns in (4, 6, 8, 9, 16, 19, 24)),
        (1, 2, 100, 1100, F32),
        (2, 20, 37, 400, F32),
        (1, 1, 12, 2200, F32),
        (1, 200, 24, 1102, F32),
    ],
)
def test_packed_weights(variant, batches, rows, columns, depth, dtype):
    a, w = randn(batches, rows, depth, dtype=dtype), randn(batches, depth, columns, dtype=dtype)
    packed, right = pack(w, generator_for(variant))
    kernel = matmul(batches, rows, columns, depth, Tensor(0, *a.shape, dtype=dtype), right, True)
    check_product(Compiled(kernel, variant), a, packed, a.astype(F64) @ w.astype(F64))


@pytest.mark.parametrize("processor", ["haswell", "znver5", "neoverse-n1"])
def test_every_float_layout_is_recognised(processor):
    generator = CpuGenerator(target_of(processor))
    for columns, depth in itertools.product(range(DOT_COLUMNS + 1, 140), (16, 50, 1100, 4096)):
        packed, right = pack(np.zeros((1, depth, columns), F32), generator)
        kernel = matmul(1, 9, columns, depth, Tensor(0, 1, 9, depth), right, True)
        multiplier = multiplier_of(generator.machine, kernel)
        assert (multiplier.panel_width(columns), multiplier.group) == packed.shape[-2:]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("flip_left", [False, True])
@pytest.mark.parametrize("flip_right", [False, True])
def test_dynamic_sizes(variant, flip_left, flip_right):
    b, m, n, k = map(Symbol, range(4))
    left = (lambda i, j, p: Tensor(0, b, k, m)(i, p, j)) if flip_left else Tensor(0, b, m, k)
    right = (lambda i, p, j: Tensor(1, b, n, k)(i, j, p)) if flip_right else Tensor(1, b, k, n)
    kernel = matmul(b, m, n, k, left, right, False)
    plans = [Compiled(kernel, variant, (2, rows, 30, 30)) for rows in (30, 1)]
    for sizes in [
        (1, 1, 1, 1),
        (3, 5, 17, 9),
        (1, 64, 64, 64),
        (2, 151, 35, 803),
        (1, 9, 600, 2),
        (2, 3, 4200, 21),
        (1, 4, 9, 5000),
    ]:
        x, w = randn(sizes[0], sizes[1], sizes[3]), randn(sizes[0], sizes[3], sizes[2], seed=1)
        operands = x.mT if flip_left else x, w.mT if flip_right else w
        compiled = next(plan for plan in plans if plan.serves(sizes))
        check_product(compiled, *operands, x.astype(F64) @ w, sizes)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 70, 64), (3, 2, 1), (47, 35, 1027)])
def test_quantised_weights(variant, rows, columns, depth):
    w = (randn(1, depth, columns) * 50).astype(np.int8)
    packed, weight = pack(w, generator_for(variant))
    x = randn(1, rows, depth)
    kernel = matmul(
        1, rows, columns, depth, Tensor(0, *x.shape), lambda *i: cast(weight(*i), F32) * 0.5, False
    )
    check_product(Compiled(kernel, variant), x, packed, x.astype(F64) @ w * 0.5)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("images", "pixels", "columns"), [(1, 25, 8), (3, 17, 75), (9, 2, 21)])
def test_results_stored_by_columns(variant, images, pixels, columns):
    rows = images * pixels
    x, w, shift = randn(1, rows, 9), randn(1, 9, columns, seed=1), randn(rows, seed=2)
    packed, right = pack(w, generator_for(variant))
    b, m, n, k = variables(b=1, m=rows, n=columns, k=9)
    value = ACCUMULATOR + Tensor(2, rows)(m)
    store = Tensor(3, images, columns, pixels).store(value, m // pixels, n, m % pixels)
    operands = Tensor(0, *x.shape)(b, m, k), right(b, k, n)
    kernel = MatmulKernel(b, m, n, k, *operands, (store,), 9, True, False)

    actual = run(kernel, x, packed, shift, unset(images, columns, pixels), variant=variant)[3]

    expected = (x.astype(F64) @ w + shift[:, None]).reshape(images, pixels, columns)
    assert_close(actual, expected.transpose(0, 2, 1), 2e-6)


@pytest.mark.parametrize("depth", [30, 1601])
def test_one_packed_kernel_serves_every_row_count(depth):
    w, rows = randn(1, depth, 200), Symbol(0)
    packed, right = pack(w, generator_for())
    kernel = matmul(1, rows, 200, depth, Tensor(0, 1, rows, depth), right, True)
    compiled = Compiled(kernel, symbols=[9])
    for count in [*range(1, 14), 200]:
        x = randn(1, count, depth)
        check_product(compiled, x, packed, x.astype(F64) @ w, [count])


def test_results_do_not_depend_on_the_threads():
    a, w = randn(1, 100, 900), randn(1, 900, 40)
    packed, right = pack(w, generator_for())
    kernel = matmul(1, 100, 40, 900, Tensor(0, *a.shape), right, True)
    one, seven = (
        check_product(Compiled(kernel, threads=n), a, packed, a.astype(F64) @ w) for n in (1, 7)
    )
    np.testing.assert_array_equal(one, seven)


@pytest.mark.parametrize("variant", ["host", "sse2", "znver5"])
@pytest.mark.parametrize(
    ("shape", "filters", "size", "step", "pad", "channels_last"),
    [
        ((2, 9, 11, 3), 20, 7, 2, 3, True),
        ((2, 19, 37, 3), 20, 7, 2, 3, False),
        ((1, 32, 32, 3), 24, 16, 16, 0, False),
        ((1, 7, 5, 101), 9, 3, 2, 1, True),
        ((1, 8, 8, 128), 32, 3, 2, 1, True),
        ((3, 7, 7, 24), 17, 1, 2, 0, True),
        ((2, 13, 10, 40), 35, 3, 1, 1, True),
        ((1, 30, 31, 150), 70, 3, 1, 0, True),
        ((1, 9, 9, 5), 2, 3, 1, 1, True),
        ((1, 12, 12, 32), 32, 3, 1, 1, False),
    ],
)
def test_convolution(variant, shape, filters, size, step, pad, channels_last):
    x, w = randn(*shape), randn(1, size * size * shape[3], filters)
    left, (height, width) = patches(*shape, size, step, pad, channels_last)
    packed, right = pack(w, generator_for(variant), shape[3])
    kernel = matmul(1, shape[0] * height * width, filters, w.shape[1], left, right, True, shape[3])
    stored = x if channels_last else x.transpose(0, 3, 1, 2)
    check_product(Compiled(kernel, variant), stored, packed, convolve(x, w, size, step, pad))


def test_winograd_serves_every_image_size():
    images, height, width = map(Symbol, range(3))
    w = randn(1, 9 * 20, 19)
    packed, right = pack(w, generator_for())
    left, _ = patches(images, height, width, 20, 3, 1, 1)
    kernel = matmul(1, images * height * width, 19, 9 * 20, left, right, True, 20)
    assert window_3x3(kernel)
    compiled = Compiled(kernel, symbols=(1, 9, 9))
    for sizes in [(1, 5, 5), (3, 6, 11), (2, 47, 33)]:
        x = randn(*sizes, 20)
        check_product(compiled, x, packed, convolve(x, w, 3, 1, 1), sizes)


@np.errstate(invalid="ignore")
def test_winograd_keeps_infinities_and_nans_in_place():
    x, w = randn(1, 9, 10, 16), randn(1, 144, 16)
    x[0, 2, 3, 5], x[0, 8, 9, 0] = np.inf, np.nan
    packed, right = pack(w, generator_for())
    compiled = Compiled(matmul(1, 90, 16, 144, patches(*x.shape, 3, 1, 1)[0], right, True, 16))
    window = window_3x3(compiled.kernel)
    assert window and winograd.pays(compiled.kernel, window)
    check_product(compiled, x, packed, convolve(x, w, 3, 1, 1))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("depth", "channels", "dtype"), [(32, 32, F32), (5, 21, F32), (80, 256, F16)]
)
def test_attention_at_every_length(variant, depth, channels, dtype):
    kernel = attention(*map(Symbol, range(3)), depth, channels, dtype)
    plans = [Compiled(kernel, variant, (2, rows, 20)) for rows in (20, 1)]
    for sizes in [(1, 1, 1), (3, 2, 300), (2, 17, 9), (1, 401, 531), (5, 16, 16)]:
        inputs = attention_inputs(*sizes, depth, channels, dtype)
        compiled = next(plan for plan in plans if plan.serves(sizes))
        *_, result = compiled(*inputs, unset(*sizes[:2], channels), symbols=sizes)
        assert_close(result, attend(*inputs), 4e-6)


@pytest.mark.parametrize("zeroed_rows", ZeroedRows)
def test_attention_masks(zeroed_rows):
    q, k, v, bias = attention_inputs(2, 7, 600, 16, 16)
    bias[0], bias[1], bias[2, :500], bias[3, 3:] = -np.inf, np.finfo(F32).min, -np.inf, -np.inf
    bias[4, 300], bias[5, 2] = np.inf, np.nan
    kernel = attention(2, 7, 600, 16, 16, zeroed_rows=zeroed_rows)

    *_, result = run(kernel, q, k, v, bias, unset(2, 7, 16))

    expected = attend(q, k, v, bias)
    assert np.isnan(expected[:, [0, 4, 5]]).all()
    expected[:, {"None": [], "Hidden": [0], "Nan": [0, 4, 5]}[zeroed_rows]] = 0
    assert_close(result, expected)
