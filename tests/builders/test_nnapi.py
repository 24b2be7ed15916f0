"""NNAPI's rules, and a sample of its conformance vectors where they are at hand."""

import functools

import numpy as np
import pytest

import jitnn
from jitnn import nnapi
from jitnn.nnapi import OperandType as Type
from tests.builders import vectors
from tests.builders.statuses import refused

REAL, COUNT, FLAG = ("TENSOR_FLOAT32", [3]), ("TENSOR_INT32", [1]), ("TENSOR_BOOL8", [1])
NO_ACTIVATION = ("INT32", [], 0)
NAMES = [op.name for op in nnapi.OperationType]


def add(model, kind, dims, value=..., **quantization):
    index = model.add_operand(kind, dims, **quantization)
    if value is not ...:
        model.set_operand_value(index, value)
    return index


def model_of(operands, operations, inputs, outputs):
    model = nnapi.Model()
    for operand in operands:
        add(model, *operand)
    for operation in operations:
        model.add_operation(*operation)
    model.identify_inputs_and_outputs(inputs, outputs)
    model.finish()
    return model


def doubling(kind=REAL):
    return model_of([kind, NO_ACTIVATION, kind], [("ADD", [0, 0, 1], [2])], [0], [2])


def counting_loop(step, grown=("TENSOR_FLOAT32", [0])):
    """Doubles the length of x while i < n. The counter is state only, and n an input only."""
    values = [grown, COUNT, COUNT]
    condition = model_of([*values, FLAG], [("LESS", [1, 2], [3])], [0, 1, 2], [3])
    steps = [("CONCATENATION", [0, 0, 3], [5]), ("ADD", [1, 4, 3], [6])]
    body = model_of(
        [*values, NO_ACTIVATION, (*COUNT, step), grown, COUNT], steps, [0, 1, 2], [5, 6]
    )
    operands = [("SUBGRAPH", [], condition), ("SUBGRAPH", [], body), *values, grown]
    return model_of(operands, [("WHILE", range(5), [5])], [2, 3, 4], [5])


def test_operations_may_be_added_in_any_order_and_constants_are_copied(device):
    model, weights = nnapi.Model(), np.float32([1, -2, 3])
    x, w, act, middle, y = (
        add(model, *each) for each in [REAL, (*REAL, weights), ("INT32", [], 1), REAL, REAL]
    )
    weights[:] = 0
    model.add_operation(nnapi.OperationType.NEG, [middle], [y])
    model.add_operation("MUL", [x, w, act], [middle])
    model.identify_inputs_and_outputs([x], [y])
    model.finish()
    assert jitnn.compile(model, device=device)(np.float32([2, 2, 2])).tolist() == [-2, 0, -6]


def test_only_optional_inputs_can_be_omitted():
    operands = [("TENSOR_FLOAT32", []), ("TENSOR_INT32", [3]), ("TENSOR_FLOAT32", [])]
    engine = jitnn.compile(
        model_of(operands, [("TRANSPOSE", [0, 1], [2])], [0, 1], [2]), device="cpu"
    )
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(engine(x, None), x.T)
    np.testing.assert_array_equal(engine(x, [1, 0, 2]), x.swapaxes(0, 1))
    with pytest.raises(jitnn.InputError):
        engine(None, [1, 0, 2])


def test_only_the_chosen_branch_runs():
    lookup = [REAL, ("TENSOR_INT32", [3], [0, 1, 7]), NO_ACTIVATION, REAL]
    faulty = model_of(lookup, [("GATHER", [0, 2, 1], [3])], [0], [3])
    operands = [FLAG, ("SUBGRAPH", [], doubling()), ("SUBGRAPH", [], faulty), REAL, REAL]
    engine = jitnn.compile(model_of(operands, [("IF", range(4), [4])], [0, 3], [4]), device="cpu")
    assert engine([True], [1, 2, 3]).tolist() == [2, 4, 6]
    with pytest.raises(jitnn.JitnnError, match="GATHER"):
        engine([False], [1, 2, 3])


def test_a_loop_may_grow_its_tensors_or_not_run_at_all():
    engine = jitnn.compile(counting_loop(1), device="cpu")
    assert [engine([1, 2], [0], [n]).tolist() for n in (2, 0)] == [[1, 2] * 4, [1, 2]]


def test_an_endless_loop_times_out():
    condition = model_of([COUNT, FLAG], [("EQUAL", [0, 0], [1])], [0], [1])
    operands = [("SUBGRAPH", [], condition), ("SUBGRAPH", [], doubling(COUNT)), COUNT, COUNT]
    compilation = nnapi.Compilation(
        model_of(operands, [("WHILE", range(3), [3])], [2], [3]), device="cpu"
    )
    compilation.build()
    execution = nnapi.Execution(compilation)
    assert execution.loop_timeout == 2
    execution.set_loop_timeout(60)
    assert execution.loop_timeout == 15
    execution.set_loop_timeout(0.05)
    execution.set_input(0, np.int32([1]))
    execution.set_output(0, bytearray(4))
    with refused("MISSED_DEADLINE_TRANSIENT", "0.05 s"):
        execution.compute()
    with refused("BAD_STATE"):
        execution.output_dims(0)


@pytest.mark.parametrize(
    ("message", "name", "operands", "outputs"),
    [
        (
            "condition. must be one TENSOR_BOOL8.1.",
            "IF",
            [("TENSOR_BOOL8", [2]), "real", "real", REAL],
            [REAL],
        ),
        ("else model's input 0 must be compatible", "IF", [FLAG, "real", "count", REAL], [REAL]),
        ("then model's output 0", "IF", [FLAG, "real", "real", REAL], [("TENSOR_FLOAT32", [4])]),
        ("inputs must number 2, not 1", "IF", [FLAG, "real", "real", REAL, REAL], [REAL]),
        ("input 1 needs its model", "IF", [FLAG, ("SUBGRAPH", []), "real", REAL], [REAL]),
        ("condition model's output must be one", "WHILE", ["count", "count", COUNT], [COUNT]),
        ("body's input 0", "WHILE", ["test", "real", COUNT], [COUNT]),
        ("body's outputs must number 2", "WHILE", ["test", "count", COUNT], [COUNT, COUNT]),
        ("body's output 0 must be compatible", "WHILE", ["test", "test", COUNT], [FLAG]),
        (
            r"input 0 \(x\) must have rank 1 to 4, not 5",
            "RELU",
            [("TENSOR_FLOAT32", [1] * 5)],
            [REAL],
        ),
        (r"input 1 \(b\) must be TENSOR_FLOAT32, not TENSOR_INT32", "POW", [REAL, COUNT], [REAL]),
    ],
)
def test_operands_that_do_not_fit(message, name, operands, outputs):
    test = model_of([COUNT, FLAG], [("EQUAL", [0, 0], [1])], [0], [1])
    models, model = {"real": doubling(), "count": doubling(COUNT), "test": test}, nnapi.Model()
    read = [
        add(model, *(("SUBGRAPH", [], models[x]) if isinstance(x, str) else x)) for x in operands
    ]
    with refused("BAD_DATA", f"{name}: .*{message}"):
        model.add_operation(name, read, [add(model, *y) for y in outputs])


@pytest.mark.parametrize("name", NAMES)
def test_wrong_counts_and_types_are_refused(name):
    model, named = nnapi.Model(), 0
    wrong = model.add_operand("UINT32")
    with refused("BAD_DATA", rf"{name} takes .*\d inputs, not 0"):
        model.add_operation(name, [], [wrong])
    for inputs, outputs in np.ndindex(62, 5):
        with pytest.raises(jitnn.JitnnError, match=name) as caught:
            model.add_operation(name, [wrong] * inputs, [wrong] * outputs)
        if str(caught.value).endswith("not UINT32"):
            named += bool(caught.match(r"(in|out)put \d+ .*must be [A-Z]"))
            break
    assert named


@pytest.mark.parametrize(
    ("message", "operand"),
    [
        ("not a member", ("TENSOR", [1])),
        ("no dimensions", ("INT32", [1])),
        ("dims must be integers", ("TENSOR_INT32", [-1])),
        ("32 bits", ("TENSOR_FLOAT32", [2**15, 2**15])),
        ("scale of 0", ("TENSOR_FLOAT32", [1], 0.5)),
        ("positive scale", ("TENSOR_QUANT8_ASYMM", [1])),
        ("from 0 to 255", ("TENSOR_QUANT8_ASYMM", [1], 1, 256)),
        ("from -128 to 127", ("TENSOR_QUANT8_ASYMM_SIGNED", [1], 1, 128)),
        ("from 0 to 65535", ("TENSOR_QUANT16_ASYMM", [1], 1, -1)),
        ("from 0 to 0", (Type.TENSOR_QUANT16_SYMM, [1], 1, 1)),
        ("from 0 to 0", ("TENSOR_INT32", [1], 1, 1)),
        ("needs 2 entries", (Type.TENSOR_QUANT8_SYMM_PER_CHANNEL, [2], 0, 0, [1], 0)),
        ("channel_dim", (Type.TENSOR_QUANT8_SYMM_PER_CHANNEL, [2], 0, 0, [1, 1], 1)),
        ("scale of 0", (Type.TENSOR_QUANT8_SYMM_PER_CHANNEL, [2], 1, 0, [1, 1], 0)),
    ],
)
def test_bad_operands(message, operand):
    with refused("BAD_DATA", message):
        nnapi.Model().add_operand(*operand)


def test_scales_that_operations_prescribe():
    model = nnapi.Model()
    x = model.add_operand("TENSOR_QUANT8_ASYMM_SIGNED", [2, 2], 0.5)
    with refused("BAD_DATA", "scale 0.00390625 and zero point -128"):
        model.add_operation("LOGISTIC", [x], [x])
    with refused("BAD_DATA", "bias. must have the scale 0.25"):
        read = [x, x, model.add_operand("TENSOR_INT32", [2], 0.5), add(model, *NO_ACTIVATION)]
        model.add_operation("FULLY_CONNECTED", read, [x])


@pytest.mark.parametrize(
    ("message", "steps"),
    [
        ("cycle", [(1, 2), (2, 1)]),
        ("has a source already", [(0, 2), (0, 2)]),
        ("operand 1, which has no value", [(1, 2)]),
        ("no operation writes", [(0, 1)]),
    ],
)
def test_finish_checks_the_graph(message, steps):
    with refused("BAD_DATA", message):
        model_of([REAL] * 3, [("NEG", [a], [b]) for a, b in steps], [0], [2])


def test_calls_out_of_order():
    for mistake in lambda: doubling().add_operand("INT32"), lambda: jitnn.compile(nnapi.Model()):
        with refused("BAD_STATE"):
            mistake()


@functools.cache
def first_vectors():
    first = {}
    for case in vectors.cases():
        first.setdefault(case["operations"][-1]["op"], case)
    return first


@pytest.mark.skipif(not vectors.VECTORS.exists(), reason="the conformance vectors are not here")
@pytest.mark.parametrize("name", sorted({*NAMES} - {"LOGICAL_NOT", "QUANTIZED_LSTM"}))
def test_first_conformance_vector(name):
    """The shapes of the outputs are left for the engine to find."""
    case = first_vectors()[name]
    vectors.check(case, "cpu", open_outputs=True)
