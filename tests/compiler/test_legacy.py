"""Old forms of standard operators. ONNX Runtime has few of them, so most expect NumPy's values."""

import numpy as np
import pytest
from graphs import assert_same, build, check, node, noise, oracle, single

import wgpu_runtime as wr

X, ROW = noise(2, 3, 3), noise(3)
WAYS = [{"backend": "gpu", "host_fallback": False, "optimize": on} for on in (True, False)]


def results_everywhere(proto, inputs, device):
    for options in [*({**way, "device": device} for way in WAYS), {"backend": "cpu"}]:
        with wr.Worker(wr.load(proto), **options) as worker:
            yield list(worker.run(inputs).values())


@pytest.mark.parametrize(
    ("op_type", "opset", "arrays", "attributes", "expected"),
    [
        ("Reshape", 4, [X], {"shape": [0, -1]}, [X.reshape(2, 9)]),
        ("Reshape", 1, [X], {"shape": [6, 3], "consumed_inputs": [0]}, [X.reshape(6, 3)]),
        ("Concat", 3, [X, -X], {}, [np.concatenate([X, -X], 1)]),
        ("Cast", 5, [X], {"to": "INT32"}, [X.astype(np.int32)]),
        ("Clip", 5, [X], {"max": 0.5}, [np.minimum(X, 0.5)]),
        ("Dropout", 6, [X], {"is_test": 1}, [X]),
        ("Split", 1, [X], {}, [X[:1], X[1:]]),
        ("Split", 1, [X], {"axis": 1, "split": [1, 2]}, [X[:, :1], X[:, 1:]]),
        ("Mul", 6, [X, ROW], {"broadcast": 1, "axis": 1}, [X * ROW[:, None]]),
        ("Less", 1, [X, ROW[:2]], {"broadcast": 1, "axis": 0}, [np.less(X, ROW[:2, None, None])]),
    ],
)
def test_a_form_from_before_opset_7(device, op_type, opset, arrays, attributes, expected):
    proto, inputs = single(op_type, *arrays, outputs=len(expected), opset=opset, **attributes)
    for results in results_everywhere(proto, inputs, device):
        for actual, wanted in zip(results, expected, strict=True):
            assert_same(actual, wanted)


@pytest.mark.parametrize(("data", "factors"), [(np.float16, np.float32), (np.float32, np.float16)])
def test_layer_normalization_before_opset_17_gives_the_type_of_its_scale(device, data, factors):
    constants = {"scale": ROW.astype(factors), "bias": -ROW.astype(factors)}
    nodes = [node("LayerNormalization", "x scale bias", "n"), node("Add", "n scale", "y")]
    inputs = {"x": X.astype(data)}
    proto = build(nodes, inputs, constants=constants, opset=14)
    (expected,) = oracle(proto, inputs)
    assert expected.dtype == factors
    for (actual,) in results_everywhere(proto, inputs, device):
        assert_same(actual, expected, 1e-3)  # One rounding to float16.


def test_layer_normalization_from_opset_17_on_takes_one_type(device):
    with pytest.raises(wr.ModelError, match="differ in type"):
        check(*single("LayerNormalization", X.astype(np.float16), ROW, opset=17), device)
