"""A plan holds every branch and loop body that a call's shapes allow."""

import json
import time

import numpy as np
import pytest

import jitnn
from jitnn.compiler.stages import StageBuilder
from jitnn.compiler.tracing import StagedTrace
from jitnn.runtime.executor import Executor
from tests.onnx.models import assert_same, oracle, parsed

ZERO, ONE = np.float32(0), np.float32(1)


@pytest.fixture
def built(monkeypatch):
    """The stages that the compiler makes."""
    stages, publish = [], StageBuilder.publish

    def noted(self, choice, stage):
        publish(self, choice, stage)
        stages.append(stage)

    monkeypatch.setattr(StageBuilder, "publish", noted)
    return stages


def agrees(engine, model, *feeds):
    session = oracle(model)
    for feed in feeds:
        for found, wanted in zip(engine.run(feed).values(), session.run(None, feed), strict=True):
            assert_same(found, wanted)


def either(result, condition, then, otherwise):
    """Each side is the text of nodes whose last gives `r`."""
    sides = [x.replace("r =", f"{result}_{n} =") for n, x in enumerate((then, otherwise))]
    return f"""{result} = If({condition}) <
        then_branch = a () => ({result}_0) {{ {sides[0]} }},
        else_branch = b () => ({result}_1) {{ {sides[1]} }}>"""


def chain(count, then="r = Sin(X)", otherwise="r = Cos(X)", size="n", **weights):
    """Branches in a row, each chosen by an element of `flags`."""
    nodes = [
        f"at{n} = Constant<value_int={n}>() c{n} = Gather(flags, at{n})"
        + either(f"x{n + 1}", f"c{n}", *(x.replace("X", f"x{n}") for x in (then, otherwise)))
        for n in range(count)
    ]
    inputs = f"float[{size}] x0, bool[{count}] flags"
    return parsed(f"g ({inputs}) => (float[m] x{count}) {{ {' '.join(nodes)} }}", **weights)


def flagged(x, count, ways):
    flags = np.random.default_rng(0).random((ways, count)) < 0.5
    return [{"x0": x, "flags": row} for row in (np.ones(count, bool), *flags, ~flags[0])]


def test_compile_builds_both_sides_and_runs_nothing(device, randn, built, monkeypatch):
    model = chain(3, size=5)
    with monkeypatch.context() as patch:
        patch.delattr(Executor, "_link")
        engine = jitnn.compile(model, device=device, cache=False)
    stages, kernels = len(built), engine.stats.kernels_compiled

    agrees(engine, model, *flagged(randn(5), 3, 12))
    assert (len(built), engine.stats.kernels_compiled) == (stages, kernels)


def test_a_chain_of_branches_costs_twice_its_length(randn, built):
    model = chain(24)
    first, *later = flagged(randn(5), 24, 20)
    engine = jitnn.compile(model, device="cpu", cache=False)
    agrees(engine, model, first)
    stages = len(built)

    agrees(engine, model, *later)
    assert len(built) == stages <= 2 * 3 * 24


def test_sides_of_different_shapes_are_not_all_built_ahead(randn, built):
    model = chain(14, "r = Concat<axis=0>(X, one)", size=3, one=ONE[None])
    engine = jitnn.compile(model, device="cpu", cache=False)

    assert len(built) < 40
    agrees(engine, model, *flagged(randn(3), 14, 4))


def test_declared_ranges_cover_both_sides(randn, built):
    model = chain(2, "r = Softmax<axis=0>(X)")
    engine = jitnn.compile(model, device="cpu", shapes={"n": (1, 5000)}, cache=False)
    stages = len(built)

    for size in (1, 2, 70, 5000):
        agrees(engine, model, *flagged(randn(size), 2, 6))
    assert len(built) == stages


@pytest.mark.parametrize("count", [1, 3])
def test_an_invalid_side_fails_only_when_it_is_taken(count, randn, monkeypatch):
    model = chain(count, otherwise="r = Add(X, four)", four=randn(4))
    engine, good = jitnn.compile(model, device="cpu"), np.ones(count, bool)
    agrees(engine, model, {"x0": randn(5), "flags": good})

    with monkeypatch.context() as patch:
        patch.delattr(StagedTrace, "__init__")  # It is not tried again.
        agrees(engine, model, {"x0": randn(6), "flags": good})
    bad = np.arange(count) < count - 1
    with pytest.raises(jitnn.ShapeError, match="Add"):
        engine(randn(5), bad)
    agrees(engine, model, {"x0": randn(4), "flags": bad}, {"x0": randn(5), "flags": good})


def test_an_unsupported_side_fails_only_when_it_is_taken(randn):
    too_long = """none = SequenceEmpty()
        all = Loop(many, , none) <body = c (int64 i, bool on, seq(float) s) => (bool on, t) {
            t = SequenceInsert(s, X)
        }>
        r = ConcatFromSequence<axis=0>(all)"""
    model = chain(1, otherwise=too_long, size=3, many=np.array(20_000))
    engine = jitnn.compile(model, device="cpu")

    agrees(engine, model, {"x0": randn(3), "flags": np.array([True])})
    with pytest.raises(jitnn.UnsupportedError, match="at most 10,000 times"):
        engine(randn(3), [False])


def test_sides_join_with_sizes_that_only_they_know(device, randn):
    kept = "keep = Greater(X, zero) r = Compress(X, keep)"
    others = "keep = Less(X, one) less = Sub(X, one) r = Compress(less, keep)"
    model = chain(3, kept, others, zero=ZERO, one=ONE)

    engine = jitnn.compile(model, device=device)
    agrees(engine, model, *flagged(2 * randn(40), 3, 8), *flagged(2 * randn(7), 3, 3))


def test_sides_may_give_inputs_constants_repeats_and_sequences(device, randn):
    model = parsed(
        """g (float[n] x, bool p, bool q) => (float[n] y) {
            e = If(p) <then_branch = a () => (t) { t = Exp(x) },
                       else_branch = b () => (f) { f = Neg(x) }>
            later = Tanh(e)
            u, v, w = If(q) <
                then_branch = c () => (t1, t2, t3) {
                    t1 = Identity(x) t2 = Identity(x) t3 = Identity(one)
                },
                else_branch = d () => (f1, f2, f3) {
                    f1 = Sin(later) f2 = Identity(e) f3 = ReduceMax<keepdims=0>(x)
                }>
            parts = If(q) <then_branch = i () => (s) { s = SequenceConstruct(u, v) },
                           else_branch = j () => (z) { z = SequenceConstruct(later) }>
            last = SequenceAt(parts, end)
            again = Sin(later)
            y = Sum(u, v, w, x, last, again)
        }""",
        one=ONE,
        end=np.array(-1),
    )
    flags = np.array(True), np.array(False)
    feeds = [{"x": randn(6), "p": p, "q": q} for p in flags for q in flags]
    agrees(jitnn.compile(model, device=device), model, *feeds)


def test_a_value_from_before_a_join_is_computed_once(randn):
    model = parsed(
        f"""g (float[2, 8] x, bool p, bool q) => (float[2, 8] y) {{
            {either("e", "p", "r = Exp(x)", "r = Neg(x)")}
            skip = MatMul(e, w)
            {either("side", "q", "r = Sin(skip)", "r = Cos(skip)")}
            y = Add(side, skip)
        }}""",
        w=randn(8, 8),
    )
    feed = {"x": randn(2, 8), "p": np.array(True), "q": np.array(False)}
    engine = jitnn.compile(model, device="cpu")

    agrees(engine, model, feed)
    assert sum("MatMul" in kernel.ops for kernel in engine.plan(feed).kernels) == 1


WHILE = f"""g (float[3] x, bool go) => (float[3] y) {{
    grown = Loop(, go, x) <body = body (int64 i, bool c, float[3] v) => (bool d, float[3] u) {{
        least = ReduceMin<keepdims=0>(v)
        negative = Less(least, zero)
        {either("w", "negative", "r = Abs(v)", "r = Add(v, v)")}
        peak = ReduceMax<keepdims=0>(w)
        d = Less(peak, limit)
        {either("u", "d", "r = Add(w, one)", "r = Sqrt(w)")}
    }}>
    y = Tanh(grown)
}}"""


def test_a_loop_that_is_not_entered_has_its_body_built(device, built):
    model = parsed(WHILE, zero=ZERO, one=ONE, limit=20 * ONE)
    engine = jitnn.compile(model, device=device, cache=False)
    stages = len(built)

    starts = np.float32([[1, 2, 3], [-1, 2, 3], [30, 1, 1], [-30, 1, 1]])
    agrees(engine, model, *[{"x": x, "go": np.array(go)} for go in (False, True) for x in starts])
    assert len(built) == stages


def test_branches_after_a_size_are_built_once_it_is_known(built):
    model = parsed(
        f"""g (float[4] x, bool p) => (float[m] y) {{
            keep = Greater(x, zero)
            kept = Compress(x, keep)
            {either("y", "p", "r = Exp(kept)", "r = Neg(kept)")}
        }}""",
        zero=ZERO,
    )
    engine, x = jitnn.compile(model, device="cpu", cache=False), np.float32([1, -1, 2, 3])
    agrees(engine, model, {"x": x, "p": np.array(True)})
    stages, feed = len(built), {"x": x, "p": np.array(False)}

    agrees(engine, model, feed)
    assert len(built) == stages
    assert engine.plan(feed).others.kernels[-1].ops[-1] == "Exp"


def test_a_side_and_what_follows_draw_different_random_numbers():
    drawn = "r = RandomUniform<shape=[8]>()"
    sides = either("e", "p", drawn, drawn), either("side", "q", drawn, drawn)
    model = parsed(
        f"""g (bool p, bool q) => (float[8] e, float[8] side, float[8] after) {{
            {" ".join(sides)}
            after = RandomUniform<shape=[8]>()
        }}"""
    )
    engine = jitnn.compile(model, device="cpu")
    for p, q in np.ndindex(2, 2):
        assert len(np.unique(engine(bool(p), bool(q)), axis=0)) == 3


def test_the_disk_cache_holds_sides_that_no_call_took(tmp_path, randn, monkeypatch):
    model, path = chain(24), tmp_path / "chain.onnx"
    path.write_bytes(model.SerializeToString())
    time.sleep(0.03)  # A file that is newer than that could still change unseen.
    first, *later = flagged(randn(5), 24, 6)
    with jitnn.compile(path, device="cpu", cache=tmp_path / "cache") as engine:
        engine.run(first)

    monkeypatch.delattr(StageBuilder, "stage")
    engine = jitnn.compile(path, device="cpu", cache=tmp_path / "cache")
    agrees(engine, model, *later)
    assert engine.stats.kernels_compiled == 0


def test_reports_show_the_side_that_is_not_taken(randn):
    engine, feed = jitnn.compile(chain(1), device="cpu"), flagged(randn(5), 1, 1)[0]
    plan, report = engine.plan(feed), engine.explain(feed)

    assert plan.kernels[-1].ops == ("Sin",)
    assert [kernel.ops for kernel in plan.others.kernels] == [("Cos",)]
    assert [kernel.ops for kernel in report.other_kernels] == [["Cos"]]
    assert "Cos" in str(report) and "Cos" in report.to_html()
    data = json.loads(json.dumps(report.to_dict()))
    assert data["sources"][data["other_kernels"][0]["source"]] == plan.others.kernels[0].source


def test_a_saved_engine_has_the_kernels_of_both_sides(tmp_path, randn):
    model = chain(2)
    first, *later = flagged(randn(5), 2, 6)
    engine = jitnn.compile(model, device="cpu", cache=False)
    engine.run(first)
    engine.save(tmp_path / "chain.jitnn")

    loaded = jitnn.load(tmp_path / "chain.jitnn", trusted=True, device="cpu", cache=False)
    agrees(loaded, model, *later)
    assert loaded.stats.kernels_compiled == 0


@pytest.mark.parametrize("limit", [None, 1 << 24])
def test_only_the_taken_side_has_weights_on_the_gpu(gpu_device, randn, limit):
    weights = {"a": randn(300, 300), "b": randn(300, 300)}
    model = chain(1, "r = MatMul(X, a)", "r = MatMul(X, b)", size=300, **weights)
    engine = jitnn.compile(model, device=gpu_device, memory_limit=limit)
    kernels = engine.stats.kernels_compiled

    agrees(engine, model, {"x0": randn(300), "flags": np.array([True])})
    assert weights["a"].nbytes <= engine.stats.bytes_to_device < 2 * weights["a"].nbytes
    agrees(engine, model, {"x0": randn(300), "flags": np.array([False])})
    assert engine.stats.kernels_compiled == kernels


def test_random_numbers_depend_on_neither_earlier_calls_nor_other_nodes():
    model = parsed(
        f"""g (float[n] x, bool p, bool q) => (float[8] a, float[8] b, float[?] kept) {{
            {either("e", "p", "r = Exp(x)", "r = Neg(x)")}
            {either("s", "q", "r = Sin(e)", "r = Cos(e)")}
            a = RandomUniform<shape=[8]>()
            least = ReduceMin<keepdims=0>(a)
            keep = Greater(s, least)
            kept = Compress(s, keep)
            b = RandomUniform<shape=[8]>()
        }}"""
    )

    def drawn_last(*calls):
        engine = jitnn.compile(model, device="cpu", cache=False)
        for size, holds in calls:
            feed = {"x": np.ones(size, np.float32), "p": np.array(holds), "q": np.array(holds)}
            found = engine.run(feed | {"jitnn.seed": np.array(7, np.uint64)})
        return [*found["a"], *found["b"]]

    first = drawn_last((5, True))
    assert len(set(first)) == 16
    assert drawn_last((1, False), (5, True)) == drawn_last((5000, True), (5, False)) == first


def test_a_long_unrolled_loop_waits_for_a_call_that_reaches_it(randn, built):
    gathering = """none = SequenceEmpty()
        all = Loop(many, , none) <body = c (int64 i, bool on, seq(float) s) => (bool on, t) {
            t = SequenceInsert(s, X)
        }>
        r = ConcatFromSequence<axis=0>(all)"""
    model = chain(1, "r = Neg(X)", gathering, size=2, many=np.array(300))
    engine = jitnn.compile(model, device="cpu", cache=False)

    assert len(built) == 2
    agrees(engine, model, *flagged(randn(2), 1, 1))
    assert len(built) == 3


def test_a_state_that_doubles_is_not_batched_on_the_gpu(gpu_device, randn, built):
    model = parsed(
        """g (float[n] x, int64 trips) => (float[?] y) {
            y = Loop(trips, , x) <body = b (int64 i, bool on, float[?] v) => (bool on, float[?] u) {
                u = Concat<axis=0>(v, v)
            }>
        }"""
    )
    engine = jitnn.compile(model, device=gpu_device, cache=False)

    agrees(engine, model, {"x": randn(3), "trips": np.array(5)})
    assert not any(getattr(stage.exit, "batches", ()) for stage in built)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (
            17,
            """all = SplitToSequence(x)
            each = SequenceMap<body = b (float[1, 3, 2] a) => (z) { z = RandomUniformLike(a) }>(all)
            y = ConcatFromSequence<axis=0>(each)""",
        ),
        (
            8,
            """y = Scan<num_scan_inputs=1,
                body = b (float[2] a) => (float[2] z) { z = RandomUniformLike(a) }>("", x)""",
        ),
    ],
)
def test_each_run_of_a_body_draws_its_own_random_numbers(opset, nodes):
    model = parsed(f"g (float[2, 3, 2] x) => (float[2, 3, 2] y) {{ {nodes} }}", opset)
    feed = {"x": np.zeros((2, 3, 2), np.float32), "jitnn.seed": np.array(7, np.uint64)}

    assert len(np.unique(jitnn.compile(model, device="cpu").run(feed)["y"])) == 12


def test_an_untaken_side_outlives_the_cache(gpu_device, randn, tmp_path):
    weights = {"a": randn(300, 300), "b": randn(300, 300)}
    model = chain(1, "r = MatMul(X, a)", "r = MatMul(X, b)", size=300, **weights)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    time.sleep(0.05)  # A file that is newer than that is not cached.
    then, otherwise = ({"x0": randn(300), "flags": np.array([x])} for x in (True, False))
    with jitnn.compile(path, device=gpu_device, cache=tmp_path / "cache") as first:
        first.run(then)

    engine = jitnn.compile(path, device=gpu_device, cache=tmp_path / "cache")
    agrees(engine, model, then)
    large = [x for x in (tmp_path / "cache").iterdir() if x.stat().st_size > 2 * 300 * 300 * 4]
    for entry in large:
        entry.write_bytes(b"")

    assert large
    agrees(engine, model, otherwise)
