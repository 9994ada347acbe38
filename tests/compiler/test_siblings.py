"""Alike layers, and the parts of one layer, share a dispatch only where they are independent."""

import numpy as np
import pytest
from graphs import assert_same, build, checked, ints, node, noise, run
from random_graphs import RandomGraph

import wgpu_runtime as wr

CACHES = [node("Concat", f"past_{x} new_{x}", x, axis=1) for x in "kv"]


def test_two_caches_grow_in_one_dispatch(device):
    names = [f"{age}_{x}" for age in ("past", "new") for x in "kv"]
    nodes = [*CACHES, node("Sub", "k v", "y")]
    proto = build(nodes, {name: (np.float32, [3, name[:3], 8]) for name in names}, "y k v")
    k, v = noise(2, 3, 40, 8)
    with wr.Worker(wr.load(proto), device=device, state={"past_k": "k", "past_v": "v"}) as worker:
        inputs = {"past_k": k[:, :2], "past_v": v[:, :2]}
        for at in range(2, 40):
            y = worker.run({**inputs, "new_k": k[:, at : at + 1], "new_v": v[:, at : at + 1]})["y"]
            assert_same(y, (k - v)[:, : at + 1], 0)
            inputs = {}
        assert worker.stats.dispatches == 2


def test_a_layer_that_reads_its_sibling_runs_after_it(device):
    nodes = [node("Concat", "a b", "k", axis=0), node("Transpose", "k", "t")]
    nodes += [node("Concat", "c t", "y", axis=0)]
    inputs = {"a": noise(1, 4), "b": noise(3, 4), "c": noise(2, 4)}
    assert "Concats" not in checked(nodes, inputs, device)[1]


@pytest.mark.parametrize(("count", "dispatches"), [(3, 1), (7, 1), (20, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_the_parts_of_a_concat_share_the_bindings_of_a_dispatch(device, count, dispatches, dtype):
    inputs = {f"x{at}": noise(3, 68 + 4 * at, dtype=dtype)[:, :-1] for at in range(count)}
    inputs = {name: x.T.copy().T for name, x in inputs.items()}
    nodes = [node("Transpose", name, f"{name}.t") for name in inputs]
    nodes += [node("Concat", " ".join(f"{name}.t" for name in inputs), "y", axis=0)]
    assert checked(nodes, inputs, device, tolerance=0)[0].dispatches == dispatches


def test_gathers_with_the_same_indices_merge_and_report_their_own_faults(device):
    inputs = {"a": noise(5, 9), "b": noise(5, 4), "c": noise(5, 9, seed=1)}
    inputs["at"] = ints(0, 3, -4, 1, 2)[:, None]
    nodes = [node("GatherElements", f"{x} at", f"y{x}", axis=1) for x in "abc"]
    assert checked(nodes, inputs, device, outputs="ya yb yc")[0].dispatches == 2
    with pytest.raises(wr.InputError, match="the axis has 4 entries"):
        run(build(nodes, inputs, "ya yb yc"), {**inputs, "at": inputs["at"] + 1}, device)


def test_rotations_merge_and_a_budget_still_cuts_them(software_device):
    graph = RandomGraph(0, shape=(16, 4, 32, 32), layers=0)
    graph.add_rotations("x", 16, 4, 32, 32)
    model = wr.load(graph.model())
    with wr.Worker(model, device=software_device) as worker:
        (expected,) = worker.run(graph.inputs).values()
        assert [x.op_type for x in worker.storage.layers].count("Rotations") == 1
    with wr.Worker(model, device=software_device, budget_bytes=expected.nbytes // 2) as worker:
        assert_same(*worker.run(graph.inputs).values(), expected, 0)
