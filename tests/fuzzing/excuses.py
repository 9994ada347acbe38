"""The named rules by which one node's result may differ from an oracle's."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from fuzzing.agreement import difference, mismatches
from fuzzing.mutations import is_real
from wgpu_runtime.graph.nodes import nested_nodes


class Dispute(NamedTuple):
    node: onnx.NodeProto
    opset: int
    operands: list
    ours: list
    theirs: list
    #: ONNX Runtime has no kernel for it, so `theirs` is from onnx.reference.
    by_reference: bool
    #: The operators that made its operands.
    sources: set

    def attribute(self, name, default=None):
        found = (onnx.helper.get_attribute_value(x) for x in self.node.attribute if x.name == name)
        return next(found, default)

    def operand(self, index):
        return self.operands[index] if index < len(self.operands) else None

    def reals(self):
        arrays = [x for x in self.operands if isinstance(x, np.ndarray)]
        return [x.astype(np.float64) for x in arrays if is_real(x)]

    def factors(self):
        """The real attributes that enter its arithmetic."""
        kept = ("min", "max", "value", "extrapolation_value")
        return [n for x in self.node.attribute if x.name not in kept for n in (x.f, *x.floats)]

    @property
    def has_non_finite(self):
        return not all(np.isfinite(x).all() for x in self.reals())

    @property
    def has_same_shapes(self):
        return _shapes(self.ours) == _shapes(self.theirs)


_RULES = []
_RANDOM = """
Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
"""


def rule(op_types=""):
    """The function's docstring is the rule's name."""
    return lambda function: _RULES.append((op_types.split(), function)) or function


def excuse_for(dispute):
    for op_types, applies in _RULES:
        if (not op_types or dispute.node.op_type in op_types) and applies(dispute):
            return applies.__doc__
    return None


def excuse_for_fusion(case, values, floats, ours, theirs, tolerance):
    """Where each node is right alone. `floats` are the real ones of the graph's `values`."""
    nodes = onnx.ModelProto.FromString(case.model).graph.node
    is_random = any(
        _draws(node.op_type, [values.get(name, True) for name in node.input[2:] if name])
        for outer in nodes
        for node in (outer, *nested_nodes(outer))
    )
    if is_random and _shapes(ours) == _shapes(theirs):
        return "Random numbers differ between runs."
    sizes = np.abs(np.concatenate([[0], *(x.astype(np.float64).ravel() for x in floats)]))
    if case.options["precision"] == "float16" and (sizes > 65504).any():
        return 'With precision="float16", a value beyond 65,504 is infinite.'
    if np.isinf(sizes).any() and not difference(*map(_nan_for_inf, (ours, theirs)), tolerance):
        return "Regrouping a sum with an infinite term turns infinity into NaN, or back."
    return None


def _draws(op_type, flags):
    """Dropout draws only if its third input, which is among `flags`, says that it is training."""
    return op_type in _RANDOM.split() and (op_type != "Dropout" or any(map(np.any, flags)))


def _shapes(results):
    return [getattr(x, "shape", None) for x in results]


def _nan_for_inf(results):
    return [
        np.where(np.isinf(x), np.array(np.nan, x.dtype), x)
        if isinstance(x, np.ndarray) and is_real(x)
        else x
        for x in results
    ]


@rule(_RANDOM)
def _(it):
    """Random numbers differ between runtimes."""
    return it.has_same_shapes and _draws(it.node.op_type, it.operands[2:])


_QUANTIZERS = """
DynamicQuantizeLinear DynamicQuantizeMatMul QGemm QLinearAdd QLinearConcat QLinearConv
QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid QuantizeLinear
"""


@rule(_QUANTIZERS)
def _(it):
    """ONNX gives NaN and infinity no code, nor a scale of 0 a meaning."""
    scales = [x for x in it.reals() if x.size == 1]
    return it.has_same_shapes and (it.has_non_finite or any(x == 0 for x in scales))


@rule(_QUANTIZERS)
def _(it):
    """ONNX Runtime goes through int32 before it saturates, which a scale of 1e30 overflows."""
    sizes = np.abs(np.concatenate([x.ravel() for x in it.reals()]))
    return it.has_same_shapes and ((sizes > 1e20) | ((sizes > 0) & (sizes < 1e-20))).any()


@rule("RNN GRU LSTM")
def _(it):
    """ONNX Runtime clips its gates, which drops a NaN that onnx.reference keeps."""
    return it.has_same_shapes and it.has_non_finite


@rule("Attention MultiHeadAttention")
def _(it):
    """ONNX Runtime masks by adding -10,000, which a score of 1e30 or a NaN outweighs."""
    is_extreme = any(not (np.abs(x) < 1e20).all() for x in it.reals())
    return it.node.domain == "com.microsoft" and it.has_same_shapes and is_extreme


@rule(_QUANTIZERS.replace(" QuantizeLinear", ""))
def _(it):
    """A value on the border of two codes rounds either way, by the order of the arithmetic."""
    if not it.has_same_shapes or it.ours[0].dtype.kind not in "iu":
        return False
    gaps = np.abs(it.ours[0].astype(np.int64) - it.theirs[0])
    return gaps.max(initial=0) == 1 and gaps.sum() <= max(gaps.size / 4, 2)


@rule("GlobalLpPool LpPool LpNormalization ReduceL2")
def _(it):
    """The powers in ONNX's formula leave float32's range, and onnx.reference rescales them."""
    with np.errstate(all="ignore"):
        powers = np.abs(it.reals()[0]) ** float(it.attribute("p", 2))
    is_out = (powers > 3e38) | ((powers < 1e-37) & (it.reals()[0] != 0))
    return it.by_reference and it.has_same_shapes and is_out.any()


@rule()
def _(it):
    """ONNX gives no meaning to an attribute that is infinite or NaN."""
    return it.has_same_shapes and not np.isfinite(it.factors()).all()


@rule()
def _(it):
    """An attribute of 1e30 overflows float32 on the way."""
    if not ((np.abs(it.factors()) > 1e29).any() and it.has_same_shapes):
        return False
    return any(is_real(x) and not np.isfinite(x).all() for x in (*it.theirs, *it.ours))


@rule("Resize Upsample GridSample RoiAlign DeformConv DFT STFT Det")
@rule("Attention GroupQueryAttention MultiHeadAttention LinearAttention")
def _(it):
    """Infinity times a weight of 0 is NaN, and runtimes differ in which such terms they skip."""
    if not (it.has_non_finite and it.has_same_shapes):
        return False
    pairs = [
        (x.astype(np.float64), y.astype(np.float64))
        for x, y in zip(it.ours, it.theirs, strict=True)
    ]
    return not any(
        (mismatches(x, y, 1e-2) & np.isfinite(x) & np.isfinite(y)).any() for x, y in pairs
    )


@rule("Erf Gelu")
def _(it):
    """Both oracles compute the error function of float64 in float32."""
    return not difference(it.ours, it.theirs, 1e-6)


@rule("Celu")
def _(it):
    """An alpha of 0 divides by 0."""
    return it.has_same_shapes and it.attribute("alpha") == 0


@rule("MaxPool GlobalMaxPool MaxRoiPool ReduceMax ReduceMin Max Min Relu Clip RoiAlign")
def _(it):
    """A NaN wins a maximum here, as in NumPy. ONNX Runtime drops it in some positions."""
    if not (it.has_non_finite and it.has_same_shapes):
        return False
    return np.isnan(it.ours[0][mismatches(it.ours[0], it.theirs[0])].astype(np.float64)).all()


@rule("AveragePool MaxPool LpPool")
def _(it):
    """ONNX Runtime forgets the dilations when it pads for SAME, which keeps ceil(n / stride)."""
    is_same = it.attribute("auto_pad", b"").startswith(b"SAME")
    lengths = np.ceil(np.divide(it.operands[0].shape[2:], it.attribute("strides", 1)))
    is_dilated = max(it.attribute("dilations", [1])) > 1
    return is_same and is_dilated and it.ours[0].shape[2:] == tuple(lengths)


@rule("QuantizeLinear DequantizeLinear")
def _(it):
    """The zero point of floating-point codes must be 0. onnx.reference ignores any other."""
    zero = it.operand(2)
    return zero is not None and is_real(zero) and zero.astype(np.float64).any()


@rule("Cast CastLike")
def _(it):
    """Without `saturate`, ONNX's table casts 0 to NaN in e8m0. onnx.reference gives the least."""
    if it.ours[0].dtype.name != "float8_e8m0fnu" or it.attribute("saturate", 1):
        return False
    return (np.abs(it.reals()[0][mismatches(it.ours[0], it.theirs[0])]) < 2.0**-127).all()


@rule("Cast CastLike Pow")
def _(it):
    """ONNX leaves it undefined which integer a real number out of range becomes."""
    if it.ours[0].dtype.name.lstrip("u")[:3] != "int" or not it.has_same_shapes:
        return False
    is_power, exact = it.node.op_type == "Pow", it.operands[0].astype(np.float64)
    with np.errstate(all="ignore"):
        exact = exact ** it.operands[1].astype(np.float64) if is_power else exact
    limits = ml_dtypes.iinfo(it.ours[0].dtype)
    # ONNX Runtime takes powers in float64, which holds whole numbers up to 2**53.
    fits = (exact > max(limits.min, -(2**53)) - 1) & (exact < min(limits.max, 2**53) + 1)
    return not (mismatches(it.ours[0], it.theirs[0]) & fits).any()


@rule("Div Mod")
def _(it):
    """ONNX leaves an integer division by 0 undefined."""
    is_whole = it.has_same_shapes and not it.reals()
    return is_whole and not (mismatches(it.ours[0], it.theirs[0]) & (it.operands[1] != 0)).any()


@rule("""
BatchNormalization EmbedLayerNormalization GroupNormalization InstanceNormalization LRN
LayerNormalization MeanVarianceNormalization RMSNormalization SkipLayerNormalization
SkipSimplifiedLayerNormalization
""")
def _(it):
    """The squares of the variance overflow float32, in every runtime in its own way."""
    return it.has_same_shapes and any((np.abs(x) > 1e19).any() for x in it.reals())


@rule("DynamicQuantizeMatMul MatMulIntegerToFloat MatMulInteger QLinearMatMul QGemm")
def _(it):
    """ONNX Runtime leaves the result of an empty sum unwritten."""
    return it.has_same_shapes and not it.operands[0].size


@rule("OneHot")
def _(it):
    """Before opset 11 a negative index is out of range. The oracles count it from the end."""
    return it.opset < 11 and it.has_same_shapes and (it.operands[0] < 0).any()


@rule("Loop")
def _(it):
    """onnx.reference joins a Loop's scan outputs along their first axis, and ONNX stacks them."""
    if not it.by_reference or not all(isinstance(x, np.ndarray) for x in (*it.ours, *it.theirs)):
        return False
    return not difference(*([x.ravel() for x in each] for each in (it.ours, it.theirs)))


@rule("MatMul Gemm Conv")
def _(it):
    """Quantised weights with an infinite scale give NaN, where the oracles give infinity."""
    is_coded = "DequantizeLinear" in it.sources and it.has_non_finite
    return is_coded and not difference(_nan_for_inf(it.ours), _nan_for_inf(it.theirs))


@rule("ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Shrink")
def _(it):
    """The oracles take integers through float64, which holds them only up to 2**53."""
    is_whole = it.operands[0].dtype.kind in "iu" and it.has_same_shapes
    return is_whole and (np.abs(it.operands[0].astype(np.float64)) > 2**53).any()


@rule("GridSample")
def _(it):
    """onnx.reference cuts the weights of a blend to the integer type of the pixels."""
    if not (it.by_reference and it.has_same_shapes and it.operands[0].dtype.kind in "iu"):
        return False
    feeds = dict(zip(it.node.input, it.operands, strict=True))
    feeds[it.node.input[0]] = it.operands[0].astype(np.float64)
    (exact,) = ReferenceEvaluator(it.node, opsets={"": it.opset}).run(None, feeds)
    limits = np.iinfo(it.operands[0].dtype)
    return (np.abs(it.ours[0] - exact.clip(limits.min, limits.max)) <= 1).all()
