"""NNAPI's conformance vectors. `python -m tests.builders.vectors DEVICE [PATTERN]` runs them."""

import gzip
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import jitnn
from jitnn import nnapi

DATA = Path(os.environ.get("JITNN_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
VECTORS = DATA / "nnapi-vectors.jsonl.gz"
HALF = 5 * 2**-10


def cases():
    with gzip.open(VECTORS) as lines:
        yield from map(json.loads, lines)


def array(operand, values):
    dtype = nnapi.OperandType[operand["type"]].dtype
    with np.errstate(over="ignore"):
        return None if values is None else np.array(values, dtype).reshape(operand["dims"])


def build(graph, submodels, open_outputs=False):
    model = nnapi.Model()
    for index, operand in enumerate(graph["operands"]):
        is_open = open_outputs and index in graph["outputs"]
        keys = ("scale", "zero_point", "channel_scales", "channel_dim")
        model.add_operand(
            operand["type"],
            [0 if is_open else size for size in operand["dims"]],
            **{key: operand[key] for key in keys if key in operand},
        )
        if "submodel" in operand:
            model.set_operand_value(index, build(submodels[operand["submodel"]], submodels))
        elif "value" in operand or operand.get("omitted"):
            model.set_operand_value(index, array(operand, operand.get("value")))
    for operation in graph["operations"]:
        model.add_operation(operation["op"], operation["inputs"], operation["outputs"])
    model.identify_inputs_and_outputs(graph["inputs"], graph["outputs"])
    model.finish()
    return model


def run(case, device, open_outputs):
    inputs = list(map(array, [case["operands"][i] for i in case["inputs"]], case["input_values"]))
    model = build(case, case.get("submodels"), open_outputs)
    results = jitnn.compile(model, device=device)(*inputs)
    return inputs, results if isinstance(results, tuple) else (results,)


def check(case, device, open_outputs=False):
    if case.get("expect_failure"):
        with pytest.raises(jitnn.JitnnError):
            run(case, device, False)
        return
    inputs, results = run(case, device, open_outputs)
    half = case.get("relaxed") or any(x["type"] == "TENSOR_FLOAT16" for x in case["operands"])
    for index, actual, values in zip(
        case["outputs"], results, case["expected_outputs"], strict=True
    ):
        operand = case["operands"][index]
        assert list(actual.shape) == operand["dims"]
        if "multinomial_tolerance" in case:
            for logits, drawn in zip(inputs[0].astype(float), actual, strict=True):
                found = np.bincount(drawn, minlength=len(logits)) / len(drawn)
                gaps = found - np.exp(logits) / np.exp(logits).sum()
                assert abs(gaps).max() <= case["multinomial_tolerance"]
        if values is None:
            continue
        expected = array(operand, values)
        assert actual.dtype == expected.dtype
        real = (HALF, HALF) if half else (5 * 2**-23, 1e-5)
        rtol, atol = {"f": real, "b": (0, 0)}.get(actual.dtype.kind, (0, 1))
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)


def main(device, pattern=""):
    chosen = [case for case in cases() if re.search(pattern, case["name"])]
    passed = 0
    for case in chosen:
        try:
            check(case, device)
            passed += 1
        except (Exception, pytest.fail.Exception) as error:
            print(case["name"], " ".join(repr(error).split())[:400], flush=True)
    print(f"{passed} of {len(chosen)} pass on {device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
