import numpy as np
import pytest

import jitnn
from jitnn.frontends.onnx import interpreter
from jitnn.frontends.onnx.operators import control
from tests.onnx.models import check, parsed

ONE = np.array(1, "f4")


def test_each_branch_sees_outer_values(device, randn):
    model = parsed(
        """g (float[n] x) => (float[m] y) {
            e = Exp(x)
            total = ReduceSum<keepdims=0>(x)
            large = Greater(total, one)
            y = If(large) <
                then_branch = a () => (float[m] t) { t = Concat<axis=0>(e, x) },
                else_branch = b () => (float[m] f) { f = Sub(e, one) }>
        }""",
        one=ONE,
    )
    check(model, *[{"x": randn(n) + shift} for n in (3, 8) for shift in (5, -5)], device=device)


WHILE = """g (float[n] x, int64 most) => (float[m] grown, float[t] peaks) {
    peak = ReduceMax<keepdims=0>(x)
    go = Less(peak, limit)
    grown, peaks = Loop(most, go, x) <body =
    b (int64 i, bool c, float[k] v) => (bool d, float[j] w, float p) {
        twice = Add(v, v)
        w = Concat<axis=0>(twice, x)
        p = ReduceMax<keepdims=0>(w)
        d = Less(p, limit)
    }>
}"""


def test_a_loop_runs_as_long_as_its_data_says(device):
    model = parsed(WHILE, limit=20 * ONE)
    cases = [([1, 2], 99), ([7], 99), ([30, 1], 99), ([1, 2], 2), ([1, 2], 0), ([2, 1], 99)]
    check(
        model, *[{"x": np.float32(x), "most": np.array(most)} for x, most in cases], device=device
    )


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(control, "MAX_TRIPS", 5)
    engine = jitnn.compile(parsed(WHILE, limit=20 * ONE), device="cpu")
    with pytest.raises(jitnn.UnsupportedError, match=r"Loop for 'grown': .* at most 5 times"):
        engine(np.float32([0]), 1 << 62)
    assert engine(np.float32([7]), 9)[1].tolist() == [14, 28]


def test_nested_loops_share_one_limit(monkeypatch):
    monkeypatch.setattr(interpreter, "MAX_NODES", 50)
    model = parsed(
        """g (float x) => (float y) {
            y = Loop(nine, , x) <body = a (int64 i, bool c, float u) => (bool c, float v) {
                v = Loop(nine, , u) <body = b (int64 j, bool d, float w) => (bool d, float w) {}>
            }>
        }""",
        nine=np.array(9),
    )
    with pytest.raises(jitnn.UnsupportedError, match="at most 50 nodes"):
        jitnn.compile(model, device="cpu")


def test_scan_follows_its_axes_and_directions(randn):
    model = parsed(
        """g (float[2] start, float[2, n] x) => (float[2] end, float[2, n] y) {
            end, y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[-1],
                scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],
                body = b (float[2] s, float[2] v) => (float[2] t, float[2] u) {
                    t = Sub(v, s)
                    u = Mul(t, start)
                }>
        }"""
    )
    check(model, *[{"start": randn(2), "x": randn(2, n)} for n in (4, 1, 11)])


def test_sequences_pass_through_loops(randn):
    model = parsed(
        """g (float[n, 2] x) => (float[m, 2] y) {
            pieces = SplitToSequence(x, two)
            count = SequenceLength(pieces)
            none = SequenceEmpty()
            reversed = Loop(count, , none) <body =
            b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
                d = Identity(c)
                piece = SequenceAt(pieces, i)
                t = SequenceInsert(s, piece, zero)
            }>
            mapped = SequenceMap(reversed) <body =
                m (float[k, 2] p) => (float[k, 2] q) { q = Softmax<axis=0>(p) }>
            rest = SequenceErase(mapped)
            y = ConcatFromSequence<axis=0>(rest)
        }""",
        two=np.array(2),
        zero=np.array(0),
    )
    check(model, {"x": randn(7, 2)}, {"x": randn(4, 2)})


def test_local_functions_take_attributes(randn):
    model = parsed(
        """g (float[n] x) => (float[n] y) { h = local.Twice<slope=0.5>(x)  y = local.Leak(h) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (a) => (b) { h = local.Leak<rate: float = @slope>(a)  b = Add(h, h) }
        <domain: "local", opset_import: ["": 21]>
        Leak <rate: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @rate>(a) }"""
    )
    x = randn(9)
    np.testing.assert_allclose(jitnn.compile(model, device="cpu")(x), np.where(x < 0, x / 4, 2 * x))


def test_sizes_spelled_in_floats_stay_dynamic(randn):
    model = parsed(
        """g (float[n] x) => (float[m] head, float[n] ramp) {
            n = Shape(x)
            size = Cast<to=1>(n)
            more = Add(size, one)
            third = Div(more, three)
            whole = Ceil(third)
            end = Cast<to=7>(whole)
            head = Slice(x, zero, end)
            count = Squeeze(size)
            stop = Add(count, three)
            ramp = Range(three, stop, one)
        }""",
        one=ONE,
        three=3 * ONE,
        zero=np.array([0]),
    )
    engine = check(model, {"x": randn(10)})
    compiled = engine.stats.kernels_compiled
    for n in range(11, 17):
        head, ramp = engine(randn(n))
        assert (len(head), ramp.tolist()) == (n // 3 + 1, list(range(3, n + 3)))
    assert engine.stats.kernels_compiled == compiled
