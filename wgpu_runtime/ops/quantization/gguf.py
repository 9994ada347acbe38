"""DequantizePacked: the block formats of GGUF."""

import functools
import importlib
import math
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, UINT8, Array, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, evaluate, reshape
from wgpu_runtime.ops.quantization.linear import named_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, pieces
from wgpu_runtime.sizes import ceil_div

#: The elements and bytes of a block.
BLOCKS = {
    "gguf:q1_0": (128, 18),
    "gguf:q2_0": (64, 18),
    "gguf:q4_0": (32, 18),
    "gguf:q4_1": (32, 20),
    "gguf:q5_0": (32, 22),
    "gguf:q5_1": (32, 24),
    "gguf:q8_0": (32, 34),
    "gguf:q8_1": (32, 36),
    "gguf:q2_k": (256, 84),
    "gguf:q3_k": (256, 110),
    "gguf:q4_k": (256, 144),
    "gguf:q5_k": (256, 176),
    "gguf:q6_k": (256, 210),
    "gguf:q8_k": (256, 292),
    "gguf:iq1_s": (256, 50),
    "gguf:iq1_m": (256, 56),
    "gguf:iq2_xxs": (256, 66),
    "gguf:iq2_xs": (256, 74),
    "gguf:iq2_s": (256, 82),
    "gguf:iq3_xxs": (256, 98),
    "gguf:iq3_s": (256, 110),
    "gguf:iq4_nl": (32, 18),
    "gguf:iq4_xs": (256, 136),
    "gguf:tq1_0": (256, 54),
    "gguf:tq2_0": (256, 66),
    "gguf:mxfp4": (32, 17),
    "gguf:nvfp4": (64, 36),
}
#: The formats whose codes are rows of a large table, and the name that onnx has for it.
_CODEBOOKS = {
    "gguf:iq1_s": "iq1s_grid",
    "gguf:iq1_m": "iq1s_grid",
    "gguf:iq2_xxs": "iq2xxs_grid",
    "gguf:iq2_xs": "iq2xs_grid",
    "gguf:iq2_s": "iq2s_grid",
    "gguf:iq3_xxs": "iq3xxs_grid",
    "gguf:iq3_s": "iq3s_grid",
}


@functools.cache
def _codebook(format: str) -> Array | None:
    """The format's codebook, flattened. None if this onnx lacks it: it is a private name there."""
    try:
        reference = importlib.import_module("onnx.reference.ops.op_dequantize_packed")
        return np.asarray(reference._grid(_CODEBOOKS[format]), INT8).ravel()
    except (ImportError, AttributeError, KeyError):
        return None


def _unknown_format(layer: Layer, types: Sequence[DType | None]) -> str | None:
    name = layer.attributes["format"]
    if name in _CODEBOOKS and _codebook(name) is None:
        return f"the installed onnx lacks the codebook of {name!r}"
    return None if name in BLOCKS else f"no shader decodes {name!r}"


@operator("DequantizePacked", types={UINT8}, check=_unknown_format)
def dequantize_packed(
    ctx: Context, x: View, *, format: str, shape: Sequence[int], output_dtype: int = 0
) -> View:
    (size, nbytes), dtype = BLOCKS[format], named_type(output_dtype, FLOAT32)
    count = math.prod(shape) // size
    if min(shape, default=-1) < 0 or shape[-1] % size or x.shape != (count * nbytes,):
        raise InputError(
            f"the shape {tuple(shape)} must have rows of whole blocks of {size}, and the input "
            f"must be a vector of {nbytes} bytes for each"
        )
    if dtype not in (*FLOATS, FLOAT64):
        raise InputError(f"its output_dtype must be a float type, and is {dtype}")
    out = ctx.empty(shape, dtype if dtype in FLOATS else FLOAT32)
    blocks = reshape(ctx, x, (count, nbytes)), reshape(ctx, out, (count, size))
    codebook = _codebook(format) if format in _CODEBOOKS else None
    tables = {} if codebook is None else {"codebook": ctx.upload(codebook)}
    for source, target in pieces(blocks, ctx.target.max_span, 1) if count else ():
        ctx.dispatch(
            "quantization/gguf",
            ceil_div(target.size // 4, THREADS),
            {"x": source, **tables},
            {"y": target},
            {"count": target.size // 4, "step": source.strides[1]},
            vectors=["y"],
            format=format.removeprefix("gguf:"),
            size=size,
            bytes=nbytes,
        )
    return out if dtype in FLOATS else evaluate(ctx, cast_formula(dtype), out)
