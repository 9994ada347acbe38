import json
import re
import sys

import numpy as np
import onnx
import pytest
from graphs import assert_same, build, node, noise
from processes import NO_ADAPTER, python
from samples import WIDTH, mlp_output, mlp_proto
from traced import branching, looping

import wgpu_runtime as wr
from wgpu_runtime import cli
from wgpu_runtime.cli.demo import MODEL, SAMPLES

X = noise(5, WIDTH)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with some files, and gives its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)
    onnx.save(mlp_proto(), "mlp.onnx")
    odd = [node("Frob", "a", "[b]", domain="acme"), node("Twiddle", "[b]", "y")]
    onnx.save(build(odd, {"a": X}), "odd.onnx")
    two = [node("Add", "a b", "file"), node("Neg", "a", "[bold]\x1b")]
    sizes = {"a": (np.float32, ("n", 2)), "b": (np.float32, ("n", None))}
    onnx.save(build(two, sizes, "file [bold]\x1b"), "two.onnx")
    np.save("x.npy", X)
    np.save("pickled.npy", np.array([{}]))
    np.savez("all.npz", x=X)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["wgpu-runtime", *line.split()])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, capsys.readouterr().out

    return call


def test_devices_marks_the_default(command):
    status, text = command("devices")
    assert status == 0 and re.search(rf"\d\*\s+{re.escape(wr.Device().summary)}", text)


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "all.npz", "x=all.npz"])
def test_run_reads_summarises_and_saves(command, given):
    status, text = command(f"run mlp.onnx -i {given} -o y.npy")
    assert status == 0 and re.search(
        rf"y +float32 +\(5, 32\) +{mlp_output(X).min():.4f}"[:-1], text
    )
    assert_same(np.load("y.npy"), mlp_output(X))


@pytest.mark.parametrize(
    ("shapes", "rows"), [("", 1), ("--shape n=3", 3), ("--shape a=4x2", 4), ("--shape b=6,2", 6)]
)
def test_run_makes_up_inputs(command, shapes, rows):
    status, text = command(f"run two.onnx --random {shapes} --output out.npz")
    assert status == 0 and r"[bold]\x1b" in text
    with np.load("out.npz") as saved:
        assert [array.shape for array in saved.values()] == [(rows, 2)] * 2 and "file" in saved


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run mlp.onnx", "InputError: No values were given for 'x'.*--random"),
        ("run mlp.onnx -i xx=x.npy", "InputError: .*no input 'xx'. Did you mean 'x'"),
        ("run mlp.onnx -i none.npy", "InputError: none.npy cannot be read"),
        ("run mlp.onnx -i pickled.npy", "InputError: .*never loaded"),
        ("run mlp.onnx -i mlp.onnx", "InputError: .*np.save"),
        ("run mlp.onnx --random --shape x=2x3", r"InputError: .*has shape \(2, 3\)"),
        ("run mlp.onnx --random --shape row=2", "InputError: .*Did you mean 'rows'"),
        ("run mlp.onnx --random --shape x=big", "InputError: .*cannot be read"),
        ("run mlp.onnx --random -o no/y.npz", "InputError: .*cannot be written"),
        ("run mlp.onnx --random --adapter abacus", "DeviceError: No adapter matches"),
        ("run two.onnx -i x.npy", "InputError: .*several inputs"),
        ("run two.onnx --random -o y.npy", "InputError: .*npz"),
        ("run x.npy --random", "ModelError: x.npy is not an ONNX model"),
        ("run odd.onnx --random", "(?s)UnsupportedError: .*Frob.*Twiddle"),
    ],
)
def test_errors_name_the_cause(command, line, message):
    assert re.match(message, command(line)[0])


def test_an_error_exits_non_zero_with_no_traceback(command, tmp_path):
    result = python("-m", "wgpu_runtime", "run", "odd.onnx", "--random", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("UnsupportedError: ")
    assert "Traceback" not in result.stderr


def test_inspect_reports_the_plan_with_no_adapter(command, tmp_path):
    line = "inspect mlp.onnx --shape rows=64"
    result = python("-m", "wgpu_runtime", *line.split(), "--json", cwd=tmp_path, **NO_ADAPTER)
    report = json.loads(result.stdout)
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["rows", 32]}]
    assert {"op_type": "MatMul", "runs_on": "gpu", "reason": "", "count": 2} in report["operators"]
    assert report["weights"] == {"count": 3, "bytes": (2 * 32 * 64 + 64) * 4}
    assert report["plan"]["peak_bytes"] == 4 * 64 * 32 * 4
    assert [tensor["name"] for tensor in report["plan"]["peak_tensors"]] == ["hidden", "x", "back"]
    assert re.search(r"(?s)Peak of activations: 32.00 KiB.*hidden +float32", command(line)[1])
    status, text = command("inspect odd.onnx")
    assert status == 1 and re.search(r"acme.Frob +1 +unsupported", text)


def test_bench_reports_latency(command):
    status, text = command("bench mlp.onnx --shape rows=7 --runs 2")
    assert status == 0 and re.search(r"(?s)x \(7, 32\).*Latency +[\d.]+ ms", text)


@pytest.mark.parametrize("limits", ["", "--limits baseline"])  # With timestamps, and without.
def test_bench_looks_inside_control_flow(command, limits):
    looping()[0].save("loop.onnx")
    assert re.search(r"loop/body/sum +CumSum +3 ", command(f"bench loop.onnx --runs 1 {limits}")[1])
    branching()[0].save("if.onnx")
    np.save("flag.npy", np.array(True))
    assert "choice/then_branch/product1" in command(f"bench if.onnx -i flag=flag.npy {limits}")[1]


def test_inspect_looks_inside_control_flow(command):
    branching()[0].save("if.onnx")
    text = command("inspect if.onnx")[1]
    assert re.search(r"(?s)MatMul +2 +gpu.*Planned for True.*choice/then_branch/p1 +float32", text)


def test_the_demo_classifies_on_the_adapter(command):
    status, text = command("demo")
    assert status == 0 and wr.default_device().summary in text and "Latency" in text
    assert int(re.search(r"\((\d+) of 360", text)[1]) >= 350 and "of weights" in text
    assert MODEL.stat().st_size + SAMPLES.stat().st_size < 200_000


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(tmp_path):
    onnx.save(build([node("Neg", "画像", "y")], {"画像": X}), tmp_path / "模型 1.onnx")
    arguments = "-m", "wgpu_runtime", "inspect", tmp_path / "模型 1.onnx"
    result = python(*arguments, PYTHONIOENCODING="cp1252")
    assert result.returncode == 0 and r"\u753b\u50cf" in result.stdout
