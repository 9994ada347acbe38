"""The named rules by which one node's result may differ from an oracle's.

A rule covers the elements that its difference can reach, and the rest must agree. Each has an
example in tests/test_fuzz_excuses.py, which shows that the difference is real.
"""

import ml_dtypes
import numpy as np

from fuzzing.agreement import difference
from fuzzing.mutations import is_real

#: By name, the operators that a rule is for (none for all), and its test of a `Dispute`.
RULES = {}


def rule(op_types=""):
    """The function's docstring is the rule's name."""
    return lambda function: RULES.update({function.__doc__: (op_types.split(), function)})


def excuse_for(dispute):
    for name, (op_types, applies) in RULES.items():
        with np.errstate(all="ignore"):
            if (not op_types or dispute.node.op_type in op_types) and applies(dispute):
                return name
    return None


def _non_finite(x):
    return ~np.isfinite(x)


def _either_non_finite(ours, theirs):
    return _non_finite(ours) | _non_finite(theirs)


def nan_for_inf(results):
    return [
        np.where(np.isinf(x), np.array(np.nan, x.dtype), x)
        if isinstance(x, np.ndarray) and is_real(x)
        else x
        for x in results
    ]


# Random numbers. Each rule holds a draw to what its distribution allows.


@rule("Bernoulli")
def _(it):
    """Runtimes draw other ones and zeros, except at the probabilities 0 and 1."""
    chance, drawn = it.reals()[0], it.ours[0].astype(np.float64)
    is_certain = np.isin(chance, (0, 1))
    return (
        it.has_same_shapes and np.where(is_certain, drawn == chance, np.isin(drawn, (0, 1))).all()
    )


@rule("Dropout")
def _(it):
    """In training, runtimes drop other elements."""
    if not (np.any(it.operand(2)) and it.has_same_shapes):
        return False
    x, ratio = it.operands[0], 0.5 if it.operand(1) is None else it.operands[1].item()
    kept = it.ours[1] if len(it.ours) > 1 else it.ours[0] != 0
    scaled = x.astype(np.float64) * kept / (1 - ratio)
    scaled[~kept & (it.ours[0] == 0)] = 0  # Whether or not NaN times 0 is 0.
    return it.ours_is([scaled.astype(x.dtype), kept][: len(it.ours)])


@rule("RandomUniform RandomUniformLike")
def _(it):
    """Runtimes draw other numbers between the same bounds."""
    bounds = np.array([it.attribute("low", 0), it.attribute("high", 1)]).astype(it.ours[0].dtype)
    return it.differs_only(lambda x, _: (x >= bounds.min()) & (x <= bounds.max()))


@rule("RandomNormal RandomNormalLike")
def _(it):
    """Runtimes draw other numbers, within seven deviations of the same mean."""
    mean, scale = it.attribute("mean", 0), abs(it.attribute("scale", 1))
    return it.differs_only(lambda x, _: np.abs(x - mean) <= 7 * scale + abs(mean) * it.tolerance)


@rule("Multinomial")
def _(it):
    """Runtimes draw other classes, of those that have a chance."""
    logits = it.reals()[0]
    is_possible = ~(logits < logits.max(1, keepdims=True) - 50)
    return it.differs_only(lambda x, _: np.take_along_axis(is_possible, x.astype(int), 1))


# NaN, infinity and overflow.

_QUANTIZERS = """
DynamicQuantizeLinear DynamicQuantizeMatMul QGemm QLinearAdd QLinearConcat QLinearConv
QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid QuantizeLinear
"""


@rule(_QUANTIZERS)
def _(it):
    """ONNX gives NaN and infinity no code, nor a scale of 0 a meaning."""
    return it.differs_only_downstream_of(lambda x: _non_finite(x) | ((x == 0) & (x.size == 1)))


@rule(_QUANTIZERS)
def _(it):
    """ONNX Runtime goes through int32 before it saturates, which a scale of 1e30 overflows."""
    if it.ours[0].dtype.kind not in "iu":
        return False
    sizes, limits = np.abs(np.concatenate(it.reals(), None)), np.iinfo(it.ours[0].dtype)
    is_extreme = ((sizes > 1e20) | ((sizes > 0) & (sizes < 1e-20))).any()
    return is_extreme and it.differs_only(lambda x, _: np.isin(x, (limits.min, limits.max)))


@rule("RNN GRU LSTM")
def _(it):
    """ONNX Runtime clips its gates, which drops a NaN."""
    has_cause = any(_non_finite(x).any() for x in it.reals())
    return has_cause and it.differs_only(lambda x, _: np.isnan(x))


@rule("MaxPool GlobalMaxPool MaxRoiPool ReduceMax ReduceMin Max Min Relu Clip RoiAlign")
def _(it):
    """A NaN wins a maximum here, as in NumPy. ONNX Runtime drops it in some positions."""
    is_nan = np.isnan(it.ours[0].astype(np.float64))  # MaxPool's indices go with its values.
    return any(np.isnan(x).any() for x in it.reals()) and it.differs_only(lambda *_: is_nan)


@rule("Attention MultiHeadAttention")
def _(it):
    """ONNX Runtime masks by adding -10,000, which a score of 1e30 or a NaN outweighs."""
    is_contrib = it.node.domain == "com.microsoft"
    return is_contrib and it.differs_only_downstream_of(lambda x: ~(np.abs(x) < 1e20))


@rule("""
Resize Upsample GridSample RoiAlign DeformConv DFT STFT Det
Attention GroupQueryAttention MultiHeadAttention LinearAttention
""")
def _(it):
    """Infinity times a weight of 0 is NaN, and runtimes differ in which such terms they skip."""
    has_cause = any(_non_finite(x).any() for x in it.reals())
    return has_cause and it.differs_only(_either_non_finite)


@rule("GlobalLpPool LpPool LpNormalization ReduceL2")
def _(it):
    """The powers in ONNX's formula leave float32's range, and onnx.reference rescales them."""

    def is_out(x):
        powers = np.abs(x) ** float(it.attribute("p", 2))
        return (powers > 3e38) | ((powers < 1e-37) & (x != 0))

    return it.by_reference and it.differs_only_downstream_of(is_out)


@rule()
def _(it):
    """An attribute of 1e30, infinity or NaN gives a finite result in one order of arithmetic."""
    return it.has_extreme_factor and it.differs_only(_either_non_finite)


@rule()
def _(it):
    """NaN, infinity and 1e30 spread as in NumPy and onnx.reference, and not as in ONNX Runtime."""
    return it.reference_agrees and (
        it.has_extreme_factor or it.differs_only_downstream_of(lambda x: ~(np.abs(x) < 1e29))
    )


# What ONNX leaves undefined.


@rule("Celu")
def _(it):
    """An alpha of 0 divides by 0."""
    return it.attribute("alpha") == 0 and it.differs_only(
        lambda x, _: np.isnan(x) | (x == it.reals()[0].clip(0))
    )


@rule("Cast CastLike Pow Shrink")
def _(it):
    """ONNX leaves it undefined which integer a real number out of range becomes."""
    if it.ours[0].dtype.name.lstrip("u")[:3] != "int":
        return False
    is_power, exact = it.node.op_type == "Pow", it.operands[0].astype(np.float64)
    exact = exact ** it.operands[1].astype(np.float64) if is_power else exact
    if it.node.op_type == "Shrink":
        is_moved = np.abs(exact) > it.attribute("lambd", 0.5)
        exact = is_moved * (exact - np.sign(exact) * it.attribute("bias", 0))
    limits = ml_dtypes.iinfo(it.ours[0].dtype)
    # ONNX Runtime takes powers in float64, which holds whole numbers up to 2**53.
    fits = (exact > max(limits.min, -(2**53)) - 1) & (exact < min(limits.max, 2**53) + 1)
    return it.differs_only(lambda *_: ~fits)


@rule("ReduceMean")
def _(it):
    """ONNX leaves the mean of nothing undefined. It is NaN here, as in NumPy."""
    return not it.operands[0].size and it.differs_only(lambda x, _: np.isnan(x))


# Faults of ONNX Runtime. Where it can, a rule asks it the same thing in other words.


@rule("AveragePool MaxPool LpPool")
def _(it):
    """ONNX Runtime forgets the dilations when it pads for SAME, and is right given the pads."""
    mode, sizes = it.attribute("auto_pad", b""), np.array(it.operands[0].shape[2:])
    if not mode.startswith(b"SAME") or max(dilations := it.attribute("dilations", [1])) == 1:
        return False
    reach = (np.array(it.attribute("kernel_shape")) - 1) * dilations + 1
    total = np.maximum(
        (sizes - 1) // it.attribute("strides", 1) * it.attribute("strides", 1) + reach - sizes, 0
    )
    before = (total + (mode == b"SAME_LOWER")) // 2
    pads = [*before.tolist(), *(total - before).tolist()]
    explicit = it.ask(it.operands, auto_pad=None, ceil_mode=None, pads=pads)
    # It refuses a pad that is as long as the undilated kernel.
    return it.ours_is(explicit) if explicit else it.reference_agrees


@rule("Slice")
def _(it):
    """Going backward, ONNX Runtime reads the largest integer as an end before the first element."""
    ends = it.operand(2)
    if ends is None or not (is_largest := np.isin(ends, (2**31 - 1, 2**63 - 1))).any():
        return False
    return it.ours_is(it.ask([*it.operands[:2], ends - is_largest, *it.operands[3:]]))


@rule("ScatterND ScatterElements")
def _(it):
    """ONNX Runtime takes the reduction "mean" for "none"."""
    is_mean = it.attribute("reduction") == b"mean" and it.reference_agrees
    return is_mean and not difference(it.theirs, it.ask(it.operands, reduction=None))


@rule("NonZero")
def _(it):
    """ONNX Runtime gives a scalar one row of indices, and ONNX none."""
    return not it.operands[0].ndim and it.ours_is([it.theirs[0][:0]])


@rule("DynamicQuantizeMatMul MatMulIntegerToFloat MatMulInteger QLinearMatMul QGemm")
def _(it):
    """ONNX Runtime leaves the result of an empty sum unwritten, and is right with one term of 0."""
    a, second = it.operands[0], 3 if it.node.op_type in ("QLinearMatMul", "QGemm") else 1
    if a.size or not it.has_same_shapes:
        return False
    padded, b = list(it.operands), it.operands[second]
    zero = it.operand({"MatMulInteger": 2, "MatMulIntegerToFloat": 4}.get(it.node.op_type, 2))
    zero = 0 if zero is None or is_real(a) else zero.reshape(-1, 1) if zero.size > 1 else zero
    padded[0] = np.full([n or 1 for n in a.shape], zero, a.dtype)
    padded[second] = np.zeros([n or 1 for n in b.shape], b.dtype)
    return it.ours_is(it.ask(padded))


@rule("QLinearConv")
def _(it):
    """Without channels ONNX Runtime writes no result either, and is right with one of zeros."""
    x, _, x_zero, w, *rest = it.operands
    if x.shape[1] or it.attribute("group", 1) != 1 or not it.has_same_shapes:
        return False
    x, w = (np.full((len(v), 1, *v.shape[2:]), x_zero, v.dtype) for v in (x, w))
    return it.ours_is(it.ask([x, *it.operands[1:3], w, *rest]))


@rule("MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat")
def _(it):
    """On some CPUs ONNX Runtime saturates uint8 times int8 in 16 bits, and is right given uint8."""
    at = 5 if it.node.op_type == "MatMulIntegerToFloat" else 3
    operands = [it.operand(index) for index in range(max(len(it.operands), at + 1))]
    if operands[1].dtype != np.int8:
        return False
    for index in (1, at):
        codes = np.int8(0) if operands[index] is None else operands[index]
        operands[index] = np.asarray(codes.astype(np.int16) + 128, np.uint8)
    return it.ours_is(it.ask(operands))


@rule(_QUANTIZERS)
def _(it):
    """A code within the rounding of its scale from a tie may fall to either side."""
    ours, answers = it.ours[0], [it.theirs[0]]
    if ours.dtype.kind not in "iu" or not it.has_same_shapes:
        return False
    for at, scale in enumerate(it.operands):
        if scale is not None and is_real(scale) and scale.size == 1:
            for sign in (1, -1):
                nudged = (scale * (1 + sign * 4 * np.finfo(scale.dtype).eps)).astype(scale.dtype)
                answers += (
                    it.ask([*it.operands[:at], np.asarray(nudged), *it.operands[at + 1 :]]) or []
                )[:1]
    is_between = (np.min(answers, 0) <= ours) & (ours <= np.max(answers, 0))
    return it.differs_only(lambda x, y: is_between & (np.abs(x - y) <= 1))


@rule("QLinearAdd QLinearMul")
def _(it):
    """ONNX Runtime rounds after it adds the zero point, so an odd one turns a tie the other way."""
    zero = it.operand(7)
    if zero is None or not zero.item() % 2 or not it.has_same_shapes:
        return False
    (even,) = it.ask([*it.operands[:7], np.asarray(zero ^ 1)])
    return it.differs_only(lambda x, _: x == even.astype(np.int16) + 1)


@rule("MeanVarianceNormalization")
def _(it):
    """ONNX Runtime leaves out the 1e-9 that ONNX adds to the deviation, and divides 0 by 0."""
    return it.reference_agrees and it.differs_only(lambda x, y: (x == 0) & np.isnan(y))


@rule("GroupNormalization")
def _(it):
    """The oracles keep the statistics of float64 in float32, which `stash_type` allows."""
    is_stashed = it.ours[0].dtype == np.float64 and it.attribute("stash_type", 1) == 1
    return is_stashed and not difference(it.ours, it.theirs, 1e-6)


@rule("ReduceProd")
def _(it):
    """ONNX Runtime saturates a product of integers that overflows. It wraps here, as in NumPy."""
    if not it.reference_agrees or it.ours[0].dtype.kind not in "iu":
        return False
    limits = np.iinfo(it.ours[0].dtype)
    return it.differs_only(lambda _, y: np.isin(y, (limits.min, limits.max)))


@rule("Attention")
def _(it):
    """Among the scores, ONNX Runtime gives a masked one as the lowest number, and ONNX as -inf."""
    return it.differs_only(lambda x, y: (x == -np.inf) & (y == np.finfo(it.ours[0].dtype).min))


@rule("OneHot")
def _(it):
    """Before opset 11 a negative index is out of range. The oracles count it from the end."""
    indices, depth, values = it.operands
    beyond = np.where(indices < 0, depth.item(), indices).astype(indices.dtype)
    return it.opset < 11 and it.ours_is(it.ask([beyond, depth, values]))


@rule("Erf Gelu BiasGelu FastGelu HardSwish")
def _(it):
    """Both oracles compute the error function of float64 in float32, and so their constants."""
    return it.ours[0].dtype == np.float64 and not difference(it.ours, it.theirs, 1e-6)


@rule()
def _(it):
    """ONNX Runtime computes a part of float64 in float32, and onnx.reference does not."""
    is_wide = any(getattr(x, "dtype", None) == np.float64 for x in it.ours)
    return it.reference_agrees and is_wide and not difference(it.ours, it.theirs, 1e-6)


@rule("ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Shrink")
def _(it):
    """The oracles take integers through float64, which holds them only up to 2**53."""
    is_whole = it.operands[0].dtype.kind in "iu"
    return is_whole and it.differs_only_downstream_of(lambda x: np.abs(x) > 2**53, integers=True)


# Faults of onnx.reference, where it is the only oracle.


@rule("QuantizeLinear")
def _(it):
    """onnx.reference ignores the zero point of floating-point codes."""
    x, scale, zero = it.operands[0], it.operands[1], it.operand(2)
    if zero is None or not is_real(zero) or scale.size > 1:
        return False
    shifted = x + zero.astype(x.dtype) * scale.astype(x.dtype)
    return it.by_reference and it.ours_is(it.ask([shifted, scale, np.zeros_like(zero)]))


@rule("Cast CastLike")
def _(it):
    """Without `saturate`, ONNX's table casts 0 to NaN in e8m0. onnx.reference gives the least."""
    if it.ours[0].dtype.name != "float8_e8m0fnu" or it.attribute("saturate", 1):
        return False
    return it.differs_only(lambda x, _: np.isnan(x) & (np.abs(it.reals()[0]) < 2.0**-127))


@rule("Loop")
def _(it):
    """onnx.reference joins a Loop's scan outputs along their first axis, and ONNX stacks them."""
    if not it.by_reference or not all(isinstance(x, np.ndarray) for x in (*it.ours, *it.theirs)):
        return False
    return not difference(*([x.ravel() for x in each] for each in (it.ours, it.theirs)))


@rule("Optional")
def _(it):
    """onnx.reference wraps an optional's value in a list."""
    return it.by_reference and isinstance(it.theirs[0], list) and it.ours_is(it.theirs[0])


@rule("GridSample")
def _(it):
    """ONNX does not say where a NaN coordinate samples."""
    return it.differs_only(lambda *_: np.isnan(it.operands[1]).any(-1)[:, None])


@rule("TopK")
def _(it):
    """Unless it is asked to sort, ONNX Runtime gives the same elements in another order."""
    return not it.attribute("sorted", 1) and it.reference_agrees


@rule("GridSample")
def _(it):
    """onnx.reference cuts the weights of a blend to the integer type of the pixels."""
    pixels = it.operands[0]
    if not (it.by_reference and pixels.dtype.kind in "iu"):
        return False
    (exact,) = it.ask([pixels.astype(np.float64), it.operands[1]])
    limits = np.iinfo(pixels.dtype)
    return it.differs_only(lambda x, _: np.abs(x - exact.clip(limits.min, limits.max)) <= 1)
