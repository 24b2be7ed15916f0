"""Loop kernels: what lowering hands to the code generators.

A kernel says what to compute and nothing of tiles or threads. It names no tensor, so repeated
layers give equal kernels and share their code. Every extent is at least 1, and its expressions
may be evaluated only where all variables are within their extents.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I8, I32, DType
from jitnn.ir.index import Extent, Index, Size, Symbol, Var, product
from jitnn.ir.scalar import Buffer, Checked, Conditions, Hole, Narrowed, Reduce, Scalar
from jitnn.ir.terms import Term, term_class, walk

ACCUMULATOR = Hole("acc", F32)
"""The sum of products in a matrix or attention kernel."""
INTEGER_ACCUMULATOR = Hole("acc", I32)


def accumulator_for(operands: DType) -> Hole:
    return INTEGER_ACCUMULATOR if operands == I8 else ACCUMULATOR


@term_class
class Store(Term):
    """`buffer[offset] = value`, of the buffer's own type."""

    buffer: Buffer
    offset: Index
    value: Scalar


WIDEST_CHAIN = 256
"""The most columns in each matmul of a `ChainKernel`."""
CHUNK = 32
FEW_ROWS = 4
"""Up to this many rows, a matmul has no `ChunkStore`s, and its `Reduce`s run over whole rows."""


@term_class
class ChunkStore(Store):
    """In a `MatmulKernel`: stores the sum of a float32 `value` over each run of `CHUNK` columns.

    The columns are a static multiple of `CHUNK`, and the offset is the same throughout a run.
    """


@term_class
class GuardedStore(Store):
    """In a product of up to `FEW_ROWS` rows: done only where `when` holds, but may always load."""

    when: Conditions


class Kernel(Term):
    stores: tuple[Store, ...]

    @cached_property
    def terms(self) -> list[Term]:
        return walk(self.fields)

    @cached_property
    def buffers(self) -> list[Buffer]:
        """By position, which counts from 0 with no gaps."""
        return sorted((t for t in self.terms if isinstance(t, Buffer)), key=lambda b: b.position)

    @cached_property
    def written(self) -> frozenset[Buffer]:
        stored = [t.buffer for t in self.terms if isinstance(t, Store)]
        return frozenset(
            stored + [t.fault for t in self.terms if isinstance(t, Checked | Narrowed)]
        )

    @cached_property
    def symbols(self) -> list[Symbol]:
        return sorted((t for t in self.terms if isinstance(t, Symbol)), key=lambda s: s.number)

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        """The sets of variables that an emitter may count through with one integer."""
        return []

    def counts_fit_int32(self) -> bool:
        """Whether 32 bits hold every size and loop count, with room for tiles to overhang."""
        counts = [buffer.size for buffer in self.buffers]
        counts += [term for term in self.terms if isinstance(term, Symbol | Extent)]
        counts += [term.extent for term in self.terms if isinstance(term, Var)]
        counts += [product(var.extent for var in domain) for domain in self.domains]
        return all(sizes.at_most(count, 1 << 30) for count in counts)


@term_class
class MapKernel(Kernel):
    """Do the stores at each point of `axes`, in any order. With no axes there is one point.

    The last axis is the one to vectorise. The values may hold `Reduce`s, which each point runs
    through by itself: pooling, depthwise convolution, short sums.
    """

    axes: tuple[Var, ...]
    stores: tuple[Store, ...]

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return [self.axes]


@term_class
class RowKernel(Kernel):
    """Reductions along rows, and what follows them: sums, softmax, norms.

    Each point of `outer` (maybe empty) is a row, which runs over `inner` (never empty). Every
    `Reduce` here has `inner` as its axes and depends only on `outer`, and later ones may use
    earlier ones. `row_stores` are done once for a row, and `stores` at each of its points; either
    may be empty. Memory may be contiguous along the last inner axis or along the last outer one.
    """

    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    row_stores: tuple[Store, ...]
    stores: tuple[Store, ...]

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return [self.outer, self.inner]


@term_class
class SerialKernel(Kernel):
    """For scans and scatters. Points of `lanes` (maybe empty) touch disjoint memory.

    Each goes through `steps` in row-major order. A step evaluates all its values and offsets, and
    then stores. Its loads may read the stored buffers, and see what earlier steps wrote.
    """

    lanes: tuple[Var, ...]
    steps: tuple[Var, ...]
    stores: tuple[Store, ...]

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return [self.lanes, self.steps]


POSITION = Hole("position", I32)
LONGEST_SORT, MOST_BOXES = 1 << 13, 1 << 18
"""The longest rows of a `SortKernel` and of a `SuppressionKernel`."""


@term_class
class SortKernel(Kernel):
    """Orders each row's places by an int32 `key`, least first. Ties keep their order.

    `key` depends on (row, place). The stores depend on (row, rank), and in them `POSITION` is the
    place that has that rank. There may be fewer ranks than places.
    """

    row: Var
    place: Var
    rank: Var
    key: Scalar
    stores: tuple[Store, ...]


@term_class
class SuppressionKernel(SortKernel):
    """Gives a rank only to a `candidate` that clashes with none that has an earlier one.

    `POSITION` is -1 for the ranks that are left over.
    """

    candidate: Scalar
    features: tuple[Scalar, ...]
    """Float32s of (row, place), such as a box's sides."""
    kept_features: tuple[Hole, ...]
    """The same, of a place that has a rank."""
    clashes: Scalar
    """A formula of both kinds of features."""


class WeightLayout(NamedTuple):
    """A constant right operand is stored as [batch][column // panel][depth][column % panel].

    Columns are padded with zeros to a multiple of `panel`, and depth to one of `depth_multiple`.
    """

    panel: int
    depth_multiple: int
    group: int = 1
    """This many steps of the depth lie side by side, within each column. It divides the above."""
    column_sums: bool = False
    """Whether a panel of int8s in groups of 4 ends with its columns' sums, as int32s."""
    if_small: WeightLayout | None = None
    """Replaces it for int8s of which no even step of the depth and the next add up to over 128."""
    widens: bool = False
    """Whether float32s that were widened from 16 bits may be stored in those, to be widened again
    by the kernel. The left operand is then of another type than the right."""


@term_class
class MatmulKernel(Kernel):
    """`ACCUMULATOR = sum over depth of left * right`, then the stores: matmul and convolution.

    `left` depends on (batch, row, depth), `right` on (batch, depth, column), and the stores on
    (batch, row, column). Both operands are float32, float16, bfloat16 or int8. Only with up to
    `FEW_ROWS` rows may `left` hold `Reduce`s, which depend on batch and row alone.
    An operand is often one `Load`, with `when` for a convolution's padding, but may be any
    expression. Indices often divide: a convolution's row is (image, y, x), flattened.

    On a GPU, the stores may be `ChunkStore`s, and may hold `Reduce`s
    that depend on batch and row alone. That is how a norm folds into the matmuls on either side.
    They may also hold another product's `dot_product`, if the generator gives one.
    """

    batch: Var
    row: Var
    column: Var
    depth: Var
    left: Scalar
    right: Scalar
    stores: tuple[Store, ...]
    channels: Size
    """Depth is (tap, channel), flattened: a convolution's input channels, else the whole depth."""
    packed: bool
    """Whether `right` is a `Load` of a constant in the generator's `weight_layout`."""
    tf32: bool
    """Whether float32 operands may be rounded to TF32, and sums of float8 be about as coarse."""

    @property
    def accumulator(self) -> Hole:
        return accumulator_for(self.left.dtype)

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return [(self.batch, self.row, self.column)]

    @property
    def products(self) -> list[MatmulKernel]:
        """Those that the accumulator adds up, without stores."""
        return [self.changed(stores=())]

    def changed(self, **changes: Any) -> MatmulKernel:
        return type(self)(*[changes.get(f.name, getattr(self, f.name)) for f in fields(self)])


@term_class
class MatmulSumKernel(MatmulKernel):
    """Its accumulator also takes more products of the same batch, rows and columns."""

    addends: tuple[MatmulKernel, ...]

    @property
    def products(self) -> list[MatmulKernel]:
        return [MatmulKernel(*self.changed(stores=()).fields[:-1]), *self.addends]


@term_class
class ChainKernel(Kernel):
    """Back-to-back products with packed weights, which pass their results on within the chip.

    The layers have the same rows and no batch, and each after the first has a `Hole` for its
    `left`. One before the last has no stores, or only that of what it passes on, which no later
    layer loads.
    """

    layers: tuple[MatmulKernel, ...]
    hidden: tuple[Scalar, ...]
    """What each layer but the last passes on, over its own (row, column) and `ACCUMULATOR`."""

    def __post_init__(self) -> None:
        self.stores = tuple(store for layer in self.layers for store in layer.stores)

    @property
    def widths(self) -> str:
        extents = [self.layers[0].depth.extent, *(layer.column.extent for layer in self.layers)]
        return " -> ".join(map(str, extents))

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return [domain for layer in self.layers for domain in layer.domains]


class ZeroedRows(StrEnum):
    """The rows of attention that weigh each value by 0, where a plain softmax gives NaN."""

    NONE = "None"
    HIDDEN = "Hidden"
    """Those whose scores are all -inf."""
    NAN = "Nan"
    """Also those with a score of +inf or NaN, as in a model that replaces NaN weights."""


@term_class
class AttentionKernel(Kernel):
    """`softmax over key of score`, times `values`, with no score matrix in memory.

    `queries` depends on (batch, row, depth), `keys` on (batch, key, depth) and `values` on (batch,
    key, channel); batch includes the heads. They are typed and formed as a matmul's operands.
    `score` is a float32 over (batch, row, key) in which `ACCUMULATOR` is the query-key product;
    it may be -inf, or near the lowest float, where a masked row must still average its values.
    In the stores, over (batch, row, channel), `ACCUMULATOR` is the result. Depth and channel have
    static extents.
    """

    batch: Var
    row: Var
    key: Var
    depth: Var
    channel: Var
    queries: Scalar
    keys: Scalar
    values: Scalar
    score: Scalar
    stores: tuple[Store, ...]
    zeroed_rows: ZeroedRows
    tf32: bool

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return [(self.batch, self.row, self.channel)]


@term_class
class ProjectedAttentionKernel(Kernel):
    """A product with no batch and one row-major store, and then attention that reads that.

    Its queries, keys and values are three equal parts of the columns, which start `gap` apart. In
    each, the columns of head `batch % heads` start at `pitch` times that.
    """

    projection: MatmulKernel
    attention: AttentionKernel
    heads: int
    pitch: int
    gap: int

    def __post_init__(self) -> None:
        self.stores = self.projection.stores + self.attention.stores

    @property
    def domains(self) -> list[tuple[Var, ...]]:
        return self.projection.domains + self.attention.domains


PREFETCHES = 2
"""Enough for a gate's weight beside that of its product."""


class TiledView(NamedTuple):
    """Part of a buffer, as TMA loads tiles from it. Axes are listed innermost first."""

    buffer: Buffer
    start: Size
    """In elements."""
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    """In bytes, for each axis but the innermost, which is contiguous."""
    box: tuple[int, ...]
    swizzle: int
    steps: tuple[int, ...] | None = None
    corners: tuple[int, ...] | None = None
    """With `steps`, for a convolution's windows: see `TensorMap`."""
    rounds_to_tf32: bool = False


@dataclass(frozen=True)
class Program:
    """A generated kernel, and how to launch it.

    Its argument block holds the addresses of the kernel's `buffers`, then the values of `sizes`.
    It must be right for any number of blocks, of which `blocks` is the most useful, so that one
    captured graph serves many shapes. Its source has placeholders for the model's names.
    """

    name: str
    source: str
    sizes: tuple[Size, ...]
    blocks: Size
    threads: int = 1
    shared_bytes: int = 0
    """On the CPU, each thread's scratch memory."""
    workspace_bytes: Size = 0
    """If not 0, the next word is the address of this much uninitialised device memory."""
    counters: int = 0
    """If not 0, one more word follows: the address of this many int32 zeros, to be left zero."""
    tensor_maps: tuple[TiledView, ...] = ()
    """After those comes one word for each: the device address of its encoded tensor map."""
    dependent: bool = False
    """Whether it may start during the previous kernel, reading only its arguments and weights."""
    language: str = "native"
    """Or "python", for numba.cuda."""
    prefetch_bytes: int = 0
    """If not 0, `sizes` ends with `PREFETCHES` pairs of zeros. The runtime may put an address and a
    count of bytes in each, of so many in all, for the kernel to bring into L2."""
    edit_of: Program | None = None
    """If a user wrote the source, the generated program that it replaces."""

    @property
    def generated(self) -> Program:
        return self.edit_of or self


class Generator(ABC):
    """A back end. It decides on sizes through `jitnn.ir.sizes`, by a few fixed ranges.

    The passes ask it which launches it can join, and by default it joins none.
    """

    optional_kernels: frozenset[type[Kernel]] = frozenset()
    """The kinds that it generates although they need not be, as ops can do without them."""

    @abstractmethod
    def weight_layout(self, dtype: DType, columns: int, depth: int, channels: int) -> WeightLayout:
        """`channels` is as in `MatmulKernel`."""

    @abstractmethod
    def generate(self, kernel: Kernel, name: str) -> Program: ...

    def fits_on_chip(self, chain: ChainKernel) -> bool:
        return False

    def can_add(self, kernel: MatmulSumKernel) -> bool:
        return False

    def gains_by_joining(self, kernel: ProjectedAttentionKernel) -> bool:
        return False

    def dot_product(self, kernel: MatmulKernel) -> Reduce | None:
        """Its sum, if the stores of a matmul over the same loops may hold that."""
        return None

    def divide(self, kernel: Kernel) -> list[Kernel]:
        """Kernels with the same effect. Buffers that only they use are numbered after the rest."""
        return [kernel]
