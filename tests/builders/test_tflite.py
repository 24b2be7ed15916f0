"""TFLite files against LiteRT."""

import pickle
import time

import numpy as np
import pytest
from flatbuffers import flexbuffers

import jitnn
from jitnn import nnrt
from tests.builders.statuses import refused
from tests.builders.vectors import DATA

pytest.importorskip("ai_edge_litert")
from bench.tflite import gaps
from jitnn.frontends.tflite.builtins import BUILTINS, CUSTOM
from jitnn.reports.peers.with_litert import for_litert
from tests.builders import mutations
from tests.builders.flatbuffer import File, Tensor, litert, schema
from tests.builders.tflite_cases import (
    BOOL,
    CASES,
    IMAGE,
    STREAMING,
    F,
    X,
    case,
    ints,
    number,
    one_file,
    real,
    steps,
    weight,
)

COMPLEX_READERS = ("COMPLEX_ABS", "IMAG", "REAL")


def assert_matches_litert(path, inputs):
    found = jitnn.compile(path, device="cpu")(*inputs)
    for actual, expected in zip(
        found if isinstance(found, tuple) else [found], litert(path, inputs), strict=True
    ):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        step = 1 if actual.dtype in (np.int8, np.int16) else 1e-5
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-5, step)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_operator(case, tmp_path):
    assert_matches_litert(*one_file(tmp_path / "m.tflite", [case]))


def test_every_operator_has_a_test():
    in_graphs = {"IF", "WHILE", "STABLEHLO_COMPOSITE", "DENSIFY", "RFFT2D", *COMPLEX_READERS}
    assert {case[0] for case in (*CASES, *STREAMING)} | in_graphs == {*BUILTINS, *CUSTOM}


def quantised_layer(name, channels):
    shape = (3, 1, 1, channels) if name == "CONV_2D" else (3, channels)
    weights = steps(*shape, constant=True, scale=[0.002, 0.003, 0.004])
    bias = ints([-300, 0, 500])._replace(scale=np.float32(weights.scale) * 0.02)
    x, y = steps(1, 2, 2, channels, scale=0.02, zero=-5), steps(1, scale=0.05, zero=3)
    if name == "CONV_2D":
        return case(name, [x, weights, bias], "Conv2D", [y], strideW=1, strideH=1)
    return case(name, [x, weights, bias], "FullyConnected", [y])


@pytest.mark.parametrize("channels", [5, 130])
@pytest.mark.parametrize("name", ["CONV_2D", "FULLY_CONNECTED"])
def test_quantised_layers_run_on_integers_even_in_float16(tmp_path, name, channels):
    path, inputs = one_file(tmp_path / "m.tflite", [quantised_layer(name, channels)])
    assert_matches_litert(path, inputs)
    plain, half = (jitnn.compile(path, device="cpu", precision=p) for p in (None, "float16"))
    for engine in plain, half:
        kernels = engine.plan({"t0": inputs[0]}).kernels
        assert {k.loops.left.dtype.name for k in kernels if hasattr(k.loops, "left")} == {"int8"}
    np.testing.assert_array_equal(half(*inputs), plain(*inputs))


def test_weights_of_four_bits(tmp_path):
    file, codes = File(), np.arange(-7, 8, dtype=np.int8)
    packed = (codes[::2] & 15) | (np.append(codes[1::2], np.int8(0)) << 4)
    fields = {"type": schema.TensorType.INT4, "shape": [3, 5]}
    tensors = [x := real(2, 5), Tensor(packed, True, 0.25, fields=fields), F]
    file.subgraph(tensors, [("FULLY_CONNECTED", [0, 1], [2])], [0], [2])
    found = jitnn.compile(file.write(tmp_path / "m.tflite"), device="cpu")(x.data)
    np.testing.assert_allclose(found, x.data @ codes.reshape(3, 5).T / 4, atol=1e-5)


def test_sparse_weights_in_blocks(tmp_path):
    def level(size=0, **vectors):
        made = schema.DimensionMetadataT(format=int(bool(vectors)), denseSize=size)
        for field, values in vectors.items():
            setattr(made, field, schema.Int32VectorT(values))
            setattr(made, f"{field}Type", schema.SparseIndexVector.Int32Vector)
        return made

    levels = [level(3), level(arraySegments=[0, 2, 2, 3], arrayIndices=[0, 2, 1]), level(2)]
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    file, values = File(), weight(6, fields={"sparsity": sparsity, "shape": [3, 6]})
    operators = [("DENSIFY", [1], [2]), ("ADD", [0, 2], [3])]
    file.subgraph([x := real(3, 6), values, real(3, 6), F], operators, [0], [3])
    assert_matches_litert(file.write(tmp_path / "m.tflite"), [x.data])


@pytest.mark.parametrize("lengths", [[1, 8], [4, 4]])
def test_spectra(tmp_path, lengths):
    file, spectrum = File(), Tensor(np.zeros(1, np.complex64))
    tensors = [x := real(2, 3, 6), ints(lengths), spectrum, ints([2, -1]), spectrum, F, F, F]
    operators = [("RFFT2D", [0, 1], [2]), ("RESHAPE", [2, 3], [4])]
    operators += [(name, [4], [y]) for y, name in enumerate(COMPLEX_READERS, 5)]
    tensors += [F, spectrum, F]
    operators += [("CAST", [4], [8]), ("CAST", [0], [9]), ("COMPLEX_ABS", [9], [10])]
    file.subgraph(tensors, operators, [0], [5, 6, 7, 8, 10])
    assert_matches_litert(file.write(tmp_path / "m.tflite"), [x.data])


def test_magnitudes_whose_squares_are_out_of_range(tmp_path):
    file, x = File(), Tensor(np.float32([1e30, -1e-30, 3]))
    operators = [("CAST", [0], [1]), ("COMPLEX_ABS", [1], [2])]
    file.subgraph([x, Tensor(np.zeros(1, np.complex64)), F], operators, [0], [2])
    path = file.write(tmp_path / "m.tflite")
    (expected,) = litert(path, [x.data])
    np.testing.assert_array_equal(jitnn.compile(path, device="cpu")(x.data), expected)


@pytest.mark.parametrize(("dtype", "large"), [(np.int32, 2**31 - 9), (np.int64, 2**40 + 1)])
def test_means_of_integers_are_exact(tmp_path, dtype, large):
    x = Tensor(np.array([[2**24 + 1] * 3, [large] * 3, [-7, 0, 0]], dtype))
    mean = case("MEAN", [x, ints([1])], "Reducer", [Tensor(np.zeros(1, dtype))])
    path, inputs = one_file(tmp_path / "m.tflite", [mean])
    (expected,) = litert(path, inputs)
    np.testing.assert_array_equal(jitnn.compile(path, device="cpu")(*inputs), expected, strict=True)


def test_nan_goes_into_the_last_bucket(tmp_path):
    x = Tensor(np.float32([np.nan, -np.inf, 1, np.inf]))
    bucketize = case("BUCKETIZE", [x], "Bucketize", [ints([0], False)], boundaries=[0.0, 1.0, 2.0])
    assert_matches_litert(*one_file(tmp_path / "m.tflite", [bucketize]))


def test_a_result_that_is_declared_empty(tmp_path):
    """`tf.signal.frame` splits a shape like this."""
    file, nothing = File(), Tensor(np.zeros((0, 3), np.float32))
    tensors = [x := real(2, 3), ints([2, 0]), ints(0), F, nothing, F]
    operators = [
        ("SPLIT_V", [0, 1, 2], [3, 4], "SplitV", {"numSplits": 2}),
        ("CONCATENATION", [4, 3], [5], "Concatenation", {"axis": 0}),
    ]
    file.subgraph(tensors, operators, [0], [5])
    assert_matches_litert(file.write(tmp_path / "m.tflite"), [x.data])


def test_a_composite_runs_its_decomposition(tmp_path):
    file, options = File(), {"name": "odml.square", "decompositionSubgraphIndex": 1}
    options["compositeAttributes"] = list(flexbuffers.Dumps({}))
    file.subgraph(
        [X, X], [("STABLEHLO_COMPOSITE", [0], [1], "StableHLOComposite", options)], [0], [1]
    )
    file.subgraph([X, X], [("SQUARE", [0], [1])], [0], [1])
    assert_matches_litert(file.write(tmp_path / "m.tflite"), [X.data])


@pytest.mark.parametrize(
    "parts",
    ["", "peepholes projection", "projection", "norms coupled", "norms projection long"],
)
def test_integer_lstm_gives_the_same_integers(device, tmp_path, parts):
    cells, length = 16, 70 if "long" in parts else 3
    # With peepholes, LiteRT is a reference only if the output is as wide as the cell.
    projects = "projection" in parts
    size, first = 8 if projects and "peepholes" not in parts else cells, int("coupled" in parts)
    x = steps(5, length, 12, scale=0.01, zero=3)
    hidden = steps(5, size, scale=1 / 100, zero=-2, variable=True)

    def gates(make, wanted=True):
        return [make() if wanted and gate >= first else None for gate in range(4)]

    def wide(*shape, **more):
        return steps(*shape, dtype=np.int16, **more)

    projection = steps(size, cells, constant=True, scale=0.003), ints(wide(size).data // 9)
    inputs = [
        x,
        *gates(lambda: steps(cells, 12, constant=True, scale=0.007)),
        *gates(lambda: steps(cells, size, constant=True, scale=0.004)),
        *gates(lambda: wide(cells, constant=True, scale=2e-5), "peepholes" in parts)[:3],
        *gates(lambda: ints(wide(cells).data)._replace(scale=7e-5)),
        *(projection if projects else [None] * 2),
        hidden,
        wide(5, cells, scale=2**-11, variable=True),
        *gates(lambda: wide(cells, constant=True, scale=5e-5), "norms" in parts),
    ]
    y = steps(5, length, size, scale=hidden.scale, zero=hidden.zero)
    inner = steps(1, scale=1 / 120, zero=4) if projects else y
    tensors = [y, *[wide(1, scale=3e-4)] * 4, inner, *filter(None, inputs)]
    numbers = iter(range(6, len(tensors)))
    read = [-1 if given is None else next(numbers) for given in inputs]
    options = {"fusedActivationFunction": 4, "cellClip": 1.7, "projClip": 0.9}
    name, file = "UNIDIRECTIONAL_SEQUENCE_LSTM", File()
    operator = name, read, [0], "UnidirectionalSequenceLSTM", options, [1, 2, 3, 4, 5]
    file.subgraph(tensors, [operator], [6], [0])
    path = file.write(tmp_path / "m.tflite")

    found = jitnn.compile(path, device=device)(x.data)

    np.testing.assert_array_equal(found, *litert(path, [x.data]))


@pytest.mark.parametrize("mode", ["alignCorners", "halfPixelCenters", None])
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_integer_resizing_gives_the_same_integers(tmp_path, dtype, mode):
    x, options = steps(2, 7, 23, 3, dtype=dtype, scale=0.01), {mode: True} if mode else {}
    resize = case("RESIZE_BILINEAR", [x, ints([37, 9])], "ResizeBilinear", [x], **options)
    path, inputs = one_file(tmp_path / "m.tflite", [resize])

    np.testing.assert_array_equal(jitnn.compile(path, device="cpu")(*inputs), *litert(path, inputs))


def test_places_of_peaks_count_as_in_litert(tmp_path):
    pooling = next(x for x in CASES if x[0] == "MaxPoolingWithArgmax2D")
    path, inputs = one_file(tmp_path / "m.tflite", [pooling])

    _, places = jitnn.compile(path, device="cpu")(*inputs)

    np.testing.assert_array_equal(places.view("i4"), litert(path, inputs)[1].view("i4"))


@pytest.mark.parametrize("runs", [mutations.tflite_runs, mutations.nnrt_runs])
def test_changed_models_give_a_result_or_our_error(runs):
    assert 10 < sum(map(runs, range(200))) < 160


def executor_of(path):
    compilation = nnrt.Compilation(path, device="cpu")
    compilation.build()
    return nnrt.Executor(compilation)


@pytest.mark.parametrize("case", STREAMING, ids=lambda case: case[0])
def test_layers_that_take_one_step_a_call(case, tmp_path):
    path, (x,) = one_file(tmp_path / "m.tflite", [case])
    calls, executor = [[x], [-x], [x / 2], [x]], executor_of(path)
    results = [executor.run(inputs) for inputs in calls]
    np.testing.assert_allclose(results[-1], litert(path, *calls), 1e-5, 1e-5)


def test_integer_svdf(tmp_path):
    times = steps(6, 3, dtype=np.int16, constant=True, scale=2**-15)
    state = steps(2, 18, dtype=np.int16, variable=True, scale=2**-12)
    bias = ints([4 * 10**7, 0, -(10**8)])._replace(scale=2**-27)
    inputs = [steps(2, 4, scale=0.01, zero=3), steps(6, 4, constant=True, scale=0.008), times]
    y = steps(2, 3, scale=0.01, zero=-128)
    layer = case("SVDF", [*inputs, bias, state], "SVDF", [y], rank=2, fusedActivationFunction=1)
    path, (x,) = one_file(tmp_path / "m.tflite", [layer])
    calls, executor = [[x], [-x], [x // 2], [x]], executor_of(path)
    for count, inputs in enumerate(calls, 1):
        found, expected = executor.run(inputs), litert(path, *calls[:count])
        np.testing.assert_allclose(np.int32(found), np.int32(expected), atol=1)


def test_variables_last_from_run_to_run(tmp_path):
    file, handle = File(), Tensor(np.int32(0), fields={"type": schema.TensorType.RESOURCE})
    opening = "VAR_HANDLE", [], [0], "VarHandle", {"sharedName": "total", "container": ""}
    operators = [("CALL_ONCE", [], [], "CallOnce", {"initSubgraphIndex": 1}), opening]
    operators += [
        ("READ_VARIABLE", [0], [2]),
        ("ADD", [1, 2], [3]),
        ("ASSIGN_VARIABLE", [0, 3], []),
    ]
    file.subgraph([handle, X, X, X, X], [*operators, ("MUL", [2, 3], [4])], [1], [4])
    file.subgraph([handle, weight(2, 3, 4)], [opening, ("ASSIGN_VARIABLE", [0, 1], [])], [], [])
    path, inputs = file.write(tmp_path / "m.tflite"), [X.data]
    first, second = litert(path, inputs), litert(path, inputs, inputs)
    executor = executor_of(path)
    np.testing.assert_allclose([executor.run(inputs), executor.run(inputs)], [first, second], 1e-5)
    executor.reset()
    np.testing.assert_allclose(executor.run(inputs), first, 1e-5)
    engine = pickle.loads(pickle.dumps(jitnn.compile(path, device="cpu")))
    _, total = engine(X.data)
    np.testing.assert_allclose(engine.run({"t1": X.data, "total": total})["t4"], second[0], 1e-5)
    for feed, expected in [({"total": total}, second), ({}, first)] * 2:
        np.testing.assert_allclose(engine(**feed, t1=X.data)[0], expected[0], 1e-5)
    with pytest.raises(jitnn.InputError, match="got 2 inputs"):
        engine(X.data, total)
    with pytest.raises(jitnn.InputError, match="there is no input 'other'"):
        engine.run({"t1": X.data, "other": total})


def test_all_that_is_unsupported_is_named(tmp_path):
    text = Tensor(np.int32([0]), fields={"type": schema.TensorType.STRING})
    file, operators = File(), [("SKIP_GRAM", [0], [1]), ("ABS", [0], [2]), ("CAST", [2], [3])]
    file.subgraph([X, X, X, text], operators, [0], [1])
    compilation = nnrt.Compilation(file.write(tmp_path / "m.tflite"), device="cpu")
    assert compilation.supported_operations() == [False, True, False]
    with refused("UNSUPPORTED", "operator 'SKIP_GRAM'; tensor 't3' of type STRING"):
        compilation.build()


@pytest.mark.parametrize("start", [0.5, 200])
def test_branch_within_a_loop(tmp_path, start):
    file, limit = File(), Tensor(np.float32([100]), True)
    loop = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    branch = {"thenSubgraphIndex": 3, "elseSubgraphIndex": 4}
    file.subgraph([F, F], [("WHILE", [0], [1], "While", loop)], [0], [1])
    file.subgraph([F, limit, BOOL], [("LESS", [0, 1], [2])], [0], [2])
    small = ("LESS", [0, 1], [2])
    file.subgraph([F, number([2]), BOOL, F], [small, ("IF", [2, 0], [3], "If", branch)], [0], [3])
    file.subgraph([F, F], [("EXP", [0], [1])], [0], [1])
    file.subgraph([F, F], [("SQUARE", [0], [1])], [0], [1])
    assert_matches_litert(file.write(tmp_path / "m.tflite"), [np.float32([start])])


def test_a_later_engine_parses_and_builds_nothing(tmp_path, monkeypatch):
    file, x, weights = File(), real(1, 40), [weight(40, 40), weight(40, 40)]
    branch = ("IF", [0, 1], [2], "If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2})
    file.subgraph([BOOL, x, real(1, 40)], [branch], [0, 1], [2])
    for w in weights:
        file.subgraph([x, w, real(1, 40)], [("FULLY_CONNECTED", [0, 1], [2])], [0], [2])
    path = file.write(tmp_path / "m.tflite")
    time.sleep(0.03)  # A file that is newer than that could still change unseen.

    def check(*sides):
        with jitnn.compile(path, device="cpu", cache=tmp_path / "cache") as engine:
            for side in sides:
                found = engine(np.array([side == 0]), x.data)
                np.testing.assert_allclose(found, x.data @ weights[side].data.T, atol=1e-4)
            with pytest.raises(jitnn.InputError) as caught:
                engine(x.data)
            assert caught.value.status == "INVALID_PARAMETER"

    check(0)
    check(0, 1)
    monkeypatch.delattr("jitnn.frontends.tflite.load")
    monkeypatch.delattr("jitnn.compiler.stages.StageBuilder.stage")
    check(1, 0)


def test_dynamic_batch(tmp_path):
    file, w = File(), weight(5, 4)
    file.subgraph([real(1, 4), w, real(1, 5)], [("FULLY_CONNECTED", [0, 1], [2])], [0], [2])
    file.model.subgraphs[0].tensors[0].shapeSignature = [-1, 4]
    x = real(7, 4).data
    engine = jitnn.compile(file.write(tmp_path / "m.tflite"), device="cpu")
    np.testing.assert_allclose(engine(x), x @ w.data.T, atol=1e-5)


def test_bad_files_are_refused(tmp_path):
    path, _ = one_file(tmp_path / "m.tflite", [case("FULLY_CONNECTED", [X, weight(5, 4)])])
    data = path.read_bytes()
    for length in range(0, len(data) - 8, 7):
        path.write_bytes(data[:length])
        with pytest.raises(jitnn.ModelError, match=r"m\.tflite"):
            jitnn.compile(path, device="cpu")
    for name, inputs, message in [
        ("SKIP_GRAM", [X], "not supported: the operator 'SKIP_GRAM'"),
        ("ADD", [X], "ADD lacks its input 'b'"),
        ("ABS", [X, X], "ABS has 1 inputs more"),
        ("LEAKY_RELU", [X, X], "LEAKY_RELU has 1 inputs more"),
        ("SPACE_TO_DEPTH", [IMAGE], "SPACE_TO_DEPTH lacks"),
    ]:
        with pytest.raises(jitnn.ModelError, match=message):
            jitnn.compile(one_file(path, [case(name, inputs)])[0], device="cpu")


@pytest.mark.parametrize("path", sorted(DATA.glob("tflite/*.tflite")), ids=lambda path: path.stem)
def test_published_model_is_as_close_as_litert_is_to_itself(path):
    engine = jitnn.compile(path, device="cpu")
    gap = gaps(engine, for_litert(path))
    assert gap.ours <= gap.theirs + (1e-4 if engine.outputs[0].dtype.kind == "f" else 1)
