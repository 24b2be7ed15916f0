"""Each case applies a family of operators at awkward sizes, in one module."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import jitnn
from tests.pytorch.harness import Compiled, Function, assert_same, attentions

CASES = {}


def case(make_inputs):
    def register(function):
        CASES[function.__name__] = function, make_inputs
        return function

    return register


def integers(*shape, low=-9, high=9, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


@case(lambda: [torch.cat([randn(31) * 3, torch.tensor([0, math.inf, -math.inf, math.nan])])])
def activations(x):
    finite = x.nan_to_num(0, 9, -9)
    plain = [x.relu(), x.sigmoid(), x.tanh(), x.sign(), x.round(), x.isfinite(), x.clamp(-1, 2)]
    smooth = [F.gelu, F.silu, F.mish, F.elu, F.hardswish, F.softplus, F.logsigmoid, F.leaky_relu]
    return [*plain, *(f(finite) for f in smooth), F.gelu(finite, approximate="tanh")]


@case(lambda: [integers(3, 7), integers(7, low=1, dtype=torch.uint8), randn(3, 1).half()])
def promotion(a, b, h):
    flag, wide = a > 0, torch.tensor(0.1, dtype=torch.float64)
    whole = [a + b, b - 9, b * 200, a // b, a % -4, a.fmod(b), a**2, flag + flag, flag * 3, a << 2]
    mixed = [a / b, a * 0.5, a.exp(), h + a, h * wide, a.div(b, rounding_mode="trunc"), 2 - h]
    return [*whole, *mixed, a < 0.5, b == a, ~flag, torch.where(flag, b, 1.5), a.logical_and(h)]


@case(lambda: [(randn(33) * 100).half(), randn(5, 33).bfloat16()])
def halves(h, b):
    """A scalar too small for float16 must not be rounded to it."""
    return h * 1e-8 * 6e4 * 100, h / 1e5, b.sum(-1), b.softmax(-1), F.layer_norm(b, [33]), b @ b.T


@case(lambda: [randn(3, 5, 37), integers(4, 9, dtype=torch.int8)])
def reductions(x, n):
    sums = [x.sum(), x.mean((0, 2)), x.var(1), x.std(-1, correction=0), x.logsumexp(1), n.sum(1)]
    extremes = [*x.max(1), x.amin((0, 1), True), x.argmax(), (n > 7).any(0), *n.cummax(1)]
    return *sums, *extremes, x.cumsum(2), x.log_softmax(1), F.normalize(x), x.sum().softmax(0)


@case(lambda: [randn(3, 71)])
def orders(x):
    edges = torch.linspace(-1, 1, 5)
    return *x.topk(4), *x.sort(0, True), *x.median(1), torch.bucketize(x, edges), x.histc(5, -1, 1)


@case(lambda: [randn(3, 5, 7)])
def views(x):
    moved = [x.permute(2, 0, 1).flatten(1), x[1, ::2, -3:], x.flip(0, 2), x.roll(2, 1), x.tril(-1)]
    parts = [*x.chunk(2, 2), x.unbind(1)[3], x.unfold(2, 3, 2), x.diagonal(1, 2, 1), x[:, 5:]]
    grown = [x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 1), torch.cat([x, x[..., :2].int()], -1)]
    pads = [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")]
    strided = x.mT.as_strided((4, 3), (9, 2), 1)
    return *moved, *parts, *grown, *pads, F.pad(x, (1, -2, 0, 3), value=2), strided


@case(lambda: [randn(4, 5, 6), integers(3, 2, low=-4, high=4), integers(4, 2, 6, low=0, high=5)])
def indexing(x, i, j):
    read = [x[i], x[i, :, i], x[:, i, i[0]], x.gather(1, j), F.embedding(j, x[0]), F.one_hot(j, 5)]
    written = [
        x.scatter(1, j, 2.0),
        x.scatter_add(1, j, x),
        x.scatter_reduce(1, j, x, "mean", include_self=False),
        x.scatter_reduce(1, j, x, "amax"),
        x.index_put([i], x[0], accumulate=True),
        x.masked_fill(x > 0, -math.inf),
    ]
    return *read, *written, F.embedding_bag(j[0], x[0])


@case(lambda: [randn(5, 7)])
def sizes_from_data(x):
    return x[x > 0.3] * 2, (x > 1).nonzero(), x.long().unique()


@case(lambda: [randn(5, 7)])
def writes_through_views(x):
    y = x * 2
    row = y[1]
    y[:, ::3] += 1
    y.T[2:4].relu_()
    y[y < -1] = 0
    return y, row


@case(lambda: [randn(2, 9, 33), randn(17, 33), randn(17)])
def products(x, w, b):
    scaled = torch.addmm(b, x[0], w.T, beta=0.5, alpha=2)
    summed = torch.einsum("bik,jk,j->bji", x, w, b)
    return F.linear(x, w, b), x @ x.mT, x @ w[0], scaled, summed, torch.cdist(x, w, p=1)


@case(lambda: [randn(2, 6, 11, 9), randn(6, 3, 3, 2), randn(6)])
def convolutions(x, w, b):
    return (
        F.conv2d(x, w, b, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        F.conv1d(x[0, :3, 0], w[..., 0], padding="same"),
        F.conv_transpose2d(x, w, b, stride=2, padding=1, output_padding=(1, 0), groups=2),
    )


@case(lambda: [randn(2, 3, 11, 8)])
def pools(x):
    return (
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        *F.adaptive_max_pool2d(x[0], (4, 3), return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (2, 3), padding=1, count_include_pad=False),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (4, 2)),
    )


@case(lambda: [randn(2, 4, 5, 7), randn(2, 3, 4, 2)])
def resampling(x, grid):
    return (
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, (8, 4), mode="bilinear"),
        F.interpolate(x, (3, 9), mode="bicubic", align_corners=True),
        F.grid_sample(x, grid, align_corners=False),
        F.pixel_shuffle(x, 2),
    )


@case(lambda: [randn(2, 6, 7) * 3 + 1, randn(6), randn(7)])
def norms(x, c, w):
    return (
        F.layer_norm(x, [6, 7]),
        F.rms_norm(x, [7], w),
        F.group_norm(x, 3, c, -c),
        F.instance_norm(x, weight=c),
        F.batch_norm(x, c, c.abs(), c, eps=0.1),
        F.batch_norm(x, None, None, c, training=True),
    )


@pytest.mark.parametrize("name", CASES)
def test_operators_on_the_cpu(name):
    check_case(name, "cpu")


@pytest.mark.parametrize("name", ["activations", "promotion", "halves", "norms", "pools"])
def test_operators_as_cuda(name, gpu_device):
    check_case(name, gpu_device)


def check_case(name, device):
    function, make_inputs = CASES[name]
    inputs = make_inputs()

    engine = jitnn.compile(Function(function), *inputs, device=device)

    assert_same(tuple(engine(*inputs)), function(*inputs))


@pytest.mark.parametrize("name", ["promotion", "products", "convolutions", "pools", "norms"])
def test_the_operators_that_torch_compile_hands_over(name):
    function, make_inputs = CASES[name]
    inputs = make_inputs()

    assert_same(Compiled(function, fullgraph=True)(*inputs), function(*inputs))


def hiding_a_whole_row():
    mask = torch.rand(2, 1, 9, 13) > 0.3
    mask[1, :, 4] = False
    return mask


@pytest.mark.parametrize(
    ("key_heads", "make_mask", "named"),
    [
        (6, hiding_a_whole_row, {}),
        (6, lambda: randn(6, 9, 13), {"scale": 0.7}),
        (2, lambda: None, {"is_causal": True, "enable_gqa": True}),
    ],
    ids=["bool mask", "float mask", "causal and grouped"],
)
def test_attention_is_one_kernel(device, key_heads, make_mask, named):
    inputs = [randn(2, 6, 9, 24), randn(2, key_heads, 13, 24), randn(2, key_heads, 13, 24)]
    inputs += [] if (mask := make_mask()) is None else [mask]
    module = Function(lambda *x: F.scaled_dot_product_attention(*x, **named))

    engine = jitnn.compile(module, *inputs, device=device)

    kernels = engine.plan({f"x{i}": x for i, x in enumerate(inputs)}).kernels
    assert len(kernels) == attentions(kernels) == 1
    assert_same(engine(*inputs), module(*inputs))
