"""Single operators beside ONNX Runtime WebGPU, and against the adapter's measured limits.

    benchmarks/run --lavapipe operators [PART OF A NAME ...]

"Run" is a whole call with upload and readback, which both runtimes can do. "Device" is the time of
our dispatches alone, from which the rates follow. The limit of arithmetic is PyTorch's float32
product where it has a CUDA device, else a shader of multiply-adds. That of memory is the faster of
a buffer copy and a copying shader.
"""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import wgpu
from onnx import helper, numpy_helper
from peers import onnxruntime_cpu, onnxruntime_webgpu
from timing import check_output, figure, medians, print_table, seconds, turn_about

import wgpu_runtime as wr
from wgpu_runtime.profiling.tuner import planned_launches, seconds_of

Shape = tuple[int, ...]
node = helper.make_node


class Case(NamedTuple):
    title: str
    nodes: list[onnx.NodeProto]
    inputs: dict[str, Shape]
    weights: dict[str, Shape]
    #: 0 where memory is what limits it.
    flops: int = 0


def matmul(m: int, k: int, n: int) -> Case:
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    return Case(f"MatMul {m}×{k}×{n}", nodes, {"x": (m, k)}, {"w": (k, n)}, 2 * m * k * n * (m > 1))


def conv(side: int, channels: int, filters: int, size: int, groups: int = 1) -> Case:
    """A free transpose at each end keeps the tensors channels-last, as they are inside a model."""
    nodes = [
        node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        node("Conv", ["first", "w"], ["result"], pads=[size // 2] * 4, group=groups),
        node("Transpose", ["result"], ["y"], perm=[0, 2, 3, 1]),
    ]
    title = f"{'Depthwise ' * (groups > 1)}Conv {size}×{size}, {channels} to {filters}, {side}²"
    flops = 2 * side**2 * channels * filters * size**2 * (groups == 1)
    weights = {"w": (filters, channels // groups, size, size)}
    return Case(title, nodes, {"x": (1, side, side, channels)}, weights, flops)


def attention(heads: int, length: int, size: int) -> Case:
    nodes = [
        node("Transpose", ["k"], ["columns"], perm=[0, 2, 1]),
        node("MatMul", ["q", "columns"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["y"]),
    ]
    inputs = dict.fromkeys("qkv", (heads, length, size))
    return Case(
        f"Attention {heads}×{length}×{size}", nodes, inputs, {}, 4 * heads * length**2 * size
    )


SQUARE = {"x": (2048, 2048)}
CASES = [
    *(
        matmul(1, 4096, 4096),
        matmul(128, 384, 1536),
        matmul(1024, 1024, 1024),
        matmul(2048, 2048, 2048),
    ),
    *(
        conv(56, 64, 256, 1),
        conv(28, 128, 128, 3),
        conv(112, 96, 96, 3, groups=96),
        attention(6, 1024, 64),
    ),
    Case(
        "LayerNorm 2048²", [node("LayerNormalization", ["x", "w"], ["y"])], SQUARE, {"w": (2048,)}
    ),
    Case("Transpose 2048²", [node("Transpose", ["x"], ["y"])], SQUARE, {}),
    Case("Copy 2048²", [node("Concat", ["x"], ["y"], axis=0)], SQUARE, {}),
]

MULTIPLY_ADDS = """
@group(0) @binding(0) var<storage, read_write> y: array<vec4f>;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
    let f = y[id.x];
    var a = f + 1.0; var b = f + 2.0; var c = f + 3.0;
    for (var i = 0; i < 256; i++) { %s }
    y[id.x] = a * b * c * f;
}""" % ("a = a * f.x + f.y; b = b * f.x + f.y; c = c * f.x + f.y; " * 16)


COPY = """
@group(0) @binding(0) var<storage, read_write> y: array<vec4f>;
@compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3u) {
    y[id.x + arrayLength(&y) / 2u] = y[id.x];
}"""


def measure_limits(summary: str) -> tuple[float, float]:
    """GFLOP/s and GB/s, through plain wgpu."""
    adapter = next(a for a in wgpu.gpu.enumerate_adapters_sync() if a.summary == summary)
    device, size, groups, copies = adapter.request_device_sync(), 128 << 20, 512, 16
    a, b = (device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST") for _ in "ab")

    def best_time(encode: Callable[[wgpu.GPUCommandEncoder], None], repeats: int) -> float:
        def submit() -> None:
            encoder = device.create_command_encoder()
            for _ in range(repeats):
                encode(encoder)
            device.queue.submit([encoder.finish()])
            device.queue.read_buffer(b, 0, 4)

        return min(seconds(submit) for _ in range(4)) / repeats

    def shader(code: str, workgroups: int) -> Callable[[wgpu.GPUCommandEncoder], None]:
        module = device.create_shader_module(code=code)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        layout, entries = pipeline.get_bind_group_layout(0), [{"binding": 0, "resource": a}]
        bind_group = device.create_bind_group(layout=layout, entries=entries)

        def encode(encoder: wgpu.GPUCommandEncoder) -> None:
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group)
            compute.dispatch_workgroups(workgroups)
            compute.end()

        return encode

    flops = groups * 64 * 256 * 16 * 24 / best_time(shader(MULTIPLY_ADDS, groups), 1)
    by_shader = size / best_time(shader(COPY, size // 2 // 16 // 256), copies)
    by_copy = 2 * size / best_time(lambda e: e.copy_buffer_to_buffer(a, 0, b, 0, size), copies)
    return torch_limit() or flops / 1e9, max(by_shader, by_copy) / 1e9


def torch_limit() -> float | None:
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available() or "CPU" in wr.default_device().summary:
        return None
    torch.set_float32_matmul_precision("highest")
    x = torch.randn(8192, 8192, device="cuda")
    return 2 * 8192**3 / min(seconds(lambda: (x @ x)[0, 0].item()) for _ in range(5)) / 1e9


def rows(cases: Sequence[Case], limits: tuple[float, float]) -> Iterator[Sequence[str]]:
    random = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    for case in cases:
        inputs = {name: random(shape) / 2 for name, shape in case.inputs.items()}
        weights = {name: random(shape) for name, shape in case.weights.items()}
        graph = helper.make_graph(
            case.nodes,
            "kernel",
            [helper.make_tensor_value_info(name, 1, shape) for name, shape in case.inputs.items()],
            [onnx.ValueInfoProto(name="y")],
            [numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "kernel.onnx"))
            expected, peer = onnxruntime_cpu(path, inputs)(inputs), onnxruntime_webgpu(path, inputs)
        with wr.Worker(wr.load(model), backend="gpu", host_fallback=False) as worker:
            check_output(case.title, worker.run(inputs)["y"], expected)
            check_output(f"The peer's {case.title}", peer(inputs), expected)
            rivals = {"ours": worker.run, "peer": peer}
            times = medians(
                turn_about({n: functools.partial(f, inputs) for n, f in rivals.items()}, 3)
            )
            launches = list(itertools.chain(*(each for _, each in planned_launches(worker))))
            alone = seconds_of(wr.default_device()._gpu, launches)
        moved = sum(array.nbytes for array in (*inputs.values(), *weights.values(), expected))
        rate, unit = (case.flops or moved) / alone / 1e9, " GFLOP/s" if case.flops else " GB/s"
        yield (
            case.title,
            *map(figure, times.values()),
            figure(times["peer"] / times["ours"], "×"),
            f"{alone * 1000:.3g}",
            figure(rate, unit),
            f"{rate / limits[not case.flops]:.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    names = parser.parse_args().names
    cases = [case for case in CASES if any(name.lower() in case.title.lower() for name in names)]
    summary = wr.default_device().summary
    limits = measure_limits(summary)
    print(f"{summary}: limits of {figure(limits[0])} GFLOP/s and {figure(limits[1])} GB/s")
    header = "Kernel", "Run, ms", "ORT WebGPU", "Ratio", "Device, ms", "Rate", "Of the limit"
    print_table(header, rows(cases, limits))


if __name__ == "__main__":
    main()
