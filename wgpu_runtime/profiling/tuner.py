"""Times every candidate kernel variant on the problems that a model really has."""

import dataclasses
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wgpu_runtime.errors import DeviceError, UnsupportedError
from wgpu_runtime.gpu import BoundDispatch, Dispatch, Gpu, Tuning, Variant, variant_name
from wgpu_runtime.graph import Layer, Model
from wgpu_runtime.memory import Device, gpu_of
from wgpu_runtime.runtime import Worker, latest_run

#: A variant must beat the default by this much, which timing noise does not.
_MARGIN = 0.05
#: Launches are repeated for about this long, so that the submit itself does not count.
_SAMPLE_SECONDS = 0.004


class Finding(NamedTuple):
    problem: str
    best: str
    default_seconds: float
    best_seconds: float


#: A dispatch of a plan, as it was recorded and as it is bound.
Launch = tuple[Dispatch, BoundDispatch]


class Trial(Tuning):
    """Answers each problem with its n-th candidate, the default being the first."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self._number = number
        #: By the identity of the variant handed out, which is how a launch is traced back.
        self.asked: dict[int, tuple[str, tuple[Any, ...]]] = {}

    def choose(
        self, problem: Callable[[], str], default: Variant, candidates: Iterable[Variant]
    ) -> Variant:
        options = list(dict.fromkeys([default, *candidates]))
        if self._number >= len(options):
            return default
        variant = type(default)(*options[self._number])
        self.asked[id(variant)] = problem(), variant
        return variant


def seconds_of(gpu: Gpu, launches: Sequence[Launch]) -> float:
    """The time that the device takes for these launches, whatever their operands now hold."""
    commands = [command for _, command in launches]

    def sample(repeats: int) -> float:
        start = time.perf_counter()
        gpu.push(commands * repeats)
        gpu.wait(gpu.fence())
        return (time.perf_counter() - start) / repeats

    repeats = 1
    while (first := sample(repeats)) * repeats < _SAMPLE_SECONDS:
        repeats *= 4
    return min(first, sample(repeats), sample(repeats))


def planned_launches(worker: Worker) -> Iterator[tuple[Layer, list[Launch]]]:
    """Each layer's launches, in bodies too, for a worker that has run at one set of shapes."""
    plans = latest_run(worker.storage).prepared.plans
    for bound in plans.plans.values() if plans else ():
        for at, place in bound.commands[0].layers.items() if bound.commands else ():
            step, recording = bound.segment.steps[at], bound.plan.recordings[at]
            launches = list(
                zip(recording.dispatches, bound.commands[0].in_order[place], strict=True)
            )
            for part, own, _ in recording.stretches():
                if launches[own]:
                    yield getattr(part.marker, "layer", step.layer), launches[own]


def tune(
    model: Model, inputs: Mapping[str, Any], device: Device, precision: str = "float32"
) -> list[Finding]:
    """Find the fastest variants, and put them in the device's tuning."""
    gpu = gpu_of(device)
    target = gpu.target
    times: defaultdict[str, dict[str, float]] = defaultdict(dict)
    start = functools.partial(Worker, model, backend="gpu", device=device, precision=precision)
    with start():  # It keeps the weights on the device from one trial to the next.
        try:
            for number in itertools.count():
                gpu.target = dataclasses.replace(target, tuning=(trial := Trial(number)))
                try:
                    for (problem, name), seconds in _time_trial(start, inputs, gpu, trial).items():
                        times[problem][name] = seconds
                except (UnsupportedError, DeviceError):
                    if not number:
                        raise
                if not trial.asked:
                    break
        finally:
            gpu.target = target
    findings = []
    for problem, by_name in times.items():
        default, best = next(iter(by_name)), min(by_name, key=by_name.__getitem__)
        best = best if by_name[best] < by_name[default] * (1 - _MARGIN) else default
        target.tuning.choices[problem] = best
        findings.append(Finding(problem, best, by_name[default], by_name[best]))
    return findings


def _time_trial(
    start: Callable[[], Worker], inputs: Mapping[str, Any], gpu: Gpu, trial: Trial
) -> dict[tuple[str, str], float]:
    groups = defaultdict(list)
    with start() as worker:
        worker.run(inputs)
        for launch in itertools.chain(*(each for _, each in planned_launches(worker))):
            for _, value in launch[0].constants:
                if id(value) in trial.asked:
                    problem, variant = trial.asked[id(value)]
                    groups[problem, variant_name(variant)].append(launch)
        return {key: seconds_of(gpu, launches) for key, launches in groups.items()}
