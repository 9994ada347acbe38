"""Replacements for operators that `onnx.reference` gets wrong, inside its own evaluator."""

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op, op_scatter_elements

from wgpu_runtime.dtypes import SMALL_FLOATS, Array
from wgpu_runtime.errors import InputError, UnsupportedError


class _AlongAxis(OpRun):
    """Before opset 13 the default axis is 1, and all axes from it on count as one."""

    op_domain = ""

    def _run(self, x: Array, axis: int | None = None) -> tuple[Array]:
        is_old = self.run_params["opsets"][""] < 13
        given = [attribute.i for attribute in self.onnx_node.attribute if attribute.name == "axis"]
        axis = given[0] if given else 1 if is_old else -1
        if not x.size:
            return (x,)
        wide = x.astype(np.result_type(x.dtype, np.float32))
        if is_old:
            wide, axis = wide.reshape(math.prod(x.shape[:axis]), -1), 1
        return (self._along(wide, axis).reshape(x.shape).astype(x.dtype),)

    def _along(self, x: Array, axis: int) -> Array:
        raise NotImplementedError


class Softmax(_AlongAxis):
    def _along(self, x: Array, axis: int) -> Array:
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)


class LogSoftmax(_AlongAxis):
    def _along(self, x: Array, axis: int) -> Array:
        shifted = x - x.max(axis, keepdims=True)
        # The largest term is 1. log1p of the others keeps the digits of a probability near 1.
        others = np.exp(shifted)
        np.put_along_axis(others, x.argmax(axis, keepdims=True), 0, axis)
        return shifted - np.log1p(others.sum(axis, keepdims=True))


class Hardmax(_AlongAxis):
    def _along(self, x: Array, axis: int) -> Array:
        result = np.zeros_like(x)
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
        return result


class BatchNormalization(OpRun):
    """Before opset 14 the reference takes the default momentum for a request to train."""

    op_domain = ""

    def _run(
        self, x: Array, scale: Array, bias: Array, mean: Array, variance: Array, **attributes: Any
    ) -> tuple[Array, ...]:
        outputs: list[Array] = []
        if attributes.get("training_mode") or len(self.onnx_node.output) > 1:
            axes, momentum = (0, *range(2, x.ndim)), attributes["momentum"]
            current = x.mean(axes), x.var(axes)
            pairs = zip((mean, variance), current, strict=True)
            outputs = [old * momentum + new * (1 - momentum) for old, new in pairs] + [*current]
            mean, variance = current
        shape = (*scale.shape, *[1] * (x.ndim - 1 - scale.ndim))
        factor = (scale / np.sqrt(variance + attributes["epsilon"])).reshape(shape)
        y = (x - mean.reshape(shape)) * factor + bias.reshape(shape)
        return (y.astype(x.dtype), *outputs)[: len(self.onnx_node.output)]


class Attention(load_op("", "Attention")):  # type: ignore[misc]
    """Opset 23 broadcasts a mask of length 1 over the keys. The reference pads it, as in 24."""

    op_domain = ""

    def _run(self, q: Array, k: Array, v: Array, *rest: Any, **attributes: Any) -> Any:
        mask, past = (*rest, None, None)[:2]
        if self.run_params["opsets"][""] < 24 and mask is not None and mask.shape[-1:] == (1,):
            keys = k.shape[-2] + (0 if past is None else past.shape[2])
            rest = np.repeat(mask, keys, -1), *rest[1:]
        return super()._run(q, k, v, *rest, **attributes)


class Scatter(OpRun):
    """The reference lacks this older name of ScatterElements."""

    op_domain = ""

    def _run(self, x: Array, indices: Array, updates: Array, axis: int = 0) -> tuple[Array]:
        return (op_scatter_elements.scatter_elements(x, indices, updates, axis=axis),)


class RoiAlign(load_op("", "RoiAlign")):  # type: ignore[misc]
    """The reference shifts by half a pixel before opset 16 too, where the operator does not."""

    op_domain = ""

    def _run(self, *inputs: Array, **attributes: Any) -> Any:
        if self.run_params["opsets"][""] < 16:
            attributes["coordinate_transformation_mode"] = "output_half_pixel"
        return super()._run(*inputs, **attributes)


class MatMulInteger(OpRun):
    """The reference takes a zero point for each row of `a` as one for each column."""

    op_domain = ""

    def _run(self, a: Array, b: Array, a_zero: Any = None, b_zero: Any = None) -> tuple[Array]:
        a_zero, b_zero = (np.asarray(0 if x is None else x, np.int32) for x in (a_zero, b_zero))
        a_zero = a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero
        return ((a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero),)


class QLinearMatMul(load_op("", "QLinearMatMul")):  # type: ignore[misc]
    """Refuses float8 operands, which the reference would truncate to integers."""

    op_domain = ""

    def _run(self, *operands: Array) -> Any:
        if not any(x.dtype in SMALL_FLOATS for x in operands):
            return super()._run(*operands)
        raise UnsupportedError('only the GPU multiplies float8 codes; use backend="gpu"')


class ReverseSequence(load_op("", "ReverseSequence")):  # type: ignore[misc]
    """Validates the sequence lengths, which the reference does not."""

    op_domain = ""

    def _run(self, x: Array, lengths: Array, batch_axis: int, time_axis: int) -> Any:
        if lengths.shape != (x.shape[batch_axis],):
            raise InputError("it needs one length for each sequence")
        if ((lengths < 0) | (lengths > x.shape[time_axis])).any():
            raise InputError("a length is out of range for the time axis")
        return super()._run(x, lengths, batch_axis=batch_axis, time_axis=time_axis)


class PRelu(load_op("", "PRelu")):  # type: ignore[misc]
    """The reference multiplies 0 by the slope too, which an infinite one turns into NaN."""

    op_domain = ""

    def _run(self, x: Array, slope: Array) -> tuple[Array]:
        return (np.where(x == 0, x, super()._run(x, slope)[0]),)


CORRECTIONS: list[type[OpRun]] = [
    Attention,
    BatchNormalization,
    Hardmax,
    LogSoftmax,
    MatMulInteger,
    PRelu,
    QLinearMatMul,
    ReverseSequence,
    RoiAlign,
    Scatter,
    Softmax,
]
