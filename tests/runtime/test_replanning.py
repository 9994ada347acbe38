"""Plans that are made from earlier plans, and steps that share their recording."""

import dataclasses
import itertools
import pickle
import random
from collections import defaultdict
from unittest import mock

import node_cases
import numpy as np
import onnx
import onnx.compose
import pytest
from graphs import assert_same, build, floats, ints, node, noise, oracle
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.numpy_helper import to_array
from ops.control.test_control_flow import branch
from samples import MINILM, mlp, mlp_output, mlp_proto

import wgpu_runtime as wr
from wgpu_runtime import symbolic
from wgpu_runtime.compiler.program import Options, compile_program
from wgpu_runtime.dtypes import stand_in
from wgpu_runtime.gpu.target import Target
from wgpu_runtime.ops import Value, registry
from wgpu_runtime.ops.elementwise.kernel import apply
from wgpu_runtime.ops.registry import Operator
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime import latest_run
from wgpu_runtime.runtime.plan_cache import abstract
from wgpu_runtime.runtime.planner import Bindings, Planner
from wgpu_runtime.runtime.replay import bind
from wgpu_runtime.runtime.weights import Weights

FLOAT = np.float32
LENGTHS = {
    "growing": range(24),
    "shrinking": range(24, -1, -1),
    "shuffled": random.Random(0).choices([0, 1, 2, 3, 4, 5, 8, 31, 32, 33, 39], k=24),
}


class Replanner:
    """Plans a model of one segment without a device, and checks each plan against an oracle.

    That is a new planner, for a program whose layers share no calls and so no recordings.
    """

    def __init__(self, model, optimize=True, software=False, float64=False):
        self.model = model if isinstance(model, wr.Model) else wr.load(model)
        self.target = Target(software=software, float64=float64)
        options = Options(True, False, optimize, "float32", float64)
        self.program = compile_program(self.model, list(self.model.outputs), options)
        with mock.patch("wgpu_runtime.compiler.program.key_of", lambda value: object()):
            twin = pickle.loads(pickle.dumps(self.model))
            self.unshared = compile_program(twin, list(twin.outputs), options)
        self.planner = self.new_planner(self.program)

    def new_planner(self, program):
        (segment,) = program.segments
        bindings = Bindings((None,) * len(segment.imports))
        return Planner(program, segment, bindings, self.target, Weights())

    def plan(self, inputs, check=True):
        (segment,) = self.program.segments
        imports = {
            name: Value(x if name in segment.by_value else stand_in(x.shape, x.dtype))
            for name, x in ((name, inputs[name]) for name in segment.imports)
        }
        plan = self.planner.plan(imports)
        if check:
            oracle = self.new_planner(self.unshared)
            assert description(plan) == description(oracle.plan(imports))
            assert oracle.recorded == len(segment.steps)
            assert_apart(plan)
        return plan


def description(plan):
    """All of a plan but its layout, in a form that `==` compares."""
    return {
        "lifetimes": [slot[:2] for slot in plan.slots],
        "sizes": plan.sizes,
        "slots": plan.layer_slots,
        "dispatches": [[x[:6] + x[7:] for x in each.dispatches] for each in plan.recordings],
        "results": [([x.spec for x in each.results], each.allocations) for each in plan.recordings],
        "uploads": key_of(dict(sorted(plan.uploads.items()))),
        "exports": {name: (key_of(x.host), x.spec) for name, x in plan.exports.items()},
        "names": (dict(plan.slot_of), dict(plan.users)),
    }


def assert_apart(plan):
    inner = [
        pair for pair in zip(plan.slots, plan.sizes, strict=True) if pair[0].buffer is not None
    ]
    for slot, size in inner:
        assert slot.offset + size <= plan.buffer_sizes[slot.buffer]
    for (a, a_size), (b, b_size) in itertools.combinations(inner, 2):
        if a.first <= b.last and b.first <= a.last and a.buffer == b.buffer:
            assert a.offset + a_size <= b.offset or b.offset + b_size <= a.offset


def decoder(blocks=3, spelled_out=False):
    """`spelled_out` has the cache's Concat and the shape arithmetic of a plain export."""
    nodes = [
        node("Shape", "key0", "past_shape"),
        node("Gather", "past_shape two", "start"),
        node("Shape", "x0", "x_shape"),
        node("Gather", "x_shape one", "count"),
        node("Add", "start count", "stop"),
        node("Range", "start stop one", "range"),
        node("Unsqueeze", "range first", "positions"),
    ]
    weights = {"one": np.int64(1), "two": np.int64(2), "first": ints(0), "heads": ints(1, -1, 2, 8)}
    weights |= {"cos": noise(300, 4), "sin": noise(300, 4, seed=1), "flat": ints(1, -1, 16)}
    inputs, outputs = {"x0": (FLOAT, (1, "n", 16))}, [f"x{blocks}"]
    for i in range(blocks):
        nodes += [
            node("MatMul", f"x{i} w{i}", f"p{i}"),
            node("Reshape", f"p{i} heads", f"h{i}"),
            node("Transpose", f"h{i}", f"v{i}", perm=[0, 2, 1, 3]),
            node("RotaryEmbedding", f"v{i} cos sin positions", f"k{i}", name=f"rotary{i}"),
        ]
        if spelled_out:
            nodes += [
                node("Concat", f"key{i} k{i}", f"new_key{i}", axis=2),
                node("Concat", f"value{i} v{i}", f"new_value{i}", axis=2),
                node("Shape", f"new_value{i}", f"shape{i}"),
                node("Expand", f"new_key{i} shape{i}", f"all{i}"),
                node("Attention", f"k{i} all{i} new_value{i}", f"a{i}"),
            ]
        else:
            results = f"a{i} new_key{i} new_value{i}"
            nodes += [node("Attention", f"k{i} k{i} v{i} _ key{i} value{i}", results)]
        nodes += [
            node("Transpose", f"a{i}", f"t{i}", perm=[0, 2, 1, 3]),
            node("Reshape", f"t{i} flat", f"m{i}"),
            node("Add", f"m{i} x{i}", f"x{i + 1}"),
        ]
        weights[f"w{i}"] = noise(16, 16, seed=i) / 4
        inputs |= dict.fromkeys((f"key{i}", f"value{i}"), (FLOAT, (1, 2, "past", 8)))
        outputs += [f"new_key{i}", f"new_value{i}"]
    return build(nodes, inputs, " ".join(outputs), weights, 23)


def decoder_inputs(past, blocks=3, tokens=1):
    names = [f"{kind}{i}" for i in range(blocks) for kind in ("key", "value")]
    cache = {name: noise(1, 2, past, 8, seed=seed) for seed, name in enumerate(names)}
    return {"x0": noise(1, tokens, 16), **cache}


def forks():
    """Its branch, what is overwritten and whether a slice is a view all depend on the length."""
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Mod", "rows two", "odd"),
        node("Cast", "odd", "is_odd", to=9),
        node("Exp", "x", "e"),
        branch("is_odd", node("Identity", "e", "same"), node("Neg", "e", "negated"), "picked"),
        node("Softmax", "picked", "soft"),
        node("Slice", "e zero two", "head"),
        node("Concat", "soft head", "y", axis=0),
        node("Mul", "rows two", "twice"),
    ]
    return build(nodes, {"x": (FLOAT, ("n", 6))}, "y twice", {"two": ints(2), "zero": ints(0)})


def shaped_by_value():
    nodes = [node("Tile", "x times", "tiled"), node("Relu", "tiled", "y")]
    return build(nodes, {"x": (FLOAT, (2, 3)), "times": (np.int64, (2,))})


MODELS = {
    "decoder": (decoder, decoder_inputs),
    "plain decoder": (lambda: decoder(spelled_out=True), decoder_inputs),
    "prompts": (decoder, lambda n: decoder_inputs(n // 2, tokens=n % 5 + 1)),
    "mlp": (mlp_proto, lambda n: {"x": noise(n, 32)}),
    "forks": (forks, lambda n: {"x": noise(n, 6)}),
    "by value": (shaped_by_value, lambda n: {"x": noise(2, 3), "times": ints(n, 1 + n % 2)}),
}


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("name", MODELS)
def test_each_plan_is_that_of_a_plain_recording(name, lengths):
    make, inputs_for = MODELS[name]
    for is_tuned in (False, True):
        replanner = Replanner(make(), optimize=is_tuned, software=is_tuned)
        for length in LENGTHS[lengths]:
            replanner.plan(inputs_for(length))


@pytest.mark.parametrize("name", ["decoder", "plain decoder", "forks", "by value"])
def test_revised_plans_give_the_right_values(device, name):
    make, inputs_for = MODELS[name]
    proto = make()
    with wr.Worker(wr.load(proto), device=device, host_fallback=False) as worker:
        for length in (5, 6, 7, 8, 9, 10, 6, 4, 0, 1, 33, 34, 35, 3):
            inputs = inputs_for(length)
            for pair in zip(worker.run(inputs).values(), oracle(proto, inputs), strict=True):
                assert_same(*pair)


def test_bound_steps_are_inherited_without_poison_too(fresh_device, monkeypatch):
    proto, gpu, bound = decoder(), fresh_device._gpu, []
    with wr.Worker(wr.load(proto), device=fresh_device) as worker:
        for length in (20, 21, 22):
            worker.run(decoder_inputs(length))
        bind, inputs = gpu.bind, decoder_inputs(23)
        monkeypatch.setattr(gpu, "bind", lambda x, *more: bound.append(x) or bind(x, *more))
        for pair in zip(worker.run(inputs).values(), oracle(proto, inputs), strict=True):
            assert_same(*pair)
    assert not any("matmul" in x.kernel.template for x in bound)


def test_moved_dispatches_are_those_that_binding_gives(device):
    gpu = device._gpu
    with wr.Worker(wr.load(decoder(4)), device=device) as worker:
        for past in (20, 21, 22, 23):
            worker.run(decoder_inputs(past, 4))
            *_, bound = latest_run(worker.storage).prepared.plans.plans.values()
            commands = bound.commands[0]
            for position in range(len(bound.segment.steps)):
                recording, slots = bound.plan.layer(position)
                ranges = [None if at is None else commands.ranges[at] for at in slots]
                title = bound.segment.steps[position].title
                expected = bind(gpu, recording, ranges + commands.ranges[-2:], title)
                assert commands.in_order[commands.layers.get(position, slice(0))] == expected


@pytest.mark.parametrize("op_type", ["Softmax", "Neg", "Transpose", "CumSum"])
def test_a_long_chain_of_one_operator_is_recorded_a_few_times(op_type):
    extra = " zero" * (op_type == "CumSum")
    nodes = [node(op_type, f"x{i}{extra}", f"x{i + 1}") for i in range(1200)]
    proto = build(nodes, {"x0": (FLOAT, (2, 4))}, "x1200", {"zero": np.int64(0)})
    replanner = Replanner(proto, optimize=False)
    replanner.plan({"x0": noise(2, 4)}, check=False)
    assert replanner.planner.recorded <= 5


def test_the_last_reader_of_an_input_is_not_recorded_apart():
    nodes = [node("MatMul", f"x{i} shared", f"x{i + 1}") for i in range(4)]
    nodes = [node("Neg", "x", "x0"), node("Abs", "w", "shared"), *nodes, node("Neg", "x4", "y")]
    replanner = Replanner(build(nodes, {"x": (FLOAT, ("n", 8)), "w": (FLOAT, (8, 8))}, "y"), False)
    for rows in (20, 24):
        plan = replanner.plan({"x": noise(rows, 8), "w": noise(8, 8)})
    steps = zip(replanner.program.steps, plan.recordings, strict=True)
    assert len({id(x) for step, x in steps if step.layer.op_type == "MatMul"}) == 1


def test_minilm_records_one_block_for_all_six():
    replanner = Replanner(wr.load(MINILM))
    for shape in ((1, 16), (1, 17), (3, 7), (1, 1), (1, 18)):
        plan = replanner.plan(dict.fromkeys(replanner.model.inputs, np.zeros(shape, np.int64)))
        assert len(set(map(id, plan.recordings))) < len(replanner.program.steps) / 3


@pytest.mark.parametrize("software", [False, True])
def test_minilm_soon_plans_a_new_length_without_running_a_gpu_operator(software, monkeypatch):
    replanner, ran, run = Replanner(wr.load(MINILM), software=software), set(), Operator.__call__
    lengths = random.Random(0).sample(range(9, 128), 90)
    for count, length in enumerate(lengths):
        inputs = dict.fromkeys(replanner.model.inputs, np.zeros((1, length), np.int64))
        with monkeypatch.context() as patch:
            patch.setattr(
                Operator, "__call__", lambda *a, n=length, **k: ran.add(n) or run(*a, **k)
            )
            replanner.plan(inputs, check=False)
        if count % 6 == 5:
            replanner.plan(inputs)
    assert lengths[0] in ran and len(ran.intersection(lengths[40:])) <= 5


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_token_records_no_more_steps_for_more_blocks(spelled_out):
    counts = []
    for blocks in (3, 9):
        replanner = Replanner(decoder(blocks, spelled_out))
        before, after = (replanner.plan(decoder_inputs(past, blocks)) for past in (10, 11))
        # Six steps of shape arithmetic; in each block the rotation and what touches the cache.
        pairs = zip(before.recordings, after.recordings, strict=True)
        revised = [id(new) for old, new in pairs if new is not old]
        assert len(revised) <= 6 + blocks * (6 if spelled_out else 2)
        counts.append(len(set(revised)))
    assert counts[0] == counts[1] <= 14


def test_a_revision_looks_at_no_more_layers_for_more_blocks():
    counts = []
    for blocks in (3, 9):
        replanner = Replanner(decoder(blocks, spelled_out=True))
        for past in (10, 11):
            replanner.plan(decoder_inputs(past, blocks))
        (draft,) = replanner.planner._drafts
        counts.append(len(draft.congruence.layers))
    assert counts[0] == counts[1]


def test_values_that_were_equal_by_chance_are_told_apart_once_and_for_all():
    nodes = [node("Softmax", name, f"{name}1") for name in "xyz"]
    nodes += [node("Concat", "x1 y1 z1", "out", axis=0)]
    replanner = Replanner(build(nodes, {name: (FLOAT, (name, 4)) for name in "xyz"}, "out"))
    lengths = [(5, 5, 5), (6, 6, 6), (7, 6, 6), (8, 8, 9), (9, 8, 9), (7, 7, 7), (5, 6, 7)]
    plans = [
        replanner.plan({name: noise(n, 4) for name, n in zip("xyz", each, strict=True)})
        for each in lengths
    ]
    is_revised = [new.users is old.users for old, new in itertools.pairwise(plans)]
    assert is_revised == [True, False, False, True, True, True]


def test_a_growing_cache_is_seldom_laid_out_anew_and_a_first_plan_is_tight():
    replanner = Replanner(decoder())
    plans = [replanner.plan(decoder_inputs(past), check=False) for past in range(40, 280)]
    assert len({id(plan.slots) for plan in plans}) <= 7
    for past in (40, 41, 100, 279):
        tight = sum(Replanner(decoder()).plan(decoder_inputs(past)).buffer_sizes)
        assert sum(plans[past - 40].buffer_sizes) <= tight * (1 if past == 40 else 1.7)


def test_sizes_below_the_largest_so_far_need_no_more_memory():
    replanner = Replanner(mlp_proto())
    largest = sum(replanner.plan({"x": noise(100, 32)}).buffer_sizes)
    for rows in (10, 80, 90, 95, 30, 99):
        assert sum(replanner.plan({"x": noise(rows, 32)}).buffer_sizes) <= largest


def test_headroom_gives_way_to_a_budget(fresh_device):
    with wr.Worker(mlp(), device=fresh_device) as worker:
        worker.execute(noise(4100, 32))
        needed = worker.stats.total_bytes - fresh_device._gpu.uniforms.nbytes
    allocator = wr.TensorAllocator(fresh_device, budget_bytes=needed)
    with wr.Worker(mlp(), allocator=allocator) as worker:
        for rows in (4000, 4050, 4100):
            worker.execute(noise(rows, 32))
        result = worker.peek_output()
        allocator._pool.budget_bytes = None
        assert_same(result.numpy(), mlp_output(noise(4100, 32)))


def test_a_trace_of_a_revised_plan_has_the_present_shapes(device):
    model, inputs = wr.load(decoder()), decoder_inputs(13)
    with wr.Worker(model, device=device) as warm, wr.Worker(model, device=device) as cold:
        for past in (10, 11, 12):
            warm.run(decoder_inputs(past))
        traces = warm.trace(inputs), cold.trace(inputs)
    rows = [[(x.name, x.shape, x.nbytes, x.first, x.last) for x in t.tensors] for t in traces]
    assert rows[0] == rows[1]
    assert [x.dispatches for x in traces[0].layers] == [x.dispatches for x in traces[1].layers]


@pytest.mark.parametrize(
    "first, second",
    [
        (node("LeakyRelu", "x", "a", alpha=0.0), node("LeakyRelu", "x", "b", alpha=-0.0)),
        (node("Softmax", "x", "a", axis=0), node("Softmax", "x", "b", axis=1)),
        (node("Sub", "x x", "a"), node("Sub", "x z", "b")),
        (node("Sum", "x w w", "a"), node("Sum", "x w v", "b")),
        (node("Sub", "x w", "a"), node("Sub", "w x", "b")),
        (node("Clip", "x low", "a"), node("Clip", "x _ low", "b")),
        (node("CumSum", "x zero", "a"), node("CumSum", "x one", "b")),
        (node("RandomUniformLike", "x", "a", name="a"), node("RandomUniformLike", "x", "b")),
        (node("Gather", "x i", "a", name="a"), node("Gather", "x i", "b", name="b")),
    ],
    ids=lambda each: each.op_type,
)
@pytest.mark.parametrize("optimize", [False, True])
def test_steps_that_differ_in_one_detail_are_told_apart(first, second, optimize):
    inputs = {"x": (FLOAT, ("n", 4)), "z": (FLOAT, ("n", 4)), "i": (np.int64, (2,))}
    weights = {"w": noise(4), "v": noise(4, seed=1), "low": FLOAT(0.5)}
    weights |= {"zero": np.int64(0), "one": np.int64(1)}
    keep = node("Concat", "x z", "kept", axis=0)
    proto = build(
        [node("Concat", "z x", "up", axis=0), first, second, keep], inputs, "a b up kept", weights
    )
    replanner = Replanner(proto, optimize)
    for rows in (4, 5):
        replanner.plan({"x": noise(rows, 4), "z": noise(rows, 4), "i": ints(0, 1)})


def plannable_node_cases():
    """The cases of one node that run on the GPU, with their inputs, by operator and opset."""
    groups, listed = defaultdict(list), node_cases.read_list()
    for name, case in node_cases.all_cases().items():
        graph, arrays = case.model.graph, case.data_sets[0][0]
        arrays = [to_array(x) if isinstance(x, onnx.TensorProto) else x for x in arrays]
        is_plain = all(isinstance(x, np.ndarray | np.generic) for x in arrays)
        if is_plain and len(graph.node) == 1 and name not in listed:
            operator = registry.OPERATORS.get((graph.node[0].domain, graph.node[0].op_type))
            if operator and not operator.reads_back:
                opsets = tuple((each.domain, each.version) for each in case.model.opset_import)
                groups[graph.node[0].op_type, opsets].append((graph, arrays))
    return groups


def test_an_operators_node_cases_in_one_graph_share_only_what_is_the_same():
    checked = 0
    for (_, opsets), cases in plannable_node_cases().items():
        whole, inputs = onnx.GraphProto(name="all"), {}
        for number, (graph, arrays) in enumerate(cases * 2):
            graph = onnx.compose.add_prefix_graph(graph, f"{number}/")
            whole.MergeFrom(graph)
            inputs |= {
                x.name: np.asarray(array) for x, array in zip(graph.input, arrays, strict=True)
            }
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets]
        proto = onnx.helper.make_model(whole, opset_imports=imports)
        Replanner(proto, optimize=False, float64=True).plan(inputs)
        checked += len(cases)
    assert checked > 1000


def outcome(planner, segment, inputs):
    try:
        imports = {name: abstract(segment, name, Value(inputs[name])) for name in segment.imports}
        return description(planner.plan(imports))
    except wr.Error as error:
        return str(error)


@pytest.mark.parametrize("software", [False, True])
def test_each_operator_is_planned_as_anew_at_other_lengths(software, monkeypatch):
    """One length of a node case takes other values, so that its operator gets specialized."""
    made, specialize, generator = [], symbolic.specialize, random.Random(software)
    monkeypatch.setattr(symbolic, "specialize", lambda *a: made.append(specialize(*a)) or made[-1])
    for (_, opsets), cases in plannable_node_cases().items():
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets]
        for graph, arrays in generator.sample(cases, min(len(cases), 3)):
            proto = onnx.helper.make_model(graph, opset_imports=imports)
            replanner = Replanner(proto, False, software, float64=True)
            (segment,) = replanner.program.segments
            inputs = {
                x.name: np.asarray(array) for x, array in zip(graph.input, arrays, strict=True)
            }
            old = generator.choice(inputs[graph.input[0].name].shape or [0])
            for new in (old, 20, 24, 28, 21, 23, 32, 27, 1, 0, 2, 64, 65, 1000, 4):
                given = inputs.copy()
                for name in segment.by_shape:
                    shape = tuple(new if length == old else length for length in inputs[name].shape)
                    given[name] = stand_in(shape, inputs[name].dtype)
                expected = outcome(replanner.new_planner(replanner.program), segment, given)
                assert outcome(replanner.planner, segment, given) == expected, (graph.name, new)
    assert sum(map(bool, made)) > 400


def test_a_fault_names_its_own_layer_among_alike_ones(device):
    nodes = [node("Gather", f"table i{n}", f"y{n}", name=f"lookup{n}") for n in range(3)]
    inputs = {f"i{n}": (np.int64, (None,)) for n in range(3)}
    proto = build(nodes, inputs, "y0 y1 y2", {"table": floats(1, 2, 3)})
    with wr.Worker(wr.load(proto), device=device) as worker:
        for length, bad in ((2, 2), (3, 1), (4, 0)):
            given = {f"i{n}": np.full(length, 7 if n == bad else 0) for n in range(3)}
            with pytest.raises(wr.InputError, match=f"lookup{bad}"):
                worker.run(given)


def test_a_foreign_operator_is_recorded_once_for_each_shape(device, monkeypatch):
    calls = []

    def negate(ctx, x):
        calls.append(x.shape)
        return apply(ctx, "Neg", x)

    monkeypatch.setattr(registry, "_REGISTERED", {})
    entry = dataclasses.replace(registry.OPERATORS["", "Neg"], run=negate, check=None)
    registry.register_custom("test", "Negate", entry)
    nodes = [node("Negate", f"x{i}", f"x{i + 1}", domain="test") for i in range(3)]
    nodes.append(node("Concat", "x3 z", "y", axis=0))
    proto = build(nodes, {"x0": (FLOAT, ("n",)), "z": (FLOAT, ("m",))})
    with wr.Worker(wr.load(proto), device=device, host_fallback=False) as worker:
        for n, m in ((3, 1), (3, 900), (200, 900), (3, 1)):
            result = worker.run({"x0": noise(n), "z": noise(m)})["y"]
            assert_same(result, np.concatenate([-noise(n), noise(m)]))
        assert list(dict.fromkeys(calls)) == [(3,), (200,)] and len(calls) <= 6
        for n in range(10, 20):
            worker.run({"x0": noise(n), "z": noise(1)})
    assert {type(length) for (length,) in calls} == {int}, "A user's code met a symbol."


STEPS = {
    "Neg": lambda a, b, y: [node("Neg", a, y)],
    "Add": lambda a, b, y: [node("Add", f"{a} {b}", y)],
    "Softmax": lambda a, b, y: [node("Softmax", a, y)],
    "Identity": lambda a, b, y: [node("Identity", a, y)],
    "MatMul": lambda a, b, y: [node("MatMul", f"{a} w", y)],
    "Reverse": lambda a, b, y: [node("Slice", f"{a} last far zero last", y)],
    "Scatter": lambda a, b, y: [node("ScatterElements", f"{a} at {b}", y, axis=1)],
    "Transposed": lambda a, b, y: [
        node("Transpose", a, f"{y}t"),
        node("Exp", f"{y}t", f"{y}e"),
        node("Transpose", f"{y}e", y),
    ],
    "Reshaped": lambda a, b, y: [node("Shape", b, f"{y}s"), node("Reshape", f"{a} {y}s", y)],
    "Spread": lambda a, b, y: [node("Shape", a, f"{y}s"), node("Expand", f"row {y}s", y)],
    "Half": lambda a, b, y: [
        node("Concat", f"{a} {b}", f"{y}c", axis=0),
        node("Split", f"{y}c", f"{y}u {y}", num_outputs=2),
    ],
    "Other": lambda a, b, y: [
        node("ReduceSum", "z zero", f"{y}r"),
        node("Mul", f"{a} {y}r", y),
    ],
}


@settings(max_examples=settings().max_examples * 4)
@given(st.data(), st.booleans())
def test_random_graphs_at_random_shapes_get_the_plans_of_a_plain_recording(data, optimize):
    names, nodes = ["x"], []
    kinds = data.draw(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4))
    for index in range(data.draw(st.integers(2, 12))):
        a, b = (data.draw(st.sampled_from(names[-3:])) for _ in "ab")
        nodes += STEPS[data.draw(st.sampled_from(kinds))](a, b, f"y{index}")
        names.append(f"y{index}")
    outputs = {names[-1], *data.draw(st.lists(st.sampled_from(names[1:]), max_size=2))}
    inputs = {"x": (FLOAT, ("n", 4)), "z": (FLOAT, ("m", 4)), "at": (np.int64, ("n", 4))}
    weights = {"w": noise(4, 4), "row": noise(4), "last": ints(-1), "far": ints(-999)}
    proto = build(nodes, inputs, " ".join(sorted(outputs)), {**weights, "zero": ints(0)})
    replanner = Replanner(proto, optimize)
    lengths = st.tuples(st.sampled_from([0, 1, 2, 4, 5, 70]), st.sampled_from([1, 3, 600]))
    for n, m in data.draw(st.lists(lengths, min_size=3, max_size=6)):
        replanner.plan({"x": noise(n, 4), "z": noise(m, 4), "at": np.zeros((n, 4), np.int64)})


def test_every_length_of_a_sequence_keeps_its_plan(software_device):
    model = wr.load(build([node("Relu", "x", "y")], {"x": (FLOAT, ("n",))}))
    with wr.Worker(model, device=software_device) as worker:
        plans = latest_run(worker.storage).prepared.plans.plans
        for length in range(600, 0, -1):
            worker.run(np.ones(length + 1000, FLOAT))
        assert len(plans) == 512
