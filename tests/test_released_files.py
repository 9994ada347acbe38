"""Files that the first release wrote open whole. Never write them again: users have such files."""

import json
import pickle

import onnx
from conftest import open_device
from graphs import assert_same, floats, noise
from processes import ROOT
from profiling.test_tuning import cache  # noqa: F401
from samples import WIDTH, mlp_output, mlp_proto
from typer.testing import CliRunner

import wgpu_runtime as wr
from wgpu_runtime import cli

RELEASED = ROOT / "tests/released"


def cut_to(old, new):
    """`new` without the fields that have been added since `old`."""
    if isinstance(old, dict):
        return {key: cut_to(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_a_trace(tmp_path):
    trace = wr.Trace.load(RELEASED / "trace.json")
    trace.save(tmp_path / "again.json")
    before, after = (
        json.loads(path.read_text("utf-8"))
        for path in (RELEASED / "trace.json", tmp_path / "again.json")
    )
    assert before | {"version": 2} == cut_to(before, after) and before["values"]
    # It shows what it has, and makes up nothing else.
    (whole,) = trace.modules
    assert whole.seconds == sum(layer["seconds"] for layer in before["layers"])
    assert (whole.flops, trace.latency, trace.weights) == (None, None, ())
    assert trace.peak_tensors and trace.diff(trace).rows


def test_a_models_pickle():
    model, x = pickle.loads((RELEASED / "model.pickle").read_bytes()), noise(3, WIDTH)
    assert_same(wr.Worker(model).run(x)["y"], mlp_output(x))


def test_a_saved_kernel(device):
    with wr.Worker(wr.load(RELEASED / "kernel.onnx"), device=device) as worker:
        (y,) = worker.run(floats(1, 2, 3)).values()
    assert y.tolist() == [2.5, 5.5, 8.5]


def test_a_kernels_pickle():
    scale, y = pickle.loads((RELEASED / "kernel.pickle").read_bytes()), wr.zeros(2)
    scale(x=floats(1, 2), y=y, factor=4, threads=2)
    assert y.tolist() == [4, 8]


def test_a_tuning_cache(cache):  # noqa: F811
    stored = json.loads((RELEASED / "tuning.json").read_text("utf-8"))
    cache.path.parent.mkdir()
    # A cache serves only the adapter that it names.
    cache.path.write_text(json.dumps(stored | {"setup": cache.setup}))
    assert open_device()._gpu.target.tuning.choices == stored["choices"]


def test_the_report_of_inspect(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "mlp.onnx")
    result = CliRunner().invoke(cli.app, ["inspect", str(tmp_path / "mlp.onnx"), "--json"])
    before = json.loads((RELEASED / "inspect.json").read_text("utf-8"))
    assert cut_to(before, json.loads(result.output)) == before
