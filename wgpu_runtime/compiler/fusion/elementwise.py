"""Fuses elementwise layers into formulas, and those into their producers as epilogues."""

import dataclasses
from collections.abc import Sequence
from types import MappingProxyType

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef, fused_layer, sources_of
from wgpu_runtime.dtypes import FLOAT32, FLOATS
from wgpu_runtime.graph import Layer, reads_of
from wgpu_runtime.ops import (
    FUSIBLE,
    MAX_EPILOGUE_OPERANDS,
    MAX_FORMULA_INPUTS,
    Argument,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Scalar,
    cast_formula,
    find_operator,
)

#: Longer formulas would take long to compile, and overflow a dispatch's uniforms.
_MAX_INSTRUCTIONS = 24
#: Operators whose result needs no rounding to fit its type.
_EXACT = frozenset({"Abs", "Cast", "Max", "Min", "Neg", "Relu", "Where"})


class _Group:
    """Elementwise layers that fuse into one, collected backwards from the only visible result."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.inputs: list[str] = []

    def inputs_with(self, graph: Graph, layer: Layer) -> list[str]:
        own = [name for name in reads_of(layer) if graph.scalar(name) is None]
        return [name for name in dict.fromkeys(own + self.inputs) if name != layer.outputs[0]]

    def add(self, graph: Graph, layer: Layer) -> None:
        self.inputs = self.inputs_with(graph, layer)
        self.layers.insert(0, layer)

    def as_layer(self, graph: Graph) -> Layer:
        formula = _formula(graph, self.layers, self.inputs)
        return fused_layer("Elementwise", self.layers, self.inputs, formula=formula)


def fuse_elementwise(graph: Graph) -> None:
    use_def = UseDef(graph)
    positions = {layer: index for index, layer in enumerate(graph.layers)}
    replacements: dict[Layer, list[Layer]] = {}
    for group in _find_groups(graph, use_def):
        producers = [
            p
            for name in group.inputs
            if (p := _epilogue_producer(graph, use_def, group, name, group.layers))
        ]
        if producers:
            producer = max(producers, key=positions.__getitem__)
            replacements[group.layers[-1]] = [
                _with_epilogue(graph, producer, group, producer.outputs[0])
            ]
        elif layers := _before_transpose(graph, use_def, group):
            replacements[group.layers[-1]] = layers
        elif len(group.layers) > 1 or len(group.inputs) < len(reads_of(group.layers[0])):
            replacements[group.layers[-1]] = [group.as_layer(graph)]
    graph.replace(replacements)


def as_formula(graph: Graph, layer: Layer) -> Layer | None:
    """One elementwise layer as a fused layer, whose formula can then be extended."""
    group = _Group()
    group.add(graph, layer)
    return group.as_layer(graph) if len(group.inputs) <= MAX_FORMULA_INPUTS else None


def _find_groups(graph: Graph, use_def: UseDef) -> list[_Group]:
    groups: dict[Layer, _Group] = {}
    for layer in reversed(graph.layers):
        if not use_def.is_gpu(layer, layer.op_type) or layer.op_type not in FUSIBLE:
            continue
        if len(reads_of(layer)) > MAX_FORMULA_INPUTS or None in map(graph.dtype, reads_of(layer)):
            continue
        result = layer.outputs[0]
        group, *others = {groups.get(reader) for reader in use_def.readers[result]} or {None}
        if (
            group is None
            or others
            or use_def.is_output(result)
            or len(group.layers) >= _MAX_INSTRUCTIONS
            or len(group.inputs_with(graph, layer)) > MAX_FORMULA_INPUTS
        ):
            group = _Group()
        group.add(graph, layer)
        groups[layer] = group
    return list(dict.fromkeys(groups.values()))


def _epilogue_producer(
    graph: Graph, use_def: UseDef, group: _Group, name: str, readers: Sequence[Layer]
) -> Layer | None:
    """The layer that makes `name`, if only `readers` read that and it can run the group too."""
    layer = use_def.producers.get(name)
    if layer is None or graph.placement(layer) is not Placement.GPU or use_def.is_output(name):
        return None
    operator = find_operator(layer)
    fits = (
        operator is not None
        and operator.takes_epilogue
        and len(group.inputs) - 1 <= MAX_EPILOGUE_OPERANDS
        and all(reader in readers for reader in use_def.readers[name])
        and graph.dtype(group.layers[-1].outputs[0]) in FLOATS
    )
    return layer if fits else None


def _before_transpose(graph: Graph, use_def: UseDef, group: _Group) -> list[Layer]:
    """The group as the epilogue of a layer whose result it reads transposed, and that Transpose."""
    last, result = group.layers[-1], group.layers[-1].outputs[0]
    for name in group.inputs:
        turn = use_def.match_producer(name, "Transpose", readers=len(use_def.readers[name]))
        if not turn or not set(use_def.readers[name]) <= set(group.layers):
            continue
        producer = _epilogue_producer(graph, use_def, group, turn.inputs[0], [turn])
        perm, others = turn.attributes.get("perm", ()), [x for x in group.inputs if x != name]
        if not producer or sorted(perm) != list(range(len(perm) or 1)):
            continue
        if any(graph.rank(x) != len(perm) for x in (*others, result)):
            continue
        fused = _with_epilogue(graph, producer, group, name)
        back = MappingProxyType({"perm": tuple(map(perm.index, range(len(perm))))})
        turned = {x: graph.new_value(f"{x}/turned", x) for x in (*others, result)}
        inputs = *fused.inputs[: len(fused.inputs) - len(others)], *(turned[x] for x in others)
        return [
            *(
                Layer(f"{last.name}/{x}", "Transpose", (x,), (turned[x],), "", back, turn.opset)
                for x in others
            ),
            dataclasses.replace(fused, inputs=inputs, outputs=(turned[result],)),
            dataclasses.replace(turn, inputs=(turned[result],), outputs=(result,)),
        ]
    return []


def _with_epilogue(graph: Graph, producer: Layer, group: _Group, result: str) -> Layer:
    """`result` is the name under which the group reads what the producer makes."""
    operator = find_operator(producer)
    assert operator is not None
    extras = [name for name in group.inputs if name != result]
    # The parts of one node, such as a Gemm's product and bias, have no rounding between them.
    is_one_node = producer.sources == group.layers[0].sources
    formula = _formula(graph, group.layers, [result, *extras], "" if is_one_node else result)
    return dataclasses.replace(
        producer,
        inputs=(*producer.inputs, *[""] * (operator.arity - len(producer.inputs)), *extras),
        outputs=group.layers[-1].outputs,
        attributes=MappingProxyType({**producer.attributes, "epilogue": formula}),
        sources=sources_of([producer, *group.layers]),
    )


def _formula(
    graph: Graph, layers: Sequence[Layer], inputs: Sequence[str], unrounded: str = ""
) -> Formula:
    """The layers as one formula, in which a narrow float is rounded as if it had been stored.

    `unrounded` names an input that has not been: the result of the kernel that runs the formula.
    """
    known: dict[str, Argument] = {"": None, **{name: Input(i) for i, name in enumerate(inputs)}}
    instructions: list[Instruction] = []
    rank = 0

    def assign(name: str, instruction: Instruction) -> None:
        known[name] = Intermediate(len(instructions))
        instructions.append(instruction)

    def round_if_narrow(name: str) -> None:
        if (dtype := graph.dtype(name)) is not None and dtype in FLOATS - {FLOAT32}:
            (cast,) = cast_formula(dtype).instructions
            assign(name, dataclasses.replace(cast, arguments=(known[name],)))

    round_if_narrow(unrounded)
    for layer in layers:
        for name in layer.inputs:
            if name not in known:
                scalar = graph.constants[name].array()
                known[name] = Scalar(scalar.tobytes(), scalar.dtype)
                rank = max(rank, 0 if layer.op_type == "Clip" else scalar.ndim)
        arguments, result = tuple(known[name] for name in layer.inputs), layer.outputs[0]
        assign(result, Instruction(layer.op_type, arguments, tuple(layer.attributes.items())))
        if layer is not layers[-1] and layer.op_type not in _EXACT:
            round_if_narrow(result)
    return Formula(len(inputs), tuple(instructions), rank)
