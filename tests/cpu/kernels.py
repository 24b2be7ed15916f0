"""Loop kernels of each kind, built by hand."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jitnn.ir.dtypes import F32, F64
from jitnn.ir.index import Var, flatten, product, unflatten
from jitnn.ir.kernel import ACCUMULATOR, AttentionKernel, MatmulKernel, RowKernel, Store, ZeroedRows
from jitnn.ir.scalar import Buffer, Reduce, call, load
from jitnn.passes import layout
from tests.cpu.harness import randn


class Tensor:
    def __init__(self, position, *shape, dtype=F32):
        self.buffer, self.shape = Buffer(position, np.dtype(dtype), product(shape)), shape

    def __call__(self, *index, when=()):
        return load(self.buffer, flatten(index, self.shape), when)

    def store(self, value, *index):
        return Store(self.buffer, flatten(index, self.shape), value)


def variables(**extents):
    return [Var(name, extent) for name, extent in extents.items()]


def softmax(shape, axis):
    axes = [Var(f"i{n}", extent) for n, extent in enumerate(shape)]
    inner = (axes[axis],)
    x = Tensor(0, *shape)(*axes)
    weight = call("exp", x - Reduce("max", inner, x))
    store = Tensor(1, *shape).store(weight / Reduce("add", inner, weight), *axes)
    return RowKernel(tuple(a for a in axes if a not in inner), inner, (), (store,))


def pack(weights, generator, channels=None):
    """[batch][depth][column] in the generator's layout, and the load that reads it."""
    batches, depth, columns = weights.shape
    wanted = layout.packed_layout(
        generator.weight_layout(weights.dtype, columns, depth, channels or depth), lambda: weights
    )
    packed = layout.packed(weights, layout.packed_shape(batches, depth, columns, wanted), wanted)
    panel, group = wanted.panel, wanted.group
    tensor = Tensor(1, *packed.shape, dtype=weights.dtype)
    return packed, lambda b, k, n: tensor(b, n // panel, k // group, n % panel, k % group)


def matmul(batches, rows, columns, depth, left, right, packed, channels=None):
    """Buffer 3 gets relu(product + buffer 2), and buffer 4 the product, transposed."""
    b, m, n, k = variables(b=batches, m=rows, n=columns, k=depth)
    activated = call("max", ACCUMULATOR + Tensor(2, columns)(n), 0)
    stores = (
        Tensor(3, batches, rows, columns).store(activated, b, m, n),
        Tensor(4, batches, columns, rows).store(ACCUMULATOR, b, n, m),
    )
    operands = left(b, m, k), right(b, k, n)
    return MatmulKernel(b, m, n, k, *operands, stores, channels or depth, packed, False)


def patches(images, height, width, channels, size, step, pad, channels_last=True, dtype=F32):
    """A convolution's left operand, and its output's height and width."""
    out = [(extent + 2 * pad - size) // step + 1 for extent in (height, width)]

    def left(_, row, depth):
        image, y, x = unflatten(row, [images, *out])
        dy, dx, c = unflatten(depth, [size, size, channels])
        y, x = y * step + dy - pad, x * step + dx - pad
        inside = [y, height - 1 - y, x, width - 1 - x]
        if channels_last:
            return Tensor(0, images, height, width, channels, dtype=dtype)(
                image, y, x, c, when=inside
            )
        return Tensor(0, images, channels, height, width, dtype=dtype)(image, c, y, x, when=inside)

    return left, out


def attention(batches, rows, keys, depth, channels, dtype=F32, zeroed_rows=ZeroedRows.NONE):
    """Over buffers of queries, keys, values, a bias and the result."""
    b, i, j, d, c = variables(b=batches, i=rows, j=keys, d=depth, c=channels)
    operands = (
        Tensor(0, batches, rows, depth, dtype=dtype)(b, i, d),
        Tensor(1, batches, keys, depth, dtype=dtype)(b, j, d),
        Tensor(2, batches, keys, channels, dtype=dtype)(b, j, c),
    )
    score = ACCUMULATOR * 0.25 + Tensor(3, rows, keys)(i, j)
    stores = (Tensor(4, batches, rows, channels).store(ACCUMULATOR, b, i, c),)
    return AttentionKernel(b, i, j, d, c, *operands, score, stores, zeroed_rows, False)


def convolve(x, w, size, step, pad):
    padded = np.pad(x.astype(F64), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::step, ::step]
    return windows.transpose(0, 1, 2, 4, 5, 3).reshape(1, -1, w.shape[1]) @ w.astype(F64)


@np.errstate(invalid="ignore")
def attend(q, k, v, bias):
    scores = q.astype(F64) @ k.astype(F64).mT * 0.25 + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v.astype(F64)


def attention_inputs(batches, rows, keys, depth, channels, dtype=F32):
    shapes = [(rows, depth), (keys, depth), (keys, channels)]
    operands = [randn(batches, *shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
    return [*operands, randn(rows, keys)]
