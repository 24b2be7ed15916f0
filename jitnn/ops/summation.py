"""Einstein summation, as matrix products of two operands at a time."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jitnn.ir import sizes
from jitnn.ir.errors import ShapeError
from jitnn.ir.index import Size, product
from jitnn.ops import views
from jitnn.ops.builder import as_tensor, op
from jitnn.ops.indexing import take_at
from jitnn.ops.rules import broadcast_shape
from jitnn.ops.tensor import Tensor, TensorLike

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        return views.transpose(self.tensor, [self.labels.index(label) for label in labels])

    def keeping(self, wanted: Collection[str]) -> _Labelled:
        summed = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return _Labelled(self.tensor.sum(summed), [x for x in self.labels if x in wanted])


def _labels(term: str, dotted: int) -> list[str]:
    """The `dotted` axes of an ellipsis get numbers, counted from the right as they broadcast."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ShapeError(f"a term has letters and at most one '...', unlike {term!r}")
    numbers = [f".{number:02}" for number in range(dotted if match[2] else 0, 0, -1)]
    return [*match[1], *numbers, *match[3]]


def _labelled(term: str, x: Tensor) -> _Labelled:
    """A label that occurs twice takes the diagonal."""
    labels = _labels(term, x.ndim - len(term.replace("...", "")))
    if len(labels) != x.ndim:
        raise ShapeError(f"the term {term!r} does not name the axes of {x!r}")
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return _Labelled(x, labels)
    shape = tuple(x.shape[labels.index(label)] for label in distinct)
    sources = tuple(map(distinct.index, labels))
    if not sizes.same_shape(x.shape, [shape[source] for source in sources]):
        raise ShapeError(f"axes with one label in {term!r} must have one size, unlike {x!r}")
    return _Labelled(take_at(x, sources, [], shape), distinct)


def _contract(a: _Labelled, b: _Labelled, wanted: Collection[str]) -> _Labelled:
    a, b = a.keeping({*wanted, *b.labels}), b.keeping({*wanted, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label in b.labels and label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = broadcast_shape(a.sizes(inner), b.sizes(inner))

    def matrices(x: _Labelled, outer: list[str]) -> Tensor:
        whole = views.broadcast_to(
            x.ordered(batch + outer + inner), [*x.sizes(batch + outer), *depth]
        )
        return whole.reshape(*x.sizes(batch), product(x.sizes(outer)), product(depth))

    left, right = matrices(a, rows), matrices(b, columns).mT
    result = left @ right if inner else left * right
    result = result.reshape(*result.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Labelled(result, batch + rows + columns)


@op
def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """As NumPy's. Operands are contracted from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ShapeError(f"{equation!r} takes {len(terms)} operands, not {len(operands)}")
    first, *rest = (_labelled(term, as_tensor(x)) for term, x in zip(terms, operands, strict=True))
    given = {label for x in (first, *rest) for label in x.labels}
    once = "".join(sorted(letter for letter in given if left.count(letter) == 1))
    output = _labels(right if arrow else f"...{once}", sum(label[0] == "." for label in given))
    if len(set(output)) < len(output) or not given.issuperset(output):
        raise ShapeError(f"the result's labels must be distinct ones of the operands: {equation!r}")
    while rest:
        second, *rest = rest
        first = _contract(first, second, {*output, *(label for x in rest for label in x.labels)})
    return first.keeping(output).ordered(output)
