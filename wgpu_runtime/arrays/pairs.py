"""Complex tensors in real operators, since ONNX computes with no complex numbers.

A complex tensor has the bytes of a real one with a last axis of 2, its *pairs*. Kernels read the
real and the imaginary parts through strides. In a graph, the value is the pairs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_runtime.arrays.primitives import (
    NOT_FOR_COMPLEX,
    Operand,
    apply,
    apply_many,
    current_builder,
    device_of,
    has_shape,
    place,
    replayer_for,
    value_of,
)
from wgpu_runtime.dtypes import COMPLEX_OF, INT64, REAL_OF, as_pairs
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Device, Pairs, Part, Tensor, retyped
from wgpu_runtime.ops import Call, Context, View, copy_into

#: These only move or add elements, so each part goes through on its own.
_LINEAR = {
    "Compress", "Concat", "CumSum", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "Pad", "ReduceMean", "ReduceSum", "Reshape", "ScatterElements", "ScatterND",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze",
}  # fmt: skip
#: These are linear in each input.
_PRODUCTS = {"Einsum", "MatMul"}
_LAST_AXIS = np.array([-1], INT64)


def pairs_of(z: Operand) -> Operand:
    """For reading only."""
    if builder := current_builder():
        z = builder.traced(z)
        shape = (*z.shape, 2) if has_shape(z) else None
        return builder.value(builder.name_of(z), REAL_OF[z.dtype], shape)
    return Pairs(z) if isinstance(z, Tensor) and z.device else as_pairs(np.asarray(z))


def from_pairs(pairs: Tensor) -> Tensor:
    """`pairs` must be an operator's result, and is used up."""
    dtype = COMPLEX_OF[pairs.dtype]
    if builder := current_builder():
        shape = pairs.shape[:-1] if has_shape(pairs) else None
        return builder.value(builder.name_of(pairs), dtype, shape)
    return retyped(pairs, dtype, pairs.shape[:-1])


def part_of(z: Operand, index: int) -> Operand:
    """The real parts for 0 and the imaginary ones for 1, as an input of `apply` or `compute`."""
    if not isinstance(z, Tensor):
        return np.array(z.imag if index else z.real)
    builder = current_builder()
    if builder is None:
        return Part(z, index) if z.device else part_of(z.numpy(), index)
    pairs = pairs_of(z)
    if names := builder.parts.get(builder.name_of(pairs)):
        return builder.value(names[index], pairs.dtype, z.shape)
    ends = (np.array([at], INT64) for at in (index, index + 1))
    return apply("Squeeze", apply("Slice", pairs, *ends, _LAST_AXIS), _LAST_AXIS)


def interleaved(real: Tensor, imaginary: Tensor) -> Tensor:
    """The pairs of two parts, which broadcast."""
    builder, parts = current_builder(), (real, imaginary)
    if builder is None:
        replayer = replayer_for("a complex function", parts)
        values = (value_of(replayer, part) for part in parts)
        return replayer.tensor(replayer.call(_INTERLEAVE, *values)[0])
    columns = (apply("Unsqueeze", part, _LAST_AXIS) for part in parts)
    pairs = apply("Where", np.array([True, False]), *columns)
    if has_shape(pairs) and real.shape == imaginary.shape:
        builder.parts[builder.name_of(pairs)] = builder.name_of(real), builder.name_of(imaginary)
    return pairs


def _interleave(ctx: Context, *parts: View) -> View:
    pairs = ctx.empty((*np.broadcast_shapes(*(x.shape for x in parts)), 2), parts[0].dtype)
    for index, part in enumerate(parts):
        copy_into(ctx, part, pairs.picked(pairs.ndim - 1, index))
    return pairs


_INTERLEAVE = Call(_interleave)


def place_complex(z: Operand, device: Device | None) -> Tensor:
    return from_pairs(place(pairs_of(z), device))


def apply_to_parts(
    op_type: str, inputs: Sequence[Operand | None], device: Device | None, /, **options: Any
) -> list[Tensor]:
    """`apply_many` for inputs of which some are complex."""
    device = device if current_builder() else device_of(inputs) or device
    #: What each input gives to the real result, and to the imaginary one.
    parts = [
        [x] if x is None or x.dtype.kind != "c" else [part_of(x, 0), part_of(x, 1)] for x in inputs
    ]

    def on(picks: Sequence[int]) -> list[Tensor]:
        chosen = [each[pick % len(each)] for each, pick in zip(parts, picks, strict=True)]
        return apply_many(op_type, chosen, device=device, **options)

    adds_or_moves = options.get("reduction", "none") in ("none", "add")
    has_real_data = any(len(x) == 1 and x[0] is not None and x[0].dtype.kind == "f" for x in parts)
    if op_type in _LINEAR and adds_or_moves and not has_real_data:
        halves = on([0] * len(parts)), on([1] * len(parts))
        return [from_pairs(interleaved(*each)) for each in zip(*halves, strict=True)]
    if op_type not in _PRODUCTS:
        raise InputError(NOT_FOR_COMPLEX)
    # Each imaginary factor of a term turns it by a quarter of a circle.
    sums: dict[int, Tensor] = {}
    for picks in sorted(itertools.product(*(range(len(each)) for each in parts)), key=sum):
        (term,), (is_negative, side) = on(picks), divmod(sum(picks) % 4, 2)
        sums[side] = (
            apply("Sub" if is_negative else "Add", sums[side], term) if side in sums else term
        )
    return [from_pairs(interleaved(sums[0], sums[1]))]
