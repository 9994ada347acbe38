"""Compile passes. Each is a small function that changes a `Graph` in place."""

from wgpu_runtime.passes.attention import fuse_attention
from wgpu_runtime.passes.elementwise import fuse_elementwise
from wgpu_runtime.passes.folding import drop_dead_layers
from wgpu_runtime.passes.graph import Graph
from wgpu_runtime.passes.identities import skip_identities
from wgpu_runtime.passes.lowering import Lowering
from wgpu_runtime.passes.normalization import fold_batch_norm, fuse_normalization
from wgpu_runtime.passes.order import order_for_memory
from wgpu_runtime.passes.pasting import fuse_pasting
from wgpu_runtime.passes.phases import settle_phases
from wgpu_runtime.passes.precision import store_as_float16
from wgpu_runtime.passes.products import merge_projections, reshape_before_gemm
from wgpu_runtime.passes.quantized import keep_weights_narrow
from wgpu_runtime.passes.requantization import fuse_requantization
from wgpu_runtime.passes.rotation import fuse_rotation
from wgpu_runtime.passes.shared_heads import share_heads
from wgpu_runtime.passes.sites import choose_sites

_FUSIONS = (
    skip_identities,
    fold_batch_norm,
    fuse_normalization,
    fuse_attention,
    keep_weights_narrow,
    reshape_before_gemm,
    merge_projections,
    share_heads,
    fuse_rotation,
    fuse_pasting,
    fuse_elementwise,
    fuse_requantization,
)


def run_passes(
    graph: Graph, *, on_gpu: bool, host_fallback: bool, optimize: bool, precision: str
) -> None:
    Lowering(graph, on_gpu=on_gpu, optimize=optimize).lower(graph)
    for each in graph.with_subgraphs():
        settle_phases(each)
    choose_sites(graph, on_gpu=on_gpu, host_fallback=host_fallback)
    for each in graph.with_subgraphs() if optimize and on_gpu else ():
        for fuse in _FUSIONS:
            fuse(each)
            drop_dead_layers(each)
        order_for_memory(each)
    if on_gpu and precision == "float16":
        store_as_float16(graph)
        drop_dead_layers(graph)
