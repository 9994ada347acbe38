"""A case for every shader. Sizes are odd on purpose, so that tiles have ragged edges."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

import wgpu_runtime as wr
from wgpu_runtime.checking.cases import Skipped, case, compare, function, noise, operator
from wgpu_runtime.dtypes import Array
from wgpu_runtime.memory import gpu_of

Options = dict[str, Any]

floats = functools.partial(np.array, dtype=np.float32)
ints = functools.partial(np.array, dtype=np.int64)
MATRIX, IMAGE = noise(37, 52), noise(2, 8, 11, 13)
SQUARE = noise(2, 21, 21) + 8 * np.eye(21, dtype=np.float32)


def _elementwise() -> None:
    x = np.concatenate([noise(500), 10 * noise(100), 1e-4 * noise(100)])
    for name in ("exp", "log", "sqrt", "tanh", "sin", "atan", "expm1", "asinh", "round"):
        function(f"elementwise/{name}", lambda xp, x, f=name: getattr(xp, f)(x), x, each=True)
    function("elementwise/pow", lambda xp, x: abs(x) ** xp.flip(x / 8), x, each=True)
    function("elementwise/exact division", lambda xp, a, b: a / b, x, noise(700), tolerance=0)
    function("elementwise/broadcast", lambda xp, x: x.T + x[:, 0], MATRIX)
    function("elementwise/arange", lambda xp: xp.arange(3, 999, 7, dtype=xp.int32))
    for dtype in ("int8", "uint16", "int32", "int64"):
        pair = noise(301, dtype=dtype), noise(301, dtype=dtype, seed=1) >> 4 | 1
        function(f"elementwise/{dtype}", lambda xp, a, b: (a * b, a % b), *pair)
    for to in ("FLOAT16", "BFLOAT16", "FLOAT8E4M3FN", "INT64"):
        operator(f"elementwise/Cast to {to.lower()}", x, to=getattr(TensorProto, to), tolerance=0)
    operator("elementwise/Gelu", x)
    operator("elementwise/Sigmoid of float16", x.astype(np.float16), tolerance=1e-3)

    @case("elementwise/float64")
    def float64() -> None:
        if not gpu_of(wr.default_device()).target.float64:
            raise Skipped("the adapter has no float64")
        wide = noise(9, 9, dtype=np.float64)
        compare(wr.exp(wr.tensor(wide)) @ wr.tensor(wide), np.exp(wide) @ wide, 1e-12)

    @case("elementwise/within a store")
    def within_a_store() -> None:
        halved = wr.compile(lambda x: wr.cumulative_sum(x, axis=1) / 2 - 1)
        compare(halved(wr.tensor(MATRIX)), MATRIX.cumsum(1) / 2 - 1, 2e-5)

    @case("elementwise/random")
    def random() -> None:
        draws = wr.random.default_rng(0).random(100_000).numpy()
        compare(np.histogram(draws, 10, (0, 1))[0] / 1e4, np.ones(10), 0.05)


def _linalg() -> None:
    operator("linalg/MatMul of weights", noise(133, 100), noise(100, 140), weights=[1])
    function(
        "linalg/matmul of a batch", lambda xp, a, b: a @ b.mT, noise(3, 9, 23), noise(3, 7, 23)
    )
    function("linalg/matmul with a long sum", lambda xp, a: a @ a.T, noise(3, 70_000))
    function("linalg/matmul of int64", lambda xp, a: a @ a.T, noise(9, 13, dtype=np.int64))
    halves = (x.astype(np.float16) for x in (MATRIX, noise(52, 20), noise(20)))
    operator("linalg/Gemm of float16", *halves, weights=[1, 2], tolerance=2e-3)
    halves = (x.astype(np.float16) for x in (MATRIX, noise(52, 20)))
    operator("linalg/MatMul in float16", *halves, weights=[1], precision="mixed", tolerance=2e-3)
    choices = noise(37, 2, dtype=np.int64) % 3
    operator("linalg/GroupedMatMul", MATRIX, noise(3, 52, 9), choices, opset=29)
    function("linalg/det", lambda xp, a: xp.linalg.det(a), SQUARE, tolerance=1e-4)
    function("linalg/solve", lambda xp, a, b: xp.linalg.solve(a, b), SQUARE, noise(2, 21, 3))
    function("linalg/cholesky", lambda xp, a: xp.linalg.cholesky(a), SQUARE @ SQUARE.mT)
    function("linalg/qr", lambda xp, a: xp.matmul(*xp.linalg.qr(a)), noise(30, 7))
    function("linalg/fft", lambda xp, x: xp.fft.rfft(x), noise(3, 120))

    @case("linalg/gated unit")
    def gated_unit() -> None:
        gate, up = noise(52, 21), noise(52, 21, seed=1)
        unit = wr.compile(lambda x: abs(x @ gate) * (x @ up))
        compare(unit(wr.tensor(MATRIX)), abs(MATRIX @ gate) * (MATRIX @ up), 2e-5)

    @case("linalg/halves of a product")
    def halves_of_a_product() -> None:
        def unit(x: Any) -> Any:
            both = x @ noise(52, 42) + noise(42)
            return abs(both[:, :21]) * both[:, 21:]

        compare(wr.compile(unit)(wr.tensor(MATRIX)), unit(MATRIX), 2e-5)


def _conv() -> None:
    same: Options = {"weights": [1], "pads": [1] * 4}
    operator("conv/Conv", IMAGE, noise(10, 8, 3, 3), noise(10), strides=[2, 1], **same)
    operator("conv/Conv of many channels", noise(1, 32, 13, 14), noise(32, 32, 3, 3), **same)
    operator("conv/Conv of many pixels", noise(1, 3, 49, 47), noise(36, 3, 3, 3), **same)
    operator("conv/Conv by depth", IMAGE, noise(8, 1, 3, 3), group=8, **same)
    operator("conv/ConvTranspose", IMAGE, noise(8, 4, 3, 3), strides=[2, 2], **same)
    operator("conv/MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2])
    operator("conv/AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4)


def _appended(q: Array, k: Array, v: Array, old_k: Array, old_v: Array, *_: Any) -> list[Array]:
    """GroupQueryAttention of one head, for one token."""
    k, v = (np.concatenate([old, new[None]], 2) for old, new in ((old_k, k), (old_v, v)))
    weights = np.exp(q @ k[0].mT / math.sqrt(q.shape[-1]))
    return [weights / weights.sum() @ v[0], k, v]


def _attention() -> None:
    q, k, v = noise(1, 4, 70, 16), noise(1, 2, 70, 16), noise(1, 2, 70, 16, seed=1)
    operator("attention/Attention", q, k, v, is_causal=1)
    many = (noise(1, 1, 131, 64, seed=seed) for seed in range(3))  # They take a taller tile.
    operator("attention/Attention of many queries", *many)
    token = (noise(1, 1, 16, seed=seed) for seed in range(3))
    cache = k[:, :1], v[:, :1], np.array([70], np.int32), np.int32(71)
    contrib: Options = {
        "domain": "com.microsoft",
        "num_heads": 1,
        "kv_num_heads": 1,
        "weights": [6],
    }
    name = "attention/GroupQueryAttention"
    operator(name, *token, *cache, outputs=3, reference=_appended, **contrib)
    angles = noise(1, 70, 8)
    operator("attention/RotaryEmbedding", q, np.cos(angles), np.sin(angles))
    rows = (noise(2, 9, 16, seed=seed) for seed in range(3))
    heads: Options = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    operator("attention/LinearAttention", *rows, outputs=2, opset=29, **heads)
    gates = noise(1, 48, 7) / 3, noise(1, 48, 12) / 3
    operator("attention/LSTM", noise(5, 3, 7), *gates, weights=[1, 2], hidden_size=12)


def _rows() -> None:
    for size in (3, 52, 4100):  # Each takes another team of threads.
        x = noise(5, size)
        operator(f"norm/Softmax of {size}", 4 * x)
        operator(f"norm/LayerNormalization of {size}", x + 3, noise(size), noise(size, seed=1))
        function(f"reduce/sum of {size}", lambda xp, x: xp.sum(x, axis=1), x)
    operator("norm/LogSoftmax", MATRIX)
    operator("norm/RMSNormalization", MATRIX, noise(52))
    operator("norm/LRN", IMAGE, size=3, alpha=0.5)
    function("reduce/sum of int64", lambda xp, x: xp.sum(x, axis=0), noise(99, 5, dtype=np.int64))
    function("reduce/argmax", lambda xp, x: xp.argmax(x, axis=0), MATRIX)
    function("reduce/cumsum", lambda xp, x: xp.cumsum(x), noise(20_001))
    function("reduce/argsort", lambda xp, x: xp.argsort(x, stable=True), noise(2, 5001))


def _index() -> None:
    rows, places = ints([5, -1, 0, 36]), np.argsort(MATRIX, axis=1)[:, :9]
    operator("index/Gather", MATRIX, rows)
    operator("index/GatherElements", MATRIX, places, axis=1)
    operator("index/ScatterElements", MATRIX, places, noise(37, 9), axis=1)
    updates = ints([[1], [7], [1], [1]]), noise(4, 52)
    operator("index/ScatterND", MATRIX, *updates)
    operator("index/Concat", MATRIX, 2 * MATRIX, 3 * MATRIX, axis=1)
    operator("index/ScatterND with sums", MATRIX, *updates, reduction="add")
    operator("index/TensorScatter", IMAGE, noise(2, 8, 3, 13), ints([0, 6]), opset=24)
    operator("index/ReverseSequence", noise(5, 3, 2), ints([5, 1, 3]))
    operator("index/NonZero", MATRIX > 1)
    operator("index/Unique", noise(300, dtype=np.int32) % 40, outputs=4)
    operator("index/Pad", MATRIX, ints([1, 2, 3, 0]), weights=[1])
    operator("index/Pad of bytes", noise(7, 9, dtype=np.uint8), ints([1, 2, 3, 0]), weights=[1])


def _image() -> None:
    sizes = ints([2, 2, 17, 9])
    operator("image/Resize", IMAGE[:, :2], None, None, sizes, weights=[3], mode="linear")
    operator("image/GridSample", IMAGE, noise(2, 4, 5, 2) / 2)
    operator("image/AffineGrid", noise(2, 2, 3), sizes, weights=[1])
    operator("image/DeformConv", noise(1, 2, 5, 5), noise(3, 2, 2, 2), noise(1, 8, 4, 4) / 2)
    operator("image/RoiAlign", IMAGE, floats([[1, 2, 9.5, 8]]), ints([1]), output_height=3)
    operator(
        "image/MaxRoiPool",
        *(IMAGE, floats([[1, 2, 3, 9, 8]])),
        pooled_shape=[1, 1],
        reference=lambda x, _: [x[1:, :, 3:9, 2:10].max((2, 3), keepdims=True)],
    )
    corners = noise(1, 70, 2)
    boxes = np.concatenate([corners, corners + 1], 2), noise(1, 2, 70), ints([20]), floats([0.3])
    operator("image/NonMaxSuppression", *boxes, weights=[2, 3])


def _quantization() -> None:
    weight = noise(128, 72)
    for dtype in ("int8", "int4"):
        for rows in (1, 19):
            name = f"quantization/MatMul of {rows} rows by {dtype}"
            operator(name, noise(rows, 128), weight, weights=[1], quantized=dtype)
        mixed: Options = {"quantized": dtype, "precision": "mixed", "tolerance": 0.01}
        name = f"quantization/MatMul by {dtype} in int8"
        operator(name, noise(19, 128), weight, weights=[1], **mixed)
    table = noise(72, 128), ints([3, 71, 0])
    operator("quantization/Gather of int4", *table, weights=[0], quantized="int4")
    codes = noise(9, 64, dtype=np.uint8), noise(64, 40, dtype=np.int8), np.uint8(131)
    operator("quantization/MatMulInteger", *codes, weights=[1, 2])
    pixels, filters = noise(1, 16, 6, 7, dtype=np.uint8), noise(9, 16, 3, 3, dtype=np.int8)
    padded: Options = {"weights": [1], "pads": [1] * 4}
    operator("quantization/ConvInteger", pixels, filters, np.uint8(131), **padded)
    operator("quantization/DynamicQuantizeLinear", MATRIX, outputs=3)
    nibbles = noise(5, 9, dtype=np.int8) >> 4
    operator("quantization/DequantizeLinear", nibbles.astype(ml_dtypes.int4), np.float32(0.3))
    operator("quantization/Pack", noise(83, dtype=np.uint8) % 8, bits=3, opset=29)
    blocks = noise(3 * 144, dtype=np.uint8) & 0xBF  # So that no scale is infinite.
    gguf: Options = {"format": "gguf:q4_k", "shape": [3, 256], "opset": 29}
    operator("quantization/DequantizePacked", blocks, **gguf)


for _add_cases in (_elementwise, _linalg, _conv, _attention, _rows, _index, _image, _quantization):
    _add_cases()
