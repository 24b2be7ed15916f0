"""Pseudocode is Python, so running it shows that it says what its kernel computes."""

import itertools
import math

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.ir import kernel as k
from jitnn.ir.functions import FUNCTIONS
from jitnn.ir.plan import Role
from jitnn.ir.printer import pseudocode
from jitnn.ir.terms import walk
from jitnn.ops.boxes import Suppress
from jitnn.ops.builder import apply, contents
from jitnn.runtime.scheduler import Scheduler
from tests.support import conv, layer_norm, softmax, windows
from tests.tolerances import assert_close

RANDOM = np.random.default_rng(0)
UP, DOWN, GATE, BIAS, QKV, FILTERS, SHORTCUT, TABLE, SQUARE = (
    RANDOM.standard_normal(shape, np.float32) / 4
    for shape in [
        *[(32, 64), (64, 32), (32, 64), 64, (64, 192)],
        *[(16, 8, 3, 3), (16, 8, 1, 1), (9, 20), (64, 64)],
    ]
)


def python_names():
    def weights(scores):
        return softmax(np.array([scores[key] for key in range(len(scores))], float))

    return {
        **{name: x.numpy for name, x in FUNCTIONS.items() if name not in ("min", "max", "erf")},
        **{name: getattr(np, name) for name in ["float16", "float32", "int32", "int64", "fmod"]},
        "inf": np.inf,
        **{name: {} for name in ("scores", "hidden", "hidden_2")},
        "erf": math.erf,
        "grid": lambda *extents: itertools.product(*map(range, extents)),
        "softmax": weights,
        "checked": lambda position, extent: position % extent,
        "bitcast": lambda x, dtype: x.view(dtype),
        "quotient": lambda a, b: int(a / b),
    }


def interpreted(plan, x):
    memory = {}
    for kernel, size_of in plan.launches():
        names = python_names() | {str(size): size_of(size) for size in kernel.loops.symbols}
        products = [term for term in walk([kernel.loops]) if isinstance(term, k.MatmulKernel)]
        packed = {each.right.buffer: each for each in products if each.packed}
        for slot, buffer in zip(kernel.step.slots, kernel.loops.buffers, strict=True):
            if buffer in packed:
                array = contents(slot.source).reshape(packed[buffer].depth.extent, -1)
            elif slot.role in (Role.WEIGHT, Role.INPUT):
                array = (x if slot.role is Role.INPUT else slot.contents()).reshape(-1)
            else:
                array = memory.setdefault(slot, np.zeros(size_of(slot.count), slot.dtype))
            role = "out" if buffer in kernel.loops.written else "in"
            widens = array.dtype == np.float16 and role == "in"
            names[f"{role}{buffer.position}"] = array.astype(np.float32) if widens else array
        exec(pseudocode(kernel.loops), names)
    return next(array for slot, array in memory.items() if slot.role is Role.OUTPUT)


def attend(x, attention=ops.attention, norm=ops.layer_norm):
    q, keys, values = (norm(x) @ QKV).reshape(1, 10, 3, 2, 32).transpose(2, 0, 3, 1, 4)
    return attention(q, keys, values).swapaxes(1, 2)


def plain_attention(q, keys, values):
    return softmax(q @ keys.swapaxes(-1, -2) / math.sqrt(32)) @ values


def attend_plainly(x):
    return attend(x, plain_attention, layer_norm)


def stencil(x):
    return np.where(x[1:-1] > 0, x[2:] - (x[:-2] - x[1:-1]), -(x[2:] + 1) / (2 * x[:-2])).T


def arithmetic(x):
    whole = (x * 40).astype(np.int32)
    return ((whole >> 1) & 7 | 16) - (whole // 3 - whole % 5) * ((whole < 2) & ~(whole == 0))


def folded_norm(x, norm=ops.layer_norm):
    y = x @ UP
    return norm(y) @ SQUARE + BIAS


def suppressed(x):
    """Each box is one of a few unit squares, which do not overlap."""
    corners = ops.floor(x)[None, :, None] + np.float32([0, 0, 1, 1])
    keys = ops.arange(30, dtype=np.int32).reshape(1, 1, 30)
    return apply(Suppress(9), keys, x.reshape(1, 1, 30) < 1, corners, ops.constant(0.5, "f4"))


def first_of_each_box(x):
    squares, firsts = np.unique(np.floor(x), return_index=True)
    return np.append(np.sort(firsts[squares < 1]), [-1] * 9)[:9]


GPU, HALF = {"device": "emulator"}, {"device": "emulator", "precision": "float16"}
CASES = {
    "map": (k.MapKernel, (7, 5), {"shapes": {"x": ("rows", 5)}}, stencil, stencil),
    "integers": (k.MapKernel, (40,), {}, arithmetic, arithmetic),
    "pooling": (
        *(k.MapKernel, (1, 2, 7, 7), {}),
        lambda x: ops.max_pool(x, 3, strides=2, padding=1),
        lambda x: windows(x, 3, 2, 1, fill=-np.inf).max((-1, -2)),
    ),
    "rows": (
        *(k.RowKernel, (5,), {}),
        lambda x: ops.softmax(ops.layer_norm(ops.take(TABLE, (x * 3).astype(np.int64)))),
        lambda x: softmax(layer_norm(TABLE[(x * 3).astype(np.int64)])),
    ),
    "scan": (k.SerialKernel, (6, 3), {}, lambda x: ops.cumsum(x, 0), lambda x: x.cumsum(0)),
    "sort": (
        *(k.SortKernel, (3, 70), {}),
        lambda x: ops.top_k(x, 20)[1],
        lambda x: np.argsort(-x)[:, :20],
    ),
    "suppression": (k.SuppressionKernel, (30,), {}, suppressed, first_of_each_box),
    "convolution": (
        *(k.MatmulKernel, (1, 8, 5, 4), {}),
        lambda x: ops.conv(x, FILTERS, padding=1, strides=2),
        lambda x: conv(x, FILTERS, padding=1, strides=2),
    ),
    "chain": (
        *(k.ChainKernel, (9, 32), {}),
        lambda x: ops.tanh(x @ UP + BIAS) @ DOWN,
        lambda x: np.tanh(x @ UP + BIAS) @ DOWN,
    ),
    "gate": (k.MatmulKernel, (1, 32), GPU, *[lambda x: np.tanh(x @ GATE) * (x @ UP)] * 2),
    "sum": (
        *(k.MatmulSumKernel, (1, 8, 4, 4), HALF),
        lambda x: ops.conv(x, FILTERS, padding=1) + ops.conv(x, SHORTCUT),
        lambda x: conv(x, FILTERS, padding=1) + conv(x, SHORTCUT),
    ),
    "folded norm": (k.ChunkStore, (8, 32), HALF, folded_norm, lambda x: folded_norm(x, layer_norm)),
    "attention": (k.AttentionKernel, (10, 64), {}, attend, attend_plainly),
    "projected attention": (
        *(k.ProjectedAttentionKernel, (10, 64), HALF),
        *(attend, attend_plainly),
    ),
}


@pytest.fixture(autouse=True)
def _nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(Scheduler, "prepare", lambda *_: None)


@pytest.mark.parametrize("case", CASES)
def test_pseudocode_computes_what_the_model_does(case, randn):
    kind, shape, options, function, reference = CASES[case]
    x = randn(*shape)
    plan = jitnn.compile(function, x, **{"device": "cpu", **options}).plan({"x": x})

    assert any(isinstance(term, kind) for term in walk(each.loops for each in plan.kernels))
    assert all(len(pseudocode(each.loops).splitlines()) <= 25 for each in plan.kernels)
    expected = reference(x)
    found = interpreted(plan, x).reshape(expected.shape)
    assert_close(found, expected, 1e-2 if options is HALF else None)


def test_a_long_expression_is_no_limit(randn):
    def iterate(x):
        for _ in range(300):
            x = np.sin(x) + 0.25
        return x

    x = randn(3)
    plan = jitnn.compile(iterate, x, device="cpu").plan({"x": x})
    assert max(len(line) for y in plan.kernels for line in pseudocode(y.loops).splitlines()) <= 100
    assert_close(interpreted(plan, x), iterate(x))
