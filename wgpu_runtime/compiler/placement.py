"""Decides where each layer runs, and refuses the model if some cannot run at all."""

from collections import defaultdict

from wgpu_runtime.compiler.graph import Graph, Placement
from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.errors import UnsupportedError, unsupported_nodes
from wgpu_runtime.graph import Layer, captures_of, operator_name, reads_of
from wgpu_runtime.ops import FUSED, find_operator, refusal

#: The control operators that copy tensor data. The others only pass values on.
_CUTS_OR_JOINS = ("Loop", "Scan", "SplitToSequence", "ConcatFromSequence")


def reads_only_shape(layer: Layer) -> bool:
    return (layer.domain, layer.op_type) in (("", "Shape"), ("", "Size"), (FUSED, "Shapes"))


def host_reads(graph: Graph, layer: Layer) -> tuple[str, ...]:
    """The inputs and captures whose values the layer needs on the host."""
    operator = graph.control(layer) or (
        graph.placement(layer) is Placement.GPU and find_operator(layer)
    )
    if not operator:
        return () if reads_only_shape(layer) else reads_of(layer)
    own = [name for i, name in enumerate(layer.inputs) if name and i in operator.host_inputs]
    bodies = graph.subgraphs.get(layer, {}).values()
    inner = {name for body in bodies for each in body.layers for name in host_reads(body, each)}
    return (*own, *(name for name in captures_of(layer) if name in inner))


def place_layers(graph: Graph, *, on_gpu: bool, host_fallback: bool) -> None:
    """Fill in `graph.placements`, or raise UnsupportedError with every layer that cannot run."""
    refused = _place(graph, set(), on_gpu, host_fallback)
    if refused:
        reasons = {node: why for layer, why in refused.items() for node in layer.sources}
        raise unsupported_nodes(_list_refusals(graph, refused), reasons)


def _place(
    graph: Graph, wanted_on_host: set[str], on_gpu: bool, host_fallback: bool
) -> dict[Layer, str]:
    """Place the layers from last to first. Returns those that cannot run, with their reasons."""
    refused: dict[Layer, str] = {}
    scalars = _scalars_from_integers(graph)
    for layer in reversed(graph.layers):
        for body in reversed(list(graph.subgraphs.get(layer, {}).values())):
            pairs = zip(body.outputs, layer.outputs, strict=False)
            promised = {inner for inner, outer in pairs if outer in graph.static}
            refused.update(_place(body, promised, on_gpu, host_fallback))
        reason = why_no_shader(graph, layer) if on_gpu else "the backend is the CPU"
        is_control = graph.control(layer) is not None
        is_static = not is_control and not graph.static.isdisjoint(layer.outputs)
        # Index arithmetic and masks are cheaper on the host. Floats would be uploaded at each run.
        if is_static and (
            reason
            or not wanted_on_host.isdisjoint(layer.outputs)
            or graph.dtype(layer.outputs[0]) not in FLOATS
            or layer.outputs[0] in scalars
        ):
            graph.placements[layer] = Placement.STATIC
        elif reason:
            graph.placements[layer] = Placement.HOST
            graph.host_reasons[layer] = reason
            if on_gpu and not host_fallback:
                refused[layer] = reason
        if layer in graph.placements and not is_control:
            try:
                graph.host_operator(layer)
            except UnsupportedError as error:
                lacks_an_option = on_gpu and reason and find_operator(layer)
                refused[layer] = f"{reason}, so {error}" if lacks_an_option else str(error)
                graph.host_reasons.pop(layer, None)
        wanted_on_host.update(host_reads(graph, layer))
    return refused


def _scalars_from_integers(graph: Graph) -> set[str]:
    """Such as the root of a length: uploading one costs less than a dispatch."""
    found: set[str] = set()
    for layer in graph.layers:
        floats = (x for x in layer.inputs if x not in graph.constants and graph.dtype(x) in FLOATS)
        if found.issuperset(floats):
            found.update(x for x in layer.outputs if graph.rank(x) == 0)
    return found


def why_no_shader(graph: Graph, layer: Layer) -> str | None:
    """Why the layer cannot run on the GPU, or None if it can."""
    if graph.control(layer):
        ends = (*layer.inputs, *layer.outputs) if layer.op_type in _CUTS_OR_JOINS else ()
        has_text = any((dtype := graph.dtype(x)) is not None and dtype.kind == "O" for x in ends)
        return "no shader takes string here" if has_text else None
    if find_operator(layer) and not all(map(graph.is_tensor, layer.inputs)):
        return "no shader takes a sequence or an optional here"
    types = [graph.dtype(name) for name in (*layer.inputs, *layer.outputs)]
    return refusal(layer, types, graph.float64)


def summarize(reasons: dict[Layer, str]) -> str:
    """A listing for messages: a line for each operator and reason, naming its first few layers."""
    groups = defaultdict(list)
    for layer, reason in reasons.items():
        groups[operator_name(layer), reason].append(repr(layer.name))
    return "".join(
        f"\n  {operator} ({', '.join(names[:3])}"
        f"{f' and {len(names) - 3} more' if len(names) > 3 else ''}): {reason}"
        for (operator, reason), names in groups.items()
    )


def _list_refusals(graph: Graph, refused: dict[Layer, str]) -> str:
    remedy = "Export the model with standard ONNX operators in their place."
    if all(layer in graph.host_reasons for layer in refused):
        remedy = "Pass host_fallback=True to run them on the host."
    elif any(layer in graph.host_reasons for layer in refused):
        remedy += " With host_fallback=True, those that only lack a shader run on the host."
    listing = summarize(dict(reversed(refused.items())))
    return f"The model has unsupported operators:{listing}\n{remedy}"
