"""Traces say what the allocator and the planner really did."""

import base64
import gc
import io
import itertools
import json
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from graphs import build, declare, ints, node, noise
from onnx import helper
from platforms import WINDOWS, pipe_at
from traced import hidden, layered

import wgpu_runtime as wr
from wgpu_runtime.gpu.observers import observers
from wgpu_runtime.memory import allocation_of
from wgpu_runtime.profiling import rerun_of
from wgpu_runtime.profiling.digests import digest
from wgpu_runtime.runtime import latest_run, progress


def assert_consistent(trace):
    for x in trace.tensors:
        assert 0 <= x.first <= x.last < len(trace.layers)
        assert x.offset + x.nbytes <= trace.buffer_sizes[x.buffer]
    for a, b in itertools.combinations(trace.tensors, 2):
        # Between segments, a buffer may change hands within one layer.
        together = a.first < b.last and b.first < a.last and a.buffer == b.buffer
        assert not (together and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes)


def test_peak_and_offsets_are_the_allocators(device):
    model, inputs = layered()
    written = []
    with wr.Worker(model, device=device) as worker:
        trace = worker.trace(inputs)
        assert trace.peak_bytes == worker.stats.activation_bytes
        assert trace.weight_bytes == worker.stats.weight_bytes
        assert sum(layer.dispatches for layer in trace.layers) == worker.stats.dispatches
        assert [x.name for x in trace.layers] == [x.name for x in worker.storage.layers]
        output = allocation_of(worker.peek_output()).range
        assert trace.buffer_sizes == (output.buffer.nbytes,)
        assert [x.offset for x in trace.tensors if x.scope == "output"] == [output.offset]
    # The same loop by hand, where each tensor's real place can be looked at.
    with wr.ModelStorage() as storage:
        storage.prepare_storage(model, {"x": inputs["x"].shape}, device=device)
        storage.set_input("x", inputs["x"])
        storage.dispose_on_execute()
        for layer in storage.layers:
            storage.prepare_layer(layer)
            storage.execute(layer)
            value = latest_run(storage).scope.get(layer.outputs[0])
            written.append((layer.outputs[0], value.data.range.offset))
            storage.dispose_after_layer(layer)
            storage.post_layer_cleanup()
    offsets = {name: x.offset for x in trace.tensors for name in (x.name, *x.aliases)}
    assert [(name, offsets[name]) for name, _ in written] == written
    assert_consistent(trace)


def test_producers_readers_and_events(device):
    model, inputs = layered()
    with wr.Worker(model, device=device, optimize=False) as worker:
        trace = worker.trace(inputs)
    by_name = {x.name: x for x in trace.tensors}
    assert (by_name["x"].scope, by_name["x"].producer, by_name["x"].readers) == (
        "input",
        None,
        (0,),
    )
    skip = by_name["h0"]
    assert (skip.producer, skip.readers, skip.shape, skip.nbytes) == (0, (1, 7), (2, 16, 32), 4096)
    assert {event.kind for event in trace.events} == {
        *("allocate", "reuse", "alias", "readback", "release")
    }
    for x in trace.tensors:
        if x.reuses is not None:
            before = trace.tensors[x.reuses]
            assert before.last < x.first and before.offset == x.offset
    (read,) = (event.tensor for event in trace.events if event.kind == "readback")
    assert (read.scope, read.released_by) == ("output", None)
    has_timestamps = "timestamp-query" in device._gpu.handle.features
    assert {x.seconds is not None for x in trace.layers if x.dispatches} == {has_timestamps}


def test_a_plan_foretells_the_trace(hardware_device):
    model, inputs = layered()
    with wr.Worker(model, device=hardware_device) as worker:
        trace = worker.trace(inputs)
    planned = wr.plan(model)
    assert (planned.peak_bytes, planned.live_bytes) == (trace.peak_bytes, trace.live_bytes)


@pytest.mark.usefixtures("quiet_fallback")
def test_a_shape_that_depends_on_data(device):
    nodes = [
        node("Add", "dims dims", "shape"),
        node("Softmax", "x", "soft"),
        node("Reshape", "soft shape", "flat"),
        node("Softmax", "flat", "y"),
    ]
    inputs = {"x": noise(2, 4, 8), "dims": ints(4, 4)}
    with wr.Worker(wr.load(build(nodes, inputs)), device=device) as worker:
        for _ in range(2):
            trace = worker.trace(inputs)
            assert trace.peak_bytes == worker.stats.activation_bytes
            assert_consistent(trace)
    assert "shape" in {event.name for event in trace.events if event.kind == "readback"}


def test_the_rounds_of_a_loop_are_layers(device):
    counters = [declare("i", (np.int64, [])), declare("go", (bool, [])), declare("a", noise(4, 8))]
    nodes = [node("Identity", "go", "on"), node("Softmax", "a", "b"), node("Neg", "b", "c")]
    results = [declare("on", (bool, [])), declare("b", noise(4, 8)), declare("c", noise(4, 8))]
    body = helper.make_graph(nodes, "body", counters, results)
    inputs = {"rounds": np.array(3), "x": noise(4, 8)}
    nodes = [node("Loop", "rounds _ x", "last all", body=body), node("NonZero", "all", "y")]
    with wr.Worker(wr.load(build(nodes, inputs, "last y")), device=device) as worker:
        trace = worker.trace(inputs)
        assert trace.peak_bytes == worker.stats.activation_bytes
        assert sum(layer.dispatches for layer in trace.layers) == worker.stats.dispatches
    operators = [layer.op_type for layer in trace.layers]
    assert (operators[0], operators.count("Softmax"), operators[-1]) == ("Loop", 3, "NonZero")
    (name,) = trace.layers[operators.index("Neg")].outputs
    made = [x for x in trace.tensors if x.name == name and x.producer is not None]
    assert [x.producer for x in made] == [i for i, op in enumerate(operators) if op == "Neg"]
    assert {x.scope for x in made} == {"intermediate"}
    assert [x.shape for x in trace.tensors if x.name == "y"] == [(3, 96)]
    assert_consistent(trace)


def test_the_direct_way_is_recorded(device):
    model, inputs = layered()
    with wr.Worker(model, device=device) as worker:
        with wr.record() as trace:
            list(worker.steps(inputs))
        assert trace.peak_bytes == worker.stats.activation_bytes
        assert [x.name for x in trace.layers] == [x.name for x in worker.storage.layers]
        assert sum(layer.dispatches for layer in trace.layers) == worker.stats.dispatches
    by_name = {x.name: x for x in trace.tensors}
    assert (by_name["h1"].first, by_name["h1"].last, by_name["h1"].shape) == (1, 2, (2, 16, 32))
    assert "product2" in by_name["h1"].released_by
    assert by_name["x"].scope == "input"
    assert_consistent(trace)


def test_record_follows_user_code(fresh_device):
    with wr.TensorAllocator(fresh_device) as allocator, wr.record() as trace:
        first = allocator.alloc((16, 16), np.float32)
        view = first.shallow_reshape((256,))
        view.numpy()
        first.dispose()
        view.dispose()
        second = allocator.alloc((4, 64), np.float32)
        part = second[1:]
        del part
        assert trace.tensors == ()
        reserved = allocator.stats.activation_bytes
    a, b, c = trace.tensors
    assert (a.shape, a.scope, a.alias_shapes, a.readbacks) == ((16, 16), "user", ((256,),), (2,))
    assert (a.released_by, b.reuses, b.buffer) == ("Tensor.dispose()", 0, a.buffer)
    assert (c.shape, c.released_by) == ((3, 64), "the end of its last reference")
    assert trace.buffer_sizes[0] == reserved
    assert trace.layers[0].op_type == "TensorAllocator.alloc"
    assert trace.layers[0].name.startswith("test_trace.py:")
    assert trace.layers[c.first].dispatches == 1


def test_record_nests_and_survives_an_error(fresh_device):
    model, inputs = layered()
    with wr.Worker(model, device=fresh_device) as worker:
        with pytest.raises(KeyError), wr.record() as outer:
            inner = worker.trace(inputs)
            worker.run(inputs)
            raise KeyError
        assert len(outer.layers) == 2 * len(inner.layers)
        assert outer.peak_bytes == inner.peak_bytes == worker.stats.activation_bytes
    assert not observers
    with wr.record() as empty:
        pass
    assert (empty.peak_bytes, empty.events, empty.live_bytes) == (0, [], [])


def test_other_threads_stay_out_of_a_workers_trace(fresh_device):
    model, inputs = layered()
    stop = threading.Event()

    def disturb():
        with wr.Worker(model, device=fresh_device) as other:
            while not stop.is_set():
                other.run(inputs)

    with wr.Worker(model, device=fresh_device) as worker:
        alone = worker.trace(inputs)
        thread = threading.Thread(target=disturb)
        thread.start()
        try:
            traces = [worker.trace(inputs) for _ in range(10)]
        finally:
            stop.set()
            thread.join()
    assert all(trace.tensors == alone.tensors for trace in traces)


def test_values_outlive_the_worker_and_the_inputs(fresh_device):
    model, inputs = layered()
    expected = hidden(inputs, 1)
    worker = wr.Worker(model, device=fresh_device)
    trace = worker.trace({"x": wr.tensor(inputs["x"], fresh_device)}, values=["h1", "h2"])
    assert trace.peak_bytes == wr.Worker(model, device=fresh_device).trace(inputs).peak_bytes
    alive = weakref.ref(worker)
    del worker
    gc.collect()
    fresh_device.trim()
    level = fresh_device.stats.total_bytes
    assert alive() is None and fresh_device.stats.activation_bytes == 0
    assert trace._snapshots["h1"]["max"] == pytest.approx(expected.max(), rel=1e-5)
    np.testing.assert_allclose(rerun_of(trace).values(["h1"])["h1"].array, expected, atol=1e-5)
    assert fresh_device.stats.total_bytes == level


def test_a_digest_is_bounded_and_loses_no_outlier():
    array = noise(3, 101, 67)
    array[1, 50, 3], array[2, 100, 66], array[0, 0, 1] = np.nan, -np.inf, 99
    found = digest("x", array, 500)
    sample = np.frombuffer(base64.b64decode(found["sample"]), "<f4")
    assert sample.size <= 500
    assert (np.isnan(sample).sum(), np.isinf(sample).sum(), np.nanmax(sample)) == (1, 1, 99)
    assert (found["nans"], found["infinities"], found["max"]) == (1, 1, 99)
    assert sum(found["histogram"]) == array.size - 2
    for odd in (np.zeros((0, 3)), np.array(True), np.array([-1.7e308, 1.7e308]), ints(5, 5)):
        json.dumps(digest("x", odd, 500), allow_nan=False)


def test_bad_requests():
    model, inputs = layered()
    with pytest.raises(wr.UnsupportedError, match="plan"):
        wr.Worker(model, backend="cpu").trace(inputs)
    with wr.Worker(model) as worker, pytest.raises(wr.InputError, match="no tensor 'h9'"):
        worker.trace(inputs, values=["h9"])


@pytest.fixture
def trace(software_device):
    model, inputs = layered()
    with wr.Worker(model, device=software_device) as worker:
        return worker.trace(inputs, values=["h1"])


def test_json_round_trip(trace, tmp_path):
    trace.save(tmp_path / "a.json")
    loaded = wr.Trace.load(tmp_path / "a.json")
    assert (loaded.layers, loaded.tensors) == (trace.layers, trace.tensors)
    assert (loaded.weights, loaded.latency) == (trace.weights, trace.latency)
    loaded.save(tmp_path / "b.json")
    assert json.loads((tmp_path / "a.json").read_text("utf-8")) == json.loads(
        (tmp_path / "b.json").read_text("utf-8")
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=3), "version 3"),
        (lambda d: d["weights"][0].update(readers=[99]), "refers to"),
        (lambda d: d.update(first_nan={"layer": 99, "name": "x"}), "refer to"),
        (lambda d: d.update(version="1"), "no valid version"),
        (lambda d: d.update(peak_bytes=10**400), "'peak_bytes'"),
        (lambda d: d["layers"][0].update(seconds=10**400), "'seconds'"),
        (lambda d: d.pop("format"), "not a trace"),
        (lambda d: d.pop("layers"), "'layers' is missing"),
        (lambda d: d["tensors"][0].update(last=99), "refers to"),
        (lambda d: d["tensors"][0].update(nbytes="<b>"), "'nbytes'"),
        (lambda d: d["values"][0].update(sample="AAAA"), "do not fit"),
    ],
)
def test_damaged_files(trace, tmp_path, damage, message):
    path = tmp_path / "trace.json"
    trace.save(path)
    document = json.loads(path.read_text("utf-8"))
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(wr.InputError, match=message):
        wr.Trace.load(path)


def test_bad_paths(trace, tmp_path):
    with pytest.raises(wr.InputError, match="names no format"):
        trace.save(tmp_path / "trace.txt")
    with pytest.raises(wr.InputError, match="cannot be written"):
        trace.save(tmp_path / "missing" / "trace.json")
    with pytest.raises(wr.InputError, match="cannot be read"):
        wr.Trace.load(tmp_path / "missing.json")
    pipe = pipe_at(tmp_path / "pipe.json")
    (folder := tmp_path / "folder.json").mkdir()
    for path in (pipe, folder, tmp_path / "a\0.json", None, 3):
        for use in (trace.save, wr.Trace.load):
            with pytest.raises(wr.InputError):
                use(path)
    assert set(tmp_path.iterdir()) <= {pipe, folder} and pipe.exists() and not pipe.is_file()
    with pytest.raises(wr.InputError, match="not the index of a layer"):
        trace.alive_at("first")


@pytest.mark.parametrize(
    "content", [b"", b'{"format": "wgpu-run', b"[" * 100_000, b"\xff\xfe\xfd"], ids=len
)
def test_a_file_that_is_not_json(tmp_path, content):
    (tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(wr.InputError, match="not JSON, or is truncated"):
        wr.Trace.load(tmp_path / "trace.json")


@pytest.mark.parametrize("name", ["t.json", "t.html", "t.svg", "t.perfetto.json"])
def test_a_failed_save_leaves_the_old_trace_whole(trace, tmp_path, monkeypatch, name):
    def fail(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / name).write_text("old")
    path.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(wr.InputError, match="No space left"):
            trace.save(path)
    assert [file.read_text("utf-8") for file in tmp_path.iterdir()] == ["old"]
    trace.save(path)
    assert path.read_text("utf-8") != "old"
    assert WINDOWS or path.stat().st_mode & 0o777 == 0o600


def test_perfetto_export(trace, tmp_path):
    trace.save(tmp_path / "run.perfetto.json")
    events = json.loads((tmp_path / "run.perfetto.json").read_text("utf-8"))["traceEvents"]
    slices = [event for event in events if event["ph"] in "BE"]
    assert "".join(event["ph"] for event in slices) == "BE" * len(trace.layers)
    assert [event["name"] for event in slices[::2]] == [layer.name for layer in trace.layers]
    assert [e["args"]["bytes"] for e in events if e["name"] == "Live"] == trace.live_bytes
    assert sum(event["ph"] == "b" for event in events) == len(trace.tensors)


def test_progress_shows_only_for_slow_work_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 1e9)
    assert list(progress.with_progress("abc", "Work")) == list("abc")
    assert terminal.getvalue() == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    model, inputs = layered()
    wr.Worker(model).run(inputs)
    assert "Compiling shaders [" in terminal.getvalue() and terminal.getvalue().endswith(" \r")


def test_importing_the_package_imports_no_jupyter():
    jupyter = {"IPython", "ipywidgets", "anywidget", "traitlets", "wgpu_runtime.widgets"}
    code = f"import sys, wgpu_runtime; assert not {jupyter} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
