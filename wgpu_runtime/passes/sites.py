"""Decides where each layer runs, and refuses the model if some cannot run at all."""

from collections import defaultdict

from wgpu_runtime.dtypes import FLOAT64, FLOATS
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.ops.registry import find_operator
from wgpu_runtime.passes.folding import can_precompute
from wgpu_runtime.passes.graph import Graph, Site


def reads_only_shape(layer: Layer) -> bool:
    return layer.domain == "" and layer.op_type in ("Shape", "Size")


def host_reads(layer: Layer, site: Site) -> tuple[str, ...]:
    """The inputs whose values the layer needs on the host."""
    if site is not Site.GPU:
        return () if reads_only_shape(layer) else layer._reads
    operator = find_operator(layer)
    assert operator is not None
    return tuple(name for i, name in enumerate(layer.inputs) if name and i in operator.host_inputs)


def choose_sites(graph: Graph, *, on_gpu: bool, host_fallback: bool) -> None:
    static = _static_layers(graph)
    wanted_on_host: set[str] = set()
    refused: dict[Layer, str] = {}
    for layer in reversed(graph.layers):
        reason = why_no_shader(graph, layer) if on_gpu else "the backend is the CPU"
        # Index arithmetic and masks are cheaper on the host. Floats would be uploaded at each run.
        if layer in static and (
            reason
            or not wanted_on_host.isdisjoint(layer.outputs)
            or graph.dtype(layer.outputs[0]) not in FLOATS
        ):
            graph.sites[layer] = Site.STATIC
        elif reason:
            graph.sites[layer] = Site.HOST
            graph.host_reasons[layer] = reason
            if on_gpu and not host_fallback:
                refused[layer] = reason
        if layer in graph.sites:
            try:
                graph.host_operator(layer)
            except UnsupportedError as error:
                refused[layer] = str(error)
                graph.host_reasons.pop(layer, None)
        wanted_on_host.update(host_reads(layer, graph.site(layer)))
    if refused:
        refusal = UnsupportedError(_list_refusals(graph, refused))
        refusal._nodes = {node: why for layer, why in refused.items() for node in layer.sources}
        raise refusal


def is_static(layer: Layer, static_values: set[str]) -> bool:
    """Whether its results derive from shapes and constants alone."""
    is_derived = static_values.issuperset(layer._reads) and can_precompute(layer)
    return is_derived or reads_only_shape(layer)


def _static_layers(graph: Graph) -> set[Layer]:
    values, layers = set(graph.constants), set()
    for layer in graph.layers:
        if is_static(layer, values):
            layers.add(layer)
            values.update(layer.outputs)
    return layers


def why_no_shader(graph: Graph, layer: Layer) -> str | None:
    operator = find_operator(layer)
    if operator is None:
        return "it has no shader"
    if any(name in graph.types and not graph.types[name]._is_tensor for name in layer.inputs):
        return "no shader takes a sequence or an optional here"
    types = [graph.dtype(name) for name in (*layer.inputs, *layer.outputs)]
    if (
        operator.float64
        and not graph.float64
        and any(t is not None and t == FLOAT64 for t in types)
    ):
        return "the device has no float64"
    return operator.refusal(layer, [graph.dtype(name) for name in layer.inputs])


def summarize(reasons: dict[Layer, str]) -> str:
    """One line for each operator and reason, with the first layers that it concerns."""
    groups = defaultdict(list)
    for layer, reason in reasons.items():
        groups[layer._operator_name, reason].append(repr(layer.name))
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
