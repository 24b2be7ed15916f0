"""The simplifier against Python's own integers."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitnn.ir import sizes
from jitnn.ir.index import (
    Mod,
    Symbol,
    Var,
    bounds,
    flatten,
    never_negative,
    stride,
    unflatten,
    vector_access,
    with_remainders,
)
from jitnn.ir.terms import substitute

S, T = Symbol(0), Symbol(1)
LEAVES = {"s": S, "t": T, "i": Var("i", 12), "j": Var("j", S), "k": Var("k", 4 * T)}

divisors = st.sampled_from([2, 3, 4, 8, 12, "s", "t", (operator.mul, 4, "t")])
trees = st.recursive(
    st.sampled_from(list(LEAVES)) | st.integers(-5, 12),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.sub]), tree, tree)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod, operator.mul]), tree, divisors
        )
    ),
    max_leaves=8,
)


def value_of(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](value_of(tree[1], leaves), value_of(tree[2], leaves))
    return leaves.get(tree, tree)


@settings(max_examples=400)
@given(trees, st.integers(1, 5), st.integers(1, 3))
def test_simplifying_and_bounding_keep_the_value(tree, s, t):
    expression = value_of(tree, LEAVES)
    for i, j, k in itertools.product((0, 5, 11), {0, s - 1}, {0, 2 * t, 4 * t - 1}):
        numbers = {"s": s, "t": t, "i": i, "j": j, "k": k}
        point = {LEAVES[name]: number for name, number in numbers.items()}
        expected = value_of(tree, numbers)
        assert substitute(expression, point) == expected
        assert substitute(with_remainders(expression), point) == expected
        assert expected >= 0 or not never_negative(expression)
        if limits := bounds(expression):
            least, most = substitute(limits, point)
            assert least <= expected <= most


@pytest.mark.parametrize("shape", [(S, T, 12, 32), (7, S, S), (3, 1, 4 * T), (S * T, 5)])
def test_splitting_and_joining_an_index_cancel(shape):
    point = tuple(0 if size == 1 else Var(f"i{axis}", size) for axis, size in enumerate(shape))
    assert unflatten(flatten(point, shape), shape) == point
    position = Var("p", flatten([size - 1 for size in shape], shape) + 1)
    assert flatten(unflatten(position, shape), shape) is position


def test_heads_are_contiguous_in_runs_of_their_size():
    n = Var("n", 384)
    offset = n // 32 * (32 * S) + n % 32
    assert stride(offset, n) is None
    assert vector_access(offset, n, 8) == (1, True)
    assert vector_access(offset + 1, n, 8) == (1, False)
    assert vector_access(offset, n, 64) == (None, False)
    assert with_remainders(n % 32) is Mod(n, 32)


def test_only_what_cannot_be_proved_is_guarded():
    with sizes.SizeScope([40, 3]).active() as scope:
        assert not sizes.equal(S, -1) and sizes.at_most(S, S * T) and sizes.less(0, 2 * T)
        assert not scope.guards
        assert sizes.minimum(S, 512) is S and not sizes.equal(S, T)
    guards = list(scope.guards)
    served = [sizes.SizeValues(call).satisfy(guards) for call in ([512, 1], [513, 1], [9, 9])]
    assert served == [True, False, False]
