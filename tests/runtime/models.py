"""A small model with weights, a lookup, a residual and dynamic rows."""

import numpy as np

import jitnn
from jitnn import ops
from tests import support

_RNG = np.random.default_rng(3)
TABLE = _RNG.standard_normal((50, 64)).astype(np.float32)
LAYERS = [_RNG.standard_normal((64, 64)).astype(np.float32) / 8 for _ in range(6)]
WEIGHT_BYTES = TABLE.nbytes + sum(layer.nbytes for layer in LAYERS)


def _forward(f, x):
    start = x
    for weights in LAYERS:
        x = f.layer_norm(x @ weights + x)
    return x + start


def encoder(device, **options):
    def model(ids):
        return _forward(ops, ops.take(TABLE, ids))

    return jitnn.compile(model, ids(5), device=device, shapes={"ids": ["rows"]}, **options)


def expected(ids):
    return _forward(support, TABLE[ids].astype(np.float64))


def ids(rows, seed=0):
    return np.random.default_rng([rows, seed]).integers(0, 50, rows)
