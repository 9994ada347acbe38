"""Changes to a model and its inputs. Some keep it valid, and reach new paths; the rest break it."""

import functools

import ml_dtypes
import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from wgpu_runtime.graph.nodes import nested_nodes

SMALL = (-3, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7)
HUGE = (2**30, 2**31 - 1, 2**31, 2**32, 2**32 + 1, -(2**31) - 1, 2**40, 2**63 - 1, -(2**63))
REALS = (0.0, -1.0, 0.5, 2.0, 0.25, 3.0, -0.5, 1.5, 1.0, 100.0)
ODD_REALS = (np.nan, np.inf, -np.inf, -0.0, 1e30, -1e30, 1e-30)
TYPES = (np.float16, np.float64, np.int32, np.int64, np.uint8, np.int8, np.bool_, np.float32)
TYPES += (ml_dtypes.bfloat16, np.uint64, np.int16)
LENGTHS = (0, 1, 1, 2, 3, 4, 5, 8, 9, 17, 33)

_KIN = [
    line.split()
    for line in """
    Abs Neg Relu Sigmoid Tanh Exp Log Sqrt Floor Ceil Round Sign Erf Softplus Identity Reciprocal
    Add Sub Mul Div Max Min Pow Sum Mean Mod PRelu MatMul Equal Less
    ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSumExp Squeeze
    Softmax LogSoftmax Hardmax ArgMax ArgMin Flatten LpNormalization
    MaxPool AveragePool LpPool
    Conv ConvTranspose
    Gather GatherElements GatherND Reshape Expand Tile Unsqueeze
    ScatterND ScatterElements Where
    LayerNormalization InstanceNormalization
    RNN GRU LSTM
    """.strip().splitlines()
]
_WORDS = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "mode": "nearest linear cubic constant reflect edge wrap DCR CRD avg max",
    "direction": "forward reverse bidirectional LEFT RIGHT",
    "reduction": "none add mul max min sum mean",
    "coordinate_transformation_mode": "half_pixel align_corners asymmetric pytorch_half_pixel",
    "nearest_mode": "floor ceil round_prefer_ceil",
    "padding_mode": "zeros border reflection",
    "equation": "ij,jk->ik ii->i ...j->... i,i ij->ji ij->k ,-> ...i,...i->...",
}


class Draft:
    """A model and its inputs while they are changed. `random` is a `random.Random`."""

    def __init__(self, proto, inputs, random):
        self.proto = onnx.ModelProto()
        self.proto.CopyFrom(proto)
        self.graph = self.proto.graph
        self.inputs = dict(inputs)
        self.random = random
        self.pick = random.choice
        del self.graph.value_info[:]
        for output in self.graph.output:
            output.ClearField("type")

    def node(self):
        return self.pick([inner for outer in self.graph.node for inner in nested_nodes(outer)])

    def arrays(self):
        found = {t.name: numpy_helper.to_array(t) for t in self.graph.initializer}
        found.update((name, x) for name, x in self.inputs.items() if isinstance(x, np.ndarray))
        return {name: x for name, x in found.items() if x.dtype.kind not in "OUS"}

    def array(self):
        return self.pick(list(self.arrays().items()))

    def put(self, name, array):
        if name in self.inputs:
            self.inputs[name] = np.asarray(array)
        for tensor in self.graph.initializer:
            if tensor.name == name:
                tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), name))

    def constant(self, array):
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def names(self):
        made = [name for node in self.graph.node for name in node.output if name]
        return [*self.inputs, *(tensor.name for tensor in self.graph.initializer), *made]

    def opset(self, domain=""):
        return next((x.version for x in self.proto.opset_import if x.domain == domain), 0)

    def integer(self):
        return self.pick(HUGE if self.random.random() < 0.15 else SMALL)

    def real(self):
        return self.pick(ODD_REALS if self.random.random() < 0.15 else REALS)

    def declare(self):
        """Make the inputs' declarations fit their arrays, with fixed, open or no dimensions."""
        style = self.pick(["fixed", "open", "open", "none"])
        for value in self.graph.input:
            array = self.inputs.get(value.name)
            if isinstance(array, np.ndarray) and value.type.HasField("tensor_type"):
                shape = {"fixed": array.shape, "open": [None] * array.ndim, "none": None}[style]
                element = helper.np_dtype_to_tensor_dtype(array.dtype)
                value.type.CopyFrom(helper.make_tensor_type_proto(element, shape))


def is_real(array):
    return array.dtype.kind == "f" or "float" in array.dtype.name


def refilled(array, shape, random):
    """Another shape, with new values like the old."""
    generator = np.random.default_rng(random.getrandbits(32))
    if array.dtype.kind == "f" and array.size > 4 and (array < 0).any():
        return np.asarray(np.round(generator.standard_normal(shape) * 8) / 8).astype(array.dtype)
    pool = array.reshape(-1) if array.size else np.ones(1, array.dtype)
    return np.asarray(pool[generator.integers(0, pool.size, shape)])


def _cast(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(np.float64 if is_real(array) else array.dtype).astype(dtype)


# Each of these may raise IndexError where it finds nothing to pick from.


def new_values(draft):
    for name, array in draft.arrays().items():
        if array.size > 4 and is_real(array):
            draft.put(name, refilled(array, array.shape, draft.random))


def input_to_weight(draft):
    for name in [name for name in draft.arrays() if name in draft.inputs]:
        if draft.random.random() < 0.6:
            draft.graph.initializer.append(numpy_helper.from_array(draft.inputs.pop(name), name))
            draft.graph.input.remove(next(x for x in draft.graph.input if x.name == name))
    draft.proto.ir_version = max(draft.proto.ir_version, 4)


def weight_to_input(draft):
    tensor = draft.pick(draft.graph.initializer)
    draft.inputs[tensor.name] = numpy_helper.to_array(tensor)
    draft.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, None))
    draft.graph.initializer.remove(tensor)


def new_length(draft):
    """Every axis of one length gets another."""
    old, new = draft.pick(draft.array()[1].shape), draft.pick(LENGTHS)
    for name, array in draft.arrays().items():
        shape = [new if dim == old else dim for dim in array.shape]
        is_data = is_real(array) or array.ndim > 1
        if old in array.shape and is_data and np.prod(shape) <= 20_000:
            draft.put(name, refilled(array, shape, draft.random))


def new_type(draft):
    """Every tensor of one type gets another."""
    first = draft.array()[1]
    old, new = first.dtype, draft.pick(TYPES[:2] * 3 * is_real(first) + TYPES)
    for name, array in draft.arrays().items():
        if array.dtype == old:
            draft.put(name, _cast(array, new))


def strided_operand(draft):
    """An operand reaches its readers as a transposed, reversed or broadcast view."""
    name, array = draft.pick([pair for pair in draft.arrays().items() if pair[1].ndim])
    axis, view = draft.random.randrange(array.ndim), f"{name}_view{len(draft.graph.node)}"
    way = draft.pick(["transpose", "slice", "expand"]) if draft.opset() >= 10 else "transpose"
    if way == "transpose":
        order = draft.random.sample(range(array.ndim), array.ndim)
        draft.put(name, array.transpose(np.argsort(order)).copy())
        made = helper.make_node("Transpose", [name], [view], perm=order)
    elif way == "slice":
        draft.put(name, np.flip(np.repeat(array, 2, axis), axis).copy())
        bounds = [draft.constant([value]) for value in (-1, -(2**31), axis, -2)]
        made = helper.make_node("Slice", [name, *bounds], [view])
    else:
        draft.put(name, array[(slice(None),) * axis + (slice(1),)].copy())
        made = helper.make_node("Expand", [name, draft.constant(array.shape)], [view])
    for outer in draft.graph.node:
        for node in nested_nodes(outer):
            node.input[:] = [view if each == name else each for each in node.input]
    draft.graph.node.insert(0, made)
    if not draft.opset():
        draft.proto.opset_import.append(helper.make_opsetid("", 21))
    draft.proto.ir_version = max(draft.proto.ir_version, 4)


def further_layer(draft):
    output = draft.pick(draft.graph.output)
    op_type = draft.pick(["Relu", "Neg", "Add", "Mul", "Transpose", "Identity", "Shape", "Abs"])
    operands = [output.name] * (1 + (op_type in ("Add", "Mul")))
    output.name += "_more"
    draft.graph.node.append(helper.make_node(op_type, operands, [output.name]))


def further_output(draft):
    taken = {output.name for output in draft.graph.output}
    draft.graph.output.add(name=draft.pick([x for x in draft.names() if x not in taken]))


def kindred_operator(draft):
    node = draft.node()
    node.op_type = draft.pick(draft.pick([kin for kin in _KIN if node.op_type in kin]))


def new_attribute(draft):
    """One that the schema has, with a value of the right type."""
    node = draft.node()
    kinds = {attribute.name: attribute.type for attribute in node.attribute}
    if onnx.defs.has(node.op_type, draft.opset(node.domain), node.domain):
        schema = onnx.defs.get_schema(node.op_type, draft.opset(node.domain), node.domain)
        kinds.update((name, int(x.type)) for name, x in schema.attributes.items())
    name, kind = draft.pick(sorted(kinds.items()))
    old = next((x for x in node.attribute if x.name == name), None)
    attribute = old or AttributeProto(name=name, type=kind)
    if kind == AttributeProto.INT:
        attribute.i = draft.pick([0, 1, draft.integer()])
    elif kind == AttributeProto.FLOAT:
        attribute.f = draft.real()
    elif kind == AttributeProto.STRING:
        attribute.s = draft.pick([*_WORDS.get(name, "").split(), "other"]).encode()
    elif kind == AttributeProto.INTS:
        values = list(attribute.ints) or [1] * draft.pick([1, 2, 2, 4])
        attribute.ints[:] = _changed_list(draft, values, draft.integer)
    elif kind == AttributeProto.FLOATS:
        attribute.floats[:] = _changed_list(draft, list(attribute.floats) or [1], draft.real)
    elif kind == AttributeProto.STRINGS:
        word = functools.partial(draft.pick, [b"Relu", b"Tanh", b"Sigmoid", b"other"])
        attribute.strings[:] = _changed_list(draft, list(attribute.strings) or [b"Tanh"], word)
    else:
        raise IndexError(name)
    if old is None:
        node.attribute.append(attribute)


def _changed_list(draft, values, draw):
    chance = draft.random.random()
    if chance < 0.8:
        values[draft.random.randrange(len(values))] = draw()
        return values
    return values[:-1] if chance < 0.9 else [*values, draw()]


def odd_element(draft):
    name, array = draft.array()
    value = np.array([draft.pick(ODD_REALS + REALS) if is_real(array) else draft.integer()])
    changed = array.copy()
    changed.reshape(-1)[draft.pick(range(array.size))] = _cast(value, array.dtype)[0]
    draft.put(name, changed)


def other_opset(draft):
    entry = draft.pick(draft.proto.opset_import)
    entry.version = draft.pick([0, 1, 6, 7, 9, 10, 11, 12, 13, 13, 17, 18, 19, 21, 23, 25, 1000])


def other_shape(draft):
    name, array = draft.array()
    shape = _changed_list(draft, list(array.shape) or [1], lambda: draft.pick(LENGTHS[:8]))
    shape = draft.pick([shape, shape, shape, shape[1:], [1, *array.shape], []])
    draft.put(name, refilled(array, shape, draft.random))


def other_type(draft):
    name, array = draft.array()
    draft.put(name, _cast(array, draft.pick(TYPES)))


def other_operator(draft):
    groups = sorted({x.name for x in onnx.defs.get_all_schemas() if not x.domain})
    node = draft.node()
    node.op_type = draft.pick(groups)
    if draft.random.random() < 0.7:
        del node.attribute[:]


def broken_attribute(draft):
    node = draft.node()
    attribute = draft.pick(node.attribute)
    value = draft.pick([None, None, None, 1, 0.5, "text", [1, 2]])
    if value is None:
        node.attribute.remove(attribute)
    else:
        attribute.CopyFrom(helper.make_attribute(attribute.name, value))


def rewired(draft):
    node = draft.node()
    node.input[draft.pick(range(len(node.input)))] = draft.pick(draft.names())


def other_arity(draft):
    node = draft.node()
    ends = draft.pick([node.input, node.input, node.output])
    way = draft.pick(["drop", "blank", "add"])
    if way == "add":
        ends.append(draft.pick(draft.names()) if ends is node.input else "extra")
    elif way == "blank":
        ends[draft.pick(range(len(ends)))] = ""
    else:
        del ends[draft.pick(range(len(ends)))]


def reordered(draft):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in draft.graph.node]
    draft.random.shuffle(nodes)
    del draft.graph.node[:]
    draft.graph.node.extend(draft.pick([nodes, nodes, nodes[1:], nodes + nodes[:1]]))


def broken_subgraph(draft):
    bodies = [x.g for node in draft.graph.node for x in node.attribute if x.HasField("g")]
    body = draft.pick(bodies)
    ends = draft.pick([body.input, body.output])
    if draft.random.random() < 0.5:
        ends.add(name=draft.pick(draft.names()))
    else:
        del ends[draft.pick(range(len(ends)))]


def broken_weight(draft):
    """Nothing can read the weights after this, so it comes last."""
    tensor = draft.pick(draft.graph.initializer)
    way = draft.pick(["dims", "type", "bytes", "external"])
    if way == "dims":
        tensor.dims[:] = _changed_list(draft, list(tensor.dims) or [1], draft.integer)
    elif way == "type":
        tensor.data_type = draft.random.randrange(32)
    elif way == "bytes":
        tensor.raw_data = tensor.raw_data[: draft.pick(range(len(tensor.raw_data)))]
    else:
        tensor.data_location = onnx.TensorProto.EXTERNAL


GENTLE = [new_values, input_to_weight, weight_to_input, new_length, new_type, further_layer]
GENTLE += [strided_operand, further_output, kindred_operator, new_length, strided_operand]
ROUGH = [new_attribute, odd_element, other_shape] * 4
ROUGH += [other_opset, other_type, other_operator, broken_attribute, rewired, other_arity]
ROUGH += [reordered, broken_subgraph]


def damaged(data, random):
    """Bytes with a flip, a cut, a gap or a splice."""
    at, other = random.randrange(len(data)), random.randrange(len(data))
    way = random.choice(["flip", "flip", "flip", "byte", "byte", "cut", "gap", "splice"])
    if way == "flip":
        return data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]
    if way == "byte":
        return data[:at] + bytes([random.choice([0, 1, 127, 128, 255])]) + data[at + 1 :]
    if way == "splice":
        piece = data[other : other + random.randint(1, 12)]
        return data[:at] + piece + data[at + len(piece) :]
    return data[:at] + (data[at + random.randint(1, 8) :] if way == "gap" else b"")


def bad_feed(feed, random):
    """What a careless caller passes."""
    name = random.choice(list(feed))
    value, rest = feed[name], {key: x for key, x in feed.items() if key != name}
    wrong = [None, "text", {}, [[1], [2, 3]], np.array(["a"]), np.array([1j]), np.array([None])]
    if isinstance(value, np.ndarray):
        wrong += [value[None], value.reshape(-1), value.T, value[..., None][..., :0]]
    return random.choice([rest, {**rest, name + "?": value}, *({**rest, name: x} for x in wrong)])
