"""An order in which a model's nodes can run."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter


def run_order(sources: Sequence[Collection[int]]) -> list[int]:
    """The nodes' own order, except that each follows its sources. May raise `CycleError`."""
    if all(source < node for node, earlier in enumerate(sources) for source in earlier):
        return list(range(len(sources)))
    sorter = TopologicalSorter(dict(enumerate(sources)))
    sorter.prepare()
    order, ready = [], list[int]()
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, node)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order
