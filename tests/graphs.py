"""Builds small ONNX models, and checks the runtime against ONNX Runtime on them."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at the import.

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import wgpu_runtime as wr

onnxruntime.set_default_logger_severity(4)


def node(op_type, inputs, outputs, **attributes):
    """Names are separated by spaces, with "_" for an input that is left out."""
    names = [["" if name == "_" else name for name in text.split()] for text in (inputs, outputs)]
    return helper.make_node(op_type, *names, **attributes)


def declare(name, like):
    """`like` is an array, or (dtype, shape) where the shape may have names or be None."""
    dtype, shape = (like.dtype, like.shape) if hasattr(like, "shape") else like
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def build(nodes, inputs, outputs="y", constants=None, opset=21):
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, like) for name, like in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )
    domains = {each.domain for each in nodes} - {""}
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def oracle(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def run(proto, inputs, device=None, **options):
    """The outputs as a list, with no layer on the host."""
    with wr.Worker(
        wr.load(proto), backend="gpu", device=device, host_fallback=False, **options
    ) as worker:
        return list(worker.run(inputs).values())


def assert_same(actual, expected, tolerance=1e-5):
    """Equal shape and type; floats within `tolerance` of the largest value, the rest exactly."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def check(proto, inputs, device=None, tolerance=1e-5, **options):
    results = run(proto, inputs, device, **options)
    for actual, expected in zip(results, oracle(proto, inputs), strict=True):
        assert_same(actual, expected, tolerance)
    return results


def checked(nodes, inputs, device, constants=None, outputs="y", tolerance=1e-5, declared=None):
    """The statistics and the compiled operators of a graph that agrees with ONNX Runtime."""
    proto = build(nodes, declared or inputs, outputs, constants)
    with wr.Worker(wr.load(proto), device=device, host_fallback=False) as worker:
        for actual, expected in zip(
            worker.run(inputs).values(), oracle(proto, inputs), strict=True
        ):
            assert_same(actual, expected, tolerance)
        return worker.stats, [layer.op_type for layer in worker.storage.layers]


def single(op_type, *arrays, constant=(), outputs=1, opset=21, **attributes):
    """A model of one node and its inputs. Arrays at the positions in `constant` become weights."""
    names = ["_" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    given = {name: np.asarray(a) for name, a in zip(names, arrays, strict=True) if name != "_"}
    constants = {f"x{i}": given.pop(f"x{i}") for i in constant if f"x{i}" in given}
    results = " ".join(f"y{index}" for index in range(outputs))
    nodes = [node(op_type, " ".join(names), results, **attributes)]
    return build(nodes, given, results, constants, opset), given


def check_op(device, op_type, *arrays, tolerance=1e-5, **options):
    return check(*single(op_type, *arrays, **options), device, tolerance)


def run_op(device, op_type, *arrays, **options):
    return run(*single(op_type, *arrays, **options), device)[0]


def noise(*shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)
