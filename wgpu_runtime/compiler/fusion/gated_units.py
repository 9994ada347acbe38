"""Makes a gated unit: one product with interleaved columns, whose epilogue takes them in pairs.

SwiGLU writes it as a formula over two products, and GLU and WaveNet over the halves of one.
"""

import dataclasses
import functools
from types import MappingProxyType

import numpy as np

from wgpu_runtime.compiler.fusion.products import MAX_MERGED_BYTES, is_1d_convolution
from wgpu_runtime.compiler.graph import Graph, UseDef, sources_of
from wgpu_runtime.dtypes import FLOAT32
from wgpu_runtime.graph import Constant, Layer, interleaved, operator_name, sliced
from wgpu_runtime.ops import ADD_BIAS, FUSED, IDENTITY, MAX_EPILOGUE_OPERANDS, Formula


def fuse_gated_units(graph: Graph) -> None:
    use_def, replacements = UseDef(graph), {}
    for layer in graph.layers:
        is_formula = operator_name(layer) == f"{FUSED}.Elementwise"
        if is_formula or "epilogue" in layer.attributes:
            # Its results are stored one by one, which for narrower types would take atomics.
            is_wide = {graph.dtype(x) for x in (layer.inputs[0], *layer.outputs)} == {FLOAT32}
            if unit := is_wide and (_of_halves if is_formula else _of_two)(graph, use_def, layer):
                replacements[layer] = [unit]
    graph.replace(replacements)


def _of_two(graph: Graph, use_def: UseDef, even: Layer) -> Layer | None:
    """For a product whose epilogue takes another, which differs only in its weight's values."""
    attributes = dict(even.attributes)
    formula, packed = attributes.pop("epilogue"), attributes.get("weight")
    is_floats = use_def.is_gpu(even, "MatMul") and graph.precision == "float32"
    if not (is_floats or (packed and attributes.get("kind") == "MatMul")) or formula.rank > 1:
        return None
    *own, other = even.inputs
    odd = formula.arity == 2 and use_def.is_private(other) and use_def.producers.get(other)
    if not odd or any([*own[2:], *odd.inputs[2:]]) or graph.dtype(other) != FLOAT32:
        return None
    is_alike = operator_name(odd) == operator_name(even) and odd.attributes == attributes
    if not is_alike or odd.inputs[0] != own[0]:
        return None
    # A weight that another layer reads too would be on the device twice.
    a, b = (
        len(use_def.readers[x]) == 1 and graph.constants.get(x) for x in (own[1], odd.inputs[1])
    )
    if not (a and b) or (a.shape, a.dtype) != (b.shape, b.dtype) or len(a.shape) != 2:
        return None
    if not 0 < 2 * a.nbytes <= MAX_MERGED_BYTES:
        return None
    if packed:
        attributes["weight"] = packed._replace(shape=(packed.shape[0], 2 * packed.shape[1]))
    weights = graph.add_constant(f"{even.name}/weights", interleaved(a, b, 0 if packed else 1))
    return dataclasses.replace(
        even,
        inputs=(own[0], weights),
        attributes=MappingProxyType({**attributes, "epilogue": formula}),
        sources=sources_of([odd, even]),
    )


def _of_halves(graph: Graph, use_def: UseDef, gate: Layer) -> Layer | None:
    cuts = [cut for x in gate.inputs if (cut := use_def.match_producer(x, "Slice", "Split"))]
    if len(gate.inputs) != 2 or len(cuts) != 2 or cuts[0].inputs[0] != cuts[1].inputs[0]:
        return None
    product = use_def.match_producer(cuts[0].inputs[0], "Conv", "MatMul", readers=len(set(cuts)))
    if not product or not (weight := graph.constants.get(product.inputs[1])):
        return None
    is_conv = is_1d_convolution(graph, product)
    is_matrix = product.op_type == "MatMul" and len(weight.shape) == 2
    types = {graph.dtype(x) for x in product.inputs if x}
    if not (is_conv or is_matrix) or types != {FLOAT32} or graph.precision != "float32":
        return None
    before, operands = _epilogue(graph, product)
    axis, formula = int(is_matrix), gate.attributes["formula"]
    width = weight.shape[axis]
    column = (width, 1) if is_conv else (width,)
    by_column = [x for x in operands if x and x.shape == column]
    pairs = zip(cuts, gate.inputs, strict=True)
    spans = [_half(graph, cut, name, width, -len(column)) for cut, name in pairs]
    if (
        {*spans} != {range(width // 2), range(width // 2, width)}
        or width % 2
        or not weight.size
        or len(use_def.readers[product.inputs[1]]) > 1  # It would be on the device twice.
        or by_column != operands
        or 2 * len(operands) > MAX_EPILOGUE_OPERANDS
        or max(formula.rank, before.rank) > 1
    ):
        return None
    woven = interleaved(sliced(weight, axis, spans[0]), sliced(weight, axis, spans[1]), axis)
    constants = woven, *(sliced(x, 0, span) for span in spans for x in by_column)
    first, *extras = (graph.add_constant(f"{product.name}/half", x) for x in constants)
    return dataclasses.replace(
        product,
        inputs=(product.inputs[0], first, *[""] * is_conv, *extras),
        outputs=gate.outputs,
        attributes=MappingProxyType({**product.attributes, "epilogue": before.twice_then(formula)}),
        sources=sources_of([product, *cuts, gate]),
    )


def _epilogue(graph: Graph, product: Layer) -> tuple[Formula, list[Constant | None]]:
    """With a convolution's bias. An operand is None if it is no constant."""
    formula = product.attributes.get("epilogue", IDENTITY)
    operands = [graph.constants.get(name) for name in product.inputs[2:] if name]
    if product.op_type != "Conv" or not any(product.inputs[2:3]):
        return formula, operands
    if bias := operands[0]:
        upright = functools.partial(np.expand_dims, axis=-1)
        operands[0] = Constant.derive("upright", (*bias.shape, 1), FLOAT32, upright, [bias])
    return ADD_BIAS.then(formula), operands


def _half(graph: Graph, cut: Layer, name: str, width: int, axis: int) -> range:
    """The columns of the result `name`: empty, unless it surely cuts only this negative axis."""
    source, *bounds = cut.inputs
    if not all(x in graph.constants for x in bounds if x):
        return range(0)
    given = [graph.constants[x].array().ravel().tolist() if x else [] for x in bounds]
    axes = [[axis], [axis + (graph.rank(source) or 0)]]
    if cut.op_type == "Slice":
        starts, ends, chosen, steps = (*given, [], [], [], [])[:4]
        is_plain = chosen in axes and len(starts) == len(ends) == 1 and steps in ([], [1])
        return range(width)[starts[0] : ends[0]] if is_plain else range(0)
    sizes = [*cut.attributes.get("split", ()), *(size for each in given for size in each)]
    is_even = sizes in ([], [width // 2] * 2) and cut.attributes.get("num_outputs", 2) == 2
    if len(cut.outputs) != 2 or not is_even or [cut.attributes.get("axis", 0)] not in axes:
        return range(0)
    return range(width // 2) if name == cut.outputs[0] else range(width // 2, width)
