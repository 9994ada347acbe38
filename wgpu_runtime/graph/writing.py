"""Saves a skeleton and its weights as ONNX, and converts a model to a newer opset."""

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from wgpu_runtime.dtypes import COMPUTABLE, Array, as_bytes
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.files import as_path, open_regular, replacing
from wgpu_runtime.graph.nodes import nested_nodes

#: Protobuf holds less than 2 GiB, names and shapes included.
MAX_INLINE_BYTES = 2_000_000_000
#: Smaller weights stay inline: they may be shapes, which shape inference must be able to read.
_SMALL_BYTES = 1024
#: External data starts on a page, so that it can be mapped.
_PAGE_BYTES = 4096
#: Operators whose results change at the given opset, although their nodes look the same.
CHANGES_OF_MEANING = {"Scan": 9, "GroupNormalization": 21, "HammingWindow": 29}
_HIDDEN_DOMAIN = "wgpu_runtime.unconverted"


def embed_weights(proto: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    for name, array in weights.items():
        proto.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))


def raise_opset(
    proto: onnx.ModelProto, weights: Mapping[str, Array], opset: int
) -> onnx.ModelProto:
    """`proto` converted to at least `opset`. Its DequantizeLinear nodes may be of that already."""
    present = next((entry.version for entry in proto.opset_import if entry.domain == ""), opset)
    if present >= opset:
        return proto
    graph = proto.graph
    for node in (inner for outer in graph.node for inner in nested_nodes(outer)):
        if _changes_meaning(node, weights, present, opset):
            raise _unconvertible(present, opset, f"its {node.op_type} would change its meaning.")
    inputs, outputs = (
        onnx.GraphProto(input=values).input for values in (graph.input, graph.output)
    )
    for name, array in weights.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
        if array.nbytes <= _SMALL_BYTES:
            graph.initializer.append(numpy_helper.from_array(array, name))
    # The converter fails on an operator that it does not know, so hide those in another domain.
    proto.opset_import.append(helper.make_opsetid(_HIDDEN_DOMAIN, 1))
    for node in (inner for outer in graph.node for inner in nested_nodes(outer)):
        is_new = node.op_type == "DequantizeLinear" or not onnx.defs.has(node.op_type, present)
        if node.domain == "" and is_new:
            node.domain = _HIDDEN_DOMAIN
            if node.op_type == "DequantizeLinear" and node.input[1] in weights:
                element = helper.np_dtype_to_tensor_dtype(weights[node.input[1]].dtype)
                shape = weights[node.input[0]].shape if node.input[0] in weights else None
                graph.value_info.append(
                    helper.make_tensor_value_info(node.output[0], element, shape)
                )
    try:
        result = onnx.version_converter.convert_version(proto, opset)
    except Exception as error:
        raise _unconvertible(present, opset, str(error)) from error
    graph = result.graph
    for node in (inner for outer in graph.node for inner in nested_nodes(outer)):
        node.domain = "" if node.domain == _HIDDEN_DOMAIN else node.domain
    added = [tensor for tensor in graph.initializer if tensor.name not in weights]
    imports = [entry for entry in result.opset_import if entry.domain != _HIDDEN_DOMAIN]
    return onnx.ModelProto(
        ir_version=max(proto.ir_version, helper.find_min_ir_version_for(imports, True)),
        opset_import=imports,
        producer_name=proto.producer_name,
        functions=proto.functions,
        metadata_props=proto.metadata_props,
        graph=onnx.GraphProto(
            name=graph.name, input=inputs, output=outputs, node=graph.node, initializer=added
        ),
    )


def _changes_meaning(
    node: onnx.NodeProto, weights: Mapping[str, Array], present: int, opset: int
) -> bool:
    """Whether onnx's converter would accept the node but silently change its results."""
    if node.op_type == "Resize" and present == 10:
        is_linear = any(attribute.s == b"linear" for attribute in node.attribute)
        scales = weights.get(node.input[-1])
        return not is_linear and (scales is None or bool((scales < 1).any()))
    return present < CHANGES_OF_MEANING.get(node.op_type, 0) <= opset


def _unconvertible(present: int, opset: int, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"These weights need opset {opset}, and onnx cannot convert the model from opset "
        f'{present}: {cause}\nExport it with opset {opset} or newer, or use "float16".'
    )


def write_model(
    proto: onnx.ModelProto, weights: Mapping[str, Array], path: str | os.PathLike[str]
) -> None:
    """Add the weights to `proto` and save it. A failure leaves the old file and its data intact."""
    if not (target := as_path(path)).name:
        raise InputError(f"A model cannot be saved to {path!r}. Pass the path of a file.")
    stale = _own_data_of(target)
    # A new name each time, since the model and its data cannot be replaced in one step.
    data = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data")
    try:
        # Weights may be read on demand, so stop adding them up as soon as the answer is known.
        totals = itertools.accumulate(
            map(_stored_bytes, weights.values()), initial=proto.ByteSize()
        )
        if any(total > MAX_INLINE_BYTES for total in totals):
            with replacing(data) as file:
                for name, array in weights.items():
                    proto.graph.initializer.append(_write_external(name, array, file, data.name))
        else:
            embed_weights(proto, weights)
        with replacing(target) as file:
            file.write(proto.SerializeToString())
    except BaseException:
        stale = [data]
        raise
    finally:
        for unused in stale:
            with contextlib.suppress(OSError, ValueError):
                unused.unlink()


def _stored_bytes(array: Array) -> int:
    return array.nbytes // 2 if "int4" in array.dtype.name else array.nbytes


def _write_external(name: str, array: Array, file: IO[bytes], location: str) -> onnx.TensorProto:
    is_external = array.nbytes > _SMALL_BYTES and array.dtype.kind != "O"
    if not is_external:
        return numpy_helper.from_array(array, name)
    file.write(bytes(-file.tell() % _PAGE_BYTES))
    offset = file.tell()
    # ONNX packs the types that are narrower than a byte.
    is_plain = array.dtype in COMPUTABLE
    length = file.write(
        as_bytes(array).data if is_plain else numpy_helper.from_array(array).raw_data
    )
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _own_data_of(target: Path) -> list[Path]:
    """The data files that an earlier save wrote for the model that is at `target` now."""
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{8}}\.data")
    try:
        found = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
        if not found:
            return []
        with open_regular(target) as file:
            content = file.readall()
    except (OSError, ValueError):
        return []
    return [path for path in found if os.fsencode(path.name) in content]
