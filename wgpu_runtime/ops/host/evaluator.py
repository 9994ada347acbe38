"""Runs one layer on the host, through `onnx.reference` or a registered replacement.

This one evaluator serves constant folding, shape arithmetic, the host fallback and the CPU backend.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, Array
from wgpu_runtime.errors import Error, InputError, OutOfMemoryError, UnsupportedError
from wgpu_runtime.graph import Layer, TensorInfo, captures_of, node_of, onnx_type, reads_of

Replacement = Callable[..., list[Array]]
_REPLACEMENTS: dict[tuple[str, str], Replacement] = {}


def replaces_reference(*op_types: str, domain: str = "") -> Callable[[Replacement], Replacement]:
    """Run `function(layer, *inputs)` in place of `onnx.reference`. An omitted input is None."""

    def register(function: Replacement) -> Replacement:
        _REPLACEMENTS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def widened(x: Array) -> Array:
    """`x` in its accumulation type: float64 for float64 and wide integers, else float32."""
    is_wide = x.dtype == FLOAT64 or (x.dtype.kind in "iu" and x.dtype.itemsize > 2)
    return x.astype(FLOAT64 if is_wide else FLOAT32, copy=False)


class HostOperator:
    """One layer as a function of host values. Raises UnsupportedError if nothing implements it."""

    def __init__(
        self, layer: Layer, opsets: Mapping[str, int], types: Mapping[str, TensorInfo]
    ) -> None:
        replacement = _REPLACEMENTS.get((layer.domain, layer.op_type))
        if replacement:
            self._run: Callable[..., Any] = functools.partial(_replaced, replacement, layer)
        else:
            self._run = _reference(layer, opsets, types)
        self._dtypes = [types[name].dtype if name in types else None for name in layer.outputs]

    def __call__(self, *values: Any) -> list[Any]:
        """`values`: the inputs that are not omitted, then the outer values that subgraphs read."""
        try:
            with np.errstate(all="ignore"):
                results = self._run(*values)
                return [_typed(*pair) for pair in zip(results, self._dtypes, strict=True)]
        except Error:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(f"the host has too little memory ({error})") from error
        except (NotImplementedError, ImportError) as error:
            raise UnsupportedError(f"onnx.reference cannot run it ({error})") from error
        except Exception as error:
            raise InputError(f"the host refused them ({error.__cause__ or error})") from error


def _replaced(function: Replacement, layer: Layer, *values: Any) -> list[Array]:
    given = iter(values)
    inputs = [next(given) if name else None for name in layer.inputs]
    return function(layer, *inputs)[: len(layer.outputs)]


def _reference(
    layer: Layer, opsets: Mapping[str, int], types: Mapping[str, TensorInfo]
) -> Callable[..., Any]:
    assert node_of(layer) is not None
    # Inputs and outputs are renamed by position, so that equal nodes share a cached evaluator.
    node = onnx.NodeProto(
        op_type=layer.op_type,
        domain=layer.domain,
        attribute=getattr(node_of(layer), "attribute", ()),
        input=[name and f"input {i}" for i, name in enumerate(layer.inputs)],
        output=[f"output {i}" for i in range(len(layer.outputs))],
    )
    feeds = [*filter(None, node.input), *captures_of(layer)]
    graph = onnx.GraphProto(name="layer", node=[node])
    for feed, name in zip(feeds, reads_of(layer), strict=True):
        declared = graph.input.add(
            name=feed, type=onnx_type(types[name]) if name in types else None
        )
        if declared.type.HasField("tensor_type"):
            declared.type.tensor_type.ClearField("shape")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    versions = {**opsets, layer.domain: layer.opset}
    imports = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
    evaluator = _evaluator(onnx.helper.make_model(graph, opset_imports=imports).SerializeToString())
    return lambda *values: evaluator.run(None, dict(zip(feeds, values, strict=True)))


def _typed(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """A result as an array of its inferred type. Strings are objects, as in ONNX Runtime.

    The reference lets NumPy promote some results, and returns some as scalars.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "U":
        return np.asarray(value).astype(object)
    if dtype is None or dtype.kind == "O":
        return np.asarray(value) if isinstance(value, np.generic) else value
    return np.asarray(value).astype(dtype, copy=False)


@functools.lru_cache(maxsize=512)
def _evaluator(serialized: bytes) -> Any:
    from onnx.reference import ReferenceEvaluator

    from wgpu_runtime.ops.host.corrections import CORRECTIONS

    model = onnx.ModelProto.FromString(serialized)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ReferenceEvaluator(model, new_ops=CORRECTIONS)
    except Exception as error:
        raise UnsupportedError("it has neither a shader nor a host implementation") from error
