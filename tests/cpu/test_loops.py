"""Map, row and serial schedules at awkward sizes."""

import numpy as np
import pytest

from jitnn.ir.dtypes import BOOL, F16, F32, F64, I8, I32, I64
from jitnn.ir.functions import convert
from jitnn.ir.index import Symbol, Var
from jitnn.ir.kernel import MapKernel, RowKernel, SerialKernel
from jitnn.ir.scalar import (
    Checked,
    Narrowed,
    Reduce,
    call,
    cast,
    holds,
    index_value,
    lookup,
    select,
)
from tests.cpu.harness import VARIANTS, Compiled, assert_close, randn, run, unset
from tests.cpu.kernels import Tensor, softmax, variables

every_variant = pytest.mark.parametrize("variant", VARIANTS)
S0 = Symbol(0)


def at_sizes(build, all_sizes, variant):
    """Each of the sizes with one dynamic kernel, and with a static kernel of its own."""
    dynamic = None
    for sizes in all_sizes:
        if dynamic is None or not dynamic.serves(sizes):
            dynamic = Compiled(build(*map(Symbol, range(len(sizes)))), variant, sizes)
        for compiled in (dynamic, Compiled(build(*sizes), variant)):
            yield sizes, lambda *arrays, c=compiled, s=sizes: c(*arrays, symbols=s)


@every_variant
@pytest.mark.parametrize("dtype", [F32, I8, F16, I64, BOOL], ids=str)
def test_broadcast_transposed_and_reversed_loads(variant, dtype):
    def build(rows, columns):
        i, j = variables(i=rows, j=columns)
        plain = Tensor(0, rows, columns, dtype=dtype)
        flipped = Tensor(1, columns, rows, dtype=dtype)(j, i)
        values = [select(holds([i - j]), plain(i, 0), flipped), plain(i, columns - 1 - j)]
        stores = [
            Tensor(2 + n, rows, columns, dtype=dtype).store(v, i, j) for n, v in enumerate(values)
        ]
        return MapKernel(
            (i, j), (*stores, Tensor(4, columns, rows, dtype=dtype).store(plain(i, j), j, i))
        )

    for sizes, launch in at_sizes(build, [(1, 1), (19, 3), (135, 277)], variant):
        a, b = ((randn(*shape) * 3).astype(dtype) for shape in (sizes, sizes[::-1]))
        *_, chosen, reversed_, transposed = launch(a, b, *map(np.zeros_like, (a, a, b)))
        np.testing.assert_array_equal(chosen, np.where(np.tri(*sizes), a[:, :1], b.T))
        np.testing.assert_array_equal(reversed_, a[:, ::-1])
        np.testing.assert_array_equal(transposed, a.T)


@every_variant
def test_padded_loads_and_floor_division(variant):
    def build(n):
        i = Var("i", n + 20)
        x = Tensor(0, n)
        padded = x(i - 9, when=[i - 9, n + 8 - i]) + x((i - 7) // 2, when=[i - 7, 2 * n + 6 - i])
        quotient = index_value((i - 11) // 3 + (5 - i) % n * 10**10)
        stores = Tensor(1, n + 20).store(padded, i), Tensor(2, n + 20, dtype=I64).store(quotient, i)
        return MapKernel((i,), stores)

    for (n,), launch in at_sizes(build, [(1,), (13,), (100,)], variant):
        x, i = randn(n), np.arange(n + 20)
        _, padded, quotient = launch(x, unset(n + 20), unset(n + 20, dtype=I64))
        expected = np.pad(x, (9, 11)) + np.pad(x.repeat(2), (7, 20))[: n + 20]
        np.testing.assert_array_equal(padded, expected)
        np.testing.assert_array_equal(quotient, (i - 11) // 3 + (5 - i) % n * 10**10)


@every_variant
@pytest.mark.parametrize("axis", [0, 1])
def test_concatenation(variant, axis):
    def build(other, *lengths):
        along, across = variables(i=sum(lengths), j=other)
        order = slice(None, None, -1 if axis else 1)
        value, stop = None, along.extent
        for position, length in reversed(list(enumerate(lengths))):
            inside = [along - (stop - length), stop - 1 - along]
            part = Tensor(position, *(length, other)[order])(
                *(inside[0], across)[order], when=inside
            )
            value = part if value is None else select(holds(inside[1:]), part, value)
            stop -= length
        axes = (along, across)[order]
        return MapKernel(axes, (Tensor(3, *[a.extent for a in axes]).store(value, *axes),))

    for sizes, launch in at_sizes(build, [(2, 1, 1, 1), (11, 16, 37, 8)], variant):
        parts = [
            randn(length, sizes[0], seed=n).swapaxes(0, axis) for n, length in enumerate(sizes[1:])
        ]
        expected = np.concatenate(parts, axis)
        np.testing.assert_array_equal(launch(*parts, unset(*expected.shape))[3], expected)


@every_variant
def test_nearest_resize(variant):
    def build(old, new):
        i = Var("i", new)
        return MapKernel((i,), (Tensor(1, new).store(Tensor(0, old)(i * old // new), i),))

    for (old, new), launch in at_sizes(build, [(3, 50), (41, 100), (100, 91), (500, 33)], variant):
        x = randn(old)
        np.testing.assert_array_equal(launch(x, unset(new))[1], x[np.arange(new) * old // new])


@every_variant
@pytest.mark.parametrize("width", [1, 21])
def test_gather_reports_a_bad_index(variant, width):
    i, j = variables(i=S0, j=width)
    position = Checked(Tensor(1, S0, dtype=I64)(i), 10, Tensor(2, 1, dtype=I64).buffer, ())
    j = j if width > 1 else 0
    store = Tensor(3, S0, width).store(Tensor(0, 10, width)(lookup(position, 10), j), i, j)
    compiled = Compiled(MapKernel((i, j) if width > 1 else (i,), (store,)), variant, [13])
    table, ids = randn(10, width), np.arange(13) - 4
    for last, fault in [(-10, 0), (10, 10), (-11, -11)]:
        ids[-1] = last
        *_, reported, rows = compiled(table, ids, [0], unset(13, width), symbols=[13])
        assert reported[0] == fault
        np.testing.assert_array_equal(rows, table[np.where(abs(ids + 0.5) < 10, ids, 0)])


@every_variant
@pytest.mark.parametrize(("window", "step"), [(3, 1), (3, 2), (11, 1), (13, 1)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise_convolution(variant, window, step, channels_last):
    length, channels, pad = 75, 43, window // 2
    count = (length - 1) // step + 1
    t, c, r = variables(t=count, c=channels, r=window)
    order = slice(None, None, 1 if channels_last else -1)
    at = t * step + r - pad
    x = Tensor(0, *(length, channels)[order])(*(at, c)[order], when=[at, length - 1 - at])
    total = Reduce("add", (r,), x * Tensor(1, window, channels)(r, c))
    store = Tensor(2, *(count, channels)[order]).store(total, *(t, c)[order])
    signal, weights = randn(length, channels), randn(window, channels)
    arrays = signal if channels_last else signal.T, weights, unset(*(count, channels)[order])

    *_, result = run(MapKernel((t, c)[order], (store,)), *arrays, variant=variant)

    padded = np.pad(signal.astype(F64), [(pad, pad), (0, 0)])
    expected = sum(padded[n : n + length : step] * weights[n] for n in range(window))
    assert_close(result if channels_last else result.T, expected)


@every_variant
def test_a_depthwise_convolution_of_bytes_is_exact(variant):
    t, c, r = variables(t=30, c=43, r=3)
    x, w = Tensor(0, 32, 43, dtype=I8)(t + r, c), Tensor(1, 3, 43, dtype=I8)(r, c)
    total = Reduce("add", (r,), cast(x, I32) * cast(w, I32))
    kernel = MapKernel((t, c), (Tensor(2, 30, 43, dtype=I32).store(total, t, c),))
    draws = np.random.default_rng(0)
    signal, weights = (draws.choice(np.int8([-128, -1, 5, 127]), (n, 43)) for n in (32, 3))

    *_, result = run(kernel, signal, weights, unset(30, 43, dtype=I32), variant=variant)

    expected = sum(signal[n : n + 30].astype(I32) * weights[n] for n in range(3))
    np.testing.assert_array_equal(result, expected)


@every_variant
def test_max_pooling(variant):
    def build(height, width, channels):
        y, x, c, dy, dx = variables(y=height, x=width, c=channels, dy=3, dx=3)
        inside = [y + dy - 1, height - y - dy, x + dx - 1, width - x - dx]
        pixel = Tensor(0, height, width, channels)(y + dy - 1, x + dx - 1, c, when=inside)
        most = Reduce("max", (dy, dx), select(holds(inside), pixel, -np.inf))
        return MapKernel((y, x, c), (Tensor(1, height, width, channels).store(most, y, x, c),))

    for sizes, launch in at_sizes(build, [(2, 3, 5), (5, 4, 16), (4, 23, 19)], variant):
        x = randn(*sizes)
        x[1, 2, 3] = np.nan
        padded = np.pad(x, [(1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
        expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1)).max((3, 4))
        np.testing.assert_array_equal(launch(x, unset(*sizes))[1], expected)


@every_variant
@pytest.mark.parametrize("axis", [1, 2])
def test_softmax(variant, axis):
    all_sizes = [(1, 2, 3), (3, 70, 45), (2, 3, 5000), (1, 2, 70001)]
    for sizes, launch in at_sizes(lambda *shape: softmax(shape, axis), all_sizes, variant):
        x = randn(*sizes) * 5
        weights = np.exp(x.astype(F64))
        assert_close(launch(x, unset(*sizes))[1], weights / weights.sum(axis, keepdims=True))


@every_variant
@pytest.mark.parametrize("dtype", [F32, F64, I32, BOOL], ids=str)
def test_reductions_over_two_axes(variant, dtype):
    functions = {"min": np.min, "max": np.max} | ({} if dtype == BOOL else {"add": np.sum})

    def build(*shape):
        a, i, b = variables(a=shape[0], i=shape[1], b=shape[2])
        x = Tensor(0, *shape, dtype=dtype)(a, i, b)
        stores = [
            Tensor(n, shape[1], dtype=dtype).store(Reduce(function, (a, b), x), i)
            for n, function in enumerate(functions, 1)
        ]
        return RowKernel((i,), (a, b), tuple(stores), ())

    for sizes, launch in at_sizes(build, [(2, 3, 2), (300, 4, 75)], variant):
        x = (randn(*sizes) * 30).round().astype(dtype)
        x[0, 0, -1] = np.nan if dtype.kind == "f" else 0
        results = launch(x, *[unset(sizes[1], dtype=dtype)] * len(functions))[1:]
        for result, function in zip(results, functions.values(), strict=True):
            np.testing.assert_array_equal(result, function(x, (0, 2)))


@pytest.mark.parametrize("shape", [(1, 3_000_001), (300_001, 9)])
def test_long_sums_stay_accurate(shape):
    axes = variables(i=shape[0], j=shape[1])
    outer, inner = axes if shape[0] == 1 else axes[::-1]
    total = Reduce("add", (inner,), Tensor(0, *shape)(*axes))
    kernel = RowKernel((outer,), (inner,), (Tensor(1, outer.extent).store(total, outer),), ())
    _, result = run(kernel, np.full(shape, 0.1, F32), unset(outer.extent))
    assert_close(result, np.full(outer.extent, 0.1 * inner.extent))


@pytest.mark.parametrize("shape", [(1, 140_001), (3, 50_000), (9001, 21)])
def test_threads_share_a_lone_row(shape):
    axes = tuple(variables(i=shape[0], j=shape[1]))
    x = Tensor(0, *shape)(*axes)
    least = Reduce("min", axes, x)
    stores = [
        Tensor(1, 1).store(Reduce("add", axes, x - least) + Reduce("add", axes, x * x), 0),
        Tensor(2, 1, dtype=BOOL).store(Reduce("max", axes, x > 99), 0),
    ]
    kernel = RowKernel((), axes, tuple(stores), (Tensor(3, *shape).store(x - least, *axes),))
    data = randn(*shape)
    data[-1, -1] = 100

    _, total, found, shifted = run(kernel, data, unset(1), [False], unset(*shape))

    wide = data.astype(F64)
    assert_close(total, np.array([(wide - wide.min() + wide**2).sum()]))
    assert found[0]
    np.testing.assert_array_equal(shifted, data - data.min())


@every_variant
@pytest.mark.parametrize("seed", range(12))
def test_random_indexing(variant, seed):
    """Loads at random affine, divided and conditional offsets, against the same sums in NumPy."""
    rng = np.random.default_rng(seed)
    dtype = [F32, I8, I64][seed % 3]
    shape, size = (int(rng.integers(2, 20)), int(rng.choice([3, 8, 21, 64, 75]))), 400
    data = (randn(size) * 50).astype(dtype)

    def expression():
        a, b, c = (int(rng.choice(x)) for x in ([0, 1, 7, 16], [-1, 0, 1, 1, 2, 3], [-9, 0, 8, 70]))
        d, e = int(rng.choice([1, 1, 1, 2, 3, 8, 32])), int(rng.choice([0, 0, 1]))
        return lambda i, j: a * i + (b * j + c) // d * (1 + 4 * e) + e * (j % d)

    loads = [(expression(), expression()) for _ in range(8)]

    def build(rows, columns):
        i, j = variables(i=rows, j=columns)
        stores = []
        for n, (offset, test) in enumerate(loads):
            at = offset(i, j)
            when = [at, size - 1 - at, test(i, j) if n % 2 else 0]
            value = Tensor(0, size, dtype=dtype)(at, when=when)
            stores.append(Tensor(n + 1, rows, columns, dtype=dtype).store(value, i, j))
        return MapKernel((i, j), tuple(stores))

    i, j = np.indices(shape)
    for _, launch in at_sizes(build, [shape], variant):
        results = launch(data, *[unset(*shape, dtype=dtype)] * len(loads))[1:]
        for n, (offset, test) in enumerate(loads):
            at = offset(i, j)
            wanted = (at >= 0) & (at < size) & (test(i, j) * (n % 2) >= 0)
            np.testing.assert_array_equal(results[n], np.where(wanted, data[at % size], 0))


@every_variant
@pytest.mark.parametrize("axis", [0, 1])
def test_running_sum(variant, axis):
    def build(*shape):
        axes = variables(i=shape[0], j=shape[1])
        step, out = axes[axis], Tensor(1, *shape, dtype=I64)
        before = out(*[a - 1 if a is step else a for a in axes], when=[step - 1])
        store = out.store(before + cast(Tensor(0, *shape, dtype=I32)(*axes), I64), *axes)
        return SerialKernel((axes[1 - axis],), (step,), (store,))

    for sizes, launch in at_sizes(build, [(2, 2), (37, 45)], variant):
        x = (randn(*sizes) * 100).astype(I32)
        np.testing.assert_array_equal(launch(x, unset(*sizes, dtype=I64))[1], x.cumsum(axis))


@every_variant
def test_narrowing_reports_overflow_in_range_only(variant):
    """Lanes past the end read zeros, for which this expression would overflow."""
    i = Var("i", S0)
    value = Narrowed(Tensor(0, S0)(i) + 1e5, Tensor(1, 1, dtype=I64).buffer)
    compiled = Compiled(MapKernel((i,), (Tensor(2, S0, dtype=F16).store(value, i),)), variant, [21])
    for last, overflows in [(65519, 0), (65520, 1), (-1e9, 1), (np.inf, 0), (np.nan, 0)]:
        x = np.array([*range(20), last], F32)
        _, fault, result = compiled(x - F32.type(1e5), [0], unset(21, dtype=F16), symbols=[21])
        assert fault[0] == overflows
        np.testing.assert_array_equal(result, convert(x, F16))


def test_scatter_sees_its_own_updates():
    i, j = variables(i=50, j=19)
    row, out = lookup(Tensor(0, 50, dtype=I64)(i), 4), Tensor(2, 4, 19)
    kernel = SerialKernel((j,), (i,), (out.store(out(row, j) + Tensor(1, 50, 19)(i, j), row, j),))
    rows, updates, expected = np.arange(50) ** 2 % 7 // 2, randn(50, 19), unset(4, 19)
    np.add.at(expected, rows, updates)
    np.testing.assert_array_equal(run(kernel, rows, updates, unset(4, 19))[2], expected)


@every_variant
@pytest.mark.parametrize(
    "shape", [(1, 7, 37), (3, 9, 256), (2, 17, 131), (2, 3, 257), (2, 2, 9001)]
)
def test_two_sums_share_a_pass_over_a_band_of_rows(variant, shape):
    """The rows are padded apart, so that the outer axes stay two."""
    axes = *outer, j = variables(**dict(zip("abj", shape, strict=True)))
    x = Tensor(0, shape[0], shape[1] + 1, shape[2])(*axes)
    weight = call("exp", x - Reduce("max", (j,), x))
    total, moment = Reduce("add", (j,), weight), Reduce("add", (j,), weight * x)
    mean = Tensor(1, *shape[:2]).store(moment / total, *outer)
    weights = Tensor(2, *shape).store(weight / total, *axes)
    given = randn(shape[0], shape[1] + 1, shape[2]) + 3

    kernel = RowKernel(tuple(outer), (j,), (mean,), (weights,))
    compiled = Compiled(kernel, variant)

    rows = given[:, :-1].astype(np.float64)
    expected = np.exp(rows) / np.exp(rows).sum(-1, keepdims=True)
    for blocks in (1, 5):
        found = compiled(given, unset(*shape[:2]), unset(*shape), blocks=blocks)
        assert_close(found[1], (expected * rows).sum(-1))
        assert_close(found[2], expected)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_long_runs_of_a_large_tensor_are_copied_whole(dtype):
    rows, length = 259, 4099
    i, j = variables(i=rows, j=length)
    source, target = (
        Tensor(0, rows, length + 5, dtype=dtype),
        Tensor(1, rows, length + 2, dtype=dtype),
    )
    compiled = Compiled(MapKernel((i, j), (target.store(source(rows - 1 - i, j + 5), i, j + 2),)))
    x = (randn(rows, length + 5) * 20).astype(dtype)

    found = compiled(x, unset(rows, length + 2, dtype=dtype), blocks=61)[1]

    assert "memcpy" in compiled.program.source
    np.testing.assert_array_equal(found, np.pad(x[::-1, 5:], [(0, 0), (2, 0)], constant_values=77))
