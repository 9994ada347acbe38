"""From a finished trace to a `Model`, and from a `Model` into a trace."""

import copy
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx

from wgpu_runtime.arrays.shape_inference import layout_of
from wgpu_runtime.arrays.traced import OPSET, Builder, Traced, make_node
from wgpu_runtime.dtypes import stand_in
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.inference import infer_types
from wgpu_runtime.graph.layer import TensorInfo
from wgpu_runtime.graph.literals import constant_value, is_constant
from wgpu_runtime.graph.model import Model
from wgpu_runtime.graph.nodes import nested_nodes, rename_shadows, rename_values, to_layers
from wgpu_runtime.graph.source import Source
from wgpu_runtime.graph.weights import HostWeights, Weight
from wgpu_runtime.graph.writing import CHANGES_OF_MEANING, raise_opset
from wgpu_runtime.profiling.planning import known_layouts


class _TracedModel(Model):
    _weight_names: Mapping[Hashable, str]

    def _constants(self) -> dict[str, Constant]:
        """A weight that many traces use is on the device once."""
        own = super()._constants()
        for key, name in self._weight_names.items():
            if name in own:
                own[name].key = key
        return own


def build_model(
    builder: Builder, name: str, inputs: Sequence[str], outputs: Mapping[str, Traced]
) -> Model:
    """`inputs` and `outputs` are by names that the builder gave out."""
    for output, tensor in outputs.items():
        source = builder.name_of(tensor)
        builder.nodes.append(make_node("Identity", [source], [output], "", {}))
        builder.types[output] = TensorInfo._from_onnx(output, builder.types[source]._type)
    for op_type in {each.op_type for node in builder.nodes for each in nested_nodes(node)}:
        if OPSET < (opset := CHANGES_OF_MEANING.get(op_type, 0)) <= builder.opsets[""]:
            raise UnsupportedError(
                f"{op_type} changes its meaning in opset {opset}, which a part of {name} needs. "
                "Compile the two parts separately."
            )
    ends = [tuple(builder.types[end] for end in each) for each in (inputs, outputs)]
    declared = [[onnx.helper.make_value_info(x.name, x._type) for x in each] for each in ends]
    imports = [onnx.helper.make_opsetid(*entry) for entry in builder.opsets.items()]
    skeleton = onnx.ModelProto(
        ir_version=onnx.helper.find_min_ir_version_for(imports, True),
        opset_import=imports,
        graph=onnx.GraphProto(name=name, input=declared[0], output=declared[1], node=builder.nodes),
    )
    layers = to_layers(skeleton.graph.node, builder.opsets)
    read = {value for layer in layers for value in layer._reads}
    weights = {value: array for value, array in builder.weights.items() if value in read}
    host = HostWeights(weights, lambda: weights)
    model = _TracedModel(name, skeleton, ends[0], ends[1], tuple(layers), host, builder.types)
    model._weight_names = builder.weight_names
    return model


def inline_model(builder: Builder, model: Model, inputs: Mapping[str, Traced]) -> list[Traced]:
    """Add the model's nodes to the trace, under names of their own."""
    try:
        proto = raise_opset(model._without_weights(), model._weights, OPSET)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{model._name} cannot join a compiled function, since onnx cannot convert it from "
            f"opset {model._opsets['']} to {OPSET}. Export it with opset {OPSET} or newer, or call "
            "it outside the function."
        ) from error
    prefix = builder.fresh_name("model") + "/"
    given = {name: builder.name_of(tensor) for name, tensor in inputs.items()}
    names = {
        name: builder.weight_names.setdefault(constant.key, prefix + name)
        for name, constant in model._constants().items()
    }
    names.update(given)
    first = len(builder.nodes)

    def rename(name: str) -> str:
        return names.get(name) or prefix + name

    weights: dict[str, Weight] = {**model._weights.unread()}
    weights.update({x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer})
    for node in map(copy.deepcopy, proto.graph.node):
        if is_constant(node):
            name, weights[name] = constant_value(node, Source(model._name))
        else:
            rename_shadows(node, given)
            rename_values(node, rename)
            node.name = prefix + (node.name or node.op_type)
            builder.nodes.append(node)
    weights = {rename(name): array for name, array in weights.items()}
    builder.weights.update(weights)
    for entry in proto.opset_import:
        builder.require(entry.domain, entry.version)
    weights.update((x, builder.weights[x]) for x in given.values() if x in builder.weights)
    variables = [builder.types[x] for x in dict.fromkeys(given.values()) if x not in weights]
    layers = to_layers(builder.nodes[first:], builder.opsets)
    inferred = infer_types(variables, layers, weights, builder.opsets)
    builder.types.update((name, x) for name, x in inferred.items() if name.startswith(prefix))
    known = known_layouts(model, {name: x.shape for name, x in inputs.items()})
    known.update({name: stand_in(*layout) for name, layout in model._weights.layouts.items()})
    results = []
    for output in model.outputs:
        name, array = rename(output.name), known.get(output)
        if isinstance(array, np.ndarray):
            builder.types[name] = TensorInfo._of(name, array)
        elif name not in builder.types or builder.types[name].shape is None:
            builder.types[name] = _with_open_dimensions(name, output)
        layout = layout_of(builder.types[name], f"The output {output.name!r} of {model._name}")
        results.append(builder.value(name, *layout))
    return results


def _with_open_dimensions(name: str, declared: TensorInfo) -> TensorInfo:
    """The lengths that a file declares for its outputs are often stale."""
    kind = copy.deepcopy(declared._type)
    for dim in kind.tensor_type.shape.dim:
        dim.Clear()
    return TensorInfo._from_onnx(name, kind)
