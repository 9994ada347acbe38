"""Steps on tensors, tensor data and allocators."""

import asyncio
import time

import numpy as np

import wgpu_runtime as wr
from fuzzing.world import Held, Store, step

STEPS = {}


def _is_own(held):
    return not held.is_borrowed


def random_index(world, shape):
    def item(dim):
        bound = lambda: world.pick([None, world.random.randint(-dim - 1, dim + 1)])  # noqa: E731
        if dim and world.chance(0.4):
            return world.random.randrange(-dim, dim)
        return slice(bound(), bound(), world.pick([None, None, 2, -1, -2]))

    items = [item(dim) for dim in shape[: world.random.randint(0, len(shape))]]
    return (*items, *world.pick([(), (), (None,), (...,)]))


@step(STEPS, 8)
def upload(world):
    array = world.array()
    given = np.asfortranarray(array) if array.ndim and world.chance(0.3) else array.copy()
    world.hold(world.call(lambda: wr.tensor(given, world.device), world.device), array)
    given[...] = 0


@step(STEPS, 2)
def typed_tensor(world):
    kind, dtype = world.pick([(wr.TensorFloat, "f4"), (wr.TensorInt, "i4")])
    data = world.array((9,), dtype)
    made = world.call(lambda: kind((2, 4), data, 1, device=world.device), world.device)
    world.hold(made, data[1:].reshape(2, 4))


def _new_data(world, count, dtype):
    if world.chance(0.4):
        return wr.ArrayTensorData(count, dtype)
    return world.call(lambda: wr.BufferTensorData(count, dtype, world.device), world.device)


@step(STEPS, 3)
def over_new_data(world):
    zeros = np.zeros_like(world.array())
    world.hold(wr.Tensor(_new_data(world, zeros.size, zeros.dtype), zeros.shape), zeros)


@step(STEPS, 3)
def share(world):
    held = world.held(_is_own)
    size = held.values.size
    if world.chance(0.5):
        shape, owner = world.pick([(size,), (1, size), held.shape[::-1]]), held.owner
        made = world.call(lambda: held.tensor.shallow_reshape(shape), held)
    else:
        shape, owner = (world.random.randint(0, size),), None
        made = world.call(lambda: wr.Tensor(held.tensor.data, shape), held)
    world.tensors.append(Held(made, held.store, shape, owner, held.state))


@step(STEPS, 3)
def copy(world):
    held = world.held(lambda held: held.store.is_known)
    world.hold(world.call(held.tensor.deep_copy, held), held.values)


@step(STEPS, 5)
def read(world):
    def polled(tensor):
        while not tensor.prepare_cache_for_access(blocking=False):
            time.sleep(0.001)
        return tensor.to_readonly_array().reshape(tensor.shape)

    def awaited(tensor):
        return asyncio.run(tensor.numpy_async())

    def downloaded(tensor):
        return tensor.data.download(tensor.shape)

    world.verify(world.held(), world.pick([wr.Tensor.numpy, np.array, polled, awaited, downloaded]))


@step(STEPS, 2)
def start_reading(world):
    """The values are those at the request, whatever happens before they are awaited."""
    held = world.held(lambda held: held.store.is_known)
    arrival, expected = world.call(held.tensor.numpy_async, held), held.values.copy()

    def check():
        values = world.call(lambda: asyncio.run(arrival))
        world.expect(values, expected, "an awaited readback")

    world.pending.append(check)


@step(STEPS, 2)
def touch_cache(world):
    held = world.held()
    name = world.pick(["clear_cache", "upload_if_dirty", "prepare_cache_for_access", "poll"])
    if name == "poll":
        world.call(lambda: held.tensor.prepare_cache_for_access(blocking=False), held)
    else:
        world.call(getattr(held.tensor, name), held)
    repr(held.tensor)


@step(STEPS, 3)
def read_part(world):
    held = world.held(lambda held: held.store.is_known)
    index = random_index(world, held.shape)
    world.note(f"  {held.tensor!r}[{index}]")
    part = world.call(lambda: held.tensor[index], held)
    if isinstance(part, wr.Tensor):
        world.verify(world.hold(part, held.values[index]))
    else:
        world.expect(part, held.values[index], "an element")


def writing(world, held, function, *uses):
    """A write that raises may have been done in part."""
    was_known, held.store.is_known = held.store.is_known, False
    held.store.written()
    world.call(function, held, *uses)
    held.store.is_known = was_known


@step(STEPS, 4)
def write_element(world):
    held = world.held(lambda held: _is_own(held) and held.values.size)
    at, value = world.random.randrange(held.values.size), world.array((), held.values.dtype)
    writing(world, held, lambda: held.tensor.flat.__setitem__(at, value))
    held.store.flat[at] = value


@step(STEPS, 3)
def write_part(world):
    held = world.held(_is_own)
    index = random_index(world, held.shape)
    shape = held.values[index].shape
    values = world.array(shape[world.random.randint(0, len(shape)) :], held.values.dtype)
    given = values
    if world.chance(0.4):
        given = world.call(lambda: wr.tensor(values, world.device), world.device)
    world.note(f"  {held.tensor!r}[{index}] = {given!r}")
    writing(world, held, lambda: held.tensor.__setitem__(index, given))
    held.values[index] = values


@step(STEPS, 3)
def write_data(world):
    held = world.held(_is_own)
    count = world.pick([held.values.size, world.random.randint(0, held.values.size)])
    values = world.array((count + 1,), held.values.dtype)
    writing(world, held, lambda: held.tensor.data.upload(values, count, 1))
    held.store.flat[:count] = values[1:]
    held.store.is_known |= count == held.store.flat.size


@step(STEPS, 1)
def grow_data(world):
    held = world.held(_is_own)
    writing(world, held, lambda: held.tensor.data.reserve(held.tensor.data.capacity + 100))
    held.store.is_known = False


@step(STEPS, 5)
def dispose_tensor(world):
    held = world.held(_is_own)
    if world.chance(0.2):
        world.call(lambda: held.tensor.data, held).dispose()
        world.mark("dead", lambda other: other.store is held.store)
        world.mark("stale", lambda other: other.store in held.store.aliases)
        held.store.written()
    elif world.allocators and world.chance(0.3):
        world.pick(world.allocators).release(held.tensor)
    else:
        held.tensor.dispose()
    held.state = "dead"


@step(STEPS, 2)
def drop_tensor(world):
    world.tensors.remove(world.pick(world.tensors))


@step(STEPS, 2)
def new_allocator(world):
    budget = world.pick([None, None, None, 0, 1024, 4096, 20_000, 1 << 20])
    world.has_budget |= budget is not None
    world.allocators.append(world.call(lambda: wr.TensorAllocator(world.device, budget)))


@step(STEPS, 6)
def allocate(world):
    allocator, values = world.pick(world.allocators), world.array()
    where, scope = world.pick(["gpu", "gpu", "cpu"]), world.pick(list(wr.AllocScope))
    made = world.call(lambda: allocator.alloc(values.shape, values.dtype, where, scope), allocator)
    is_scratch = scope == wr.AllocScope.INTERNAL_TO_LAYER
    held = world.hold(made, values, owner=allocator, state="stale" if is_scratch else "alive")
    writing(world, held, lambda: made.data.upload(values, values.shape))


@step(STEPS, 2)
def move(world):
    allocator, held = world.pick(world.allocators), world.held(_is_own)
    data = _new_data(world, world.pick([0, held.values.size, 300]), held.values.dtype)
    destroys = world.chance(0.5)
    world.call(lambda: allocator.move_to_device(held.tensor, data, destroys), held)
    held.store = Store(held.values.copy().reshape(-1), held.store.is_known)


@step(STEPS, 2)
def waive(world):
    held = world.held(lambda held: isinstance(held.owner, wr.TensorAllocator))
    world.call(lambda: held.owner.waive_ownership(held.tensor), held)
    held.owner, held.state = None, "alive"


@step(STEPS, 3)
def tidy_allocator(world):
    allocator = world.pick(world.allocators)
    name = world.pick(["trim", "post_layer_cleanup", "reset", "reset", "dispose"])
    world.note(f"  {name}")
    getattr(allocator, name)(*[world.chance(0.5)] * (name == "reset"))
    if name in ("reset", "dispose"):
        world.mark("dead", lambda held: held.owner is allocator)
        for runner in world.runners:
            if runner.allocator is allocator:
                runner.lose_outputs(world)
    world.disposed += [allocator] * (name == "dispose")
    budget, stats = allocator._budget, allocator.stats
    if budget is not None:
        world.expect(stats.total_bytes <= budget, True, "the budget's check")


@step(STEPS, 1)
def tidy_device(world):
    world.device.trim()
    repr((world.device, world.device.stats, world.device.live_tensors()))


@step(STEPS, 1)
def index_out_of_range(world):
    held = world.held(lambda held: held.shape)
    too_many = (0,) * (len(held.shape) + 1)
    index = world.pick([held.shape[0], -held.shape[0] - 1, too_many, np.array([held.shape[0]])])
    world.note(f"{held.tensor!r}[{index!r}]")
    must_fail(world, lambda: np.asarray(held.tensor[index]), held)


def must_fail(world, function, *uses):
    world.call(function, *uses, may_raise=wr.InputError)
    world.expect("a result", "an error", "a wrong call")
