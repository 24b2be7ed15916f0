"""NaN, infinities and signed zeros in TFLite's operators, against LiteRT."""

import numpy as np
import pytest

import jitnn

pytest.importorskip("ai_edge_litert")
from tests.builders.flatbuffer import Tensor, litert
from tests.builders.tflite_cases import CASES, INT, F, case, ints, number, one_file
from tests.tolerances import assert_close

nan, inf = np.nan, np.inf


def given(values, dtype=np.float32):
    return Tensor(np.array(values, dtype))


def planted(name, position, place):
    """The operator's ordinary case, with NaN in one of its inputs."""
    _, (*inputs,), *rest = next(each for each in CASES if each[0] == name)
    inputs[position] = Tensor(inputs[position].data.copy())
    inputs[position].data[place] = nan
    return name, inputs, *rest


NONZERO = [nan, inf, -inf, 1, -1, 0.1, 6, -3]
ANY = given([[x] * len(NONZERO) for x in (*NONZERO, 0, -0.0)])
DIVISORS = given([NONZERO] * len(ANY.data))
ROWS = given(
    [[nan, 2, 1], [3, nan, 1], [3, 2, nan], [nan, nan, -inf], [nan, inf, inf], [nan, nan, nan]]
)
BOXES = given([[0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3]])
LIMITS = [ints(3), number(0.5), number(0)]
SPECIAL = [
    *(case(name, [ANY, DIVISORS]) for name in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM")),
    case("SIGN", [ANY]),
    *(
        case(f"ARG_{n.upper()}", [ROWS, ints([1])], f"Arg{n}", [INT], outputType=2)
        for n in ("Max", "Min")
    ),
    case("TOPK_V2", [ROWS, ints(2)], None, [F, INT]),
    *(
        case(f"UNSORTED_SEGMENT_{name}", [ROWS, ints([0, 0, 0, 1, 1, 2], False), ints(3)])
        for name in ("MAX", "MIN")
    ),
    case("NON_MAX_SUPPRESSION_V4", [BOXES, given([nan, 2, 1]), *LIMITS], None, [INT, INT]),
    case("RESIZE_BILINEAR", [given([[[[1], [2]], [[nan], [3]]]]), ints([2, 4])], "ResizeBilinear"),
    case("BUCKETIZE", [given([1 - 1e-12, 1, nan], np.float64)], "Bucketize", [INT], boundaries=[1]),
    planted("Mfcc", 0, (0, 1, -1)),
    planted("TFLite_Detection_PostProcess", 1, (..., -1)),
]


@pytest.mark.parametrize("case", SPECIAL, ids=lambda case: case[0])
def test_operator(case, device, tmp_path):
    path, inputs = one_file(tmp_path / "m.tflite", [case])

    found = jitnn.compile(path, device=device)(*inputs)

    results = found if isinstance(found, tuple) else [found]
    for actual, expected in zip(results, litert(path, inputs), strict=True):
        assert_close(actual, expected)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
