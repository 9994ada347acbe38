"""What a sequence of API calls has made so far, each thing beside what NumPy says it must hold."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import wgpu_runtime as wr
from fuzzing.agreement import difference
from fuzzing.outcomes import WrongResult

TYPES = [np.dtype(name) for name in ["f4", "f4", "f4", "f4", "i4", "i8", "u1", "?", "f2"]]
SHAPES = [(), (1,), (3,), (4,), (5,), (0, 4), (1, 4), (2, 4), (3, 4), (3, 4), (2, 3, 4), (70, 4)]


class Skip(Exception):
    """The step has nothing to work on, or its call raised an error that it may."""


@dataclass(eq=False)
class Store:
    """The shadow of one TensorData."""

    flat: np.ndarray
    is_known: bool = True
    #: Results that may be views of it, and so say nothing after a write to it.
    aliases: list = field(default_factory=list)

    def written(self):
        for alias in self.aliases:
            alias.is_known = False


@dataclass(eq=False)
class Held:
    tensor: Any
    store: Store
    shape: tuple
    #: The allocator or worker that may release it.
    owner: Any = None
    #: It must work while "alive" and must raise once "dead". When "stale" it may do either.
    state: str = "alive"
    is_borrowed: bool = False

    @property
    def values(self):
        return self.store.flat[: int(np.prod(self.shape))].reshape(self.shape)


class World:
    def __init__(self, device, random, story):
        self.device, self.random, self._story = device, random, story
        self.tensors, self.allocators, self.runners = [], [], []
        #: Checks to make later: of readbacks under way, and of arrays that were handed out.
        self.pending = []
        self.disposed = []
        self.has_budget = False
        self.checks = 0

    def note(self, text):
        print(text, file=self._story)

    def pick(self, choices):
        if not choices:
            raise Skip
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def array(self, shape=None, dtype=None):
        """Small whole numbers, or multiples of 1/4, with which most arithmetic is exact."""
        shape = self.pick(SHAPES) if shape is None else shape
        dtype = np.dtype(self.pick(TYPES) if dtype is None else dtype)
        whole = np.random.default_rng(self.random.getrandbits(32)).integers(-9, 10, shape)
        values = {"f": whole / 4, "b": whole > 0, "u": np.abs(whole)}.get(dtype.kind, whole)
        return np.asarray(values).astype(dtype)

    def held(self, suits=lambda held: True):
        """Mostly a live tensor, and now and then a released one."""
        found = [held for held in self.tensors if suits(held)]
        alive = [held for held in found if held.state == "alive"]
        return self.pick(found if self.chance(0.15) else alive)

    def hold(self, tensor, values, **details):
        store = Store(np.array(values).reshape(-1))
        self.tensors.append(held := Held(tensor, store, np.shape(values), **details))
        return held

    def call(self, function, *uses, may_raise=()):
        """A call that `uses` only live things must succeed, and one on a dead thing must fail."""
        states = {self._state(thing) for thing in uses}
        if self._state(self.device) == "dead":
            states.add("stale")
        try:
            result = function()
        except wr.Error as error:
            self.note(f"  {type(error).__name__}: {error}")
            is_released = isinstance(error, wr.TensorDisposedError) and states - {"alive"}
            is_full = isinstance(error, wr.OutOfMemoryError) and self.has_budget
            if is_released or is_full or isinstance(error, may_raise):
                raise Skip from None
            raise WrongResult(f"a valid call raised {type(error).__name__}: {error}") from error
        if "dead" in states:
            raise WrongResult("a released thing still works")
        return result

    def _state(self, thing):
        if isinstance(thing, Held):
            return thing.state
        return "dead" if any(thing is gone for gone in self.disposed) else "alive"

    def expect(self, actual, expected, what, tolerance=0):
        actual, expected = np.asarray(actual), np.asarray(expected)
        if how := difference(actual, expected, tolerance):
            raise WrongResult(f"{what} has the wrong {how}: {actual!r}, not {expected!r}")
        self.checks += 1

    def verify(self, held, read=wr.Tensor.numpy):
        values = self.call(lambda: read(held.tensor), held)
        if held.store.is_known:
            self.expect(values, held.values, "a tensor")

    def dispose_device(self):
        self.note("Device.dispose()")
        self.device.dispose()
        self.disposed.append(self.device)
        self.mark("stale", lambda held: True)
        for runner in self.runners:
            runner.lose_outputs(self)

    def mark(self, state, concerns):
        for held in self.tensors:
            if held.state != "dead" and concerns(held):
                held.state = state


def step(steps, weight):
    """Adds a function of the world to a table of steps."""
    return lambda function: steps.setdefault(function, weight) and function
