"""The model in a saved engine, from each kind of source.

One that is a graph already keeps its own form, which serves all that it did. Code, and the
transforms ahead of any model, are recorded as a stored graph.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitnn import models
from jitnn.frontends.base import Model
from jitnn.frontends.stored.model import StoredGraph, StoredModel
from jitnn.ir.calls import TensorSpec
from jitnn.ir.errors import ModelError, UnsupportedError
from jitnn.ops import Tensor
from jitnn.saved.archive import Piece
from jitnn.saved.weights import WEIGHTS, WeightWriter, array_at

Graphs = list[dict[str, str]]
"""As in the manifest."""
_TRANSFORMS = "transforms"


class Transformed(Model):
    """A model behind stored transforms, whose outputs take the place of its inputs by name."""

    is_saved = True

    def __init__(self, transforms: StoredModel, model: Model) -> None:
        self.transforms, self.model = transforms, model
        self.inputs = [*{x.name: x for x in (*model.inputs, *transforms.inputs)}.values()]
        self.optional_inputs = [*{*model.optional_inputs, *transforms.optional_inputs}]
        self.optional_inputs.sort(key=lambda spec: spec.name)
        self.outputs, self.raw_inputs = model.outputs, transforms.raw_inputs
        self.is_code, self.new_sizes_are_dynamic = model.is_code, model.new_sizes_are_dynamic

    def trace(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        results = self.transforms.trace(_inputs_of(self.transforms, inputs))
        given = {spec.name: x for spec, x in zip(self.transforms.outputs, results, strict=True)}
        return self.model.trace(_inputs_of(self.model, {**inputs, **given}))


def _inputs_of(model: Model, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    specs: Sequence[TensorSpec] = (*model.inputs, *model.optional_inputs)
    return {spec.name: inputs[spec.name] for spec in specs if spec.name in inputs}


def storable(model: Model, record: Callable[[Model], StoredModel]) -> Model:
    """The model itself, or one that computes the same in which all code has been recorded."""
    from jitnn.transforms.model import Preprocessed

    if _has_own_form(model := model.loaded):
        return model
    if isinstance(model, Preprocessed) and _has_own_form(inner := model.model.loaded):
        return Transformed(record(model.transforms_alone()), inner)
    return record(model)


def _has_own_form(model: Model) -> bool:
    from jitnn.frontends.onnx.model import OnnxModel
    from jitnn.frontends.operations.interpreter import GraphModel
    from jitnn.models.base import Family

    return model.is_saved or isinstance(model, OnnxModel | GraphModel | Family)


class ModelWriter:
    def __init__(self) -> None:
        self.weights = WeightWriter()
        self.members: dict[str, Sequence[Piece]] = {}

    def write(self, model: Model, folder: str = "") -> Graphs:
        """Adds the members of a `storable` model."""
        from jitnn.frontends.operations.interpreter import GraphModel
        from jitnn.models.base import Family

        def member(name: str, *pieces: Piece) -> str:
            self.members[folder + name] = pieces
            return folder + name

        if isinstance(model, Transformed):
            first, *others = self.write(model.model, folder)
            part = f"{_TRANSFORMS}{sum(key.startswith(_TRANSFORMS) for key in first) or ''}"
            return [first | {part: member(f"{part}.json", self._graph(model.transforms))}, *others]
        if isinstance(model, StoredModel):
            return [{"graph": member("graph.json", self._graph(model))}]
        if isinstance(model, Family):
            return [{"checkpoint": member("checkpoint.json", self._checkpoint(model.checkpoint))}]
        if isinstance(model, GraphModel):
            from jitnn.saved.built import FILES, parts_of

            return [{part: member(FILES[part], *each) for part, each in parts_of(model).items()}]
        from jitnn.saved import imported

        return [
            {part: member(f"{part}{n or ''}.onnx", data) for part, data in each.items()}
            for n, each in enumerate(imported.parts_of(model, self.weights))
        ]

    def _graph(self, model: StoredModel) -> bytes:
        fields, arrays = model.graph
        return _as_json(fields | {"arrays": [*map(self.weights.entry_for, arrays)]})

    def _checkpoint(self, checkpoint: models.Checkpoint) -> bytes:
        fields = {name: dict(getattr(checkpoint, name)) for name in _CHECKPOINT_FILES}
        arrays = {name: self.weights.entry_for(x) for name, x in checkpoint.arrays.items()}
        return _as_json(fields | {"arrays": arrays})


_CHECKPOINT_FILES = ("settings", "generation", "tokenizer")


def _as_json(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def model_in(
    graphs: Graphs, outputs: Sequence[str], members: Mapping[str, Piece], name: str
) -> Model:
    """The inverse of `ModelWriter.write`."""
    weights, parts = members[WEIGHTS], {part: members[each] for part, each in graphs[0].items()}
    model: Model
    if "graph" in parts:
        model = _stored_model(parts["graph"], weights, name)
    elif "checkpoint" in parts:
        fields = json.loads(bytes(parts["checkpoint"]))
        arrays = {key: array_at(entry, weights) for key, entry in fields["arrays"].items()}
        files: Any = {key: dict(fields[key]) for key in _CHECKPOINT_FILES}
        model = models.define(models.Checkpoint(arrays=arrays, **files))
    elif "model" in parts:
        from jitnn.saved import imported

        every = [{part: members[each] for part, each in graph.items()} for graph in graphs]
        model = imported.model_in(every, outputs, weights, name)
    else:
        from jitnn.saved import built

        model = built.model_in(parts, name)
    for part in parts:
        if part.startswith(_TRANSFORMS):
            model = Transformed(_stored_model(parts[part], weights, name), model)
    return model


def _stored_model(text: Piece, weights: Piece, name: str) -> StoredModel:
    fields = json.loads(bytes(text))
    entries = fields.pop("arrays")
    arrays = [array_at(entry, weights) for entry in entries]
    try:
        return StoredModel(StoredGraph(fields, arrays), [f"weight at {x[2]}" for x in entries])
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} needs a later release: {error}") from None
    except ModelError as error:
        raise ModelError(f"{name} is damaged: {error}") from None
