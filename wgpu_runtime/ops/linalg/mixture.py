"""MoE and QMoE: ONNX Runtime's mixtures of experts. Only the chosen experts' weights are read."""

import math
from collections.abc import Sequence
from typing import Any

from wgpu_runtime.dtypes import FLOAT32, FLOATS, UINT8, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import Expression, cast, compute
from wgpu_runtime.ops.elementwise.kernel import reshape
from wgpu_runtime.ops.index.gather import gather_elements
from wgpu_runtime.ops.linalg.experts import Experts, apply_experts
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.norm.rows import softmax
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce
from wgpu_runtime.ops.reduce.sort import top_k
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View

_TANH_GELU = "Gelu", {"approximate": "tanh"}
#: For those that are gated, what the gate goes through.
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "gelu": _TANH_GELU,
    "silu": ("Swish", {}),
    "identity": ("Sum", {}),
    "swiglu": ("Swish", {}),
    "geglu": _TANH_GELU,
}
_BITS = (2, 4, 8)
#: The attributes with their allowed values, or None for any.
_ATTRIBUTES: dict[str, Sequence[Any] | None] = {
    **dict.fromkeys(("k", "activation_alpha", "activation_beta", "swiglu_limit")),
    **dict.fromkeys(("block_size", "accuracy_level")),
    **{f"{layer}expert_weight_bits": _BITS for layer in ("", "fc1_", "fc2_", "fc3_")},
    "activation_type": tuple(_ACTIVATIONS),
    "normalize_routing_weights": (0, 1),
    "quant_type": ("int",),
    "swiglu_fusion": (0, 1, 2),
    "swiglu_limit_after_activation": (0,),
    "use_sparse_mixer": (0,),
    "weights_prepacked": (-1, 0),
}


def _unknown_option(layer: Layer, types: Sequence[DType | None]) -> str | None:
    for name, value in layer.attributes.items():
        allowed = _ATTRIBUTES.get(name, ())
        if not (isinstance(value, int | float) if allowed is None else value in allowed):
            return f"no shader takes {name}={value!r}"
    return None


@operator("MoE", domain=MICROSOFT, types=FLOATS, check=_unknown_option)
def moe(
    ctx: Context,
    x: View,
    logits: View,
    fc1: View,
    fc1_bias: View | None,
    fc2: View,
    fc2_bias: View | None = None,
    fc3: View | None = None,
    fc3_bias: View | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **options: Any,
) -> View:
    layers = [Experts(fc1, fc1_bias), Experts(fc2, fc2_bias)]
    layers += [Experts(fc3, fc3_bias)] if fc3 else []
    route = _route(ctx, logits, None, k, bool(normalize_routing_weights))
    return _mix(ctx, x, layers, logits.shape[1], *route, **options)


@operator("QMoE", domain=MICROSOFT, types=FLOATS | {UINT8}, check=_unknown_option)
def quantized_moe(
    ctx: Context,
    x: View,
    logits: View,
    fc1: View,
    fc1_scales: View | None,
    fc1_bias: View | None,
    fc2: View,
    fc2_scales: View | None = None,
    fc2_bias: View | None = None,
    fc3: View | None = None,
    fc3_scales: View | None = None,
    fc3_bias: View | None = None,
    fc1_zeros: View | None = None,
    fc2_zeros: View | None = None,
    fc3_zeros: View | None = None,
    shares: View | None = None,
    *float_format_scales: View | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    **options: Any,
) -> View:
    bits = [int(options.get(f"fc{n}_expert_weight_bits", expert_weight_bits)) for n in (1, 2, 3)]
    layers = [
        Experts(fc1, fc1_bias, bits[0], fc1_scales, fc1_zeros, block_size),
        Experts(fc2, fc2_bias, bits[1], fc2_scales, fc2_zeros, block_size),
        *([Experts(fc3, fc3_bias, bits[2], fc3_scales, fc3_zeros, block_size)] if fc3 else []),
    ]
    # On the CPU, ONNX Runtime always normalises the shares that it derives from the logits.
    route = _route(ctx, logits, shares, k, bool(normalize_routing_weights) or not shares)
    return _mix(ctx, x, layers, logits.shape[1], *route, **options)


def _route(
    ctx: Context, logits: View, shares: View | None, k: int, normalizes: bool
) -> tuple[View, Expression]:
    """Each token's `k` experts, [tokens, k], and their shares of its result, [tokens, k, 1]."""
    if logits.ndim != 2 or not 0 < k <= logits.shape[1] or (shares or logits).shape != logits.shape:
        raise InputError(f"its router must give each token a row for {k} or more experts")
    best, choices = top_k(ctx, logits, k)
    if normalizes and not shares:
        return choices, softmax(ctx, compute(ctx, cast(best, FLOAT32)), axis=1).unsqueezed(2)
    # Sum makes a copy: softmax works in place, and the input may lie in the same memory.
    shares = shares or softmax(ctx, compute(ctx, ("Sum", cast(logits, FLOAT32))), axis=1)
    chosen = compute(ctx, cast(gather_elements(ctx, shares, choices, axis=1), FLOAT32))
    chosen = chosen.unsqueezed(2)
    if not normalizes:
        return choices, chosen
    total = reduce(ctx, Reduction("Add"), chosen, [1])
    return choices, ("Where", ("Equal", total, 0.0), 0.0, ("Div", chosen, total))


def _mix(
    ctx: Context,
    x: View,
    layers: Sequence[Experts],
    count: int,
    choices: View,
    shares: Expression,
    **options: Any,
) -> View:
    tokens, k = choices.shape
    if x.ndim not in (2, 3) or math.prod(x.shape[:-1]) != tokens:
        raise InputError(f"its input must have rank 2 or 3, with the router's {tokens} tokens")
    _check_layers(layers, count, x.shape[-1])
    rows = reshape(ctx, x, (tokens, x.shape[-1]))
    parts = [apply_experts(ctx, rows, each, choices, FLOAT32) for each in layers[::2]]
    hidden = compute(ctx, _activated(*parts, **options))
    hidden = reshape(ctx, hidden, (tokens * k, hidden.shape[2]))
    y = apply_experts(ctx, hidden, layers[1], reshape(ctx, choices, (tokens * k, 1)), FLOAT32)
    y = compute(ctx, ("Mul", reshape(ctx, y, (tokens, k, x.shape[-1])), shares))
    return reshape(ctx, reduce(ctx, Reduction("Add"), y, [1], dtype=x.dtype), x.shape)


def _check_layers(layers: Sequence[Experts], count: int, size: int) -> None:
    first, second = (each.weights.shape for each in layers[:2])
    is_stack = all(each.weights.ndim == 3 and each.weights.shape[0] == count for each in layers)
    if not is_stack or second[1] != size or first[2] * 8 != size * (layers[0].bits or 8):
        raise InputError(
            f"its weights of shapes {first} and {second} are not [experts, outputs, inputs] for "
            f"{count} experts of {size} values. If they are packed for CUDA, export for the CPU"
        )


def _activated(
    gate: View,
    linear: View | None = None,
    *,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    **quantization: Any,
) -> Expression:
    """What goes into the second layer, from the results of the first and of any third."""
    name, attributes = _ACTIVATIONS[activation_type]
    if activation_type.endswith("glu") and not linear:
        half, odd = divmod(gate.shape[2], 2)
        if odd or not swiglu_fusion:
            raise InputError(f"{activation_type} needs fc3, or swiglu_fusion and pairs of outputs")
        second, step = (1, 2) if swiglu_fusion == 1 else (half, 1)
        gate, linear = (gate.sliced(2, start, half, step) for start in (0, second))
    if linear and linear.shape != gate.shape:
        raise InputError("its fc1 and fc3 must have as many outputs")
    if activation_type == "swiglu":
        limit = float(swiglu_limit)
        swish = name, ("Clip", gate, {"max": limit}), {"alpha": float(activation_alpha)}
        clipped = "Clip", linear, {"min": -limit, "max": limit}
        return "Mul", swish, ("Add", clipped, float(activation_beta))
    return ("Mul", (name, gate, attributes), linear) if linear else (name, gate, attributes)
