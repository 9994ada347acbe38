"""The runtime's side of a model case. This runs in a child, which keeps one device open."""

import functools
import gc
import os
import sys
import warnings
from typing import NamedTuple

import numpy as np

import wgpu_runtime as wr
from fuzzing.outcomes import WrongResult

#: So that a mutation which asks for gigabytes costs no time.
BUDGET = 32 << 20
WAYS = ("run", "run", "execute", "steps", "stream", "trace")
FORMS = ("plain", "plain", "strided", "big-endian", "wider", "tensor")


class Refusal(NamedTuple):
    kind: str
    message: str


@functools.cache
def device_for(kernels):
    """It becomes the default device, with poisoned memory."""
    warnings.simplefilter("ignore")
    os.environ.update(WGPU_RUNTIME_KERNELS=kernels, WGPU_RUNTIME_POISON="1")
    if kernels == "hardware":
        os.environ["WGPU_RUNTIME_LIMITS"] = "baseline"
    sys.unraisablehook = lambda event: _unraisable.append(event.exc_value)
    device = wr.default_device()
    gc.freeze()
    return device


_unraisable = []


def check_health(device):
    """No finalizer has raised, and the device still computes."""
    if _unraisable:
        error = _unraisable[0]
        _unraisable.clear()
        raise error
    values = np.arange(4, dtype=np.float32)
    if not np.array_equal(wr.tensor(values, device)[::-1].numpy(), values[::-1]):
        raise WrongResult("the device no longer computes")


def refusal(error):
    return Refusal(type(error).__name__, str(error))


def run_model(case, names=None):
    """For each of its feeds, a list of results or a Refusal. `names` asks for inner values."""
    device = device_for(case.kernels)
    try:
        allocator = wr.TensorAllocator(device, BUDGET)
        model = wr.load(case.model)
        repr(model)
        with allocator, wr.Worker(model, allocator=allocator, **case.options) as worker:
            answers = [_answer(worker, model, feed, case, names) for feed in case.feeds]
    except wr.Error as error:
        answers = [refusal(error)] * len(case.feeds)
    check_health(device)
    return answers


def _answer(worker, model, feed, case, names):
    inputs = {name: _in_form(value, case.form) for name, value in feed.items()}
    try:
        results = list(worker.run(inputs, names).values())
        if names is None and case.way != "run" and all(map(_is_numeric, results)):
            results = _again(worker, model, inputs, case.way)
        if names is None and len(results) != len(model.outputs):  # An output is listed twice.
            results = list(
                map(
                    dict(zip(dict.fromkeys(model.outputs), results, strict=True)).get, model.outputs
                )
            )
    except wr.Error as error:
        results = refusal(error)
    for name, value in inputs.items():
        if isinstance(value, wr.Tensor) and value.numpy().tobytes() != feed[name].tobytes():
            raise WrongResult(f"a run changed its input: {name}")
    return results


def _again(worker, model, inputs, way):
    outputs = dict.fromkeys(model.outputs)
    if way == "execute":
        worker.execute(inputs)
        return [worker.take_output(name).numpy() for name in outputs]
    if way == "steps":
        list(worker.steps(inputs))
        return [worker.peek_output(name).numpy() for name in outputs]
    if way == "trace" and worker.stats.total_bytes:
        worker.trace(inputs)
    return list(list(worker.stream([inputs, inputs]))[-1].values())


def _is_numeric(value):
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc"


def _in_form(value, form):
    """The same values, as another user might hold them."""
    if not _is_numeric(value):
        return value
    if form == "strided" and value.ndim:
        return np.asfortranarray(value[::-1])[::-1]
    if form == "big-endian" and value.dtype.kind in "iuf" and value.dtype.isbuiltin == 1:
        return value.astype(value.dtype.newbyteorder(">"))
    if form == "wider" and value.dtype in (np.float32, np.int32):
        return value.astype(f"{value.dtype.kind}8")
    return wr.tensor(value) if form == "tensor" else value
