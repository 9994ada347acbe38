"""Layers that read only some rows of their weights: those that their second input names."""

from typing import Any

import numpy as np

from wgpu_runtime.dtypes import INT32, Shape
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.cutting.demand import Demand, cut_rule
from wgpu_runtime.ops.elementwise.kernel import reshape
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.registry import FUSED, OPERATORS
from wgpu_runtime.ops.view import View

#: Each operator with the attribute that names the axis of the rows.
_LOOKUPS = {
    ("", "Gather"): "axis",
    (FUSED, "QuantizedGather"): "axis",
    (MICROSOFT, "GatherBlockQuantized"): "gather_axis",
}


def is_lookup(layer: Layer) -> bool:
    """Whether it picks the same rows of all its other inputs."""
    axis = _LOOKUPS.get((layer.domain, layer.op_type))
    return axis is not None and not layer.attributes.get(axis)


@cut_rule("QuantizedGather", FUSED)
@cut_rule("GatherBlockQuantized", MICROSOFT)
def _by_index(it: Demand, table: View, indices: View, *_: Any, **__: Any) -> None:
    for axis in range(indices.ndim) if is_lookup(it.layer) else ():
        it.link(axis, (1, axis))


def on_picked_rows(
    ctx: Context, rows: View, _: View, *more: View, kind: tuple[str, str], shape: Shape, **own: Any
) -> Any:
    """A lookup whose tables have just the rows that its indices, of this shape, name in turn."""
    if kind[1] == "Gather":
        return reshape(ctx, rows, (*shape, *rows.shape[1:]))
    in_turn = np.arange(np.prod(shape), dtype=INT32).reshape(shape)
    return OPERATORS[kind](ctx, rows, ctx.upload(in_turn), *more, **own)
