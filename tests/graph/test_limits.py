"""Past a stated limit, a model is refused before anything large is made."""

import contextlib
import re
import tracemalloc

import numpy as np
import onnx
import pytest
from graphs import assert_same, build, check, floats, ints, node, noise, oracle, run, single
from onnx import helper, numpy_helper
from processes import ROOT, script

import wgpu_runtime as wr
from wgpu_runtime import limits
from wgpu_runtime.compiler import folding
from wgpu_runtime.graph import validation
from wgpu_runtime.limits import MAX_NESTING, MAX_RANK

X = noise(3)
IMPORTS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]


@contextlib.contextmanager
def refused(error, message):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_the_docs_state_each_limit():
    page = (ROOT / "docs/limits.md").read_text("utf-8")
    stated = set(re.findall(r"^\|[^|]+\| ([\d,]+(?: [GM]iB)?) \|", page, re.MULTILINE))
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            forms = {f"{value:,}", f"{value >> 20} MiB", f"{(value + 1) >> 30} GiB"}
            assert forms & stated, name


def test_a_rank_past_the_limit_is_refused_wherever_it_arises():
    deep = np.zeros((1,) * (MAX_RANK + 1), np.float32)
    doubling = [node("Gather", f"t{i} t{i}", f"t{i + 1}") for i in range(60)]
    for proto, name in [
        (build([node("Neg", "x", "y")], {"x": deep}), "x"),
        (build([node("Neg", "w", "y")], {}, constants={"w": deep}), "w"),
        (build([node("Reshape", "x s", "y")], {"x": X}, "y", {"s": np.array(deep.shape)}), "y"),
        (build(doubling, {"t0": (np.int64, (1, 1))}, "t60"), "t4"),
    ]:
        with refused(wr.UnsupportedError, rf"'{name}'.* has rank 17, and the limit is 16"):
            wr.load(proto)
    model = wr.load(
        build([node("Reshape", "x s", "y")], {"x": (np.float32, None), "s": (np.int64, ("n",))})
    )
    for backend in ("gpu", "cpu"):
        worker = wr.Worker(model, backend=backend)
        for inputs in ({"x": deep, "s": [1]}, {"x": floats(1), "s": deep.shape}):
            with pytest.raises(wr.UnsupportedError, match="has rank 17, and the limit is 16"):
                worker.run(inputs)


SHAPE = (2, 1, 2, 3, 2, 1, 2, 2, 1, 2, 1, 2, 2, 1, 2, 2)
DEEP, AXES = noise(*SHAPE), np.arange(MAX_RANK)
PLACES = np.abs(noise(*SHAPE, dtype=np.int64) % 2)


@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes"),
    [
        ("Transpose", (), {"perm": AXES[::-1]}),
        ("Add", (noise(*SHAPE[:-2], 1, 2),), {}),
        ("Concat", (DEEP,), {"axis": 7}),
        ("Slice", (AXES * 0 - 1, AXES * 0 - 9, AXES, AXES * 0 - 1), {}),
        ("Tile", (AXES % 3 // 2 + 1,), {}),
        ("Pad", (np.arange(2 * MAX_RANK) % 7 // 6,), {"mode": "edge"}),
        ("ReduceSum", (AXES[::2],), {}),
        ("ArgMax", (), {"axis": 3}),
        ("Softmax", (), {"axis": 3}),
        ("CumSum", (np.int64(3),), {}),
        ("TopK", (ints(2),), {"axis": 3, "outputs": 2}),
        ("MatMul", (noise(*SHAPE[:-3], 3, 2, 2),), {}),
        ("Gather", (ints(2, 0),), {"axis": 3}),
        ("GatherElements", (PLACES,), {"axis": 3}),
        ("GatherND", (np.array([SHAPE]) - 1,), {}),
        ("ScatterElements", (PLACES, DEEP), {"axis": 3, "reduction": "add"}),
        ("NonZero", (), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_highest_rank_works(hardware_device, op_type, arrays, attributes):
    """The input is transposed first, so that its axes cannot be merged."""
    proto, inputs = single(op_type, DEEP, *arrays, constant=range(1, 5), **attributes)
    proto.graph.node.insert(0, node("Transpose", "reversed", "x0"))
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("reversed", 1, SHAPE[::-1]))
    check(proto, {"reversed": inputs["x0"].T.copy()}, hardware_device)


def nested_ifs(depth):
    """Built in place, since copying recurses."""
    proto = build([], {"x": X, "go": np.array(True)}, "y0")
    graph = proto.graph
    for level in range(depth):
        choice = graph.node.add(op_type="If", input=["go"], output=[f"y{level}"])
        other, graph = (
            choice.attribute.add(name=name, type=5).g for name in ("else_branch", "then_branch")
        )
        other.node.append(node("Abs", "x", "other"))
        other.output.add(name="other")
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(node("Neg", "x", f"y{depth}"))
    return proto


def test_subgraphs_nest_up_to_the_limit(tmp_path):
    inputs = {"x": X, "go": np.array(True)}
    wr.load(nested_ifs(MAX_NESTING)).save(tmp_path / "m.onnx")
    for backend in ("gpu", "cpu"):
        assert_same(wr.Worker(wr.load(tmp_path / "m.onnx"), backend=backend).run(inputs)["y0"], -X)
    with refused(wr.UnsupportedError, "nests subgraphs 25 deep, and the limit is 24"):
        wr.load(nested_ifs(MAX_NESTING + 1).SerializeToString())
    with refused(wr.UnsupportedError, "nested too deeply.*may be 24 deep"):
        wr.load(nested_ifs(60).SerializeToString())


def test_nesting_that_would_overflow_the_c_stack_is_refused():
    script("""
        import pytest
        import wgpu_runtime as wr
        from graph.test_limits import nested_ifs

        with pytest.raises(wr.UnsupportedError, match="10,000 deep"):
            wr.load(nested_ifs(10_000))
    """)


def test_types_nest_up_to_the_limit():
    nodes = [node("Optional", f"t{i}", f"t{i + 1}") for i in range(200)]
    with refused(wr.UnsupportedError, "'t9' nests sequences.* 9 deep, and the limit is 8"):
        wr.load(build(nodes, {"t0": X}, "t200"))
    proto = build([node("Identity", "x", "y")], {"x": X})
    declared = proto.graph.input[0].type
    for _ in range(500):
        declared = declared.sequence_type.elem_type
    declared.tensor_type.elem_type = 1
    with refused(wr.UnsupportedError, "500 deep, and the limit is 8"):
        wr.load(proto)


def test_the_node_count_includes_subgraphs(monkeypatch):
    monkeypatch.setattr(validation, "MAX_NODES", 10)
    wr.load(nested_ifs(4))
    with refused(wr.UnsupportedError, "has 11 nodes, and the limit is 10"):
        wr.load(nested_ifs(5))


def calling(*bodies):
    """The model calls F0. Each body is the nodes of the next function, from a to b."""
    proto = build([node("F0", "x", "y", domain="local")], {"x": X})
    for index, body in enumerate(bodies):
        function = helper.make_function("local", f"F{index}", ["a"], ["b"], body, IMPORTS)
        proto.functions.append(function)
    return proto


def call(index, given="a", made="b", **attributes):
    return node(f"F{index}", given, made, domain="local", **attributes)


def doubling(levels, *last):
    return calling(*([call(i + 1, "a", "c"), call(i + 1, "c")] for i in range(levels)), last)


def test_functions_that_expand_without_bound_are_refused():
    negate = node("Neg", "a", "b")
    assert_same(run(doubling(5, negate), {"x": X})[0], X)
    with refused(wr.UnsupportedError, "inlined, has 3,221,225,471 nodes.*limit is 1,000,000"):
        wr.load(doubling(30, negate))
    with refused(wr.UnsupportedError, "5,001 nested calls, and the limit is 100"):
        wr.load(calling(*([call(i + 1)] for i in range(5000)), [negate]))
    constant = node("Constant", "", "w", value=numpy_helper.from_array(noise(1 << 18)))
    with refused(wr.UnsupportedError, r"4,29\d,\d+,\d+ bytes of nodes.*limit is 2,147,483,647"):
        wr.load(doubling(12, constant, negate))
    for bodies in ([[call(0)]], [[call(1)], [negate, call(0, "b", "c")]]):
        with refused(wr.ModelError, "calls itself"):
            wr.load(calling(*bodies))


def test_functions_cannot_nest_subgraphs_past_the_limit():
    def wrapped(index):
        then, other = (
            helper.make_graph([inner], "branch", [], [onnx.ValueInfoProto(name="r")])
            for inner in (call(index + 1, "a", "r"), node("Abs", "a", "r"))
        )
        return [node("If", "a", "b", then_branch=then, else_branch=other)]

    with refused(wr.UnsupportedError, "inlined, nests subgraphs 25 deep"):
        wr.load(calling(*map(wrapped, range(50)), [node("Neg", "a", "b")]))


def test_sparse_weights_count_as_dense():
    proto = build([], {}, "w")
    parts = numpy_helper.from_array(floats(1), "w"), numpy_helper.from_array(ints(0))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (1 << 20, 1 << 20)))
    with refused(wr.UnsupportedError, r"'w'.*4,398,046,511,104 bytes.*limit is 2,147,483,648"):
        wr.load(proto)


N = 100_000
COLUMN, ROW, ONE = np.ones((N, 1), "f4"), np.ones((1, N), "f4"), np.ones((1, 1, 1, 1), "f4")
EXPLOSIONS = [
    ("ConstantOfShape", (ints(N, N),), {}),
    ("ConstantOfShape", (ints(1 << 40, 1 << 40),), {}),
    ("Expand", (COLUMN, ints(N)), {}),
    ("Tile", (ints(1), ints(N * N)), {}),
    ("Range", (np.int64(0), np.int64(N * N), np.int64(1)), {}),
    ("Range", (np.float32(0), np.float32(1), np.float32(1e-10)), {}),
    ("Pad", (ONE, ints(0, 0, 0, 0, 0, 0, N, N)), {}),
    ("CenterCropPad", (ONE, ints(1, 1, N, N)), {}),
    ("OneHot", (np.zeros(N, "i8"), np.int64(N), floats(0, 1)), {}),
    ("Resize", (ONE, None, floats(1, 1, N, N)), {}),
    ("Resize", (ONE, None, None, ints(1, 1, N, N)), {}),
    ("Add", (COLUMN, ROW), {}),
    ("Where", (COLUMN > 0, ROW, ROW), {}),
    ("MatMul", (COLUMN, ROW), {}),
    ("MatMul", (COLUMN[:, :0], ROW[:0]), {}),
    ("Gemm", (COLUMN, ROW), {}),
    ("Einsum", (COLUMN, ROW), {"equation": "ij,jk->ik"}),
    ("Gather", (ROW, np.zeros(N, "i8")), {}),
    ("GatherND", (ROW, np.zeros((N, 1), "i8")), {}),
    ("Concat", (ROW,) * 6000, {"axis": 0}),
    ("ReduceSum", (np.ones((0, N, N), "f4"), ints(0)), {}),
    ("Conv", (ONE, ONE), {"pads": [N] * 4}),
    ("ConvTranspose", (noise(1, 1, 2, 2), ONE), {"strides": [N, N]}),
    ("MaxUnpool", (ONE, 0 * ONE.astype("i8"), ints(1, 1, N, N)), {"kernel_shape": [1, 1]}),
    ("Col2Im", (ONE[0], ints(N, N), ints(1, 1)), {"strides": [N, N]}),
    ("AffineGrid", (noise(1, 2, 3), ints(1, 1, N, N)), {}),
    ("HannWindow", (np.int64(N * N),), {}),
    ("DFT", (ONE[0], np.int64(N * N)), {}),
]


@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes"), EXPLOSIONS, ids=[case[0] for case in EXPLOSIONS]
)
def test_a_huge_result_of_constants_is_refused(hardware_device, op_type, arrays, attributes):
    names = {id(array): f"x{index}" for index, array in enumerate(arrays) if array is not None}
    constants = {names[id(array)]: array for array in arrays if array is not None}
    inputs = " ".join(names.get(id(array), "_") for array in arrays)
    nodes = [node(op_type, inputs, "y", name="huge", **attributes)]
    model = wr.load(build(nodes, {}, constants=constants))
    for options in ({"device": hardware_device}, {"backend": "cpu"}):
        for optimize in (True, False):
            with refused(wr.OutOfMemoryError, r"'huge'.* [\d,]{13,} bytes.* [\d,]{11,}"):
                wr.Worker(model, optimize=optimize, **options).run({})


def test_a_huge_value_that_derives_from_shapes_is_refused():
    nodes = [
        node("Size", "x", "size"),
        node("Mul", "size size", "square"),
        node("Range", "zero square one", "y"),
    ]
    proto = build(nodes, {"x": (np.float32, ("n",))}, constants={"zero": 0, "one": 1})
    worker = wr.Worker(model := wr.load(proto))
    for use in (lambda: worker.run(ROW[0]), lambda: wr.plan(model, {"x": (N,)})):
        with refused(wr.OutOfMemoryError, r"'y'.*80,000,000,000 bytes.*2,147,483,648"):
            use()
    assert worker.run(X)["y"].tolist() == list(range(9))


def test_a_constant_too_large_to_fold_is_computed_on_the_device(software_device):
    nodes = [node("Range", "zero end one", "all"), node("Gather", "all ids", "y")]
    constants = {"zero": np.int32(0), "one": np.int32(1), "end": np.int32(17 << 20)}
    model = wr.load(build(nodes, {"ids": ints(0, 0)}, constants=constants))
    with wr.Worker(model, device=software_device, host_fallback=False) as worker:
        assert worker.run(ints(5, -1))["y"].tolist() == [5, (17 << 20) - 1]
        assert worker.stats.weight_bytes < 1024 and worker.stats.dispatches == 2


def test_folding_stops_at_its_total(monkeypatch, software_device):
    monkeypatch.setattr(folding, "MAX_TOTAL_FOLDED_BYTES", 100_000)
    nodes = [node("Expand", "w shape", "c0")]
    nodes += [node("Softmax", f"c{i}", f"c{i + 1}") for i in range(10)]
    proto = build(nodes, {}, "c10", {"w": noise(4), "shape": ints(2000, 4)})
    with wr.Worker(wr.load(proto), device=software_device, host_fallback=False) as worker:
        assert_same(worker.run({})["c10"], oracle(proto, {})[0])
        assert len(worker.storage.layers) == 8


def test_a_tensor_that_no_cut_could_fit_is_refused_at_once(hardware_device):
    nodes = [node("BlackmanWindow", "n", "window"), node("Relu", "window", "y")]
    inputs = {"n": np.int64(1 << 40)}
    with refused(wr.OutOfMemoryError, "BlackmanWindow"):
        wr.Worker(wr.load(build(nodes, inputs)), device=hardware_device).run(inputs)


def test_a_host_without_memory_is_our_error_and_the_worker_lives(hardware_device, monkeypatch):
    def fail(*_):
        raise MemoryError("Unable to allocate")

    inputs = {"x": np.float32([-1, 2])}
    worker = wr.Worker(wr.load(build([node("Relu", "x", "y")], inputs)), device=hardware_device)
    with monkeypatch.context() as patch:
        patch.setattr("wgpu_runtime.runtime.storage.read_back", fail)
        with pytest.raises(wr.OutOfMemoryError, match="host has no memory"):
            worker.run(inputs)
    assert worker.run(inputs)["y"].tolist() == [0, 2]
