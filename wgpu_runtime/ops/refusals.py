"""Why a layer cannot run on a device, for models and array functions alike."""

from collections.abc import Sequence

from wgpu_runtime.dtypes import FLOAT64, DType
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.reals import NO_FLOAT64
from wgpu_runtime.ops.registry import find_operator


def refusal(layer: Layer, types: Sequence[DType | None], has_float64: bool) -> str | None:
    """The reason, or None if it can run. `types` are its inputs', then any known outputs'."""
    operator = find_operator(layer)
    if operator is None:
        return "it has no shader"
    if operator.float64 and not has_float64 and any(x is not None and x == FLOAT64 for x in types):
        return NO_FLOAT64
    reason = operator.refusal(layer, types[: len(layer.inputs)])
    # Some operators compute with float64 only for certain attributes, and their checks say so.
    return None if has_float64 and reason == NO_FLOAT64 else reason
