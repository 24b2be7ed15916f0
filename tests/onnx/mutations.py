"""Valid models with a few fields changed, which must give a result or a `JitnnError`.

`python -m tests.onnx.mutations FIRST_SEED COUNT` is the long run, under a memory and a time cap.
"""

import random
import resource
import signal
import sys
import traceback

import numpy as np
import onnx
from onnx import numpy_helper

import jitnn

MODELS = [
    """g (float[n, 4, 6, 6] x) => (float[n, k] y)
    <int64[2] flat = {0, -1}, int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 1},
     int64[4] filters = {6, 2, 3, 3},
     float[4] scales = {1, 1, 2, 1.5}> {
        w = ConstantOfShape<value = float[1] {0.5}>(filters)
        a = Conv<group = 2, strides = [1, 2], pads = [1, 1, 1, 1], dilations = [1, 1]>(x, w)
        b = Pad<mode = "reflect">(a, pads)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 1], ceil_mode = 1>(b)
        d = Resize<mode = "linear">(c, , scales)
        e = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 0]>(d)
        y = Reshape(e, flat)
    }""",
    """g (float[n, 4, 6, 6] x) => (float[n, 4, 3, 2] y)
    <int64[1] start = {1}, int64[1] stop = {9}, int64[1] axis = {2}, int64[1] step = {2},
     int64[1] k = {2}, int64[3] rows = {0, -1, 2}, int64[4] repeats = {1, 1, 2, 1},
     int64 one = {1}> {
        t = Transpose<perm = [0, 1, 3, 2]>(x)
        scores = MatMul(x, t)
        weights = Softmax<axis = -1>(scores)
        mixed = MatMul(weights, x)
        mean = ReduceMean<keepdims = 1>(mixed, axis)
        centred = Sub(mixed, mean)
        cut = Slice(centred, start, stop, axis, step)
        tiled = Tile(cut, repeats)
        left, right = Split<axis = 2, num_outputs = 2>(tiled)
        joined = Concat<axis = 3>(right, left)
        summed = CumSum(joined, one)
        picked = Gather<axis = 2>(summed, rows)
        y, where = TopK<axis = -1>(picked, k)
    }""",
]
NUMBERS = (-(2**63), -(2**31), -7, -1, 0, 0, 1, 2, 3, 5, 1000, 2**31, 2**40, 2**63 - 1)
SECONDS, MEMORY_BYTES = 10, 8 << 30


def _change(rng, graph):
    node, number = rng.choice(graph.node), rng.choice(NUMBERS)
    kind = rng.choice(
        ["attribute", "attribute", "constant", "constant", "wire", "operator", "type"]
    )
    if kind == "attribute" and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.i = number if attribute.type == attribute.INT else 0
        if attribute.ints:
            attribute.ints[rng.randrange(len(attribute.ints))] = number
            del attribute.ints[len(attribute.ints) - (rng.random() < 0.2) :]
    elif kind == "constant":
        tensor = rng.choice(graph.initializer)
        values = numpy_helper.to_array(tensor).copy()
        values.flat[rng.randrange(values.size)] = number
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    elif kind == "wire":
        names = ["", *(name for other in graph.node for name in other.input)]
        node.input[rng.randrange(len(node.input))] = rng.choice(names)
    elif kind == "operator":
        node.op_type = rng.choice(graph.node).op_type
    elif kind == "type":
        node.attribute.add(name=rng.choice(["axis", "group", "pads"]), type=1, f=0.5)


def runs(seed):
    """Whether the changed model gives a result."""
    rng = random.Random(seed)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {MODELS[seed % 2]}')
    for _ in range(rng.choice([1, 1, 2, 3])):
        _change(rng, model.graph)
    try:
        with jitnn.compile(model, device="cpu", threads=1) as engine:
            engine(np.ones((2, 4, 6, 6), np.float32))
    except jitnn.JitnnError:
        return False
    return True


def _too_slow(*_):
    raise TimeoutError


def main(first, count):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _too_slow)
    results = failures = 0
    for seed in range(int(first), int(first) + int(count)):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            results += runs(seed)
        except Exception:
            failures += 1
            print(f"seed {seed}:", traceback.format_exc(-3), flush=True)
    print(f"of {count} models, {results} ran and {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
