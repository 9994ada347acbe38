"""3×3 convolution by Winograd's F(2×2, 3×3), with 16 products where the direct way has 36.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (arXiv 1509.09308). Larger
patches save more, but lose digits. The filters are transformed at each run, so that the weights
take no more memory, and the patches go through in chunks, so that the scratch stays small.
"""

import math
from collections.abc import Sequence

from wgpu_runtime.dtypes import FLOAT32, Shape
from wgpu_runtime.gpu import MIB, Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.windows import SlidingWindow
from wgpu_runtime.ops.elementwise.epilogue import finish_params, unchanging
from wgpu_runtime.ops.elementwise.formula import IDENTITY, CompiledFormula, compile_formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, lane_modes, vector_names
from wgpu_runtime.ops.linalg.gemm import OperandFormats, multiply_matrices
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div

#: Below these, the transforms cost what the products save.
_MIN_CHANNELS = 32
_MIN_PATCHES = 32
_MAX_FILTER_BYTES = 4 * MIB
_CHUNK_BYTES = MIB
_PANELS = OperandFormats(packed=True)


def _patches(x: View, window: SlidingWindow) -> Shape:
    return x.shape[0], *(ceil_div(dim, 2) for dim in window.output)


def is_faster(ctx: Context, window: SlidingWindow, x: View, w: View, out: View) -> bool:
    """Whether Winograd applies and pays. Not on hardware, where its many dispatches cost more."""
    return (
        ctx.target.software
        and (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
        and OperandFormats.of(w) == _PANELS
        and all(v.shape[1] >= _MIN_CHANNELS and v.shape[1] % 4 == 0 for v in (x, out))
        and x.has_vectors(1)
        and math.prod(_patches(x, window)) >= _MIN_PATCHES
        and w.size // 9 * 16 * FLOAT32.itemsize <= _MAX_FILTER_BYTES
    )


def convolve(
    ctx: Context,
    window: SlidingWindow,
    x: View,
    w: View,
    epilogue: CompiledFormula,
    results: Sequence[View],
) -> None:
    """`w` is [1, panels, 9 × channels, width]. `results` are the output, then the extras."""
    out, *extras = results
    first = len(ctx.dispatches)
    channels, filters, (_, panels, _, width) = x.shape[1], out.shape[1], w.shape
    weights = ctx.empty((16, panels, channels, width), FLOAT32)
    count = weights.size // 16 // 4
    ctx.dispatch(
        "conv/winograd/filters",
        ceil_div(count, THREADS),
        {"w": w},
        {"y": weights},
        {"count": count, "tap_size": count // panels},
        vectors=("w", "y"),
    )
    patches, named = _patches(x, window), {f"x{i}": extra for i, extra in enumerate(extras, 1)}
    total, modes = math.prod(patches), lane_modes(named, 1)
    most = max(_CHUNK_BYTES // (64 * (channels + filters)) // 32 * 32, 32)
    chunk = ceil_div(total, ceil_div(total, most))  # Even ones, so that all take the same tile.
    inputs, products = (ctx.empty((16, chunk, depth), FLOAT32) for depth in (channels, filters))
    plain = compile_formula(IDENTITY, (FLOAT32,))

    def placed(start: int, rows: int, depth: int) -> dict[str, Param]:
        counts = {"first": start, "count": rows, "matrix_size": chunk}
        return {"shape": (*patches, depth // 4), **{k: n * depth // 4 for k, n in counts.items()}}

    for start in range(0, total, chunk):
        rows = min(chunk, total - start)
        ctx.dispatch(
            "conv/winograd/inputs",
            ceil_div(rows * channels // 4, THREADS),
            {"x": x},
            {"y": inputs},
            placed(start, rows, channels)
            | {"input": x.shape[2:], "pad": window.pads_before, "x_strides": x.strides},
            vectors=("x", "y"),
        )
        left, target = inputs.sliced(1, 0, rows), products.sliced(1, 0, rows)
        multiply_matrices(
            ctx, left, weights, _PANELS._replace(has_pixel_rows=True), target, plain, ()
        )
        ctx.dispatch(
            "conv/winograd/outputs",
            ceil_div(rows * filters // 4, THREADS),
            {"x": products, **named},
            {"y": out},
            placed(start, rows, filters) | finish_params(out, named, epilogue),
            vectors=("x", "y", *vector_names(modes)),
            formula=epilogue.code,
            modes=modes,
            unchanging=unchanging(named, slice(2, 4)),
        )
    ctx.recount(first, 2 * out.size * 9 * channels)
