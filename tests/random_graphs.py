"""Seeded graphs of the operators that can be cut, with some between them that cannot."""

import numpy as np
from graphs import build, declare, ints, node
from onnx import TensorProto, helper

SCALES = [1, 1, 2, 0.5, 1.5, 3]


class RandomGraph:
    """All tensors are pictures of float32, so any operator can follow any other."""

    def __init__(self, seed, shape=None, layers=None):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        shape = shape or (
            self.pick(1, 1, 2, 5),
            self.pick(3, 4, 8),
            *self.random.integers(14, 44, 2),
        )
        self.inputs = {"x": self.random.standard_normal(shape, np.float32)}
        self.shapes = {"x": tuple(map(int, shape))}
        makers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        last = "x"
        for _ in range(self.random.integers(2, 7) if layers is None else layers):
            x = last if self.random.random() < 0.8 else self.pick(*self.shapes)
            last = self.pick(*makers)(x, *self.shapes[x]) or last
        self._has_one_output = layers is not None

    def model(self):
        made = [name for name in self.shapes if name != "x"] or [self.emit("Neg", "x")]
        outputs = dict.fromkeys([made[-1], made[-1] if self._has_one_output else self.pick(*made)])
        return build(self.nodes, self.inputs, " ".join(outputs), self.constants, 23)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weight(self, *shape, terms=1):
        return self.constant(
            self.random.standard_normal(shape, np.float32) / np.float32(terms**0.5)
        )

    def emit(self, op_type, *inputs, shape=None, is_picture=True, **attributes):
        name = f"t{len(self.nodes)}"
        given = (x if isinstance(x, str) else self.constant(x) for x in inputs)
        self.nodes.append(node(op_type, " ".join(given), name, name=f"n{name}", **attributes))
        if is_picture:
            self.shapes[name] = tuple(map(int, shape or self.shapes[inputs[0]]))
        return name

    def between(self, *arguments, **attributes):
        return self.emit(*arguments, is_picture=False, **attributes)

    def window(self, sizes):
        kernel = [min(self.pick(1, 2, 3, 3, 5), size) for size in sizes]
        strides, pads = (
            [self.pick(1, 1, 2, 3) for _ in sizes],
            [self.random.integers(k) for k in kernel * 2],
        )
        rooms = [n + a + b - k for n, a, b, k in zip(sizes, pads, pads[2:], kernel, strict=False)]
        return {"kernel_shape": kernel, "strides": strides, "pads": list(map(int, pads))}, rooms

    def add_convolution(self, x, n, c, *sizes):
        (window, rooms), group = self.window(sizes), self.pick(1, 1, c)
        out = [room // stride + 1 for room, stride in zip(rooms, window["strides"], strict=True)]
        if self.random.random() < 0.3:
            del window["pads"]
            window.update(auto_pad=self.pick("SAME_UPPER", "SAME_LOWER"), strides=[1, 1])
            out = sizes
        elif min(sizes) > 9 and self.random.random() < 0.3:
            window["dilations"] = [2, 2]
            rooms = [room - k + 1 for room, k in zip(rooms, window["kernel_shape"], strict=True)]
            out = [
                room // stride + 1 for room, stride in zip(rooms, window["strides"], strict=True)
            ]
        m, taps = c if group > 1 else self.pick(4, 7, 16), window["kernel_shape"]
        w = self.weight(m, c // group, *taps, terms=c // group * np.prod(taps))
        return self.emit("Conv", x, w, self.weight(m), shape=(n, m, *out), group=group, **window)

    def add_residual_block(self, x, n, c, h, w):
        y = self.between("Conv", x, self.weight(c, c, 3, 3, terms=9 * c), pads=[1] * 4)
        return self.emit("Add", x, self.between("Relu", y))

    def add_transposed_convolution(self, x, n, c, *sizes):
        if max(sizes) < 48:
            window, _ = self.window(sizes)
            extra = [int(self.random.integers(stride)) for stride in window["strides"]]
            pads, taps = window["pads"], window["kernel_shape"]
            each = zip(sizes, window["strides"], taps, pads, pads[2:], extra, strict=False)
            out = [(size - 1) * s + k - a - b + e for size, s, k, a, b, e in each]
            if min(out) > 0:
                w, shape = self.weight(c, 4, *taps, terms=c), (n, 4, *out)
                return self.emit("ConvTranspose", x, w, shape=shape, output_padding=extra, **window)

    def add_pool(self, x, n, c, *sizes):
        (window, rooms), ceil = self.window(sizes), self.pick(0, 1)
        out = []
        for size, room, stride, pad in zip(
            sizes, rooms, window["strides"], window["pads"], strict=False
        ):
            count = (room + ceil * (stride - 1)) // stride + 1
            out.append(count - ((count - 1) * stride >= size + pad))
        op_type = self.pick("MaxPool", "AveragePool", "LpPool")
        more = {"count_include_pad": self.pick(0, 1)} if op_type == "AveragePool" else {}
        return self.emit(op_type, x, shape=(n, c, *out), ceil_mode=ceil, **window, **more)

    def add_resize(self, x, n, c, *sizes):
        out = [max(int(size * self.pick(*SCALES[: 4 if size > 48 else 6])), 1) for size in sizes]
        return self.emit(
            "Resize",
            *(x, "_", "_", ints(n, c, *out)),
            shape=(n, c, *out),
            mode=self.pick("nearest", "linear", "cubic"),
            coordinate_transformation_mode=self.pick("half_pixel", "align_corners", "asymmetric"),
        )

    def add_skip_connection(self, x, n, c, h, w):
        if min(h, w) > 1:
            small = self.between("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
            small = self.between("Conv", small, self.weight(4, c, 3, 3, terms=9 * c), pads=[1] * 4)
            back = self.between("Resize", small, "_", "_", ints(n, 4, h, w), mode="linear")
            return self.emit("Concat", x, back, shape=(n, c + 4, h, w), axis=1)

    def add_pad(self, x, n, c, h, w):
        pads = [int(self.random.integers(min(h, w, 6))) for _ in range(4)]
        amounts, mode = (
            ints(0, 0, *pads[:2], 0, 0, *pads[2:]),
            self.pick("constant", "edge", "reflect", "wrap"),
        )
        return self.emit(
            "Pad", x, amounts, shape=(n, c, h + sum(pads[::2]), w + sum(pads[1::2])), mode=mode
        )

    def add_slice(self, x, *shape):
        axis, step = self.pick(1, 2, 3), self.pick(1, 2, -1, -3)
        start, end = (1, 999) if step > 0 else (-2, -999)
        if shape[axis] > 2:
            out = (*shape[:axis], len(range(shape[axis])[start:end:step]), *shape[axis + 1 :])
            return self.emit("Slice", x, ints(start), ints(end), ints(axis), ints(step), shape=out)

    def add_blocks(self, x, n, c, h, w):
        if c % 4 == 0 and max(h, w) < 64:
            return self.emit("DepthToSpace", x, shape=(n, c // 4, 2 * h, 2 * w), blocksize=2)
        if h % 2 == w % 2 == 0:
            return self.emit("SpaceToDepth", x, shape=(n, c * 4, h // 2, w // 2), blocksize=2)

    def add_transpose(self, x, *shape):
        perm = self.pick([0, 1, 3, 2], [0, 2, 1, 3], [1, 0, 2, 3])
        return self.emit("Transpose", x, shape=[shape[axis] for axis in perm], perm=perm)

    def add_product(self, x, n, c, h, w):
        m = self.pick(5, 24, 96)
        if self.pick(True, False):
            return self.emit("MatMul", x, self.weight(w, m, terms=w), shape=(n, c, h, m))
        rows = self.between("Reshape", x, ints(-1, w))
        rows = self.between("Gemm", rows, self.weight(m, w, terms=w), self.weight(m), transB=1)
        return self.emit("Reshape", rows, ints(n, c, h, m), shape=(n, c, h, m))

    def add_attention(self, x, n, c, h, w):
        if self.pick(True, False):
            return self.emit("Attention", x, x, x, is_causal=1)
        scores = self.between("MatMul", x, self.between("Transpose", x, perm=[0, 1, 3, 2]))
        scores = self.between("Add", self.between("Div", scores, np.float32(w)), self.weight(h, h))
        return self.emit("MatMul", self.between("Softmax", scores), x, shape=(n, c, h, w))

    def add_norm(self, x, n, c, h, w):
        factors = self.weight(c), self.weight(c)
        return self.pick(
            lambda: self.emit("LayerNormalization", x, self.weight(w), epsilon=0.1),
            lambda: self.emit("InstanceNormalization", x, *factors, epsilon=0.1),
            lambda: self.emit("BatchNormalization", x, *factors, factors[0], np.ones(c, "f")),
            lambda: self.emit("Softmax", x, axis=self.pick(0, 1, 2, -1)),
            lambda: self.emit("LRN", x, size=3),
            lambda: self.emit("CumSum", x, np.int64(self.pick(1, 2, 3))),
        )()

    def add_turned_norm(self, x, n, c, h, w):
        rows = self.between("Transpose", x, perm=[0, 2, 3, 1])
        squares = self.between("ReduceMean", self.between("Mul", rows, rows), ints(-1))
        root = self.between("Sqrt", self.between("Add", squares, np.float32(0.1)))
        back = self.between("Transpose", self.between("Div", rows, root), perm=[0, 3, 1, 2])
        other = self.pick(x, self.weight(1, c, 1, 1), self.weight(n, 1, h, 1))
        return self.emit("Add", other, self.between("Tanh", back), shape=(n, c, h, w))

    def add_reduced_formula(self, x, *shape):
        terms = self.between("Mul", self.between("Sin", x), self.weight(*shape[self.pick(1, 3) :]))
        op_type = self.pick("ReduceMean", "ReduceMax", "ReduceL2")
        return self.emit("Sub", x, self.between(op_type, terms, ints(self.pick(1, 2, -1))))

    def add_rotations(self, x, n, c, h, w):
        cos, sin, last, turned = self.weight(h, w), self.weight(h, w), self.constant(ints(-1)), []
        for part in (x, self.between("Slice", x, ints(0), ints(1), ints(1))):
            low = self.between("Slice", part, ints(0), ints(w // 2), last)
            high = self.between("Slice", part, ints(w // 2), ints(w), last)
            swapped = self.between("Concat", self.between("Neg", high), low, axis=-1)
            terms = self.between("Mul", part, cos), self.between("Mul", swapped, sin)
            turned.append(self.between("Add", *terms))
        return self.emit("Concat", *turned, axis=1, shape=(n, c + 1, h, w))

    def add_gate(self, x, n, c, h, w):
        """A global pool or a reduction, whose result scales the picture."""
        axes = self.pick(None, ints(1), ints(0, 3), ints(-2))
        pooled = (
            self.between("GlobalAveragePool", x)
            if axes is None
            else self.between("ReduceMean", x, axes)
        )
        return self.emit("Mul", x, self.between("Sigmoid", pooled))

    def add_dropped_axis(self, x, n, c, h, w):
        rows = self.between("Unsqueeze", self.between("ReduceMax", x, ints(1), keepdims=0), ints(1))
        return self.emit("Sub", x, self.between("Expand", rows, self.between("Shape", x)))

    def add_split(self, x, n, c, h, w):
        if c % 2 == 0:
            halves = f"a{len(self.nodes)}", f"b{len(self.nodes)}"
            self.nodes.append(node("Split", x, " ".join(halves), axis=1, num_outputs=2))
            return self.emit(
                "Mul", halves[0], self.between("Tanh", halves[1]), shape=(n, c // 2, h, w)
            )

    def add_lookup(self, x, n, c, h, w):
        self.inputs[ids := f"ids{len(self.nodes)}"] = self.random.integers(-300, 300, (n, h))
        rows = self.between("Gather", self.weight(300, w), self.between("Unsqueeze", ids, ints(1)))
        return self.emit("Add", x, rows)

    def add_gather(self, x, n, c, h, w):
        return self.emit("Gather", x, self.random.integers(h, size=9), shape=(n, c, 9, w), axis=2)

    def add_layer_without_a_rule(self, x, *shape):
        return self.emit("Trilu", x)


class InterruptedGraph(RandomGraph):
    """With layers that no plan can hold, and that divide it into segments."""

    def __init__(self, seed):
        super().__init__(seed, layers=0)
        self._has_one_output, last = False, "x"
        makers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        breaks = self.loop, self.scan, self.sequence, self.host_layer
        for options in [makers, breaks, makers, makers + [*breaks] * 4, makers]:
            last = self.pick(*options)(last, *self.shapes[last]) or last

    def body(self, inputs, outputs, *nodes):
        ends = [[declare(*each) for each in side.items()] for side in (inputs, outputs)]
        return helper.make_graph(nodes, "body", *ends)

    def loop(self, x, n, c, h, w):
        picture, flag, at = (np.float32, (n, c, h, w)), np.True_, len(self.nodes)
        body = self.body(
            {f"i{at}": np.int64(0), f"go{at}": flag, f"s{at}": picture},
            {f"on{at}": flag, f"e{at}": picture},
            node("Identity", f"go{at}", f"on{at}"),
            node("MatMul", f"s{at} {self.weight(w, w, terms=w)}", f"p{at}"),
            node(self.pick("Add", "Max"), f"p{at} {x}", f"e{at}"),
        )
        start = self.pick(x, self.weight(n, c, h, w))
        return self.emit("Loop", np.int64(3), "_", start, shape=(n, c, h, w), body=body)

    def scan(self, x, n, c, h, w):
        row, at = (np.float32, (n, h, w)), len(self.nodes)
        work = node(self.pick("Tanh", "Trilu"), f"r{at}", f"e{at}")
        axes = {"scan_input_axes": [1], "scan_output_axes": [1], "num_scan_inputs": 1}
        return self.emit("Scan", x, body=self.body({f"r{at}": row}, {f"e{at}": row}, work), **axes)

    def sequence(self, x, n, c, h, w):
        pair = self.between("SequenceConstruct", x, self.between("Neg", x))
        return self.emit("ConcatFromSequence", pair, shape=(n, 2 * c, h, w), axis=1)

    def host_layer(self, x, *shape):
        text = self.between("Cast", self.between("Abs", x), to=TensorProto.STRING)
        return self.emit("Add", x, self.between("Cast", text, to=TensorProto.FLOAT))
