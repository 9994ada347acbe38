"""An API case: a random sequence of public calls. It is drawn as it runs, in the child."""

import contextlib
import gc
import io
from random import Random
from typing import NamedTuple

import wgpu_runtime as wr
from fuzzing import array_steps, misuse_steps, tensor_steps, worker_steps
from fuzzing.outcomes import WrongResult
from fuzzing.subject import check_health, device_for
from fuzzing.world import Skip, World

_FAMILIES = (tensor_steps, worker_steps, array_steps, misuse_steps)


class CallsCase(NamedTuple):
    seed: int
    kernels: str

    def __str__(self):
        return f"API calls, with the {self.kernels} kernels"


def run_calls(case):
    """How many values were checked. An exception gets the steps up to it as a note."""
    device, story = device_for(case.kernels), io.StringIO()
    gc.collect()
    before = _in_use(device)
    try:
        checks = _run(World(device, Random(case.seed), story))
        check_health(device)
        gc.collect()
        if _in_use(device) != before:
            raise WrongResult(f"memory leaked: {_in_use(device)}, after {before}")
    except Exception as error:
        error.add_note("".join(f"    {line}\n" for line in story.getvalue().splitlines()))
        raise
    return checks


def _in_use(device):
    return device.stats.activation_bytes, device.stats.weight_bytes, device.live_tensors()


def _run(world):
    families = [tensor_steps, *(family for family in _FAMILIES[1:] if world.chance(0.6))]
    steps = {step: weight for family in families for step, weight in family.STEPS.items()}
    has_own_device = world.chance(0.04)
    if has_own_device:
        world.device = wr.Device(world.device.summary, "baseline")
    count = world.random.randint(5, 40)
    last_with_device = world.random.randrange(count) if has_own_device else None
    for _ in range(3):
        tensor_steps.upload(world)
    for number, step in enumerate(world.random.choices(list(steps), list(steps.values()), k=count)):
        world.note(step.__name__)
        with contextlib.suppress(Skip):
            step(world)
        if number == last_with_device:
            world.dispose_device()
    world.note("the last checks")
    for check in [*world.pending, *(lambda x=x: world.verify(x) for x in world.tensors)]:
        with contextlib.suppress(Skip):
            check()
    return world.checks
