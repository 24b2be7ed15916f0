"""`emitter="numba"`: its numbers on the emulator, and its cubins without a GPU."""

import functools
import itertools
import re
import warnings

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.codegen.cpu import CpuGenerator
from jitnn.codegen.cuda import CudaGenerator
from jitnn.codegen.numba import NumbaGenerator
from jitnn.devices.cpu_compiler import LlvmCompiler
from jitnn.devices.cpu_host import host_target
from jitnn.devices.emulator.compilers import NumbaPtxCompiler
from jitnn.devices.numba_compiler import NumbaCompiler
from jitnn.devices.nvrtc import NvrtcCompiler
from jitnn.devices.offline import OfflineDevice
from jitnn.engine.engine import Engine
from jitnn.engine.options import Options
from jitnn.frontends.function import FunctionModel
from jitnn.ir.calls import TensorSpec
from jitnn.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U16, U64
from jitnn.ir.functions import FUNCTIONS
from jitnn.ir.index import Var
from jitnn.ir.kernel import MapKernel, Store
from jitnn.ir.scalar import Buffer, call, load
from jitnn.ir.target import gpu_target
from tests.cuda import checks, test_scalars
from tests.cuda.checks import assert_close, softmax, wide

run = functools.partial(checks.run, emitter="numba")


def languages(kernels):
    return [kernel.program.language for kernel in kernels]


@pytest.fixture
def scalar_checks(monkeypatch):
    """The checks that the C++ emitter passes, against NumPy at edge values."""

    def run_python(*arguments, **options):
        results, kernels = run(*arguments, **options)
        assert set(languages(kernels)) == {"python"}
        return results, kernels

    monkeypatch.setattr(test_scalars, "run", run_python)
    return test_scalars


@pytest.mark.parametrize("dtype", [BOOL, I8, U16, I64, U64, F32, F64], ids=str)
def test_scalar_functions(scalar_checks, gpu_device, dtype):
    scalar_checks.test_functions(gpu_device, dtype)


@pytest.mark.parametrize("dtype", [BOOL, I8, U64, F16, BF16, F32, F64], ids=str)
def test_casts(scalar_checks, gpu_device, dtype):
    scalar_checks.test_casts(gpu_device, dtype)


@pytest.mark.parametrize("dtype", [I64, U64, F32], ids=str)
def test_constants(scalar_checks, gpu_device, dtype):
    scalar_checks.test_constants_are_exact(gpu_device, dtype)


def test_grouping(scalar_checks, gpu_device, randn):
    scalar_checks.test_operators_keep_their_grouping(gpu_device, randn)


def test_every_emitter_has_every_scalar_function():
    types, point = [BOOL, I32, F32], Var("i", 5)
    operands = {
        dtype: [load(Buffer(position, dtype, 6), point + n) for n in (0, 1)]
        for position, dtype in enumerate(types)
    }
    values = [
        call(name, *operands[dtype][: function.arity])
        for (name, function), dtype in itertools.product(FUNCTIONS.items(), types)
        if dtype in function.accepts
    ]
    stores = [Store(Buffer(n, x.dtype, 5), point, x) for n, x in enumerate(values, len(types))]
    kernel, cpu, gpu = MapKernel((point,), tuple(stores)), host_target(1), gpu_target("sm_80")

    assert {x.function for x in values} == set(FUNCTIONS)
    for generator, compiler in (
        (CpuGenerator(cpu), LlvmCompiler(cpu)),
        (CudaGenerator(gpu), NvrtcCompiler(gpu)),
        (NumbaGenerator(gpu), NumbaCompiler(gpu)),
    ):
        assert b"k_all" in compiler.compile(generator.generate(kernel, "k_all").source)


def test_python_and_cuda_kernels_share_a_plan_for_all_sizes(gpu_device, randn):
    table, weight = randn(11, 40), randn(40, 9)

    def function(x):
        rows = ops.take(table, x, 0)
        return ops.softmax(ops.pad(rows @ weight, [(0, 0), (1, 2)]) * 0.1, 0), rows.mT + 1

    options = {"device": gpu_device, "emitter": "numba", "fuse": False, "cache": False}
    engine = jitnn.compile(function, np.zeros(70, I64), shapes={"x": ["n"]}, **options)
    built = engine.stats.kernels_compiled

    for count in (70, 33, 201):
        x = np.arange(count) % 22 - 11
        weights, rows = engine(x)
        assert_close(weights, softmax(np.pad(wide(table[x]) @ weight, [(0, 0), (1, 2)]) * 0.1, 0))
        assert_close(rows, wide(table[x]).T + 1)

    kernels = engine.plan({"x": x}).kernels
    assert engine.stats.kernels_compiled == built
    assert [k.ops for k in kernels if k.program.language != "python"] == [("matmul",)]
    assert all(f"def {k.name}(args):" in k.source for k in kernels if k.ops != ("matmul",))
    with pytest.raises(jitnn.InputError, match="11"):
        engine(np.full(70, 11))


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "launches"),
    [
        ((37, 700), (1,), F64, 1),
        ((300, 5, 9), (0, 2), I8, 1),
        ((300, 45), (0,), I64, 1),
        ((2, 70_001), (1,), F32, 2),
    ],
)
def test_rows_are_reduced_by_warps_blocks_and_grids(
    gpu_device, randn, shape, axes, dtype, launches
):
    x = (randn(*shape) * 30).astype(dtype)

    (total, peak), kernels = run(lambda x: (x.sum(axes), x.max(axes)), x, device=gpu_device)

    assert languages(kernels) in (["python"] * launches, ["python"] * 2 * launches)
    np.testing.assert_array_equal(peak, x.max(axes))
    np.testing.assert_allclose(total, x.sum(axes, total.dtype), rtol=1e-4 * (dtype.kind == "f"))


def test_a_masked_softmax_of_a_vocabulary_stays_finite(gpu_device, randn):
    x = randn(2, 60_001)
    x[1] = -3e38

    actual, kernels = run(lambda x: ops.softmax(x * 0.3, -1), x, device=gpu_device)

    assert languages(kernels) == ["python"] * 5
    assert_close(actual, softmax(wide(x) * 0.3))


@pytest.mark.parametrize(
    ("value", "overflows"), [(65519.99, False), (65520, True), (np.inf, False)]
)
def test_float16_overflow_is_reported(gpu_device, randn, value, overflows):
    x, weight = randn(9, 40, 3), randn(40, 8)
    x[8, 39, 1] = value

    with warnings.catch_warnings(record=True, action="always") as caught:
        _, kernels = run(lambda x: x.max(2) @ weight, x, device=gpu_device, precision="float16")

    assert any("float16" in str(warning.message) for warning in caught) == overflows
    assert any("to_float16_checked" in kernel.source for kernel in kernels) != overflows


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [(r"700, ", "701, ", "overrun|outside"), (r"cuda.syncthreads\(\)", "pass", "race")],
)
def test_the_emulator_catches_a_planted_bug(monkeypatch, randn, right, wrong, fault):
    compile_source = NumbaPtxCompiler.compile
    monkeypatch.setattr(
        NumbaPtxCompiler,
        "compile",
        lambda self, source: compile_source(self, re.sub(right, wrong, source)),
    )

    with pytest.raises(jitnn.DeviceError, match=fault):
        run(lambda x: x.sum(1), randn(3, 700), device="emulator", cache=False)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120"])
def test_cubins_need_no_gpu_and_take_one_record_address(arch, tmp_path):
    def function(x):
        return ops.softmax(x.astype(F32) * 0.1, -1).astype(F16)

    target, model = gpu_target(arch), FunctionModel(function, [TensorSpec("x", I32, (3, 700))])
    device = OfflineDevice(target, NvrtcCompiler(target))
    cold, warm = (Engine(model, Options(emitter="numba", cache=tmp_path), device) for _ in "12")
    (kernel,) = warm.plan({"x": np.zeros((3, 700), I32)}).kernels
    ptx = NumbaCompiler(target).ptx(kernel.source).decode()

    assert (cold.stats.kernels_compiled, warm.stats.kernels_compiled) == (1, 0)
    assert warm.library.binary(kernel.program).startswith(b"\x7fELF")
    assert re.search(rf"\.entry {kernel.name}\(\s*\.param \.u64[^,)]*\)\s*\.maxntid", ptx)
    assert f".target {arch}" in ptx and "shfl.sync.bfly" in ptx
    assert ".f64" not in ptx and "call" not in ptx and ".local" not in ptx


def test_the_cpu_has_no_numba_kernels():
    with pytest.raises(jitnn.OptionError, match=r"numba.*CPU"):
        jitnn.compile(lambda x: x + 1, np.ones(3), device="cpu", emitter="numba")
