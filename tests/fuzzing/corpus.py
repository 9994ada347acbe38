"""The valid models that mutations start from, each with inputs that it takes."""

import functools
from importlib.resources import files

import numpy as np
import onnx
from graphs import build, declare, floats, ints, node, noise, single
from node_cases import all_cases
from onnx import helper, numpy_helper
from samples import WIDTH, mlp_proto

MICROSOFT = "com.microsoft"
#: Node cases with more elements than this in their inputs are left out.
_MAX_ELEMENTS = 5000


def grid(*shape, seed=0):
    """Multiples of 1/8: short sums of them are exact, and ties are common."""
    return np.asarray(np.round(noise(*shape, seed=seed) * 8) / 8, np.float32)


def _graph(text, inputs, outputs="y", opset=21, **constants):
    """Each line of `text` is `outputs = Operator inputs`, with `; name=value, ...` after it."""
    return build(nodes_of(text), inputs, outputs, constants, opset), inputs


def nodes_of(text):
    nodes = []
    for line in text.strip().splitlines():
        call, _, attributes = line.partition(";")
        results, _, rest = call.partition("=")
        op_type, _, operands = rest.strip().partition(" ")
        nodes.append(node(op_type, operands, results, **eval(f"dict({attributes})")))
    return nodes


def body_of(text, inputs, outputs):
    declared = [declare(name, like) for name, like in inputs.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    return helper.make_graph(nodes_of(text), "body", declared, results)


def _networks():
    yield "mlp", mlp_proto(), {"x": grid(3, WIDTH)}
    demo = onnx.load_from_string((files("wgpu_runtime.cli") / "digits.onnx").read_bytes())
    sizes = [dim.dim_value or 1 for dim in demo.graph.input[0].type.tensor_type.shape.dim]
    yield "demo", demo, {demo.graph.input[0].name: grid(*sizes)}
    convolutions = """
        a = Conv x w b; pads=[1, 1, 1, 1], strides=[1, 1], dilations=[1, 1], group=1
        n = BatchNormalization a scale b b spread; epsilon=0.01
        r = Relu n
        d = Conv r depthwise; group=4, pads=[1, 1, 1, 1]
        s = Add d r
        p = MaxPool s; kernel_shape=[2, 2], strides=[2, 2]
        g = GlobalAveragePool p
        f = Flatten g
        y = Gemm f dense; transB=1
    """
    weights = {"w": grid(4, 3, 3, 3), "b": grid(4), "depthwise": grid(4, 1, 3, 3)}
    weights |= {"scale": grid(4, seed=1), "spread": floats(1, 2, 3, 4), "dense": grid(5, 4)}
    yield "convolutions", *_graph(convolutions, {"x": grid(2, 3, 6, 7)}, **weights)
    decoder = """
        u = ConvTranspose x w; strides=[2, 2]
        i = InstanceNormalization u b b
        l = LeakyRelu i
        r = Resize x _ scales; mode="linear"
        c = Concat l r; axis=1
        p = Pad c pads; mode="reflect"
        a = AveragePool p; kernel_shape=[3, 3]
        y = DepthToSpace a; blocksize=2
    """
    weights = {"w": grid(3, 5, 2, 2), "b": grid(5), "scales": floats(1, 1, 2, 2)}
    pads = ints(0, 0, 1, 1, 0, 0, 1, 1)
    yield "decoder", *_graph(decoder, {"x": grid(1, 3, 4, 4)}, pads=pads, **weights)
    encoder = """
        e = Gather table ids
        q = MatMul e wq
        k = MatMul e wk
        v = MatMul e wv
        q4 = Reshape q heads
        k4 = Reshape k heads
        v4 = Reshape v heads
        qt = Transpose q4; perm=[0, 2, 1, 3]
        kt = Transpose k4; perm=[0, 2, 3, 1]
        vt = Transpose v4; perm=[0, 2, 1, 3]
        scores = MatMul qt kt
        scaled = Div scores two
        masked = Add scaled mask
        soft = Softmax masked; axis=-1
        mixed = MatMul soft vt
        back = Transpose mixed; perm=[0, 2, 1, 3]
        shape = Shape e
        joined = Reshape back shape
        sum = Add joined e
        y = LayerNormalization sum gain gain
    """
    weights = {f"w{name}": grid(8, 8, seed=ord(name)) / 4 for name in "qkv"}
    weights |= {"table": grid(9, 8), "heads": ints(0, 0, 2, 4), "two": np.float32(2)}
    inputs = {"ids": noise(2, 5, dtype=np.int64) % 9, "mask": grid(2, 1, 1, 5)}
    yield "encoder", *_graph(encoder, inputs, gain=grid(8), **weights)
    spelled_norm = """
        mean = ReduceMean x last
        centered = Sub x mean
        squares = Pow centered two
        variance = ReduceMean squares last
        shifted = Add variance epsilon
        spread = Sqrt shifted
        unit = Div centered spread
        scaled = Mul unit gain
        y = Add scaled gain
    """
    weights = {"last": ints(-1), "two": np.float32(2), "epsilon": np.float32(0.01)}
    yield "spelled norm", *_graph(spelled_norm, {"x": grid(2, 3, 8)}, gain=grid(8), **weights)
    shapes = """
        shape = Shape x
        rows = Gather shape zero
        steps = Range zero rows one
        column = Unsqueeze steps axis
        wide = Expand column shape
        real = Cast wide; to=1
        less = Less x real
        chosen = Where less x real
        left right = Split chosen; axis=1, num_outputs=2
        tiled = Tile right twice
        y = CumSum tiled one
        z = ArgMax left; axis=1
    """
    weights = {"zero": np.int64(0), "one": np.int64(1), "axis": ints(1), "twice": ints(2, 1)}
    yield "shapes", *_graph(shapes, {"x": grid(3, 6)}, "y z", **weights)
    selection = """
        top places = TopK x k
        picked = GatherElements x places; axis=1
        spread = ScatterElements x places top; axis=1, reduction="add"
        positive = Greater spread zero
        found = NonZero positive
        pairs = Transpose found
        y = GatherND spread pairs
    """
    weights = {"k": ints(2), "zero": np.float32(0)}
    yield "selection", *_graph(selection, {"x": grid(3, 5)}, "y picked", **weights)
    recurrent = """
        all h c = LSTM x w r b lengths; hidden_size=3, direction="bidirectional"
        y = Einsum all h; equation="tdbh,dbh->tb"
    """
    weights = {"w": grid(2, 12, 4), "r": grid(2, 12, 3), "b": grid(2, 24)}
    inputs = {"x": grid(5, 2, 4), "lengths": np.int32([5, 3])}
    yield "recurrent", *_graph(recurrent, inputs, "y c", **weights)


def _quantized():
    codes = {"step": np.float32(0.125), "zero": np.uint8(128), "steps": floats(1, 2, 4, 1) / 64}
    pairs = """
        q = QuantizeLinear x step zero
        d = DequantizeLinear q step zero
        w = DequantizeLinear codes steps; axis=1
        p = MatMul d w
        r = Relu p
        y = QuantizeLinear r step zero
    """
    yield "pairs", *_graph(pairs, {"x": grid(3, 6)}, codes=noise(6, 4, dtype=np.int8), **codes)
    dynamic = """
        q step zero = DynamicQuantizeLinear x
        p = MatMulInteger q codes zero
        real = Cast p; to=1
        y = Mul real step
    """
    yield "dynamic", *_graph(dynamic, {"x": grid(3, 6)}, codes=noise(6, 4, dtype=np.uint8))
    linear = f"""
        c = QLinearConv x step zero w small zero step zero; pads=[1, 1, 1, 1]
        a = QLinearAdd c step zero c step zero step zero; domain="{MICROSOFT}"
        s = QLinearSigmoid a step zero small zero; domain="{MICROSOFT}"
        y = QLinearGlobalAveragePool s step zero step zero; domain="{MICROSOFT}"
    """
    weights = {"w": noise(4, 2, 3, 3, dtype=np.uint8), "small": np.float32(1 / 512), **codes}
    yield "linear", *_graph(linear, {"x": noise(1, 2, 4, 5, dtype=np.uint8)}, **weights)


def _control_flow():
    real = np.float32
    branches = {
        "then_branch": body_of("a = Relu x", {}, "a"),
        "else_branch": body_of("b = Concat x x; axis=0", {}, "b"),
    }
    before = nodes_of("total = ReduceSum x; keepdims=0\npositive = Greater total zero")
    nodes = [*before, node("If", "positive", "c", **branches), node("Neg", "c", "y")]
    inputs = {"x": grid(3, 2)}
    yield "if", build(nodes, inputs, "y", {"zero": real(0)}), inputs
    text = "again = Identity go\nnext = Add state x\nrow = Abs next"
    body = body_of(
        text, {"i": np.int64(0), "go": np.True_, "state": (real, None)}, "again next row"
    )
    inputs = {"x": grid(2, 3), "rounds": np.array(3)}
    nodes = [node("Loop", "rounds true x", "y rows", body=body)]
    yield "loop", build(nodes, inputs, "y rows", {"true": np.array(True)}), inputs
    body = body_of(
        "next = Max state item\nrow = Neg next",
        dict.fromkeys(["state", "item"], (real, None)),
        "next row",
    )
    inputs = {"first": grid(3), "x": grid(4, 3)}
    nodes = [node("Scan", "first x", "y rows", body=body, num_scan_inputs=1)]
    yield "scan", build(nodes, inputs, "y rows"), inputs
    sequences = """
        parts = SplitToSequence x; axis=0
        item = SequenceAt parts one
        more = SequenceInsert parts item one
        fewer = SequenceErase more
        count = SequenceLength fewer
        y = ConcatFromSequence fewer; axis=1
    """
    yield "sequences", *_graph(sequences, {"x": grid(3, 4)}, "y count", one=np.int64(1))
    proto, inputs = _graph('a = Twice x; domain="local"\ny = Sigmoid a', {"x": grid(2, 3)})
    twice = nodes_of("b = Add a a"), [helper.make_opsetid("", 21)]
    proto.functions.append(helper.make_function("local", "Twice", ["a"], ["b"], *twice))
    yield "function", proto, inputs


def _microsoft():
    x, cache, gain = grid(2, 3, 16), grid(2, 2, 4, 8), grid(16)
    ids, step, zero = noise(2, 3, dtype=np.int32) % 5, np.float32(0.125), np.uint8(128)
    codes, lengths = noise(2, 16, dtype=np.uint8), np.int32([3, 2])
    heads, coded = {"num_heads": 2}, (codes, step, zero)
    token = [grid(2, 1, 16, seed=seed) for seed in range(3)]
    operators = {
        "BiasGelu": ([x, gain], {}),
        "FastGelu": ([x, gain], {}),
        "QuickGelu": ([x], {"alpha": 1.5}),
        "SkipLayerNormalization": ([x, grid(2, 3, 16, seed=1), gain, gain], {"epsilon": 0.01}),
        "SkipSimplifiedLayerNormalization": ([x, x, gain], {"epsilon": 0.01}),
        "EmbedLayerNormalization": (
            [ids, None, grid(5, 16), grid(4, 16), None, gain, gain],
            {"outputs": 2},
        ),
        "Attention": ([x, grid(16, 24) / 4, grid(24), lengths], heads),
        "MultiHeadAttention": ([x, x, x, grid(48), ids % 2 | np.int32([1, 0, 0])], heads),
        "GroupQueryAttention": (
            [*token, cache, cache, lengths, np.int32(4)],
            {"kv_num_heads": 2, "outputs": 3, **heads},
        ),
        "RotaryEmbedding": ([x, ids.astype(np.int64), grid(5, 4), grid(5, 4, seed=1)], {}),
        "MatMulNBits": (
            [x, noise(4, 1, 8, dtype=np.uint8), grid(4)],
            {"K": 16, "N": 4, "bits": 4, "block_size": 16, "constant": [1, 2]},
        ),
        "DynamicQuantizeMatMul": ([x, codes.T.copy(), step, zero], {}),
        "MatMulIntegerToFloat": ([codes, codes.T.copy(), step, step, zero, zero], {}),
        "QGemm": ([*coded, *coded], {"transB": 1}),
        "QLinearMul": ([*coded, *coded, 64 * step, zero], {}),
        "QLinearLeakyRelu": ([*coded, step, zero], {"alpha": 0.25}),
        "QLinearConcat": ([step, zero, *coded, *coded], {"axis": 0}),
    }
    for op_type, (arrays, options) in operators.items():
        yield op_type, *single(op_type, *arrays, domain=MICROSOFT, **options)


@functools.cache
def own_models():
    """Lists of (name, model, inputs). A case draws a list, and then from it."""
    several = [*_networks(), *_quantized(), *_control_flow()]
    return [[entry] for entry in several] + [list(_microsoft())] * 6


@functools.cache
def node_models():
    """ONNX's small node cases, in a list for each operator."""
    groups = {}
    for name, case in sorted(all_cases().items()):
        values = [_as_value(value) for value in case.data_sets[0][0]]
        size = sum(value.size for value in values if isinstance(value, np.ndarray))
        op_type = case.model.graph.node[0].op_type
        if "expanded" in name or size > _MAX_ELEMENTS or op_type == "ImageDecoder":
            continue
        inputs = dict(zip((x.name for x in case.model.graph.input), values, strict=True))
        groups.setdefault(op_type, []).append((name, case.model, inputs))
    return list(groups.values())


def _as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value
