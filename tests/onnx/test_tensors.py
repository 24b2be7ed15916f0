import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import jitnn
from jitnn.ops.sorting import top_k
from tests.onnx.models import Fixed, assert_same, check, check_node, ints, node_model, parsed


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize(
    ("length", "k", "largest"), [(9, 1, 1), (64, 64, 0), (65, 65, 1), (700, 5, 0), (700, 150, 1)]
)
def test_top_k_keeps_ties_in_order(randn, dtype, length, k, largest):
    x = (randn(2, length, 3) * 9).round().astype(dtype)
    check_node("TopK", [x, ints(k)], [dtype, "i8"], axis=1, largest=largest)


@pytest.mark.parametrize(("dtype", "k", "largest"), [("i8", 2, 1), ("f4", 7, 0), ("f4", 40, 1)])
def test_top_k_of_long_rows(device, randn, dtype, k, largest):
    x = (randn(4, 4099) * 3).round().astype(dtype)
    x[1], x[2] = np.arange(4099), 0
    x[3, 3:] = np.nan if dtype == "f4" else np.iinfo(dtype).max
    engine = jitnn.compile(
        lambda x: top_k(x, k, largest=largest)[1], x, device=device, shapes={"x": [4, "n"]}
    )
    for part in (x, x[:, :4000]):
        ranks = np.unique(part, return_inverse=True)[1].reshape(part.shape)
        assert_same(engine(part), np.argsort(-ranks if largest else ranks, kind="stable")[:, :k])


def test_sort_puts_nan_last_at_dynamic_lengths(device, randn):
    model = parsed(
        "g (float[n] x) => (float[n] y, int64[n] i) { k = Shape(x)  y, i = TopK<largest=0>(x, k) }"
    )
    engine = jitnn.compile(model, device=device)
    for length in (7, 130, 200):
        x = randn(length)
        x[:6] = np.nan, np.inf, 0.0, -np.inf, -0.0, -np.nan
        assert_same(engine(x)[1], np.argsort(x, kind="stable"))


def test_data_dependent_sizes_change_from_call_to_call(device):
    model = parsed(
        """g (float[n, 3] x) => (int64[2, a] at, float[b] kept, float[c, 3] rows, int64[n] group) {
            at = NonZero(x)
            positive = Cast<to=9>(x)
            flat = Reshape(positive, all)
            kept = Compress(x, flat)
            rows, first, group = Unique<axis=0, sorted=0>(x)
        }""",
        all=np.array([-1]),
    )
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 2, (n, 3)) for n in (20, 31, 1)] + [np.zeros((4, 3))]
    check(model, *[{"x": x.astype("f4")} for x in arrays], device=device)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("i,j", [(3,), (4,)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
    ],
)
def test_einsum(randn, equation, shapes):
    operands = [randn(*shape) for shape in shapes]
    model, feed = node_model("Einsum", operands, equation=equation)
    assert_same(
        jitnn.compile(model, device="cpu")(**feed), np.asarray(np.einsum(equation, *operands))
    )


@pytest.mark.parametrize("length", [1, 7, 1100, 1031])
def test_fourier_transform(randn, length):
    x = randn(2, length, 2) / np.float32(length**0.5)
    model, feed = node_model("DFT", [x])
    expected = np.fft.fft(x.view(np.complex64), axis=1).astype(np.complex64).view("f4")
    assert_same(jitnn.compile(model, device="cpu")(**feed), expected)


def test_short_time_fourier_transform(randn):
    check_node("STFT", [randn(2, 100, 1), Fixed(7), Fixed(randn(20))])


def test_determinant_pivots(randn):
    x = randn(3, 5, 5)
    x[0, 0, 0], x[1, :, 2] = 0, 0
    check_node("Det", [x])


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("RNN", 1, {"clip": 0.7}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_stop_at_each_length(randn, kind, gates, attributes, direction):
    ways, size = 1 + (direction == "bidirectional"), 5
    weights = [Fixed(randn(ways, gates * size, n) / 2) for n in (3, size)]
    inputs = [randn(4, 3, 3), *weights, Fixed(randn(ways, 2 * gates * size))]
    inputs += [np.array([4, 0, 2], "i4"), randn(ways, 3, size)]
    inputs += [randn(ways, 3, size), Fixed(randn(ways, 3 * size))] if kind == "LSTM" else []
    outputs = ["f4"] * (3 if kind == "LSTM" else 2)
    check_node(kind, inputs, outputs, hidden_size=size, direction=direction, **attributes)


def test_unrolled_steps_share_kernels(device, randn):
    model = parsed(
        """g (float[32, 2, 3] x) => (float[t, 2, 2, 4] y, float[2, 2, 4] h) {
            y, h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r)
        }""",
        w=randn(2, 16, 3),
        r=randn(2, 16, 4) / 2,
    )
    feed = {"x": randn(32, 2, 3)}
    sources = [kernel.source for kernel in check(model, feed, device=device).plan(feed).kernels]
    assert len(set(sources)) < len(sources) / 4


@pytest.mark.parametrize(
    ("kind", "opset", "attributes"),
    [
        ("Clip", 7, {"min": -0.5}),
        ("Pad", 7, {"pads": [0, 1, 0, 2, 0, 1], "value": 2.0}),
        ("Slice", 9, {"starts": [1, -3], "ends": [9, -1], "axes": [0, 2]}),
        ("Unsqueeze", 11, {"axes": [-1, 0]}),
        ("ReduceSum", 11, {"axes": [0, 2], "keepdims": 0}),
        ("ReduceL2", 13, {}),
        ("LogSoftmax", 11, {}),
        ("Hardmax", 11, {}),
        ("Dropout", 7, {"ratio": 0.3}),
        ("Shrink", 9, {"bias": 0.2}),
    ],
)
def test_older_opsets_keep_their_meaning(randn, kind, opset, attributes):
    check_node(kind, [randn(3, 4, 5)], version=opset, **attributes)


def test_slice_backwards_from_before_the_start(randn):
    check_node("Slice", [randn(5), ints(-9), ints(-99), ints(0), ints(-1)])


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
def test_small_floats_round_as_ml_dtypes_does(device, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype("f4")
    x = halves[~np.isnan(halves)]
    model, _ = node_model(
        "Cast", [x], [dtype], 23, to=helper.np_dtype_to_tensor_dtype(dtype), saturate=0
    )
    narrowed = jitnn.compile(model, device=device)(x)
    np.testing.assert_array_equal(narrowed.astype("f4"), x.astype(dtype).astype("f4"))
    model, _ = node_model("Cast", [narrowed], version=23, to=1)
    np.testing.assert_array_equal(
        jitnn.compile(model, device=device)(narrowed), narrowed.astype("f4")
    )


def test_random_numbers_have_their_distributions(device):
    model = parsed(
        """g (float[1, 3] logits) => (float[n] a, float[n] b, float[n] c, int32[1, n] d) {
            a = RandomUniform<shape=[40000], low=2.0, high=4.0>()
            b = RandomNormalLike<mean=1.0, scale=3.0>(a)
            c = RandomNormalLike<mean=1.0, scale=3.0>(a)
            d = Multinomial<sample_size=40000>(logits)
        }"""
    )
    engine, logits = jitnn.compile(model, device=device), np.log(np.float32([[0.1, 0.2, 0.7]]))
    a, b, c, d = engine(logits)
    assert a.min() >= 2 and a.max() <= 4
    moments = [a.mean(), a.var(), b.mean(), b.std(), np.corrcoef(b, c)[0, 1]]
    np.testing.assert_allclose(moments, [3, 1 / 3, 1, 3, 0], atol=0.05)
    np.testing.assert_allclose(np.bincount(d[0]) / d.size, [0.1, 0.2, 0.7], atol=0.01)
    assert (engine(logits)[0] != a).any()
    first, again, other = (engine(logits, **{"jitnn.seed": seed})[0] for seed in (5, 5, 6))
    assert (first == again).all() and (first != other).any()


def test_a_mean_of_integers_does_not_overflow(device):
    model = parsed(
        "g (int32[2, 3] x) => (int32[2, 1] y) <int64[1] a = {1}> { y = ReduceMean(x, a) }"
    )
    x = np.int32([[2**31 - 1] * 3, [-7, 0, 0]])
    assert_same(jitnn.compile(model, device=device)(x), np.int32([[2**31 - 1], [-2]]))


@pytest.mark.parametrize("bias", [0.0, 1.5, 2.0])
@pytest.mark.parametrize("dtype", ["i1", "u1", "u4"])
def test_shrink_of_integers(device, dtype, bias):
    x = np.array([0, 1, 2, 3, 100, -1, -2, -3]).clip(np.iinfo(dtype).min).astype(dtype)
    check_node("Shrink", [x], [dtype], device=device, lambd=1.5, bias=bias)


@pytest.mark.parametrize("exponent", [np.int32([2**24 + 1]), ints(2**24 + 1)], ids=["fed", "fixed"])
def test_a_large_odd_power_keeps_the_sign(device, exponent):
    check_node("Pow", [np.float32([-1, 1, -np.inf]), exponent], device=device)
