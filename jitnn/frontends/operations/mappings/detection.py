"""Operations on boxes, which are (x1, y1, x2, y2) unless stated. Class 0 is the background."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from jitnn import ops
from jitnn.frontends.operations.arguments import (
    channels_first,
    chosen,
    in_layout,
    of_shape,
    size_list,
)
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I32, I64
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size
from jitnn.ir.magnitudes import INT64_MAX
from jitnn.ops import Tensor, loops
from jitnn.ops.boxes import box_iou, non_max_suppression
from jitnn.ops.compaction import unravel
from jitnn.ops.indexing import take_at
from jitnn.ops.padding import folded_positions
from jitnn.ops.roi import roi_align, roi_pool
from jitnn.ops.rules import at_least, of_rank

_SINGULAR = 1e-5
_LONGEST_STEP = 1.5


def roi(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    shape: Sequence[int],
    ratios: Sequence[float],
    nchw: bool,
    samples: Sequence[int] | None = None,
) -> Tensor:
    """Averages `samples` in each bin; without them, takes its largest pixel."""
    at_least("the output size", 1, *shape)
    if not all(ratio > 0 for ratio in ratios):
        raise ShapeError(f"the ratios must be positive, not {ratios}")
    x, scales = channels_first(x, nchw), [1 / ratio for ratio in ratios]
    of_shape("the boxes", boxes, (images.size, 4))
    if images.size == 0:
        y = ops.zeros((0, x.shape[1], *shape))
    elif samples is None:
        y = roi_pool(x, boxes, images, shape, scales)
    else:
        y = roi_align(x, boxes, images, shape, scales, samples)
    return in_layout(y, nchw)


def _moved(centres: Tensor, extents: Tensor, deltas: Tensor) -> Tensor:
    """The corners of boxes after a shift and a change of size, both relative."""
    centres, half = centres + deltas[..., :2] * extents, extents * ops.exp(deltas[..., 2:]) / 2
    return ops.concat([centres - half, centres + half], -1)


def _transformed(boxes: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
    extents = boxes[..., 2:] - boxes[..., :2]
    limits = ops.concat([image_sizes[..., ::-1]] * 2, -1)
    return ops.clip(_moved(boxes[..., :2] + extents / 2, extents, deltas), 0, limits)


def transform_boxes(boxes: Tensor, deltas: Tensor, images: Tensor, image_sizes: Tensor) -> Tensor:
    of_rank("the deltas", deltas, 2)
    each = deltas.reshape(deltas.shape[0], deltas.shape[1] // 4, 4)
    limits = ops.take(image_sizes, images)[:, None]
    return _transformed(boxes[:, None], each, limits).reshape(deltas.shape)


def _rows(x: Tensor, positions: Tensor) -> Tensor:
    """From x, [rows, items, fields], the items at each row's positions."""
    return take_at(x, (0, None, 2), [positions[..., None]], (*positions.shape, x.shape[2]))


def above(scores: Tensor, least: Tensor | float) -> Tensor:
    return ops.where(scores > least, scores, -math.inf)


def take_in_turn(
    scores: Tensor, boxes: Tensor, rounds: Size, lowered: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> list[Tensor]:
    """Each round, every row takes its best box. Gives their scores and positions, [rows, rounds].

    A score of -inf is out of the running. `lowered` gives the next scores, from the present ones,
    the boxes' overlaps with the one just taken, and its position. Where few of many boxes are
    wanted, this beats sorting them and comparing all pairs.
    """

    def take_best(_: Tensor, state: Sequence[Tensor], __: Sequence[Tensor]) -> loops.Trip:
        (left,), best = state, ops.argmax(state[0], 1, True)
        overlap = box_iou(_rows(boxes, best), boxes)
        gone = (left == -math.inf) | (ops.arange(left.shape[1]) == best)
        taken = [ops.take_along_axis(left, best, 1)[:, 0], best[:, 0]]
        return loops.Trip(None, [ops.where(gone, -math.inf, lowered(left, overlap, best))], taken)

    return [x.T for x in loops.run(loops.Loop(take_best, [scores], rounds, reads=[boxes]))[1]]


def soft_suppression(
    scores: Tensor,
    boxes: Tensor,
    images: Tensor,
    least_score: float,
    most: int,
    kernel: int,
    iou: float,
    sigma: float,
    least_kept_score: float,
) -> list[Tensor]:
    """A box lowers the scores of those that it overlaps in its class and image."""
    kernels: dict[int, Callable[[Tensor], Tensor]] = {
        0: lambda overlap: (overlap < iou).astype(F32),
        1: lambda overlap: ops.where(overlap < iou, 1, 1 - overlap),
        2: lambda overlap: ops.exp(-overlap * overlap / sigma),
    }
    lowering, (count, classes) = (
        chosen("the kernel", kernels, kernel),
        of_rank("the scores", scores, 2).shape,
    )
    boxes, scores = boxes.reshape(count, classes, 4).swapaxes(0, 1)[1:], scores.T[1:]
    rounds = 0 if scores.size == 0 else size_list((scores > least_score).sum(1).max())[0]
    if sizes.equal(rounds, 0):
        return [ops.zeros(0), ops.zeros((0, 4)), ops.zeros(0, I32), ops.zeros(0, I32)]

    def lowered(left: Tensor, overlap: Tensor, best: Tensor) -> Tensor:
        less = left * lowering(overlap)
        kept = ops.where(less < least_kept_score, -math.inf, less)
        return ops.where(ops.take(images, best) == images, kept, left)

    taken, positions = take_in_turn(above(scores, least_score), boxes, rounds, lowered)
    scores = taken.reshape(taken.size)
    places = (positions + ops.arange(classes - 1)[:, None] * count).reshape(taken.size)
    turns = ops.flatnonzero(scores > -math.inf)
    turns = turns[ops.argsort(scores[turns], descending=True)]
    if most >= 0:
        image, rank = images[places[turns] % count], ops.arange(turns.size)
        better = (image[:, None] == image) & (rank < rank[:, None])
        turns = turns[ops.flatnonzero(better.sum(1) < most)]
    picked = places[turns]
    order = ops.argsort(images[picked % count].astype(I64) * classes + picked // count)
    picked, corners = picked[order], boxes.reshape((classes - 1) * count, 4)
    return [scores[turns[order]], corners[picked], picked // count + 1, images[picked % count]]


def generate_proposals(
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Tensor,
    strides: Sequence[float],
    most_before: int,
    most_after: int,
    iou: float,
    least_size: float,
    nchw: bool,
) -> list[Tensor]:
    scores, deltas = (in_layout(channels_first(x, nchw), False) for x in (scores, deltas))
    images, height, width, kinds = scores.shape
    count, limits = height * width * kinds, image_sizes[:, None]
    row, column, kind = unravel(ops.arange(count), (height, width, kinds))
    shifts = ops.stack([column.astype(F32) * strides[1], row.astype(F32) * strides[0]] * 2, 1)
    boxes = _transformed(anchors[kind] + shifts, deltas.reshape(images, count, 4), limits)
    best = sizes.minimum(most_before, count) if most_before > 0 else count
    scores, order = ops.top_k(scores.reshape(images, count), best)
    boxes = _rows(boxes, order)
    extents = boxes[..., 2:] - boxes[..., :2]
    fit = (extents > least_size) & (boxes[..., :2] + extents / 2 < limits[..., ::-1])
    # An overlap of exactly `iou` suppresses.
    threshold = ops.constant(np.nextafter(np.float32(iou), -1), F32)
    most = ops.constant(most_after if most_after > 0 else INT64_MAX, I64)
    picked = non_max_suppression(scores[:, None], ops.all(fit, -1)[:, None], boxes, threshold, most)
    return [scores.reshape(-1)[picked], boxes.reshape(-1, 4)[picked], picked // best]


def _best(scores: Tensor, boxes: Tensor, least: float, iou: float, most: int) -> list[Tensor]:
    """The scores of each row's `most` best survivors, filled out with -inf; and their positions."""
    return take_in_turn(
        above(scores, least),
        boxes,
        sizes.fixed(sizes.minimum(most, scores.shape[1])),
        lambda left, overlap, _: ops.where(overlap >= iou, -math.inf, left),
    )


def _leading(scores: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """`top_k`, filled out with -inf if the rows are too short."""
    length = scores.shape[1]
    filled = ops.pad(scores, [(0, 0), (0, sizes.maximum(count - length, 0))], -math.inf)
    values, positions = ops.top_k(filled, count)
    return values, ops.minimum(positions, length - 1)


def postprocess_detections(
    scores: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    divisors: Sequence[float],
    per_class: bool,
    most: int,
    classes_per_box: int,
    most_per_class: int,
    least_score: float,
    iou: float,
    background_in_labels: bool = False,
    background: int = 1,
) -> list[Tensor]:
    """Anchors are (y, x, height, width) about their centres, and results (y1, x1, y2, x2)."""
    at_least("the number of detections", 1, most, most_per_class if per_class else classes_per_box)
    scores = of_rank("the scores", scores, 3)[..., background:]
    images, count, classes = scores.shape
    of_shape("the boxes", deltas[..., :4], (images, count, 4))
    of_shape("the anchors", anchors, (count, 4))
    boxes = _moved(anchors[:, :2], anchors[:, 2:], deltas[..., :4] / ops.constant(divisors, F32))
    if per_class:
        rows = scores.mT.reshape(images * classes, count)
        wanted = min(most, most_per_class)
        rows, order = _best(rows, ops.repeat(boxes, classes, 0), least_score, iou, wanted)
        scores, places = _leading(rows.reshape(images, -1), most)
        labels, found = places // rows.shape[1], scores > -math.inf
        picked = ops.take_along_axis(order.reshape(images, -1), places, 1)
    else:
        scores = above(scores, -math.inf)  # A NaN must not hide the box's other classes.
        rows, order = _best(scores.max(2), boxes, least_score, iou, most)
        rows, places = _leading(rows, most)
        each, picked = (
            sizes.minimum(classes_per_box, classes),
            ops.take_along_axis(order, places, 1),
        )
        scores, labels = (x.reshape(images, -1) for x in ops.top_k(_rows(scores, picked), each))
        picked, found = ops.repeat(picked, each, 1), ops.repeat(rows > -math.inf, each, 1)
    spare = [(0, 0), (0, most * (1 if per_class else classes_per_box) - found.shape[1])]
    return [
        ops.pad(ops.where(found, scores, 0), spare),
        ops.pad(ops.where(found[..., None], _rows(boxes, picked), 0), [*spare, (0, 0)]),
        ops.pad(ops.where(found, labels + int(background_in_labels), 0), spare),
        found.sum(1),
    ]


def ssd_detections(
    deltas: Tensor,
    scores: Tensor,
    anchors: Tensor,
    classes: int,
    divisors: Sequence[float],
    most: int,
    classes_per_box: int,
    least_score: float,
    iou: float,
    per_class: bool = False,
    most_per_class: int = 100,
) -> list[Tensor]:
    """As TFLite and NNRt order them. A score beyond those of the `classes` is the background's."""
    background = int(not sizes.equal(of_rank("the scores", scores, 3).shape[-1], classes))
    limits = (most, classes_per_box, most_per_class, least_score, iou)
    best, boxes, labels, counts = postprocess_detections(
        scores, deltas, anchors, divisors, per_class, *limits, background=background
    )
    return [boxes, labels, best, counts]


def heatmap_keypoints(x: Tensor, boxes: Tensor, nchw: bool) -> list[Tensor]:
    """One Newton step from each heat map's peak."""
    x = channels_first(x, nchw)
    count, points, size, _ = x.shape
    flat = of_shape("the heat maps", x, (count, points, size, size)).reshape(count, points, -1)
    row, column = unravel(ops.argmax(flat, -1, True), (size, size))
    down, across = unravel(ops.arange(9), (3, 3))
    near = [folded_positions(p - 1, size, "reflect") for p in (row + down, column + across)]
    grid = ops.take_along_axis(flat, near[0] * size + near[1], -1)
    nw, north, ne, west, peak, east, sw, south, se = ops.moveaxis(grid, -1, 0)
    gx, gy = (east - west) / 2, (south - north) / 2
    xx, yy, xy = west - 2 * peak + east, north - 2 * peak + south, (se - sw - ne + nw) / 4
    determinant = xx * yy - xy * xy
    singular = abs(determinant) < _SINGULAR * (1 + xx * yy)
    dx, dy = (
        ops.where(singular, 0, d / determinant) for d in (xy * gy - yy * gx, xy * gx - xx * gy)
    )
    shrink = _LONGEST_STEP / ops.maximum(ops.maximum(abs(dx), abs(dy)), _LONGEST_STEP)
    dx, dy = dx * shrink, dy * shrink
    score = peak + gx * dx + gy * dy + ((xx * dx + xy * dy) * dx + (xy * dx + yy * dy) * dy) / 2
    cells = ops.concat([column, row], -1).astype(F32) + ops.stack([dx, dy], -1) + 0.5
    start, end = boxes[:, None, :2], boxes[:, None, 2:]
    return [score, cells / size * (end - start) + start]
