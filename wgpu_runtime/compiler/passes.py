"""Compile passes. Each is a small function that changes a `Graph` in place."""

from collections.abc import Callable, Sequence

from wgpu_runtime.compiler.folding import drop_dead_layers
from wgpu_runtime.compiler.fusion.attention import fuse_attention
from wgpu_runtime.compiler.fusion.elementwise import fuse_elementwise
from wgpu_runtime.compiler.fusion.epilogues import fuse_epilogues
from wgpu_runtime.compiler.fusion.gated_units import fuse_gated_units
from wgpu_runtime.compiler.fusion.grouped_query import fuse_grouped_query
from wgpu_runtime.compiler.fusion.normalization import fold_batch_norm, fuse_normalization
from wgpu_runtime.compiler.fusion.products import merge_projections, reshape_before_gemm
from wgpu_runtime.compiler.fusion.prologues import fuse_prologues
from wgpu_runtime.compiler.fusion.rotary import fuse_rotary_embeddings
from wgpu_runtime.compiler.fusion.shapes import fuse_shape_arithmetic
from wgpu_runtime.compiler.fusion.siblings import fuse_siblings
from wgpu_runtime.compiler.fusion.slice_updates import fuse_slice_updates
from wgpu_runtime.compiler.fusion.small_layers import simplify_small_layers
from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.compiler.identities import skip_identities
from wgpu_runtime.compiler.lowering import Lowering
from wgpu_runtime.compiler.order import order_for_memory
from wgpu_runtime.compiler.phases import guard_phases
from wgpu_runtime.compiler.placement import place_layers
from wgpu_runtime.compiler.precision import store_as_float16
from wgpu_runtime.compiler.quantization.integer_products import multiply_codes
from wgpu_runtime.compiler.quantization.products import dequantize_vectors, keep_weights_quantized
from wgpu_runtime.compiler.quantization.requantization import fuse_requantization
from wgpu_runtime.compiler.tied_weights import tie_weights
from wgpu_runtime.compiler.widening import values_around_sums, widen_constant_sums, widen_sums

_PATTERNS = (
    skip_identities,
    simplify_small_layers,
    fold_batch_norm,
    fuse_normalization,
    fuse_attention,
    dequantize_vectors,
    multiply_codes,
    keep_weights_quantized,
    tie_weights,
    reshape_before_gemm,
    merge_projections,
    fuse_grouped_query,
    fuse_rotary_embeddings,
    fuse_slice_updates,
)
_FORMULAS = (
    fuse_shape_arithmetic,
    fuse_elementwise,
    fuse_gated_units,
    fuse_requantization,
    fuse_siblings,
)


def run_passes(graph: Graph, *, on_gpu: bool, host_fallback: bool, optimize: bool) -> None:
    widen_constant_sums(graph)
    Lowering(graph, on_gpu=on_gpu, optimize=optimize).lower(graph)
    for each in graph.with_subgraphs():
        guard_phases(each)
    place_layers(graph, on_gpu=on_gpu, host_fallback=host_fallback)
    fuses, narrows = optimize and on_gpu, on_gpu and graph.precision != "float32"
    # Fused patterns are float32 inside. Formulas come last, to absorb the casts of the widening.
    _apply(graph, (*_PATTERNS, widen_sums) if fuses else (widen_sums,))
    sums = values_around_sums(graph) if narrows else set()
    _apply(graph, (*_FORMULAS, order_for_memory) if fuses else ())
    if narrows:
        store_as_float16(graph, sums)
        drop_dead_layers(graph)
    _apply(graph, (fuse_prologues, fuse_epilogues) if fuses else ())


def _apply(graph: Graph, passes: Sequence[Callable[[Graph], None]]) -> None:
    for each in graph.with_subgraphs():
        for run in passes:
            run(each)
            drop_dead_layers(each)
