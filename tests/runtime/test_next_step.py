"""A decoder's next step is planned while its caller waits for this one."""

import gc
import weakref

import numpy as np
import pytest
from graphs import assert_same, build, ints, node, noise
from runtime.test_state import FLOAT, attention, fed_back, history, worker_of

import wgpu_runtime as wr
from wgpu_runtime.runtime import latest_run, planner


def masked():
    nodes = [
        node("Concat", "past x", "all", axis=0),
        node("Mul", "all mask", "kept"),
        node("ReduceSum", "kept zero", "y"),
    ]
    inputs = {"x": (FLOAT, (1, 3)), "past": (FLOAT, ("past", 3)), "mask": (FLOAT, ("all", 1))}
    proto = build(nodes, inputs, "y all", {"zero": ints(0)})

    def token(i):
        return {"x": noise(1, 3, seed=i), "mask": noise(i + 1, 1, seed=i)}

    return proto, {"past": "all"}, {"past": noise(0, 3)}, token


@pytest.fixture
def recorded(monkeypatch):
    """One item for each plan that is worked out."""
    calls, finish = [], planner.Planner._finish
    monkeypatch.setattr(planner.Planner, "_finish", lambda *a: calls.append(a) or finish(*a))
    return calls


@pytest.mark.parametrize("make", [attention, masked])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_only_the_steps_around_a_move_of_the_cache_record_before_they_submit(
    device, recorded, make, as_tensors
):
    late = []
    with worker_of(make, device) as worker:
        for step, (inputs, y) in enumerate(fed_back(make, 28)):
            recorded.clear()
            worker.execute(
                {k: wr.tensor(x, device) if as_tensors else x for k, x in inputs.items()}
            )
            late += [step] * bool(recorded)
            assert_same(worker.peek_output("y").numpy(), y)
    assert late[0] == 0 and len(late) <= 8


def test_inputs_that_change_in_other_ways_are_not_guessed_at(device, recorded):
    with worker_of(history, device) as worker:
        for length in (2, 5, 3, 7, 4, 9):
            worker.execute({"x": noise(2, length, 3)})
            recorded.clear()
            worker.peek_output("y").numpy()
            assert not recorded


def test_a_wrong_guess_leaves_no_trace(device):
    def run(reads_each_step):
        with worker_of(history, device) as worker:
            for length in (9, 9, 10, 11, 12, 1, 1, 2, 3, 1):
                worker.execute({"x": noise(2, length, 3, seed=length)})
                if reads_each_step:
                    worker.peek_output("y").numpy()
            plans = latest_run(worker.storage).prepared.plans.plans.values()
            return worker.peek_output("y").numpy(), [x.plan.slots for x in plans]

    (guessed, layouts), (plain, plain_layouts) = run(True), run(False)
    assert np.array_equal(guessed, plain) and layouts == plain_layouts


def test_a_step_that_would_fail_fails_only_when_it_is_run(device):
    nodes = [
        node("Concat", "past x", "all", axis=0),
        node("Shape", "all", "length"),
        node("Slice", "table zero length", "rows"),
        node("Add", "all rows", "y"),
    ]
    inputs = {"x": (FLOAT, (1,)), "past": (FLOAT, ("past",))}
    proto = build(nodes, inputs, "y all", {"table": np.arange(9, dtype=FLOAT), "zero": ints(0)})
    with wr.Worker(wr.load(proto), device=device, state={"past": "all"}) as worker:
        for length in range(1, 10):
            assert_same(worker.run({"x": [1]})["y"], np.arange(length, dtype=FLOAT) + 1)
        with pytest.raises(wr.InputError, match="broadcast"):
            worker.run({"x": [1]})


def test_a_plan_that_is_still_to_be_made_keeps_no_worker_alive(device):
    worker = worker_of(attention, device)
    for inputs, _ in fed_back(attention, 5):
        worker.execute(inputs)
    planners = latest_run(worker.storage).prepared.plans._planners.values()
    references = [weakref.ref(each) for each, _ in planners]
    del worker, planners
    gc.collect()
    assert references and not any(reference() for reference in references)
    assert wr.ones(1, device=device).numpy() == 1
