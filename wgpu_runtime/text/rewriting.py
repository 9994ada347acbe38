"""Rewrites an exported decoder into the form that generation wants."""

import copy

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from wgpu_runtime.graph import Model, ModelData, assemble, model_data, reads_of

LOGITS = "logits"
LAST_LOGITS = "logits/last"
_LAST_INDEX = "logits/last_index"
#: With constants for their other inputs, these treat each position by itself.
_BY_POSITION = {"MatMul", "MatMulNBits", "Add", "Mul", "Div", "Tanh", "Cast", "Identity"}


def for_generation(model: Model) -> Model:
    """The model with the output LAST_LOGITS in place of LOGITS, and with caches that grow."""
    data = model_data(model)
    skeleton = copy.deepcopy(data.skeleton)
    _keep_last_logits(skeleton.graph, data)
    # A cache that drops the keys behind its sliding window gives the results of a whole one.
    for attribute in (x for node in skeleton.graph.node for x in node.attribute):
        if attribute.name == "sliding_window_cache":
            attribute.i = 0
    return assemble(data.name, skeleton, data.weights.plus({_LAST_INDEX: np.array([-1], np.int64)}))


def _keep_last_logits(graph: GraphProto, data: ModelData) -> None:
    """Exports give logits for each token of a prompt: much of the work, and the largest tensor."""
    varying, heads = set(map(str, data.inputs)), {}
    for layer in data.layers:
        if given := [name for name in reads_of(layer) if name in varying]:
            varying.update(layer.outputs)
            if layer.op_type in _BY_POSITION and given == [layer.inputs[0]]:
                heads[layer.outputs[0]] = layer
    producers = {node.output[0]: node for node in graph.node if node.output}
    # Repeat the head on the last position. The compiler drops the original, which nothing reads.
    name = LOGITS
    while name in heads:
        node = copy.deepcopy(producers[name])
        name = node.input[0]
        node.name, node.input[0], node.output[0] = (
            f"{x}/last" for x in (heads[node.output[0]].name, name, node.output[0])
        )
        graph.node.append(node)
    graph.node.append(helper.make_node("Gather", [name, _LAST_INDEX], [f"{name}/last"], axis=-2))
    next(x for x in graph.output if x.name == LOGITS).CopyFrom(ValueInfoProto(name=LAST_LOGITS))
