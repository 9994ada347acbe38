"""The Python side of the widgets, the reprs, `compare` and the `trace` command."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from graphs import build, node, noise
from traced import HOSTILE, layered, with_nan
from typer.testing import CliRunner
from wgpu_runtime.widgets import LifetimeExplorer, PoolMonitor, reprs

import wgpu_runtime as wr
from wgpu_runtime import cli
from wgpu_runtime.runtime.cursor import Cursor


def text_of(markup):
    """All of it must parse, with no element that a name made."""
    root = ElementTree.fromstring(markup)
    assert not [x for x in root.iter() if x.tag.endswith(("img", "script"))]
    return "".join(root.itertext())


def test_the_traits_refuse_what_the_trace_lacks():
    explorer = LifetimeExplorer(wr.plan(layered()[0]), layer=np.int64(3), tensor="h2")
    assert (explorer.layer, explorer.tensor) == (3, "h2")
    with pytest.raises(wr.InputError, match="from 0 to"):
        explorer.layer = 99
    with pytest.raises(wr.InputError, match="Did you mean 'soft'"):
        explorer.tensor = "sofft"
    with pytest.raises(wr.InputError, match="A Trace is needed"):
        LifetimeExplorer("trace.json")


def test_the_monitor(fresh_device):
    monitor = PoolMonitor(fresh_device)
    kept = wr.tensor(noise(256), fresh_device)
    kept._name = HOSTILE
    kept.data.schedule_async_download(256)
    monitor._refresh()
    monitor.close()
    text = text_of(monitor._report.value)
    assert HOSTILE in text and "test_widgets.py" in text
    assert "pending readbacks: 1" in text and "active 1.00 KiB" in text


def test_compare_agrees(device):
    for model, inputs in (layered(), with_nan()):
        comparison = wr.compare(model, inputs, device=device, optimize=False)
        assert len(comparison.rows) == len(model.layers) and comparison.first_divergence is None
    assert "agree" in repr(wr.compare(*layered(), device=device))
    with pytest.raises(wr.InputError, match="tolerance"):
        wr.compare(model, inputs, tolerance=-1)


def test_compare_names_the_first_layer_that_diverges(software_device, monkeypatch):
    gather = Cursor._gather

    def faulty(cursor, step, layer):
        signature, memories = gather(cursor, step, layer)
        if step.layer.name == HOSTILE and not step.is_on_host:
            first, *others = signature.inputs
            signature = signature._replace(inputs=(first._replace(strides=(0, 32, 1)), *others))
        return signature, memories

    monkeypatch.setattr(Cursor, "_gather", faulty)
    comparison = wr.compare(*layered(second=HOSTILE), device=software_device)
    assert [row.diverges for row in comparison.rows[:3]] == [False, True, True]
    assert comparison.first_divergence.layer.name == HOSTILE
    assert f"diverges is {HOSTILE!r}" in text_of(comparison._repr_html_())


def test_showing_a_large_tensor_reads_nothing_back(fresh_device):
    with wr.record() as trace:
        large = wr.tensor(noise(64, 64), fresh_device)
        assert "Not read back" in text_of(large._repr_html_())
    assert trace.tensors[0].readbacks == ()
    small = wr.tensor([1.5, 2.5], fresh_device)
    assert "[1.5 2.5]" in text_of(small._repr_html_())
    small.dispose()
    assert "disposed" in text_of(small._repr_html_())
    assert fresh_device.summary in text_of(fresh_device._repr_html_())


def test_a_hostile_name_stays_text(software_device, tmp_path):
    name, x = HOSTILE + "\x01", noise(4)
    proto = build([node("Neg", "x", "y")], {name: x})
    proto.graph.node[0].input[0] = name
    model = wr.load(proto)
    assert HOSTILE in text_of(reprs.model_html(model))
    with wr.Worker(model, device=software_device) as worker:
        trace = worker.trace(x, values=[name])
        next(worker.steps(x))
        assert HOSTILE in text_of(worker.storage.peek_tensor(name)._repr_html_())
    trace._title = name
    for suffix in ("svg", "html", "json", "perfetto.json"):
        trace.save(tmp_path / f"t.{suffix}")
    assert HOSTILE in text_of((tmp_path / "t.svg").read_text(encoding="utf-8"))
    assert "<img" not in (tmp_path / "t.html").read_text(encoding="utf-8")
    assert wr.Trace.load(tmp_path / "t.json").tensors[0].name == name
    assert json.loads((tmp_path / "t.perfetto.json").read_text())["traceEvents"]


def test_the_trace_and_demo_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build([node("Softmax", "x", "y")], {"x": (np.float32, ["n", 8])}), "m.onnx")
    result = CliRunner().invoke(cli.app, "trace m.onnx -o t.json --shape n=3")
    assert result.exit_code == 0 and "t.json" in result.output
    trace = wr.Trace.load("t.json")
    assert trace.tensors[0].shape == (3, 8) and set(trace._snapshots) == {"x", "y"}
    assert "wgpu-runtime-demo.html" in CliRunner().invoke(cli.app, "demo").output
    assert "digits.onnx" in (tmp_path / "wgpu-runtime-demo.html").read_text(encoding="utf-8")
