"""Windows that are read in place, narrow panels and transposed epilogues, against PyTorch."""

import numpy as np
import pytest
import torch

from jitnn import ops
from jitnn.codegen.cpu.analysis import scattered
from jitnn.codegen.cpu.direct_windows import DirectWindows
from jitnn.codegen.cpu.multipliers import FloatRuns
from jitnn.codegen.cpu.transposed_epilogue import TransposedEpilogue
from jitnn.codegen.cpu.winograd import Winograd
from tests.cpu.harness import assert_close, randn

DIRECT, RUNS, TURNED = (DirectWindows, "tile"), (FloatRuns, "sums"), (TransposedEpilogue, "emit")
WINOGRAD = Winograd, "emit"


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "settings", "channels_last", "schedules"),
    [
        (3, 19, (3, 3), (2, 1, 1), False, [DIRECT, TURNED]),
        (3, 70, (5, 4), (2, 2, 1), True, [DIRECT]),
        (8, 4, (3, 5), (1, 2, 2), True, [DIRECT, RUNS]),
        (8, 3, (3, 3), (1, 1, 1), False, [DIRECT, RUNS, TURNED]),
        (1, 1, (1, 16), (2, 7, 1), False, [DIRECT, RUNS]),
        (33, 2, (3, 3), (1, 1, 1), True, []),
        (130, 4, (3, 3), (2, 0, 1), True, [DIRECT, RUNS]),
        (16, 80, (3, 3), (1, 1, 1), True, [WINOGRAD]),
        (17, 16, (3, 3), (1, 2, (2, 3)), False, [WINOGRAD]),
    ],
)
@np.errstate(invalid="ignore")
def test_convolution_at_any_size(
    compile_for, monkeypatch, channels, filters, taps, settings, channels_last, schedules
):
    used = set()
    for kind, name in schedules:
        method = getattr(kind, name)

        def spy(*given, kind=kind, method=method):
            used.add(kind)
            return method(*given)

        monkeypatch.setattr(kind, name, spy)
    w, bias = randn(filters, channels, *taps), randn(filters)
    named = dict(zip(("strides", "padding", "dilations"), settings, strict=True))
    there, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if channels_last else [(0, 1, 2, 3)] * 2

    def convolved(x):
        return ops.relu(ops.conv(x.transpose(back), w, bias, **named)).transpose(there)

    shapes = {"x": [("images", channels, "height", "width")[axis] for axis in there]}
    engine = compile_for(convolved, randn(2, channels, 9, 31).transpose(there), shapes=shapes)
    for shape in [(2, channels, 9, 31), (3, channels, 14, 52), (2, channels, 7, 10)]:
        x = randn(*shape)
        x[1, 0, 4, 8] = np.nan
        operands = [torch.from_numpy(a).double() for a in (x, w, bias)]
        expected = torch.conv2d(*operands, *settings).relu().permute(there)
        assert_close(engine(x.transpose(there)), expected.numpy(), 1e-5)
    assert used == {kind for kind, _ in schedules}


@pytest.mark.parametrize("channels", [1, 3, 8, 20])
@pytest.mark.parametrize("channels_last", [False, True])
def test_convolution_of_a_volume(compile_for, channels, channels_last):
    x, w = randn(2, channels, 4, 5, 19), randn(12, channels, 3, 3, 3)
    there, back = ((0, 2, 3, 4, 1), (0, 4, 1, 2, 3)) if channels_last else [range(5)] * 2

    given = x.transpose(there)
    found = compile_for(lambda x: ops.conv(x.transpose(*back), w, padding=1), given)(given)

    volume, weights = (torch.from_numpy(each).double() for each in (x, w))
    assert_close(found, torch.conv3d(volume, weights, None, 1, 1).numpy())


def test_windows_over_a_small_image_with_many_channels(compile_for):
    x, w = randn(2, 50, 6, 9), randn(50, 1, 5, 3)

    def both(x):
        return ops.conv(x, w, padding=1, groups=50), ops.max_pool(x, 5, strides=1, padding=2)

    filtered, pooled = compile_for(both, x)(x)
    image, filters = (torch.from_numpy(each).double() for each in (x, w))
    assert_close(filtered, torch.conv2d(image, filters, None, 1, 1, 1, 50).numpy())
    np.testing.assert_array_equal(pooled, torch.max_pool2d(image, 5, 1, 2).numpy())


@pytest.mark.parametrize("filters", [1, 24])
def test_the_phases_of_a_transposed_convolution(compile_for, filters):
    first, second = randn(8, filters, 2, 2), randn(filters, 1, 2, 2)

    def enlarged(x):
        y = ops.relu(ops.conv_transpose(x, first, strides=2))
        return ops.tanh(ops.conv_transpose(y, second, strides=2) / 8)

    engine = compile_for(enlarged, randn(1, 8, 5, 9), shapes={"x": [1, 8, "height", "width"]})
    for x in (randn(1, 8, 5, 9), randn(1, 8, 12, 21)):
        y, a, b = (torch.from_numpy(each).double() for each in (x, first, second))
        y = torch.conv_transpose2d(torch.conv_transpose2d(y, a, None, 2).relu(), b, None, 2)
        assert_close(engine(x), (y / 8).tanh().numpy(), 1e-5)


@pytest.mark.parametrize(("groups", "filters", "side"), [(7, 28, 19), (2, 10, 5), (4, 56, 1)])
def test_groups_of_a_small_row_major_image(compile_for, groups, filters, side):
    x, w = randn(2, 28, side, side + 2), randn(filters, 28 // groups, 3, 3)

    found = compile_for(lambda x: ops.conv(x, w, padding=1, groups=groups), x)(x)

    image, weights = (torch.from_numpy(each).double() for each in (x, w))
    assert_close(found, torch.conv2d(image, weights, None, 1, 1, 1, groups).numpy())


@pytest.mark.parametrize(
    ("groups", "each", "filters"), [(19, 1, 2), (9, 1, 4), (7, 1, 3), (21, 2, 2)]
)
def test_several_filters_for_each_channel(compile_for, groups, each, filters):
    x, w = randn(2, 9, 13, groups * each), randn(groups * filters, each, 5, 5)

    def filtered(x):
        y = ops.conv(x.transpose(0, 3, 1, 2), w, padding=2, strides=(2, 1), groups=groups)
        return y.transpose(0, 2, 3, 1)

    image, weights = torch.from_numpy(x).double().permute(0, 3, 1, 2), torch.from_numpy(w).double()
    expected = torch.conv2d(image, weights, None, (2, 1), 2, 1, groups).permute(0, 2, 3, 1)
    assert_close(compile_for(filtered, x)(x), expected.numpy())


@pytest.mark.parametrize("times", [2, 3, 4])
def test_repeated_elements_of_rows_of_any_length(compile_for, times):
    engine = compile_for(lambda x: np.repeat(x, times, 1), randn(3, 21), shapes={"x": [3, "n"]})
    for x in (randn(3, 21), randn(3, 2), randn(3, 64)):
        np.testing.assert_array_equal(engine(x), np.repeat(x, times, 1))


def test_a_pooled_image_stays_channels_last_in_a_concatenation(compile_for):
    x, first, second = randn(1, 3, 12, 14), randn(20, 3, 1, 1), randn(12, 20, 1, 1)

    def dense(x, conv, pool, concat, first, second):
        pooled = pool(conv(x, first), 2)
        return pool(concat([pooled, conv(pooled, second)], 1), 2)

    engine = compile_for(lambda x: dense(x, ops.conv, ops.max_pool, ops.concat, first, second), x)

    pooling = engine.plan({"x": x}).kernels[1].loops
    assert pooling.axes[-1].extent == 20 and not scattered(pooling.stores, pooling.axes[-1], 4)
    image, *weights = (torch.from_numpy(each).double() for each in (x, first, second))
    assert_close(
        engine(x), dense(image, torch.conv2d, torch.max_pool2d, torch.cat, *weights).numpy()
    )


@pytest.mark.parametrize("width", [1, 7, 19, 32, 33, 64, 65])
@pytest.mark.parametrize("stride", [1, 2])
def test_padding_never_wins_the_pooling_of_a_narrow_image(compile_for, width, stride):
    x = -1 - abs(randn(2, 3, 5, width))
    x[1, 1, 2, width // 2] = np.nan

    found = compile_for(lambda x: ops.max_pool(x, 3, strides=stride, padding=1), x)(x)

    np.testing.assert_array_equal(found, torch.max_pool2d(torch.from_numpy(x), 3, stride, 1))
