"""Runs torch's own operator samples (its `op_db`) through jitnn, and compares with eager mode.

    python -m tests.pytorch.op_samples [--device D] [--dtype T] [--samples N] [--log FILE] [NAME...]

The log holds one line for each operator, and a run goes on where its log ends.
"""

import argparse
import json
import random
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import jitnn
from jitnn.frontends.torch.values import real_view
from tests.pytorch.defined_inputs import keep_defined
from tests.pytorch.harness import Compiled, Function
from tests.tolerances import TABLE

FAILURES = ("wrong", "crashed")
TOLERANCES = {getattr(torch, name): x for name, x in TABLE["torch's samples"].items()}
MOST_ELEMENTS = 20_000
"""A few samples are huge, to reach a branch in one of torch's own kernels."""
UNDEFINED = ("empty*", "new_empty*", "resize_*")
"""Their results are whatever the memory held."""


def operators():
    return {op.full_name: op for op in op_db if not any(fnmatch(op.name, x) for x in UNDEFINED)}


class Sample:
    """A call of an operator as a function of real tensors. Complex ones pass as pairs."""

    def __init__(self, op, sample):
        self._op, self.text = op, sample.summary()
        self.args, self.kwargs = sample.args, sample.kwargs
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.inputs = [
            real_view(x).clone(memory_format=torch.contiguous_format) for x in self._tensors
        ]

    @property
    def _tensors(self):
        return filter(torch.is_tensor, self._leaves)

    def __call__(self, *inputs):
        given = (
            torch.view_as_complex(x) if like.is_complex() else x
            for x, like in zip(inputs, self._tensors, strict=True)
        )
        leaves = [next(given) if torch.is_tensor(x) else x for x in self._leaves]
        first, args, named = tree_unflatten(leaves, self._structure)
        results = tree_leaves(self._op(first, *args, **named))
        return [real_view(x) for x in results if torch.is_tensor(x)]

    def eager(self, precisely=False):
        inputs = [
            x.double() if precisely and x.is_floating_point() else x.clone() for x in self.inputs
        ]
        # Where a score is not finite, the fused CPU kernel differs from the documented formula.
        with sdpa_kernel(SDPBackend.MATH):
            return self(*inputs)


def _is_dense(x):
    return not torch.is_tensor(x) or (x.layout == torch.strided and x.numel() <= MOST_ELEMENTS)


def _plant_extremes(x):
    """Zeros, and in floats also infinities and NaN."""
    extremes = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    planted = extremes[torch.randint(5 if x.is_floating_point() else 1, x.shape)].to(x.dtype)
    return torch.where(torch.rand(x.shape) < min(0.3, 8 / max(x.numel(), 1)), planted, x)


def samples_of(op, dtype, count, seed, extremes):
    """A seeded choice among those for which eager mode gives tensors."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    candidates = list(op.sample_inputs("cpu", dtype))
    random.Random(f"{op.full_name} {seed}").shuffle(candidates)
    chosen = []
    for candidate in candidates:
        leaves = tree_leaves((candidate.input, candidate.args, candidate.kwargs))
        if len(chosen) < count and all(map(_is_dense, leaves)):
            sample = Sample(op, candidate)
            if extremes:
                plain = sample.inputs
                sample.inputs = [_plant_extremes(x) if x.dtype == dtype else x for x in plain]
                keep_defined(op.name, sample, plain)
            try:
                results = sample.eager()
            except (AssertionError, RuntimeError, TypeError, ValueError):
                continue
            chosen += [sample] if results and all(map(_is_dense, results)) else []
    return chosen


def _together(samples):
    """One function and its inputs, which cost far less than a graph for each sample."""

    def together(*inputs):
        given = iter(inputs)
        return [x for sample in samples for x in sample(*[next(given) for _ in sample.inputs])]

    # An operator such as `ones` has no input of its own.
    return together, [x.clone() for sample in samples for x in sample.inputs] or [torch.zeros(1)]


def _torch_can_export(samples):
    together, inputs = _together(samples)
    try:
        torch.export.export(Function(together), tuple(inputs)).module()(*inputs)
    except Exception:
        return False
    return True


def _run(samples, device, route):
    together, inputs = _together(samples)
    if route == "module":
        return tree_leaves(jitnn.compile(Function(together), *inputs, device=device)(*inputs))
    torch.compiler.reset()
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = Compiled(together, device, dynamic=route == "dynamic")(*inputs)
    for warning in caught:
        if "runs in eager mode" in str(warning.message):
            raise jitnn.UnsupportedError(str(warning.message))
    return results


def _outcome(samples, device, route):
    try:
        found = _run(samples, device, route)
    except Exception as error:
        error = getattr(error, "inner_exception", error)
        text = " ".join(str(error).split())[:400]
        if len(samples) == 1 and not _torch_can_export(samples):
            return "not exportable", text
        if isinstance(error, jitnn.UnsupportedError):
            return "refused", text
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "crashed", f"{type(error).__name__} at {place.name}:{place.lineno}: {text}"
    difference = _difference(found, [x for sample in samples for x in sample.eager()])
    if difference and "dtype" not in difference:
        # Eager mode's own rounding may be the larger.
        with suppress(RuntimeError, ValueError):
            exact = [x for sample in samples for x in sample.eager(precisely=True)]
            pairs = zip(exact, found, strict=True)
            difference = _difference(found, [x.to(y.dtype) for x, y in pairs]) and difference
    return "wrong" if difference else "equal", difference


def _difference(found, expected):
    try:
        assert len(found) == len(expected), f"{len(found)} results, not {len(expected)}"
        for ours, theirs in zip(found, expected, strict=True):
            limit = TOLERANCES.get(theirs.dtype, 0)
            torch.testing.assert_close(ours, theirs, rtol=limit, atol=limit, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def check(
    op, dtype=torch.float32, count=3, *, seed=0, device="cpu", route="module", extremes=False
):
    """For each sample: its outcome, what it was, and the details."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = samples_of(op, dtype, count, seed, extremes)
        if len(samples) > 1 and _outcome(samples, device, route)[0] == "equal":
            return [("equal", "", "")] * len(samples)
        outcomes = [_outcome([sample], device, route) for sample in samples]
    return [(kind, x.text, details) for x, (kind, details) in zip(samples, outcomes, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns, such as 'fft.*'")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--route", choices=("module", "compile", "dynamic"), default="module")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=3, help="for each operator and type")
    parser.add_argument("--operators", type=int, help="run only so many, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--extremes", action="store_true", help="plant zeros, infinities and NaN")
    parser.add_argument("--log", type=Path)
    given = parser.parse_args()
    torch.set_num_threads(1)
    lines = given.log.read_text().splitlines() if given.log and given.log.exists() else []
    done = dict(map(json.loads, lines))
    named = {name: getattr(given, name) for name in ("seed", "device", "route", "extremes")}
    chosen = {n: op for n, op in operators().items() if any(fnmatch(n, x) for x in given.names)}
    if given.operators:
        chosen = dict(random.Random(given.seed).sample(sorted(chosen.items()), given.operators))
    for dtype in given.dtype:
        for name, op in chosen.items():
            if (key := f"{name} {dtype}") in done:
                continue
            done[key] = check(op, getattr(torch, dtype), given.samples, **named)
            for outcome in done[key]:
                if outcome[0] != "equal":
                    print(key, *outcome, sep=" | ", flush=True)
            if given.log:
                with given.log.open("a") as log:
                    print(json.dumps([key, done[key]]), file=log)
    counts = Counter(kind for outcomes in done.values() for kind, *_ in outcomes)
    tried = {key.split()[0] for key, outcomes in done.items() if outcomes}
    print(f"{counts.total()} samples of {len(tried)} operators:", dict(counts.most_common()))
    return any(counts[kind] for kind in FAILURES)


if __name__ == "__main__":
    raise SystemExit(main())
