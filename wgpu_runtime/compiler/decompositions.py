"""Decompositions of contrib operators into standard ones.

ONNX Runtime's tools write these operators into many published files. Decomposed, they get the same
weight packing and fusion as any other layers.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from wgpu_runtime.compiler.fragments import add_nodes
from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.dtypes import FLOAT32, INT64, Array
from wgpu_runtime.graph import Layer, Origin, reads_of
from wgpu_runtime.ops import MICROSOFT

DECOMPOSITION_OPSETS = {"": 21, MICROSOFT: 1}


class NodeBuilder:
    """Builds the nodes that replace a layer: `op("Add", x, y)` adds one and names its output.

    An input is a value's name, "" if omitted, or an array, which becomes a constant.
    """

    def __init__(self, graph: Graph, layer: Layer) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self._layer = layer

    def many(self, count: int, op_type: str, *inputs: str | Array, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        names = [
            x if isinstance(x, str) else self("Constant", value=numpy_helper.from_array(x))
            for x in inputs
        ]
        while names and not names[-1]:
            names.pop()
        domain, _, op_type = op_type.rpartition(".")
        name = f"{self._layer.name}/{op_type}_{len(self.nodes)}"
        outputs = [self.graph.fresh_name(f"{name}:{index}") for index in range(count)]
        node = helper.make_node(op_type, names, outputs, name, domain=domain)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return outputs

    def __call__(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        return self.many(1, op_type, *inputs, **attributes)[0]

    def nodes_giving(self, results: Sequence[str]) -> list[onnx.NodeProto]:
        """The nodes, with `results` renamed to the outputs of the layer that they replace."""
        names = dict(zip(results, self._layer.outputs, strict=False))
        for node in self.nodes:
            for values in (node.input, node.output):
                values[:] = [names.get(name) or name for name in values]
        return self.nodes

    def layers(self) -> list[Layer]:
        scope, layer = copy.copy(self.graph), self._layer
        scope.opsets = DECOMPOSITION_OPSETS
        return add_nodes(scope, self.nodes, reads_of(layer), Origin(layer.name), layer.sources)

    def like(self, x: str, values: Any) -> str | Array:
        """A constant of the type of `x`."""
        dtype = self.graph.dtype(self._layer.inputs[0])
        constant = np.array(values, FLOAT32)
        return self("CastLike", constant, x) if dtype is None else constant.astype(dtype)

    def plus(self, x: str, term: str) -> str:
        """x + term, or x if the term is omitted."""
        return self("Add", x, term) if term else x

    def arranged(self, x: str, source: str, target: str) -> str:
        """A transpose in Einsum's notation, which needs no rank."""
        return x if source == target else self("Einsum", x, equation=f"{source}->{target}")


#: `function(op, *inputs, **attributes)` names the results, or gives None if it cannot decompose.
Decomposition = Callable[..., str | Sequence[str] | None]
DECOMPOSITIONS: dict[tuple[str, str], Decomposition] = {}
_Function = TypeVar("_Function", bound=Decomposition)


def decompose(graph: Graph, layer: Layer) -> tuple[list[onnx.NodeProto], dict[str, int]] | None:
    """The nodes that replace the layer, and their opsets. None if it has no decomposition."""
    function = DECOMPOSITIONS.get((layer.domain, layer.op_type))
    if function is None:
        return None
    op = NodeBuilder(graph, layer)
    try:
        results = function(op, *layer.inputs, **layer.attributes)
    except (TypeError, ValueError):
        return None  # It has inputs or attributes other than those that are known.
    if results is None:
        return None
    return op.nodes_giving([results] if isinstance(results, str) else results), DECOMPOSITION_OPSETS


def _decomposition(*op_types: str, domain: str = MICROSOFT) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def _integers(*values: int) -> Array:
    return np.array(values, INT64)


#: The activations that FusedConv and FusedGemm may name, with their parameters in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@_decomposition("FusedConv")
def _fused_conv(
    op: NodeBuilder,
    x: str,
    w: str,
    bias: str = "",
    addend: str = "",
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> str | None:
    y = op.plus(op("Conv", x, w, bias, **window), addend)
    if activation == "Clip":
        low, high = activation_params
        return op("Clip", y, op.like(y, low), op.like(y, high))
    if activation in _ACTIVATIONS:
        parameters = zip(_ACTIVATIONS[activation], activation_params, strict=False)
        return op(activation, y, **dict(parameters))
    return None if activation else y


@_decomposition("FusedGemm")
def _fused_gemm(
    op: NodeBuilder, *inputs: str, activation: str = "", **attributes: Any
) -> str | None:
    given = {
        name: attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")
    }
    y = op("Gemm", *inputs, **attributes)
    if activation in _ACTIVATIONS:
        names = (name for name in _ACTIVATIONS[activation] if given[name] is not None)
        return op(activation, y, **{name: given[name] for name in names})
    return None if activation else y


@_decomposition("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    op: NodeBuilder,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    def factor(x: str, is_transposed: int, has_rows_first: int) -> str:
        if op.graph.rank(x) == 1:
            return x
        source = "i...j" if has_rows_first else "...ij"
        return op.arranged(x, source, "...ji" if is_transposed else "...ij")

    y = op("MatMul", factor(a, transA, transBatchA), factor(b, transB, transBatchB))
    return y if alpha == 1 else op("Mul", y, op.like(y, alpha))


@_decomposition("Gelu", "BiasGelu")
def _gelu(op: NodeBuilder, x: str, bias: str = "") -> str:
    return op("Gelu", op.plus(x, bias))


@_decomposition("FastGelu")
def _fast_gelu(op: NodeBuilder, x: str, bias: str = "") -> str:
    return op("Gelu", op.plus(x, bias), approximate="tanh")


@_decomposition("QuickGelu")
def _quick_gelu(op: NodeBuilder, x: str, *, alpha: float = 1.702) -> str:
    return op("Mul", x, op("Sigmoid", op("Mul", x, op.like(x, alpha))))


@_decomposition("GemmFastGelu")
def _gemm_fast_gelu(op: NodeBuilder, x: str, w: str, bias: str = "") -> str:
    return _fast_gelu(op, op("MatMul", x, w), bias)


@_decomposition("BiasAdd")
def _bias_add(op: NodeBuilder, x: str, bias: str, skip: str) -> str:
    return op("Add", op("Add", x, bias), skip)


@_decomposition("BiasSplitGelu")
def _bias_split_gelu(op: NodeBuilder, x: str, bias: str) -> str:
    halves, biases = (op.many(2, "Split", each, axis=-1, num_outputs=2) for each in (x, bias))
    left, right = (op("Add", *pair) for pair in zip(halves, biases, strict=True))
    return op("Mul", left, op("Gelu", right))


@_decomposition("GatedAdd")
def _gated_add(op: NodeBuilder, x: str, y: str, gate: str) -> str:
    return op("Add", x, op("Mul", y, gate))


@_decomposition("LinearAttentionGate")
def _linear_attention_gate(
    op: NodeBuilder, a: str, bias: str, scale: str, b: str = ""
) -> list[str]:
    """The bias and the scale are float32 beside float16 inputs."""
    step = op("Softplus", op("Add", op("Cast", a, to=TensorProto.FLOAT), bias))
    return [op("CastLike", op("Mul", step, scale), a), *([op("Sigmoid", b)] if b else [])]


@_decomposition("NhwcConv")
def _nhwc_conv(op: NodeBuilder, x: str, w: str, bias: str = "", **window: Any) -> str:
    x, w = (op.arranged(each, "n...c", "nc...") for each in (x, w))
    return op.arranged(op("Conv", x, w, bias, **window), "nc...", "n...c")


@_decomposition("GroupNorm")
def _group_norm(
    op: NodeBuilder,
    x: str,
    scale: str,
    shift: str,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> str:
    layout = "n...c" if channels_last else "nc..."
    # The factors may be float32 beside float16 images.
    factors = (op("CastLike", each, x) for each in (scale, shift))
    images = op.arranged(x, layout, "nc...")
    y = op("GroupNormalization", images, *factors, num_groups=groups, epsilon=epsilon)
    return op.arranged(op("Mul", y, op("Sigmoid", y)) if activation else y, "nc...", layout)


@_decomposition("SkipGroupNorm")
def _skip_group_norm(
    op: NodeBuilder, x: str, scale: str, shift: str, skip: str, bias: str = "", **attributes: Any
) -> list[str] | None:
    if not attributes.get("channels_last", 1):
        return None
    # The skip is an image, or [batch, channels].
    shape = op("Concat", op("Shape", skip, end=-1), _integers(1, 1), axis=0)
    shape = op("Slice", shape, _integers(0), _integers(3))
    skip = op("Reshape", skip, op("Concat", shape, op("Shape", skip, start=-1), axis=0))
    total = op.plus(op("Add", x, skip), bias)
    return [_group_norm(op, total, scale, shift, **attributes), total]


@_decomposition("GridSample")
def _grid_sample(
    op: NodeBuilder, x: str, grid: str, *, mode: str = "bilinear", **others: Any
) -> str:
    return op("GridSample", x, grid, mode=mode.removeprefix("bi"), **others)


@_decomposition("Trilu")
def _trilu(op: NodeBuilder, *inputs: str, upper: int = 1) -> str:
    return op("Trilu", *inputs, upper=upper)


@_decomposition("Affine", domain="")
def _affine(op: NodeBuilder, x: str, *, alpha: float = 1.0, beta: float = 0.0) -> str:
    return op("Add", op("Mul", x, op.like(x, alpha)), op.like(x, beta))


@_decomposition("ImageScaler", domain="")
def _image_scaler(
    op: NodeBuilder, x: str, *, scale: float = 1.0, bias: Sequence[float] = (0,)
) -> str:
    shifts = op.like(x, np.reshape(bias, (-1, 1, 1)))
    return op("Add", op("Mul", x, op.like(x, scale)), shifts)


@_decomposition("QAttention")
def _quantized_attention(
    op: NodeBuilder,
    x: str,
    w: str,
    bias: str,
    x_scale: str,
    w_scale: str,
    mask: str = "",
    x_zero: str = "",
    w_zero: str = "",
    past: str = "",
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> list[str] | None:
    if do_rotary or past_present_share_buffer:
        return None
    inputs = x, w, x_scale, w_scale, x_zero, w_zero, bias
    projected = op(f"{MICROSOFT}.MatMulIntegerToFloat", *inputs)
    q, k, v = op.many(3, "Split", projected, axis=-1, num_outputs=3)
    pasts = [op("Gather", past, np.array(index, INT64)) for index in range(2)] if past else []
    y, *present = op.many(
        3, f"{MICROSOFT}.MultiHeadAttention", q, k, v, "", mask, "", *pasts, **attributes
    )
    return [y, op("Concat", *(op("Unsqueeze", each, _integers(0)) for each in present), axis=0)]


@_decomposition("QEmbedLayerNormalization")
def _quantized_embedding(
    op: NodeBuilder, ids: str, segment_ids: str, *inputs: str, epsilon: float = 1e-12, **unused: Any
) -> list[str]:
    """`inputs`: three tables, gamma, beta, the mask, then five scales and five zero points."""
    words, positions, segments, scale, shift = zip(
        inputs[:5], inputs[6:11], inputs[11:], strict=True
    )

    def rows(table: Sequence[str], indices: str) -> str:
        return op("DequantizeLinear", op("Gather", table[0], indices), *table[1:])

    length = op("Squeeze", op("Shape", ids, start=1))
    numbers = op("Range", np.array(0, INT64), length, np.array(1, INT64))
    total = op("Add", rows(words, ids), rows(positions, numbers))
    total = op.plus(total, segment_ids and rows(segments, segment_ids))
    factors = (_as_floats(op, *factor) for factor in (scale, shift))
    y = op("LayerNormalization", total, *factors, epsilon=epsilon)
    mask = inputs[5] or op("Sub", ids, ids)
    tokens = op("Cast", op("Equal", mask, np.array(1, np.int32)), to=TensorProto.INT32)
    return [y, op("ReduceSum", tokens, _integers(1), keepdims=0)]


def _as_floats(op: NodeBuilder, codes: str, scale: str, zero: str) -> str:
    """Dequantise with plain arithmetic, which constant folding takes, unlike DequantizeLinear."""
    codes, zero = (op("Cast", each, to=TensorProto.FLOAT) for each in (codes, zero))
    return op("Mul", op("Sub", codes, zero), scale)


@_decomposition("DynamicQuantizeLSTM")
def _quantized_lstm(op: NodeBuilder, x: str, *inputs: str, **attributes: Any) -> list[str]:
    """Only the weights are taken as quantised: the states keep their precision."""
    w, r, *optional, w_scale, w_zero, r_scale, r_zero = inputs

    def weight(codes: str, *parameters: str) -> str:
        # There is a value for each direction, or for each of its columns.
        columns = (op("Reshape", each, _integers(0, -1, 1)) for each in parameters)
        return _as_floats(op, op("Transpose", codes, perm=(0, 2, 1)), *columns)

    weights = weight(w, w_scale, w_zero), weight(r, r_scale, r_zero)
    return op.many(3, "LSTM", x, *weights, *optional, **attributes)


_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
#: The codebooks of bitsandbytes, by `quant_type`: FP4, and NF4 (arXiv 2305.14314).
_BNB4_VALUES = {
    0: [*_FP4, *-_FP4],
    1: [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
}  # fmt: skip


@_decomposition("MatMulBnb4")
def _matmul_bnb4(
    op: NodeBuilder,
    a: str,
    codes: str,
    scales: str,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> str | None:
    if quant_type not in _BNB4_VALUES or not transB:
        return None
    values = _BNB4_VALUES[quant_type]
    pairs = op.like(a, [(high, low) for high in values for low in values])
    parts = (
        op("Gather", pairs, op("Cast", codes, to=TensorProto.INT32)),
        op("Expand", op("Reshape", scales, _integers(-1, 1)), _integers(1, block_size)),
    )
    flat = (op("Reshape", part, _integers(-1)) for part in parts)
    weight = op("Mul", *(op("Slice", x, _integers(0), _integers(N * K)) for x in flat))
    return op("MatMul", a, op("Transpose", op("Reshape", weight, _integers(N, K))))
