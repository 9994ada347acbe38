"""What a case is, and the two ways to write one: as an ONNX operator, or as an array function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

import wgpu_runtime as wr
from wgpu_runtime.dtypes import FLOAT32, Array

#: Each runs on the default device, and raises `Mismatch` if a result is wrong.
CASES: dict[str, Callable[[], object]] = {}


class Mismatch(Exception):
    """The GPU's result is not NumPy's."""


class Skipped(Exception):
    """The device lacks a feature, and the runtime does without it."""


def case(name: str) -> Callable[[Callable[[], object]], None]:
    return functools.partial(CASES.__setitem__, name)


def noise(*shape: int, dtype: Any = FLOAT32, seed: int = 0) -> Array:
    """Normal floats, or integers from all of their range."""
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    return generator.standard_normal(shape).astype(dtype)


def compare(actual: Any, expected: Any, tolerance: float = 0, *, each: bool = False) -> None:
    """Floats may be off by `tolerance` times the largest value, or with `each` times their own."""
    got, right = np.asarray(actual), np.asarray(expected)
    if (got.shape, got.dtype) != (right.shape, right.dtype):
        raise Mismatch(f"it is {got.dtype}{got.shape}, and should be {right.dtype}{right.shape}")
    is_right = got == right
    if right.dtype.kind not in "biu" and not is_right.all():
        got, right = (x.astype(np.promote_types(x.dtype, np.float64)) for x in (got, right))
        sizes = np.where(np.isfinite(right), abs(right), 0)
        allowed = tolerance * (sizes if each else sizes.max())
        is_right |= (abs(got - right) <= allowed) | (np.isnan(got) & np.isnan(right))
    if not is_right.all():
        first = np.argwhere(~is_right)[0].tolist()
        raise Mismatch(
            f"{(~is_right).sum()} of {right.size} values differ; at {first} it is "
            f"{got[*first]:.9g}, and should be {right[*first]:.9g}"
        )


def model_of(
    op_type: str,
    arrays: Sequence[Any],
    weights: Sequence[int] = (),
    outputs: int = 1,
    opset: int = 23,
    **attributes: Any,
) -> tuple["wr.Model", dict[str, Array]]:
    """One node and its inputs. The arrays at the positions in `weights` become constants."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    inputs = {name: np.asarray(array) for name, array in zip(names, arrays, strict=True) if name}
    constants = [numpy_helper.from_array(inputs.pop(names[at]), names[at]) for at in weights]
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(outputs)], **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    results = [ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], op_type, declared, results, constants)
    imports = [helper.make_opsetid(*x) for x in {node.domain: 1, "": opset}.items()]
    return wr.load(helper.make_model(graph, opset_imports=imports)), inputs


def run(
    model: "wr.Model", inputs: dict[str, Array], backend: str = "gpu", precision: str = "float32"
) -> list[Array]:
    on_host = backend == "cpu"
    with wr.Worker(model, backend=backend, host_fallback=on_host, precision=precision) as worker:
        return list(worker.run(inputs).values())


def operator(
    name: str,
    *arrays: Any,
    tolerance: float = 2e-5,
    quantized: Any = None,
    precision: str = "float32",
    reference: Callable[..., Sequence[Array]] | None = None,
    **options: Any,
) -> None:
    """Add the case "FAMILY/OpType remark". `options` are those of `model_of`.

    The right results are those of `reference(*arrays)`, or else of the CPU backend, which is NumPy.
    """

    @case(name)
    def check() -> None:
        model, inputs = model_of(name.split("/")[1].split()[0], arrays, **options)
        model = wr.quantize(model, quantized) if quantized else model
        expected = reference(*arrays) if reference else run(model, inputs, "cpu")
        for actual, right in zip(run(model, inputs, "gpu", precision), expected, strict=True):
            compare(actual, right, tolerance)


def function(
    name: str, call: Callable[..., Any], *arrays: Array, tolerance: float = 2e-5, each: bool = False
) -> None:
    """Add a case in which `call(xp, *arrays)` must give the same with our functions as NumPy's."""

    @case(name)
    def check() -> None:
        actual, expected = call(wr, *map(wr.tensor, arrays)), call(np, *arrays)
        pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple) else None
        for got, right in pairs or [(actual, expected)]:
            compare(got, right, tolerance, each=each)
