"""Runs operators on strided inputs and on devices with small bindings."""

import dataclasses

import numpy as np
from conftest import open_device
from graphs import assert_same, build, ints, node, oracle, run, single
from hypothesis import strategies as st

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
    """The outputs of one node whose first input reaches it as a view with other strides."""
    proto, inputs = single(op_type, *arrays, opset=opset, **options)
    x = inputs["x0"]
    if layout == "dense" or x.ndim < 2 or (layout == "backwards" and opset < 10):
        return run(proto, inputs, device)
    constants = {f"x{index}": arrays[index] for index in options.get("constant", ())}
    constants = {name: array for name, array in constants.items() if array is not None}
    if layout == "backwards":
        stored = np.flip(x)
        before = node("Slice", "stored starts ends axes steps", "x0")
        last, never = ints(*[-1] * x.ndim), ints(*[-(2**62)] * x.ndim)
        constants |= {"starts": last, "ends": never, "axes": np.arange(x.ndim), "steps": last}
    else:
        order = (0, *range(2, x.ndim), 1) if layout == "channels_last" else range(x.ndim)[::-1]
        stored = x.transpose(order)
        before = node("Transpose", "stored", "x0", perm=np.argsort(order).tolist())
    inputs = {"stored": stored.copy(), **{name: a for name, a in inputs.items() if name != "x0"}}
    outputs = " ".join(output.name for output in proto.graph.output)
    return run(
        build([before, *proto.graph.node], inputs, outputs, constants, opset), inputs, device
    )


def check_strided(device, layout, op_type, *arrays, tolerance=1e-5, **options):
    expected = oracle(*single(op_type, *arrays, **options))
    results = run_strided(device, layout, op_type, *arrays, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted, tolerance)
