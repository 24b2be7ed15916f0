"""Traces a step, for a checkpoint's family or for an export with past and present tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jitnn import ops
from jitnn.decoding.choosing import choose
from jitnn.decoding.traits import SOURCE_MASK, SWITCHES, TEXT_INPUTS, Export, presents_of
from jitnn.frontends.base import Model
from jitnn.ir import sizes
from jitnn.ir.dtypes import F32, I64, DType
from jitnn.ir.errors import CACHE, ModelError
from jitnn.ir.graph import TensorType, schedule
from jitnn.models.base import EncoderDecoder, LanguageModel, PositionBias
from jitnn.models.layers import grouped_attention, visible_keys
from jitnn.ops import Tensor
from jitnn.ops.attend import causal_mask, key_distances
from jitnn.ops.builder import apply, source_operation
from jitnn.ops.elementwise import Pointwise
from jitnn.ops.products import Matmul
from jitnn.ops.state import Append, Earlier, Paged, append
from jitnn.ops.views import Concat
from jitnn.passes.precision import narrow_cast
from jitnn.passes.rewrite import attributed_to, rebuild, with_inputs

if TYPE_CHECKING:
    from jitnn.decoding.step import DecodingStep

_LENGTH_AXIS = 2


def trace_step(step: DecodingStep, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """The step's outputs, and then its writes to the cache."""
    table, new = inputs["attention_mask"], inputs["input_ids"].shape[1]
    new_slots = inputs["new_slots"] if "new_slots" in inputs else table[:, table.shape[1] - new :]
    source_table = inputs.get("source_slots", table)
    cache = _Cache(step.slots, step.narrow, step.narrows_queries, new_slots, table, source_table)
    if "source" in inputs:
        _trace_encoder(step.model.loaded, inputs["source"], cache)
        return [ops.zeros([0], I64), ops.zeros([0], F32), *cache.written]
    if "logits" in inputs:
        logits = inputs["logits"]
    elif isinstance(model := step.model.loaded, LanguageModel):
        hidden = model.decode(inputs["input_ids"], inputs["position_ids"], cache)
        logits = model.logits(hidden[:, -1])
    else:
        logits = _last_position(_trace_export(model, inputs, cache))
    with source_operation("sampling", "of the next token"):
        return [*choose(logits.astype(F32), inputs, step.traits.generation), *cache.written]


@dataclass
class _Cache:
    """A family's `Cache`. The encoder's positions lie among the decoder's, in the same states."""

    slots: int
    narrow: DType | None
    narrows_queries: bool
    new_slots: Tensor
    table: Tensor
    source_table: Tensor
    written: list[Tensor] = field(default_factory=list)

    def _state(
        self, key: str, like: Tensor | TensorType
    ) -> tuple[str, DType, tuple[int, int, int]]:
        heads, size = sizes.fixed(like.shape[1]), sizes.fixed(like.shape[3])
        dtype = self.narrow if self.narrow is not None and like.dtype == F32 else like.dtype
        return key, dtype, (heads, self.slots, size)

    def extended(self, key: str, new: Tensor, table: Tensor) -> Tensor:
        op = Append(*self._state(key, new))
        stored = new if op.dtype == new.dtype else narrow_cast(new, op.dtype, CACHE)
        self.written.append(append(op, stored, self.new_slots, table))
        return self.written[-1].astype(new.dtype)

    def of_encoder(self, key: str, like: Tensor | TensorType) -> Tensor:
        return apply(Paged(*self._state(key, like)), self.source_table).astype(like.dtype)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        bias: PositionBias | None = None,
    ) -> Tensor:
        with source_operation("attention", f"in layer {layer}"):
            total, new = self.table.shape[1], queries.shape[_LENGTH_AXIS]
            distance = key_distances(new, total, total - new)
            mask = causal_mask(distance, window) & visible_keys(self.table)
            if bias is not None:
                mask = ops.where(mask, bias(distance[None]), -math.inf)
            pairs = zip(_keys_of(layer), (keys, values), strict=True)
            keys, values = (self.extended(key, x, self.table) for key, x in pairs)
            return self._attention(queries, keys, values, mask, scale)

    def attend_encoder(self, layer: int, queries: Tensor, *, scale: float | None = None) -> Tensor:
        table = self.source_table
        with source_operation("attention", f"to the encoder, in layer {layer}"):
            keys, values = (self.of_encoder(key, queries) for key in _keys_of(layer))
            mask = None if isinstance(table.shape[1], int) else visible_keys(table)
            return self._attention(queries, keys, values, mask, scale)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        if self.narrow is not None and self.narrows_queries:
            q, k, v = (narrow_cast(x, self.narrow, CACHE) for x in (q, k, v))
        return grouped_attention(q, k, v, mask, scale).astype(F32)


def _keys_of(layer: int) -> tuple[str, str]:
    return f"keys of layer {layer}", f"values of layer {layer}"


def _trace_encoder(model: Model, source: Tensor, cache: _Cache) -> None:
    table = cache.source_table
    with source_operation("reading", "of the encoder's mask"):
        mask = (table != 0).astype(I64)
    if isinstance(model, EncoderDecoder):
        names = (spec.name for spec in model.encoder_inputs)
        encoded = model.encode(dict(zip(names, (source, mask), strict=False)))
        results = [x for pair in model.encoder_keys_and_values(encoded) for x in pair]
        keys = [key for layer in range(model.layers) for key in _keys_of(layer)]
    else:
        assert isinstance(model, Export) and model.encoder is not None
        names = (spec.name for spec in model.encoder.inputs)
        results = list(model.encoder.trace(dict(zip(names, (source, mask), strict=False))))
        keys = [spec.name for spec in presents_of(model)]
    for key, new in zip(keys, results, strict=True):
        with source_operation("caching", f"of the encoder's {key}"):
            cache.extended(key, new, table)


def _trace_export(model: Model, inputs: Mapping[str, Tensor], cache: _Cache) -> Tensor:
    """Its logits. Each present tensor becomes the cache itself."""
    batch, new = inputs["input_ids"].shape
    start = sizes.dimension(cache.table.shape[1] - new)
    feed, presents = {}, presents_of(model)
    for spec in model.inputs:
        if spec.name in (*TEXT_INPUTS, SOURCE_MASK):
            x = inputs.get(spec.name, cache.source_table)
            with source_operation("reading", f"of {spec.name}"):
                feed[spec.name] = (x != 0 if spec.name.endswith("mask") else x).astype(spec.dtype)
        elif spec.name in SWITCHES:
            value = start != 0 if spec.name == "use_cache_branch" else 1
            feed[spec.name] = ops.full([1] * len(spec.shape or ()), value, spec.dtype)
        else:
            _, heads, _, size = spec.shape or ()
            past = TensorType(spec.dtype, (batch, int(heads), start, int(size)))
            if spec in presents:
                feed[spec.name] = apply(Earlier(past, spec.name))
            else:
                with source_operation("reading", f"of {spec.name}"):
                    feed[spec.name] = cache.of_encoder(spec.name.replace("encoder", "past"), past)
    results = model.trace_left_padded(feed)
    parts = {
        results[position]: (spec.name, _new_part(results[position], feed[spec.name], spec.name))
        for spec, position in presents.items()
    }

    def cached(present: Tensor, rebuilt: Mapping[Tensor, Tensor]) -> Tensor | None:
        if present not in parts:
            return None
        key, part = parts[present]
        if part is present:
            part = with_inputs(present, [rebuilt.get(x, x) for x in present.inputs])
        with attributed_to(present.origins):
            return cache.extended(key, rebuilt.get(part, part), cache.table).reshape(present.shape)

    logits = rebuild([results[0], *parts], cached)[0]
    for each in schedule([logits, *cache.written]):
        if isinstance(each.op, Earlier):
            raise ModelError(f"the decoder must read {each.op.key!r} only to extend it")
    if len(cache.written) != len(presents):
        raise ModelError("each present output of the decoder must be computed, and distinct")
    return logits


def _new_part(present: Tensor, past: Tensor, name: str) -> Tensor:
    if 0 in past.shape:
        return present
    if (
        present.op != Concat(_LENGTH_AXIS)
        or len(present.inputs) != 2
        or present.inputs[0] is not past
    ):
        raise ModelError(f"the decoder must extend {name!r} by concatenating the new positions")
    return present.inputs[1]


def _last_position(logits: Tensor) -> Tensor:
    """A prompt needs the vocabulary's matmul only for its last token."""
    if logits.ndim != 3:
        raise ModelError(
            f"a decoder's first output must be [batch, new, vocabulary], not {logits!r}"
        )
    return _last_row(logits)[:, 0]


def _last_row(x: Tensor) -> Tensor:
    """Goes back through any bias, cap or cast."""
    with attributed_to(x.origins):
        if isinstance(x.op, Matmul) and x.inputs[1].ndim == 2:
            return apply(x.op, x.inputs[0][..., -1:, :], x.inputs[1])
        if isinstance(x.op, Pointwise):
            has_rows = [part.ndim > 1 and part.shape[-2] != 1 for part in x.inputs]
            if sum(has_rows) == 1:
                pairs = zip(x.inputs, has_rows, strict=True)
                return apply(x.op, *(_last_row(part) if rows else part for part, rows in pairs))
        return x[..., -1:, :]
