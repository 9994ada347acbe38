"""From a finished trace to a `Model`, and from a `Model` into a trace."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from wgpu_runtime.arrays import OPSET, Builder, Traced, layout_of, make_node
from wgpu_runtime.dtypes import stand_in
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.graph import (
    CHANGES_OF_MEANING,
    HostWeights,
    Model,
    ModelData,
    Origin,
    TensorInfo,
    Weight,
    constant_value,
    infer_types,
    info_from_array,
    info_from_onnx,
    is_constant,
    model_data,
    nested_nodes,
    onnx_type,
    raise_opset,
    reads_of,
    rename_shadows,
    rename_values,
    to_layers,
)
from wgpu_runtime.profiling import known_layouts


def build_model(
    builder: Builder, name: str, inputs: Sequence[str], outputs: Mapping[str, Traced]
) -> Model:
    """`inputs` and `outputs` are by names that the builder gave out."""
    for output, tensor in outputs.items():
        source = builder.name_of(tensor)
        builder.nodes.append(make_node("Identity", [source], [output], "", {}))
        builder.types[output] = info_from_onnx(output, onnx_type(builder.types[source]))
    for op_type in {each.op_type for node in builder.nodes for each in nested_nodes(node)}:
        if OPSET < (opset := CHANGES_OF_MEANING.get(op_type, 0)) <= builder.opsets[""]:
            raise UnsupportedError(
                f"{op_type} changes its meaning in opset {opset}, which a part of {name} needs. "
                "Compile the two parts separately."
            )
    ends = [tuple(builder.types[end] for end in each) for each in (inputs, outputs)]
    declared = [[onnx.helper.make_value_info(x.name, onnx_type(x)) for x in each] for each in ends]
    imports = [onnx.helper.make_opsetid(*entry) for entry in builder.opsets.items()]
    skeleton = onnx.ModelProto(
        ir_version=onnx.helper.find_min_ir_version_for(imports, True),
        opset_import=imports,
        graph=onnx.GraphProto(name=name, input=declared[0], output=declared[1], node=builder.nodes),
    )
    layers = to_layers(skeleton.graph.node, builder.opsets)
    read = {value for layer in layers for value in reads_of(layer)}
    weights = {value: array for value, array in builder.weights.items() if value in read}
    host = HostWeights(weights, lambda: weights)
    # A weight that many traces use has one key, and so is on the device once.
    keys = {value: key for key, value in builder.weight_names.items()}
    graph = name, skeleton, ends[0], ends[1], tuple(layers)
    return Model(ModelData(*graph, host, builder.types, weight_keys=keys))


def inline_model(builder: Builder, model: Model, inputs: Mapping[str, Traced]) -> list[Traced]:
    """Add the model's nodes to the trace, under names of their own."""
    data = model_data(model)
    try:
        proto = raise_opset(data.without_weights(), data.weights, OPSET)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{data.name} cannot join a compiled function, since onnx cannot convert it from "
            f"opset {data.opsets['']} to {OPSET}. Export it with opset {OPSET} or newer, or call "
            "it outside the function."
        ) from error
    prefix = builder.fresh_name("model") + "/"
    given = {name: builder.name_of(tensor) for name, tensor in inputs.items()}
    names = {
        name: builder.weight_names.setdefault(constant.key, prefix + name)
        for name, constant in model_data(model).constants().items()
    }
    names.update(given)
    first = len(builder.nodes)

    def rename(name: str) -> str:
        return names.get(name) or prefix + name

    weights: dict[str, Weight] = {**model_data(model).weights.unread()}
    weights.update({x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer})
    for node in map(copy.deepcopy, proto.graph.node):
        if is_constant(node):
            name, weights[name] = constant_value(node, Origin(model_data(model).name))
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
    known.update(
        {name: stand_in(*layout) for name, layout in model_data(model).weights.specs.items()}
    )
    results = []
    for output in model.outputs:
        name, array = rename(output.name), known.get(output)
        if isinstance(array, np.ndarray):
            builder.types[name] = info_from_array(name, array)
        elif name not in builder.types or builder.types[name].shape is None:
            builder.types[name] = _with_open_dimensions(name, output)
        layout = layout_of(
            builder.types[name], f"The output {output.name!r} of {model_data(model).name}"
        )
        results.append(builder.value(name, *layout))
    return results


def _with_open_dimensions(name: str, declared: TensorInfo) -> TensorInfo:
    """The lengths that a file declares for its outputs are often stale."""
    kind = copy.deepcopy(onnx_type(declared))
    for dim in kind.tensor_type.shape.dim:
        dim.Clear()
    return info_from_onnx(name, kind)
