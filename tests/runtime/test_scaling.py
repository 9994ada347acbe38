"""Work grows linearly with the graph, and nothing recurses over its depth."""

import contextlib
import functools
import importlib
import inspect
import sys

import pytest
from processes import ROOT

import wgpu_runtime as wr

FORMS = ["chain", "unfusable", "unsorted", "fan", "folded", "ends", "branches"]


@pytest.fixture
def scaling(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("scaling")


@contextlib.contextmanager
def shallow_stack():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def lines_run(work):
    """A measure of work that, unlike time, is the same in every run."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        # Waiting for the device takes as many rounds as it takes.
        if {"gpu", "wgpu", "cffi"} & set(frame.f_globals.get("__name__", "").split(".")):
            return None
        count += 1
        return note

    before = sys.gettrace()
    with shallow_stack():
        sys.settrace(note)
        try:
            work()
        finally:
            sys.settrace(before)
    return count


@pytest.mark.parametrize("join", [wr.stack, wr.concat])
def test_twice_the_tensors_are_about_twice_the_work(software_device, join):
    parts = [wr.ones(4, device=software_device)] * 600
    join(parts[:20])
    few, many = (lines_run(functools.partial(join, parts[:n])) for n in (300, 600))
    assert many / few < 2.3


@pytest.mark.parametrize("form", FORMS)
def test_twice_the_nodes_are_about_twice_the_work(scaling, form):
    assert list(scaling.FORMS) == FORMS
    scaling.measure(scaling.model_bytes(form, 60), lambda work: work())  # Imports and pipelines.
    few, many = (scaling.measure(scaling.model_bytes(form, n), lines_run) for n in (280, 560))
    ratios = {stage: b / a for stage, a, b in zip(scaling.STAGES, few, many, strict=True)}
    assert max(ratios.values()) < 2.3, ratios
