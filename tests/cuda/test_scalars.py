"""Every scalar function, cast and kind of constant, in every type, against NumPy."""

import itertools
import math
import warnings

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.ir import dtypes
from jitnn.ir.dtypes import BOOL, F32, F64, FLOATS, HALVES
from jitnn.ir.functions import FUNCTIONS, convert
from tests.cuda.checks import run, wide

TYPES = sorted(dtypes.ALL, key=str)
OP_NAMES = {
    "rint": "round",
    "neg": "negative",
    "not": "bitwise_not",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "fmod",
    "pow": "power",
    "min": "minimum",
    "max": "maximum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shl": "left_shift",
    "shr": "right_shift",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
}


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        magnitudes = [0, 1e-42, 2e-7, 0.1, 0.5, 1, 1.5, 2.5, 9.75, 127.5, 256, 65519, 65520]
        magnitudes += [1 + 2**-11 + 2**-30, 2**31, 2**32, 2**63, 2**64, 3.4e38, np.inf]
        positive = np.array(magnitudes, F64)
        return convert(np.array([np.nan, *positive, *-positive]), dtype)
    least, most = dtypes.value_range(dtype)
    bits = 8 * dtype.itemsize
    values = [0, 1, 3, bits - 1, bits, 101, -1, -3, -101, least, least + 1, most - 1, most]
    return np.array([x for x in values if least <= x <= most], dtype)


def assert_same(actual, expected, label):
    assert actual.dtype == expected.dtype, label
    if actual.dtype in FLOATS:
        actual, expected = wide(actual), wide(expected)
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all(), label
    np.testing.assert_array_equal(actual, expected, label)


@pytest.mark.parametrize("dtype", [t for t in TYPES if t not in HALVES], ids=str)
@np.errstate(all="ignore")
def test_functions(gpu_device, dtype):
    a, b = np.array(list(itertools.product(edge_values(dtype), repeat=2))).T.copy()
    functions = {name: f for name, f in FUNCTIONS.items() if dtype in f.accepts}

    def all_functions(a, b):
        return [getattr(ops, OP_NAMES.get(n, n))(*(a, b)[: f.arity]) for n, f in functions.items()]

    results, _ = run(all_functions, a, b, device=gpu_device)

    for (name, function), actual in zip(functions.items(), results, strict=True):
        operands = (a, b)[: function.arity]
        if actual.dtype in FLOATS:
            exact = function.numpy(*map(wide, operands)).astype(dtype)
            info = np.finfo(dtype)
            slack = {"rtol": 5 * info.eps, "atol": 4 * info.smallest_subnormal}
            np.testing.assert_allclose(actual, exact, **slack, err_msg=name)
        else:
            assert_same(actual, function.numpy(*operands), name)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(gpu_device, source):
    x = edge_values(source)

    results, _ = run(lambda x: [x.astype(dtype) for dtype in TYPES], x, device=gpu_device)

    for dtype, actual in zip(TYPES, results, strict=True):
        assert_same(actual, convert(x, dtype), str(dtype))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_constants_are_exact(gpu_device, dtype):
    values = edge_values(dtype)

    def table(position):
        result = ops.zeros(position.shape, dtype)
        for number, value in enumerate(values):
            result = ops.where(ops.equal(position, number), np.asarray(value), result)
        return result

    actual, _ = run(table, np.arange(len(values), dtype=np.int32), device=gpu_device)

    assert_same(actual, values, str(dtype))


@np.errstate(all="ignore")
def test_one_plus_erf_is_accurate_everywhere(gpu_device):
    x = np.concatenate([np.linspace(-9, 9, 100_001, dtype=F32), edge_values(F32)])

    actual, (kernel,) = run(lambda x: 1 + ops.erf(x), x, device=gpu_device)

    assert "one_plus_erf" in kernel.source
    np.testing.assert_allclose(actual, np.vectorize(math.erfc)(-wide(x)), rtol=0, atol=4e-7)
    assert (actual[x < -8] == 0).all()


@np.errstate(all="ignore")
@pytest.mark.parametrize(
    ("function", "shortcut"),
    [(lambda x: x / (1 + np.exp(-x)), "divide_approx"), (lambda x: 1 / np.sqrt(x), "rsqrtf")],
)
def test_quick_quotients_are_accurate_everywhere(gpu_device, function, shortcut):
    x = np.concatenate([np.linspace(-88.5, 100, 100_001, dtype=F32), edge_values(F32)])

    actual, (kernel,) = run(function, x, device=gpu_device)

    assert shortcut in kernel.source
    np.testing.assert_allclose(actual, function(wide(x)).astype(F32), rtol=6e-7, atol=2e-45)


@pytest.mark.parametrize(
    ("value", "overflows"),
    [(65519.996, False), (65520, True), (-3e38, True), (np.inf, False), (np.nan, False)],
)
def test_narrowing_reports_only_finite_values_that_overflow(gpu_device, randn, value, overflows):
    x, weight = randn(9, 40), randn(40, 8)
    x[8, 39] = value
    engine = jitnn.compile(lambda x: x @ weight, x, device=gpu_device, precision="float16")

    with warnings.catch_warnings(action="ignore"):
        engine(x)  # After an overflow, the engine goes back to float32.

    assert ("Math::F16" in engine.plan({"x": x}).kernels[-1].source) != overflows


def test_nested_casts_are_not_read_as_declarations(gpu_device):
    x = np.arange(256, dtype=np.uint8)

    actual, _ = run(lambda x: (x.astype(np.int32).astype(F32) - 128) * 2, x, device=gpu_device)

    np.testing.assert_array_equal(actual, (wide(x) - 128) * 2)


def test_operators_keep_their_grouping(gpu_device, randn):
    a, b, c = (randn(50, dtype=F64) for _ in range(3))

    def formula(a, b, c, where=ops.where):
        chosen = where((a < b) ^ (b < c) | (a < 0) & ~(c < 0), -(a - b), where(a < c, a, -1.5))
        return a - (b - c), a / (b * c), -(-a * b) * (b + c), (a - -2.0) / (b / c), chosen * 2

    results, _ = run(lambda a, b, c: formula(a, b, c), a, b, c, device=gpu_device)

    for actual, expected in zip(results, formula(a, b, c, np.where), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-14)
