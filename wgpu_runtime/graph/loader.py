"""`load`: from a file to a checked `Model`."""

import functools

import onnx
import onnx.inliner
from onnx import numpy_helper

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.graph.hoisting import hoist_weights
from wgpu_runtime.graph.inference import infer_types
from wgpu_runtime.graph.layer import TensorInfo
from wgpu_runtime.graph.literals import constant_value, is_constant
from wgpu_runtime.graph.model import Model
from wgpu_runtime.graph.nodes import nested_nodes, sort_layers, subgraphs, to_layers
from wgpu_runtime.graph.source import ModelSource, Source, read_model, reread_model
from wgpu_runtime.graph.weights import HostWeights, read_sparse, read_tensor


def load(source: ModelSource) -> Model:
    """Read an ONNX model from a path, an hf://OWNER/NAME/FILE address, bytes or a ModelProto."""
    proto, origin = read_model(source)
    version = _file_version(origin)
    skeleton, weights = _split(proto, origin)
    graph = skeleton.graph
    opsets = {entry.domain: entry.version for entry in skeleton.opset_import}
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"{origin.name} uses opset {opsets['']}, and the installed onnx knows up to {newest}. "
            "Upgrade onnx, or export the model with an older opset."
        )
    inputs = tuple(_declared(value, origin) for value in graph.input if value.name not in weights)
    outputs = tuple(_declared(value, origin) for value in graph.output)
    from_nodes = {name for node in graph.node if is_constant(node) for name in node.output}
    given = {*inputs, *(weights.keys() - from_nodes)}
    layers = sort_layers(to_layers(graph.node, opsets), given)
    defined = given.union(*(layer.outputs for layer in layers))
    for output in outputs:
        if output not in defined:
            raise ModelError(
                f"The output {output.name!r} of {origin.name} is undefined: no node produces it. "
                "Export the model again."
            )
    types = infer_types(inputs, layers, weights, opsets)
    host = HostWeights(weights, functools.partial(_reread_weights, origin, version))
    return Model(origin.name, skeleton, inputs, outputs, tuple(layers), host, types)


def _declared(value: onnx.ValueInfoProto, origin: Source) -> TensorInfo:
    try:
        return TensorInfo._from_onnx(value.name, value.type)
    except KeyError as error:
        raise ModelError(
            f"{value.name!r} of {origin.name} has the unknown element type {error}. Upgrade onnx, "
            "or export the model again."
        ) from error


def _split(proto: onnx.ModelProto, origin: Source) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A copy of the model without its weights, and those as arrays. `proto` stays as it is."""
    graph = proto.graph
    weights = {t.name: read_tensor(t, t.name, origin) for t in graph.initializer}
    for sparse in graph.sparse_initializer:
        weights[sparse.values.name] = read_sparse(sparse, sparse.values.name, origin)
    skeleton = onnx.ModelProto(
        ir_version=proto.ir_version,
        opset_import=proto.opset_import,
        functions=proto.functions,
        metadata_props=proto.metadata_props,
        graph=onnx.GraphProto(
            name=graph.name, input=graph.input, output=graph.output, node=graph.node
        ),
    )
    if skeleton.functions:
        try:
            skeleton = onnx.inliner.inline_local_functions(skeleton)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise ModelError(
                f"The functions of {origin.name} cannot be inlined: {error} Export it again."
            ) from error
    hoist_weights(skeleton.graph, weights, origin)
    for entry in skeleton.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    for node in skeleton.graph.node:
        if is_constant(node):
            name, weights[name] = constant_value(node, origin, weights)
            del node.attribute[:]
        for inner in nested_nodes(node):
            inner.domain = "" if inner.domain == "ai.onnx" else inner.domain
            _embed_external_data(inner, origin)
    # Protobuf frees a cleared field only with its whole message.
    return onnx.ModelProto.FromString(skeleton.SerializeToString()), weights


def _embed_external_data(node: onnx.NodeProto, origin: Source) -> None:
    tensors = [attribute.t for attribute in node.attribute if attribute.HasField("t")]
    tensors += [tensor for graph in subgraphs(node) for tensor in graph.initializer]
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array = read_tensor(tensor, tensor.name, origin)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _file_version(origin: Source) -> tuple[int, int] | None:
    if origin.path is None or not origin.path.is_file():
        return None
    status = origin.path.stat()
    return status.st_size, status.st_mtime_ns


def _reread_weights(origin: Source, version: tuple[int, int] | None) -> dict[str, Array]:
    if version is None or _file_version(origin) != version:
        state = "there is no file to read again" if version is None else "its file has changed"
        raise ModelError(
            f"A worker with takeover_weights=True freed the weights of {origin.name}, and "
            f"{state}. Load the model again, or leave takeover_weights off."
        )
    return _split(reread_model(origin), origin)[1]
