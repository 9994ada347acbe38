"""The axes along which the results of elementwise layers, products and norms are independent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_runtime.ops.cutting.demand import Demand, cut_rule
from wgpu_runtime.ops.cutting.spatial import convolution
from wgpu_runtime.ops.elementwise.formula import Formula
from wgpu_runtime.ops.elementwise.operators import FUSIBLE
from wgpu_runtime.ops.index.movement import Integers, distinct_axes
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.quantization.quantized_weight import QuantizedWeight
from wgpu_runtime.ops.registry import FUSED
from wgpu_runtime.ops.view import View


@cut_rule(" ".join([*FUSIBLE, "Mean"]))
@cut_rule("Elementwise", FUSED)
@cut_rule("Gelu BiasGelu FastGelu QuickGelu", MICROSOFT)
def _elementwise(it: Demand, *_: Any, **__: Any) -> None:
    it.broadcast()


@cut_rule("CastLike BitCast")
def _cast(it: Demand, *_: Any, **__: Any) -> None:
    it.broadcast([0])


@cut_rule("QuantizeLinear DequantizeLinear")
def _scaled(it: Demand, x: View, scale: View, *_: Any, axis: int = 1, **more: Any) -> None:
    if not more.get("block_size"):
        it.broadcast([0], but=[axis] * (scale.size > 1))


# Products.


@cut_rule("MatMul")
def _matmul(it: Demand, a: View, b: View, *_: Any, **__: Any) -> None:
    if min(a.ndim, b.ndim) > 1:
        it.broadcast([0], but=[-1])
        it.broadcast([1], but=[-2])
        it.link_pairs(len(it.shape) - 1, b.ndim - 1)
        it.epilogue(2)


@cut_rule("Gemm")
def _gemm(it: Demand, a: View, *_: Any, transA: int = 0, transB: int = 0, **__: Any) -> None:
    if a.ndim > 1:
        it.broadcast([0], but=[-2, -1])
        it.link(-2, (0, -1 if transA else -2))
        it.link(-1, (1, 0 if transB else 1))
        it.epilogue(2)


@cut_rule("QuantizedProduct", FUSED)
def _quantized(
    it: Demand, x: View, words: View, *_: Any, kind: str, weight: QuantizedWeight, **more: Any
) -> None:
    if kind == "Conv":
        convolution(it, x, weight, **more)
        return
    if x.ndim < 2 or more.get("transA"):
        return
    it.broadcast([0], but=[-1])
    axis, last = 0 if more.get("transB") else 1, len(it.shape) - 1
    it.link(last, (1, 0))
    it.link_pairs(last, 0)
    if part := it.reads[1].get(0):
        shape = (*weight.shape[:axis], len(part), *weight.shape[axis + 1 :])
        it.attributes["weight"] = weight._replace(shape=shape)
    it.epilogue(2)


@cut_rule("MatMulInteger")
def _integer_product(
    it: Demand, a: View, b: View, a_zero: Any = None, *_: Any, **more: Any
) -> None:
    is_matrix = more.get("weight") is not None or b.ndim == 2
    if a.ndim > 1 and is_matrix and (a_zero is None or a_zero.size == 1):
        it.broadcast([0], but=[-1])
        it.epilogue(4)


# Attention.


@cut_rule("Attention", FUSED)
def _attention(it: Demand, q: View, keys: View, v: View, *_: Any, axis: int, **__: Any) -> None:
    """Along batches and heads, and along the queries, each of which reads all keys."""
    if min(q.ndim, keys.ndim, v.ndim) > 1 and axis in (-1, len(it.shape) - 1):
        it.broadcast(but=[-2, -1])
        it.link(-2, (0, -2), (3, -2))


@cut_rule("GroupedAttention", FUSED)
def _grouped(it: Demand, q: View, k: View, v: View, *_: Any, axis: int, **__: Any) -> None:
    if q.ndim == k.ndim == v.ndim == len(it.shape) == 4 and axis in (-1, 3):
        it.broadcast(but=[1, 2, 3])
        it.link(2, (0, 2), (3, -2))


@cut_rule("Attention")
def _standard_attention(it: Demand, *_: Any, **__: Any) -> None:
    """All of its inputs and results have the batch first, and only the mask may lack it."""
    it.link(0, *[(at, -4 if at == 3 else 0) for at in range(7)])


@cut_rule("Rotation", FUSED)
def _rotation(it: Demand, x: View, *inputs: Any, axis: int) -> None:
    if x.shape == it.shape:
        it.broadcast(range(3), but=[axis, *np.ravel(inputs[4]), *np.ravel(inputs[7])])


# Norms and reductions.


@cut_rule("Softmax LogSoftmax Hardmax")
def _softmax(it: Demand, x: View, *, axis: int | None = None) -> None:
    if it.layer.opset < 13:
        _rows(it, x, axis=1 if axis is None else axis)
    else:
        it.broadcast(but=[-1 if axis is None else axis])


@cut_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
@cut_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def _rows(it: Demand, x: View, *_: Any, axis: int = -1, **__: Any) -> None:
    if x.shape == it.shape:
        it.broadcast(but=range(axis % x.ndim, x.ndim))


@cut_rule("Normalization", FUSED)
def _normalization(it: Demand, x: View, *_: Any, axes: Sequence[int], **__: Any) -> None:
    if x.shape == it.shape:
        it.broadcast(but=axes)


@cut_rule("LpNormalization TopK")
def _along_one_axis(it: Demand, *_: Any, axis: int = -1, **__: Any) -> None:
    it.broadcast([0], but=[axis])


@cut_rule("CumSum CumProd")
def _scan(it: Demand, x: View, axis: Integers, **_: Any) -> None:
    it.broadcast([0], but=distinct_axes(axis, x.ndim))


@cut_rule("InstanceNormalization GroupNormalization")
def _by_picture(it: Demand, x: View, *_: Any, **__: Any) -> None:
    if x.shape == it.shape:
        it.link(0, (0, 0))
        if it.layer.op_type == "InstanceNormalization":
            it.link(1, (0, 1), (1, 0), (2, 0))
        it.epilogue(3)


@cut_rule("BatchNormalization")
def _batch_norm(it: Demand, *_: Any, spatial: int = 1, training_mode: int = 0, **__: Any) -> None:
    if spatial and not training_mode and len(it.layer.outputs) == 1:
        it.broadcast([0], but=[1])


@cut_rule("LRN")
def _across_channels(it: Demand, *_: Any, **__: Any) -> None:
    it.broadcast(but=[1])


@cut_rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(it: Demand, x: View, **_: Any) -> None:
    it.broadcast(but=range(2, x.ndim))


@cut_rule("ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean ReduceSumSquare ReduceL1 ReduceL2")
@cut_rule("ReduceLogSum ReduceLogSumExp")
def _reduce(it: Demand, x: View, axes: Integers | None = None, **_: Any) -> None:
    _across(it, [0], x.ndim, axes)


@cut_rule("Reduce", FUSED)
def _reduce_formula(it: Demand, axes: Any, *inputs: View, formula: Formula, **_: Any) -> None:
    _across(it, range(1, len(inputs) + 1), max(formula.rank, *(x.ndim for x in inputs)), axes)


def _across(it: Demand, inputs: Sequence[int], rank: int, axes: Integers | None) -> None:
    if axes is not None and np.size(axes):
        reduced = distinct_axes(axes, rank)
        for position, axis in enumerate(x for x in range(rank) if x not in reduced):
            own = axis if len(it.shape) == rank else position
            it.link(own, *[(at, axis - rank) for at in inputs])


@cut_rule("ArgMax ArgMin")
def _extreme(it: Demand, x: View, *, axis: int = 0, **_: Any) -> None:
    _reduce(it, x, [axis])
