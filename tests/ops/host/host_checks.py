"""Compares results that may be tensors, strings or maps with those of ONNX Runtime."""

import numpy as np
from graphs import assert_same, oracle, single

import wgpu_runtime as wr


def assert_same_value(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list) and isinstance(expected[0], dict):
        assert [list(row) for row in actual] == [list(row) for row in expected]
        assert_same(*(np.array([[*row.values()] for row in rows]) for rows in (actual, expected)))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same_value(*pair)
    elif expected.dtype == object:
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert_same(actual, expected)


def on_cpu(proto, inputs):
    return list(wr.Worker(wr.load(proto), backend="cpu").run(inputs).values())


def check_host(proto, inputs):
    assert_same_value(on_cpu(proto, inputs), oracle(proto, inputs))


def ml(op_type, *arrays, version=3, **attributes):
    """A model of one `ai.onnx.ml` node, and its inputs."""
    outputs = 2 if op_type.endswith("Classifier") else 1
    proto, inputs = single(op_type, *arrays, outputs=outputs, domain="ai.onnx.ml", **attributes)
    proto.opset_import[1].version = version
    return proto, inputs


def strings(*values):
    return np.array(values, object)
