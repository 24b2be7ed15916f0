"""The passes, in order: from traced outputs to launches. Each is verified, and can be dumped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from jitnn.ir.graph import Table
from jitnn.ir.kernel import Generator
from jitnn.ir.plan import Step
from jitnn.ops import Tensor
from jitnn.ops.barriers import Barrier
from jitnn.ops.builder import apply
from jitnn.ops.leaves import Input
from jitnn.ops.views import Copy
from jitnn.passes.appends import appended
from jitnn.passes.attention import recognise_attention
from jitnn.passes.chains import chained
from jitnn.passes.coded_weights import keep_as_weights
from jitnn.passes.composites import recognise_composite
from jitnn.passes.concats import in_blocks
from jitnn.passes.division import divided
from jitnn.passes.dumps import dump_graph, dump_launches
from jitnn.passes.float8 import float8_product
from jitnn.passes.fusion import fuse
from jitnn.passes.gates import gated
from jitnn.passes.group_norms import group_norm_by_channels
from jitnn.passes.images import channels_last_input, fourth_channel
from jitnn.passes.lowering import Lowering
from jitnn.passes.norm_folding import fold_norms
from jitnn.passes.precision import NARROW_TYPES, narrow
from jitnn.passes.projections import projected
from jitnn.passes.quantization import integer_product
from jitnn.passes.requantization import move_integers
from jitnn.passes.reshapes import linear_reshapes
from jitnn.passes.rewrite import attributed_to, rewrite
from jitnn.passes.settings import Settings
from jitnn.passes.small_images import across_channels
from jitnn.passes.splits import split_after
from jitnn.passes.sums import summed
from jitnn.passes.unpadding import without_padding
from jitnn.passes.verifier import verify_graph, verify_launches
from jitnn.passes.weight_quantization import BITS, quantize_weights
from jitnn.passes.weights import fold_into_convolution, fold_matmul, merge_projections

T = TypeVar("T")


class Pass(NamedTuple, Generic[T]):
    name: str
    run: Callable[[Sequence[T]], Sequence[T]]
    applies: bool = True


def _graph_passes(settings: Settings) -> list[Pass[Tensor]]:
    wide, precision, weights = settings.keep_wide, settings.precision, settings.weights
    is_narrow = precision in NARROW_TYPES
    copies = [channels_last_input, fourth_channel if settings.is_gpu else across_channels]
    return [
        Pass("quantised_constants", keep_as_weights),
        Pass("unpadding", without_padding),
        Pass("split_at", lambda x: split_after(x, settings.split_at), bool(settings.split_at)),
        Pass("constant_matmuls", lambda x: rewrite(x, [fold_matmul])),
        Pass("weights", lambda x: quantize_weights(x, BITS[str(weights)], wide), bool(weights)),
        Pass("integer_moves", lambda x: rewrite(x, [move_integers])),
        Pass("integer_matmul", lambda x: rewrite(x, [integer_product])),
        Pass("batch_norm_folding", lambda x: rewrite(x, [fold_into_convolution(precision)])),
        Pass("composites", lambda x: rewrite(x, [recognise_composite])),
        Pass("group_norms", lambda x: rewrite(x, [group_norm_by_channels]), not settings.is_gpu),
        Pass("attention", lambda x: rewrite(x, [recognise_attention])),
        Pass("float8_matmul", lambda x: rewrite(x, [float8_product]), settings.has_float8),
        Pass("sibling_matmuls", merge_projections),
        Pass(
            "norm_folding",
            lambda x: fold_norms(x, NARROW_TYPES[precision], wide),
            is_narrow and settings.is_gpu,
        ),
        Pass("precision", lambda x: narrow(x, NARROW_TYPES[precision], wide), is_narrow),
        Pass("long_concats", lambda x: rewrite(x, [in_blocks])),
        Pass("channels_last", lambda x: rewrite(x, copies)),
        Pass("row_major_reshapes", linear_reshapes, not settings.is_gpu),
        Pass("output_buffers", _own_values),
    ]


def _launch_passes(generator: Generator, settings: Settings) -> list[Pass[Step]]:
    limit, is_gpu = settings.memory_limit, settings.is_gpu
    return [
        Pass("gated_matmuls", lambda x: gated(x, generator, limit), is_gpu),
        Pass("matmul_sums", lambda x: summed(x, generator), is_gpu),
        Pass("matmul_chains", lambda x: chained(x, generator, limit)),
        Pass("qkv_attention", lambda x: projected(x, generator), is_gpu),
        Pass("cache_append", lambda x: appended(x, generator, limit), is_gpu),
        Pass("division", lambda x: divided(x, generator)),
    ]


def simplify(outputs: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    """The same results from the graph that is best to lower."""
    dump_graph("traced", outputs)
    for name, run, applies in _graph_passes(settings):
        if applies and settings.runs(name):
            before, outputs = outputs, run(outputs)
            verify_graph(name, before, outputs)
            dump_graph(name, outputs)
    return list(outputs)


def lower(outputs: Sequence[Tensor], generator: Generator, settings: Settings) -> list[Step]:
    """The launches that compute simplified outputs."""
    partition = fuse([value for value in outputs if 0 not in value.shape], settings)
    lowering = Lowering(partition, generator.weight_layout, settings.precision)
    steps: Sequence[Step] = lowering.run(outputs)
    verify_launches("fusion", steps, outputs)
    dump_launches("fusion", steps)
    for name, run, applies in _launch_passes(generator, settings):
        if applies and settings.runs(name):
            before, steps = steps, run(steps)
            if steps != before:
                verify_launches(name, steps, outputs)
            dump_launches(name, steps)
    return list(steps)


def _own_values(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Each output is written by a kernel, into a buffer of its own."""
    distinct: dict[Tensor, None] = {}
    result = []
    for position, value in enumerate(outputs):
        value = value.inputs[0] if isinstance(value.op, Barrier) else value
        if value.is_constant or isinstance(value.op, Input | Table) or value in distinct:
            with attributed_to(value.origins):
                value = apply(Copy(position), value)
        distinct[value] = None
        result.append(value)
    return result
