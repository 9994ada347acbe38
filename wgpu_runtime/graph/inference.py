"""Type and shape inference for every value of a graph.

onnx's inference is C++ that trusts its input. So it sees one validated node at a time, without the
nodes of its subgraphs, and each result is checked against the limits before another node reads it.
"""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence

import onnx
from onnx import helper, numpy_helper

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.bodies import (
    SUBGRAPH_ATTRIBUTES,
    body_input_types,
    check_signature,
    without_shape,
)
from wgpu_runtime.graph.contrib_inference import as_standard_nodes
from wgpu_runtime.graph.layer import (
    Layer,
    TensorInfo,
    captures_of,
    info_from_onnx,
    node_of,
    onnx_type,
    operator_name,
    renamed_info,
)
from wgpu_runtime.graph.literals import constant_value, is_constant
from wgpu_runtime.graph.nodes import ONNX_ERRORS, sort_layers, to_layers
from wgpu_runtime.graph.source import Origin
from wgpu_runtime.graph.validation import check_type_nesting
from wgpu_runtime.graph.weights import Weight, open_tensor, values_of
from wgpu_runtime.limits import check_rank

#: Weights up to this size may be shapes or axes, so inference gets their values.
SMALL_ELEMENTS = 64
_STANDARD_OPSET = 21


def infer_types(
    inputs: Sequence[TensorInfo],
    layers: Sequence[Layer],
    weights: Mapping[str, Weight],
    opsets: Mapping[str, int],
) -> dict[str, TensorInfo]:
    """The type of each value, by name.

    The shapes that a file records for inner values are often stale, so they are ignored. Open
    dimensions lose their names, so that similar nodes share one cached result.
    """
    types: dict[str, bytes] = {}
    scope = _TypeInference(opsets, types, {}, {})
    scope.declare((info.name, onnx_type(info)) for info in inputs)
    scope.add_weights(weights)
    scope.infer(layers)
    parse = functools.cache(lambda data: info_from_onnx("", onnx.TypeProto.FromString(data)))
    return {name: renamed_info(parse(data), name) for name, data in types.items() if data}


class _TypeInference:
    """Inference over one graph or subgraph.

    Types and small constant values are kept serialised, so that they can be cache keys. b"" means
    unknown.
    """

    def __init__(
        self,
        opsets: Mapping[str, int],
        types: MutableMapping[str, bytes],
        values: MutableMapping[str, bytes],
        answers: dict[object, list[bytes]],
    ) -> None:
        self._opsets = opsets
        self._types = types
        self._values = values
        self._answers = answers

    def declare(self, types: Iterable[tuple[str, onnx.TypeProto]]) -> None:
        for name, declared in types:
            self._types[name], self._values[name] = _checked(declared, name), b""

    def add_weights(self, weights: Mapping[str, Weight]) -> None:
        for name, weight in weights.items():
            self._types[name], self._values[name] = _tensor_type(weight.dtype, weight.shape), b""
            if weight.size <= SMALL_ELEMENTS and weight.dtype.kind != "O":
                self._values[name] = numpy_helper.from_array(values_of(weight)).SerializeToString()

    def infer(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            node = node_of(layer)
            if node is None or is_constant(node):
                continue
            attributes = self._attributes(layer, node)
            given = [
                (self._types.get(name, b""), self._values.get(name, b"")) if name else None
                for name in layer.inputs
            ]
            # onnx takes for granted that a Loop has its two optional inputs.
            given += [None] * (2 * (layer.op_type == "Loop") - len(given))
            wanted = tuple(map(bool, node.output))
            key = layer.domain, layer.op_type, attributes, wanted, *given
            if key not in self._answers:
                self._answers[key] = self._answer(layer, attributes, given, wanted)
            for name, answer in zip(layer.outputs, self._answers[key], strict=False):
                if name:
                    self._types[name], self._values[name] = answer, b""

    def _attributes(self, layer: Layer, node: onnx.NodeProto) -> tuple[bytes, ...]:
        bodies = () if layer.domain else SUBGRAPH_ATTRIBUTES.get(layer.op_type, ())
        plain = [a for a in node.attribute if not (a.HasField("g") or a.graphs)]
        stubs = [helper.make_attribute(name, self._stub(layer, name)) for name in bodies]
        return tuple(attribute.SerializeToString() for attribute in (*plain, *stubs))

    def _stub(self, layer: Layer, attribute: str) -> onnx.GraphProto:
        """Infer a subgraph, and return a graph without nodes that declares its output types."""
        check_signature(layer, attribute)
        body: onnx.GraphProto = layer.attributes[attribute]
        origin = Origin(f"the subgraph '{layer.name}/{attribute}'")
        weights = {x.name: open_tensor(x, x.name, origin) for x in body.initializer}
        weights.update(constant_value(x, origin) for x in body.node if is_constant(x))
        inputs = [x for x in body.input if x.name not in weights]
        types, values = ChainMap({}, self._types), ChainMap({}, self._values)
        inner = _TypeInference(self._opsets, types, values, self._answers)
        names = [x.name for x in inputs]
        inner.declare(zip(names, body_input_types(layer, inputs, self._type_of), strict=True))
        inner.add_weights(weights)
        layers = to_layers([node for node in body.node if not is_constant(node)], self._opsets)
        made = {name for each in layers for name in each.outputs}
        inner.infer(sort_layers(layers, {*names, *weights, *(set(captures_of(layer)) - made)}))
        stub = onnx.GraphProto(name="stub")
        stub.input.extend(onnx.ValueInfoProto(name=f"in {i}") for i in range(len(inputs)))
        for index, output in enumerate(body.output):
            found = inner._type_of(output.name)
            found = found if found.WhichOneof("value") else without_shape(output.type)
            stub.output.add(name=f"out {index}", type=found)
        return stub

    def _type_of(self, name: str) -> onnx.TypeProto:
        return onnx.TypeProto.FromString(self._types.get(name, b""))

    def _answer(
        self,
        layer: Layer,
        attributes: Sequence[bytes],
        given: Sequence[tuple[bytes, bytes] | None],
        wanted: Sequence[bool],
    ) -> list[bytes]:
        """The output types, or only the element types if onnx rejects shapes that runtimes take."""
        answers = self._ask(layer, attributes, given, wanted)
        if any(answers):
            return answers
        bare = [each and (_shapeless(each[0]), b"") for each in given]
        return list(map(_shapeless, self._ask(layer, attributes, bare, wanted)))

    def _ask(
        self,
        layer: Layer,
        attributes: Sequence[bytes],
        given: Sequence[tuple[bytes, bytes] | None],
        wanted: Sequence[bool],
    ) -> list[bytes]:
        """Run onnx's inference on a model of this one node."""
        node = onnx.NodeProto(op_type=layer.op_type, domain=layer.domain)
        node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
        node.output.extend(f"y{index}" * is_wanted for index, is_wanted in enumerate(wanted))
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        for index, each in enumerate(given):
            node.input.append(name := f"x{index}" if each else "")
            if each and each[0]:
                model.graph.input.add(name=name).type.ParseFromString(each[0])
            if each and each[1]:
                model.graph.initializer.append(onnx.TensorProto.FromString(each[1]))
                model.graph.initializer[-1].name = name
        nodes = list(as_standard_nodes(node, layer.opset))
        model.graph.node.extend(nodes)
        # Only from opset 14 does onnx find a Reshape's rank from the length of its shape.
        if nodes != [node] or (operator_name(layer) == "Reshape" and 5 <= layer.opset < 14):
            model.opset_import.add(domain="", version=_STANDARD_OPSET)
        elif layer.domain in self._opsets:
            model.opset_import.add(domain=layer.domain, version=self._opsets[layer.domain])
            if layer.domain:
                model.opset_import.add(domain="", version=_STANDARD_OPSET)
        try:
            found = {
                x.name: x.type for x in onnx.shape_inference.infer_shapes(model).graph.value_info
            }
            return [
                _checked(found.get(own, onnx.TypeProto()), name)
                for own, name in zip(node.output, layer.outputs, strict=False)
            ]
        except ONNX_ERRORS as error:
            raise ModelError(
                f"The node {layer.name!r} ({layer.op_type}) is not valid ONNX: {error} Export the "
                "model again."
            ) from error


@functools.lru_cache(maxsize=1024)
def _tensor_type(dtype: DType, shape: Shape) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_type_proto(element, shape).SerializeToString()


def _shapeless(data: bytes) -> bytes:
    return without_shape(onnx.TypeProto.FromString(data)).SerializeToString()


def _checked(declared: onnx.TypeProto, name: str) -> bytes:
    """The type, checked against the limits and serialised without dimension names."""
    inner = result = onnx.TypeProto()
    result.CopyFrom(declared)
    depth = 0
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        holder = getattr(inner, kind)
        inner, depth = holder.value_type if kind == "map_type" else holder.elem_type, depth + 1
    check_type_nesting(depth, f"The value {name!r}")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(inner, kind)
        check_rank(len(tensor.shape.dim), f"The tensor {name!r}")
        if tensor.elem_type and tensor.elem_type not in helper.get_all_tensor_dtypes():
            raise ModelError(
                f"The tensor {name!r} has the unknown element type {tensor.elem_type}. Upgrade "
                "onnx, or export the model again."
            )
        for dim in tensor.shape.dim:
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.Clear()
    return result.SerializeToString()
