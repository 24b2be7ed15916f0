"""Non-maximum suppression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from jitnn.ir import scalar as sc
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I16, I32, I64, U8, value_range
from jitnn.ir.graph import Operand, TensorType, Value
from jitnn.ir.index import Size, Var
from jitnn.ir.kernel import MOST_BOXES, POSITION, Kernel, SuppressionKernel
from jitnn.ops import elementwise as ew
from jitnn.ops import loops
from jitnn.ops.builder import apply, holding, known, known_sizes
from jitnn.ops.compaction import flatnonzero, owners
from jitnn.ops.creation import arange, full, ones, zeros
from jitnn.ops.indexing import cumsum, put_along_axis, take
from jitnn.ops.native import Native, StoreAt
from jitnn.ops.sorting import integer_keys, key_at_place
from jitnn.ops.tensor import Tensor

T = TypeVar("T", Tensor, sc.Scalar)

_BLOCK = 32
_LEADERS = 2
"""For each box that is wanted, so many of the best are tried before all the candidates are."""
_ALL_PAIRS = 640
"""Up to this many candidates are all compared with each other."""
_LOW_HALF = (1 << 32) - 1
_GONE = value_range(I64)[0] + _LOW_HALF
"""Less than any box's key, and yet with a valid slot."""


def _iou(a: Sequence[T], b: Sequence[T], where: Callable[..., T]) -> T:
    """Intersection over union, or NaN if both are empty. A box is four sides and its area."""
    # These cost less than a minimum or a maximum that keeps NaN, which the areas do in any case.
    starts = [where(a[i] > b[i], a[i], b[i]) for i in (0, 1)]
    ends = [where(a[i] < b[i], a[i], b[i]) for i in (2, 3)]
    spans = [end - start for start, end in zip(starts, ends, strict=True)]
    height, width = (where(span < 0, 0, span) for span in spans)
    shared = height * width
    return shared / (a[4] + b[4] - shared)


def _with_area(sides: Sequence[T]) -> list[T]:
    top, left, bottom, right = sides
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union, which is 0 for empty boxes. Their sides lie along the last axis."""
    first, second = (_with_area([x[..., n] for n in range(4)]) for x in (a, b))
    ratios = _iou(first, second, ew.where)
    return ew.where(ratios > 0, ratios, 0)


@dataclass(frozen=True)
class Suppress(Native):
    """For each class of each image, its first `most` survivors and then -1s.

    Inputs: keys that are least for the best boxes, and the other operands of `non_max_suppression`.
    """

    kind: ClassVar[type[Kernel]] = SuppressionKernel

    most: Size

    def result(self, inputs: Sequence[Value]) -> TensorType:
        images, classes, _ = inputs[0].shape
        return TensorType(I32, (images * classes, self.most))

    def kernel(self, inputs: Sequence[Operand], store: StoreAt) -> Kernel:
        keys, candidates, corners, threshold = inputs
        images, classes, count = keys.shape
        row, box, rank = map(Var, ("row", "box", "rank"), (images * classes, count, self.most))
        point = row // classes, row % classes, box
        own = _with_area([corners.at((point[0], box, n)) for n in range(4)])
        kept = tuple(sc.Hole(f"kept{n}", F32) for n in range(len(own)))
        clashes = _iou(list[sc.Scalar](kept), own, sc.select) > threshold.at(())
        sort = row, box, rank, keys.at(point), (store((row, rank), POSITION),)
        return SuppressionKernel(*sort, candidates.at(point), tuple(own), kept, clashes)


def _in_one_kernel(
    scores: Tensor, candidates: Tensor, corners: Tensor, threshold: Tensor, most: Tensor
) -> Tensor:
    count = scores.shape[-1]
    limit = sizes.minimum(known_sizes(ew.clip(most.astype(I64), 0, MOST_BOXES))[0], count)
    if sizes.equal(limit, 0):
        return zeros(0, I64)
    kept = apply(Suppress(limit), ~integer_keys(scores), candidates, corners, threshold)
    with holding(lambda: [kept]):
        rows, ranks = owners((kept >= 0).astype(I32).sum(-1).astype(I64))
    return rows * count + take(kept.reshape(kept.size), rows * limit + ranks).astype(I64)


def _sides(corners: Tensor, rows: Tensor, places: Tensor, classes: Size) -> list[Tensor]:
    """Of the boxes at these positions in the scores, which lie in these rows."""
    images, count, _ = corners.shape
    boxes = (rows // classes - rows) * count + places
    return _with_area([take(corners[..., n].reshape(images * count), boxes) for n in range(4)])


def _best_first(firsts: Tensor, scores: Tensor) -> Tensor:
    """The place of each candidate, by class and then by score. Its class starts at `firsts`."""
    bits = _ALL_PAIRS.bit_length()
    keys = ((firsts.astype(I64) << 33) - integer_keys(scores).astype(I64) << bits) + arange(
        scores.size
    )
    return (keys[:, None] < keys).astype(I32).sum(0)


def _unbeaten(beats: Tensor) -> Tensor:
    """1 for each box that no survivor beats. Only an earlier box can beat a later one.

    Each trip settles one more link of every chain of overlaps, and chains are short.
    """

    def settle(_: Tensor, state: Sequence[Tensor], __: Sequence[Tensor]) -> loops.Trip:
        alive = (beats & state[0][:, None]).max(0) ^ 1
        return loops.Trip((alive ^ state[0]).max() != 0, [alive])

    loop = loops.Loop(settle, [ones(beats.shape[0], U8)], beats.shape[0], reads=[beats])
    alive: Tensor = loops.run(loop, short=0)[0][0]
    return alive


def _by_all_pairs(
    scores: Tensor, places: Tensor, corners: Tensor, threshold: Tensor, most: Tensor
) -> tuple[Tensor, Tensor]:
    images, classes, count = scores.shape
    rows, numbers = places // count, arange(places.size, dtype=I32)
    lengths = put_along_axis(zeros(images * classes, I32), rows, 1, 0, "add")
    firsts = take(cumsum(lengths, 0) - lengths, rows)
    ranks = _best_first(firsts, take(scores.reshape(scores.size), places))
    places = put_along_axis(places, ranks, places, 0)
    sides = _sides(corners, rows, places, classes)
    overlap = _iou([side[:, None] for side in sides], sides, ew.where) > threshold
    is_rival = (firsts <= numbers[:, None]) & (numbers[:, None] < numbers)
    held = [rows, places, firsts]
    with holding(lambda: held):
        alive = _unbeaten((overlap & is_rival).astype(U8)).astype(I64)
        before = cumsum(alive, 0) - alive
        held.append(kept := (alive != 0) & (before - take(before, firsts) < most))
        chosen = take(places, flatnonzero(kept))
    return chosen, put_along_axis(zeros(images * classes, I64), rows, kept.astype(I64), 0, "add")


def _slots(keys: Tensor) -> Tensor:
    return ~keys & _LOW_HALF


def _take_in_turn(
    keys: Tensor,
    sides: Sequence[Tensor],
    rows: Tensor,
    classes: Size,
    threshold: Tensor,
    most: Tensor,
) -> Tensor:
    """The keys that are taken, as [trips, classes]. Block n of the boxes is of class `rows[n]`.

    In each trip, every class takes its best box and drops those that it overlaps.
    """

    def take_best(trip: Tensor, state: Sequence[Tensor], _: Sequence[Tensor]) -> loops.Trip:
        keys, block_best = state
        best = put_along_axis(full(classes, _GONE, I64), rows, block_best, 0, "max")
        winners = take(best, rows)[:, None]
        own = [take(side.reshape(side.size), _slots(winners)) for side in sides]
        is_dropped = (keys == winners) | (_iou(own, sides, ew.where) > threshold)
        keys = ew.where(is_dropped, _GONE, keys)
        block_best = keys.max(-1)
        goes_on = (block_best.max() != _GONE) & (trip + 1 < most)
        return loops.Trip(goes_on, [keys, block_best], [best])

    reads = [rows, *sides, threshold, most]
    return loops.run(loops.Loop(take_best, [keys, keys.max(-1)], keys.size, reads=reads))[1][0]


def _survivors(
    scores: Tensor, candidates: Tensor, corners: Tensor, threshold: Tensor, most: Tensor
) -> tuple[Tensor, Tensor]:
    """Their positions, and how many each class has.

    Many candidates are packed into blocks of one class each, so an empty class costs no work.
    """
    (images, classes, _), counts = scores.shape, _counts(candidates)
    held = [counts]
    with holding(lambda: held):
        places = flatnonzero(candidates)
        if places.size == 0:
            return places, counts
        if sizes.at_most(places.size, _ALL_PAIRS):
            held.clear()
            return _by_all_pairs(scores, places, corners, threshold, most)
        held.append(places)
        rows, ranks = owners((counts + _BLOCK - 1) // _BLOCK)
        within = ranks[:, None] * _BLOCK + arange(_BLOCK)
        own_counts, ends = (take(x, rows)[:, None] for x in (counts, cumsum(counts, 0)))
        places = take(places, ends - ew.maximum(own_counts - within, 1))
        sides = _sides(corners, rows[:, None], places, classes)
        # A key's lower half makes the earlier of two equal scores win, and says where it lies.
        keys = integer_keys(take(scores.reshape(scores.size), places)).astype(I64) << 32
        keys += _LOW_HALF - arange(keys.size).reshape(keys.shape)
        keys = ew.where(within < own_counts, keys, _GONE)
        held[:] = [places]
        taken = _take_in_turn(keys, sides, rows, images * classes, threshold, most).T
        found = (taken != _GONE) & (most > 0)
        order = _slots(take(taken.reshape(taken.size), flatnonzero(found)))
    return take(places.reshape(places.size), order), found.sum(1)


def _counts(mask: Tensor) -> Tensor:
    return mask.astype(I32).sum(-1).reshape(mask.shape[0] * mask.shape[1]).astype(I64)


def non_max_suppression(
    scores: Tensor, candidates: Tensor, corners: Tensor, threshold: Tensor, most: Tensor
) -> Tensor:
    """The row-major positions in `scores` of the survivors, by class and then best first.

    `scores` and the mask `candidates` are [images, classes, boxes], and `corners` is
    [images, boxes, 4], with the lower coordinates first. A box goes if its intersection over union
    with a better survivor of its class exceeds the threshold. A class keeps at most `most`.
    """
    scores, is_float32 = scores.astype(F32), corners.dtype == threshold.dtype == F32
    if Suppress.is_available() and is_float32 and sizes.at_most(scores.shape[-1], MOST_BOXES):
        return _in_one_kernel(scores, candidates, corners, threshold, most)
    counts = _counts(candidates)
    with holding(lambda: [counts]):
        if known(counts.max() // (_LEADERS + 1) > most):
            coarse = ew.where(candidates, ~integer_keys(scores) >> 16, value_range(I16)[1])
            coarse = coarse.astype(I16)
            leaders = candidates & (coarse <= key_at_place(coarse, most.astype(I32) * _LEADERS))
            with holding(lambda: [leaders]):
                kept, kept_counts = _survivors(scores, leaders, corners, threshold, most)
            if known(((kept_counts >= most) | (_counts(leaders) == counts)).min()):
                return kept
        return _survivors(scores, candidates, corners, threshold, most)[0]
