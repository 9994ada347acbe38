"""A short run of the fuzzer, and the proof that it sees each kind of failure."""

import contextlib
import os
import signal

import numpy as np
import pytest
from fuzzing import oracles
from fuzzing.calls import CallsCase
from fuzzing.campaign import Job, draw, run_cases
from fuzzing.child import MEMORY_CAP, Child, Raised
from fuzzing.models import ModelCase
from fuzzing.outcomes import Outcome
from graphs import floats, single

import wgpu_runtime as wr


def test_a_short_run():
    report = run_cases(seed=0, indices=range(128))
    details = "\n".join(verdict.detail for verdict in report.failures.values())
    assert not report.failures, f"{report.summary()}\n{details}"
    assert report.checked_share > 1 / 3


def test_a_case_depends_on_its_seed_and_index_alone():
    first = [draw(5, index) for index in range(40)]
    again = [draw(5, index) for index in reversed(range(40))][::-1]
    assert list(map(repr, first)) == list(map(repr, again))
    assert len(set(map(repr, [*first, draw(6, 0)]))) == 41


def negation():
    proto, inputs = single("Neg", floats(1, 2))
    return ModelCase("", proto.SerializeToString(), [inputs], "software", {"precision": "float32"})


def spin():
    while True:
        pass


def spin_deafly():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    spin()


FAULTS = {
    "wrong": lambda results: {name: x + 0.01 for name, x in results.items()},
    "stray": lambda results: results["missing"],
    "abort": lambda results: os.abort(),
    "hang": lambda results: spin(),
    "deaf hang": lambda results: spin_deafly(),
}


def inject(fault):
    """Runs in the child, and spoils its next two runs."""
    run, left = wr.Worker.run, iter(range(2 if fault == "wrong" else 1))
    wr.Worker.run = lambda *x: run(*x) if next(left, None) is None else FAULTS[fault](run(*x))


@pytest.fixture(scope="module")
def job():
    with contextlib.closing(Job()) as job:
        yield job


@pytest.mark.parametrize(
    ("fault", "outcome", "sign"),
    [
        ("wrong", Outcome.WRONG, "Neg"),
        ("stray", Outcome.STRAY, "KeyError"),
        ("abort", Outcome.ABORT, "Aborted"),
        ("hang", Outcome.HANG, "in spin"),
        ("deaf hang", Outcome.HANG, "in spin"),
    ],
)
def test_a_failure_is_reported_and_the_run_goes_on(job, monkeypatch, fault, outcome, sign):
    assert job.run(negation()).outcome == Outcome.RIGHT
    job.subjects["software"].call(10, inject, fault)
    with monkeypatch.context() as patch:
        patch.setattr(job.judge, "seconds", 0.5 if outcome == Outcome.HANG else 20)
        verdict = job.run(negation())
    assert verdict.outcome == outcome and sign in verdict.detail
    assert job.run(negation()).outcome == Outcome.RIGHT


def spoil_readbacks():
    numpy = wr.Tensor.numpy
    wr.Tensor.numpy = lambda tensor: numpy(tensor)[..., None]


def test_a_wrong_tensor_is_reported_with_its_calls(job):
    job.subjects["software"].call(10, spoil_readbacks)
    verdict = job.run(CallsCase(1, "software"))
    job.subjects["software"].close()
    assert verdict.outcome == Outcome.WRONG


def abort(*arguments):
    os.abort()


def test_a_crash_of_the_oracle_is_not_ours(job, monkeypatch):
    monkeypatch.setattr(oracles, "runtime", abort)
    verdict = job.run(negation())
    assert (verdict.outcome, verdict.kind) == (Outcome.RIGHT, "onnx.reference")
    assert job.judge.oracle_crashes.total() == 1


def test_memory_is_capped():
    with contextlib.closing(Child(interrupts=False)) as child:
        with pytest.raises(Raised, match="MemoryError"):
            child.call(10, np.empty, MEMORY_CAP, np.uint8)
        assert child.call(10, np.sum, [1, 2]) == 3
