"""What a trace says of why a model is big or slow."""

import contextlib
import json

import numpy as np
import pytest
from conftest import open_device
from graphs import build, floats, ints, node, noise
from onnx import helper
from traced import blocks, layered

import wgpu_runtime as wr
from wgpu_runtime.gpu import Lap
from wgpu_runtime.profiling import tracing
from wgpu_runtime.profiling.rows import Latency


@pytest.fixture(scope="module")
def trace(software_device):
    model, inputs = blocks()
    with wr.Worker(model, device=software_device) as worker:
        return worker.trace(inputs)


def test_modules_follow_the_nodes_names(trace):
    modules = {module.name: module for module in trace.modules}
    parts = [f"net/blocks.{n}{part}" for n in range(2) for part in ("", "/up", "/down")]
    assert list(modules) == ["", "net", "net/embed", *parts, "net/head"]
    block = modules["net/blocks.1"]
    assert (block.layers, block.flops) == ((3, 4), 2 * (2 * 16 * 32 * 256))
    assert block.seconds == trace.layers[3].seconds + trace.layers[4].seconds
    assert block.weight_bytes == 2 * 32 * 256 * 4
    assert block.peak_bytes == 16 * (32 + 256 + 32) * 4
    assert modules[""].weight_bytes == trace.weight_bytes


def test_modules_follow_the_exporters_metadata():
    nodes = [node("Softmax", "x", "a", name="node_0"), node("Softmax", "a", "y", name="node_1")]
    for each, scope in zip(nodes, ("layers.10.attention", "norm"), strict=True):
        scopes = repr(["", "model", f"model.{scope}", "softmax"])
        helper.set_metadata_props(each, {"pkg.torch.onnx.name_scopes": scopes})
    planned = wr.plan(wr.load(build(nodes, {"x": noise(4, 8)})))
    assert [x.module for x in planned.layers] == ["model/layers.10/attention", "model/norm"]
    assert {x.seconds for x in planned.modules} == {None}


def test_weights_add_up_and_a_rearranged_one_is_there_twice(trace):
    assert sum(weight.nbytes for weight in trace.weights) == trace.weight_bytes
    (copy,) = (weight for weight in trace.weights if weight.copy_of is not None)
    pair = copy, trace.weights[copy.copy_of]
    assert {(x.name, x.packed, x.readers) for x in pair} == {
        ("table", False, (0,)),
        ("table", True, (5,)),
    }
    halved = wr.plan(blocks()[0], precision="float16").weights
    assert {(x.dtype, x.nbytes) for x in halved if x.name == "up0"} == {("float16", 32 * 256 * 2)}


def test_flops_and_bytes_moved(trace):
    lookup, product = trace.layers[:2]
    assert product.flops == 2 * 16 * 32 * 256
    assert product.bytes_moved == 4 * (16 * 32 + 32 * 256 + 16 * 256)
    assert lookup.bytes_moved == 16 * 8 + 2 * 16 * 32 * 4  # Not the whole table.


@pytest.mark.parametrize("make", [blocks, layered])
def test_the_peak_without_each_tensor(make):
    planned = wr.plan(make()[0])
    assert [x.tensor for x in planned.peak_tensors] == planned.alive_at(planned.peak_layer)
    for row in planned.peak_tensors:
        others = [x for x in planned.tensors if x is not row.tensor]
        assert row.peak_without == max(wr.Trace(planned.layers, others).live_bytes)


def test_a_skip_connection_keeps_its_tensor_alive():
    planned = wr.plan(layered()[0])
    (row,) = (x for x in planned.peak_tensors if x.name == "h0")
    assert planned.layers[row.kept_by].name == "skip"
    assert row.reason.startswith(f"read by layer {row.kept_by} ")


def test_a_tensor_lives_only_until_it_is_overwritten():
    nodes = [
        node("MatMul", "x w", "small"),
        node("Softmax", "x", "big"),
        node("MatMul", "big w", "other"),
        node("Add", "small other", "sum", name="add"),
        node("Softmax", "sum", "y"),
    ]
    inputs = {"x": noise(4, 256)}
    model = wr.load(build(nodes, inputs, constants={"w": noise(256, 8)}))
    with wr.Worker(model, optimize=False) as worker:
        trace = worker.trace(inputs)
    (row,) = (x for x in trace.peak_tensors if "y" in x.tensor.aliases)
    assert row.name in ("small", "other") and trace.layers[row.kept_by].name == "add"
    assert row.reason.startswith("read and overwritten by")


def test_one_slow_sample_does_not_make_a_layers_time(software_device, monkeypatch):
    samples = iter([3.0, 2.0, 100.0])
    monkeypatch.setattr(Lap, "seconds", lambda *_: next(samples))
    monkeypatch.setattr(tracing, "_time_warm_run", lambda *_: Latency(0, 0, 0, 0, 0))
    model = wr.load(build([node("Softmax", "x", "y")], {"x": noise(4, 8)}))
    with wr.Worker(model, device=software_device) as worker:
        assert [layer.seconds for layer in worker.trace(noise(4, 8)).layers] == [2.0]


def test_the_parts_of_the_latency_add_up(device):
    model, inputs = blocks()
    with wr.Worker(model, device=device) as worker:
        trace = worker.trace(inputs)
    total, *parts = latency = trace.latency
    assert sum(parts) == pytest.approx(total) and min(parts) >= 0
    assert latency.transfers > 0 and latency.host > 0
    assert (latency.gpu > 0) == (trace.layers[0].seconds is not None)


def test_warm_up_is_left_out_or_flagged():
    inputs = {"x": noise(4, 8)}
    first, second = (wr.load(build([node(x, "x", "y")], inputs)) for x in ("Softmax", "Sin"))
    device = open_device()
    assert not wr.Worker(first, device=device).trace(inputs).layers[0].warm_up
    worker = wr.Worker(second, device=device)
    with wr.record() as recorded:
        worker.run(inputs)
        worker.run(inputs)
    assert [layer.warm_up for layer in recorded.layers] == [True, False]


def test_a_trace_moves_the_state_on_once(device):
    model = wr.load(
        build(
            [node("Add", "past x", "present"), node("Neg", "present", "y")],
            {"x": floats(1, 2), "past": floats(0, 0)},
            "y present",
        )
    )
    with wr.Worker(model, device=device, state={"past": "present"}) as worker:
        worker.trace({"x": floats(1, 2)})
        trace = worker.trace({"x": floats(1, 2)}, values=["present"])
        assert trace._snapshots["present"]["max"] == 4
        assert worker.run({"x": floats(1, 2)})["y"].tolist() == [-3, -6]


def test_rehearsals_do_not_change_how_a_cache_grows(software_device):
    nodes = [node("Concat", "past x", "present", axis=0), node("ReduceSum", "present", "y")]
    x = noise(1, 64)
    model = wr.load(build(nodes, {"x": x, "past": (np.float32, ("n", 64))}, "y present"))

    def places(around):
        with wr.Worker(model, device=software_device, state={"past": "present"}) as worker, around:
            traces = [worker.trace({"x": x}) for _ in range(5)]
        return [[(x.name, x.aliases, x.shape, x.nbytes) for x in each.tensors] for each in traces]

    assert places(contextlib.nullcontext()) == places(wr.record())  # That allows no rehearsal.


def test_a_trace_takes_the_output_of_the_last_run(software_device):
    x = floats(1, 2)
    with wr.Worker(
        wr.load(build([node("Add", "x x", "y")], {"x": x})), device=software_device
    ) as w:
        w.execute(x)
        assert w.trace(w.peek_output(), values=["y"])._snapshots["y"]["max"] == 8


def test_a_subclass_sees_one_run(software_device):
    class Counting(wr.ModelStorage):
        executed = 0

        def execute(self, layer):
            self.executed += 1
            super().execute(layer)

    model, inputs = blocks()
    with wr.Worker(model, device=software_device, storage=Counting()) as worker:
        trace = worker.trace(inputs)
        assert (worker.storage.executed, trace.latency) == (len(trace.layers), None)


def test_an_alias_has_its_own_size_and_scope(software_device):
    nodes = [
        node("MatMul", "x w", "whole"),
        node("Slice", "whole zero one", "row"),
        node("MatMul", "row w", "y"),
    ]
    inputs, constants = {"x": noise(4, 32)}, {"zero": ints(0), "one": ints(1), "w": noise(32, 32)}
    model = wr.load(build(nodes, inputs, "y whole", constants))
    with wr.Worker(model, device=software_device) as worker:
        (base,) = (x for x in worker.trace(inputs).tensors if "row" in x.aliases)
    at = base.aliases.index("row")
    assert (base.nbytes, base.scope) == (512, "output")
    assert (base.alias_nbytes[at], base.alias_scopes[at]) == (128, "intermediate")


def test_a_saved_trace_has_the_adapters_limits(trace, tmp_path):
    trace.save(tmp_path / "trace.json")
    assert min(json.loads((tmp_path / "trace.json").read_text())["rates"].values()) > 0
