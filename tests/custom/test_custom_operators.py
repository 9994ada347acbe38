"""Users' kernels within compiled functions, and users' operators within models."""

import numpy as np
import onnx
import pytest
from custom.test_kernels import SCALE, one_thread, ramp, zeros
from graphs import assert_same, build, floats, ints, node, noise, oracle, run

import wgpu_runtime as wr
from wgpu_runtime.ops import registry

pytestmark = pytest.mark.filterwarnings("ignore:This adapter's driver ends")
MINE = {"domain": "com.example"}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


def scaled(x, factor):
    y = wr.zeros(x.shape, device=x.device)
    wr.kernel(SCALE)(x=x, y=y, factor=factor, threads=x.size)
    return y


def test_a_compiled_kernel_is_replayed_saved_and_traced(device, tmp_path):
    def function(x, factor):
        return scaled(scaled(x.T[1:], factor) + 1, 2.0) - x.T[1:]

    compiled = wr.compile(function)
    for seed, factor in enumerate([3.0, 5.0]):
        x = noise(7, 9, seed=seed)
        expected = (x.T[1:] * np.float32(factor) + 1) * 2 - x.T[1:]
        for each in (function, compiled):
            assert_same(each(wr.tensor(x, device), wr.tensor(factor, device)).numpy(), expected)
    compiled.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    loaded, inputs = wr.load(tmp_path / "m.onnx"), {"x": x, "factor": np.float32(5)}
    for options in ({}, {"optimize": False}, {"precision": "float16"}):
        with wr.Worker(loaded, device=device, host_fallback=False, **options) as worker:
            assert_same(worker.run(inputs)["output"], expected)
            trace = worker.trace(inputs)
    assert [layer.op_type for layer in trace.layers].count("Kernel") == 2
    assert wr.plan(loaded).peak_bytes > 0
    with pytest.raises(wr.UnsupportedError, match="Kernel"):
        wr.Worker(loaded, backend="cpu")


def test_a_kernel_writes_to_an_argument_and_spares_other_readers(device):
    reverse = wr.kernel(SCALE.replace("x[id.x]", "x[arrayLength(&x) - 1 - id.x]"))

    @wr.compile
    def function(x):
        before = x.deep_copy()
        reverse(x=x, y=x, factor=2, threads=x.size)
        return before + x

    x = ramp(device, 200)
    assert_same(function(x).numpy(), 398 - np.arange(200, dtype=np.float32))
    assert x[0] == 398


def test_a_kernel_over_constants_is_not_folded(device):
    count = one_thread(
        "@group(0) @binding(0) var<storage> x: array<u32>; override k = 1u;",
        "let p: ptr<storage, array<u32>> = &x; y[0] += (*p)[1] * k;",
        "u32",
    )

    @wr.compile
    def function(x):
        y = wr.zeros(1, np.uint32)
        count(x=[0, 3], y=y, k=2, threads=1)
        count(x=wr.astype(x, np.uint8), y=y, threads=1)
        return y

    for _ in range(2):
        assert function(ramp(device, 5))[0] == 10


def test_a_uniform_tensor_is_converted_and_checked(device):
    kernel = one_thread("@group(0) @binding(0) var<uniform> n: i32;", "y[0] = n;", "i32")

    def function(n):
        y = wr.zeros(1, np.int32, device=device)
        kernel(n=n, y=y, threads=1)
        return y

    for each in (function, wr.compile(function)):
        assert each(wr.tensor(-(2**31), device))[0] == -(2**31)
        for wrong in (2**31, -(2**31) - 1, np.uint64(2**64 - 1)):
            with pytest.raises(wr.InputError, match="'n' holds a value"):
                each(wr.tensor(wrong, device)).numpy()
        with pytest.raises(wr.InputError, match="astype"):
            each(wr.tensor(0.5, device))
    assert scaled(ramp(device, 2), wr.tensor(3, device))[1] == 3


def test_misuse_in_a_compiled_function(device):
    both, outside = wr.kernel(SCALE.replace("read>", "read_write>")), zeros(device, 3)
    for function, message in [
        (lambda x: both(x=x, y=x.shallow_reshape(-1), factor=1, threads=1), "same memory"),
        (lambda x: both(x=x, y=outside, factor=1, threads=1), "from outside"),
        (lambda x: scaled(wr.astype(x, np.int32), 1), "astype"),
    ]:
        with pytest.raises(wr.InputError, match=message):
            wr.compile(function)(ramp(device, 3))


@pytest.mark.parametrize(
    "change",
    [
        {"source": "fn {"},
        {"source": SCALE.replace("* factor", "* nothing")},
        {"source": SCALE.replace("(64)", "(A)") + "const A = A;"},
        {"source": 1},
        {"entry_point": "other"},
        {"bindings": ["x", "y"]},
        {"bindings": ["y", "y"]},
        {"workgroups": [-1, 1, 1]},
        {"workgroups": [1]},
        {"uniform.factor": onnx.numpy_helper.from_array(np.zeros(3, np.uint8))},
        {"override.none": 1.0},
        {"version": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_damaged_kernel_node_is_refused(software_device, tmp_path, change):
    inputs = {"x": floats(1, 2)}
    wr.compile(lambda x: scaled(x, 2), inputs["x"]).save(tmp_path / "m.onnx")
    proto = onnx.load(tmp_path / "m.onnx")
    (kernel,) = (each for each in proto.graph.node if each.op_type == "Kernel")
    ((name, value),) = change.items()
    if name == "version":
        next(x for x in proto.opset_import if x.domain).version = value
    else:
        kept = [x for x in kernel.attribute if x.name != name]
        del kernel.attribute[:]
        kernel.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    with pytest.raises(wr.Error):
        run(proto, inputs, software_device)


def test_an_operator_runs_between_built_in_ones(device):
    @wr.register_op("Mix", **MINE)
    def mix(x, missing, w, *, gain=1.0):
        assert missing is None
        x += 1
        return scaled(x, gain) @ np.eye(6, dtype=np.float32) + w, wr.argmax(x, axis=1)

    def model(*middle):
        nodes = [
            node("Conv", "x f", "c"),
            *middle,
            node("Add", "m c", "s"),
            node("Softmax", "s", "p"),
            node("Shape", "p", "shape"),
            node("Reshape", "p shape", "y"),
            node("Cast", "i", "z", to=1),
        ]
        weights = {"f": noise(4, 3, 1, 1), "w": noise(6), "one": floats(1), "two": floats(2)}
        return build(nodes, {"x": (np.float32, (1, 3, "h", 6))}, "y z", weights)

    plain = model(
        node("Add", "c one", "a"),
        node("Mul", "a two", "b"),
        node("Add", "b w", "m"),
        node("ArgMax", "a", "i", axis=1, keepdims=0),
    )
    custom = wr.load(model(node("Mix", "c _ w", "m i", gain=2.0, **MINE)))
    with wr.Worker(custom, device=device, host_fallback=False) as worker:
        for height in (5, 2, 5, 0):
            inputs = {"x": noise(1, 3, height, 6)}
            results = worker.run(inputs)
            if height:
                for actual, expected in zip(results.values(), oracle(plain, inputs), strict=True):
                    assert_same(actual, expected)
        inputs = {"x": noise(1, 3, 5, 6)}
        list(worker.steps(inputs))
        assert_same(worker.peek_output("y").numpy(), oracle(plain, inputs)[0])


def test_an_operator_is_fused_and_takes_host_inputs(device):
    wr.register_op("Fold", lambda x, to: wr.reshape(x * 2 + 1, to.tolist()), host=["to"], **MINE)
    inputs = {"x": noise(6), "to": ints(2, 3)}
    model = wr.load(build([node("Fold", "x to", "y", **MINE)], inputs))
    with wr.Worker(model, device=device) as worker:
        for shape in [(2, 3), (3, 2)]:
            y = worker.run(inputs | {"to": ints(*shape)})["y"]
            assert_same(y, inputs["x"].reshape(shape) * 2 + 1)
            assert worker.stats.dispatches == 1


def test_an_operator_is_called_by_name_from_a_script(device):
    wr.register_op("Twice", lambda x: scaled(x, 2), **MINE)
    wr.register_op("Endless", lambda x: wr.op("Endless", x, **MINE), **MINE)

    def function(x):
        return wr.op("Twice", x, **MINE) + 1

    for each in (function, wr.compile(function)):
        assert each(ramp(device, 3)).numpy().tolist() == [1, 3, 5]
    with pytest.raises(wr.Error, match="Endless"):
        wr.op("Endless", ramp(device, 3), **MINE)


def test_an_operator_may_give_its_input_or_a_constant(device):
    wr.register_op("Odd", lambda x: (x, x, np.int32(7), wr.zeros(2)), **MINE)
    model = build([node("Odd", "w", "a b c d", **MINE)], {}, "a b c d", {"w": floats(1, 2)})
    assert [x.tolist() for x in run(model, {}, device)] == [[1, 2], [1, 2], 7, [0, 0]]


def test_registering_again_leaves_nothing_stale(device):
    inputs = {"x": floats(1)}
    model = wr.load(build([node("Mine", "x", "y", **MINE)], inputs))
    with pytest.raises(wr.UnsupportedError, match=r"com\.example\.Mine"):
        wr.Worker(model, device=device)
    compiled = wr.compile(lambda x: wr.op("Mine", x, **MINE))
    for factor in (2, 3):
        wr.register_op("Mine", lambda x, *, k=factor: x * k, **MINE)
        x = wr.tensor(inputs["x"], device)
        assert model(x).item() == compiled(x).item() == factor
        assert wr.Worker(model, device=device).run(inputs)["y"] == factor


def test_a_built_in_operator_is_replaced_only_on_request(device):
    inputs = {"x": floats(1, 2)}
    nodes = [node("Add", "w w", "a"), node("Add", "x a", "b"), node("Neg", "b", "y")]
    proto = build(nodes, inputs, "y", {"w": floats(1)})
    with pytest.raises(wr.InputError, match="replace_builtin"):
        wr.register_op("Add", domain="ai.onnx")
    wr.register_op("Add", lambda a, b: a + b + 10, replace_builtin=True)
    assert run(proto, inputs, device)[0].tolist() == [-23, -24]


def test_an_operator_runs_in_a_loop(device):
    wr.register_op("Twice", lambda x: scaled(x, 2), **MINE)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.example": 1]>
        g (float[2] x) => (float[2] y) <int64 n = {5}> {
            y = Loop<body = b (int64 i, bool go, float[2] v) => (bool again, float[2] w) {
                again = Identity(go)
                w = com.example.Twice(v)
            }>(n, , x)
        }""")
    assert run(model, {"x": floats(1, 2)}, device)[0].tolist() == [32, 64]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, r"operators.py:\d+.\nZeroDivisionError"),
        (lambda x: x @ wr.zeros((3, 3)), r"operators.py:\d+.\nIn matmul"),
        (lambda x: x.numpy(), "no values"),
        (lambda x: None, r"returned \(NoneType\)"),
        (lambda x, other: x, "do not fit"),
        (lambda x: wr.nonzero(x)[0], "depends on data"),
    ],
)
def test_a_fault_in_the_function_names_its_place(software_device, function, message):
    wr.register_op("Mine", function, **MINE)
    inputs = {"x": floats(1, 2)}
    with pytest.raises(wr.Error, match=message) as caught:
        run(build([node("Mine", "x", "y", name="mine", **MINE)], inputs), inputs, software_device)
    assert "'mine' (Mine), with inputs float32[2]" in str(caught.value)


def test_wrong_registrations():
    for arguments, options in [
        ((abs,), {}),
        (("Mine", 3), {}),
        (("If", abs), {"replace_builtin": True}),
        (("Kernel", abs), {"domain": "wgpu_runtime.custom"}),
        (("Mine", lambda x: x), {"host": ["y"]}),
    ]:
        with pytest.raises(wr.InputError):
            wr.register_op(*arguments, **options)
