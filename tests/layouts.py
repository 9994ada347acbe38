"""Runs operators on strided inputs and on devices with small bindings."""

import dataclasses

import numpy as np
from conftest import open_device
from graphs import assert_same, build, node, oracle, run, single
from hypothesis import strategies as st
from onnx.numpy_helper import to_array

LAYOUTS = st.sampled_from(["dense", "channels_last", "transposed", "backwards"])


def shapes(min_rank=1, max_rank=4, smallest=1, largest=5):
    dims = st.integers(smallest, largest)
    return st.lists(dims, min_size=min_rank, max_size=max_rank).map(tuple)


def axes_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


def small_device(max_binding=8192, **options):
    """Its kernels cut their work as they would at 128 MiB."""
    device = open_device(poison=True, **options)
    device._gpu.target = dataclasses.replace(device._gpu.target, max_binding=max_binding)
    return device


def run_strided(device, layout, op_type, *arrays, opset=21, **options):
    """The outputs of one node whose inputs of rank 2 or more are strided views."""
    proto, inputs = single(op_type, *arrays, opset=opset, **options)
    if layout == "dense" or (layout == "backwards" and opset < 10):
        return run(proto, inputs, device)
    constants = {weight.name: to_array(weight) for weight in proto.graph.initializer}
    nodes = list(proto.graph.node)
    for name in [name for name, x in inputs.items() if x.ndim > 1]:
        x = inputs.pop(name)
        if layout == "backwards":
            stored, last = np.flip(x), np.full(x.ndim, -1)
            bounds = {"starts": last, "ends": last << 62, "axes": np.arange(x.ndim), "steps": last}
            bounds = {f"{name}_{role}": value for role, value in bounds.items()}
            nodes.insert(0, node("Slice", " ".join([f"{name}_stored", *bounds]), name))
            constants |= bounds
        else:
            order = (0, *range(2, x.ndim), 1) if layout == "channels_last" else range(x.ndim)[::-1]
            stored, perm = x.transpose(order), np.argsort(order).tolist()
            nodes.insert(0, node("Transpose", f"{name}_stored", name, perm=perm))
        inputs[f"{name}_stored"] = stored.copy()
    outputs = " ".join(output.name for output in proto.graph.output)
    return run(build(nodes, inputs, outputs, constants, opset), inputs, device)


def check_strided(device, layout, op_type, *arrays, tolerance=1e-5, **options):
    expected = oracle(*single(op_type, *arrays, **options))
    results = run_strided(device, layout, op_type, *arrays, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted, tolerance)
