import itertools

import numpy as np
import pytest

import jitnn
from tests.onnx.models import Fixed, check, check_node, floats, ints, parsed

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("target", [[floats(1, 1, 1.7, 0.6)], [None, ints(2, 3, 1, 20)]])
def test_resize_interpolates(randn, transform, mode, target):
    inputs = [randn(2, 3, 7, 9), None, *target]
    check_node("Resize", inputs, mode=mode, coordinate_transformation_mode=transform)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("target", [[floats(1, 1, 3, 0.75)], [None, ints(2, 3, 14, 13)]])
def test_resize_picks_the_nearest(randn, transform, rounding, target):
    inputs = [randn(2, 3, 7, 9), None, *target]
    check_node("Resize", inputs, nearest_mode=rounding, coordinate_transformation_mode=transform)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(1, 1, 2, 2.5), (1, 1, 0.7, 0.5)])
def test_resize_of_opset_10(randn, mode, scales):
    check_node("Resize", [randn(1, 2, 10, 7), floats(*scales)], version=10, mode=mode)


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 0.9, 1 / 300, 1.1])
def test_scaled_sizes_round_as_float32_does(scale):
    text = "g (float[n] x) => (int64[1] y) { resized = Resize(x, , scales)  y = Shape(resized) }"
    feeds = [{"x": np.zeros(n, "f4")} for n in (300, 310, 599, 600, 2100, 2101)]
    check(parsed(text, scales=np.float32([scale])), *feeds)


def test_upsample_of_opset_7(device, randn):
    scales = [1.0, 1.0, 2.0, 3.0]
    check_node(
        "Upsample", [randn(1, 2, 3, 5)], version=7, mode="linear", scales=scales, device=device
    )


@pytest.mark.parametrize(
    ("shape", "taps", "attributes"),
    [
        ((2, 6, 11), (16,), {"strides": [8], "pads": [4, 4]}),
        ((2, 6, 5, 4), (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ((1, 6, 5, 4), (2, 3), {"strides": [3, 1], "dilations": [2, 3], "group": 3}),
        ((1, 6, 5, 4), (1, 2), {"strides": [3, 4], "output_padding": [2, 0], "group": 6}),
        ((1, 6, 5, 4), (3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 6, 5, 4), (3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 6, 5, 4), (3, 4), {"strides": [2, 3], "output_shape": [8, 13]}),
        ((1, 6, 3, 4, 2), (2, 3, 2), {"strides": [2, 2, 1], "pads": [0, 1, 0, 1, 0, 0]}),
    ],
)
def test_transposed_convolution(device, randn, shape, taps, attributes):
    weight, bias = randn(6, 5, *taps), randn(5 * attributes.get("group", 1))
    check_node(
        "ConvTranspose", [randn(*shape), Fixed(weight), Fixed(bias)], device=device, **attributes
    )


WINDOWS = [
    {"pads": [1, 0, 1, 1], "ceil_mode": 1},
    {"pads": [2, 1, 2, 1], "ceil_mode": 1},
    {"pads": [0, 1, 1, 0], "dilations": [2, 1]},
    {"auto_pad": "SAME_LOWER"},
    {"auto_pad": "VALID"},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("kind", "outputs", "attributes"),
    [
        ("AveragePool", ["f4"], {}),
        ("AveragePool", ["f4"], {"count_include_pad": 1}),
        ("LpPool", ["f4"], {"p": 3}),
        ("MaxPool", ["f4", "i8"], {}),
        ("MaxPool", ["f4", "i8"], {"storage_order": 1}),
    ],
)
def test_pooling(randn, kind, outputs, attributes, window):
    x = randn(2, 3, 10, 7).round()
    check_node(kind, [x], outputs, kernel_shape=[3, 2], strides=[2, 3], **window, **attributes)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(0, 2, 1, 1, 0, 3), (0, -1, 2, 0, 1, -2)])
def test_padding(randn, mode, pads):
    check_node("Pad", [randn(2, 4, 6), ints(*pads), Fixed(1.5, "f4")], mode=mode)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    list(
        itertools.product(["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1])
    ),
)
def test_grid_sampling_far_outside(randn, mode, padding, corners):
    inputs = [randn(2, 3, 5, 6), 2 * randn(2, 7, 4, 2)]
    check_node("GridSample", inputs, mode=mode, padding_mode=padding, align_corners=corners)


BOXES = np.array([[0, 0, 15, 9], [3.3, 2.1, 4.2, 19], [-4, 6, 30, 8.5], [5, 5, 5, 5]], "f4")


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align(randn, samples, transform):
    check_node(
        "RoiAlign",
        [randn(2, 3, 9, 11), BOXES, np.array([1, 0, 1, 0])],
        output_height=2,
        output_width=3,
        spatial_scale=0.6,
        sampling_ratio=samples,
        coordinate_transformation_mode=transform,
    )


def test_max_roi_pool(randn):
    rois = np.column_stack([np.array([1, 0, 1, 0], "f4"), BOXES])
    check_node("MaxRoiPool", [randn(2, 3, 9, 11), rois], pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("threshold", [None, np.float32([0.2]), np.float32([9])])
def test_non_max_suppression(device, randn, threshold):
    inputs = [randn(2, 90, 4), randn(2, 3, 90), ints(11), floats(0.3), threshold]
    check_node("NonMaxSuppression", inputs, ["i8"], device=device)


@pytest.mark.parametrize(("most", "iou"), [(0, 0.3), (7, 0.9), (25, 0.02), (2**62, 0.1)])
def test_suppression_with_ties_and_uneven_classes(device, randn, most, iou):
    """The best boxes alone give the 7, but not the 25."""
    scores = np.round(randn(2, 4, 301) + np.float32([[3], [-9], [0], [-1.5]]), 1)
    inputs = [randn(2, 301, 4), scores, ints(most), floats(iou), floats(0.5)]
    check_node("NonMaxSuppression", inputs, ["i8"], device=device)


@pytest.mark.parametrize("count", [1, 2, 41, 700])
@pytest.mark.usefixtures("either_form")
def test_suppression_along_a_chain_of_overlaps(count):
    """Each box overlaps only the next, so whether the last survives depends on all of them."""
    boxes = (
        np.float32([0, 0, 1, 3]) + np.float32([0, 2, 0, 2]) * np.arange(count, dtype="f4")[:, None]
    )
    scores = -np.arange(count, dtype="f4")
    inputs = [boxes[None, ::-1].copy(), scores[None, None, ::-1].copy(), ints(999), floats(0.1)]
    check_node("NonMaxSuppression", inputs, ["i8"])


SUPPRESSION = """g (float[n, b, 4] boxes, float[n, c, b] scores, int64[1] most) => (int64[k, 3] y) {
    y = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, iou, least)
}"""


@pytest.mark.usefixtures("either_form")
def test_suppression_at_dynamic_sizes_and_limits(randn):
    model = parsed(SUPPRESSION, iou=np.float32([0.2]), least=np.float32([-0.5]))
    cases = [(2, 3, 90, 5), (1, 1, 1, 2**62), (1, 2, 700, 0), (3, 1, 50, 1), (1, 1, 40_001, 300)]
    feeds = [
        {
            "boxes": abs(randn(n, b, 4)),
            "scores": np.round(randn(n, c, b), 2),
            "most": np.array([most]),
        }
        for n, c, b, most in cases
    ]
    check(model, *feeds)


def test_the_cpu_suppresses_in_one_kernel(randn):
    model = parsed(SUPPRESSION, iou=np.float32([0.2]), least=np.float32([-0.5]))
    feed = {"boxes": abs(randn(1, 90, 4)), "scores": randn(1, 2, 90), "most": np.array([9])}

    kernels = jitnn.compile(model, device="cpu").plan(feed).kernels

    assert [kernel.name for kernel in kernels].count("k_suppress") == 1


def test_a_dynamic_image_that_is_reshaped_to_a_fixed_shape(device, randn):
    model = parsed(
        """g (float[n, 6, h, w] x) => (float[1, 6, 3, 4] y) {
            a = Conv(x, weights)
            b = Reshape(a, halves)
            c = Transpose<perm = [0, 2, 1, 3, 4]>(b)
            d = Reshape(c, whole)
            y = Conv(d, weights)
        }""",
        weights=randn(6, 6, 1, 1),
        halves=np.array([1, 2, 3, 3, 4]),
        whole=np.array([1, 6, 3, 4]),
    )
    shapes = [(1, 6, 3, 4), (1, 6, 6, 2), (2, 6, 1, 6)]
    check(model, *[{"x": randn(*shape)} for shape in shapes], device=device)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_large_window_is_pooled_by_axes(device, randn, kind):
    settings = {"kernel_shape": [9, 6], "pads": [4, 1, 2, 3], "dilations": [1, 2]}
    check_node(kind, [randn(2, 3, 11, 14)], device=device, **settings)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_non_zero_of_many_elements(device, share):
    mask = np.random.default_rng(0).random((13, 79)) < share
    check_node("NonZero", [mask], ["i8"], device=device)


@pytest.mark.parametrize(("taps", "dilations"), [((3, 3), [1, 1]), ((1, 4), [1, 2])])
def test_an_infinity_reaches_only_its_own_window(device, randn, taps, dilations):
    x = randn(1, 4, 3, 5)
    x[0, 1, 1, 2] = np.inf
    inputs = [x, Fixed(randn(4, 3, *taps))]
    check_node("ConvTranspose", inputs, device=device, strides=[2, 3], dilations=dilations)
