"""Steps on workers, storages and sessions."""

import asyncio
import functools
import tempfile
from pathlib import Path

import numpy as np
from graphs import build, ints, node
from samples import lookup

import wgpu_runtime as wr
from fuzzing.corpus import body_of, grid, nodes_of
from fuzzing.tensor_steps import must_fail, writing
from fuzzing.world import Held, Store, step

STEPS = {}
_ROWS = {"x": (np.float32, ("rows", 4))}


@functools.cache
def _models():
    """Each takes `x` of four columns, with its outputs as a function of that."""
    w = grid(4, 4)
    dense = build(nodes_of("p = MatMul x w\nr = Relu p\ny = Add r x"), _ROWS, "y", {"w": w})
    views = build(nodes_of("y = Identity x\nn = Neg x\nz = Transpose n"), _ROWS, "y z")
    twins = build(nodes_of("y = Neg x\nz = Identity y"), _ROWS, "y z x")
    ends = {"i": np.int64(0), "go": np.True_, "state": (np.float32, None)}
    body = body_of("again = Identity go\nnext = Add state x", ends, "again next")
    loop = build([node("Loop", "two _ x", "y", body=body)], _ROWS, "y", {"two": np.int64(2)})
    found = build(nodes_of("z = NonZero x\ny = Tile x two"), _ROWS, "y z", {"two": ints(2, 1)})
    return [
        (dense, lambda x: {"y": np.maximum(x @ w, 0) + x}),
        (views, lambda x: {"y": x, "z": -x.T}),
        (twins, lambda x: {"y": -x, "z": -x, "x": x}),
        (loop, lambda x: {"y": 3 * x}),
        (found, lambda x: {"y": np.tile(x, (2, 1)), "z": np.array(np.nonzero(x), np.int64)}),
    ]


class Runner:
    """A worker, with the shadows of its input and of its last outputs."""

    def __init__(self, worker, function, allocator, on_gpu):
        self.worker, self.function, self.allocator = worker, function, allocator
        self.on_gpu = on_gpu
        self.input = None
        self.outputs = {}

    def lose_outputs(self, world):
        self.outputs = {}
        world.mark("stale", lambda held: held.owner is self)

    def call(self, world, function, *uses):
        """What is built on a disposed allocator may fail at any call."""
        is_doomed = any(x is self.allocator for x in world.disposed)
        errors = (wr.TensorDisposedError,) * is_doomed
        return world.call(function, self.worker, *uses, may_raise=errors)

    def ran(self, source):
        self.outputs = {}
        for name, values in self.function(source.values).items():
            store = Store(np.array(values).reshape(-1), source.store.is_known)
            source.store.aliases.append(store)
            self.outputs[name] = store, values.shape


def _is_input(held):
    is_tame = held.store.is_known and np.abs(held.values.astype(np.float64)).max(initial=0) < 1e4
    return held.shape[1:] == (4,) and held.values.dtype == np.float32 and is_tame


def _input(world):
    """A tensor, or an array that is held like one."""
    if world.chance(0.6) and any(map(_is_input, world.tensors)):
        return world.held(_is_input)
    array = world.array((world.pick([0, 1, 2, 3, 70]), 4), "f4")
    return Held(array.copy(), Store(array.reshape(-1)), array.shape)


def _compare(world, results, expected):
    world.expect(len(results), len(expected), "the count of outputs")
    for name, values in expected.items():
        world.expect(results[name], values, "an output")
        later = results[name], np.array(values), "an output, later on,"
        world.pending.append(functools.partial(world.expect, *later))


@step(STEPS, 5)
def new_worker(world):
    proto, function = world.pick(_models())
    allocator = world.pick([None, None, *world.allocators])
    options = {"backend": world.pick(["gpu"] * 4 + ["cpu"]), "optimize": world.chance(0.7)}
    world.note(f"  {proto.graph.node[0].op_type} {options}, allocator: {allocator is not None}")
    runner = Runner(None, function, allocator, options["backend"] == "gpu")
    make = functools.partial(wr.Worker, device=world.device, allocator=allocator, **options)
    runner.worker = runner.call(world, lambda: make(wr.load(proto)))
    world.runners.append(runner)


@step(STEPS, 5)
def run(world):
    runner, source = world.pick(world.runners), _input(world)
    worker, x, expected = runner.worker, source.tensor, runner.function(source.values.copy())
    ways = {
        "run": lambda: worker.run(x),
        "await": lambda: asyncio.run(worker.run_async({"x": x})),
        "stream": lambda: list(worker.stream([x] * (1 + 2 * (not source.is_borrowed))))[-1],
    }
    world.note(f"  {(way := world.pick(list(ways)))} {x!r:.60}")
    runner.lose_outputs(world)
    _compare(world, runner.call(world, ways[way], source), expected)


@step(STEPS, 7)
def execute(world):
    runner = world.pick(world.runners)
    worker, storage = runner.worker, runner.worker.storage
    is_set = runner.input is not None and world.chance(0.3)
    source, runner.input = runner.input if is_set else _input(world), None
    given = None if is_set else {"x": source.tensor}

    def by_hand():
        if given:
            storage.set_input("x", source.tensor)
        storage.dispose_on_execute()
        for layer in storage.layers:
            storage.prepare_layer(layer)
            storage.gather_inputs(layer)
            storage.execute(layer)
            storage.dispose_after_layer(layer)
            storage.post_layer_cleanup()

    ways = {
        "execute": lambda: worker.execute(given),
        "steps": lambda: list(worker.steps(given)),
        "by hand": by_hand,
        "one step": lambda: next(worker.steps(given)),
    }
    way = world.pick(["execute"] * 3 + list(ways))
    world.note(f"  {way} {given!r:.60}")
    snapshot = Held(
        None, Store(source.values.copy().reshape(-1), source.store.is_known), source.shape
    )
    runner.lose_outputs(world)
    runner.call(world, ways[way], source)
    runner.input = None if source.is_borrowed else source
    if way != "one step":
        runner.ran(snapshot if source.is_borrowed else source)


@step(STEPS, 8)
def get_output(world):
    runner = world.pick([runner for runner in world.runners if runner.outputs])
    name = world.pick(list(runner.outputs))
    store, shape = runner.outputs[name]
    if not store.is_known:
        return
    if world.chance(0.5):
        tensor = runner.call(world, lambda: runner.worker.peek_output(name))
        world.tensors.append(Held(tensor, store, shape, runner, is_borrowed=True))
    else:
        del runner.outputs[name]
        world.mark("stale", lambda held: held.store is store)
        tensor = runner.call(world, lambda: runner.worker.take_output(name))
        taken = world.hold(tensor, store.flat.reshape(shape))
        taken.store.aliases.append(store)
    world.note(f"  {tensor!r}")


@step(STEPS, 3)
def write_to_peeked(world):
    """It reaches no other output and no input."""
    held = world.held(
        lambda x: isinstance(x.owner, Runner) and x.state == "alive" and x.values.size
    )
    value = world.array((), held.values.dtype)
    writing(world, held, lambda: held.tensor.data.upload(value, 1))
    held.store.flat[0] = value


@step(STEPS, 1)
def trace(world):
    runner = world.pick([runner for runner in world.runners if runner.on_gpu])
    source = _input(world)
    runner.lose_outputs(world)
    record = runner.call(world, lambda: runner.worker.trace(source.tensor, ["y"]), source)
    with tempfile.TemporaryDirectory() as folder:
        record.save(path := Path(folder, "trace.json"))
        world.expect(wr.Trace.load(path).peak_bytes, record.peak_bytes, "a saved trace")


@step(STEPS, 2)
def wrong_input(world):
    runner = world.pick(world.runners)
    wrong = world.pick([{}, {"z": 1}, np.ones((2, 3), "f4"), np.ones((2, 4), "i4"), {"x": None}])
    runner.lose_outputs(world)
    runner.input = None
    must_fail(world, lambda: runner.worker.run(wrong), runner.worker)


@step(STEPS, 1)
def index_fault(world):
    """The error comes when the result is read, and the next run is right."""
    worker = world.call(lambda: wr.Worker(lookup(), device=world.device), world.device)
    for ids in ([0, 3], [2, -3]):
        worker.execute(ints(*ids))
        taken = worker.take_output()
        try:
            world.expect(taken.numpy(), np.float32([60, 20]), "a look-up")
        except wr.InputError:
            world.expect(ids, [0, 3], "the run that failed")


@step(STEPS, 1)
def use_storage(world):
    runner, values = world.pick(world.runners), world.array()
    storage, where = runner.worker.storage, world.pick(["gpu", "cpu"])

    def stored():
        made = storage.allocate_tensor_and_store("mine", values.shape, values.dtype, where)
        made.data.upload(values, values.shape)
        return storage.take_tensor_ownership("mine") if is_taken else storage.get_tensor("mine")

    is_taken = world.chance(0.5)
    tensor = runner.call(world, stored)
    details = {} if is_taken else {"state": "stale", "is_borrowed": True}
    world.verify(world.hold(tensor, values, **details))


@step(STEPS, 2)
def dispose_worker(world):
    runner = world.pick(world.runners)
    repr((runner.worker, runner.worker.stats))
    runner.lose_outputs(world)
    if world.chance(0.3):
        world.runners.remove(runner)
        runner.worker = None
    else:
        runner.worker.dispose()
        world.disposed.append(runner.worker)


@step(STEPS, 1)
def session(world):
    proto, function = world.pick(_models())
    x = world.array((world.pick([1, 3]), 4), "f4")
    made = wr.InferenceSession(proto.SerializeToString())
    names = [output.name for output in made.get_outputs()]
    _compare(world, dict(zip(names, made.run(None, {"x": x}), strict=True)), function(x))
