"""If, Loop, Scan, sequences and optionals, on the device and on the CPU backend."""

import _thread
import threading

import numpy as np
import onnx
import pytest
from graphs import assert_same, build, check, declare, floats, ints, node, noise, oracle
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import wgpu_runtime as wr
from wgpu_runtime.graph import model_data
from wgpu_runtime.runtime import Replayer, latest_run

FLOAT, ANY = np.float32, None
COUNTERS = {"i": (np.int64, []), "go": (bool, [])}
TRUE = np.array(True)


def body(nodes, inputs, outputs, **constants):
    """`outputs` is a dict like `inputs`, or a string of names whose types are left out."""
    if isinstance(outputs, str):
        results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    else:
        results = [declare(*pair) for pair in outputs.items()]
    weights = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    return helper.make_graph(nodes, "body", [declare(*x) for x in inputs.items()], results, weights)


def branch(condition, then_node, else_node, output="y"):
    then_branch, else_branch = (body([x], {}, x.output[0]) for x in (then_node, else_node))
    return node("If", condition, output, then_branch=then_branch, else_branch=else_branch)


def assert_alike(actual, expected):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    else:
        assert_same(actual, expected)


def check_everywhere(proto, inputs, device, expected=None):
    """Planned and replayed, step by step without fusion, and on the CPU."""
    model, expected = wr.load(proto), expected or oracle(proto, inputs)
    with wr.Worker(model, device=device, host_fallback=False) as worker:
        for _ in range(2):
            assert_alike(list(worker.run(inputs).values()), expected)
    with wr.Worker(model, backend="cpu") as worker:
        assert_alike(list(worker.run(inputs).values()), expected)
    with wr.Worker(model, device=device, host_fallback=False, optimize=False) as worker:
        list(worker.steps(inputs))
        for name, array in zip(model.outputs, expected, strict=True):
            if isinstance(array, np.ndarray):
                assert_same(worker.peek_output(name).numpy(), array)


@pytest.fixture
def readbacks(monkeypatch):
    """The shapes of what is read back within runs."""
    seen, read = [], Replayer.download
    monkeypatch.setattr(Replayer, "download", lambda self, x: seen.append(x.shape) or read(self, x))
    return seen


def sign_branch():
    nodes = [
        node("ReduceSum", "x", "total", keepdims=0),
        node("Greater", "total zero", "positive"),
        branch("positive", node("Relu", "x", "a"), node("Concat", "x x", "a", axis=0), "chosen"),
        node("Neg", "chosen", "y"),
    ]
    return build(nodes, {"x": (FLOAT, [3])}, constants={"zero": FLOAT(0)})


def test_if_reads_back_only_its_condition(device, readbacks):
    worker = wr.Worker(wr.load(proto := sign_branch()), device=device, host_fallback=False)
    for x in (floats(1, -2, 3), floats(1, -9, 3), floats(5, 6, -7)):
        assert_same(worker.run(x)["y"], oracle(proto, {"x": x})[0])
    assert readbacks == [()] * 3
    check_everywhere(proto, {"x": floats(1, -9, 3)}, device)


def test_if_on_a_shape_stays_in_the_plan(device, readbacks):
    nodes = [
        node("Relu", "x", "r"),
        node("Size", "r", "size"),
        node("Less", "size four", "small"),
        branch("small", node("Identity", "x", "a"), node("Add", "r x", "b"), "chosen"),
        branch("small", node("Shape", "x", "c"), node("Identity", "rows", "d"), "shape"),
        node("Reshape", "chosen shape", "y"),
    ]
    proto = build(nodes, {"x": (FLOAT, ["n"])}, constants={"four": 4, "rows": ints(2, -1)})
    for length in (3, 6):
        check_everywhere(proto, {"x": noise(length)}, device)
    worker = wr.Worker(wr.load(proto), device=device)
    assert not readbacks and len(latest_run(worker.storage).prepared.program.segments) == 1
    assert wr.plan(wr.load(proto), {"x": [6]}).peak_bytes > 0


def test_a_constant_condition_drops_the_other_branch(device):
    nodes = [branch("yes", node("Relu", "x", "a"), node("Mystery", "x", "b"))]
    worker = wr.Worker(wr.load(build(nodes, {"x": noise(3)}, constants={"yes": TRUE})))
    assert [layer.op_type for layer in worker.storage.layers if layer.op_type == "If"] == []
    assert_same(worker.run(floats(1, -2, 3))["y"], floats(1, 0, 3))


def test_branches_may_return_their_own_weights_of_one_name(device):
    first, second = (body([], {}, {"w": noise(2000)}, w=noise(2000, seed=s)) for s in (1, 2))
    nodes = [node("If", "c", "a", then_branch=first, else_branch=second), node("Neg", "a", "y")]
    proto = build(nodes, {"c": TRUE})
    for seed, c in ((1, True), (2, False)):
        check_everywhere(proto, {"c": np.array(c)}, device, [-noise(2000, seed=seed)])


def recurrence(width=32, scan_output=True):
    """state = tanh(state @ w + x), with a weight inside the body and one capture."""
    nodes = [
        node("MatMul", "s w", "p"),
        node("Add", "p x", "q"),
        node("Tanh", "q", "next"),
        node("Identity", "go", "again"),
        node("Neg", "next", "row"),
    ]
    outputs = "again next row" if scan_output else "again next"
    inner = body(nodes, {**COUNTERS, "s": (FLOAT, ANY)}, outputs, w=noise(width, width) / width)
    names = "y rows" if scan_output else "y"
    inputs = {"n": (np.int64, []), "x": noise(2, width)}
    return build([node("Loop", "n _ x", names, body=inner)], inputs, names)


@pytest.mark.parametrize("trips", [1, 5])
def test_a_counted_loop_reads_nothing_back(device, readbacks, trips):
    check_everywhere(recurrence(), {"n": np.array(trips), "x": noise(2, 32)}, device)
    assert not readbacks


def test_a_loop_of_no_rounds(device):
    nodes = [node("Neg", "s", "t"), node("Abs", "s", "u")]
    outputs = {"go": TRUE, "t": noise(3), "u": noise(3)}
    loop = node("Loop", "n c x", "y z", body=body(nodes, {**COUNTERS, "s": noise(3)}, outputs))
    for n, c in ((0, True), (4, False)):
        inputs = {"n": np.array(n), "c": np.array(c), "x": noise(3)}
        check_everywhere(build([loop], inputs, "y z"), inputs, device)


def test_a_while_loop_whose_state_grows(device):
    nodes = [
        node("Cast", "i", "f", to=1),
        node("Add", "x f", "more"),
        node("Concat", "s more", "longer", axis=0),
        node("ReduceSum", "longer", "total", keepdims=0),
        node("Less", "total limit", "again"),
    ]
    inner = body(nodes, {**COUNTERS, "s": (FLOAT, ANY)}, "again longer total f", limit=FLOAT(60))
    loop = node("Loop", "_ c x", "y totals numbers", body=inner)
    inputs = {"c": TRUE, "x": floats(1, 2)}
    check_everywhere(build([loop], inputs, "y totals numbers"), inputs, device)


def test_nested_subgraphs_capture_from_every_level(device):
    odd = branch("is_odd", node("Mul", "s x", "a"), node("Add", "s scaled", "a"), "next")
    nodes = [node("Mod", "i two", "rest"), node("Cast", "rest", "is_odd", to=9), odd]
    inner = body(nodes, {**COUNTERS, "s": (FLOAT, ANY)}, "go next", two=2)
    nodes = [node("Add", "t x", "scaled"), node("Loop", "three _ t", "u", body=inner)]
    outer = body(nodes, {"j": (np.int64, []), "on": TRUE, "t": (FLOAT, ANY)}, "on u")
    loop = node("Loop", "three _ x", "y", body=outer)
    proto = build([loop], {"x": noise(5)}, constants={"three": 3})
    check_everywhere(proto, {"x": noise(5)}, device)


def test_weights_upload_once_and_memory_stays_level(fresh_device):
    model = wr.load(recurrence(64, scan_output=False).SerializeToString())
    worker = wr.Worker(model, device=fresh_device, takeover_weights=True)
    assert worker.stats.weight_bytes == 64 * 64 * 4
    assert len(model_data(model).without_weights().SerializeToString()) < 1000
    worker.run({"n": np.array(70), "x": noise(2, 64)})
    before = worker.stats
    worker.run({"n": np.array(500), "x": noise(2, 64)})
    after = worker.stats
    assert after.dispatches >= 500
    assert (after.buffers_created, after.peak_bytes) == (before.buffers_created, before.peak_bytes)


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_an_interrupt_ends_an_endless_loop(backend, interruptible):
    worker = wr.Worker(wr.load(proto := recurrence(scan_output=False)), backend=backend)
    inputs = {"n": np.array(2), "x": noise(2, 32)}
    worker.run(inputs)
    ended = threading.Event()

    def press_ctrl_c():
        # Again if need be, since Python drops an interrupt that lands in a finalizer.
        pause = 0.2
        while not ended.wait(pause):
            _thread.interrupt_main()
            pause = 30

    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            worker.run({**inputs, "n": np.array(2**63 - 1)})
    finally:
        ended.set()
    assert_same(worker.run(inputs)["y"], oracle(proto, inputs)[0])


def test_a_hand_written_loop_with_a_plan(device):
    proto, inputs = recurrence(), {"n": np.array(3), "x": noise(2, 32)}
    proto.graph.node.insert(0, node("Relu", "raw", "x"))
    proto.graph.input[1].name, inputs["raw"] = "raw", inputs.pop("x")
    with wr.ModelStorage() as storage:
        storage.prepare_storage(wr.load(proto), {}, device=device)
        for name, array in inputs.items():
            storage.set_input(name, array)
        storage.dispose_on_execute()
        for layer in storage.layers:
            storage.prepare_layer(layer)
            storage.execute(layer)
            storage.dispose_after_layer(layer)
            storage.post_layer_cleanup()
        for name, expected in zip(("y", "rows"), oracle(proto, inputs), strict=True):
            assert_same(storage.peek_tensor(name).numpy(), expected)


def test_a_subgraphs_host_layers_and_refusals_are_listed(quiet_fallback):
    text = [node("Cast", "x", "t", to=8, name="to"), node("Cast", "t", "a", to=1, name="back")]
    plain = body([node("Neg", "x", "b")], {}, "b")
    inputs = {"c": TRUE, "x": floats(1.5)}

    def model(nodes):
        both = {"then_branch": body(nodes, {}, "a"), "else_branch": plain}
        return wr.load(build([node("If", "c", "y", name="if", **both)], inputs))

    worker = wr.Worker(model(text))
    assert [x.name for x in worker.host_layers] == ["if/then_branch/to", "if/then_branch/back"]
    assert_same(worker.run(inputs)["y"], floats(1.5))
    with pytest.raises(wr.UnsupportedError, match="if/then_branch/to"):
        wr.Worker(model(text), host_fallback=False)
    with pytest.raises(wr.UnsupportedError, match=r"Mystery \('if/then_branch/Mystery_0'\)"):
        wr.Worker(model([node("Mystery", "x", "a")]))


def test_faults_in_a_body_name_its_layer(device):
    inner = body([node("Gather", "x i", "row", name="pick")], COUNTERS, "go row")
    inputs = {"n": np.array(4), "x": noise(3)}
    proto = build([node("Loop", "n _", "y", body=inner, name="loop")], inputs)
    with pytest.raises(wr.InputError, match=r"loop/body/pick.*out of range"):
        wr.Worker(wr.load(proto), device=device).run(inputs)
    del proto.graph.node[0].attribute[0].g.input[0]
    proto.graph.node[0].attribute[0].g.node[0].input[1] = "go"
    with pytest.raises(wr.ModelError, match="its body has 1 inputs"):
        wr.Worker(wr.load(proto), device=device)


def running_sum(shape=ANY):
    nodes = [node("Add", "s row", "next"), node("Mul", "next row", "out")]
    return body(nodes, {"s": (FLOAT, shape), "row": (FLOAT, shape)}, "next out")


@given(st.integers(-3, 2), st.integers(-3, 2), st.integers(0, 1), st.integers(0, 1))
def test_scan(device, input_axis, output_axis, input_direction, output_direction):
    x = noise(2, 3, 4)
    inputs = {"first": x.sum(input_axis), "x": x}
    attributes = {
        "scan_input_axes": [input_axis],
        "scan_output_axes": [output_axis],
        "scan_input_directions": [input_direction],
        "scan_output_directions": [output_direction],
    }
    scan = node("Scan", "first x", "y z", body=running_sum(), num_scan_inputs=1, **attributes)
    check_everywhere(build([scan], inputs, "y z"), inputs, device)


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_of_opset_8_with_lengths(device, direction):
    inputs = {"lengths": ints(4, 1, 3), "first": noise(3, 2), "x": noise(3, 4, 2)}
    attributes = {"body": running_sum([2]), "num_scan_inputs": 1, "directions": [direction]}
    scan = node("Scan", "lengths first x", "y z", **attributes)
    check_everywhere(build([scan], inputs, "y z", opset=8), inputs, device)


@given(st.sampled_from([None, 2, (1, 0, 4)]), st.integers(-2, 2), st.integers(-2, 1))
def test_sequence_operators(device, split, position, erased):
    inputs = {"x": noise(2, 5), "at": np.array(position), "gone": np.array(erased)}
    nodes = [
        node("SplitToSequence", "x" if split is None else "x split", "parts", axis=-1),
        node("SequenceInsert", "parts x at", "more"),
        node("SequenceErase", "more gone", "fewer"),
        node(
            "SequenceMap",
            "fewer",
            "mapped",
            body=body([node("Neg", "a", "b")], {"a": (FLOAT, ANY)}, {"b": (FLOAT, ANY)}),
        ),
        node("ConcatFromSequence", "mapped", "joined", axis=1),
        node("SequenceAt", "more at", "one"),
        node("SequenceConstruct", "x x", "pair"),
        node("ConcatFromSequence", "pair", "stacked", axis=-1, new_axis=1),
        node("SequenceLength", "fewer", "length"),
    ]
    constants = {} if split is None else {"split": split}
    proto = build(nodes, inputs, "mapped joined one stacked length", constants)
    check_everywhere(proto, inputs, device)


def test_a_sequence_built_in_a_loop_stays_on_the_device(fresh_device, readbacks):
    nodes = [node("Gather", "x i", "row"), node("SequenceInsert", "s row", "longer")]
    inner = body(nodes, COUNTERS, "go longer")
    inner.input.append(helper.make_tensor_sequence_value_info("s", 1, None))
    nodes = [
        node("SequenceEmpty", "", "empty"),
        node("Loop", "n _ empty", "rows", body=inner),
        node("ConcatFromSequence", "rows", "y", axis=0, new_axis=1),
    ]
    inputs = {"n": np.array(6), "x": noise(6, 3)}
    proto = build(nodes, inputs)
    check(proto, inputs, fresh_device)
    assert not readbacks and fresh_device.stats.activation_bytes == 0


def test_sequences_and_optionals_as_inputs_and_outputs(device):
    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None))
    taken = body([node("OptionalGetElement", "maybe", "a")], {}, "a")
    made = body([node("SequenceConstruct", "x", "b")], {}, "b")
    nodes = [
        node("OptionalHasElement", "maybe", "has"),
        node("If", "has", "items", then_branch=taken, else_branch=made),
        node("ConcatFromSequence", "items", "y", axis=0),
        node("Identity", "maybe", "same"),
    ]
    proto = build(nodes, {"x": floats(9)}, "y items same")
    proto.graph.input.add(name="maybe", type=helper.make_optional_type_proto(sequence))
    x, items = floats(9), [floats(1, 2), floats(3)]
    check_everywhere(proto, {"x": x, "maybe": items}, device, [floats(1, 2, 3), items, items])
    check_everywhere(proto, {"x": x, "maybe": None}, device, [x, [x], None])
    check_everywhere(proto, {"x": x}, device, [x, [x], None])
    worker = wr.Worker(wr.load(proto), device=device)
    with pytest.raises(wr.InputError, match="is a sequence, not ndarray"):
        worker.run({"x": x, "maybe": x})
    with pytest.raises(wr.InputError, match=r"maybe\[1\]' has the type int64"):
        worker.run({"x": x, "maybe": [x, ints(1)]})
    with pytest.raises(wr.InputError, match=r"ConcatFromSequence.*the sequence is empty"):
        worker.run({"x": x, "maybe": []})


def test_a_trace_covers_each_round(device):
    worker = wr.Worker(wr.load(recurrence()), device=device)
    trace = worker.trace({"n": np.array(3), "x": noise(2, 32)})
    assert [layer.op_type for layer in trace.layers].count("MatMul") == 3
    assert sum(tensor.name.endswith("body/next") for tensor in trace.tensors) >= 3


def test_a_branch_may_compute_an_axis_from_shapes_through_floats(device):
    longest = body([node("Cast", "s", "f", to=1), node("TopK", "f one", "v at")], {}, "at")
    last = body([node("Identity", "one", "o")], {}, "o")
    nodes = [
        node("Shape", "x", "s"),
        node("Size", "x", "size"),
        node("Less", "size limit", "small"),
        node("If", "small", "axes", then_branch=longest, else_branch=last),
        node("ReduceSum", "x axes", "y"),
    ]
    proto = build(nodes, {"x": (FLOAT, ["n", "m"])}, constants={"limit": 50, "one": ints(1)})
    check_everywhere(proto, {"x": noise(3, 2)}, device)


def test_a_branch_too_long_for_the_plan_around_it(device, readbacks):
    chain = [node("Softmax", f"v{i}", f"v{i + 1}") for i in range(70)]
    both = {"then_branch": body(chain, {}, "v70"), "else_branch": body([], {}, "w", w=FLOAT(1))}
    nodes = [node("Relu", "x", "v0"), node("If", "c", "a", **both), node("Add", "a v0", "y")]
    inputs = {"c": TRUE, "x": noise(5)}
    proto = build(nodes, inputs)
    check_everywhere(proto, inputs, device, [FLOAT(0.2) + np.maximum(inputs["x"], 0)])
    assert not readbacks
