"""Two networks over pictures of any size, with seeded weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, op_type: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [x if isinstance(x, str) else self._weight(x) for x in inputs]
        name = f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, names, [name], name=name, **attributes))
        return name

    def _weight(self, array: np.ndarray) -> str:
        self._weights.append(numpy_helper.from_array(array, f"weight_{len(self._weights)}"))
        return self._weights[-1].name

    def filters(self, *shape: int, terms: int) -> np.ndarray:
        return self._random.normal(0, (2 / terms) ** 0.5, shape).astype(np.float32)

    def conv(self, x: str, before: int, after: int, relu: bool = True) -> str:
        filters = self.filters(after, before, 3, 3, terms=9 * before)
        y = self.node("Conv", x, filters, self.filters(after, terms=200), pads=[1] * 4)
        return self.node("Relu", y) if relu else y

    def model(self, output: str) -> onnx.ModelProto:
        picture = helper.make_tensor_value_info("picture", onnx.TensorProto.FLOAT, [1, 3, "h", "w"])
        ends = [picture], [onnx.ValueInfoProto(name=output)]
        graph = helper.make_graph(self._nodes, "network", *ends, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def unet(width: int = 16, depth: int = 4) -> onnx.ModelProto:
    """The original's layers with padding, `depth` pools, and `width` channels at the top."""
    net, x, before, skips = Network(), "picture", 3, []
    for channels in (width << level for level in range(depth + 1)):
        x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]) if skips else x
        x, before = net.conv(net.conv(x, before, channels), channels, channels), channels
        skips.append((x, channels))
    for skip, channels in skips[-2::-1]:
        filters = net.filters(2 * channels, channels, 2, 2, terms=2 * channels)
        x = net.node("Concat", skip, net.node("ConvTranspose", x, filters, strides=[2, 2]), axis=1)
        x = net.conv(net.conv(x, 2 * channels, channels), channels, channels)
    return net.model(net.node("Conv", x, net.filters(2, width, 1, 1, terms=width)))


def upscaler(width: int = 32, blocks: int = 2) -> onnx.ModelProto:
    """Residual blocks and a pixel shuffle, added to the picture at twice its size."""
    net = Network()
    x = net.conv("picture", 3, width)
    for _ in range(blocks):
        x = net.node("Add", x, net.conv(net.conv(x, width, width), width, width, relu=False))
    detail = net.node("DepthToSpace", net.conv(x, width, 12, relu=False), blocksize=2, mode="CRD")
    smooth = net.node("Resize", "picture", "", np.float32([1, 1, 2, 2]), mode="linear")
    return net.model(net.node("Add", smooth, detail))
