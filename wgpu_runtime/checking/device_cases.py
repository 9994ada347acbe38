"""Cases for what differs between drivers: NaN under fast math, limits, and readback."""

import dataclasses
from typing import Any

import numpy as np

import wgpu_runtime as wr
from wgpu_runtime.checking.cases import (
    Mismatch,
    case,
    compare,
    function,
    model_of,
    noise,
    operator,
    run,
)
from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu import MAX_GROUPS_PER_AXIS, MIB
from wgpu_runtime.memory import gpu_of

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -2, 3, 1e30, -1e30], np.float32)
PAIRS = np.repeat(SPECIAL, 8), np.tile(SPECIAL, 8)
#: Each row has one special value among ordinary ones.
ROWS = np.where(np.eye(8, 52, 5, dtype=bool), SPECIAL[:, None], noise(8, 52))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _fused(xp: Any, x: Any, y: Any) -> Any:
    """Fast math would make this `y`."""

    def formula(x: Any, y: Any) -> Any:
        return xp.where(xp.isnan(x - x), x * 0, (x + y) - x)

    return (wr.compile(formula) if xp is wr else formula)(x, y)


def _special_values() -> None:
    for name in ("isnan", "isinf", "exp", "log", "sqrt", "tanh", "sign", "reciprocal"):
        function(f"nan/{name}", lambda xp, x, f=name: getattr(xp, f)(x), SPECIAL, each=True)
    for name in ("equal", "less", "greater_equal", "maximum", "multiply", "divide"):
        function(f"nan/{name}", lambda xp, a, b, f=name: getattr(xp, f)(a, b), *PAIRS, each=True)
    function("nan/a fused formula", _fused, *PAIRS, each=True)
    function("nan/clip", lambda xp, x: xp.clip(x, -1, 1), SPECIAL)
    function("nan/max", lambda xp, x: xp.max(x, axis=1), ROWS, tolerance=0)
    function("nan/sort", lambda xp, x: xp.sort(x), SPECIAL, tolerance=0)
    function("nan/matmul", lambda xp, a, b: a @ b, ROWS[:5], noise(52, 12))
    operator("nan/Relu", SPECIAL, tolerance=0)
    operator("nan/Cast to float16", SPECIAL, to=10)
    operator("nan/Softmax", ROWS, reference=lambda x: [_softmax(x)])
    operator(
        "nan/MaxPool",
        ROWS[None],
        kernel_shape=[52],
        tolerance=0,
        reference=lambda x: [x.max(-1, keepdims=True)],
    )
    heads = (noise(1, 1, 9, 16, seed=seed) for seed in range(3))
    operator("nan/Attention with a mask", *heads, np.triu(np.full((9, 9), SPECIAL[2]), 1))


_special_values()


@case("limits/more workgroups than one axis holds")
def _many_workgroups() -> None:
    x = noise(64 * MAX_GROUPS_PER_AXIS + 1001, dtype=np.int32)
    compare(wr.flip(wr.tensor(x)), x[::-1])


@case("limits/a tensor beyond the baseline binding")
def _large_tensor() -> None:
    count = 130 * MIB // 4
    with wr.arange(count, dtype=wr.int32) as x:
        compare(x[::4099], np.arange(0, count, 4099, dtype=np.int32))


@case("limits/long work in several dispatches")
def _split_dispatch() -> None:
    gpu, a = gpu_of(wr.default_device()), noise(150, 150)
    target, gpu.target = gpu.target, dataclasses.replace(gpu.target, max_work=a.size * 50)
    try:
        compare(run(*model_of("MatMul", (a, a)))[0], a @ a, 2e-5)
    finally:
        gpu.target = target


@case("limits/an index out of range")
def _fault() -> None:
    try:
        run(*model_of("Gather", (noise(37, 52), np.array([5, -1, 0, 37]))))
    except wr.InputError:
        return
    raise Mismatch("it raised no error")


@case("readback/every size keeps its bytes")
def _round_trips() -> None:
    for size in (1, 2, 3, 5, 255, 4097, 17 * MIB + 1):
        compare(wr.tensor(x := noise(size, dtype=np.uint8)), x)


@case("readback/runs in flight have their own results")
def _stream() -> None:
    items = [noise(1000, seed=seed) for seed in range(100)]
    with wr.Worker(model_of("Neg", items[:1])[0], backend="gpu") as worker:
        for x, results in zip(items, worker.stream(items, max_in_flight=8), strict=True):
            compare(results["y0"], -x)


@case("readback/each dispatch sees the one before")
def _chain() -> None:
    x = wr.zeros(5000, dtype=wr.int32)
    for _ in range(600):  # More than one batch.
        x = x + 1
    compare(x, np.full(5000, 600, np.int32))


@case("readback/many traces")
def _traces() -> None:
    """Metal would lose the device if each kept a query set."""
    model, inputs = model_of("Neg", [x := noise(1000)])
    with wr.Worker(model, backend="gpu") as worker:
        traces = [worker.trace(inputs) for _ in range(40)]
        compare(worker.run(inputs)["y0"], -x)
    if not all(0 <= (layer.seconds or 0) < 60 for trace in traces for layer in trace.layers):
        raise Mismatch("a layer's time is absurd")


@case("custom/a kernel of the user's")
def _users_kernel() -> None:
    shift = wr.kernel("""
        @group(0) @binding(0) var<storage, read_write> y: array<i32>;
        @group(0) @binding(1) var<uniform> by: i32;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&y) { y[id.x] += by; }
        }""")

    @wr.compile
    def shifted(y: Any, by: Any) -> Any:
        shift(y=(y := y + 1), by=by, threads=y.size)
        return y

    x = noise(100, dtype=np.int32) >> 1
    compare(shifted(wr.tensor(x), wr.tensor(np.int64(-7))), x - 6)
