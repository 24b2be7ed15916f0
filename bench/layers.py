"""Networks of one kernel, or a few, at fixed sizes. A batch here is a count of rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bench.feeds import Sizes, Spec
from bench.networks import Network

Shapes = Sequence[tuple[int, ...]]
_MLP_WIDTHS = (64, 256, 256, 128, 64)
_HEADS = 16


class Formula(torch.nn.Module):  # type: ignore[misc]
    """A function of the inputs, and then the weights."""

    def __init__(self, function: Callable[..., Any], shapes: Shapes) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.function = function
        self.weights = torch.nn.ParameterList(
            torch.randn(shape, generator=generator) / np.prod(shape[1:]) ** 0.5 for shape in shapes
        )

    def forward(self, *inputs: Any) -> tuple[Any]:
        return (self.function(*inputs, *self.weights),)


def _layer(function: Callable[..., Any], inputs: Shapes, weights: Shapes = ()) -> Network:
    specs = {f"x{number}": Spec(np.float32, shape) for number, shape in enumerate(inputs)}
    return Network(Formula(function, weights).requires_grad_(False), specs, ["output"], Sizes())


def _copy(x: Any) -> Any:
    return x.clone()


def _product(x: Any, weight: Any) -> Any:
    return x @ weight.T


def _linear_gelu(x: Any, weight: Any, bias: Any) -> Any:
    return functional.gelu(functional.linear(x, weight, bias))


def _mlp(x: Any, *weights: Any) -> Any:
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = torch.relu(functional.linear(x, weight, bias))
    return functional.linear(x, *weights[-2:])


def _attention(queries: Any, keys: Any, values: Any, *, causal: bool) -> Any:
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal)


def _convolution(x: Any, weight: Any, bias: Any) -> Any:
    """Channels come last, as they would inside a network in any of the engines."""
    result = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1)
    return torch.relu(result).permute(0, 2, 3, 1)


def _chain(x: Any, gate: Any, bias: Any) -> Any:
    return torch.tanh(torch.relu(x + bias) * torch.sigmoid(gate) + 0.5)


def _layer_norm(x: Any, residual: Any, scale: Any, bias: Any) -> Any:
    return functional.layer_norm(x + residual, scale.shape, scale, bias)


def _rms_norm(x: Any, scale: Any) -> Any:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * scale


def _softmax(x: Any) -> Any:
    return torch.softmax(x, -1)


def _on_rows(function: Callable[..., Any], inputs: int, vectors: int, sizes: Sizes) -> Network:
    return _layer(function, [sizes[:2]] * inputs, [(sizes.length,)] * vectors)


def _mlp_layer(widths: Sequence[int], sizes: Sizes) -> Network:
    pairs = itertools.pairwise(widths)
    weights = [shape for before, after in pairs for shape in ((after, before), (after,))]
    return _layer(_mlp, [(sizes.batch, widths[0])], weights)


def _attention_layer(head_size: int, sizes: Sizes, *, causal: bool = False) -> Network:
    shape = (sizes.batch, _HEADS, sizes.length, head_size)
    return _layer(partial(_attention, causal=causal), [shape] * 3)


LAYERS: dict[str, Callable[[Sizes], Network]] = {
    "copy": partial(_on_rows, _copy, 1, 0),
    "product": lambda s: _layer(_product, [s[:2]], [(s.length, s.length)]),
    "linear-gelu": lambda s: _layer(_linear_gelu, [s[:2]], [(s.length, s.length), (s.length,)]),
    "mlp": partial(_mlp_layer, _MLP_WIDTHS),
    "narrow-mlp": partial(_mlp_layer, (20, 36, 36, 3)),
    "attention-64": partial(_attention_layer, 64),
    "attention-128": partial(_attention_layer, 128),
    "causal-attention-128": partial(_attention_layer, 128, causal=True),
    "convolution-128": lambda s: _layer(
        _convolution, [(s.batch, s.length, s.length, 128)], [(128, 128, 3, 3), (128,)]
    ),
    "chain": partial(_on_rows, _chain, 2, 1),
    "layer-norm": partial(_on_rows, _layer_norm, 2, 2),
    "rms-norm": partial(_on_rows, _rms_norm, 1, 1),
    "softmax": partial(_on_rows, _softmax, 1, 0),
}
