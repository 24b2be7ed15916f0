import random

import onnx

from jitnn.frontends.onnx.registry import OPERATORS
from tests.onnx import standard

SAMPLE_SIZES = {"cpu": 300, "emulator": 30, "cuda": 300}


def test_a_sample_of_the_standard_node_tests(device):
    expected_to_pass = [case for case in standard.cases() if not standard.known_failure(case.name)]
    sample = random.Random(device).sample(expected_to_pass, SAMPLE_SIZES[device])
    assert [case.name for case in sample if not standard.passes(case, device)] == []


def test_mappings_know_every_attribute_from_opset_7_on():
    unknown = set()
    for domain, name in OPERATORS:
        mapping = OPERATORS[domain, name]
        known = {*mapping.signature.parameters, *mapping.ignores, *mapping.choices}
        for opset in range(7, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(name, opset, domain):
                attributes = onnx.defs.get_schema(name, opset, domain).attributes
                unknown |= {(name, attribute) for attribute in attributes.keys() - known}
    assert unknown == {("Constant", "value_string"), ("Constant", "value_strings")}


def test_the_page_names_every_mapped_operator():
    page, lists = standard.PAGE.read_text(), standard.operator_lists()
    assert lists["mapped"] in page and lists["microsoft"] in page
