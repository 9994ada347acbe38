"""Grows random valid graphs, whose shared values try fusion, in-place work and the planner."""

import numpy as np
from graphs import build, ints, node

from fuzzing.corpus import grid

#: Stands for the length that a run chooses.
ROWS = "rows"
_UNARY = ("Relu", "Neg", "Abs", "Tanh", "Identity")
_BINARY = ("Add", "Add", "Sub", "Mul", "Max")


def random_graph(random):
    """A name, a model and its inputs, like an entry of the corpus. Every value is a matrix."""
    width, rows = random.choice([3, 4, 8]), random.choice([2, 5, 6])
    shapes = {"x": (ROWS, width), "u": (ROWS, width), "w": (width, width), "b": (1, width)}
    constants = {"w": grid(width, width) / 4, "b": grid(1, width), "gain": grid(width)}
    constants |= {"axis0": ints(0), "axis1": ints(1), "last": ints(-1), "far": ints(-1000)}
    nodes = []

    def add(op_type, inputs, shape, **attributes):
        nodes.append(node(op_type, inputs, name := f"v{len(nodes)}", **attributes))
        shapes[name] = shape
        return name

    def partner(suits):
        return random.choice([name for name, shape in shapes.items() if suits(shape)] or [None])

    for _ in range(random.randint(3, 14)):
        a = random.choice(["x", *[*shapes][-3:], random.choice([*shapes])])
        shape, axis = shapes[a], random.randrange(2)
        alike = partner(lambda x, shape=shape: x == shape)
        narrow = partner(lambda x, y=shape: x[0] in (1, y[0]) and x[1] in (1, y[1]))
        factor = partner(lambda x, shape=shape: x[0] == shape[1])
        reduced = (1, shape[1]) if axis == 0 else (shape[0], 1)
        match random.randrange(14):
            case 0 | 1:
                add(random.choice(_UNARY), a, shape)
            case 2 | 3 if factor:
                add("MatMul", f"{a} {factor}", (shape[0], shapes[factor][1]))
            case 4:
                add("Transpose", a, shape[::-1])
            case 5:
                add(random.choice(["ReduceSum", "ReduceMax"]), f"{a} axis{axis}", reduced)
            case 6:
                add("Softmax", a, shape, axis=axis)
            case 7:
                add("Slice", f"{a} last far axis{axis} last", shape)
            case 8:
                add("Expand", f"{narrow} {_shape_of(a, nodes)}", shape)
            case 9:
                nodes.append(node("Concat", f"{a} {alike}", both := f"c{len(nodes)}", axis=axis))
                add("ReduceSum", f"{both} axis{axis}", reduced)
            case 10 if shape[1] == width:
                add("LayerNormalization", f"{a} gain", shape, epsilon=0.1)
            case _:
                add(random.choice(_BINARY), " ".join(random.sample([a, narrow], 2)), shape)
    made = [name for name in shapes if name.startswith("v")]
    outputs = dict.fromkeys([made[-1], *random.choices(made, k=random.randrange(4))])
    declared = dict.fromkeys("xu", (np.float32, (ROWS, width)))
    inputs = {name: grid(rows, width, seed=ord(name)) for name in declared}
    return "random graph", build(nodes, declared, " ".join(outputs), constants), inputs


def _shape_of(name, nodes):
    nodes.append(node("Shape", name, result := f"s{len(nodes)}"))
    return result
