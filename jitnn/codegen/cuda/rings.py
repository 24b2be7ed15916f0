"""Stages of shared memory that one thread fills with TMA, and warpgroups use up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnn.codegen.cuda.boxes import Boxes
from jitnn.codegen.cuda.families import GroupSums, Part
from jitnn.codegen.cuda.operands import tile_type
from jitnn.codegen.cuda.sweeps import Axis
from jitnn.codegen.cuda.writer import Writer, shared_aligned
from jitnn.ir.index import Index, Var

BARRIER_BYTES_FOR_A_STAGE = 16


class Feed(NamedTuple):
    """An operand that TMA loads. Its tile is `lines`, each of which runs `along` memory."""

    name: str
    boxes: Boxes
    along: Axis
    lines: Axis
    along_rows: bool = False
    is_constant: bool = False
    apart: int = 1
    """From the rank of one block that shares it to that of the next."""

    @property
    def bytes(self) -> int:
        return self.lines.length * self.along.length * self.boxes.view.buffer.dtype.itemsize

    @property
    def sharing(self) -> int:
        """The blocks that have this same tile. Each loads a box of its lines, for them all."""
        return self.lines.length // self.boxes.view.box[1]


def stage_bytes(feeds: Sequence[Feed]) -> int:
    return sum(shared_aligned(feed.bytes) for feed in feeds)


def open_rings(writer: Writer, rings: Sequence[Ring], loader: int) -> None:
    """The loading thread sends for its tensor maps while thread 0 sets up the barriers."""
    with writer.block(f"if ({writer.known[writer.thread]} == {loader})"):
        for feed in (x for ring in rings for feeds in ring.fillings for x in feeds):
            writer.line(f"acquire_tensor_map({feed.name}_map);")
    writer.line("__syncwarp();")
    writer.line("cluster_sync_mbarriers();" if writer.cluster > 1 else "__syncthreads();")


class Ring:
    """`Ring` of warpgroups.cuh. The loader and each reader go round it, each at its own stage."""

    def __init__(
        self,
        writer: Writer,
        name: str,
        stages: int,
        fillings: Sequence[Sequence[Feed]],
        reading_warps: int,
        least_bytes: int = 0,
    ) -> None:
        """A stage holds any one of `fillings`. Together they take at least `least_bytes`.

        `open_rings` must follow.
        """
        self.writer, self.name, self.stages, self.fillings = writer, name, stages, fillings
        self._stride = max(map(stage_bytes, fillings))
        start = writer.allocate_shared(max(stages * self._stride, least_bytes))
        for feeds in fillings:
            for number, feed in enumerate(feeds):
                view, (rows, depth) = feed.boxes.view, (feed.lines.length, feed.along.length)
                shape = (depth, rows) if feed.along_rows else (rows, depth)
                kind = tile_type(view.buffer.dtype, *shape, feed.along_rows)
                first = start + stage_bytes(feeds[:number])
                writer.add_tensor_map(f"{feed.name}_map", view)
                writer.line(f"const auto {feed.name} = {kind}::at_byte({first});")
        barriers = writer.allocate_shared((stages + 1) * BARRIER_BYTES_FOR_A_STAGE)
        self.spare_barrier = barriers + stages * BARRIER_BYTES_FOR_A_STAGE
        sharing = max(feed.sharing * feed.apart for feeds in fillings for feed in feeds)
        kind = f"Ring<{stages}{f', {sharing}' * (sharing > 1)}>"
        writer.line(f"auto {name} = {kind}::at_byte({barriers}, {reading_warps});")

    def tile(self, feed: str) -> str:
        """That of the current stage."""
        return f"{feed}.after({self.name}.stage * {self._stride})"

    # The loader's side

    def fill(self, member: Index = 0, feeds: Sequence[Feed] = ()) -> None:
        """Load the next stage, by default with the first filling. See `Feed.sharing`."""
        feeds = feeds or self.fillings[0]
        self._load(self._claim(feeds), feeds, member)

    def fill_each(self, step: Var, count: str, member: Index, feeds: Sequence[Feed]) -> None:
        """Load `count` stages. A dependent launch sends for its first weights before it waits."""
        writer, first = self.writer, "0"
        if writer.must_wait and (early := [x for x in feeds if x.is_constant]):
            first = writer.let(writer.index_type, "early", writer.at_most(count, self.stages))
            with writer.loop(step, end=first):
                self._load(self._claim(feeds), early, member)
            self._call("rewind", first)
            writer.wait_for_inputs()
            with writer.loop(step, end=first):
                landed = f"{self.name}.full({self.name}.stage)"
                self._load(landed, [x for x in feeds if x not in early], member)
        writer.wait_for_inputs()
        writer.line("#pragma unroll 1")
        with writer.loop(step, first, end=count):
            self.fill(member, feeds)

    def drain(self) -> None:
        """The loader's last act in a cluster, whose other blocks still release its stages."""
        self._call("drain")

    def _claim(self, feeds: Sequence[Feed]) -> str:
        expected = sum(feed.bytes for feed in feeds)
        return self.writer.let("u32", "landed", f"{self.name}.claim({expected})")

    def _load(self, landed: str, feeds: Sequence[Feed], member: Index) -> None:
        writer = self.writer
        for feed in feeds:
            name, (view, coordinates), along, lines = feed[:4]
            length, count = view.box[:2]
            function = "tma_load_windows" if view.corners else "tma_load"
            function += f"<{feed.sharing}{f', {feed.apart}' * (feed.apart > 1)}>" * (
                feed.sharing > 1
            )
            line = member // feed.apart % feed.sharing * count
            for panel in range(along.length // length):
                with writer.scope():
                    first = writer.index(lines.start + line)
                    if view.corners and writer.cluster > 1:  # A share may have no windows at all.
                        first = writer.at_most(first, lines.extent - 1)
                    writer.define(lines.var, first, lines.name)
                    writer.define(along.var, writer.index(along.start + panel * length), along.name)
                    to = f"{self.tile(name)}.start"
                    if (skipped := (panel * lines.length + line) * view.swizzle) != 0:
                        to += f" + {writer.index(skipped)}"
                    corner = ", ".join(map(writer.index, coordinates))
                    writer.line(f"{function}({to}, {name}_map, {landed}, {corner});")
        self.advance()

    # The readers' side

    def wait_until_full(self) -> None:
        self._call("wait_until_full")

    def advance(self) -> None:
        self._call("advance")

    def keep(self) -> None:
        """Advance from a stage that the tensor cores may still be reading."""
        self._call("keep")

    def release_kept(self) -> None:
        self._call("release_kept")

    def release(self) -> None:
        """Hand back the current stage, and advance."""
        self._call("release")

    def accumulate(
        self, step: Var, sums: GroupSums, left: Part, right: Part, depth: int, count: str = ""
    ) -> None:
        """A product's main loop. Each step starts while the one before it still runs.

        A tile that is no feed of this ring is in shared memory already, one for each step.
        """
        writer, fed = self.writer, {x.name for feeds in self.fillings for x in feeds}
        # If ptxas knows that the loop runs, it moves uses of the sums above their last wait, and
        # then serialises every wgmma to make that right.
        count = f"int(opaque(u32({count or writer.index(step.extent)})))"
        writer.line("#pragma unroll 1")
        with writer.loop(step, end=count):
            now = writer.known[step]
            left, right = (
                x._replace(tile=self.tile(x.tile) if x.tile in fed else f"{x.tile}[{now}]")
                for x in (left, right)
            )
            self.wait_until_full()
            sums.start(left, right, depth)
            sums.wait(pending=1)
            self.release_kept()
            self.keep()
        sums.wait()
        self.release_kept()

    def _call(self, method: str, arguments: str = "") -> None:
        self.writer.line(f"{self.name}.{method}({arguments});")
