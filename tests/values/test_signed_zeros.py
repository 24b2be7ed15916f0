"""A result of zero has the sign that NumPy gives it, which a later division would show."""

import numpy as np
import pytest

import jitnn

VALUES = [0, -0.0, 1, -1, 3, -3, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [lambda a, b: a % b, lambda a, b: a // b, lambda a, b: np.sign(a * b)],
    ids=["mod", "floor_divide", "sign"],
)
def test_against_numpy(device, function, dtype):
    a, b = np.meshgrid(*[np.array(VALUES, dtype)] * 2)

    actual = jitnn.compile(function, a, b, device=device)(a, b)

    with np.errstate(all="ignore"):
        expected = function(a, b)
    np.testing.assert_array_equal(actual, expected)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
