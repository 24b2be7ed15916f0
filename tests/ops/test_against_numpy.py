"""Each op three ways: its definition folded at compile time, and its kernel on each device."""

import math

import numpy as np
import pytest

from jitnn import ops
from tests import support
from tests.support import run
from tests.tolerances import assert_close

erf = np.vectorize(math.erf)
RNG = np.random.default_rng(1)
X = RNG.standard_normal((3, 5, 7)).astype(np.float32)
Y = RNG.standard_normal((5, 1)).astype(np.float32)
WHOLE = RNG.integers(-9, 10, (3, 5, 7)).astype(np.int32)
NONZERO = np.array([-4, -3, -1, 1, 2, 3, 7], np.int32)
PICKS = RNG.integers(-5, 5, (3, 2, 7))
IMAGE = RNG.standard_normal((1, 4, 7, 6)).astype(np.float32)
FILTERS = RNG.standard_normal((6, 2, 3, 2)).astype(np.float32)
GEOMETRY = {"strides": (2, 1), "padding": [(1, 0), (2, 1)], "dilations": (1, 2)}


def scattered(x, picks):
    result, (i, _, k) = x.copy(), np.indices(picks.shape)
    np.add.at(result, (i, picks, k), 1.5)
    return result


def attention(q, mask):
    scores = np.where(mask & np.tri(5, dtype=bool), q @ q.mT / math.sqrt(7), -np.inf)
    return np.nan_to_num(support.softmax(scores)) @ q


CASES = {
    "gelu": (ops.gelu, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, X),
    "tanh gelu": (
        lambda x: ops.gelu(x, "tanh"),
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        X,
    ),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x)), X * 20),
    "softplus": (ops.softplus, lambda x: np.logaddexp(x, 0), X * 80),
    "sign": (ops.sign, np.sign, WHOLE),
    "clip": (lambda x, y: ops.clip(x, y, 0.5), lambda x, y: np.clip(x, y, 0.5), X, Y),
    "root": (lambda x: abs(x) ** -0.5, None, X),
    "floor divide": (lambda a, b: a // b, None, WHOLE, NONZERO),
    "float floor divide": (lambda a, b: a // b, None, X, Y),
    "mod": (lambda a, b: a % b, None, WHOLE, NONZERO),
    "true divide": (lambda a, b: a / b, None, WHOLE, NONZERO),
    "integer power": (lambda a, b: a ** (abs(b) * 43), None, WHOLE, NONZERO),
    "comparisons": (lambda x, y: ((x > y) & (x != 0)) ^ ~(y <= 0.3), None, X, Y),
    "basic indexing": (lambda x: x[1:, None, ..., ::-2][:, :, -1], None, X),
    "array indexing": (lambda x, i: x[:, i[0, 0], i[1]], None, X, PICKS),
    "arrays parted by an empty ellipsis": (
        lambda x, i: ops.getitem(x, (slice(None), i[0, 0], ..., i[1, 0])),
        lambda x, i: x[:, i[0, 0], ..., i[1, 0]],
        X,
        PICKS,
    ),
    "reshape": (lambda x: x.transpose(2, 0, 1).reshape(-1, 3).T, None, X),
    "stack": (lambda x: ops.stack([x, -x], -2), lambda x: np.stack([x, -x], -2), X),
    "crop and pad": (
        lambda x: ops.pad(x, [(0, 0), (-1, 2), (3, -2)], 9),
        lambda x: np.pad(x[:, 1:, :-2], [(0, 0), (0, 2), (3, 0)], constant_values=9),
        X,
    ),
    "take": (lambda x, i: ops.take(x, i[0], 1), lambda x, i: np.take(x, i[0], 1), X, PICKS),
    "take along": (
        lambda x, i: ops.take_along_axis(x, i, 1),
        lambda x, i: np.take_along_axis(x, i, 1),
        X,
        PICKS,
    ),
    "scatter": (lambda x, i: ops.put_along_axis(x, i, 1.5, 1, "add"), scattered, X, PICKS),
    "cumprod": (lambda x: ops.cumprod(x, 1), lambda x: np.cumprod(x, 1), X),
    "sum": (lambda x: x.sum((0, 2)), None, X),
    "count": (lambda x: (x > 0).sum(), None, X),
    "empty sum": (lambda x: x[:, :0].sum(1) + x[:, 0], None, X),
    "min": (lambda x: x.min(1, keepdims=True), None, WHOLE),
    "argmax ties": (lambda x: ops.argmax(x % 3, 2), lambda x: np.argmax(x % 3, 2), WHOLE),
    "softmax": (lambda x: ops.softmax(x * 60, 1), lambda x: support.softmax(x * 60, 1), X),
    "log softmax": (ops.log_softmax, lambda x: np.log(support.softmax(x)), X),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, 1), X * 300),
    "layer norm": (
        lambda x: ops.layer_norm(x, axis=(1, 2)),
        lambda x: support.layer_norm(x, (1, 2)),
        X,
    ),
    "rms norm": (ops.rms_norm, lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5), X),
    "batched matmul": (lambda x: x[:, None] @ x.mT, None, X),
    "vector products": (lambda x: x[0, :, 0] @ x @ x[1, 1], None, X),
    "integer matmul": (lambda x: x @ x[0].T, None, WHOLE),
    "empty matmul": (lambda x: x[..., :0] @ x[0, :0], None, X),
    "conv": (
        lambda x: ops.conv(x, FILTERS, groups=2, **GEOMETRY),
        lambda x: support.conv(x, FILTERS, 2, **GEOMETRY),
        IMAGE,
    ),
    "max pool": (
        lambda x: ops.max_pool(x, 3, **GEOMETRY),
        lambda x: support.windows(x, 3, fill=-np.inf, **GEOMETRY).max((4, 5)),
        IMAGE,
    ),
    "average pool": (
        lambda x: ops.average_pool(x, 3, **GEOMETRY),
        lambda x: np.nanmean(support.windows(x, 3, fill=np.nan, **GEOMETRY), (4, 5)),
        IMAGE,
    ),
    "attention": (
        lambda q, m: ops.attention(q, q, q, m, causal=True),
        attention,
        X,
        np.less(Y.T, Y[0]),
    ),
}


def expected(name):
    function, reference, *inputs = CASES[name]
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    with np.errstate(invalid="ignore"):
        return (reference or function)(*wide)


@pytest.mark.parametrize("name", CASES)
def test_kernel(device, name):
    function, _, *inputs = CASES[name]
    assert_close(run(function, *inputs, device=device)[0], expected(name))


@pytest.mark.parametrize("name", CASES)
def test_folded_definition(name):
    function, _, *inputs = CASES[name]
    result, kernels = run(lambda: function(*map(ops.constant, inputs)), device="cpu")
    assert_close(result, expected(name))
    if name not in ("scatter", "cumprod"):
        assert [kernel.name for kernel in kernels] == ["k_copy"]
