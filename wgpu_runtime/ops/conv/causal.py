"""ONNX Runtime's CausalConvWithState: a depthwise convolution that carries its last inputs on."""

import math
from collections.abc import Mapping

from wgpu_runtime.dtypes import FLOATS, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer, Packing
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.convolution import TapsByChannel, conv, is_depthwise
from wgpu_runtime.ops.elementwise.expression import as_epilogue
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Input
from wgpu_runtime.ops.elementwise.kernel import copy, copy_into, fill, reshape
from wgpu_runtime.ops.linalg.matmul import source_shape
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.registry import only, operator
from wgpu_runtime.ops.view import View


def _pack_filters(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    shape = constants.get(1, ())
    is_plain = len(shape) == 3 and shape[2] and is_depthwise(shape, shape[0])
    return {1: TapsByChannel()} if is_plain else {}


@operator(
    "CausalConvWithState",
    domain=MICROSOFT,
    types=FLOATS,
    pack=_pack_filters,
    check=only(ndim=[1], state_window=[0], activation=["none", "silu", "swish"]),
)
def causal_conv_with_state(
    ctx: Context,
    x: View,
    w: View,
    bias: View | None = None,
    past: View | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
) -> list[View]:
    filters, time = source_shape(w), 1 if channels_last else 2
    is_ranked = x.ndim == 3 or (channels_last and x.ndim > 3)
    if not is_ranked or len(filters) != 3 or min(filters[2], dilation) < 1:
        raise InputError("its input and filters must have rank 3, with taps and a dilation from 1")
    carried, length = (filters[2] - 1) * dilation, x.shape[time]
    state_shape = *x.shape[:time], carried, *x.shape[time + 1 :]
    if past and past.shape != state_shape:
        raise InputError(f"its past state must have the shape {state_shape}")

    def by_channel(view: View) -> View:
        shape = *view.shape[:2], math.prod(view.shape[2:])
        return reshape(ctx, view, shape).transposed() if channels_last else view

    def as_given(view: View, shape: Shape) -> View:
        return reshape(ctx, view.transposed() if channels_last else view, shape)

    new = by_channel(x)
    if filters[:2] != (new.shape[1], 1):
        raise InputError(f"its filters must have the shape [{new.shape[1]}, 1, taps]")
    # Channels-last, which is how the convolution wants to read it.
    whole = ctx.empty((*new.shape[:2], carried + length), x.dtype, (0, 2, 1))
    if past:
        copy_into(ctx, by_channel(past), whole.sliced(2, 0, carried))
    else:
        fill(ctx, whole, 0)
    copy_into(ctx, new, whole.sliced(2, carried, length))
    epilogue = IDENTITY if activation == "none" else as_epilogue(("Swish", Input(0))).formula
    if x.size:
        y = conv(ctx, whole, w, bias, group=new.shape[1], dilations=[dilation], epilogue=epilogue)
    else:
        y = ctx.empty(new.shape, x.dtype)
    # A copy, so that the state does not keep a whole prompt's inputs alive.
    return [
        as_given(y, x.shape),
        copy(ctx, as_given(whole.sliced(2, length, carried), state_shape)),
    ]
