"""Int8 and bfloat16 products on each processor's own instructions."""

import itertools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from jitnn.codegen.cpu import CpuGenerator
from jitnn.devices.cpu_compiler import LlvmCompiler
from jitnn.ir.dtypes import BF16, F16, F32, F64, I8, I32
from jitnn.ir.index import Symbol
from jitnn.ir.kernel import MatmulKernel, accumulator_for
from jitnn.ir.scalar import cast
from jitnn.ir.sizes import SizeScope
from tests.cpu.harness import Compiled, assert_close, generator_for, randn, run, unset
from tests.cpu.kernels import (
    Tensor,
    attend,
    attention,
    attention_inputs,
    convolve,
    pack,
    patches,
    softmax,
    variables,
)
from tests.cpu.processors import PROCESSORS, target_of

MULTIPLIERS = [
    ("host", I8),
    ("host", BF16),
    ("avx-vnni", I8),
    ("alderlake", I8),
    ("skylake-avx512", I8),
    ("znver5", I8),
    ("znver5", BF16),
    ("cortex-a72", I8),
    ("neoverse-n1", I8),
]


def operand(dtype, *shape, seed=0):
    """Int8s are often the extremes, whose products overflow an int16 in pairs."""
    x = randn(*shape, seed=seed)
    return np.clip(x * 150, -128, 127).astype(I8) if dtype == I8 else x.astype(dtype)


def product(rows, columns, depth, left, right, packed, channels=None):
    b, m, n, k = variables(b=1, m=rows, n=columns, k=depth)
    operands = left(b, m, k), right(b, k, n)
    total = accumulator_for(operands[0].dtype)
    stores = (Tensor(2, rows, columns, dtype=total.dtype).store(total, m, n),)
    return MatmulKernel(b, m, n, k, *operands, stores, channels or depth, packed, False)


def check(compiled, left, right, expected, symbols=()):
    exact = left.dtype == I8
    result = unset(*expected.shape, dtype=I32 if exact else F32)
    actual = compiled(left, right, result, symbols=symbols)[2]
    assert_close(actual, expected, 0 if exact else 2e-6)


@pytest.mark.parametrize(("variant", "dtype"), MULTIPLIERS)
@pytest.mark.parametrize(("columns", "depth"), [(5, 1), (2, 7), (70, 132), (133, 4203)])
def test_packed_weights(variant, dtype, columns, depth):
    w, rows = operand(dtype, 1, depth, columns), Symbol(0)
    packed, right = pack(w, generator_for(variant))
    kernel = product(rows, columns, depth, Tensor(0, 1, rows, depth, dtype=dtype), right, True)
    compiled = Compiled(kernel, variant, [9])
    for count in [5, 9, 70] if columns < 4 else [1, 2, 3, 4, 5, 9, 70]:
        x = operand(dtype, 1, count, depth, seed=1)
        check(compiled, x, packed, x.astype(F64) @ w.astype(F64), [count])


@pytest.mark.parametrize(("variant", "dtype"), [MULTIPLIERS[n] for n in (0, 3, 4, 6)])
@pytest.mark.parametrize("flipped", [False, True])
def test_computed_operands(variant, dtype, flipped):
    m, n, k = map(Symbol, range(3))

    def matrix(position, rows, columns):
        if flipped:
            return lambda _, i, j: Tensor(position, columns, rows, dtype=dtype)(j, i)
        return lambda _, i, j: Tensor(position, rows, columns, dtype=dtype)(i, j)

    compiled = Compiled(product(m, n, k, matrix(0, m, k), matrix(1, k, n), False), variant, [9] * 3)
    for sizes in [(5, 1, 1), (7, 17, 66), (64, 64, 64), (35, 67, 1103)]:
        x, w = operand(dtype, sizes[0], sizes[2]), operand(dtype, sizes[2], sizes[1], seed=1)
        stored = (x.T, w.T) if flipped else (x, w)
        check(compiled, *stored, x.astype(F64) @ w.astype(F64), sizes)


@pytest.mark.parametrize(("variant", "dtype"), [MULTIPLIERS[n] for n in (0, 3, 4, 6)])
@pytest.mark.parametrize(
    ("shape", "size", "step", "channels_last"),
    [
        ((2, 9, 11, 3), 7, 2, True),
        ((1, 19, 21, 3), 7, 2, False),
        ((1, 7, 6, 33), 3, 1, True),
        ((1, 6, 6, 512), 3, 1, True),
        ((1, 5, 5, 501), 3, 2, True),
    ],
)
def test_convolution(variant, dtype, shape, size, step, channels_last):
    x, w = operand(dtype, *shape), operand(dtype, 1, size * size * shape[3], 20)
    left, (height, width) = patches(*shape, size, step, size // 2, channels_last, dtype)
    packed, right = pack(w, generator_for(variant))
    kernel = product(shape[0] * height * width, 20, w.shape[1], left, right, True, shape[3])
    stored = x if channels_last else x.transpose(0, 3, 1, 2)
    check(Compiled(kernel, variant), stored, packed, convolve(x, w, size, step, size // 2))


@pytest.mark.parametrize("variant", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize("excess", [0, 1])
def test_bytes_are_multiplied_in_pairs_only_where_none_can_saturate(variant, excess):
    w, rows = operand(I8, 1, 4203, 37) // 2, Symbol(0)
    w[0, :2, 0], w[0, 2:4, 1], w[0, 4:6, 2] = (-64, -64), (127, -128), (64, 64 + excess)
    packed, right = pack(w, generator_for(variant))
    kernel = product(rows, 37, 4203, Tensor(0, 1, rows, 4203, dtype=I8), right, True)
    compiled = Compiled(kernel, variant, [9])

    assert bool(re.search(r"pmadd\.?ub", compiled.program.source)) == (not excess)
    for count in (1, 3, 13):
        x = operand(I8, 1, count, 4203, seed=1)
        x[0, 0] = 127
        check(compiled, x, packed, x.astype(F64) @ w, [count])


def test_quantised_weights_as_bfloat16():
    x, w = operand(BF16, 1, 9, 72), operand(I8, 1, 72, 70)
    codes = Tensor(1, *w.shape, dtype=I8)
    left = Tensor(0, *x.shape, dtype=BF16)
    kernel = product(9, 70, 72, left, lambda *point: cast(codes(*point), BF16), False)
    check(Compiled(kernel, "znver5"), x, w, x.astype(F64) @ w)


@np.errstate(invalid="ignore")
def test_an_odd_depth_keeps_nans_in_their_own_row_and_column():
    x, w = operand(BF16, 1, 8, 5), operand(BF16, 1, 5, 9)
    x[0, 3, 0], x[0, 5, 4], w[0, 4, 2] = np.nan, np.inf, np.inf
    kernel = product(
        8, 9, 5, Tensor(0, *x.shape, dtype=BF16), Tensor(1, *w.shape, dtype=BF16), False
    )
    check(Compiled(kernel, "znver5"), x, w, x.astype(F64) @ w.astype(F64))


@pytest.mark.parametrize(("depth", "channels"), [(64, 64), (5, 21), (80, 130)])
def test_bfloat16_attention(depth, channels):
    compiled = Compiled(attention(*map(Symbol, range(3)), depth, channels, BF16), "znver5", [9] * 3)
    for sizes in [(1, 3, 1), (2, 17, 9), (1, 40, 531), (3, 16, 64)]:
        q, k, v, bias = attention_inputs(*sizes, depth, channels, BF16)
        *_, result = compiled(q, k, v, bias, unset(*sizes[:2], channels), symbols=sizes)
        # Each weight is rounded to bfloat16.
        limit = attend(q, k, abs(v), bias) * 2.0**-8
        assert (abs(result - attend(q, k, v, bias)) <= limit).all()


def test_bfloat16_attention_masks():
    q, k, v, bias = attention_inputs(1, 4, 301, 16, 16, BF16)
    bias[0], bias[1, 2], bias[2, 1:], bias[3, :-1] = -np.inf, np.nan, -np.inf, -np.inf
    kernel = attention(1, 4, 301, 16, 16, BF16)
    *_, (result,) = run(kernel, q, k, v, bias, unset(1, 4, 16), variant="znver5")
    assert np.isnan(result[:2]).all()
    assert_close(result[2:], v[0, [0, -1]].astype(F64))


def assembly(processor, kernel):
    target = target_of(processor)
    with SizeScope([20]).active():
        source = CpuGenerator(target).generate(kernel, "kernel").source
    return LlvmCompiler(target).new_machine().emit_assembly(llvm.parse_assembly(source))


def blocks(text):
    return re.split(r"^(?:\.?LBB\w+:|\s+(?:j\w+|b\.\w+)\s)", text, flags=re.MULTILINE)


_INSTRUCTIONS = {
    "haswell": (r"vfmadd\w+ps.*ymm", r"vfmadd\w+ps.*ymm", r"vpmaddwd.*ymm"),
    "alderlake": (r"vfmadd\w+ps.*ymm", r"vfmadd\w+ps.*ymm", r"\{vex\}\s+vpdpbusd.*ymm"),
    "skylake-avx512": (r"vfmadd\w+ps.*zmm", r"vfmadd\w+ps.*zmm", r"vpmaddwd.*zmm"),
    "sapphirerapids": (r"vfmadd\w+ps.*zmm", r"vfmadd\w+ps.*zmm", r"vpdpbusd.*zmm"),
    "znver4": (r"vfmadd\w+ps.*zmm", r"vdpbf16ps.*zmm", r"vpdpbusd.*zmm"),
    "znver5": (r"vfmadd\w+ps.*zmm", r"vdpbf16ps.*zmm", r"vpdpbusd.*zmm"),
    "neoverse-n1": ("fmla", "fmla", "sdot"),
    "apple-m1": ("fmla", "fmla", "sdot"),
}


@pytest.mark.parametrize(
    ("processor", "dtype"), [*itertools.product(_INSTRUCTIONS, [F32, BF16, I8])]
)
def test_the_main_loop_has_its_instruction_and_no_spills(processor, dtype):
    instruction = _INSTRUCTIONS[processor][[F32, BF16, I8].index(dtype)]
    right = pack(np.full((1, 256, 128), 99, dtype), generator_for(processor))[1]
    kernel = product(60, 128, 256, Tensor(0, 1, 60, 256, dtype=dtype), right, True)

    main = max(blocks(assembly(processor, kernel)), key=lambda x: len(re.findall(instruction, x)))

    assert len(re.findall(instruction, main)) >= 12
    assert not re.search(r"%rsp|\[sp", main)


@pytest.mark.parametrize("processor", [p for p in PROCESSORS if p not in ("haswell", "znver4")])
def test_other_kernels_compile(processor):
    n = Symbol(0)
    right = pack(np.zeros((1, 576, 100), F16), generator_for(processor))[1]
    convolution = product(
        n * 64, 100, 576, patches(n, 8, 8, 64, 3, 1, 1, dtype=F16)[0], right, True, 64
    )
    for kernel in (softmax((n, n), 1), convolution, attention(n, n, n, 64, 64, BF16)):
        text = assembly(processor, kernel)
        assert "kernel:" in text
        assert not re.search("[hb]f2", text), "a conversion needs a run-time library"
