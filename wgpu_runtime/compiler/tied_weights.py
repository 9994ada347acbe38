"""Keeps one copy of an embedding table that is also the weight of an output layer."""

import dataclasses
from types import MappingProxyType

from wgpu_runtime.compiler.graph import Graph, UseDef
from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.graph import Constant, Layer, has_rows_of


def tie_weights(graph: Graph) -> None:
    """The product takes the table as its transposed weight, and the lookup reads those panels."""
    use_def = UseDef(graph)
    products = [x for x in graph.layers if use_def.is_gpu(x, "MatMul", "Gemm")]
    replacements: dict[Layer, list[Layer]] = {}
    for lookup in graph.layers:
        if not use_def.is_gpu(lookup, "Gather") or lookup.attributes.get("axis", 0) not in (0, -2):
            continue
        table = graph.constants.get(name := lookup.inputs[0])
        if not table or len(table.shape) != 2 or table.dtype not in FLOATS:
            continue
        for product in products if graph.is_weight(name) else ():
            weight = graph.constants.get(product.inputs[1])
            if weight and _has_columns(weight, bool(product.attributes.get("transB")), table):
                inputs = product.inputs[0], name, *product.inputs[2:]
                attributes = MappingProxyType({**product.attributes, "transB": 1})
                replacements[product] = [
                    dataclasses.replace(
                        product, op_type="Gemm", inputs=inputs, attributes=attributes
                    )
                ]
                in_panels = MappingProxyType({"in_panels": True})
                replacements[lookup] = [dataclasses.replace(lookup, attributes=in_panels)]
    graph.replace(replacements)


def _has_columns(weight: Constant, transposed: bool, table: Constant) -> bool:
    """Whether the product's columns are the table's rows. Some exporters store them twice."""
    if (weight.dtype, weight.shape[:: 1 if transposed else -1]) != (table.dtype, table.shape):
        return False
    return (transposed and weight is table) or has_rows_of(weight, 0 if transposed else 1, table)
