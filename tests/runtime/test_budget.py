"""Under a budget, or beyond the device's limits, a run is cut up until it fits."""

import json
import os
import re

import numpy as np
import onnx
import pytest
from conftest import open_device
from graphs import assert_same, build, declare, ints, node, noise, oracle
from random_graphs import InterruptedGraph, RandomGraph
from samples import mlp, mlp_output, mlp_proto
from typer.testing import CliRunner

import wgpu_runtime as wr
from wgpu_runtime.cli import app


def stated_minimum(error):
    return int(re.search(r"at least ([\d,]+) bytes", str(error))[1].replace(",", ""))


def run_under(budget, model, inputs, device, runs=1, **options):
    with (
        wr.TensorAllocator(device, budget) as allocator,
        wr.Worker(model, allocator=allocator, **options) as worker,
    ):
        for _ in range(runs):
            results = worker.run(inputs)
        assert budget is None or allocator.stats.peak_bytes <= budget
        return results, allocator.stats.peak_bytes


def assert_all_same(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        assert_same(actual[name], expected[name], 2e-5)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "25")) // 2))
def test_random_graphs_fit_or_state_a_true_minimum(software_device, seed):
    graph = RandomGraph(seed)
    model, options = wr.load(graph.model()), {"optimize": seed % 4 > 0}
    expected, whole = run_under(None, model, graph.inputs, software_device, **options)
    budget = int(whole * graph.random.uniform(0.05, 0.9) ** 2)
    try:
        run = run_under(budget, model, graph.inputs, software_device, 2, **options)
    except wr.OutOfMemoryError as error:
        least, dispatches = stated_minimum(error), software_device.stats.dispatches
        assert budget < least <= whole
        with pytest.raises(wr.OutOfMemoryError, match=f"at least {least:,} bytes"):
            run_under(least - 1, model, graph.inputs, software_device, **options)
        assert software_device.stats.dispatches == dispatches
        run = run_under(least, model, graph.inputs, software_device, 2, **options)
    assert_all_same(run[0], expected)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "25")) // 2))
@pytest.mark.filterwarnings("ignore:These layers run on the host")
def test_so_do_random_graphs_with_control_flow_and_host_layers(software_device, seed):
    graph = InterruptedGraph(seed)
    model, stats = wr.load(graph.model()), lambda: software_device.stats.dispatches
    expected, whole = run_under(None, model, graph.inputs, software_device)

    def results(budget):
        with wr.Worker(model, device=software_device, budget_bytes=budget) as worker:
            for _ in range(2):
                arrays = worker.execute(graph.inputs) if seed % 3 == 2 else worker.run(graph.inputs)
            assert worker.storage.allocator.stats.peak_bytes <= budget
            if seed % 3 < 2:
                return arrays
            tensors = {name: worker.take_output(name) for name in expected}
        return {name: x.numpy() for name, x in tensors.items()}

    before = stats()
    with pytest.raises(wr.OutOfMemoryError, match=r"smaller inputs\.$") as refusal:
        results(64)
    least = stated_minimum(refusal.value)
    with pytest.raises(wr.OutOfMemoryError, match=f"at least {least:,} bytes"):
        results(max(int(least * 0.99) - 1024, 0))
    assert stats() == before
    for budget in (least, int(graph.random.uniform(least, max(whole, least)))):
        assert_all_same(results(budget), expected)
    if seed % 3 < 2:
        with pytest.raises(wr.OutOfMemoryError, match="at least") as refusal:
            wr.plan(model, budget_bytes=64)
        planned = wr.plan(model, budget_bytes=(least := stated_minimum(refusal.value)))
        assert planned.peak_bytes + planned.weight_bytes <= least


X = noise(1000, 32)
#: All of `mlp`'s weights, and a fraction of what X needs.
TIGHT = 100_000


def test_a_run_that_fits_is_planned_as_without_a_budget(device):
    with wr.Worker(mlp(), device=device) as free:
        expected, stats = free.run(X)["y"], free.stats
        whole = stats.weight_bytes + stats.activation_bytes + expected.nbytes
    with wr.Worker(mlp(), device=device, budget_bytes=whole) as worker:
        np.testing.assert_array_equal(worker.run(X)["y"], expected)
        assert (worker.stats.dispatches, worker.stats.activation_bytes) == (
            stats.dispatches,
            stats.activation_bytes,
        )
        assert worker.trace(X).notes == ()


def test_rows_are_cut_and_the_trace_and_the_plan_say_so(hardware_device):
    with wr.Worker(mlp(), device=hardware_device, budget_bytes=TIGHT) as worker:
        assert_same(worker.run(X)["y"], mlp_output(X))
        made = worker.stats.buffers_created
        assert_same(worker.run(wr.tensor(X, hardware_device))["y"], mlp_output(X))
        trace = worker.trace(X, values=["hidden (part)"])
        assert worker.stats.activation_bytes + worker.stats.weight_bytes <= TIGHT
        assert worker.storage.allocator.stats.peak_bytes <= TIGHT and made < 8
    planned = wr.plan(mlp(), {"x": X.shape}, budget_bytes=TIGHT)
    assert re.search(r"run in \d+ pieces, cut along axis 0 of 'y'", trace.notes[0])
    assert planned.notes == trace.notes and "1.00 times" in trace.notes[1]
    assert [x.name for x in planned.layers] == [x.name for x in trace.layers]
    for each in (planned, trace):
        assert each.weight_bytes + each.peak_bytes <= TIGHT
    assert trace._snapshots["hidden (part)"]["shape"] == [1000, 64]


def test_a_picture_is_tiled_across_layers(software_device):
    graph = RandomGraph(0, shape=(1, 4, 200, 200), layers=0)
    x = graph.add_residual_block("x", 1, 4, 200, 200)
    graph.add_residual_block(graph.add_skip_connection(x, 1, 4, 200, 200), 1, 8, 200, 200)
    model = wr.load(graph.model())
    expected, whole = run_under(None, model, graph.inputs, software_device)
    with wr.Worker(model, device=software_device, budget_bytes=whole // 8) as worker:
        assert_all_same(worker.run(graph.inputs), expected)
    (cut, cost) = wr.plan(model, budget_bytes=whole // 8).notes
    assert "from 'nt0' to" in cut and re.search(r"ax(is|es) 2", cut)
    assert 1 < float(re.search(r"take ([\d.]+) times", cost)[1]) < 1.5


def language_model():
    """Its table and its last matrix are each larger than the budget below."""
    nodes = [node("Reshape", "ids flat", "row"), node("Gather", "table row", "h0")]
    constants = {"flat": ints(-1), "table": noise(2000, 64), "head": noise(64, 2000, seed=9) / 8}
    for n in range(6):
        nodes += [node("MatMul", f"h{n} w{n}", f"p{n}"), node("Tanh", f"p{n}", f"h{n + 1}")]
        constants[f"w{n}"] = noise(64, 64, seed=n) / 8
    nodes.append(node("MatMul", "h6 head", "y"))
    return build(nodes, {"ids": (np.int64, (1, 4))}, constants=constants), ints([3, -1, 1999, 3])


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("takeover", [False, True])
def test_weights_are_streamed(fresh_device, tmp_path, external, takeover):
    proto, ids = language_model()
    (expected,) = oracle(proto, {"ids": ids})
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=external)
    model = wr.load(tmp_path / "model.onnx")
    options = {"device": fresh_device, "takeover_weights": takeover}
    with wr.Worker(model, budget_bytes=200_000, **options) as worker:
        for _ in range(2):
            assert_same(worker.run(ids)["y"], expected)
        assert worker.stats.weight_bytes == fresh_device.stats.weight_bytes
        with pytest.raises(wr.InputError, match=r"'table'.*out of range"):
            worker.run(ids + 1)
        assert_same(worker.run(ids)["y"], expected)
        assert worker.storage.allocator.stats.peak_bytes <= 200_000
    notes = " ".join(wr.plan(model, budget_bytes=200_000).notes)
    assert "Weights are streamed" in notes and "rows of the table 'table'" in notes


def test_quantised_weights_are_streamed_by_panels(software_device):
    proto = build([node("MatMul", "x w", "y")], {"x": X[:3]}, constants={"w": noise(32, 3000)})
    model, inputs = wr.quantize(wr.load(proto), "int8"), {"x": X[:3]}
    expected, _ = run_under(None, model, inputs, software_device)
    assert_all_same(run_under(40_000, model, inputs, software_device)[0], expected)


def test_weights_make_way_for_a_large_run_and_come_back(software_device):
    nodes = [node("MatMul", "x w", "a"), node("Trilu", "a", "b"), node("MatMul", "b v", "y")]
    weights = {"w": noise(256, 256) / 16, "v": noise(256, 256, seed=1) / 16}
    proto = build(nodes, {"x": (np.float32, ("n", 256))}, constants=weights)
    with wr.Worker(wr.load(proto), device=software_device, budget_bytes=600_000) as worker:
        resident = []
        for x in (noise(rows, 256) for rows in (2, 100, 2)):
            assert_same(worker.run(x)["y"], oracle(proto, {"x": x})[0])
            resident.append(worker.stats.weight_bytes)
        assert resident[0] == resident[2] == 2 * 256 * 256 * 4 > resident[1]


def test_outputs_stay_on_the_device_or_go_to_the_callers_tensor(software_device):
    with wr.Worker(mlp(), device=software_device, budget_bytes=TIGHT + 2 * X.nbytes) as worker:
        worker.execute(X)
        assert worker.peek_output().data.on_gpu and worker.stats.dispatches > 8
        assert_same(worker.peek_output().numpy(), mlp_output(X))
    with wr.Worker(mlp(), device=software_device, budget_bytes=TIGHT) as worker:
        worker.set_output("y", target := wr.zeros(X.shape, device=software_device))
        worker.execute(X)
        assert_same(target.numpy(), mlp_output(X))


def test_state_is_carried_over(software_device):
    proto = mlp_proto()
    proto.graph.node.append(node("Neg", "y", "minus"))
    proto.graph.output.append(onnx.ValueInfoProto(name="minus"))
    options = {"device": software_device, "state": {"x": "y"}, "budget_bytes": TIGHT}
    with wr.Worker(wr.load(proto), **options) as worker:
        worker.run({"x": X})
        assert_same(worker.run({})["minus"], -mlp_output(mlp_output(X)))


def test_hooks_and_steps_see_each_layer_once(software_device):
    class Watching(wr.ModelStorage):
        def execute(self, layer):
            super().execute(layer)
            seen.append(layer)

    seen, storage = [], Watching(wr.TensorAllocator(software_device, TIGHT))
    with wr.Worker(mlp(), storage=storage) as worker:
        assert_same(worker.run(X)["y"], mlp_output(X))
        assert seen == list(storage.layers)
        first = next(steps := worker.steps(X))
        with pytest.raises(wr.TensorDisposedError, match="piece by piece"):
            storage.peek_tensor(first.outputs[0])
        assert [first, *steps] == list(storage.layers)
        assert_same(worker.peek_output().numpy(), mlp_output(X))


def test_all_pieces_see_the_same_random_numbers(software_device):
    nodes = [node("RandomUniform", "", "r", shape=[32], seed=3.0), node("Add", "x r", "y")]
    model = wr.load(build(nodes, {"x": X}))
    runs = (run_under(budget, model, {"x": X}, software_device, 2) for budget in (30_000, None))
    assert_all_same(*(results for results, _ in runs))


def test_layers_around_a_readback_and_inside_a_loop_are_cut(software_device):
    body = onnx.helper.make_graph(
        [node("Identity", "go", "on"), *mlp_proto().graph.node],
        "body",
        [declare("i", np.int64(0)), declare("go", np.True_), declare("x", X)],
        [declare("on", np.True_), declare("y", X)],
        mlp_proto().graph.initializer,
    )
    nodes = [node("Loop", "two _ start", "end", body=body), node("ReduceMax", "end axis", "top")]
    nodes += [node("Greater", "top bar", "high"), node("NonZero", "high", "found")]
    constants = {"two": np.int64(2), "axis": ints(1), "bar": np.float32(3)}
    model, inputs = wr.load(build(nodes, {"start": X}, "end found", constants)), {"start": X}
    expected, _ = run_under(None, model, inputs, software_device)
    assert_all_same(run_under(200_000, model, inputs, software_device, 2)[0], expected)


def around_a_sequence(last="Neg"):
    """Its neediest layer, which cannot be cut, comes late, and `a` has to outlive it."""
    nodes = [node("Tanh", "x", "a"), node("SequenceConstruct", "a x", "pair")]
    nodes += [node("ConcatFromSequence", "pair", "b", axis=0), node("Trilu", "b", "c", name="late")]
    nodes += [node("SplitToSequence", "c half", "two"), node("SequenceAt", "two zero", "d")]
    nodes += [node("Add", "d a", "y"), node(last, "y", "z")]
    constants = {"half": np.int64(len(X)), "zero": np.int64(0)}
    return build(nodes, {"x": X}, "y z", constants)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("state", [None, {"x": "y"}])
def test_tensors_wait_on_the_host_between_segments(software_device, on_device, state):
    model, x = wr.load(proto := around_a_sequence()), X
    inputs = {"x": wr.tensor(X, software_device) if on_device else X}
    with pytest.raises(wr.OutOfMemoryError, match="set by the layer 'late'") as refusal:
        run_under(1000, model, inputs, software_device, state=state)
    least = stated_minimum(refusal.value)
    with wr.Worker(model, device=software_device, budget_bytes=least, state=state) as worker:
        for _ in range(3):
            before, (y, z) = software_device.stats.dispatches, oracle(proto, {"x": x})
            assert_same(worker.run(inputs)["z"], z)
            inputs, x = ({}, y) if state else (inputs, x)
        # Only the first run finds out by failing that it has to spill.
        assert software_device.stats.dispatches - before == worker.stats.dispatches
        assert worker.storage.allocator.stats.peak_bytes <= least
        assert "wait on the host" in worker.trace({"x": X}).notes[0]


def test_the_minimum_says_so_if_data_decides_later_shapes(software_device):
    model = wr.load(around_a_sequence("NonZero"))
    with pytest.raises(wr.OutOfMemoryError, match=r"'late'.*may need more"):
        run_under(1000, model, {"x": X}, software_device)


def test_a_tensor_beyond_the_devices_limits_is_cut():
    nodes = [node("MatMul", "column row", "outer"), node("ReduceMax", "outer axis", "y")]
    inputs = {"column": noise(8200, 1), "row": noise(1, 8200)}
    model = wr.load(build(nodes, inputs, constants={"axis": ints(1)}))
    assert "pieces" in wr.plan(model).notes[0]
    with open_device(limits="baseline", poison=False) as device:
        (y,) = run_under(None, model, inputs, device)[0].values()
    ends = inputs["column"] * [inputs["row"].min(), inputs["row"].max()]
    assert_same(y, ends.max(1, keepdims=True))


def test_inspect_takes_a_budget(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "mlp.onnx")

    def inspect(budget):
        arguments = ["inspect", str(tmp_path / "mlp.onnx"), "--shape", "rows=1000", "--json"]
        return CliRunner().invoke(app, [*arguments, "--budget", budget])

    planned = json.loads(inspect("0.1MB").stdout)["plan"]
    assert planned["budget_bytes"] == TIGHT >= planned["weight_bytes"] + planned["peak_bytes"]
    assert "pieces" in planned["notes"][0]
    assert "at least" in json.loads(inspect("1KiB").stdout)["no_plan_because"]
    assert "not a size" in str(inspect("much").exception)


def test_a_bad_budget_is_refused():
    for budget in (-1, 1.5, "1GB"):
        for use in (wr.Worker, wr.plan):
            with pytest.raises(wr.InputError, match="budget_bytes"):
                use(mlp(), budget_bytes=budget)
    with pytest.raises(wr.InputError, match="TensorAllocator"):
        wr.Worker(mlp(), allocator=wr.TensorAllocator(), budget_bytes=1)
