import math
import pickle
import random

import numpy as np
import onnx.parser
import pytest

import jitnn
from jitnn import ops
from jitnn.frontends.base import USER_OPERATORS
from tests.support import run
from tests.tolerances import assert_close
from tests.workbench.scalar_functions import FUNCTIONS, branches


def in_python(function, *arrays):
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays).tolist())


@jitnn.elementwise
def swish(x, beta=1.0):
    return x / (1 + math.exp(-beta * x)) if x > -3 else 0


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_it_computes_what_python_does(function, randn):
    x, y = randn(37, 1, dtype=np.float64) * 1.5, randn(29, dtype=np.float64) * 1.5
    result, _ = run(jitnn.elementwise(function), x, y, device="cpu")
    assert_close(result, in_python(function, x, y))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_it_folds_on_constants(function, randn):
    x, y = randn(2, 5, dtype=np.float64) * 1.5
    result, _ = run(lambda zero: zero + jitnn.elementwise(function)(x, y), x * 0, device="cpu")
    assert_close(result, in_python(function, x, y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    x = np.r_[2.0 ** np.arange(-120, 120), 10.0 ** np.arange(11)].astype(dtype)

    def exponents(x):
        return sum((math.floor(math.log2(x)), math.ceil(math.log2(x)), math.floor(math.log10(x))))

    result, _ = run(jitnn.elementwise(exponents), x, device="cpu")
    np.testing.assert_array_equal(result, in_python(exponents, x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cube_roots_of_cubes_are_exact(dtype):
    roots = np.arange(-200, 201).astype(dtype)
    result, _ = run(jitnn.elementwise(lambda x: math.cbrt(x)), roots**3, device="cpu")
    np.testing.assert_array_equal(result, roots)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x / (2 ** int(math.log2(x)) * 3), np.float32([0.01, 0.3, 70])),
        (lambda n: 0.5 * 2**n, np.int8([-3, 0, 9])),
        (lambda x: (math.floor(x) + 1) & 1 | round(x) << 1, np.float32([-2.5, 0.3, 7.7])),
        (lambda x: round(x, 2), np.float32([1e38])),
    ],
)
def test_powers_and_roundings_are_what_they_are_in_python(function, x):
    assert_close(run(jitnn.elementwise(function), x, device="cpu")[0], in_python(function, x))


def test_it_joins_a_matmul_on_every_device(device, randn):
    x, w, y = randn(33, 20), randn(20, 45), randn(45)
    own = jitnn.elementwise(branches)

    result, kernels = run(lambda x: own(swish(x @ w, beta=2), y), x, device=device)

    assert [kernel.ops for kernel in kernels] == [("matmul", "swish", "branches")]
    assert_close(result, in_python(lambda a, b: branches(swish(a, 2), b), x @ w, y))


def test_it_gives_the_code_of_the_same_formula_in_ops(randn):
    def built_in(x):
        return ops.where(x > -3, x / (1 + ops.exp(-1.0 * x)), 0)

    x, w = randn(33, 20), randn(20, 45)
    kernels = [run(lambda x, f=f: f(x @ w), x, device="cpu")[1][0] for f in (swish, built_in)]
    assert len({kernel.program.source.replace(kernel.name, "") for kernel in kernels}) == 1


def test_it_needs_no_source_and_takes_numbers_and_arrays(randn):
    scope = {"swish": swish}
    exec("def twice(x):\n    return 2 * swish(x) if x > 0 else x", scope)
    twice, x = jitnn.elementwise(scope["twice"]), randn(7)

    assert twice(-2) == -2
    assert_close(twice(x), in_python(scope["twice"], x))


@pytest.mark.parametrize(
    ("function", "dtype", "gives"),
    [
        (lambda x: (x * x) // 255, np.uint8, np.uint8),
        (lambda x: x / 2 + (x + 1) ** -1, np.int32, np.float32),
        (lambda x: math.floor(x / 3) << 1, np.int16, np.int16),
        (lambda x: x * x * x / 1000, np.float16, np.float16),
        (lambda x: 1 < x < 200, np.float32, np.bool_),
        (lambda x: 1, np.float32, np.float32),
    ],
)
def test_types_are_wide_inside_and_the_inputs_outside(function, dtype, gives):
    x = np.array([0, 7, 100, 255], dtype)
    result, _ = run(jitnn.elementwise(function), x, device="cpu")
    assert result.dtype == gives
    assert_close(result, in_python(function, x))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_untaken_branch_leaves_no_nan_and_max_is_pythons():
    def function(x):
        return (math.log(x) if x > 0 else 0) + max(1, x)

    x = np.array([-1, 0, 2, np.nan], np.float32)
    assert_close(run(jitnn.elementwise(function), x, device="cpu")[0], in_python(function, x))


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("while x > 1:\n  x /= 2\n return x", "[23]", "constant bounds"),
        ("for i in range(x):\n  pass", 2, "range needs constants"),
        ("for i in range(10**12):\n  pass", 2, "at most 1024 times"),
        ("y = x\n repr(y)", 3, "call of repr"),
        ("return x + random.random()", 2, "call of random"),
        ("return math.gamma(x)", 2, "call of gamma"),
        ("return ops.exp(x)", 2, "use math or NumPy"),
        ("if x > 0:\n  y = 1\n return y", 4, "'y' is not set"),
        ("if x > 0:\n  return 1", 2, "one number, not NoneType"),
        ("return x, x", 2, "one number, not tuple"),
        ("if x < 0:\n  raise ValueError\n return x", 3, "raise is not"),
        ("try:\n  return 1 / x\n except ZeroDivisionError:\n  return 0", 4, "try or with"),
        ("return (1, 2)[x]", 2, "only by a constant"),
        ("return x.sum()", 2, "no attribute 'sum'"),
        ("return x + 'a'", 2, "a number, not str"),
        ("return missing", 2, "'missing' is not defined"),
        ("return f(x - 1) if x > 0 else 0", 2, "nest at most"),
        ("global g\n g = x", 3, "but a local variable"),
    ],
)
def test_anything_else_is_refused_at_its_line(body, line, message):
    scope = {"math": math, "random": random, "ops": ops}
    exec(compile(f"def f(x):\n {body}", "mine.py", "exec"), scope)
    with pytest.raises(jitnn.UnsupportedError, match=f"in f at mine.py:{line}: .*{message}"):
        jitnn.compile(jitnn.elementwise(scope["f"]), np.ones(3, np.float32), device="cpu")


def test_it_stands_for_an_onnx_operator_by_name(randn, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "org.example": 1]>
        g (float[n] x, float[n] y) => (float[n] z) { z = org.example.Mix<share = 0.25>(x, y) }
    """)

    @jitnn.elementwise(onnx="org.example.Mix")
    def mix(a, b, share=0.5):
        return a * share + b * (1 - share)

    x, y = randn(9), randn(9)
    try:
        engine = jitnn.compile(model, device="cpu")
        engine.save(tmp_path / "mix.jitnn")
        for each in (engine, jitnn.load(tmp_path / "mix.jitnn", device="cpu")):
            assert_close(each(x, y), x / 4 + y * 0.75)
    finally:
        del USER_OPERATORS["org.example", "Mix"]
    with pytest.raises(jitnn.UnsupportedError, match=r"org\.example\.Mix"):
        jitnn.load(tmp_path / "mix.jitnn", device="cpu")


@pytest.mark.parametrize("name", ["Relu", "ai.onnx.Mine", "com.microsoft.Gelu", 3])
def test_it_cannot_replace_a_built_in_operator(name):
    with pytest.raises(jitnn.OptionError, match=r"domain\.Name"):
        jitnn.elementwise(lambda x: x, onnx=name)


def test_a_saved_function_keeps_the_name_and_needs_no_code(randn):
    x = randn(9)
    loaded = pickle.loads(pickle.dumps(jitnn.compile(lambda x: swish(x), x, device="cpu")))

    assert loaded.plan({"x": x}).kernels[0].ops == ("swish",)
    assert_close(loaded(x), in_python(swish, x))


@pytest.mark.parametrize(
    ("dtype", "end", "error"), [(np.float32, 9, 1e-5), (np.float64, 26, 3e-13)]
)
def test_erfc_is_accurate_in_its_tail(dtype, end, error):
    x = np.append(np.linspace(-6, end, 2001), [np.inf, -np.inf, np.nan, 1e30]).astype(dtype)
    result, kernels = run(jitnn.elementwise(lambda x: math.erfc(x)), x, device="cpu")
    np.testing.assert_allclose(result, in_python(math.erfc, x), rtol=error)
    assert len(kernels) == 1


def test_it_reads_functions_that_are_written_for_numba(randn):
    import numba

    half = numba.njit(lambda x: x * numba.float32(0.5))
    x = randn(9) * 9
    result, _ = run(
        jitnn.elementwise(numba.njit(lambda x: half(x) + numba.int8(x))), x, device="cpu"
    )
    assert_close(result, x / 2 + np.trunc(x))


def test_a_choice_of_integer_constants_costs_no_conversion(randn):
    x = randn(40)
    signed = jitnn.elementwise(lambda x: math.exp(x) * (1 if x > 1 else -1 if x < -1 else 0))

    result, (kernel,) = run(signed, x, device="cpu")

    assert_close(result, np.exp(x) * np.trunc(x).clip(-1, 1))
    assert "x i64>" not in kernel.source
