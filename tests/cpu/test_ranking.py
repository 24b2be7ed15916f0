"""The kernels that sort and suppress, for each vector width, against NumPy and a plain loop."""

import numpy as np
import pytest

import jitnn
from jitnn import ops
from jitnn.devices.cpu_compiler import LlvmCompiler
from jitnn.ir.dtypes import BOOL, F32, I32
from jitnn.ir.index import Symbol
from jitnn.ir.kernel import LONGEST_SORT, POSITION, SortKernel, SuppressionKernel
from jitnn.ir.scalar import Hole, call
from jitnn.ir.sizes import SizeScope
from jitnn.ops.boxes import Suppress
from jitnn.ops.builder import apply
from tests.cpu.harness import VARIANTS, Compiled, generator_for, unset
from tests.cpu.kernels import Tensor, variables
from tests.cpu.processors import PROCESSORS, target_of

WIDTHS = [*VARIANTS, "avx"]
ROWS, LENGTH, COUNT = map(Symbol, range(3))
LOOPS = ROW, PLACE, RANK = variables(row=ROWS, place=LENGTH, rank=COUNT)
STORES = (Tensor(1, ROWS, COUNT, dtype=I32).store(POSITION, ROW, RANK),)
SORT = SortKernel(*LOOPS, Tensor(0, ROWS, LENGTH, dtype=I32)(ROW, PLACE), STORES)
SPOT, KEPT_SPOT = Tensor(3, ROWS, LENGTH)(ROW, PLACE), Hole("kept", F32)
THINNING = SuppressionKernel(
    *(*SORT.fields, Tensor(2, ROWS, LENGTH, dtype=BOOL)(ROW, PLACE)),
    *((SPOT,), (KEPT_SPOT,), call("abs", SPOT - KEPT_SPOT) < 1),
)
"""Keeps points on a line that are at least 1 apart."""


def keys_of(length):
    """Rows of any int32s, of many ties, of the two extremes, and in reverse."""
    draws, limits = np.random.default_rng(length), np.iinfo(np.int32)
    rows = draws.integers(limits.min, limits.max, length), draws.integers(-3, 3, length)
    return np.int32([*rows, draws.choice([limits.min, limits.max], length), -np.arange(length)])


def greedily(keys, candidates, clash, most):
    kept = []
    for place in np.argsort(keys, kind="stable"):
        if len(kept) < most and candidates[place] and not clash(kept, place).any():
            kept.append(place)
    return kept + [-1] * (most - len(kept))


@pytest.mark.parametrize("variant", WIDTHS)
def test_sorting_at_any_length_and_count(variant):
    compiled = Compiled(SORT, variant, (4, 5, 3))
    for length in [*range(1, 330), 511, 513, 1100, 4097, LONGEST_SORT - 1, LONGEST_SORT]:
        keys = keys_of(length)
        for count in {1, length // 10 + 1, length // 3 + 1, min(length, 65), length}:
            order = compiled(keys, unset(4, count, dtype=I32), symbols=(4, length, count))[1]
            np.testing.assert_array_equal(order, np.argsort(keys, kind="stable")[:, :count])


@pytest.mark.parametrize("variant", WIDTHS)
def test_suppression_sorts_more_when_the_best_run_out(variant):
    compiled = Compiled(THINNING, variant, (4, 5, 3))
    for length, most in [(1, 1), (15, 15), (67, 3), (1500, 17), (1500, 40), (3001, 3001)]:
        draws, keys = np.random.default_rng(most), keys_of(length)
        candidates = draws.random((4, length)) < np.array([[1], [0.5], [0.03], [0]])
        spots = np.float32(draws.random((4, length)) * np.array([[45], [9], [5000], [1]]))
        arrays = keys, unset(4, most, dtype=I32), candidates, spots

        found = compiled(*arrays, symbols=(4, length, most))[1]

        for row, x in enumerate(spots):
            expected = greedily(
                keys[row], candidates[row], lambda kept, n, x=x: abs(x[kept] - x[n]) < 1, most
            )
            assert found[row].tolist() == expected


@pytest.mark.parametrize("processor", PROCESSORS)
def test_both_compile_for_other_processors(processor):
    for kernel in (SORT, THINNING):
        with SizeScope((4, 5, 3)).active():
            source = generator_for(processor).generate(kernel, "kernel").source
        assert b"kernel" in LlvmCompiler(target_of(processor)).compile(source)


@pytest.mark.parametrize("threshold", [-1, 0, 0.25, 0.5, 1])
def test_boxes_that_tie_are_empty_or_are_not_finite(threshold):
    """On a small grid, many overlaps equal the threshold exactly."""
    draws = np.random.default_rng(0)
    corners = np.sort(draws.integers(0, 6, (2, 203, 2, 2)), 2).reshape(2, 203, 4).astype(F32)
    corners[:, 5::40, 1], corners[:, 7::40, 3] = np.nan, np.inf
    keys = draws.integers(-20, 20, (2, 3, 203), I32)

    def suppressed(keys, corners):
        return apply(Suppress(60), keys, keys < 15, corners, ops.constant(threshold, F32))

    def clash(boxes):
        def over(kept, place):
            a, b = boxes[kept], boxes[place]
            spans = np.minimum(a[:, 2:], b[2:]) - np.maximum(a[:, :2], b[:2])
            shared = np.maximum(spans, 0).prod(1)
            areas = (a[:, 2:] - a[:, :2]).prod(1) + (b[2:] - b[:2]).prod()
            return shared / (areas - shared) > threshold

        return over

    found = jitnn.compile(suppressed, keys, corners, device="cpu")(keys, corners)

    with np.errstate(invalid="ignore"):
        expected = [greedily(x, x < 15, clash(corners[n]), 60) for n in (0, 1) for x in keys[n]]
    assert found.tolist() == expected
