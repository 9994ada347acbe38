"""The model's own hierarchy: which module each layer belongs to, and the totals of each."""

import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx

from wgpu_runtime.graph import Model, ModelData, model_data, named_nodes, node_of
from wgpu_runtime.profiling.rows import TracedLayer, TracedModule, TracedWeight

Path = tuple[str, ...]

#: PyTorch's exporter writes the modules around a node here, as ['', 'a', 'a.b', 'the node'].
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_PRODUCT = re.compile(r"(MatMul|Gemm|Conv|Einsum)[^/]*$")


class Node(NamedTuple):
    path: Path
    op_type: str
    #: As the compiler names them.
    outputs: tuple[str, ...] = ()


_nodes = weakref.WeakKeyDictionary[ModelData, Mapping[str, Node]]()


def nodes_of(model: Model) -> Mapping[str, Node]:
    """By qualified name, those of subgraphs too."""
    data = model_data(model)
    if data not in _nodes:
        nodes = {}
        for layer in data.layers:
            node = node_of(layer) or onnx.NodeProto()
            nodes[layer.name] = Node(_path(layer.name, node), layer.op_type, layer.outputs)
            for name, inner, prefix in named_nodes(layer.name, node):
                owner, attribute, _ = prefix.rsplit("/", 2)
                around = *nodes[owner].path, owner.rpartition("/")[2], attribute
                outputs = tuple(prefix + output for output in inner.output)
                nodes[name] = Node((*around, *_path(inner.name, inner)), inner.op_type, outputs)
        _nodes[data] = nodes
    return _nodes[data]


def _path(name: str, node: onnx.NodeProto | None = None) -> Path:
    for entry in node.metadata_props if node else ():
        if entry.key == _SCOPES_KEY and (scopes := re.findall(r"'([^']*)'", entry.value)[:-1]):
            if scopes[-1].startswith("_empty_nn_module_stack"):  # The exporter's word for none.
                return ()
            # An index stays with its list, as in "layers.3".
            return tuple(filter(None, re.split(r"/|\.(?!\d+(?:\.|$))", scopes[-1])))
    return tuple(filter(None, name.split("/")[:-1]))


def module_of(sources: Iterable[str], nodes: Mapping[str, Node]) -> str:
    """The smallest module with all of a layer's nodes, or with its products if it has any.

    So a projection stays in its module when the residual sum around that is fused into it.
    """
    found = [nodes.get(name) or Node(_path(name), name) for name in sources]
    products = [node for node in found if _PRODUCT.search(node.op_type)]
    return "/".join(common_path([node.path for node in products or found]))


def common_path(paths: Iterable[Path]) -> Path:
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in shared)


def path_of(layer: TracedLayer) -> Path:
    return tuple(filter(None, layer.module.split("/")))


def roll_up(
    layers: Sequence[TracedLayer], weights: Sequence[TracedWeight], live: Sequence[int]
) -> list[TracedModule]:
    """Each module before those within it, and siblings in the order that they start."""
    members = defaultdict[Path, list[int]](list)
    for index, layer in enumerate(layers):
        path = path_of(layer)
        for depth in range(len(path) + 1):
            members[path[:depth]].append(index)
    read = defaultdict(list)
    for number, weight in enumerate(weights):
        for index in weight.readers:
            read[index].append(number)
    is_timed = any(layer.seconds is not None for layer in layers)
    is_counted = any(layer.flops is not None for layer in layers)
    order = {path: at for at, path in enumerate(members)}
    return [
        TracedModule(
            "/".join(path),
            tuple(own := members[path]),
            sum(layers[at].seconds or 0.0 for at in own) if is_timed else None,
            sum(layers[at].flops or 0 for at in own) if is_counted else None,
            sum(weights[number].nbytes for number in {x for at in own for x in read[at]}),
            max(live[at] for at in own),
        )
        for path in sorted(members, key=lambda x: [order[x[: n + 1]] for n in range(len(x))])
    ]


def totals_by_name(layers: Sequence[TracedLayer]) -> list[tuple[TracedLayer, int, float]]:
    """The layers that work on the device, slowest first: each, its rounds and their seconds."""
    rounds = defaultdict(list)
    for layer in layers:
        if layer.dispatches:
            rounds[layer.name].append(layer)
    totals = ((x[0], len(x), sum(each.seconds or 0.0 for each in x)) for x in rounds.values())
    return sorted(totals, key=lambda total: -total[2])
