"""`load`: from a file to a checked `Model`."""

import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import onnx
from onnx import numpy_helper

from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.graph.bodies import without_shape
from wgpu_runtime.graph.exporting import exported
from wgpu_runtime.graph.hoisting import hoist_weights
from wgpu_runtime.graph.inference import infer_types
from wgpu_runtime.graph.inlining import inline_functions
from wgpu_runtime.graph.layer import TensorInfo, info_from_onnx, onnx_type
from wgpu_runtime.graph.literals import is_constant, open_constant
from wgpu_runtime.graph.model import Model, ModelData, model_data
from wgpu_runtime.graph.nodes import nested_nodes, sort_layers, subgraphs, to_layers
from wgpu_runtime.graph.source import ModelSource, Origin, read_model, reread_model
from wgpu_runtime.graph.weights import HostWeights, Weight, open_tensor, read_sparse, values_of
from wgpu_runtime.limits import MAX_PROTO_BYTES

if TYPE_CHECKING:
    from wgpu_runtime.graph.exporting import Exportable


def load(
    source: "ModelSource | Exportable", *, example_inputs: Any = None, dynamic_shapes: Any = None
) -> Model:
    """Read an ONNX model from a path, an hf://OWNER/NAME/FILE address, bytes or a ModelProto.

    It also takes an `onnx_ir.Model`, and from PyTorch an `ONNXProgram`, an `ExportedProgram`, or a
    module with `example_inputs`: a tuple of its arguments, or a dict of them by name.
    `dynamic_shapes` is that of `torch.onnx.export`.
    """
    proto, origin = read_model(*exported(source, example_inputs, dynamic_shapes))
    _check_opsets(proto, origin)
    skeleton, weights = _split(proto, origin)
    host = HostWeights(weights, functools.partial(_reread_weights, origin), bool(origin.version))
    return assemble(origin.name, skeleton, host)


def assemble(name: str, skeleton: onnx.ModelProto, host: HostWeights) -> Model:
    """Validate, sort and infer a skeleton: a model without local functions or weights."""
    graph, origin, weights = skeleton.graph, Origin(name), host.unread()
    opsets = {entry.domain: entry.version for entry in skeleton.opset_import}
    inputs = tuple(_declared(value, origin) for value in graph.input if value.name not in weights)
    _check_inputs(inputs, origin)
    outputs = tuple(_declared(value, origin) for value in graph.output)
    from_nodes = {made for node in graph.node if is_constant(node) for made in node.output}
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
    # Where inference finds nothing, the declared type serves. Its shape may be stale.
    for output in outputs:
        if output not in types and output.dtype is not None:
            types[output.name] = info_from_onnx(output.name, without_shape(onnx_type(output)))
    return Model(ModelData(name, skeleton, inputs, outputs, tuple(layers), host, types))


def overriding(model: Model, names: Collection[str]) -> Model:
    """The model in which these weights are inputs. It shares the uploads of its other weights."""
    data = model_data(model)
    if data.overridable.keys().isdisjoint(names):
        return model
    rest = {name: x for name, x in data.weights.unread().items() if name not in names}
    return _variant(data, data.skeleton, HostWeights(rest), identity=object())


def redeclared(model: Model, change: Callable[[onnx.TensorShapeProto.Dimension], None]) -> Model:
    """The model with `change` applied to each dimension of its inputs. It shares all uploads."""
    data = model_data(model)
    skeleton = copy.deepcopy(data.skeleton)
    for value in skeleton.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            change(dim)
    return _variant(data, skeleton, data.weights, data.identity)


def _variant(
    data: ModelData, skeleton: onnx.ModelProto, weights: HostWeights, identity: object
) -> Model:
    """Shares the uploads of `data`'s weights, and with its identity also of folded constants."""
    keys = {name: constant.key for name, constant in data.constants().items()}
    made = model_data(assemble(data.name, skeleton, weights))
    return Model(dataclasses.replace(made, identity=identity, weight_keys=keys))


def _check_opsets(proto: onnx.ModelProto, origin: Origin) -> None:
    newest = onnx.defs.onnx_opset_version()
    for entry in (entry for holder in (proto, *proto.functions) for entry in holder.opset_import):
        if entry.domain in ("", "ai.onnx") and entry.version > newest:
            raise UnsupportedError(
                f"{origin.name} uses opset {entry.version}, and the installed onnx knows up to "
                f"{newest}. Upgrade onnx, or export the model with an older opset."
            )
        if not 0 <= entry.version < 1 << 31:
            raise ModelError(
                f"{origin.name} imports the impossible version {entry.version} of the operator set "
                f"{entry.domain!r}. Export the model again."
            )


def _check_inputs(inputs: tuple[TensorInfo, ...], origin: Origin) -> None:
    for name, count in Counter(info.name for info in inputs).items():
        if count > 1 or not name:
            fault = f"declares the input {name!r} twice" if name else "has an input with no name"
            raise ModelError(f"{origin.name} {fault}. Export the model again.")


def _declared(value: onnx.ValueInfoProto, origin: Origin) -> TensorInfo:
    try:
        return info_from_onnx(value.name, value.type)
    except KeyError as error:
        raise ModelError(
            f"{value.name!r} of {origin.name} has the unknown element type {error}. Upgrade onnx, "
            "or export the model again."
        ) from error


def _split(proto: onnx.ModelProto, origin: Origin) -> tuple[onnx.ModelProto, dict[str, Weight]]:
    """The model's skeleton and its weights. `proto` is not changed."""
    graph = proto.graph
    weights = {t.name: open_tensor(t, t.name, origin) for t in graph.initializer}
    for sparse in graph.sparse_initializer:
        weights[sparse.values.name] = read_sparse(sparse, sparse.values.name, origin)
    skeleton = onnx.ModelProto(
        ir_version=proto.ir_version,
        opset_import=proto.opset_import,
        metadata_props=proto.metadata_props,
        graph=onnx.GraphProto(
            name=graph.name, input=graph.input, output=graph.output, node=graph.node
        ),
    )
    for field in ("producer_name", "domain", "model_version", "doc_string"):
        if proto.HasField(field):
            setattr(skeleton, field, getattr(proto, field))
    if graph.doc_string:
        skeleton.graph.doc_string = graph.doc_string
    if proto.functions:
        inline_functions(skeleton, proto.functions, origin.name)
    hoist_weights(skeleton.graph, weights, origin)
    for entry in skeleton.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    for node in skeleton.graph.node:
        if is_constant(node):
            name, weights[name] = open_constant(node, origin, weights)
            del node.attribute[:]
        for inner in nested_nodes(node):
            inner.domain = "" if inner.domain == "ai.onnx" else inner.domain
    _embed_external_data(skeleton.graph, origin)
    # A round trip frees the cleared weights, which protobuf keeps while their message lives.
    return onnx.ModelProto.FromString(skeleton.SerializeToString()), weights


def _embed_external_data(graph: onnx.GraphProto, origin: Origin) -> None:
    """Read the external data of attributes and subgraph initializers into the graph itself."""
    nodes = (inner for outer in graph.node for inner in nested_nodes(outer))
    tensors = [x for node in nodes for x in _tensors(node) if x.data_location == x.EXTERNAL]
    weights = [open_tensor(tensor, tensor.name, origin) for tensor in tensors]
    nbytes = sum(weight.size * weight.dtype.itemsize for weight in weights)
    if tensors and (nbytes := nbytes + graph.ByteSize()) > MAX_PROTO_BYTES:
        raise UnsupportedError(
            f"The nodes of {origin.name} have {nbytes:,} bytes with the external data of their "
            f"attributes, and the limit is {MAX_PROTO_BYTES:,}. Make large tensors initializers."
        )
    for tensor, weight in zip(tensors, weights, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(values_of(weight), tensor.name))


def _tensors(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        own = [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
        for sparse in (*own, *attribute.sparse_tensors):
            yield from (sparse.values, sparse.indices)
    for graph in subgraphs(node):
        yield from graph.initializer


def _reread_weights(origin: Origin) -> dict[str, Weight]:
    again = origin.version and reread_model(origin)
    if not again:
        state = "its file has changed" if origin.version else "there is no file to read again"
        raise ModelError(
            f"A worker with takeover_weights=True freed the weights of {origin.name}, and "
            f"{state}. Load the model again, or leave takeover_weights off."
        )
    return _split(*again)[1]
