"""Fuses a formula over one tensor and any scalars into a layer that has no epilogue of its own."""

import dataclasses

from wgpu_runtime.compiler.fusion.prologues import formula_layer
from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops import IDENTITY, OPERATORS, WITH_EPILOGUE, Formula, Input


def fuse_epilogues(graph: Graph) -> None:
    """It runs last, since other passes do not know the layers that it makes."""
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        kind = layer.domain, layer.op_type
        if kind not in WITH_EPILOGUE or layer in graph.placements:
            continue
        inputs = [*layer.inputs, *[""] * (OPERATORS[kind].arity - len(layer.inputs))]
        parts, epilogue, result = [layer], IDENTITY, layer.outputs[0]
        # Picking elements and a formula can change places.
        is_picked = layer.op_type == "GatherND" and use_def.is_private(inputs[0])
        before = use_def.producers.get(inputs[0]) if is_picked else None
        if before and before not in replacements and (found := _unary(graph, use_def, before)):
            (inputs[0], *scalars), epilogue = found
            inputs, parts = inputs + scalars, [before, layer]
        after = use_def.readers[result][0] if use_def.is_private(result) else None
        found = _unary(graph, use_def, after) if after else None
        # The layer may write over its own inputs, so none of them can be a scalar too.
        if after and found and found[0][0] == result and {*found[0]}.isdisjoint(layer.inputs):
            inputs, parts = inputs + found[0][1:], [*parts, after]
            epilogue = epilogue.then(found[1])
        if len(parts) > 1:
            attributes = {**layer.attributes, "epilogue": epilogue}
            fused = fused_layer(WITH_EPILOGUE[kind], parts, inputs, **attributes)
            replacements |= {part: [] for part in parts}
            replacements[parts[-1]] = [
                dataclasses.replace(fused, name=layer.name, opset=layer.opset)
            ]
    graph.replace(replacements)


def _unary(graph: Graph, use_def: UseDef, layer: Layer) -> tuple[list[str], Formula] | None:
    """Its inputs, with the one tensor first, and its formula, if that keeps the type and shape."""
    source = formula_layer(graph, use_def, layer)
    if not source or (formula := source.attributes["formula"]).rank:
        return None
    inputs = sorted(source.inputs, key=lambda name: graph.rank(name) == 0)
    dtypes = {graph.dtype(name) for name in (*inputs, *source.outputs)}
    if len(dtypes) > 1 or any(graph.rank(name) != 0 for name in inputs[1:]):
        return None
    return inputs, formula.substitute([Input(inputs.index(name)) for name in source.inputs])
