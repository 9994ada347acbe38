"""Type inference for contrib operators, which onnx does not know.

Fusion needs the types downstream of them. So inference is shown, in place of such a node, standard
nodes whose outputs have the same types.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from onnx import helper


class _Like(NamedTuple):
    """The rule for one output: it has the type of the input at `source`, or else `cast`."""

    source: int = 0
    #: The position of the input whose shape it has, if any.
    shape_of: int | None = None
    cast: int | None = None


_SAME, _TYPED = _Like(shape_of=0), _Like()
_STATISTIC = _Like(cast=onnx.TensorProto.FLOAT)
#: A user's kernel. Its outputs are its first inputs, updated in place.
_USERS_KERNEL = "wgpu_runtime.custom", "Kernel"
#: The domain of the operators behind `wgpu_runtime.linalg`. Saved models have them, in version 1.
LINALG = "wgpu_runtime.linalg"
_FACTORIZATIONS = "Cholesky", "Eig", "Eigh", "Qr", "ScaledDet", "Solve", "SolveTriangular", "Svd"
_MICROSOFT = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding"), (_SAME,)),
    **dict.fromkeys(
        ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        (_SAME, _STATISTIC, _STATISTIC, _SAME),
    ),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), (_TYPED,) * 4),
    "EmbedLayerNormalization": (_Like(2), _Like(cast=onnx.TensorProto.INT32), _Like(2)),
    # These give the type of a scale.
    **dict.fromkeys(("MatMulNBits", "GatherBlockQuantized", "DynamicQuantizeMatMul"), (_Like(2),)),
    "MatMulIntegerToFloat": (_Like(3),),
    "DequantizeLinear": (_Like(1),),
    **dict.fromkeys(("BiasAdd", "GroupNorm", "SkipGroupNorm", "Trilu"), (_SAME, _SAME)),
    **dict.fromkeys(("FusedConv", "FusedGemm", "FusedMatMul", "TransposeMatMul"), (_TYPED,)),
    **dict.fromkeys(("BiasSplitGelu", "GemmFastGelu", "GridSample", "NhwcConv"), (_TYPED,)),
    **dict.fromkeys(("DynamicQuantizeLSTM", "MatMulBnb4"), (_TYPED,) * 3),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu"), (_TYPED,)),
    **dict.fromkeys(
        ("QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool"), (_TYPED,)
    ),
    **dict.fromkeys(("QLinearConcat", "QLinearWhere"), (_Like(1),)),
    **dict.fromkeys(("GatedAdd", "GatedRMSNorm", "MoE", "QMoE", "MRotaryEmbedding"), (_SAME,)),
    "CausalConvWithState": (_SAME, _TYPED),
    "LinearAttention": (_TYPED, _TYPED),
    "LinearAttentionGate": (_SAME, _SAME),
    "Tokenizer": (_TYPED,),
    "QAttention": (_Like(3),) * 2,
    "QEmbedLayerNormalization": (_Like(8), _Like(cast=onnx.TensorProto.INT32)),
}
_OUTPUTS: dict[tuple[str, str], tuple[_Like, ...]] = {
    ("", "SimplifiedLayerNormalization"): (_Like(1), _STATISTIC),
    # ONNX Runtime's optimiser writes it into files of any opset.
    ("", "LayerNormalization"): (_Like(1, shape_of=0), _STATISTIC, _STATISTIC),
    **dict.fromkeys((("", "Affine"), ("", "ImageScaler")), (_SAME,)),
    **{(LINALG, op_type): (_TYPED,) * 3 for op_type in _FACTORIZATIONS},
    **{("com.microsoft", op_type): outputs for op_type, outputs in _MICROSOFT.items()},
}


def as_standard_nodes(node: onnx.NodeProto, opset: int) -> Iterator[onnx.NodeProto]:
    """Standard nodes with the output types of `node`, or `node` itself if no rule applies."""
    outputs = _OUTPUTS.get((node.domain, node.op_type), ())
    if (node.domain, node.op_type) == _USERS_KERNEL:
        outputs = tuple(_Like(index, shape_of=index) for index in range(len(node.output)))
    is_known = not outputs or onnx.defs.has(node.op_type, opset, node.domain)
    if is_known or not all(any(node.input[like.source :][:1]) for like in outputs):
        yield node
        return
    for name, like in zip(node.output, outputs, strict=False):
        if not name:
            continue
        source = node.input[like.source]
        if like.shape_of == like.source:
            yield helper.make_node("Identity", [source], [name])
            continue
        if like.shape_of is not None:
            yield helper.make_node("CastLike", [node.input[like.shape_of], source], [name])
            continue
        if like.cast is not None:
            yield helper.make_node("Cast", [source], [source := f"{name}'cast"], to=like.cast)
        # The shape input is undefined, so inference finds an element type and no shape.
        yield helper.make_node("Reshape", [source, f"{name}'shape"], [name])
