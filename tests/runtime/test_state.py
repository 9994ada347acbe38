"""`Worker(model, state=...)`: inputs that are fed from the outputs of the run before."""

import numpy as np
import pytest
from graphs import assert_same, build, floats, ints, node, noise, oracle
from runtime.test_generation import decoder
from runtime.test_one_engine import Watcher

import wgpu_runtime as wr
from wgpu_runtime.runtime import latest_run

FLOAT = np.float32
CACHE = {"key": "new_key", "value": "new_value"}


def by_execute(worker, inputs):
    worker.execute(inputs)
    return worker.peek_output("y").numpy()


def by_steps(worker, inputs):
    list(worker.steps(inputs))
    return worker.peek_output("y").numpy()


def by_hand(worker, inputs):
    storage = worker.storage
    for name, value in inputs.items():
        storage.set_input(name, value)
    storage.dispose_on_execute()
    for layer in storage.layers:
        storage.prepare_layer(layer)
        storage.execute(layer)
        storage.dispose_after_layer(layer)
        storage.post_layer_cleanup()
    return storage.peek_tensor("y").numpy()


WAYS = {
    "run": lambda worker, inputs: worker.run(inputs)["y"],
    "execute": by_execute,
    "steps": by_steps,
    "hand": by_hand,
}


def cell():
    nodes = [node("MatMul", "h w", "p"), node("Add", "p x", "s"), node("Tanh", "s", "next")]
    inputs = dict.fromkeys("xh", (FLOAT, ("batch", 8)))
    proto = build([*nodes, node("Neg", "next", "y")], inputs, "y next", {"w": noise(8, 8) / 3})
    return (
        proto,
        {"h": "next"},
        {"h": np.zeros((2, 8), FLOAT)},
        lambda i: {"x": noise(2, 8, seed=i)},
    )


def swap():
    nodes = [node("Transpose", "b", "a2"), node("Add", "a x", "b2"), node("Sub", "a b", "y")]
    proto = build(nodes, dict.fromkeys("xab", noise(3, 3)), "y a2 b2")
    zeros = dict.fromkeys("ab", np.zeros((3, 3), FLOAT))
    return proto, {"a": "a2", "b": "b2"}, zeros, lambda i: {"x": noise(3, 3, seed=i)}


def history():
    nodes = [node("Concat", "past x", "all", axis=1), node("ReduceSum", "all one", "y")]
    inputs = {"x": (FLOAT, (2, "n", 3)), "past": (FLOAT, (2, "past", 3))}
    proto, empty = build(nodes, inputs, "y all", {"one": ints(1)}), noise(2, 0, 3)
    return proto, {"past": "all"}, {"past": empty}, lambda i: {"x": noise(2, 1 + i % 7, 3, seed=i)}


def ring():
    nodes = [node("ScatterND", "rows at x", "new"), node("ReduceSum", "new zero", "y")]
    inputs = {"rows": noise(5, 4), "at": ints(0)[None], "x": noise(1, 4)}
    proto, zeros = build(nodes, inputs, "y new", {"zero": ints(0)}), {"rows": 0 * noise(5, 4)}
    return proto, {"rows": "new"}, zeros, lambda i: {"at": ints(i % 5)[None], "x": noise(1, 4) * i}


def attention():
    def token(i):
        return {"x": noise(1, 1, 32, seed=i), "positions": ints(i % 40)[None]}

    return decoder(), CACHE, dict.fromkeys(CACHE, noise(1, 2, 0, 8)), token


def grouped_query():
    heads = {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft"}
    reads = "q k k key value last total"
    nodes = [node("GroupQueryAttention", reads, "y new_key new_value", **heads)]
    inputs = {"q": noise(1, 1, 32), "k": noise(1, 1, 16), "last": np.int32([0])}
    inputs |= {"total": np.int32(1), **dict.fromkeys(CACHE, (FLOAT, (1, 2, "past", 8)))}

    def token(i):
        lengths = {"last": np.int32([i]), "total": np.array(i + 1, np.int32)}
        return {"q": noise(1, 1, 32, seed=i), "k": noise(1, 1, 16, seed=i), **lengths}

    empty = dict.fromkeys(CACHE, noise(1, 2, 0, 8))
    return build(nodes, inputs, "y new_key new_value"), CACHE, empty, token


def fed_back(make, count):
    """Each run's inputs and `y`, from ONNX Runtime with the state fed back by hand."""
    proto, pairs, state, inputs_for = make()
    for inputs in map(inputs_for, range(count)):
        names = (output.name for output in proto.graph.output)
        results = dict(zip(names, oracle(proto, inputs | state), strict=True))
        state = {name: results[output] for name, output in pairs.items()}
        yield inputs, results["y"]


def worker_of(make, device, **options):
    proto, pairs, *_ = make()
    return wr.Worker(wr.load(proto), device=device, state=pairs, **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [cell, swap, history, ring, attention, grouped_query])
def test_state_is_fed_back_and_starts_anew_after_a_reset(device, make, way):
    expected = list(fed_back(make, 36))
    variants = [{}, {"storage": Watcher()}, *[{"backend": "cpu"}] * (make is not grouped_query)]
    for options in variants if way == "run" else variants[:1]:
        with worker_of(make, device, **options) as worker:
            for count in (36, 3):
                for inputs, y in expected[:count]:
                    assert_same(WAYS[way](worker, inputs), y)
                worker.reset_state()


@pytest.mark.parametrize("make", [history, ring, attention, grouped_query])
def test_a_cache_stays_where_it_is(fresh_device, make):
    places, inputs_for = [], make()[3]
    with worker_of(make, fresh_device) as worker:
        for i in range(200):
            assert list(worker.run(inputs_for(i))) == ["y"]
            value, *_ = latest_run(worker.storage).prepared.state.values.values()
            places.append(value.data.range.buffer.id)
    assert np.count_nonzero(np.diff(places)) <= 10


def test_state_can_be_given_read_and_taken(device):
    (first, _), (second, y), (third, last) = fed_back(history, 3)
    with worker_of(history, device) as worker, wr.tensor(first["x"], device) as given:
        assert_same(worker.run({**second, "past": given})["y"], y)
        with worker.take_output("all") as taken:
            both = np.concatenate([first["x"], second["x"]], axis=1)
            assert_same(by_execute(worker, third), last)
            assert_same(taken.numpy(), both)
        assert_same(given.numpy(), first["x"])
        assert worker.run(first, outputs=["all"])["all"].shape == (2, 7, 3)


@pytest.mark.parametrize(
    "state, cause",
    [
        ({"hh": "next"}, "no input 'hh'"),
        ({"h": "nxt"}, "no output"),
        ({"h": "count"}, "one type and shape"),
        ({"h": "wide"}, "one type and shape"),
        (["h"], "must be a dict"),
    ],
)
def test_bad_state_is_refused(software_device, state, cause):
    nodes = [node("Neg", "h", "next"), node("Cast", "h", "count", to=7)]
    nodes.append(node("Concat", "h h", "wide", axis=0))
    model = wr.load(build(nodes, {"h": noise(4)}, "next count wide"))
    with pytest.raises(wr.InputError, match=cause):
        wr.Worker(model, device=software_device, state=state)


@pytest.mark.parametrize("way", WAYS)
def test_a_refused_input_leaves_the_state(device, way):
    with worker_of(cell, device) as worker:
        for inputs, y in fed_back(cell, 3):
            assert_same(WAYS[way](worker, inputs), y)
            for wrong in (noise(2, 9), noise(3, 8)):
                with pytest.raises(wr.InputError):
                    WAYS[way](worker, {"x": wrong})


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_on_the_device_says_that_the_state_was_reset(device, way):
    expected = list(fed_back(ring, 4))
    with worker_of(ring, device) as worker:
        for _ in range(2):
            for inputs, y in expected:
                assert_same(WAYS[way](worker, inputs), y)
            with pytest.raises(wr.InputError, match="state was reset"):
                WAYS[way](worker, {**inputs, "at": ints(9)[None]})


@pytest.mark.parametrize("failing", ["total", "y"])
def test_a_run_that_stops_leaves_the_state_or_says_that_it_was_reset(software_device, failing):
    class Faulty(wr.ModelStorage):
        fails = False

        def execute(self, layer):
            if self.fails and layer.outputs == (failing,):
                raise KeyError
            super().execute(layer)

    nodes = [
        node("Add", "sum x", "total"),
        node("Softmax", "total", "s"),
        node("Sub", "total s", "y"),
    ]
    model = wr.load(build(nodes, dict.fromkeys(("sum", "x"), floats(1)), "y total"))
    options = {"storage": Faulty(), "state": {"sum": "total"}}
    with wr.Worker(model, device=software_device, **options) as worker:
        assert [worker.run({"x": [5]})["y"].item() for _ in "ab"] == [4, 9]
        worker.storage.fails = True
        with pytest.raises(KeyError) as caught:
            worker.run({"x": [5]})
        worker.storage.fails = False
        was_reset = "reset" in str(getattr(caught.value, "__notes__", ""))
        assert was_reset == (failing == "y")
        assert worker.run({"x": [5]})["y"].item() == (4 if was_reset else 14)
