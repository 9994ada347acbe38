"""Every numeric type that a schema of the default domain allows has a kernel."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from float64 import run_float64
from graphs import assert_same, build, floats, ints, node, noise, run, run_op, single
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import wgpu_runtime as wr
from wgpu_runtime.dtypes import FLOAT32, STORABLE
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.ops.control.runner import CONTROLS
from wgpu_runtime.ops.quantization.gguf import BLOCKS
from wgpu_runtime.ops.reals import NO_FLOAT64
from wgpu_runtime.ops.registry import OLDEST_OPSET, OPERATORS

NO_KERNEL = {
    "their results follow from shapes and constants": {"Constant", "Shape", "Size"},
    "they run as their function bodies": {
        "CausalConvWithState",
        "NegativeLogLikelihoodLoss",
        "SoftmaxCrossEntropyLoss",
    },
    "they are for strings and image files": {
        "ImageDecoder",
        "RegexFullMatch",
        "StringConcat",
        "StringNormalizer",
        "StringSplit",
        "TfIdfVectorizer",
    },
}

REDUCTIONS = [{"reduction": name} for name in ("none", "add", "mul", "max", "min", "mean")]
MODES = [{"mode": name} for name in ("nearest", "linear", "cubic")]
#: The attributes that are required, or that change which types a kernel takes.
ATTRIBUTES = {
    "Attention": [{}, {"softmax_precision": TensorProto.DOUBLE}],
    "BitCast": [{"to": TensorProto.DOUBLE}],
    "BitShift": [{"direction": "LEFT"}, {"direction": "RIGHT"}],
    "Cast": [{"to": onnx.helper.np_dtype_to_tensor_dtype(dtype)} for dtype in STORABLE],
    "DequantizePacked": [{"format": name} for name in BLOCKS],
    "GeGLU": [{}, {"approximate": "tanh"}],
    "Gelu": [{}, {"approximate": "tanh"}],
    "Gemm": [{}, {"alpha": 0.5}],
    "GridSample": MODES,
    "Mod": [{}, {"fmod": 1}],
    "Resize": MODES,
    "ScatterElements": REDUCTIONS,
    "ScatterND": REDUCTIONS,
    "Upsample": MODES,
}
NAMED_TYPES = {
    f"tensor({TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x)).lower()})": x
    for x in STORABLE
}


def schemas():
    """Those in force at some supported opset."""
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = max(schema.since_version, OLDEST_OPSET)
        if not schema.domain and not schema.deprecated:
            in_force = onnx.defs.get_schema(schema.name, opset)
            if in_force.since_version == schema.since_version:
                yield schema, opset


def input_types(schema):
    """Each type of each type variable, beside a plain type for the others."""
    allowed = {
        x.type_str: [dtype for name, dtype in NAMED_TYPES.items() if name in x.types]
        for x in schema.inputs
    }
    plain = {
        variable: FLOAT32 if FLOAT32 in dtypes else min(dtypes, key=str, default=None)
        for variable, dtypes in allowed.items()
    }
    for variable, dtypes in allowed.items():
        for dtype in dtypes:
            yield dtype, [(plain | {variable: dtype})[x.type_str] for x in schema.inputs]


def test_only_the_listed_operators_have_no_kernel():
    missing = {x.name for x, _ in schemas() if ("", x.name) not in OPERATORS} - CONTROLS.keys()
    assert missing == set().union(*NO_KERNEL.values())


def test_a_device_with_float64_refuses_no_type():
    refused = {}
    for schema, opset in schemas():
        if operator := OPERATORS.get(("", schema.name)):
            names = tuple(x.name for x in schema.inputs)
            choices = itertools.product(ATTRIBUTES.get(schema.name, [{}]), input_types(schema))
            for attributes, (dtype, types) in choices:
                layer = Layer("", schema.name, names, ("y",), attributes=attributes, opset=opset)
                if operator.refusal(layer, types) not in (None, NO_FLOAT64):
                    refused.setdefault(schema.name, set()).add(dtype.name)
    assert refused == {}


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses_run_in_float64(software_device, op_type):
    arrays = noise(3, 5, dtype="f8"), ints(4, 0, 2), np.linspace(0.1, 1, 5)
    proto, inputs = single(op_type, *arrays, ignore_index=2)
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    assert_same(run_float64(proto, inputs, software_device)[0], np.asarray(expected), 1e-13)


def test_erf_of_integers(hardware_device):
    x = ints(-9, -4, -3, 0, 1, 3, 4, 2**40)
    y = run_op(hardware_device, "Erf", x, opset=9)
    assert y.tolist() == [-1, -1, 0, 0, 0, 0, 1, 1]


def test_bools_are_blended_as_numbers(hardware_device):
    x, scales = np.array([False, False, True, False]), floats(2)
    y = run_op(hardware_device, "Resize", x, None, scales, mode="linear")
    assert y.tolist() == [False] * 3 + [True] * 4 + [False]


@pytest.mark.parametrize("right", [ml_dtypes.float8_e5m2, np.int8])
def test_a_quantised_product_of_float8(hardware_device, right):
    small = ml_dtypes.float8_e4m3fn
    a, b = noise(5, 8, dtype=small), (3 * noise(8, 4)).astype(right)
    scales = np.float32(0.5), np.float32(0.25), np.float32(2)
    arrays = a, scales[0], small(0), b, scales[1], right(0), scales[2], small(0)
    y = run_op(hardware_device, "QLinearMatMul", *arrays, constant=range(1, 8))
    assert_same(y, (a.astype("f8") @ b.astype("f8") / 16).astype(small), 0)


def test_dropout_trains_on_float8(hardware_device):
    small = ml_dtypes.float8_e4m3fn
    arrays = np.full(400, 3, small), small(0.5), np.True_
    y, mask = run(*single("Dropout", *arrays, outputs=2, opset=22), hardware_device)
    assert 100 < mask.sum() < 300
    assert_same(y, (6 * mask).astype(small), 0)


def test_cast_like_fuses(hardware_device):
    nodes = [node("Neg", "x", "a"), node("CastLike", "a like", "b"), node("Add", "b like", "y")]
    inputs = {"x": floats(1.5, -7), "like": ints(10, 20)}
    with wr.Worker(wr.load(build(nodes, inputs)), device=hardware_device) as worker:
        assert worker.run(inputs)["y"].tolist() == [9, 27]
        assert worker.stats.dispatches == 1
