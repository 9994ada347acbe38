"""Two runs side by side."""

import gc

import numpy as np
import pytest
from conftest import open_device
from graphs import build, node, noise
from traced import blocks, with_nan

import wgpu_runtime as wr
from wgpu_runtime.memory import gpu_of
from wgpu_runtime.profiling import rerun_of


@pytest.fixture(scope="module")
def traced(software_device):
    def traced(model, inputs, values=None, **options):
        with wr.Worker(model, device=software_device, **options) as worker:
            return worker.trace(inputs, values)

    return traced


def test_two_precisions(traced, software_device):
    model, inputs = blocks()
    diff = traced(model, inputs).diff(traced(model, inputs, precision="float16"))
    assert [row.layers for row in diff.rows] == [((n,), (n,)) for n in range(6)]
    up = diff.rows[1]
    assert (up.weight_bytes, up.module) == ((32768, 16384), "net/blocks.0/up")
    exact, rough = (
        wr.Worker(model, device=software_device, precision=x).run(inputs)["y"].astype(np.float64)
        for x in ("float32", "float16")
    )
    error = np.abs(rough - exact).max()
    assert error > 0
    assert diff.output_errors["y"] == pytest.approx((error, error / np.abs(exact).max()))
    assert diff.rows[-1].relative_error == diff.output_errors["y"][1]
    assert "'y' has a relative error" in repr(diff)


def test_fusion_may_differ(traced):
    model, inputs = blocks()
    row = traced(model, inputs).diff(traced(model, inputs, optimize=False)).rows[1]
    assert row.nodes == ("/net/blocks.0/up/MatMul", "/net/blocks.0/Relu")
    assert (row.layers, row.tensor) == (((1,), (1, 2)), "wide0")
    assert row.relative_error < 1e-6


def test_two_batch_sizes_have_no_errors(traced):
    diff = traced(*blocks(16)).diff(traced(*blocks(32)))
    assert diff.rows[1].nbytes == (16 * 256 * 4, 32 * 256 * 4)
    assert {row.relative_error for row in diff.rows} == {None}
    assert "different inputs" in diff.note


def test_two_exports_with_other_names(traced):
    diff = traced(*blocks()).diff(traced(*blocks(prefix="/wrapper/model")))
    assert [row.layers for row in diff.rows] == [((n,), (n,)) for n in range(6)]
    assert {row.relative_error for row in diff.rows} == {0}


def test_a_layer_that_only_one_run_has(traced):
    inputs, weights = {"x": noise(4, 8)}, {"w": noise(8, 8)}
    start, end = node("Softmax", "x", "a", name="start"), node("MatMul", "a w", "y", name="end")
    extra = [node("CumSum", "a axis", "b", name="extra"), node("MatMul", "b w", "y", name="end")]
    first = wr.load(build([start, end], inputs, constants=weights))
    second = wr.load(build([start, *extra], inputs, constants={**weights, "axis": np.array(1)}))
    rows = traced(first, inputs).diff(traced(second, inputs)).rows
    assert [row.name for row in rows] == ["start", "extra", "end"]
    assert (rows[1].layers, rows[1].seconds[0]) == (((), (1,)), None)
    assert rows[0].relative_error == 0 < rows[2].relative_error


def test_saved_traces_compare_their_snapshots(traced, tmp_path):
    model, inputs = blocks()
    live = [traced(model, inputs, ["y"], precision=x) for x in ("float32", "float16")]
    for number, trace in enumerate(live):
        trace.save(tmp_path / f"{number}.json")
    first, second = (wr.Trace.load(tmp_path / f"{number}.json") for number in range(2))
    diff, expected = first.diff(second), live[0].diff(live[1])
    assert [row.seconds for row in diff.rows] == [row.seconds for row in expected.rows]
    assert diff.output_errors == expected.output_errors


def test_nans_in_the_same_places_agree(traced):
    trace = traced(*with_nan(), optimize=False)
    assert trace.diff(trace).output_errors == {"y": (0, 0)}


def test_each_model_runs_again_on_its_own_device(traced):
    inputs = {"x": noise(4, 8)}
    model = wr.load(build([node("Softmax", "x", "y")], inputs))
    other = wr.Worker(model, device=open_device()).trace(inputs)
    gc.collect()
    pipelines = gpu_of(rerun_of(other).device).pipelines
    before = pipelines.bind_groups_created
    assert "y" in traced(model, inputs).diff(other).output_errors
    assert pipelines.bind_groups_created > before
    rerun_of(other).device.dispose()
    diff = other.diff(other)
    assert diff.rows and not diff.output_errors and "could not run again" in diff.note


def test_bad_requests(tmp_path):
    planned = wr.plan(blocks()[0])
    with pytest.raises(wr.InputError, match="A Trace is needed"):
        planned.diff("other.json")
    with pytest.raises(wr.InputError, match=r"must end in \.html"):
        planned.diff(planned).save(tmp_path / "diff.json")
